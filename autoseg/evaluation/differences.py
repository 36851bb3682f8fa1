"""Paired differences between two sets of metrics, with 95% CIs, and their text tables."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.formatting import format_html_table, format_table, write_csv
from autoseg.core.records import FrozenModel
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.evaluation.statistics import ConfidenceInterval, PatientBootstrap

DIFFERENCES_FILE = "differences.csv"


class MetricDisplay(NamedTuple):
    heading: str
    scale: int  # from the stored value to the displayed value


# By column of cases.csv.
COMPARED_METRICS = {
    "dice": MetricDisplay("Dice %", 100),
    "hd95_mm": MetricDisplay("HD95 mm", 1),
    "mean_surface_distance_mm": MetricDisplay("Mean surface distance mm", 1),
}


class PairedDifference(FrozenModel):
    """The mean per-case difference of `first` minus `second`. An interval is None if no case defines it.

    Attributes:
        first: The name of the minuend.
        second: The name of the subtrahend, which is the baseline.
        overall: By metric: the mean over structures.
        structures: By structure and metric: the mean over cases.
    """

    first: str
    second: str
    overall: dict[str, ConfidenceInterval | None]
    structures: dict[str, dict[str, ConfidenceInterval | None]]

    def table(self) -> str:
        """Format one row per structure and one for their mean, with Dice in percentage points and distances in mm."""
        return format_table(*self._build_table())

    def _repr_html_(self) -> str:
        return format_html_table(*self._build_table(), f"{self.first} minus {self.second}")

    def _build_table(self) -> tuple[list[str], list[list[str | None]]]:
        rows = [
            [name, *format_interval_cells(intervals, sign="+")]
            for name, intervals in [*self.structures.items(), ("Mean", self.overall)]
        ]
        return ["Structure", *(display.heading for display in COMPARED_METRICS.values())], rows


def compute_paired_differences(
    first_rows: Sequence[StructureMetrics],
    second_rows: Sequence[StructureMetrics],
    patients: Mapping[str, str] | None,
    names: tuple[str, str],
) -> PairedDifference:
    """Subtract `second_rows` from `first_rows`, over the (case, structure) pairs that both have.

    Args:
        first_rows: The metrics of the minuend, in any order.
        second_rows: The metrics of the baseline, against the same references.
        patients: The patient of each case. A patient's cases are resampled together.
        names: The names of the first and the second set.

    Raises:
        InputError: If the two have no (case, structure) pair in common.
    """
    second_by_key = {(row.case, row.structure): row for row in second_rows}
    rows = [row for row in first_rows if (row.case, row.structure) in second_by_key]
    if not rows:
        raise InputError(f"{names[0]} and {names[1]} have no structure of any case in common, so cannot be compared.")
    baseline_rows = [second_by_key[row.case, row.structure] for row in rows]
    structure_indices = {name: index for index, name in enumerate(dict.fromkeys(row.structure for row in rows))}
    row_structures = np.array([structure_indices[row.structure] for row in rows])
    bootstrap = PatientBootstrap([row.case for row in rows], patients)
    estimates = {
        metric: bootstrap.estimate_ratios(
            _subtract_rows(rows, baseline_rows, metric), np.ones(len(rows)), row_structures
        )
        for metric in COMPARED_METRICS
    }
    return PairedDifference(
        first=names[0],
        second=names[1],
        overall={metric: ConfidenceInterval.from_macro_average(values) for metric, values in estimates.items()},
        structures={
            name: {metric: ConfidenceInterval.from_estimates(values[:, index]) for metric, values in estimates.items()}
            for name, index in structure_indices.items()
        },
    )


def compute_pairwise_differences(
    rows_by_candidate: Mapping[str, Sequence[StructureMetrics]], patients: Mapping[str, str] | None
) -> list[PairedDifference]:
    """Subtract each candidate from each later one."""
    names = list(rows_by_candidate)
    return [
        compute_paired_differences(rows_by_candidate[first], rows_by_candidate[second], patients, (first, second))
        for index, second in enumerate(names)
        for first in names[index + 1 :]
    ]


def write_differences_csv(output_directory: Path, differences: Iterable[PairedDifference]) -> None:
    """An empty `structure` cell denotes the mean over structures."""
    write_csv(
        output_directory / DIFFERENCES_FILE,
        ["first", "second", "structure", "metric", "mean", "low", "high"],
        (
            [difference.first, difference.second, structure, metric, *get_interval_values(intervals[metric])]
            for difference in differences
            for structure, intervals in [(None, difference.overall), *difference.structures.items()]
            for metric in COMPARED_METRICS
        ),
    )


def get_interval_values(interval: ConfidenceInterval | None) -> list[float | None]:
    return [interval.mean, interval.low, interval.high] if interval else [None] * 3


def format_interval_cells(intervals: Mapping[str, ConfidenceInterval | None], sign: str = "") -> list[str | None]:
    """Return "mean (low to high)" for each of `COMPARED_METRICS`. `sign` is the format specification's sign option."""

    def format_cell(interval: ConfidenceInterval, scale: int) -> str:
        mean, low, high = (f"{scale * value:{sign}z.1f}" for value in (interval.mean, interval.low, interval.high))
        return f"{mean} ({low} to {high})"

    return [
        format_cell(interval, display.scale) if (interval := intervals.get(metric)) else None
        for metric, display in COMPARED_METRICS.items()
    ]


def _subtract_rows(first: Sequence[StructureMetrics], second: Sequence[StructureMetrics], metric: str) -> np.ndarray:
    """A true negative of only one candidate gets the best value; otherwise false positives would have no penalty."""
    values = np.array([[getattr(row, metric) for row in rows] for rows in (first, second)], dtype=float)
    imputed_values = np.nan_to_num(values, nan=1.0 if metric == "dice" else 0.0)
    return np.where(np.isnan(values).all(axis=0), np.nan, imputed_values[0] - imputed_values[1])
