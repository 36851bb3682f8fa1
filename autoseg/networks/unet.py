"""One U-Net for 2D and 3D, built from a NetworkConfig, and the layout of its output channels.

The attribute names of submodules are the tensor names in model and checkpoint files: do not rename them.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from autoseg.core.dataset import count_outputs, get_structure_groups
from autoseg.core.geometry import LEFT_RIGHT_AXIS
from autoseg.schemas.network import LevelConfig, NetworkConfig
from autoseg.schemas.plan import ModelConfig


class LayerTypes(NamedTuple):
    convolution: Any
    transposed_convolution: Any
    batch_norm: Any
    max_pool: Any


LAYER_TYPES = {
    2: LayerTypes(nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, functional.max_pool2d),
    3: LayerTypes(nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, functional.max_pool3d),
}


class ConvBlock(nn.Module):
    """Convolution, batch normalization and activation. A residual block adds its input before the activation."""

    def __init__(
        self,
        config: NetworkConfig,
        in_channels: int,
        level: LevelConfig,
        *,
        strided: bool = False,
        residual: bool = False,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        layer_types, kernel_size = LAYER_TYPES[config.spatial_dims], level.kernel_size[-config.spatial_dims :]
        self.convolution = layer_types.convolution(
            in_channels,
            level.feature_count,
            kernel_size,
            stride=level.stride[-config.spatial_dims :] if strided else 1,
            padding=[size // 2 * dilation for size in kernel_size],
            dilation=dilation,
            bias=False,
        )
        self.norm = layer_types.batch_norm(level.feature_count)
        self.activation, self.residual = config.activation, residual

    def forward(self, features: Tensor) -> Tensor:
        output = self.norm(self.convolution(features))
        if self.residual:
            output.add_(features)
        if self.activation == "relu":
            return output.relu_()
        # SiLU's gradient depends on its input, so autograd would copy the input of an in-place call.
        return functional.silu(output, inplace=not output.requires_grad)


def _build_extra_blocks(config: NetworkConfig, level: LevelConfig, dilations: list[int]) -> list[ConvBlock]:
    """Build the blocks that follow a level's first block, one per dilation rate."""
    residual = config.skip_connection == "add"
    return [ConvBlock(config, level.feature_count, level, residual=residual, dilation=rate) for rate in dilations]


class EncoderLevel(nn.ModuleList):
    """Downsamples the previous level's output and applies this level's blocks."""

    def __init__(self, config: NetworkConfig, index: int, in_channels: int) -> None:
        level, is_bottleneck = config.levels[index], index == len(config.levels) - 1
        dilations = [1] * level.block_count
        if is_bottleneck:
            dilations += config.dilations
        first_block = ConvBlock(config, in_channels, level, strided=config.downsampling == "stride")
        super().__init__([first_block, *_build_extra_blocks(config, level, dilations)])
        self.pool_size = level.stride[-config.spatial_dims :] if index and config.downsampling == "max_pool" else None
        self.sums_outputs = is_bottleneck and config.sum_bottleneck_outputs
        self.concatenates_input = not is_bottleneck and config.skip_connection == "concatenate"

    def forward(self, features: Tensor) -> Tensor:
        if self.pool_size:
            features = LAYER_TYPES[len(self.pool_size)].max_pool(features, self.pool_size)
        output, block_outputs = features, []
        for block in self:
            output = block(output)
            if self.sums_outputs:
                block_outputs.append(output)
        if self.sums_outputs:
            output = sum(block_outputs[:-1], output)
        return torch.cat([features, output], dim=1) if self.concatenates_input else output


class UNet(nn.Module):
    """Maps images of shape (batch, channels, depth, height, width) to logits in the order of OutputLayout.

    A 2D network runs on each slice, with `context_slice_count` slices on either side as extra input channels. Its
    output is shorter than its input by that many slices at both ends of the depth axis.
    """

    def __init__(self, config: NetworkConfig, channel_count: int, output_count: int) -> None:
        super().__init__()
        self.config = config
        levels, layer_types = config.levels, LAYER_TYPES[config.spatial_dims]
        input_feature_count, feature_counts = config.compute_feature_counts(channel_count)
        self.encoder = nn.ModuleList(
            EncoderLevel(config, index, in_channels)
            for index, in_channels in enumerate([input_feature_count, *feature_counts[:-1]])
        )
        self.upsample, self.decoder, self.refine = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for coarser, level, skip_channels in zip(levels[:0:-1], levels[-2::-1], feature_counts[-2::-1], strict=True):
            stride, in_channels = coarser.stride[-config.spatial_dims :], level.feature_count
            if config.skip_connection == "concatenate":
                in_channels += skip_channels
            self.upsample.append(
                layer_types.transposed_convolution(
                    coarser.feature_count, level.feature_count, stride, stride, bias=False
                )
            )
            is_pointwise = config.pointwise_last_block and len(self.upsample) == len(levels) - 1
            self.decoder.append(
                ConvBlock(config, in_channels, level.replace(kernel_size=(1, 1, 1)) if is_pointwise else level)
            )
            self.refine.append(nn.Sequential(*_build_extra_blocks(config, level, [1] * config.decoder_block_count)))
        head_channels = output_count + len(config.merged_output_indices)
        self.head = layer_types.convolution(levels[0].feature_count, head_channels, 1)
        for weight in self.get_inner_weights():
            weight.detach().mul_(config.weight_init_scale)
        self.memory_format = torch.channels_last if config.spatial_dims == 2 else torch.channels_last_3d
        self.to(memory_format=self.memory_format)

    @classmethod
    def from_config(cls, model_config: ModelConfig, seed: int = 0) -> UNet:
        """Initialize the weights from `seed`, leaving the global random generator unchanged."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return cls(model_config.network, len(model_config.channels), count_outputs(model_config.structures))

    def forward(self, images: Tensor) -> Tensor:
        features = images
        if self.config.spatial_dims == 2:
            slice_stacks = images.unfold(2, 2 * self.config.context_slice_count + 1, 1)
            features = slice_stacks.permute(0, 2, 1, 5, 3, 4).flatten(2, 3).flatten(0, 1)
        if features.shape[1] == 1:  # see NetworkConfig.compute_feature_counts
            features = torch.cat([features, torch.zeros_like(features)], dim=1)
        features = features.contiguous(memory_format=self.memory_format)
        skips = []
        for level in self.encoder:
            features = level(features)
            skips.append(features)
        skips.pop()
        for upsample, block, refine in zip(self.upsample, self.decoder, self.refine, strict=True):
            features = refine(block(self._apply_skip_connection(upsample(features), skips.pop())))
        logits = self._merge_outputs(self.head(features))
        return logits.unflatten(0, (len(images), -1)).transpose(1, 2) if self.config.spatial_dims == 2 else logits

    def _apply_skip_connection(self, features: Tensor, skip: Tensor) -> Tensor:
        return features.add_(skip) if self.config.skip_connection == "add" else torch.cat([features, skip], dim=1)

    def _merge_outputs(self, logits: Tensor) -> Tensor:
        """Add the probability of each extra head channel to the output in `merged_output_indices`."""
        extra_count = len(self.config.merged_output_indices)
        if not extra_count:
            return logits
        channels = list(logits.float().unbind(1))
        for index, extra_channel in zip(self.config.merged_output_indices, channels[-extra_count:], strict=True):
            channels[index] = torch.stack([channels[index], extra_channel]).logsumexp(0)
        return torch.stack(channels[:-extra_count], dim=1)

    def get_inner_weights(self) -> list[nn.Parameter]:
        """Return the weights of all convolutions except the first and the head."""
        weights = [weight for weight in self.parameters() if weight.ndim > 1]
        return weights[1:-1]

    def fuse_batch_norm(self) -> UNet:
        """Return a copy for inference, with each batch normalization fused into its convolution."""
        network = copy.deepcopy(self).eval()
        for block in list(network.modules()):
            if isinstance(block, ConvBlock):
                block.convolution = nn.utils.fuse_conv_bn_eval(block.convolution, block.norm)
                block.norm = nn.Identity()
        return network.requires_grad_(False)

    def to_inference(self, device: torch.device) -> UNet:
        return self.fuse_batch_norm().to(device)


class OutputLayout:
    """The network's output channels: for each structure group, its background followed by its structures."""

    def __init__(self, model_config: ModelConfig) -> None:
        groups = get_structure_groups(model_config.structures)
        self.group_sizes = [len(group) + 1 for group in groups]
        names: list[str | None] = [name for group in groups for name in (None, *group)]
        self.channel_count = count_outputs(model_config.structures)
        self.background_channels = [channel for channel, name in enumerate(names) if name is None]
        self.structure_channels = {name: channel for channel, name in enumerate(names) if name is not None}
        self._left_right_axis = model_config.grid.axes.index(LEFT_RIGHT_AXIS)
        self._has_large_rotations = any(
            stage.augmentation.rotate_90 or max(stage.augmentation.rotation_degrees) >= 90
            for stage in model_config.training.stages
        )
        self._contralateral_channels = list(range(self.channel_count))
        for structure in model_config.structures:
            contralateral_channel = self.structure_channels[structure.contralateral or structure.name]
            self._contralateral_channels[self.structure_channels[structure.name]] = contralateral_channel

    def get_flip_permutation(self, axes: Sequence[int]) -> list[int]:
        """Return the permutation of output channels that goes with flipping `axes`."""
        # A 180-degree rotation turns any flip into a left-right flip, so only handedness then identifies the side.
        swaps_sides = len(axes) % 2 == 1 if self._has_large_rotations else self._left_right_axis in axes
        return self._contralateral_channels if swaps_sides else list(range(self.channel_count))
