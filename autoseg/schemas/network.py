"""The network architecture in a plan, and the value types that the plan's sections have in common."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from autoseg.core.records import FrozenModel

Axis = Literal[0, 1, 2]
Fraction = Annotated[float, Field(ge=0, le=1)]
Size3D = tuple[PositiveInt, PositiveInt, PositiveInt]


def make_import_field(default: Any, description: str) -> Any:
    """Declare a value that only imported models set. Its default is not written, so plan.json does not list it."""
    return Field(default=default, description=description, exclude_if=lambda value: value == default)


class LevelConfig(FrozenModel):
    """One resolution level of the U-Net."""

    feature_count: PositiveInt = Field(description="Feature channels of each convolution.")
    stride: Size3D = Field(description="Downsampling factor from the previous level, per axis.")
    kernel_size: Size3D = Field(description="Convolution kernel size per axis, in voxels. Each must be odd.")
    block_count: NonNegativeInt = Field(description="Encoder convolutions after the first.")

    @model_validator(mode="after")
    def _check_kernel_size(self) -> Self:
        if not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"kernel_size must be odd, got {list(self.kernel_size)}")
        return self


class DynamicUNetConfig(FrozenModel):
    """A U-Net of the package dynamic-network-architectures. In a residual encoder, `block_count` counts blocks."""

    class_name: Literal["PlainConvUNet", "ResidualEncoderUNet"] = Field(description="Class in that package.")
    decoder_convolution_counts: tuple[Annotated[int, Field(ge=1, le=64)], ...] = Field(
        description="Convolutions of each decoder level, from the lowest resolution up."
    )
    convolution_bias: bool = Field(description="Whether the convolutions have a bias.")
    normalization: Literal["InstanceNorm", "BatchNorm"] = Field(description="Normalization layer.")
    normalization_epsilon: PositiveFloat = Field(description="Added to the variance.")
    normalization_affine: bool = Field(description="Whether the normalization has a weight and a bias.")
    negative_slope: NonNegativeFloat = Field(description="Negative slope of the leaky ReLU.")


class NetworkConfig(FrozenModel):
    """The U-Net architecture."""

    spatial_dims: Literal[2, 3] = Field(description="Spatial dimensions of the convolutions.")
    context_slice_count: NonNegativeInt = Field(
        default=0, description="2D only: adjacent slices on each side that are stacked as input channels."
    )
    levels: tuple[LevelConfig, ...] = Field(min_length=1, description="Resolution levels, from full resolution down.")
    dilations: tuple[PositiveInt, ...] = Field(
        default=(), description="Dilation rate of each additional convolution in the bottleneck."
    )
    sum_bottleneck_outputs: bool = Field(
        default=False, description="Whether the bottleneck returns the sum of the outputs of all its convolutions."
    )
    decoder_block_count: NonNegativeInt = Field(
        default=0, description="Convolutions after the first in each decoder level."
    )
    pointwise_last_block: bool = Field(
        default=False, description="Whether the full-resolution decoder level's first convolution has kernel size 1."
    )
    activation: Literal["relu", "silu"] = Field(default="relu", description="Activation function.")
    downsampling: Literal["stride", "max_pool"] = Field(
        default="stride", description="Strided convolution or max pooling."
    )
    skip_connection: Literal["add", "concatenate"] = Field(
        default="add", description="How skip connections are merged, within a level and from encoder to decoder."
    )
    weight_init_scale: PositiveFloat = Field(
        default=1.0, description="Factor on PyTorch's default initial weights of the inner convolutions."
    )
    merged_output_indices: tuple[NonNegativeInt, ...] = Field(
        default=(),
        description="For each additional channel of the head, the output channel to which its probability is added. "
        "Fine-tuning keeps the source model's other structures this way, as parts of the background.",
    )
    dynamic_unet: DynamicUNetConfig | None = make_import_field(
        None, "If set, this network is built from `spatial_dims` and `levels`, and the other values have no effect."
    )

    @property
    def size_divisor(self) -> tuple[int, ...]:
        """The input size along each axis must be a multiple of this."""
        return tuple(math.prod(level.stride[axis] for level in self.levels) for axis in range(3))

    def compute_feature_counts(self, channel_count: int) -> tuple[int, list[int]]:
        """Return the feature count of the encoder's input, and that of each level's output."""
        # oneDNN's weight gradient is eight times slower for one input channel than for two.
        counts = [max(2, channel_count * (2 * self.context_slice_count + 1))]
        for level in self.levels[:-1]:
            skip_count = counts[-1] if self.skip_connection == "concatenate" else 0
            counts.append(level.feature_count + skip_count)
        return counts[0], [*counts[1:], self.levels[-1].feature_count]

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if self.levels[0].stride != (1, 1, 1):
            raise ValueError(f"the first level's stride must be [1, 1, 1], got {list(self.levels[0].stride)}")
        if self.spatial_dims == 2 and any(level.stride[0] * level.kernel_size[0] > 1 for level in self.levels):
            raise ValueError("a 2D network needs stride and kernel_size 1 on the first axis")
        if self.spatial_dims == 3 and self.context_slice_count:
            raise ValueError(f"context_slice_count must be 0 in a 3D network, got {self.context_slice_count}")
        return self
