"""The metadata of a model file, which can be read without torch."""

import json
from collections.abc import Sequence
from typing import IO

from pydantic import Field

from autoseg.core.errors import InputError
from autoseg.inference.quality.calibration import CalibrationSample, VolumeStatistics
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.postprocessing import ComponentPrior
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.schemas.versioning import VersionedSchema

_MAX_HEADER_BYTES = 10**8  # the limit of the safetensors format


class ModelRecord(VersionedSchema):
    """The JSON metadata of a model file."""

    FORMAT = "autoseg-model"

    config: ModelConfig
    training_statistics: TrainingStatistics
    # Both are keyed by structure name, and are used only to review predictions.
    volume_statistics: dict[str, VolumeStatistics] = Field(default_factory=dict)
    calibration_samples: dict[str, tuple[CalibrationSample, ...]] = Field(default_factory=dict)
    component_priors: dict[str, ComponentPrior] = Field(default_factory=dict)  # by structure name


def read_model_record(stream: IO[bytes]) -> ModelRecord | None:
    """Parse the header of a model file, or return None if it is invalid. Only `Model.load` verifies the checksum.

    The safetensors library opens only paths, and `stream` may be a member of a zip.
    """
    header_size = int.from_bytes(stream.read(8), "little")
    try:
        metadata = json.loads(stream.read(min(header_size, _MAX_HEADER_BYTES)))["__metadata__"]
        return ModelRecord.from_json(json.loads(metadata["autoseg"])["record"], "The model")
    except InputError, ValueError, KeyError, TypeError:
        return None


def merge_channels(model_configs: Sequence[ModelConfig]) -> tuple[ChannelConfig, ...]:
    """Return the union of the configs' channels in dataset order. A channel is optional if no config requires it."""
    channel_orders = {
        config.source_channels or tuple(channel.name for channel in config.channels) for config in model_configs
    }
    if len(channel_orders) > 1:
        raise InputError(
            f"The folds differ in their dataset's channels: {' and '.join(sorted(map(str, channel_orders)))}. "
            "Retrain them from one plan."
        )
    channels = [channel for config in model_configs for channel in config.channels]
    # Required channels sort last, so they replace optional ones with the same name.
    channel_by_name = {channel.name: channel for channel in sorted(channels, key=lambda channel: not channel.optional)}
    return tuple(channel_by_name[name] for name in channel_orders.pop() if name in channel_by_name)
