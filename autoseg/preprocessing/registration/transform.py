"""The transform from the reference's world coordinates to a moving channel's, and resampling through it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from autoseg.core.geometry import GRID_TOLERANCE_VOXELS, Geometry, Volume
from autoseg.preprocessing.resampling.images import compute_antialiasing_geometry, resample_volume

_VOXELS_PER_SLAB = 2**20


@dataclass(frozen=True, eq=False)
class SpatialTransform:
    """An optional displacement field followed by a 4 x 4 matrix, both in LPS millimeters."""

    matrix: np.ndarray
    field: np.ndarray | None = None  # (3, *geometry.shape); extrapolated with its border values
    geometry: Geometry | None = None  # of `field`

    def __call__(self, points: np.ndarray) -> np.ndarray:
        if self.field is not None and self.geometry is not None:
            points = points + _interpolate_points(self.field, self.geometry.to_index(points))
        return points @ self.matrix[:3, :3].T + self.matrix[:3, 3]

    def compose_deformation(self, deformation: SpatialTransform) -> SpatialTransform:
        """Return the transform that applies `deformation`, whose matrix must be the identity, and then this one."""
        geometry = deformation.geometry
        if geometry is None:
            return self
        points = geometry.to_world(np.indices(geometry.shape).reshape(3, -1).T)
        field = SpatialTransform(np.eye(4), self.field, self.geometry)(deformation(points)) - points
        return SpatialTransform(self.matrix, field.T.reshape(3, *geometry.shape).astype(np.float32), geometry)

    def compute_min_jacobian(self) -> float:
        """Return the minimum Jacobian determinant of the deformation. It folds if this is zero or negative."""
        if self.field is None or self.geometry is None:
            return 1.0
        gradient_per_voxel = np.stack(np.gradient(self.field, axis=(1, 2, 3)), axis=-1)
        gradient_per_mm = np.moveaxis(gradient_per_voxel, 0, -2) @ np.linalg.inv(self.geometry.affine[:3, :3])
        return float(np.linalg.det(np.eye(3) + gradient_per_mm).min())

    def map_geometry_to_reference(self, geometry: Geometry) -> Geometry:
        """Apply the inverse of `matrix` to a moving channel's geometry."""
        return Geometry(geometry.shape, np.linalg.solve(self.matrix, geometry.affine))

    def resample_volume(self, volume: Volume, target: Geometry) -> np.ndarray:
        """Resample a moving channel to `target`, a grid in the reference's world, with NaN outside its view."""
        volume = Volume(volume.array, self.map_geometry_to_reference(volume.geometry))
        if self.field is None:
            return resample_volume(volume, target, fill=np.nan)
        source = compute_antialiasing_geometry(volume.geometry, target)
        shape = np.array(source.shape)
        values = resample_volume(volume, source)[None]
        deformation = SpatialTransform(np.eye(4), self.field, self.geometry)
        result = np.empty(target.shape, dtype=np.float32)
        slice_count = max(1, _VOXELS_PER_SLAB // result[0].size)
        for start in range(0, len(result), slice_count):
            slab = result[start : start + slice_count]
            target_indices = np.indices(slab.shape).reshape(3, -1).T + np.array([start, 0, 0])
            indices = source.to_index(deformation(target.to_world(target_indices)))
            is_outside = (np.abs(indices - (shape - 1) / 2) > shape / 2 + GRID_TOLERANCE_VOXELS).any(axis=1)
            slab[:] = np.where(is_outside, np.nan, _interpolate_points(values, indices)[:, 0]).reshape(slab.shape)
        return result


@dataclass(frozen=True, eq=False)
class RegistrationResult:
    transform: SpatialTransform | None  # None after a failure: the channels are then aligned by their headers
    failure: str = ""  # the cause, as a clause that completes "could not be registered: "
    mean_displacement_mm: float = 0.0  # within the body


type Registrations = Mapping[str, RegistrationResult]  # by channel name


def _interpolate_points(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Interpolate `values` (channels, depth, height, width) at `indices` (points, 3) into (points, channels)."""
    import torch

    grid = torch.from_numpy(((2 * indices + 1) / values.shape[1:] - 1)[:, ::-1].astype(np.float32))
    samples = torch.nn.functional.grid_sample(
        torch.from_numpy(values)[None], grid[None, None, None], padding_mode="border", align_corners=False
    )
    return samples[0, :, 0, 0].numpy().T
