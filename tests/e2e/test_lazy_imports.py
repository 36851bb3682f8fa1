"""A command with nothing to do, or with a mistyped name, imports no slow library."""

import json
import subprocess
import sys

import autoseg
from tests.support import copy_task

SCRIPT = """
import json, sys
from autoseg import InputError
from autoseg.cli.app import app

error_count = 0
for arguments in json.loads(sys.argv[1]):
    try:
        app(arguments, standalone_mode=False)
    except InputError:
        error_count += 1
print(json.dumps([error_count, sorted({"torch", "scipy", "matplotlib", "SimpleITK"} & sys.modules.keys())]))
"""


def run_commands(commands, directory):
    """Return the number of input errors, and the slow libraries that were imported."""
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, json.dumps(commands)], cwd=directory, text=True)
    return json.loads(output.splitlines()[-1])


def test_mistyped_name_imports_no_slow_library(tmp_path):
    commands = [[name, "typo"] for name in ("plan", "train", "select", "run", "report", "status", "update")]
    commands += [
        ["export", "typo", "-o", "model.zip"],
        ["evaluate", "-p", "typo", "-r", "typo"],
        ["compare", "typo", "--channels", "CT", "PET"],
        ["predict", "-i", ".", "-o", "out", "-m", "typo"],
        ["import", "typo", "out"],
    ]
    assert run_commands(commands, tmp_path) == [len(commands), []]


def test_up_to_date_outputs_import_no_slow_library(trained_task, tmp_path):
    task = str(copy_task(trained_task, tmp_path))
    autoseg.report(task)
    autoseg.export(task, tmp_path / "model.zip")
    commands = [["report", task], ["export", task, "-o", "model.zip"], ["train", task, "3d", "fold0"], ["status", task]]
    commands.append(["update", task, "--suggest", "0"])
    assert run_commands(commands, tmp_path) == [0, []]


def test_loading_a_model_does_not_import_sympy(trained_task):
    script = "import sys, pathlib; from autoseg.inference.model import Model; Model.load(pathlib.Path(sys.argv[1]))"
    model_path = trained_task / "3d/fold0/model.safetensors"
    subprocess.run([sys.executable, "-c", f"{script}; sys.exit('sympy' in sys.modules)", model_path], check=True)
