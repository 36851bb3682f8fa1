import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoseg.core.geometry import Volume, get_bbox_shape
from autoseg.inference.sliding_window.tiling import WindowGrid, compute_body_bbox, plan_tiles
from autoseg.preprocessing.preprocessor import preprocess_case
from autoseg.schemas.preprocessing import ChannelConfig
from tests.support import make_geometry, make_model_config

SHAPES = st.tuples(*[st.integers(1, 40)] * 3)
PATCH_SIZE = (4, 12, 8)
GEOMETRY = make_geometry((10, 60, 60))
NORMALIZATIONS = {
    "ct": {"center": 40, "scale": 50, "clip_range": (-1100, 2500), "asinh": True},
    "pet": {"center": 0, "scale": 2, "asinh": True},
    "other": {},
}
BODY_BBOX = (slice(0, 10), slice(16, 44), slice(6, 44))


def count_coverage(shape, bboxes):
    counts = np.zeros(shape)
    for bbox in bboxes:
        counts[tuple(slice(max(span.start, 0), span.stop) for span in bbox)] += 1
    return counts


def make_image(background_value, body_value, noise_std):
    array = np.random.default_rng(0).normal(background_value, noise_std, GEOMETRY.shape).astype(np.float32)
    array[:, 20:40, 10:40] = body_value
    array[:, 22:38, 12:25] = background_value  # a lung
    return array


def find_body_bbox(**images):
    channels = [ChannelConfig(name=name, modality=name, normalization=NORMALIZATIONS[name]) for name in images]
    volumes = {name: Volume(array, GEOMETRY) for name, array in images.items() if array is not None}
    return compute_body_bbox(preprocess_case(volumes, make_model_config(channels=channels), {}), channels)


@given(SHAPES, st.tuples(*[st.integers(0, 9)] * 3), st.integers(1, 60_000))
def test_tiles_respect_size_limits_and_cover_region(region_shape, region_start, max_voxels):
    region = tuple(slice(start, start + size) for start, size in zip(region_start, region_shape, strict=True))
    shape = [span.stop + 2 for span in region]
    tiles = plan_tiles(region, shape, (8, 16, 16), (4, 8, 8), max_voxels)
    for tile in tiles:
        assert not np.mod(get_bbox_shape(tile), (4, 8, 8)).any()
        assert math.prod(get_bbox_shape(tile)) <= max(max_voxels, 8 * 16 * 16)
    assert count_coverage(shape, tiles)[region].all()


@given(SHAPES)
def test_gaussian_weights_sum_to_one_and_concentrate_in_cores(shape):
    windows = WindowGrid.create_gaussian(shape, PATCH_SIZE, (2, 6, 4))
    for weights, core_masks in zip(windows.weights, windows.core_masks, strict=True):
        np.testing.assert_allclose(weights.sum(axis=0), 1, rtol=1e-5)
        assert (weights * core_masks).sum(axis=0).min() ** 3 > 0.4


@given(SHAPES, st.integers(1, 80))
def test_uniform_windows_are_distinct_and_equally_weighted(shape, min_window_count):
    windows = WindowGrid.create_uniform(shape, PATCH_SIZE, (1, 3, 2), min_window_count)
    bboxes = list(itertools.product(*windows.spans))
    position_count = np.maximum(np.subtract(shape, PATCH_SIZE) + 1, 1).prod()
    assert len(set(map(str, bboxes))) == len(bboxes)
    assert len(bboxes) >= min(min_window_count, position_count)
    assert set(map(get_bbox_shape, bboxes)) == {PATCH_SIZE}
    last_weights = np.einsum("i,j,k", *(rows[-1] for rows in windows.weights))
    expected = count_coverage(shape, bboxes[-1:]) / count_coverage(shape, bboxes)
    np.testing.assert_allclose(last_weights, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "images",
    [
        {"ct": make_image(-1000, 40, 25)},
        {"other": make_image(0, 300, 0)},
        {"ct": make_image(-1000, 40, 25), "pet": make_image(0.01, 2, 0.002), "other": None},
    ],
)
def test_body_bbox_excludes_air_and_padding(images):
    assert find_body_bbox(**images) == BODY_BBOX


@pytest.mark.parametrize(
    "images",
    [
        {"ct": make_image(-80, 40, 10)},  # a crop inside the body
        {"ct": make_image(-1000, -950, 25)},  # only air
        {"other": make_image(20, 300, 5)},  # MR has no air threshold
        {"ct": make_image(-1000, 40, 25), "pet": make_image(0.5, 2, 0.1)},
    ],
)
def test_body_bbox_includes_voxels_that_are_not_air_in_every_channel(images):
    assert find_body_bbox(**images) == GEOMETRY.bbox


def test_single_voxel_above_air_threshold_enlarges_body_bbox():
    ct = make_image(-1000, 40, 25)
    ct[5, 50, 52] = -700
    assert find_body_bbox(ct=ct) == (slice(0, 10), slice(16, 55), slice(6, 57))
