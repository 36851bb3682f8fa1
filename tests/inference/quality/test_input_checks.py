import numpy as np
import pytest

from autoseg.core.geometry import Geometry, Volume
from autoseg.inference.quality.input_checks import (
    ChannelStatistics,
    ImageSummary,
    TrainingStatistics,
    find_geometry_warning,
    find_intensity_warning,
)
from autoseg.schemas.preprocessing import ChannelConfig

RAMP = np.linspace(0, 1, 101)
CT = np.concatenate([np.linspace(-1000, -100, 30), np.linspace(0, 60, 50), np.linspace(200, 1500, 21)])
CHANNELS = [ChannelConfig(name="A"), ChannelConfig(name="B")]


def make_summaries(shape, first_percentiles, second_percentiles):
    return {
        "A": ImageSummary(shape, (1, 1, 1), first_percentiles),
        "B": ImageSummary(shape, (1, 1, 1), second_percentiles),
    }


def has_input_errors(training_cases, summaries):
    return any(TrainingStatistics.from_summaries(training_cases).find_input_errors(summaries, CHANNELS))


def find_warning(modality, training_percentiles, summary):
    statistics = ChannelStatistics.from_summaries([ImageSummary((100, 100, 100), (2, 1, 1), training_percentiles)])
    arguments = summary, ChannelConfig(name="x", modality=modality), statistics
    return find_geometry_warning(*arguments) or find_intensity_warning(*arguments)


@pytest.mark.parametrize(("shape", "is_rejected"), [((1, 90, 90), True), ((90, 90, 90), False)])
def test_reversed_brightness_is_rejected_only_for_2d_images(shape, is_rejected):
    training_cases = [make_summaries(shape, exposure * RAMP, exposure * RAMP / 2) for exposure in (60, 120, 250)]
    assert not has_input_errors(training_cases, make_summaries(shape, 40 * RAMP, 25 * RAMP))
    assert has_input_errors(training_cases, make_summaries(shape, 60 * RAMP, 120 * RAMP)) == is_rejected


def test_swapped_mr_contrasts_are_detected_at_any_scale():
    shape = (90, 90, 90)
    training_cases = [make_summaries(shape, gain * RAMP**0.5, gain * RAMP**3) for gain in (500, 900, 2000)]
    assert not has_input_errors(training_cases, make_summaries(shape, 9000 * RAMP**0.6, 70 * RAMP**2.5))
    assert has_input_errors(training_cases, make_summaries(shape, 800 * RAMP**3, 800 * RAMP**0.5))


@pytest.mark.parametrize(
    ("modality", "training_percentiles", "shape", "spacing", "percentiles", "expected_text"),
    [
        ("ct", CT, (100, 100, 100), (2, 1, 1), CT + 300, "soft tissue"),
        ("ct", CT, (50, 100, 100), (4, 1, 1), CT, "slice spacing of 4 mm"),
        ("ct", CT, (100, 100, 100), (0.5, 1, 1), CT, "voxel size of 0.794"),
        ("ct", CT, (50, 50, 50), (2.9, 2, 2), CT, "voxel size of 2.26"),
        ("ct", CT, (50, 50, 50), (2, 1, 1), CT, "field of view of 63"),
        ("pet", 5 * RAMP, (100, 100, 100), (2, 1, 1), 20 * RAMP, "99th percentile"),
        ("other", RAMP, (100, 100, 100), (2, 1, 1), RAMP**4, "different contrast"),
    ],
)
def test_image_outside_training_range_has_warning(
    modality, training_percentiles, shape, spacing, percentiles, expected_text
):
    assert expected_text in find_warning(modality, training_percentiles, ImageSummary(shape, spacing, percentiles))


@pytest.mark.parametrize(
    ("modality", "training_percentiles", "summary"),
    [
        ("ct", CT, ImageSummary((80, 110, 110), (2.4, 1.1, 1.1), CT + 40)),
        ("ct", CT, ImageSummary((400, 300, 300), (0.5, 0.33, 0.33), CT)),
        ("other", RAMP, ImageSummary((100, 100, 100), (2, 1, 1), 900 * RAMP)),
    ],
)
def test_image_within_tolerance_has_no_warning(modality, training_percentiles, summary):
    assert find_warning(modality, training_percentiles, summary) is None


def summarize_values(percentiles):
    return ImageSummary.from_volume(Volume(np.resize(percentiles, (20, 20, 20)), Geometry.from_spacing((20, 20, 20))))


def find_ct_errors(training_percentiles, percentiles, modality="ct"):
    statistics = TrainingStatistics.from_summaries([{"CT": summarize_values(training_percentiles)}])
    channels = [ChannelConfig(name="CT", modality=modality)]
    return list(statistics.find_input_errors({"CT": summarize_values(percentiles)}, channels))


@pytest.mark.parametrize("modality", ["ct", "other"])
@pytest.mark.parametrize(("window", "maximum"), [((-160, 240), 255), ((-1000, 3000), 255), ((-160, 240), 65535)])
def test_windowed_ct_is_rejected(modality, window, maximum):
    (error,) = find_ct_errors(CT, np.interp(CT, window, (0, maximum)), modality)
    assert "windowed" in error.message


def test_windowed_ct_is_rejected_if_training_images_are_soft_tissue_crops():
    assert find_ct_errors(np.linspace(-110, 90, 101), 255 * RAMP)


@pytest.mark.parametrize(
    ("training_percentiles", "percentiles"), [(255 * RAMP, 240 * RAMP), (CT, np.linspace(-110, 90, 101))]
)
def test_narrow_ct_that_was_not_windowed_after_training_is_accepted(training_percentiles, percentiles):
    assert not find_ct_errors(training_percentiles, percentiles)


def test_ct_that_is_clipped_to_a_window_has_warning():
    statistics = ChannelStatistics.from_summaries([summarize_values(CT)])
    channel = ChannelConfig(name="CT", modality="ct")
    assert "clipped at -160" in find_intensity_warning(summarize_values(CT.clip(-160, 240)), channel, statistics)
    assert find_intensity_warning(summarize_values(CT.clip(-990)), channel, statistics) is None
