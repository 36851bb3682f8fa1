"""The model card of an export. It contains only aggregates, and no case name, task name or path."""

import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

import jinja2
import numpy as np

from autoseg.core.dataset import Structure, fits_single_label_map
from autoseg.core.geometry import AXIS_NAMES
from autoseg.evaluation.differences import COMPARED_METRICS, format_interval_cells
from autoseg.evaluation.summary import Summary
from autoseg.inference.ensemble import group_by_config
from autoseg.inference.model import Model
from autoseg.inference.model_record import merge_channels
from autoseg.inference.postprocessing import Postprocessor
from autoseg.planning.fingerprint import Fingerprint
from autoseg.reporting.formatting import PIXEL_UNITS, select_display_units
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.schemas.preprocessing import ChannelConfig

# The quartiles of fewer cases would disclose the values of individual patients.
_MIN_QUARTILE_CASES = 6


def render_model_card(
    models: Sequence[Model],
    postprocessing: PostprocessingConfig,
    fingerprint: Fingerprint | None,
    patients: Mapping[str, str],
    summary: Summary | None,
    is_selected: bool,
) -> str:
    """Render the model card as Markdown.

    Args:
        models: The members of the exported ensemble.
        postprocessing: The post-processing that `select` chose, in addition to the models' own.
        fingerprint: The fingerprint of the training cases only; None if the task is unavailable.
        patients: The patient of each case.
        summary: The out-of-fold metrics, if any.
        is_selected: Whether the cases of `summary` were also used for model selection.
    """
    configs = [model.record.config for model in models]
    channels, structures = merge_channels(configs), configs[0].structures
    postprocessor = Postprocessor.from_records([model.record for model in models], postprocessing)
    tables = {
        "inputs": _format_input_table(channels, models),
        "outputs": _format_output_table(structures, postprocessor),
        "networks": _format_markdown_table(
            ["Networks", "Architecture", "Channels", "Spacing mm", "Parameters per network", "Training steps"],
            map(_build_network_row, group_by_config([*models[0].previous_stage, *models])),
        ),
    }
    if fingerprint:
        tables["spacings"] = _format_spacing_table(channels, fingerprint)
        tables["volumes"] = _format_volume_table(structures, fingerprint)
    if summary:
        tables["metrics"] = _format_metrics_table(summary)
    template = (resources.files("autoseg.reporting") / "model_card.md").read_text(encoding="utf-8")
    return jinja2.Template(template, trim_blocks=True, keep_trailing_newline=True).render(
        tables=tables,
        structures=[_escape_markdown(structure.name) for structure in structures],
        channels=[_escape_markdown(channel.name) for channel in channels],
        fits_single_label_map=fits_single_label_map(structures),
        is_fine_tuned=any(config.training.initial_weights_digest for config in configs),
        uses_registration=any(channel.registration for config in configs for channel in config.channels[1:]),
        resize=configs[0].grid.resize,
        is_cascade=bool(models[0].previous_stage),
        network_count=len(models),
        case_count=len(fingerprint.cases) if fingerprint else 0,
        patient_count=len({patients[case] for case in fingerprint.cases}) if fingerprint else 0,
        summary=summary,
        uses_pixel_units=fingerprint is not None and select_display_units(fingerprint) == PIXEL_UNITS,
        is_selected=is_selected,
    )


def _format_input_table(channels: Sequence[ChannelConfig], models: Sequence[Model]) -> str:
    channel_order = models[0].record.config.source_channels or [channel.name for channel in channels]
    rows = (
        [
            channel.name,
            f"{channel_order.index(channel.name):04d}",
            "no" if channel.optional else "yes",
            _describe_intensities(channel, models),
        ]
        for channel in channels
    )
    return _format_markdown_table(["Channel", "Index", "Required", "Intensities"], rows)


def _describe_postprocessing(name: str, postprocessor: Postprocessor) -> str:
    steps = postprocessor.config.describe_structure(name)
    for values in postprocessor.config.largest_of_labels:
        if postprocessor.label_values[name] in values:
            steps.append(f"largest connected component of the label values {', '.join(map(str, values))}")
    if name in postprocessor.priors:
        steps.append("components within the training labels' extent")
    if postprocessor.config.mirror_tta:
        steps.append("test-time mirroring")
    return ", ".join(steps) or "none"


def _format_output_table(structures: Sequence[Structure], postprocessor: Postprocessor) -> str:
    rows = (
        [
            structure.name,
            structure.value,
            _describe_postprocessing(structure.name, postprocessor),
        ]
        for structure in structures
    )
    return _format_markdown_table(["Structure", "Label value", "Postprocessing"], rows)


def _format_spacing_table(channels: Sequence[ChannelConfig], fingerprint: Fingerprint) -> str:
    rows = []
    for channel in channels:
        spacings = [
            case.channels[channel.name].spacing for case in fingerprint.cases.values() if channel.name in case.channels
        ]
        if spacings:
            rows.append([channel.name, len(spacings), *map(_format_quartiles, np.transpose(spacings))])
    return _format_markdown_table(["Channel", "Scans", *(f"{name.capitalize()} mm" for name in AXIS_NAMES)], rows)


def _format_volume_table(structures: Sequence[Structure], fingerprint: Fingerprint) -> str:
    rows = []
    for name in (structure.name for structure in structures):
        volumes = [structure.volume_ml for structure in fingerprint.get_structure_fingerprints(name)]
        rows.append([name, len(volumes), fingerprint.count_negative_cases(name), _format_quartiles(volumes)])
    return _format_markdown_table(["Structure", "Positive cases", "Negative cases", "Volume ml"], rows)


def _format_metrics_table(summary: Summary) -> str:
    aggregates = list(summary.structures.items())
    if len(aggregates) > 1:
        aggregates.append(("Mean", summary.overall))
    return _format_markdown_table(
        ["Structure", "Cases", "Missed", *(display.heading for display in COMPARED_METRICS.values())],
        (
            [name, aggregate.cases, aggregate.miss_count, *format_interval_cells(aggregate.metrics)]
            for name, aggregate in aggregates
        ),
    )


def _describe_intensities(channel: ChannelConfig, models: Sequence[Model]) -> str:
    if channel.modality == "ct":
        soft_tissue_values = [
            statistics.soft_tissue_hu
            for model in models
            if (statistics := model.record.training_statistics.channels.get(channel.name))
            and statistics.soft_tissue_hu is not None
        ]
        if soft_tissue_values:
            return f"CT, with soft tissue near {np.median(soft_tissue_values):.0f}"
        return "CT, calibrated as in training"
    if channel.modality == "pet":
        return "PET in SUV"
    return "In any unit" if channel.normalization.scale is None else "In the unit of the training scans"


def _build_network_row(models: Sequence[Model]) -> list[object]:
    """`models` have the same configuration, apart from their step counts."""
    config = models[0].record.config
    resampled_spacing = config.grid.spacing[1:] if config.grid.keep_slice_spacing else config.grid.spacing
    step_counts = sorted({model.record.config.training.total_steps for model in models})
    return [
        len(models),
        f"{config.network.spatial_dims}D U-Net",
        ", ".join(channel.name for channel in config.channels),
        " x ".join(f"{spacing:.3g}" for spacing in resampled_spacing),
        f"{sum(parameter.numel() for parameter in models[0].network.parameters()):,}",
        None if config.network.dynamic_unet else ", ".join(map(str, step_counts)),
    ]


def _format_quartiles(values: Sequence[float]) -> str | None:
    if len(values) < _MIN_QUARTILE_CASES:
        return None
    low, median, high = (f"{float(f'{value:.3g}'):g}" for value in np.percentile(values, [25, 50, 75]))
    return median if low == high else f"{median} ({low} to {high})"


def _format_markdown_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = ([_escape_markdown("-" if cell is None else str(cell)) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *cells])


def _escape_markdown(text: str) -> str:
    """User-defined names must not become links, HTML or additional table cells."""
    return re.sub(r"[\\`*\[\]<>|&#!~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
