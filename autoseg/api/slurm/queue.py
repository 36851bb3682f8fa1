"""A task's Slurm jobs and their states. This module imports no heavy library and needs no accounting database."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.files import write_text
from autoseg.workspace.paths import TaskDirectory

COMPLETED, FAILED, ENDED, UNKNOWN = "completed", "failed", "ended", "unknown"
_SLURM_TERMINAL_STATES = ("boot_fail", "cancelled", "deadline", "node_fail", "out_of_memory", "preempted", "timeout")
# By default, sbatch accepts a job that no node of the partition can run, and leaves it pending for these reasons.
_PARTITION_LIMIT_REASONS = ("PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit")
_COMMAND_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class SlurmJob:
    """A submitted job.

    Attributes:
        id: Slurm's job ID.
        work: "plan", a fold's name, or "select".
        state: Slurm's state in lower case, or "ended" if Slurm no longer lists a job that wrote no outcome.
        detail: The reason why the job is pending or has failed.
        log: The path of the job's log.
    """

    id: str
    work: str
    state: str
    detail: str
    log: Path

    @property
    def is_terminated(self) -> bool:
        return self.state in (COMPLETED, FAILED, ENDED, *_SLURM_TERMINAL_STATES)

    @property
    def exceeds_partition_limits(self) -> bool:
        return self.state == "pending" and self.detail in _PARTITION_LIMIT_REASONS


@dataclass(frozen=True)
class SlurmDirectory:
    """The logs of all of a task's jobs, and the record of its last submission."""

    path: Path

    @classmethod
    def from_task(cls, task_directory: TaskDirectory) -> SlurmDirectory:
        return cls(task_directory.path / "slurm")

    @property
    def record_path(self) -> Path:
        return self.path / "jobs.json"

    @property
    def planning_hash_path(self) -> Path:
        """The planning job writes `Pipeline.compute_planning_hash()` to this file."""
        return self.path / "planned.txt"

    def read_request_hash(self) -> str:
        return str(json.loads(self.record_path.read_bytes())["request"])

    def save_submission(self, job_name: str, request_hash: str, labels_by_job_id: dict[str, str]) -> None:
        record = {"name": job_name, "request": request_hash, "jobs": labels_by_job_id}
        write_text(self.record_path, json.dumps(record, indent=2))

    def get_outcome_path(self, job_id: str) -> Path:
        return self.path / f"{job_id}_outcome.txt"

    def save_outcome(self, job_id: str, state: str, detail: str = "") -> None:
        write_text(self.get_outcome_path(job_id), f"{state}\n{detail}")

    def read_jobs(self) -> list[SlurmJob]:
        """The jobs of the last submission. Slurm is queried only if a job has written no outcome."""
        if not self.record_path.exists():
            return []
        record = json.loads(self.record_path.read_bytes())
        queue_states, fallback_state = {}, (ENDED, "cancelled or killed")
        if not all(self.get_outcome_path(job_id).exists() for job_id in record["jobs"]):
            try:
                queue_states = query_job_states(record["name"])
            except AutosegError as error:
                fallback_state = (UNKNOWN, str(error))
        jobs = []
        for job_id, label in record["jobs"].items():
            if (outcome_path := self.get_outcome_path(job_id)).exists():
                state, _, detail = outcome_path.read_text(encoding="utf-8").partition("\n")
            else:
                state, detail = queue_states.get(job_id, fallback_state)
            jobs.append(SlurmJob(job_id, label, state, detail, self.path / f"{job_id}_0_log.out"))
        return jobs


def query_job_states(job_name: str) -> dict[str, tuple[str, str]]:
    """The state and the reason of each job, by ID. A query by ID would fail for a job that Slurm has purged."""
    output = run_slurm_command(
        "squeue", "--all", "--array", "--noheader", "--states=all", f"--name={job_name}", "--format=%i|%T|%r"
    )
    rows = (line.strip().split("|", 2) for line in output.splitlines() if line.count("|") >= 2)
    return {job_id: (state.lower(), "" if reason == "None" else reason) for job_id, state, reason in rows}


def run_slurm_command(*command: str) -> str:
    try:
        process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_COMMAND_TIMEOUT_SECONDS)
    except FileNotFoundError:
        raise AutosegError(f"{command[0]} was not found on PATH.") from None
    except subprocess.TimeoutExpired:
        raise AutosegError(f"{command[0]} timed out after {_COMMAND_TIMEOUT_SECONDS} s.") from None
    except subprocess.CalledProcessError as error:
        raise AutosegError(f"{command[0]} failed: {error.stderr.strip()}") from None
    return process.stdout
