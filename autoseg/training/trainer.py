"""The training loop. It resumes from the fold's checkpoints; on a CPU, a resumed run gives bit-identical weights."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event

import torch
from torch import Tensor
from tqdm import tqdm

from autoseg.core.errors import AutosegError, StoppedError
from autoseg.core.parallel import track_progress
from autoseg.networks.device import select_autocast_dtype
from autoseg.networks.unet import OutputLayout, UNet
from autoseg.preprocessing.cache import CachedCase
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.task import CurvePoint, StageProgress, TrainingProgress
from autoseg.schemas.training import ValidationConfig
from autoseg.training.acceleration import release_memory, tune_device_for_training
from autoseg.training.augmentation.intensity import preserve_global_rng_state
from autoseg.training.checkpoints import load_checkpoint, save_checkpoint
from autoseg.training.data.loader import PatchLoader, fits_on_device
from autoseg.training.data.sampler import PatchSampler
from autoseg.training.distributed import DistributedContext
from autoseg.training.engine import TrainingEngine
from autoseg.training.losses import LossOutput
from autoseg.training.monitoring import (
    NonFiniteError,
    PatchValidator,
    compute_curve_point,
    compute_validation_dice,
    count_validation_batches,
    get_curve_interval,
    list_step_voxels,
    update_plateau_state,
    warn_about_zero_dice,
)
from autoseg.workspace.paths import FoldDirectory

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 30.0
# The bar counts voxels instead of steps, so that its remaining time allows for a growing patch.
_BAR_FORMAT = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


@dataclass(frozen=True)
class TrainingSpec:
    model_config: ModelConfig
    cases: Sequence[CachedCase]
    fold_directory: FoldDirectory
    seed: int
    distributed: DistributedContext
    validation_cases: Sequence[CachedCase] = ()  # for the validation curve, and stages with a ValidationConfig
    initial_weights: Mapping[str, Tensor] | None = None
    stop_event: Event = field(default_factory=Event)  # once set, a checkpoint is saved and StoppedError is raised
    on_checkpoint: Callable[[TrainingProgress], None] = lambda progress: None


def train_network(spec: TrainingSpec) -> UNet:
    """Train, or resume training, and return the final network on the CPU."""
    device = spec.distributed.device
    try:
        with tune_device_for_training(device), preserve_global_rng_state(), torch.enable_grad():
            return _train_with_precision_fallback(spec)
    except torch.OutOfMemoryError as error:
        raise AutosegError(
            f"{device} ran out of memory. Free its memory, or plan again with a lower --memory."
        ) from error


def _train_with_precision_fallback(spec: TrainingSpec) -> UNet:
    """If mixed precision overflows, resume from the last checkpoint in float32."""
    device, full_precision = spec.distributed.device, False
    loader = PatchLoader(spec.cases, spec.model_config, device, fits_on_device(spec.cases, spec.model_config, device))
    _check_final_patch_memory(spec, loader)
    while True:
        spec.distributed.barrier()
        progress, tensors = load_checkpoint(spec.fold_directory)
        spec.distributed.barrier()
        progress = progress.replace(full_precision=full_precision or progress.full_precision)
        trainer = Trainer(spec, loader, progress, tensors)
        try:
            return trainer.fit()
        except NonFiniteError:
            if trainer.engine.dtype == torch.float32:
                raise AutosegError(
                    "The loss is not finite in float32, so training has stopped. Lower muon_learning_rate and "
                    "adam_learning_rate in plan.json, and check the images for extreme values."
                ) from None
            logger.warning(
                "The loss is not finite in %s. Resuming from the last checkpoint in float32.", trainer.engine.dtype
            )
            full_precision = True
        del trainer
        release_memory(device)


def _check_final_patch_memory(spec: TrainingSpec, loader: PatchLoader) -> None:
    """Run a step of a growing patch's final size on a temporary network, so that a lack of memory fails early."""
    training, device = spec.model_config.training, spec.distributed.device
    if not training.stages[0].initial_patch_size:
        return
    config = spec.model_config.replace(training=training.replace_stage(0, frozen_batch_norm_fraction=1))
    patches = PatchSampler(spec.cases, config, spec.seed).sample_batch(0, spec.distributed.partition)
    (batch,) = loader([patches])
    TrainingEngine(config, spec.seed, DistributedContext(device), select_autocast_dtype(device)).step(0, batch)
    release_memory(device)


class Trainer:
    """Runs the remaining stages from `progress` and the `checkpoint_tensors` that were saved with it."""

    def __init__(
        self,
        spec: TrainingSpec,
        loader: PatchLoader,
        progress: TrainingProgress,
        checkpoint_tensors: Mapping[str, Tensor] | None,
    ) -> None:
        self.spec, self.loader, self.progress = spec, loader, progress
        self.config, self.distributed = spec.model_config.training, spec.distributed
        self.structure_names = list(OutputLayout(spec.model_config).structure_channels)
        dtype = torch.float32 if progress.full_precision else select_autocast_dtype(self.distributed.device)
        self.engine = TrainingEngine(spec.model_config, spec.seed, self.distributed, dtype)
        self.engine.begin_stage(min(progress.stage.index, len(self.config.stages) - 1))
        if checkpoint_tensors is not None:
            logger.info("Resuming at step %d.", progress.step)
            self.engine.load_state_dict(checkpoint_tensors)
        elif spec.initial_weights is not None:
            self.engine.network.load_state_dict(spec.initial_weights)
        self.step_voxels = list_step_voxels(self.config)
        self.patch_validator = None
        if (
            self.distributed.is_main_process
            and spec.validation_cases
            and count_validation_batches(self.config.total_steps)
        ):
            self.patch_validator = PatchValidator(self.engine, spec.validation_cases)
        self.last_checkpoint_time = time.monotonic()
        self.start_time = self.last_checkpoint_time - (progress.curve[-1].seconds if progress.curve else 0)

    def fit(self) -> UNet:
        total, initial = sum(self.step_voxels), sum(self.step_voxels[: self.progress.step])
        with track_progress(None, "Training", total=total, initial=initial, bar_format=_BAR_FORMAT) as bar:
            while self.progress.stage.index < len(self.config.stages):
                if self.engine.stage.steps:
                    self._train_stage(bar)
                else:
                    self._finish_stage()
        return self.engine.copy_network()

    def _train_stage(self, bar: tqdm) -> None:
        spec, stage, first_step = self.spec, self.engine.stage, self.progress.stage.first_step
        sampler = PatchSampler(spec.cases, spec.model_config, spec.seed, self.progress.stage.index, first_step)
        steps = range(self.progress.step, first_step + stage.steps)
        batches = self.loader(sampler.sample_batch(step, self.distributed.partition) for step in steps)
        validation = stage.validation if spec.validation_cases else None
        curve_interval = get_curve_interval(stage.steps)
        outputs: list[LossOutput] = []
        for step, batch in zip(steps, batches, strict=True):
            stage_step = step - first_step
            self.engine.configure_acceleration(stage_step, batch, self.config.total_steps - step)
            outputs.append(self.engine.step(stage_step, batch, self.progress.stage.learning_rate_scale))
            bar.update(self.step_voxels[step])
            completed_steps = stage_step + 1
            is_last_step = completed_steps == stage.steps
            should_validate = validation and (is_last_step or completed_steps % validation.interval_steps == 0)
            # With several ranks, a stop takes effect at the next curve point, where they synchronize.
            should_stop = self.distributed.world_size == 1 and spec.stop_event.is_set()
            if not (is_last_step or should_validate or should_stop or completed_steps % curve_interval == 0):
                continue
            point = compute_curve_point(step + 1, time.monotonic() - self.start_time, outputs)
            outputs.clear()
            if validation and should_validate:
                point = point.replace(validation_dice=self._run_validation(validation))
                if self.progress.stage.validations_since_best == validation.early_stopping_validation_count:
                    is_last_step = True
            elif not validation and self.patch_validator and self.patch_validator.is_due(completed_steps):
                point = point.replace(validation_dice=self.patch_validator.compute_dice())
            self._record_curve_point(point, bar)
            if is_last_step:
                self._finish_stage()
            self._save_checkpoint_if_due(force=is_last_step)
            if is_last_step:
                return

    def _run_validation(self, config: ValidationConfig) -> float:
        """Return the validation Dice, after updating the plateau state and the best weights."""
        self._check_finite_weights()
        dice = compute_validation_dice(self.engine, self.spec.validation_cases)
        self.progress = self.progress.replace(stage=update_plateau_state(self.progress.stage, dice, config))
        if self.progress.stage.validations_since_best == 0:
            self.engine.save_best_weights()
        return dice

    def _check_finite_weights(self) -> None:
        if not self.engine.is_finite():
            raise NonFiniteError

    def _record_curve_point(self, point: CurvePoint, bar: tqdm) -> None:
        self.progress = self.progress.replace(curve=(*self.progress.curve, point))
        if self.distributed.is_main_process:
            text = f"{point.step} of {self.config.total_steps}, loss {point.loss:.3f}"
            bar.set_postfix_str(f"step {text}", refresh=False)
            warn_about_zero_dice(self.progress.curve, self.structure_names)
            if bar.disable and len(self.progress.curve) % 10 == 0:
                logger.info("Step %s", text)

    def _finish_stage(self) -> None:
        if self.engine.best_weights:
            self.engine.network.load_state_dict(self.engine.best_weights)
        next_index = self.progress.stage.index + 1
        self.progress = self.progress.replace(stage=StageProgress(index=next_index, first_step=self.progress.step))
        if next_index < len(self.config.stages):
            self.engine.begin_stage(next_index)

    def _save_checkpoint_if_due(self, force: bool) -> None:
        """If a stop was requested on any rank, save a checkpoint and raise StoppedError."""
        spec = self.spec
        is_due, should_stop = self.distributed.all_reduce_any(
            time.monotonic() - self.last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS, spec.stop_event.is_set()
        )
        if force or is_due or should_stop:
            self._check_finite_weights()
            if self.distributed.is_main_process:
                save_checkpoint(spec.fold_directory, self.progress, self.engine.state_dict())
                spec.on_checkpoint(self.progress)
            self.last_checkpoint_time = time.monotonic()
        if should_stop:
            self.distributed.barrier()
            raise StoppedError(f"{spec.fold_directory.name} was stopped at step {self.progress.step}.")
