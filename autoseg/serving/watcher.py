"""Copies DICOM files from a watched directory into the spool. It polls, because network shares send no events."""

import os
import stat
from functools import partial
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.files import compute_content_hash
from autoseg.io.dicom.files import is_dicom_file, read_dicom_file, translate_read_errors
from autoseg.serving.database import Database
from autoseg.serving.instances import CANNOT_UNDERSTAND, OUT_OF_RESOURCES, InstanceRefusedError
from autoseg.serving.jobs import JobQueue
from autoseg.serving.spool import Spool, Transfer
from autoseg.serving.status import format_time

_MAX_POLL_SECONDS = 5


class DirectoryWatcher:
    """Never changes the directory. Messages omit its file names, which often contain the patient's name."""

    def __init__(
        self, root: Path, ae_title: str, settle_seconds: float, spool: Spool, jobs: JobQueue, database: Database
    ) -> None:
        self.poll_seconds = min(settle_seconds / 4, _MAX_POLL_SECONDS)
        self._root, self._spool, self._jobs, self._database = root, spool, jobs, database
        self._create_transfer = partial(Transfer, ae_title, settle_seconds)
        self._transfers: dict[Path, Transfer] = {}
        # A signature is the hash of a file's path, size and modification time.
        self._previous_signatures: set[str] = set()
        self._imported_signatures = {row["signature"] for row in database.fetch_rows("SELECT * FROM watched_files")}

    def poll_directory(self) -> None:
        """Import the files that are unchanged since the previous poll."""
        errors: list[OSError] = []
        signatures, active_directories = set(), set()
        for directory, subdirectory_names, file_names in self._root.walk(on_error=errors.append):
            subdirectory_names[:] = [name for name in subdirectory_names if not name.startswith(".")]
            for path in (directory / name for name in file_names if not name.startswith(".")):
                try:
                    status = path.stat()
                    signature = compute_content_hash(os.fsencode(path).hex(), status.st_size, status.st_mtime_ns)
                    signatures.add(signature)
                    if signature not in self._imported_signatures:
                        active_directories.add(directory)
                        if signature in self._previous_signatures:
                            self._import_file(path, status, signature)
                except OSError as error:
                    active_directories.add(directory)
                    errors.append(error)
        self._previous_signatures = signatures
        for os_error in errors:
            if not isinstance(os_error, FileNotFoundError) or os_error.filename == str(self._root):
                self._jobs.add_notice(f"watch.directory cannot be read completely: {os_error.strerror}.")
        unlisted_directories = {Path(os_error.filename) for os_error in errors if os_error.filename}
        for directory in self._transfers.keys() - active_directories:
            if not any(map(directory.is_relative_to, unlisted_directories)):
                self._spool.close_transfer(self._transfers.pop(directory), is_released=True)
        if signatures and not errors:  # an unmounted share looks empty
            self._forget_signatures(self._imported_signatures - signatures)

    def _import_file(self, path: Path, status: os.stat_result, signature: str) -> None:
        if stat.S_ISREG(status.st_mode) and path.name != "DICOMDIR" and is_dicom_file(path):
            with path.open("rb") as stream:
                content = stream.read(min(status.st_size, self._spool.max_instance_bytes) + 1)
            is_oversized = len(content) > self._spool.max_instance_bytes
            if len(content) != status.st_size and not is_oversized:
                return
            transfer = self._transfers.setdefault(path.parent, self._create_transfer())
            try:
                self._spool.store_instance(transfer, content, None if is_oversized else partial(_check_file, path))
            except InstanceRefusedError as error:
                modified = format_time(status.st_mtime)
                self._jobs.add_notice(f"Refused a file in watch.directory that was modified at {modified}: {error}.")
                if error.status == OUT_OF_RESOURCES and not is_oversized:
                    return  # the next poll tries again
        self._database.execute("INSERT OR IGNORE INTO watched_files VALUES (?)", signature)
        self._imported_signatures.add(signature)

    def _forget_signatures(self, signatures: set[str]) -> None:
        with self._database.begin_transaction() as connection:
            connection.executemany("DELETE FROM watched_files WHERE signature = ?", [(item,) for item in signatures])
        self._imported_signatures -= signatures


def _check_file(path: Path) -> None:
    try:
        with translate_read_errors(path):
            read_dicom_file(path)
    except InputError:
        raise InstanceRefusedError(CANNOT_UNDERSTAND, "it is truncated or corrupt") from None
