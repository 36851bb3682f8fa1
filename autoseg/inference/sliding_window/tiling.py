"""The geometry of sliding-window inference: the body bounding box, the screening tiles and the window grid."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.geometry import BoundingBox, intersect_bboxes, is_bbox_empty, pad_bbox
from autoseg.core.segmentation import find_nonzero_span
from autoseg.preprocessing.normalization import estimate_padding_value, normalize_intensities
from autoseg.preprocessing.preprocessor import PreprocessedCase
from autoseg.schemas.preprocessing import ChannelConfig

if TYPE_CHECKING:  # the planner imports this module
    from torch import Tensor

# Larger tiles are no faster on a CPU.
MAX_CPU_TILE_VOXELS = 160**3
# The core of a window is where, along every axis, its weight is at least this fraction of the highest window weight.
_MIN_CORE_WEIGHT_FRACTION = 0.25
# Upper bounds of the noise in air, in Hounsfield units and SUV. Noisier air only enlarges the body bounding box.
_AIR_THRESHOLDS = {"ct": -800.0, "pet": 0.05}
_BODY_MARGIN_VOXELS = 4


def compute_body_bbox(case: PreprocessedCase, channels: Sequence[ChannelConfig]) -> BoundingBox:
    """Compute the bounding box outside which every channel contains only air or padding."""
    depth, height, width = case.geometry.shape
    slice_mask, plane_mask = np.zeros(depth, bool), np.zeros((height, width), bool)
    for image, channel in zip(case.images, channels, strict=True):
        threshold = _compute_air_threshold(image, channel)
        for slice_index, values in enumerate(image):
            is_body = values > threshold
            if channel is not channels[0]:
                is_body &= values != 0  # 0 marks voxels outside this channel's field of view
            slice_mask[slice_index] |= is_body.any()
            plane_mask |= is_body
    bbox = tuple(map(find_nonzero_span, (slice_mask, plane_mask.any(axis=1), plane_mask.any(axis=0))))
    if is_bbox_empty(bbox):
        return case.geometry.bbox
    return intersect_bboxes(pad_bbox(bbox, _BODY_MARGIN_VOXELS), case.geometry.bbox)


def _compute_air_threshold(image: np.ndarray, channel: ChannelConfig) -> float:
    padding_value, normalization = estimate_padding_value(image), channel.normalization
    if channel.modality not in _AIR_THRESHOLDS or normalization.center is None or normalization.clahe:
        return padding_value
    threshold = np.array([_AIR_THRESHOLDS[channel.modality]], np.float32)
    return max(padding_value, float(normalize_intensities(threshold, normalization)[0]))


def plan_tiles(
    region: BoundingBox, shape: Sequence[int], min_size: Sequence[int], size_divisor: Sequence[int], max_voxels: int
) -> list[BoundingBox]:
    """Cover `region` of an image with equally sized tiles, minimizing their total voxel count.

    The tile size is a multiple of `size_divisor`, and is at least `min_size` even if that exceeds `max_voxels`.
    """
    region_shape = [span.stop - span.start for span in region]
    # Per axis: each candidate tile length, mapped to the minimum tile count that covers the region.
    counts_by_length = [
        {max(min_length, math.ceil(size / count / divisor) * divisor): count for count in range(size, 0, -1)}
        for size, min_length, divisor in zip(region_shape, min_size, size_divisor, strict=True)
    ]

    def compute_cost(lengths: tuple[int, ...]) -> tuple[int, int, int]:
        tile_count = math.prod(counts_by_length[axis][lengths[axis]] for axis in range(3))
        voxel_count = math.prod(lengths)
        return max(voxel_count - max_voxels, 0), tile_count * voxel_count, sum(lengths)

    spans = []
    for axis, length in enumerate(min(itertools.product(*counts_by_length), key=compute_cost)):
        starts = region[axis].start + _compute_starts(region_shape[axis], length, counts_by_length[axis][length])
        if length <= shape[axis]:
            starts = starts.clip(0, shape[axis] - length)
        spans.append([slice(start, start + length) for start in starts.tolist()])
    return list(itertools.product(*spans))


@dataclass(frozen=True, eq=False)
class WindowGrid:
    """The Cartesian product of one span per axis. Windows extend past an image that is smaller than the patch."""

    spans: tuple[list[slice], ...]
    weights: tuple[np.ndarray, ...]  # per axis, of shape (span count, image size); each column sums to 1

    @classmethod
    def create_gaussian(cls, shape: Sequence[int], patch_size: Sequence[int], overlap: Sequence[int]) -> WindowGrid:
        """Use Gaussian importance weights, because predictions are least accurate at the border of a window."""
        importance_weights = [
            np.exp(-0.5 * ((np.arange(length) - (length - 1) / 2) / (length / 8)) ** 2) for length in patch_size
        ]
        return cls._from_counts(shape, importance_weights, _compute_window_counts(shape, patch_size, overlap))

    @classmethod
    def create_nnunet(cls, shape: Sequence[int], patch_size: Sequence[int]) -> WindowGrid:
        """Like `create_gaussian` with half overlap, but the weights peak at a voxel, and odd padding comes last."""
        importance_weights = [
            np.exp(-0.5 * ((np.arange(length) - length // 2) / (length / 8)) ** 2) for length in patch_size
        ]
        counts = _compute_window_counts(shape, patch_size, np.divide(patch_size, 2).tolist())
        return cls._from_counts(shape, importance_weights, counts, pad_end=True)

    @classmethod
    def create_uniform(
        cls, shape: Sequence[int], patch_size: Sequence[int], overlap: Sequence[int], min_window_count: int
    ) -> WindowGrid:
        """Use uniform weights. Windows are always distinct, even if that leaves fewer than `min_window_count`."""
        max_starts = np.maximum(np.subtract(shape, patch_size), 0)
        counts = _compute_window_counts(shape, patch_size, overlap)
        while counts.prod() < min_window_count and (counts <= max_starts).any():
            relative_strides = max_starts / np.maximum(counts - 1, 0.5) / patch_size
            counts[np.where(counts <= max_starts, relative_strides, 0).argmax()] += 1
        return cls._from_counts(shape, [np.ones(length) for length in patch_size], counts)

    @classmethod
    def _from_counts(
        cls, shape: Sequence[int], importance_weights: Sequence[np.ndarray], counts: np.ndarray, pad_end: bool = False
    ) -> WindowGrid:
        spans, weights = [], []
        for size, importance, count in zip(shape, importance_weights, counts, strict=True):
            starts = _compute_starts(size, len(importance), count).tolist()
            if pad_end and size < len(importance):
                starts = [-((len(importance) - size) // 2)]
            spans.append([slice(start, start + len(importance)) for start in starts])
            rows = np.zeros((count, size), np.float32)
            for row, span in zip(rows, spans[-1], strict=True):
                row[max(span.start, 0) : span.stop] = importance[max(-span.start, 0) :][:size]
            weights.append(rows / rows.sum(axis=0))
        return cls(tuple(spans), tuple(weights))

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    @property
    def core_masks(self) -> tuple[np.ndarray, ...]:
        """Shaped like `weights`, with 1 where a window contributes significantly. Every voxel is in some core."""
        return tuple((rows >= _MIN_CORE_WEIGHT_FRACTION * rows.max(axis=0)).astype(np.float32) for rows in self.weights)

    def find_cover(self, region: BoundingBox) -> list[list[int]]:
        """Return the indices of as few windows as possible that together contain `region`."""
        axis_indices = []
        for spans, span in zip(self.spans, region, strict=True):
            starts, indices, position = [window.start for window in spans], [], span.start
            while position < span.stop:
                indices.append(bisect.bisect_right(starts, position) - 1)
                position = spans[indices[-1]].stop
            axis_indices.append(indices)
        return [list(index) for index in itertools.product(*axis_indices)]

    def count_windows(self, region: BoundingBox) -> int:
        """Count the windows whose core intersects `region`."""
        return math.prod(
            int(rows[:, span].any(axis=1).sum()) for rows, span in zip(self.core_masks, region, strict=True)
        )

    def get_bbox(self, window_index: Sequence[int]) -> BoundingBox:
        return tuple(spans[index] for spans, index in zip(self.spans, window_index, strict=True))


def compute_window_weights(axis_weights: Sequence[Tensor], window_index: Sequence[int], bbox: BoundingBox) -> Tensor:
    """Return the weights of a window within `bbox`. `axis_weights` is `WindowGrid.weights`, on any device."""
    depth, height, width = (
        rows[index, span] for rows, index, span in zip(axis_weights, window_index, bbox, strict=True)
    )
    return depth[:, None, None] * (height[:, None] * width)


def _compute_window_counts(shape: Sequence[int], patch_size: Sequence[int], overlap: Sequence[float]) -> np.ndarray:
    strides = np.maximum(np.subtract(patch_size, overlap), 1)
    return 1 + np.ceil(np.maximum(np.subtract(shape, patch_size), 0) / strides).astype(int)


def _compute_starts(size: int, length: int, count: int) -> np.ndarray:
    return np.linspace(0, size - length, count).round().astype(int) if count > 1 else np.array([(size - length) // 2])
