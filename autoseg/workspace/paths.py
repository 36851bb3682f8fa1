"""The layout of the work directory, and its locks. No file stores the directory's own path, so it can be moved."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.files import encode_file_name
from autoseg.schemas.migrations import read_document

PathLike = str | os.PathLike[str]
FULL_FOLD = "full"
MODEL_FILE = "model.safetensors"
# `compare` trains each channel subset of a task as a sibling task, such as Task01@CT-PET.
CHANNEL_SUBSET_SEPARATOR = "@"
VERSIONS_DIRECTORY = "versions"


def resolve_work_directory(path: PathLike | None = None) -> Path:
    return Path(path or os.environ.get("AUTOSEG_WORKDIR") or "autoseg_work")


def remove_directory(directory: Path) -> None:
    """Rename `directory` before deleting it, so that no reader sees it partially deleted."""
    temporary_directory = directory.with_name(f".discarded-{directory.name}")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    if directory.exists():
        shutil.rmtree(directory.rename(temporary_directory))


@contextmanager
def acquire_lock(lock_path: Path, busy_message: str) -> Iterator[None]:
    """Hold a file lock that is released when the process exits. If it is taken, raise `busy_message` immediately."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{busy_message} Wait for that command to end.") from None
    with lock:
        yield


@dataclass(frozen=True)
class FoldDirectory:
    """<task>/<configuration>/<fold>"""

    path: Path

    @property
    def configuration_name(self) -> str:
        return self.path.parent.name

    @property
    def fold_name(self) -> str:
        return self.path.name

    @property
    def name(self) -> str:
        return f"{self.configuration_name} {self.fold_name}"

    @property
    def run_path(self) -> Path:
        return self.path / "run.json"

    @property
    def model_path(self) -> Path:
        return self.path / MODEL_FILE

    @property
    def validation_directory(self) -> Path:
        return self.path / "validation"

    @property
    def summary_path(self) -> Path:
        return self.path / "summary.json"

    @property
    def checkpoint_paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self.path.glob("checkpoint-*.safetensors"), reverse=True)

    @property
    def has_weights(self) -> bool:
        return self.model_path.exists() or bool(self.checkpoint_paths)

    @property
    def is_finished(self) -> bool:
        return self.model_path.exists() and (self.fold_name == FULL_FOLD or self.summary_path.exists())

    def get_probabilities_path(self, case: str) -> Path:
        return self.path / "scores" / f"{encode_file_name(case)}.npz"

    def acquire_lock(self) -> AbstractContextManager[None]:
        return acquire_lock(
            self.path.with_name(f".{self.fold_name}.lock"),
            f"{self.name} is being trained already, by `train` or `update`.",
        )


@dataclass(frozen=True)
class TaskDirectory:
    """<work directory>/<task>, or one of its stored versions, <task>/versions/v<number>."""

    path: Path

    @classmethod
    def find_all(cls, work_directory: Path) -> list[TaskDirectory]:
        return [cls(record_path.parent) for record_path in sorted(work_directory.glob("*/task.json"))]

    @classmethod
    def find_by_name(cls, name: PathLike, work_directory: Path) -> TaskDirectory:
        """`name` is the task's path, its name, a unique prefix of that, or the path of the dataset of that name."""
        path = Path(name)
        if (path / "task.json").is_file():
            return cls(path)
        # A mistyped path must not resolve to a task of the same name in `work_directory`.
        if len(path.parts) > 1 and not path.is_dir():
            raise InputError(f"There is no directory {name}. Check the path, or pass only the task's name.")
        tasks = cls.find_all(work_directory)
        matches = exclude_channel_subsets(_match_task_name(tasks, encode_file_name(path.name)))
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(f"{name} could mean {' or '.join(task.name for task in matches)}. Pass a longer prefix.")
        hint = f"It has {', '.join(task.name for task in tasks)}." if tasks else "Run `autoseg plan DATASET` first."
        raise InputError(f"{work_directory} has no task {name}. {hint}")

    @property
    def root(self) -> TaskDirectory:
        """The task to which a stored version belongs. A task is its own root."""
        parent = self.path.parent
        is_stored_version = parent.name == VERSIONS_DIRECTORY and (parent.parent / "task.json").is_file()
        return TaskDirectory(parent.parent) if is_stored_version else self

    @property
    def name(self) -> str:
        return self.root.path.name

    @property
    def version_path(self) -> Path:
        return self.path / "version.json"

    @property
    def change_path(self) -> Path:
        return self.path / "change.json"

    def read_version(self) -> int:
        """A task is version 1 until `update` writes version.json."""
        return int(read_document(self.version_path, "autoseg-version")["number"]) if self.version_path.exists() else 1

    def get_stored_version(self, number: int) -> TaskDirectory:
        return TaskDirectory(self.root.path / VERSIONS_DIRECTORY / f"v{number}")

    @property
    def record_path(self) -> Path:
        return self.path / "task.json"

    @property
    def metadata_path(self) -> Path:
        return self.path / "dataset.json"

    @property
    def fingerprint_path(self) -> Path:
        return self.path / "fingerprint.json"

    @property
    def plan_path(self) -> Path:
        return self.path / "plan.json"

    @property
    def source_model_path(self) -> Path:
        return self.path / "source.safetensors"

    @property
    def initial_weights_path(self) -> Path:
        return self.path / "start.safetensors"

    def get_warm_start_path(self, digest: str) -> Path:
        return self.path / "start" / f"{digest}.safetensors"

    @property
    def cache_directory(self) -> Path:
        return self.root.path / "cache"

    @property
    def selection_path(self) -> Path:
        return self.path / "selection" / "selection.json"

    @property
    def comparison_path(self) -> Path:
        return self.path / "comparison" / "comparison.json"

    def get_channel_subset(self, name: str) -> TaskDirectory:
        absolute_path = os.path.abspath(self.root.path)  # noqa: PTH100 (normalizes "..", without following symlinks)
        return TaskDirectory(Path(f"{absolute_path}{CHANNEL_SUBSET_SEPARATOR}{encode_file_name(name)}"))

    def get_fold(self, configuration: str, fold_name: str) -> FoldDirectory:
        """`configuration` belongs to this task, such as "3d", or to a channel subset, such as "CT-PET/3d"."""
        subset_name, _, configuration_name = configuration.rpartition("/")
        task = self.get_channel_subset(subset_name) if subset_name else self
        return FoldDirectory(task.path / configuration_name / fold_name)

    def get_folds(self, configurations: Iterable[str], fold_names: Sequence[str]) -> list[FoldDirectory]:
        return [self.get_fold(configuration, name) for configuration in configurations for name in fold_names]

    def find_started_folds(self, configuration: str = "[23]d") -> list[FoldDirectory]:
        """`configuration` is a glob pattern."""
        return [FoldDirectory(path.parent) for path in sorted(self.path.glob(f"{configuration}/[!.]*/run.json"))]

    def acquire_lock(self) -> AbstractContextManager[None]:
        return acquire_lock(self.path / ".lock", f"{self.name} is being planned, selected or updated already.")


def exclude_channel_subsets(tasks: Sequence[TaskDirectory]) -> list[TaskDirectory]:
    """Drop the channel subsets whose parent task is in `tasks` too."""
    prefixes = tuple(task.name + CHANNEL_SUBSET_SEPARATOR for task in tasks)
    return [task for task in tasks if not task.name.startswith(prefixes)]


def _match_task_name(tasks: Sequence[TaskDirectory], name: str) -> list[TaskDirectory]:
    """Return the exact match, or else the matches of the first case-insensitive pattern that has any."""
    if matches := [task for task in tasks if task.name == name]:
        return matches
    patterns = [f"{re.escape(name.casefold())}.*"]
    task_prefix, separator, subset_prefix = name.casefold().rpartition(CHANNEL_SUBSET_SEPARATOR)
    if separator:  # Task01@CT matches Task01_HNC@CT, or else Task01_HNC@CT-PET
        subset_pattern = f"{re.escape(task_prefix)}.*{separator}{re.escape(subset_prefix)}"
        patterns += [subset_pattern, f"{subset_pattern}.*"]
    for pattern in patterns:
        if matches := [task for task in tasks if re.fullmatch(pattern, task.name.casefold(), re.DOTALL)]:
            return matches
    return []
