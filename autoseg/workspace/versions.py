"""The stored versions of a task.

Each version is a complete task directory in <task>/versions, and the task's own files are a copy of one of them.
While that copy is being replaced, a marker names the stored version that readers use instead.
"""

import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.files import compute_file_digest, has_digest, read_json, write_atomically, write_json
from autoseg.workspace.paths import FULL_FOLD, VERSIONS_DIRECTORY, TaskDirectory

# The cache is common to all versions, the report is regenerated, and any other entry is the user's.
_VERSIONED_FILES = (
    *("task.json", "version.json", "change.json", "dataset.json", "fingerprint.json", "plan.json"),
    *("source.safetensors", "start.safetensors"),
)
_VERSIONED_DIRECTORIES = ("2d", "3d", "selection", "comparison", "source", "start")


def get_pending_version(task: TaskDirectory) -> TaskDirectory:
    """Return the directory in which `update` trains the next version."""
    return TaskDirectory(task.path / VERSIONS_DIRECTORY / "next")


def list_version_numbers(task: TaskDirectory) -> list[int]:
    names = (path.name[1:] for path in (task.path / VERSIONS_DIRECTORY).glob("v*"))
    return sorted({task.read_version(), *(int(name) for name in names if name.isdecimal())})


def find_version(task: TaskDirectory, number: int) -> TaskDirectory:
    if number not in (numbers := list_version_numbers(task)):
        raise InputError(f"{task.name} has no version {number}. Choose from: {', '.join(map(str, numbers))}.")
    stored = task.get_stored_version(number)
    return find_readable_copy(task) if number == task.read_version() and _has_models_of(task, stored) else stored


def find_readable_copy(task: TaskDirectory) -> TaskDirectory:
    """Return the stored copy of the task's current state if there is one, since no update replaces its files."""
    if task != task.root:
        return task
    stored = task.get_stored_version(task.read_version())
    try:
        if stored.path.exists() and list_versioned_files(stored) == list_versioned_files(task):
            return stored
    except FileNotFoundError:  # a switch or a training run has just removed a file
        pass
    number = find_unfinished_switch(task)
    return task if number is None else task.get_stored_version(number)


@contextmanager
def lock_task_and_folds(task: TaskDirectory) -> Iterator[None]:
    """Exclude every command that writes to the task."""
    from autoseg.schemas.plan import Plan

    plan = Plan.load(task.plan_path)
    with ExitStack() as locks:
        locks.enter_context(task.acquire_lock())
        for fold in task.get_folds(plan.configurations, [*plan.fold_names, FULL_FOLD]):
            locks.enter_context(fold.acquire_lock())
        yield


def store_current_version(task: TaskDirectory) -> TaskDirectory:
    """Bring the stored copy of the task up to date. If --overwrite has replaced a model, it gets a new number."""
    from autoseg.schemas.task import VersionRecord

    if not _has_models_of(task, task.get_stored_version(task.read_version())):
        VersionRecord(number=list_version_numbers(task)[-1] + 1).save(task.version_path)
    stored = task.get_stored_version(task.read_version())
    _mirror_files(task, stored)
    return stored


def switch_version(task: TaskDirectory, number: int, *, from_pending: bool = False) -> None:
    """Replace the task's files with those of a stored version. If this is interrupted, call it again."""
    stored = task.get_stored_version(number)
    write_json(_get_marker_path(task), number)
    if from_pending:
        get_pending_version(task).path.rename(stored.path)
    _mirror_files(stored, task)
    _get_marker_path(task).unlink()


def find_unfinished_switch(task: TaskDirectory) -> int | None:
    """Return the version to which the task is being switched, or was when the process ended."""
    try:
        number = int(read_json(_get_marker_path(task)))
    except InputError:
        return None
    return number if task.get_stored_version(number).path.exists() else None


def check_switch_finished(task: TaskDirectory) -> None:
    if (number := find_unfinished_switch(task)) is not None:
        raise InputError(
            f"{task.name} is only partly switched to version {number}. Run `autoseg update {task.name}` to finish that."
        )


def _get_marker_path(task: TaskDirectory) -> Path:
    return task.path / VERSIONS_DIRECTORY / "switch.json"


def _has_models_of(task: TaskDirectory, stored: TaskDirectory) -> bool:
    model_paths = (fold.model_path for fold in stored.find_started_folds() if fold.model_path.exists())
    return all(has_digest(task.path / path.relative_to(stored.path), compute_file_digest(path)) for path in model_paths)


def list_versioned_files(task: TaskDirectory) -> dict[Path, tuple[int, int]]:
    """Return the size and modification time by relative path. Hidden files are locks or unfinished writes."""
    paths = [task.path / name for name in _VERSIONED_FILES]
    paths += [path for name in _VERSIONED_DIRECTORIES for path in (task.path / name).rglob("[!.]*")]
    statistics = {}
    for path in paths:
        with suppress(FileNotFoundError):  # a fold in training removes its previous checkpoint
            if stat.S_ISREG((status := path.stat()).st_mode):
                statistics[path.relative_to(task.path)] = status.st_size, status.st_mtime_ns
    return statistics


def _mirror_files(source: TaskDirectory, target: TaskDirectory) -> None:
    source_files, target_files = list_versioned_files(source), list_versioned_files(target)
    for path, signature in source_files.items():
        # Timestamps can be coarse, and the records of two versions can have the same size.
        is_unchanged = target_files.get(path) == signature and has_digest(
            target.path / path, compute_file_digest(source.path / path)
        )
        if not is_unchanged:
            with write_atomically(target.path / path) as partial_path:
                shutil.copy2(source.path / path, partial_path)
    for path in target_files.keys() - source_files.keys():
        (target.path / path).unlink()
    for name in _VERSIONED_DIRECTORIES:
        for directory, _, _ in (target.path / name).walk(top_down=False):
            if not any(directory.iterdir()):
                directory.rmdir()
