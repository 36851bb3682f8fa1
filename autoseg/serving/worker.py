"""Turns settled series into jobs, and queued jobs into stored results. One thread runs it."""

import logging
import re
import sqlite3
import time
import traceback
from collections.abc import Sequence

from autoseg.core.errors import AutosegError, InputError
from autoseg.serving.approvals import ApprovalScorer
from autoseg.serving.completeness import IncompleteInputError
from autoseg.serving.database import Database, NodeDirectory
from autoseg.serving.inputs import IndexedSnapshot, JobInput, UnsuitableSeriesError, read_first_header
from autoseg.serving.jobs import Job, JobQueue, JobState, compute_retry_delay
from autoseg.serving.redaction import Redactor
from autoseg.serving.routes import Route
from autoseg.serving.spool import Spool, sync_directory

logger = logging.getLogger(__name__)

NO_ROUTE = "no route"
# A job that keeps killing the process, for example by exhausting memory, backs off after this many attempts.
_IMMEDIATE_ATTEMPT_COUNT = 5
_NODE_REMEDIES = {
    r"pass --force": "run `autoseg predict --force` on it",
    r"(Keep one, or move|Move each series) [^.]*directory named[^.]*": "Set channel_match in the route, and send again",
}
_LOG_LEVELS = {JobState.WAITING: logging.INFO, JobState.SKIPPED: logging.INFO}


class Worker:
    def __init__(
        self, routes: Sequence[Route], directory: NodeDirectory, database: Database, spool: Spool, jobs: JobQueue
    ) -> None:
        self._routes = {route.config.key: route for route in routes}
        self._directory, self._database, self._spool, self._jobs = directory, database, spool, jobs
        self._scorer = ApprovalScorer(directory, database, spool, jobs)
        self._indexed_snapshot: IndexedSnapshot | None = None  # the jobs of one study share it

    def process_next_job(self) -> bool:
        """Return whether a job was due."""
        for series in self._spool.find_settling_series():
            if series["role"] == "structure_set":
                self._remove_snapshot()
                self._scorer.score_series(series)
            self._jobs.settle_series(series, self._match_routes(series) if series["role"] == "image" else {})
        with self._database.lock:  # no instance may arrive between these two reads
            job = self._jobs.find_job_to_segment()
            snapshots = self._spool.read_snapshots(job.scope_key) if job else []
        if job is None or (self._indexed_snapshot and self._indexed_snapshot.snapshots != snapshots):
            self._remove_snapshot()
        if job is None:
            return False

        excess_count = job.attempt_count + 1 - _IMMEDIATE_ATTEMPT_COUNT
        self._jobs.update_job(
            job,
            attempt_count=job.attempt_count + 1,
            due_time=time.time() + compute_retry_delay(excess_count) if excess_count > 0 else 0,
            detail=f"Interrupted {job.attempt_count} time(s)." if job.attempt_count else "",
        )
        redactor = Redactor(read_first_header(self._spool.get_instance_paths(item.key)) for item in snapshots)
        try:
            with redactor.redact_logs():
                if job.route not in self._routes:
                    raise UnsuitableSeriesError("It matches no route.")
                if self._indexed_snapshot is None:
                    root = self._spool.link_snapshots(snapshots)
                    self._indexed_snapshot = IndexedSnapshot.from_directory(root, snapshots)
                self._run_job(job, self._routes[job.route], self._indexed_snapshot, redactor)
        except FileNotFoundError:
            self._end_job(job, JobState.FAILED, "A received file was deleted. Send the series again.")
        except (OSError, sqlite3.OperationalError) as error:
            self._retry_job(job, redactor.redact_text(str(error)))
        except (AutosegError, MemoryError) as error:
            self._end_job(job, _get_error_state(error), self._describe_error(error, redactor))
        except Exception as error:  # one series must not stop the node
            logger.error("%s", redactor.redact_text(traceback.format_exc()))
            self._end_job(job, JobState.FAILED, f"Internal error ({type(error).__name__}). See the log.")
        return True

    def _match_routes(self, series: sqlite3.Row) -> dict[str, str]:
        """Return the scope key by route."""
        titles = self._spool.get_called_titles(series["key"])
        header = read_first_header(self._spool.get_instance_paths(series["key"]))
        return {
            key: series["study_key" if len(route.predictor.channels) > 1 else "key"]
            for key, route in self._routes.items()
            if route.matches_series(titles, header)
        } or {NO_ROUTE: series["key"]}

    def _run_job(self, job: Job, route: Route, snapshot: IndexedSnapshot, redactor: Redactor) -> None:
        job_input = snapshot.select_input(job.series_key, route.predictor.channels, route.config.channel_match)
        earlier_jobs = self._jobs.find_earlier_results(job)
        if job_input is None or (earlier_jobs and self._is_current(earlier_jobs[0], job_input)):
            self._jobs.delete_job(job)
            if job_input:
                logger.info("%s: the input that was received again is unchanged.", earlier_jobs[0])
            return
        instance_count = len(job_input.case.reference.files)
        if (earlier_count := max((item.instance_count or 0 for item in earlier_jobs), default=0)) > instance_count:
            raise IncompleteInputError(
                f"It has {instance_count} instances, but had {earlier_count} before retention_days passed. "
                "Send the complete series."
            )
        if absent := [
            channel.name for channel in route.predictor.channels if channel.name not in job_input.case.series
        ]:
            deadline = job.completed_time + route.config.optional_channel_timeout_seconds
            if time.time() < deadline:
                detail = f"The optional channel {' and '.join(absent)} has not arrived yet."
                self._end_job(job, JobState.WAITING, detail, deadline)
                return
            job_input.flags.append(f"Segmented without channel {' and '.join(absent)}")

        self._supersede_earlier_results(job)
        superseded_uid = next(
            (item.result_uid for item in earlier_jobs if item.was_sent and item.input_hash != job_input.content_hash),
            None,
        )
        path = self._directory.get_result_path(job.series_key, job.id)
        result = route.write_result(job_input, path, superseded_uid)
        for directory in path.parents[:3]:
            sync_directory(directory)
        flags = redactor.redact_text(". ".join(result.flags))
        self._jobs.update_job(
            job,
            state=JobState.SENDING,
            detail="",
            superseded_uid=superseded_uid,
            flags=flags,
            attempt_count=0,
            due_time=time.time(),
            input_hash=job_input.content_hash,
            instance_count=instance_count,
            model=result.model,
            result_uid=result.uid,
        )
        if flags:
            logger.warning("%s is flagged: %s.", job, flags)

    def _is_current(self, job: Job, job_input: JobInput) -> bool:
        return (
            job.state in (JobState.SENDING, JobState.DELIVERED)
            and job.input_hash == job_input.content_hash
            and self._has_result_file(job)
        )

    def _has_result_file(self, job: Job) -> bool:
        return self._directory.get_result_path(job.series_key, job.id).exists()

    def _supersede_earlier_results(self, job: Job) -> None:
        """After retention, a repeated instance cannot be told from a late one, so expired results are left alone."""
        for earlier_job in self._jobs.find_earlier_results(job):
            if earlier_job.state != JobState.SUPERSEDED and self._has_result_file(earlier_job):
                self._jobs.supersede_result(earlier_job, job)

    def _end_job(self, job: Job, state: JobState, detail: str, due_time: float | None = None) -> None:
        self._supersede_earlier_results(job)
        self._jobs.update_job(job, state=state, detail=detail, attempt_count=0, due_time=due_time)
        logger.log(_LOG_LEVELS.get(state, logging.WARNING), "%s: %s. %s", job, state, detail)

    def _retry_job(self, job: Job, cause: str) -> None:
        delay = compute_retry_delay(job.attempt_count + 1)
        logger.warning("%s: %s. Retrying in %g s.", job, cause, delay)
        self._remove_snapshot()
        self._jobs.update_job(job, detail=f"{cause}.", due_time=time.time() + delay)

    def _describe_error(self, error: Exception, redactor: Redactor) -> str:
        """Name the received files, which outlive the snapshot, and replace remedies that only `predict` has."""
        text = str(error).replace(str(self._directory.snapshot_directory), str(self._directory.received_directory))
        for pattern, remedy in _NODE_REMEDIES.items():
            text = re.sub(pattern, remedy, text)
        return redactor.redact_text(text or "Out of memory.")

    def _remove_snapshot(self) -> None:
        self._indexed_snapshot = None
        self._spool.remove_snapshot()


def _get_error_state(error: Exception) -> JobState:
    if isinstance(error, IncompleteInputError):
        return JobState.WAITING
    if isinstance(error, UnsuitableSeriesError):
        return JobState.SKIPPED
    return JobState.REFUSED if isinstance(error, InputError) else JobState.FAILED
