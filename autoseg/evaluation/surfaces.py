"""Surface voxels of flattened masks, and exact world-space distances between them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from autoseg.core import lazy_scipy
from autoseg.core.geometry import BoundingBox, Geometry, get_bbox_shape
from autoseg.core.segmentation import Crop

# Within this radius, a neighborhood search is faster than a KD-tree query.
_NEIGHBORHOOD_RADIUS_VOXELS = 5
_MAX_MARGIN_VOXELS = 16
_OFFSETS_PER_ITERATION = 16
_MIN_RESOLVED_FRACTION = 0.03  # of the remaining voxels, per iteration, for the neighborhood search to continue
_VOXELS_PER_TREE_QUERY = 100  # a distance transform processes this many in the time of one distant KD-tree query
_CHUNK_VOXELS = 1 << 18  # bounds the memory for noisy masks, in which most voxels are surface voxels


class FlatGrid:
    """A flattened bounding box, in which each neighbor of a voxel is at a constant index offset.

    The box has an empty margin, so offsets never wrap. Axes of size 1 are dropped, so a single slice is 2D.
    """

    def __init__(self, geometry: Geometry, bbox: BoundingBox) -> None:
        self.axes = [axis for axis in range(3) if geometry.shape[axis] > 1] or [0]
        self.basis = geometry.affine[:3, self.axes].T  # one world-space step in mm per axis
        self.spacing = geometry.spacing[self.axes]
        voxels_per_mm = np.linalg.norm(np.linalg.pinv(self.basis), axis=0)
        mean_spacing_mm = np.exp(np.log(self.spacing).mean())
        self._radius_mm = min(_NEIGHBORHOOD_RADIUS_VOXELS * mean_spacing_mm, _MAX_MARGIN_VOXELS / voxels_per_mm.max())
        self._margins = np.maximum(self._radius_mm * voxels_per_mm, 1).astype(int)
        margins = dict(zip(self.axes, self._margins.tolist(), strict=True))
        self._bbox = tuple(
            slice(span.start - margins.get(axis, 0), span.stop + margins.get(axis, 0)) for axis, span in enumerate(bbox)
        )
        self.shape = tuple(get_bbox_shape(self._bbox)[axis] for axis in self.axes)
        self.strides = np.cumprod((1, *self.shape[:0:-1]))[::-1]

    def flatten_mask(self, mask: Crop) -> np.ndarray:
        return mask.to_array(self._bbox).ravel()

    def unravel_indices(self, flat_indices: np.ndarray) -> np.ndarray:
        """Return array indices of shape (len(flat_indices), len(axes))."""
        return np.stack(np.unravel_index(flat_indices, self.shape), axis=1)

    @cached_property
    def neighborhood(self) -> tuple[np.ndarray, np.ndarray]:
        """The flat offsets of all voxels within the search radius, nearest first, and their distances in mm."""
        offsets = np.indices((2 * self._margins + 1).tolist()).reshape(len(self.axes), -1).T - self._margins
        distances_mm = np.linalg.norm(offsets @ self.basis, axis=1)
        order = np.argsort(distances_mm)[: np.count_nonzero(distances_mm < self._radius_mm)]
        return offsets[order] @ self.strides, distances_mm[order]


def extract_surface(mask: np.ndarray, strides: Iterable[int]) -> np.ndarray:
    """Return the voxels of `mask` that have a background face neighbor along an axis with one of `strides`."""
    interior = mask.copy()
    for stride in strides:
        interior[stride:] &= mask[:-stride]
        interior[:-stride] &= mask[stride:]
    return np.logical_xor(mask, interior, out=interior)


def compute_directed_distances(source: np.ndarray, target: np.ndarray, grid: FlatGrid) -> np.ndarray:
    """Return the distance in mm from each voxel of `source` to the nearest voxel of `target`, in arbitrary order."""
    distances, unresolved_chunks = zip(
        *(_search_neighborhood(chunk, target, grid) for chunk in _split_into_chunks(source)), strict=True
    )
    unresolved_count = sum(map(len, unresolved_chunks))
    if not unresolved_count:
        return np.concatenate(distances)
    directions = grid.basis / grid.spacing[:, None]
    is_orthogonal = np.allclose(directions @ directions.T, np.eye(len(directions)), atol=1e-5)
    if is_orthogonal and unresolved_count * _VOXELS_PER_TREE_QUERY > target.size:
        return np.concatenate([*distances, *_query_distance_transform(unresolved_chunks, target, grid)])
    return np.concatenate([*distances, *_query_kd_tree(unresolved_chunks, target, grid)])


def _split_into_chunks(mask: np.ndarray) -> list[np.ndarray]:
    flat_indices = np.flatnonzero(mask)
    return np.split(flat_indices, range(_CHUNK_VOXELS, len(flat_indices), _CHUNK_VOXELS))


def _search_neighborhood(flat_indices: np.ndarray, target: np.ndarray, grid: FlatGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances of the voxels that are near `target`, and the flat indices of the other voxels."""
    offsets, offset_distances = grid.neighborhood
    distances = []
    for start in range(0, len(offsets), _OFFSETS_PER_ITERATION):
        is_target = np.stack(
            [target.take(flat_indices + offset) for offset in offsets[start : start + _OFFSETS_PER_ITERATION]]
        )
        is_resolved = is_target.any(axis=0)
        distances.append(offset_distances[start + is_target[:, is_resolved].argmax(axis=0)])
        flat_indices = flat_indices[~is_resolved]
        if len(distances[-1]) <= _MIN_RESOLVED_FRACTION * len(flat_indices):
            break
    return np.concatenate(distances), flat_indices


def _query_kd_tree(chunks: Iterable[np.ndarray], target: np.ndarray, grid: FlatGrid) -> list[np.ndarray]:
    points = grid.unravel_indices(np.flatnonzero(target)) @ grid.basis
    tree = lazy_scipy.spatial.KDTree(points, leafsize=32, balanced_tree=False, compact_nodes=False)
    return [tree.query(grid.unravel_indices(chunk) @ grid.basis)[0] for chunk in chunks]


def _query_distance_transform(chunks: Iterable[np.ndarray], target: np.ndarray, grid: FlatGrid) -> list[np.ndarray]:
    nearest_indices = lazy_scipy.ndimage.distance_transform_edt(
        ~target.reshape(grid.shape), grid.spacing, return_distances=False, return_indices=True
    ).reshape(len(grid.shape), -1)
    return [
        np.linalg.norm((nearest_indices[:, chunk].T - grid.unravel_indices(chunk)) @ grid.basis, axis=1)
        for chunk in chunks
    ]
