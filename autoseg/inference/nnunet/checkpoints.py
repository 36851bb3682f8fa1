"""Reads nnU-Net's .pth and .safetensors checkpoints. Neither can run code."""

import json
import pickle
import re
import shutil
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors
import torch
from pydantic import InstanceOf
from torch import Tensor

from autoseg.core.errors import InputError
from autoseg.inference.nnunet.plans import NnunetSchema
from autoseg.inference.nnunet.source import NnunetSource
from autoseg.schemas.network import Axis

_STATE_TENSOR = "__nnunet_checkpoint_state__"
# Other names of a tensor. A block registers its layers twice, and the decoder registers the encoder.
_ALIAS_PATTERN = re.compile(r"\.all_modules\.|^decoder\.encoder\.")
# torch raises an OSError when it seeks past the end of a truncated file.
_PARSE_ERRORS = (
    OSError,
    safetensors.SafetensorError,
    RuntimeError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
)


class Checkpoint(NnunetSchema):
    configuration: str
    inference_allowed_mirroring_axes: tuple[Axis, ...] | None = None
    network_weights: dict[str, InstanceOf[Tensor]]


def read_checkpoint(source: NnunetSource, member: PurePosixPath) -> Checkpoint:
    """Return the checkpoint without aliased tensors."""
    display_path = source.archive.path / member
    with tempfile.TemporaryDirectory() as directory:
        path = display_path
        if not source.archive.path.is_dir():
            path = Path(directory, "checkpoint")
            with source.archive.open_member(member) as stream, path.open("wb") as target:
                shutil.copyfileobj(stream, target)
        path.open("rb").close()  # a failure to open is not damage, and keeps its own message
        try:
            content = _read_safetensors(path) if member.suffix == ".safetensors" else _read_pickle(path)
        except pickle.UnpicklingError as error:
            match = re.search(r"GLOBAL (\S+)", str(error))
            raise InputError(
                f"{display_path} contains {match[1] if match else 'data'} other than tensors and numbers. It was not "
                "loaded, because that could run code. Restore the file, or ask its author for the weights alone."
            ) from error
        except _PARSE_ERRORS as error:
            raise InputError(
                f"{display_path} is damaged or is not an nnU-Net v2 checkpoint. Restore the file."
            ) from error
    checkpoint = Checkpoint.from_dict(content, display_path)
    weights = {name: tensor for name, tensor in checkpoint.network_weights.items() if not _ALIAS_PATTERN.search(name)}
    return checkpoint.replace(network_weights=weights)


def _read_pickle(path: Path) -> dict[str, Any]:
    """The training log and the best score are NumPy scalars, whose module was renamed in NumPy 2."""
    scalar = np.float64(0).__reduce__()[0]
    allowed_globals: list[Any] = [
        *((scalar, f"numpy.{package}.multiarray.scalar") for package in ("core", "_core")),
        np.dtype,
        *{type(np.dtype(code)) for code in f"?{np.typecodes['AllInteger']}{np.typecodes['Float']}"},
    ]
    with torch.serialization.safe_globals(allowed_globals):
        content = torch.load(path, map_location="cpu", weights_only=True)
    return {**content, "configuration": content["init_args"]["configuration"]}


def _read_safetensors(path: Path) -> dict[str, Any]:
    """Weights have their own names. Any other state has a slash in its name."""
    with safetensors.safe_open(path, "pt") as reader:
        names = [name for name in reader.keys() if name != _STATE_TENSOR and "/" not in name]  # noqa: SIM118
        header = {
            key: json.loads(reader.metadata()[key]) for key in ("configuration", "inference_allowed_mirroring_axes")
        }
        return header | {"network_weights": {name: reader.get_tensor(name).clone() for name in names}}
