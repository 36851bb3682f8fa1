"""Selection of the slices to display, and their mapping to display coordinates.

Views use the native slices, so contours are never resampled. The orientation is radiological: viewed from inferior,
anterior and left.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.core import lazy_scipy
from autoseg.core.geometry import (
    BoundingBox,
    Geometry,
    Volume,
    get_bbox_shape,
    intersect_bboxes,
    is_bbox_empty,
    merge_bboxes,
)
from autoseg.core.segmentation import Crop

# By anatomical normal axis: the plane's name, its horizontal and vertical axes, and the sign of the downward direction.
_PLANES = (("Axial", 2, 1, 1), ("Coronal", 2, 0, -1), ("Sagittal", 1, 0, -1))
_ORIENTATION_LETTERS = ("RL", "AP", "IS")  # the negative and positive direction of each LPS axis
_MIN_OBLIQUE_COMPONENT = 0.35  # a direction that is tilted by over 20 degrees gets a second letter
_FIELD_OF_VIEW_FACTOR = 1.3  # relative to the extent of the displayed structures
_MIN_FIELD_OF_VIEW_MM = 100.0


@dataclass(frozen=True, eq=False)
class SliceView:
    """A slice, cropped to a square field of view. Display coordinates are in mm, with x rightward and y downward."""

    name: str
    geometry: Geometry
    slice_axis: int
    bbox: BoundingBox
    display_basis: np.ndarray  # shape (2, 3): the world directions of x and y
    center: np.ndarray
    field_of_view_mm: float

    @property
    def display_affine(self) -> np.ndarray:
        """The affine from (column, row) in this view's arrays to display coordinates."""
        row_axis, column_axis = (axis for axis in range(3) if axis != self.slice_axis)
        projection = self.display_basis @ self.geometry.crop(self.bbox).affine[:3]
        return np.vstack([projection[:, [column_axis, row_axis, 3]], [0, 0, 1]])

    @property
    def orientation_labels(self) -> dict[str, str]:
        """The anatomical direction at each edge of the view."""
        right, down = self.display_basis
        directions = {"left": -right, "right": right, "top": -down, "bottom": down}
        return {edge: _format_direction(direction) for edge, direction in directions.items()}

    def extract_mask(self, mask: Crop) -> np.ndarray | None:
        """Return the 2D mask, or None if it is empty in this view."""
        if is_bbox_empty(intersect_bboxes(mask.bbox, self.bbox)):
            return None
        array = mask.to_array(self.bbox).squeeze(self.slice_axis)
        return array if array.any() else None

    def count_pixels(self, mask: Crop) -> int:
        array = self.extract_mask(mask)
        return 0 if array is None else int(array.sum())

    def sample_image(self, image: Volume) -> np.ndarray:
        """Return the 2D intensities of an image on any grid, with NaN outside its field of view."""
        if image.geometry.is_same_grid(self.geometry):
            return image.array[self.bbox].squeeze(self.slice_axis).astype(np.float32)
        indices = np.moveaxis(np.indices(get_bbox_shape(self.bbox)), 0, -1).squeeze(self.slice_axis)
        coordinates = image.geometry.to_index(self.geometry.crop(self.bbox).to_world(indices))
        values = lazy_scipy.ndimage.map_coordinates(
            image.array, np.moveaxis(coordinates, -1, 0), np.float32, order=1, mode="nearest"
        )
        is_inside = ((coordinates >= -0.5) & (coordinates <= np.array(image.array.shape) - 0.5)).all(axis=-1)
        return np.where(is_inside, values, np.nan)


def is_raster_geometry(geometry: Geometry) -> bool:
    """Return whether this is the default geometry of a raster image, which has no orientation or physical scale."""
    return geometry.shape[0] == 1 and geometry.is_same_grid(Geometry.from_spacing(geometry.shape))


def select_slice_views(
    geometry: Geometry, visible_masks: Sequence[Crop], target_masks: Sequence[Crop]
) -> list[SliceView]:
    """Return equally sized views around `visible_masks`, each of the slice that best covers `target_masks`."""
    axes, flips = geometry.get_anatomical_axes()
    directions = geometry.directions[:, axes] * np.where(flips, -1, 1)
    visible_bbox = merge_bboxes(*(mask.bbox for mask in visible_masks))
    visible_region = geometry if is_bbox_empty(visible_bbox) else geometry.crop(visible_bbox)
    bases = {}
    for plane in [plane for plane in range(3) if geometry.shape[axes[plane]] == 1][:1] or range(3):
        _, horizontal_axis, vertical_axis, sign = _PLANES[plane]
        bases[plane] = _orthogonalize_basis(directions[:, horizontal_axis], directions[:, vertical_axis] * sign)
    field_of_view_mm = min(
        max(_FIELD_OF_VIEW_FACTOR * _compute_max_extent(visible_region, bases.values()), _MIN_FIELD_OF_VIEW_MM),
        _compute_max_extent(geometry, bases.values()),
    )
    views = []
    for plane, basis in bases.items():
        axis = axes[plane]
        index = _select_slice_index(target_masks, axis, geometry.shape[axis], flips[plane])
        slice_bbox = (*geometry.bbox[:axis], slice(index, index + 1), *geometry.bbox[axis + 1 :])
        slice_geometry = geometry.crop(slice_bbox)
        slice_center = basis @ slice_geometry.center
        max_shift = np.maximum(np.ptp(slice_geometry.get_corners() @ basis.T, axis=0) - field_of_view_mm, 0) / 2
        center = (basis @ visible_region.center).clip(slice_center - max_shift, slice_center + max_shift)
        bbox = _compute_view_bbox(geometry, slice_bbox, axis, basis, center, field_of_view_mm)
        views.append(SliceView(_PLANES[plane][0], geometry, axis, bbox, basis, center, field_of_view_mm))
    return views


def _orthogonalize_basis(right: np.ndarray, down: np.ndarray) -> np.ndarray:
    """With gantry tilt, the axes of a slice are not orthogonal."""
    down = down - (down @ right) * right
    return np.array([right, down / np.linalg.norm(down)])


def _compute_max_extent(geometry: Geometry, bases: Iterable[np.ndarray]) -> float:
    return max(float(np.ptp(geometry.get_corners() @ basis.T, axis=0).max()) for basis in bases)


def _select_slice_index(target_masks: Sequence[Crop], axis: int, slice_count: int, is_flipped: bool) -> int:
    """Masks have equal weight. The square root prefers parts of several masks to the maximum area of one."""
    coverage = np.zeros(slice_count)
    in_plane_axes = tuple(other_axis for other_axis in range(3) if other_axis != axis)
    for mask in target_masks:
        if mask.voxel_count:
            areas = np.count_nonzero(mask.array, axis=in_plane_axes)
            coverage[mask.bbox[axis]] += np.sqrt(areas / areas.max())
    best_indices = np.flatnonzero(coverage >= coverage.max() - 1e-9)[:: -1 if is_flipped else 1]
    return int(best_indices[len(best_indices) // 2])


def _compute_view_bbox(
    geometry: Geometry,
    slice_bbox: BoundingBox,
    slice_axis: int,
    basis: np.ndarray,
    center: np.ndarray,
    field_of_view_mm: float,
) -> BoundingBox:
    """Include a margin of 2 voxels, so that no contour closes at the edge of the view."""
    projection = basis @ geometry.crop(slice_bbox).affine[:3]
    in_plane_axes = [axis for axis in range(3) if axis != slice_axis]
    corners = center + field_of_view_mm / 2 * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]]) - projection[:, 3]
    bbox = list(slice_bbox)
    for axis, indices in zip(in_plane_axes, np.linalg.solve(projection[:, in_plane_axes], corners.T), strict=True):
        bbox[axis] = slice(int(np.floor(indices.min())) - 2, int(np.ceil(indices.max())) + 3)
    return intersect_bboxes(tuple(bbox), slice_bbox)


def _format_direction(direction: np.ndarray) -> str:
    return "".join(
        _ORIENTATION_LETTERS[axis][int(direction[axis] > 0)]
        for axis in np.argsort(-np.abs(direction), kind="stable")
        if abs(direction[axis]) > _MIN_OBLIQUE_COMPONENT
    )
