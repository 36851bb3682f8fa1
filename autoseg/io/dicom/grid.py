"""Construction of a regular voxel grid from the image planes of a series."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autoseg.core import lazy_scipy
from autoseg.core.errors import InputError, check_voxel_count
from autoseg.core.geometry import Geometry, get_bbox_shape, is_bbox_empty
from autoseg.core.segmentation import Crop
from autoseg.io.dicom.files import FrameAttributes

# Some scanners round ImagePositionPatient to 0.1 mm.
POSITION_TOLERANCE_MM = 0.11
_MIN_SLICE_SPACING_MM = 0.01
# The grid of an irregularly spaced series is at most this many times finer than its minimum slice spacing.
_MAX_REFINEMENT_FACTOR = 4
_MIN_CONTOUR_SPACING_MM = 0.3  # closer contours are on one slice
_MAX_REFERENCE_IMAGE_COUNT = 3
_MAX_REFERENCE_IMAGE_COSINE = 0.87  # 30 degrees


@dataclass(frozen=True, eq=False)
class ImageSlice:
    """The image plane of a single-frame instance, or of one frame of a multi-frame instance."""

    path: Path
    frame_index: int | None  # None in a single-frame instance
    sop_instance_uid: str
    instance_number: int | None  # InStackPositionNumber in a multi-frame instance
    shape: tuple[int, int]
    position: np.ndarray  # ImagePositionPatient, in mm
    axes: np.ndarray  # shape (3, 2): the displacement in mm to the next row and to the next column
    is_derived: bool

    @classmethod
    def from_frame(cls, path: Path, frame: FrameAttributes, frame_index: int) -> ImageSlice:
        is_multiframe = len(frame.datasets) > 1
        instance_number = frame.get("InStackPositionNumber" if is_multiframe else "InstanceNumber")
        orientation = frame.get_floats("ImageOrientationPatient", 6)
        directions = orientation.reshape(2, 3)[::-1]
        spacing = frame.get_floats("PixelSpacing", 2)
        if spacing.min() <= 0:
            raise ValueError(f"PixelSpacing is {spacing.tolist()}, expected values > 0")
        if np.abs(directions @ directions.T - np.eye(2)).max() > 0.01:
            raise ValueError(f"ImageOrientationPatient is {orientation.tolist()}, expected orthonormal vectors")
        return cls(
            path,
            frame_index if is_multiframe else None,
            str(frame.get("SOPInstanceUID")),
            None if instance_number is None else int(instance_number),
            (int(frame.get("Rows")), int(frame.get("Columns"))),
            frame.get_floats("ImagePositionPatient", 3),
            directions.T * spacing,
            "DERIVED" in frame.get_code_strings("ImageType"),
        )

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.axes[:, 1], self.axes[:, 0])
        return normal / np.linalg.norm(normal)

    def has_same_pixel_grid(self, other: ImageSlice) -> bool:
        corner_error = np.abs(self.axes - other.axes) @ self.shape
        return self.shape == other.shape and corner_error.max() < POSITION_TOLERANCE_MM

    def __str__(self) -> str:
        return str(self.path) if self.frame_index is None else f"{self.path} (frame {self.frame_index + 1})"


@dataclass(frozen=True, eq=False)
class SeriesGrid(Geometry):
    """A grid with the axes slice, row and column. With irregular slice spacing it has planes between the slices."""

    series_uid: str
    slice_coordinates: np.ndarray  # the continuous index of each slice along axis 0

    @property
    def is_regular(self) -> bool:
        return len(self.slice_coordinates) == self.shape[0]

    def find_nearest_slices(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the index of the nearest slice for each continuous index along axis 0."""
        return np.searchsorted((self.slice_coordinates[1:] + self.slice_coordinates[:-1]) / 2, coordinates)

    def upsample_mask(self, mask: Crop) -> Crop:
        """Resample a mask with one plane per slice to this grid, by nearest neighbor."""
        if self.is_regular or is_bbox_empty(mask.bbox):
            return mask
        slice_indices = self.find_nearest_slices(np.arange(self.shape[0])) - mask.bbox[0].start
        plane_indices = np.flatnonzero((slice_indices >= 0) & (slice_indices < len(mask.array)))
        bbox = (slice(int(plane_indices[0]), int(plane_indices[-1]) + 1), *mask.bbox[1:])
        return Crop(bbox, mask.array[slice_indices[plane_indices]])

    def upsample_image(self, image: np.ndarray) -> np.ndarray:
        """Resample an image with one plane per slice to this grid, by linear interpolation."""
        if self.is_regular:
            return image
        planes = np.empty(self.shape, dtype=image.dtype)
        coordinates = np.interp(np.arange(len(planes)), self.slice_coordinates, np.arange(len(image)))
        for plane, coordinate in zip(planes, coordinates, strict=True):
            lower, upper = image[int(coordinate)], image[int(np.ceil(coordinate))]
            plane[:] = lower + (upper - lower) * float(coordinate % 1)
        return planes

    def get_mask_slices(self, mask: Crop) -> list[tuple[int, np.ndarray]]:
        """Return the index of each slice that intersects `mask`, with its 2D mask inside `mask.bbox`."""
        plane_indices = np.rint(self.slice_coordinates).astype(int) - mask.bbox[0].start
        return [
            (slice_index, mask.array[plane_index])
            for slice_index, plane_index in enumerate(plane_indices)
            if 0 <= plane_index < len(mask.array) and mask.array[plane_index].any()
        ]


def remove_reference_images(slices: list[ImageSlice]) -> list[ImageSlice]:
    """Remove the few images in another plane that scanners add to a stack to show the position of its slices."""
    axes = np.array([image_slice.axes.ravel() for image_slice in slices])
    stack_slice = slices[np.abs(axes - np.median(axes, axis=0)).sum(axis=1).argmin()]

    def is_reference_image(image_slice: ImageSlice) -> bool:
        if image_slice.has_same_pixel_grid(stack_slice):
            return False
        is_off_plane = abs(image_slice.normal @ stack_slice.normal) < _MAX_REFERENCE_IMAGE_COSINE
        return is_off_plane or (image_slice.is_derived and not stack_slice.is_derived)

    stack = [image_slice for image_slice in slices if not is_reference_image(image_slice)]
    return stack if len(slices) - len(stack) <= min(_MAX_REFERENCE_IMAGE_COUNT, len(stack) // 3) else slices


def sort_slices(slices: Sequence[ImageSlice]) -> list[ImageSlice]:
    """Sort `slices` by position along their common normal."""
    for image_slice in slices:
        if not image_slice.has_same_pixel_grid(slices[0]):
            raise InputError(
                f"{image_slice} and {slices[0]} belong to one series but differ in size, pixel spacing or "
                "orientation. Keep only the slices of one stack."
            )
    normal = slices[0].normal
    return sorted(slices, key=lambda image_slice: float(image_slice.position @ normal))


def compute_slice_offsets(slices: Sequence[ImageSlice]) -> np.ndarray:
    """Return the distance in mm of each slice from the first, along the normal."""
    return np.array([image_slice.position - slices[0].position for image_slice in slices]) @ slices[0].normal


def build_stack_geometry(slices: Sequence[ImageSlice], coordinates: np.ndarray, plane_step: np.ndarray) -> Geometry:
    """Return the grid on which the sorted `slices` have `coordinates` along axis 0.

    `plane_step` is the displacement in mm between planes; with gantry tilt it shears the grid.
    """
    first_slice = slices[0]
    shape = (round(coordinates[-1]) + 1, *first_slice.shape)
    check_voxel_count(shape, str(first_slice.path))
    for image_slice, coordinate in zip(slices, coordinates, strict=True):
        error_mm = np.linalg.norm(image_slice.position - first_slice.position - coordinate * plane_step)
        if error_mm > 2 * POSITION_TOLERANCE_MM:
            raise InputError(
                f"{image_slice} has an ImagePositionPatient {error_mm:.1f} mm off the grid of the other slices. "
                "Export the images again as one stack."
            )
    affine = np.vstack([np.column_stack([plane_step, first_slice.axes, first_slice.position]), [0, 0, 0, 1]])
    return Geometry(shape, affine)


def build_series_grid(slices: Sequence[ImageSlice], series_uid: str) -> SeriesGrid:
    """Return the coarsest grid with a plane through each of the sorted `slices`, or else the best approximation."""
    offsets = compute_slice_offsets(slices)
    spacings = np.diff(offsets)
    _check_slice_spacings(slices, spacings)
    max_interval_count = min(round(_MAX_REFINEMENT_FACTOR * offsets[-1] / spacings.min()), 16 * len(spacings))
    tolerance = min(POSITION_TOLERANCE_MM, spacings.min() / 5)

    def compute_residuals(interval_count: int) -> np.ndarray:
        plane_spacing = offsets[-1] / interval_count
        return np.abs(offsets - np.rint(offsets / plane_spacing) * plane_spacing)

    interval_count = min(
        range(len(spacings), max_interval_count + 1), key=lambda count: max(compute_residuals(count).max(), tolerance)
    )
    coordinates = offsets / offsets[-1] * interval_count
    coordinates = np.where(compute_residuals(interval_count) <= tolerance, np.rint(coordinates), coordinates)
    if np.diff(np.rint(coordinates)).min() < 1:
        raise InputError(
            f"{slices[0].path.parent} has slice spacings from {spacings.min():.2f} to {spacings.max():.1f} mm, "
            "too irregular for one grid. Export the complete series again."
        )
    geometry = build_stack_geometry(slices, coordinates, (slices[-1].position - slices[0].position) / interval_count)
    return SeriesGrid(geometry.shape, geometry.affine, series_uid, coordinates)


def estimate_series_grid(contours: Sequence[np.ndarray], series_uid: str, description: str) -> SeriesGrid:
    """Return a grid of 1 mm pixels with a slice through each of `contours`. `description` names them in errors."""
    contours = contours or [np.zeros((1, 3))]
    area_vectors = [_compute_area_vector(points) for points in contours]
    # The rows are orthonormal, and the first is the normal of the largest contour.
    basis = np.linalg.svd(max(area_vectors, key=np.linalg.norm)[None])[2]
    offsets = np.sort([points.mean(axis=0) @ basis[0] for points in contours])
    offsets = offsets[np.diff(offsets, prepend=-np.inf) > _MIN_CONTOUR_SPACING_MM]
    intervals = np.sort(np.diff(offsets)) if len(offsets) > 1 else np.ones(1)
    plane_spacing, slice_spacing = intervals[0], intervals[(len(intervals) - 1) // 2]
    slice_indices = np.cumsum([0, *np.maximum(np.rint(np.diff(offsets) / slice_spacing), 1)])
    coordinates = (np.interp(np.arange(slice_indices[-1] + 1), slice_indices, offsets) - offsets[0]) / plane_spacing
    points = np.vstack(contours) @ basis[1:].T
    # The half pixel keeps voxel centers off contours at whole millimeters, where both sides would count as inside.
    origin = np.array([offsets[0], *(points.min(axis=0) - 0.5)])
    shape = (round(coordinates[-1]) + 1, *np.ceil(np.ptp(points, axis=0) + 2).astype(int).tolist())
    check_voxel_count(shape, description)
    affine = np.vstack([np.column_stack([basis.T * [plane_spacing, 1, 1], origin @ basis]), [0, 0, 0, 1]])
    return SeriesGrid(shape, affine, series_uid, coordinates)


def _compute_area_vector(points: np.ndarray) -> np.ndarray:
    """Return the polygon's normal, with a length of twice its area."""
    # The annotations matter: mypy takes minutes to resolve NumPy's overloads if these calls are nested.
    radii: np.ndarray = points - points[0]
    previous_radii: np.ndarray = np.roll(radii, 1, axis=0)
    products: np.ndarray = np.cross(radii, previous_radii)
    return products.sum(axis=0)


def _check_slice_spacings(slices: Sequence[ImageSlice], spacings: np.ndarray) -> None:
    for index in np.flatnonzero(spacings < _MIN_SLICE_SPACING_MM).tolist():
        raise InputError(
            f"{slices[index]} and {slices[index + 1]} are slices of one series at the same position. "
            "Remove the duplicate; of several phases or echoes, keep one."
        )
    # An intentional change of spacing persists for several slices and leaves InstanceNumber consecutive.
    numbers = [np.nan if image_slice.instance_number is None else image_slice.instance_number for image_slice in slices]
    increments = np.abs(np.diff(numbers))
    has_numbering_gap = (increments > increments.min()) & (spacings > 1.5 * spacings.min())
    padded_spacings = np.pad(spacings, 1, mode="reflect")
    neighbor_spacings: np.ndarray = np.maximum(padded_spacings[:-2], padded_spacings[2:])
    is_outlier = spacings > 1.8 * neighbor_spacings
    for index in np.flatnonzero(has_numbering_gap | is_outlier).tolist():
        raise InputError(
            f"A slice is missing between {slices[index]} and {slices[index + 1]}: their spacing is "
            f"{spacings[index]:.2f} mm, and the minimum is {spacings.min():.2f} mm. Export the complete series again."
        )


def transform_geometry(geometry: Geometry, matrix: np.ndarray) -> Geometry:
    """Apply a 4 x 4 world transform. The identity returns `geometry` itself, which preserves a `SeriesGrid`."""
    return geometry if np.array_equal(matrix, np.eye(4)) else Geometry(geometry.shape, matrix @ geometry.affine)


def resample_mask_nearest(mask: Crop, source: Geometry, target: Geometry) -> Crop:
    if is_bbox_empty(mask.bbox) or source.is_same_grid(target):
        return mask
    source = source.crop(mask.bbox)
    bbox = target.get_enclosing_bbox(source)
    if is_bbox_empty(bbox):
        return Crop.make_empty()
    matrix = np.linalg.inv(source.affine) @ target.crop(bbox).affine
    shape = get_bbox_shape(bbox)
    array = lazy_scipy.ndimage.affine_transform(mask.array, matrix, output_shape=shape, order=0, mode="grid-constant")
    return Crop.from_array(array, bbox)
