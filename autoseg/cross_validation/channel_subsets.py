"""Deriving a task that has a subset of another task's channels and is otherwise identical."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autoseg.core.dataset import Dataset
from autoseg.core.errors import InputError, raise_input_errors
from autoseg.core.files import compute_file_digest, write_text
from autoseg.planning.finetuning.initial_weights import (
    FileContents,
    attach_initial_weights,
    attach_warm_starts,
    load_warm_starts,
    save_files,
)
from autoseg.planning.finetuning.source import SourceModel
from autoseg.planning.fingerprint import Fingerprint, compute_case_hashes, extract_fingerprint
from autoseg.planning.rationale import remove_channel_rationale
from autoseg.planning.task_context import TaskContext, compute_dataset_hash, read_dataset
from autoseg.schemas.plan import Plan
from autoseg.schemas.preprocessing import GridConfig
from autoseg.schemas.task import TaskRecord
from autoseg.workspace.paths import TaskDirectory
from autoseg.workspace.staleness import has_current_initial_weights, is_fold_current, is_plan_edited, is_same_plan


@dataclass(frozen=True)
class ChannelSubset:
    channel_names: tuple[str, ...]  # in the dataset's order
    has_all_channels: bool  # then it is the task itself

    @property
    def name(self) -> str:
        return "-".join(self.channel_names)

    def qualify_configuration(self, configuration: str) -> str:
        """The name under which `TaskDirectory.get_fold` finds this subset's `configuration`."""
        return configuration if self.has_all_channels else f"{self.name}/{configuration}"


def resolve_channel_subset(context: TaskContext, requested_names: Sequence[str]) -> ChannelSubset:
    planned_names = [channel.name for channel in context.plan.channels]
    if not requested_names or not all(requested_names):
        raise InputError(
            f"The combination {','.join(requested_names)!r} has an empty channel name. "
            f"Write it without spaces, such as {','.join(planned_names)}."
        )
    names = [channel.name for channel in _read_subset_dataset(context, requested_names).channels]
    if unplanned_names := [name for name in names if name not in planned_names]:
        raise InputError(
            f"{context.directory.name} was planned without {unplanned_names[0]}. "
            f"Choose from: {', '.join(planned_names)}."
        )
    if names[0] != planned_names[0] and context.plan.channels[planned_names.index(names[0])].registration:
        raise InputError(
            f"{names[0]} is aligned with the labels only after registration to {planned_names[0]}, so it cannot be "
            "the reference channel of a combination. Add a channel that precedes it, or plan with --register none."
        )
    return ChannelSubset(tuple(names), has_all_channels=names == planned_names)


def plan_channel_subset(context: TaskContext, subset: ChannelSubset, overwrite: bool) -> TaskDirectory:
    """Write the subset's task. Its plan is the parent task's, including any edits, without the other channels."""
    if subset.has_all_channels:
        return context.directory
    directory = context.directory.get_channel_subset(subset.name)
    dataset = _read_subset_dataset(context, subset.channel_names)
    case_hashes, plan = compute_case_hashes(dataset), _build_subset_plan(context, subset.channel_names)
    source = context.record.options.source
    plan, files = _attach_parent_weights(plan, context, directory)
    record = context.record.replace(
        options=context.record.options.replace(channels=subset.channel_names),
        case_hashes=case_hashes,
        data_hash=compute_dataset_hash(dataset, case_hashes),
    )
    previous_fingerprint = None
    if directory.record_path.exists():
        previous_record = TaskRecord.load(directory.record_path)
        has_same_plan = directory.plan_path.exists() and is_same_plan(Plan.load(directory.plan_path), plan)
        has_same_record = previous_record == record.replace(plan_digest=previous_record.plan_digest)
        if has_same_plan and has_same_record and (source is None or has_current_initial_weights(directory, source)):
            return directory
        if not overwrite:
            has_edits = not has_same_plan and is_plan_edited(directory, previous_record)
            has_stale_folds = any(
                fold.has_weights and not is_fold_current(fold, plan, case_hashes)
                for fold in directory.find_started_folds()
            )
            if has_edits or has_stale_folds:
                conflict = "an edited plan" if has_edits else "folds that were trained on other data or another plan"
                raise InputError(
                    f"{directory.path} has {conflict}, so it would differ from {context.directory.name} in more than "
                    "its channels. Pass --overwrite to replace it."
                )
        previous_fingerprint = Fingerprint.load(directory.fingerprint_path)
    fingerprint = extract_fingerprint(dataset, case_hashes, previous_fingerprint)
    with directory.acquire_lock():
        if context.directory.metadata_path.exists():
            write_text(directory.metadata_path, context.directory.metadata_path.read_bytes().decode())
        save_files(files)
        fingerprint.save(directory.fingerprint_path)
        plan.save(directory.plan_path)
        record.replace(plan_digest=compute_file_digest(directory.plan_path)).save(directory.record_path)
    return directory


def _attach_parent_weights(plan: Plan, context: TaskContext, directory: TaskDirectory) -> tuple[Plan, FileContents]:
    """Each fold starts from the weights that the parent's fold started from, without the other channels."""
    plan, files = attach_warm_starts(plan, load_warm_starts(context.plan, context.directory), directory)
    if info := context.record.options.source:
        source = SourceModel(info).load_if_saved(context.directory)
        files |= source.get_files(directory)
        if plan.configurations[plan.recommended].training.initial_weights_digest:
            plan, default_files = attach_initial_weights(plan, source.models[0], directory)
            files |= default_files
    return plan, files


def _build_subset_plan(context: TaskContext, channel_names: Sequence[str]) -> Plan:
    plan, fingerprint = context.plan, Fingerprint.load(context.directory.fingerprint_path)
    reference, *other_channels = (channel for channel in plan.channels if channel.name in channel_names)
    removed_names = [channel.name for channel in plan.channels if channel.name not in channel_names]
    data_rationale = {
        "channels": f"those of {context.directory.name} without {', '.join(removed_names)}; "
        "all other values are copied from its plan, for a controlled comparison",
        **remove_channel_rationale(plan.rationale.get("data", {}), removed_names),
    }
    return plan.replace(
        channels=[reference.replace(optional=False), *other_channels],
        configurations={
            name: configuration.replace(grid=_adapt_grid(configuration.grid, reference.name, fingerprint))
            for name, configuration in plan.configurations.items()
        },
        rationale=plan.rationale | {"data": data_rationale},
        source_channels=plan.source_channels or [channel.name for channel in plan.channels],
        unregistered_cases={name: cases for name, cases in plan.unregistered_cases.items() if name in channel_names},
    )


def _adapt_grid(grid: GridConfig, reference_name: str, fingerprint: Fingerprint) -> GridConfig:
    """Force the target spacing if the new reference channel's native spacing would change the network's scale."""
    spacings = np.array([case.channels[reference_name].spacing for case in fingerprint.cases.values()])
    is_same_spacing = np.isclose(spacings / fingerprint.spacings, 1, atol=0.01).all(axis=0)
    is_same_spacing |= (fingerprint.shapes == 1).all(axis=0)
    if is_same_spacing.all():
        return grid
    keep_slice_spacing = grid.keep_slice_spacing and bool(is_same_spacing[grid.axes[0]])
    return grid.replace(spacing_tolerance=1.0, keep_slice_spacing=keep_slice_spacing)


def _read_subset_dataset(context: TaskContext, channel_names: Sequence[str]) -> Dataset:
    dataset = read_dataset(context.dataset.root, context.directory, channel_names)
    raise_input_errors(dataset.errors)
    return dataset
