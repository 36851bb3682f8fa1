"""Published methods as plan values, scaled down only if the budget or the memory requires it.

docs/reference/presets.md lists the values that the papers do not specify.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from autoseg.core.errors import InputError
from autoseg.planning.context import MAX_VALIDATION_BUDGET_FRACTION, MIN_STEPS, CandidateConfig, PlanningContext
from autoseg.schemas.network import LevelConfig, NetworkConfig, Size3D
from autoseg.schemas.plan import Configuration, InferenceConfig, ModelConfig
from autoseg.schemas.preprocessing import ClaheConfig, GridConfig, NormalizationConfig
from autoseg.schemas.training import (
    AugmentationConfig,
    LossConfig,
    OptimizerConfig,
    StageConfig,
    TrainingConfig,
    ValidationConfig,
)

# If the budget allows fewer steps, the next smaller size is tried.
_MIN_STEPS_PER_SIZE = 2000
_MAX_LEARNING_RATE = 1e-3


class PresetSize(NamedTuple):
    """The patch keeps the paper's field of view, so a smaller `patch_width` implies a coarser spacing."""

    feature_count: int
    patch_width: int
    batch_size: int


@dataclass(frozen=True)
class Preset:
    configuration_name: Literal["2d", "3d"]
    normalization: NormalizationConfig
    build_configuration: Callable[[PlanningContext, PresetSize], Configuration]
    sizes: tuple[PresetSize, ...]  # in descending order, starting with the paper's
    rationale: dict[str, str]


def _build_ren2021(context: PlanningContext, size: PresetSize) -> Configuration:
    patches_per_case, patch_size = 64, (size.patch_width // 2, size.patch_width, size.patch_width)
    steps_per_epoch = math.ceil(
        context.training_case_count * patches_per_case / context.round_batch_size(size.batch_size)
    )
    spacing = round(128 / size.patch_width, 3)
    stage = StageConfig(
        steps=60 * steps_per_epoch,
        augmentation=AugmentationConfig(
            mirror_axes=(0, 1, 2), rotate_90=True, affine_probability=1, rotation_degrees=(30, 0, 0)
        ),
        loss=_build_dice_loss().replace(focal_weight=1),
        optimizer=_build_adam_optimizer(3e-5),
        validation=ValidationConfig(interval_steps=steps_per_epoch),
    )
    return Configuration(
        grid=GridConfig(spacing=(spacing, spacing, spacing)),
        network=NetworkConfig(
            spatial_dims=3,
            levels=_build_levels(4, size.feature_count, (2, 2, 2), (3, 3, 3)),
            decoder_block_count=1,
            downsampling="max_pool",
        ),
        training=TrainingConfig(
            patch_size=patch_size,
            batch_size=size.batch_size,
            foreground_probability=0,
            grid_sampling=True,
            patches_per_case=patches_per_case,
            stages=(stage,),
        ),
        inference=InferenceConfig(max_tile_voxels=math.prod(patch_size), window_overlap=(2, 2, 2), min_window_count=32),
    )


def _build_vesal2019(context: PlanningContext, size: PresetSize) -> Configuration:
    geometry, patch_width = context.geometry, size.patch_width
    training_slice_count = geometry.shapes[:, 0].mean() * context.training_case_count
    steps_per_epoch = math.ceil(training_slice_count / context.round_batch_size(size.batch_size))
    spacing = np.median(geometry.spacings, axis=0) * [1, 288 / patch_width, 288 / patch_width]
    *encoder_levels, bottleneck = _build_levels(5, size.feature_count, (1, 2, 2), (1, 3, 3))
    # If the slice axis differs between cases, it is unknown which flip swaps left and right.
    is_flip_ambiguous = geometry.slice_axis_first and context.augmentation_statistics.has_contralateral_pairs
    mirroring = AugmentationConfig(mirror_axes=() if is_flip_ambiguous else (1, 2))
    loss = _build_dice_loss().replace(include_background=True)
    validation = ValidationConfig(
        interval_steps=steps_per_epoch, learning_rate_decay_factor=0.2, decay_validation_count=5
    )
    dice_stage = StageConfig(
        steps=100 * steps_per_epoch,
        augmentation=mirroring,
        loss=loss,
        optimizer=_build_adam_optimizer(1e-4),
        validation=validation.replace(early_stopping_validation_count=10),
    )
    tversky_stage = StageConfig(
        steps=50 * steps_per_epoch,
        augmentation=mirroring.replace(
            affine_probability=1,
            rotation_degrees=(15, 0, 0),
            max_zoom=1.15,
            shift_fraction=0.1,
            shear_degrees=10,
            crop_fraction=0.1,
        ),
        loss=loss.replace(dice_weight=0, tversky_weight=1),
        optimizer=_build_adam_optimizer(1e-4),
        validation=validation,
    )
    return Configuration(
        # The paper does not resample, and its pixel spacings are within a factor of 1.4 of their median.
        grid=geometry.build_grid_config(spacing, 2).replace(
            spacing_tolerance=1.4 if patch_width == 288 else 1, crop_size=(patch_width, patch_width)
        ),
        network=NetworkConfig(
            spatial_dims=2,
            levels=(*encoder_levels, bottleneck.replace(block_count=0)),
            dilations=(2, 3, 4),
            sum_bottleneck_outputs=True,
            decoder_block_count=1,
            downsampling="max_pool",
            skip_connection="concatenate",
        ),
        training=TrainingConfig(
            patch_size=(1, patch_width, patch_width),
            batch_size=size.batch_size,
            foreground_probability=0,
            grid_sampling=True,
            stages=(dice_stage, tversky_stage),
        ),
        inference=InferenceConfig(
            max_tile_voxels=patch_width**2,
            window_overlap=(0, patch_width // 2, patch_width // 2),
            keep_largest_component=True,
        ),
    )


def _build_levels(level_count: int, feature_count: int, stride: Size3D, kernel_size: Size3D) -> tuple[LevelConfig, ...]:
    return tuple(
        LevelConfig(
            feature_count=feature_count * 2**depth,
            stride=stride if depth else (1, 1, 1),
            kernel_size=kernel_size,
            block_count=1,
        )
        for depth in range(level_count)
    )


def _build_dice_loss() -> LossConfig:
    return LossConfig(cross_entropy_weight=0, squared_denominator=False, smoothing=1e-5)


def _build_adam_optimizer(learning_rate: float) -> OptimizerConfig:
    return OptimizerConfig(
        muon_learning_rate=None,
        adam_learning_rate=learning_rate,
        adam_betas=(0.9, 0.999),
        warmup_steps=0,
        linear_decay=False,
    )


PRESETS = {
    "ren2021": Preset(
        configuration_name="3d",
        normalization=NormalizationConfig(include_background=True),
        build_configuration=_build_ren2021,
        sizes=(
            PresetSize(64, 128, 2),
            PresetSize(32, 128, 2),
            PresetSize(32, 64, 2),
            PresetSize(16, 64, 2),
            PresetSize(16, 48, 2),
            PresetSize(16, 32, 2),
        ),
        rationale={
            "normalization": "per-image z-score",
            "network": "residual 3D U-Net with 3 max pooling layers and additive skip connections",
            "sampling": "64 patches per case (a covering grid, the remainder on foreground); rotation and mirroring",
            "loss": "focal + Dice",
            "inference": "sliding window with at least 32 equally weighted patches",
        },
    ),
    "vesal2019": Preset(
        configuration_name="2d",
        normalization=NormalizationConfig(clahe=ClaheConfig(), include_background=True),
        build_configuration=_build_vesal2019,
        sizes=(
            PresetSize(32, 288, 8),
            PresetSize(16, 288, 8),
            PresetSize(16, 192, 4),
            PresetSize(8, 192, 4),
            PresetSize(8, 144, 4),
        ),
        rationale={
            "normalization": "per-slice CLAHE, then per-image z-score",
            "network": "2D U-Net with 4 max pooling layers, concatenated inputs and a summed, dilated bottleneck",
            "sampling": "all slices, center-cropped; mirroring, and affine augmentation in the second stage",
            "loss": "Dice until early stopping, then Tversky from the best checkpoint",
            "inference": "largest connected component of each structure",
        },
    ),
}


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"There is no preset {name}. Choose from: {', '.join(PRESETS)}.")
    return PRESETS[name]


def select_preset_candidate(preset: Preset, context: PlanningContext) -> tuple[CandidateConfig, dict[str, str]]:
    """Return the largest size that fits in memory and gets enough steps within the budget, and its rationale."""
    if preset.configuration_name == "3d" and context.geometry.shapes.min(axis=1).max() == 1:
        raise InputError("This preset requires 3D volumes, but every case is a single slice. Plan without --preset.")
    for size in preset.sizes:
        full_length = context.build_candidate(context.build_model_config(preset.build_configuration(context, size)))
        is_shortened = context.has_explicit_budget and full_length.estimate.seconds > context.budget_seconds
        candidate = _shorten_to_budget(full_length, context) if is_shortened else full_length
        if context.fits_in_memory(candidate) and (not is_shortened or candidate.steps >= _MIN_STEPS_PER_SIZE):
            break
    if not context.fits_in_memory(candidate):
        raise context.create_memory_error()
    if is_shortened and candidate.steps < MIN_STEPS:
        raise context.create_budget_error(candidate)

    paper_size = preset.sizes[0]
    size_rationale = "as in the paper"
    if size != paper_size:
        size_rationale = (
            "REDUCED to fit the budget and the memory: "
            f"feature count {size.feature_count} (paper: {paper_size.feature_count}), "
            f"patch width {size.patch_width} at the same field of view (paper: {paper_size.patch_width}), "
            f"batch size {size.batch_size} (paper: {paper_size.batch_size})"
        )
    steps_rationale = f"at most {candidate.steps} (the paper's epoch count)"
    if is_shortened:
        learning_rate = candidate.model_config.training.stages[0].optimizer.adam_learning_rate
        steps_rationale = (
            f"{candidate.steps}, REDUCED to fit the budget (paper: {full_length.steps}), "
            f"with learning rate {learning_rate:g}"
        )
    return candidate, {
        **preset.rationale,
        "size": size_rationale,
        "steps": steps_rationale,
        "checkpoint": "selected on the validation cases, so their metrics are optimistically biased",
    }


def _shorten_to_budget(candidate: CandidateConfig, context: PlanningContext) -> CandidateConfig:
    model_config = candidate.model_config
    max_validation_count = (
        MAX_VALIDATION_BUDGET_FRACTION * context.budget_seconds / context.estimate_validation_seconds(model_config)
    )
    validation_counts = [
        max(2, min(20, int(max_validation_count * stage.steps / candidate.steps)))
        for stage in model_config.training.stages
    ]
    # The step budget depends on the validation overhead, so that is estimated first.
    provisional = context.build_candidate(_rescale_schedule(model_config, candidate.steps, validation_counts))
    total_steps = min(context.compute_steps_in_budget(provisional), candidate.steps)
    return context.build_candidate(_rescale_schedule(model_config, total_steps, validation_counts))


def _rescale_schedule(model_config: ModelConfig, total_steps: int, validation_counts: list[int]) -> ModelConfig:
    """Scale the learning rate inversely with the steps, which preserves the total magnitude of the updates."""
    training, stages = model_config.training, []
    for stage, validation_count in zip(training.stages, validation_counts, strict=True):
        steps = max(1, total_steps * stage.steps // training.total_steps)
        learning_rate = min(stage.optimizer.adam_learning_rate * stage.steps / steps, _MAX_LEARNING_RATE)
        optimizer = stage.optimizer.replace(adam_learning_rate=float(f"{learning_rate:.2g}"))
        validation = stage.validation and stage.validation.replace(interval_steps=math.ceil(steps / validation_count))
        stages.append(stage.replace(steps=steps, optimizer=optimizer, validation=validation))
    return model_config.replace(training=training.replace(stages=stages))
