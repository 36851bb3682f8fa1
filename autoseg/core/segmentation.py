"""Masks and probability maps. Each is stored within its bounding box, so structures are cheap and may overlap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from autoseg.core import lazy_scipy
from autoseg.core.geometry import (
    BoundingBox,
    Geometry,
    Volume,
    get_bbox_shape,
    get_relative_bbox,
    intersect_bboxes,
    is_bbox_empty,
    merge_bboxes,
)

# A probability map is stored as zero outside the bounding box of the voxels that exceed this value.
MIN_STORED_PROBABILITY = 0.01


@dataclass(frozen=True, eq=False)
class Crop:
    """A mask or a probability map that is zero outside `bbox`."""

    bbox: BoundingBox
    array: np.ndarray

    @classmethod
    def make_empty(cls) -> Crop:
        return cls((slice(0, 0),) * 3, np.zeros((0, 0, 0), dtype=bool))

    @classmethod
    def from_array(cls, array: np.ndarray, bbox: BoundingBox | None = None, support: np.ndarray | None = None) -> Crop:
        """Crop `array`, which covers `bbox` of the grid, to the non-zero voxels of `support` (default: `array`)."""
        local_bbox = find_nonzero_bbox(array if support is None else support)
        if is_bbox_empty(local_bbox):
            return cls.make_empty()
        offsets = [interval.start for interval in bbox] if bbox else [0, 0, 0]
        grid_bbox = tuple(
            slice(interval.start + offset, interval.stop + offset)
            for interval, offset in zip(local_bbox, offsets, strict=True)
        )
        return cls(grid_bbox, array[local_bbox].copy())

    @property
    def voxel_count(self) -> int:
        """The count of non-zero voxels."""
        return int(np.count_nonzero(self.array))

    def to_array(self, bbox: BoundingBox) -> np.ndarray:
        """Return a new array of the values in `bbox`, which may extend beyond the grid."""
        values = np.zeros(get_bbox_shape(bbox), dtype=self.array.dtype)
        intersection = intersect_bboxes(self.bbox, bbox)
        if not is_bbox_empty(intersection):
            values[get_relative_bbox(intersection, bbox)] = self.array[get_relative_bbox(intersection, self.bbox)]
        return values

    def sample_indices(self, count: int, rng: np.random.Generator, component_exponent: float = 0.0) -> np.ndarray:
        """Return the grid indices of random non-zero voxels, with shape (count, 3), or (0, 3) for an empty mask.

        A voxel's weight is the size of its connected component to the power of `-component_exponent`.
        """
        flat_indices, probabilities = np.flatnonzero(self.array), None
        if not flat_indices.size:
            return np.zeros((0, 3), dtype=int)
        if component_exponent:
            labels, voxel_counts = label_components(self.array)
            weights = (voxel_counts.astype(float) ** -component_exponent)[labels[self.array] - 1]
            probabilities = weights / weights.sum()
        local_indices = np.unravel_index(rng.choice(flat_indices, count, p=probabilities), self.array.shape)
        return np.stack(local_indices, axis=1) + [interval.start for interval in self.bbox]

    def __or__(self, other: Crop) -> Crop:
        bbox = merge_bboxes(self.bbox, other.bbox)
        return Crop(bbox, self.to_array(bbox) | other.to_array(bbox))

    def __and__(self, other: Crop) -> Crop:
        bbox = intersect_bboxes(self.bbox, other.bbox)
        return Crop.from_array(self.to_array(bbox) & other.to_array(bbox), bbox)

    def __sub__(self, other: Crop) -> Crop:
        return Crop.from_array(self.array & ~other.to_array(self.bbox), self.bbox)


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A boolean mask per structure. An empty mask is a negative; a structure without a mask is unannotated."""

    geometry: Geometry
    masks: Mapping[str, Crop]
    ignored: Crop | None = None  # voxels that are excluded from the loss and the metrics

    @classmethod
    def from_label_masks(
        cls,
        geometry: Geometry,
        label_masks: Mapping[int, Crop],
        label_values: Mapping[str, Sequence[int]],
        ignored: Crop | None = None,
    ) -> Segmentation:
        """Build each structure as the union of its `label_values`. `label_masks` comes from `split_label_map`."""
        masks = dict.fromkeys(label_values, Crop.make_empty())
        for name, values in label_values.items():
            for value in label_masks.keys() & values:
                masks[name] |= label_masks[value]
        return cls(geometry, masks, ignored)

    def to_label_map(self, values: Mapping[str, int]) -> Volume:
        """Write the structures in the order of `values`. Where they overlap, the last one takes precedence."""
        labels = np.zeros(self.geometry.shape, dtype=np.min_scalar_type(max(values.values(), default=0)))
        for name, value in values.items():
            mask = self.masks[name]
            labels[mask.bbox][mask.array] = value
        return Volume(labels, self.geometry)


@dataclass(frozen=True, eq=False)
class ProbabilityMaps:
    """A probability map per structure. The background of a group is 1 minus the sum of its structures."""

    geometry: Geometry
    maps: Mapping[str, Crop]
    # For a mean of forward passes, by structure: the uncertainty of the passes as a fraction of that of their mean.
    member_uncertainty: Mapping[str, float] = field(default_factory=dict)


def find_nonzero_span(values: ArrayLike, start: int = 0) -> slice:
    """Return the slice from the first to the last non-zero entry of `values`, offset by `start`."""
    indices = np.flatnonzero(values)
    return slice(start + int(indices[0]), start + int(indices[-1]) + 1) if indices.size else slice(0, 0)


def find_nonzero_bbox(array: np.ndarray) -> BoundingBox:
    """Return the smallest bounding box outside which `array` is zero."""
    bbox: BoundingBox = ()
    for axis in range(3):
        other_axes = tuple(other_axis for other_axis in range(3) if other_axis != axis)
        bbox += (find_nonzero_span(array[bbox].any(axis=other_axes)),)
    return bbox


def label_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 26-connected components of `mask` as labels from 1, and the voxel count of each."""
    labels, _ = lazy_scipy.ndimage.label(mask, np.ones((3, 3, 3)))
    return labels, np.bincount(labels[mask], minlength=1)[1:]


def compute_centroid_index(mask: np.ndarray) -> np.ndarray:
    """Return the fractional array index of the centroid of a non-empty mask."""
    projections = [np.count_nonzero(mask, axis=other_axes) for other_axes in ((1, 2), (0, 2), (0, 1))]
    return np.array([projection @ np.arange(len(projection)) / projection.sum() for projection in projections])


def count_overlapping_voxels(masks: Mapping[str, Crop]) -> dict[tuple[str, str], int]:
    """Return the voxel count of each non-empty pairwise intersection, ordered like `itertools.combinations`.

    The time is linear in the masks' sizes and the size of the result, not quadratic in the mask count.
    """
    bbox = merge_bboxes(*(mask.bbox for mask in masks.values()))
    local_masks = {
        name: Crop(get_relative_bbox(mask.bbox, bbox), mask.array)
        for name, mask in masks.items()
        if not is_bbox_empty(mask.bbox)
    }
    is_covered, is_shared = np.zeros((2, *get_bbox_shape(bbox)), bool)
    for mask in local_masks.values():
        is_shared[mask.bbox] |= is_covered[mask.bbox] & mask.array
        is_covered[mask.bbox] |= mask.array
    if not (shared_indices := np.flatnonzero(is_shared)).size:
        return {}
    rows = []
    for mask in local_masks.values():
        local_indices = np.nonzero(is_shared[mask.bbox] & mask.array)
        indices = [
            axis_indices + interval.start for axis_indices, interval in zip(local_indices, mask.bbox, strict=True)
        ]
        rows.append(np.searchsorted(shared_indices, np.ravel_multi_index(indices, is_shared.shape)))
    row_offsets = np.cumsum([0, *map(len, rows)])
    incidence = lazy_scipy.sparse.csr_array((np.ones(row_offsets[-1], np.int32), np.concatenate(rows), row_offsets))
    counts, names = lazy_scipy.sparse.triu(incidence @ incidence.T, k=1).todok(), list(local_masks)
    return {(names[first], names[second]): int(count) for (first, second), count in sorted(counts.items())}


def split_label_map(labels: np.ndarray, bbox: BoundingBox | None = None) -> dict[int, Crop]:
    """Return a mask per positive value in `labels`, a map of non-negative integers that covers `bbox` of the grid."""
    foreground = Crop.from_array(labels, bbox)
    if is_bbox_empty(foreground.bbox):
        return {}
    label_indices, values = foreground.array, None
    # find_objects returns an entry for every integer up to the maximum, and atlases use values near 1e9.
    if label_indices.max() > np.iinfo(np.uint16).max:
        values = np.union1d(np.zeros(1, label_indices.dtype), label_indices)
        label_indices = np.searchsorted(values, label_indices)
    origin = tuple(slice(-interval.start, 0) for interval in foreground.bbox)
    masks = {}
    for index, local_bbox in enumerate(lazy_scipy.ndimage.find_objects(label_indices), start=1):
        if local_bbox is not None:
            value = index if values is None else int(values[index])
            masks[value] = Crop(get_relative_bbox(local_bbox, origin), label_indices[local_bbox] == index)
    return masks
