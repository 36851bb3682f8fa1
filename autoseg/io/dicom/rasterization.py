"""Conversion of closed (row, column) polygons to masks. Points are array indices, so voxel centers are integers."""

from collections.abc import Sequence

import numpy as np

from autoseg.core.geometry import Shape, get_bbox_shape, get_relative_bbox, is_bbox_empty, merge_bboxes
from autoseg.core.segmentation import Crop

# A polygon whose vertices are all this close to voxel centers was traced through them, and rounded in the file.
_SNAP_TOLERANCE_VOXELS = 0.06
_ON_EDGE_TOLERANCE_VOXELS = 1e-5
# The relative difference in area below which two polygons with the same voxels are duplicates.
_DUPLICATE_AREA_TOLERANCE = 1e-3


def rasterize_contours(
    polygons: Sequence[np.ndarray], plane_indices: np.ndarray, shape: Shape, is_xor: bool = False
) -> Crop:
    """Return the voxels whose center is inside or on the polygons of its plane.

    A nested polygon is a hole. Duplicated and partly overlapping polygons are united, or cancel if `is_xor`.
    """
    if not polygons:
        return Crop.make_empty()
    polygons = [_snap_to_centers(polygon) for polygon in polygons]
    boundary = _find_boundary_voxels(polygons, plane_indices, shape)
    # The polygons whose bounding box overlaps no other are filled in one pass.
    is_isolated = np.ones(len(polygons), dtype=bool)
    crops = [boundary]
    if not is_xor:
        bounds = np.array([(polygon.min(axis=0), polygon.max(axis=0)) for polygon in polygons])
        for plane_index in np.flatnonzero(np.bincount(plane_indices) > 1).tolist():
            indices = np.flatnonzero(plane_indices == plane_index)
            starts_before_end = (bounds[indices, None, 0] <= bounds[indices, 1]).all(axis=2)
            indices = indices[(starts_before_end & starts_before_end.T).sum(axis=1) > 1]
            is_isolated[indices] = False
            crops += _fill_nested([polygons[index] for index in indices], plane_index, shape)
    isolated_polygons = [polygons[index] for index in np.flatnonzero(is_isolated)]
    crops.append(_fill_even_odd(isolated_polygons, plane_indices[is_isolated], shape))
    return unite_masks(crops)


def unite_masks(masks: Sequence[Crop]) -> Crop:
    """Return the union of `masks`, with one allocation however many there are."""
    masks = [mask for mask in masks if mask.array.size]
    if len(masks) <= 1:
        return masks[0] if masks else Crop.make_empty()
    bbox = merge_bboxes(*(mask.bbox for mask in masks))
    array = np.zeros(get_bbox_shape(bbox), dtype=bool)
    for mask in masks:
        array[get_relative_bbox(mask.bbox, bbox)] |= mask.array
    return Crop(bbox, array)


def _snap_to_centers(polygon: np.ndarray) -> np.ndarray:
    centers = np.rint(polygon)
    errors = np.abs(polygon - centers)
    if errors.max() < _SNAP_TOLERANCE_VOXELS:
        return centers
    return np.where(errors < _ON_EDGE_TOLERANCE_VOXELS, centers, polygon)


def _fill_nested(polygons: Sequence[np.ndarray], plane_index: int, shape: Shape) -> list[Crop]:
    """Return the region of each outermost polygon of one plane: its interior minus the regions nested in it."""
    areas = [
        abs(np.sum(rows * np.roll(columns, 1) - columns * np.roll(rows, 1)))
        for rows, columns in map(np.transpose, polygons)
    ]
    interiors: list[tuple[float, Crop]] = []
    regions: list[Crop] = []
    nested_indices: list[set[int]] = []
    for polygon_index in np.argsort(areas):
        area, interior = areas[polygon_index], _fill_even_odd([polygons[polygon_index]], np.array([plane_index]), shape)
        if not interior.array.size:
            continue
        inner_indices = {index for index, (_, other) in enumerate(interiors) if _contains(interior, other)}
        if any(interiors[index][0] >= area * (1 - _DUPLICATE_AREA_TOLERANCE) for index in inner_indices):
            continue
        child_indices = inner_indices.difference(*(nested_indices[index] for index in inner_indices))
        regions.append(interior - unite_masks([regions[index] for index in child_indices]))
        interiors.append((area, interior))
        nested_indices.append(inner_indices)
    return [regions[index] for index in set(range(len(regions))).difference(*nested_indices)]


def _contains(outer: Crop, inner: Crop) -> bool:
    ranges = zip(outer.bbox, inner.bbox, strict=True)
    if any(
        inner_range.start < outer_range.start or inner_range.stop > outer_range.stop
        for outer_range, inner_range in ranges
    ):
        return False
    return bool(outer.array[get_relative_bbox(inner.bbox, outer.bbox)][inner.array].all())


def _get_edges(polygons: Sequence[np.ndarray], plane_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the start point, the end point and the plane index of each edge. No edge ends above its start."""
    vertex_counts = np.array([len(polygon) for polygon in polygons])
    starts = np.concatenate(polygons)
    ends = np.roll(starts, -1, axis=0)
    ends[vertex_counts.cumsum() - 1] = starts[vertex_counts.cumsum() - vertex_counts]
    # Both edges of a keyhole must cross a row at exactly the same column, so all edges get the same direction.
    is_reversed = starts[:, :1] > ends[:, :1]
    return (
        np.where(is_reversed, ends, starts),
        np.where(is_reversed, starts, ends),
        np.repeat(plane_indices, vertex_counts),
    )


def _expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the range and the value, for every integer in every half-open range."""
    counts = np.maximum(stops - starts, 0)
    range_indices = np.repeat(np.arange(len(starts)), counts)
    return range_indices, np.arange(len(range_indices)) + (starts - counts.cumsum() + counts)[range_indices]


def _find_boundary_voxels(polygons: Sequence[np.ndarray], plane_indices: np.ndarray, shape: Shape) -> Crop:
    """Return the voxels whose center is on an edge, by stepping along each edge's longer axis."""
    starts, ends, edge_planes = _get_edges(polygons, plane_indices)
    directions, all_edges = ends - starts, np.arange(len(starts))
    axes = np.abs(directions).argmax(axis=1)
    first, last = starts[all_edges, axes], ends[all_edges, axes]
    limits = (np.ceil(np.minimum(first, last)), np.floor(np.maximum(first, last)) + 1)
    edge_indices, steps = _expand_ranges(*(np.clip(limit, 0, max(shape[1:])).astype(int) for limit in limits))
    fractions = (steps - first[edge_indices]) / np.where(first == last, 1, last - first)[edge_indices]
    points = starts[edge_indices] + fractions[:, None] * directions[edge_indices]
    centers = np.rint(points)
    is_center = ((np.abs(points - centers) < _ON_EDGE_TOLERANCE_VOXELS) & (centers >= 0) & (centers < shape[1:])).all(
        axis=1
    )
    if not is_center.any():
        return Crop.make_empty()
    indices = np.column_stack([edge_planes[edge_indices][is_center], centers[is_center]]).astype(int)
    lower, upper = indices.min(axis=0), indices.max(axis=0) + 1
    array = np.zeros(upper - lower, dtype=bool)
    array[tuple((indices - lower).T)] = True
    return Crop(tuple(map(slice, lower.tolist(), upper.tolist(), strict=True)), array)


def _fill_even_odd(polygons: Sequence[np.ndarray], plane_indices: np.ndarray, shape: Shape) -> Crop:
    """Scanline-fill (row, column) `polygons`, each on its plane, by the even-odd rule at the voxel centers."""
    if not polygons:
        return Crop.make_empty()
    starts, ends, edge_planes = _get_edges(polygons, plane_indices)
    start_rows, stop_rows = (np.clip(np.ceil(points[:, 0]), 0, shape[1]).astype(int) for points in (starts, ends))
    edge_indices, rows = _expand_ranges(start_rows, stop_rows)
    if not edge_indices.size:
        return Crop.make_empty()
    starts, directions = starts[edge_indices], (ends - starts)[edge_indices]
    columns = np.ceil(starts[:, 1] + (rows - starts[:, 0]) / directions[:, 0] * directions[:, 1])
    planes = edge_planes[edge_indices]
    crossings = np.array([planes, rows, np.clip(columns, 0, shape[2])], dtype=int)
    lower, upper = crossings.min(axis=1), crossings.max(axis=1) + np.array([1, 1, 0])
    bbox = tuple(slice(int(start), int(stop)) for start, stop in zip(lower, upper, strict=True))
    if is_bbox_empty(bbox):
        return Crop.make_empty()
    # Each row has an even number of crossings, so runs in the flattened array alternate between outside and inside.
    depth, height, width = get_bbox_shape(bbox)
    flat_crossings = np.sort(np.array([height * width, width, 1]) @ (crossings - lower[:, None]))
    run_lengths = np.diff(flat_crossings, prepend=0, append=depth * height * width)
    mask = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(depth, height, width)
    return Crop.from_array(mask, bbox)
