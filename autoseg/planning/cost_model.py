"""Analytical estimates of the run time and peak memory of a model configuration."""

import math
from dataclasses import dataclass

from autoseg.core.dataset import count_outputs
from autoseg.schemas.network import NetworkConfig
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.task import DeviceProfile

# Costs outside the convolutions, in units of one activation's memory traffic during a training step.
_VALUES_PER_CHANNEL = 30.0  # cropping and augmentation of an input voxel
_VALUES_PER_OUTPUT = 12.0  # target and loss of an output voxel
_VALUES_PER_WEIGHT = 8.0  # optimizer update

# Library code, workspaces and memory reserved by the allocator.
RUNTIME_BYTES = 1e9
_STARTUP_SECONDS = 4.0
_IO_SECONDS_PER_CASE = 0.01
_IO_SECONDS_PER_VOXEL = 1.5e-8  # reading or writing, and resampling


@dataclass(frozen=True)
class ForwardCost:
    """The cost of one forward pass."""

    flops: float  # per patch voxel
    activation_count: float  # convolution outputs per patch voxel
    weight_count: float


def compute_forward_cost(network_config: NetworkConfig, channel_count: int) -> ForwardCost:
    flops = activation_count = weight_count = 0.0
    voxel_fraction = 1.0
    levels = network_config.levels
    input_features, skip_feature_counts = network_config.compute_feature_counts(channel_count)
    for index, (level, skip_features) in enumerate(zip(levels, skip_feature_counts, strict=True)):
        is_bottleneck, features = index == len(levels) - 1, level.feature_count
        voxel_fraction /= math.prod(level.stride)
        if is_bottleneck:
            inner_block_count = level.block_count + len(network_config.dilations)
            upsampled_count = concatenated_features = 0
        else:
            inner_block_count = level.block_count + 1 + network_config.decoder_block_count
            upsampled_count = 1
            concatenated_features = skip_features if network_config.skip_connection == "concatenate" else 0
        total_input_features = input_features + inner_block_count * features + concatenated_features
        level_weights = math.prod(level.kernel_size) * features * total_input_features
        if index == 0 and not is_bottleneck and network_config.pointwise_last_block:
            level_weights -= (math.prod(level.kernel_size) - 1) * features * (features + concatenated_features)
        if index > 0:  # the transposed convolution to the level above
            level_weights += math.prod(level.stride) * features * levels[index - 1].feature_count
        weight_count += level_weights
        flops += 2 * level_weights * voxel_fraction
        level_activations = features * (1 + inner_block_count + upsampled_count) + concatenated_features
        activation_count += level_activations * voxel_fraction
        input_features = skip_features
    return ForwardCost(flops, activation_count, weight_count)


def compute_step_cost(model_config: ModelConfig) -> tuple[float, float]:
    """Return the teraflops and the memory traffic, in billions of values, of the mean training step."""
    network, training = model_config.network, model_config.training
    cost = compute_forward_cost(network, len(model_config.channels))
    batch_voxels = training.mean_batch_voxels
    input_count = len(model_config.channels) * (2 * network.context_slice_count + 1)
    output_count = count_outputs(model_config.structures)
    values_per_voxel = cost.activation_count + _VALUES_PER_CHANNEL * input_count + _VALUES_PER_OUTPUT * output_count
    teraflops = 3 * cost.flops * batch_voxels / 1e12
    return teraflops, (values_per_voxel * batch_voxels + _VALUES_PER_WEIGHT * cost.weight_count) / 1e9


def estimate_step_seconds(model_config: ModelConfig, profile: DeviceProfile) -> float:
    teraflops, gigavalues = compute_step_cost(model_config)
    # About half of the host's work on a patch is repeated for each channel.
    sample_count = model_config.training.batch_size * (1 + len(model_config.channels)) / 2
    return (
        profile.seconds_per_step
        + sample_count * profile.seconds_per_sample
        + teraflops * profile.seconds_per_teraflop
        + gigavalues * profile.seconds_per_gigavalue
    )


def estimate_inference_seconds(model_config: ModelConfig, profile: DeviceProfile, voxel_count: float) -> float:
    """`voxel_count` is measured at the target spacing."""
    cost = compute_forward_cost(model_config.network, len(model_config.channels))
    values_per_voxel = (cost.activation_count + _VALUES_PER_OUTPUT * count_outputs(model_config.structures)) / 3
    return voxel_count * (
        cost.flops * profile.seconds_per_teraflop / 1e12 + values_per_voxel * profile.seconds_per_gigavalue / 1e9
    )


def estimate_io_seconds(case_count: float, voxels_per_case: float) -> float:
    """Include process start-up."""
    return _STARTUP_SECONDS + case_count * (_IO_SECONDS_PER_CASE + voxels_per_case * _IO_SECONDS_PER_VOXEL)


def estimate_training_bytes(model_config: ModelConfig, bytes_per_value: int = 2) -> float:
    """Estimate the peak tensor memory of a training step, excluding `RUNTIME_BYTES`."""
    network, training, channel_count = model_config.network, model_config.training, len(model_config.channels)
    cost = compute_forward_cost(network, channel_count)
    # Saved for the backward pass: two tensors per convolution, a third for SiLU, the max pooling indices,
    # and seven full-resolution tensors per output for the loss.
    tensors_per_convolution = 2.8 if network.activation == "silu" else 2
    pooling_index_bytes = 1.1 if network.downsampling == "max_pool" else 0
    bytes_per_activation = tensors_per_convolution * bytes_per_value + pooling_index_bytes
    bytes_per_voxel = (
        bytes_per_activation * cost.activation_count + 29 * count_outputs(model_config.structures) + 8 * channel_count
    )
    return training.batch_size * math.prod(training.patch_size) * bytes_per_voxel + 11 * cost.weight_count


def estimate_inference_bytes_per_voxel(model_config: ModelConfig) -> float:
    return 16 * model_config.network.levels[0].feature_count + 12 * count_outputs(model_config.structures)
