"""Detection of exchanged channels whose histograms are alike, such as T1 before and after contrast."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from autoseg.core.geometry import Volume
from autoseg.core.segmentation import Segmentation
from autoseg.inference.ensemble import Ensemble
from autoseg.inference.quality.input_checks import ImageSummary, has_brighter_foreground
from autoseg.inference.quality.reviewer import Reviewer
from autoseg.io.datasets.channels import are_rgb_channels

_SAMPLES_PER_STRUCTURE = 300
# Each trial is one more inference. This covers every pair of four sequences.
_MAX_TRIAL_COUNT = 6


def find_swap_flag(
    ensemble: Ensemble,
    reviewer: Reviewer,
    volumes: Mapping[str, Volume],
    summaries: Mapping[str, ImageSummary],
    segmentation: Segmentation,
) -> str | None:
    """Check the contrast inside the masks and, if a structure was not found, whether another order finds it."""
    channels = [channel for channel in ensemble.channels if channel.name in volumes]
    pairs = [(a.name, b.name) for a, b in itertools.combinations(channels, 2) if a.modality == b.modality]
    if not pairs or are_rgb_channels(volumes):
        return None
    masked_summaries = _add_foreground_medians(summaries, volumes, segmentation)
    for brighter, darker in reviewer.brighter_foreground_pairs:
        is_comparable = (brighter, darker) in pairs or (darker, brighter) in pairs
        if is_comparable and has_brighter_foreground(masked_summaries, darker, brighter):
            return f"swapped: the masks are brighter in {darker} than in {brighter}, the reverse of the training cases"
    if not (missed_names := reviewer.find_missed_structures(segmentation)):
        return None
    plausible_pairs = (pair for pair in pairs if not ensemble.find_input_errors(_swap_values(summaries, *pair)))
    for first, second in itertools.islice(plausible_pairs, _MAX_TRIAL_COUNT):
        trial = ensemble.predict(_swap_values(volumes, first, second)).segmentation
        for name in missed_names:
            if not reviewer.is_undersized(trial, name):
                volume_ml = trial.masks[name].voxel_count * trial.geometry.voxel_ml
                return f"swapped: with {first} and {second} exchanged, the model finds {volume_ml:.3g} ml of {name}"
    return None


def _swap_values[Value](values: Mapping[str, Value], first: str, second: str) -> dict[str, Value]:
    return {**values, first: values[second], second: values[first]}


def _add_foreground_medians(
    summaries: Mapping[str, ImageSummary], volumes: Mapping[str, Volume], segmentation: Segmentation
) -> dict[str, ImageSummary]:
    """The structures have equal weights, as in the fingerprint."""
    rng = np.random.default_rng(0)
    indices = np.concatenate([mask.sample_indices(_SAMPLES_PER_STRUCTURE, rng) for mask in segmentation.masks.values()])
    points = segmentation.geometry.to_world(indices)
    values = {name: volume.sample_nearest(points) for name, volume in volumes.items()}
    return {
        name: replace(summary, foreground_median=float(np.median(values[name])) if values[name].size else None)
        for name, summary in summaries.items()
    }
