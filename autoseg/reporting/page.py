"""The report: one self-contained HTML file."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from autoseg import __version__
from autoseg.core.errors import InputError, format_name_list
from autoseg.core.files import write_text
from autoseg.core.formatting import MISSING_VALUE, format_count, format_duration
from autoseg.evaluation.differences import MetricDisplay
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.evaluation.prediction_comparison import PredictionComparison
from autoseg.evaluation.statistics import MIN_BOOTSTRAP_PATIENTS
from autoseg.evaluation.summary import Summary
from autoseg.reporting.formatting import format_percent
from autoseg.reporting.rendering import render_page
from autoseg.reporting.sections.comparison import ComparisonSection
from autoseg.reporting.sections.data import DataSection
from autoseg.reporting.sections.results import ExampleCase, FoldOverview, ResultsSection, build_training_charts
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import Selection
from autoseg.visualization.chart_data import DICE_AXIS

logger = logging.getLogger(__name__)

REPORT_FILE = "report.html"
REPORT_SIGNATURE = b'<meta name="generator" content="autoseg">'

_DATE_PATTERN = re.compile(rb"<time>[^<]*</time>")
_LOW_DICE_THRESHOLD = 0.5
_MAX_CASE_FINDINGS = 3
_MAX_STRIP_PLOTS = 120  # of structure volumes; each is a matplotlib figure, which `plan` waits for


@dataclass
class ReportPage:
    """The template context. A section whose field is empty is omitted."""

    title: str
    plan: Plan | None = None
    data: DataSection | None = None
    folds: Sequence[FoldOverview] = ()
    pooled_summaries: dict[str, Summary] = field(default_factory=dict)  # of the finished folds, by configuration
    selection: Selection | None = None
    comparison: ComparisonSection | None = None
    results: ResultsSection | None = None
    results_description: str = ""  # the source of the evaluated predictions
    overlays: dict[str, bytes] = field(default_factory=dict)  # JPEG images by case
    missing_overlays_reason: str = ""
    warnings: list[str] = field(default_factory=list)
    predictions: PredictionComparison | None = None
    prediction_metrics: dict[str, MetricDisplay] = field(default_factory=dict)  # the columns of `predictions`
    model_descriptions: Sequence[str] = ()  # with name, version and hash
    created: datetime = field(default_factory=lambda: datetime.now().astimezone())

    def add_overlays(self, render_overlay: Callable[[ExampleCase], bytes]) -> None:
        """Render the example cases. If a case raises `InputError`, only its overlay is omitted."""
        failed_cases = []
        for example in self.results.select_examples() if self.results else ():
            try:
                self.overlays[example.case] = render_overlay(example)
            except InputError as error:
                logger.warning("The report omits an overlay. %s", error)
                failed_cases.append(example.case)
        if failed_cases:
            self.missing_overlays_reason = (
                f"No overlay for {format_name_list(failed_cases)}, whose files have changed or are missing."
            )
            self.warnings.append(self.missing_overlays_reason)

    def iterate_findings(self) -> Iterator[tuple[str, str]]:
        """Yield (HTML anchor, message) for each finding that needs review, by decreasing severity."""
        yield from (("", warning) for warning in self.warnings)
        if self.plan and self.plan.leaked_cases:
            cases = format_name_list(self.plan.leaked_cases)
            yield "plan", f"Data leakage: the initial weights were trained on {cases}, so validation leaves them out"
        for channel, case_names in self.plan.unregistered_cases.items() if self.plan else ():
            yield "plan", f"{channel} could not be registered in {format_name_list(case_names)}"
        if stale_folds := [f"{fold.configuration} {fold.name}" for fold in self.folds if fold.is_stale]:
            yield (
                "training",
                f"Excluded from the results, because plan.json has changed: {format_name_list(stale_folds)}",
            )
        if self.comparison and self.comparison.is_stale:
            yield "comparison", "The channel comparison is stale"
        if self.results:
            yield from _iterate_result_findings(self.results)
        if self.data:
            for case, reasons in itertools.islice(self.data.outlier_reasons.items(), _MAX_CASE_FINDINGS):
                yield "data-outliers", f"{case}: {reasons[0]}"

    def render_html(self) -> str:
        context = vars(self) | {
            "DICE_AXIS": DICE_AXIS,
            "MAX_STRIP_PLOTS": _MAX_STRIP_PLOTS,
            "MIN_BOOTSTRAP_PATIENTS": MIN_BOOTSTRAP_PATIENTS,
            "MISSING_VALUE": MISSING_VALUE,
            "VERSION": __version__,
            "build_training_charts": build_training_charts,
            "findings": list(self.iterate_findings()),
        }
        filters: list[Callable[..., str]] = [format_count, format_duration, format_name_list, format_percent]
        return render_page("autoseg.reporting", "page.html", context, filters, script_name="page.js")

    def write_html(self, path: Path) -> bool:
        """Write the page unless `path` differs from it only in its date. Return whether the file changed."""
        html = self.render_html().encode(errors="replace").decode()  # a directory name need not be valid Unicode
        if path.exists() and _DATE_PATTERN.sub(b"", path.read_bytes()) == _DATE_PATTERN.sub(b"", html.encode()):
            return False
        try:
            write_text(path, html)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}. Choose another path with -o.") from error
        return True


def check_report_overwrite(path: Path) -> None:
    """Raise `InputError` if `path` is a non-empty file that autoseg did not generate."""
    if path.is_file():
        with path.open("rb") as file:
            header = file.read(1024)
        if header and REPORT_SIGNATURE not in header:
            raise InputError(f"{path} exists and is not an autoseg report. Move it, or choose another path with -o.")


def _iterate_result_findings(results: ResultsSection) -> Iterator[tuple[str, str]]:
    if miss_count := results.summary.overall.miss_count:
        yield "metric-outliers", f"{format_count(miss_count, 'structure')} missed entirely"
    mean_dice = {name: results.summary.structures[name].get_mean("dice") or 0 for name in results.structures_by_dice}
    if labels := [
        f"{name} ({format_percent(dice)}%)" for name, dice in mean_dice.items() if dice < _LOW_DICE_THRESHOLD
    ]:
        yield "structures", f"Mean Dice is below {_LOW_DICE_THRESHOLD:.0%} for {format_name_list(labels)}"
    if labels := [
        f"{row.case} ({row.structure}, {results.describe_distance(row)})" for row in results.distance_outliers
    ]:
        yield "metric-outliers", f"Large surface distance in {format_name_list(labels)}"
    worst_rows: dict[str, StructureMetrics] = {}
    for row in results.dice_outliers:
        worst_rows.setdefault(row.case, row)
    for case, row in itertools.islice(worst_rows.items(), _MAX_CASE_FINDINGS):
        main_error = results.describe_errors(row)[0]
        yield "metric-outliers", f"{case}: {row.structure} has Dice {format_percent(row.dice)}%. {main_error}"
