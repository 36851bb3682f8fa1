"""Transfer of a source model's weights to the channels and structures of another task."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoseg.core.dataset import Structure, get_structure_groups
from autoseg.core.names import split_words, standardize_name
from autoseg.inference.model import Model
from autoseg.networks.unet import OutputLayout, UNet
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.preprocessing import ChannelConfig

# The initial total probability of a group's new structures, relative to its background.
_NEW_STRUCTURE_PRIOR = 0.005


class HeadRow(NamedTuple):
    """A row of the new head, as indices into the source head: row - background + new background + bias."""

    source_index: int
    background_index: int
    new_background_index: int
    bias: float = 0.0


def match_channels(channels: Sequence[ChannelConfig], source_channels: Sequence[ChannelConfig]) -> dict[str, str]:
    """Map channel names to source names by name, then by modality. If none match, pair the reference channels."""
    name_matches = _match_by_unique_key(
        {channel.name: tuple(split_words(channel.name)) for channel in channels},
        {channel.name: tuple(split_words(channel.name)) for channel in source_channels},
    )
    modality_matches = _match_by_unique_key(
        {
            channel.name: channel.modality
            for channel in channels
            if channel.modality != "other" and channel.name not in name_matches
        },
        {channel.name: channel.modality for channel in source_channels if channel.name not in name_matches.values()},
    )
    return (name_matches | modality_matches) or {channels[0].name: source_channels[0].name}


def match_structures(structures: Sequence[Structure], source_structures: Sequence[Structure]) -> dict[str, str]:
    """Map structure names to source names by their TG-263 name, so that `left parotid` matches `Parotid_L`."""
    return _match_by_unique_key(
        {structure.name: _normalize_structure_name(structure.name) for structure in structures},
        {structure.name: _normalize_structure_name(structure.name) for structure in source_structures},
    )


def plan_head_rows(
    structures: Sequence[Structure], source_config: ModelConfig
) -> tuple[list[HeadRow | float], tuple[int, ...]]:
    """Return the rows of the new head, where a float is a bias-only row, and the `merged_output_indices`.

    Source structures in the same softmax as a transferred structure keep their rows, merged into the background,
    so that the transferred structure's probability is unchanged.
    """
    layout, matches = OutputLayout(source_config), match_structures(structures, source_config.structures)
    output_indices = [*range(layout.channel_count), *source_config.network.merged_output_indices]
    background_by_row = [
        max(background for background in layout.background_channels if background <= output_index)
        for output_index in output_indices
    ]
    rows: list[HeadRow | float] = []
    merged_rows: list[HeadRow] = []
    merged_output_indices: list[int] = []
    for group in get_structure_groups(structures):
        source_rows = {name: layout.structure_channels[matches[name]] for name in group if name in matches}
        prior_logit = math.log(_NEW_STRUCTURE_PRIOR / max(1, len(group) - len(source_rows)))
        if not source_rows:
            rows += [0.0, *(prior_logit for _ in group)]
            continue
        backgrounds = [background_by_row[row] for row in source_rows.values()]
        new_background = backgrounds[0]
        for row, background in enumerate(background_by_row):
            if background in backgrounds and row != background and row not in source_rows.values():
                merged_rows.append(HeadRow(row, background, new_background))
                merged_output_indices.append(len(rows))
        background_row = HeadRow(new_background, new_background, new_background)
        rows.append(background_row)
        for name in group:
            if name in source_rows:
                rows.append(HeadRow(source_rows[name], background_by_row[source_rows[name]], new_background))
            else:
                rows.append(background_row._replace(bias=prior_logit))
    return [*rows, *merged_rows], tuple(merged_output_indices)


def transfer_weights(source: Model, model_config: ModelConfig) -> Model:
    """`model_config.network` must be the source's, with the `merged_output_indices` from `plan_head_rows`."""
    source_config, weights = source.record.config, dict(source.network.state_dict())
    network, levels = UNet.from_config(model_config), model_config.network.levels
    # The blocks that read the network input, with the index of its first feature. Concatenation forwards it to all.
    input_offsets = {"encoder.0.0": 0}
    if model_config.network.skip_connection == "concatenate":
        input_offsets |= {f"encoder.{index}.0": 0 for index in range(len(levels))}
        input_offsets |= {f"decoder.{index}": level.feature_count for index, level in enumerate(levels[-2::-1])}
    for block_name, offset in input_offsets.items():
        name = f"{block_name}.convolution.weight"
        weights[name] = _remap_input_channels(weights[name], offset, model_config, source_config)

    source_head = torch.cat([weights["head.weight"].flatten(1), weights["head.bias"][:, None]], dim=1)
    rows, _ = plan_head_rows(model_config.structures, source_config)
    head = torch.stack([_build_head_row(row, source_head) for row in rows])
    weights |= {"head.weight": head[:, :-1].reshape(network.head.weight.shape), "head.bias": head[:, -1]}
    network.load_state_dict(weights)
    return Model(source.record.replace(config=model_config), network)


def _normalize_structure_name(name: str) -> str:
    return standardize_name(name).replace("_", "").casefold()


def _match_by_unique_key(keys: Mapping[str, object], source_keys: Mapping[str, object]) -> dict[str, str]:
    """Match equal names, then names whose key is unique among the remaining names on both sides."""
    matches = {name: name for name in keys if name in source_keys}
    remaining_keys = {name: key for name, key in keys.items() if name not in matches}
    for name, key in remaining_keys.items():
        candidates = [
            source_name
            for source_name, source_key in source_keys.items()
            if source_key == key and source_name not in keys
        ]
        if len(candidates) == 1 and list(remaining_keys.values()).count(key) == 1:
            matches[name] = candidates[0]
    return matches


def _build_head_row(row: HeadRow | float, source_head: Tensor) -> Tensor:
    """The last column of `source_head` is the bias."""
    unit_bias = torch.eye(source_head.shape[1])[-1]
    if not isinstance(row, HeadRow):
        return row * unit_bias
    background_shift = source_head[row.new_background_index] - source_head[row.background_index]
    return source_head[row.source_index] + background_shift + row.bias * unit_bias


def _remap_input_channels(weight: Tensor, offset: int, model_config: ModelConfig, source_config: ModelConfig) -> Tensor:
    """New channels get zero weights. Dropping a channel is equivalent to a missing optional channel in the source."""
    network, matches = model_config.network, match_channels(model_config.channels, source_config.channels)
    input_count, _ = network.compute_feature_counts(len(model_config.channels))
    source_input_count, _ = network.compute_feature_counts(len(source_config.channels))
    slice_count = 2 * network.context_slice_count + 1
    source_names = [channel.name for channel in source_config.channels]
    input_weight = weight.new_zeros(len(weight), input_count, *weight.shape[2:])
    for index, channel in enumerate(model_config.channels):
        if channel.name in matches:
            start, source_start = slice_count * index, offset + slice_count * source_names.index(matches[channel.name])
            input_weight[:, start : start + slice_count] = weight[:, source_start : source_start + slice_count]
    return torch.cat([weight[:, :offset], input_weight, weight[:, offset + source_input_count :]], dim=1)
