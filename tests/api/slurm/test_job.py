import logging
import sys
from threading import Event

import pytest

from autoseg.api.slurm import job
from autoseg.core.errors import StoppedError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.parametrize(
    ("state", "time_limit_minutes", "saves_checkpoint", "is_requeued", "has_failed"),
    [
        pytest.param("running", 0, True, True, False, id="time-limit"),
        pytest.param("running", 0, False, False, True, id="time-limit-without-progress"),
        pytest.param("running", 600, False, True, False, id="preempted-after-start"),
        pytest.param("completing", 0, True, False, False, id="cancelled"),
    ],
)
def test_interrupted_job_is_requeued_or_fails(
    tmp_path, monkeypatch, caplog, state, time_limit_minutes, saves_checkpoint, is_requeued, has_failed
):
    def run_interrupted_stage(spec, stop_event):
        if saves_checkpoint:
            (tmp_path / "3d/fold1").mkdir(parents=True)
            (tmp_path / "3d/fold1/checkpoint-5.safetensors").touch()
        stop_event.set()
        raise StoppedError

    commands = []
    for name, value in {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "autoseg"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("SLURM_ARRAY_JOB_ID", raising=False)
    # These two calls restore the level and the handlers, which the job changes.
    caplog.set_level(logging.INFO, "autoseg")
    monkeypatch.setattr(logging.getLogger("autoseg"), "handlers", [])
    monkeypatch.setattr(job, "_install_signal_handlers", Event)
    monkeypatch.setattr(job.SlurmJobSpec, "_run_stage", run_interrupted_stage)
    monkeypatch.setattr(job, "query_job_states", lambda job_name: {"7": (state, "")})
    monkeypatch.setattr(job, "run_slurm_command", lambda *command: commands.append(command))
    with pytest.raises(SystemExit) as exit_info:
        job.SlurmJobSpec("", tmp_path, time_limit_minutes, 0, "train", fold_index=1)()
    assert exit_info.value.code
    assert commands == ([("scontrol", "requeue", "7")] if is_requeued else [])
    outcomes = ["longer --time" in path.read_text() for path in tmp_path.glob("slurm/*")]
    assert outcomes == ([True] if has_failed else [])
