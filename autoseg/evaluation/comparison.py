"""The statistics and files of `autoseg compare`. The fields of these schemas are the keys of comparison.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from autoseg.core.formatting import write_csv
from autoseg.core.records import FrozenModel
from autoseg.evaluation.differences import (
    COMPARED_METRICS,
    PairedDifference,
    get_interval_values,
    write_differences_csv,
)
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.evaluation.statistics import ConfidenceInterval, PatientBootstrap, compute_correlation
from autoseg.evaluation.summary import Summary
from autoseg.schemas.versioning import VersionedSchema


class VolumeTertile(FrozenModel):
    """A third of the cases, ordered by the structure's reference volume."""

    smallest_ml: float
    largest_ml: float
    cases: int
    means: dict[str, float]  # by metric


class VolumeDependence(FrozenModel):
    """One structure's metrics versus its reference volume. A correlation is None if either variable is constant."""

    pearson: dict[str, ConfidenceInterval | None]  # by metric
    spearman: dict[str, ConfidenceInterval | None]
    thirds: tuple[VolumeTertile, ...]


class ComparisonCandidate(FrozenModel):
    """A channel subset, or an ensemble of several."""

    name: str
    channels: tuple[str, ...]
    average_of: tuple[str, ...] = ()  # the names of the ensembled candidates
    configurations: tuple[str, ...]  # as `TaskDirectory.get_fold` takes them
    summary: Summary
    against_volume: dict[str, VolumeDependence]  # by structure


class ChannelComparison(VersionedSchema):
    """The candidates of `autoseg compare`, all evaluated on the same cases."""

    FORMAT = "autoseg-comparison"

    reference: str  # the channel on whose grid all candidates are evaluated
    candidates: tuple[ComparisonCandidate, ...]  # the first has the most channels and is the baseline
    differences: tuple[PairedDifference, ...]  # of each candidate from each preceding one
    task_key: str  # the content hash of the task's data, configurations and folds
    models: dict[str, str]  # digests by configuration and fold

    @property
    def averages(self) -> list[ComparisonCandidate]:
        return [candidate for candidate in self.candidates if candidate.average_of]


def compute_volume_dependence(
    rows: Sequence[StructureMetrics], patients: Mapping[str, str]
) -> dict[str, VolumeDependence]:
    """Return the dependence by structure, over the cases whose reference contains the structure."""
    rows_by_structure: dict[str, list[StructureMetrics]] = {}
    for row in rows:
        if row.reference_ml:
            rows_by_structure.setdefault(row.structure, []).append(row)
    return {
        name: _compute_structure_dependence(structure_rows, patients)
        for name, structure_rows in rows_by_structure.items()
    }


def _compute_structure_dependence(rows: Sequence[StructureMetrics], patients: Mapping[str, str]) -> VolumeDependence:
    from scipy.stats import rankdata

    volumes = np.array([row.reference_ml for row in rows])
    columns = {metric: np.array([getattr(row, metric) for row in rows]) for metric in COMPARED_METRICS}
    bootstrap = PatientBootstrap([row.case for row in rows], patients)
    return VolumeDependence(
        pearson={metric: compute_correlation(volumes, values, bootstrap) for metric, values in columns.items()},
        spearman={
            metric: compute_correlation(rankdata(volumes), rankdata(values), bootstrap)
            for metric, values in columns.items()
        },
        thirds=[
            VolumeTertile(
                smallest_ml=volumes[indices].min(),
                largest_ml=volumes[indices].max(),
                cases=len(indices),
                means={metric: values[indices].mean() for metric, values in columns.items()},
            )
            for indices in np.array_split(np.argsort(volumes, kind="stable"), min(3, len(rows)))
        ],
    )


def write_comparison_tables(
    output_directory: Path, comparison: ChannelComparison, rows_by_candidate: Mapping[str, Sequence[StructureMetrics]]
) -> None:
    """Write four CSV files. An empty `structure` cell denotes the mean over structures."""
    write_csv(
        output_directory / "scores.csv",
        ["candidate", "structure", "metric", "mean", "low", "high"],
        (
            [candidate.name, structure, metric, *get_interval_values(aggregate.metrics.get(metric))]
            for candidate in comparison.candidates
            for structure, aggregate in [(None, candidate.summary.overall), *candidate.summary.structures.items()]
            for metric in COMPARED_METRICS
        ),
    )
    write_differences_csv(output_directory, comparison.differences)
    write_csv(
        output_directory / "correlations.csv",
        ["candidate", "structure", "metric", "method", "correlation", "low", "high"],
        (
            [candidate.name, structure, metric, method, *get_interval_values(getattr(dependence, method)[metric])]
            for candidate in comparison.candidates
            for structure, dependence in candidate.against_volume.items()
            for metric in COMPARED_METRICS
            for method in ("pearson", "spearman")
        ),
    )
    columns = ["case", "structure", "reference_ml", *COMPARED_METRICS]
    write_csv(
        output_directory / "by_volume.csv",
        ["candidate", *columns],
        (
            [name, *(getattr(row, column) for column in columns)]
            for name, rows in rows_by_candidate.items()
            for row in sorted(rows, key=lambda row: (row.structure, row.reference_ml))
        ),
    )
