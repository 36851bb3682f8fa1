import json
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

import autoseg
from autoseg.cli.app import app
from autoseg.io.images import read_volume
from autoseg.schemas.plan import Plan
from tests.cli.json_fields import assert_summary_fields
from tests.cli.manual import REPOSITORY_ROOT, extract_commands
from tests.support import copy_case, copy_task, read_files, run_cli

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and resource limits")


def invoke_json(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False).stdout)


def test_readme_commands_run(phantom_dataset, tmp_path):
    shutil.copytree(phantom_dataset, tmp_path / "Task01_HNC")
    copy_case(phantom_dataset / "imagesTs", tmp_path / "in", "phantom_010", "x")
    plan_process = run_cli("plan", "Task01_HNC", "--profile", "laptop", "--budget", "1min", cwd=tmp_path)
    assert plan_process.returncode == 0
    assert "3d (recommended): about " in plan_process.stdout
    train_process = run_cli("train", "Task01", "3d", "fold0", "--steps", "2", "--json", cwd=tmp_path)
    assert json.loads(train_process.stdout)[0]["summary"]["overall"]["cases"] == 2
    repeated = CliRunner().invoke(app, ["train", "Task01", "fold0", "--steps", "2"], env=get_work_environment(tmp_path))
    assert repeated.exit_code == 0
    assert "finished already" in repeated.stdout
    (tmp_path / "in" / "bad_0000.nii.gz").touch()
    predict_process = run_cli("predict", "-i", "in", "-o", "out", cwd=tmp_path)
    assert predict_process.returncode == 1
    assert "Task01_HNC 3d: fold0" in predict_process.stderr
    assert "Error: bad: " in predict_process.stderr
    assert (tmp_path / "out" / "x.nii.gz").exists()
    assert "3d fold0: finished, Dice" in run_cli("status", cwd=tmp_path).stdout


def get_work_environment(directory):
    return {"AUTOSEG_WORKDIR": str(directory / "autoseg_work")}


def test_tutorial_runs_and_its_export_predicts_identical_masks(phantom_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, name in [(".", "Task04_Hippocampus"), ("imagesTs", "new_scans"), ("labelsTs", "new_labels")]:
        shutil.copytree(phantom_dataset / source, name)
    commands = extract_commands(REPOSITORY_ROOT / "docs/getting-started/tutorial.md")
    assert len(commands) == 8
    for command in commands:
        result = CliRunner().invoke(app, shlex.split(command.replace("1min", "20s --profile laptop")))
        assert result.exit_code == 0, (command, result.output, result.exception)
        if command.startswith("plan "):
            shorten_training(Path("autoseg_work/Task04_Hippocampus/plan.json"), steps=30)
    task_masks, exported_masks = (
        {name: content for name, content in read_files(Path(directory)).items() if name.endswith(".gz")}
        for directory in ("contours", "elsewhere")
    )
    assert len(task_masks) == 3
    assert all(read_volume(Path("contours", name)).array.any() for name in task_masks)
    assert task_masks == exported_masks


def shorten_training(plan_path, steps):
    plan = Plan.load(plan_path)
    configurations = {
        name: configuration.replace(training=configuration.training.replace_steps(steps))
        for name, configuration in plan.configurations.items()
    }
    plan.replace(configurations=configurations).save(plan_path)


def test_json_output_has_version_1_fields(cross_validated_task, tmp_path):
    task = copy_task(cross_validated_task, tmp_path)
    (fold,) = invoke_json("train", task, "fold0")
    assert list(fold) == ["name", "folder", "summary", "is_new"]
    assert fold["folder"] == str(task / "3d" / "fold0")
    assert_summary_fields(fold["summary"])
    assert invoke_json("train", task, "full")[0]["summary"] is None

    selected = invoke_json("select", task)
    assert list(selected) == ["folder", "selection", "summary", "is_new"]
    assert list(selected["selection"]) == [
        *("configurations", "largest_only", "dice", "chosen_dice", "models"),
        *("thresholds", "min_component_ml", "min_peak_probabilities", "mirror_tta", "nested_dice"),
    ]
    assert_summary_fields(selected["summary"])
    assert invoke_json("run", task) == selected | {"is_new": False, "report": str(task / "report.html")}

    (status,) = invoke_json("status", task)
    dice = fold["summary"]["overall"]["metrics"]["dice"]["mean"]
    assert status.pop("folds")[0] == {"name": "3d fold0", "is_finished": True, "step": 4, "steps": 4, "dice": dice}
    assert status == {"name": task.name, "is_planned": True, "selected": ["3d"], "jobs": []}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("plan nowhere", "nowhere cannot be listed"),
        ("plan . --budget 10", "with a unit"),
        ("status Task01", "has no task Task01"),
        ("predict -i . -o out", "no trained task"),
        ("evaluate -p a -r b", "a does not exist"),
    ],
)
def test_invalid_call_exits_with_code_2_and_writes_nothing(tmp_path, command, message):
    process = run_cli(*command.split(), cwd=tmp_path)
    assert process.returncode == 2
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["--help", "status"])
def test_light_commands_import_no_heavy_library(cross_validated_task, tmp_path, command):
    autoseg.select(copy_task(cross_validated_task, tmp_path / "autoseg_work"))
    arguments = [sys.executable, "-X", "importtime", "-m", "autoseg", command]
    process = subprocess.run(arguments, env=get_work_environment(tmp_path), capture_output=True, text=True)
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "torch"}


def test_five_folds_train_concurrently_without_a_compiler(planned_task, tmp_path):
    task = copy_task(planned_task, tmp_path / "autoseg_work")

    def train_fold(index):
        return run_cli("train", "Task07", f"fold{index}", cwd=tmp_path, env={"PATH": "", "OMP_NUM_THREADS": "1"})

    with ThreadPoolExecutor(5) as executor:
        processes = list(executor.map(train_fold, range(5)))
    assert [process.returncode for process in processes] == [0] * 5, [process.stderr for process in processes]
    assert autoseg.select(task).summary.overall.cases == 10


@posix_only
def test_full_disk_is_reported_and_the_rerun_gives_identical_weights(planned_task, tmp_path):
    import resource

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    tasks = [copy_task(planned_task, tmp_path / name) for name in ("interrupted", "uninterrupted")]
    process = run_cli("train", tasks[0], "fold0", cwd=tmp_path, preexec_fn=limit_file_size)
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert "Traceback" not in process.stderr
    assert list(read_files(tasks[0] / "3d/fold0")) == ["run.json"]
    fold_paths = [autoseg.train(task, fold="fold0")[0].folder for task in tasks]
    assert len({(path / "model.safetensors").read_bytes() for path in fold_paths}) == 1


@posix_only
def test_commands_killed_at_random_times_give_the_files_of_an_uninterrupted_run():
    script_path = REPOSITORY_ROOT / "benchmarks" / "fault_injection.py"
    command = [sys.executable, script_path, "--fault-count", "8"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr
    assert "every run produced the same" in process.stdout


def test_demo_converges_on_its_phantoms(tmp_path):
    process = run_cli("demo", "--json", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    summary = json.loads(process.stdout)
    assert_summary_fields(summary)
    assert summary["overall"]["cases"] == 5
    assert summary["overall"]["metrics"]["dice"]["mean"] > 0.85
    (profile_path,) = (tmp_path / "autoseg_demo/autoseg_work/profiles").glob("[!.]*")
    assert "training steps" in json.loads(profile_path.read_text())["method"]
