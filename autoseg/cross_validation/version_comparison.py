"""The paired change between two versions of a task, on the same held-out cases and the current labels."""

import functools
from collections import defaultdict
from dataclasses import dataclass

import torch

from autoseg.core.errors import attribute_errors_to_case
from autoseg.core.parallel import track_progress
from autoseg.cross_validation.out_of_fold import EnsembleMembers
from autoseg.evaluation.differences import PairedDifference, compute_paired_differences
from autoseg.evaluation.metrics import StructureMetrics, compute_case_metrics
from autoseg.evaluation.summary import read_metrics_csv
from autoseg.inference.ensemble import Ensemble
from autoseg.inference.model import Model
from autoseg.planning.finetuning.history import CaseIndex, read_fold_history
from autoseg.planning.task_context import TaskContext, load_reference_segmentation
from autoseg.preprocessing.preprocessor import load_images
from autoseg.schemas.plan import Plan
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.schemas.task import FoldRun, Selection, TaskRecord
from autoseg.workspace.paths import FULL_FOLD, TaskDirectory
from autoseg.workspace.staleness import read_selected_configurations


@dataclass(frozen=True)
class _ValidatedVersion:
    """The models that `predict` uses for a version, and their stored out-of-fold metrics."""

    members: EnsembleMembers
    fold_names: list[str]
    postprocessing: PostprocessingConfig | None
    rows: list[StructureMetrics]


def compare_versions(context: TaskContext, previous: TaskDirectory, device: torch.device) -> PairedDifference | None:
    """Return None if no case is held out in both. The previous version predicts the new and the corrected cases."""
    current_version, previous_version = _read_version(context.directory), _read_version(previous)
    if current_version is None or previous_version is None:
        return None
    cases = CaseIndex.from_task(context.directory)
    seen_cases: dict[str, set[str]] = {name: set() for name in previous_version.fold_names}
    unchanged_cases = set()
    for fold in previous.get_folds(previous_version.members, previous_version.fold_names):
        seen_cases[fold.fold_name] |= cases.find_seen_cases(read_fold_history(fold))
    previous_hashes = TaskRecord.load(previous.record_path).case_hashes
    for fold in previous.get_folds(previous_version.members[:1], previous_version.fold_names):
        held_out_names = FoldRun.load(fold.run_path).validation_cases.keys() - seen_cases[fold.fold_name]
        unchanged_cases |= {
            name for name in held_out_names if previous_hashes.get(name) == context.record.case_hashes.get(name)
        }
    previous_rows = [row for row in previous_version.rows if row.case in unchanged_cases]

    @functools.lru_cache(maxsize=1)
    def load_ensemble(fold_name: str) -> Ensemble:
        folds = previous.get_folds(previous_version.members, [fold_name])
        return Ensemble([Model.load(fold.model_path) for fold in folds], device, previous_version.postprocessing)

    pending_names = {row.case for row in current_version.rows} - {row.case for row in previous_rows}
    names_by_fold = defaultdict(set)
    for own_fold_name, case_names in zip(context.plan.fold_names, context.plan.folds, strict=True):
        for name in pending_names.intersection(case_names):
            fold_names = [fold_name for fold_name, seen_names in seen_cases.items() if name not in seen_names]
            if fold_names:
                names_by_fold[own_fold_name if own_fold_name in fold_names else fold_names[0]].add(name)
    work = [(fold_name, case) for fold_name, names in names_by_fold.items() for case in context.get_cases(names)]
    for fold_name, case in track_progress(work, "Scoring the previous version", unit="case"):
        ensemble = load_ensemble(fold_name)
        if any(not channel.optional and channel.name not in case.images for channel in ensemble.channels):
            continue
        with attribute_errors_to_case(case.name):
            volumes = load_images(case)
            registrations = ensemble.register_channels(volumes, context.registration_directory)
            segmentation = ensemble.predict(volumes, registrations).segmentation
            reference = load_reference_segmentation(case, segmentation.geometry, list(segmentation.masks))
        previous_rows += compute_case_metrics(case.name, segmentation, reference)

    current_keys = {(row.case, row.structure) for row in current_version.rows}
    if current_keys.isdisjoint((row.case, row.structure) for row in previous_rows):
        return None
    names = f"v{context.directory.read_version()}", f"v{previous.read_version()}"
    return compute_paired_differences(current_version.rows, previous_rows, context.record.patients, names)


def _read_version(task: TaskDirectory) -> _ValidatedVersion | None:
    plan = Plan.load(task.plan_path)
    known_names = {*TaskRecord.load(task.record_path).case_hashes, *(structure.name for structure in plan.structures)}
    if members := read_selected_configurations(task):
        postprocessing = Selection.load(task.selection_path).to_postprocessing()
        rows = read_metrics_csv(task.selection_path.parent, known_names)
        return _ValidatedVersion(tuple(members), plan.fold_names, postprocessing, rows)
    for configuration in dict.fromkeys((plan.recommended, "3d", "2d")):
        folds = task.find_started_folds(configuration)
        if folds := [fold for fold in folds if fold.is_finished and fold.fold_name != FULL_FOLD]:
            rows = [row for fold in folds for row in read_metrics_csv(fold.path, known_names)]
            return _ValidatedVersion((configuration,), [fold.fold_name for fold in folds], None, rows)
    return None
