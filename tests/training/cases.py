"""Cached cases for the training tests."""

import numpy as np

from autoseg.preprocessing.cache import write_cached_case


def write_case(directory, labels, images=None, spacing=(1, 1, 1), structure_count=1, annotated=None):
    """Write the next case (case0, case1, ...) from a label map. By default, its one channel equals the labels."""
    rng = np.random.default_rng(0)
    masks = [*(labels == label for label in range(1, structure_count + 1)), labels >= 0]
    class_locations = np.array(
        [rng.choice(np.argwhere(mask), 50) if mask.any() else np.full((50, 3), -1) for mask in masks]
    )
    return write_cached_case(
        directory / f"case{len(list(directory.glob('*.npz')))}",
        labels[None].astype(np.float32) if images is None else images,
        labels[None].astype(np.int8),
        class_locations,
        np.array(spacing, float),
        annotated or [True] * structure_count,
    )
