"""The jobs of the nodes in a work directory. This module imports no heavy library."""

import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from autoseg.serving.database import Database, NodeDirectory
from autoseg.serving.jobs import Job, JobQueue, JobState

RECENT_DAYS = 30
SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Notice:
    """An event that belongs to no job, such as a rejected caller. `count` is the number of repeats on its day."""

    message: str
    count: int
    last_time: float


@dataclass(frozen=True)
class NodeStatus:
    """The recent activity of a node.

    Attributes:
        directory: The node's directory.
        jobs: The jobs of the last `RECENT_DAYS` days and all unfinished ones, oldest first.
        notices: The notices of the last `RECENT_DAYS` days, oldest first.
        receiving_count: The number of series that have not settled.
        patient_ids: By series key, until the images are deleted. Show them only on request.
    """

    directory: NodeDirectory
    jobs: list[Job]
    notices: list[Notice]
    receiving_count: int
    patient_ids: dict[str, str]

    @classmethod
    def from_database(cls, directory: NodeDirectory, database: Database) -> NodeStatus:
        start_time = time.time() - RECENT_DAYS * SECONDS_PER_DAY
        jobs = JobQueue(database).find_jobs(
            "completed_time > ? OR due_time IS NOT NULL OR state = ? ORDER BY id", start_time, JobState.WAITING
        )
        notice_rows = database.fetch_rows(
            "SELECT message, count, last_time FROM notices WHERE last_time > ? ORDER BY last_time", start_time
        )
        series_rows = database.fetch_rows("SELECT key, patient_id, settle_time FROM series")
        return cls(
            directory,
            jobs,
            [Notice(**row) for row in notice_rows],
            sum(row["settle_time"] is not None for row in series_rows),
            {row["key"]: row["patient_id"] for row in series_rows},
        )

    @property
    def state_counts(self) -> dict[str, int]:
        counts = Counter(job.state for job in self.jobs)
        return {state.value: counts[state] for state in JobState if counts[state]}

    @property
    def jobs_to_review(self) -> list[Job]:
        """The jobs with a flag or a message, except skipped series and results that were superseded unsent."""
        return [
            job
            for job in self.jobs
            if job.message and job.state != JobState.SKIPPED and (job.state != JobState.SUPERSEDED or job.was_sent)
        ]


def read_node_statuses(work_directory: Path, name: str | None = None) -> list[NodeStatus]:
    """`name` is a node's configuration file, that file's stem, or the name of its directory. Default: all nodes."""
    statuses = []
    for directory in NodeDirectory.find_all(work_directory):
        if name is None or Path(name).name in (directory.name, directory.path.stem, f"{directory.path.stem}.toml"):
            with closing(Database(directory.database_path)) as database:
                if not database.is_empty:
                    statuses.append(NodeStatus.from_database(directory, database))
    return statuses


def format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
