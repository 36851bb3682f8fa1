import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from autoseg.core.errors import InputError
from autoseg.core.geometry import Volume
from autoseg.core.segmentation import Crop, ProbabilityMaps
from autoseg.preprocessing.preprocessor import compute_network_geometry, preprocess_case
from autoseg.preprocessing.resampling.segmentations import resample_and_argmax, resample_mean_probability
from autoseg.schemas.preprocessing import GridConfig
from tests.support import (
    STORAGE_ORDERS,
    compute_centroid,
    geometries,
    get_world_coordinates,
    make_geometry,
    make_model_config,
    reorder_volume,
)


@given(geometries(), st.tuples(*[st.floats(0.8, 2.5)] * 3), st.tuples(*[st.floats(-4, 4)] * 3))
@example(make_geometry((40, 40, 20), (1, 1, 2), shear=0.3), (1, 1, 1), (0, 0, 0))
def test_marker_round_trips_within_a_tenth_of_a_voxel(geometry, spacing, offset):
    distance = np.linalg.norm(get_world_coordinates(geometry) - geometry.center - offset, axis=-1)
    marker = np.exp(-((distance / 5) ** 2))
    preprocessed = preprocess_case({"CT": Volume(marker, geometry)}, make_model_config(grid={"spacing": spacing}), {})
    probabilities = ProbabilityMaps(preprocessed.geometry, {"a": Crop.from_array(preprocessed.images[0])})
    resampled = resample_mean_probability([probabilities], "a", geometry)
    actual, expected = (geometry.to_index(compute_centroid(array, geometry)) for array in (resampled, marker))
    assert np.abs(actual - expected).max() < 0.1
    mask = resample_and_argmax([probabilities], [["a"]], geometry).masks["a"].to_array(geometry.bbox)
    assert mask.any()
    assert (mask == (resampled >= 0.5))[np.abs(resampled - 0.5) > 1e-3].all()


@pytest.mark.parametrize("degrees", [(0, 0, 0), (45, 0, 0), (12, -30, 7)])
@pytest.mark.parametrize("shear", [0, 0.3])
def test_network_input_is_invariant_to_storage_order(degrees, shear):
    geometry = make_geometry((7, 12, 10), (3, 1, 1), degrees, shear=shear)
    volume = Volume(np.random.default_rng(0).normal(size=geometry.shape), geometry)
    config = make_model_config(channels=[{"name": "MR"}], grid={"spacing": [2, 1.4, 1.4]})
    expected = preprocess_case({"MR": volume}, config, {})
    for order in STORAGE_ORDERS:
        actual = preprocess_case({"MR": reorder_volume(volume, *order)}, config, {})
        assert actual.geometry.is_same_grid(expected.geometry)
        np.testing.assert_allclose(actual.images, expected.images, atol=1e-4)


def test_spacing_within_tolerance_is_not_resampled():
    native = make_geometry((10, 20, 30), (5, 1.1, 0.9))
    geometry = compute_network_geometry(native, GridConfig(spacing=(2.5, 1, 1), spacing_tolerance=1.25))
    assert geometry.shape == (20, 20, 30)
    np.testing.assert_allclose(geometry.spacing, (2.5, 1.1, 0.9))


def test_gantry_tilt_does_not_interpolate_between_slices():
    native = make_geometry((10, 20, 30), (5, 1, 1), shear=0.3)
    geometry = compute_network_geometry(native, GridConfig(spacing=(5, 1, 1), keep_slice_spacing=True))
    slice_indices = geometry.to_index(get_world_coordinates(native))[..., 0]
    np.testing.assert_allclose(slice_indices, np.indices(native.shape)[0], atol=1e-6)


def test_channel_is_zero_outside_field_of_view_and_z_scored_inside():
    config = make_model_config(channels=[{"name": "A"}, {"name": "B"}, {"name": "C", "optional": True}])
    rng, shapes = np.random.default_rng(0), {"A": (20, 20, 20), "B": (10, 20, 20)}
    volumes = {name: Volume(rng.normal(900, 70, shape), make_geometry(shape)) for name, shape in shapes.items()}
    _, partial, missing = preprocess_case(volumes, config, {}).images
    assert not missing.any()
    assert not partial[:5].any()
    assert not partial[15:].any()
    assert (partial[5:15].mean(), partial[5:15].std()) == pytest.approx((0, 1), abs=0.01)


def test_voxel_limit_is_checked_before_allocation():
    volume = Volume(np.zeros((8, 8, 8)), make_geometry((8, 8, 8), (1000, 1000, 1000)))
    with pytest.raises(InputError, match=r"8000 x 8000 x 8000 voxels.*limit"):
        preprocess_case({"CT": volume}, make_model_config(), {})


def test_z_score_excludes_padding_after_resampling():
    values = np.full((30, 30, 30), -3.7)
    values[5:25, 5:25, 5:25] = np.random.default_rng(0).normal(size=(20, 20, 20)).clip(-3, 3)
    config = make_model_config(channels=[{"name": "MR"}], grid={"spacing": [0.7, 0.7, 0.7]})
    images = preprocess_case({"MR": Volume(values, make_geometry(values.shape))}, config, {}).images
    assert abs(images[0, 12:30, 12:30, 12:30].mean()) < 0.4
