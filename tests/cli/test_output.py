import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import autoseg
from autoseg.api.slurm.queue import SlurmJob
from autoseg.api.slurm.submit import SubmitResult
from autoseg.cli.app import app
from autoseg.cli.output import print_result
from autoseg.cli.status import format_jobs


def test_json_output_rejects_objects_without_explicit_fields():
    with pytest.raises(TypeError):
        print_result(SimpleNamespace(name="a"), str, lambda result: result, as_json=True)


def test_slurm_submission_json_has_version_1_fields(monkeypatch):
    result = SubmitResult(Path("task"), [SlurmJob("7", "plan", "pending", "Priority", Path("7.out"))], is_new=True)
    monkeypatch.setattr("autoseg.api.run.run", lambda *arguments, **options: result)
    output = CliRunner().invoke(app, ["run", "task", "--slurm", "--partition", "p", "--time", "1h", "--json"]).stdout
    assert json.loads(output) == {
        "folder": "task",
        "jobs": [{"id": "7", "work": "plan", "state": "pending", "detail": "Priority", "log": "7.out"}],
        "is_new": True,
    }


@pytest.mark.parametrize("name", autoseg.__all__)
def test_public_name_is_importable(name):
    assert getattr(autoseg, name).__name__ == name


@pytest.mark.parametrize(("reason", "expected"), [("PartitionConfig", True), ("Resources", False)])
def test_job_beyond_partition_limits_has_remedy(reason, expected):
    jobs = [
        SlurmJob("7", "plan", "completed", "", Path("7.out")),
        SlurmJob("8", "fold0", "pending", reason, Path("8.out")),
        SlurmJob("9", "select", "pending", "Dependency", Path("9.out")),
    ]
    assert ("`scancel 8 9`" in format_jobs(jobs)[-1]) == expected
