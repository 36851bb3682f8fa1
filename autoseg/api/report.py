"""`report`: write an HTML report of a task's data, plan, training and results."""

import logging
from contextlib import suppress
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.task_context import find_dataset_root
from autoseg.reporting.page import REPORT_FILE, ReportPage, check_report_overwrite
from autoseg.reporting.sections.data import DataSection
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import TaskRecord
from autoseg.workspace.paths import PathLike, TaskDirectory, resolve_work_directory
from autoseg.workspace.stamps import OutputStamp, iterate_file_statuses

logger = logging.getLogger(__name__)


def report(task: PathLike, output: PathLike | None = None, *, workdir: PathLike | None = None) -> Path:
    """Write a self-contained HTML report of a task, with the sections that its current state allows.

    Args:
        task: The task's name or directory.
        output: The HTML file, or an existing directory for report.html. Defaults to the task directory.
        workdir: The work directory. Defaults to `$AUTOSEG_WORKDIR`, or else `autoseg_work`.

    Returns:
        The path of the report. A report that is already up to date is not rewritten.

    Raises:
        InputError: If the task does not exist, or `output` has no HTML extension, cannot be written, or is an
            existing file that is not an autoseg report.
    """
    task_directory = TaskDirectory.find_by_name(task, resolve_work_directory(workdir))
    path = Path(output or task_directory.path)
    path = path / REPORT_FILE if path.is_dir() else path
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"output must be an existing directory or a file name that ends in .html, got {path}.")
    check_report_overwrite(path)
    if not _update_report(task_directory, path):
        logger.info("The report is up to date.")
    return path


def refresh_report(task_directory: TaskDirectory) -> Path:
    """Bring the task's own report up to date for another command, and return its path."""
    check_report_overwrite(path := task_directory.path / REPORT_FILE)
    _update_report(task_directory, path)
    return path


def _list_dataset_files(task_directory: TaskDirectory, record: TaskRecord) -> list[tuple[str, int, int]]:
    """The overlays are drawn from the dataset."""
    with suppress(InputError):
        return sorted(iterate_file_statuses(find_dataset_root(task_directory, record)))
    return []


def _update_report(task_directory: TaskDirectory, path: Path) -> bool:
    """Return whether the file at `path` has changed."""
    record = TaskRecord.load(task_directory.record_path)
    stamp = OutputStamp(task_directory, path, _list_dataset_files(task_directory, record))
    if stamp.is_current():
        return False
    plan = Plan.load(task_directory.plan_path)
    data_section = DataSection(Fingerprint.load(task_directory.fingerprint_path), plan.channels, record.patients)
    page = ReportPage(task_directory.name, plan, data_section)
    if task_directory.find_started_folds() or task_directory.comparison_path.exists():
        from autoseg.reporting.task_results import add_task_results  # imports torch, which `plan` does not need

        add_task_results(page, task_directory, record, plan, data_section.units)
    page.model_descriptions = [_describe_model(task_directory)]
    has_changed = page.write_html(path)
    if not page.missing_overlays_reason:  # otherwise the next call must try again, and repeat the warning
        stamp.save()
    return has_changed


def _describe_model(task_directory: TaskDirectory) -> str:
    """Identify the model that `predict` uses for the task."""
    if any(fold.is_finished for fold in task_directory.find_started_folds()):
        from autoseg.inference.model_resolution import resolve_models

        with suppress(InputError):  # every fold is stale, which the report lists
            return f"Model {resolve_models(task_directory.path, task_directory.path.parent).identity}"
    return f"{task_directory.name} v{task_directory.read_version()} has no trained model for its plan"
