"""What `import` has written to a dataset: a snapshot, and a journal that keeps disk writes linear in the case count."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from autoseg.core.errors import InputError
from autoseg.core.files import PARTIAL_PREFIX, compute_file_digest, has_digest
from autoseg.schemas.versioning import VersionedSchema

IMPORT_STATE_FILE = ".import.json"
IMPORT_LOCK_FILE = ".import.lock"
_JOURNAL_FILE = ".import.journal"


class ImportSnapshot(VersionedSchema):
    """Paths are relative to the dataset. Version 0.1 wrote only the first two fields."""

    FORMAT = "autoseg import"
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    source_hashes: dict[str, str] = Field(default_factory=dict, alias="made_from")  # by path
    voxel_counts: dict[str, dict[str, int]] = Field(default_factory=dict, alias="voxels")  # by case and structure
    digests: dict[str, str] = Field(default_factory=dict)  # of each file as it was written, by path
    channels: list[str] = Field(default_factory=list)
    # What the last import put in dataset.json. Whatever else it contains is the user's.
    structures: list[str] | None = None
    unannotated: dict[str, list[str]] = Field(default_factory=dict)
    optional_channels: list[str] = Field(default_factory=list)


def check_import_directory(root: Path) -> None:
    """Raise `InputError` unless `root` is absent, empty, or the output of a previous import."""
    if root.exists() and not (root / IMPORT_STATE_FILE).exists():
        names = [path.name for path in root.iterdir()] if root.is_dir() else [root.name]
        if any(name not in (IMPORT_LOCK_FILE, ".DS_Store") and not name.startswith(PARTIAL_PREFIX) for name in names):
            raise InputError(f"{root} exists and was not created by an import. Choose a new or empty directory.")


class ImportState:
    """Use it under the lock on IMPORT_LOCK_FILE."""

    def __init__(self, root: Path) -> None:
        self.root, self.path, self._journal_path = root, root / IMPORT_STATE_FILE, root / _JOURNAL_FILE
        self.snapshot = ImportSnapshot.load(self.path) if self.path.exists() else ImportSnapshot(structures=[])
        for line in self._journal_path.read_bytes().splitlines() if self._journal_path.exists() else ():
            with suppress(json.JSONDecodeError):  # a kill or a full disk has truncated the line
                self._apply_change(*json.loads(line))
        # The state of version 0.1 is upgraded in memory, and stored only once the dataset changes.
        self.is_deferred = self.snapshot.structures is None

    def store_upgrade(self) -> None:
        """Until the upgrade is complete, it needs the modification time of the version 0.1 state."""
        if self.is_deferred and self.snapshot.structures is not None:
            self.is_deferred = False
            self.save_snapshot()

    def save_snapshot(self, **changes: Any) -> None:
        self.snapshot = self.snapshot.replace(**changes)
        if not self.is_deferred:
            self.snapshot.save(self.path)
            self._journal_path.unlink(missing_ok=True)

    def get_source_hash(self, path: Path) -> str | None:
        return self.snapshot.source_hashes.get(self._get_key(path))

    def set_source_hash(self, path: Path, source_hash: str | None) -> None:
        self._record_change("source_hashes", self._get_key(path), source_hash)

    def set_voxel_counts(self, case_name: str, counts: dict[str, int] | None) -> None:
        self._record_change("voxel_counts", case_name, counts)

    def record_digest(self, path: Path) -> None:
        """Mark the file's current content as written by `import`, or forget it if there is no file."""
        self._record_change("digests", self._get_key(path), compute_file_digest(path) if path.exists() else None)

    def has_user_content(self, path: Path) -> bool:
        """Return whether `path` exists and is not exactly what `import` wrote."""
        return path.exists() and not has_digest(path, self.snapshot.digests.get(self._get_key(path), ""))

    def _get_key(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _record_change(self, field_name: str, key: str, value: Any) -> None:
        if getattr(self.snapshot, field_name).get(key) != value:
            if not self.is_deferred:
                with self._journal_path.open("a", encoding="ascii", newline="") as stream:
                    stream.write("\n" + json.dumps([field_name, key, value]))
            self._apply_change(field_name, key, value)

    def _apply_change(self, field_name: str, key: str, value: Any) -> None:
        if value is None:
            getattr(self.snapshot, field_name).pop(key, None)
        else:
            getattr(self.snapshot, field_name)[key] = value
