"""The channel comparison, as a section of the report and as text for the terminal."""

from collections.abc import Mapping, Sequence
from statistics import median

from autoseg.core.formatting import format_count, format_number, format_table
from autoseg.evaluation.comparison import ChannelComparison, VolumeTertile
from autoseg.evaluation.differences import COMPARED_METRICS, MetricDisplay, format_interval_cells
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.reporting.formatting import DisplayUnits
from autoseg.reporting.sections.results import build_volume_axis
from autoseg.visualization.chart_data import DICE_AXIS, Chart, ChartAxis, ChartSeries

_MAX_STRUCTURES = 6
_MAX_SCATTER_POINTS = 2000


class ComparisonSection:
    def __init__(
        self,
        comparison: ChannelComparison,
        rows_by_candidate: Mapping[str, Sequence[StructureMetrics]],
        units: DisplayUnits,
        is_stale: bool,
    ) -> None:
        self.result, self.is_stale = comparison, is_stale
        self._rows_by_candidate, self._units = rows_by_candidate, units
        self.metrics = get_metric_displays(units)
        self.baseline = comparison.candidates[0]
        self.differences = [
            difference for difference in comparison.differences if difference.second == self.baseline.name
        ]
        self.structure_names = list(self.baseline.against_volume)[:_MAX_STRUCTURES]

    def build_difference_axis(self, metric: str) -> ChartAxis:
        heading, scale = self.metrics[metric]
        intervals = [interval for difference in self.differences if (interval := difference.overall.get(metric))]
        bounds = [scale * bound for interval in intervals for bound in (interval.low, interval.high)]
        return ChartAxis.from_values([0, *bounds], heading)

    def build_volume_charts(self, structure: str) -> list[Chart]:
        """Plot each metric with one point per case and candidate, and a line through the volume tertiles' means."""
        rows_by_candidate = {
            name: [row for row in rows if row.structure == structure and row.reference_ml]
            for name, rows in self._rows_by_candidate.items()
        }
        all_rows = [row for rows in rows_by_candidate.values() for row in rows]
        per_ml, stride = self._units.per_ml, len(all_rows) // _MAX_SCATTER_POINTS + 1
        x_axis = build_volume_axis([row.reference_ml * per_ml for row in all_rows], self._units)
        charts = []
        for metric, (heading, scale) in self.metrics.items():
            y_axis = DICE_AXIS
            if metric != "dice":
                values = [getattr(row, metric) for row in all_rows]
                y_axis = ChartAxis.from_values(values, heading, include_zero=True, allow_logarithmic=True)
            series = []
            for index, candidate in enumerate(self.result.candidates):
                rows = rows_by_candidate[candidate.name]
                line = [
                    (_compute_median_volume_ml(rows, tertile) * per_ml, scale * tertile.means[metric])
                    for tertile in candidate.against_volume[structure].thirds
                ]
                scatter = [(row.reference_ml * per_ml, scale * getattr(row, metric)) for row in rows[::stride]]
                series.append(ChartSeries(candidate.name, index, line, scatter))
            charts.append(Chart(structure, x_axis, y_axis, series))
        return charts


def format_comparison(comparison: ChannelComparison, units: DisplayUnits) -> str:
    """Format the means, the paired differences from the baseline, and the volume dependence as text tables."""
    baseline = comparison.candidates[0]
    headings = [display.heading for display in get_metric_displays(units).values()]
    mean_rows = [
        [
            candidate.name,
            *format_interval_cells(candidate.summary.overall.metrics),
            candidate.summary.overall.miss_count,
        ]
        for candidate in comparison.candidates
    ]
    difference_rows = [
        [difference.first, *format_interval_cells(difference.overall, sign="+")]
        for difference in comparison.differences
        if difference.second == baseline.name
    ]
    averaging_note = " (means over structures)" if len(baseline.summary.structures) > 1 else ""
    case_count = format_count(baseline.summary.overall.cases, "case")
    paragraphs = [
        f"Out of fold, on {case_count} and the grid of {comparison.reference}, "
        f"with 95% CIs{averaging_note}:\n{format_table(['Channels', *headings, 'Missed'], mean_rows)}",
        "\n".join(
            f"{average.name} is the ensemble of {', '.join(average.average_of)}." for average in comparison.averages
        ),
        *dict.fromkeys(candidate.summary.caveat for candidate in comparison.candidates),
    ]
    if difference_rows:
        table = format_table(["Channels", *headings], difference_rows)
        paragraphs.append(f"Paired difference from {baseline.name}:\n{table}")
    paragraphs += [_format_volume_dependence(comparison, structure, units) for structure in baseline.against_volume]
    return "\n\n".join(filter(None, paragraphs))


def _format_volume_dependence(comparison: ChannelComparison, structure: str, units: DisplayUnits) -> str:
    dependences = {candidate.name: candidate.against_volume[structure] for candidate in comparison.candidates}
    tertile_headings = [
        f"{format_number(tertile.smallest_ml * units.per_ml)}-{units.format_volume(tertile.largest_ml)}"
        for tertile in next(iter(dependences.values())).thirds
    ]
    rows = [
        [
            name,
            heading,
            *(scale * tertile.means[metric] for tertile in dependence.thirds),
            *(interval and interval.mean for interval in (dependence.pearson[metric], dependence.spearman[metric])),
        ]
        for metric, (heading, scale) in get_metric_displays(units).items()
        for name, dependence in dependences.items()
    ]
    table = format_table(["Channels", "Metric", *tertile_headings, "Pearson", "Spearman"], rows)
    return f"By {units.volume_quantity} tertile of {structure!r}:\n{table}"


def get_metric_displays(units: DisplayUnits) -> dict[str, MetricDisplay]:
    return {
        metric: MetricDisplay(heading.replace("mm", units.length), scale)
        for metric, (heading, scale) in COMPARED_METRICS.items()
    }


def _compute_median_volume_ml(rows: Sequence[StructureMetrics], tertile: VolumeTertile) -> float:
    volumes = [row.reference_ml for row in rows if tertile.smallest_ml <= row.reference_ml <= tertile.largest_ml]
    return median(volumes or [tertile.smallest_ml])
