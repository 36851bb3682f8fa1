import pytest

from autoseg.core.dataset import Case, Dataset
from autoseg.core.errors import InputError
from autoseg.planning.splits import group_cases_by_patient, plan_folds
from tests.planning.fingerprints import make_fingerprint, make_structure


def plan_fold_indices(case_count, get_patient=str, structures=None, splits=None, previous_indices=None):
    fingerprint = make_fingerprint(structures, [(9, 9, 9)] * case_count)
    cases = [Case(name=name, images={}, patient=get_patient(index)) for index, name in enumerate(fingerprint.cases)]
    dataset = Dataset(root=".", channels=(), structures=(), cases=cases, patient_source="a test", splits=splits)
    previous_folds = tuple(tuple(make_split(indices)["val"]) for indices in previous_indices or ())
    folds, rationale = plan_folds(dataset, fingerprint, group_cases_by_patient(dataset, fingerprint), previous_folds)
    return [[int(name.removeprefix("case")) for name in fold] for fold in folds], rationale


def make_split(validation_indices, case_count=6):
    return {
        "val": [f"case{index:04d}" for index in validation_indices],
        "train": [f"case{index:04d}" for index in range(case_count) if index not in validation_indices],
    }


def test_folds_are_grouped_by_patient_and_stratified_by_rare_structure():
    structures = {"common": make_structure(), "rare": lambda index: make_structure() if index < 10 else None}
    folds, _ = plan_fold_indices(60, lambda index: str(index // 2), structures)
    assert len(folds) == 5
    assert sorted(index for fold in folds for index in fold) == list(range(60))
    for fold in folds:
        assert all(index ^ 1 in fold for index in fold)
        assert sum(index < 10 for index in fold) == 2


@pytest.mark.parametrize("patient_count", [2, 3, 4])
def test_fold_count_is_limited_by_patient_count(patient_count):
    folds, rationale = plan_fold_indices(patient_count * 2, lambda index: str(index % patient_count))
    assert len(folds) == patient_count
    assert all(folds)
    assert "too few patients" in rationale


def test_single_patient_is_rejected():
    with pytest.raises(InputError, match="at least two patients"):
        plan_fold_indices(4, lambda index: "patient")


def test_predefined_splits_are_used():
    folds, _ = plan_fold_indices(6, splits=[make_split([5, 1]), make_split([0, 2, 3, 4])])
    assert folds == [[5, 1], [0, 2, 3, 4]]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([make_split([0, 1, 2]), make_split([3, 4, 5])], "case0002 and case0003 have the same patient"),
        ([make_split([0, 1]), make_split([2, 3])], "case0004 is in the validation set of 0 folds"),
        (
            [make_split([0, 1]) | {"train": make_split([])["train"]}, make_split([2, 3, 4, 5])],
            '"train" of fold 0 must be the complement',
        ),
        ([make_split([0, 1], 7), make_split([2, 3, 4, 5, 6], 7)], "case0006 is not a case"),
    ],
)
def test_leaking_or_incomplete_splits_are_rejected(splits, message):
    with pytest.raises(InputError, match=message):
        plan_fold_indices(6, lambda index: str(index // 2), splits=splits)


def test_previous_cases_keep_their_folds_and_new_patients_are_stratified():
    structures = {"common": make_structure(), "rare": lambda index: make_structure() if index >= 15 else None}
    previous_indices = [[0, 1, 2, 99], [3], [4, 5], [6, 7], [8, 9]]
    folds, _ = plan_fold_indices(20, structures=structures, previous_indices=previous_indices)
    assert [[index for index in fold if index < 10] for fold in folds] == [[0, 1, 2], [3], [4, 5], [6, 7], [8, 9]]
    assert [len(fold) for fold in folds] == [4] * 5
    assert [sum(index >= 15 for index in fold) for fold in folds] == [1] * 5


def test_new_scan_joins_fold_of_its_patient():
    folds, _ = plan_fold_indices(7, lambda index: str(index % 5), previous_indices=[[4], [3], [2], [1], [0]])
    assert folds == [[4], [3], [2], [1, 6], [0, 5]]


def test_new_patients_fill_missing_folds():
    assert plan_fold_indices(4, previous_indices=[[1], [0]])[0] == [[1], [0], [2], [3]]


def test_merged_patients_move_into_one_fold():
    folds, rationale = plan_fold_indices(6, lambda index: str(index // 2), previous_indices=[[0, 1, 2], [3, 4, 5]])
    assert folds == [[0, 1, 2, 3], [4, 5]]
    assert "except case0003" in rationale
