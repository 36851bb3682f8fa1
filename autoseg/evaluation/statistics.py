"""Means, paired differences and correlations with 95% CIs from a seeded, patient-level bootstrap."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.records import FrozenModel

# With fewer patients, a percentile bootstrap interval covers the true mean much less often than 95% of the time.
MIN_BOOTSTRAP_PATIENTS = 10

_RESAMPLE_COUNT = 2000
_SEED = 0
_MIN_CORRELATION_CASES = 3


class ConfidenceInterval(FrozenModel):
    """A point estimate with its 95% percentile bootstrap interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_estimates(cls, estimates: np.ndarray) -> ConfidenceInterval | None:
        """Take one column of `PatientBootstrap.estimate_ratios`. Return None if the statistic is undefined."""
        if np.isnan(estimates[0]):
            return None
        resampled = estimates[1:]
        low, high = np.percentile(resampled[~np.isnan(resampled)], [2.5, 97.5])
        return cls(mean=estimates[0], low=low, high=high)

    @classmethod
    def from_macro_average(cls, estimates: np.ndarray) -> ConfidenceInterval | None:
        """Take all columns of `PatientBootstrap.estimate_ratios`, and average the groups that define the statistic."""
        return cls.from_estimates(np.ma.masked_invalid(estimates).mean(axis=1).filled(np.nan))


class PatientBootstrap:
    """A cluster bootstrap of table rows by patient. A case without a patient is a cluster by itself."""

    def __init__(self, row_cases: Sequence[str], patients: Mapping[str, str] | None) -> None:
        patients = patients or {}
        clusters = {case: (case in patients, patients.get(case, case)) for case in set(row_cases)}
        cluster_indices = {cluster: index for index, cluster in enumerate(sorted(set(clusters.values())))}
        self.cluster_count = len(cluster_indices)
        self._row_clusters = np.array([cluster_indices[clusters[case]] for case in row_cases], dtype=int)
        rng = np.random.default_rng(_SEED)
        self._weights = np.ones((1 + _RESAMPLE_COUNT, self.cluster_count))
        for weights in self._weights[1:]:
            sample = rng.integers(self.cluster_count, size=self.cluster_count)
            weights[:] = np.bincount(sample, minlength=self.cluster_count)

    def estimate_ratios(self, numerators: np.ndarray, denominators: np.ndarray, row_groups: np.ndarray) -> np.ndarray:
        """Return sum(numerators) / sum(denominators) with shape (1 + resamples, groups). Row 0 is the point estimate.

        Rows whose numerator is NaN are excluded. A group whose denominators sum to 0 is NaN.
        """
        is_defined = ~np.isnan(numerators)
        group_count = int(row_groups.max()) + 1
        bin_count = self.cluster_count * group_count
        bins = (self._row_clusters * group_count + row_groups)[is_defined]
        numerator_sums, denominator_sums = (
            self._weights @ np.bincount(bins, values[is_defined], bin_count).reshape(-1, group_count)
            for values in (numerators, denominators)
        )
        return numerator_sums / np.where(denominator_sums > 0, denominator_sums, np.nan)

    def estimate_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean over all rows with shape (1 + resamples,)."""
        return self.estimate_ratios(values, np.ones(len(values)), np.zeros(len(values), int))[:, 0]


def compute_paired_difference(
    first: Mapping[str, float], second: Mapping[str, float], patients: Mapping[str, str] | None = None
) -> ConfidenceInterval:
    """Return the mean of `first` minus `second` over their common cases."""
    cases = sorted(first.keys() & second.keys())
    differences = np.array([first[case] - second[case] for case in cases])
    if np.isnan(differences).all():
        raise InputError("The two results have no evaluated case in common. Evaluate both on the same cases.")
    estimates = PatientBootstrap(cases, patients).estimate_mean(differences)
    return cast(ConfidenceInterval, ConfidenceInterval.from_estimates(estimates))


def compute_correlation(x: np.ndarray, y: np.ndarray, bootstrap: PatientBootstrap) -> ConfidenceInterval | None:
    """Return Pearson's correlation coefficient, or None if there are too few rows or a variable is constant."""
    if len(x) < _MIN_CORRELATION_CASES or np.allclose(x, x[0]) or np.allclose(y, y[0]):
        return None
    x, y = ((values - values.mean()) / values.std() for values in (x, y))
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = map(bootstrap.estimate_mean, (x, y, x * x, y * y, x * y))
    variance_product = (mean_xx - mean_x**2) * (mean_yy - mean_y**2)
    # The variance is 0 in a resample that contains only one patient.
    denominator = np.sqrt(np.where(variance_product > 1e-12, variance_product, np.nan))
    return ConfidenceInterval.from_estimates(((mean_xy - mean_x * mean_y) / denominator).clip(-1, 1))
