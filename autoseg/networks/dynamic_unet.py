"""nnU-Net's networks, built by dynamic-network-architectures, with the input and output layout of `UNet`."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from autoseg.core.dataset import count_outputs
from autoseg.core.errors import InputError
from autoseg.networks.unet import LAYER_TYPES
from autoseg.schemas.network import DynamicUNetConfig, NetworkConfig
from autoseg.schemas.plan import ModelConfig

_INSTANCE_NORM_TYPES = {2: nn.InstanceNorm2d, 3: nn.InstanceNorm3d}
# The statistics of each channel are accumulated in up to this many independent sums.
_PARTIAL_SUM_COUNT = 128
# With few input channels, a matrix product per slice is faster than oneDNN's 3D convolution in float32.
_MAX_UNFOLDED_CHANNELS = 2


class DynamicUNet(nn.Module):
    """Its tensors have nnU-Net's names, without the aliases. A region gets a background logit of 0."""

    def __init__(self, model_config: ModelConfig) -> None:
        super().__init__()
        self.config, structures = model_config.network, model_config.structures
        assert self.config.dynamic_unet is not None
        self.has_regions = bool(structures[0].region)
        output_count = len(structures) if self.has_regions else count_outputs(structures)
        network = _build_network(self.config, self.config.dynamic_unet, model_config.input_channel_count, output_count)
        self.encoder, self.decoder = network.encoder, network.decoder
        del self.decoder.encoder
        for block in list(self.modules()):
            if hasattr(block, "all_modules"):  # keep `forward`, and register its layers only under their own names
                layers = block.all_modules
                del block.all_modules
                object.__setattr__(block, "all_modules", layers)
        self.memory_format = torch.channels_last if self.config.spatial_dims == 2 else torch.channels_last_3d

    def forward(self, images: Tensor) -> Tensor:
        features = images.transpose(1, 2).flatten(0, 1) if self.config.spatial_dims == 2 else images
        logits = self.decoder(self.encoder(features.contiguous(memory_format=self.memory_format)))
        if self.has_regions:
            logits = torch.stack([torch.zeros_like(logits), logits], dim=2).flatten(1, 2)
        return logits.unflatten(0, (len(images), -1)).transpose(1, 2) if self.config.spatial_dims == 2 else logits

    def to_inference(self, device: torch.device) -> DynamicUNet:
        """Return a copy on `device`, with faster layers if that is a CPU."""
        network = copy.deepcopy(self).eval().requires_grad_(False).to(device)
        if device.type != "cpu":
            return network
        norm_type = _INSTANCE_NORM_TYPES[self.config.spatial_dims]
        blocks: list[Any] = [
            block for block in network.modules() if isinstance(getattr(block, "norm", None), norm_type)
        ]
        for block in blocks:
            block.conv.bias = None  # the normalization subtracts it, and in bfloat16 it would only cost precision
            block.norm = block.all_modules[1] = ChannelsLastInstanceNorm(block.norm)
            if block is blocks[0]:
                block.conv = block.all_modules[0] = Float32InputConvolution(block.conv)
        return network


class Float32InputConvolution(nn.Module):
    """The first convolution, without a bias. In float32, it halves the error that bfloat16 causes in the masks."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.convolution = convolution

    @torch.autocast("cpu", enabled=False)
    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 4 or images.shape[1] > _MAX_UNFOLDED_CHANNELS:
            return self.convolution(images)
        weight, padding = self.convolution.weight, self.convolution.padding
        patches = nn.functional.pad(images, [size for size in reversed(padding) for _ in range(2)])
        for dim, size in enumerate(weight.shape[2:], start=2):
            patches = patches.unfold(dim, size, 1)
        output, matrix = images.new_empty(len(images), *images.shape[2:], len(weight)), weight.flatten(1).T
        for sample, sample_output in zip(patches, output, strict=True):
            for columns, plane in zip(sample.permute(1, 0, 4, 5, 6, 2, 3), sample_output, strict=True):
                torch.mm(columns.reshape(len(matrix), -1).T, matrix, out=plane.view(-1, len(weight)))
        return output.movedim(-1, 1)


class ChannelsLastInstanceNorm(nn.Module):
    """In-place instance normalization for inference on a CPU.

    PyTorch's copies a channels-last input twice. Its batch and group normalization do not, but they add all voxels
    in one float32 sum, which made the variance of a 32 x 128 x 128 patch wrong by up to 17%.
    """

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.bias, self.epsilon = norm.weight, norm.bias, norm.eps

    def forward(self, features: Tensor) -> Tensor:
        channel_count = features.shape[1]
        sum_count = math.gcd(features[0, 0].numel(), _PARTIAL_SUM_COUNT)
        output = features.movedim(1, -1).contiguous()
        unused = torch.empty(0), torch.empty(0)
        for sample in output:
            rows = sample.view(-1, sum_count * channel_count)
            # The running statistics only select float32 results.
            running_mean, running_variance = torch.zeros(2, rows.shape[1])
            statistics = torch.batch_norm_update_stats(rows, running_mean, running_variance, 0.0)
            means, variances = (values.view(sum_count, channel_count) for values in statistics)
            variance_of_means, mean = torch.var_mean(means, dim=0, correction=0)
            variance, voxels = variances.mean(0) + variance_of_means, sample.view(-1, channel_count)
            torch.native_batch_norm(
                voxels, self.weight, self.bias, mean, variance, False, 0.0, self.epsilon, out=(voxels, *unused)
            )
        return output.movedim(-1, 1)


def estimate_flop_per_voxel(config: NetworkConfig) -> float:
    """Count the encoder's convolutions, and three per level for the decoder, whose first has twice the inputs."""
    flop, voxel_count = 0.0, 1.0
    for level in config.levels:
        voxel_count /= math.prod(level.stride)
        flop += 2 * voxel_count * level.feature_count**2 * math.prod(level.kernel_size) * (level.block_count + 4)
    return flop


def _build_network(config: NetworkConfig, options: DynamicUNetConfig, channel_count: int, output_count: int) -> Any:
    try:
        from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
    except ModuleNotFoundError as error:
        raise InputError(
            f"An nnU-Net model requires autoseg's extra `nnunet` ({error}). "
            "Install it with `pip install dynamic-network-architectures`."
        ) from error
    dims, levels = config.spatial_dims, config.levels
    is_instance_norm = options.normalization == "InstanceNorm"
    return (PlainConvUNet if options.class_name == "PlainConvUNet" else ResidualEncoderUNet)(
        channel_count,
        len(levels),
        [level.feature_count for level in levels],
        LAYER_TYPES[dims].convolution,
        [list(level.kernel_size[-dims:]) for level in levels],
        [list(level.stride[-dims:]) for level in levels],
        [level.block_count + 1 for level in levels],
        output_count,
        list(options.decoder_convolution_counts),
        conv_bias=options.convolution_bias,
        norm_op=_INSTANCE_NORM_TYPES[dims] if is_instance_norm else LAYER_TYPES[dims].batch_norm,
        norm_op_kwargs={"eps": options.normalization_epsilon, "affine": options.normalization_affine},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"negative_slope": options.negative_slope, "inplace": True},
    )
