"""The plan of a task's next version, in which each trained fold continues from its own weights.

The network, the grid, the normalization and the training settings stay as planned. So a new held-out case has no
influence on a fold's weights, except through the list of structures and the estimate of the validation time.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence

from autoseg.core.errors import InputError
from autoseg.core.formatting import format_duration
from autoseg.inference.model import Model
from autoseg.planning.context import MIN_STEPS, PlanningContext
from autoseg.planning.finetuning.history import CaseIndex, History, read_fold_history
from autoseg.planning.finetuning.initial_weights import FileContents, FoldWeights, attach_warm_starts
from autoseg.planning.finetuning.planner import adapt_configuration, inherit_channels, reorder_geometry
from autoseg.planning.finetuning.source import SourceModel, attach_source, record_leaked_cases
from autoseg.planning.finetuning.weights import plan_head_rows
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.planner import build_context
from autoseg.planning.rationale import describe_structures
from autoseg.planning.splits import Folds, plan_folds
from autoseg.planning.task_planning import InspectedDataset
from autoseg.schemas.plan import Plan, WarmStartSchedule
from autoseg.schemas.task import FoldRun, TaskRecord, VersionRecord
from autoseg.workspace.paths import FULL_FOLD, FoldDirectory, TaskDirectory

logger = logging.getLogger(__name__)

# Without a budget, an update gets the planned steps times the fraction of changed cases, and at least this fraction.
_MIN_DEFAULT_STEP_FRACTION = 0.25
_MIN_LEARNING_RATE_FACTOR = 0.1
# If more of a fold's held-out cases would have to be left out of the metrics, its weights are discarded instead.
_MAX_LEAKED_FRACTION = 0.5


def make_continuation_plan(
    previous: TaskDirectory, target: TaskDirectory, inspected: InspectedDataset, version: VersionRecord
) -> tuple[Plan, FileContents, list[FoldDirectory]]:
    """Return the plan for `target`, its initial weight files, and the folds to train."""
    previous_plan, options = Plan.load(previous.plan_path), TaskRecord.load(previous.record_path).options
    trained_folds = _find_trained_folds(previous, previous_plan)
    cases, fingerprint = inspected.case_index, inspected.fingerprint
    histories = {fold: read_fold_history(fold) for fold in trained_folds}
    known_folds = _assign_known_cases(previous, previous_plan, cases, histories)
    folds, folds_rationale = plan_folds(inspected.dataset, fingerprint, inspected.patients, known_folds)
    context, _ = build_context(fingerprint, len(folds), options.profile, version.budget_seconds, options.world_size)
    plan = _adapt_plan(previous_plan, context, fingerprint, previous, trained_folds[0])
    plan = plan.replace(folds=folds, source_channels=inspected.dataset.source_channels)
    plan = plan.add_data_rationale({"folds": folds_rationale, **describe_structures(fingerprint, plan.structures)})

    files: FileContents = {}
    history_by_fold: dict[str, History] = {}
    if options.source:  # for the folds that have no weights of their own
        source = SourceModel(options.source).load_if_saved(previous)
        files = source.get_files(target)
        _, merged_output_indices = plan_head_rows(plan.structures, source.models[0].record.config)
        if merged_output_indices == plan.configurations[plan.recommended].network.merged_output_indices:
            plan, files, history_by_fold = attach_source(plan, source, cases, target)

    weights_by_fold, folds_to_train = {}, []
    for configuration in dict.fromkeys(fold.configuration_name for fold in trained_folds):
        candidates = {fold: histories[fold] for fold in trained_folds if fold.configuration_name == configuration}
        steps = _compute_steps(plan, configuration, context, version, len(fingerprint.cases))
        for fold_name in _list_fold_names(previous_plan, plan, {fold.fold_name for fold in candidates}):
            folds_to_train.append(fold := target.get_fold(configuration, fold_name))
            if start := _select_start(fold, plan, candidates, cases, previous_plan.leaked_cases):
                key = f"{configuration}/{fold_name}"
                schedule = _build_schedule(FoldRun.load(start.run_path), steps)
                weights_by_fold[key] = FoldWeights(Model.load(start.model_path), histories[start], schedule)
                history_by_fold[key] = histories[start]
    plan, fold_files = attach_warm_starts(plan, weights_by_fold, target)
    rationale = f"version {version.number}; its trained folds continue from version {version.parent}"
    plan = record_leaked_cases(plan.add_data_rationale({"update": rationale}), cases, history_by_fold)
    return plan, files | fold_files, folds_to_train


def _find_trained_folds(task: TaskDirectory, plan: Plan) -> list[FoldDirectory]:
    folds = [fold for fold in task.find_started_folds() if fold.configuration_name in plan.configurations]
    for fold in folds:
        if not fold.is_finished:
            logger.warning(
                "%s is unfinished, so it stays in version %d and is not updated.", fold.name, task.read_version()
            )
            continue
        trained, planned = FoldRun.load(fold.run_path).config, plan.get_model_config(fold.configuration_name)
        for field in ("network", "grid", "channels", "structures"):
            if getattr(trained, field) != getattr(planned, field):
                raise InputError(
                    f'"{field}" in {task.root.plan_path} has been edited since {fold.name} was trained, so its weights '
                    f"no longer fit. Revert that edit, or run `autoseg train {task.name} --overwrite`."
                )
    if not (finished_folds := [fold for fold in folds if fold.is_finished]):
        raise InputError(f"{task.name} has no finished fold of a configuration in plan.json. Revert the plan's edit.")
    return finished_folds


def _assign_known_cases(
    previous: TaskDirectory, plan: Plan, cases: CaseIndex, histories: Mapping[FoldDirectory, History]
) -> Folds:
    """A renamed case, or one of a patient who was removed, joins the fold whose weights have not seen it."""
    previous_cases, planned_names = CaseIndex.from_task(previous), {name for fold in plan.folds for name in fold}
    held_out = [previous_cases.build_history(previous_cases.identifiers.keys() & set(fold)) for fold in plan.folds]
    # An untrained fold is treated as if it had been trained on all other folds.
    fold_histories = [
        frozenset().union(
            *held_out[:index],
            *held_out[index + 1 :],
            *(history for fold, history in histories.items() if fold.fold_name == fold_name),
        )
        for index, fold_name in enumerate(plan.fold_names)
    ]
    return tuple(
        (*planned, *(name for name in aligned if name not in planned_names))
        for planned, aligned in zip(plan.folds, cases.align_folds(plan.folds, fold_histories), strict=True)
    )


def _adapt_plan(
    plan: Plan, context: PlanningContext, fingerprint: Fingerprint, previous: TaskDirectory, trained_fold: FoldDirectory
) -> Plan:
    """Adopt the dataset's channels and structures where they have changed, and drop the previous initial weights."""
    if [channel.name for channel in context.channels] == [channel.name for channel in plan.channels]:
        channels = tuple(
            planned.replace(optional=planned.optional or current.optional)
            for planned, current in zip(plan.channels, context.channels, strict=True)
        )
    else:
        channels, rationale = inherit_channels(context, fingerprint, Model.load(trained_fold.model_path).record)
        plan = plan.add_data_rationale(rationale)
    previous_fingerprint = Fingerprint.load(previous.fingerprint_path)
    previous_context, _ = build_context(
        previous_fingerprint, len(plan.folds), context.profile, None, context.world_size
    )
    # Structures that have started to overlap need separate groups.
    has_same_structures = previous_fingerprint.structures == fingerprint.structures and all(
        old.group == new.group for old, new in zip(previous_context.structures, context.structures, strict=True)
    )
    configurations = {}
    for name, configuration in plan.configurations.items():
        if not has_same_structures:
            configuration = adapt_configuration(context, plan.get_model_config(name))
        configurations[name] = configuration.replace(
            training=configuration.training.replace(initial_weights_digest=None)
        )
    structures = plan.structures if has_same_structures else context.structures
    return plan.replace(channels=channels, structures=structures, configurations=configurations, warm_starts={})


def _compute_steps(
    plan: Plan, configuration: str, context: PlanningContext, version: VersionRecord, case_count: int
) -> int:
    """Return the steps of the first stage."""
    config = plan.get_model_config(configuration)
    planned_steps = config.training.stages[0].steps
    if version.steps:
        return version.steps
    if version.budget_seconds is None:
        changed_fraction = (len(version.added) + len(version.corrected)) / case_count
        return max(1, round(planned_steps * max(changed_fraction, _MIN_DEFAULT_STEP_FRACTION)))
    geometry = reorder_geometry(context.geometry, config.grid)
    context = dataclasses.replace(context, geometry=geometry, channels=plan.channels, structures=plan.structures)
    candidate = context.build_candidate(config)
    if (total_steps := context.compute_steps_in_budget(candidate)) < MIN_STEPS:
        raise context.create_budget_error(candidate)
    return max(1, total_steps * planned_steps // max(config.training.total_steps, 1))


def _list_fold_names(previous_plan: Plan, plan: Plan, trained_names: set[str]) -> list[str]:
    """A complete cross-validation stays complete if its fold count changes."""
    is_complete = trained_names.issuperset(previous_plan.fold_names)
    names = [name for name in plan.fold_names if is_complete or name in trained_names]
    if FULL_FOLD in trained_names:
        names.append(FULL_FOLD)
    return names or plan.fold_names[:1]


def _select_start(
    fold: FoldDirectory,
    plan: Plan,
    candidates: Mapping[FoldDirectory, History],
    cases: CaseIndex,
    known_leaks: Sequence[str],
) -> FoldDirectory | None:
    """Return the fold's own predecessor, unless another has seen fewer of its held-out cases, or None if all leak."""
    held_out = set(dict(zip(plan.fold_names, plan.folds, strict=True)).get(fold.fold_name, ())) - set(known_leaks)
    leak_counts = {other: len(cases.find_seen_cases(history) & held_out) for other, history in candidates.items()}
    start = min(candidates, key=lambda other: (leak_counts[other], other.fold_name != fold.fold_name))
    if leak_counts[start] <= _MAX_LEAKED_FRACTION * len(held_out):
        return start
    estimate = plan.estimates.get(fold.configuration_name)
    logger.warning(
        "%s cannot continue, because the previous weights have seen %d of its %d held-out cases. "
        "It is trained again with all planned steps%s, regardless of the budget.",
        fold.name,
        leak_counts[start],
        len(held_out),
        f" (about {format_duration(estimate.seconds)})" if estimate else "",
    )
    return None


def _build_schedule(previous_run: FoldRun, steps: int) -> WarmStartSchedule:
    """A short update at the full learning rate would undo more of a long training than it can relearn."""
    completed_steps = previous_run.completed_steps + previous_run.config.training.total_steps
    factor = min(1.0, max(math.sqrt(steps / max(completed_steps, 1)), _MIN_LEARNING_RATE_FACTOR))
    return WarmStartSchedule(steps=steps, learning_rate_factor=round(factor, 2), completed_steps=completed_steps)
