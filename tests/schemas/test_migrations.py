"""Commit df64998 wrote plan_version_1.json and computed the expected hashes."""

import copy
from pathlib import Path

import pytest

from autoseg.core.errors import InputError
from autoseg.core.files import read_json
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import BUILT_IN_PROFILES, PlanningOptions, SourceModelInfo, TrainingProgress
from autoseg.schemas.versioning import compute_config_hash, to_version_1_json

PLAN_PATH = Path(__file__).with_name("plan_version_1.json")


@pytest.fixture
def document():
    return read_json(PLAN_PATH)


def test_plan_migration_preserves_every_value(document):
    converted = to_version_1_json(Plan.load(PLAN_PATH))
    assert converted | {"format": "autoseg-plan", "version": 1} == document


def test_first_stage_and_later_stages_become_one_list():
    first_stage, second_stage = Plan.load(PLAN_PATH).configurations["2d"].training.stages
    assert (first_stage.steps, second_stage.steps) == (10, 5)
    assert first_stage.augmentation.affine_probability == 0.71
    assert first_stage.frozen_batch_norm_fraction == 0.31
    assert first_stage.reduced_augmentation_fraction == 0.32
    assert first_stage.weight_averaging_fraction == 0.33
    assert second_stage.validation.early_stopping_validation_count == 4


def test_migration_does_not_modify_its_input(document):
    original_document = copy.deepcopy(document)
    Plan.from_json(document, "plan.json")
    assert document == original_document


def test_migrated_plan_is_saved_as_version_2(tmp_path):
    plan = Plan.load(PLAN_PATH)
    plan.save(tmp_path / "plan.json")
    assert read_json(tmp_path / "plan.json")["version"] == 2
    assert Plan.load(tmp_path / "plan.json") == plan


def test_config_hashes_equal_those_of_version_1():
    plan = Plan.load(PLAN_PATH)
    config, source = plan.get_model_config("2d"), SourceModelInfo(digest="d", scan_digests=None)
    options = PlanningOptions(budget_seconds=30, profile=BUILT_IN_PROFILES["laptop"], channels=None, source=source)
    assert compute_config_hash("data", plan.folds, {"2d": config}) == "507ef5b6f304540338704598"
    assert compute_config_hash(config.channels, config.structures, config.grid) == "ecf4963317c66457ce31b127"
    assert compute_config_hash(options) == "642a5cb0bd9f42f7dbfcfb00"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch": 0}, "batch_size"),
        ({"augmentation": 3}, r"stages\.0\.augmentation"),
        ({"later_stages": 3}, "stages"),
        ({"stesp": 3}, "stesp"),
        ({"stages": [{"steps": 1}]}, "requires version 2"),
        ({"batch_size": 4}, "requires version 2"),
    ],
)
def test_invalid_edit_of_version_1_plan_is_rejected(document, change, message):
    document["configurations"]["2d"]["training"] |= change
    with pytest.raises(InputError, match=rf"plan\.json \(version 1.*{message}"):
        Plan.from_json(document, "plan.json")


def test_checkpoint_stage_is_migrated():
    stage = {"number": 1, "first_step": 10, "best_dice": 0.5, "since_best": 2, "rate_scale": 0.2}
    progress = TrainingProgress.from_json({"format": "autoseg-checkpoint", "version": 1, "stage": stage}, "curve.json")
    assert (progress.stage.index, progress.stage.validations_since_best) == (1, 2)
    assert progress.stage.learning_rate_scale == 0.2
