import warnings
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoseg.schemas.task import CurvePoint, TrainingProgress
from autoseg.visualization.chart_data import DICE_AXIS, Chart, ChartAxis, ChartSeries, LabeledPoint, StripPlot
from autoseg.visualization.charts import compute_ticks, create_svg_renderer, save_training_curves


def get_tick_positions(svg, coordinate="x"):
    return {text.text: float(text.get(coordinate)) for text in ElementTree.fromstring(svg).iter("text")}


def get_tooltip_positions(svg):
    markers = ElementTree.fromstring(svg).findall(".//use[title]")
    return {marker.findtext("title"): float(marker.get("x")) for marker in markers}


def test_training_curves_render_any_name_without_warnings(tmp_path):
    curve = [CurvePoint(step=step, seconds=step, loss=1 / step, dice=(0.5, None, 0.2)) for step in (1, 2)]
    names = ["肝", r"$\nonsense{$", "Long_" * 30]
    with warnings.catch_warnings(action="error"):
        save_training_curves(tmp_path / "curve.png", TrainingProgress(curve=curve), names, "肝 3d fold0")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_training_curves_show_validation_dice(tmp_path):
    for name, dice in {"low": 0.2, "high": 0.8}.items():
        curve = [
            CurvePoint(step=1, seconds=1, loss=1, dice=(0.5,)),
            CurvePoint(step=2, seconds=2, loss=1, dice=(0.5,), validation_dice=dice),
        ]
        save_training_curves(tmp_path / f"{name}.png", TrainingProgress(curve=curve), ["a"], "3d fold0")
    assert (tmp_path / "low.png").read_bytes() != (tmp_path / "high.png").read_bytes()


@settings(max_examples=50)
@given(st.lists(st.floats(-1e9, 1e9, width=32, allow_subnormal=False), min_size=1, max_size=4), st.booleans())
def test_axis_encloses_values_and_ticks_align_with_markers(values, allow_logarithmic):
    axis = ChartAxis.from_values(values, "", allow_logarithmic=allow_logarithmic)
    ticks = {label: float(label) for label in compute_ticks(axis).values()}
    assert axis.low < min(values)
    assert max(values) < axis.high
    assert 1 <= len(ticks) <= 6
    with create_svg_renderer() as renderer:
        tick_positions = get_tick_positions(renderer.render_axis_header(axis))
        svg = renderer.render_strip_plot(StripPlot.from_values("", ticks, ticks), axis)
    marker_positions = {tooltip.partition(":")[0]: x for tooltip, x in get_tooltip_positions(svg).items()}
    assert marker_positions == pytest.approx(tick_positions, abs=0.2)


@pytest.mark.parametrize("is_logarithmic", [False, True])
def test_chart_tooltips_are_literal_text_on_matching_markers(is_logarithmic):
    x_axis = ChartAxis("Volume", 1, 1000, is_logarithmic)
    ticks = compute_ticks(x_axis)
    name = r"<b>肝 & $\nonsense{$"
    points = [LabeledPoint(x, 50, name + label, index == 1) for index, (x, label) in enumerate(ticks.items())]
    with warnings.catch_warnings(action="error"), create_svg_renderer() as renderer:
        svg = renderer.render_chart(Chart(name, x_axis, ChartAxis("y", 41, 59), [ChartSeries(name, 0)], points))
    tick_positions = get_tick_positions(svg)
    expected = {name + label: tick_positions[label] for label in ticks.values()}
    assert get_tooltip_positions(svg) == pytest.approx(expected, abs=0.2)


def test_interval_plot_marks_mean():
    with create_svg_renderer() as renderer:
        tick_positions = get_tick_positions(renderer.render_axis_header(DICE_AXIS))
        marker = ElementTree.fromstring(renderer.render_interval_plot((10, 40, 90), DICE_AXIS)).find(".//use")
    assert float(marker.get("x")) == pytest.approx(tick_positions["40"], abs=0.2)
