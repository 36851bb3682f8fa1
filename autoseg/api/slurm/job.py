"""The code that runs inside a Slurm job: execute one stage, and requeue the job if Slurm interrupts it."""

import logging
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Literal, NoReturn

from autoseg.api.slurm.queue import COMPLETED, FAILED, SlurmDirectory, query_job_states, run_slurm_command
from autoseg.core.errors import AutosegError, InputError, StoppedError
from autoseg.core.files import write_text
from autoseg.workspace.paths import TaskDirectory

logger = logging.getLogger(__name__)

# Slurm sends SIGUSR2 this long before the time limit, or up to a minute sooner.
TIME_LIMIT_WARNING_SECONDS = 120
# The time allowed to save a checkpoint after each signal. Slurm usually sends SIGKILL 30 s after SIGTERM.
_STOP_TIMEOUT_SECONDS = {"SIGUSR2": TIME_LIMIT_WARNING_SECONDS // 2, "SIGTERM": 20}


@dataclass(frozen=True)
class SlurmJobSpec:
    """The callable that submitit pickles. It holds plain values, so that signals are handled before torch loads."""

    pipeline_json: str
    task_path: Path
    time_limit_minutes: int
    gpu_count: int
    stage: Literal["plan", "train", "select"]
    configuration: str | None = None  # None for the recommended configuration
    fold_index: int = 0
    fold_stride: int = 1  # the expected fold count; if the plan has more folds, this job takes every such fold

    def __call__(self) -> None:
        import submitit

        start_time, stop_event = time.monotonic(), _install_signal_handlers()
        logging.getLogger("autoseg").addHandler(logging.StreamHandler())
        logging.getLogger("autoseg").setLevel(logging.INFO)
        job_id, initial_files = submitit.JobEnvironment().job_id, self._list_progress_files()
        slurm_directory = SlurmDirectory.from_task(TaskDirectory(self.task_path))

        def exit_with_failure(message: str, exit_code: int = 1) -> NoReturn:
            logger.error("Error: %s", message)
            slurm_directory.save_outcome(job_id, FAILED, message)
            sys.exit(exit_code)

        slurm_directory.get_outcome_path(job_id).unlink(missing_ok=True)
        try:
            try:
                self._run_stage(stop_event)
            finally:
                signal.alarm(0)
        except Exception as error:
            # SIGTERM also reaches child processes, so after a signal any exception counts as an interruption.
            if not stop_event.is_set():
                if not isinstance(error, AutosegError | OSError):
                    logger.exception("The job has crashed.")
                exit_with_failure(str(error) or repr(error), 2 if isinstance(error, InputError) else 1)
            logger.info("%s", error)
            # In any other state, the job was cancelled or Slurm is already requeuing it.
            if query_job_states(os.environ["SLURM_JOB_NAME"])[job_id][0] == "running":
                remaining_seconds = 60 * self.time_limit_minutes - (time.monotonic() - start_time)
                if remaining_seconds < 2 * TIME_LIMIT_WARNING_SECONDS and self._list_progress_files() <= initial_files:
                    exit_with_failure(
                        f"The job reached its time limit of {self.time_limit_minutes} min without saving any "
                        "progress. Submit it again with a longer --time."
                    )
                logger.info("Requeuing job %s.", job_id)
                run_slurm_command("scontrol", "requeue", job_id)
            sys.exit(128 + signal.SIGTERM)
        slurm_directory.save_outcome(job_id, COMPLETED)

    def _run_stage(self, stop_event: Event) -> None:
        from autoseg.api.pipeline import Pipeline
        from autoseg.cross_validation.scheduler import DeviceRequest, build_fold_runs, train_folds
        from autoseg.networks.device import parse_devices
        from autoseg.planning.task_context import open_task

        pipeline = Pipeline.model_validate_json(self.pipeline_json)
        if self.stage == "select":
            result = pipeline.select_and_report(open_task(self.task_path, None), DeviceRequest())
            logger.info("Selected %s. The report is %s.", result.selection.description, result.report)
            return
        # Explicit devices make a job fail if torch cannot use its GPU, instead of falling back to the CPU.
        devices = parse_devices(None, list(range(self.gpu_count)) or ["cpu"])
        if self.stage == "plan":
            logger.info("The plan is in %s.", pipeline.run_planning(devices[0].type).folder)
            slurm_directory = SlurmDirectory.from_task(pipeline.directory)
            write_text(slurm_directory.planning_hash_path, pipeline.compute_planning_hash())
            return
        context = open_task(self.task_path, None)
        configurations = [
            name for name in pipeline.get_configurations(context.plan) if self.configuration in (None, name)
        ]
        fold_names = context.plan.fold_names[self.fold_index :: self.fold_stride]
        runs = build_fold_runs(context, configurations, fold_names, pipeline.overwrite)
        if results := train_folds(context, runs, [devices], pipeline.overwrite, stop_event):
            logger.info("Finished %s.", ", ".join(fold.name for fold in results))
        else:
            logger.info("Nothing was trained, as the plan has no such fold.")

    def _list_progress_files(self) -> set[Path]:
        """The cache and fold files. A training job has made progress if it has added one."""
        if self.stage != "train":
            return set()
        patterns = ["cache/**/[!.]*", f"{self.configuration or '[23]d'}/fold{self.fold_index}/**/[!.]*"]
        return {path for pattern in patterns for path in self.task_path.glob(pattern)}


def _install_signal_handlers() -> Event:
    """Replace submitit's handlers, which requeue immediately and at most three times. Returns the stop event."""
    stop_event = Event()

    def request_stop(signal_number: int, frame: object) -> None:
        if not stop_event.is_set():
            stop_event.set()
            signal.alarm(_STOP_TIMEOUT_SECONDS[signal.Signals(signal_number).name])

    def force_stop(signal_number: int, frame: object) -> NoReturn:
        raise StoppedError("The job was stopped between checkpoints.")

    signal.signal(signal.SIGALRM, force_stop)
    for signal_name in _STOP_TIMEOUT_SECONDS:
        signal.signal(signal.Signals[signal_name], request_stop)
    return stop_event
