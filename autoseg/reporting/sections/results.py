"""The report's sections on evaluation results and on the training of each fold."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from statistics import fmean, median, median_low

from autoseg.core.formatting import format_count, format_number
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.evaluation.summary import Summary
from autoseg.reporting.formatting import DisplayUnits, format_percent
from autoseg.reporting.outliers import MIN_OUTLIER_DETECTION_CASES, find_tukey_outliers
from autoseg.schemas.task import CurvePoint
from autoseg.visualization.chart_data import DICE_AXIS, Chart, ChartAxis, ChartSeries, LabeledPoint, StripPlot

_MAX_TABLE_ROWS = 2000
_MAX_VOLUME_CHARTS = 12
_MAX_LABELED_POINTS = 200
_FAILURE_OUTCOMES = ("missing", "empty", "spurious")
# A false positive far from a long structure barely changes its Dice, but does change a maximum dose.
_LARGE_DISTANCE_MM = 50
# A distance is also an outlier if it exceeds its structure's median by this ratio and by the metric's margin.
_MIN_DISTANCE_RATIO = 3
_DISTANCE_MARGINS_MM = {"hd95_mm": 10, "hd_mm": _LARGE_DISTANCE_MM}


@dataclass(frozen=True)
class ExampleCase:
    role: str  # "Worst", "Median" or "Best"
    case: str
    mean_dice: float  # over its structures
    rows: Sequence[StructureMetrics]  # by increasing Dice

    @property
    def error_structure(self) -> str | None:
        """The structure whose error selects the slices. Only the worst case has one."""
        return self.rows[0].structure if self.role == "Worst" else None


class ResultsSection:
    def __init__(self, summary: Summary, rows: Sequence[StructureMetrics], units: DisplayUnits) -> None:
        self.summary, self.units, self.row_count = summary, units, len(rows)
        self.table_rows = heapq.nsmallest(_MAX_TABLE_ROWS, rows, key=_get_sortable_dice)
        self._rows_by_structure: dict[str, dict[str, StructureMetrics]] = defaultdict(dict)
        self._rows_by_case: dict[str, list[StructureMetrics]] = defaultdict(list)
        for row in rows:
            if row.dice is not None:
                self._rows_by_structure[row.structure][row.case] = row
                self._rows_by_case[row.case].append(row)
        self.case_dice = {
            case: fmean(map(_get_sortable_dice, case_rows)) for case, case_rows in self._rows_by_case.items()
        }
        self.median_dice = median_low(self.case_dice.values()) if self.case_dice else None
        self.can_detect_outliers = len(self.case_dice) >= MIN_OUTLIER_DETECTION_CASES
        structure_rows = self._rows_by_structure.values()
        self.dice_outliers = sorted(
            (row for rows_by_case in structure_rows for row in _find_dice_outliers(rows_by_case)),
            key=lambda row: (_get_sortable_dice(row), row.case, row.structure),
        )
        self._distance_metrics = {
            row: metric for rows_by_case in structure_rows for row, metric in _find_distance_outliers(rows_by_case)
        }
        self.distance_outliers = sorted(
            self._distance_metrics, key=lambda row: (-(row.hd95_mm or 0), row.case, row.structure)
        )
        # Both rankings alternate, so that a truncated table has the worst rows of each.
        ranked_rows = chain.from_iterable(zip_longest(self.dice_outliers, self.distance_outliers))
        self.outliers: list[StructureMetrics] = list(dict.fromkeys(filter(None, ranked_rows)))
        self._outlier_cases: dict[str, list[str]] = defaultdict(list)
        for row in self.outliers:
            self._outlier_cases[row.structure].append(row.case)
        self.structures_by_dice = sorted(
            self._rows_by_structure, key=lambda name: summary.structures[name].get_mean("dice") or 0
        )
        self._median_volumes_ml = {
            name: median([row.reference_ml for row in rows_by_case.values() if row.reference_ml] or [0])
            for name, rows_by_case in self._rows_by_structure.items()
        }

    def select_examples(self) -> list[ExampleCase]:
        """Return the worst, median and best case. For an even count, the median is the lower middle case."""
        cases = sorted(self.case_dice, key=lambda case: (self.case_dice[case], case))
        roles = {(len(cases) - 1) // 2: "Median", len(cases) - 1: "Best", 0: "Worst"} if cases else {}
        return [
            ExampleCase(
                roles[rank], case, self.case_dice[case], sorted(self._rows_by_case[case], key=_get_sortable_dice)
            )
            for rank, case in enumerate(cases)
            if rank in roles
        ]

    def build_strip_plot(self, structure: str) -> StripPlot | None:
        rows = self._rows_by_structure.get(structure, {})
        values = {case: 100 * _get_sortable_dice(row) for case, row in rows.items()}
        return StripPlot.from_values(structure, values, self._outlier_cases[structure]) if values else None

    def build_volume_charts(self) -> list[Chart]:
        """Plot Dice versus volume for the structures with the lowest Dice, and HD95 too if there is only one."""
        names = [name for name in self._rows_by_structure if name in self.structures_by_dice[:_MAX_VOLUME_CHARTS]]
        charts = [self._build_scatter_chart(name, "dice", 100) for name in names]
        if len(names) == 1:
            charts.append(self._build_scatter_chart(names[0], "hd95_mm", 1))
        return [chart for chart in charts if chart.labeled_points]

    def describe_distance(self, row: StructureMetrics) -> str:
        """Name the metric that makes `row` one of `distance_outliers`, with its value."""
        metric = self._distance_metrics[row]
        label = "HD95" if metric == "hd95_mm" else "Hausdorff distance"
        return f"{label} {format_number(getattr(row, metric))} {self.units.length}"

    def describe_errors(self, row: StructureMetrics) -> list[str]:
        """Return clauses that explain an outlier, the main one first."""
        predicted_volume, reference_volume = map(self.units.format_volume, (row.predicted_ml, row.reference_ml))
        if row.outcome == "missing":
            return ["The prediction is missing"]
        if row.outcome == "empty":
            return [f"The prediction is empty, and the reference has {reference_volume}"]
        if row.outcome == "spurious":
            return [f"False positive of {predicted_volume}, and the reference is empty"]
        precision, recall = row.precision or 0, row.recall or 0
        if not recall:
            clauses = [f"The prediction ({predicted_volume}) does not overlap the reference ({reference_volume})"]
        elif max(precision, recall) > 1.3 * min(precision, recall):
            error_type = "Undersegmented" if precision > recall else "Oversegmented"
            clauses = [f"{error_type}: {predicted_volume} versus {reference_volume}"]
        elif row in self._distance_metrics:
            clauses = [f"Similar {self.units.volume_quantity}, with a recall of {100 * recall:.0f}%"]
        else:
            clauses = [f"Similar {self.units.volume_quantity}, but a recall of only {100 * recall:.0f}%"]
        if row in self._distance_metrics:
            clauses.append(self.describe_distance(row))
        if recall and row.false_lesions:
            clauses.append(format_count(row.false_lesions, "false positive component"))
        if recall and row.found_lesions < row.reference_lesions:
            clauses.append(f"{row.reference_lesions - row.found_lesions} of {row.reference_lesions} components missed")
        if row.reference_ml < (median_ml := self._median_volumes_ml[row.structure]) / 3:
            clauses.append(f"the reference is small (median {self.units.format_volume(median_ml)})")
        return clauses

    def _build_scatter_chart(self, structure: str, metric: str, scale: float) -> Chart:
        units, outlier_cases = self.units, set(self._outlier_cases[structure])
        rows = sorted(
            (row for row in self._rows_by_structure[structure].values() if row.reference_ml), key=_get_sortable_dice
        )
        points = [(row.reference_ml * units.per_ml, scale * getattr(row, metric)) for row in rows]
        x_axis = build_volume_axis([x for x, _ in points], units)
        y_axis = DICE_AXIS
        if metric != "dice":
            y_axis = ChartAxis.from_values([y for _, y in points], f"HD95 {units.length}", include_zero=True)
        labeled_points = [
            LabeledPoint(
                x,
                y,
                f"{row.case}: Dice {format_percent(row.dice)}%, HD95 {format_number(row.hd95_mm)} {units.length}, "
                f"{units.format_volume(row.reference_ml)}",
                row.case in outlier_cases,
            )
            for row, (x, y) in zip(rows[:_MAX_LABELED_POINTS], points, strict=False)
        ]
        series = ChartSeries("", 0, scatter=points[_MAX_LABELED_POINTS:])
        return Chart(structure, x_axis, y_axis, [series], labeled_points)


def build_volume_axis(volumes: Sequence[float], units: DisplayUnits) -> ChartAxis:
    return ChartAxis.from_values(volumes, f"Reference {units.volume_quantity}, {units.volume}", allow_logarithmic=True)


def _get_sortable_dice(row: StructureMetrics) -> float:
    """A true negative has no Dice, and sorts last."""
    return 2.0 if row.dice is None else row.dice


def _find_dice_outliers(rows: Mapping[str, StructureMetrics]) -> list[StructureMetrics]:
    dice_by_case = {case: _get_sortable_dice(row) for case, row in rows.items()}
    median_dice = median(dice_by_case.values())
    low_outliers = {case for case in find_tukey_outliers(dice_by_case, 1.5, 0.1) if dice_by_case[case] < median_dice}
    return [row for case, row in rows.items() if case in low_outliers or row.outcome in _FAILURE_OUTCOMES]


def _find_distance_outliers(rows: Mapping[str, StructureMetrics]) -> Iterator[tuple[StructureMetrics, str]]:
    """Yield (row, metric). The rule needs no minimum case count. The distance of an empty mask is not a measurement."""
    compared_rows = [row for row in rows.values() if row.outcome == "compared"]
    thresholds = {}
    for metric, margin in _DISTANCE_MARGINS_MM.items():
        median_distance = median([getattr(row, metric) or 0 for row in compared_rows] or [0])
        thresholds[metric] = max(_MIN_DISTANCE_RATIO * median_distance, median_distance + margin)
    thresholds["hd95_mm"] = min(thresholds["hd95_mm"], _LARGE_DISTANCE_MM)
    for row in compared_rows:
        if metrics := [metric for metric, threshold in thresholds.items() if (getattr(row, metric) or 0) > threshold]:
            yield row, metrics[0]


@dataclass(frozen=True)
class FoldOverview:
    configuration: str
    name: str
    step: int
    total_steps: int
    is_finished: bool
    is_stale: bool  # plan.json has changed since training started
    curve: Sequence[CurvePoint]
    summary: Summary | None


def build_training_charts(folds: Sequence[FoldOverview]) -> list[Chart]:
    """Plot one line per fold, in each chart for which any fold has values."""
    step_axis = ChartAxis("Step", 0, max(1, *(fold.total_steps for fold in folds)))
    loss_axis = ChartAxis.from_values([point.loss for fold in folds for point in fold.curve], "Loss", include_zero=True)
    definitions: list[tuple[str, ChartAxis, Callable[[CurvePoint], float | None]]] = [
        ("Training loss", loss_axis, lambda point: point.loss),
        ("Soft Dice on training patches", DICE_AXIS, _compute_soft_dice_percent),
        ("Validation Dice", DICE_AXIS, _compute_validation_dice_percent),
    ]
    charts = []
    for title, y_axis, get_value in definitions:
        series = [
            ChartSeries(fold.name, index, line)
            for index, fold in enumerate(folds)
            if (line := [(point.step, value) for point in fold.curve if (value := get_value(point)) is not None])
        ]
        if series:
            charts.append(Chart(title, step_axis, y_axis, series))
    return charts


def _compute_soft_dice_percent(point: CurvePoint) -> float | None:
    values = [value for value in point.dice if value is not None]
    return 100 * fmean(values) if values else None


def _compute_validation_dice_percent(point: CurvePoint) -> float | None:
    return None if point.validation_dice is None else 100 * point.validation_dice
