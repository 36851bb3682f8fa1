"""The stages of `run`, as a model that can be serialized for a Slurm job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from autoseg.api.plan import plan
from autoseg.api.report import refresh_report
from autoseg.core.errors import InputError
from autoseg.core.records import FrozenModel
from autoseg.cross_validation.model_selection import SelectResult, select_models
from autoseg.cross_validation.scheduler import DeviceRequest
from autoseg.planning.task_context import TaskContext, find_dataset_root
from autoseg.planning.task_planning import PlanResult, get_task_directory, plan_task
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import TaskRecord
from autoseg.schemas.versioning import compute_config_hash
from autoseg.training.profiling import find_step_seconds
from autoseg.workspace.paths import PathLike, TaskDirectory


@dataclass(frozen=True)
class RunResult(SelectResult):
    """The result of `select`, and the path of the HTML `report`."""

    report: Path


class Pipeline(FrozenModel):
    dataset_path: Path
    task_path: Path
    planning_options: dict[str, Any]  # the keyword arguments of `plan` that the caller has set
    train_all_configurations: bool
    overwrite: bool

    @classmethod
    def from_arguments(
        cls,
        dataset: PathLike,
        name: str | None,
        work_directory: Path,
        planning_options: Mapping[str, Any],
        train_all_configurations: bool,
        overwrite: bool,
    ) -> Self:
        """`dataset` is a dataset's directory or a planned task."""
        dataset_path = Path(dataset)
        if dataset_path.is_dir() and not TaskDirectory(dataset_path).fingerprint_path.exists():
            directory = get_task_directory(dataset_path, name, work_directory)
        else:
            directory = TaskDirectory.find_by_name(dataset, work_directory)
            dataset_path = find_dataset_root(directory, TaskRecord.load(directory.record_path))
            if name:
                directory = get_task_directory(dataset_path, name, work_directory)
        explicit_options = {option: value for option, value in planning_options.items() if value}
        if explicit_options and directory.record_path.exists() and not overwrite:
            _check_omitted_options(directory, explicit_options)
        return cls(
            dataset_path=dataset_path,
            task_path=directory.path,
            planning_options=explicit_options,
            train_all_configurations=train_all_configurations,
            overwrite=overwrite,
        )

    @property
    def directory(self) -> TaskDirectory:
        return TaskDirectory(self.task_path)

    @property
    def has_inherited_options(self) -> bool:
        """Whether the planning options are those that the task has stored."""
        return self.directory.record_path.exists() and not self.planning_options

    def compute_planning_hash(self) -> str:
        """A hash of the requested planning options and of those that the task has stored."""
        stored_options = TaskRecord.load(self.directory.record_path).options
        return compute_config_hash(self.model_dump(mode="json")["planning_options"], stored_options)

    def run_planning(self, device: str | None) -> PlanResult:
        if self.has_inherited_options:
            record = TaskRecord.load(self.directory.record_path)
            step_timer = partial(find_step_seconds, device=device, workdir=self.task_path.parent)
            return plan_task(
                self.dataset_path,
                self.directory,
                record.options.channels,
                lambda: record.options,
                self.overwrite,
                step_timer=step_timer if record.uses_step_timer else None,
            )
        return plan(
            self.dataset_path,
            name=unquote(self.task_path.name),
            device=device,
            overwrite=self.overwrite,
            workdir=self.task_path.parent,
            **self.planning_options,
        )

    def get_configurations(self, task_plan: Plan) -> Sequence[str]:
        return list(task_plan.configurations) if self.train_all_configurations else [task_plan.recommended]

    def select_and_report(self, context: TaskContext, device_request: DeviceRequest) -> RunResult:
        result = select_models(context, device_request)
        return RunResult(result.folder, result.selection, result.summary, result.is_new, refresh_report(self.directory))


def _check_omitted_options(directory: TaskDirectory, planning_options: Mapping[str, Any]) -> None:
    """Changing one option must not silently reset another, such as `source`, which would train from scratch."""
    stored = TaskRecord.load(directory.record_path).options
    stored_options = [
        ("source", "--from", stored.source),
        ("budget", "--budget", stored.budget_seconds),
        ("preset", "--preset", stored.preset),
        ("register", "--register", stored.registration),
        ("channels", "--channels", stored.channels),
    ]
    if omitted_flags := [flag for name, flag, value in stored_options if value and name not in planning_options]:
        raise InputError(
            f"{directory.name} was planned with {', '.join(omitted_flags)}. Repeat these options, or pass --overwrite."
        )
