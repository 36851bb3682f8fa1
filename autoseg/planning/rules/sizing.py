"""Rules for one capacity tier: spacing, patch size, batch size, augmentation and training schedule."""

import math
from dataclasses import dataclass

import numpy as np

from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.rules.components import is_multifocal
from autoseg.planning.rules.geometry import (
    SPACING_TOLERANCE,
    DatasetGeometry,
    compute_isotropic_patch_size,
    compute_receptive_field,
    plan_network,
    to_size_3d,
)
from autoseg.preprocessing.preprocessor import ANISOTROPY_THRESHOLD
from autoseg.schemas.network import NetworkConfig
from autoseg.schemas.plan import Configuration, InferenceConfig, ModelConfig
from autoseg.schemas.training import AugmentationConfig, LossConfig, StageConfig, TrainingConfig


@dataclass(frozen=True)
class CapacityTier:
    batch_voxels: int  # the mean over the steps
    feature_count: int  # at full resolution
    block_count: int  # residual convolutions per lower level
    min_steps: int  # with fewer steps, the previous tier is more accurate in the same time


@dataclass(frozen=True)
class AugmentationStatistics:
    """The dataset statistics that determine sampling, augmentation and loss."""

    foreground_fraction: float
    mirror_axes: list[int]  # anatomical
    channel_gains: dict[str, float]
    structures_with_negatives: tuple[str, ...] = ()
    max_zoom: float = SPACING_TOLERANCE
    has_contralateral_pairs: bool = False
    has_laterality: bool = False  # a structure name specifies left or right, whether paired or not
    has_canonical_orientation: bool = False
    multifocal_structures: tuple[str, ...] = ()


# The field of view grows before the feature count, and both before the step count.
CAPACITY_TIERS = (
    CapacityTier(2 * 32**3, 16, 1, 0),
    CapacityTier(2 * 40**3, 16, 2, 1200),
    CapacityTier(2 * 48**3, 16, 2, 1800),
    CapacityTier(2 * 56**3, 16, 2, 2400),
    CapacityTier(2 * 64**3, 16, 2, 2800),
    CapacityTier(2 * 80**3, 16, 2, 3200),
    CapacityTier(2 * 96**3, 16, 2, 3600),
    CapacityTier(2 * 96**3, 32, 2, 4500),
    CapacityTier(2 * 128**3, 32, 2, 5500),
    CapacityTier(2 * 160**3, 32, 3, 12_000),
    CapacityTier(2 * 192**3, 48, 3, 25_000),
)

# These tables are indexed by spatial_dims.
_TARGET_WINDOW_OVERLAP = {2: 64, 3: 32}  # in voxels along the finest axis
# Patch extent over foreground extent. It covers larger patients, and 2D needs more context for localization.
_CONTEXT_FACTOR = {2: 2.0, 3: 1.5}
_SUFFICIENT_THICKNESS_VOXELS = {2: 7, 3: 10}
_BATCH_SIZE_RANGE = {2: (8, 64), 3: (2, 8)}

# The voxel count of a grown patch, relative to the mean over the steps.
_PATCH_GROWTH_FACTOR = 2.2
_MIN_INITIAL_PATCH_VOXELS = 32**3

_MAX_ZOOM = 1.5
_COMPONENT_SAMPLING_EXPONENT = 0.75
_MIN_2D_PATCH_WIDTH_LIMIT = 128
_COARSENING_FACTORS = [1.0, *(SPACING_TOLERANCE * 1.1**exponent for exponent in range(1, 30))]

# From this epoch count, training is limited by data instead of time and starts to overfit.
_MIN_EPOCHS_FOR_WEIGHT_AVERAGING = 10
# From this epoch count, reducing the augmentation would increase overfitting.
_MAX_EPOCHS_FOR_REDUCED_AUGMENTATION = 50
_MAX_STEPS_FOR_LOW_MOMENTUM = 1000


def compute_max_zoom(fingerprint: Fingerprint) -> float:
    """Derive the zoom augmentation from the variation of structure diameter between cases."""
    volume_ratios = []
    for structure in fingerprint.structures:
        if is_multifocal(fingerprint, structure.name):  # its volume follows the number of lesions, not their size
            volume_ratios.append(1.0)
            continue
        volumes_ml = [instance.volume_ml for instance in fingerprint.get_structure_fingerprints(structure.name)]
        volume_ratios.append(np.percentile(volumes_ml, 95) / np.percentile(volumes_ml, 5))
    return round(float(np.clip(np.median(volume_ratios) ** (1 / 6), SPACING_TOLERANCE, _MAX_ZOOM)), 2)


def compute_spacing_candidates(geometry: DatasetGeometry, spatial_dims: int, tier: CapacityTier) -> list[np.ndarray]:
    """Return the preferred target spacing, followed by coarser fallbacks that shorten validation.

    The preferred spacing is the finest at which a patch covers half the foreground extent and 1/128 of the image,
    provided that the median structure stays 8 voxels thick and the thinnest 3. While the thinnest structure stays
    `_SUFFICIENT_THICKNESS_VOXELS` thick, it is coarsened until a patch covers the foreground with a margin.
    """
    min_thickness, foreground_extent = geometry.mean_thicknesses_mm.min(axis=0), geometry.foreground_extent_mm
    axes = slice(-spatial_dims, None)

    max_spacing = np.minimum(np.median(geometry.mean_thicknesses_mm, axis=0) / 8, min_thickness / 3)
    for factor in _COARSENING_FACTORS:
        spacing = geometry.coarsen_spacing(spatial_dims, factor, max_spacing)
        patch_size, image_shape = _compute_patch_size(geometry, spacing, spatial_dims, tier)
        coverage = np.minimum(patch_size * spacing / foreground_extent, 1)[axes].prod() ** (1 / spatial_dims)
        if coverage >= 0.5 and patch_size.prod() >= image_shape.prod() / 128:
            break

    max_spacing = min_thickness / _SUFFICIENT_THICKNESS_VOXELS[spatial_dims]
    for factor in _COARSENING_FACTORS:
        spacing = np.maximum(spacing, geometry.coarsen_spacing(spatial_dims, factor, max_spacing))
        patch_size, image_shape = _compute_patch_size(geometry, spacing, spatial_dims, tier)
        target_size = np.minimum(_CONTEXT_FACTOR[spatial_dims] * foreground_extent / spacing, image_shape)
        if (patch_size >= target_size)[axes].all():
            break

    if (spacing <= geometry.native_spacing * SPACING_TOLERANCE).all():
        spacing = geometry.native_spacing
    candidates = [
        np.maximum(spacing, geometry.coarsen_spacing(spatial_dims, factor, min_thickness / 2))
        for factor in _COARSENING_FACTORS
    ]
    return list(np.unique(candidates, axis=0))


def build_configuration(
    geometry: DatasetGeometry,
    spacing: np.ndarray,
    spatial_dims: int,
    tier: CapacityTier,
    statistics: AugmentationStatistics,
) -> Configuration:
    """`steps` and `max_tile_voxels` depend on the device, so they are set to their minimum."""
    target_size, image_shape = _compute_patch_size(geometry, spacing, spatial_dims, tier)
    if spatial_dims == 2:
        target_size = np.minimum(target_size, _compute_max_2d_patch_width(geometry, spacing, image_shape, tier))
    network = plan_network(target_size, spacing, spatial_dims, tier.feature_count, tier.block_count)
    network = _add_dilations(network, np.minimum(geometry.foreground_extent_mm / spacing, target_size), target_size)
    # Runs in the lowest tier are too short to benefit from context slices.
    if spatial_dims == 2 and np.median(geometry.shapes[:, 0]) > 2 and tier != CAPACITY_TIERS[0]:
        network = network.replace(context_slice_count=1)
    patch_size = _round_patch_size(target_size, network)
    batch_size = np.clip(round(tier.batch_voxels / patch_size.prod()), *_BATCH_SIZE_RANGE[spatial_dims])
    foreground_probability = np.clip(0.15 - 0.22 * math.log10(statistics.foreground_fraction), 0.2, 0.8)
    loss = LossConfig(skip_dice_if_absent=statistics.structures_with_negatives)
    if statistics.multifocal_structures:
        loss = loss.replace(dice_weight=0.5, sample_dice_weight=0.5)
    stage = StageConfig(
        steps=1,
        augmentation=_plan_augmentation(geometry, spacing, spatial_dims, statistics),
        loss=loss,
        frozen_batch_norm_fraction=0.3,
    )
    return Configuration(
        grid=geometry.build_grid_config(spacing, spatial_dims),
        network=network,
        training=TrainingConfig(
            patch_size=to_size_3d(patch_size),
            batch_size=int(batch_size),
            foreground_probability=round(float(foreground_probability), 2),
            component_sampling_exponents=dict.fromkeys(statistics.multifocal_structures, _COMPONENT_SAMPLING_EXPONENT),
            stages=(stage,),
        ),
        inference=_plan_inference(patch_size, spacing, spatial_dims),
    )


def apply_large_image_rules(
    configuration: Configuration, geometry: DatasetGeometry, spacing: np.ndarray, tier: CapacityTier
) -> Configuration:
    """If the images are much larger than a 3D patch, trade full-resolution layers and early context for late context.

    Two of the three full-resolution convolutions are removed, which are 40% of the arithmetic. The patch starts smaller
    and ends larger, at the same mean cost.
    """
    network, training = configuration.network, configuration.training
    target_size, image_shape = _compute_patch_size(geometry, spacing, network.spatial_dims, tier)
    mean_voxels = float(target_size.prod())
    if network.spatial_dims == 2 or image_shape.prod() <= _PATCH_GROWTH_FACTOR * mean_voxels:
        return configuration
    first_level, *other_levels = network.levels
    network = network.replace(levels=[first_level.replace(block_count=0), *other_levels], pointwise_last_block=True)
    final_fraction, final_voxels = training.stages[0].frozen_batch_norm_fraction, _PATCH_GROWTH_FACTOR * mean_voxels
    initial_voxels = (mean_voxels - final_fraction * final_voxels) / (1 - final_fraction)
    if initial_voxels < _MIN_INITIAL_PATCH_VOXELS:
        return configuration.replace(network=network)
    initial_size, final_size = (
        _round_patch_size(compute_isotropic_patch_size(voxel_count, spacing, image_shape), network)
        for voxel_count in (initial_voxels, final_voxels)
    )
    return configuration.replace(
        network=network,
        training=training.replace(patch_size=to_size_3d(final_size)).replace_stage(
            0, initial_patch_size=to_size_3d(initial_size)
        ),
        inference=_plan_inference(final_size, spacing, network.spatial_dims),
    )


def apply_schedule_rules(model_config: ModelConfig, epoch_count: float) -> ModelConfig:
    """Set the hyperparameters of a single-stage run that depend on its step count and `epoch_count`."""
    network, (stage,) = model_config.network, model_config.training.stages
    if epoch_count < _MAX_EPOCHS_FOR_REDUCED_AUGMENTATION:
        network = network.replace(weight_init_scale=0.4)
        stage = stage.replace(reduced_augmentation_fraction=0.3)
    if epoch_count >= _MIN_EPOCHS_FOR_WEIGHT_AVERAGING:
        stage = stage.replace(weight_averaging_fraction=stage.frozen_batch_norm_fraction)
    if stage.steps < _MAX_STEPS_FOR_LOW_MOMENTUM:
        stage = stage.replace(optimizer=stage.optimizer.replace(momentum=0.8))
    return model_config.replace(network=network, training=model_config.training.replace(stages=(stage,)))


def _compute_patch_size(
    geometry: DatasetGeometry, spacing: np.ndarray, spatial_dims: int, tier: CapacityTier
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractional patch size at the minimum batch size, and the median image shape at `spacing`."""
    image_shape = np.median(geometry.compute_resampled_shapes(spacing, spatial_dims), axis=0)
    if spatial_dims == 2:
        image_shape[0] = 1
        # A negligible slice spacing ensures that the first axis is clipped to one slice.
        spacing = np.array([float(spacing.min()) * 1e-6, *spacing.tolist()[1:]])
    min_batch_size, _ = _BATCH_SIZE_RANGE[spatial_dims]
    return compute_isotropic_patch_size(tier.batch_voxels / min_batch_size, spacing, image_shape), image_shape


def _round_patch_size(size: np.ndarray, network: NetworkConfig) -> np.ndarray:
    divisor = np.array(network.size_divisor)
    return np.maximum(np.round(size / divisor), 1) * divisor


def _plan_inference(patch_size: np.ndarray, spacing: np.ndarray, spatial_dims: int) -> InferenceConfig:
    return InferenceConfig(
        max_tile_voxels=int(patch_size.prod()),
        window_overlap=to_size_3d(_compute_window_overlap(patch_size, spacing, spatial_dims)),
        use_component_priors=True,
        adaptive_screening=True,
    )


def _compute_window_overlap(patch_size: np.ndarray, spacing: np.ndarray, spatial_dims: int) -> np.ndarray:
    """Context is a distance, so a coarser axis requires fewer voxels. Under a third of its patch may cost Dice."""
    finest_axis_overlap = _TARGET_WINDOW_OVERLAP[spatial_dims]
    equal_distance_overlap = np.round(finest_axis_overlap * spacing[-spatial_dims:].min() / spacing)
    overlap = np.minimum(np.maximum(equal_distance_overlap, patch_size // 3), finest_axis_overlap)
    return np.clip(overlap, patch_size // 4, patch_size // 2)


def _compute_max_2d_patch_width(
    geometry: DatasetGeometry, spacing: np.ndarray, image_shape: np.ndarray, tier: CapacityTier
) -> float:
    """A wider patch would add only background, so the remaining voxels go to the batch size."""
    required_width = np.maximum(_CONTEXT_FACTOR[2] * geometry.foreground_extent_mm / spacing, image_shape / 2)[1:].max()
    _, max_batch_size = _BATCH_SIZE_RANGE[2]
    return max(float(required_width), _MIN_2D_PATCH_WIDTH_LIMIT, math.sqrt(tier.batch_voxels / max_batch_size))


def _add_dilations(network: NetworkConfig, required_context: np.ndarray, patch_size: np.ndarray) -> NetworkConfig:
    """Dilate the bottleneck of a five-level network whose effective receptive field is below `required_context`."""
    effective_receptive_field = compute_receptive_field(network) / 2
    if len(network.levels) > 4 and (effective_receptive_field < required_context)[patch_size > 1].any():
        return network.replace(dilations=(2, 4))
    return network


def _plan_augmentation(
    geometry: DatasetGeometry, spacing: np.ndarray, spatial_dims: int, statistics: AugmentationStatistics
) -> AugmentationConfig:
    is_in_plane_only = spatial_dims == 2 or spacing[0] >= ANISOTROPY_THRESHOLD * spacing[1:].min()
    rotation_degrees = [30, 0, 0] if is_in_plane_only else [15, 15, 15]
    mirror_axes = sorted(geometry.axes.index(axis) for axis in statistics.mirror_axes)
    # Both in-plane flips compose to a 180-degree rotation, so the labels do not fix the orientation of the slices.
    is_oriented = statistics.has_contralateral_pairs or statistics.has_canonical_orientation
    if {1, 2} <= set(mirror_axes) and not is_oriented:
        rotation_degrees[0] = 180
    return AugmentationConfig.model_validate(
        {
            "mirror_axes": mirror_axes,
            "affine_probability": 0.75,
            "rotation_degrees": rotation_degrees,
            "max_zoom": statistics.max_zoom,
            "intensity_strength": 1.0,
            "channel_gains": statistics.channel_gains,
            "padding_probability": 0.25,
            # Without truncation, the network infers laterality from the body contour and fails on cropped images.
            "truncation_probability": 0.25 if statistics.has_laterality else 0,
            "channel_dropout_probability": 0.3,
        }
    )
