"""Accumulates window probabilities on the device, in one bounding box per structure, and schedules further windows."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from autoseg.core.geometry import (
    BoundingBox,
    get_bbox_shape,
    get_relative_bbox,
    intersect_bboxes,
    is_bbox_empty,
    merge_bboxes,
)
from autoseg.core.segmentation import MIN_STORED_PROBABILITY, Crop, find_nonzero_span
from autoseg.inference.sliding_window.tiling import WindowGrid, compute_window_weights
from autoseg.networks.unet import OutputLayout

# A weighted foreground probability above this schedules all windows whose core contains the voxel.
_SCHEDULING_THRESHOLD = 0.05
# The weight sum exceeds this wherever foreground was detected. Elsewhere, the bound avoids amplifying window borders.
_MIN_WEIGHT_SUM = 0.4


class PatchAggregator:
    def __init__(self, windows: WindowGrid, output_layout: OutputLayout, device: torch.device) -> None:
        self.windows, self.output_layout, self.device = windows, output_layout, device
        self._weights = [torch.from_numpy(rows).to(device) for rows in windows.weights]
        self._core_masks = [torch.from_numpy(rows).to(device) for rows in windows.core_masks]
        self._image_bbox = tuple(slice(0, rows.shape[1]) for rows in windows.weights)
        self._request_counts = torch.zeros(windows.counts, device=device)  # positive for scheduled windows
        self._is_aggregated = np.zeros(windows.counts, bool)
        self._accumulators: dict[int, tuple[BoundingBox, Tensor]] = {}  # by output channel

    def schedule_region(self, bbox: BoundingBox) -> None:
        """Schedule all windows whose core intersects `bbox`."""
        depth, height, width = (rows[:, span].amax(1) for rows, span in zip(self._core_masks, bbox, strict=True))
        self._request_counts += depth[:, None, None] * height[:, None] * width

    def schedule_from_tile(self, tile: BoundingBox, probabilities: Tensor) -> None:
        """Schedule the windows around every voxel where a screening tile has any foreground probability."""
        valid_bbox = intersect_bboxes(tile, self._image_bbox)
        foreground = self._compute_foreground(probabilities[:, *get_relative_bbox(valid_bbox, tile)])
        self._schedule_mask(valid_bbox, foreground > MIN_STORED_PROBABILITY)

    def get_pending_windows(self) -> list[list[int]]:
        """Return the indices of the windows that are scheduled but not yet aggregated."""
        return np.argwhere((self._request_counts > 0).cpu().numpy() & ~self._is_aggregated).tolist()

    def add_batch(self, window_indices: Sequence[Sequence[int]], probabilities: Tensor) -> None:
        """`probabilities` has shape (window, output channel, depth, height, width)."""
        # One device-to-host transfer yields the bounding boxes of the entire batch.
        plane_maxima = probabilities.amax(2)
        axis_maxima = torch.cat([probabilities.amax((3, 4)), plane_maxima.amax(3), plane_maxima.amax(2)], dim=2)
        is_occupied = (axis_maxima > MIN_STORED_PROBABILITY).cpu().numpy()
        axis_masks = np.split(is_occupied, np.cumsum(probabilities.shape[2:4]), axis=2)
        for batch_index, (window_index, window) in enumerate(zip(window_indices, probabilities, strict=True)):
            bbox = self.windows.get_bbox(window_index)
            valid_bbox = intersect_bboxes(bbox, self._image_bbox)
            weights = compute_window_weights(self._weights, window_index, valid_bbox)
            window = window[:, *get_relative_bbox(valid_bbox, bbox)]
            self._schedule_mask(valid_bbox, self._compute_foreground(window).mul_(weights) > _SCHEDULING_THRESHOLD)
            for channel in self.output_layout.structure_channels.values():
                spans = (
                    find_nonzero_span(mask[batch_index, channel], span.start)
                    for mask, span in zip(axis_masks, bbox, strict=True)
                )
                if not is_bbox_empty(structure_bbox := intersect_bboxes(tuple(spans), valid_bbox)):
                    local_bbox = get_relative_bbox(structure_bbox, valid_bbox)
                    accumulator = self._get_accumulator_view(channel, structure_bbox)
                    accumulator.add_(window[channel][local_bbox] * weights[local_bbox])
            self._is_aggregated[*window_index] = True

    def has_all_structures(self) -> bool:
        detected_count = sum(bool(accumulator.max() > 0.5) for _, accumulator in self._accumulators.values())
        return detected_count == len(self.output_layout.structure_channels)

    def pop_probability_maps(self) -> Mapping[str, Crop]:
        """Return the normalized map of each structure, and release the accumulators."""
        return {
            name: self._pop_probability_map(channel) for name, channel in self.output_layout.structure_channels.items()
        }

    def _pop_probability_map(self, channel: int) -> Crop:
        if channel not in self._accumulators:
            return Crop(Crop.make_empty().bbox, np.zeros((0, 0, 0), np.float16))
        bbox, accumulator = self._accumulators.pop(channel)
        if not self._is_aggregated.all():
            is_aggregated = torch.from_numpy(self._is_aggregated).to(self.device, torch.float32)
            axis_weights = [rows[:, span] for rows, span in zip(self._weights, bbox, strict=True)]
            accumulator.div_(_multiply_along_axes(is_aggregated, axis_weights).clamp_(min=_MIN_WEIGHT_SUM))
        probability = accumulator.clamp_(max=1).cpu().numpy()
        crop = Crop.from_array(probability, bbox, support=(accumulator > MIN_STORED_PROBABILITY).cpu().numpy())
        return Crop(crop.bbox, crop.array.astype(np.float16, copy=False))

    def _compute_foreground(self, probabilities: Tensor) -> Tensor:
        channels = self.output_layout.background_channels
        return sum(1 - probabilities[channel] for channel in channels)  # type: ignore[return-value]

    def _schedule_mask(self, bbox: BoundingBox, mask: Tensor) -> None:
        core_masks = [rows[:, span].T for rows, span in zip(self._core_masks, bbox, strict=True)]
        self._request_counts += _multiply_along_axes(mask.float(), core_masks)

    def _get_accumulator_view(self, channel: int, region: BoundingBox) -> Tensor:
        """Return a view of `region` in the accumulator of `channel`, enlarging the accumulator if necessary."""
        bbox, accumulator = self._accumulators.get(channel, (region, None))
        merged_bbox = merge_bboxes(bbox, region)
        if accumulator is None or merged_bbox != bbox:
            enlarged = torch.zeros(get_bbox_shape(merged_bbox), dtype=torch.float16, device=self.device)
            if accumulator is not None:
                enlarged[get_relative_bbox(bbox, merged_bbox)] = accumulator
            bbox, accumulator = self._accumulators[channel] = merged_bbox, enlarged
        return accumulator[get_relative_bbox(region, bbox)]


def _multiply_along_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Contract each of the three axes of `values` with the first axis of the corresponding matrix."""
    depth, height, width = matrices
    return torch.tensordot(depth.T, height.T @ (values @ width), dims=1)
