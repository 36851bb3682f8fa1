"""An exported model: a zip of model files and a JSON record. No member is executed, or extracted under its name."""

import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

from pydantic import Field

from autoseg.core.errors import InputError
from autoseg.core.files import compute_file_digest, write_atomically
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.schemas.versioning import VersionedSchema

if TYPE_CHECKING:
    from autoseg.inference.model import Model

RECORD_FILE = "bundle.json"
CARD_FILE = "README.md"
MAX_MODEL_COUNT = 200

_MAX_RECORD_BYTES = 2**20
MAX_MODEL_BYTES = 2**32
# Weights barely compress, so a member with a higher ratio is not a model, and could fill the disk.
_MAX_COMPRESSION_RATIO = 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)
# The zip comment. Increment it when the wording of the model card changes. Revision 1 has no comment.
_CARD_REVISION = b"model card revision 2"

_ModelMemberName = Annotated[str, Field(pattern=r"^models/\d+\.safetensors$")]


class BundleRecord(VersionedSchema, PostprocessingConfig):
    """The content of bundle.json, whose keys are public."""

    FORMAT = "autoseg-bundle"

    models: dict[_ModelMemberName, str] = Field(min_length=1, max_length=MAX_MODEL_COUNT)  # SHA-256 by member name
    onnx: bool = False
    name: str | None = None  # of the source task
    model_version: int | None = None


def is_bundle(path: Path) -> bool:
    """A directory also counts, because some systems extract a zip when it is downloaded."""
    if path.is_file():
        return path.suffix.lower() == ".zip" or (path.suffix != ".safetensors" and zipfile.is_zipfile(path))
    return (path / RECORD_FILE).is_file()


def write_bundle(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    """Members have no timestamp or owner, so the same model always produces the same bytes."""
    with write_atomically(path) as partial_path, zipfile.ZipFile(partial_path, "w") as archive:
        archive.comment = _CARD_REVISION
        for name, content in members:
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, content)


def is_bundle_current(path: Path, record: BundleRecord, card: bytes) -> bool:
    """Whether the zip at `path` has this record and this card, and every member passes its checksum.

    A card of another revision differs in wording, so it is not compared. Release 0.1.0 stored no name or version.
    """
    try:
        stored_record = Bundle.from_path(path).record
        if stored_record != (record if stored_record.name else record.replace(name=None, model_version=None)):
            return False
        with open_member(path, CARD_FILE, MAX_MODEL_BYTES) as stream, zipfile.ZipFile(path) as archive:
            is_card_current = archive.comment != _CARD_REVISION or stream.read(len(card) + 1) == card
            return is_card_current and archive.testzip() is None
    except InputError:
        return False


@dataclass(frozen=True)
class Bundle:
    path: Path
    record: BundleRecord

    @classmethod
    def from_path(cls, path: Path) -> Bundle:
        with open_member(path, RECORD_FILE, _MAX_RECORD_BYTES) as stream:
            content = json.load(stream)
        return cls(path, BundleRecord.from_json(content, f"{RECORD_FILE} in {path}"))

    def load_models(self) -> list[Model]:
        with tempfile.TemporaryDirectory() as directory:
            models = [
                self._load_model(name, Path(directory) / str(index)) for index, name in enumerate(self.record.models)
            ]
        structure_names = {structure.name for structure in models[0].record.config.structures}
        if unknown_names := set(self.record.structure_names) - structure_names:
            raise _create_corruption_error(self.path, f"its models have no structure {min(unknown_names)}")
        return models

    def _load_model(self, name: str, temporary_path: Path) -> Model:
        from autoseg.inference.model import Model  # imports torch

        with open_member(self.path, name, MAX_MODEL_BYTES) as source, temporary_path.open("wb") as target:
            shutil.copyfileobj(source, target)
        if compute_file_digest(temporary_path) != self.record.models[name]:
            raise _create_corruption_error(self.path, f"{name} does not match its SHA-256 in {RECORD_FILE}")
        try:
            return Model.load(temporary_path)
        except InputError as error:
            raise InputError(str(error).replace(str(temporary_path), f"{name} in {self.path}")) from error


@contextmanager
def open_member(path: Path, name: str, max_bytes: int) -> Iterator[IO[bytes]]:
    """zipfile never returns more than a member's declared size, so checking that size bounds the read."""
    try:
        if path.is_dir():
            if not (path / name).is_file():
                raise _create_missing_member_error(path, name)
            _check_member_size(path, name, (path / name).stat().st_size, max_bytes)
            with (path / name).open("rb") as stream:
                yield stream
            return
        with zipfile.ZipFile(path) as archive:
            if name not in archive.namelist():
                raise _create_missing_member_error(path, name)
            max_bytes = min(max_bytes, max(_MAX_RECORD_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size))
            _check_member_size(path, name, archive.getinfo(name).file_size, max_bytes)
            with archive.open(name) as stream:
                yield stream
    except _ZIP_ERRORS as error:
        raise _create_corruption_error(path, f"{name}: {error}") from error


def _check_member_size(path: Path, name: str, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise _create_corruption_error(path, f"{name} has {byte_count:,} bytes, above the limit of {max_bytes:,}")


def _create_missing_member_error(path: Path, name: str) -> InputError:
    if name == RECORD_FILE:
        return InputError(
            f"{path} has no {name} at its top level. Pass an unmodified zip from `autoseg export` or nnU-Net."
        )
    return _create_corruption_error(path, f"{name} is missing")


def _create_corruption_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is corrupt, or is not a model: {reason}. Copy or export it again.")
