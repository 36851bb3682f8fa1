"""Sliding-window inference on a preprocessed case.

A network is most accurate on overlapping windows of its training patch size, but most windows contain only background.
A screening pass therefore covers the body once, with large tiles or a subset of the windows. The other windows run only
where it detects foreground, and then expand into neighboring windows for as long as those contain foreground too.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoseg.core.errors import AutosegError
from autoseg.core.geometry import BoundingBox, get_bbox_shape
from autoseg.core.segmentation import ProbabilityMaps
from autoseg.inference.sliding_window.aggregator import PatchAggregator
from autoseg.inference.sliding_window.forward import ForwardPasses, Network
from autoseg.inference.sliding_window.logit_aggregator import LogitAggregator
from autoseg.inference.sliding_window.tiling import MAX_CPU_TILE_VOXELS, WindowGrid, compute_body_bbox, plan_tiles
from autoseg.networks.device import select_autocast_dtype
from autoseg.preprocessing.preprocessor import PreprocessedCase
from autoseg.schemas.plan import ModelConfig

# The screening pass runs only if all windows together have more than this many times its voxel count.
_MIN_SCREENING_SPEEDUP = 3
# A CPU raises no out-of-memory error in time, so the activations and outputs of a tile are limited to about this size.
_MAX_CPU_TILE_BYTES = 1_200_000_000
# Small windows run fastest in batches whose activations fit in the CPU cache.
_MAX_CPU_BATCH_VOXELS = 64**3


class SlidingWindowInferer:
    """Computes the mean probabilities of networks with the same config, such as the folds of one configuration."""

    def __init__(
        self, model_config: ModelConfig, networks: Sequence[Network], device: torch.device, mirror_tta: bool = False
    ) -> None:
        self.model_config, self.device = model_config, device
        self.forward_passes = ForwardPasses(model_config, networks, device, mirror_tta)
        self.patch_size = model_config.training.patch_size
        self.max_tile_voxels = model_config.inference.max_tile_voxels
        if device.type == "cpu":
            feature_count = model_config.network.levels[0].feature_count
            output_count = self.forward_passes.output_layout.channel_count
            bytes_per_voxel = (
                select_autocast_dtype(device).itemsize * (4 * feature_count + output_count) + 4 * output_count
            )
            self.max_tile_voxels = min(
                self.max_tile_voxels, MAX_CPU_TILE_VOXELS, _MAX_CPU_TILE_BYTES // bytes_per_voxel
            )

    def __call__(self, case: PreprocessedCase) -> ProbabilityMaps:
        """Halve `max_tile_voxels` after each out-of-memory error, because the plan may assume a larger device."""
        while True:
            try:
                return self._infer_probabilities(case)
            except RuntimeError as error:
                # MPS raises a plain RuntimeError.
                if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
                    raise
                if self.max_tile_voxels <= math.prod(self.patch_size):
                    raise AutosegError(
                        f"{self.device} has too little memory for one patch of size {list(self.patch_size)}. "
                        "Try --device cpu."
                    ) from error
                self.max_tile_voxels //= 2

    @torch.inference_mode()
    def _infer_probabilities(self, case: PreprocessedCase) -> ProbabilityMaps:
        shape, config, output_layout = (
            case.geometry.shape,
            self.model_config.inference,
            self.forward_passes.output_layout,
        )
        if config.window_grid == "nnunet":
            windows = WindowGrid.create_nnunet(shape, self.patch_size)
        elif config.min_window_count:
            windows = WindowGrid.create_uniform(shape, self.patch_size, config.window_overlap, config.min_window_count)
        else:
            windows = WindowGrid.create_gaussian(shape, self.patch_size, config.window_overlap)
        self.forward_passes.start_case(math.prod(windows.counts) * math.prod(self.patch_size))
        images = torch.from_numpy(case.images).to(self.device)
        region, uncertainties = case.geometry.bbox, images.new_zeros(2, output_layout.channel_count)
        if grids := case.resize_grids:
            # Instance normalization depends on the window, so a screening tile would not predict its output.
            logit_aggregator = LogitAggregator(windows, output_layout, grids.logit_resizer, self.device)
            self._run_windows(images, logit_aggregator, uncertainties)
            return ProbabilityMaps(grids.cropped, logit_aggregator.pop_probability_maps())
        aggregator = PatchAggregator(windows, output_layout, self.device)
        if not config.min_window_count:
            region = compute_body_bbox(case, self.model_config.channels)
            self._screen_region(images, region, aggregator, uncertainties)
            self._run_windows(images, aggregator, uncertainties)
        # The screening pass alone never establishes that a structure is absent.
        if not aggregator.has_all_structures():
            aggregator.schedule_region(region)
            self._run_windows(images, aggregator, uncertainties)
        single_pass_uncertainty, total_uncertainty = uncertainties.tolist()
        member_uncertainty = {
            name: single_pass_uncertainty[channel] / total_uncertainty[channel]
            for name, channel in output_layout.structure_channels.items()
            if total_uncertainty[channel]
        }
        return ProbabilityMaps(case.geometry, aggregator.pop_probability_maps(), member_uncertainty)

    def _screen_region(
        self, images: Tensor, region: BoundingBox, aggregator: PatchAggregator, uncertainties: Tensor
    ) -> None:
        """Schedule the windows near foreground. Do nothing if running every window is about as fast."""
        windows, is_adaptive = aggregator.windows, self.model_config.inference.adaptive_screening
        size_divisor, patch_voxels = self.model_config.network.size_divisor, math.prod(self.patch_size)
        tiles = plan_tiles(region, images.shape[1:], self.patch_size, size_divisor, self.max_tile_voxels)
        tile_voxels = len(tiles) * math.prod(get_bbox_shape(tiles[0]))
        window_count = math.prod(windows.counts)
        if window_count * patch_voxels <= _MIN_SCREENING_SPEEDUP * tile_voxels:
            return
        # Tiles skip the most windows, and cost nothing net if the windows in the air around `region` have more voxels.
        is_offset_by_air = tile_voxels <= (window_count - windows.count_windows(region)) * patch_voxels
        if not is_adaptive or is_offset_by_air:
            for tile in tiles:
                output = self.forward_passes(images, [tile], "screening" if is_adaptive else "all")
                aggregator.schedule_from_tile(tile, output.scores[0])
                del output  # release its memory before the next tile
            return
        # No window runs twice, so the case cannot take more forward passes than running every window.
        for window_indices in itertools.batched(windows.find_cover(region), self._batch_size, strict=False):
            bboxes = [windows.get_bbox(index) for index in window_indices]
            output = self.forward_passes(images, bboxes, "all if foreground")
            aggregator.add_batch(window_indices, output.scores)
            uncertainties += output.uncertainties
            for index, bbox in enumerate(bboxes):
                aggregator.schedule_from_tile(bbox, output.scores[index])
            del output

    @property
    def _batch_size(self) -> int:
        batch_voxels = self.max_tile_voxels
        if self.device.type == "cpu":
            batch_voxels = min(batch_voxels, _MAX_CPU_BATCH_VOXELS)
        return max(1, batch_voxels // math.prod(self.patch_size))

    def _run_windows(
        self, images: Tensor, aggregator: PatchAggregator | LogitAggregator, uncertainties: Tensor
    ) -> None:
        """Run windows until none is pending, and add their uncertainties to `uncertainties` in place."""
        while pending_windows := aggregator.get_pending_windows():
            for window_indices in itertools.batched(pending_windows, self._batch_size, strict=False):
                output = self.forward_passes(images, [aggregator.windows.get_bbox(index) for index in window_indices])
                aggregator.add_batch(window_indices, output.scores)
                uncertainties += output.uncertainties
                del output  # release its memory before the next batch
