import json
import shutil

import numpy as np
import pytest

import autoseg
from autoseg import InputError
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.images import read_volume, write_image
from autoseg.schemas.plan import Plan
from tests.planning.tasks import plan_dataset
from tests.support import edit_json, read_files, rewrite_image


def plan_fine_tuning(dataset_root, source, **options):
    return plan_dataset(dataset_root, dataset_root.parent / "work", source=source, **options)


def test_zero_steps_reproduce_a_deleted_source_with_a_dropped_structure(dataset_copy, trained_task, tmp_path):
    labels = json.loads((dataset_copy / "dataset.json").read_text())["labels"]
    dropped_value = labels.pop(list(labels)[1])
    edit_json(dataset_copy / "dataset.json", labels=labels)
    for path in (dataset_copy / "labelsTr").iterdir():
        rewrite_image(path, lambda values: values * (values != dropped_value))
    autoseg.export(trained_task, tmp_path / "model.zip")
    task_directory = plan_fine_tuning(dataset_copy, tmp_path / "model.zip").folder
    (tmp_path / "model.zip").unlink()

    (fold,) = autoseg.train(task_directory, fold="fold0", steps=0)
    for name, model in {"source": trained_task, "fine_tuned": fold.folder}.items():
        autoseg.predict(dataset_copy / "imagesTs", tmp_path / name, model)
    paths = list((tmp_path / "source").glob("*.nii.gz"))
    assert len(paths) == 3
    for path in paths:
        source_labels = read_volume(path).array
        assert dropped_value in source_labels
        assert len(np.unique(source_labels)) > 2
        expected = source_labels * (source_labels != dropped_value)
        actual = read_volume(tmp_path / "fine_tuned" / path.name).array
        # At a three-class boundary, the merged background and dropped structure can exceed the third class.
        assert (actual != expected).sum() <= 0.01 * np.count_nonzero(actual)


def test_replanning_is_idempotent_and_restores_corrupt_initial_weights(dataset_copy, trained_task):
    task_directory = plan_fine_tuning(dataset_copy, trained_task).folder
    original_files = read_files(task_directory)
    del original_files[".stamps.json"]  # it hashes modification times
    assert not plan_fine_tuning(dataset_copy, trained_task).is_new
    (task_directory / "start.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="does not match the planned digest"):
        autoseg.train(task_directory, fold="fold0", steps=0)
    assert plan_fine_tuning(dataset_copy, trained_task).is_new
    assert original_files.items() <= read_files(task_directory).items()
    (task_directory / "plan.json").write_text("{")
    assert plan_fine_tuning(dataset_copy, trained_task, overwrite=True).is_new


def test_equivalent_source_file_keeps_its_bytes(dataset_copy, trained_task):
    """A model in a previous format version serializes differently. Header padding simulates that."""
    source_path = plan_fine_tuning(dataset_copy, trained_task).folder / "source.safetensors"
    content = source_path.read_bytes()
    header_size = int.from_bytes(content[:8], "little")
    header, tensor_data = content[8 : 8 + header_size], content[8 + header_size :]
    padded_content = (header_size + 8).to_bytes(8, "little") + header.ljust(header_size + 8) + tensor_data
    source_path.write_bytes(padded_content)
    assert plan_fine_tuning(dataset_copy, trained_task, budget="2min").is_new
    assert source_path.read_bytes() == padded_content
    assert not plan_fine_tuning(dataset_copy, trained_task, budget="2min").is_new


def test_source_training_cases_are_listed_as_leaked(dataset_copy, trained_task, tmp_path):
    validation_cases = Plan.load(trained_task / "plan.json").folds[0]
    plan = plan_fine_tuning(dataset_copy, trained_task / "3d/fold0").plan
    assert set(plan.leaked_cases) == {f"phantom_00{index}" for index in range(10)} - set(validation_cases)
    assert "and 3 more" in plan.rationale["data"]["source"]
    standalone_model = shutil.copy(trained_task / "3d/fold0/model.safetensors", tmp_path)
    assert (
        "training cases unknown"
        in plan_fine_tuning(dataset_copy, standalone_model, name="Other").plan.rationale["data"]["source"]
    )


def test_normalization_is_inherited_and_shifted_by_the_ct_offset(dataset_copy, trained_task):
    source_ct, source_pet = Plan.load(trained_task / "plan.json").channels
    for path in (dataset_copy / "imagesTr").glob("*_0000.nii.gz"):
        rewrite_image(path, lambda values: values + 1000)
    for path in (dataset_copy / "imagesTr").glob("*_0001.nii.gz"):
        rewrite_image(path, lambda values: values * 3)
    ct, pet = plan_fine_tuning(dataset_copy, trained_task).plan.channels
    assert ct.normalization.center - source_ct.normalization.center == pytest.approx(1000, abs=10)
    assert pet == source_pet


def test_source_with_preset_is_rejected(dataset_copy, trained_task):
    with pytest.raises(InputError, match="either --preset or --from"):
        plan_fine_tuning(dataset_copy, trained_task, preset="ren2021")


def test_source_with_too_coarse_spacing_is_rejected(dataset_copy, trained_task):
    for path in dataset_copy.glob("*Tr/*"):
        volume = read_volume(path)
        scaled_affine = volume.geometry.affine * [[0.1], [0.1], [0.1], [1]]
        write_image(path, Volume(volume.array, Geometry(volume.array.shape, scaled_affine)))
    with pytest.raises(InputError, match="would erase it"):
        plan_fine_tuning(dataset_copy, trained_task)


def test_data_leakage_is_reported_in_summary_and_report(dataset_copy, trained_task):
    task_directory = plan_fine_tuning(dataset_copy, trained_task).folder
    (fold,) = autoseg.train(task_directory, fold="fold1", steps=0)
    report_html = autoseg.report(task_directory).read_text(encoding="utf-8")
    overview_warnings = report_html.partition("Findings to review")[2].partition("</ul>")[0]
    assert not fold.summary.structures
    assert "left out of these metrics" in fold.summary.table()
    assert "validation leaves them out" in overview_warnings


def test_run_with_new_budget_requires_the_source_option(dataset_copy, trained_task):
    task_directory = plan_fine_tuning(dataset_copy, trained_task).folder
    with pytest.raises(InputError, match="planned with --from"):
        autoseg.run(dataset_copy, budget="2min", workdir=task_directory.parent)
