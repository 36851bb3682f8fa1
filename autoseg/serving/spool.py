"""Durable storage of received instances, snapshots of settled series, and retention.

An instance exists once its row is committed. Its file is named by its digest and never changes.
"""

import hashlib
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakSet

from autoseg.core.files import remove_partial_files, write_atomically
from autoseg.serving.config import LimitsConfig
from autoseg.serving.database import Database, NodeDirectory
from autoseg.serving.instances import OUT_OF_RESOURCES, InstanceIdentity, InstanceRefusedError, is_same_image
from autoseg.serving.jobs import JobState

logger = logging.getLogger(__name__)

# A transfer that is open or was interrupted may lack end slices, which no gap reveals. The sender gets this multiple
# of `settle_seconds` to resume it.
UNRELEASED_SETTLE_FACTOR = 10


@dataclass(eq=False)
class Transfer:
    """One association, or one burst of files in a watched directory."""

    called_ae_title: str
    settle_seconds: float
    series_keys: set[str] = field(default_factory=set)
    has_lost_instance: bool = False  # an instance was refused, and its series could not be recorded


@dataclass(frozen=True)
class SeriesSnapshot:
    """A settled series. The field names are columns of the table `series`."""

    key: str
    uid: str
    is_released: bool
    digests: dict[str, str]  # by SOPInstanceUID
    refused_count: int
    foreign_count: int  # instances that arrived with this SeriesInstanceUID, but only under another patient or study


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` durable. Windows has no equivalent, and NTFS journals them."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def link_files(paths: Iterable[Path], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        (directory / path.name).hardlink_to(path)


class Spool:
    def __init__(self, directory: NodeDirectory, database: Database, limits: LimitsConfig) -> None:
        self.max_instance_bytes = round(limits.max_instance_mb * 1e6)
        self._directory, self._database, self._limits = directory, database, limits
        # Weak, because pynetdicom fires no event if an association's thread dies.
        self._open_transfers: WeakSet[Transfer] = WeakSet()

    def recover(self, settle_seconds: float) -> None:
        """Remove what a kill left behind, and restart the settle timers: downtime is no evidence of completeness."""
        self._directory.received_directory.mkdir(exist_ok=True)
        sync_directory(self._directory.path)
        self._remove_unreferenced_directories()
        remove_partial_files(self._directory.path)
        self._database.execute(
            "UPDATE series SET settle_time = ? + ? * iif(is_released, 1, ?) WHERE settle_time IS NOT NULL",
            *(time.time(), settle_seconds, UNRELEASED_SETTLE_FACTOR),
        )

    def store_instance(
        self, transfer: Transfer, content: bytes, check_content: Callable[[], None] | None = None
    ) -> None:
        """Return once the DICOM file `content` is on disk, or raise `InstanceRefusedError`.

        `check_content` may refuse the instance. A refused instance blocks its series until it is received again.
        """
        is_recorded = False
        try:
            identity = InstanceIdentity.from_bytes(content)
            with self._database.lock:
                self._open_transfers.add(transfer)
                transfer.series_keys.add(identity.series_key)
            digest = None
            try:
                if check_content:
                    check_content()
                digest = self._write_file(identity, content)
            finally:
                self._record_instance(transfer, identity, digest)
                is_recorded = True
        except (OSError, sqlite3.OperationalError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise InstanceRefusedError(OUT_OF_RESOURCES, f"it cannot be written ({cause})") from error
        finally:
            transfer.has_lost_instance |= not is_recorded

    def close_transfer(self, transfer: Transfer, is_released: bool) -> None:
        """Shorten the settle time of the transfer's series if the sender ended it in order. Idempotent."""
        with self._database.begin_transaction() as connection:
            if transfer not in self._open_transfers:
                return
            self._open_transfers.remove(transfer)
            if is_released and not transfer.has_lost_instance:
                connection.executemany(
                    """UPDATE series SET is_released = 1, settle_time = received_time + ?
                    WHERE key = ? AND settle_time IS NOT NULL""",
                    [(transfer.settle_seconds, key) for key in transfer.series_keys - self._get_open_series_keys()],
                )

    def find_settling_series(self) -> list[sqlite3.Row]:
        """Return the series whose settle time has passed and which `JobQueue.settle_series` has not seen."""
        return self._database.fetch_rows(
            "SELECT * FROM series WHERE settle_time <= ? ORDER BY settle_time", time.time()
        )

    def get_called_titles(self, series_key: str) -> set[str]:
        rows = self._database.fetch_rows("SELECT ae_title FROM called_titles WHERE series_key = ?", series_key)
        return {row["ae_title"] for row in rows}

    def get_instance_paths(self, series_key: str) -> list[Path]:
        return [self._get_path(series_key, digest) for digest in self._get_digests(series_key).values() if digest]

    def read_snapshots(self, scope_key: str) -> list[SeriesSnapshot]:
        """Return the images and registrations of a series or a study. Hold the database's lock."""
        snapshots = []
        for key, uid, is_released in self._database.fetch_rows(
            """SELECT key, uid, is_released FROM series
            WHERE (key = ?1 OR study_key = ?1) AND role IN ('image', 'registration')""",
            scope_key,
        ):
            digests = self._get_digests(key)
            stored_digests = {instance_uid: digest for instance_uid, digest in digests.items() if digest}
            foreign_rows = self._database.fetch_rows(
                """SELECT DISTINCT instances.uid FROM series JOIN instances ON series_key = key
                WHERE series.uid = ? AND key != ? AND role = 'image'""",
                *(uid, key),
            )
            refused_count = len(digests) - len(stored_digests)
            foreign_count = sum(row["uid"] not in digests for row in foreign_rows)
            snapshots.append(SeriesSnapshot(key, uid, bool(is_released), stored_digests, refused_count, foreign_count))
        return snapshots

    def link_snapshots(self, snapshots: Iterable[SeriesSnapshot]) -> Path:
        """Return a directory with exactly these instances, which later arrivals do not change."""
        root = self._directory.snapshot_directory
        self.remove_snapshot()
        root.mkdir()
        for snapshot in snapshots:
            link_files(
                (self._get_path(snapshot.key, digest) for digest in snapshot.digests.values()), root / snapshot.key
            )
        return root

    def remove_snapshot(self) -> None:
        shutil.rmtree(self._directory.snapshot_directory, ignore_errors=True)

    def delete_expired_studies(self, retention_seconds: float) -> None:
        """Delete each idle study whose last instance is older than the retention. Unsent results are kept."""
        with self._database.lock:
            rows = self._database.fetch_rows(
                """SELECT key FROM series WHERE study_key IN (
                    SELECT study_key FROM series LEFT JOIN jobs ON series_key = key AND state = ? GROUP BY study_key
                    HAVING max(received_time) < ? AND count(settle_time) = 0 AND count(id) = 0)""",
                *(JobState.QUEUED, time.time() - retention_seconds),
            )
            keys = {row["key"] for row in rows} - self._get_open_series_keys()
            with self._database.begin_transaction() as connection:
                for key in keys:
                    connection.execute("DELETE FROM series WHERE key = ?", (key,))
                    connection.execute(
                        """UPDATE jobs SET state = ?, due_time = NULL,
                        detail = 'It was still waiting after retention_days. ' || detail
                        WHERE series_key = ? AND state = ?""",
                        (JobState.FAILED, key, JobState.WAITING),
                    )
            self._remove_unreferenced_directories()
        if keys:
            logger.info("Deleted %d series after retention_days.", len(keys))

    def _remove_unreferenced_directories(self) -> None:
        stored_keys = {row["key"] for row in self._database.fetch_rows("SELECT key FROM series")}
        stored_keys |= self._get_open_series_keys()
        unsent_rows = self._database.fetch_rows("SELECT series_key FROM jobs WHERE due_time IS NOT NULL")
        for root, kept_keys in (
            (self._directory.received_directory, stored_keys),
            (self._directory.approved_directory, stored_keys),
            (self._directory.results_directory, stored_keys | {row["series_key"] for row in unsent_rows}),
        ):
            for path in root.glob("[0-9a-f]" * 24):
                if path.name not in kept_keys:
                    shutil.rmtree(path)

    def _get_open_series_keys(self) -> set[str]:
        return {key for transfer in self._open_transfers for key in transfer.series_keys}

    def _get_digests(self, series_key: str) -> dict[str, str | None]:
        rows = self._database.fetch_rows("SELECT uid, digest FROM instances WHERE series_key = ?", series_key)
        return {row["uid"]: row["digest"] for row in rows}

    def _get_path(self, series_key: str, digest: str) -> Path:
        return self._directory.received_directory / series_key / f"{digest}.dcm"

    def _write_file(self, identity: InstanceIdentity, content: bytes) -> str:
        """Return the digest of the stored copy, which is the earlier one for a duplicate."""
        limits, key = self._limits, identity.series_key
        if len(content) > self.max_instance_bytes:
            raise InstanceRefusedError(
                OUT_OF_RESOURCES, f"it exceeds limits.max_instance_mb = {limits.max_instance_mb:g}"
            )
        digest = hashlib.sha256(content).hexdigest()[:32]
        ((instance_count, stored_digest),) = self._database.fetch_rows(
            """SELECT (SELECT instance_count FROM series WHERE key = ?1),
            (SELECT digest FROM instances WHERE series_key = ?1 AND uid = ?2)""",
            *(key, identity.uid),
        )
        if digest == stored_digest and self._get_path(key, digest).exists():
            return digest
        if not stored_digest and (instance_count or 0) >= limits.max_series_instances:
            raise InstanceRefusedError(
                OUT_OF_RESOURCES, f"its series exceeds limits.max_series_instances = {limits.max_series_instances}"
            )
        if shutil.disk_usage(self._directory.path).free - len(content) < limits.min_free_gb * 1e9:
            raise InstanceRefusedError(
                OUT_OF_RESOURCES, f"the free disk space is below limits.min_free_gb = {limits.min_free_gb:g}"
            )
        path = self._get_path(key, digest)
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(content)
        is_other_copy = stored_digest and stored_digest != digest and identity.role == "image"
        if is_other_copy and is_same_image(self._get_path(key, stored_digest), path):
            path.unlink(missing_ok=True)
            return stored_digest
        sync_directory(path.parent)
        if not instance_count:
            sync_directory(path.parent.parent)
        return digest

    def _record_instance(self, transfer: Transfer, identity: InstanceIdentity, digest: str | None) -> None:
        now, key = time.time(), identity.series_key
        settle_time = now + UNRELEASED_SETTLE_FACTOR * transfer.settle_seconds
        with self._database.begin_transaction() as connection:
            was_stored = connection.execute(
                "SELECT 1 FROM instances WHERE series_key = ? AND uid = ? AND digest IS NOT NULL", (key, identity.uid)
            ).fetchone()
            connection.execute(
                """INSERT INTO series VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0) ON CONFLICT DO UPDATE SET
                instance_count = instance_count + excluded.instance_count, received_time = excluded.received_time,
                settle_time = excluded.settle_time, is_released = 0""",
                (
                    *(key, identity.study_key, identity.series_uid, identity.patient_id, identity.role),
                    *(bool(digest and not was_stored), now, settle_time),
                ),
            )
            connection.execute("INSERT OR IGNORE INTO called_titles VALUES (?, ?)", (key, transfer.called_ae_title))
            if digest or not was_stored:
                connection.execute("INSERT OR REPLACE INTO instances VALUES (?, ?, ?)", (key, identity.uid, digest))
