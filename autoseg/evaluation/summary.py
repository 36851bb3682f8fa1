"""Aggregation of per-case metrics into cases.csv and summary.json. docs/reference/metrics.md describes both."""

import csv
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, get_args

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.formatting import format_html_table, format_table, write_csv
from autoseg.core.records import FrozenModel
from autoseg.evaluation.dataframes import build_dataframe, flatten_intervals
from autoseg.evaluation.metrics import DISTANCE_METRICS, Outcome, StructureMetrics
from autoseg.evaluation.statistics import ConfidenceInterval, PatientBootstrap
from autoseg.schemas.versioning import VersionedSchema

if TYPE_CHECKING:
    import pandas as pd

CASES_FILE = "cases.csv"
SUMMARY_FILE = "summary.json"

# The false positive count has no natural worst value. It is capped at this value per case, which a miss also gets.
MAX_FALSE_POSITIVES = 10

_AVERAGED_METRICS = (
    "dice",
    *DISTANCE_METRICS,
    "surface_dice",
    "precision",
    "recall",
    "added_path_mm",
    "predicted_ml",
    "reference_ml",
)


class AggregateMetrics(FrozenModel):
    """The mean metrics of one structure or of all structures. The fields are keys of summary.json.

    Attributes:
        cases: The number of evaluated cases.
        outcomes: The number of rows of cases.csv per outcome.
        metrics: The mean and 95% CI by metric name; None if no case defines the metric.
    """

    cases: int
    outcomes: dict[str, int]
    metrics: dict[str, ConfidenceInterval | None]

    def get_mean(self, metric: str) -> float | None:
        interval = self.metrics.get(metric)
        return None if interval is None else interval.mean

    @property
    def miss_count(self) -> int:
        return self.outcomes["missing"] + self.outcomes["empty"]

    def to_cells(self) -> dict[str, float]:
        """Return the values of one row of a DataFrame, by column."""
        return {"cases": self.cases, "missed": self.miss_count, **flatten_intervals(self.metrics)}


class Summary(VersionedSchema):
    """The metrics of a set of cases, as stored in summary.json.

    Attributes:
        patients: The number of patients that the bootstrap resampled.
        tolerance_mm: The surface Dice tolerance in mm; None if nothing was evaluated.
        overall: The unweighted mean over structures.
        structures: The mean over cases, by structure name.
        caveat: Why the metrics are biased or incomplete; None if no such reason is known.
    """

    FORMAT: ClassVar[str] = "autoseg-summary"

    patients: int
    tolerance_mm: float | None
    overall: AggregateMetrics
    structures: dict[str, AggregateMetrics]
    caveat: str | None = None

    @property
    def mean_dice(self) -> float | None:
        """The mean over structures of the mean Dice over cases, in [0, 1]; None if no case defines it."""
        return self.overall.get_mean("dice")

    def table(self) -> str:
        """Format the main metrics as text.

        Returns:
            One row per structure and one for their mean, with Dice in percent and HD95 in mm, then the caveat if any.
        """
        return "\n".join(filter(None, [format_table(*self._build_table()), self.caveat]))

    def to_dataframe(self) -> pd.DataFrame:
        """Return every metric as a table. This requires pandas.

        Returns:
            One row per structure, indexed by its name. The columns are `cases`, `missed`, and each metric's mean with
            its CI, as in `dice`, `dice_low` and `dice_high`, in the units of summary.json. Undefined values are NaN.

        Raises:
            InputError: If pandas is not installed.
        """
        return build_dataframe(
            ["structure"],
            [{"structure": name, **aggregate.to_cells()} for name, aggregate in self.structures.items()],
        )

    def _repr_html_(self) -> str:
        return format_html_table(*self._build_table(), self.caveat)

    def _build_table(self) -> tuple[list[str], list[list[object]]]:
        columns = ["Structure", "Cases", "Missed", "Dice %", "95% CI", "HD95 mm", "Surface Dice %"]
        rows: list[list[object]] = []
        for name, aggregate in [*self.structures.items(), ("Mean", self.overall)]:
            dice, surface_dice = aggregate.metrics.get("dice"), aggregate.metrics.get("surface_dice")
            rows.append(
                [
                    name,
                    aggregate.cases,
                    aggregate.miss_count,
                    100 * dice.mean if dice else None,
                    f"{100 * dice.low:.1f} to {100 * dice.high:.1f}" if dice and self.patients > 1 else None,
                    aggregate.get_mean("hd95_mm"),
                    100 * surface_dice.mean if surface_dice else None,
                ]
            )
        return columns, rows


def summarize_metrics(rows: Sequence[StructureMetrics], patients: Mapping[str, str] | None = None) -> Summary:
    """Aggregate `rows`. `patients` maps case names to patients, whose cases are resampled together."""
    if not rows:
        return Summary(patients=0, tolerance_mm=None, overall=_build_aggregate([], {}), structures={})
    tolerances = {row.tolerance_mm for row in rows}
    if len(tolerances) > 1:
        raise InputError(
            f"The metrics mix surface Dice tolerances of {sorted(tolerances)} mm. Use one tolerance for all cases."
        )
    rows_by_structure: dict[str, list[StructureMetrics]] = {}
    for row in rows:
        rows_by_structure.setdefault(row.structure, []).append(row)
    structure_indices = {name: index for index, name in enumerate(rows_by_structure)}
    row_structures = np.array([structure_indices[row.structure] for row in rows])
    bootstrap = PatientBootstrap([row.case for row in rows], patients)
    overall_intervals, structure_intervals = {}, {}
    for metric, numerators, denominators in _iterate_ratio_terms(rows, row_structures):
        estimates = bootstrap.estimate_ratios(numerators, denominators, row_structures)
        structure_intervals[metric] = [ConfidenceInterval.from_estimates(column) for column in estimates.T]
        overall_intervals[metric] = ConfidenceInterval.from_macro_average(estimates)
    return Summary(
        patients=bootstrap.cluster_count,
        tolerance_mm=tolerances.pop(),
        overall=_build_aggregate(rows, overall_intervals),
        structures={
            name: _build_aggregate(
                rows_by_structure[name], {metric: intervals[index] for metric, intervals in structure_intervals.items()}
            )
            for name, index in structure_indices.items()
        },
    )


def write_evaluation(
    output_directory: Path,
    rows: Sequence[StructureMetrics],
    patients: Mapping[str, str] | None = None,
    caveat: str | None = None,
) -> Summary:
    """Write cases.csv, then summary.json, so that an existing summary always matches the table next to it."""
    summary = summarize_metrics(rows, patients).replace(caveat=caveat)
    (output_directory / SUMMARY_FILE).unlink(missing_ok=True)
    columns = list(StructureMetrics.model_fields)
    write_csv(output_directory / CASES_FILE, columns, map(attrgetter(*columns), rows))
    summary.save(output_directory / SUMMARY_FILE)
    return summary


def read_metrics_csv(directory: Path, known_names: Container[str]) -> list[StructureMetrics]:
    """Read cases.csv in `directory`.

    `known_names` holds the case and structure names. It distinguishes a name that starts with an apostrophe from one
    that `write_csv` escaped against formula injection.
    """
    path = directory / CASES_FILE

    def unescape_cell(column: str, text: str) -> str:
        return text[1:] if column in ("case", "structure") and text not in known_names and text[0] == "'" else text

    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            return [
                StructureMetrics.from_dict(
                    {column: unescape_cell(column, text) for column, text in row.items() if text}, path
                )
                for row in csv.DictReader(stream)
            ]
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as a table of metrics: {error}. Restore the file.") from error


def _build_aggregate(
    rows: Sequence[StructureMetrics], metrics: dict[str, ConfidenceInterval | None]
) -> AggregateMetrics:
    outcome_counts = Counter(row.outcome for row in rows)
    outcomes = {outcome: outcome_counts[outcome] for outcome in get_args(Outcome)}
    return AggregateMetrics(cases=len({row.case for row in rows}), outcomes=outcomes, metrics=metrics)


def _iterate_ratio_terms(
    rows: Sequence[StructureMetrics], row_structures: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each metric's name with the terms that every row contributes to its numerator and denominator."""
    names = (*_AVERAGED_METRICS, "reference_lesions", "found_lesions", "false_lesions")
    table = np.fromiter(map(attrgetter(*names), rows), np.dtype((float, len(names))), len(rows))
    columns = dict(zip(names, table.T, strict=True))
    is_missing, is_empty = (np.array([row.outcome == outcome for row in rows]) for outcome in ("missing", "empty"))
    ones = np.ones(len(rows))
    for name in DISTANCE_METRICS:
        # A true negative contributes no distance, so a missing prediction on a small grid must not lower the mean.
        columns[name][is_missing & (columns["reference_ml"] == 0)] = np.fmax.reduce(columns[name])
    for name in _AVERAGED_METRICS:
        yield name, columns[name], ones
    yield "lesion_sensitivity", columns["found_lesions"], columns["reference_lesions"]
    false_positives = np.minimum(columns["false_lesions"], MAX_FALSE_POSITIVES)
    yield "false_positives_per_case", np.where(is_missing | is_empty, MAX_FALSE_POSITIVES, false_positives), ones
    volumes = columns["predicted_ml"] + columns["reference_ml"]
    # A missing prediction could have contained any false positive volume.
    is_incomplete = np.isin(row_structures, row_structures[is_missing])
    yield "aggregated_dice", np.where(is_incomplete, 0, columns["dice"] * volumes), volumes
