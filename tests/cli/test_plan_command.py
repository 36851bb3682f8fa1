import json
import shlex

import pytest
from typer.testing import CliRunner

from autoseg.cli.app import app
from tests.serving.fixtures import write_model


@pytest.fixture
def run_plan(phantom_dataset, tmp_path):
    def run_command(*flags):
        options = ["--budget", "1min", "--profile", "laptop", "--workdir", str(tmp_path), *flags]
        result = CliRunner().invoke(app, ["plan", str(phantom_dataset), *options], catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    return run_command


def test_json_output_has_stable_fields(run_plan, phantom_dataset, tmp_path):
    output, task_directory = json.loads(run_plan("--json")), tmp_path / phantom_dataset.name
    assert list(output) == ["folder", "plan", "is_new"]
    assert output["folder"] == str(task_directory)
    assert output["is_new"] is True
    assert list(output["plan"]) == [
        "channels",
        "structures",
        "configurations",
        "recommended",
        "estimates",
        "rationale",
        "folds",
        "source_channels",
        "leaked_cases",
        "warm_starts",
        "unregistered_cases",
    ]
    stored_plan = json.loads((task_directory / "plan.json").read_text(encoding="utf-8"))
    assert {"format": "autoseg-plan", "version": 2, **output["plan"]} == stored_plan
    assert json.loads(run_plan("--json")) == output | {"is_new": False}


def test_text_output_fits_one_screen_and_ends_with_next_command(run_plan, phantom_dataset, tmp_path):
    output = run_plan()
    assert len(output.splitlines()) <= 24
    assert output.index("outlier") < output.index("3d (recommended): about") < output.index("  batch size 2, ")
    assert shlex.split(output.splitlines()[-1]) == ["Next:", "autoseg", "train", str(tmp_path / phantom_dataset.name)]
    assert "is planned already" in run_plan()


def test_text_output_names_structures_without_source_weights(run_plan, tmp_path):
    output = run_plan("--from", str(write_model(tmp_path / "source.safetensors")))
    (line,) = [line for line in output.splitlines() if line.startswith("Source structures: ")]
    assert "Lesion" in line.partition("new: ")[2]
