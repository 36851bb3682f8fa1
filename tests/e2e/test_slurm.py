import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import autoseg
from autoseg import InputError
from autoseg.api.slurm.queue import run_slurm_command
from autoseg.core.files import write_json
from autoseg.io.phantoms import write_phantom_dataset
from tests.support import rewrite_image, run_cli
from tests.waiting import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("slurm_queue")]

REPOSITORY_ROOT = Path(__file__).parents[2]
RESOURCES = {"partition": "main", "time": "1h", "gpus": 0, "cpus": 1}
HELD_RESOURCES = {**RESOURCES, "sbatch": ["hold"]}


@pytest.fixture(scope="module")
def slurm_daemons():
    """A private Slurm cluster, so that the tests never submit to a real one."""
    if not all(shutil.which(name, path="/usr/sbin:/usr/bin") for name in ("slurmctld", "slurmd", "munged", "sbatch")):
        pytest.skip("Slurm is not installed")
    with (
        tempfile.TemporaryDirectory() as directory,  # pytest's paths may exceed the length limit of a socket path
        pytest.MonkeyPatch.context() as monkeypatch,
        subprocess.Popen([REPOSITORY_ROOT / ".ci/slurm", directory], stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert process.stdout.readline() == "ready\n"
            monkeypatch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
            monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
            yield
        finally:
            process.terminate()


@pytest.fixture
def slurm_queue(slurm_daemons):
    yield
    run_slurm_command("scancel", "--partition=main")
    wait_until(lambda: not list_queued_jobs())


def create_dataset(directory, case_count):
    write_phantom_dataset(directory / "Phantoms", case_count, 0)
    return directory / "Phantoms"


def list_queued_jobs():
    return run_slurm_command("squeue", "--array", "--noheader", "--format=%i").split()


def send_time_limit_warning(job):
    """Signal the job's process directly. `scancel --signal` would retry for minutes while other jobs are pending."""
    (process,) = (
        process
        for process in psutil.process_iter(["cmdline"])
        if str(job.log.parent) in (process.info["cmdline"] or ())
        and job.id == "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(process.environ())
    )
    process.send_signal(signal.SIGUSR2)


def wait_for_final_states(work_directory):
    wait_until(lambda: not list_queued_jobs(), timeout_seconds=1800)
    return {job.work: job.state for job in autoseg.status(workdir=work_directory)[0].jobs}


def test_default_submission_has_five_folds(tmp_path):
    jobs = autoseg.run(create_dataset(tmp_path, 6), slurm=HELD_RESOURCES, workdir=tmp_path / "work").jobs
    assert [job.work for job in jobs] == ["plan", *(f"fold{index}" for index in range(5)), "select"]


def test_run_completes_after_a_fold_is_interrupted_and_requeued(tmp_path):
    dataset_path, work_directory = create_dataset(tmp_path, 2), tmp_path / "my work"
    options = {"budget": "18s", "profile": "laptop", "slurm": RESOURCES, "workdir": work_directory}
    submission = autoseg.run(dataset_path, **options)
    assert [job.work for job in submission.jobs] == ["plan", "fold0", "fold1", "select"]
    assert not autoseg.run(dataset_path, **options).is_new
    assert set(list_queued_jobs()) <= {job.id for job in submission.jobs}

    job = submission.jobs[1]
    wait_until(lambda: (job.log.exists() and "steps on" in job.log.read_text()) or not list_queued_jobs())
    send_time_limit_warning(job)
    assert set(wait_for_final_states(work_directory).values()) == {"completed"}
    log_text = job.log.read_text()
    step_count = int(re.search(r"(\d+) steps on", log_text)[1])
    stopped_step = int(re.search(r"stopped at step (\d+)", log_text)[1])
    assert stopped_step < step_count
    assert f"Resuming at step {stopped_step}." in log_text
    assert autoseg.status(workdir=work_directory)[0].selected == ["3d"]
    assert (submission.folder / "report.html").exists()
    assert autoseg.run(dataset_path, **options).jobs == []
    assert not list_queued_jobs()

    model_path = submission.folder / "3d" / "fold0" / "model.safetensors"
    resumed_model = model_path.read_bytes()
    shutil.rmtree(model_path.parent)
    resubmitted_jobs = autoseg.run(dataset_path, **options | {"slurm": HELD_RESOURCES}).jobs
    assert [job.work for job in resubmitted_jobs] == ["3d fold0", "select"]
    run_slurm_command("scancel", resubmitted_jobs[0].id)
    assert set(wait_for_final_states(work_directory).values()) == {"cancelled"}
    run_cli("train", submission.folder, "fold0", cwd=tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert model_path.read_bytes() == resumed_model


def test_failed_planning_job_cancels_dependent_jobs_and_status_shows_the_cause(tmp_path):
    dataset_path = create_dataset(tmp_path, 2)
    rewrite_image(dataset_path / "labelsTr/phantom_001.nii.gz", lambda labels: np.where(labels == 5, 9, labels))
    autoseg.run(dataset_path, slurm=RESOURCES, workdir=tmp_path / "autoseg_work")
    wait_for_final_states(tmp_path / "autoseg_work")
    output = run_cli("status", "Pha", cwd=tmp_path).stdout
    assert re.search(r"plan: failed \(phantom_001: .* 9 .*see \d+_0_log.out", output), output
    assert "not planned yet" in output
    assert "select: cancelled" in output


def test_custom_splits_set_the_array_size_and_submission_is_atomic_and_unique(tmp_path):
    dataset_path = create_dataset(tmp_path, 6)
    case_names = [f"phantom_00{index}" for index in range(6)]
    splits = [{"train": sorted({*case_names} - {name}), "val": [name]} for name in case_names]
    write_json(dataset_path / "splits_final.json", splits)
    arguments = ["run", dataset_path, "--slurm", "--time", "1h", "--gpus", "0"]
    rejected = run_cli(*arguments, "--partition", "nowhere", cwd=tmp_path)
    assert rejected.returncode == 2
    assert rejected.stderr.count("invalid partition") == 1
    assert not list_queued_jobs()

    arguments += ["--partition", "main", "--cpus", "1", "--sbatch", "hold", "--both", "--json"]
    jobs = json.loads(run_cli(*arguments, cwd=tmp_path).stdout)["jobs"]
    assert {job["state"] for job in jobs} == {"pending"}
    assert jobs[-2]["work"] == "3d fold5"
    assert not (tmp_path / "autoseg_work" / "profiles").exists()
    with pytest.raises(InputError, match="other options"):
        autoseg.run(dataset_path, slurm=HELD_RESOURCES, workdir=tmp_path / "autoseg_work")
    assert len(list_queued_jobs()) == len(jobs) == 14
