"""The training in a plan: patch sampling, and the augmentation, loss and optimizer of each stage."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from autoseg.core.records import FrozenModel
from autoseg.schemas.network import Axis, Fraction, Size3D

Momentum = Annotated[float, Field(ge=0, lt=1)]


class AugmentationConfig(FrozenModel):
    """Spatial and intensity augmentation. Intensities are in normalized units."""

    mirror_axes: tuple[Axis, ...] = Field(default=(), description="Axes that are each flipped with probability 0.5.")
    rotate_90: bool = Field(
        default=False, description="Whether to rotate by a random multiple of 90 degrees about the first axis."
    )
    affine_probability: Fraction = Field(
        default=0.0, description="Probability that a sample is rotated, zoomed, shifted, sheared and cropped."
    )
    rotation_degrees: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = Field(
        default=(0, 0, 0), description="Max rotation about each axis, in degrees."
    )
    max_zoom: float = Field(default=1.0, ge=1, le=4, description="The zoom factor is in [1 / max_zoom, max_zoom].")
    shift_fraction: Fraction = Field(default=0.0, description="Max translation, as a fraction of the patch size.")
    shear_degrees: float = Field(
        default=0.0, ge=0, le=45, description="Max shear between the last two axes, in degrees."
    )
    crop_fraction: float = Field(
        default=0.0, ge=0, le=0.5, description="Max fraction that is cropped from each axis before resizing."
    )
    padding_probability: Fraction = Field(
        default=0.0,
        description="Probability that the outside of the scan is filled with its min and labeled as background. "
        "Otherwise it is zero and ignored.",
    )
    truncation_probability: Fraction = Field(
        default=0.0, description="Probability that the field of view is truncated inside the patch."
    )
    channel_dropout_probability: Fraction = Field(
        default=0.0, description="Probability that an optional channel is set to zero."
    )
    intensity_strength: float = Field(
        default=0.0, ge=0, le=3, description="Scales the ranges of all intensity transforms. 0 disables them."
    )
    calibrated_strength_factor: Fraction = Field(
        default=0.5,
        description="Factor on intensity_strength for gamma and brightness in channels with a fixed normalization "
        "scale (CT, PET).",
    )
    channel_gains: dict[str, Annotated[float, Field(ge=1, le=100)]] = Field(
        default_factory=dict, description="By channel name: the max factor by which it is multiplied or divided."
    )
    blur_probability: Fraction = Field(default=0.15, description="Probability of Gaussian blur, per channel.")
    blur_min_sigma: PositiveFloat = Field(default=0.4, description="Min sigma of either blur, in voxels.")
    blur_sigma_range: NonNegativeFloat = Field(
        default=0.6, description="Max minus min sigma of the Gaussian blur at strength 1, in voxels."
    )
    slice_blur_probability: Fraction = Field(
        default=0.15, description="Probability of a blur along the first axis, which simulates thicker slices."
    )
    slice_blur_sigma_range: NonNegativeFloat = Field(
        default=0.8, description="Max minus min sigma of the slice blur at strength 1, in voxels."
    )
    noise_probability: Fraction = Field(default=0.15, description="Probability of Gaussian noise, per channel.")
    noise_max_std: NonNegativeFloat = Field(
        default=0.2, description="Max standard deviation of the noise at strength 1, in normalized units."
    )
    gamma_probability: Fraction = Field(default=0.3, description="Probability of a gamma transform, per channel.")
    gamma_inversion_probability: Fraction = Field(
        default=0.3, description="Probability that a gamma transform is applied to the inverted image."
    )
    max_gamma: float = Field(default=1.5, ge=1, description="At strength 1, gamma is in [1 / max_gamma, max_gamma].")
    max_brightness_factor: float = Field(
        default=1.25, ge=1, description="Max factor by which intensities are multiplied or divided at strength 1."
    )
    brightness_offset_std: NonNegativeFloat = Field(
        default=0.1, description="Standard deviation of the additive offset at strength 1, in normalized units."
    )


class LossConfig(FrozenModel):
    """A weighted sum of cross-entropy, focal, Dice and Tversky losses."""

    cross_entropy_weight: NonNegativeFloat = Field(default=1.0, description="Weight of the cross-entropy loss.")
    focal_weight: NonNegativeFloat = Field(default=0.0, description="Weight of the focal loss.")
    dice_weight: NonNegativeFloat = Field(default=1.0, description="Weight of the soft Dice loss over the batch.")
    sample_dice_weight: NonNegativeFloat = Field(
        default=0.0,
        description="Weight of the soft Dice loss per sample, in which a small lesion counts as much as a large one. "
        "A structure counts only in samples that contain it.",
    )
    tversky_weight: NonNegativeFloat = Field(default=0.0, description="Weight of the Tversky loss.")
    focal_gamma: float = Field(default=2.0, ge=1, description="Focusing exponent of the focal loss.")
    squared_denominator: bool = Field(default=True, description="Whether the Dice denominator sums squares.")
    tversky_alpha: Fraction = Field(default=0.5, description="Weight of false positives in the Tversky loss.")
    tversky_beta: Fraction = Field(default=0.5, description="Weight of false negatives in the Tversky loss.")
    smoothing: PositiveFloat = Field(
        default=1.0,
        description="Added to numerator and denominator, in voxels. It also penalizes false positives of a structure "
        "that is absent from the batch.",
    )
    include_background: bool = Field(
        default=False, description="Whether the Dice and Tversky losses count the background as a class."
    )
    skip_dice_if_absent: tuple[str, ...] = Field(
        default=(), description="Structures whose Dice loss counts only in batches that contain them."
    )

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        dice_weight = self.dice_weight + self.sample_dice_weight
        if not any((self.cross_entropy_weight, self.focal_weight, dice_weight, self.tversky_weight)):
            raise ValueError("one of cross_entropy_weight, focal_weight, dice_weight and tversky_weight must be > 0")
        return self


class OptimizerConfig(FrozenModel):
    """Muon for the inner convolutions and Adam for the other parameters, and their learning rate schedule."""

    muon_learning_rate: PositiveFloat | None = Field(
        default=0.02, description="Peak learning rate of Muon. null uses Adam for all parameters."
    )
    momentum: Momentum = Field(default=0.9, description="Nesterov momentum of Muon.")
    weight_decay: NonNegativeFloat = Field(default=0.05, description="Decoupled weight decay of Muon.")
    adam_learning_rate: PositiveFloat = Field(default=0.01, description="Peak learning rate of Adam.")
    adam_betas: tuple[Momentum, Momentum] = Field(default=(0.9, 0.99), description="Adam's beta1 and beta2.")
    warmup_steps: NonNegativeInt = Field(default=20, description="Length of the linear warmup, in steps.")
    linear_decay: bool = Field(
        default=True, description="Whether the learning rates decay linearly to zero at the end of the stage."
    )
    averaging_min_learning_rate_factor: Fraction = Field(
        default=0.5,
        description="In a stage with weight averaging, the decay stops at this fraction of the peak learning rates, "
        "because converged weights overfit label noise.",
    )


class ValidationConfig(FrozenModel):
    """Validation during a stage, which then ends with the weights that had the best Dice."""

    interval_steps: PositiveInt = Field(description="Steps between validations.")
    learning_rate_decay_factor: float = Field(
        default=1.0, gt=0, le=1, description="Factor on the learning rates at each plateau."
    )
    decay_validation_count: PositiveInt = Field(
        default=5, description="Consecutive validations without improvement that count as a plateau."
    )
    early_stopping_validation_count: PositiveInt | None = Field(
        default=None, description="Consecutive validations without improvement that end the stage."
    )


class StageConfig(FrozenModel):
    """A training stage. It starts from the final weights of the previous stage."""

    steps: NonNegativeInt = Field(description="Optimizer steps.")
    augmentation: AugmentationConfig = Field(default=AugmentationConfig(), description="Data augmentation.")
    loss: LossConfig = Field(default=LossConfig(), description="Loss function.")
    optimizer: OptimizerConfig = Field(default=OptimizerConfig(), description="Optimizers and their schedule.")
    validation: ValidationConfig | None = Field(default=None, description="Validation during the stage.")
    frozen_batch_norm_fraction: Fraction = Field(
        default=0.0, description="Final fraction of the steps in which batch normalization uses running statistics."
    )
    initial_patch_size: Size3D | None = Field(
        default=None,
        description="Patch size of the steps before batch normalization is frozen, limited to patch_size. "
        "Null uses patch_size throughout.",
    )
    reduced_augmentation_fraction: Fraction = Field(
        default=0.0, description="Final fraction of the steps in which skip_augmentation_probability applies."
    )
    skip_augmentation_probability: Fraction = Field(
        default=0.75, description="Probability that a sample in those steps gets no affine or intensity augmentation."
    )
    weight_averaging_fraction: Fraction = Field(
        default=0.0, description="Final fraction of the steps whose mean weights are the result of the stage."
    )

    @property
    def first_averaged_step(self) -> int:
        return self.steps - round(self.steps * self.weight_averaging_fraction)

    def is_batch_norm_frozen(self, step: int) -> bool:
        return step >= self.steps * (1 - self.frozen_batch_norm_fraction)

    def is_augmentation_reduced(self, step: int) -> bool:
        fraction = self.reduced_augmentation_fraction
        return bool(fraction) and step >= self.steps * (1 - fraction)


class TrainingConfig(FrozenModel):
    """Patch sampling and the sequence of training stages."""

    patch_size: Size3D = Field(description="Size of a training patch, in voxels.")
    batch_size: PositiveInt = Field(description="Patches per step, summed over all processes.")
    foreground_probability: Fraction = Field(
        description="Foreground oversampling: the probability that a patch is centered near a structure."
    )
    component_sampling_exponents: dict[str, Fraction] = Field(
        default_factory=dict,
        description="By structure: a foreground voxel is drawn with its connected component's size to the power of "
        "minus this. 0, the default, draws voxels uniformly, and 1 draws components uniformly.",
    )
    body_probability: Fraction = Field(
        default=0.8, description="Probability that any other patch is sampled in the body, rather than uniformly."
    )
    grid_sampling: bool = Field(
        default=False, description="Whether each epoch samples a grid of patches that covers each case instead."
    )
    patches_per_case: PositiveInt | None = Field(
        default=None,
        description="With grid_sampling: patches per case and epoch. Those beyond the grid are foreground.",
    )
    grid_patch_probability: Fraction = Field(
        default=0.75,
        description="Probability that a patch comes from the grid, if the grid alone reaches patches_per_case.",
    )
    initial_weights_digest: str | None = Field(
        default=None, description="SHA-256 of the task's start.safetensors, if training starts from its weights."
    )
    stages: tuple[StageConfig, ...] = Field(min_length=1, description="Training stages, in order.")

    @property
    def total_steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def mean_batch_voxels(self) -> float:
        """The mean over the steps of the first stage."""
        initial_voxels, final_voxels = math.prod(self.get_initial_patch_size(0)), math.prod(self.patch_size)
        final_fraction = self.stages[0].frozen_batch_norm_fraction
        return self.batch_size * (initial_voxels + final_fraction * (final_voxels - initial_voxels))

    def get_initial_patch_size(self, stage_index: int) -> tuple[int, ...]:
        initial_size = self.stages[stage_index].initial_patch_size or self.patch_size
        return tuple(map(min, initial_size, self.patch_size, strict=True))

    def replace_stage(self, index: int, **changes: Any) -> Self:
        stages = list(self.stages)
        stages[index] = stages[index].replace(**changes)
        return self.replace(stages=stages)

    def replace_steps(self, steps: int) -> Self:
        """Set the steps of the first stage, and scale those of the later stages in proportion, rounding up."""
        first_stage, *later_stages = self.stages
        if steps == first_stage.steps:
            return self
        scaled_stages = [
            stage.replace(steps=-(-stage.steps * steps // (first_stage.steps or 1))) for stage in later_stages
        ]
        return self.replace(stages=[first_stage.replace(steps=steps), *scaled_stages])
