from dataclasses import replace
from datetime import UTC, datetime

import matplotlib
import numpy as np
import pytest

import autoseg
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.reporting.formatting import PIXEL_UNITS
from autoseg.reporting.page import ReportPage
from autoseg.reporting.sections.data import DataSection
from tests.planning.fingerprints import (
    CT_PERCENTILES,
    POSITIVE_PERCENTILES,
    make_fingerprint,
    make_structure,
    plan_fingerprint,
)
from tests.reporting.pages import MARKUP, ParsedPage, make_page, make_results_section, make_row


def make_data_section(fingerprint):
    channels = plan_fingerprint(fingerprint).channels
    return DataSection(fingerprint, channels, {case: case for case in fingerprint.cases})


def parse_data_page(fingerprint):
    return ParsedPage(ReportPage("x", plan_fingerprint(fingerprint), make_data_section(fingerprint)).render_html())


def test_only_injected_data_errors_are_reported_as_outliers():
    rng = np.random.default_rng(0)

    def make_kidney(index):
        kidney = make_structure(rng.uniform(38, 46), offset=(0, 0, -60 if index == 1 else 60))
        errors = {2: None, 3: make_structure(12, offset=(0, 0, 60)), 4: kidney | {"extent_mm": [200, 40, 40]}}
        return errors.get(index, kidney)

    fingerprint = make_fingerprint(
        {"Kidney": make_kidney, "Tumor": lambda index: make_structure() if index % 2 else None},
        shapes=[(100, 256, 256)] * 30,
        spacings=[(20, 10, 10) if index == 5 else (2 + index % 2, 1, 1) for index in range(30)],
        channels={
            "CT": lambda index: np.add(CT_PERCENTILES, 1024 if index == 6 else 0).tolist(),
            "PET": lambda index: np.multiply(POSITIVE_PERCENTILES, 0.01 if index == 7 else 1).tolist(),
            "MR": lambda index: np.multiply(POSITIVE_PERCENTILES, 1000 if index == 8 else 1).tolist(),
        },
    )
    fingerprint = fingerprint.replace(cases=fingerprint.cases | {"copy": fingerprint.cases["case0009"]})
    reasons = {int(case[4:]): reason for case, (reason,) in make_data_section(fingerprint).outlier_reasons.items()}
    prefixes = {
        1: "Kidney is on the right, but on the left",
        2: "No Kidney, which 30 of 31 cases have",
        3: "The volume of Kidney is 0.864 ml",
        4: "The extent of Kidney is 200 mm",
        5: "Spacing is 20 mm superior-inferior (median 3)",
        6: "The foreground intensity of CT is 34 (median -990)",
        7: "The 99th percentile of PET is 0.119 SUV",
        9: "Duplicate of copy",
    }
    assert {index: reason[: len(prefixes.get(index, ""))] for index, reason in reasons.items()} == prefixes


def test_raster_images_use_pixel_units():
    page = parse_data_page(
        make_fingerprint({"vessel": make_structure(20)}, shapes=[(1, 90, 120)] * 5, spacings=[(1, 1, 1)] * 5)
    )
    assert [row[:2] for row in page.tables["Size, pixels"][1:]] == [["Height", "90"], ["Width", "120"]]
    assert page.tables["Structures"][1][5] == "4000"
    assert "area, px" in page.text
    assert "Spacing, mm" not in page.tables
    assert "too few cases for outlier detection" in page.text
    assert "Not trained yet" in page.text


def test_units_json_fields_are_stable():
    assert PIXEL_UNITS.to_dict() == {"length": "px", "volume": "px", "volume_word": "area", "per_ml": 1000}


def test_structure_table_counts_absent_unannotated_and_overlapping_cases():
    structures = {"a": make_structure(), "b": lambda index: make_structure() if index > 4 else None}
    fingerprint = make_fingerprint(structures, overlaps=[("a", "b", 2.0)])
    partially_annotated_cases = {
        name: case.replace(structures={"b": case.structures["b"]}) for name, case in list(fingerprint.cases.items())[:2]
    }
    page = parse_data_page(fingerprint.replace(cases=fingerprint.cases | partially_annotated_cases))
    assert [row[:4] for row in page.tables["Structures"][1:]] == [["a", "18", "0", "2"], ["b", "15", "5", "0"]]
    assert "a and b in 1 case" in page.text


def test_examples_and_dice_outliers_are_selected_and_described():
    rows = [make_row(f"c{index:02d}", dice=0.8 + index / 200) for index in range(20)] + [
        make_row("missed", dice=0.0, outcome="empty", predicted_ml=0),
        make_row("false_positive", dice=0.0, outcome="spurious", reference_ml=0),
        make_row("small", dice=0.2, precision=1.0, recall=0.1, predicted_ml=0.5, reference_ml=5),
        make_row("large", dice=0.5, precision=0.3, recall=1.0, predicted_ml=90, false_lesions=2),
        make_row("shifted", dice=0.4),
        StructureMetrics(case="healthy", structure="organ", outcome="negative"),
    ]
    results = make_results_section(rows)
    examples = [(example.role, example.case) for example in results.select_examples()]
    assert examples == [("Worst", "false_positive"), ("Median", "c07"), ("Best", "c19")]
    assert {row.case: results.describe_errors(row) for row in results.outliers} == {
        "missed": ["The prediction is empty, and the reference has 30 ml"],
        "false_positive": ["False positive of 30 ml, and the reference is empty"],
        "small": ["Undersegmented: 0.5 ml versus 5 ml", "HD95 17 mm", "the reference is small (median 30 ml)"],
        "large": ["Oversegmented: 90 ml versus 30 ml", "2 false positive components"],
        "shifted": ["Similar volume, but a recall of only 40%"],
    }
    text = ParsedPage(ReportPage("x", results=results).render_html()).text
    assert "1 structure missed entirely" in text
    assert "5 metric outliers" in text
    assert "small: organ has Dice 20.0%. Undersegmented: 0.5 ml versus 5 ml" in text


@pytest.mark.parametrize("case_count", [0, 2, 20])
def test_large_distance_is_a_finding_despite_usual_dice(case_count):
    rows = [make_row(f"c{index}", "Cord") for index in range(case_count)] + [make_row("distant", "Cord", hd95_mm=208)]
    missed_rows = [make_row(f"m{index}", "Lesion", 0.0, outcome="empty", hd95_mm=500) for index in range(250)]
    page = ParsedPage(ReportPage("x", results=make_results_section(rows + missed_rows)).render_html())
    assert "Large surface distance in distant (Cord, HD95 208 mm)" in page.text
    assert [row[0] for row in page.tables["Metric outliers"] if row[1] == "Cord"] == ["distant"]


def test_distance_outliers_are_relative_to_structure_median():
    rows = [make_row(f"c{index}", hd95_mm=3 + index, hd_mm=12) for index in range(7)]
    rows += [make_row("boundary", hd95_mm=25, hd_mm=30), make_row("component", hd95_mm=3, hd_mm=150)]
    results = make_results_section(rows)
    descriptions = {row.case: results.describe_distance(row) for row in results.outliers}
    assert descriptions == {"boundary": "HD95 25 mm", "component": "Hausdorff distance 150 mm"}


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        ([], "No metrics"),
        ([StructureMetrics(case="a", structure="b", outcome="negative")], "No metrics"),
        ([make_row("a")], "90.0% mean Dice"),
    ],
)
def test_page_renders_with_at_most_one_row(rows, expected_text):
    assert expected_text in ParsedPage(ReportPage("x", results=make_results_section(rows)).render_html()).text


def test_names_are_escaped():
    page = ParsedPage(make_page(10, [MARKUP, "#1"]).render_html())
    assert not page.find_all("img")
    assert len(page.find_all("script")) == 1
    assert [row[0] for row in page.tables["Metrics by structure"][1:]] == [MARKUP, "#1", "Mean"]


def test_html_is_deterministic_and_independent_of_matplotlib_settings():
    page = make_page(10, ["a"])
    html = page.render_html()
    with matplotlib.rc_context({"font.size": 30, "svg.fonttype": "path", "axes.grid": True, "lines.marker": "x"}):
        assert page.render_html() == html
    element_ids = [attributes["id"] for _, attributes in ParsedPage(html).tags if "id" in attributes]
    assert len(set(element_ids)) == len(element_ids)


def test_volume_plots_are_limited_and_rows_are_not(monkeypatch):
    monkeypatch.setattr("autoseg.reporting.page._MAX_STRIP_PLOTS", 1)
    fingerprint = make_fingerprint({"a": make_structure(), "b": make_structure()})
    html = ReportPage("x", plan_fingerprint(fingerprint), make_data_section(fingerprint)).render_html()
    assert html.count('<td class="plot"></td>') == 1
    assert len(ParsedPage(html).tables["Structures"]) == 3


def test_report_keeps_its_date_until_content_changes(tmp_path):
    path = tmp_path / "report.html"
    first_date, second_date = (datetime(2027, 1, day, tzinfo=UTC) for day in (1, 2))
    page = ReportPage("x", results=make_results_section([make_row("a")]), created=first_date)
    assert page.write_html(path)
    assert not replace(page, created=second_date).write_html(path)
    assert f"autoseg {autoseg.__version__} on 2027-01-01" in ParsedPage(path.read_text("utf-8")).text
    assert replace(page, created=second_date, model_descriptions=["Model x v2"]).write_html(path)
    assert "on 2027-01-02" in ParsedPage(path.read_text("utf-8")).text


def test_page_size_is_bounded_and_worst_rows_are_kept():
    smaller_html, larger_html = (make_page(case_count, ["a", "b"]).render_html() for case_count in (1010, 2020))
    assert len(larger_html) < 1.1 * len(smaller_html) < 1_000_000
    rows = ParsedPage(larger_html).tables["Metrics by case"]
    assert len(rows) == 2001
    assert [row[0] for row in rows[1:3]] == ["case0000"] * 2
    assert "2000 of 4040" in larger_html
