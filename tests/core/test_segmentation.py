import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, Segmentation, count_overlapping_voxels, split_label_map

GRID = Geometry.from_spacing((3, 4, 5))
MASKS = arrays(bool, GRID.shape)


@given(st.lists(st.integers(1, 300) | st.integers(1, 2**32 - 1), min_size=1, max_size=5, unique=True), st.data())
def test_label_map_round_trips_through_structures(values, data):
    labels = data.draw(arrays(np.min_scalar_type(max(values)), GRID.shape, elements=st.sampled_from([0, *values])))
    label_values = {str(value): [value] for value in values}
    segmentation = Segmentation.from_label_masks(GRID, split_label_map(labels), label_values)
    assert np.array_equal(segmentation.to_label_map({str(value): value for value in values}).array, labels)


@given(arrays(np.uint8, GRID.shape, elements=st.integers(0, 3)))
def test_label_map_round_trips_through_ordered_regions(labels):
    regions = {"all": [1, 2, 3], "mass": [2, 3], "core": [2]}
    segmentation = Segmentation.from_label_masks(GRID, split_label_map(labels), regions)
    assert np.array_equal(segmentation.to_label_map({"all": 1, "mass": 3, "core": 2}).array, labels)


@given(MASKS, MASKS)
def test_crop_operators_match_dense_masks(first, second):
    first_crop, second_crop = Crop.from_array(first), Crop.from_array(second)
    assert np.array_equal((first_crop | second_crop).to_array(GRID.bbox), first | second)
    assert np.array_equal((first_crop & second_crop).to_array(GRID.bbox), first & second)
    assert np.array_equal((first_crop - second_crop).to_array(GRID.bbox), first & ~second)


def test_crop_has_minimal_bbox_and_is_zero_outside():
    mask = np.zeros(GRID.shape, bool)
    mask[1, 2, 1:3] = True
    crop = Crop.from_array(mask)
    assert crop.bbox == (slice(1, 2), slice(2, 3), slice(1, 3))
    assert crop.voxel_count == 2
    assert np.array_equal(crop.to_array(tuple(slice(-2, size + 2) for size in GRID.shape)), np.pad(mask, 2))


@pytest.mark.parametrize(("exponent", "expected_fraction"), [(0, 0.01), (1, 0.5)])
def test_component_exponent_equalizes_the_sampling_of_components(exponent, expected_fraction):
    mask = np.ones((1, 1, 101), bool)
    mask[0, 0, 1] = False
    indices = Crop.from_array(mask).sample_indices(2000, np.random.default_rng(0), exponent)
    assert np.mean(indices[:, 2] == 0) == pytest.approx(expected_fraction, abs=0.03)


def test_overlap_counts_match_pairwise_intersections():
    arrays = {str(index): np.random.default_rng(index).random((6, 7, 8)) < index**2 / 200 for index in range(8)}
    expected = [
        ((first, second), count)
        for first, second in itertools.combinations(arrays, 2)
        if (count := (arrays[first] & arrays[second]).sum())
    ]
    masks = {name: Crop.from_array(np.pad(array, 2)) for name, array in arrays.items()}
    assert list(count_overlapping_voxels(masks).items()) == expected
    assert count_overlapping_voxels({}) == {}
