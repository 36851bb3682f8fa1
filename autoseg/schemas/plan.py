"""plan.json, and the model configuration that it defines for each of its configurations."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from autoseg.core.dataset import Structure, count_outputs
from autoseg.core.records import FrozenModel
from autoseg.schemas.network import NetworkConfig, make_import_field
from autoseg.schemas.preprocessing import ChannelConfig, GridConfig
from autoseg.schemas.training import TrainingConfig
from autoseg.schemas.versioning import VersionedSchema

_CHANNELS_DESCRIPTION = "Input channels. Predictions are written on the grid of the first."
_STRUCTURES_DESCRIPTION = "Structures to segment."
_SOURCE_CHANNELS_DESCRIPTION = "All channels of the dataset in file-index order, if only a subset is used."


class InferenceConfig(FrozenModel):
    """Sliding window inference and post-processing."""

    max_tile_voxels: PositiveInt = Field(description="Max voxels per forward pass. At least one patch is processed.")
    window_overlap: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = Field(
        description="Overlap of adjacent sliding windows per axis, in voxels."
    )
    mirror_tta: bool = Field(
        default=False, description="Test-time augmentation: whether to average over the flips used in training."
    )
    min_window_count: PositiveInt | None = Field(
        default=None, description="If set, at least this many windows are used, with equal weights and none skipped."
    )
    keep_largest_component: bool = Field(
        default=False,
        description="Whether to keep only the largest connected component of each structure, regardless of `select`.",
    )
    use_component_priors: bool = Field(
        default=False,
        description="Whether to remove components of anatomical structures that lie outside the extent and the "
        "relative location in the training labels. Lesions are never filtered this way.",
    )
    adaptive_screening: bool = Field(
        default=False,
        description="Whether the screening pass uses only some folds and flips and, unless the skipped air pays "
        "for large tiles, a subset of the windows, whose outputs are reused.",
    )
    window_grid: Literal["symmetric", "nnunet"] = make_import_field(
        "symmetric", "nnU-Net's grid overlaps by exactly half a patch, and rounds centers and padding differently."
    )
    is_cascade_stage: bool = make_import_field(
        False, "Whether the previous stage's labels are additional one-hot input channels."
    )


class Configuration(FrozenModel):
    """The part of a plan that differs between "2d" and "3d"."""

    grid: GridConfig = Field(description="Grid to which the images are resampled.")
    network: NetworkConfig = Field(description="Network architecture.")
    training: TrainingConfig = Field(description="Patch sampling and training stages.")
    inference: InferenceConfig = Field(description="Prediction with the trained network.")

    @model_validator(mode="after")
    def _check_patch_size(self) -> Self:
        patch_size, size_divisor = self.training.patch_size, self.network.size_divisor
        initial_sizes = [stage.initial_patch_size for stage in self.training.stages if stage.initial_patch_size]
        for key, sizes in [("patch_size", patch_size), *(("initial_patch_size", sizes) for sizes in initial_sizes)]:
            if any(size % divisor for size, divisor in zip(sizes, size_divisor, strict=True)):
                raise ValueError(f"{key} {list(sizes)} must be a multiple of the strides, {list(size_divisor)}")
        if self.network.spatial_dims == 2 and patch_size[0] != 1:
            raise ValueError(f"patch_size of a 2D network must be 1 on the first axis, got {list(patch_size)}")
        return self


class ModelConfig(Configuration):
    """Everything that is required to train a network and to predict with it."""

    channels: tuple[ChannelConfig, ...] = Field(min_length=1, description=_CHANNELS_DESCRIPTION)
    structures: tuple[Structure, ...] = Field(min_length=1, description=_STRUCTURES_DESCRIPTION)
    source_channels: tuple[str, ...] = Field(default=(), description=_SOURCE_CHANNELS_DESCRIPTION)

    @property
    def previous_stage_labels(self) -> list[int]:
        """The label values that a cascade's second stage receives as one-hot channels."""
        values = {value for structure in self.structures for value in structure.label_values}
        return sorted(values) if self.inference.is_cascade_stage else []

    @property
    def input_channel_count(self) -> int:
        return len(self.channels) + len(self.previous_stage_labels)

    def to_configuration(self) -> Configuration:
        return Configuration(**{name: getattr(self, name) for name in Configuration.model_fields})

    def to_initial_config(self, stage_index: int = 0) -> Self:
        """Return the config whose patch size is that of the stage's steps before batch normalization is frozen."""
        return self.replace(
            training=self.training.replace(patch_size=self.training.get_initial_patch_size(stage_index))
        )

    def replace_steps(self, steps: int) -> Self:
        return self.replace(training=self.training.replace_steps(steps))

    @model_validator(mode="after")
    def _check_merged_outputs(self) -> Self:
        indices, output_count = self.network.merged_output_indices, count_outputs(self.structures)
        if any(index >= output_count for index in indices):
            raise ValueError(f"merged_output_indices must be < {output_count}, the output count; got {list(indices)}")
        return self


class ResourceEstimate(FrozenModel):
    """The estimated cost of one fold."""

    seconds: float = Field(description="Duration, in seconds.")
    memory_gb: float = Field(description="Peak memory, in GB.")


class WarmStartSchedule(FrozenModel):
    """How a fold continues in `update`."""

    steps: PositiveInt = Field(description="Steps of the first stage, instead of the configuration's.")
    learning_rate_factor: PositiveFloat = Field(description="Factor on the configuration's learning rates.")
    completed_steps: NonNegativeInt = Field(description="Steps of the previous versions. It offsets the seed.")


class WarmStart(FrozenModel):
    """The initial weights of one fold."""

    weights_digest: str = Field(description="SHA-256 of the weights, which is their name in the directory start.")
    schedule: WarmStartSchedule | None = Field(default=None, description="Null trains as the configuration says.")


class Plan(VersionedSchema):
    """Every decision of the planner, with its rationale."""

    FORMAT = "autoseg-plan"

    channels: tuple[ChannelConfig, ...] = Field(min_length=1, description=_CHANNELS_DESCRIPTION)
    structures: tuple[Structure, ...] = Field(min_length=1, description=_STRUCTURES_DESCRIPTION)
    configurations: dict[Literal["2d", "3d"], Configuration] = Field(description="Planned configurations, by name.")
    recommended: Literal["2d", "3d"] = Field(description="Configuration that is trained by default.")
    estimates: dict[str, ResourceEstimate] = Field(description="Cost of one fold, by configuration.")
    rationale: dict[str, dict[str, str]] = Field(
        description='One line per decision, under "data" and under each configuration. It has no effect on training.'
    )
    folds: tuple[tuple[str, ...], ...] = Field(description="Validation cases of each fold.")
    source_channels: tuple[str, ...] = Field(default=(), description=_SOURCE_CHANNELS_DESCRIPTION)
    leaked_cases: tuple[str, ...] = Field(
        default=(), description="Cases that their fold's initial weights have seen. No metric includes them."
    )
    warm_starts: dict[str, WarmStart] = Field(
        default_factory=dict, description='The folds that have their own initial weights, by a name like "3d/fold0".'
    )
    unregistered_cases: dict[str, tuple[str, ...]] = Field(
        default_factory=dict, description="By channel: the cases whose registration failed."
    )

    @property
    def fold_names(self) -> list[str]:
        return [f"fold{index}" for index in range(len(self.folds))]

    def get_model_config(self, name: str) -> ModelConfig:
        configuration = {str(key): value for key, value in self.configurations.items()}[name]
        return ModelConfig(
            **dict(configuration),
            channels=self.channels,
            structures=self.structures,
            source_channels=self.source_channels,
        )

    def get_fold_config(self, configuration: str, fold_name: str, steps: int | None = None) -> ModelConfig:
        """Apply the schedule of the fold's warm start, if any. `steps` overrides the steps of the first stage."""
        config, warm_start = self.get_model_config(configuration), self.warm_starts.get(f"{configuration}/{fold_name}")
        if warm_start and (schedule := warm_start.schedule):
            factor, steps = schedule.learning_rate_factor, schedule.steps if steps is None else steps
            stages = [
                stage.replace(
                    optimizer=stage.optimizer.replace(
                        muon_learning_rate=(rate := stage.optimizer.muon_learning_rate) and factor * rate,
                        adam_learning_rate=factor * stage.optimizer.adam_learning_rate,
                    )
                )
                for stage in config.training.stages
            ]
            config = config.replace(training=config.training.replace(stages=stages))
        return config if steps is None else config.replace_steps(steps)

    def add_data_rationale(self, entries: dict[str, str]) -> Self:
        """Return a copy with `entries` added to `rationale["data"]`."""
        return self.replace(rationale=self.rationale | {"data": self.rationale["data"] | entries})

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if self.recommended not in self.configurations:
            raise ValueError(f"the recommended configuration {self.recommended} is not in configurations")
        for name, configuration in self.configurations.items():
            if configuration.network.dynamic_unet or configuration.grid.resize:
                raise ValueError(f"{name} sets dynamic_unet or resize, which are only for models from nnU-Net")
        structures_by_name = {structure.name: structure for structure in self.structures}
        for structure in self.structures:
            if not structure.contralateral:
                continue
            counterpart = structures_by_name.get(structure.contralateral)
            if not counterpart or (counterpart.contralateral, counterpart.group) != (structure.name, structure.group):
                raise ValueError(
                    f"{structure.name} and its contralateral {structure.contralateral} must name each other "
                    "and have the same group"
                )
        return self
