import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import autoseg
from autoseg import AutosegError, InputError
from autoseg.api.pipeline import Pipeline
from autoseg.api.slurm.queue import SlurmDirectory, SlurmJob
from autoseg.api.slurm.submit import SlurmResources, compute_request_hash
from autoseg.schemas.task import BUILT_IN_PROFILES, PlanningOptions, TaskRecord
from autoseg.workspace.paths import TaskDirectory

RESOURCES = {"partition": "main", "time": "1h", "gpus": 0, "cpus": 1}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX paths and shell scripts")


@pytest.mark.parametrize(
    ("time", "expected_minutes"),
    [("12h", 720), ("90", 90), ("10:30", 11), ("2:30:00", 150), ("1-2", 1560), ("1-2:30", 1590), ("2-0:0:1", 2881)],
)
def test_time_limit_is_parsed_in_sbatch_or_budget_format(time, expected_minutes):
    assert SlurmResources(partition="p", time=time).time_limit_minutes == expected_minutes


def test_resources_become_sbatch_options():
    resources = SlurmResources(partition="p", time="1h", account="lab", memory="64GiB", sbatch=["--exclusive"])
    expected = {"account": "lab", "mem": "65536M", "gres": "gpu:2", "cpus-per-task": 16, "exclusive": True}
    assert resources.build_sbatch_options(2).items() >= expected.items()


def test_explicit_gpu_option_replaces_gres():
    options = SlurmResources(partition="p", time="1h", sbatch=["gpus-per-node=a100:1"]).build_sbatch_options(1)
    assert options["gpus-per-node"] == "a100:1"
    assert not options.keys() & {"gres", "account", "mem"}


@pytest.mark.parametrize(
    ("invalid_values", "message"),
    [
        ({"time": "2min"}, "at least 5min"),
        ({"time": "soon"}, "with a unit"),
        ({"sbatch": ["-C a100"]}, "must be a long option"),
        ({"sbatch": ["array=0-3"]}, "cannot set array"),
        ({"account": "two\nlines"}, "line break"),
    ],
)
def test_invalid_resources_are_rejected(invalid_values, message):
    with pytest.raises(InputError, match=message):
        SlurmResources(**{"partition": "p", "time": "1h", **invalid_values}).build_sbatch_options(1)


def test_missing_sbatch_or_submitit_is_reported_before_any_write(phantom_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="needs sbatch"):
        autoseg.run(phantom_dataset, slurm=RESOURCES, workdir=tmp_path)
    monkeypatch.setitem(sys.modules, "submitit", None)
    with pytest.raises(InputError, match="pip install submitit"):
        autoseg.run(phantom_dataset, slurm=RESOURCES, workdir=tmp_path)
    assert not list(tmp_path.iterdir())


@posix_only
def test_nothing_is_submitted_while_squeue_fails(phantom_dataset, tmp_path, monkeypatch):
    for name in ("sbatch", "squeue"):
        (tmp_path / name).write_text("#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    slurm_directory = SlurmDirectory.from_task(TaskDirectory(tmp_path / phantom_dataset.name))
    slurm_directory.save_submission("autoseg", "", {"7": "plan"})
    assert [job.state for job in autoseg.status(workdir=tmp_path)[0].jobs] == ["unknown"]
    with pytest.raises(AutosegError, match=r"may still have jobs .* Unable to contact"):
        autoseg.run(phantom_dataset, slurm=RESOURCES, workdir=tmp_path)


def test_version_1_submission_record_is_read(tmp_path):
    (directory := tmp_path / "Phantoms" / "slurm").mkdir(parents=True)
    record = {"name": "autoseg-Phantoms", "request": "abc", "jobs": {"7_0": "plan", "8_0": "fold0"}}
    (directory / "jobs.json").write_text(json.dumps(record))
    (directory / "7_0_outcome.txt").write_text("completed\n")
    (directory / "8_0_outcome.txt").write_text("failed\ncause")
    assert autoseg.status(workdir=tmp_path)[0].jobs == [
        SlurmJob("7_0", "plan", "completed", "", directory / "7_0_0_log.out"),
        SlurmJob("8_0", "fold0", "failed", "cause", directory / "8_0_0_log.out"),
    ]
    assert SlurmDirectory(directory).read_request_hash() == "abc"


@posix_only
def test_stored_hashes_equal_those_of_version_1(monkeypatch):
    """The expected values were computed by commit df64998."""
    pipeline = Pipeline(
        dataset_path=Path("/data/Phantoms"),
        task_path=Path("/work/Phantoms"),
        planning_options={"budget": "1h", "channels": ["CT"]},
        train_all_configurations=True,
        overwrite=False,
    )
    resources = SlurmResources(partition="gpu", time="12h", sbatch=["hold"])
    assert compute_request_hash(pipeline, resources) == "76c98cc6078a4583c0ef3651"
    options = PlanningOptions(budget_seconds=3600, profile=BUILT_IN_PROFILES["laptop"], channels=None)
    monkeypatch.setattr(TaskRecord, "load", lambda path: SimpleNamespace(options=options))
    assert pipeline.replace(planning_options={"budget": "1h"}).compute_planning_hash() == "33e6aa08818c6c04733f08f0"
