import csv
import json
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import autoseg
from autoseg import InputError
from autoseg.core.files import write_json
from autoseg.core.geometry import Volume
from autoseg.evaluation.summary import Summary
from autoseg.inference.model import Model
from autoseg.io.images import read_volume, write_image
from autoseg.io.phantoms import LABELS
from autoseg.training.engine import TrainingEngine
from autoseg.workspace.paths import FoldDirectory
from tests.support import (
    copy_task,
    edit_json,
    get_world_coordinates,
    make_geometry,
    plan_small_task,
    read_files,
    rewrite_image,
)


@pytest.fixture
def task(planned_task, tmp_path):
    return copy_task(planned_task, tmp_path / "work")


def read_case_rows(fold_path):
    with (fold_path / "cases.csv").open(encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def test_fold_converges_and_is_evaluated_only_on_its_held_out_cases(trained_task, phantom_dataset):
    fold_path = trained_task / "3d" / "fold0"
    validation_cases = json.loads((trained_task / "plan.json").read_text())["folds"][0]
    assert {row["case"] for row in read_case_rows(fold_path)} == set(validation_cases)
    assert not json.loads((fold_path / "run.json").read_text())["training_cases"].keys() & validation_cases
    assert Summary.load(fold_path / "summary.json").mean_dice > 0.85
    assert Image.open(fold_path / "curve.png").size == (1400, 400)
    for row in read_case_rows(fold_path):
        masks = [
            read_volume(directory / f"{row['case']}.nii.gz").array == LABELS[row["structure"]]
            for directory in (fold_path / "validation", phantom_dataset / "labelsTr")
        ]
        assert float(row["dice"]) == pytest.approx(2 * (masks[0] & masks[1]).sum() / np.sum(masks))


def test_finished_fold_is_replaced_only_with_overwrite(task):
    assert autoseg.train(task, fold="fold1")[0].is_new
    original_files = read_files(task / "3d")
    assert not autoseg.train(task, fold="fold1")[0].is_new
    for options in ({"fold": "fold1", "seed": 1}, {"fold": "cv", "steps": 3}):
        with pytest.raises(InputError, match="--overwrite"):
            autoseg.train(task, **options)
    assert read_files(task / "3d") == original_files
    autoseg.train(task, fold="fold1", seed=1, overwrite=True)
    assert read_files(task / "3d")["fold1/model.safetensors"] != original_files["fold1/model.safetensors"]


def test_locked_fold_is_rejected(task):
    with FoldDirectory(task / "3d" / "fold0").acquire_lock(), pytest.raises(InputError, match="being trained"):
        autoseg.train(task, fold="fold0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -5}, "steps must be >= 0, got -5"),
        ({"steps": 0}, "steps must be >= 1"),
        ({"seed": 2**32}, "seed must be between 0 and 4294967295, got 4294967296"),
        ({"fold": "fold5"}, "has no fold fold5"),
    ],
)
def test_invalid_arguments_are_rejected(task, options, message):
    with pytest.raises(InputError, match=message):
        autoseg.train(task, **options)


@pytest.mark.parametrize("interrupted_function", ["compute_case_metrics", "write_evaluation"])
def test_interrupted_validation_repeats_no_step_and_saves_the_model_once(task, tmp_path, interrupted_function):
    (expected,) = autoseg.train(copy_task(task, tmp_path / "uninterrupted"), fold="fold0")
    with mock.patch.object(Model, "save", autospec=True, side_effect=Model.save) as save_model:
        with (
            mock.patch(f"autoseg.cross_validation.fold_runner.{interrupted_function}", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            autoseg.train(task, fold="fold0")
        with mock.patch.object(TrainingEngine, "step", side_effect=AssertionError):
            (resumed,) = autoseg.train(task, fold="fold0")
    assert resumed.is_new
    assert save_model.call_count == 1
    assert read_files(resumed.folder).keys() == read_files(expected.folder).keys()
    for name in ("model.safetensors", "summary.json"):
        assert (resumed.folder / name).read_bytes() == (expected.folder / name).read_bytes()


def test_model_saved_before_validation_is_calibrated_on_resume(trained_task, tmp_path):
    """Format version 1 left such a fold if it was killed during validation."""
    fold = FoldDirectory(copy_task(trained_task, tmp_path) / "3d" / "fold0")
    model = Model.load(fold.model_path)
    Model(model.record.replace(calibration_samples={}), model.network).save(fold.model_path)
    fold.summary_path.unlink()
    with mock.patch.object(TrainingEngine, "step", side_effect=AssertionError):
        assert autoseg.train(tmp_path / trained_task.name, fold="fold0")[0].is_new
    assert fold.model_path.read_bytes() == (trained_task / "3d/fold0/model.safetensors").read_bytes()


def test_corrupt_model_is_trained_again(task, caplog):
    model_path = autoseg.train(task, fold="fold0")[0].folder / "model.safetensors"
    expected = model_path.read_bytes()
    model_path.write_bytes(expected[:-1])
    assert autoseg.train(task, fold="fold0")[0].is_new
    assert "is corrupt" in caplog.text
    assert model_path.read_bytes() == expected


def test_held_out_cases_do_not_affect_the_weights(task, dataset_copy, tmp_path):
    for case_name in json.loads((task / "plan.json").read_text())["folds"][0]:
        rewrite_image(dataset_copy / f"labelsTr/{case_name}.nii.gz", lambda labels: np.roll(labels, 2, axis=1))
        rewrite_image(dataset_copy / f"imagesTr/{case_name}_0000.nii.gz", lambda ct: ct + 300)
    modified_task = plan_small_task(dataset_copy, tmp_path / "modified")
    (modified_task / "plan.json").write_bytes((task / "plan.json").read_bytes())
    fold_paths = [autoseg.train(path, fold="fold0")[0].folder for path in (task, modified_task)]
    for fold_path in fold_paths:  # only the calibration may depend on the held-out cases
        model = Model.load(fold_path / "model.safetensors")
        Model(model.record.replace(calibration_samples={}), model.network).save(fold_path / "uncalibrated")
    assert len({(fold_path / "uncalibrated").read_bytes() for fold_path in fold_paths}) == 1


def test_training_with_overlapping_and_unannotated_structures_and_an_optional_channel(dataset_copy, tmp_path):
    for path in sorted((dataset_copy / "labelsTr").iterdir()):
        labels = read_volume(path)
        write_image(dataset_copy / "targetsTr" / path.name, Volume(np.isin(labels.array, (1, 2)), labels.geometry))
    unannotated = {f"phantom_00{index}": ["Kidney_L" if index % 2 else "Kidney_R"] for index in range(10)}
    for case_name, (name,) in unannotated.items():
        label_path = dataset_copy / f"labelsTr/{case_name}.nii.gz"
        rewrite_image(label_path, lambda labels, name=name: labels * (labels != LABELS[name]))
    (dataset_copy / "imagesTr/phantom_003_0001.nii.gz").unlink()
    (dataset_copy / "imagesTs/phantom_010_0001.nii.gz").unlink()
    extra_labels = {"targetsTr": {"=both/<b>": 1}}
    edit_json(
        dataset_copy / "dataset.json", extra_labels=extra_labels, unannotated=unannotated, optional_channels=["PET"]
    )
    (fold,) = autoseg.train(plan_small_task(dataset_copy, tmp_path / "work", steps=200), fold="fold0")
    assert all([row["structure"]] != unannotated[row["case"]] for row in read_case_rows(fold.folder))

    assert len(autoseg.predict(dataset_copy / "imagesTs", tmp_path / "out", fold.folder).written) == 3
    masks = {path.name: read_volume(path).array for path in (tmp_path / "out" / "phantom_010").iterdir()}
    assert (masks["=both%2F%3Cb%3E.nii.gz"] & masks["Kidney_L.nii.gz"]).sum() > 0.8 * masks["Kidney_L.nii.gz"].sum()
    summary = autoseg.evaluate(tmp_path / "out", dataset_copy / "labelsTs")
    assert min(summary.structures[name].get_mean("dice") for name in ("Kidney_L", "Kidney_R")) > 0.85


def test_regions_are_predicted_as_the_dataset_label_values(dataset_copy, tmp_path):
    for path in dataset_copy.glob("labelsT[rs]/*"):
        rewrite_image(path, lambda labels: np.where(labels == 1, 2, labels))
    regions = {"background": 0, "all": [1, 2, 5], "kidneys": [1, 2]}
    edit_json(dataset_copy / "dataset.json", labels=regions, regions_class_order=[5, 2])
    (fold,) = autoseg.train(plan_small_task(dataset_copy, tmp_path / "work", steps=120), fold="fold0")
    autoseg.predict(dataset_copy / "imagesTs", tmp_path / "out", fold.folder)
    prediction = read_volume(tmp_path / "out/phantom_010.nii.gz").array
    reference = read_volume(dataset_copy / "labelsTs/phantom_010.nii.gz").array
    for value in (2, 5):
        predicted_mask, reference_mask = prediction == value, reference == value
        assert (predicted_mask & reference_mask).sum() > 0.6 * (predicted_mask | reference_mask).sum()


def test_rgb_images_are_trained_and_predicted_in_2d(tmp_path):
    rng = np.random.default_rng(0)
    for directory_name in ("images", "labels"):
        (tmp_path / "set" / directory_name).mkdir(parents=True)
    for name in "abcdef":
        disk = np.linalg.norm(np.moveaxis(np.indices((40, 50)), 0, -1) - rng.uniform(12, 28, 2), axis=-1) < 9
        image = rng.uniform(0, 120, (40, 50, 3)) + disk[..., None] * [0, 100, 0]
        Image.fromarray(image.astype(np.uint8)).save(tmp_path / f"set/images/{name}.png")
        Image.fromarray(disk).save(tmp_path / f"set/labels/{name}.png")
    (fold,) = autoseg.train(plan_small_task(tmp_path / "set", tmp_path / "work", steps=60), fold="fold0")
    assert fold.name == "2d fold0"
    assert fold.summary.mean_dice > 0.9
    autoseg.predict(tmp_path / "set/images/f.png", tmp_path / "out", fold.folder)
    assert (np.array(Image.open(tmp_path / "out/f.png")) == 255 * disk).mean() > 0.98


def test_default_plan_learns_a_small_target_that_is_absent_from_most_cases(tmp_path):
    rng, geometry = np.random.default_rng(0), make_geometry((64, 64, 64))
    coordinates = get_world_coordinates(geometry)
    for index in range(20):
        target = (np.linalg.norm(coordinates - rng.uniform(-25, 25, 3), axis=-1) < 1.8) & (index % 4 == 0)
        assert target.mean() < 1.2e-4
        image = rng.normal(100, 10, geometry.shape) + 50 * target
        write_image(tmp_path / f"set/imagesTr/case_{index}_0000.nii.gz", Volume(image.astype(np.int16), geometry))
        write_image(tmp_path / f"set/labelsTr/case_{index}.nii.gz", Volume(target, geometry))
    write_json(tmp_path / "set/dataset.json", {"channel_names": {"0": "MR"}, "labels": {"background": 0, "spot": 1}})
    task = autoseg.plan(tmp_path / "set", budget="30s", profile="laptop", workdir=tmp_path / "work").folder
    (fold,) = autoseg.train(task, fold="fold0")
    assert fold.summary.mean_dice > 0.7
