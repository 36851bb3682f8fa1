"""Logits like those of a trained network. Untrained weights cost the same to run, but would produce noisy masks.

A target map has a structure's label value where the network is confident, and its negative where it is uncertain.
"""

import numpy as np
import torch

# With a background logit of 0, these are probabilities of 100%, 12% and 0%.
_CONFIDENT_LOGIT, _UNCERTAIN_LOGIT, _ABSENT_LOGIT = 8.0, -2.0, -12.0


def resize_targets(targets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize with nearest-neighbor interpolation, keeping the axes and the field of view."""
    for axis, size in enumerate(shape):
        targets = targets.take(((np.arange(size) + 0.5) * targets.shape[axis] / size).astype(int), axis)
    return targets


def overwrite_logits(logits: torch.Tensor, targets: np.ndarray) -> None:
    """`logits` has shape (output_count, *targets.shape)."""
    logits.fill_(_ABSENT_LOGIT)[0] = 0
    indices = np.unravel_index(np.flatnonzero(targets), targets.shape)
    labels = torch.from_numpy(targets[indices]).long()
    values = torch.where(labels > 0, _CONFIDENT_LOGIT, _UNCERTAIN_LOGIT).to(logits.dtype)
    logits[labels.abs(), *map(torch.from_numpy, indices)] = values
