"""Cross-validation splits, grouped by patient."""

import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from autoseg.core.dataset import Dataset
from autoseg.core.disjoint_set import DisjointSet
from autoseg.core.errors import InputError, format_name_list, raise_input_errors
from autoseg.core.formatting import format_count
from autoseg.planning.fingerprint import Fingerprint
from autoseg.schemas.plan import Plan

Folds = tuple[tuple[str, ...], ...]  # the validation case names of each fold
DEFAULT_FOLD_COUNT = 5


def group_cases_by_patient(dataset: Dataset, fingerprint: Fingerprint) -> dict[str, str]:
    """Map each case name to the first case name of its patient. Cases with identical images are one patient."""
    groups = DisjointSet(fingerprint.cases)
    first_case_by_identifier: dict[tuple[str, str], str] = {}
    for case in dataset.cases:
        # Only the reference channel is compared, because another channel, such as an atlas, may be constant.
        image_digest = fingerprint.cases[case.name].reference.digest
        for identifier in (("patient", case.patient or case.name), ("image", image_digest)):
            groups.merge(case.name, first_case_by_identifier.setdefault(identifier, case.name))
    return {name: min(case_names) for case_names in groups.subsets() for name in case_names}


def plan_folds(
    dataset: Dataset, fingerprint: Fingerprint, patients: Mapping[str, str], previous_folds: Folds | None = None
) -> tuple[Folds, str]:
    """Return the folds of splits_final.json, or else stratified group folds, and their rationale.

    Cases in `previous_folds` keep their fold, so that models trained on those folds remain free of leakage.
    """
    patient_count = len(set(patients.values()))
    grouping = f"{format_count(patient_count, 'patient')}, identified by {dataset.patient_source}"
    if patient_count < len({case.patient for case in dataset.cases}):
        grouping += ", and by identical images"
    if dataset.splits is not None:
        path = dataset.root / "splits_final.json"
        folds = tuple(split["val"] for split in dataset.splits)
        errors = find_fold_errors(folds, patients)
        for index, split in enumerate(dataset.splits):
            if mismatches := sorted(set(split["train"]) ^ (patients.keys() - split["val"])):
                errors.append(
                    f'"train" of fold {index} must be the complement of "val", but differs in {mismatches[0]}'
                )
        raise_input_errors([f"{path}: {error}. Correct the file, or remove it." for error in errors])
        return folds, f"{len(folds)} (from splits_final.json; validated against {grouping})"
    if patient_count < 2:
        raise InputError(
            f"Cross-validation requires at least two patients, but {dataset.root} has {patient_count}, "
            f'identified by {dataset.patient_source}. Add cases, or correct "patients" in dataset.json.'
        )
    details = f"stratified by the rarest structure; {grouping}"
    folds = _extend_folds(previous_folds or (), fingerprint, patients)
    if len(folds) < 2:
        folds = _create_stratified_folds(fingerprint, patients, min(DEFAULT_FOLD_COUNT, patient_count))
    elif previous_folds and list(map(set, folds)) == list(map(set, previous_folds)):
        folds = previous_folds
    elif previous_folds:
        details += f"; {_describe_fold_changes(previous_folds, folds)}"
    if patient_count < DEFAULT_FOLD_COUNT:
        details = f"too few patients for {DEFAULT_FOLD_COUNT}; {details}"
    return folds, f"{len(folds)} ({details})"


def read_planned_folds(plan_path: Path) -> Folds | None:
    """Return None if there is no valid plan, since planning again is the remedy for an invalid one."""
    try:
        return Plan.load(plan_path).folds
    except InputError:
        return None


def find_fold_errors(folds: Sequence[Sequence[str]], patients: Mapping[str, str]) -> list[str]:
    """Each case must be in exactly one validation set, and all cases of a patient in the same one."""
    validation_counts = Counter(name for fold in folds for name in fold)
    errors = [f"{name} is not a case of the dataset" for name in validation_counts if name not in patients]
    errors += [
        f"{name} is in the validation set of {validation_counts[name]} folds, expected 1"
        for name in patients
        if validation_counts[name] != 1
    ]
    errors += [
        f"fold {index} has {len(fold)} validation cases, expected 1 to {len(patients) - 1}"
        for index, fold in enumerate(folds)
        if len(fold) in (0, len(patients))
    ]
    fold_cases_by_patient: dict[str, dict[int, str]] = defaultdict(dict)
    for index, fold in enumerate(folds):
        for name in patients.keys() & fold:
            fold_cases_by_patient[patients[name]][index] = name
    return errors + [
        f"{' and '.join(case_by_fold.values())} have the same patient or identical images, but are in different folds"
        for case_by_fold in fold_cases_by_patient.values()
        if len(set(case_by_fold.values())) > 1
    ]


def _extend_folds(previous_folds: Folds, fingerprint: Fingerprint, patients: Mapping[str, str]) -> Folds:
    """Keep each known patient's fold, and add each new patient to the fold with the fewest cases of its stratum."""
    previous_index_by_case = {name: index for index, fold in enumerate(previous_folds) for name in fold}
    cases_by_patient = defaultdict(list)
    for name in fingerprint.cases:
        cases_by_patient[patients[name]].append(name)
    index_by_patient = {}
    for patient, case_names in cases_by_patient.items():
        if indices := [previous_index_by_case[name] for name in case_names if name in previous_index_by_case]:
            index_by_patient[patient] = statistics.mode(indices)
    if not index_by_patient:
        return ()
    stratum_by_case = _find_rarest_structures(fingerprint)
    stratum_sizes = Counter(stratum_by_case.values())
    fold_count = max(len(previous_folds), DEFAULT_FOLD_COUNT)
    fold_strata: list[Counter[str]] = [Counter() for _ in range(fold_count)]

    def get_priority(patient: str) -> tuple[bool, int]:
        return patient not in index_by_patient, -len(cases_by_patient[patient])

    for patient in sorted(cases_by_patient, key=get_priority):
        strata = [stratum_by_case[name] for name in cases_by_patient[patient]]
        if patient not in index_by_patient:
            stratum = min(strata, key=stratum_sizes.__getitem__)
            loads = [(counts[stratum], counts.total()) for counts in fold_strata]
            index_by_patient[patient] = loads.index(min(loads))
        fold_strata[index_by_patient[patient]].update(strata)
    return tuple(
        tuple(name for name in fingerprint.cases if index_by_patient[patients[name]] == index)
        for index in sorted(set(index_by_patient.values()))
    )


def _describe_fold_changes(previous_folds: Folds, folds: Folds) -> str:
    index_by_case = {name: index for index, fold in enumerate(folds) for name in fold}
    moved_cases = [
        name for index, fold in enumerate(previous_folds) for name in fold if index_by_case.get(name, index) != index
    ]
    text = "previously planned cases keep their folds"
    if moved_cases:
        text += f", except {format_name_list(moved_cases)}, as patients were merged or a fold became empty"
    return text


def _find_rarest_structures(fingerprint: Fingerprint) -> dict[str, str]:
    """Return, by case name, the case's structure that the fewest cases have, or "" for a negative case."""
    structures_by_case = {
        case_name: [name for name, structure in case.structures.items() if structure]
        for case_name, case in fingerprint.cases.items()
    }
    case_counts = Counter(name for names in structures_by_case.values() for name in names)
    return {
        case_name: min(names, key=case_counts.__getitem__, default="")
        for case_name, names in structures_by_case.items()
    }


def _create_stratified_folds(fingerprint: Fingerprint, patients: Mapping[str, str], fold_count: int) -> Folds:
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

    case_names = list(fingerprint.cases)
    rarest_structures = list(_find_rarest_structures(fingerprint).values())
    groups = [patients[name] for name in case_names]
    splits = []
    if max(Counter(rarest_structures).values()) >= fold_count:
        with warnings.catch_warnings(action="ignore"):  # scikit-learn warns if a stratum has fewer cases than folds
            splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=0)
            splits = list(splitter.split(case_names, rarest_structures, groups))
    if not splits or any(len(validation_indices) == 0 for _, validation_indices in splits):
        splits = list(GroupKFold(fold_count).split(case_names, groups=groups))
    return tuple(tuple(np.array(case_names)[validation_indices].tolist()) for _, validation_indices in splits)
