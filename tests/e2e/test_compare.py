import csv
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import autoseg
from autoseg import InputError
from autoseg.api.report import refresh_report
from autoseg.cli.app import app
from autoseg.core.segmentation import Crop, ProbabilityMaps
from autoseg.cross_validation.out_of_fold import save_probabilities
from autoseg.inference.model import Model
from autoseg.io.images import read_volume
from autoseg.io.phantoms import LABELS, write_phantom_dataset
from autoseg.reporting.formatting import PIXEL_UNITS
from autoseg.reporting.sections.comparison import format_comparison
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import FoldRun
from autoseg.workspace.paths import TaskDirectory
from tests.cli.json_fields import INTERVAL_FIELDS, assert_summary_fields
from tests.support import edit_json, make_model_config, plan_small_task, read_files, rewrite_image

STRUCTURE_NAMES = ["Kidney_L", "Kidney_R", "Lesion"]
FOLDS = (("phantom_000", "phantom_003"), ("phantom_001", "phantom_002"))
REPORT_FUNCTION = "autoseg.api.compare.refresh_report"
TASK_NAME = "Task07_Phantoms"


@pytest.fixture(scope="module", autouse=True)
def disable_report():
    """Rendering the report dominates the run time, so only one test does it."""
    with mock.patch(REPORT_FUNCTION, return_value=None):
        yield


@pytest.fixture(scope="module")
def comparison_root(build_once):
    """A dataset and a compared task that has an edited plan, and a fold with non-default steps and seed."""

    def run_comparison(root):
        write_phantom_dataset(root / TASK_NAME, 4, 1)
        task = plan_small_task(root / TASK_NAME, root / "work")
        config = make_model_config(grid={"spacing": [6, 6, 6], "spacing_tolerance": 1.25}, steps=1)
        plan = Plan.load(task / "plan.json")
        plan.replace(folds=FOLDS, configurations={"3d": config.to_configuration()}, recommended="3d").save(
            task / "plan.json"
        )
        autoseg.train(task, "3d", "fold1", steps=2, seed=3)
        original_files = read_files(task / "3d" / "fold1")
        assert autoseg.compare(task, ["pet", ["PET", "CT"], "CT"]).is_new
        assert read_files(task / "3d" / "fold1") == original_files

    return build_once("channel_comparison", run_comparison)


@pytest.fixture
def dataset_path(comparison_root):
    return comparison_root / TASK_NAME


@pytest.fixture
def work_directory(comparison_root, tmp_path):
    return shutil.copytree(comparison_root / "work", tmp_path / "work")


@pytest.fixture
def compare_with_probabilities(work_directory, dataset_path):
    """Sets each subset's out-of-fold probabilities to a transform of the labels, and returns the new candidates."""

    def run_comparison(**transforms):
        task = TaskDirectory.find_by_name("Task07", work_directory)
        shutil.rmtree(task.comparison_path.parent)
        for subset_name, transform in transforms.items():
            for index, case_names in enumerate(FOLDS):
                fold = task.get_fold("3d" if subset_name == "all_channels" else f"{subset_name}/3d", f"fold{index}")
                for case_name in case_names:
                    labels = read_volume(dataset_path / "labelsTr" / f"{case_name}.nii.gz")
                    arrays = {
                        name: transform((labels.array == LABELS[name]).astype(np.float16)) for name in STRUCTURE_NAMES
                    }
                    geometry = labels.geometry.crop(tuple(slice(0, size) for size in arrays["Lesion"].shape))
                    maps = ProbabilityMaps(geometry, {name: Crop.from_array(array) for name, array in arrays.items()})
                    save_probabilities(fold.get_probabilities_path(case_name), maps, STRUCTURE_NAMES)
        candidates = autoseg.compare("Task07", ["PET", "CT"], workdir=work_directory).study.candidates
        return {candidate.name: candidate for candidate in candidates}

    return run_comparison


def test_subsets_differ_only_in_their_channels(work_directory):
    task_names = [task.name for task in autoseg.status(workdir=work_directory)]
    assert sorted(task_names) == [TASK_NAME, f"{TASK_NAME}@CT", f"{TASK_NAME}@PET"]
    for fold_name, steps, seed in (("fold0", 1, 0), ("fold1", 2, 3)):
        task_run, ct_run, pet_run = (
            FoldRun.load(TaskDirectory.find_by_name(name, work_directory).get_fold("3d", fold_name).run_path)
            for name in ("Task07", "Task07@CT", "task07@P")
        )
        assert [channel.name for channel in (*ct_run.config.channels, *pet_run.config.channels)] == ["CT", "PET"]
        assert (ct_run.seed, pet_run.seed, ct_run.config.training.stages[0].steps) == (seed, seed, steps)
        assert ct_run.validation_cases.keys() == pet_run.validation_cases.keys() == task_run.validation_cases.keys()
        expected = task_run.config.to_configuration()
        assert ct_run.config.to_configuration() == expected
        # The PET's 5 mm spacing is within the tolerance of the plan's 6 mm, but must be resampled like the CT.
        assert pet_run.config.to_configuration() == expected.replace(grid=expected.grid.replace(spacing_tolerance=1))


def test_command_parses_a_channel_list_and_is_idempotent(work_directory):
    original_files = read_files(work_directory)
    arguments = ["compare", "Task07", "--channels", "PET", "CT", "--workdir", str(work_directory)]
    text = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert "Compared already" in text
    assert "Paired difference from CT-PET" in text
    assert "average is the ensemble of PET, CT" in text
    assert read_files(work_directory) == original_files
    with mock.patch(REPORT_FUNCTION, refresh_report):
        result = CliRunner().invoke(app, [*arguments, "--average", "CT,PET+CT", "--average", "CT+PET", "--json"])
    assert "average2" in (work_directory / TASK_NAME / "report.html").read_text()
    averages = [candidate["average_of"] for candidate in json.loads(result.stdout)["study"]["candidates"][3:]]
    assert averages == [["CT-PET", "CT"], ["PET", "CT"]]


def test_json_output_has_version_1_fields(work_directory):
    arguments = ["compare", "Task07", "--channels", "PET", "CT", "--workdir", str(work_directory), "--json"]
    output = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert list(output) == ["folder", "study", "is_new", "report", "units"]
    assert output["units"] == {"length": "mm", "volume": "ml", "volume_word": "volume", "per_ml": 1.0}
    assert list(output["study"]) == ["reference", "candidates", "differences", "task_key", "models"]
    candidate, difference = output["study"]["candidates"][0], output["study"]["differences"][0]
    assert list(candidate) == ["name", "channels", "average_of", "configurations", "summary", "against_volume"]
    assert_summary_fields(candidate["summary"])
    volume_dependence = candidate["against_volume"]["Lesion"]
    assert list(volume_dependence) == ["pearson", "spearman", "thirds"]
    assert list(volume_dependence["thirds"][0]) == ["smallest_ml", "largest_ml", "cases", "means"]
    assert list(difference) == ["first", "second", "overall", "structures"]
    assert list(difference["overall"]["dice"]) == INTERVAL_FIELDS


def test_structure_outside_a_field_of_view_is_missed_without_affecting_the_average(
    work_directory, compare_with_probabilities
):
    candidates = compare_with_probabilities(
        all_channels=lambda mask: mask, CT=lambda mask: 0.6 * mask, PET=lambda mask: mask[:, :, :20]
    )
    dice = {
        name: [candidate.summary.structures[structure].get_mean("dice") for structure in STRUCTURE_NAMES[:2]]
        for name, candidate in candidates.items()
    }
    assert dice["CT-PET"] == dice["CT"] == dice["average"] == [1, 1]
    assert sorted(dice["PET"]) == [0, 1]
    with (work_directory / TASK_NAME / "comparison" / "differences.csv").open() as stream:
        rows = [
            row
            for row in csv.DictReader(stream)
            if (row["first"], row["second"], row["metric"]) == ("PET", "CT-PET", "dice")
        ]
    assert sorted(float(row["mean"]) for row in rows if row["structure"].startswith("Kidney")) == [-1, 0]


def test_average_is_selected_predicted_and_exported(work_directory, dataset_path, compare_with_probabilities, tmp_path):
    def attenuate_columns(parity):
        return lambda mask: mask * np.where(np.arange(mask.shape[2]) % 2 == parity, 0.3, 1).astype(np.float16)

    def predict_lesion(model):
        predictor = autoseg.Predictor(model, workdir=work_directory)
        return predictor.predict(dataset_path / "imagesTs", force=True).probabilities("Lesion")

    compare_with_probabilities(
        all_channels=lambda mask: np.roll(mask, 1, axis=0), CT=attenuate_columns(0), PET=attenuate_columns(1)
    )
    selection = autoseg.select("Task07", workdir=work_directory).selection
    assert selection.configurations == ("PET/3d", "CT/3d")
    assert selection.chosen_dice == 1
    assert autoseg.select("Task07", workdir=work_directory).is_new is False
    autoseg.export("Task07@average", tmp_path / "average.zip", workdir=work_directory)

    average, ct_only = predict_lesion(None), predict_lesion("Task07@CT")
    assert average.geometry.is_same_grid(ct_only.geometry)
    assert not average.geometry.is_same_grid(predict_lesion("Task07@PET").geometry)
    assert 0 < np.abs(average.array - ct_only.array).max() < 0.5
    for model in ("Task07@average", tmp_path / "average.zip"):
        assert np.array_equal(predict_lesion(model).array, average.array)


def test_caveat_and_planned_postprocessing_apply_to_derived_metrics(work_directory, compare_with_probabilities):
    def add_false_positive(mask):
        mask[:2, :2, :2] = 1
        return mask

    edit_json(work_directory / f"{TASK_NAME}@CT" / "3d" / "fold1" / "summary.json", caveat="Too high.")
    candidates = compare_with_probabilities(
        all_channels=lambda mask: np.roll(add_false_positive(mask), 1, axis=0),
        CT=add_false_positive,
        PET=add_false_positive,
    )
    assert [candidates[name].summary.caveat for name in ("CT", "PET", "average")] == ["Too high.", None, "Too high."]
    assert candidates["CT"].summary.mean_dice < 1
    assert autoseg.select("Task07", workdir=work_directory).summary.caveat == "Too high."

    for path in (*work_directory.glob("*/plan.json"), *work_directory.glob("*/3d/*/run.json")):
        path.write_text(path.read_text().replace('"keep_largest_component": false', '"keep_largest_component": true'))
    assert compare_with_probabilities()["CT"].summary.mean_dice == 1


def test_subset_of_a_fine_tuned_task_starts_from_the_same_source(work_directory, dataset_path):
    task = plan_small_task(dataset_path, work_directory, steps=1, name="tuned", source="Task07")
    Plan.load(task / "plan.json").replace(folds=FOLDS).save(task / "plan.json")
    autoseg.compare(task, ["CT", "PET"], averages=[])
    task_weight, pet_weight = (
        Model.load(path / "start.safetensors").network.encoder[0][0].convolution.weight
        for path in (task, work_directory / "tuned@PET")
    )
    assert task_weight[:, 1].equal(pet_weight[:, 0])
    assert not autoseg.compare(task, ["CT", "PET"], averages=[]).is_new


def test_registered_channel_cannot_be_the_reference(work_directory):
    plan = Plan.load(plan_path := work_directory / TASK_NAME / "plan.json")
    registered_channel = plan.channels[1].replace(registration={"transform_type": "rigid"})
    plan.replace(channels=[plan.channels[0], registered_channel]).save(plan_path)
    shutil.rmtree(plan_path.parent / "3d")
    with pytest.raises(InputError, match="cannot be the reference channel"):
        autoseg.compare("Task07", ["CT", "PET"], workdir=work_directory)


def test_average_checks_every_input_channel(work_directory, dataset_path, tmp_path):
    input_directory = shutil.copytree(dataset_path / "imagesTs", tmp_path / "scans")
    rewrite_image(next(input_directory.glob("*_0000.nii.gz")), lambda ct: ct + 1000)
    with pytest.raises(InputError, match=r"\(channel CT\)"):
        autoseg.Predictor("Task07@average", workdir=work_directory).predict(input_directory)


def test_stale_results_are_neither_used_nor_replaced_without_overwrite(work_directory, caplog):
    autoseg.train("Task07@CT", "3d", "fold0", seed=9, overwrite=True, workdir=work_directory)
    with pytest.raises(InputError, match="compare` again"):
        autoseg.Predictor("Task07@average", workdir=work_directory)
    assert list(autoseg.select("Task07", workdir=work_directory).selection.dice) == ["3d"]
    assert "average is skipped" in caplog.text
    with pytest.raises(InputError, match="--overwrite"):
        autoseg.compare("Task07", ["CT", "PET"], workdir=work_directory)
    edit_json(work_directory / TASK_NAME / "plan.json", folds=FOLDS[::-1])
    with pytest.raises(InputError, match=r"before plan\.json changed"):
        autoseg.compare("Task07", ["CT", "PET"], overwrite=True, workdir=work_directory)
    shutil.rmtree(work_directory / TASK_NAME / "3d")
    with pytest.raises(InputError, match="more than its channels"):
        autoseg.compare("Task07", ["CT", "PET"], workdir=work_directory)


@pytest.mark.parametrize(
    ("channels", "averages", "message"),
    [
        (["CT,PET"], None, "two or more different"),
        (["CT", "MR"], None, "no channel MR"),
        (["CT,", "PET"], None, "empty channel name"),
        (["CT"], [["CT", "PET"]], "--average needs two or more of the compared"),
        (["CT"], [["CT"]], "--average needs two or more of the compared"),
    ],
)
def test_invalid_arguments_are_rejected(work_directory, channels, averages, message):
    with pytest.raises(InputError, match=message):
        autoseg.compare("Task07", channels, averages=averages, workdir=work_directory)


def test_tables_of_raster_images_use_pixel_units(work_directory):
    result = autoseg.compare("Task07", ["PET", "CT"], workdir=work_directory)
    max_volume_ml = result.study.candidates[0].against_volume["Lesion"].thirds[-1].largest_ml
    physical_text = format_comparison(result.study, result.units)
    pixel_text = format_comparison(result.study, PIXEL_UNITS)
    assert f"-{max_volume_ml:.3g} ml" in physical_text
    assert "HD95 mm" in physical_text
    assert f"-{1000 * max_volume_ml:.0f} px" in pixel_text
    assert "HD95 px" in pixel_text
    assert " ml" not in pixel_text
