"""Planning of a task: validate and fingerprint the dataset, make the plan, and write the task directory."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoseg.core.dataset import Case, Dataset
from autoseg.core.errors import InputError, attribute_errors_to_case, raise_input_errors
from autoseg.core.files import compute_file_digest, encode_file_name, find_name_errors, write_json
from autoseg.core.parallel import map_cases
from autoseg.io.datasets.discovery import log_unused_data
from autoseg.io.images import read_geometry
from autoseg.planning.context import StepTimer
from autoseg.planning.finetuning.history import CaseIndex, get_patient_ids, get_source_history
from autoseg.planning.finetuning.initial_weights import FileContents, save_files
from autoseg.planning.finetuning.source import SourceModel, attach_source, record_leaked_cases
from autoseg.planning.fingerprint import Fingerprint, compute_case_hashes, extract_fingerprint
from autoseg.planning.planner import check_plannable, make_plan
from autoseg.planning.rationale import REGISTRATION_KEY
from autoseg.planning.rules.channels import apply_registration_option
from autoseg.planning.splits import group_cases_by_patient, plan_folds, read_planned_folds
from autoseg.planning.task_context import compute_dataset_hash, get_registration_directory, read_dataset
from autoseg.preprocessing.preprocessor import check_crop, load_images, load_labels
from autoseg.preprocessing.registration.cache import log_registration_failures, register_channels
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import PlanningOptions, TaskRecord
from autoseg.workspace.paths import PathLike, TaskDirectory
from autoseg.workspace.staleness import (
    find_stale_folds,
    has_current_initial_weights,
    is_plan_edited,
    is_same_plan,
    remove_stale_folds,
)
from autoseg.workspace.versions import check_switch_finished

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanResult:
    """The result of `autoseg.plan`.

    Attributes:
        folder: The task directory.
        plan: The contents of its plan.json.
        is_new: False if the existing plan was up to date.
    """

    folder: Path
    plan: Plan
    is_new: bool


@dataclass(frozen=True)
class InspectedDataset:
    root: Path
    dataset: Dataset
    case_hashes: dict[str, str]
    fingerprint: Fingerprint
    patients: dict[str, str]
    has_inferred_metadata: bool  # inferred anew, rather than read from a dataset.json

    @property
    def data_hash(self) -> str:
        return compute_dataset_hash(self.dataset, self.case_hashes)

    @property
    def case_index(self) -> CaseIndex:
        return CaseIndex.from_fingerprint(self.fingerprint, self.patients, get_patient_ids(self.dataset))

    def build_record(
        self, task_directory: TaskDirectory, options: PlanningOptions, previous: TaskRecord | None
    ) -> TaskRecord:
        """The fields that are set on saving are copied from `previous`."""
        return TaskRecord(
            dataset_path=self.root,
            relative_dataset_path=_get_relative_path(self.root, task_directory.root.path.resolve()),
            options=options,
            data_hash=self.data_hash,
            case_hashes=self.case_hashes,
            patients=self.patients,
            patient_ids=previous.patient_ids if previous else {},
            plan_digest=previous.plan_digest if previous else "",
            metadata_digest=previous.metadata_digest if previous else None,
            uses_step_timer=bool(previous and previous.uses_step_timer),
        )


class _RegistrationSummary(NamedTuple):
    """A `RegistrationResult` without its transform, so that memory use is independent of the case count."""

    mean_displacement_mm: float
    failure: str


def get_task_directory(dataset: PathLike, name: str | None, work_directory: Path) -> TaskDirectory:
    # Path.resolve would name the task after a symlink's target.
    task_name = name or Path(os.path.abspath(dataset)).name  # noqa: PTH100
    return TaskDirectory(work_directory / encode_file_name(task_name))


def check_outside_dataset(dataset_root: Path, task_directory: TaskDirectory) -> None:
    if task_directory.path.resolve().is_relative_to(dataset_root.resolve()):
        raise InputError(
            f"The work directory {task_directory.path.parent} is inside the dataset {dataset_root}, "
            "which is never written to. Run autoseg from another directory, or set --workdir."
        )


def plan_task(
    dataset_root: Path,
    task_directory: TaskDirectory,
    channels: Sequence[str] | None,
    get_options: Callable[[], PlanningOptions],
    overwrite: bool,
    source: SourceModel | None = None,
    step_timer: StepTimer | None = None,
) -> PlanResult:
    """Plan a task, unless its stored plan is up to date.

    `get_options` may benchmark the device, so it is called only after the dataset has been validated.
    If the options specify a source model and `source` is None, the task's saved copy is used.
    """
    check_switch_finished(task_directory)
    previous = TaskRecord.load(task_directory.record_path) if task_directory.record_path.exists() else None
    inspected = inspect_dataset(dataset_root, task_directory, channels)
    dataset, fingerprint, case_hashes = inspected.dataset, inspected.fingerprint, inspected.case_hashes
    known_folds = read_planned_folds(task_directory.plan_path)
    folds, folds_rationale = plan_folds(dataset, fingerprint, inspected.patients, known_folds)
    options = get_options()
    record = inspected.build_record(task_directory, options, previous)
    is_edited = previous is not None and is_plan_edited(task_directory, previous)
    if previous and not (is_edited and overwrite) and _can_reuse_plan(task_directory, previous, record):
        if record != previous:  # the dataset or the work directory has been moved
            record.save(task_directory.record_path)
        return PlanResult(task_directory.path, Plan.load(task_directory.plan_path), is_new=False)

    files: FileContents = {}
    if options.source:
        from autoseg.planning.finetuning.planner import make_finetuning_plan  # imports torch

        source, cases = (source or SourceModel(options.source)).load_if_saved(task_directory), inspected.case_index
        histories = list(map(get_source_history, source.info.members))
        if len(histories) > 1 and any(map(cases.find_seen_cases, histories)):
            aligned_folds = cases.align_folds(known_folds or (), histories)
            folds, folds_rationale = plan_folds(dataset, fingerprint, inspected.patients, aligned_folds)
        plan = make_finetuning_plan(fingerprint, folds, folds_rationale, options, source.models[0].record, step_timer)
        plan, files, history_by_fold = attach_source(
            _apply_options(plan, dataset, options), source, cases, task_directory
        )
        plan = record_leaked_cases(plan, cases, history_by_fold)
    else:
        plan = make_plan(
            fingerprint,
            folds,
            folds_rationale,
            options.profile,
            options.budget_seconds,
            options.preset,
            options.world_size,
            step_timer,
        )
        plan = _apply_options(plan, dataset, options)
    check_crops(dataset, plan)
    find_stale_folds(task_directory, plan, case_hashes, overwrite)  # raises before the slow registration starts
    plan = register_cases(dataset, plan, get_registration_directory(task_directory))
    with task_directory.acquire_lock():
        if is_edited and not overwrite and not is_same_plan(Plan.load(task_directory.plan_path), plan):
            raise InputError(
                f"{task_directory.plan_path} has been edited. Pass --overwrite to replace it, or --name to keep both. "
                "`autoseg update` keeps the edits and the trained weights."
            )
        remove_stale_folds(task_directory, find_stale_folds(task_directory, plan, case_hashes, overwrite))
        save_task(task_directory, inspected, record.replace(uses_step_timer=bool(step_timer)), plan, files)
    return PlanResult(task_directory.path, plan, is_new=True)


def inspect_dataset(
    dataset_root: Path, task_directory: TaskDirectory, channels: Sequence[str] | None
) -> InspectedDataset:
    """Validate and fingerprint a dataset. Cases that are in the task's fingerprint are not read again."""
    dataset_root = dataset_root.resolve()
    check_outside_dataset(dataset_root, task_directory)
    previous = TaskRecord.load(task_directory.record_path) if task_directory.record_path.exists() else None
    metadata_path, metadata_digest = task_directory.metadata_path, previous.metadata_digest if previous else None
    # Inferred metadata follows the dataset's files until the user edits it.
    reinfer_metadata = not metadata_path.exists() or compute_file_digest(metadata_path) == metadata_digest
    dataset = read_dataset(dataset_root, task_directory, channels, reinfer_metadata)
    raise_input_errors(find_name_errors([str(dataset_root), *(case.name for case in dataset.cases)]))
    case_hashes = compute_case_hashes(dataset)
    previous_fingerprint = Fingerprint.load(task_directory.fingerprint_path) if previous else None
    fingerprint = extract_fingerprint(dataset, case_hashes, previous_fingerprint)
    check_plannable(fingerprint)
    patients = group_cases_by_patient(dataset, fingerprint)
    log_unused_data(dataset, fingerprint.structures)
    has_inferred_metadata = reinfer_metadata and dataset.inferred_metadata is not None
    return InspectedDataset(dataset_root, dataset, case_hashes, fingerprint, patients, has_inferred_metadata)


def save_task(
    task_directory: TaskDirectory, inspected: InspectedDataset, record: TaskRecord, plan: Plan, files: FileContents
) -> None:
    """task.json is written last, because it marks the task as planned."""
    if inspected.has_inferred_metadata:
        _save_inferred_metadata(inspected.dataset, task_directory)
        record = record.replace(metadata_digest=compute_file_digest(task_directory.metadata_path))
    save_files(files)
    inspected.fingerprint.save(task_directory.fingerprint_path)
    plan.save(task_directory.plan_path)
    record.replace(
        plan_digest=compute_file_digest(task_directory.plan_path), patient_ids=get_patient_ids(inspected.dataset)
    ).save(task_directory.record_path)


def check_crops(dataset: Dataset, plan: Plan) -> None:
    """Raise InputError if a configuration's `crop_size` truncates a labeled structure in any case."""
    grids = {configuration.grid for configuration in plan.configurations.values() if configuration.grid.crop_size}

    def check_case(case: Case) -> None:
        with attribute_errors_to_case(case.name):
            reference_geometry = read_geometry(case.reference_path)
            labels = load_labels(case, reference_geometry)
            for grid in grids:
                check_crop(labels, reference_geometry, grid)

    if grids:
        map_cases(check_case, dataset.cases, "Checking the crop")


def register_cases(dataset: Dataset, plan: Plan, cache_directory: Path) -> Plan:
    """Populate the registration cache. Return `plan` with the failed cases and a rationale per moving channel."""
    configs = {channel.name: channel.registration for channel in plan.channels[1:] if channel.registration}
    if not configs:
        return plan
    reference_name = plan.channels[0].name
    logger.info(
        "Registering %s to %s, once per case; `--register none` skips this.", ", ".join(configs), reference_name
    )

    def register_case(case: Case) -> dict[str, _RegistrationSummary]:
        with attribute_errors_to_case(case.name):
            results = register_channels(load_images(case), plan.channels, cache_directory)
        log_registration_failures(results, case.name)
        return {
            name: _RegistrationSummary(result.mean_displacement_mm, result.failure) for name, result in results.items()
        }

    case_summaries = map_cases(register_case, dataset.cases, "Registering")
    rationale, unregistered_cases = {}, {}
    for name, config in configs.items():
        summary_by_case = {
            case.name: summaries[name]
            for case, summaries in zip(dataset.cases, case_summaries, strict=True)
            if name in summaries
        }
        if failed_cases := [case_name for case_name, summary in summary_by_case.items() if summary.failure]:
            unregistered_cases[name] = failed_cases
        if len(failed_cases) == len(summary_by_case):
            raise InputError(
                f"{name} could not be registered in any case "
                f"({failed_cases[0]}: {summary_by_case[failed_cases[0]].failure}). Pass --register none."
            )
        method = f"{config.transform_type}, to {reference_name}"
        if group := [other_name for other_name in configs if other_name != name and configs[other_name] == config]:
            method += f", jointly with {', '.join(group)}"
        rationale[REGISTRATION_KEY.format(name)] = f"{method}; {_describe_registration_results(summary_by_case)}"
    return plan.add_data_rationale(rationale).replace(unregistered_cases=unregistered_cases)


def _describe_registration_results(summary_by_case: Mapping[str, _RegistrationSummary]) -> str:
    displacements = {
        name: summary.mean_displacement_mm for name, summary in summary_by_case.items() if not summary.failure
    }
    max_case_name = max(displacements, key=displacements.__getitem__)
    text = (
        f"mean displacement per case: median {np.median(list(displacements.values())):.1f} mm, "
        f"max {displacements[max_case_name]:.1f} mm ({max_case_name})"
    )
    if failures := [f"{name}: {summary.failure}" for name, summary in summary_by_case.items() if summary.failure]:
        text += f"; NOT REGISTERED, so aligned by header geometry only: {'; '.join(failures)}"
    return text


def _can_reuse_plan(task_directory: TaskDirectory, previous: TaskRecord, record: TaskRecord) -> bool:
    if (previous.options, previous.data_hash) != (record.options, record.data_hash):
        return False
    source = record.options.source
    return task_directory.plan_path.exists() and (source is None or has_current_initial_weights(task_directory, source))


def _apply_options(plan: Plan, dataset: Dataset, options: PlanningOptions) -> Plan:
    plan = plan.replace(source_channels=dataset.source_channels)
    return apply_registration_option(plan, options.registration, options.preset)


def _save_inferred_metadata(dataset: Dataset, task_directory: TaskDirectory) -> None:
    write_json(task_directory.metadata_path, dataset.inferred_metadata)
    logger.info(
        "%s has no dataset.json, so this metadata was inferred. To correct it, edit %s and plan again.\n%s",
        dataset.root,
        task_directory.root.metadata_path,
        json.dumps(dataset.inferred_metadata, ensure_ascii=False),
    )


def _get_relative_path(path: Path, start: Path) -> Path:
    """Return `path` unchanged if it is on another Windows drive than `start`."""
    return Path(os.path.relpath(path, start)) if path.anchor == start.anchor else path
