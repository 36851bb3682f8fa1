import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from scipy import ndimage

from autoseg.core.geometry import Volume
from autoseg.preprocessing.resampling import images
from autoseg.preprocessing.resampling.images import resample_volume
from tests.support import STORAGE_ORDERS, geometries, get_world_coordinates, make_geometry, reorder_volume


def make_noise_volume(geometry):
    return Volume(np.random.default_rng(0).normal(size=geometry.shape).astype(np.float32), geometry)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (20, -35, 10)])
def test_upsampling_matches_scipy_linear_interpolation(degrees):
    source = make_noise_volume(make_geometry((9, 40, 11), (3, 2, 2.5)))
    target = make_geometry((20, 70, 40), (1.1, 1.3, 0.9), degrees, center=(2, -1, 3))
    indices = source.geometry.to_index(get_world_coordinates(target))
    expected = ndimage.map_coordinates(source.array, np.moveaxis(indices, -1, 0), order=1, mode="nearest")
    expected[((indices < -0.5) | (indices > np.array(source.array.shape) - 0.5)).any(axis=-1)] = -7
    assert 0.1 < (expected == -7).mean() < 0.9
    assert (np.abs(resample_volume(source, target, fill=-7) - expected) < 1e-3).mean() > 0.999


def test_downsampling_averages_all_voxels():
    source = make_noise_volume(make_geometry((6, 12, 120)))
    expected = source.array.reshape(3, 2, 3, 4, 40, 3).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(resample_volume(source, make_geometry((3, 3, 40), (2, 4, 3))), expected, atol=1e-5)


def test_oblique_downsampling_is_antialiased():
    source = make_noise_volume(make_geometry((60, 60, 60)))
    assert resample_volume(source, make_geometry((6, 6, 6), (5, 5, 5), (20, 10, 0))).std() < 0.15


def test_reordering_is_exact_and_returns_a_copy():
    source = make_noise_volume(make_geometry((3, 4, 5), (3, 1, 2), (10, 20, 30)))
    for order in STORAGE_ORDERS:
        reordered = reorder_volume(source, *order)
        result = resample_volume(reordered, source.geometry)
        np.testing.assert_array_equal(result, source.array)
        assert not np.shares_memory(result, reordered.array)


@given(geometries())
def test_linear_ramp_in_world_space_is_preserved(geometry):
    slope = np.array([0.3, -0.5, 0.8])
    source = Volume((get_world_coordinates(geometry) - geometry.center) @ slope, geometry)
    target = make_geometry((6, 7, 8), (0.7, 0.6, 0.5), center=geometry.center)
    expected = (get_world_coordinates(target) - geometry.center) @ slope
    np.testing.assert_allclose(resample_volume(source, target), expected, atol=5e-3)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float64, bool])
def test_result_is_invariant_to_slab_size_storage_order_and_dtype(dtype, monkeypatch):
    source = Volume(np.random.default_rng(0).integers(2, size=(9, 70, 11)).astype(dtype), make_geometry((9, 70, 11)))
    target = make_geometry((20, 40, 13), (0.6, 1.6, 1))
    expected = resample_volume(Volume(source.array.astype(np.float32), source.geometry), target, fill=-1)
    monkeypatch.setattr(images, "get_slab_voxels", lambda device: 1500)
    for order in STORAGE_ORDERS:
        actual = resample_volume(reorder_volume(source, *order), target, fill=-1)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_result_is_invariant_to_reduced_matmul_precision(monkeypatch, request):
    def emulate_bfloat16(multiply):
        return lambda *factors, out: multiply(
            *(factor.bfloat16().float() if factor.dtype == torch.float32 else factor for factor in factors), out=out
        )

    source, target = make_noise_volume(make_geometry((9, 10, 11))), make_geometry((12, 7, 14), (0.7, 1.3, 0.7))
    expected = resample_volume(source, target)
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    for name in ("mm", "bmm"):
        monkeypatch.setattr(torch, name, emulate_bfloat16(getattr(torch, name)))
    np.testing.assert_allclose(resample_volume(source, target), expected, atol=1e-6, strict=True)


def test_in_memory_inference_imports_no_file_format_library():
    block = "import sys; sys.modules.update(dict.fromkeys(['SimpleITK', 'nibabel', 'isal', 'batchgenerators']))"
    subprocess.run([sys.executable, "-c", f"{block}; import autoseg.inference.ensemble"], check=True)
