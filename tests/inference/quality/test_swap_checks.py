"""T1 and T1c phantoms with equal histograms, apart from a lesion that enhances only in T1c."""

from types import SimpleNamespace

import numpy as np
import pytest

from autoseg.core.geometry import Geometry, Volume
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.quality.calibration import VolumeStatistics
from autoseg.inference.quality.input_checks import ImageSummary, TrainingStatistics
from autoseg.inference.quality.reviewer import Reviewer
from autoseg.inference.quality.swap_checks import find_swap_flag
from autoseg.schemas.review import Review, StructureReview
from tests.support import make_model_config

GEOMETRY = Geometry.from_spacing((20, 20, 20))
LESION = np.s_[5:9, 5:9, 5:9]
CONFIG = make_model_config(channels=[{"name": "T1"}, {"name": "T1c"}])


def make_volumes(enhancing_channel):
    arrays = dict(zip(("T1", "T1c"), np.random.default_rng(0).normal(100, 5, (2, *GEOMETRY.shape)), strict=True))
    if enhancing_channel:
        arrays[enhancing_channel][LESION] += 100
    return {name: Volume(array, GEOMETRY) for name, array in arrays.items()}


def find_flag(volumes, thresholded_channels):
    """The model segments the bright voxels of `thresholded_channels`."""

    def predict(inputs):
        mask = np.any([inputs[name].array > 150 for name in thresholded_channels], axis=0)
        return SimpleNamespace(segmentation=Segmentation(GEOMETRY, {"a": Crop.from_array(mask)}))

    percentiles = np.linspace(85, 115, 101)
    training_case = {
        name: ImageSummary(GEOMETRY.shape, (1, 1, 1), percentiles, median)
        for name, median in (("T1", 100), ("T1c", 200))
    }
    record = ModelRecord(
        config=CONFIG,
        training_statistics=TrainingStatistics.from_summaries([training_case] * 3),
        volume_statistics={"a": VolumeStatistics.from_volumes([0.06] * 17 + [0] * 3)},
    )
    ensemble = SimpleNamespace(channels=CONFIG.channels, predict=predict, find_input_errors=lambda summaries: [])
    summaries = {name: ImageSummary.from_volume(volume) for name, volume in volumes.items()}
    return find_swap_flag(ensemble, Reviewer([record]), volumes, summaries, predict(volumes).segmentation)


def test_lesion_that_only_the_other_channel_order_finds_is_flagged():
    assert find_flag(make_volumes("T1"), ["T1c"]) == "swapped: with T1 and T1c exchanged, the model finds 0.064 ml of a"


def test_mask_with_reversed_contrast_is_flagged():
    assert "brighter in T1 than in T1c" in find_flag(make_volumes("T1"), ["T1", "T1c"])


@pytest.mark.parametrize("enhancing_channel", ["T1c", None], ids=["positive", "negative"])
def test_correct_channel_order_is_not_flagged(enhancing_channel):
    assert find_flag(make_volumes(enhancing_channel), ["T1c"]) is None


def test_out_of_distribution_case_ranks_first_and_empty_case_is_not_last():
    def make_review(is_out_of_distribution=False, **fields):
        flags = ["swapped"] if is_out_of_distribution else []
        structures = {"a": StructureReview(**fields)}
        return Review(structures=structures, flags=flags, is_out_of_distribution=is_out_of_distribution)

    expected = [
        make_review(True, volume_ml=1, confidence=0.99),
        make_review(volume_ml=1, expected_dice=0.1, flags=["small"]),
        make_review(volume_ml=0),
        make_review(volume_ml=1, expected_dice=0.3),
    ]
    sort_keys = [review.sort_key for review in expected]
    assert sort_keys == sorted(set(sort_keys))
