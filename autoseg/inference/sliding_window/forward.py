"""Runs every network and test-time augmentation flip on a batch of patches, and averages the outputs."""

import itertools
import logging
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from autoseg.core.errors import AutosegError
from autoseg.core.geometry import BoundingBox, get_bbox_shape, get_relative_bbox, intersect_bboxes
from autoseg.core.segmentation import MIN_STORED_PROBABILITY
from autoseg.networks.device import autocast, select_autocast_dtype
from autoseg.networks.dynamic_unet import DynamicUNet, estimate_flop_per_voxel
from autoseg.networks.unet import OutputLayout, UNet
from autoseg.schemas.plan import ModelConfig

logger = logging.getLogger(__name__)

Network = UNet | DynamicUNet
# "all if foreground" stops after the screening passes if they detect nothing in the batch.
PassSelection = Literal["all", "screening", "all if foreground"]

# Screening uses half of the passes, so that the others cannot form a majority, but at most this many.
_MAX_SCREENING_PASSES = 3
# Softmax runs on chunks of about this many elements: to fit the cache on a CPU, and to launch few kernels on a GPU.
_CPU_CHUNK_SIZE = 2**19
_GPU_CHUNK_SIZE = 2**26
# Normalized intensities within this range differ only by the rounding errors of resampling.
_MAX_CONSTANT_RANGE = 1e-5
# bfloat16 changes a few boundary voxels of an imported model's masks, which matters for the small structures of small
# images. Below this many operations per case, about 10 s of one core, it would also save little time.
MIN_BFLOAT16_FLOP = 2e12


class ForwardOutput(NamedTuple):
    scores: Tensor  # probabilities or logits, of shape (patch, output channel, depth, height, width)
    # (2, output channel): the mean uncertainty of the passes, and the uncertainty of their mean. Zero for one pass.
    uncertainties: Tensor


class ForwardPasses:
    """Averages the softmax outputs or, if the grid has `resize`, the logits."""

    def __init__(
        self, model_config: ModelConfig, networks: Sequence[Network], device: torch.device, mirror_tta: bool
    ) -> None:
        self.device = device
        self.output_layout = OutputLayout(model_config)
        self.context_slice_count = model_config.network.context_slice_count
        self.averages_logits = model_config.grid.resize is not None
        self._network_config, self._dtype = model_config.network, select_autocast_dtype(device)
        self._constant_batch: tuple[Tensor, ForwardOutput] | None = None
        use_mirroring = mirror_tta or model_config.inference.mirror_tta
        axes = model_config.training.stages[0].augmentation.mirror_axes if use_mirroring else ()
        flips = [subset for count in range(len(axes) + 1) for subset in itertools.combinations(axes, count)]
        self._passes = list(itertools.product([network.to_inference(device) for network in networks], flips))
        self._screening_count = min(math.ceil(len(self._passes) / 2), _MAX_SCREENING_PASSES)
        if model_config.inference.adaptive_screening:  # the screening passes come first, and differ in fold and flip
            spread = [
                index * (len(self._passes) - 1) // max(self._screening_count - 1, 1)
                for index in range(self._screening_count)
            ]
            self._passes = [self._passes[index] for index in dict.fromkeys([*spread, *range(len(self._passes))])]

    def start_case(self, window_voxel_count: int) -> None:
        """Select the precision of an imported model, given the voxel count of all windows together."""
        self._constant_batch = None
        if not self._network_config.dynamic_unet:
            return
        if self.device.type == "cuda":
            self._dtype = torch.float16  # as in nnU-Net
        else:
            flop = window_voxel_count * len(self._passes) * estimate_flop_per_voxel(self._network_config)
            self._dtype = select_autocast_dtype(self.device) if flop >= MIN_BFLOAT16_FLOP else torch.float32

    def __call__(self, images: Tensor, bboxes: Sequence[BoundingBox], passes: PassSelection = "all") -> ForwardOutput:
        """All `bboxes` have the same shape, and may extend past `images`. Overflows are retried in float32."""
        batch = self._extract_patches(images, bboxes)
        if not self.averages_logits or _compute_range(batch) > _MAX_CONSTANT_RANGE:
            return self._run_passes(batch, passes)
        # No window of such a model is skipped, but all those in padding or in clipped air have the same output.
        cached = self._constant_batch
        if not cached or cached[0].shape != batch.shape or (cached[0] - batch).abs().max() > _MAX_CONSTANT_RANGE:
            cached = self._constant_batch = batch, self._run_passes(batch, passes)
        return cached[1]

    def _run_passes(self, batch: Tensor, passes: PassSelection) -> ForwardOutput:
        for dtype in dict.fromkeys([self._dtype, torch.float32]):
            output = (
                self._average_logits(batch, dtype)
                if self.averages_logits
                else self._average_softmax(batch, dtype, passes)
            )
            # Softmax spreads a non-finite logit over its group, so checking the background channels suffices.
            channels = slice(None) if self.averages_logits else self.output_layout.background_channels
            if output.scores[:, channels].sum().isfinite():
                return output
            logger.warning("The network output is not finite in %s.", dtype)
        raise AutosegError(
            "The network output is not finite in float32. Check the image intensities, or retrain the model."
        )

    def _extract_patches(self, images: Tensor, bboxes: Sequence[BoundingBox]) -> Tensor:
        image_bbox = tuple(slice(0, size) for size in images.shape[1:])
        context = self.context_slice_count
        input_bboxes = [(slice(bbox[0].start - context, bbox[0].stop + context), *bbox[1:]) for bbox in bboxes]
        batch = images.new_zeros(len(bboxes), len(images), *get_bbox_shape(input_bboxes[0]))
        for patch, bbox in zip(batch, input_bboxes, strict=True):
            valid_bbox = intersect_bboxes(bbox, image_bbox)
            patch[:, *get_relative_bbox(valid_bbox, bbox)] = images[:, *valid_bbox]
        return batch

    def _average_logits(self, batch: Tensor, dtype: torch.dtype) -> ForwardOutput:
        passes = (self._compute_logits(network, batch, flip_axes, dtype) for network, flip_axes in self._passes)
        total = next(passes).float()
        for logits in passes:
            total.add_(logits)
        if len(self._passes) > 1:
            total.div_(len(self._passes))
        return ForwardOutput(total, batch.new_zeros(2, self.output_layout.channel_count))

    def _average_softmax(self, batch: Tensor, dtype: torch.dtype, passes: PassSelection) -> ForwardOutput:
        uncertainties, pass_count = batch.new_zeros(2, self.output_layout.channel_count), len(self._passes)
        for pass_index, (network, flip_axes) in enumerate(self._passes):
            logits = self._compute_logits(network, batch, flip_axes, dtype)
            if pass_index == 0:
                total = batch.new_empty(logits.shape)
            for chunk, total_chunk in zip(self._split_chunks(logits), self._split_chunks(total), strict=True):
                probabilities = chunk.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
                for group in probabilities.split(self.output_layout.group_sizes, dim=1):
                    group.copy_(group.softmax(dim=1))
                if pass_index == 0:
                    total_chunk.copy_(probabilities)
                else:
                    total_chunk.add_(probabilities)
                if pass_count > 1:
                    uncertainties[0] += _compute_uncertainty(probabilities) / pass_count
            del logits, chunk  # release their memory before the next pass
            is_screened = passes != "all" and pass_index + 1 == self._screening_count < pass_count
            if is_screened and (passes == "screening" or not self._has_foreground(total, self._screening_count)):
                return ForwardOutput(total.div_(self._screening_count), uncertainties.zero_())
        if pass_count > 1:
            for chunk in self._split_chunks(total.div_(pass_count)):
                uncertainties[1] += _compute_uncertainty(chunk)
        return ForwardOutput(total, uncertainties)

    def _has_foreground(self, probability_sum: Tensor, pass_count: int) -> bool:
        background = probability_sum[:, self.output_layout.background_channels]
        return bool(background.min() < pass_count * (1 - MIN_STORED_PROBABILITY))

    def _compute_logits(
        self, network: Network, batch: Tensor, flip_axes: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        dims = [axis - 3 for axis in flip_axes]
        with autocast(self.device, dtype):
            logits = network(batch.flip(dims) if flip_axes else batch)
        return logits.flip(dims)[:, self.output_layout.get_flip_permutation(flip_axes)] if flip_axes else logits

    def _split_chunks(self, values: Tensor) -> list[Tensor]:
        chunk_size = _CPU_CHUNK_SIZE if self.device.type == "cpu" else _GPU_CHUNK_SIZE
        patch_count = max(1, chunk_size // values[0].numel())
        slice_count = max(1, chunk_size // values[0, :, 0].numel())
        return [chunk for patches in values.split(patch_count) for chunk in patches.split(slice_count, 2)]


def _compute_range(batch: Tensor) -> float:
    """Return the largest difference between two values of one channel."""
    dims = 0, 2, 3, 4
    return float((batch.amax(dims) - batch.amin(dims)).max())


def _compute_uncertainty(probabilities: Tensor) -> Tensor:
    """Sum min(p, 1 - p) per output channel, over every second row and column."""
    subsample = probabilities[..., ::2, ::2]
    voxel_uncertainty = torch.minimum(subsample, 1 - subsample)
    return torch.nn.functional.threshold(voxel_uncertainty, MIN_STORED_PROBABILITY, 0).sum((0, 2, 3, 4))
