"""The only module that decides whether a fold, a selection, a comparison or initial weights are current.

`status` imports it, so the schemas, which load pydantic, are imported when first needed.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError
from autoseg.core.files import compute_file_digest, has_digest
from autoseg.schemas.migrations import read_document
from autoseg.workspace.paths import FULL_FOLD, MODEL_FILE, FoldDirectory, TaskDirectory, remove_directory

if TYPE_CHECKING:
    from autoseg.schemas.plan import Plan
    from autoseg.schemas.task import FoldRun, Selection, SourceModelInfo, TaskRecord

# Plans and initial weights.


def is_plan_edited(task_directory: TaskDirectory, task: TaskRecord) -> bool:
    return task_directory.plan_path.exists() and compute_file_digest(task_directory.plan_path) != task.plan_digest


def is_same_plan(first: Plan, second: Plan) -> bool:
    """Compare everything but the rationale, whose wording varies between releases."""
    return first.replace(rationale={}) == second.replace(rationale={})


def get_source_paths(task_directory: TaskDirectory, source: SourceModelInfo) -> list[Path]:
    other_paths = (task_directory.path / "source" / f"{fold.digest}.safetensors" for fold in source.other_folds)
    return [task_directory.source_model_path, *other_paths]


def has_source_files(task_directory: TaskDirectory, source: SourceModelInfo) -> bool:
    paths = get_source_paths(task_directory, source)
    return all(has_digest(path, member.digest) for path, member in zip(paths, source.members, strict=True))


def has_current_initial_weights(task_directory: TaskDirectory, source: SourceModelInfo) -> bool:
    """Return whether the source model and the initial weights exist and have the planned digests."""
    from autoseg.schemas.plan import Plan

    plan = Plan.load(task_directory.plan_path)
    digests = {configuration.training.initial_weights_digest for configuration in plan.configurations.values()}
    files = [(task_directory.initial_weights_path, digest) for digest in digests if digest]
    for warm_start in plan.warm_starts.values():
        files.append((task_directory.get_warm_start_path(warm_start.weights_digest), warm_start.weights_digest))
    return has_source_files(task_directory, source) and all(itertools.starmap(has_digest, files))


# Folds.


def build_fold_run(
    plan: Plan,
    case_hashes: Mapping[str, str],
    configuration: str,
    fold_name: str,
    steps: int | None = None,
    seed: int = 0,
) -> FoldRun:
    """Return the run that `plan` defines for a fold. `steps` overrides the steps of the first stage."""
    from autoseg.schemas.task import FoldRun

    validation_names = set() if fold_name == FULL_FOLD else set(plan.folds[plan.fold_names.index(fold_name)])
    return FoldRun(
        config=plan.get_fold_config(configuration, fold_name, steps),
        seed=seed,
        training_cases={name: case_hash for name, case_hash in case_hashes.items() if name not in validation_names},
        validation_cases={name: case_hash for name, case_hash in case_hashes.items() if name in validation_names},
        warm_start=plan.warm_starts.get(f"{configuration}/{fold_name}"),
    )


def is_fold_current(
    fold: FoldDirectory, plan: Plan, case_hashes: Mapping[str, str], *, ignore_steps: bool = True
) -> bool:
    """Return whether `plan` defines the run that `fold` was started with.

    Any seed is accepted and, with `ignore_steps`, any value of `train --steps`.
    """
    run = _load_run(fold)
    if not run or fold.configuration_name not in plan.configurations:
        return False
    if fold.fold_name not in (FULL_FOLD, *plan.fold_names):
        return False
    steps = run.config.training.stages[0].steps if ignore_steps else None
    return run == build_fold_run(plan, case_hashes, fold.configuration_name, fold.fold_name, steps, run.seed)


def is_same_run(fold: FoldDirectory, run: FoldRun) -> bool:
    return _load_run(fold) == run


def check_overwrite(fold: FoldDirectory, run: FoldRun, overwrite: bool) -> None:
    """Raise an `InputError` if `run` would replace the weights of another run and `overwrite` is not set."""
    previous_run = _load_run(fold)
    if previous_run == run or overwrite or not fold.has_weights:
        return
    details = (
        f" ({previous_run.config.training.stages[0].steps} steps, seed {previous_run.seed})" if previous_run else ""
    )
    raise InputError(
        f"{fold.path} was trained with another plan or other options{details}. "
        f"Repeat those to keep it, run `autoseg update {TaskDirectory(fold.path.parent.parent).name} --budget 5min` "
        "to train it further, or pass --overwrite to replace it."
    )


def find_unfinished_runs(runs: Mapping[FoldDirectory, FoldRun]) -> dict[FoldDirectory, FoldRun]:
    return {fold: run for fold, run in runs.items() if not (fold.is_finished and is_same_run(fold, run))}


def find_current_folds(
    task_directory: TaskDirectory, plan: Plan, task: TaskRecord, configuration: str
) -> list[FoldDirectory]:
    """Return the folds of `configuration`, including "full", that are finished and current."""
    folds = task_directory.find_started_folds(configuration)
    return [fold for fold in folds if fold.is_finished and is_fold_current(fold, plan, task.case_hashes)]


def check_folds_current(task_directory: TaskDirectory, plan: Plan, task: TaskRecord, configuration: str) -> None:
    """Raise an `InputError` if a cross-validation fold of `configuration` has stale weights."""
    for fold in task_directory.get_folds([configuration], plan.fold_names):
        if fold.has_weights and not is_fold_current(fold, plan, task.case_hashes):
            raise InputError(f"{fold.path} was trained before plan.json changed. Train it again.")


def find_stale_folds(
    task_directory: TaskDirectory, new_plan: Plan, case_hashes: Mapping[str, str], overwrite: bool
) -> list[FoldDirectory]:
    """Return the folds that `new_plan` invalidates. Raise an `InputError` if any has weights, unless `overwrite`."""
    stale_folds = [
        fold
        for fold in task_directory.find_started_folds()
        if not is_fold_current(fold, new_plan, case_hashes, ignore_steps=False)
    ]
    trained_names = [fold.name for fold in stale_folds if fold.has_weights]
    if trained_names and not overwrite:
        raise InputError(
            f"{task_directory.name} has trained folds that the new plan would not match: {', '.join(trained_names)}. "
            f"Run `autoseg update {task_directory.name}` to continue from their weights. "
            "Or pass --name to plan a second task beside it, or --overwrite to delete them."
        )
    return stale_folds


def remove_stale_folds(task_directory: TaskDirectory, folds: Sequence[FoldDirectory]) -> None:
    """Remove `folds` and the selection. Nothing is removed if one of them is locked."""
    with ExitStack() as locks:
        for fold in folds:
            locks.enter_context(fold.acquire_lock())
        if folds:
            remove_directory(task_directory.selection_path.parent)
        for fold in folds:
            remove_directory(fold.path)


def read_total_steps(fold: FoldDirectory) -> int:
    """Return the step count of the fold's run, summed over its stages."""
    stages = read_document(fold.run_path, "autoseg-run")["config"]["training"]["stages"]
    return sum(stage["steps"] for stage in stages)


# Selections and comparisons. Both record the digest of each model as "<configuration>/<fold>/model.safetensors".


def compute_task_hash(plan: Plan, task: TaskRecord) -> str:
    """Hash the data, the splits and the model configurations. comparison.json stores it as `task_key`."""
    from autoseg.schemas.versioning import compute_config_hash

    model_configs = {name: plan.get_model_config(name) for name in plan.configurations}
    return compute_config_hash(task.data_hash, plan.folds, model_configs)


def compute_model_digests(
    task_directory: TaskDirectory, plan: Plan, candidates: Iterable[Sequence[str]]
) -> dict[str, str]:
    """Each of `candidates` lists the configurations of one ensemble."""
    return {
        f"{configuration}/{fold.fold_name}/{MODEL_FILE}": compute_file_digest(fold.model_path)
        for configuration in sorted(set(itertools.chain(*candidates)))
        for fold in task_directory.get_folds([configuration], plan.fold_names)
    }


def find_unchanged_models(
    task_directory: TaskDirectory, model_digests: Mapping[str, str], configurations: Sequence[str]
) -> list[Path]:
    """Return the recorded model files of `configurations`, or an empty list if any is missing or has changed."""
    digests_by_path = {}
    for name, digest in model_digests.items():
        configuration, fold_name, _ = name.rsplit("/", 2)
        if configuration in configurations:
            digests_by_path[task_directory.get_fold(configuration, fold_name).model_path] = digest
    return list(digests_by_path) if all(itertools.starmap(has_digest, digests_by_path.items())) else []


def find_selected_models(
    task_directory: TaskDirectory, plan: Plan, task: TaskRecord, selection: Selection
) -> list[Path]:
    """Return the model files of `selection`, or an empty list if they, the plan or the data have changed."""
    task_configurations = [name for name in selection.configurations if "/" not in name]
    folds = task_directory.get_folds(task_configurations, plan.fold_names)
    if not all(is_fold_current(fold, plan, task.case_hashes) for fold in folds):
        return []
    # The folds of channel subsets have their own plans. Only the comparison links them to this task's.
    has_channel_subsets = len(task_configurations) < len(selection.configurations)
    if has_channel_subsets and task_directory.comparison_path.exists():
        comparison = read_document(task_directory.comparison_path, "autoseg-comparison")
        if comparison.get("task_key") != compute_task_hash(plan, task):
            return []
    return find_unchanged_models(task_directory, selection.models, selection.configurations)


def read_selected_configurations(task_directory: TaskDirectory) -> list[str]:
    """Return the selected configurations, or an empty list if there is no current selection."""
    if not task_directory.selection_path.exists():
        return []
    from autoseg.schemas.plan import Plan
    from autoseg.schemas.task import Selection, TaskRecord

    selection = Selection.load(task_directory.selection_path)
    try:
        plan, task = Plan.load(task_directory.plan_path), TaskRecord.load(task_directory.record_path)
    except InputError:  # an invalid edit of one task's plan must not fail `status` for all tasks
        return []
    return list(selection.configurations) if find_selected_models(task_directory, plan, task, selection) else []


def is_selection_current(
    selection: Selection, model_digests: Mapping[str, str], candidates: Iterable[Sequence[str]]
) -> bool:
    """Return whether `selection` compared exactly these `candidates` and model files."""
    has_same_candidates = not selection.dice or list(selection.dice) == list(map("+".join, candidates))
    return selection.models == model_digests and has_same_candidates


def find_compared_models(
    task_directory: TaskDirectory,
    plan: Plan,
    task: TaskRecord,
    task_hash: str,
    model_digests: Mapping[str, str],
    configurations: Sequence[str],
) -> list[Path]:
    """Return the model files of a comparison's candidate, or an empty list if it is stale.

    `task_hash` and `model_digests` are the values that the comparison recorded.
    """
    if task_hash != compute_task_hash(plan, task):
        return []
    return find_unchanged_models(task_directory, model_digests, configurations)


def is_comparison_current(
    task_directory: TaskDirectory,
    plan: Plan,
    task: TaskRecord,
    task_hash: str,
    model_digests: Mapping[str, str],
    stored_candidates: Mapping[str, tuple[str, ...]],
    requested_candidates: Mapping[str, tuple[str, ...]],
) -> bool:
    """Return whether a stored comparison covers exactly `requested_candidates`, with the present task and models."""
    return (
        stored_candidates == requested_candidates
        and task_hash == compute_task_hash(plan, task)
        and model_digests == compute_model_digests(task_directory, plan, requested_candidates.values())
    )


def _load_run(fold: FoldDirectory) -> FoldRun | None:
    from autoseg.schemas.task import FoldRun

    return FoldRun.load(fold.run_path) if fold.run_path.exists() else None
