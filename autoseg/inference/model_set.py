"""The models, channels and structures of one prediction.

They are read from the model files' headers, so that `predict` loads torch only if a case has to be segmented.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoseg.core.dataset import Structure
from autoseg.core.errors import InputError, format_name_list
from autoseg.core.files import compute_content_hash
from autoseg.inference.export.bundle import MAX_MODEL_BYTES, open_member
from autoseg.inference.model_record import ModelRecord, merge_channels, read_model_record
from autoseg.inference.model_resolution import ResolvedModels, resolve_models
from autoseg.inference.quality.calibration import MIN_CALIBRATION_SAMPLES
from autoseg.inference.roi_styles import RoiStyles
from autoseg.io.datasets.listing import NameIndex
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.workspace.paths import PathLike

if TYPE_CHECKING:
    from autoseg.inference.model import Model

logger = logging.getLogger(__name__)

ModelArgument = PathLike | Sequence[PathLike] | None
_MAX_LISTED_STRUCTURES = 200


class SetMember:
    """One `model` argument, with all of its folds."""

    def __init__(self, resolved_models: ResolvedModels, mirror: bool) -> None:
        self.resolved_models = resolved_models
        self.mirror_tta = mirror or resolved_models.postprocessing.mirror_tta
        records = list(self._read_headers())
        # An nnU-Net checkpoint has no such header. For a damaged file, loading it reports the cause.
        self.records = [record for record in records if record]
        if not records or not all(records):
            self.records = [model.record for model in self.models]
        self.records = [record for record in self.records if record.config.inference.is_cascade_stage] or self.records
        self.channels = merge_channels([record.config for record in self.records])
        self.structures = self.records[0].config.structures  # ModelSet reduces them to those that are output
        self.set_channel_names: dict[str, str] = {}  # by this model's channel name; filled by ModelSet

    @cached_property
    def models(self) -> list[Model]:
        return self.resolved_models.load_models()

    @property
    def structure_names(self) -> list[str]:
        return [structure.name for structure in self.structures]

    @property
    def calibration_note(self) -> str | None:
        """Why expected Dice is unavailable, or None if every structure is calibrated."""
        if self.records[0].config.network.dynamic_unet:
            return "Expected Dice is unavailable: an nnU-Net model stores no validation results."
        if not any(record.calibration_samples for record in self.records):
            return (
                "Expected Dice is unavailable: the model has no held-out cases for calibration, as with the fold "
                "`full`. Predict with cross-validation folds to get it."
            )
        if uncalibrated_names := [
            name
            for name in self.structure_names
            if sum(len(record.calibration_samples.get(name, ())) for record in self.records) < MIN_CALIBRATION_SAMPLES
        ]:
            return (
                f"Expected Dice is unavailable for {', '.join(uncalibrated_names)}: calibration requires "
                f"{MIN_CALIBRATION_SAMPLES} held-out cases with a non-empty prediction. Train more folds to get it."
            )
        return None

    def _read_headers(self) -> Iterator[ModelRecord | None]:
        for path in self.resolved_models.paths:
            with path.open("rb") as file:
                yield read_model_record(file)
        if bundle := self.resolved_models.bundle:
            for name in bundle.record.models:
                with open_member(bundle.path, name, MAX_MODEL_BYTES) as stream:
                    yield read_model_record(stream)


class ModelSet:
    """Models whose outputs form one result. The arguments are those of `Predictor`.

    Attributes:
        members: The models that output at least one structure.
        channels: The union of their channels. The first is the reference channel.
        source_channels: The channel names that the file suffixes _0000, _0001, ... denote.
        structures: The structures to output. Those of different models may overlap.
        roi_styles: Their local names and colors.
        identities: The name, version and hash of each member.
        content_hash: A hash of everything above that affects an output file.
    """

    def __init__(
        self,
        model: ModelArgument,
        work_directory: Path,
        structures: Sequence[str] | None = None,
        names: PathLike | Mapping[str, Any] | None = None,
        mirror: bool = False,
        orientation: str | None = None,
    ) -> None:
        arguments: list[PathLike | None] = (
            [model] if model is None or isinstance(model, str | os.PathLike) else [*model]
        )
        resolved = [resolve_models(argument, work_directory, orientation) for argument in arguments or [None]]
        members = [SetMember(models, mirror) for models in resolved]
        if any(member.records[0].config.grid.resize for member in members):
            for member in members:
                if not member.records[0].config.grid.resize:  # `orientation` is meant for the nnU-Net models
                    member.resolved_models = replace(member.resolved_models, orientation=None)
        if structures is not None:
            _select_structures(members, [structures] if isinstance(structures, str) else structures)
        self.members = [member for member in members if member.structures]
        self.structures = _merge_structures(self.members)
        self.channels, self.source_channels = _merge_member_channels(self.members)
        structure_names = [structure.name for structure in self.structures]
        self.roi_styles = RoiStyles() if names is None else RoiStyles.from_argument(names, structure_names)
        self.identities = tuple(member.resolved_models.identity for member in self.members)

        # One model without options has the hash that release 0.1.0 stored.
        parts: list[object] = []
        for identity, member in zip(self.identities, self.members, strict=True):
            parts += identity.hash, member.mirror_tta
            if member.structures != member.records[0].config.structures:
                parts.append(member.structure_names)
        if self.roi_styles != RoiStyles():
            parts += self.roi_styles.names, self.roi_styles.colors
        self.content_hash = compute_content_hash(*parts)

    @property
    def description(self) -> str:
        return "; ".join(member.resolved_models.description for member in self.members)

    @property
    def calibration_note(self) -> str | None:
        notes = (member.calibration_note for member in self.members)
        return " ".join(dict.fromkeys(filter(None, notes))) or None

    @property
    def may_lack_orientation(self) -> bool:
        """Whether `Predictor.check_orientation_known` can fail."""
        resize_configs = (member.records[0].config.grid.resize for member in self.members)
        return any(config and config.is_orientation_unknown for config in resize_configs)

    @property
    def expects_raster_images(self) -> bool:
        """Raster images have a nominal spacing of 1 mm."""
        configs = (member.records[0].config for member in self.members)
        return all(config.network.spatial_dims == 2 and config.grid.spacing[1:] == (1, 1) for config in configs)

    def check_disagreement_supported(self) -> None:
        if len(self.members) > 1:
            raise InputError("--disagreement compares the folds of one task. Pass -m once, or omit --disagreement.")
        if len(self.members[0].records) < 2:
            raise InputError(
                f"--disagreement requires at least 2 models, but {self.description} is one model. "
                "Train more folds and pass the task, or omit --disagreement."
            )


def _select_structures(members: Sequence[SetMember], queries: Sequence[str]) -> None:
    """Keep the structures that `queries` name, as STRUCTURE or as MODEL:STRUCTURE."""
    selected_names: list[set[str | None]] = [set() for _ in members]
    indices = [NameIndex(member.structure_names) for member in members]
    for query in queries or [""]:
        matches = [
            index.find_name(query.removeprefix(f"{member.resolved_models.identity.name}:"))
            for member, index in zip(members, indices, strict=True)
        ]
        if not any(matches):
            available_names = list(dict.fromkeys(name for member in members for name in member.structure_names))
            raise InputError(
                f"--structures has {query!r}, which no model predicts. "
                f"Choose from: {format_name_list(available_names, _MAX_LISTED_STRUCTURES)}."
            )
        for names, match in zip(selected_names, matches, strict=True):
            names.add(match)
    for member, names in zip(members, selected_names, strict=True):
        member.structures = tuple(structure for structure in member.structures if structure.name in names)


def _merge_structures(members: Sequence[SetMember]) -> tuple[Structure, ...]:
    """Give each model its own groups, so that one never erases another's mask, and its own range of label values."""
    if len(members) == 1:
        return members[0].structures
    structures: list[Structure] = []
    for member in members:
        index = NameIndex(structure.name for structure in structures)
        if duplicate_names := [name for name in member.structure_names if index.find_exact_name(name)]:
            raise InputError(
                f"Several models predict {format_name_list(duplicate_names)}. List what to take from each, as in "
                f"--structures {member.resolved_models.identity.name}:{duplicate_names[0]}, or predict separately."
            )
        group_offset = max((structure.group + 1 for structure in structures), default=0)
        value_offset = max((structure.value for structure in structures), default=0)
        structures += (
            structure.replace(value=structure.value + value_offset, group=structure.group + group_offset, region=())
            for structure in member.structures
        )
    return tuple(structures)


def _merge_member_channels(members: Sequence[SetMember]) -> tuple[tuple[ChannelConfig, ...], list[str]]:
    """Return the channels and the source channel names, both in the order of their first occurrence."""
    channels: dict[str, ChannelConfig] = {}
    source_names: list[str] = []
    for member in members:
        previous_channels = list(channels.values())
        for channel in member.channels:
            name = member.set_channel_names[channel.name] = _match_channel(channel, member.channels, previous_channels)
            if name != channel.name:
                logger.info("Channel %s of %s is %s.", channel.name, member.resolved_models.identity.name, name)
            if name not in channels or channels[name].optional:
                channels[name] = channel.replace(name=name)
        member_names = member.records[0].config.source_channels or member.set_channel_names
        source_names += (member.set_channel_names.get(name, name) for name in member_names)
    source_names = list(dict.fromkeys(source_names))
    return tuple(channels[name] for name in source_names if name in channels), source_names


def _match_channel(
    channel: ChannelConfig, member_channels: Sequence[ChannelConfig], candidates: Sequence[ChannelConfig]
) -> str:
    """Match by name or, if each side has exactly one CT or one PET, by modality. Default: the channel's own name."""
    if name := NameIndex(candidate.name for candidate in candidates).find_exact_name(channel.name):
        return name
    matches = [candidate.name for candidate in candidates if candidate.modality == channel.modality != "other"]
    is_unique = sum(other.modality == channel.modality for other in member_channels) == 1
    return matches[0] if is_unique and len(matches) == 1 else channel.name
