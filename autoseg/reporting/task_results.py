"""Collection of the outputs of `train`, `select` and `compare` from a task directory into the report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import CaseError, InputError
from autoseg.core.files import encode_file_name
from autoseg.core.segmentation import Segmentation
from autoseg.cross_validation.out_of_fold import (
    EnsembleMembers,
    OutOfFoldPredictions,
    merge_caveats,
)
from autoseg.evaluation.comparison import ChannelComparison
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.evaluation.summary import SUMMARY_FILE, Summary, read_metrics_csv, summarize_metrics
from autoseg.planning.fingerprint import compute_case_hashes
from autoseg.planning.task_context import TaskContext, open_task
from autoseg.preprocessing.preprocessor import load_images
from autoseg.reporting.formatting import DisplayUnits
from autoseg.reporting.page import ReportPage
from autoseg.reporting.sections.comparison import ComparisonSection
from autoseg.reporting.sections.results import ExampleCase, FoldOverview, ResultsSection
from autoseg.schemas.plan import Plan
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.schemas.task import CURVE_FILE, FoldRun, Selection, TaskRecord, TrainingProgress
from autoseg.workspace.paths import FoldDirectory, TaskDirectory
from autoseg.workspace.staleness import find_compared_models, find_selected_models, is_fold_current

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _OutOfFoldResults:
    description: str
    members: EnsembleMembers
    summary: Summary
    rows: Sequence[StructureMetrics]


def add_task_results(
    page: ReportPage, task_directory: TaskDirectory, record: TaskRecord, plan: Plan, units: DisplayUnits
) -> None:
    """The results are those of the selection, else of the folds that `predict` would use, else of the comparison."""
    try:
        context = open_task(task_directory.path, None, skip_file_hashing=True)
    except InputError as error:
        logger.warning("The report has no overlays. %s", error)
        context = None
        page.missing_overlays_reason = "No overlays, because the dataset has moved or no longer matches the plan."
        page.warnings.append(page.missing_overlays_reason)
    page.folds = [_read_fold_overview(fold, record, plan) for fold in task_directory.find_started_folds()]
    selection_results = _add_selection(page, task_directory, record, plan)
    fold_results = _add_pooled_folds(page, task_directory, record, plan)
    comparison_results = _add_comparison(page, task_directory, record, plan, units)
    results = selection_results or fold_results or comparison_results
    if results is None:
        return
    page.results = ResultsSection(results.summary, results.rows, units)
    page.results_description = f"From {results.description}. Each case is predicted by the fold that held it out."
    if context:
        postprocessing = page.selection.to_postprocessing() if page.selection else None
        page.add_overlays(lambda example: _render_overlay(context, example, results.members, postprocessing))


def _read_fold_overview(fold: FoldDirectory, record: TaskRecord, plan: Plan) -> FoldOverview:
    total_steps = FoldRun.load(fold.run_path).config.training.total_steps
    curve_path = fold.path / CURVE_FILE
    progress = TrainingProgress.load(curve_path) if curve_path.exists() else TrainingProgress()
    return FoldOverview(
        configuration=fold.configuration_name,
        name=fold.fold_name,
        step=progress.step or (total_steps if fold.model_path.exists() else 0),
        total_steps=total_steps,
        is_finished=fold.is_finished,
        is_stale=not is_fold_current(fold, plan, record.case_hashes),
        curve=progress.curve,
        summary=Summary.load(fold.summary_path) if fold.is_finished and fold.summary_path.exists() else None,
    )


def _read_rows(directories: Sequence[Path], record: TaskRecord, plan: Plan) -> list[StructureMetrics]:
    known_names = {*record.case_hashes, *(structure.name for structure in plan.structures)}
    return [row for directory in directories for row in read_metrics_csv(directory, known_names)]


def _add_selection(
    page: ReportPage, task_directory: TaskDirectory, record: TaskRecord, plan: Plan
) -> _OutOfFoldResults | None:
    """Add the selection to `page` and return its results, unless it is absent or stale."""
    if not task_directory.selection_path.exists():
        return None
    selection, directory = Selection.load(task_directory.selection_path), task_directory.selection_path.parent
    if not find_selected_models(task_directory, plan, record, selection):
        page.warnings.append("The selection is stale and is omitted: the folds or the plan have changed since select.")
        return None
    page.selection = selection
    summary, rows = Summary.load(directory / SUMMARY_FILE), _read_rows([directory], record, plan)
    return _OutOfFoldResults(f"{selection.description}, as selected", selection.configurations, summary, rows)


def _add_pooled_folds(
    page: ReportPage, task_directory: TaskDirectory, record: TaskRecord, plan: Plan
) -> _OutOfFoldResults | None:
    """Pool the current folds of each configuration. Return the first results, preferring the recommended one."""
    results = []
    for configuration in dict.fromkeys((plan.recommended, "3d", "2d")):
        fold_names = [
            fold.name
            for fold in page.folds
            if fold.configuration == configuration and fold.summary and not fold.is_stale
        ]
        if not fold_names:
            continue
        folds = task_directory.get_folds([configuration], fold_names)
        rows = _read_rows([fold.path for fold in folds], record, plan)
        summary = summarize_metrics(rows, record.patients).replace(caveat=merge_caveats(folds))
        page.pooled_summaries[configuration] = summary
        fold_list = "all folds" if len(folds) == len(plan.folds) else ", ".join(fold_names)
        results.append(_OutOfFoldResults(f"{fold_list} of {configuration}", (configuration,), summary, rows))
    return results[0] if results else None


def _add_comparison(
    page: ReportPage, task_directory: TaskDirectory, record: TaskRecord, plan: Plan, units: DisplayUnits
) -> _OutOfFoldResults | None:
    """Add the channel comparison to `page`. Return the baseline's results, unless it is absent or stale."""
    path = task_directory.comparison_path
    if not path.exists():
        return None
    comparison = ChannelComparison.load(path)
    rows_by_candidate = {
        candidate.name: _read_rows([path.parent / encode_file_name(candidate.name)], record, plan)
        for candidate in comparison.candidates
    }
    is_stale = not all(
        find_compared_models(
            task_directory, plan, record, comparison.task_key, comparison.models, candidate.configurations
        )
        for candidate in comparison.candidates
    )
    page.comparison = ComparisonSection(comparison, rows_by_candidate, units, is_stale)
    if is_stale:
        return None
    baseline = comparison.candidates[0]
    return _OutOfFoldResults(
        f"all folds of {baseline.name}", baseline.configurations, baseline.summary, rows_by_candidate[baseline.name]
    )


def _render_overlay(
    context: TaskContext, example: ExampleCase, members: EnsembleMembers, postprocessing: PostprocessingConfig | None
) -> bytes:
    from autoseg.visualization.overlays import draw_overlay, encode_figure

    (case,) = context.get_cases({example.case})
    if compute_case_hashes(context.dataset.replace(cases=[case]))[case.name] != context.record.case_hashes[case.name]:
        raise CaseError(case.name, "case_changed", "its files have changed since planning. Run `autoseg plan` again.")
    try:
        out_of_fold = OutOfFoldPredictions(context)
        reference = out_of_fold.load_reference(case)
        prediction = out_of_fold.predict(case, members, reference.geometry, postprocessing)
    except FileNotFoundError as error:
        message = f"{error.filename} does not exist. Restore it, or train its fold again."
        raise CaseError(case.name, "missing_file", message) from error
    # An unannotated structure is not evaluated, and would look like a false positive.
    prediction = Segmentation(prediction.geometry, {name: prediction.masks[name] for name in reference.masks})
    figure = draw_overlay(
        load_images(case),
        prediction,
        reference,
        channels=context.plan.channels,
        error_structure=example.error_structure,
    )
    return encode_figure(figure, "jpeg")
