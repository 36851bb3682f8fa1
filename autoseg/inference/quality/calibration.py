"""Expected Dice: a mask's confidence plus a correction fitted on validation cases. See docs/reference/review.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveFloat

from autoseg.core.records import FrozenModel

# The Dice of a validation mask, followed by its QualityFeatures.
CalibrationSample = tuple[float, PositiveFloat, float, float, float, float]

MIN_CALIBRATION_SAMPLES = 4
_MAX_CALIBRATION_SAMPLES = 100  # per structure and fold
# Ridge penalties, in cases. The pooled coefficients shrink toward zero, and each structure's toward the pooled ones.
_POOLED_PENALTY = 2.0
_STRUCTURE_PENALTY = 20.0
# Standardized features are clipped, so that the correction does not extrapolate. The confidence is not clipped.
_MAX_Z_SCORE = 3.0


class QualityFeatures(NamedTuple):
    """Properties of a predicted mask that correlate with its Dice."""

    volume_ml: float
    uncertainty: float  # 1 - the soft Dice between the probabilities of a single forward pass and its mask
    ensemble_disagreement: float  # the additional uncertainty from averaging forward passes or configurations
    disconnected_fraction: float  # of the mask's voxels, outside its largest connected component
    roughness: float  # log(surface area / surface area of a cube with the same volume)


class VolumeStatistics(FrozenModel):
    """The volume distribution of one structure in the training labels."""

    deciles_ml: tuple[PositiveFloat, ...] = Field(min_length=11, max_length=11)  # over the cases that contain it
    presence_fraction: float  # of the annotated cases
    touched_edges: tuple[str, ...] | None = (
        None  # the image faces that any label reaches; None if they were not measured
    )

    @classmethod
    def from_volumes(cls, volumes_ml: Sequence[float], touched_edges: Sequence[Sequence[str] | None] = (None,)) -> Self:
        """`volumes_ml` has 0 for each negative case, and at least one positive value.

        `touched_edges` has one entry per positive case.
        """
        positive_volumes_ml = [volume_ml for volume_ml in volumes_ml if volume_ml > 0]
        return cls(
            deciles_ml=_round_values(np.percentile(positive_volumes_ml, range(0, 101, 10))),
            presence_fraction=round(len(positive_volumes_ml) / len(volumes_ml), 4),
            touched_edges=_merge_edges(touched_edges),
        )

    @classmethod
    def from_folds(cls, folds: Sequence[VolumeStatistics]) -> Self:
        deciles_ml = np.array([fold.deciles_ml for fold in folds])
        return cls(
            deciles_ml=(deciles_ml.min(), *deciles_ml.mean(axis=0)[1:-1], deciles_ml.max()),
            presence_fraction=float(np.mean([fold.presence_fraction for fold in folds])),
            touched_edges=_merge_edges([fold.touched_edges for fold in folds]),
        )


@dataclass(frozen=True, eq=False)
class DiceCalibration:
    """The fitted regression of one structure."""

    volume_statistics: VolumeStatistics
    mean_dice: float
    intercept: float
    feature_mean: np.ndarray
    feature_std: np.ndarray
    coefficients: np.ndarray

    def estimate_dice(self, features: QualityFeatures) -> float:
        regressors = _build_design_matrix(np.array([features]), self.volume_statistics)[0]
        z_scores = ((regressors - self.feature_mean) / self.feature_std).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        estimate = 1 - features.uncertainty + self.intercept + z_scores @ self.coefficients
        # Confident folds that predict different masks cannot all be correct, so their agreement bounds the estimate.
        return float(np.clip(estimate, 0, 1 - features.ensemble_disagreement))


def create_calibration_samples(observations: Iterable[tuple[float, QualityFeatures]]) -> list[tuple[float, ...]]:
    """Sort `(dice, features)` pairs by Dice, so that their order identifies no case, and subsample them evenly."""
    samples = sorted(_round_values((dice, *features)) for dice, features in observations)
    sample_count = min(len(samples), _MAX_CALIBRATION_SAMPLES)
    return [samples[int((index + 0.5) * len(samples) / sample_count)] for index in range(sample_count)]


def fit_calibrations(
    samples: Mapping[str, Sequence[CalibrationSample]], volume_statistics: Mapping[str, VolumeStatistics]
) -> dict[str, DiceCalibration]:
    """Fit a ridge regression for each structure with enough samples, with the pooled fit as its prior."""
    tables = {
        name: np.array(rows)
        for name, rows in samples.items()
        if len(rows) >= MIN_CALIBRATION_SAMPLES and name in volume_statistics
    }
    if not tables:
        return {}
    features = {name: _build_design_matrix(table[:, 1:], volume_statistics[name]) for name, table in tables.items()}
    residuals = {name: table[:, 0] - (1 - features[name][:, 0]) for name, table in tables.items()}
    centered_features = {name: values - values.mean(axis=0) for name, values in features.items()}
    feature_std = np.concatenate(list(centered_features.values())).std(axis=0) + 1e-3
    z_scores = {
        name: (values / feature_std).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE) for name, values in centered_features.items()
    }
    targets = {name: values - values.mean() for name, values in residuals.items()}

    def solve_ridge(names: Iterable[str], penalty: float, prior: np.ndarray) -> np.ndarray:
        x, y = (np.concatenate([arrays[name] for name in names]) for arrays in (z_scores, targets))
        return np.linalg.solve(x.T @ x + penalty * np.eye(len(feature_std)), x.T @ y + penalty * prior)

    pooled_coefficients = solve_ridge(tables, _POOLED_PENALTY, np.zeros(len(feature_std)))
    return {
        name: DiceCalibration(
            volume_statistics=volume_statistics[name],
            mean_dice=float(table[:, 0].mean()),
            intercept=float(residuals[name].mean()),
            feature_mean=features[name].mean(axis=0),
            feature_std=feature_std,
            coefficients=solve_ridge([name], _STRUCTURE_PENALTY, pooled_coefficients),
        )
        for name, table in tables.items()
    }


def _build_design_matrix(features: np.ndarray, volume_statistics: VolumeStatistics) -> np.ndarray:
    """`features` has one row of QualityFeatures per mask."""
    volume_ml, uncertainty, _, disconnected_fraction, roughness = features.T
    deciles_ml = np.array(volume_statistics.deciles_ml[1:-1])
    # The highest Dice that a mask of this volume can reach against a training label.
    max_dice = (2 * np.minimum(volume_ml[:, None], deciles_ml) / (volume_ml[:, None] + deciles_ml)).mean(axis=1)
    return np.stack([uncertainty, disconnected_fraction, roughness, np.log(volume_ml), max_dice], axis=1)


def _merge_edges(edge_lists: Sequence[Sequence[str] | None]) -> list[str] | None:
    return None if None in edge_lists else sorted({edge for edges in edge_lists for edge in edges or ()})


def _round_values(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in values)
