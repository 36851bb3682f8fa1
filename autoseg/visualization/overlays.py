"""Predicted and reference contours on windowed axial, coronal and sagittal slices."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Affine2D, Transform
from scipy import ndimage

from autoseg.core.formatting import format_number
from autoseg.core.geometry import Volume, intersect_bboxes, is_bbox_empty, pad_bbox
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.io.datasets.channels import are_rgb_channels
from autoseg.preprocessing.normalization import compute_percentiles, has_air, subsample_volume
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.visualization.slices import SliceView, is_raster_geometry, select_slice_views
from autoseg.visualization.style import LITERAL_TEXT_STYLE, ORANGE, OVERLAY_COLORS, SKY_BLUE, sanitize_label

_MAX_CHANNELS = 4
_RGB_SATURATION = 0.3
_CT_WINDOW_MARGIN_HU = 200.0  # around a single soft tissue, this gives the usual window width of 400 HU

_TEXT_STYLE: dict[str, Any] = {"color": "white", "fontsize": 10, **LITERAL_TEXT_STYLE}
_TEXT_OUTLINE = [withStroke(linewidth=2, foreground="black")]
_EDGE_POSITIONS = {"left": (0.02, 0.5), "right": (0.98, 0.5), "top": (0.5, 0.98), "bottom": (0.5, 0.02)}
_FIGURE_WIDTH_INCHES = 9.6
_LINE_HEIGHT_INCHES = 0.26
_LEGEND_COLUMN_COUNT = 4
_MAX_LEGEND_STRUCTURES = 30
_DASHED = (0, (2.5, 1.5))

type _LegendEntry = tuple[str, str, Any]  # label, color, line style


@dataclass(frozen=True, eq=False)
class _WindowedChannel:
    label: str
    slices: list[np.ndarray]  # per view: RGB in [0, 1] with shape (rows, columns, 3)


def draw_overlay(
    images: Mapping[str, Volume],
    prediction: Segmentation | None,
    reference: Segmentation | None = None,
    *,
    channels: Sequence[ChannelConfig] = (),
    title: str = "",
    error_structure: str | None = None,
) -> Figure:
    """Draw one row of views per channel.

    Args:
        images: Volumes by channel name, on any grid. If empty, only contours are drawn.
        prediction: The predicted masks, or None if `reference` is provided.
        reference: The reference masks, on the grid of `prediction`.
        channels: Provides the modality of each channel, which determines its intensity window.
        title: The figure's title.
        error_structure: Select the slices with the largest error of this structure, instead of the slices that best
            cover all structures.
    """
    geometry = next(segmentation.geometry for segmentation in (prediction, reference) if segmentation is not None)
    predicted_masks = dict(prediction.masks) if prediction else {}
    reference_masks = dict(reference.masks) if reference else {}
    empty_mask = Crop.make_empty()
    union_masks = {
        name: predicted_masks.get(name, empty_mask) | reference_masks.get(name, empty_mask)
        for name in predicted_masks | reference_masks
    }
    visible_masks = target_masks = list(union_masks.values())
    window_masks = list((reference_masks or predicted_masks).values())
    if error_structure is not None and union_masks[error_structure].voxel_count:
        predicted_mask = predicted_masks.get(error_structure, empty_mask)
        intersection = predicted_mask & reference_masks.get(error_structure, empty_mask)
        error_mask = union_masks[error_structure] - intersection
        visible_masks = window_masks = [union_masks[error_structure]]
        # The error has double weight, and the prediction breaks ties between its slices.
        target_masks = [error_mask, error_mask, predicted_mask]
    views = select_slice_views(geometry, visible_masks, target_masks)
    windowed_channels = _window_channels(images, channels, views, window_masks)

    areas = {name: sum(view.count_pixels(mask) for view in views) for name, mask in union_masks.items()}
    names_by_area = sorted(
        (name for name in union_masks if areas[name]), key=lambda name: (name != error_structure, -areas[name])
    )
    legend_names = [name for name in union_masks if name in names_by_area[:_MAX_LEGEND_STRUCTURES]]
    # When colors repeat, numeric labels identify the structures.
    has_repeated_colors = len(union_masks) > len(OVERLAY_COLORS)
    numeric_labels = {name: str(index) for index, name in enumerate(legend_names, 1)} if has_repeated_colors else {}
    layers: list[tuple[Mapping[str, Crop], Mapping[str, str], Any]]
    legend: list[_LegendEntry]
    if len(union_masks) == 1 and prediction and reference:
        layers = [
            (reference_masks, dict.fromkeys(union_masks, SKY_BLUE), "solid"),
            (predicted_masks, dict.fromkeys(union_masks, ORANGE), "solid"),
        ]
        legend = [("Prediction", ORANGE, "solid"), ("Reference", SKY_BLUE, "solid")]
    else:
        colors = _assign_colors(union_masks)
        layers = [(reference_masks, colors, _DASHED), (predicted_masks, colors, "solid")]
        legend = [("Prediction", "white", "solid"), ("Reference", "white", _DASHED)] if reference else []
        legend += [
            (f"{numeric_labels.get(name, '')} {sanitize_label(name, 26)}".lstrip(), colors[name], "solid")
            for name in legend_names
        ]
        if unlabeled_count := len(names_by_area) - len(legend_names):
            legend.append((f"{unlabeled_count} smaller structures", "none", "solid"))

    figure, panels = _create_figure(max(len(windowed_channels), 1), len(views), title, legend)
    line_width = 1.5 if len(views) > 1 else 0.7
    for (row, column), axes in np.ndenumerate(panels):
        view = views[column]
        transform = Affine2D(view.display_affine) + axes.transData
        if windowed_channels:
            pixels = windowed_channels[row].slices[column]
            axes.imshow(pixels, transform=transform, origin="upper", interpolation="bilinear")
        for masks, layer_colors, line_style in layers:
            for name, mask in masks.items():
                _draw_contour(axes, view.extract_mask(mask), transform, layer_colors[name], line_style, line_width)
        for name, label in numeric_labels.items():
            _draw_structure_label(axes, view.extract_mask(union_masks[name]), transform, label)
        _annotate_panel(axes, view, windowed_channels[row].label if windowed_channels and not column else "")
    return figure


def encode_figure(figure: Figure, image_format: Literal["png", "jpeg"] = "png") -> bytes:
    buffer = io.BytesIO()
    options = {"quality": 86, "subsampling": 0} if image_format == "jpeg" else None
    figure.savefig(buffer, format=image_format, dpi=120, facecolor="black", pil_kwargs=options)
    return buffer.getvalue()


def _window_channels(
    images: Mapping[str, Volume], channels: Sequence[ChannelConfig], views: Sequence[SliceView], masks: Sequence[Crop]
) -> list[_WindowedChannel]:
    """Window up to `_MAX_CHANNELS` channels for the structures in `masks`. RGB channels are combined into one."""
    if are_rgb_channels(images):
        rgb_slices = [np.stack([view.sample_image(image) for image in images.values()], axis=-1) for view in views]
        # Desaturate, because a contour would be invisible on tissue of the same color.
        slices = [
            _RGB_SATURATION * rgb + (1 - _RGB_SATURATION) * rgb.mean(axis=-1, keepdims=True) for rgb in rgb_slices
        ]
        _, high = _compute_percentile_window(slices)
        return [_WindowedChannel("", [_apply_window(values, 0, high) for values in slices])]
    modalities = {channel.name: channel.modality for channel in channels}
    windowed_channels = []
    for name, image in list(images.items())[:_MAX_CHANNELS]:
        slices = [view.sample_image(image) for view in views]
        low, high = _compute_percentile_window(slices)
        modality = modalities.get(name)
        if not modality:
            modality = "ct" if has_air(np.array(compute_percentiles(subsample_volume(image).array))) else "other"
        if modality == "pet":
            low = 0.0
        elif modality == "ct" and (medians := _compute_structure_medians(views, slices, masks)):
            # Percentiles keep a single lung or bone from reducing the contrast of all other organs.
            darkest, brightest = np.percentile(medians, [15, 85], method="nearest")
            low, high = round(darkest - _CT_WINDOW_MARGIN_HU, -1), round(brightest + _CT_WINDOW_MARGIN_HU, -1)
        label = f"{name}, {format_number(low)} to {format_number(high)}"
        windowed_channels.append(
            _WindowedChannel(label, [_apply_window(np.dstack([values] * 3), low, high) for values in slices])
        )
    return windowed_channels


def _compute_percentile_window(slices: Sequence[np.ndarray]) -> tuple[float, float]:
    finite_values = np.concatenate([values[np.isfinite(values)] for values in slices])
    low, high = np.percentile(finite_values, [0.5, 99.8]) if finite_values.size else (0, 1)
    return float(low), float(high)


def _compute_structure_medians(
    views: Sequence[SliceView], slices: Sequence[np.ndarray], masks: Sequence[Crop]
) -> list[float]:
    """A window that is based on these medians is independent of the CT's intensity offset."""
    medians = []
    for mask in masks:
        values_by_view = [
            values[slice_mask & np.isfinite(values)]
            for view, values in zip(views, slices, strict=True)
            if (slice_mask := view.extract_mask(mask)) is not None
        ]
        foreground_values = np.concatenate([[], *values_by_view])
        if foreground_values.size:
            medians.append(float(np.median(foreground_values)))
    return medians


def _apply_window(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.nan_to_num((values - low) / ((high - low) or 1.0)).clip(0, 1)


def _assign_colors(masks: Mapping[str, Crop]) -> dict[str, str]:
    """Assign the palette in order, then the color that is least frequent among each structure's neighbors."""
    colors = dict(zip(masks, OVERLAY_COLORS, strict=False))
    for index, name in list(enumerate(masks))[len(colors) :]:
        neighborhood = pad_bbox(masks[name].bbox, 2)
        neighbor_colors = [
            color
            for other_name, color in colors.items()
            if not is_bbox_empty(intersect_bboxes(neighborhood, masks[other_name].bbox))
        ]
        offset = index % len(OVERLAY_COLORS)
        colors[name] = min(OVERLAY_COLORS[offset:] + OVERLAY_COLORS[:offset], key=neighbor_colors.count)
    return colors


def _create_figure(
    channel_count: int, view_count: int, title: str, legend: Sequence[_LegendEntry]
) -> tuple[Figure, np.ndarray]:
    """Return the figure and its square panels with shape (channels, views). With one view, channels form a row."""
    row_count, column_count = (channel_count, view_count) if view_count > 1 else (1, channel_count)
    panel_size = _FIGURE_WIDTH_INCHES / column_count if column_count > 1 else 0.8 * _FIGURE_WIDTH_INCHES
    title_height = _LINE_HEIGHT_INCHES * 1.4 if title else 0.0
    legend_height = _LINE_HEIGHT_INCHES * (math.ceil(len(legend) / _LEGEND_COLUMN_COUNT) + 0.4)
    height = title_height + row_count * panel_size + legend_height
    figure = Figure(figsize=(column_count * panel_size, height), facecolor="black")
    figure.set_layout_engine("none")
    FigureCanvasAgg(figure)
    margins = {
        "left": 0,
        "right": 1,
        "top": 1 - title_height / height,
        "bottom": legend_height / height,
        "wspace": 0.01,
        "hspace": 0.01,
    }
    panels = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=margins)
    title_y = 1 - title_height / 2 / height
    figure.text(0.008, title_y, sanitize_label(title, 100), va="center", **_TEXT_STYLE).set_fontsize(12)
    for index, (label, color, line_style) in enumerate(legend):
        row, column = divmod(index, _LEGEND_COLUMN_COUNT)
        x, y = column / _LEGEND_COLUMN_COUNT + 0.01, (legend_height - _LINE_HEIGHT_INCHES * (row + 0.75)) / height
        figure.add_artist(Line2D([x, x + 0.025], [y, y], color=color, linestyle=line_style, linewidth=2))
        figure.text(x + 0.033, y, label, va="center", **_TEXT_STYLE)
    return figure, panels.reshape(channel_count, view_count)


def _draw_contour(
    axes: Axes, mask: np.ndarray | None, transform: Transform, color: str, line_style: Any, line_width: float
) -> None:
    if mask is None:
        return
    rows, columns = ndimage.find_objects(mask.view(np.uint8))[0]
    x, y = (np.arange(span.start - 1, span.stop + 1) for span in (columns, rows))
    padded_mask = np.pad(mask[rows, columns], 1).astype(np.float32)
    contour = axes.contour(
        x, y, padded_mask, [0.5], colors=color, linestyles=[line_style], linewidths=line_width, transform=transform
    )
    # A dark border keeps the contour visible on bright tissue.
    contour.set_path_effects([withStroke(linewidth=1.7 * line_width, foreground="#00000090")])


def _draw_structure_label(axes: Axes, mask: np.ndarray | None, transform: Transform, label: str) -> None:
    if mask is None:
        return
    depth = ndimage.distance_transform_cdt(np.pad(mask, 1))
    row, column = np.array(np.unravel_index(depth.argmax(), depth.shape)) - 1
    style: dict[str, Any] = _TEXT_STYLE | {"fontsize": 8, "ha": "center", "va": "center", "path_effects": _TEXT_OUTLINE}
    axes.text(column, row, label, transform=transform, clip_on=True, **style)


def _annotate_panel(axes: Axes, view: SliceView, channel_label: str) -> None:
    """Set the limits, and draw the channel label, plane name, orientation labels and scale bar."""
    (x, y), half_width = view.center, view.field_of_view_mm / 2
    axes.set(xlim=(x - half_width, x + half_width), ylim=(y + half_width, y - half_width), aspect="equal")
    axes.set_axis_off()
    style: dict[str, Any] = _TEXT_STYLE | {"transform": axes.transAxes, "path_effects": _TEXT_OUTLINE}
    small_style: dict[str, Any] = style | {"fontsize": 8}
    axes.text(0.02, 0.02, sanitize_label(channel_label, 26), va="bottom", **small_style)
    if is_raster_geometry(view.geometry):
        return
    axes.text(0.02, 0.98, view.name, va="top", **small_style)
    for edge, label in view.orientation_labels.items():
        horizontal_alignment, vertical_alignment = (edge, "center") if edge in ("left", "right") else ("center", edge)
        axes.text(*_EDGE_POSITIONS[edge], label, ha=horizontal_alignment, va=vertical_alignment, **style)
    decade = 10 ** np.floor(np.log10(half_width / 2))
    scale_bar_mm = max(factor * decade for factor in (1, 2, 5) if factor * decade <= half_width / 2)
    scale_bar_start = 0.97 - scale_bar_mm / view.field_of_view_mm
    axes.plot([scale_bar_start, 0.97], [0.03] * 2, "w", transform=axes.transAxes, solid_capstyle="butt")
    axes.text(0.97, 0.045, f"{scale_bar_mm:g} mm", ha="right", va="bottom", **small_style)
