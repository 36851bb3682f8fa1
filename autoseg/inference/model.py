"""A trained network and its metadata, stored in one safetensors file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autoseg.core.errors import InputError, format_name_list
from autoseg.inference.model_record import ModelRecord
from autoseg.networks.dynamic_unet import DynamicUNet
from autoseg.networks.serialization import load_tensors, save_tensors, serialize_tensors
from autoseg.networks.unet import UNet


class _SkipInitialization(TorchFunctionMode):
    """Skips writes to meta tensors. They have no effect, but their Python kernels import sympy, which is slow."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (nn.init.kaiming_uniform_, nn.init.uniform_, Tensor.uniform_, Tensor.mul_):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class Model:
    record: ModelRecord
    network: UNet | DynamicUNet
    previous_stage: tuple[Model, ...] = ()  # the folds of a cascade's first stage, which have their own files

    def save(self, path: Path) -> None:
        save_tensors(path, self.network.state_dict(), self.record)

    def to_bytes(self) -> bytes:
        """Return the content of the file that `save` writes."""
        return serialize_tensors(self.network.state_dict(), self.record)

    @classmethod
    def load(cls, path: Path) -> Model:
        record, tensors = load_tensors(path, ModelRecord)
        return cls.from_tensors(record, tensors, path)

    @classmethod
    def from_tensors(cls, record: ModelRecord, tensors: Mapping[str, Tensor], source: object) -> Model:
        """Every tensor must be used. `source` names their file in error messages."""
        # The meta device allocates nothing, so a record that declares a huge network cannot exhaust memory.
        with torch.device("meta"), _SkipInitialization():
            network = (
                DynamicUNet(record.config) if record.config.network.dynamic_unet else UNet.from_config(record.config)
            )
        expected = network.state_dict()
        shared_names = tensors.keys() & expected.keys()
        for description, names in (
            ("unused tensors", tensors.keys() - shared_names),
            ("missing tensors", expected.keys() - shared_names),
            (
                "tensors of another shape",
                {name for name in shared_names if tensors[name].shape != expected[name].shape},
            ),
        ):
            if names:
                remedy = "Restore the file, or retrain the model."
                if record.config.network.dynamic_unet:
                    remedy = "A trainer that replaces the network of plans.json is not supported."
                raise InputError(
                    f"The weights in {source} do not match its network configuration. "
                    f"It has {description}: {format_name_list(sorted(names))}. {remedy}"
                )
        network.load_state_dict({name: tensors[name].to(expected[name].dtype) for name in expected}, assign=True)
        return cls(record, network.to(memory_format=network.memory_format))


def link_cascade(models: Sequence[Model], source: object) -> list[Model]:
    """Return the models of the last stage, each with those of the first as its `previous_stage`."""
    first_stage = tuple(model for model in models if not model.record.config.inference.is_cascade_stage)
    if not first_stage:
        raise InputError(f"{source} is only the second stage of a cascade. Pass the complete exported zip.")
    return [replace(model, previous_stage=first_stage) for model in models if model not in first_stage] or list(models)
