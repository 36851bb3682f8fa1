"""Matplotlib rendering of the report's charts as inline SVG, and of a fold's training curves as PNG."""

import contextlib
import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator
from numpy.typing import ArrayLike

from autoseg.core.files import write_atomically
from autoseg.schemas.task import TrainingProgress
from autoseg.visualization.chart_data import Chart, ChartAxis, ChartSeries, Points, StripPlot
from autoseg.visualization.style import BLUE, CHART_COLORS, LITERAL_TEXT_STYLE, VERMILION, sanitize_label

_MAX_STRIP_POINTS = 120
_MAX_LINE_POINTS = 250
_MAX_SCATTER_POINTS = 1000
_MAX_TICK_COUNT = 6
_MAX_TICK_CHARACTERS = 22  # the total length of tick labels that fits under the narrowest chart
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2  # its multiples give evenly spread, deterministic jitter

# At 72 dpi, one point is one SVG user unit. page.css scales these sizes within limits that keep the text legible.
_SVG_DPI = 72
_CHART_SIZE, _CELL_SIZE, _AXIS_HEADER_SIZE, _LEGEND_HANDLE_SIZE = (340, 220), (260, 28), (260, 19), (32, 10)
_CELL_MARGIN = 0.07  # as a fraction of the width: space for the outer tick labels
_SVG_STYLE = {"svg.fonttype": "none", "font.size": 12, "lines.scale_dashes": False}
_GRID_COLOR, _BOX_COLOR, _MEDIAN_COLOR, _ZERO_COLOR = "#dde3e8", "#cfe6f4", "#17222c", "#56636f"
_SERIES_LINE_STYLES = ("solid", (0, (7, 3)), (0, (2, 3)), (0, (9, 3, 2, 3)), (0, (4, 2)))
_MARKER_STYLE: dict[str, Any] = {"linestyle": "none", "marker": "o", "markeredgewidth": 0, "clip_on": False}
_OUTLIER_STYLE: dict[str, Any] = _MARKER_STYLE | {
    "markersize": 9,
    "markerfacecolor": (1, 1, 1, 0.8),
    "markeredgecolor": VERMILION,
    "markeredgewidth": 2,
}
_TRAINING_LINE_STYLES = ("-", "--", ":")


@contextlib.contextmanager
def create_svg_renderer() -> Iterator[SvgChartRenderer]:
    """Yield a renderer for one HTML page. Its output is deterministic and independent of the user's matplotlibrc."""
    with matplotlib.style.context(["default", _SVG_STYLE]):
        yield SvgChartRenderer()


class SvgChartRenderer:
    """Renders `<svg>` elements whose IDs are unique within a page.

    User-defined names never pass through matplotlib: they are inserted as escaped `<title>` tooltips and attributes.
    Plots in table cells are drawn without `Axes`, which is several times faster, because a page can have hundreds.
    """

    def __init__(self) -> None:
        self._id_counter = itertools.count()

    def render_chart(self, chart: Chart) -> str:
        figure = _create_svg_figure(_CHART_SIZE)
        axes = figure.add_axes((0.14, 0.19, 0.8, 0.76), frame_on=False)
        x_axis, y_axis = chart.x_axis, chart.y_axis
        axes.set_xscale("log" if x_axis.is_logarithmic else "linear")
        axes.set_yscale("log" if y_axis.is_logarithmic else "linear")
        for matplotlib_axis, axis in ((axes.xaxis, x_axis), (axes.yaxis, y_axis)):
            ticks = compute_ticks(axis)
            matplotlib_axis.set_ticks(list(ticks), list(ticks.values()))
        axes.minorticks_off()
        axes.set(xlim=(x_axis.low, x_axis.high), ylim=(y_axis.low, y_axis.high), xlabel=x_axis.title, axisbelow=True)
        axes.tick_params(length=0, pad=7)
        axes.grid(color=_GRID_COLOR, linewidth=1, clip_on=False)

        def plot_points(points: Points | np.ndarray, **style: Any) -> None:
            x, y = np.reshape(points, (-1, 2)).T
            if len(x):
                axes.plot(x.clip(x_axis.low, x_axis.high), y.clip(y_axis.low, y_axis.high), **style)

        tooltips = {}
        for series in chart.series:
            scatter = _subsample_rows(np.reshape(series.scatter, (-1, 2)), _MAX_SCATTER_POINTS)
            plot_points(scatter, color=_get_series_color(series), alpha=0.45, markersize=5, **_MARKER_STYLE)
        for index, series in enumerate(chart.series):
            tooltips[f"line{index}"] = [series.name]
            line = _subsample_rows(np.reshape(series.line, (-1, 2)), _MAX_LINE_POINTS)
            marker = "." if len(line) == 1 else ""
            plot_points(line, gid=f"line{index}", marker=marker, clip_on=False, **_get_line_style(series))
        inlier_style = _MARKER_STYLE | {"color": BLUE, "alpha": 0.6, "markersize": 7}
        for group_id, is_outlier, style in (("inliers", False, inlier_style), ("outliers", True, _OUTLIER_STYLE)):
            points = [point for point in chart.labeled_points if point.is_outlier == is_outlier]
            tooltips[group_id] = [point.tooltip for point in points]
            plot_points([(point.x, point.y) for point in points], gid=group_id, **style)
        return self._serialize_figure(figure, f"{chart.title}: {y_axis.title} versus {x_axis.title}", tooltips)

    def render_legend_handle(self, series: ChartSeries) -> str:
        figure = _create_svg_figure(_LEGEND_HANDLE_SIZE)
        figure.add_artist(Line2D([0, 1], [0.5, 0.5], **_get_line_style(series)))
        return self._serialize_figure(figure)

    def render_axis_header(self, axis: ChartAxis) -> str:
        """Render the tick labels for a table column of strip plots or interval plots."""
        figure = _create_svg_figure(_AXIS_HEADER_SIZE)
        for value, label in compute_ticks(axis).items():
            figure.text(float(_to_cell_coordinates(value, axis)), 0.35, label, ha="center")
        return self._serialize_figure(figure, axis.title)

    def render_strip_plot(self, plot: StripPlot | None, axis: ChartAxis) -> str:
        figure = _create_cell_figure(axis)
        if plot is None:
            return self._serialize_figure(figure)
        left, median, right = _to_cell_coordinates([plot.lower_quartile, plot.median, plot.upper_quartile], axis)
        figure.add_artist(Rectangle((left, 0.1), right - left, 0.8, facecolor=_BOX_COLOR, zorder=2))
        x = _to_cell_coordinates(_subsample_rows(plot.sorted_values, _MAX_STRIP_POINTS), axis)
        y = 0.2 + 0.6 * ((0.5 + _GOLDEN_RATIO_CONJUGATE * np.arange(len(x))) % 1)
        figure.add_artist(Line2D(x, y, color=BLUE, alpha=0.6, markersize=4, **_MARKER_STYLE))
        figure.add_artist(Line2D([median, median], [0.08, 0.92], color=_MEDIAN_COLOR, linewidth=2))
        if plot.outliers:
            x = _to_cell_coordinates(list(plot.outliers.values()), axis)
            figure.add_artist(Line2D(x, np.full(len(x), 0.5), gid="outliers", **_OUTLIER_STYLE))
        return self._serialize_figure(figure, tooltips={"outliers": list(plot.outliers)})

    def render_interval_plot(self, interval: tuple[float, float, float] | None, axis: ChartAxis) -> str:
        """Render one row of a forest plot. `interval` is (low, mean, high)."""
        figure = _create_cell_figure(axis)
        figure.add_artist(Line2D(_to_cell_coordinates([0, 0], axis), [0, 1], color=_ZERO_COLOR, linewidth=1))
        if interval:
            low, mean, high = _to_cell_coordinates(interval, axis)
            figure.add_artist(Line2D([low, high], [0.5, 0.5], color=_MEDIAN_COLOR, linewidth=2))
            figure.add_artist(Line2D([mean], [0.5], color=BLUE, markersize=10, **_MARKER_STYLE))
        return self._serialize_figure(figure)

    def _serialize_figure(
        self, figure: Figure, accessible_name: str = "", tooltips: Mapping[str, Sequence[str]] | None = None
    ) -> str:
        """Convert to an element for HTML. `tooltips` has one text per marker, or one per line, by the artist's gid."""
        buffer = io.StringIO()
        FigureCanvasSVG(figure).print_svg(buffer, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        document = ElementTree.fromstring(buffer.getvalue())
        # Matplotlib's IDs are random, and repeat between figures.
        element_ids: dict[str, str] = {}
        for element in document.iter():
            element.tag = element.tag.rpartition("}")[2]
            element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
            element.tail = None
            if element.tag != "text":
                element.text = None
            if element.tag != "g" and (element_id := element.get("id")):
                element_ids[f"#{element_id}"] = f"#m{next(self._id_counter)}"
                element.set("id", element_ids[f"#{element_id}"][1:])
        (content,) = document.findall("g")  # omits the top-level <defs>, whose style sheet would affect the page
        for group in list(content.iter("g")):
            texts = (tooltips or {}).get(group.attrib.pop("id", ""), ())
            for element, text in zip(list(group.iter("use")) or [group], texts, strict=False):
                ElementTree.SubElement(element, "title").text = text
            for marker in group.findall("use"):
                marker.set("href", element_ids[marker.attrib["href"]])
                group.set("style", marker.attrib.pop("style"))  # all markers of a group have the same style
        for element in content.iter():
            _minify_attributes(element)
        accessibility = {"role": "img", "aria-label": accessible_name} if accessible_name else {"aria-hidden": "true"}
        svg = ElementTree.Element("svg", {"viewBox": document.attrib["viewBox"], **accessibility})
        svg.extend(content)
        return ElementTree.tostring(svg, encoding="unicode")


def compute_ticks(axis: ChartAxis) -> dict[float, str]:
    """Return labels by value, for the densest ticks whose labels fit."""
    locators: list[LogLocator | MaxNLocator]
    if axis.is_logarithmic:
        decade_count = math.ceil(math.log10(axis.high / axis.low))
        locators = [LogLocator(subs=factors, numticks=decade_count + 5) for factors in ((1, 2, 5), (1, 3), (1,))]
        locators += [LogLocator(10.0 ** math.ceil(decade_count / count), numticks=10) for count in (5, 3)]
    else:
        locators = [MaxNLocator(count, steps=[1, 2, 5, 10], min_n_ticks=1) for count in (6, 5, 4, 3, 2)]
    ticks: dict[float, str] = {}
    for locator in locators:
        values = locator.tick_values(axis.low, axis.high)
        ticks = {float(value): f"{value + 0.0:.6g}" for value in values if axis.low <= value <= axis.high} or ticks
        character_count = len(ticks) * max(map(len, ticks.values()), default=0)
        if 0 < len(ticks) <= _MAX_TICK_COUNT and character_count <= _MAX_TICK_CHARACTERS:
            break
    return ticks


def _create_svg_figure(size: tuple[int, int]) -> Figure:
    return Figure(figsize=(size[0] / _SVG_DPI, size[1] / _SVG_DPI), dpi=_SVG_DPI, frameon=False)


def _create_cell_figure(axis: ChartAxis) -> Figure:
    figure = _create_svg_figure(_CELL_SIZE)
    x = _to_cell_coordinates(list(compute_ticks(axis)), axis)
    # NaN separates the grid lines within one path.
    figure.add_artist(Line2D(np.repeat(x, 3), np.tile([0, 1, np.nan], len(x)), color=_GRID_COLOR, linewidth=1))
    return figure


def _to_cell_coordinates(values: ArrayLike, axis: ChartAxis) -> np.ndarray:
    """Map data values to fractions of the figure's width."""
    scale = np.log if axis.is_logarithmic else np.asarray
    limits = scale([axis.low, axis.high])
    return np.interp(scale(np.clip(values, axis.low, axis.high)), limits, [_CELL_MARGIN, 1 - _CELL_MARGIN])


def _subsample_rows(values: np.ndarray, max_count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(max_count, len(values))).round().astype(int)]


def _get_series_color(series: ChartSeries) -> str:
    return CHART_COLORS[series.style_index % len(CHART_COLORS)]


def _get_line_style(series: ChartSeries) -> dict[str, Any]:
    line_style = _SERIES_LINE_STYLES[series.style_index % len(_SERIES_LINE_STYLES)]
    return {"color": _get_series_color(series), "linestyle": line_style, "linewidth": 1.6}


def _minify_attributes(element: ElementTree.Element) -> None:
    """Round coordinates to 0.1 units, and leave the font to the page's style sheet."""
    for name in ("x", "y", "d"):
        if value := element.get(name):
            rounded = re.sub(r"\d+\.\d+", lambda match: f"{round(float(match[0]), 1):g}", value)
            element.set(name, " ".join(rounded.split()))
    if element.tag == "text":
        element.attrib.pop("transform", None)  # a rotation by 0 degrees
        if anchor := re.search(r"text-anchor: (\w+)", element.attrib.pop("style", "")):
            element.set("text-anchor", anchor[1])


def save_training_curves(path: Path, progress: TrainingProgress, structure_names: Sequence[str], title: str) -> None:
    """Write a PNG of the training loss, the soft Dice per structure and, if it was computed, the validation Dice."""
    validation_curve = [
        (point.step, point.validation_dice) for point in progress.curve if point.validation_dice is not None
    ]
    figure = Figure(figsize=(14 if validation_curve else 10, 4), layout="constrained")
    loss_axes, dice_axes, *validation_axes = figure.subplots(1, 3 if validation_curve else 2, sharex=True)
    for axes in validation_axes:
        axes.plot(*zip(*validation_curve, strict=True), marker=".", color="black")
        axes.set(xlabel="Step", ylabel="Validation Dice", ylim=(0, 1))
    figure.suptitle(
        f"{sanitize_label(title, 70)}: {progress.step} steps in {progress.curve[-1].seconds:.0f} s",
        **LITERAL_TEXT_STYLE,
    )
    steps = [point.step for point in progress.curve]
    loss_axes.plot(steps, [point.loss for point in progress.curve], color=CHART_COLORS[0])
    loss_axes.set(xlabel="Step", ylabel="Loss", ylim=(0, None))
    for index in range(len(structure_names)):
        cycle_index, color_index = divmod(index, len(CHART_COLORS))
        line_style = _TRAINING_LINE_STYLES[cycle_index % len(_TRAINING_LINE_STYLES)]
        dice_axes.plot(
            steps, [point.dice[index] for point in progress.curve], line_style, color=CHART_COLORS[color_index]
        )
    dice_axes.set(xlabel="Step", ylabel="Soft Dice on training patches", ylim=(0, 1))
    if len(structure_names) <= len(CHART_COLORS) * len(_TRAINING_LINE_STYLES):
        labels = [sanitize_label(name, 32) for name in structure_names]
        for text in figure.legend(dice_axes.lines, labels, loc="outside right center", frameon=False).get_texts():
            text.set(**LITERAL_TEXT_STYLE)
    with write_atomically(path) as partial_path:
        figure.savefig(partial_path, dpi=100)
