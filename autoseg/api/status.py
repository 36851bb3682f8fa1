"""`status`: the progress of tasks, folds and Slurm jobs. This module imports no heavy library."""

from dataclasses import dataclass
from pathlib import Path

from autoseg.api.slurm.queue import SlurmDirectory, SlurmJob
from autoseg.schemas.migrations import read_document
from autoseg.workspace.paths import FoldDirectory, PathLike, TaskDirectory, resolve_work_directory
from autoseg.workspace.staleness import read_selected_configurations, read_total_steps


@dataclass(frozen=True)
class FoldStatus:
    """The progress of a started fold.

    Attributes:
        name: The configuration and the fold, such as "3d fold0".
        is_finished: Whether training and validation are complete.
        step: The step of the last checkpoint.
        steps: The total number of steps.
        dice: The mean Dice on the held-out cases, from 0 to 1, or None before validation.
    """

    name: str
    is_finished: bool
    step: int
    steps: int
    dice: float | None


@dataclass(frozen=True)
class TaskStatus:
    """The progress of a task.

    Attributes:
        name: The task's name.
        is_planned: False while a submitted task waits for its plan.
        folds: The started folds.
        selected: The configurations that `select` chose. Empty if there is no selection or it is stale.
        jobs: The jobs of the last submission to Slurm.
    """

    name: str
    is_planned: bool
    folds: list[FoldStatus]
    selected: list[str]
    jobs: list[SlurmJob]


class _PlannedOrSubmittedDirectory(TaskDirectory):
    """Also finds tasks whose planning job is still queued."""

    @classmethod
    def find_all(cls, work_directory: Path) -> list[TaskDirectory]:
        return [
            directory
            for directory in map(TaskDirectory, sorted(work_directory.glob("*/")))
            if directory.record_path.exists() or SlurmDirectory.from_task(directory).record_path.exists()
        ]


def status(task: PathLike | None = None, *, workdir: PathLike | None = None) -> list[TaskStatus]:
    """Read the progress of one task or of all tasks.

    Args:
        task: A task's name, a unique prefix of it, or its directory. Defaults to all tasks.
        workdir: The work directory. Defaults to $AUTOSEG_WORKDIR, or ./autoseg_work.

    Returns:
        One status per task, with its `folds`, its `selected` configurations and its Slurm `jobs`.

    Raises:
        InputError: `task` matches no task or several, or a stored file cannot be read.
    """
    work_directory = resolve_work_directory(workdir)
    if task:
        directories = [_PlannedOrSubmittedDirectory.find_by_name(task, work_directory)]
    else:
        directories = _PlannedOrSubmittedDirectory.find_all(work_directory)
    return [
        TaskStatus(
            name=directory.name,
            is_planned=directory.record_path.exists(),
            folds=[_read_fold_status(fold) for fold in directory.find_started_folds()],
            selected=read_selected_configurations(directory),
            jobs=SlurmDirectory.from_task(directory).read_jobs(),
        )
        for directory in directories
    ]


def _read_fold_status(fold: FoldDirectory) -> FoldStatus:
    total_steps = read_total_steps(fold)
    checkpoint_step = max((int(path.stem.removeprefix("checkpoint-")) for path in fold.checkpoint_paths), default=0)
    dice = None
    if fold.summary_path.exists():
        dice = read_document(fold.summary_path, "autoseg-summary")["overall"]["metrics"].get("dice")
    step = total_steps if fold.model_path.exists() else checkpoint_step
    return FoldStatus(fold.name, fold.is_finished, step, total_steps, dice["mean"] if dice else None)
