"""Synthetic report pages, and a parser for their text and tables."""

from html.parser import HTMLParser

import numpy as np

from autoseg.evaluation.metrics import StructureMetrics
from autoseg.evaluation.summary import summarize_metrics
from autoseg.reporting.formatting import PHYSICAL_UNITS
from autoseg.reporting.page import ReportPage
from autoseg.reporting.sections.data import DataSection
from autoseg.reporting.sections.results import FoldOverview, ResultsSection
from autoseg.schemas.task import CurvePoint
from tests.planning.fingerprints import make_fingerprint, make_structure, plan_fingerprint

MARKUP = '<img src="x.png" onerror="console.error(1)">&amp;'
_NON_TEXT_TAGS = ("style", "script", "svg")


def make_row(case, structure="organ", dice=0.9, **metrics):
    defaults = {"precision": dice, "recall": dice, "surface_dice": dice, "predicted_ml": 30, "reference_ml": 30}
    distances = {"hd95_mm": 21 - 20 * dice, "mean_surface_distance_mm": 5 - 4 * dice}
    return StructureMetrics(case=case, structure=structure, dice=dice, **defaults | distances | metrics)


def make_results_section(rows):
    return ResultsSection(summarize_metrics(rows), rows, PHYSICAL_UNITS)


def make_page(case_count, structure_names):
    """All structures are missed in the first case. The last structure is a true negative in the last case."""
    rng = np.random.default_rng(0)
    structures = {name: lambda index: make_structure(rng.uniform(30, 50)) for name in structure_names}
    fingerprint = make_fingerprint(structures, shapes=[(100, 256, 256)] * case_count)
    plan = plan_fingerprint(make_fingerprint())
    rows = [
        make_row(case_name, name, rng.uniform(0.8, 0.95), reference_ml=case.structures[name].volume_ml)
        if index
        else make_row(case_name, name, 0.0, outcome="empty")
        for index, (case_name, case) in enumerate(fingerprint.cases.items())
        for name in structure_names
    ]
    rows[-1] = StructureMetrics(case=rows[-1].case, structure=rows[-1].structure, outcome="negative")
    curve = [
        CurvePoint(step=10 * index, seconds=index, loss=1 / index, dice=[1 - 1 / index], validation_dice=0.5)
        for index in range(1, 900)
    ]
    return ReportPage(
        structure_names[0],
        plan,
        DataSection(fingerprint, plan.channels, {case: case for case in fingerprint.cases}),
        folds=[FoldOverview("3d", "fold0", 8990, 20000, False, False, curve, None)],
        results=make_results_section(rows),
    )


class ParsedPage(HTMLParser):
    """`tables` maps each table's label to its rows of cell texts."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.tables = [], {}
        self._fragments, self._non_text_depth, self._rows = [], 0, None
        self.feed(html)
        self.text = " ".join("".join(self._fragments).split())

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.tags.append((tag, attributes))
        self._non_text_depth += tag in _NON_TEXT_TAGS
        if attributes.get("role") == "region":
            self._rows = self.tables[attributes["aria-label"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell_start = len(self._fragments)

    def handle_endtag(self, tag):
        self._non_text_depth -= tag in _NON_TEXT_TAGS
        if tag in ("td", "th"):
            self._rows[-1].append(" ".join("".join(self._fragments[self._cell_start :]).split()))

    def handle_data(self, data):
        if not self._non_text_depth:
            self._fragments.append(data)

    def find_all(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]
