"""The one-screen summary that `plan` prints. The report has the full rationale."""

from collections import defaultdict
from collections.abc import Iterator

from autoseg.core.errors import format_name_list
from autoseg.core.formatting import format_count, format_duration
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.rationale import CHANNEL_KEY
from autoseg.reporting.page import ReportPage
from autoseg.reporting.sections.data import DataSection
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import TaskRecord
from autoseg.workspace.paths import TaskDirectory

_MAX_OUTLIER_CASES = 4
_MAX_CHANNEL_LINES = 3
_MAX_STRUCTURES = 6


def format_plan_summary(task_directory: TaskDirectory, plan: Plan) -> str:
    """Format the findings and outliers, then the dataset, then the recommended configuration."""
    fingerprint = Fingerprint.load(task_directory.fingerprint_path)
    data = DataSection(fingerprint, plan.channels, TaskRecord.load(task_directory.record_path).patients)
    counts = f"{format_count(data.case_count, 'case')} from {format_count(data.patient_count, 'patient')}"
    lines = [
        f"{task_directory.name}: {counts}",
        *(f"Warning: {message}" for _, message in ReportPage(task_directory.name, plan).iterate_findings()),
        *_describe_outliers(data),
        "",
        *_describe_dataset(plan, fingerprint),
        "",
        *_describe_recommendation(plan, data.units.length),
    ]
    return "\n".join(lines)


def _describe_outliers(data: DataSection) -> Iterator[str]:
    case_count = len(data.outlier_reasons)
    if not case_count:
        yield "No outlier case." if data.can_detect_outliers else "There are too few cases for outlier detection."
        return
    remainder_note = " (the report lists all)" if case_count > _MAX_OUTLIER_CASES else ""
    yield f"{format_count(case_count, 'outlier case')} to inspect{remainder_note}:"
    for case, reasons in list(data.outlier_reasons.items())[:_MAX_OUTLIER_CASES]:
        yield f"  {case}: {reasons[0]}"


def _describe_dataset(plan: Plan, fingerprint: Fingerprint) -> Iterator[str]:
    rationale = plan.rationale.get("data", {})
    channels_by_rationale = defaultdict(list)
    for channel in plan.channels:
        channels_by_rationale[rationale.get(CHANNEL_KEY.format(channel.name), "")].append(channel.name)
    channel_groups = list(channels_by_rationale.items())
    for text, names in channel_groups[:_MAX_CHANNEL_LINES]:
        yield f"{format_name_list(names)}: {text}" if text else f"Channels: {format_name_list(names)}"
    if other_names := [name for _, names in channel_groups[_MAX_CHANNEL_LINES:] for name in names]:
        yield f"Other channels: {format_name_list(other_names)}"
    labels = [_describe_structure(structure.name, fingerprint) for structure in plan.structures]
    yield f"Structures: {format_name_list(labels, _MAX_STRUCTURES)}"
    yield from (f"{key.capitalize()}: {rationale[key]}" for key in ("folds", "source") if key in rationale)
    if matches := plan.rationale.get(plan.recommended, {}).get("structures"):  # only with a source model
        yield f"Source structures: {matches}"


def _describe_structure(name: str, fingerprint: Fingerprint) -> str:
    negative_count = fingerprint.count_negative_cases(name)
    unannotated_count = len(fingerprint.cases) - len(fingerprint.get_structure_fingerprints(name)) - negative_count
    counts = {"negative": negative_count, "unannotated": unannotated_count}
    details = ", ".join(f"{status} in {count}" for status, count in counts.items() if count)
    return f"{name} ({details})" if details else name


def _describe_recommendation(plan: Plan, length_unit: str) -> Iterator[str]:
    def describe_cost(name: str) -> str:
        estimate = plan.estimates.get(name)
        return f": about {format_duration(estimate.seconds)} and {estimate.memory_gb} GB per fold" if estimate else ""

    configuration = plan.configurations[plan.recommended]
    training, first_axis = configuration.training, 3 - configuration.network.spatial_dims
    spacing = " x ".join(f"{step:.3g}" for step in configuration.grid.spacing[first_axis:])
    yield f"{plan.recommended} (recommended){describe_cost(plan.recommended)}"
    yield f"  spacing {spacing} {length_unit}, patch size {' x '.join(map(str, training.patch_size[first_axis:]))}"
    yield f"  batch size {training.batch_size}, {training.total_steps} steps"
    yield from (f"{name}{describe_cost(name)}" for name in plan.configurations if name != plan.recommended)
