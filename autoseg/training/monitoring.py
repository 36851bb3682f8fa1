"""Monitoring of a run: the training and validation curves, and validation for best weights and early stopping."""

import logging
import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from autoseg.core.dataset import get_structure_groups
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop
from autoseg.evaluation.metrics import compute_dice
from autoseg.inference.sliding_window.inferer import SlidingWindowInferer
from autoseg.networks.device import autocast, copy_to_device
from autoseg.preprocessing.cache import IGNORE_LABEL, CachedCase
from autoseg.preprocessing.preprocessor import PreprocessedCase
from autoseg.preprocessing.resampling.segmentations import resample_and_argmax
from autoseg.schemas.task import CurvePoint, StageProgress
from autoseg.schemas.training import StageConfig, TrainingConfig, ValidationConfig
from autoseg.training.data.loader import PatchLoader
from autoseg.training.data.sampler import PatchSampler
from autoseg.training.engine import TrainingEngine
from autoseg.training.losses import LossOutput, SegmentationLoss

logger = logging.getLogger(__name__)

VALIDATION_CAVEAT = "These cases also selected the checkpoint, so their metrics are optimistically biased."

# A structure is reported once, at this curve point, if its soft Dice was below the threshold in the last 10 points.
_ZERO_DICE_CHECK_POINT_COUNT = 25
_ZERO_DICE_THRESHOLD = 0.02
_VALIDATION_POINT_COUNT = 10
_STEPS_PER_VALIDATION_BATCH, _MAX_VALIDATION_BATCH_COUNT = 200, 32


class NonFiniteError(Exception):
    """The loss or a weight is NaN or infinite."""


def get_curve_interval(steps: int) -> int:
    """Return the number of steps per curve point in a stage of `steps` steps."""
    return min(max(steps // 100, 5), 200)


def compute_curve_point(step: int, seconds: float, outputs: Sequence[LossOutput]) -> CurvePoint:
    """Average the steps since the previous point. Ordinary steps synchronize with the device only here."""
    loss = torch.stack([output.loss for output in outputs]).mean().item()
    if not math.isfinite(loss):
        raise NonFiniteError
    return CurvePoint(step=step, seconds=round(seconds, 2), loss=round(loss, 5), dice=_compute_soft_dice(outputs))


def _compute_soft_dice(outputs: Sequence[LossOutput]) -> tuple[float | None, ...]:
    numerators, denominators = torch.stack([output.dice_terms for output in outputs]).sum(dim=0).tolist()
    return tuple(
        round(numerator / denominator, 4) if denominator >= 1 else None
        for numerator, denominator in zip(numerators, denominators, strict=True)
    )


def warn_about_zero_dice(curve: Sequence[CurvePoint], structure_names: Sequence[str]) -> None:
    if len(curve) != _ZERO_DICE_CHECK_POINT_COUNT:
        return
    for index, name in enumerate(structure_names):
        if max(point.dice[index] or 0 for point in curve[-10:]) < _ZERO_DICE_THRESHOLD:
            logger.warning(
                "%s is still at Dice 0 after %d steps. Check that its labels are aligned with the images.",
                name,
                curve[-1].step,
            )


def list_step_voxels(training: TrainingConfig) -> list[int]:
    """Return the patch's voxel count in each step of all stages."""
    step_voxels, final_voxels = [], math.prod(training.patch_size)
    for index, stage in enumerate(training.stages):
        initial_voxels = math.prod(training.get_initial_patch_size(index))
        step_voxels += [
            final_voxels if stage.is_batch_norm_frozen(step) else initial_voxels for step in range(stage.steps)
        ]
    return step_voxels


def count_validation_batches(steps: int) -> int:
    """Return the size of the fixed validation set. All its evaluations together take about 2% of the run."""
    return min(steps // _STEPS_PER_VALIDATION_BATCH, _MAX_VALIDATION_BATCH_COUNT)


class PatchValidator:
    """The soft Dice on a fixed set of unaugmented patches from held-out cases. It never changes the network."""

    def __init__(self, engine: TrainingEngine, cases: Sequence[CachedCase]) -> None:
        self.engine, training = engine, engine.model_config.training
        # One rank's share of a batch, so that validation needs no more memory than a step.
        partition, steps = engine.distributed.partition, range(count_validation_batches(training.total_steps))
        unaugmented = engine.model_config.replace(training=training.replace(stages=[StageConfig(steps=1)]))
        sampler = PatchSampler(cases, unaugmented, seed=0)
        self.patch_batches = [sampler.sample_batch(step, partition) for step in steps]
        self.loader = PatchLoader(cases, engine.model_config, engine.device, resident=False)

    def is_due(self, completed_steps: int) -> bool:
        """Return true at up to `_VALIDATION_POINT_COUNT` curve points of the current stage, and at its end."""
        steps = self.engine.stage.steps
        interval = get_curve_interval(steps) * math.ceil(steps / get_curve_interval(steps) / _VALIDATION_POINT_COUNT)
        return completed_steps == steps or completed_steps % interval == 0

    @torch.no_grad()
    def compute_dice(self) -> float | None:
        """Return the mean over the structures in the patches."""
        engine, outputs = self.engine, []
        loss = SegmentationLoss(engine.stage.loss, engine.model_config, engine.device)
        was_training = engine.network.training
        engine.network.eval()
        for batch in self.loader(self.patch_batches):
            images, targets = engine.full_size_augmenter(batch)
            annotated = copy_to_device([patch.annotated for patch in batch.patches], engine.device, torch.bool)
            with autocast(engine.device, engine.dtype):
                logits = engine.network(images)
            outputs.append(loss(logits, targets, annotated))
        engine.network.train(was_training)
        dice_values = [dice for dice in _compute_soft_dice(outputs) if dice is not None]
        return round(statistics.fmean(dice_values), 4) if dice_values else None


def compute_validation_dice(engine: TrainingEngine, cases: Sequence[CachedCase]) -> float:
    """Return the mean Dice over cases and structures, on the network's grid. The ranks partition `cases`."""
    model_config = engine.model_config
    training, groups = model_config.training, get_structure_groups(model_config.structures)
    inferer = SlidingWindowInferer(model_config, [engine.copy_network()], engine.device)
    # The memory of the training step stays allocated during validation.
    inferer.max_tile_voxels = min(inferer.max_tile_voxels, training.batch_size * math.prod(training.patch_size))
    dice_values = []
    for case in cases[engine.distributed.partition]:
        geometry = Geometry(case.labels.shape[1:], np.eye(4))
        probabilities = inferer(PreprocessedCase(case.images.astype(np.float32), geometry))
        masks = resample_and_argmax([probabilities], groups, geometry).masks
        annotated = dict(zip((structure.name for structure in model_config.structures), case.annotated, strict=True))
        for group, label_map in zip(groups, case.labels, strict=True):
            ignored = Crop.from_array(label_map == IGNORE_LABEL)
            for label, name in enumerate(group, start=1):
                if not annotated[name]:
                    continue
                dice = compute_dice(masks[name] - ignored, Crop.from_array(label_map == label))
                if dice is not None:
                    dice_values.append(dice)
    local_sums = torch.tensor([sum(dice_values), len(dice_values)], dtype=torch.float32, device=engine.device)
    dice_sum, dice_count = engine.distributed.all_reduce_sum(local_sums).tolist()
    return round(dice_sum / max(dice_count, 1), 5)


def update_plateau_state(stage: StageProgress, dice: float, config: ValidationConfig) -> StageProgress:
    """Record a validation result, and decay the learning rate after every plateau."""
    # While the best Dice is 0, the network has not started to learn, which is not a plateau.
    if not stage.best_dice or dice > stage.best_dice:
        return stage.replace(best_dice=dice, validations_since_best=0)
    validation_count = stage.validations_since_best + 1
    decay = 1.0 if validation_count % config.decay_validation_count else config.learning_rate_decay_factor
    return stage.replace(validations_since_best=validation_count, learning_rate_scale=stage.learning_rate_scale * decay)
