"""Voxel grids in LPS world coordinates (mm), bounding boxes, and volumes."""

import itertools
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, int, int]
BoundingBox = tuple[slice, ...]

# Headers store single precision, so grids that differ by less than this are treated as equal.
GRID_TOLERANCE_VOXELS = 2e-3
FLIP_RAS_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
AXIS_NAMES = ("superior-inferior", "anterior-posterior", "left-right")
LEFT_RIGHT_AXIS = 2
EDGE_NAMES = (("inferior", "superior"), ("anterior", "posterior"), ("right", "left"))

# Rows: superior, posterior, left. A small rotation breaks ties, so that a scan tilted by exactly
# 45 degrees gets the same axes in every storage order.
_ANATOMICAL_DIRECTIONS = np.array([[7e-4, -3e-4, 1.0], [-11e-4, 1.0, 3e-4], [1.0, 11e-4, -7e-4]])


@dataclass(frozen=True, eq=False)
class Geometry:
    """A voxel grid. A 2D image has one slice.

    Attributes:
        shape: The array shape.
        affine: Shape (4, 4). `affine @ (i, j, k, 1)` is the center of `array[i, j, k]` in LPS millimeters.
    """

    shape: Shape
    affine: np.ndarray

    def __post_init__(self) -> None:
        affine = np.array(self.affine, dtype=np.float64)
        affine.setflags(write=False)
        object.__setattr__(self, "affine", affine)
        object.__setattr__(self, "shape", tuple(int(size) for size in self.shape))

    @classmethod
    def from_spacing(cls, shape: Shape, spacing: tuple[float, float, float] = (1.0, 1.0, 1.0)) -> Geometry:
        """Return an axial grid, whose array axes point superior, posterior and left."""
        affine = np.eye(4)
        affine[:3, :3] = np.diag(spacing)[::-1]
        return cls(shape, affine)

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def directions(self) -> np.ndarray:
        """One unit column vector per array axis."""
        return self.affine[:3, :3] / self.spacing

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def bbox(self) -> BoundingBox:
        return tuple(slice(0, size) for size in self.shape)

    @property
    def center(self) -> np.ndarray:
        return self.to_world((np.array(self.shape) - 1) / 2)

    def to_world(self, indices: np.ndarray) -> np.ndarray:
        return indices @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_index(self, points: np.ndarray) -> np.ndarray:
        return (points - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def get_corners(self) -> np.ndarray:
        """Return the world coordinates of the outer corners, with shape (8, 3)."""
        return self.to_world(np.array(list(itertools.product(*((-0.5, size - 0.5) for size in self.shape)))))

    def is_same_grid(self, other: Geometry) -> bool:
        if self.shape != other.shape:
            return False
        offsets = self.to_index(other.get_corners()) - self.to_index(self.get_corners())
        return bool(np.abs(offsets).max() < GRID_TOLERANCE_VOXELS)

    def crop(self, bbox: BoundingBox) -> Geometry:
        affine = self.affine.copy()
        affine[:3, 3] = self.to_world(np.array([interval.start for interval in bbox]))
        return Geometry(get_bbox_shape(bbox), affine)

    def get_enclosing_bbox(self, other: Geometry) -> BoundingBox:
        """Return the bounding box of this grid's voxels that intersect `other`. It is empty for disjoint grids."""
        corners = self.to_index(other.get_corners()) + 0.5
        starts = np.clip(np.floor(corners.min(axis=0) + GRID_TOLERANCE_VOXELS), 0, self.shape)
        stops = np.clip(np.ceil(corners.max(axis=0) - GRID_TOLERANCE_VOXELS), starts, self.shape)
        return tuple(slice(int(start), int(stop)) for start, stop in zip(starts, stops, strict=True))

    def compute_overlap_fraction(self, other: Geometry) -> float:
        """Estimate the fraction of the smaller field of view that lies inside the larger."""
        smaller, larger = sorted((self, other), key=lambda geometry: geometry.voxel_ml * np.prod(geometry.shape))
        fractions = (np.indices((12, 12, 12)).reshape(3, -1).T + 0.5) / 12
        indices = larger.to_index(smaller.to_world(fractions * smaller.shape - 0.5)) + 0.5
        return float(((indices >= 0) & (indices <= larger.shape)).all(axis=1).mean())

    def get_anatomical_axes(self) -> tuple[list[int], list[bool]]:
        """Return the array axes closest to superior, posterior and left, and whether each must be flipped."""
        cosines = _ANATOMICAL_DIRECTIONS @ self.directions
        axes = max(itertools.permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum())
        return list(axes), [bool(cosines[row, axis] < 0) for row, axis in enumerate(axes)]

    def find_touched_edges(self, bbox: BoundingBox) -> list[str]:
        """Return the names of the grid's faces that `bbox` reaches, except along an axis of one voxel."""
        return [
            name
            for axis, is_flipped, names in zip(*self.get_anatomical_axes(), EDGE_NAMES, strict=True)
            for name, is_touched in zip(
                names[::-1] if is_flipped else names,
                (bbox[axis].start <= 0, bbox[axis].stop >= self.shape[axis]),
                strict=True,
            )
            if is_touched and self.shape[axis] > 1 and not is_bbox_empty(bbox)
        ]

    def reorder_axes(self, axes: list[int], flips: list[bool]) -> Geometry:
        """Return the grid after `array.transpose(axes)` and a flip of each new axis that `flips` marks."""
        affine = self.affine[:, [*axes, 3]]
        shape = [self.shape[axis] for axis in axes]
        for axis in np.flatnonzero(flips):
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return Geometry((shape[0], shape[1], shape[2]), affine)

    def to_anatomical(self) -> Geometry:
        """Return the same voxels in a canonical axis order, independent of the storage order."""
        return self.reorder_axes(*self.get_anatomical_axes())


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3D image.

    Attributes:
        array: One value per voxel, with shape `geometry.shape`.
        geometry: The voxel grid.
    """

    array: np.ndarray
    geometry: Geometry

    def __post_init__(self) -> None:
        if self.array.shape != self.geometry.shape:
            raise ValueError(f"array.shape {self.array.shape} differs from geometry.shape {self.geometry.shape}.")

    def sample_nearest(self, points: np.ndarray) -> np.ndarray:
        """Return the nearest voxel's value for each row of `points`, in LPS millimeters, that is inside the grid."""
        indices = self.geometry.to_index(points).round().astype(int)
        return self.array[*indices[((indices >= 0) & (indices < self.array.shape)).all(axis=1)].T]

    def to_anatomical(self) -> Volume:
        """Return a view whose axes point superior, posterior and left."""
        axes, flips = self.geometry.get_anatomical_axes()
        array = np.flip(self.array.transpose(axes), tuple(np.flatnonzero(flips).tolist()))
        return Volume(array, self.geometry.reorder_axes(axes, flips))


def make_centered_grid(center: np.ndarray, steps: np.ndarray, shape: np.ndarray) -> Geometry:
    """Return the grid centered on the world position `center`. `steps` has one column vector (mm) per array axis."""
    affine = np.eye(4)
    affine[:3, :3] = steps
    affine[:3, 3] = center - steps @ ((shape - 1) / 2)
    return Geometry((shape[0], shape[1], shape[2]), affine)


def get_bbox_shape(bbox: BoundingBox) -> Shape:
    depth, height, width = (interval.stop - interval.start for interval in bbox)
    return depth, height, width


def is_bbox_empty(bbox: BoundingBox) -> bool:
    return 0 in get_bbox_shape(bbox)


def intersect_bboxes(first: BoundingBox, second: BoundingBox) -> BoundingBox:
    intervals = []
    for first_interval, second_interval in zip(first, second, strict=True):
        start = max(first_interval.start, second_interval.start)
        intervals.append(slice(start, max(start, min(first_interval.stop, second_interval.stop))))
    return tuple(intervals)


def merge_bboxes(*bboxes: BoundingBox) -> BoundingBox:
    """Return the smallest bounding box that contains all non-empty `bboxes`."""
    nonempty_bboxes = [bbox for bbox in bboxes if not is_bbox_empty(bbox)] or [(slice(0, 0),) * 3]
    return tuple(
        slice(min(interval.start for interval in intervals), max(interval.stop for interval in intervals))
        for intervals in zip(*nonempty_bboxes, strict=True)
    )


def get_relative_bbox(bbox: BoundingBox, outer: BoundingBox) -> BoundingBox:
    """Return `bbox` as an index into an array that covers only `outer`."""
    return tuple(
        slice(interval.start - outer_interval.start, interval.stop - outer_interval.start)
        for interval, outer_interval in zip(bbox, outer, strict=True)
    )


def pad_bbox(bbox: BoundingBox, margin: int) -> BoundingBox:
    return tuple(slice(interval.start - margin, interval.stop + margin) for interval in bbox)
