"""Uncertainty measures of a prediction. The quality features need no additional forward pass."""

import math
from collections.abc import Iterable
from functools import reduce

import numpy as np

from autoseg.core import lazy_scipy
from autoseg.core.geometry import Volume, merge_bboxes
from autoseg.core.segmentation import MIN_STORED_PROBABILITY, Crop, ProbabilityMaps, Segmentation
from autoseg.inference.ensemble import EnsemblePrediction
from autoseg.inference.quality.calibration import QualityFeatures
from autoseg.preprocessing.resampling.segmentations import (
    compute_target_bbox,
    resample_mean_probability,
    resample_segmentation,
)

# A larger probability map is subsampled with a stride.
_MAX_VOXEL_COUNT = 2**19


def compute_quality_features(prediction: EnsemblePrediction, structure_name: str) -> QualityFeatures:
    geometry, mask = prediction.segmentation.geometry, prediction.segmentation.masks[structure_name]
    members = prediction.member_probabilities or prediction.weighted_probabilities
    if len(members) > 1 and mask.voxel_count:
        mask_geometry = geometry.crop(mask.bbox)
        members = [
            member for member in members if member.geometry.compute_overlap_fraction(mask_geometry) > 0.5
        ] or members
    member_features = [_compute_member_features(member, structure_name) for member in members]
    uncertainty, disagreement, disconnected_fraction, roughness = np.mean(member_features, axis=0).tolist()
    if len(members) > 1 and mask.voxel_count:
        bboxes = (compute_target_bbox(member.maps[structure_name], member.geometry, geometry) for member in members)
        region = geometry.crop(merge_bboxes(*bboxes))
        mean_probability = resample_mean_probability(prediction.weighted_probabilities, structure_name, region)
        mean_maps = ProbabilityMaps(region, {structure_name: Crop.from_array(mean_probability.clip(0, 1))})
        disagreement = max(disagreement, _compute_member_features(mean_maps, structure_name)[0] - uncertainty)
    return QualityFeatures(
        volume_ml=mask.voxel_count * geometry.voxel_ml,
        uncertainty=uncertainty,
        ensemble_disagreement=disagreement,
        disconnected_fraction=0.0 if structure_name in prediction.removed_component_ml else disconnected_fraction,
        roughness=roughness,
    )


def _compute_member_features(member: ProbabilityMaps, structure_name: str) -> tuple[float, float, float, float]:
    """Return the fields of QualityFeatures after `volume_ml`."""
    values = member.maps[structure_name].array
    axes = [axis for axis in range(3) if member.geometry.shape[axis] > 1]
    stride = max(1, math.ceil((values.size / _MAX_VOXEL_COUNT) ** (1 / max(len(axes), 1))))
    probability = values[::stride, ::stride, ::stride].astype(np.float32)
    mask = probability > 0.5
    if not (voxel_count := np.count_nonzero(mask)):
        return 1.0, 0.0, 0.0, 0.0
    voxel_uncertainty = np.minimum(probability, 1 - probability)
    uncertainty_sum = voxel_uncertainty.sum(where=voxel_uncertainty > MIN_STORED_PROBABILITY)
    total_uncertainty = float(uncertainty_sum / (probability.sum() + voxel_count))
    uncertainty = total_uncertainty * min(member.member_uncertainty.get(structure_name, 1.0), 1.0)

    component_labels, _ = lazy_scipy.ndimage.label(mask, np.ones((3, 3, 3)))
    disconnected_fraction = 1 - np.bincount(component_labels[mask]).max() / voxel_count
    spacing, padded_mask = member.geometry.spacing[axes], np.pad(mask, 1)
    surface_area = sum(
        np.count_nonzero(np.diff(padded_mask, axis=axis)) / axis_spacing
        for axis, axis_spacing in zip(axes, spacing, strict=True)
    )
    cube_surface_area = 2 * len(axes) * voxel_count / (voxel_count * spacing.prod()) ** (1 / len(axes))
    roughness = math.log(surface_area / cube_surface_area)
    return uncertainty, total_uncertainty - uncertainty, disconnected_fraction, roughness


def compute_disagreement_map(segmentation: Segmentation, member_segmentations: Iterable[Segmentation]) -> Volume:
    """Compute, per voxel, the percentage of members that differ from `segmentation` in any structure."""
    differences = []
    for member in member_segmentations:
        member_masks = resample_segmentation(member, segmentation.geometry).masks
        structure_differences = (
            difference
            for name, mask in segmentation.masks.items()
            for difference in (mask - member_masks[name], member_masks[name] - mask)
        )
        differences.append(reduce(Crop.__or__, structure_differences))
    member_counts = np.zeros(segmentation.geometry.shape, dtype=np.uint8)
    for difference in differences:
        member_counts[difference.bbox] += difference.array
    percentages = np.rint(np.linspace(0, 100, len(differences) + 1)).astype(np.uint8)
    return Volume(percentages[member_counts], segmentation.geometry)
