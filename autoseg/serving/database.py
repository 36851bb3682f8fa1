"""The node's directory and its SQLite database. This module imports no heavy library."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from autoseg.core.errors import InputError

_DIRECTORY_SUFFIX = ".node"
_SCHEMA_VERSION = 1
# Times are seconds since the epoch. Keys are hashes, so no received value becomes a path.
_SCHEMA = f"""
BEGIN;
CREATE TABLE series (
    key TEXT PRIMARY KEY,
    study_key TEXT NOT NULL,           -- the hash of the patient ID and the StudyInstanceUID
    uid TEXT NOT NULL,
    patient_id TEXT NOT NULL,
    role TEXT NOT NULL,                -- image, registration, structure_set or other
    instance_count INTEGER NOT NULL DEFAULT 0,
    received_time REAL NOT NULL,       -- of the last instance
    settle_time REAL,                  -- when the series will count as complete; NULL once it has
    is_released INTEGER NOT NULL       -- whether its last transfer ended in order
);
CREATE INDEX series_by_study ON series (study_key);
CREATE INDEX series_by_uid ON series (uid);
CREATE INDEX unsettled_series ON series (settle_time) WHERE settle_time IS NOT NULL;
CREATE TABLE instances (
    series_key TEXT NOT NULL REFERENCES series ON DELETE CASCADE,
    uid TEXT NOT NULL,
    digest TEXT,                       -- names the file; NULL if the instance was refused
    PRIMARY KEY (series_key, uid)
) WITHOUT ROWID;
CREATE TABLE called_titles (
    series_key TEXT NOT NULL REFERENCES series ON DELETE CASCADE,
    ae_title TEXT NOT NULL,
    PRIMARY KEY (series_key, ae_title)
) WITHOUT ROWID;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    series_key TEXT NOT NULL,
    series_uid TEXT NOT NULL,
    route TEXT NOT NULL,
    scope_key TEXT NOT NULL,           -- the series or, with several channels, the study that the job reads
    state TEXT NOT NULL,
    detail TEXT NOT NULL DEFAULT '',
    flags TEXT NOT NULL DEFAULT '',
    attempt_count INTEGER NOT NULL DEFAULT 0,
    due_time REAL,                     -- of the next attempt; NULL if none is planned
    completed_time REAL NOT NULL,      -- when the input counted as complete
    delivered_time REAL,
    input_hash TEXT,
    instance_count INTEGER,
    model TEXT,
    result_uid TEXT,
    superseded_uid TEXT,
    was_sent INTEGER NOT NULL DEFAULT 0  -- whether the destination may have the result
);
CREATE INDEX jobs_by_series ON jobs (series_key, route);
CREATE INDEX due_jobs ON jobs (due_time) WHERE due_time IS NOT NULL;
CREATE TABLE scores (
    job_id INTEGER NOT NULL REFERENCES jobs,
    structure TEXT NOT NULL,
    dice REAL,
    added_path_mm REAL,
    timestamp TEXT NOT NULL,           -- of the approved structure set
    PRIMARY KEY (job_id, structure)
);
CREATE TABLE notices (
    day TEXT NOT NULL,
    message TEXT NOT NULL,
    count INTEGER NOT NULL,
    last_time REAL NOT NULL,
    PRIMARY KEY (day, message)
);
CREATE TABLE watched_files (signature TEXT PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class NodeDirectory:
    """<work directory>/<stem of the configuration file>.node"""

    path: Path

    @classmethod
    def from_config_path(cls, config_path: Path, work_directory: Path) -> Self:
        return cls(work_directory / (config_path.stem + _DIRECTORY_SUFFIX))

    @classmethod
    def find_all(cls, work_directory: Path) -> list[Self]:
        directories = map(cls, sorted(work_directory.glob(f"*{_DIRECTORY_SUFFIX}/")))
        return [directory for directory in directories if directory.database_path.exists()]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def database_path(self) -> Path:
        return self.path / "jobs.sqlite"

    @property
    def lock_path(self) -> Path:
        return self.path / ".lock"

    @property
    def page_path(self) -> Path:
        return self.path / "monitoring.html"

    @property
    def received_directory(self) -> Path:
        return self.path / "received"

    @property
    def results_directory(self) -> Path:
        return self.path / "results"

    @property
    def approved_directory(self) -> Path:
        return self.path / "approved"

    @property
    def snapshot_directory(self) -> Path:
        return self.path / "snapshot"

    def get_result_path(self, series_key: str, job_id: int) -> Path:
        return self.results_directory / series_key / f"{job_id}.dcm"


class Database:
    """One connection for all threads. A commit is on disk when it returns."""

    def __init__(self, path: Path) -> None:
        self.lock = threading.RLock()
        try:
            self._connection = sqlite3.connect(path, timeout=60, check_same_thread=False)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} cannot be opened: {error}. Check its permissions, or restore it.") from error
        if version > _SCHEMA_VERSION:
            raise InputError(f"{path} has version {version}, expected at most {_SCHEMA_VERSION}. Upgrade autoseg.")
        self._connection.row_factory = sqlite3.Row
        self.is_empty = version == 0
        for setting in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            self._connection.execute(f"PRAGMA {setting}")

    def create_tables(self) -> None:
        if self.is_empty:
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.executescript(_SCHEMA)
            self.is_empty = False

    @property
    def change_count(self) -> int:
        return self._connection.total_changes

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Hold `lock`, and commit on success. Transactions do not nest."""
        with self.lock, self._connection:
            yield self._connection

    def execute(self, statement: str, *parameters: Any) -> None:
        with self.begin_transaction() as connection:
            connection.execute(statement, parameters)

    def fetch_rows(self, query: str, *parameters: Any) -> list[sqlite3.Row]:
        with self.lock:
            return self._connection.execute(query, parameters).fetchall()

    def close(self) -> None:
        with self.lock:
            self._connection.close()
