"""The job queue. A job is one result of one route for one reference series; changed input makes a new job."""

import logging
import sqlite3
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from autoseg.serving.database import Database

logger = logging.getLogger(__name__)

MAX_RETRY_DELAY_SECONDS = 300
_MAX_NOTICES_PER_DAY = 1000
_INPUT_IS_SETTLED = """NOT EXISTS (
    SELECT 1 FROM series WHERE settle_time IS NOT NULL AND role IN ('image', 'registration')
    AND jobs.scope_key IN (series.key, series.study_key))"""


class JobState(StrEnum):
    QUEUED = "queued"
    WAITING = "waiting"  # for a channel, or for a slice that is known to be missing
    SENDING = "sending"
    DELIVERED = "delivered"
    SUPERSEDED = "superseded"
    SKIPPED = "skipped"  # the series cannot be the first channel of any route
    REFUSED = "refused"
    FAILED = "failed"


@dataclass(frozen=True)
class Job:
    """A row of the table `jobs`, whose columns `database` describes."""

    id: int
    series_key: str
    series_uid: str
    route: str
    scope_key: str
    state: str
    detail: str
    flags: str
    attempt_count: int
    due_time: float | None
    completed_time: float
    delivered_time: float | None
    input_hash: str | None
    instance_count: int | None
    model: str | None
    result_uid: str | None
    superseded_uid: str | None
    was_sent: bool

    def __str__(self) -> str:
        return f"Job {self.id} (series {self.series_uid}, {self.route})"

    @property
    def message(self) -> str:
        """Everything that a person should read about the job; empty if there is nothing."""
        sentences = [
            self.detail,
            self.superseded_uid and f"It supersedes the result {self.superseded_uid}.",
            self.flags and f"Flagged: {self.flags}.",
        ]
        return " ".join(filter(None, sentences))


def compute_retry_delay(attempt_count: int) -> float:
    """Return the back-off in seconds after `attempt_count` failures: 1, 2, 4 and so on."""
    return min(2.0 ** min(attempt_count - 1, 20), MAX_RETRY_DELAY_SECONDS)


class JobQueue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find_jobs(self, condition: str, *parameters: Any) -> list[Job]:
        return [Job(**row) for row in self._database.fetch_rows(f"SELECT * FROM jobs WHERE {condition}", *parameters)]

    def update_job(self, job: Job, **values: Any) -> None:
        assignments = ", ".join(f"{column} = ?" for column in values)
        self._database.execute(f"UPDATE jobs SET {assignments} WHERE id = ?", *values.values(), job.id)

    def delete_job(self, job: Job) -> None:
        self._database.execute("DELETE FROM jobs WHERE id = ?", job.id)

    def settle_series(self, series: sqlite3.Row, scope_by_route: Mapping[str, str]) -> None:
        """Mark `series` as complete, queue its jobs, and queue again those that may use it as a further channel.

        Nothing changes if an instance has arrived since the row `series` was read.
        """
        with self._database.begin_transaction() as connection:
            if not connection.execute(
                "UPDATE series SET settle_time = NULL WHERE key = ? AND settle_time = ?",
                (series["key"], series["settle_time"]),
            ).rowcount:
                return
            if series["role"] not in ("image", "registration"):
                return
            targets = [(series["key"], series["uid"], *item) for item in scope_by_route.items()]
            targets += connection.execute(
                """SELECT DISTINCT key, uid, route, scope_key FROM series JOIN jobs ON series_key = key
                WHERE study_key = ? AND scope_key = study_key""",
                (series["study_key"],),
            ).fetchall()
            for series_key, series_uid, route, scope_key in targets:
                values = (JobState.QUEUED, series["settle_time"], scope_key, series_key, route, series_uid)
                if not connection.execute(
                    """UPDATE jobs SET state = ?1, completed_time = ?2, scope_key = ?3, due_time = 0, detail = '',
                    attempt_count = 0
                    WHERE series_key = ?4 AND route = ?5 AND series_uid = ?6 AND result_uid IS NULL""",
                    values,
                ).rowcount:
                    connection.execute(
                        """INSERT INTO jobs (state, completed_time, scope_key, series_key, route, series_uid, due_time)
                        VALUES (?, ?, ?, ?, ?, ?, 0)""",
                        values,
                    )

    def find_job_to_segment(self) -> Job | None:
        """Return a due job whose input is settled. A job that may have crashed the process goes last."""
        jobs = self.find_jobs(
            f"due_time <= ? AND result_uid IS NULL AND {_INPUT_IS_SETTLED} ORDER BY attempt_count, +id LIMIT 1",
            time.time(),
        )
        return jobs[0] if jobs else None

    def find_job_to_send(self, route: str) -> Job | None:
        """Return a due result that no instance received since, and no queued job, may supersede."""
        jobs = self.find_jobs(
            f"""due_time <= ? AND state = ? AND route = ? AND {_INPUT_IS_SETTLED} AND NOT EXISTS (
                SELECT 1 FROM jobs AS later WHERE later.series_key = jobs.series_key AND later.route = jobs.route
                AND later.id > jobs.id) ORDER BY due_time LIMIT 1""",
            time.time(),
            JobState.SENDING,
            route,
        )
        return jobs[0] if jobs else None

    def mark_as_sent(self, job: Job) -> bool:
        """Record, before the C-STORE request, that the destination may get the result. False if it must not."""
        with self._database.begin_transaction() as connection:
            return bool(
                connection.execute(
                    f"""UPDATE jobs SET was_sent = 1 WHERE id = ? AND state = ? AND {_INPUT_IS_SETTLED} AND id = (
                        SELECT max(id) FROM jobs WHERE series_key = ? AND route = ?)""",
                    (job.id, JobState.SENDING, job.series_key, job.route),
                ).rowcount
            )

    def finish_sending(self, job: Job, error: str | None) -> None:
        """A job that was superseded during the request stays superseded."""
        now = time.time()
        values: tuple[object, ...]
        if error is None:
            values = (JobState.DELIVERED, "", None, now)
        else:
            values = (JobState.SENDING, error, now + compute_retry_delay(job.attempt_count + 1), None)
        self._database.execute(
            """UPDATE jobs SET state = ?, detail = ?, due_time = ?, delivered_time = ?,
            attempt_count = attempt_count + 1 WHERE id = ? AND state = ?""",
            *values,
            job.id,
            JobState.SENDING,
        )

    def find_earlier_results(self, job: Job) -> list[Job]:
        """Newest first."""
        return self.find_jobs(
            "series_key = ? AND route = ? AND result_uid IS NOT NULL ORDER BY id DESC", job.series_key, job.route
        )

    def supersede_result(self, earlier_job: Job, job: Job) -> None:
        """`was_sent` cannot change meanwhile, because `mark_as_sent` accepts only the last job."""
        detail = f"The input has changed; see job {job.id}."
        if earlier_job.was_sent:
            detail += f" Discard the result {earlier_job.result_uid} at the destination."
        self.update_job(earlier_job, state=JobState.SUPERSEDED, detail=detail, due_time=None)
        logger.warning("%s is superseded. %s", earlier_job, detail)

    def fail_jobs_of_removed_routes(self, routes: Collection[str]) -> None:
        for job in self.find_jobs("due_time IS NOT NULL"):
            if job.route not in routes:
                detail = "Its route is no longer in the configuration. Send the series again."
                self.update_job(job, state=JobState.FAILED, detail=detail, due_time=None)
                logger.error("%s failed. %s", job, detail)

    def add_notice(self, message: str) -> None:
        """Record an event that belongs to no job, such as a rejected caller. Repeats are counted, not logged."""
        day = time.strftime("%Y-%m-%d")
        with self._database.begin_transaction() as connection:
            (message_count,) = connection.execute("SELECT count(*) FROM notices WHERE day = ?", (day,)).fetchone()
            if message_count >= _MAX_NOTICES_PER_DAY:
                logger.warning("%s", message)
                message = f"More than {_MAX_NOTICES_PER_DAY} distinct notices. See the log."
            ((count,),) = connection.execute(
                """INSERT INTO notices VALUES (?, ?, 1, ?)
                ON CONFLICT DO UPDATE SET count = count + 1, last_time = excluded.last_time RETURNING count""",
                (day, message, time.time()),
            ).fetchall()
        if count == 1:
            logger.warning("%s", message)
