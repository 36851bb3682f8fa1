import subprocess
import sys

import pytest

import autoseg
from autoseg import InputError
from autoseg.inference.model_resolution import resolve_models
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import TaskRecord
from autoseg.workspace.staleness import build_fold_run
from tests.support import copy_task

MODEL_PATH = "3d/fold0/model.safetensors"


def edit_plan(task_directory):
    document = Plan.load(task_directory / "plan.json").to_json()
    document["configurations"]["3d"]["training"]["stages"][0]["augmentation"]["intensity_strength"] = 0.123
    plan = Plan.from_json(document, "test")
    plan.save(task_directory / "plan.json")
    return plan


@pytest.mark.parametrize("is_selected", [False, True])
def test_task_with_only_stale_folds_is_rejected(cross_validated_task, phantom_dataset, tmp_path, is_selected):
    task_directory = copy_task(cross_validated_task, tmp_path)
    if is_selected:
        autoseg.select(task_directory)
    assert len(resolve_models(task_directory, tmp_path).paths) == 5
    edit_plan(task_directory)
    with pytest.raises(InputError, match=r"stale.*3d fold0, 3d fold1"):
        autoseg.predict(phantom_dataset / "imagesTs", tmp_path / "out", task_directory)
    with pytest.raises(InputError, match="stale"):
        autoseg.export(task_directory, tmp_path / "model.zip")
    assert not (tmp_path / "out").exists()


def test_stale_folds_are_excluded_with_warning(cross_validated_task, tmp_path, caplog):
    task_directory = copy_task(cross_validated_task, tmp_path)
    case_hashes = TaskRecord.load(task_directory / "task.json").case_hashes
    build_fold_run(edit_plan(task_directory), case_hashes, "3d", "fold2").save(task_directory / "3d/fold2/run.json")
    assert resolve_models(task_directory, tmp_path).paths == [task_directory / "3d/fold2/model.safetensors"]
    assert "3d fold0, 3d fold1, 3d fold3, 3d fold4" in caplog.text


def test_stale_fold_can_be_requested_by_directory(cross_validated_task, tmp_path):
    task_directory = copy_task(cross_validated_task, tmp_path)
    edit_plan(task_directory)
    assert resolve_models(task_directory / "3d/fold0", tmp_path).paths == [task_directory / MODEL_PATH]


def test_model_loads_without_training_or_planning_modules(trained_task):
    script = (
        "import sys, pathlib; from autoseg.inference.model import Model; Model.load(pathlib.Path(sys.argv[1]));"
        "print([m for m in sys.modules if m.startswith(('autoseg.training', 'autoseg.planning', 'SimpleITK'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script, trained_task / MODEL_PATH], text=True).strip() == "[]"


def test_model_file_contains_no_case_name_or_path(trained_task, phantom_dataset):
    content = (trained_task / MODEL_PATH).read_bytes()
    assert b"phantom_0" not in content
    assert phantom_dataset.name.encode() not in content
