"""Stamps let `report` and `export` skip an up-to-date output without generating it again, which imports torch."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from autoseg import __version__
from autoseg.core.errors import InputError
from autoseg.core.files import compute_content_hash, compute_file_digest, has_digest, read_json, write_json
from autoseg.workspace.paths import CHANNEL_SUBSET_SEPARATOR, TaskDirectory
from autoseg.workspace.versions import list_versioned_files

_STAMPS_FILE = ".stamps.json"


class OutputStamp:
    """Links an output's digest to the size and modification time of every file of a task and its channel subsets.

    Create it before reading those files, so that a concurrent change invalidates it. `other_inputs` are JSON values.
    """

    def __init__(self, task: TaskDirectory, output_path: Path, *other_inputs: object) -> None:
        root = task.root.path.resolve()
        self._path, self._output_path = root / _STAMPS_FILE, output_path.resolve()
        self._key = compute_content_hash(str(self._output_path))
        subsets = sorted(root.parent.glob(f"*{CHANNEL_SUBSET_SEPARATOR}*/"))
        tasks = [task, *(TaskDirectory(path) for path in subsets if path.name.startswith(root.name))]
        files = [sorted((str(path), status) for path, status in list_versioned_files(task).items()) for task in tasks]
        self._input_hash = compute_content_hash(__version__, root.name, task.read_version(), files, other_inputs)

    def is_current(self) -> bool:
        match self._read_stamps().get(self._key):
            case [self._input_hash, str(digest)]:
                return has_digest(self._output_path, digest)
        return False

    def save(self) -> None:
        stamps = self._read_stamps() | {self._key: [self._input_hash, compute_file_digest(self._output_path)]}
        with suppress(OSError):  # the work directory may be read-only
            write_json(self._path, stamps)

    def _read_stamps(self) -> dict[str, object]:
        with suppress(InputError):  # a missing or damaged file only costs time
            if isinstance(stamps := read_json(self._path), dict):
                return stamps
        return {}


def iterate_file_statuses(directory: Path) -> Iterator[tuple[str, int, int]]:
    """Yield the path, size and modification time of each readable file below `directory`, following symlinks."""
    visited_directories = set()
    for parent, subdirectory_names, names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited_directories:
            subdirectory_names.clear()
            continue
        visited_directories.add(real_path)
        subdirectory_names.sort()  # determines which of several paths to one directory is listed
        for name in names:
            with suppress(OSError):
                status = (path := Path(parent, name)).stat()
                yield str(path), status.st_size, status.st_mtime_ns
