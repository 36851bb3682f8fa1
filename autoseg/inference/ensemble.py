"""The path from images to masks: preprocess, infer, average on the reference grid, take the argmax, post-process."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from autoseg.core.dataset import Structure, get_structure_groups
from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry, Volume, is_bbox_empty, merge_bboxes
from autoseg.core.segmentation import Crop, ProbabilityMaps, Segmentation
from autoseg.inference.model import Model
from autoseg.inference.model_record import merge_channels
from autoseg.inference.postprocessing import Postprocessor
from autoseg.inference.quality.input_checks import ChannelError, ImageSummary
from autoseg.inference.sliding_window.inferer import SlidingWindowInferer
from autoseg.preprocessing.preprocessor import preprocess_case
from autoseg.preprocessing.registration.cache import log_registration_failures, register_channel_sets
from autoseg.preprocessing.registration.transform import Registrations
from autoseg.preprocessing.resampling.segmentations import (
    compute_target_bbox,
    resample_and_argmax,
    resample_mean_probability,
)
from autoseg.schemas.postprocessing import PostprocessingConfig


@dataclass(frozen=True, eq=False)
class EnsemblePrediction:
    """Each sequence has one entry per ensemble member, which is a group of models with the same config."""

    segmentation: Segmentation
    weighted_probabilities: Sequence[ProbabilityMaps]  # on any grid; their mean is the ensemble's probability
    member_probabilities: Sequence[ProbabilityMaps] = ()  # before weight_by_coverage
    registrations: Sequence[Registrations] = ()
    removed_component_ml: Mapping[str, float] = field(default_factory=dict)  # the largest, by structure name

    def resample_probability(self, structure_name: str) -> Volume:
        """Return the ensemble's probability of one structure on the grid of the segmentation."""
        geometry = self.segmentation.geometry
        probability = resample_mean_probability(self.weighted_probabilities, structure_name, geometry)
        return Volume(probability.clip(0, 1), geometry)


class Ensemble:
    """Averages models within each config first, so that every config has equal weight regardless of its fold count.

    The models may use different channels of one dataset. The output is on the grid of the first channel that any uses.
    """

    def __init__(
        self,
        models: Sequence[Model],
        device: torch.device,
        postprocessing: PostprocessingConfig | None = None,
        mirror_tta: bool = False,
    ) -> None:
        configs = [model.record.config for model in models]
        self.device = device
        self.channels = merge_channels(configs)
        self.structures = configs[0].structures
        if any(config.structures != self.structures for config in configs):
            raise InputError("The folds differ in their structures. Retrain them from one plan.")
        self._records = [model.record for model in models]
        self.postprocessor = Postprocessor.from_records(self._records, postprocessing)
        mirror_tta = mirror_tta or self.postprocessor.config.mirror_tta
        self.inferers = [
            SlidingWindowInferer(group[0].record.config, [model.network for model in group], device, mirror_tta)
            for group in group_by_config(models)
        ]
        previous_stage = models[0].previous_stage
        self._previous_stage = Ensemble(previous_stage, device, mirror_tta=mirror_tta) if previous_stage else None
        self.is_orientation_unknown = any(
            config.grid.resize and config.grid.resize.is_orientation_unknown for config in configs
        )

    def check_orientation_known(self, source: str) -> None:
        """Call this for input without a stored voxel order. `source` is the subject of the error message."""
        if self.is_orientation_unknown:
            raise InputError(
                f"{source} requires --orientation, because this nnU-Net model does not record the orientation of its "
                "training images, and a wrong one can swap left and right. Pass the axis codes of the training files, "
                "such as RAS or LPS, which `nibabel.aff2axcodes` returns. `autoseg export --orientation` stores them."
            )

    def find_input_errors(self, summaries: Mapping[str, ImageSummary]) -> list[ChannelError]:
        """Find out-of-distribution channels. A case passes if it matches the training statistics of any fold."""
        # Folds are grouped by their channels, because a fold without a channel reports no error for it.
        errors_by_channel_set: dict[frozenset[str], list[list[ChannelError]]] = {}
        for record in self._records:
            channel_set = frozenset(channel.name for channel in record.config.channels)
            errors = list(record.training_statistics.find_input_errors(summaries, self.channels))
            errors_by_channel_set.setdefault(channel_set, []).append(errors)
        shortest_error_lists = (min(error_lists, key=len) for error_lists in errors_by_channel_set.values())
        return list(dict.fromkeys(itertools.chain(*shortest_error_lists)))

    def register_channels(
        self, volumes: Mapping[str, Volume], cache_directory: Path | None = None
    ) -> Sequence[Registrations]:
        """Return the registrations of each inferer. One that several inferers need is computed once."""
        channel_sets = [inferer.model_config.channels for inferer in self.inferers]
        return register_channel_sets(volumes, channel_sets, cache_directory)

    def predict(
        self, volumes: Mapping[str, Volume], registrations: Sequence[Registrations] | None = None
    ) -> EnsemblePrediction:
        """Segment one case. `registrations` is the result of `register_channels`, which is called if it is None."""
        if registrations is None:
            registrations = self.register_channels(volumes)
        previous_stage = self._previous_stage.predict(volumes).segmentation if self._previous_stage else None
        probabilities = []
        for inferer, member_registrations in zip(self.inferers, registrations, strict=True):
            log_registration_failures(member_registrations)
            probabilities.append(
                inferer(
                    preprocess_case(volumes, inferer.model_config, member_registrations, self.device, previous_stage)
                )
            )
        geometry = volumes[self.channels[0].name].geometry
        prediction = combine_probabilities(probabilities, self.structures, geometry, self.postprocessor, self.device)
        return replace(prediction, registrations=registrations)


def group_by_config(models: Sequence[Model]) -> list[list[Model]]:
    """Group the models whose configs differ at most in their step counts and optimizers."""
    groups: dict[str, list[Model]] = {}
    for model in models:
        key = model.record.config.model_dump_json(exclude={"training": {"stages": {"__all__": {"steps", "optimizer"}}}})
        groups.setdefault(key, []).append(model)
    return list(groups.values())


def combine_probabilities(
    member_probabilities: Sequence[ProbabilityMaps],
    structures: Sequence[Structure],
    geometry: Geometry,
    postprocessor: Postprocessor,
    device: torch.device | None = None,
) -> EnsemblePrediction:
    """Average the members on `geometry`, take the argmax within each structure group, and post-process."""
    weighted_probabilities = weight_by_coverage(member_probabilities, geometry)
    groups = get_structure_groups(structures)
    scores = [postprocessor.apply_thresholds(member, groups) for member in weighted_probabilities]
    segmentation, removed_ml = postprocessor.remove_components(
        resample_and_argmax(scores, groups, geometry, device), weighted_probabilities
    )
    return EnsemblePrediction(
        segmentation, weighted_probabilities, member_probabilities, removed_component_ml=removed_ml
    )


def weight_by_coverage(members: Sequence[ProbabilityMaps], target: Geometry) -> Sequence[ProbabilityMaps]:
    """Scale the members so that their mean at each voxel counts only those whose field of view contains it.

    Otherwise a member with a small field of view would contribute probability 0 everywhere outside it.
    """
    if len(members) == 1 or all(_contains_grid(member.geometry, target) for member in members):
        return members
    weighted_maps = [dict.fromkeys(member.maps, Crop.make_empty()) for member in members]
    for name in members[0].maps:
        bbox = merge_bboxes(*(compute_target_bbox(member.maps[name], member.geometry, target) for member in members))
        if is_bbox_empty(bbox):
            continue
        region = target.crop(bbox)
        weights = len(members) / np.maximum(sum(_compute_coverage(member.geometry, region) for member in members), 1)
        for member, maps in zip(members, weighted_maps, strict=True):
            maps[name] = Crop.from_array(resample_mean_probability([member], name, region) * weights, bbox)
    return [replace(member, geometry=target, maps=maps) for member, maps in zip(members, weighted_maps, strict=True)]


def _contains_grid(geometry: Geometry, target: Geometry) -> bool:
    indices = geometry.to_index(target.get_corners()) + 0.5
    return bool(((indices > -0.1) & (indices < np.add(geometry.shape, 0.1))).all())


def _compute_coverage(geometry: Geometry, target: Geometry) -> np.ndarray:
    """Resample a map of ones exactly like the probabilities, so that both end at the same voxel of `target`."""
    ones = Crop(geometry.bbox, np.broadcast_to(True, geometry.shape))
    return resample_mean_probability([ProbabilityMaps(geometry, {"": ones})], "", target)
