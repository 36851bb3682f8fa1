"""Training the next version of a task beside the current one, and then switching to it."""

import datetime
import logging
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.files import write_text
from autoseg.cross_validation.label_suggestions import suggest_cases
from autoseg.cross_validation.model_selection import select_models
from autoseg.cross_validation.scheduler import DeviceRequest, train_fold_per_device
from autoseg.planning.task_context import get_registration_directory, open_task
from autoseg.planning.task_planning import (
    InspectedDataset,
    check_crops,
    inspect_dataset,
    register_cases,
    save_task,
)
from autoseg.schemas.task import TaskRecord, VersionRecord
from autoseg.workspace.paths import FoldDirectory, TaskDirectory, remove_directory
from autoseg.workspace.staleness import build_fold_run, is_same_run, remove_stale_folds
from autoseg.workspace.versions import (
    find_unfinished_switch,
    find_version,
    get_pending_version,
    list_version_numbers,
    lock_task_and_folds,
    store_current_version,
    switch_version,
)

logger = logging.getLogger(__name__)


def update_task(
    task: TaskDirectory,
    dataset_root: Path,
    budget_seconds: float | None,
    steps: int | None,
    suggestion_count: int,
    device_request: DeviceRequest,
) -> bool:
    """Return whether there is a new version. Without a budget or steps, an interrupted update keeps its own."""
    with lock_task_and_folds(task):
        if _finish_switch(task):
            return True
        if not any(fold.is_finished for fold in task.find_started_folds()):
            raise InputError(f"{task.name} has no finished fold to continue from. Run `autoseg run {task.name}` first.")
        pending, record = get_pending_version(task), TaskRecord.load(task.record_path)
        if not (budget_seconds or steps) and pending.version_path.exists():
            interrupted = VersionRecord.load(pending.version_path)
            budget_seconds, steps = interrupted.budget_seconds, interrupted.steps
        inspected = inspect_dataset(dataset_root, task, record.options.channels)
        if inspected.data_hash == record.data_hash and not (budget_seconds or steps):
            return False

        previous = store_current_version(task)
        old_hashes, new_hashes = record.case_hashes, inspected.case_hashes
        version = VersionRecord(
            number=list_version_numbers(task)[-1] + 1,
            parent=previous.read_version(),
            budget_seconds=budget_seconds,
            steps=steps,
            added=[name for name in new_hashes if name not in old_hashes],
            corrected=[name for name, value in new_hashes.items() if old_hashes.get(name, value) != value],
            removed=[name for name in old_hashes if name not in new_hashes],
        )
        folds = _plan_version(previous, pending, inspected, version)
        _train_version(previous, pending, folds, version, device_request)
        # Ranking can take minutes. If it is interrupted, repeating the command must not train yet another version.
        suggest_cases(open_task(pending.path, None, skip_file_hashing=True), suggestion_count, device_request)
        store_current_version(task)  # keeps any file that has been edited in the meantime
        switch_version(task, version.number, from_pending=True)
    return True


def restore_version(task: TaskDirectory, number: int) -> bool:
    """Return whether the task has changed. Its current state is kept as a version too."""
    with lock_task_and_folds(task):
        was_interrupted = _finish_switch(task)
        find_version(task, number)
        if store_current_version(task).read_version() == number:
            return was_interrupted
        remove_directory(get_pending_version(task).path)
        switch_version(task, number)
    return True


def _finish_switch(task: TaskDirectory) -> bool:
    if (number := find_unfinished_switch(task)) is not None:
        switch_version(task, number)
    return number is not None


def _plan_version(
    previous: TaskDirectory, pending: TaskDirectory, inspected: InspectedDataset, version: VersionRecord
) -> list[FoldDirectory]:
    """Write the pending task, and return the folds to train. Those of an interrupted update are kept if unchanged."""
    from autoseg.planning.finetuning.continuation import make_continuation_plan  # imports torch

    plan, files, folds = make_continuation_plan(previous, pending, inspected, version)
    check_crops(inspected.dataset, plan)
    plan = register_cases(inspected.dataset, plan, get_registration_directory(pending))
    runs = {
        fold: build_fold_run(plan, inspected.case_hashes, fold.configuration_name, fold.fold_name) for fold in folds
    }
    started_folds = pending.find_started_folds()
    remove_stale_folds(
        pending, [fold for fold in started_folds if fold not in runs or not is_same_run(fold, runs[fold])]
    )
    previous_record = TaskRecord.load(previous.record_path)
    if previous.metadata_path.exists():
        write_text(pending.metadata_path, previous.metadata_path.read_bytes().decode())
    save_task(
        pending, inspected, inspected.build_record(pending, previous_record.options, previous_record), plan, files
    )
    version.save(pending.version_path)
    return folds


def _train_version(
    previous: TaskDirectory,
    pending: TaskDirectory,
    folds: list[FoldDirectory],
    version: VersionRecord,
    device_request: DeviceRequest,
) -> None:
    from autoseg.cross_validation.version_comparison import compare_versions  # imports torch

    logger.info(
        "Training version %d of %s. Version %s stays in use until then.", version.number, pending.name, version.parent
    )
    context = open_task(pending.path, None, skip_file_hashing=True)
    plan, case_hashes = context.plan, context.record.case_hashes
    runs = {fold: build_fold_run(plan, case_hashes, fold.configuration_name, fold.fold_name) for fold in folds}
    train_fold_per_device(context, runs, device_request, overwrite=False)
    context = open_task(pending.path, None)  # the labels are read again, and may have changed during training
    if any(set(context.get_fold_directories(name)) <= runs.keys() for name in plan.configurations):
        select_models(context, device_request)
    change = compare_versions(context, previous, device_request.find_devices()[0])
    if change:
        write_text(pending.change_path, change.model_dump_json(indent=2))
    else:
        pending.change_path.unlink(missing_ok=True)
    version.replace(date=datetime.date.today()).save(pending.version_path)
