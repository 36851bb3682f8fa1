"""Choosing mirroring, thresholds and component filters from out-of-fold predictions, with nested validation."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoseg.core.dataset import Case
from autoseg.core.geometry import BoundingBox
from autoseg.core.parallel import map_cases
from autoseg.core.segmentation import Segmentation, label_components
from autoseg.cross_validation.out_of_fold import EnsembleMembers, OutOfFoldPredictions
from autoseg.evaluation.metrics import StructureMetrics, compute_case_metrics, compute_dice, compute_lesion_f1
from autoseg.inference.ensemble import EnsemblePrediction, combine_probabilities
from autoseg.inference.postprocessing import Postprocessor
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.rules.components import has_second_component
from autoseg.planning.task_context import TaskContext
from autoseg.schemas.postprocessing import PostprocessingConfig

logger = logging.getLogger(__name__)


class _ComponentFilter(NamedTuple):
    min_voxels: int = 0  # in median voxels of the dataset
    min_peak_probability: float = 0.0
    is_largest_only: bool = False


# The first of each is the default.
_THRESHOLDS = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2)
_FILTERS = (
    _ComponentFilter(),
    *(_ComponentFilter(min_voxels=count) for count in (3, 10, 50)),
    # Single folds are scored, but their ensemble has lower peaks, so a higher minimum would remove true lesions.
    _ComponentFilter(min_peak_probability=0.8),
    _ComponentFilter(is_largest_only=True),
)
# The objective is Dice plus these weights times surface Dice and lesion F1.
_SURFACE_DICE_WEIGHT = _LESION_F1_WEIGHT = 0.25
_MIN_OBJECTIVE_GAIN = 0.0005
_MAX_DICE_LOSS = 0.001
# Mirroring multiplies the inference time by up to eight, so it must gain this much Dice on a sample of the cases.
_MIN_MIRRORING_DICE_GAIN = 0.005
_MIRRORING_SAMPLE_SIZE = 30


class _CaseScores(NamedTuple):
    dice: np.ndarray  # (threshold, filter, structure); NaN where the structure is unannotated
    objective: np.ndarray  # the same shape
    is_disconnected: np.ndarray  # (structure,): whether the label has several components


def tune_postprocessing(
    out_of_fold: OutOfFoldPredictions, members: EnsembleMembers
) -> tuple[PostprocessingConfig, dict[str, PostprocessingConfig]]:
    """Return the post-processing that all cases select and, by fold name, the one that the other folds select."""
    context = out_of_fold.context
    cases = context.scored_cases
    voxel_ml = float(np.median(Fingerprint.load(context.directory.fingerprint_path).spacings.prod(axis=1))) / 1000
    names, sample = out_of_fold.structure_names, _sample_cases_for_mirroring(context, members)
    scores: dict[tuple[str, bool], _CaseScores] = {}

    def get_scores(requested_cases: Sequence[Case], mirror_tta: bool) -> list[_CaseScores]:
        if missing_cases := [case for case in requested_cases if (case.name, mirror_tta) not in scores]:
            if mirror_tta:
                logger.info("Predicting %d held-out cases with test-time mirroring.", len(missing_cases))
            new_scores = map_cases(
                lambda case: _score_case(out_of_fold, case, members, mirror_tta, voxel_ml),
                missing_cases,
                "Post-processing",
            )
            scores.update(zip(((case.name, mirror_tta) for case in missing_cases), new_scores, strict=True))
        return [scores[case.name, mirror_tta] for case in requested_cases]

    def select_without_fold(fold_name: str | None) -> PostprocessingConfig:
        used_cases, used_sample = (
            [case for case in subset if out_of_fold.fold_names[case.name] != fold_name] for subset in (cases, sample)
        )
        if not used_cases:
            return PostprocessingConfig()
        indices = _select_setting_indices(get_scores(used_cases, False))
        # Mirroring and the filters remove many of the same errors, so its gain is measured after them.
        gains = [
            (mirrored.dice - plain.dice)[*indices.T, range(len(names))]
            for plain, mirrored in zip(get_scores(used_sample, False), get_scores(used_sample, True), strict=True)
        ]
        mean_gains = np.array([np.nanmean(values) for values in gains if np.isfinite(values).any()])
        if mirror_tta := _is_significant_gain(mean_gains, _MIN_MIRRORING_DICE_GAIN):
            indices = _select_setting_indices(get_scores(used_cases, True))
        settings = {
            name: (_THRESHOLDS[row], _FILTERS[column]) for name, (row, column) in zip(names, indices, strict=True)
        }
        return _build_config(settings, voxel_ml).replace(mirror_tta=mirror_tta)

    return select_without_fold(None), {name: select_without_fold(name) for name in context.plan.fold_names}


def compute_structure_dice(prediction: Segmentation, reference: Segmentation, names: Sequence[str]) -> np.ndarray:
    """NaN for an unannotated structure. A true negative scores 1, so that all candidates average the same cases."""
    values = np.full(len(names), np.nan)
    for index, name in enumerate(names):
        if name in reference.masks:
            masks = prediction.masks[name], reference.masks[name]
            dice = compute_dice(*(mask - reference.ignored if reference.ignored else mask for mask in masks))
            values[index] = 1.0 if dice is None else dice
    return values


def _sample_cases_for_mirroring(context: TaskContext, members: EnsembleMembers) -> list[Case]:
    """Return no cases if mirroring cannot change the prediction."""
    configs = [context.plan.get_model_config(member.rpartition("/")[2]) for member in members]
    if all(config.inference.mirror_tta or not config.training.stages[0].augmentation.mirror_axes for config in configs):
        return []
    cases = context.scored_cases
    return cases[:: -(-len(cases) // _MIRRORING_SAMPLE_SIZE)]


def _score_case(
    out_of_fold: OutOfFoldPredictions, case: Case, members: EnsembleMembers, mirror_tta: bool, voxel_ml: float
) -> _CaseScores:
    """Each setting is applied to all structures at once, which is exact for structures that do not touch."""
    names, reference = out_of_fold.structure_names, out_of_fold.load_reference(case)
    probabilities = out_of_fold.load_probabilities(case, members, mirror_tta)
    default = out_of_fold.create_postprocessor(case, members)
    scores = np.full((len(_THRESHOLDS), len(_FILTERS), len(names), 2), np.nan)
    for threshold_index, threshold in enumerate(_THRESHOLDS):
        thresholded = Postprocessor(default.config.replace(thresholds=dict.fromkeys(names, threshold)), default.priors)
        structures = out_of_fold.context.plan.structures
        prediction = combine_probabilities(probabilities, structures, reference.geometry, thresholded)
        for name in reference.masks:
            scores[threshold_index, :, names.index(name)] = _score_filters(prediction, reference, name, voxel_ml)
    is_disconnected = [
        name in reference.masks and _is_disconnected(name, reference.masks[name].array) for name in names
    ]
    return _CaseScores(scores[..., 0], scores[..., 1], np.array(is_disconnected))


def _score_filters(
    prediction: EnsemblePrediction, reference: Segmentation, name: str, voxel_ml: float
) -> list[tuple[float, float]]:
    """Return the scores of the structure `name` for each of `_FILTERS`. Equal masks are scored once."""
    geometry, mask = reference.geometry, prediction.segmentation.masks[name]
    unfiltered = Segmentation(geometry, {name: mask})
    reference = Segmentation(geometry, {name: reference.masks[name]}, reference.ignored)
    has_several_components = len(label_components(mask.array)[1]) > 1
    scores_by_mask: dict[tuple[BoundingBox, bytes], tuple[float, float]] = {}
    scores = []
    for component_filter in _FILTERS:
        filtered = unfiltered
        if has_several_components:
            postprocessor = Postprocessor(_build_config({name: (0.5, component_filter)}, voxel_ml))
            filtered, _ = postprocessor.remove_components(unfiltered, prediction.weighted_probabilities)
        key = filtered.masks[name].bbox, filtered.masks[name].array.tobytes()
        if key not in scores_by_mask:
            scores_by_mask[key] = _compute_scores(*compute_case_metrics("", filtered, reference))
        scores.append(scores_by_mask[key])
    return scores


def _compute_scores(row: StructureMetrics) -> tuple[float, float]:
    """Return the Dice and the objective. A true negative is perfect."""
    if row.dice is None:
        return 1.0, 1 + _SURFACE_DICE_WEIGHT + _LESION_F1_WEIGHT
    lesion_f1 = compute_lesion_f1(row)
    return row.dice, row.dice + _SURFACE_DICE_WEIGHT * (row.surface_dice or 0) + _LESION_F1_WEIGHT * lesion_f1


def _is_disconnected(name: str, mask: np.ndarray) -> bool:
    _, voxel_counts = label_components(mask)
    return has_second_component(name, len(voxel_counts), int(voxel_counts.max(initial=0)), int(voxel_counts.sum()))


def _select_setting_indices(scores: Sequence[_CaseScores]) -> np.ndarray:
    """Return (structure, 2): the threshold and the filter with the best mean objective among the significant gains."""
    dice, objective, is_disconnected = (np.array(values) for values in zip(*scores, strict=True))
    indices = np.zeros((dice.shape[-1], 2), int)
    for index in range(len(indices)):
        is_annotated = np.isfinite(dice[:, 0, 0, index])
        dice_gains, gains = (_subtract_default(values[is_annotated, ..., index]) for values in (dice, objective))
        best_gain = 0.0
        for row, column in np.ndindex(len(_THRESHOLDS), len(_FILTERS)):
            if _FILTERS[column].is_largest_only and is_disconnected[:, index].any():
                continue  # one such patient shows that a second component can be real
            setting_gains = gains[:, row, column]
            if (
                _is_significant_gain(setting_gains, best_gain + _MIN_OBJECTIVE_GAIN)
                and dice_gains[:, row, column].mean() > -_MAX_DICE_LOSS
            ):
                best_gain, indices[index] = setting_gains.mean(), (row, column)
    return indices


def _subtract_default(scores: np.ndarray) -> np.ndarray:
    """`scores` has shape (case, threshold, filter)."""
    default_scores: np.ndarray = scores[:, :1, :1]
    return scores - default_scores


def _is_significant_gain(gains: np.ndarray, min_gain: float) -> bool:
    """Return whether the mean of the paired `gains` exceeds both `min_gain` and its standard error."""
    return len(gains) > 1 and bool(gains.mean() > max(min_gain, gains.std(ddof=1) / np.sqrt(len(gains))))


def _build_config(settings: dict[str, tuple[float, _ComponentFilter]], voxel_ml: float) -> PostprocessingConfig:
    """`settings` holds the threshold and the filter by structure name."""
    filters = [(name, *component_filter) for name, (_, component_filter) in settings.items()]
    return PostprocessingConfig(
        thresholds={name: threshold for name, (threshold, _) in settings.items() if threshold != 0.5},
        min_component_ml={name: float(f"{(count - 0.5) * voxel_ml:.3g}") for name, count, _, _ in filters if count},
        min_peak_probabilities={name: probability for name, _, probability, _ in filters if probability},
        largest_only=[name for name, _, _, is_largest_only in filters if is_largest_only],
    )
