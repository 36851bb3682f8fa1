"""Checkpoints: safetensors files that embed the training progress and a checksum. The last two are kept."""

import logging

from torch import Tensor

from autoseg.networks.serialization import CorruptFileError, load_tensors, save_tensors
from autoseg.schemas.task import CURVE_FILE, TrainingProgress
from autoseg.workspace.paths import FoldDirectory

logger = logging.getLogger(__name__)


def save_checkpoint(fold_directory: FoldDirectory, progress: TrainingProgress, tensors: dict[str, Tensor]) -> None:
    path = fold_directory.path / f"checkpoint-{progress.step:09d}.safetensors"
    save_tensors(path, tensors, progress)
    progress.save(fold_directory.path / CURVE_FILE)
    previous_paths = [other_path for other_path in fold_directory.checkpoint_paths if other_path < path]
    for stale_path in previous_paths[1:]:
        stale_path.unlink()


def load_checkpoint(fold_directory: FoldDirectory) -> tuple[TrainingProgress, dict[str, Tensor] | None]:
    """Load the newest intact checkpoint. If there is none, return the initial progress and None."""
    for path in fold_directory.checkpoint_paths:
        try:
            return load_tensors(path, TrainingProgress)
        except CorruptFileError:
            logger.warning(
                "%s is damaged. Resuming from the previous checkpoint, or from step 0 if there is none.", path
            )
    return TrainingProgress(), None
