"""The source model of a fine-tuning task. The task stores a copy, so the original may be deleted."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError, format_name_list
from autoseg.core.files import compute_file_digest
from autoseg.planning.finetuning.history import (
    UNKNOWN_IMAGES,
    CaseIndex,
    History,
    find_training_scan_digests,
    get_source_history,
)
from autoseg.planning.finetuning.initial_weights import (
    FileContents,
    FoldWeights,
    attach_initial_weights,
    attach_warm_starts,
    compute_digest,
    load_verified_model,
    serialize_for_path,
)
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import SourceModelInfo, TaskRecord
from autoseg.workspace.paths import FoldDirectory, PathLike, TaskDirectory
from autoseg.workspace.staleness import get_source_paths, has_source_files, is_plan_edited

if TYPE_CHECKING:  # planning without a source model does not import torch
    from autoseg.inference.model import Model

logger = logging.getLogger(__name__)

LEAK_CAVEAT = "Cases on which the initial weights were trained are left out of these metrics."


@dataclass(frozen=True)
class SourceModel:
    info: SourceModelInfo
    # One entry for each of `info.members`. Both are empty if the task's saved copy is to be used.
    models: Sequence[Model] = ()
    contents: Sequence[bytes] = ()

    def load_if_saved(self, task: TaskDirectory) -> SourceModel:
        if self.models:
            return self
        paths = get_source_paths(task, self.info)
        models = [
            load_verified_model(path, member.digest) for path, member in zip(paths, self.info.members, strict=True)
        ]
        return SourceModel(self.info, models, [path.read_bytes() for path in paths])

    def get_files(self, task: TaskDirectory) -> FileContents:
        return dict(zip(get_source_paths(task, self.info), self.contents, strict=True))


def resolve_source(name: PathLike, work_directory: Path, task: TaskDirectory, overwrite: bool) -> SourceModel:
    """Load the source for `task`. From an ensemble, take the folds of the first configuration with most channels."""
    from autoseg.inference.model_resolution import resolve_models

    resolved = resolve_models(name, work_directory)
    record = TaskRecord.load(task.record_path) if task.record_path.exists() else None
    if record and (saved_info := record.options.source) and has_source_files(task, saved_info):
        saved_digests = {member.digest for member in saved_info.members}
        is_unchanged = saved_digests == set(resolved.digests) and saved_info.scan_digests is not None
        # Results and edits stay valid if the source has gained folds, or if release 0.1.0 saved only the first.
        has_results = task.find_started_folds() or task.comparison_path.exists() or is_plan_edited(task, record)
        is_in_use = saved_digests <= set(resolved.digests) and has_results and not overwrite
        if is_unchanged or is_in_use:
            return SourceModel(saved_info)

    from autoseg.inference.ensemble import group_by_config

    all_models = resolved.load_models()
    if all_models[0].record.config.network.dynamic_unet:
        raise InputError(f"{name} is an nnU-Net model, which autoseg can run but not fine-tune. Plan without --from.")
    models = max(group_by_config(all_models), key=lambda group: len(group[0].record.config.channels))
    contents = [serialize_for_path(models[0], task.source_model_path), *(model.to_bytes() for model in models[1:])]
    original_digests = (
        resolved.bundle.record.models.values() if resolved.bundle else map(compute_file_digest, resolved.paths)
    )
    digest_by_model = dict(zip(all_models, original_digests, strict=True))
    folds_by_digest = _index_folds(resolved.paths, work_directory)
    members = []
    for model, content in zip(models, contents, strict=True):
        fold = folds_by_digest.get(digest_by_model[model])
        scan_digests = find_training_scan_digests(fold) if fold else None
        members.append(SourceModelInfo(digest=compute_digest(content), scan_digests=scan_digests))
    return SourceModel(members[0].replace(other_folds=members[1:]), models, contents)


def attach_source(
    plan: Plan, source: SourceModel, cases: CaseIndex, task: TaskDirectory
) -> tuple[Plan, FileContents, dict[str, History]]:
    """Start each fold from the source fold that has seen the fewest of its held-out cases, by default the first.

    Returns:
        The plan, the files to save, and the history of each fold's initial weights, by "<configuration>/<fold>".
    """
    histories = [get_source_history(member) for member in source.info.members]
    seen_cases = [cases.find_seen_cases(history) for history in histories]
    weights_by_fold, history_by_fold = {}, {}
    for fold_name, case_names in zip(plan.fold_names, plan.folds, strict=True):
        leak_counts = [len(names.intersection(case_names)) for names in seen_cases]
        key, index = f"{plan.recommended}/{fold_name}", leak_counts.index(min(leak_counts))
        history_by_fold[key] = histories[index]
        if index:
            weights_by_fold[key] = FoldWeights(source.models[index], histories[index])
    plan, default_files = attach_initial_weights(plan, source.models[0], task)
    plan, fold_files = attach_warm_starts(plan, weights_by_fold, task)
    if any(UNKNOWN_IMAGES in history for history in histories):
        rationale = "training cases unknown; the metrics of any patient among them are optimistically biased"
    elif any(seen_cases):
        rationale = "each fold starts from the source fold that has seen the fewest of its held-out cases"
    else:
        rationale = "trained on none of these images (other images of the same patients cannot be detected)"
    return (
        plan.add_data_rationale({"source": rationale}),
        source.get_files(task) | default_files | fold_files,
        history_by_fold,
    )


def record_leaked_cases(plan: Plan, cases: CaseIndex, history_by_fold: Mapping[str, History]) -> Plan:
    """Return `plan` with the held-out cases that the initial weights of their fold have seen."""
    case_names_by_fold = dict(zip(plan.fold_names, plan.folds, strict=True))
    leaked_cases: set[str] = set()
    for key, history in history_by_fold.items():
        leaked_cases |= cases.find_seen_cases(history).intersection(case_names_by_fold.get(key.partition("/")[2], ()))
    if leaked_cases:
        names = format_name_list(sorted(leaked_cases), 5)
        logger.warning(
            "The initial weights were trained on the patients of %s, which are left out of all metrics.", names
        )
        plan = plan.add_data_rationale(
            {"source": f"DATA LEAKAGE: trained on {names}, which are left out of all metrics"}
        )
    return plan.replace(leaked_cases=sorted(leaked_cases))


def _index_folds(model_paths: Sequence[Path], work_directory: Path) -> dict[str, FoldDirectory]:
    """Return folds by model digest. A bundle or a copied file records no cases, so its original is searched for."""
    folds = [FoldDirectory(path.resolve().parent) for path in model_paths]
    if not folds or not all(fold.run_path.exists() for fold in folds):
        tasks = TaskDirectory.find_all(work_directory)
        versions = [TaskDirectory(path) for task in tasks for path in task.path.glob("versions/v*")]
        folds = [fold for task in [*versions, *tasks] for fold in task.find_started_folds()]
    return {compute_file_digest(fold.model_path): fold for fold in folds if fold.model_path.exists()}
