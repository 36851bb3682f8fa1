"""The output directory of `predict`: its locks, its shards, and one provenance record per case.

A record lists its files before they are written, and gains their digests afterwards. It therefore always shows which
files autoseg wrote, whether they are complete, and whether they were edited since.
"""

import logging
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from autoseg.core.errors import InputError
from autoseg.core.files import (
    OUTPUT_MARKER,
    compute_content_hash,
    compute_file_digest,
    encode_file_name,
    remove_partial_files,
)
from autoseg.inference.result import SHARED_DIRECTORIES, FileWriters
from autoseg.io.images import compute_image_digest
from autoseg.schemas.review import ProvenanceRecord, read_provenance_records
from autoseg.workspace.paths import acquire_lock

logger = logging.getLogger(__name__)

# A partial file older than this cannot belong to a running shard.
_PARTIAL_FILE_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Shard:
    index: int = 1  # one-based
    count: int = 1

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if text is None else text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"shard must be INDEX/COUNT with 1 <= INDEX <= COUNT, as in 3/16, got {text!r}.")
        return cls(int(match[1]), int(match[2]))

    def select_cases(self, case_names: Iterable[str]) -> set[str]:
        """Assign the sorted names round-robin.

        An unreadable file is named by its path, which differs between machines. Paths sort last, so they shift no case.
        """
        sorted_names = sorted(set(case_names), key=lambda name: (os.sep in name, name))
        return set(sorted_names[self.index - 1 :: self.count])

    def get_group_prefix(self, model_hash: str) -> str:
        """Return the file name prefix common to all shards that may write to one directory concurrently."""
        return f"{model_hash}-{self.count}-"


@contextmanager
def lock_shard(output_directory: Path, model_hash: str, shard: Shard) -> Iterator[None]:
    """Become the only writer of this shard. Only shards with the same count and model may run concurrently."""
    busy_message = f"Another prediction is writing to {output_directory}."
    lock_directory, prefix = output_directory / OUTPUT_MARKER, f".lock-{shard.get_group_prefix(model_hash)}"
    with ExitStack() as stack:
        with lock_output_directory(output_directory):
            for lock_path in lock_directory.glob(".lock-*"):
                if not lock_path.name.startswith(prefix):
                    with acquire_lock(lock_path, busy_message):
                        pass
            stack.enter_context(acquire_lock(lock_directory / f"{prefix}{shard.index}", busy_message))
        yield


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Block until the lock on `output_directory` is acquired. It guards the files common to all shards."""
    from filelock import FileLock

    with FileLock(output_directory / OUTPUT_MARKER / ".lock"):
        yield


def compute_location_hash(path: Path) -> str:
    """Records identify an input file by this hash, because its absolute path may name a patient."""
    return compute_content_hash(str(path.resolve()))


class OutputDirectory:
    """Construct it under `lock_output_directory` and use it under `lock_shard`.

    Threads and shards may call its methods concurrently for different cases.
    """

    def __init__(
        self,
        path: Path,
        model_hash: str,
        input_root: Path,
        input_paths: Collection[Path],
        overwrite: bool,
        is_sharded: bool,
    ) -> None:
        self.path, self.overwrite = path, overwrite
        self.input_root = input_root  # records store input paths relative to this
        self._input_paths = {input_path.resolve() for input_path in input_paths}
        self._records = read_provenance_records(path)
        other_model_paths = [
            record_path for record_path, record in self._records.items() if record.model_hash != model_hash
        ]
        if other_model_paths and not overwrite:
            raise InputError(
                f"{path} contains predictions of another model, or of other folds, structures, names or options. "
                "Choose another output directory, or pass --overwrite to delete those predictions."
            )
        for record_path in other_model_paths:
            # A corrected mask is replaced only if its case is predicted again.
            if edited_paths := self._find_edited_files(self._records[record_path]):
                logger.warning("%s was edited, so it is not deleted with the other model's results.", edited_paths[0])
            self._remove_outputs(record_path, kept_paths=edited_paths)
        self.was_cleared = bool(other_model_paths)
        used_directories = {(path / name).parent for record in self._records.values() for name in record.files}
        min_age_seconds = _PARTIAL_FILE_TIMEOUT_SECONDS if is_sharded else -math.inf
        for directory in {path, *used_directories}:
            remove_partial_files(directory, recursive=False, older_than_seconds=min_age_seconds)
        remove_partial_files(path / OUTPUT_MARKER, older_than_seconds=min_age_seconds)

    def has_record(self, case_name: str) -> bool:
        return self._get_record_path(case_name) in self._records

    def is_result_of(self, case_name: str, new_record: ProvenanceRecord) -> bool | None:
        """Whether the result `case_name` is of the same scan as `new_record`, or None if there is no such result."""
        record = self._records.get(self._get_record_path(case_name))
        if record is None:
            return None
        # Release 0.1.0 stored no location. If another case's inputs are unchanged, `input_root` is the same directory.
        has_same_files = (
            not record.location_hash and new_record.location_hash and record.inputs.keys() == new_record.inputs.keys()
        )
        return record.is_same_scan(new_record) or bool(has_same_files and self._has_unchanged_case)

    def remove_stale_outputs(self, case_name: str, new_record: ProvenanceRecord) -> Collection[str]:
        """Delete the stale or incomplete outputs of a case, and return the output types that remain up to date."""
        record_path = self._get_record_path(case_name)
        if (record := self._records.get(record_path)) is None:
            return ()
        existing_paths = [self.path / name for name in record.files if (self.path / name).exists()]
        if existing_paths and not self.overwrite and not self.is_result_of(case_name, new_record):
            raise InputError(
                f"{existing_paths[0]} is the result of another scan with the same case name. Rename this case, "
                "choose another output directory, or pass --overwrite to replace that result."
            )
        edited_paths = self._find_edited_files(record)
        if edited_paths and not self.overwrite:
            raise InputError(
                f"{edited_paths[0]} has been edited or corrupted since it was predicted. "
                "Move it, or pass --overwrite to replace it."
            )
        is_stale = bool(edited_paths) or record.input_hash != new_record.input_hash
        current_types = () if is_stale else record.get_complete_output_types(self.path)
        self._remove_outputs(record_path, kept_types=current_types)
        return current_types

    def remove_outputs_of_changed_files(self, case_name: str) -> None:
        """Delete the unedited outputs of a failed case if the files from which they were made have since changed.

        The failure may be of another scan with the same name, or of a file that is only temporarily unreadable.
        """
        record_path = self._get_record_path(case_name)
        record = self._records.get(record_path)
        if record is None:
            return
        if record.location_hash not in {compute_location_hash(self.input_root / name) for name in record.inputs}:
            return
        with suppress(InputError):
            if self._has_changed_inputs(record) and (self.overwrite or not self._find_edited_files(record)):
                self._remove_outputs(record_path)

    def write_output(self, case_name: str, record: ProvenanceRecord, output_type: str, writers: FileWriters) -> None:
        """Write the files of one output type, and save `record` with its `outputs` filled in."""
        for name in writers:
            self._check_not_input(self.path / name)
            if (self.path / name).exists() and not self.overwrite:
                raise InputError(
                    f"{self.path / name} exists and is not a previous {output_type} output of this case. "
                    "Choose another output directory, or pass --overwrite to replace it."
                )
        record_path = self._get_record_path(case_name)
        previous_outputs = self._records[record_path].outputs if record_path in self._records else {}
        kept_outputs = {
            previous_type: files
            for previous_type, files in previous_outputs.items()
            if files.keys().isdisjoint(writers)
        }

        def save_digests(digests: dict[str, str | None]) -> None:
            outputs = dict(sorted((kept_outputs | {output_type: digests}).items()))
            self._save_record(record_path, record.replace(outputs=outputs))

        save_digests(dict.fromkeys(writers))
        for name, writer in writers.items():
            writer(self.path / name)
        save_digests({name: compute_file_digest(self.path / name) for name in writers})

    @cached_property
    def _has_unchanged_case(self) -> bool:
        return any(record.inputs and not self._has_changed_inputs(record) for record in list(self._records.values()))

    def _has_changed_inputs(self, record: ProvenanceRecord) -> bool:
        digests = {self.input_root / name: digest for name, digest in record.inputs.items()}
        return any(not path.exists() or compute_image_digest(path) != digest for path, digest in digests.items())

    def _get_record_path(self, case_name: str) -> Path:
        return self.path / OUTPUT_MARKER / f"{encode_file_name(case_name)}.json"

    def _save_record(self, record_path: Path, record: ProvenanceRecord) -> None:
        self._records[record_path] = record
        record.save(record_path)

    def _find_edited_files(self, record: ProvenanceRecord) -> list[Path]:
        digests = {self.path / name: digest for name, digest in record.files.items() if digest}
        return [path for path, digest in digests.items() if path.exists() and compute_file_digest(path) != digest]

    def _check_not_input(self, path: Path) -> None:
        if path.resolve() in self._input_paths:
            raise InputError(f"{path} is an input and would be overwritten. Choose another output directory.")

    def _remove_outputs(
        self, record_path: Path, kept_types: Collection[str] = (), kept_paths: Collection[Path] = ()
    ) -> None:
        record = self._records[record_path]
        kept_outputs = {
            output_type: files for output_type, files in record.outputs.items() if output_type in kept_types
        }
        updated_record = record.replace(outputs=kept_outputs)
        for name in record.files.keys() - updated_record.files.keys():
            if self.path / name in kept_paths:
                continue
            self._check_not_input(self.path / name)
            (self.path / name).unlink(missing_ok=True)
            # Another case may be about to write to a shared directory.
            if (parent := Path(name).parent).as_posix() not in (".", *SHARED_DIRECTORIES):
                with suppress(OSError):  # the directory is not empty
                    (self.path / parent).rmdir()
        if not kept_outputs:
            del self._records[record_path]
            record_path.unlink()
        elif kept_outputs != record.outputs:
            self._save_record(record_path, updated_record)
