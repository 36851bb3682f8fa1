"""Selecting the ensemble and the post-processing from out-of-fold predictions."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.dataset import Case
from autoseg.core.errors import InputError
from autoseg.core.parallel import map_cases
from autoseg.cross_validation.scheduler import DeviceRequest
from autoseg.evaluation.comparison import ChannelComparison
from autoseg.evaluation.metrics import StructureMetrics, compute_case_metrics
from autoseg.evaluation.summary import SUMMARY_FILE, Summary, write_evaluation
from autoseg.planning.finetuning.source import LEAK_CAVEAT
from autoseg.planning.task_context import TaskContext
from autoseg.schemas.task import Selection
from autoseg.workspace.paths import remove_directory
from autoseg.workspace.staleness import (
    check_folds_current,
    compute_model_digests,
    find_compared_models,
    is_selection_current,
)

if TYPE_CHECKING:  # a stored result is returned without importing torch
    from autoseg.cross_validation.out_of_fold import EnsembleMembers

logger = logging.getLogger(__name__)

# An ensemble doubles the inference time, so it must gain this.
MIN_DICE_GAIN = 0.0005
# Within the selection's directory: the metrics of each fold with the post-processing that the other folds select.
NESTED_DIRECTORY = "nested"


@dataclass(frozen=True)
class SelectResult:
    """The result of `select`.

    Attributes:
        folder: The directory of the selection and its metrics.
        selection: The selected configurations and post-processing.
        summary: The selection's out-of-fold metrics, on the cases that it was selected on.
        is_new: False if the stored selection was up to date.
    """

    folder: Path
    selection: Selection
    summary: Summary
    is_new: bool


def select_models(context: TaskContext, device_request: DeviceRequest) -> SelectResult:
    """Compare the finished configurations, their ensemble, and the averages of a channel comparison."""
    directory, plan = context.directory, context.plan
    selection_path, output_directory = directory.selection_path, directory.selection_path.parent
    with directory.acquire_lock():
        candidates = _find_configuration_candidates(context) + _find_average_candidates(context)
        if not candidates:
            raise InputError(
                f"{directory.name} has no configuration with all {len(plan.folds)} folds finished. "
                f"Run `autoseg train {directory.name} {plan.recommended} cv` first."
            )
        model_digests = compute_model_digests(directory, plan, candidates)
        previous = Selection.load(selection_path) if selection_path.exists() else None
        is_new = previous is None or not is_selection_current(previous, model_digests, candidates)
        if is_new:
            if context.scored_cases:
                selection = _select_best_candidate(context, candidates, model_digests, device_request)
            else:
                selection = _select_without_metrics(context, candidates, model_digests)
            selection.save(selection_path)
    summary = Summary.load(output_directory / SUMMARY_FILE)
    return SelectResult(output_directory, Selection.load(selection_path), summary, is_new)


def _find_configuration_candidates(context: TaskContext) -> list[EnsembleMembers]:
    finished_configurations = tuple(
        name
        for name in sorted(map(str, context.plan.configurations))
        if all(fold.is_finished for fold in context.get_fold_directories(name))
    )
    for name in finished_configurations:
        check_folds_current(context.directory, context.plan, context.record, name)
    candidates: list[EnsembleMembers] = [(name,) for name in finished_configurations]
    if len(finished_configurations) > 1:
        candidates.append(finished_configurations)
    return candidates


def _find_average_candidates(context: TaskContext) -> list[EnsembleMembers]:
    directory = context.directory
    if not directory.comparison_path.exists():
        return []
    comparison = ChannelComparison.load(directory.comparison_path)
    candidates = []
    for average in comparison.averages:
        if find_compared_models(
            directory, context.plan, context.record, comparison.task_key, comparison.models, average.configurations
        ):
            candidates.append(average.configurations)
        else:
            logger.warning(
                "The candidate %s is skipped, as the task or its folds have changed. Run `autoseg compare` again.",
                average.name,
            )
    return candidates


def _select_without_metrics(
    context: TaskContext, candidates: list[EnsembleMembers], model_digests: dict[str, str]
) -> Selection:
    """The initial weights were trained on every case, so the planned post-processing stays."""
    write_evaluation(context.directory.selection_path.parent, [], caveat=LEAK_CAVEAT)
    return Selection(configurations=candidates[0], dice={}, chosen_dice=None, models=model_digests)


def _select_best_candidate(
    context: TaskContext,
    candidates: list[EnsembleMembers],
    model_digests: dict[str, str],
    device_request: DeviceRequest,
) -> Selection:
    """Also writes the metrics of the selected candidate."""
    from autoseg.cross_validation.out_of_fold import OutOfFoldPredictions, merge_caveats
    from autoseg.cross_validation.postprocessing_search import compute_structure_dice, tune_postprocessing

    out_of_fold, cases = OutOfFoldPredictions(context, device_request.find_devices()[0]), context.scored_cases

    def compute_candidate_dice(case: Case) -> list[np.ndarray]:
        reference = out_of_fold.load_reference(case)
        predictions = (out_of_fold.predict(case, members, reference.geometry) for members in candidates)
        return [
            compute_structure_dice(prediction, reference, out_of_fold.structure_names) for prediction in predictions
        ]

    candidate_dice = _average_dice(map_cases(compute_candidate_dice, cases, "Comparing"))
    members = candidates[int(np.argmax(candidate_dice - [MIN_DICE_GAIN * len(members) for members in candidates]))]
    postprocessing, fold_postprocessing = tune_postprocessing(out_of_fold, members)

    def evaluate_case(case: Case) -> tuple[list[StructureMetrics], list[StructureMetrics], list[np.ndarray]]:
        reference = out_of_fold.load_reference(case)
        prediction = nested_prediction = out_of_fold.predict(case, members, reference.geometry, postprocessing)
        rows = nested_rows = compute_case_metrics(case.name, prediction, reference)
        if (nested := fold_postprocessing[out_of_fold.fold_names[case.name]]) != postprocessing:
            nested_prediction = out_of_fold.predict(case, members, reference.geometry, nested)
            nested_rows = compute_case_metrics(case.name, nested_prediction, reference)
        return (
            rows,
            nested_rows,
            [
                compute_structure_dice(segmentation, reference, out_of_fold.structure_names)
                for segmentation in (prediction, nested_prediction)
            ],
        )

    case_rows, nested_case_rows, case_dice = zip(*map_cases(evaluate_case, cases, "Evaluating"), strict=True)
    chosen_dice, nested_dice = _average_dice(case_dice)
    caveat = merge_caveats(context.get_fold_directories(*members))
    output_directory = context.directory.selection_path.parent
    remove_directory(output_directory)
    for directory, rows in ((output_directory / NESTED_DIRECTORY, nested_case_rows), (output_directory, case_rows)):
        write_evaluation(directory, list(itertools.chain(*rows)), context.record.patients, caveat)
    return Selection(
        **dict(out_of_fold.create_postprocessor(cases[0], members, postprocessing).config),
        configurations=members,
        dice=dict(zip(map("+".join, candidates), candidate_dice, strict=True)),
        chosen_dice=chosen_dice,
        nested_dice=nested_dice,
        models=model_digests,
    )


def _average_dice(case_dice: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Average (case, candidate, structure) values over the annotated cases, then over the structures that have any."""
    return np.ma.masked_invalid(case_dice).mean(axis=0).mean(axis=1).filled(0)
