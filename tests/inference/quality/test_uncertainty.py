from dataclasses import replace

import numpy as np
import pytest

from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, ProbabilityMaps, Segmentation
from autoseg.inference.ensemble import EnsemblePrediction
from autoseg.inference.quality.uncertainty import compute_quality_features


def make_prediction(probability, spacing=(1, 1, 1), **map_fields):
    geometry = Geometry.from_spacing(probability.shape, spacing)
    maps = ProbabilityMaps(geometry, {"a": Crop.from_array(probability.astype(np.float16))}, **map_fields)
    return EnsemblePrediction(Segmentation(geometry, {"a": Crop.from_array(probability > 0.5)}), [maps])


@pytest.mark.parametrize(
    ("shape", "spacing"), [((4, 8, 8), (2, 1, 1)), ((1, 9, 9), (1, 1, 1)), ((120, 120, 120), (1, 1, 1))]
)
def test_confident_cube_has_zero_uncertainty_and_roughness(shape, spacing):
    features = compute_quality_features(make_prediction(np.ones(shape), spacing), "a")
    assert features == pytest.approx((np.prod(shape) * np.prod(spacing) / 1000, 0, 0, 0, 0), abs=1e-6)


def test_uncertainty_is_one_minus_soft_dice():
    probability = np.random.default_rng(0).uniform(0.05, 0.95, (9, 9, 9))
    mask = probability > 0.5
    soft_dice = 2 * probability[mask].sum() / (probability.sum() + mask.sum())
    features = compute_quality_features(make_prediction(probability), "a")
    assert features.uncertainty == pytest.approx(1 - soft_dice, abs=1e-3)


def test_uncertainty_from_averaging_counts_as_disagreement():
    probability = np.full((4, 4, 4), 0.8)
    single_pass = compute_quality_features(make_prediction(probability), "a")
    averaged = compute_quality_features(make_prediction(probability, member_uncertainty={"a": 0.25}), "a")
    assert single_pass.ensemble_disagreement == pytest.approx(0)
    assert averaged.uncertainty == pytest.approx(single_pass.uncertainty / 4)
    assert averaged.ensemble_disagreement == pytest.approx(single_pass.uncertainty * 3 / 4)


def test_disconnected_fraction_is_zero_after_postprocessing():
    probability = np.zeros((3, 3, 9))
    probability[..., :3] = probability[..., 8] = 1
    prediction = make_prediction(probability)
    assert compute_quality_features(prediction, "a").disconnected_fraction == pytest.approx(0.25)
    filtered = replace(prediction, removed_component_ml={"a": 0.009})
    assert compute_quality_features(filtered, "a").disconnected_fraction == 0


def test_confident_members_with_different_masks_have_disagreement():
    first, second = np.zeros((2, 4, 4, 12))
    first[..., :8] = second[..., 4:] = 1
    members = [make_prediction(probability).weighted_probabilities[0] for probability in (first, second)]
    features = compute_quality_features(EnsemblePrediction(make_prediction(first * second).segmentation, members), "a")
    assert features.uncertainty == 0
    assert features.ensemble_disagreement == pytest.approx(1 / 3)
