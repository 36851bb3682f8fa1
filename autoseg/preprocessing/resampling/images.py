"""The image resampler: linear interpolation when upsampling, and area averaging when downsampling.

Grids with parallel axes are resampled one axis at a time. The weight matrix of an axis is banded, so small dense
matrix products apply it in linear time. Oblique grids use `grid_sample`.

torch is imported only when values must be interpolated, so that checking a dataset starts quickly.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from autoseg.core.geometry import GRID_TOLERANCE_VOXELS, Geometry, Volume, is_bbox_empty, make_centered_grid

if TYPE_CHECKING:
    import torch
    from torch import Tensor

ROWS_PER_BLOCK = 32


class WeightBlock(NamedTuple):
    """A dense block of the banded weight matrix of one axis."""

    target_range: slice
    source_range: slice
    weights: Tensor | None  # (targets, sources); None if the axis is resampled by indexing

    def shift_to_origin(self) -> WeightBlock:
        """Return the block for an array that holds only `source_range`."""
        return WeightBlock(slice(0, self.target_range.stop - self.target_range.start), slice(None), self.weights)


@dataclass(frozen=True, eq=False)
class AxisMapping:
    """The positions of the voxels of one target axis, in indices of the parallel source axis."""

    source_axis: int
    source_size: int
    positions: np.ndarray
    step: float  # the target spacing divided by the source spacing

    @cached_property
    def is_outside(self) -> np.ndarray:
        return np.abs(self.positions - (self.source_size - 1) / 2) > self.source_size / 2 + GRID_TOLERANCE_VOXELS

    @cached_property
    def source_index(self) -> slice | np.ndarray | None:
        """An index into the source axis if the target copies voxels, or None if it interpolates them."""
        positions = self.positions.clip(0, self.source_size - 1)
        nearest = np.rint(positions).astype(int)
        if np.abs(positions - nearest).max() >= GRID_TOLERANCE_VOXELS or self.step >= 1 + GRID_TOLERANCE_VOXELS:
            return None
        for sign in (1, -1):
            if (np.diff(nearest) == sign).all():
                return slice(nearest[0], nearest[-1] + sign if nearest[-1] + sign >= 0 else None, sign)
        return nearest

    def compute_weight_blocks(self, device: torch.device, row_count: int = ROWS_PER_BLOCK) -> list[WeightBlock]:
        import torch

        centers, width = self.positions.clip(0, self.source_size - 1), max(self.step, 1.0)
        if self.source_index is None:
            row_count = min(row_count, 4 * ROWS_PER_BLOCK)
        starts = np.arange(0, len(centers), row_count)
        target_ranges = [slice(start, min(start + row_count, len(centers))) for start in starts.tolist()]
        if self.source_index is not None:
            return [WeightBlock(target_range, target_range, None) for target_range in target_ranges]
        lows = np.floor(np.minimum.reduceat(centers, starts) - (width - 1) / 2).clip(0).astype(int)
        highs = np.ceil(np.maximum.reduceat(centers, starts) + (width + 1) / 2).clip(max=self.source_size).astype(int)
        indices = lows.repeat(row_count)[: len(centers), None] + np.arange((highs - lows).max())
        coverage = ((width + 1) / 2 - np.abs(centers[:, None] - indices)).clip(0, 1) * (indices < self.source_size)
        weights = torch.from_numpy(coverage / coverage.sum(axis=1, keepdims=True))
        weights = weights.to(select_matmul_dtype(device)).to(device)
        return [
            WeightBlock(target_range, slice(low, high), weights[target_range, : high - low])
            for target_range, low, high in zip(target_ranges, lows.tolist(), highs.tolist(), strict=True)
        ]


def apply_weight_blocks(values: Tensor, axis: int, blocks: list[WeightBlock]) -> Tensor:
    """Resample `values` along `axis`."""
    import torch

    leading_shape, trailing_shape = values.shape[:axis], values.shape[axis + 1 :]
    target_size = blocks[-1].target_range.stop
    rows = values.reshape(math.prod(leading_shape), -1, math.prod(trailing_shape))
    rows = rows.to(select_matmul_dtype(values.device))
    result = rows.new_empty(len(rows), target_size, rows.shape[2])
    for target_range, source_range, weights in blocks:
        assert weights is not None
        if rows.shape[2] == 1:
            torch.mm(rows[:, source_range, 0], weights.T, out=result[:, target_range, 0])
        elif len(rows) == 1:
            torch.mm(weights, rows[0, source_range], out=result[0, target_range])
        else:
            torch.bmm(weights.expand(len(rows), -1, -1), rows[:, source_range], out=result[:, target_range])
    return result.view(*leading_shape, target_size, *trailing_shape)


def select_matmul_dtype(device: torch.device) -> torch.dtype:
    """Use float64 if the caller lets torch multiply float32 as TF32 or bfloat16, which keep at most three digits."""
    import torch

    backend = {"cpu": torch.backends.mkldnn, "cuda": torch.backends.cuda}.get(device.type)
    return torch.float64 if backend and backend.matmul.fp32_precision in ("tf32", "bf16") else torch.float32


def _compute_axis_mappings(source: Geometry, target: Geometry) -> list[AxisMapping]:
    """Return one mapping per target axis, or an empty list if the axes of the grids are not parallel."""
    target_to_source = np.linalg.solve(source.affine, target.affine)
    linear, translation = target_to_source[:3, :3], target_to_source[:3, 3]
    source_axes = np.abs(linear).argmax(axis=0)
    off_axis = np.abs(linear)
    off_axis[source_axes, range(3)] = 0
    if len(set(source_axes)) < 3 or (off_axis @ target.shape).max() > GRID_TOLERANCE_VOXELS:
        return []
    steps = linear[source_axes, range(3)].tolist()
    return [
        AxisMapping(axis, source.shape[axis], translation[axis] + step * np.arange(size), abs(step))
        for axis, step, size in zip(source_axes.tolist(), steps, target.shape, strict=True)
    ]


def resample_volume(
    volume: Volume, target: Geometry, fill: float = 0.0, device: torch.device | None = None
) -> np.ndarray:
    """Return `volume` on the `target` grid as a new float32 array, with `fill` outside its field of view.

    Interpolation runs on `device`, by default the CPU.
    """
    mappings = _compute_axis_mappings(volume.geometry, target)
    if not mappings or any(mapping.source_index is None for mapping in mappings):
        return resample_to_tensor(device, volume, target, fill).cpu().numpy()
    axes = [mapping.source_axis for mapping in mappings]
    result = _index_copied_axes(volume.array, mappings).transpose(axes).astype(np.float32, order="C")
    for axis, mapping in enumerate(mappings):
        np.moveaxis(result, axis, 0)[mapping.is_outside] = fill
    return result


def has_aligned_voxels(source: Geometry, target: Geometry) -> bool:
    """Whether the voxels of the grids coincide where they overlap, up to permutations and flips of the axes."""
    mappings = _compute_axis_mappings(source, target)
    return bool(mappings) and all(mapping.source_index is not None for mapping in mappings)


def needs_antialiasing_grid(source: Geometry, target: Geometry) -> bool:
    """Return whether the source is averaged onto an intermediate grid, which depends on the source's extent."""
    return compute_antialiasing_geometry(source, target) is not source and not _compute_axis_mappings(source, target)


def resample_to_tensor(device: torch.device | None, volume: Volume, target: Geometry, fill: float = 0.0) -> Tensor:
    """Like `resample_volume`, but the result stays on `device`."""
    import torch

    device = device or torch.device("cpu")
    mappings = _compute_axis_mappings(volume.geometry, target)
    if not mappings:
        return _resample_oblique(device, volume, target, fill)
    # Axes are processed in the source's memory order, so that the large array is never transposed.
    source_mappings = sorted(mappings, key=lambda mapping: mapping.source_axis)
    values = _index_copied_axes(volume.array, mappings)
    result = torch.empty(target.shape, dtype=torch.float32, device=device)
    permuted_result = result.permute([mappings.index(mapping) for mapping in source_mappings])
    plane_voxels = max(values[0].size * source_mappings[0].step, permuted_result[0].numel())
    slabs = source_mappings[0].compute_weight_blocks(device, max(1, int(get_slab_voxels(device) // plane_voxels)))
    in_plane_blocks = {
        mapping.source_axis: mapping.compute_weight_blocks(device)
        for mapping in source_mappings[1:]
        if mapping.source_index is None
    }
    for slab in slabs:
        blocks = in_plane_blocks if slab.weights is None else {0: [slab.shift_to_origin()], **in_plane_blocks}
        slab_values = to_float_tensor(values[slab.source_range], device)
        for axis in sorted(blocks, key=lambda axis: -source_mappings[axis].step):  # strongest downsampling first
            slab_values = apply_weight_blocks(slab_values, axis, blocks[axis])
        permuted_result[slab.target_range] = slab_values
    for axis, mapping in enumerate(mappings):
        if mapping.is_outside.any():
            result.index_fill_(axis, torch.from_numpy(np.flatnonzero(mapping.is_outside)).to(device), fill)
    return result


def get_slab_voxels(device: torch.device | None) -> int:
    """Return the voxels per slab: few enough for the CPU cache, or many on a GPU to reduce kernel launches."""
    return 2**21 if device is None or device.type == "cpu" else 2**26


def to_float_tensor(array: np.ndarray, device: torch.device | None) -> Tensor:
    """Convert to float32 on `device`, after transferring narrow dtypes. The result may alias `array`."""
    import torch

    # MPS has no float64. A view flipped along an axis of size 1 counts as contiguous despite its negative stride.
    array = np.require(array.astype(np.float32) if array.itemsize > 4 else array, requirements=("C", "W"))
    return torch.from_numpy(array.copy() if min(array.strides) < 0 else array).to(device).float()


def _index_copied_axes(values: np.ndarray, mappings: list[AxisMapping]) -> np.ndarray:
    """Resample the axes that need no interpolation."""
    for mapping in mappings:
        if mapping.source_index is not None:
            values = values[(slice(None),) * mapping.source_axis + (mapping.source_index,)]
    return values


def _resample_oblique(device: torch.device, volume: Volume, target: Geometry, fill: float) -> Tensor:
    import torch

    result = torch.full(target.shape, fill, dtype=torch.float32, device=device)
    bbox = target.get_enclosing_bbox(volume.geometry)
    if is_bbox_empty(bbox):
        return result
    source = compute_antialiasing_geometry(volume.geometry, target)
    values = resample_to_tensor(device, volume, source)[None, None]

    # From target indices to grid_sample's coordinates, which range from -1 to 1 and list the last axis first.
    matrix = np.linalg.solve(source.affine, target.affine)[:3]
    matrix[:, 3] += 0.5
    matrix *= 2 / np.array(source.shape)[:, None]
    matrix[:, 3] -= 1
    columns = to_float_tensor(matrix[::-1].T, device)
    depth, height, width = (
        torch.arange(span.start, span.stop, device=device)[:, None] * columns[axis] for axis, span in enumerate(bbox)
    )
    plane = height[:, None] + width + columns[3]
    limit = 1 + 2 * GRID_TOLERANCE_VOXELS / torch.tensor(source.shape[::-1], device=device)
    slice_count = max(1, get_slab_voxels(device) // plane[..., 0].numel())
    for start in range(0, len(depth), slice_count):
        grid = (depth[start : start + slice_count, None, None] + plane)[:, None]
        batch = values.expand(len(grid), -1, -1, -1, -1)  # grid_sample parallelizes only over the batch
        slab = torch.nn.functional.grid_sample(batch, grid, padding_mode="border", align_corners=False)[:, 0]
        result[bbox][start : start + slice_count] = slab.masked_fill_((grid.abs() > limit).any(-1), fill)[:, 0]
    return result


def compute_antialiasing_geometry(source: Geometry, target: Geometry) -> Geometry:
    """Return the grid to which `source` is averaged first, because point samples of a much finer grid would alias."""
    footprint = np.linalg.norm(np.linalg.solve(source.affine, target.affine)[:3, :3], axis=1)
    if footprint.max() <= 1.5:
        return source
    shape = np.where(footprint > 1.5, np.ceil(source.shape / footprint), source.shape).astype(int)
    return make_centered_grid(source.center, source.affine[:3, :3] * source.shape / shape, shape)
