"""Post-processing: probability thresholds, and the removal of connected components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from autoseg.core import lazy_scipy
from autoseg.core.geometry import Geometry, get_bbox_shape, get_relative_bbox, is_bbox_empty, merge_bboxes
from autoseg.core.segmentation import (
    Crop,
    ProbabilityMaps,
    Segmentation,
    compute_centroid_index,
    label_components,
    split_label_map,
)
from autoseg.inference.model_record import ModelRecord
from autoseg.preprocessing.resampling.segmentations import resample_mean_probability
from autoseg.schemas.postprocessing import MAX_TILT_SLOPE, ComponentPrior, PostprocessingConfig

# A connected structure can be predicted in fragments, as a thin tube often is. A fragment is kept if it has this
# fraction of the main component's volume, or if its gap to the kept fragments is this small.
_MIN_FRAGMENT_FRACTION = 0.1
_MAX_FRAGMENT_GAP_MM, _MAX_FRAGMENT_GAP_VOXELS = 10.0, 2
_POSITION_TOLERANCE_MM = 1e-6


class _Components(NamedTuple):
    """The components of one mask. Positions are in mm along the anatomical axes, with shape (component, 3)."""

    voxel_counts: np.ndarray
    min_mm: np.ndarray
    max_mm: np.ndarray
    touches_face: np.ndarray  # a boolean per component and face of the image


@dataclass(frozen=True)
class Postprocessor:
    config: PostprocessingConfig = field(default_factory=PostprocessingConfig)
    priors: Mapping[str, ComponentPrior] = field(default_factory=dict)
    label_values: Mapping[str, int] = field(default_factory=dict)  # by structure; required for `largest_of_labels`

    @classmethod
    def from_records(cls, records: Sequence[ModelRecord], selected: PostprocessingConfig | None = None) -> Self:
        """Combine `selected` with the models' own post-processing. A prior applies if all models have one."""
        config = selected or PostprocessingConfig()
        if any(record.config.inference.keep_largest_component for record in records):
            config = config.replace(largest_only=[structure.name for structure in records[0].config.structures])
        priors = {
            name: max((record.component_priors[name] for record in records), key=_get_permissiveness)
            for name in records[0].component_priors
            if all(name in record.component_priors for record in records)
        }
        return cls(config, priors, {structure.name: structure.value for structure in records[0].config.structures})

    def apply_thresholds(self, probabilities: ProbabilityMaps, groups: Sequence[Sequence[str]]) -> ProbabilityMaps:
        """Scale each structure's odds against its group's background, so that the argmax applies its threshold."""
        maps = dict(probabilities.maps)
        for group in groups:
            thresholds = {name: self.config.thresholds[name] for name in group if name in self.config.thresholds}
            odds_factors = {name: (1 - threshold) / threshold for name, threshold in thresholds.items()}
            crops = {name: maps[name] for name in group if odds_factors and not is_bbox_empty(maps[name].bbox)}
            bbox = merge_bboxes(*(crop.bbox for crop in crops.values()))
            total = np.ones(get_bbox_shape(bbox), np.float32)
            for name, crop in crops.items():
                odds_factor = odds_factors.get(name, 1)
                total[get_relative_bbox(crop.bbox, bbox)] += (odds_factor - 1) * crop.array.astype(np.float32)
            for name, crop in crops.items():
                scaled = crop.array.astype(np.float32) * odds_factors.get(name, 1)
                maps[name] = Crop(crop.bbox, scaled / total[get_relative_bbox(crop.bbox, bbox)])
        return replace(probabilities, maps=maps)

    def remove_components(
        self, segmentation: Segmentation, probabilities: Sequence[ProbabilityMaps] = ()
    ) -> tuple[Segmentation, dict[str, float]]:
        """Return the filtered segmentation and, by structure, the volume in ml of the largest removed component.

        `probabilities` holds the ensemble's members, and is required for `min_peak_probabilities`.
        """
        segmentation, removed_ml = self._keep_largest_of_labels(segmentation)
        geometry, masks = segmentation.geometry, dict(segmentation.masks)
        filtered_names = {*self.priors, *self.config.largest_only, *self.config.min_component_ml}
        filtered_names.update(self.config.min_peak_probabilities)
        anchor_names = {region.anchor for prior in self.priors.values() for region in prior.regions}
        measured_names = filtered_names | anchor_names
        labeled = {
            name: _measure_components(mask, geometry)
            for name, mask in masks.items()
            if name in measured_names and mask.voxel_count
        }
        centroids = {
            name: _compute_main_centroid(*labeled[name], masks[name], geometry)
            for name in anchor_names & labeled.keys()
        }
        for name in filtered_names & labeled.keys():
            labels, components = labeled[name]
            is_kept = self._select_components(name, components, centroids, geometry)
            if is_kept.sum() > 1 and (min_peak := self.config.min_peak_probabilities.get(name)):
                probability = resample_mean_probability(probabilities, name, geometry.crop(masks[name].bbox))
                peaks = _compute_peaks(probability, labels)
                is_kept &= peaks >= min(min_peak, peaks[is_kept].max())
            if not is_kept.all():
                masks[name] = Crop.from_array(np.insert(is_kept, 0, False)[labels], masks[name].bbox)
                removed_ml[name] = float(components.voxel_counts[~is_kept].max() * geometry.voxel_ml)
        return Segmentation(geometry, masks), removed_ml

    def _keep_largest_of_labels(self, segmentation: Segmentation) -> tuple[Segmentation, dict[str, float]]:
        """This acts on the label map, so a removed voxel becomes background in all regions that contain it."""
        if not self.config.largest_of_labels:
            return segmentation, {}
        geometry, masks, removed_ml = segmentation.geometry, dict(segmentation.masks), dict[str, float]()
        label_masks = split_label_map(segmentation.to_label_map(self.label_values).array)
        for values in self.config.largest_of_labels:
            present_values = label_masks.keys() & values
            union = reduce(Crop.__or__, (label_masks[value] for value in present_values), Crop.make_empty())
            if not union.voxel_count:
                continue
            labels, voxel_counts = label_components(union.array)
            removed = Crop.from_array(np.insert(voxel_counts < voxel_counts.max(), 0, False)[labels], union.bbox)
            if not removed.voxel_count:
                continue
            label_masks |= {value: label_masks[value] - removed for value in present_values}
            for name, mask in masks.items():
                if (overlap := mask & removed).voxel_count:
                    masks[name] = mask - overlap
                    component_ml = float(label_components(overlap.array)[1].max() * geometry.voxel_ml)
                    removed_ml[name] = max(removed_ml.get(name, 0), component_ml)
        return Segmentation(geometry, masks), removed_ml

    def _select_components(
        self, name: str, components: _Components, centroids: Mapping[str, np.ndarray], geometry: Geometry
    ) -> np.ndarray:
        """Return a boolean per component, of which at least one is true."""
        voxel_counts = components.voxel_counts
        if prior := self.priors.get(name):
            is_plausible = _find_components_in_regions(components, prior, centroids)
            is_kept = _grow_from_largest(components, is_plausible, prior, geometry.to_anatomical().spacing)
        else:
            is_kept = np.ones(len(voxel_counts), bool)
        # Tied components are all kept, so that the result does not depend on the storage order.
        min_voxel_count = voxel_counts[is_kept].max()
        if name not in self.config.largest_only:
            min_voxel_count = min(min_voxel_count, self.config.min_component_ml.get(name, 0) / geometry.voxel_ml)
        return is_kept & (voxel_counts >= min_voxel_count)


def _get_permissiveness(prior: ComponentPrior) -> tuple[bool, float]:
    return not prior.is_connected, sum(prior.max_extent_mm)


def _to_anatomical_mm(indices: np.ndarray, geometry: Geometry) -> np.ndarray:
    return geometry.to_world(indices) @ geometry.to_anatomical().directions


def _measure_components(mask: Crop, geometry: Geometry) -> tuple[np.ndarray, _Components]:
    labels, voxel_counts = label_components(mask.array)
    bboxes = lazy_scipy.ndimage.find_objects(labels)
    spans = np.array([[(span.start, span.stop) for span in bbox] for bbox in bboxes]) - 0.5
    corners = _to_anatomical_mm(spans.transpose(2, 0, 1), geometry.crop(mask.bbox))
    shape, bounds = np.array(geometry.shape), spans + np.array([[interval.start] for interval in mask.bbox])
    touches_face = np.hstack([bounds[..., 0] < 0, bounds[..., 1] > shape - 1]) & np.tile(shape > 1, 2)
    return labels, _Components(voxel_counts, corners.min(axis=0), corners.max(axis=0), touches_face)


def _compute_peaks(probability: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each component's max probability. `ndimage.maximum` would sort the background too."""
    is_foreground, peaks = labels > 0, np.zeros(labels.max(), probability.dtype)
    np.maximum.at(peaks, labels[is_foreground] - 1, probability[is_foreground])
    return peaks


def _find_major_components(components: _Components) -> np.ndarray:
    return components.voxel_counts >= _MIN_FRAGMENT_FRACTION * components.voxel_counts.max()


def _compute_main_centroid(labels: np.ndarray, components: _Components, mask: Crop, geometry: Geometry) -> np.ndarray:
    """Return the centroid of the major components, so that small false positives do not displace an anchor."""
    index = compute_centroid_index(np.insert(_find_major_components(components), 0, False)[labels])
    return _to_anatomical_mm(index, geometry.crop(mask.bbox))


def _find_components_in_regions(
    components: _Components, prior: ComponentPrior, centroids: Mapping[str, np.ndarray]
) -> np.ndarray:
    """A component is plausible if it intersects at least half of the regions.

    If no major component is, the anchors are wrong, as in a scan that does not contain them, and all are plausible.
    """
    votes = [
        (
            (components.max_mm > centroids[region.anchor] + region.min_mm)
            & (components.min_mm < centroids[region.anchor] + region.max_mm)
        ).all(axis=1)
        for region in prior.regions
        if region.anchor in centroids
    ]
    is_plausible = 2 * sum(votes, np.zeros(len(components.voxel_counts))) >= len(votes)
    return is_plausible if is_plausible[_find_major_components(components)].any() else np.ones_like(is_plausible)


def _grow_from_largest(
    components: _Components, is_plausible: np.ndarray, prior: ComponentPrior, spacing: np.ndarray
) -> np.ndarray:
    """Start from the largest plausible component, and add others by size while their bounding box fits the prior."""
    voxel_counts, min_mm, max_mm, touches_face = components
    main_count = voxel_counts[is_plausible].max()
    is_kept = is_plausible & (voxel_counts == main_count)
    is_eligible = ~is_kept if not prior.is_connected else voxel_counts >= _MIN_FRAGMENT_FRACTION * main_count
    tilt_slopes = MAX_TILT_SLOPE * is_eligible[:, None]
    # Components that reach the same face of the image may be connected beyond it.
    is_eligible |= (touches_face & touches_face[is_kept].any(axis=0)).any(axis=1)
    # A main component that exceeds the prior shows a larger patient or, in a 2D image, a higher resolution.
    main_extent = max_mm[is_kept].max(axis=0) - min_mm[is_kept].min(axis=0)
    max_extent = np.multiply(prior.max_extent_mm, max(1, (main_extent / prior.max_extent_mm).max()))
    max_gap_mm = np.maximum(_MAX_FRAGMENT_GAP_MM, _MAX_FRAGMENT_GAP_VOXELS * spacing)
    while True:  # each iteration enlarges the bounding box, so their number does not grow with the component count
        kept_min, kept_max = min_mm[is_kept].min(axis=0), max_mm[is_kept].max(axis=0)
        extents = np.maximum(max_mm, kept_max) - np.minimum(min_mm, kept_min)
        growth = extents - (kept_max - kept_min)
        is_kept |= (growth < _POSITION_TOLERANCE_MM).all(axis=1)
        # Under a tilt, growth along one axis adds growth along the others. The diagonal's length is unchanged.
        tilt_mm = tilt_slopes * np.maximum(np.roll(growth, 1, axis=1), np.roll(growth, 2, axis=1))
        fits_axes = (extents <= np.maximum(max_extent, kept_max - kept_min) + tilt_mm).all(axis=1)
        fits_diagonal = np.linalg.norm(extents, axis=1) <= np.linalg.norm(max_extent)
        is_adjacent = (np.maximum(min_mm - kept_max, kept_min - max_mm) <= max_gap_mm).all(axis=1)
        is_candidate = ~is_kept & fits_diagonal & (is_adjacent | (is_plausible & is_eligible & fits_axes))
        if not is_candidate.any():
            return is_kept
        is_kept |= is_candidate & (voxel_counts == voxel_counts[is_candidate].max())
