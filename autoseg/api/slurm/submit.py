"""The code that runs on the login node: submit a pipeline's unfinished stages as a chain of dependent jobs."""

import importlib.util
import io
import math
import re
import shlex
import shutil
import sys
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from autoseg.api.pipeline import Pipeline
from autoseg.api.slurm.job import TIME_LIMIT_WARNING_SECONDS, SlurmJobSpec
from autoseg.api.slurm.queue import UNKNOWN, SlurmDirectory, SlurmJob, run_slurm_command
from autoseg.core.errors import AutosegError, InputError, raise_input_errors
from autoseg.core.files import compute_content_hash
from autoseg.core.formatting import parse_gigabytes, parse_seconds
from autoseg.core.records import FrozenModel
from autoseg.cross_validation.scheduler import FoldRuns, build_fold_runs
from autoseg.inference.model_resolution import resolve_models
from autoseg.planning.presets import find_preset
from autoseg.planning.splits import DEFAULT_FOLD_COUNT
from autoseg.planning.task_context import TaskContext, open_task, read_dataset
from autoseg.planning.task_planning import check_outside_dataset
from autoseg.reporting.page import REPORT_FILE
from autoseg.schemas.task import Selection
from autoseg.workspace.paths import TaskDirectory, acquire_lock
from autoseg.workspace.staleness import find_unchanged_models, find_unfinished_runs

_MIN_TIME_LIMIT_MINUTES = 5
_DEFAULT_CPUS_PER_GPU = 8
_SLURM_TIME_PATTERN = re.compile(r"(?:(\d{1,4})-)?(\d{1,6})(?::(\d\d?))?(?::(\d\d?))?")
_SBATCH_OPTION_PATTERN = re.compile(r"(?:--)?([a-z][a-z-]+)(?:=(.+))?")
# Job dependencies, logs and requeuing rely on these sbatch options.
_RESERVED_OPTIONS = {
    "array",
    "chdir",
    "dependency",
    "error",
    "job-name",
    "no-requeue",
    "output",
    "signal",
    "time",
    "wait",
}

JobArray = dict[str, SlurmJobSpec]  # jobs that run concurrently, by label


class SlurmResources(FrozenModel):
    """The resources of one job. The fields are the keys of the `slurm` argument of `run`."""

    partition: str
    time: str
    account: str | None = None
    gpus: NonNegativeInt = 1  # per fold
    cpus: PositiveInt | None = None
    memory: str | None = None  # host memory
    sbatch: tuple[str, ...] = ()  # such as "constraint=a100"

    @property
    def time_limit_minutes(self) -> int:
        if match := _SLURM_TIME_PATTERN.fullmatch(self.time):
            days, first, second, third = (int(field or 0) for field in match.groups())
            starts_with_hours = match[1] or match[4]
            minutes = 1440 * days + 60 * first + second + third / 60 if starts_with_hours else first + second / 60
        else:
            minutes = parse_seconds(self.time) / 60
        if minutes < _MIN_TIME_LIMIT_MINUTES:
            raise InputError(f"--time must be at least {_MIN_TIME_LIMIT_MINUTES}min, got {self.time}.")
        return math.ceil(minutes)

    def build_sbatch_options(self, gpu_count: int) -> dict[str, Any]:
        options: dict[str, Any] = {
            "partition": self.partition,
            "time": self.time_limit_minutes,
            "account": self.account,
            "gres": f"gpu:{gpu_count}" if gpu_count else None,
            "cpus-per-task": self.cpus or _DEFAULT_CPUS_PER_GPU * max(gpu_count, 1),
            "mem": self.memory and f"{math.ceil(parse_gigabytes(self.memory) * 1e9 / 2**20)}M",
            # "B:" signals only the batch process, since SIGUSR2 would kill its children.
            "signal": f"B:USR2@{TIME_LIMIT_WARNING_SECONDS}",
            "requeue": True,
            "kill-on-invalid-dep": "yes",
        }
        for text in self.sbatch:
            match = _SBATCH_OPTION_PATTERN.fullmatch(text)
            if not match:
                raise InputError(f"--sbatch must be a long option of sbatch, such as constraint=a100, got {text!r}.")
            if match[1] in _RESERVED_OPTIONS:
                raise InputError(f"--sbatch cannot set {match[1]}, which autoseg reserves. Omit it.")
            if match[1].startswith("gpus"):
                options["gres"] = None
            options[match[1]] = match[2] or True
        for name, value in options.items():
            if not str(value).isprintable():
                raise InputError(f"{name} must not contain a line break or another control character, got {value!r}.")
        return {name: value for name, value in options.items() if value}


@dataclass(frozen=True)
class SubmitResult:
    """The result of `run` with `slurm`.

    Attributes:
        folder: The task's directory.
        jobs: The jobs of the submission. Empty if the run is already finished.
        is_new: False if no job was submitted.
    """

    folder: Path
    jobs: list[SlurmJob]
    is_new: bool


def submit_pipeline(pipeline: Pipeline, resources: SlurmResources) -> SubmitResult:
    pipeline = pipeline.replace(dataset_path=pipeline.dataset_path.resolve(), task_path=pipeline.task_path.resolve())
    _check_request(pipeline, resources)
    slurm_directory, task_name = SlurmDirectory.from_task(pipeline.directory), pipeline.directory.name
    request_hash = compute_request_hash(pipeline, resources)
    if resources.gpus > 1 and not pipeline.has_inherited_options:
        pipeline = pipeline.replace(planning_options={"ranks": resources.gpus, **pipeline.planning_options})
    with acquire_lock(slurm_directory.path / ".lock", f"{task_name} is already being submitted."):
        if active_jobs := [job for job in slurm_directory.read_jobs() if not job.is_terminated]:
            if active_jobs[0].state == UNKNOWN:
                raise AutosegError(f"{task_name} may still have jobs in the queue. {active_jobs[0].detail}")
            if request_hash != slurm_directory.read_request_hash():
                raise InputError(
                    f"{task_name} has queued jobs that were submitted with other options. "
                    f"Wait for them, or cancel them with `scancel {' '.join(job.id for job in active_jobs)}`."
                )
            return SubmitResult(pipeline.task_path, slurm_directory.read_jobs(), is_new=False)
        if not (chain := _build_job_chain(pipeline, resources)):
            return SubmitResult(pipeline.task_path, [], is_new=False)
        _submit_job_chain(chain, pipeline.directory, resources, request_hash)
    return SubmitResult(pipeline.task_path, slurm_directory.read_jobs(), is_new=True)


def compute_request_hash(pipeline: Pipeline, resources: SlurmResources) -> str:
    """The hash is stored in jobs.json, so the keys below must not change."""
    values = pipeline.model_dump(mode="json")
    request = {
        "dataset": values["dataset_path"],
        "task": values["task_path"],
        "planning": values["planning_options"],
        "both": pipeline.train_all_configurations,
        "overwrite": pipeline.overwrite,
    }
    return compute_content_hash(request, resources)


def _check_request(pipeline: Pipeline, resources: SlurmResources) -> None:
    """Raise the errors that would otherwise occur only after the wait in the queue."""
    options = pipeline.planning_options
    check_outside_dataset(pipeline.dataset_path, pipeline.directory)
    resources.build_sbatch_options(resources.gpus)
    for name, parse_value in (("budget", parse_seconds), ("memory", parse_gigabytes)):
        if name in options:
            parse_value(options[name])
    if preset := options.get("preset"):
        find_preset(preset)
    if source := options.get("source"):
        resolve_models(source, pipeline.task_path.parent)
    if re.search(r"[%\\'\"\n]", str(pipeline.task_path)):
        raise InputError(
            f"Slurm cannot write logs in {pipeline.task_path}, as it interprets %, \\, quotes and line breaks. "
            "Pass another --workdir or --name."
        )
    if importlib.util.find_spec("submitit") is None:
        raise InputError("--slurm needs submitit. Install it with `pip install submitit`, or the extra `slurm`.")
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs sbatch, which was not found on PATH. Run it on the cluster's login node.")


def _build_job_chain(pipeline: Pipeline, resources: SlurmResources) -> list[JobArray]:
    """The planning and selection jobs also request one GPU, as GPU partitions often reject jobs without one."""
    plan_job = SlurmJobSpec(
        pipeline.model_dump_json(), pipeline.task_path, resources.time_limit_minutes, min(resources.gpus, 1), "plan"
    )
    train_job = replace(plan_job, stage="train", gpu_count=resources.gpus)
    select_array = {"select": replace(plan_job, stage="select")}
    context = _open_current_task(pipeline)
    if context is None:
        fold_count = _estimate_fold_count(pipeline)
        train_array = {
            f"{configuration or ''} fold{index}".strip(): replace(
                train_job, configuration=configuration, fold_index=index, fold_stride=fold_count
            )
            for configuration in (("2d", "3d") if pipeline.train_all_configurations else (None,))
            for index in range(fold_count)
        }
        return [{"plan": plan_job}, train_array, select_array]
    fold_names = context.plan.fold_names
    runs = build_fold_runs(context, pipeline.get_configurations(context.plan), fold_names, pipeline.overwrite)
    train_array = {}
    for fold, run in find_unfinished_runs(runs).items():
        run.check_world_size(resources.gpus)
        train_array[fold.name] = replace(
            train_job,
            configuration=fold.configuration_name,
            fold_index=fold_names.index(fold.fold_name),
            fold_stride=len(fold_names),
        )
    if train_array:
        return [train_array, select_array]
    return [] if _has_current_report(context.directory, runs) else [select_array]


def _open_current_task(pipeline: Pipeline) -> TaskContext | None:
    """The task, or None if it needs planning. A redundant planning job could run on another GPU and change the plan."""
    hash_path = SlurmDirectory.from_task(pipeline.directory).planning_hash_path
    if pipeline.overwrite or not pipeline.directory.record_path.exists():
        return None
    if pipeline.has_inherited_options or (
        hash_path.exists() and hash_path.read_text() == pipeline.compute_planning_hash()
    ):
        with suppress(InputError):  # the planning job handles a changed dataset, or reports the error
            context = open_task(pipeline.task_path, None)
            return context if context.dataset.root.resolve() == pipeline.dataset_path else None
    return None


def _estimate_fold_count(pipeline: Pipeline) -> int:
    dataset = read_dataset(pipeline.dataset_path, pipeline.directory, pipeline.planning_options.get("channels"))
    if not pipeline.directory.record_path.exists():
        raise_input_errors(dataset.errors)
    return len(dataset.splits) if dataset.splits else min(DEFAULT_FOLD_COUNT, max(len(dataset.cases), 1))


def _has_current_report(directory: TaskDirectory, runs: FoldRuns) -> bool:
    """Whether the report exists and the selection has compared the current model of every run."""
    if not (directory.path / REPORT_FILE).exists() or not directory.selection_path.exists():
        return False
    model_digests = Selection.load(directory.selection_path).models
    compared_paths = find_unchanged_models(directory, model_digests, [fold.configuration_name for fold in runs])
    return all(fold.model_path in compared_paths for fold in runs)


def _submit_job_chain(
    chain: list[JobArray], task_directory: TaskDirectory, resources: SlurmResources, request_hash: str
) -> None:
    """Submit each array with a dependency on the previous one. If a submission fails, all jobs are cancelled."""
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    slurm_directory = SlurmDirectory.from_task(task_directory)
    job_name = re.sub(r"[^\w.-]", "_", f"autoseg-{task_directory.name}")
    for stale_path in slurm_directory.path.glob("*.pkl"):
        stale_path.unlink()
    labels_by_job_id: dict[str, str] = {}
    dependency = None
    try:
        for job_array in chain:
            specs = list(job_array.values())
            # With `exec` and without srun, Python is the batch process, which receives Slurm's warning signal.
            executor = SlurmExecutor(slurm_directory.path, python=f"exec {shlex.quote(sys.executable)}")
            executor.update_parameters(
                job_name=job_name,
                dependency=dependency,
                wckey=None,
                use_srun=False,
                stderr_to_stdout=True,
                setup=['export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"'],
                additional_parameters=resources.build_sbatch_options(specs[0].gpu_count),
            )
            with redirect_stderr(io.StringIO()):  # submitit also prints the error that it raises
                job_ids = [job.job_id for job in executor.submit_array(specs)]
            labels_by_job_id |= zip(job_ids, job_array, strict=True)
            slurm_directory.save_submission(job_name, request_hash, labels_by_job_id)
            dependency = f"afterok:{job_ids[0].partition('_')[0]}"
    except BaseException as error:
        if labels_by_job_id:
            run_slurm_command("scancel", *labels_by_job_id)
        if isinstance(error, FailedJobError | FailedSubmissionError):
            raise InputError(
                f"Slurm rejected a job with --gpus {resources.gpus}, so none is queued. Correct the options.\n{error}"
            ) from error
        raise
