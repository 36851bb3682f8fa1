"""From a PatchBatch to network inputs and targets: one linear resampling of images and labels, on the device."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from autoseg.networks.device import copy_to_device
from autoseg.networks.unet import OutputLayout
from autoseg.schemas.plan import ModelConfig
from autoseg.training.augmentation.affine import get_input_patch_size, is_augmentation_in_plane
from autoseg.training.augmentation.intensity import IntensityAugmenter
from autoseg.training.data.loader import PatchBatch


class SpatialAugmenter:
    def __init__(self, model_config: ModelConfig, device: torch.device) -> None:
        self.device = device
        self.input_size = get_input_patch_size(model_config)
        context_slice_count = model_config.network.context_slice_count
        self.target_slices = slice(context_slice_count, self.input_size[0] - context_slice_count)
        self.group_sizes = OutputLayout(model_config).group_sizes
        self.in_plane = is_augmentation_in_plane(model_config)
        self.has_contralateral_pairs = any(structure.contralateral for structure in model_config.structures)
        self.intensity_augmenter = IntensityAugmenter(self.input_size, device)
        indices = torch.cartesian_prod(*(torch.arange(size, dtype=torch.float32) for size in self.input_size))
        self.patch_indices = torch.cat([indices.T, torch.ones(1, len(indices))]).to(device)  # homogeneous
        if self.in_plane:  # all slices have the same in-plane positions
            self.patch_indices = self.patch_indices[:, : self.input_size[1] * self.input_size[2]].contiguous()

    def __call__(self, batch: PatchBatch) -> tuple[Tensor, Tensor]:
        return self.resample_patches(batch.voxels.images, batch.voxels.labels, *self.copy_parameters(batch))

    def copy_parameters(self, batch: PatchBatch) -> tuple[Tensor, Tensor]:
        """Return the `layouts` and `parameters` of `resample_patches`, on the device. Each has a row per patch."""
        rows = [
            np.concatenate(
                [
                    patch.affine,
                    patch.field_of_view,
                    [patch.is_padded],
                    patch.output_permutation,
                    patch.intensity.to_columns(),
                ],
                axis=None,
            )
            for patch in batch.patches
        ]
        return copy_to_device(batch.voxels.layouts, self.device, torch.int64), copy_to_device(rows, self.device)

    def resample_patches(
        self, source_images: Tensor, source_labels: Tensor, layouts: Tensor, parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return images of shape (batch, channels, *input_size) and soft targets of shape (batch, outputs, voxels).

        A target is the fraction of the voxel that a class fills, so boundaries keep their subvoxel position. A
        group's targets sum to 1, minus the fraction that is ignored or outside the field of view.
        On an accelerator, the operations do not depend on the values, so a CUDA graph can capture them.
        """
        device, target_slices, batch_size = self.device, self.target_slices, len(parameters)
        sizes = [12, 6, 1, sum(self.group_sizes)]
        affines, bounds, is_padded, permutations, intensity = parameters.split(
            [*sizes, parameters.shape[1] - sum(sizes)], dim=1
        )
        if device.type == "cpu":  # arithmetic on mixed dtypes is slow on a CPU
            source_images = source_images.float()
        layout = layouts[:, :, None, None].unbind(1)
        positions = self._compute_positions(affines.reshape(-1, 3, 4).contiguous())
        clamped_positions = [
            position.clamp(min=low).clamp_(max=high)
            for position, (low, high) in zip(
                positions, bounds.reshape(-1, 2, 3, 1, 1).permute(2, 1, 0, 3, 4), strict=True
            )
        ]
        depth_weight, row_weight, column_weight = (
            (position - clamped).abs_().neg_().add_(1).relu_()
            for position, clamped in zip(positions, clamped_positions, strict=True)
        )
        inside_weight = depth_weight * (row_weight * column_weight)

        images = inside_weight.new_zeros(len(source_images), *inside_weight.shape)
        # Row 0 of a group accumulates IGNORE_LABEL (-1), and row 1 the background.
        group_targets = [
            inside_weight.new_zeros(batch_size, size + 1, *inside_weight[0, target_slices].shape)
            for size in self.group_sizes
        ]
        for index, weight in self._iterate_neighbors(clamped_positions, layout):
            for image, source in zip(images, source_images, strict=True):
                image.addcmul_(_gather_values(source, index), weight)
            target_index = index[:, target_slices]
            for target, source in zip(group_targets, source_labels, strict=True):
                class_rows = _gather_values(source, target_index).long().add_(1)
                target.scatter_add_(1, class_rows[:, None], weight.expand_as(target_index)[:, None])

        padding_weight = (1 - inside_weight) * is_padded[:, None]
        for target in group_targets:
            target.mul_(inside_weight[:, None, target_slices])[:, 1].add_(padding_weight[:, target_slices])
        targets = torch.cat([target[:, 1:] for target in group_targets], dim=1).flatten(2)
        if self.has_contralateral_pairs:
            targets = targets[torch.arange(batch_size, device=device)[:, None], permutations.long()]
        images = self.intensity_augmenter(
            images.transpose(0, 1),
            intensity,
            inside_weight[:, None],
            padding_weight[:, None],
        )
        return images.unflatten(3, self.input_size[1:]), targets

    def _compute_positions(self, affines: Tensor) -> list[Tensor]:
        """Return the case indices of the patch voxels, per axis. They broadcast to (batch, slices, slice voxels)."""
        positions = list((affines @ self.patch_indices).unflatten(2, (-1, math.prod(self.input_size[1:]))).unbind(1))
        if self.in_plane:
            slice_indices = torch.arange(self.input_size[0], device=self.device)[:, None]
            positions[0] = affines[:, :1, 3:] + affines[:, :1, :1] * slice_indices
        return positions

    def _iterate_neighbors(
        self, positions: list[Tensor], layout: tuple[Tensor, ...]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the buffer index and interpolation weight of the 4 (in plane) or 8 neighbors of every position."""
        *strides, offset = layout
        axis_neighbors = []
        for position, stride in zip(positions, strides, strict=True):
            fraction = position.frac()
            axis_neighbors.append(
                [(position.long() * stride, 1 - fraction), (position.ceil().long() * stride, fraction)]
            )
        slices = [(index + offset, weight) for index, weight in axis_neighbors[0][: 1 if self.in_plane else 2]]
        for (row, row_weight), (column, column_weight) in itertools.product(*axis_neighbors[1:]):
            index, weight = row + column, row_weight * column_weight
            for slice_start, slice_weight in slices:
                yield slice_start + index, weight if self.in_plane else weight * slice_weight


def _gather_values(values: Tensor, index: Tensor) -> Tensor:
    """Equivalent to `Tensor.take`, and more than twice as fast on a CPU."""
    return values.index_select(0, index.flatten()).view(index.shape)
