"""Resizing in index space with splines, equal to scikit-image's `resize` with mode "edge" and no anti-aliasing.

Spline interpolation is linear and separable, so each axis is one banded matrix, which includes the cubic prefilter.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from autoseg.core.segmentation import find_nonzero_span
from autoseg.preprocessing.resampling.images import (
    ROWS_PER_BLOCK,
    WeightBlock,
    apply_weight_blocks,
    select_matmul_dtype,
)
from autoseg.schemas.preprocessing import InterpolationConfig

if TYPE_CHECKING:
    from torch import Tensor

# The impulse response of the cubic prefilter is sqrt(3) * pole ** |k|. It is below 1e-7 beyond this radius.
_PREFILTER_POLE, _PREFILTER_RADIUS = math.sqrt(3) - 2, 13
_SPACING_TOLERANCE = 1e-6  # relative; a spacing is the norm of a single-precision vector


@dataclass(frozen=True, eq=False)
class AxisResizer:
    """Resizes one axis. Source and target cover the same extent."""

    axis: int
    source_size: int
    target_size: int
    order: int

    @cached_property
    def taps(self) -> tuple[np.ndarray, np.ndarray]:
        """The source indices and their weights, each of shape (target size, tap count)."""
        positions = self.source_size / self.target_size * (np.arange(self.target_size)[:, None] + 0.5) - 0.5
        if self.order == 0 or self.source_size == self.target_size:
            indices, weights = np.floor(positions + 0.5), np.ones_like(positions)
        elif self.order == 1:
            indices = np.floor(positions) + np.arange(2)
            weights = 1 - np.abs(positions - indices)
        else:
            knots, offsets = np.arange(-1, 3), np.arange(-1 - _PREFILTER_RADIUS, 3 + _PREFILTER_RADIUS)
            distances = np.abs(positions % 1 - knots)
            basis = ((2 - distances) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6
            indices = np.floor(positions) + offsets
            weights = basis @ (math.sqrt(3) * _PREFILTER_POLE ** np.abs(knots[:, None] - offsets))
        return indices.astype(int).clip(0, self.source_size - 1), weights

    def get_source_span(self, target_span: slice) -> slice:
        """Return the source voxels that `target_span` depends on."""
        indices = self.taps[0][target_span]
        return slice(int(indices[0, 0]), int(indices[-1, -1]) + 1)

    def get_target_span(self, source_span: slice) -> slice:
        """Return the target voxels that depend on `source_span`."""
        indices = self.taps[0]
        return find_nonzero_span((indices[:, -1] >= source_span.start) & (indices[:, 0] < source_span.stop))

    def count_computable_targets(self, source_count: int) -> int:
        """Count the target voxels that depend only on the first `source_count` source voxels."""
        return int(np.searchsorted(self.taps[0][:, -1], source_count))

    def resize(self, values: Tensor, target_span: slice | None = None, source_start: int = 0) -> Tensor:
        """Compute `target_span` from `values`, whose last three axes are spatial and begin at `source_start`."""
        import torch

        dim = values.ndim - 3 + self.axis
        indices, weights = (array[target_span or slice(None)] for array in self.taps)
        indices = indices - source_start
        if self.source_size == self.target_size:
            return values.narrow(dim, int(indices[0, 0]), len(indices))
        if self.order == 0:
            return values.index_select(dim, torch.from_numpy(indices[:, 0]).to(values.device))
        blocks = []
        for start in range(0, len(indices), ROWS_PER_BLOCK):
            rows = slice(start, min(start + ROWS_PER_BLOCK, len(indices)))
            low, high = int(indices[rows].min()), int(indices[rows].max()) + 1
            matrix = np.zeros((rows.stop - start, high - low))
            np.add.at(matrix, (np.arange(len(matrix))[:, None], indices[rows] - low), weights[rows])
            tensor = torch.from_numpy(matrix).to(select_matmul_dtype(values.device)).to(values.device)
            blocks.append(WeightBlock(rows, slice(low, high), tensor))
        return apply_weight_blocks(values, dim, blocks).float()


@dataclass(frozen=True, eq=False)
class Resizer:
    axes: tuple[AxisResizer, ...]
    coarse_axis: int | None  # it is resized last, with its own spline order

    @classmethod
    def from_config(
        cls,
        config: InterpolationConfig,
        shapes: tuple[tuple[int, ...], tuple[int, ...]],
        spacings: tuple[np.ndarray, np.ndarray],
    ) -> Self:
        """`shapes` and `spacings` are those of the source, then of the target."""
        coarse_axis = _find_coarse_axis(spacings, config.anisotropy_threshold)
        axes = tuple(
            AxisResizer(
                axis, source_size, target_size, config.coarse_axis_order if axis == coarse_axis else config.order
            )
            for axis, (source_size, target_size) in enumerate(zip(*shapes, strict=True))
        )
        return cls(axes, coarse_axis)

    def resize_image(self, values: Tensor) -> Tensor:
        """A cubic spline's overshoot is clipped to the range of the image or, with a coarse axis, of each slice."""
        fine_axes = [axis for axis in self.axes if axis.axis != self.coarse_axis]
        if any(axis.source_size != axis.target_size for axis in fine_axes):
            dims = [axis.axis for axis in fine_axes]
            minimum, maximum = values.amin(dims, keepdim=True), values.amax(dims, keepdim=True)
            for axis in sorted(fine_axes, key=lambda axis: axis.target_size / axis.source_size):
                values = axis.resize(values)
            values.clamp_(minimum, maximum)
        return values if self.coarse_axis is None else self.axes[self.coarse_axis].resize(values)

    def resize_labels(self, labels: np.ndarray) -> np.ndarray:
        """Interpolate each label's mask with nnU-Net's own dependency, so that ties are broken in the same way."""
        from batchgenerators.augmentations.utils import resize_segmentation

        target_shape = [axis.target_size for axis in self.axes]
        fine_axes = [axis for axis in self.axes if axis.axis != self.coarse_axis]
        if any(axis.source_size != axis.target_size for axis in fine_axes):
            shape, order = [axis.target_size for axis in fine_axes], fine_axes[0].order
            if self.coarse_axis is None:
                return resize_segmentation(labels, shape, order)
            planes = np.moveaxis(labels, self.coarse_axis, 0)
            labels = np.stack([resize_segmentation(plane, shape, order) for plane in planes], self.coarse_axis)
        if self.coarse_axis is None or list(labels.shape) == target_shape:
            return labels
        axis = self.axes[self.coarse_axis]
        if axis.order == 0:
            return labels.take(axis.taps[0][:, 0], axis.axis)
        return resize_segmentation(labels, target_shape, axis.order)


def _find_coarse_axis(spacings: tuple[np.ndarray, np.ndarray], threshold: float | None) -> int | None:
    """The first anisotropic spacing decides. If two of its axes are equally coarse, none is separated."""
    for spacing in spacings:
        if threshold is not None and spacing.max() / spacing.min() > threshold:
            coarse_axes = np.flatnonzero(spacing > spacing.max() * (1 - _SPACING_TOLERANCE))
            return int(coarse_axes[0]) if len(coarse_axes) == 1 else None
    return None
