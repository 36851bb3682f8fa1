"""Tensors and a JSON record in one safetensors file, with a SHA-256 checksum. Loading runs no code.

Checking a file does not import torch.
"""

import hashlib
import json
from collections.abc import Buffer, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from autoseg.core.errors import InputError
from autoseg.core.files import write_atomically
from autoseg.schemas.versioning import VersionedSchema

if TYPE_CHECKING:
    from torch import Tensor

_METADATA_KEY = "autoseg"
# The dtypes in model files, by their names in safetensors.
_TORCH_DTYPE_NAMES = {"F32": "torch.float32", "I64": "torch.int64"}


class CorruptFileError(InputError):
    """The file is readable, but it cannot be parsed or its checksum does not match."""

    code = "corrupt_file"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], record: VersionedSchema) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_tensors(tensors, record))


def serialize_tensors(tensors: Mapping[str, Tensor], record: VersionedSchema) -> bytes:
    from safetensors.torch import save

    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    record_json = record.to_json()
    metadata = {"record": record_json, "sha256": _compute_checksum(record_json, cpu_tensors)}
    return save(cpu_tensors, {_METADATA_KEY: json.dumps(metadata)})


def load_tensors[Schema: VersionedSchema](path: Path, schema: type[Schema]) -> tuple[Schema, dict[str, Tensor]]:
    """Raise CorruptFileError only if parsing or the checksum fails.

    An OSError propagates: callers replace corrupt files, and an unreadable file may be intact.
    """
    path.open("rb").close()  # safetensors drops the errno, and may report any failure to open as a missing file
    remedy = "Restore it, or train again."
    try:
        with safetensors.safe_open(path, "pt") as reader:
            metadata = json.loads(reader.metadata()[_METADATA_KEY])
            tensors = {name: reader.get_tensor(name).clone() for name in reader.keys()}  # noqa: SIM118
        record_json, expected_checksum = metadata["record"], metadata["sha256"]
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CorruptFileError(
            f"{path} is damaged, or was not written by autoseg: it cannot be parsed. {remedy}"
        ) from error
    if _compute_checksum(record_json, tensors) != expected_checksum:
        raise CorruptFileError(f"{path} is damaged: its SHA-256 checksum does not match its content. {remedy}")
    return schema.from_json(record_json, path), tensors


def has_valid_checksum(model_path: Path) -> bool:
    content = model_path.read_bytes()
    try:
        with safetensors.safe_open(model_path, "numpy") as reader:
            metadata = json.loads(reader.metadata()[_METADATA_KEY])
        entries = [
            (name, view["shape"], _TORCH_DTYPE_NAMES[view["dtype"]], view["data"])
            for name, view in safetensors.deserialize(content)
        ]
        return bool(_hash_entries(metadata["record"], entries) == metadata["sha256"])
    except safetensors.SafetensorError, ValueError, KeyError, TypeError:
        return False


def _compute_checksum(record_json: object, tensors: Mapping[str, Tensor]) -> str:
    import torch

    entries = (
        (name, tensor.shape, str(tensor.dtype), tensor.flatten().view(torch.uint8).numpy().data)
        for name, tensor in tensors.items()
    )
    return _hash_entries(record_json, entries)


def _hash_entries(record_json: object, entries: Iterable[tuple[str, Any, str, Buffer]]) -> str:
    """Each entry holds a tensor's name, shape, dtype name and data."""
    digest = hashlib.sha256(json.dumps(record_json).encode())
    for name, shape, dtype_name, data in sorted(entries):
        digest.update(f"{name}{list(shape)}{dtype_name}".encode())
        digest.update(data)
    return digest.hexdigest()
