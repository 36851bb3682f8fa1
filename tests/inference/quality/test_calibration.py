import numpy as np
import pytest

from autoseg.inference.quality.calibration import (
    QualityFeatures,
    VolumeStatistics,
    create_calibration_samples,
    fit_calibrations,
)

VOLUME_STATISTICS = VolumeStatistics.from_volumes(np.linspace(20, 30, 50).tolist())


def generate_observations(count, seed, disconnected_slope=0.5):
    """Dice decreases twice as fast as confidence, and with the disconnected fraction."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        features = QualityFeatures(
            rng.uniform(20, 30), rng.uniform(0.02, 0.12), 0, rng.uniform(0, 0.2), rng.normal(0, 0.1)
        )
        dice = 0.95 - 2 * features.uncertainty - disconnected_slope * features.disconnected_fraction
        yield dice + rng.normal(0, 0.005), features


def fit_observations(**observations):
    samples = {name: create_calibration_samples(pairs) for name, pairs in observations.items()}
    return fit_calibrations(samples, dict.fromkeys(samples, VOLUME_STATISTICS))


@pytest.fixture(scope="module")
def calibrations():
    return fit_observations(
        a=generate_observations(100, 0),
        b=generate_observations(100, 1),
        rare=generate_observations(4, 2),
        too_rare=generate_observations(3, 3),
    )


@pytest.mark.parametrize("name", ["a", "rare"])
def test_calibration_generalizes_for_common_and_rare_structures(calibrations, name):
    errors = [calibrations[name].estimate_dice(features) - dice for dice, features in generate_observations(50, 9)]
    assert np.abs(errors).mean() < 0.01


def test_structure_with_too_few_samples_is_not_calibrated(calibrations):
    assert "too_rare" not in calibrations


def test_coefficients_differ_between_structures():
    calibrations = fit_observations(a=generate_observations(100, 0, 1.0), b=generate_observations(100, 1, 0.0))
    connected, disconnected = QualityFeatures(25, 0.05, 0, 0, 0), QualityFeatures(25, 0.05, 0, 0.2, 0)
    dice_decrease = {
        name: calibration.estimate_dice(connected) - calibration.estimate_dice(disconnected)
        for name, calibration in calibrations.items()
    }
    assert dice_decrease["a"] > 0.16
    assert dice_decrease["b"] < 0.04


@pytest.mark.parametrize("roughness", [-1000, 1000])
def test_outlier_feature_does_not_offset_low_confidence(calibrations, roughness):
    assert calibrations["a"].estimate_dice(QualityFeatures(1e6, 0.6, 0, 0, roughness)) < 0.4


def test_ensemble_disagreement_bounds_expected_dice(calibrations):
    assert calibrations["a"].estimate_dice(QualityFeatures(25, 0.03, 0.02, 0, 0)) == pytest.approx(0.89, abs=0.02)
    assert calibrations["a"].estimate_dice(QualityFeatures(25, 0.03, 0.4, 0, 0)) == pytest.approx(0.6)


def test_samples_are_bounded_and_independent_of_case_order():
    observations = list(generate_observations(1000, 0))
    samples = create_calibration_samples(observations)
    assert len(samples) == 100
    assert samples == create_calibration_samples(observations[::-1])
    assert np.mean(samples, axis=0)[0] == pytest.approx(np.mean([dice for dice, _ in observations]), abs=1e-3)
