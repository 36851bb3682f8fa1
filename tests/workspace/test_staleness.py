"""The model files in these tests are placeholders: staleness depends only on their digests."""

import subprocess
import sys

import pytest

from autoseg.core.errors import InputError
from autoseg.core.files import compute_file_digest, write_json, write_text
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import BUILT_IN_PROFILES, PlanningOptions, Selection, SourceModelInfo, TaskRecord
from autoseg.workspace import staleness
from autoseg.workspace.paths import TaskDirectory
from tests.support import make_model_config

CASE_HASHES = {"case0": "hash0", "case1": "hash1"}
TASK = TaskRecord(
    dataset_path="data",
    relative_dataset_path="data",
    options=PlanningOptions(budget_seconds=None, profile=BUILT_IN_PROFILES["laptop"], channels=None),
    data_hash="hash",
    case_hashes=CASE_HASHES,
    patients={},
    plan_digest="",
    metadata_digest=None,
)


def make_plan(**training):
    config = make_model_config(**training)
    return Plan(
        channels=config.channels,
        structures=config.structures,
        configurations={"3d": config.to_configuration()},
        recommended="3d",
        estimates={},
        rationale={},
        folds=[["case0"], ["case1"]],
    )


PLAN, EDITED_PLAN = make_plan(), make_plan(batch_size=4)


def write_finished_fold(fold, plan=PLAN, **overrides):
    staleness.build_fold_run(plan, CASE_HASHES, "3d", fold.fold_name, **overrides).save(fold.run_path)
    write_text(fold.model_path, str(fold.path))
    write_text(fold.summary_path, "{}")


def write_selection(directory, configurations):
    digests = staleness.compute_model_digests(directory, PLAN, [configurations])
    selection = Selection(
        configurations=configurations,
        largest_only=(),
        dice={"+".join(configurations): 1},
        chosen_dice=1,
        models=digests,
    )
    selection.save(directory.selection_path)
    return selection


@pytest.fixture
def directory(tmp_path):
    directory = TaskDirectory(tmp_path / "Task")
    PLAN.save(directory.plan_path)
    TASK.save(directory.record_path)
    for fold in directory.get_folds(["3d", "CT/3d"], PLAN.fold_names):
        write_finished_fold(fold)
    return directory


def test_fold_is_stale_after_plan_or_data_change(directory):
    fold = directory.get_fold("3d", "fold0")
    assert staleness.is_fold_current(fold, PLAN, CASE_HASHES)
    assert not staleness.is_fold_current(fold, EDITED_PLAN, CASE_HASHES)
    assert not staleness.is_fold_current(fold, PLAN, CASE_HASHES | {"case1": "changed"})
    assert staleness.find_current_folds(directory, EDITED_PLAN, TASK, "3d") == []
    with pytest.raises(InputError, match=r"before plan\.json changed"):
        staleness.check_folds_current(directory, EDITED_PLAN, TASK, "3d")


def test_steps_and_seed_overrides_keep_fold_current(directory):
    fold = directory.get_fold("3d", "fold0")
    write_finished_fold(fold, steps=7, seed=3)
    assert staleness.is_fold_current(fold, PLAN, CASE_HASHES)
    assert not staleness.is_fold_current(fold, PLAN, CASE_HASHES, ignore_steps=False)
    assert staleness.read_total_steps(fold) == 7


def test_other_run_requires_overwrite(directory):
    fold, run = directory.get_fold("3d", "fold0"), staleness.build_fold_run(PLAN, CASE_HASHES, "3d", "fold0", seed=1)
    assert staleness.find_unfinished_runs({fold: run}) == {fold: run}
    staleness.check_overwrite(fold, run, overwrite=True)
    with pytest.raises(InputError, match="20 steps, seed 0"):
        staleness.check_overwrite(fold, run, overwrite=False)


def test_stale_folds_are_removed_with_selection(directory):
    write_selection(directory, ("3d",))
    with pytest.raises(InputError, match="3d fold0, 3d fold1"):
        staleness.find_stale_folds(directory, EDITED_PLAN, CASE_HASHES, overwrite=False)
    staleness.remove_stale_folds(directory, staleness.find_stale_folds(directory, EDITED_PLAN, CASE_HASHES, True))
    assert directory.find_started_folds() == []
    assert not directory.selection_path.exists()


def test_selection_is_stale_after_plan_edit(directory):
    write_selection(directory, ("3d",))
    assert staleness.read_selected_configurations(directory) == ["3d"]
    EDITED_PLAN.save(directory.plan_path)
    assert staleness.read_selected_configurations(directory) == []


def test_selection_is_stale_after_model_change(directory):
    selection = write_selection(directory, ("3d",))
    write_finished_fold(directory.get_fold("3d", "full"), EDITED_PLAN)
    assert len(staleness.find_selected_models(directory, PLAN, TASK, selection)) == 2
    write_text(directory.get_fold("3d", "fold1").model_path, "retrained")
    assert staleness.find_selected_models(directory, PLAN, TASK, selection) == []


def test_channel_subset_models_are_stale_after_plan_edit(directory):
    selection, task_hash = write_selection(directory, ("CT/3d",)), staleness.compute_task_hash(PLAN, TASK)
    write_json(directory.comparison_path, {"format": "autoseg-comparison", "version": 1, "task_key": task_hash})
    for plan, expected_count in ((PLAN, 2), (EDITED_PLAN, 0)):
        compared_models = staleness.find_compared_models(directory, plan, TASK, task_hash, selection.models, ["CT/3d"])
        assert len(compared_models) == expected_count
        assert len(staleness.find_selected_models(directory, plan, TASK, selection)) == expected_count


def test_plan_comparison_ignores_rationale():
    assert staleness.is_same_plan(PLAN, PLAN.replace(rationale={"data": {"folds": "reworded"}}))
    assert not staleness.is_same_plan(PLAN, EDITED_PLAN)


def test_initial_weights_are_stale_after_file_change(directory):
    write_text(directory.source_model_path, "source")
    write_text(directory.initial_weights_path, "initial")
    make_plan(initial_weights_digest=compute_file_digest(directory.initial_weights_path)).save(directory.plan_path)
    source = SourceModelInfo(digest=compute_file_digest(directory.source_model_path), scan_digests=None)
    assert staleness.has_current_initial_weights(directory, source)
    write_text(directory.initial_weights_path, "changed")
    assert not staleness.has_current_initial_weights(directory, source)


def test_import_loads_no_heavy_library():
    code = "import sys, autoseg.workspace.staleness; print({'pydantic', 'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
