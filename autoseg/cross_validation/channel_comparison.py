"""Training subsets of a task's channels on its folds, and comparing their out-of-fold metrics."""

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from autoseg.core.dataset import Case
from autoseg.core.files import encode_file_name
from autoseg.core.parallel import map_cases
from autoseg.cross_validation.channel_subsets import ChannelSubset, plan_channel_subset
from autoseg.cross_validation.scheduler import ALL_FOLDS, DeviceRequest, train_configuration
from autoseg.evaluation.comparison import (
    ChannelComparison,
    ComparisonCandidate,
    compute_volume_dependence,
    write_comparison_tables,
)
from autoseg.evaluation.differences import compute_pairwise_differences
from autoseg.evaluation.metrics import StructureMetrics, compute_case_metrics
from autoseg.evaluation.summary import write_evaluation
from autoseg.planning.task_context import TaskContext, open_task
from autoseg.schemas.task import FoldRun
from autoseg.workspace.paths import remove_directory
from autoseg.workspace.staleness import compute_model_digests, compute_task_hash, is_comparison_current

if TYPE_CHECKING:  # a stored result is returned without importing torch
    from autoseg.cross_validation.out_of_fold import EnsembleMembers


def compare_channel_subsets(
    context: TaskContext,
    configuration: str,
    subsets: Sequence[ChannelSubset],
    averages: Sequence[Sequence[ChannelSubset]],
    device_request: DeviceRequest,
    overwrite: bool,
) -> tuple[ChannelComparison, bool]:
    """Return the comparison, and whether it is new. `overwrite` never applies to the folds of the task itself."""
    directory = context.directory
    subset_directories = [plan_channel_subset(context, subset, overwrite) for subset in subsets]
    for subset, subset_directory in zip(subsets, subset_directories, strict=True):
        subset_context = open_task(subset_directory.path, None)
        for fold_name, (steps, seed) in _get_training_overrides(context, configuration).items():
            train_configuration(
                subset_context,
                configuration,
                fold_name,
                device_request,
                overwrite=overwrite and not subset.has_all_channels,
                steps=steps,
                seed=seed,
            )

    subsets_by_candidate: dict[str, Sequence[ChannelSubset]] = {subset.name: [subset] for subset in subsets}
    for index, average in enumerate(averages):
        subsets_by_candidate[f"average{index + 1}" if index else "average"] = average
    members_by_candidate = {
        name: tuple(subset.qualify_configuration(configuration) for subset in candidate_subsets)
        for name, candidate_subsets in subsets_by_candidate.items()
    }
    with directory.acquire_lock():
        is_new = not _has_current_comparison(context, members_by_candidate)
        if is_new:
            _evaluate_candidates(context, subsets_by_candidate, members_by_candidate).save(directory.comparison_path)
    return ChannelComparison.load(directory.comparison_path), is_new


def _get_training_overrides(context: TaskContext, configuration: str) -> dict[str, tuple[int | None, int]]:
    """The `steps` and `seed` with which each fold of the task was trained, under ALL_FOLDS if all are equal."""
    overrides = {}
    for fold in context.get_fold_directories(configuration):
        run = FoldRun.load(fold.run_path) if fold.has_weights else None
        planned_config = context.plan.get_fold_config(configuration, fold.fold_name)
        steps = run.config.training.stages[0].steps if run and run.config != planned_config else None
        overrides[fold.fold_name] = steps, run.seed if run else 0
    return {ALL_FOLDS: overrides["fold0"]} if len(set(overrides.values())) == 1 else overrides


def _has_current_comparison(context: TaskContext, members_by_candidate: dict[str, EnsembleMembers]) -> bool:
    if not context.directory.comparison_path.exists():
        return False
    stored = ChannelComparison.load(context.directory.comparison_path)
    stored_members = {candidate.name: candidate.configurations for candidate in stored.candidates}
    return is_comparison_current(
        context.directory,
        context.plan,
        context.record,
        stored.task_key,
        stored.models,
        stored_members,
        members_by_candidate,
    )


def _evaluate_candidates(
    context: TaskContext,
    subsets_by_candidate: Mapping[str, Sequence[ChannelSubset]],
    members_by_candidate: Mapping[str, EnsembleMembers],
) -> ChannelComparison:
    """Also writes each candidate's metrics and the comparison's tables."""
    from autoseg.cross_validation.out_of_fold import OutOfFoldPredictions, merge_caveats

    plan, patients = context.plan, context.record.patients
    ensembles = list(members_by_candidate.values())
    out_of_fold = OutOfFoldPredictions(context)

    def evaluate_case(case: Case) -> list[list[StructureMetrics]]:
        reference = out_of_fold.load_reference(case)
        predictions = (out_of_fold.predict(case, members, reference.geometry) for members in ensembles)
        return [compute_case_metrics(case.name, prediction, reference) for prediction in predictions]

    case_results = map_cases(evaluate_case, context.scored_cases, "Evaluating")
    rows_by_candidate = {
        name: list(itertools.chain.from_iterable(result[index] for result in case_results))
        for index, name in enumerate(members_by_candidate)
    }
    output_directory = context.directory.comparison_path.parent
    remove_directory(output_directory)
    candidates = []
    for name, subsets in subsets_by_candidate.items():
        rows, members = rows_by_candidate[name], members_by_candidate[name]
        channel_names = {channel_name for subset in subsets for channel_name in subset.channel_names}
        caveat = merge_caveats(context.get_fold_directories(*members))
        candidates.append(
            ComparisonCandidate(
                name=name,
                channels=[channel.name for channel in plan.channels if channel.name in channel_names],
                average_of=[subset.name for subset in subsets] if len(subsets) > 1 else [],
                configurations=members,
                summary=write_evaluation(output_directory / encode_file_name(name), rows, patients, caveat),
                against_volume=compute_volume_dependence(rows, patients),
            )
        )
    comparison = ChannelComparison(
        reference=plan.channels[0].name,
        candidates=candidates,
        differences=compute_pairwise_differences(rows_by_candidate, patients),
        task_key=compute_task_hash(plan, context.record),
        models=compute_model_digests(context.directory, plan, ensembles),
    )
    write_comparison_tables(output_directory, comparison, rows_by_candidate)
    return comparison
