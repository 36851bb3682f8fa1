"""`update`: train the next version of a task from its current weights, or restore a previous version."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.api.report import refresh_report
from autoseg.core.errors import InputError
from autoseg.core.files import read_json
from autoseg.core.formatting import parse_seconds
from autoseg.core.parallel import is_under_torchrun
from autoseg.cross_validation.label_suggestions import LabelSuggestion, suggest_cases
from autoseg.cross_validation.scheduler import DeviceRequest
from autoseg.cross_validation.task_update import restore_version, update_task
from autoseg.evaluation.differences import PairedDifference
from autoseg.evaluation.summary import SUMMARY_FILE, Summary
from autoseg.planning.task_context import find_dataset_root, open_task
from autoseg.schemas.task import TaskRecord, VersionRecord
from autoseg.workspace.paths import PathLike, TaskDirectory, resolve_work_directory
from autoseg.workspace.staleness import read_selected_configurations
from autoseg.workspace.versions import list_version_numbers

if TYPE_CHECKING:
    from autoseg.networks.device import DeviceNames


@dataclass(frozen=True)
class UpdateResult:
    """The result of `update`. It describes the task's current version, whether or not this call made it.

    Attributes:
        folder: The task directory.
        version: Its `number`, its `parent`, and the names of the `added`, `corrected` and `removed` cases.
        versions: The numbers of all stored versions.
        change: This version minus its parent, on the same held-out cases and labels; None if there are none.
        summary: The out-of-fold metrics of the selection; None unless all folds are trained.
        suggestions: The unlabeled scans to label next, the most useful first.
        report: The path of the HTML report.
        is_new: False if there was nothing to do.
    """

    folder: Path
    version: VersionRecord
    versions: list[int]
    change: PairedDifference | None
    summary: Summary | None
    suggestions: list[LabelSuggestion]
    report: Path
    is_new: bool


def update(
    task: PathLike,
    *,
    budget: str | None = None,
    steps: int | None = None,
    restore: int | None = None,
    suggest: int = 10,
    device: str | None = None,
    devices: DeviceNames | None = None,
    workdir: PathLike | None = None,
) -> UpdateResult:
    """Continue each trained fold from its own weights on the dataset as it is now, and select again.

    The previous version stays in use until the new one is complete, and remains available as the model "TASK@v1".
    An interrupted update resumes. If the dataset is unchanged, only `budget` or `steps` starts a new version.

    Args:
        task: A task's name, a unique prefix of it, or its directory. If the dataset has moved, its new path.
        budget: Wall-clock time for one fold, such as "5min". Defaults to the planned steps times the fraction of
            added and corrected cases, and at least a quarter of them.
        steps: The number of optimizer steps per fold, instead of `budget`.
        restore: A version to make current again, instead of training.
        suggest: How many unlabeled scans to suggest for labeling. 0 skips predicting them.
        device: "cpu", "cuda", "cuda:1" or "mps".
        devices: Devices that each train one fold at a time, such as [0, 1]. Defaults to all free GPUs.
        workdir: The work directory. Defaults to $AUTOSEG_WORKDIR, or ./autoseg_work.

    Returns:
        The current `version`, its paired `change`, its `summary`, the `suggestions` and `is_new`.

    Raises:
        InputError: An argument or the dataset is invalid, the task has no finished fold, or it is locked.
        AutosegError: Training has failed.
    """
    if is_under_torchrun():
        raise InputError("Only `train` supports torchrun. Start `update` directly; it trains one fold per GPU.")
    if sum(value is not None for value in (budget, steps, restore)) > 1:
        raise InputError("Pass at most one of --budget, --steps and --restore.")
    if steps is not None and steps < 1:
        raise InputError(f"steps must be >= 1, got {steps}.")
    if suggest < 0:
        raise InputError(f"suggest must be >= 0, got {suggest}.")
    budget_seconds = None if budget is None else parse_seconds(budget)
    directory = TaskDirectory.find_by_name(task, resolve_work_directory(workdir))
    if directory != directory.root:
        raise InputError(f"{task} is a stored version. Run `autoseg update {directory.name} --restore N`, then update.")
    suggestions, device_request = [], DeviceRequest(device, devices)
    if restore is not None:
        is_new = restore_version(directory, restore)
    else:
        dataset_root = _find_dataset_root(directory, Path(task))
        is_new = update_task(directory, dataset_root, budget_seconds, steps, suggest, device_request)
        suggestions = suggest_cases(open_task(directory.path, None, skip_file_hashing=True), suggest, device_request)
    version_path, change_path = directory.version_path, directory.change_path
    has_selection = bool(read_selected_configurations(directory))
    return UpdateResult(
        folder=directory.path,
        version=VersionRecord.load(version_path) if version_path.exists() else VersionRecord(number=1),
        versions=list_version_numbers(directory),
        change=PairedDifference.from_dict(read_json(change_path), change_path) if change_path.exists() else None,
        summary=Summary.load(directory.selection_path.parent / SUMMARY_FILE) if has_selection else None,
        suggestions=suggestions,
        report=refresh_report(directory),
        is_new=is_new,
    )


def _find_dataset_root(directory: TaskDirectory, argument: Path) -> Path:
    try:
        return find_dataset_root(directory, TaskRecord.load(directory.record_path))
    except InputError:
        if argument.is_dir() and not argument.samefile(directory.path):
            return argument
        raise
