import json
import os
import sys

import numpy as np
import pytest
import SimpleITK

import autoseg
from autoseg import InputError
from autoseg.core.errors import InputErrorGroup
from autoseg.core.files import compute_file_digest
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.images import read_volume, write_image
from autoseg.planning import fingerprint, planner, task_planning
from tests.planning.tasks import plan_dataset
from tests.support import copy_case, copy_task, edit_json, plan_small_task, read_files, rewrite_image


@pytest.fixture
def work_directory(tmp_path):
    return tmp_path / "work"


def test_planning_is_idempotent_and_does_not_modify_the_dataset(dataset_copy, work_directory):
    dataset_files = read_files(dataset_copy)
    assert plan_dataset(dataset_copy, work_directory).is_new
    task_files = read_files(work_directory)
    assert not plan_dataset(dataset_copy, work_directory).is_new
    assert read_files(work_directory) == task_files
    assert read_files(dataset_copy) == dataset_files


def test_all_case_errors_are_reported_together_and_nothing_is_written(dataset_copy, work_directory):
    (dataset_copy / "imagesTr/phantom_001_0001.nii.gz").unlink()
    rewrite_image(dataset_copy / "labelsTr/phantom_002.nii.gz", lambda labels: labels * 9)
    truncated_path = dataset_copy / "imagesTr/phantom_003_0000.nii.gz"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])
    with pytest.raises(InputErrorGroup) as error:
        autoseg.plan(dataset_copy, workdir=work_directory)
    case_names = ["phantom_001", "phantom_002", "phantom_003"]
    assert [case_error.case for case_error in error.value.errors] == case_names
    assert [line.split(":")[0] for line in str(error.value).splitlines()] == ["3 errors", *case_names]
    assert not work_directory.exists()


def test_work_directory_inside_the_dataset_is_rejected(dataset_copy):
    with pytest.raises(InputError, match="never written to"):
        plan_dataset(dataset_copy, dataset_copy / "autoseg_work")


def test_cases_with_identical_images_are_in_the_same_fold(dataset_copy, work_directory):
    duplicates = {f"phantom_00{index}": f"other{suffix}" for index, suffix in enumerate("abcd")}
    for name, duplicate_name in duplicates.items():
        for directory in (dataset_copy / "imagesTr", dataset_copy / "labelsTr"):
            copy_case(directory, directory, name, duplicate_name)
    plan = plan_dataset(dataset_copy, work_directory).plan
    for pair in duplicates.items():
        assert any(set(pair) <= set(fold) for fold in plan.folds)
    assert "identical images" in plan.rationale["data"]["folds"]


def test_negative_and_unannotated_cases_are_counted_separately(dataset_copy, work_directory):
    for index in range(3):
        rewrite_image(dataset_copy / f"labelsTr/phantom_00{index}.nii.gz", lambda labels: labels * (labels < 5))
    edit_json(dataset_copy / "dataset.json", unannotated={"phantom_000": ["Lesion"]})
    rationale = plan_dataset(dataset_copy, work_directory).plan.rationale
    assert "present in 7, negative in 2, unannotated in 1" in rationale["data"]["structure Lesion"]


def test_modified_case_blocks_training_and_is_fingerprinted_alone(dataset_copy, work_directory, monkeypatch):
    task_directory = plan_dataset(dataset_copy, work_directory).folder
    rewrite_image(dataset_copy / "labelsTr/phantom_004.nii.gz", lambda labels: np.roll(labels, 1, axis=0))
    with pytest.raises(InputError, match=r"changed since it was planned \(phantom_004\)"):
        autoseg.train(task_directory, fold="fold0", steps=1)
    extracted_cases, extract_case_fingerprint = [], fingerprint.extract_case_fingerprint

    def record_extraction(case, case_hash):
        extracted_cases.append(case.name)
        return extract_case_fingerprint(case, case_hash)

    monkeypatch.setattr(fingerprint, "extract_case_fingerprint", record_extraction)
    assert plan_dataset(dataset_copy, work_directory).is_new
    assert extracted_cases == ["phantom_004"]


def test_added_case_blocks_training(dataset_copy, work_directory):
    task_directory = plan_dataset(dataset_copy, work_directory).folder
    for prefix in ("images", "labels"):
        copy_case(dataset_copy / f"{prefix}Ts", dataset_copy / f"{prefix}Tr", "phantom_010")
    with pytest.raises(InputError, match="phantom_010"):
        autoseg.train(task_directory, fold="fold0", steps=1)


@pytest.mark.parametrize(
    ("edit_plan", "message"),
    [
        (lambda plan: plan["folds"][1].append(plan["folds"][0][0]), "validation set of 2 folds"),
        (
            lambda plan: plan["configurations"]["3d"]["training"].update(patch_size=[23, 32, 32]),
            "multiple of the strides",
        ),
        (lambda plan: plan["configurations"]["3d"]["training"].update(step=5), "training.step"),
        (lambda plan: plan.update(version=99), "autoseg-plan version 99"),
        (lambda plan: plan["channels"].pop(), "the channels are CT, but the dataset's are CT, PET"),
        (lambda plan: plan["structures"][-1].update(name="Liver"), "the dataset has no structure Liver"),
    ],
)
def test_invalid_plan_edit_is_rejected(planned_task, work_directory, edit_plan, message):
    plan_path = copy_task(planned_task, work_directory) / "plan.json"
    document = json.loads(plan_path.read_text())
    edit_plan(document)
    plan_path.write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        autoseg.train(plan_path.parent, fold="fold0", steps=1)


def test_rationale_of_another_release_is_neither_stale_nor_an_edit(phantom_dataset, work_directory):
    task_directory = plan_dataset(phantom_dataset, work_directory).folder
    rationale = {"data": {}, "3d": {"batch": "2: the voxels that a step can afford, in patches"}}
    edit_json(task_directory / "plan.json", rationale=rationale)
    edit_json(task_directory / "task.json", plan_digest=compute_file_digest(task_directory / "plan.json"))
    result = plan_dataset(phantom_dataset, work_directory, overwrite=True)
    assert not result.is_new
    assert result.plan.rationale == rationale
    assert plan_dataset(phantom_dataset, work_directory, budget="2min").is_new


def test_inferred_metadata_is_saved_and_its_edits_are_applied(dataset_copy, work_directory):
    (dataset_copy / "dataset.json").unlink()
    result = plan_dataset(dataset_copy, work_directory)
    assert [structure.value for structure in result.plan.structures] == [1, 2, 5]
    edit_json(result.folder / "dataset.json", labels={"background": 0, "Kidney_L": 1, "Kidney_R": 2, "Lesion": 5})
    assert plan_dataset(dataset_copy, work_directory).plan.structures[0].contralateral == "Kidney_R"


def test_unedited_metadata_is_inferred_again(phantom_dataset, tmp_path, work_directory):
    dataset_root = tmp_path / "dataset"

    def write_case(index, *label_values):
        case_directory = dataset_root / f"c{index}"
        labels = read_volume(phantom_dataset / f"labelsTr/phantom_00{index}.nii.gz")
        write_image(
            case_directory / "CT.nii.gz", read_volume(phantom_dataset / f"imagesTr/phantom_00{index}_0000.nii.gz")
        )
        for value in label_values:
            write_image(case_directory / f"s{value}.nii.gz", Volume(labels.array == value, labels.geometry))

    write_case(0, 1, 5)
    write_case(1, 1, 5)
    write_case(2, 1)
    rationale = plan_dataset(dataset_root, work_directory).plan.rationale
    assert "present in 2, unannotated in 1" in rationale["data"]["structure s5"]
    write_case(2, 5)
    write_case(3, 1)
    rationale = plan_dataset(dataset_root, work_directory).plan.rationale
    assert "present in 3, unannotated in 1" in rationale["data"]["structure s5"]


def test_task_name_prefix_must_be_unique(planned_task, work_directory):
    for name in ("Task1", "Task10", "Task11"):
        copy_task(planned_task, work_directory).rename(work_directory / name)
    assert [task.name for task in autoseg.status("Task1", workdir=work_directory)] == ["Task1"]
    with pytest.raises(InputError, match="Task1 or Task10 or Task11"):
        autoseg.status("Ta", workdir=work_directory)


def test_name_option_sets_the_task_directory(phantom_dataset, work_directory):
    assert plan_dataset(phantom_dataset, work_directory, name="Task1").folder == work_directory / "Task1"


def test_nonexistent_path_does_not_resolve_to_a_task_of_the_same_name(
    phantom_dataset, planned_task, tmp_path, work_directory
):
    task_directory = copy_task(planned_task, work_directory)
    assert autoseg.report(phantom_dataset, workdir=work_directory).parent == task_directory
    with pytest.raises(InputError, match="There is no directory"):
        autoseg.Predictor(tmp_path / "other_work" / task_directory.name, workdir=work_directory)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject file names with invalid UTF-8")
def test_case_name_with_invalid_utf8_is_rejected(dataset_copy, work_directory):
    for directory in (dataset_copy / "imagesTr", dataset_copy / "labelsTr"):
        copy_case(directory, directory, "phantom_000", os.fsdecode(b"Zo\xeb"))
    with pytest.raises(InputError, match="not valid UTF-8"):
        plan_dataset(dataset_copy, work_directory)


def test_label_map_without_geometry_is_rejected(dataset_copy, work_directory):
    for image_path in (dataset_copy / "imagesTr").glob("phantom_000_*.nii.gz"):
        array = read_volume(image_path).array
        write_image(image_path, Volume(array, Geometry.from_spacing(array.shape, (4, 3, 3))))
    label_path = dataset_copy / "labelsTr/phantom_000.nii.gz"
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(read_volume(label_path).array), label_path)
    with pytest.raises(InputError, match="their pairing is ambiguous"):
        plan_dataset(dataset_copy, work_directory)


def test_crop_errors_name_each_case_and_structure(phantom_dataset, work_directory, monkeypatch):
    def make_cropped_plan(*arguments):
        plan = planner.make_plan(*arguments)
        configurations = {
            name: configuration.replace(grid=configuration.grid.replace(crop_size=(2, 2)))
            for name, configuration in plan.configurations.items()
        }
        return plan.replace(configurations=configurations)

    monkeypatch.setattr(task_planning, "make_plan", make_cropped_plan)
    with pytest.raises(InputError, match=r"10 errors:\nphantom_000: the crop to 2 x 2 .*% of Lesion"):
        plan_small_task(phantom_dataset, work_directory)
    assert not work_directory.exists()


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "recommended", "mirror_axes"),
    [
        ("Task01_HNC", "3d", (2,)),
        ("Task04_Hippocampus", "3d", ()),
        ("Dataset027_ACDC", "2d", ()),
        ("Dataset101_Sarcoma", "3d", (0, 1, 2)),
        ("Dataset102_Retina", "2d", (1, 2)),
    ],
)
def test_public_datasets_are_planned_without_conversion(real_data, work_directory, name, recommended, mirror_axes):
    plan = plan_dataset(real_data / name, work_directory, budget="10min").plan
    assert plan.recommended == recommended
    assert len(plan.folds) == 5
    assert plan.configurations[recommended].training.stages[0].augmentation.mirror_axes == mirror_axes


@pytest.mark.real_data
def test_acdc_is_split_by_patient_without_predefined_splits(real_data, tmp_path, work_directory):
    dataset_root = tmp_path / "ACDC"
    dataset_root.mkdir()
    for name in ("dataset.json", "imagesTr", "labelsTr"):
        (dataset_root / name).symlink_to(real_data / "Dataset027_ACDC" / name)
    plan = plan_dataset(dataset_root, work_directory, budget="10min").plan
    patients_by_fold = [{case_name.split("_")[0] for case_name in fold} for fold in plan.folds]
    assert sum(map(len, patients_by_fold)) == 100
    assert any({"patient074", "patient076"} <= patients for patients in patients_by_fold)


def test_unused_label_and_unlabeled_case_are_named_and_left_out(dataset_copy, work_directory, caplog):
    metadata = json.loads((dataset_copy / "dataset.json").read_text())
    metadata["labels"]["Node"] = 77
    (dataset_copy / "dataset.json").write_text(json.dumps(metadata))
    plan = plan_dataset(dataset_copy, work_directory).plan
    assert "Node" not in [structure.name for structure in plan.structures]
    assert "no case contains them: Node" in caplog.text
    for path in dataset_copy.glob("imagesTr/phantom_000_*"):
        path.with_name(path.name.replace("phantom_000", "new")).write_bytes(path.read_bytes())
    assert not plan_dataset(dataset_copy, work_directory).is_new
    assert "neither trained on nor validated (1): new." in caplog.text
