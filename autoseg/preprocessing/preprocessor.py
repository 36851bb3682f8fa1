"""From a case's files to the network's input: loading, resampling, normalization and cropping.

Training and inference use the same functions.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.dataset import Case
from autoseg.core.errors import InputError, check_voxel_count
from autoseg.core.geometry import (
    GRID_TOLERANCE_VOXELS,
    BoundingBox,
    Geometry,
    Volume,
    get_bbox_shape,
    is_bbox_empty,
    make_centered_grid,
)
from autoseg.core.parallel import run_in_threads
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.io.images import read_channels, resolve_geometry, sanitize_intensities
from autoseg.io.labels import read_aligned_labels
from autoseg.preprocessing.normalization import normalize_intensities
from autoseg.preprocessing.registration.transform import Registrations
from autoseg.preprocessing.resampling.images import resample_volume
from autoseg.preprocessing.resizing import ResizeGrids, crop_and_resize
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.preprocessing import ChannelConfig, GridConfig, NormalizationConfig

if TYPE_CHECKING:
    import torch

# Voxels are anisotropic from this ratio between spacings.
ANISOTROPY_THRESHOLD = 2.0
_CHUNK_VOXELS = 2**18  # fits in the CPU cache


@dataclass(frozen=True, eq=False)
class PreprocessedCase:
    """Normalized images of shape (channels, *geometry.shape). Zero where a channel is missing or out of view."""

    images: np.ndarray
    geometry: Geometry
    resize_grids: ResizeGrids | None = None  # set if the plan's grid has `resize`


def load_images(case: Case, preloaded: Mapping[str, Volume] | None = None) -> dict[str, Volume]:
    """Read a case's channels, except those in `preloaded`, and check their alignment. The reference comes first."""
    preloaded = dict(preloaded or {})
    loaded = read_channels({name: source for name, source in case.images.items() if name not in preloaded}) | preloaded
    volumes = {name: loaded[name] for name in case.images}
    for name, source in case.images.items():
        if name in preloaded:
            sanitize_intensities(preloaded[name].array, f"{source.path} (channel {name})")
        reference, geometry = next(iter(volumes.values())).geometry, volumes[name].geometry
        geometry = resolve_geometry(reference, case.reference_path, geometry, source.path, source.pairing, False)
        volumes[name] = Volume(volumes[name].array, geometry)
    return volumes


def load_labels(case: Case, reference: Geometry) -> list[Segmentation]:
    """Read one segmentation per label file, on its native grid, and check its alignment with `reference`."""
    return read_aligned_labels(case, reference)


def get_slice_first_axes(spacing: np.ndarray) -> list[int]:
    """Return an axis order that starts with the low-resolution axis, if `spacing` is anisotropic."""
    slice_axis = int(spacing.argmax()) if spacing.max() >= ANISOTROPY_THRESHOLD * np.median(spacing) else 0
    return [slice_axis, *(axis for axis in range(3) if axis != slice_axis)]


def compute_network_geometry(reference: Geometry, grid: GridConfig) -> Geometry:
    """Return an orthogonal grid that covers `reference` and is parallel to its slices, however they are tilted."""
    native = reference.to_anatomical()
    axes: list[int] = get_slice_first_axes(native.spacing) if grid.slice_axis_first else list(grid.axes)
    native = native.reorder_axes(axes, [False] * 3)
    # Orthogonalizing the finest axes first keeps the slices of a tilted gantry in their planes.
    order = np.argsort(native.spacing.round(3)[::-1], kind="stable")
    basis, triangular = np.linalg.qr(native.affine[:3, 2::-1][:, order])
    directions = (basis * np.sign(np.diag(triangular)))[:, np.argsort(order)][:, ::-1]
    native_spacing = np.abs(np.diag(triangular))[np.argsort(order)][::-1]

    keeps_spacing = np.abs(np.log(native_spacing / grid.spacing)) <= np.log(grid.spacing_tolerance) + 1e-4
    keeps_spacing[0] |= grid.keep_slice_spacing
    spacing = np.where(keeps_spacing, native_spacing, grid.spacing)
    extent_mm = np.ptp(native.get_corners() @ directions, axis=0)
    shape = np.maximum(np.ceil(extent_mm / spacing - 10 * GRID_TOLERANCE_VOXELS), 1).astype(np.int64)
    check_voxel_count(shape.tolist(), "At the plan's target spacing, the image")
    return make_centered_grid(native.center, directions * spacing, shape)


def compute_crop_bbox(uncropped: Geometry, grid: GridConfig) -> BoundingBox:
    """Return the center crop of `grid.crop_size`. It extends beyond an image that is smaller than the crop."""
    crop_shape = (uncropped.shape[0], *(grid.crop_size or uncropped.shape[1:]))
    check_voxel_count(crop_shape, "With the plan's crop_size, the image")
    starts = [(size - crop_size) // 2 for size, crop_size in zip(uncropped.shape, crop_shape, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(starts, crop_shape, strict=True))


def preprocess_case(
    volumes: Mapping[str, Volume],
    model_config: ModelConfig,
    registrations: Registrations,
    device: torch.device | None = None,
    previous_stage: Segmentation | None = None,
) -> PreprocessedCase:
    """Resample, normalize and crop a case's channels.

    `registrations` is the result of `register_channels` for `model_config.channels`. Resampling runs on `device`,
    by default the CPU. `previous_stage` is the prediction of a cascade's first stage.
    """
    if model_config.grid.resize:
        images, grids = crop_and_resize(volumes, model_config, model_config.grid.resize, previous_stage, device)
        return PreprocessedCase(images, grids.resized, grids)
    channels = model_config.channels
    for channel in channels[1:]:
        if channel.registration and channel.name in volumes and channel.name not in registrations:
            raise ValueError(f"registrations has no entry for channel {channel.name}, which the plan registers.")
    uncropped = compute_network_geometry(volumes[channels[0].name].geometry, model_config.grid)
    bbox = compute_crop_bbox(uncropped, model_config.grid)
    transforms = {name: registration.transform for name, registration in registrations.items()}

    def preprocess_channel(channel: ChannelConfig) -> np.ndarray:
        volume = volumes[channel.name]
        if transform := transforms.get(channel.name):
            values = transform.resample_volume(volume, uncropped)
        else:
            values = resample_volume(volume, uncropped, np.nan, device)
        values = _normalize_and_fill(np.ascontiguousarray(values, np.float32), channel.normalization)
        return values if bbox == uncropped.bbox else Crop(uncropped.bbox, values).to_array(bbox)

    if len(channels) == 1:  # avoids a copy of the image
        return PreprocessedCase(preprocess_channel(channels[0])[None], uncropped.crop(bbox))
    images = np.zeros((len(channels), *get_bbox_shape(bbox)), dtype=np.float32)
    for image, channel in zip(images, channels, strict=True):
        if channel.name in volumes:
            image[:] = preprocess_channel(channel)
    return PreprocessedCase(images, uncropped.crop(bbox))


def _normalize_and_fill(values: np.ndarray, config: NormalizationConfig) -> np.ndarray:
    """Normalize in place and replace NaN with zero. Pointwise operations run on chunks, in threads."""
    if config.center is None or config.clahe:
        values, config = normalize_intensities(values, config), NormalizationConfig(center=0, scale=1)

    def normalize_chunk(chunk: np.ndarray) -> None:
        chunk[np.isnan(normalize_intensities(chunk, config))] = 0

    run_in_threads(normalize_chunk, np.array_split(values.reshape(-1), values.size // _CHUNK_VOXELS + 1))
    return values


def check_crop(labels: Iterable[Segmentation], reference: Geometry, grid: GridConfig) -> None:
    """Raise InputError if `grid.crop_size` would remove part of a labeled structure."""
    fractions = {
        name: fraction
        for segmentation in labels
        for name, fraction in _compute_cropped_fractions(segmentation, reference, grid, margin_voxels=0).items()
    }
    if fractions and grid.crop_size:
        losses = ", ".join(f"{100 * fraction:.3g}% of {name}" for name, fraction in fractions.items())
        raise InputError(
            f"the crop to {grid.crop_size[0]} x {grid.crop_size[1]} voxels would cut off {losses}. "
            'Plan without this crop, or increase "crop_size" in plan.json.'
        )


def find_structures_at_crop_edge(prediction: Segmentation, grid: GridConfig) -> list[str]:
    """Return the predicted structures that touch an edge of the crop beyond which the image continues."""
    return list(_compute_cropped_fractions(prediction, prediction.geometry, grid, margin_voxels=1))


def _compute_cropped_fractions(
    segmentation: Segmentation, reference: Geometry, grid: GridConfig, margin_voxels: int
) -> dict[str, float]:
    """Return the nonzero fractions of structures outside the crop, or within `margin_voxels` of a cut edge."""
    if grid.crop_size is None:
        return {}
    uncropped = compute_network_geometry(reference, grid)
    start, stop = np.array([(span.start, span.stop) for span in compute_crop_bbox(uncropped, grid)]).T
    voxel_size = np.abs(np.linalg.solve(uncropped.affine, segmentation.geometry.affine)[:3, :3]).sum(axis=1).clip(1)
    low = np.where(start > 0, start - 0.5 + margin_voxels * voxel_size, -np.inf)
    high = np.where(stop < uncropped.shape, stop - 0.5 - margin_voxels * voxel_size, np.inf)

    def is_outside(points: np.ndarray) -> np.ndarray:
        indices = uncropped.to_index(points)
        return np.asarray(((indices < low) | (indices > high)).any(axis=1))

    fractions = {}
    for name, mask in segmentation.masks.items():
        mask_geometry = segmentation.geometry.crop(mask.bbox)
        if not is_bbox_empty(mask.bbox) and is_outside(mask_geometry.get_corners()).any():
            fractions[name] = float(is_outside(mask_geometry.to_world(np.argwhere(mask.array))).mean())
    return {name: fraction for name, fraction in fractions.items() if fraction}
