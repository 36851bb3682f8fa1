"""Plan edits, replanning and moved directories, in combination with training."""

import json
import shutil

import pytest

import autoseg
from autoseg import InputError
from tests.planning.tasks import plan_dataset
from tests.support import copy_task, edit_json, read_files


def test_replanning_preserves_trained_folds_and_edits_without_overwrite(phantom_dataset, tmp_path):
    task_directory = plan_dataset(phantom_dataset, tmp_path).folder
    autoseg.train(task_directory, fold="fold0", steps=1)
    task_files = read_files(tmp_path)
    with pytest.raises(InputError, match="3d fold0"):
        plan_dataset(phantom_dataset, tmp_path, budget="2min")
    assert read_files(tmp_path) == task_files
    plan_dataset(phantom_dataset, tmp_path, budget="2min", overwrite=True)
    assert not (task_directory / "3d/fold0").exists()
    edit_json(task_directory / "plan.json", recommended="2d")
    assert plan_dataset(phantom_dataset, tmp_path, budget="2min").plan.recommended == "2d"
    with pytest.raises(InputError, match="has been edited"):
        plan_dataset(phantom_dataset, tmp_path, budget="3min")


def test_edited_plan_can_add_levels(planned_task, tmp_path):
    plan_path = copy_task(planned_task, tmp_path) / "plan.json"
    document = json.loads(plan_path.read_text())
    configuration = document["configurations"]["3d"]
    level = {"feature_count": 4, "stride": [2, 2, 2], "kernel_size": [3, 3, 3], "block_count": 1}
    configuration["network"]["levels"][1:] = [level] * 5
    configuration["training"]["patch_size"] = [32, 32, 32]
    plan_path.write_text(json.dumps(document))
    (result,) = autoseg.train(plan_path.parent, fold="fold0", steps=1)
    assert result.summary.overall.cases == 2


def test_work_directory_and_dataset_can_be_moved_together_or_separately(phantom_dataset, tmp_path):
    dataset_root = shutil.copytree(phantom_dataset, tmp_path / "first" / "Set")
    autoseg.train(plan_dataset(dataset_root, tmp_path / "first" / "work").folder, fold="fold0", steps=1)
    moved_directory = (tmp_path / "first").rename(tmp_path / "second")
    work_directory = moved_directory / "work"
    assert not autoseg.train("Se", fold="fold0", steps=1, workdir=work_directory)[0].is_new
    dataset_root = (moved_directory / "Set").rename(tmp_path / "Set")
    with pytest.raises(InputError, match="no longer exists"):
        autoseg.train("Se", fold="fold0", steps=1, workdir=work_directory)
    assert not plan_dataset(dataset_root, work_directory).is_new
    assert not autoseg.train("Se", fold="fold0", steps=1, workdir=work_directory)[0].is_new


def test_run_with_another_option_does_not_reset_the_budget(phantom_dataset, tmp_path):
    plan_dataset(phantom_dataset, tmp_path, budget="2min")
    with pytest.raises(InputError, match="planned with --budget"):
        autoseg.run(phantom_dataset, memory="4GB", workdir=tmp_path)
