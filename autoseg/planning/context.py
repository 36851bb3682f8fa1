"""The inputs that all configurations of a plan have in common, and the cost of a configuration under them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from autoseg.core.dataset import Structure
from autoseg.core.errors import InputError
from autoseg.inference.sliding_window.tiling import MAX_CPU_TILE_VOXELS
from autoseg.planning import cost_model
from autoseg.planning.rules.geometry import DatasetGeometry
from autoseg.planning.rules.sizing import AugmentationStatistics
from autoseg.schemas.plan import Configuration, ModelConfig, ResourceEstimate
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.schemas.task import DeviceProfile

MIN_STEPS = 50
MAX_VALIDATION_BUDGET_FRACTION = 0.15
_MAX_TILE_VOXELS = {"cpu": MAX_CPU_TILE_VOXELS, "gpu": 320**3}
_TILE_MEMORY_FRACTION = 0.4
_MAX_MEMORY_FRACTION = 0.9
# Overhead of synchronizing gradients and batch normalization statistics between ranks.
_DDP_OVERHEAD_FACTOR = 1.2

# Returns the seconds per training step of a config on the profiled device, or None if it cannot run there.
StepTimer = Callable[[ModelConfig], float | None]


@dataclass(frozen=True)
class CandidateConfig:
    """A model configuration with its estimated cost for one fold."""

    model_config: ModelConfig
    step_seconds: float
    overhead_seconds: float  # start-up, file I/O and validation
    memory_gb: float

    @property
    def steps(self) -> int:
        return self.model_config.training.total_steps

    @property
    def estimate(self) -> ResourceEstimate:
        seconds = self.overhead_seconds + self.steps * self.step_seconds
        return ResourceEstimate(seconds=round(seconds), memory_gb=round(self.memory_gb, 1))


@dataclass(frozen=True)
class PlanningContext:
    geometry: DatasetGeometry
    channels: tuple[ChannelConfig, ...]
    structures: tuple[Structure, ...]
    augmentation_statistics: AugmentationStatistics
    validation_case_count: float  # mean per fold
    profile: DeviceProfile
    budget_seconds: float
    has_explicit_budget: bool
    world_size: int
    step_timer: StepTimer | None = None

    @property
    def training_case_count(self) -> float:
        """Mean per fold."""
        return len(self.geometry.shapes) - self.validation_case_count

    def build_model_config(self, configuration: Configuration) -> ModelConfig:
        """Add the channels and structures, round the batch size for DDP, and maximize the inference tile size."""
        model_config = ModelConfig(channels=self.channels, structures=self.structures, **dict(configuration))
        training, inference = configuration.training, configuration.inference
        bytes_per_voxel = cost_model.estimate_inference_bytes_per_voxel(model_config)
        memory_limit_voxels = _TILE_MEMORY_FRACTION * self.profile.memory_gb * 1e9 / bytes_per_voxel
        tile_voxels = int(min(memory_limit_voxels, _MAX_TILE_VOXELS[self.profile.device_type]))
        return model_config.replace(
            training=training.replace(batch_size=self.round_batch_size(training.batch_size)),
            inference=inference.replace(max_tile_voxels=max(inference.max_tile_voxels, tile_voxels)),
        )

    def round_batch_size(self, batch_size: int) -> int:
        """Round up to a multiple of `world_size`."""
        return math.ceil(batch_size / self.world_size) * self.world_size

    def compute_steps_for_epochs(self, configuration: Configuration, epoch_count: int) -> float:
        """One epoch samples as many voxels as the preprocessed dataset has."""
        dataset_voxels = self._compute_preprocessed_shapes(configuration).prod(axis=1).sum()
        return epoch_count * dataset_voxels / configuration.training.mean_batch_voxels

    def count_epochs(self, configuration: Configuration) -> float:
        return configuration.training.total_steps / self.compute_steps_for_epochs(configuration, 1)

    def estimate_validation_seconds(self, model_config: ModelConfig) -> float:
        shapes, patch_size = self._compute_preprocessed_shapes(model_config), np.array(model_config.training.patch_size)
        overlap = np.array(model_config.inference.window_overlap)
        window_counts = np.ceil(np.maximum(shapes - overlap, 1) / (patch_size - overlap)).prod(axis=1)
        if min_window_count := model_config.inference.min_window_count:
            voxel_counts = np.maximum(window_counts, min_window_count) * patch_size.prod()
        else:  # a screening pass over the full volume, then sliding windows near the structures
            region_size = self.geometry.foreground_extent_mm / model_config.grid.spacing + patch_size
            region_fractions = np.minimum(region_size / shapes, 1).prod(axis=1)
            voxel_counts = np.minimum(
                shapes.prod(axis=1) + region_fractions * window_counts * patch_size.prod(),
                window_counts * patch_size.prod(),
            )
        total_voxels = self.validation_case_count * voxel_counts.mean()
        return cost_model.estimate_inference_seconds(model_config, self.profile, total_voxels)

    def build_candidate(self, model_config: ModelConfig) -> CandidateConfig:
        training, native_shapes = model_config.training, self.geometry.shapes
        rank_config = self._get_rank_config(model_config)
        validation_count = 1 + sum(
            math.ceil(stage.steps / stage.validation.interval_steps) for stage in training.stages if stage.validation
        )
        io_seconds = cost_model.estimate_io_seconds(
            len(native_shapes) + self.validation_case_count, native_shapes.prod(axis=1).mean() * len(self.channels)
        )
        max_case_voxels = self._compute_preprocessed_shapes(model_config).prod(axis=1).max()
        tile_voxels = min(model_config.inference.max_tile_voxels, max_case_voxels)
        peak_bytes = max(
            cost_model.estimate_training_bytes(rank_config, self.profile.bytes_per_value),
            tile_voxels * cost_model.estimate_inference_bytes_per_voxel(model_config),
        )
        step_seconds = cost_model.estimate_step_seconds(rank_config, self.profile)
        return CandidateConfig(
            model_config,
            step_seconds=step_seconds * _DDP_OVERHEAD_FACTOR if self.world_size > 1 else step_seconds,
            overhead_seconds=validation_count * self.estimate_validation_seconds(model_config) + io_seconds,
            memory_gb=(peak_bytes + cost_model.RUNTIME_BYTES) / 1e9,
        )

    def calibrate_candidate(self, candidate: CandidateConfig) -> CandidateConfig:
        """Scale the profile to the candidate's measured step time, since the cost model alone would miss a budget."""
        if not (self.step_timer and self.has_explicit_budget):
            return candidate
        rank_config = self._get_rank_config(candidate.model_config)
        if not (seconds := self.step_timer(rank_config)):
            return candidate
        factor = seconds / cost_model.estimate_step_seconds(rank_config, self.profile)
        coefficients = {name: factor * value for name, value in self.profile if name.startswith("seconds_per_")}
        return replace(self, profile=self.profile.replace(**coefficients)).build_candidate(candidate.model_config)

    def compute_steps_in_budget(self, candidate: CandidateConfig) -> int:
        """Round down to a multiple of 10."""
        return max(0, int((self.budget_seconds - candidate.overhead_seconds) / candidate.step_seconds) // 10 * 10)

    def fits_in_memory(self, candidate: CandidateConfig) -> bool:
        return candidate.memory_gb <= _MAX_MEMORY_FRACTION * self.profile.memory_gb

    def create_budget_error(self, candidate: CandidateConfig) -> InputError:
        required_seconds = (candidate.overhead_seconds + MIN_STEPS * candidate.step_seconds) * 1.2
        return InputError(
            f"The budget is too short: {self.budget_seconds:g}s allows fewer than {MIN_STEPS} training steps "
            f"on this dataset with the device profile {self.profile.name}. "
            f"Set --budget to at least {required_seconds:.0f}s."
        )

    def create_memory_error(self) -> InputError:
        return InputError(
            f"{self.profile.memory_gb:g} GB of memory is insufficient for the smallest network. "
            "Increase --memory or use another device."
        )

    def _get_rank_config(self, model_config: ModelConfig) -> ModelConfig:
        training = model_config.training
        return model_config.replace(training=training.replace(batch_size=training.batch_size // self.world_size))

    def _compute_preprocessed_shapes(self, configuration: Configuration) -> np.ndarray:
        """Return the (case, 3) shapes after resampling and cropping."""
        grid = configuration.grid
        shapes = self.geometry.compute_resampled_shapes(np.array(grid.spacing), configuration.network.spatial_dims)
        if grid.crop_size:
            shapes[:, 1:] = grid.crop_size
        return shapes
