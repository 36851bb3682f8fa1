"""`compare`: train combinations of a task's channels on its folds, and compare their metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.api.report import refresh_report
from autoseg.core.errors import InputError
from autoseg.cross_validation.channel_comparison import compare_channel_subsets
from autoseg.cross_validation.channel_subsets import ChannelSubset, resolve_channel_subset
from autoseg.cross_validation.scheduler import DeviceRequest
from autoseg.evaluation.comparison import ChannelComparison
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.task_context import TaskContext, open_task
from autoseg.reporting.formatting import DisplayUnits, select_display_units
from autoseg.workspace.paths import PathLike
from autoseg.workspace.staleness import check_folds_current

ChannelNames = str | Sequence[str]  # "CT,PET" or ["CT", "PET"]


@dataclass(frozen=True)
class CompareResult:
    """The result of `compare`.

    Attributes:
        folder: The directory of the comparison's tables.
        study: The candidates' metrics and their paired differences.
        is_new: False if the stored comparison was up to date.
        report: The path of the HTML report.
        units: The units in which the tables are displayed.
    """

    folder: Path
    study: ChannelComparison
    is_new: bool
    report: Path
    units: DisplayUnits


def compare(
    task: PathLike,
    channels: Sequence[ChannelNames],
    *,
    averages: Sequence[Sequence[ChannelNames]] | None = None,
    configuration: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    workdir: PathLike | None = None,
) -> CompareResult:
    """Cross-validate combinations of a task's channels and compare them. Finished folds are not trained again.

    Args:
        task: A task's name, a unique prefix of it, or its directory.
        channels: The combinations, such as ["CT,PET", "CT,MR"]. The task itself is added if its folds are finished.
        averages: Ensembles to evaluate, each a list of two or more of the combinations. Defaults to one ensemble of
            all combinations that omit a channel.
        configuration: "2d" or "3d". Defaults to the plan's recommended configuration.
        device: "cpu", "cuda", "cuda:1" or "mps". By default, each free GPU trains one fold at a time.
        overwrite: Whether to replace stale plans and folds of the combinations. The task's folds are never replaced.
        workdir: The work directory. Defaults to $AUTOSEG_WORKDIR, or ./autoseg_work.

    Returns:
        The comparison `study`, its directory `folder`, `is_new`, the path of the `report`, and the display `units`.

    Raises:
        InputError: A combination or an average is invalid, the task's folds are stale, or a combination's results
            would be replaced without `overwrite`.
        AutosegError: Training has failed.
    """
    context = open_task(task, workdir)
    directory, configuration = context.directory, context.resolve_configuration_name(configuration)
    check_folds_current(directory, context.plan, context.record, configuration)
    if not context.scored_cases:
        raise InputError(
            f"The initial weights of {directory.name} were trained on all its cases, so none can be scored. "
            "Plan a task without --from, or from a task with cross-validation folds."
        )
    subsets = _resolve_subsets(context, channels, configuration)
    comparison, is_new = compare_channel_subsets(
        context, configuration, subsets, _resolve_averages(context, subsets, averages), DeviceRequest(device), overwrite
    )
    units = select_display_units(Fingerprint.load(directory.fingerprint_path))
    return CompareResult(directory.comparison_path.parent, comparison, is_new, refresh_report(directory), units)


def _parse_subsets(context: TaskContext, combinations: Sequence[ChannelNames]) -> list[ChannelSubset]:
    subsets = []
    for combination in [combinations] if isinstance(combinations, str) else combinations:
        names = combination.split(",") if isinstance(combination, str) else combination
        subsets.append(resolve_channel_subset(context, [name.strip() for name in names]))
    return subsets


def _resolve_subsets(context: TaskContext, channels: Sequence[ChannelNames], configuration: str) -> list[ChannelSubset]:
    """The distinct subsets, by decreasing channel count."""
    planned_names = tuple(channel.name for channel in context.plan.channels)
    subsets = _parse_subsets(context, channels)
    if all(fold.is_finished for fold in context.get_fold_directories(configuration)):
        subsets.append(ChannelSubset(planned_names, has_all_channels=True))
    if len(set(subsets)) < 2:
        raise InputError(
            f"--channels needs two or more different combinations of the channels of {context.directory.name} "
            f"({', '.join(planned_names)}), got {len(set(subsets))}. "
            "Separate channels with commas, and combinations with spaces."
        )
    return sorted(dict.fromkeys(subsets), key=lambda subset: -len(subset.channel_names))


def _resolve_averages(
    context: TaskContext, subsets: list[ChannelSubset], requested_averages: Sequence[Sequence[ChannelNames]] | None
) -> list[list[ChannelSubset]]:
    if requested_averages is None:
        proper_subsets = [subset for subset in subsets if not subset.has_all_channels]
        return [proper_subsets] if len(proper_subsets) > 1 else []
    averages: list[list[ChannelSubset]] = []
    for combinations in requested_averages:
        members = set(_parse_subsets(context, combinations))
        if len(members) < 2 or not members <= set(subsets):
            example = "+".join(",".join(subset.channel_names) for subset in subsets[:2])
            raise InputError(
                f"--average needs two or more of the compared combinations, such as {example}, "
                f"got {' and '.join(sorted(subset.name for subset in members))}."
            )
        if (average := [subset for subset in subsets if subset in members]) not in averages:
            averages.append(average)
    return averages
