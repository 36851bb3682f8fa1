"""Averages the logits of all windows, resizes them to the image's grid, and only then applies the softmax.

Unlike a probability, a logit far from any structure still affects the mean, so the accumulator is dense. It covers
only the current row of windows: slices that no later window reaches are converted to cropped probability maps.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from autoseg.core.geometry import get_bbox_shape, get_relative_bbox, intersect_bboxes, is_bbox_empty, merge_bboxes
from autoseg.core.segmentation import MIN_STORED_PROBABILITY, Crop, find_nonzero_bbox
from autoseg.inference.sliding_window.tiling import WindowGrid, compute_window_weights
from autoseg.networks.unet import OutputLayout
from autoseg.preprocessing.resampling.images import get_slab_voxels
from autoseg.preprocessing.resampling.splines import Resizer

# Below these log-odds against the background, a structure's probability is too low to be stored.
_MIN_LOG_ODDS = math.log(MIN_STORED_PROBABILITY)
# A larger accumulator is stored in float16, as nnU-Net's always is.
_MAX_FLOAT32_ELEMENTS = 2**28


class LogitAggregator:
    """Windows must be added in the order of `get_pending_windows`."""

    def __init__(
        self, windows: WindowGrid, output_layout: OutputLayout, resizer: Resizer, device: torch.device
    ) -> None:
        self.windows, self.output_layout, self.resizer, self.device = windows, output_layout, resizer, device
        self._weights = [torch.from_numpy(rows).to(device) for rows in windows.weights]
        self._image_bbox = tuple(slice(0, axis.source_size) for axis in resizer.axes)
        self._names = list(output_layout.structure_channels)
        self._slice_shape = len(self._names), *get_bbox_shape(self._image_bbox)[1:]
        row_elements = math.prod(self._slice_shape) * (windows.spans[0][0].stop - windows.spans[0][0].start)
        self._dtype = torch.float32 if row_elements <= _MAX_FLOAT32_ELEMENTS else torch.float16
        self._slices: dict[int, Tensor] = {}  # the log-odds of each structure against its background
        self._row_index = self._converted_count = 0
        self._slabs: dict[str, list[Crop]] = {name: [] for name in self._names}

    def get_pending_windows(self) -> list[list[int]]:
        """Convert the completed slices, and return the next row of windows."""
        rows, row_index = self.windows.spans[0], self._row_index
        is_finished = row_index >= len(rows)
        self._convert_slices(self._image_bbox[0].stop if is_finished else rows[row_index].start)
        self._row_index += 1
        plane_indices = () if is_finished else itertools.product(*map(range, self.windows.counts[1:]))
        return [[row_index, *indices] for indices in plane_indices]

    def add_batch(self, window_indices: Sequence[Sequence[int]], logits: Tensor) -> None:
        """`logits` has shape (window, output channel, depth, height, width)."""
        for window_index, window in zip(window_indices, logits, strict=True):
            bbox = self.windows.get_bbox(window_index)
            valid_bbox = intersect_bboxes(bbox, self._image_bbox)
            weights = compute_window_weights(self._weights, window_index, valid_bbox)
            planes = window[:, *get_relative_bbox(valid_bbox, bbox)].unbind(1)
            for index, (plane, plane_weights) in enumerate(zip(planes, weights, strict=True), valid_bbox[0].start):
                if index not in self._slices:
                    self._slices[index] = plane.new_zeros(self._slice_shape, dtype=self._dtype)
                if len(self.output_layout.group_sizes) == 1:
                    log_odds = plane[1:] - plane[0]
                else:  # each region is a group
                    log_odds = plane[1::2] - plane[::2]
                self._slices[index][:, *valid_bbox[1:]].addcmul_(log_odds, plane_weights)

    def pop_probability_maps(self) -> Mapping[str, Crop]:
        return {name: _merge_slabs(self._slabs.pop(name)) for name in self._names}

    def _convert_slices(self, completed_count: int) -> None:
        depth, height, width = self.resizer.axes
        stop = depth.count_computable_targets(completed_count)
        plane_elements = max(len(self._names) * height.target_size * width.target_size, math.prod(self._slice_shape))
        thickness = max(1, 4 * get_slab_voxels(self.device) // plane_elements)
        for start in range(self._converted_count, stop, thickness):
            target_span = slice(start, min(start + thickness, stop))
            source_span = depth.get_source_span(target_span)
            for index in [index for index in self._slices if index < source_span.start]:
                del self._slices[index]
            self._convert_slab(source_span, target_span)
        self._converted_count = max(self._converted_count, stop)

    def _convert_slab(self, source_span: slice, target_span: slice) -> None:
        """Resize only the structures and the bounding box in which some probability can be high enough to store."""
        log_odds = torch.stack([self._slices[index] for index in range(source_span.start, source_span.stop)], dim=1)
        is_active = (log_odds.amax(1) > _MIN_LOG_ODDS).cpu().numpy()
        channels, (depth, *plane_axes) = np.flatnonzero(is_active.any((1, 2))).tolist(), self.resizer.axes
        active_spans = find_nonzero_bbox(is_active)[1:]
        bbox = target_span, *(axis.get_target_span(span) for axis, span in zip(plane_axes, active_spans, strict=True))
        if not channels or is_bbox_empty(bbox):
            return
        source_spans = [axis.get_source_span(span) for axis, span in zip(plane_axes, bbox[1:], strict=True)]
        log_odds = depth.resize(
            log_odds[..., source_spans[0], source_spans[1]][channels].float(), target_span, source_span.start
        )
        for axis, span, source_span in zip(plane_axes, bbox[1:], source_spans, strict=True):
            log_odds = axis.resize(log_odds, span, source_span.start)
        if len(self.output_layout.group_sizes) == 1:
            probabilities = torch.cat([log_odds, torch.zeros_like(log_odds[:1])]).softmax(0)[:-1]
        else:
            probabilities = log_odds.sigmoid()
        supports = (probabilities > MIN_STORED_PROBABILITY).cpu().numpy()
        for channel, values, support in zip(channels, probabilities.half().cpu().numpy(), supports, strict=True):
            self._slabs[self._names[channel]].append(Crop.from_array(values, bbox, support))


def _merge_slabs(slabs: Sequence[Crop]) -> Crop:
    bbox = merge_bboxes(*(slab.bbox for slab in slabs))
    array = np.zeros(get_bbox_shape(bbox), np.float16)
    for slab in slabs:
        if not is_bbox_empty(slab.bbox):
            array[get_relative_bbox(slab.bbox, bbox)] = slab.array
    return Crop(bbox, array)
