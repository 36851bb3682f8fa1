"""Rules for the geometry: axis order, target spacing, patch shape and network topology."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.rules.components import compute_lesion_thickness_mm, is_multifocal
from autoseg.preprocessing.preprocessor import ANISOTROPY_THRESHOLD, get_slice_first_axes
from autoseg.schemas.network import LevelConfig, NetworkConfig, Size3D
from autoseg.schemas.preprocessing import GridConfig

# Images within this factor of the target spacing are not resampled: resampling blurs, and zoom augmentation covers it.
SPACING_TOLERANCE = 1.25
_MAX_FEATURE_COUNT = 320
_MIN_FEATURE_MAP_SIZE = 4
# A fourth downsampling is added if it leaves at least 5 voxels along the longest axis.
_MIN_PATCH_WIDTH_FOR_FOUR_DOWNSAMPLINGS = 5 * 2**4


@dataclass(frozen=True, eq=False)
class DatasetGeometry:
    """The dataset's spatial statistics, with the last array axis in the network's axis order."""

    axes: list[int]  # the anatomical axis of each network axis
    slice_axis_first: bool  # the slice axis differs between cases, and each case's is moved to the front
    spacings: np.ndarray  # (case, 3), in mm
    shapes: np.ndarray  # (case, 3)
    mean_thicknesses_mm: np.ndarray  # (structure, 3), the median over cases
    foreground_extent_mm: np.ndarray  # (3,), the median size of the bounding box of all structures

    @classmethod
    def from_fingerprint(cls, fingerprint: Fingerprint) -> Self:
        spacings, shapes = fingerprint.spacings, fingerprint.shapes
        singleton_axes = np.flatnonzero(shapes.max(axis=0) == 1).tolist()
        axis_orders = np.array([get_slice_first_axes(spacing) for spacing in spacings])
        is_anisotropic = spacings.max(axis=1) >= ANISOTROPY_THRESHOLD * np.median(spacings, axis=1)
        slice_axes = axis_orders[is_anisotropic, 0]
        has_mixed_slice_axes = bool(
            not singleton_axes
            and len(slice_axes) > len(spacings) / 2
            and np.bincount(slice_axes).max() < 0.9 * len(slice_axes)
        )
        if has_mixed_slice_axes:
            axes = [0, 1, 2]
        else:
            first_axis = singleton_axes[0] if singleton_axes else get_slice_first_axes(np.median(spacings, axis=0))[0]
            axes = [first_axis, *(axis for axis in range(3) if axis != first_axis)]
            axis_orders[:] = axes
        thicknesses = [_compute_thickness(fingerprint, structure.name) for structure in fingerprint.structures]
        return cls(
            axes=axes,
            slice_axis_first=has_mixed_slice_axes,
            spacings=np.take_along_axis(spacings, axis_orders, axis=1),
            shapes=np.take_along_axis(shapes, axis_orders, axis=1),
            mean_thicknesses_mm=np.array(thicknesses)[:, axes],
            foreground_extent_mm=_compute_foreground_extent(fingerprint)[axes],
        )

    @property
    def native_spacing(self) -> np.ndarray:
        """The median spacing, limited to the thickness of the thinnest structure."""
        return np.minimum(np.median(self.spacings, axis=0), self.mean_thicknesses_mm.min(axis=0))

    @property
    def anisotropy(self) -> float:
        spacing = np.median(self.spacings, axis=0)
        return float(spacing.max() / spacing.min())

    def coarsen_spacing(self, spatial_dims: int, factor: float, max_spacing: np.ndarray) -> np.ndarray:
        """Return the native spacing with its finest axes coarsened by `factor`, up to `max_spacing`."""
        native_spacing, is_spatial = self.native_spacing, _get_spatial_axis_mask(spatial_dims)
        # A straight tubular structure would allow any spacing along its axis, but it may be curved in other cases.
        max_spacing = np.minimum(max_spacing, 1.5 * max_spacing[is_spatial].min())
        coarse_spacing = np.minimum(native_spacing[is_spatial].min() * factor, max_spacing)
        return np.where(is_spatial, np.maximum(native_spacing, coarse_spacing), native_spacing)

    def compute_resampled_shapes(self, spacing: np.ndarray, spatial_dims: int) -> np.ndarray:
        """Return the fractional (case, 3) shapes at `spacing`. A 2D configuration keeps the slice count."""
        shapes = self.shapes * self.spacings / spacing
        if spatial_dims == 2:
            shapes[:, 0] = self.shapes[:, 0]
        return shapes

    def build_grid_config(self, spacing: np.ndarray, spatial_dims: int) -> GridConfig:
        return GridConfig.model_validate(
            {
                "axes": self.axes,
                "slice_axis_first": self.slice_axis_first,
                "spacing": [float(f"{value:.4g}") for value in spacing],
                "keep_slice_spacing": spatial_dims == 2,
                "spacing_tolerance": SPACING_TOLERANCE,
            }
        )


def has_canonical_orientation(fingerprint: Fingerprint) -> bool:
    """Return whether the body is elongated along the same axial direction in nearly all scans, as a head or a trunk is.

    Limbs and crops around a tumor are not. In a 2D image the frame's shape would be mistaken for the body's.
    """
    deviations = np.array([case.body_std_mm or (0, 0, 0) for case in fingerprint.cases.values()])
    if not deviations.all():
        return False
    log_ratios = [math.log(anterior_mm / lateral_mm) for _, anterior_mm, lateral_mm in deviations.tolist()]
    low, median, high = np.percentile(log_ratios, [25, 50, 75]).tolist()
    return bool(abs(median) > max(1.5 * (high - low), 0.05))


def to_size_3d(values: np.ndarray) -> Size3D:
    first, second, third = (int(value) for value in values)
    return first, second, third


def compute_isotropic_patch_size(voxel_count: float, spacing: np.ndarray, image_shape: np.ndarray) -> np.ndarray:
    """Return the fractional size with `voxel_count` voxels that is closest to a cube in mm, within `image_shape`."""
    patch_size = image_shape.astype(float)
    is_free = np.ones(3, dtype=bool)
    while is_free.any():
        edge_mm = (voxel_count / patch_size[~is_free].prod() * spacing[is_free].prod()) ** (1 / is_free.sum())
        exceeds_image = is_free & (edge_mm / spacing > image_shape)
        if not exceeds_image.any():
            patch_size[is_free] = edge_mm / spacing[is_free]
            break
        is_free &= ~exceeds_image
    return np.maximum(patch_size, 1)


def plan_network(
    patch_size: np.ndarray, spacing: np.ndarray, spatial_dims: int, feature_count: int, block_count: int
) -> NetworkConfig:
    """Downsample the finest axes first, with kernel size 1 along an axis until the spacing is nearly isotropic."""
    feature_map_size, is_spatial = patch_size, _get_spatial_axis_mask(spatial_dims)
    downsampling_count = 4 if patch_size.max() >= _MIN_PATCH_WIDTH_FOR_FOUR_DOWNSAMPLINGS else 3
    max_feature_count = min(feature_count * 8, _MAX_FEATURE_COUNT) if spatial_dims == 2 else _MAX_FEATURE_COUNT
    levels, stride = [], np.ones(3, dtype=int)
    for depth in range(1 + downsampling_count):
        is_fine = is_spatial & (spacing < ANISOTROPY_THRESHOLD * spacing[is_spatial].min())
        levels.append(
            LevelConfig(
                feature_count=min(feature_count * 2**depth, max_feature_count),
                stride=to_size_3d(stride),
                kernel_size=to_size_3d(np.where(is_fine, 3, 1)),
                block_count=1 if depth == 0 else block_count,
            )
        )
        stride = np.where(is_fine & (feature_map_size >= 1.75 * _MIN_FEATURE_MAP_SIZE), 2, 1)
        feature_map_size, spacing = feature_map_size / stride, spacing * stride
    return NetworkConfig.model_validate({"spatial_dims": spatial_dims, "levels": levels, "activation": "silu"})


def compute_receptive_field(network: NetworkConfig) -> np.ndarray:
    """Return the receptive field of a bottleneck voxel, in input voxels per axis."""
    receptive_field, cumulative_stride = np.ones(3), np.ones(3)
    for level in network.levels:
        kernel_span = np.array(level.kernel_size) - 1
        receptive_field += kernel_span * cumulative_stride
        cumulative_stride *= level.stride
        receptive_field += kernel_span * cumulative_stride * level.block_count
    return receptive_field + kernel_span * cumulative_stride * sum(network.dilations)


def _get_spatial_axis_mask(spatial_dims: int) -> np.ndarray:
    return np.array([spatial_dims == 3, True, True])


def _compute_thickness(fingerprint: Fingerprint, name: str) -> np.ndarray:
    """A case's mean thickness is dominated by its largest lesion, so the typical lesion's thickness also limits it."""
    thickness = fingerprint.compute_median(name, "mean_thickness_mm")
    if not is_multifocal(fingerprint, name):
        return thickness
    # Lesions of a voxel or two must not cause upsampling.
    lesion_thickness = np.maximum(
        compute_lesion_thickness_mm(fingerprint, name), np.median(fingerprint.spacings, axis=0)
    )
    return np.minimum(thickness, lesion_thickness)


def _compute_foreground_extent(fingerprint: Fingerprint) -> np.ndarray:
    extents = []
    for case in fingerprint.cases.values():
        corners = [
            [
                offset + direction * extent
                for offset, extent in zip(structure.offset_mm, structure.extent_mm, strict=True)
            ]
            for structure in case.structures.values()
            if structure
            for direction in (-0.5, 0.5)
        ]
        if corners:
            extents.append(np.ptp(corners, axis=0))
    return np.median(extents, axis=0)
