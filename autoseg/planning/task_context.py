"""Loading of a planned task: its stored records, and its dataset verified against them."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.dataset import Case, Dataset
from autoseg.core.errors import CaseError, InputError, format_name_list, raise_input_errors
from autoseg.core.files import compute_content_hash
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Segmentation
from autoseg.io.datasets.discovery import find_dataset
from autoseg.planning.fingerprint import compute_case_hashes
from autoseg.planning.rules.channels import find_matching_channels
from autoseg.planning.splits import find_fold_errors
from autoseg.preprocessing.cache import CachedCase, get_cached_case
from autoseg.preprocessing.preprocessor import load_labels
from autoseg.preprocessing.resampling.segmentations import merge_segmentations
from autoseg.schemas.plan import ModelConfig, Plan
from autoseg.schemas.task import TaskRecord
from autoseg.workspace.paths import FoldDirectory, PathLike, TaskDirectory, resolve_work_directory
from autoseg.workspace.versions import check_switch_finished


@dataclass(frozen=True)
class TaskContext:
    directory: TaskDirectory
    record: TaskRecord
    plan: Plan
    dataset: Dataset

    @property
    def registration_directory(self) -> Path:
        return get_registration_directory(self.directory)

    @property
    def scored_cases(self) -> list[Case]:
        """The cases that reported metrics may include: those that their fold's initial weights have not seen."""
        leaked_cases = set(self.plan.leaked_cases)
        return [case for case in self.dataset.cases if case.name not in leaked_cases]

    def resolve_configuration_name(self, name: str | None) -> str:
        """Validate `name`. None selects the recommended configuration."""
        if name and name not in self.plan.configurations:
            choices = ", ".join(self.plan.configurations)
            raise InputError(f"{self.directory.name} has no configuration {name}. Choose from: {choices}.")
        return name or self.plan.recommended

    def get_fold_directories(self, *configurations: str) -> list[FoldDirectory]:
        return self.directory.get_folds(configurations, self.plan.fold_names)

    def get_cases(self, names: Container[str]) -> list[Case]:
        return [case for case in self.dataset.cases if case.name in names]

    def get_cached_case(self, case: Case, model_config: ModelConfig) -> CachedCase:
        """Preprocess `case` unless it is in the task's cache."""
        case_hash = self.record.case_hashes[case.name]
        return get_cached_case(
            self.directory.cache_directory, case, case_hash, model_config, self.registration_directory
        )


def get_registration_directory(task_directory: TaskDirectory) -> Path:
    """Return the registration cache, which is common to all tasks of a work directory."""
    return task_directory.root.path.resolve().parent / ".registrations"


def open_task(name: PathLike, workdir: PathLike | None, *, skip_file_hashing: bool = False) -> TaskContext:
    """Load a task. Raise InputError if its dataset changed after planning or its edited plan is inconsistent.

    Set `skip_file_hashing` only if the caller has just verified the case hashes.
    """
    directory = TaskDirectory.find_by_name(name, resolve_work_directory(workdir))
    check_switch_finished(directory)
    record, plan = TaskRecord.load(directory.record_path), Plan.load(directory.plan_path)
    dataset = read_dataset(find_dataset_root(directory, record), directory, record.options.channels)
    raise_input_errors(dataset.errors)
    if skip_file_hashing:
        case_hashes = {case.name: record.case_hashes.get(case.name, "") for case in dataset.cases}
    else:
        case_hashes = compute_case_hashes(dataset)
    if compute_dataset_hash(dataset, case_hashes) != record.data_hash:
        changed_cases = sorted({case_name for case_name, _ in case_hashes.items() ^ record.case_hashes.items()})
        changes = format_name_list(changed_cases, 5) or "its metadata or splits"
        raise InputError(
            f"{dataset.root} has changed since it was planned ({changes}). "
            f"Run `autoseg update {directory.name}` to continue from the trained folds or, if there are none, "
            "`autoseg plan` on it again; only the changed cases are fingerprinted again."
        )
    raise_input_errors([f"{directory.plan_path}: {error}." for error in _find_plan_errors(plan, record, dataset)])
    return TaskContext(directory, record, plan, dataset)


def find_dataset_root(task_directory: TaskDirectory, record: TaskRecord) -> Path:
    for root in (record.dataset_path, (task_directory.root.path / record.relative_dataset_path).resolve()):
        if root.is_dir():
            return root
    raise InputError(
        f"The dataset {record.dataset_path} no longer exists. Run `autoseg plan` on its new path with the same options "
        "or, if its cases have changed too, `autoseg update`."
    )


def read_dataset(
    root: Path, task_directory: TaskDirectory, channels: Sequence[str] | None, reinfer_metadata: bool = False
) -> Dataset:
    """A dataset.json in `root` takes precedence over the inferred one in `task_directory`."""
    metadata_path = task_directory.metadata_path
    use_saved_metadata = not reinfer_metadata and metadata_path.exists() and not (root / "dataset.json").exists()
    dataset = find_dataset(root, metadata_path if use_saved_metadata else None)
    return _select_channels(dataset, channels) if channels else dataset


def compute_dataset_hash(dataset: Dataset, case_hashes: Mapping[str, str]) -> str:
    """Hash everything in the dataset that the plan depends on."""
    channels = [(channel.name, channel.optional) for channel in dataset.channels]
    structures = [(structure.name, structure.value, structure.region) for structure in dataset.structures]
    patients = [case.patient for case in dataset.cases]
    return compute_content_hash(dict(case_hashes), channels, structures, patients, dataset.splits)


def load_reference_segmentation(case: Case, geometry: Geometry, structure_names: Sequence[str]) -> Segmentation:
    """Load the ground truth of `case` on `geometry`, the grid of its reference channel."""
    labels = merge_segmentations(load_labels(case, geometry), geometry)
    masks = {name: labels.masks[name] for name in structure_names if name in labels.masks}
    return Segmentation(geometry, masks, labels.ignored)


def _find_plan_errors(plan: Plan, record: TaskRecord, dataset: Dataset) -> list[str]:
    errors = find_fold_errors(plan.folds, record.patients)
    plan_channels = [channel.name for channel in plan.channels]
    dataset_channels = [channel.name for channel in dataset.channels]
    if plan_channels != dataset_channels:
        errors.append(
            f"the channels are {', '.join(plan_channels)}, but the dataset's are {', '.join(dataset_channels)}. "
            "Select channels with `plan --channels`"
        )
    dataset_structures = {structure.name for structure in dataset.structures}
    if unknown_names := [structure.name for structure in plan.structures if structure.name not in dataset_structures]:
        errors.append(f"the dataset has no structure {format_name_list(unknown_names)}")
    return errors


def _select_channels(dataset: Dataset, queries: Sequence[str]) -> Dataset:
    channel_names = [channel.name for channel in dataset.channels]
    selected_names = set()
    for query in queries:
        if not (matches := find_matching_channels(query, channel_names)):
            raise InputError(f"{dataset.root} has no channel {query}. Choose from: {', '.join(channel_names)}.")
        selected_names.update(matches)
    reference, *other_channels = (channel for channel in dataset.channels if channel.name in selected_names)
    cases, unlabeled_cases = (
        [
            case.replace(images={name: image for name, image in case.images.items() if name in selected_names})
            for case in subset
        ]
        for subset in (dataset.cases, dataset.unlabeled)
    )
    message = f"has no {reference.name}, the reference of the selected channels. Add its file, or change --channels."
    errors = [CaseError(case.name, "missing_channel", message) for case in cases if reference.name not in case.images]
    return dataset.replace(
        channels=[reference.replace(optional=False), *other_channels],
        cases=[case for case in cases if reference.name in case.images],
        unlabeled=[case for case in unlabeled_cases if reference.name in case.images],
        errors=[*dataset.errors, *errors],
        source_channels=channel_names,
    )
