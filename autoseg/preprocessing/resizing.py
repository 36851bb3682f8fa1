"""The preprocessing of a grid with `resize`: reorient, crop to the non-zero voxels, normalize, then resize."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from autoseg.core import lazy_scipy
from autoseg.core.errors import check_voxel_count
from autoseg.core.geometry import Geometry, Volume, is_bbox_empty, make_centered_grid, merge_bboxes
from autoseg.core.segmentation import Segmentation, find_nonzero_bbox
from autoseg.preprocessing.normalization import normalize_intensities
from autoseg.preprocessing.orientation import reorient_geometry
from autoseg.preprocessing.resampling.images import resample_volume, to_float_tensor
from autoseg.preprocessing.resampling.splines import Resizer
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.preprocessing import GridConfig, ResizeConfig

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class ResizeGrids:
    cropped: Geometry  # voxels of the reference channel, in the network's axis order
    resized: Geometry  # the network's grid, which has the same extent
    image_resizer: Resizer
    label_resizer: Resizer
    logit_resizer: Resizer  # from `resized` to `cropped`

    @classmethod
    def from_cropped(cls, cropped: Geometry, grid: GridConfig, config: ResizeConfig) -> Self:
        native_spacing, spacing = cropped.spacing, np.array(grid.spacing)
        if grid.keep_slice_spacing:
            spacing[0] = native_spacing[0]
        if config.has_2d_images:  # the thickness of a single slice is arbitrary
            native_spacing[0] = spacing[0] = np.finfo(np.float32).max
        shape = np.maximum(np.rint(native_spacing / spacing * cropped.shape), 1).astype(np.int64)
        check_voxel_count(shape.tolist(), "At the plan's target spacing, the image")
        resized = make_centered_grid(cropped.center, cropped.affine[:3, :3] * cropped.shape / shape, shape)
        shapes, spacings = (cropped.shape, resized.shape), (native_spacing, spacing)
        return cls(
            cropped,
            resized,
            Resizer.from_config(config.images, shapes, spacings),
            Resizer.from_config(config.labels, shapes, spacings),
            Resizer.from_config(config.logits, shapes[::-1], spacings[::-1]),
        )


def crop_and_resize(
    volumes: Mapping[str, Volume],
    model_config: ModelConfig,
    config: ResizeConfig,
    previous_stage: Segmentation | None,
    device: torch.device | None,
) -> tuple[np.ndarray, ResizeGrids]:
    """Return the network's input, of shape (channels, *resized.shape). One-hot labels of `previous_stage` come last."""
    channels = model_config.channels
    geometry = volumes[channels[0].name].geometry
    if config.orientation:
        geometry = reorient_geometry(geometry, config.orientation)
    geometry = geometry.reorder_axes(list(model_config.grid.axes), [False] * 3)
    arrays = [resample_volume(volumes[channel.name], geometry, device=device) for channel in channels]
    bbox = merge_bboxes(*map(find_nonzero_bbox, arrays))
    bbox = geometry.bbox if is_bbox_empty(bbox) else bbox
    arrays = [array[bbox] for array in arrays]
    grids = ResizeGrids.from_cropped(geometry.crop(bbox), model_config.grid, config)
    if previous_stage or any(channel.normalization.nonzero_mask for channel in channels):
        is_outside = ~lazy_scipy.ndimage.binary_fill_holes(np.logical_or.reduce([array != 0 for array in arrays]))

    images = np.empty((model_config.input_channel_count, *grids.resized.shape), np.float32)
    for index, channel in enumerate(channels):
        values = arrays.pop(0)
        if channel.normalization.nonzero_mask:
            values[is_outside] = np.nan
        normalize_intensities(values, channel.normalization)
        if channel.normalization.nonzero_mask:
            values[is_outside] = 0
        images[index] = grids.image_resizer.resize_image(to_float_tensor(values, device)).cpu().numpy()
    if previous_stage:
        label_map = previous_stage.to_label_map(
            {structure.name: structure.value for structure in model_config.structures}
        )
        labels = resample_volume(label_map, grids.cropped).astype(np.int16)
        labels[is_outside & (labels == 0)] = -1  # nnU-Net interpolates this as a label of its own
        labels = grids.label_resizer.resize_labels(labels)
        for image, value in zip(images[len(channels) :], model_config.previous_stage_labels, strict=True):
            image[:] = labels == value
    return images, grids
