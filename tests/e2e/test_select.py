import functools
import shutil

import numpy as np
import pytest

import autoseg
from autoseg import InputError
from autoseg.core.segmentation import Crop, ProbabilityMaps
from autoseg.cross_validation.out_of_fold import save_probabilities
from autoseg.evaluation.summary import Summary
from autoseg.io.images import read_volume
from autoseg.io.phantoms import LABELS
from tests.support import copy_task, plan_small_task, rewrite_image

STRUCTURE_NAMES = ["Kidney_L", "Kidney_R", "Lesion"]


@pytest.fixture(scope="module")
def finished_task(build_once, phantom_dataset):
    """A read-only task after `run --both`."""

    def run_both_configurations(work_directory):
        plan_small_task(phantom_dataset, work_directory, steps=1)
        result = autoseg.run(phantom_dataset, both=True, workdir=work_directory)
        assert result.selection.dice.keys() == {"2d", "3d", "2d+3d"}

    return build_once("both_configurations", run_both_configurations) / phantom_dataset.name


@pytest.fixture
def task(finished_task, tmp_path):
    """A copy without the selection."""
    return shutil.copytree(finished_task, tmp_path / "task", ignore=shutil.ignore_patterns("selection"))


def write_probabilities(task, dataset_directory, configuration, transform, directory_name="scores"):
    """Set a configuration's out-of-fold probabilities to `transform(reference_mask, structure_name)`."""
    for path in task.glob(f"{configuration}/*/scores/*.npz"):
        labels = read_volume(dataset_directory / "labelsTr" / f"{path.stem}.nii.gz")
        maps = {
            name: Crop.from_array(transform((labels.array == LABELS[name]).astype(np.float16), name))
            for name in STRUCTURE_NAMES
        }
        probabilities = ProbabilityMaps(labels.geometry, maps)
        save_probabilities(path.parents[1] / directory_name / path.name, probabilities, STRUCTURE_NAMES)


@pytest.fixture
def replace_probabilities(task, phantom_dataset):
    return functools.partial(write_probabilities, task, phantom_dataset)


def split_mask(mask, structure_name):
    mask[round(np.argwhere(mask)[:, 0].mean())] = 0
    return mask


def test_best_configuration_is_selected_and_postprocessed_only_where_dice_improves(task, replace_probabilities):
    def add_components(mask, structure_name):
        mask[:2, :2, :2] = structure_name == "Kidney_L"
        mask[-4:, -4:, -4:] = structure_name == "Lesion"
        return split_mask(mask, structure_name) if structure_name == "Kidney_R" else mask

    replace_probabilities("2d", add_components)
    replace_probabilities("3d", lambda mask, structure_name: np.roll(mask, 4, axis=0))
    result = autoseg.select(task)
    assert result.selection.configurations == ("2d",)
    assert result.selection.largest_only == ("Lesion",)
    assert result.summary.structures["Kidney_L"].get_mean("dice") == 1
    assert result.summary.structures["Kidney_R"].get_mean("dice") > 0.85
    assert not autoseg.select(task).is_new
    models = autoseg.Predictor(task).resolved_models
    assert {path.parents[1].name for path in models.paths} == {"2d"}
    assert len(models.paths) == 5
    assert models.postprocessing.largest_only == ("Lesion",)


def test_second_lesion_of_one_patient_rules_out_largest_component(dataset_copy, tmp_path):
    def add_lesion(labels):
        labels[2:7, 2:8, 2:8] = LABELS["Lesion"]
        return labels

    rewrite_image(dataset_copy / "labelsTr" / "phantom_004.nii.gz", add_lesion)
    task = plan_small_task(dataset_copy, tmp_path / "work", steps=1)
    autoseg.train(task, "3d", "cv")

    def add_false_positive(mask, structure_name):
        mask[-5:, -5:, -5:] = structure_name == "Lesion"
        return mask

    write_probabilities(task, dataset_copy, "3d", add_false_positive)
    assert "Lesion" not in autoseg.select(task).selection.largest_only


def test_threshold_is_selected_and_applied_in_prediction(task, replace_probabilities):
    for configuration in ("2d", "3d"):
        replace_probabilities(configuration, lambda mask, name: mask * np.float16(0.35 if name == "Lesion" else 1))
    selection = autoseg.select(task).selection
    assert selection.thresholds == {"Lesion": 0.3}
    assert selection.dice["3d"] == pytest.approx(2 / 3)
    assert selection.nested_dice == 1
    assert autoseg.Predictor(task).resolved_models.postprocessing.thresholds == {"Lesion": 0.3}


def test_peak_probability_is_selected_to_remove_uncertain_components(task, replace_probabilities):
    def add_uncertain_components(mask, structure_name):
        if structure_name == "Lesion":  # its rim is as uncertain as the false positive, so no threshold separates them
            mask *= 0.75
            mask[tuple(np.argwhere(mask)[0])] = 1
            mask[-8:, -8:, -8:] = 0.75
        return mask

    for configuration in ("2d", "3d"):
        replace_probabilities(configuration, add_uncertain_components)
    result = autoseg.select(task)
    assert result.selection.min_peak_probabilities == {"Lesion": 0.8}
    assert result.selection.nested_dice == 1
    assert Summary.load(result.folder / "nested" / "summary.json").mean_dice == 1
    assert autoseg.Predictor(task).resolved_models.postprocessing.min_peak_probabilities == {"Lesion": 0.8}


def test_mirroring_is_selected_if_it_improves_dice(task, replace_probabilities, phantom_dataset):
    for configuration in ("2d", "3d"):
        replace_probabilities(configuration, lambda mask, name: np.roll(mask, 2, axis=0))
        write_probabilities(task, phantom_dataset, configuration, lambda mask, name: mask, "scores/mirrored")
    selection = autoseg.select(task).selection
    assert selection.mirror_tta
    assert selection.chosen_dice == 1
    assert autoseg.Predictor(task).mirror_tta


def test_plan_can_force_largest_component_postprocessing(task, replace_probabilities):
    replace_probabilities("2d", split_mask)
    replace_probabilities("3d", split_mask)
    for path in (task / "plan.json", *task.glob("*/*/run.json")):
        path.write_text(path.read_text().replace('"keep_largest_component": false', '"keep_largest_component": true'))
    selection = autoseg.select(task).selection
    assert selection.largest_only == tuple(STRUCTURE_NAMES)
    assert selection.chosen_dice < 0.7  # about half of each split mask is removed


def test_ensemble_is_selected_if_errors_are_complementary(task, replace_probabilities, phantom_dataset, tmp_path):
    def attenuate_columns(parity):
        return lambda mask, name: mask * np.where(np.arange(mask.shape[2]) % 2 == parity, 0.3, 1).astype(np.float16)

    replace_probabilities("2d", attenuate_columns(0))
    replace_probabilities("3d", attenuate_columns(1))
    selection = autoseg.select(task).selection
    assert selection.configurations == ("2d", "3d")
    assert selection.chosen_dice == 1
    result = autoseg.predict(phantom_dataset / "imagesTs", tmp_path / "out", task)
    assert result.model.startswith("task: all folds of 2d and 3d")


def test_retrained_fold_makes_the_selection_stale(task, replace_probabilities, caplog):
    replace_probabilities("2d", lambda mask, structure_name: mask)
    autoseg.select(task)
    assert autoseg.status(task)[0].selected == ["2d"]
    autoseg.train(task, "2d", "fold2", seed=1, overwrite=True)
    assert autoseg.status(task)[0].selected == []
    assert "as selected" not in autoseg.Predictor(task).resolved_models.description
    assert "have changed" in caplog.text
    assert autoseg.select(task).is_new


def test_finished_run_hashes_its_dataset_once(finished_task, phantom_dataset, tmp_path, monkeypatch):
    copy_task(finished_task, tmp_path)
    monkeypatch.setattr("autoseg.planning.task_context.compute_case_hashes", None)
    assert not autoseg.run(phantom_dataset, both=True, workdir=tmp_path).is_new


def test_unfinished_cross_validation_is_rejected(trained_task, tmp_path):
    with pytest.raises(InputError, match="all 5 folds finished"):
        autoseg.select(copy_task(trained_task, tmp_path))


def test_stale_folds_are_excluded_from_prediction(task):
    plan_path = task / "plan.json"
    plan_path.write_text(plan_path.read_text().replace('"intensity_strength": 1.0', '"intensity_strength": 0.5'))
    autoseg.train(task, "3d", "fold2", overwrite=True)
    assert autoseg.Predictor(task).resolved_models.description.endswith("3d: fold2")


def test_failed_select_keeps_the_previous_selection(task, tmp_path):
    summary_path = task / "2d/fold0/summary.json"
    moved_path = summary_path.rename(tmp_path / "summary.json")
    previous_selection = autoseg.select(task).selection
    moved_path.rename(summary_path)
    shutil.rmtree(task / "2d/fold0/scores")
    with pytest.raises((InputError, OSError)):
        autoseg.select(task)
    assert previous_selection.description in autoseg.Predictor(task).resolved_models.description
