import numpy as np
import pytest
from skimage.exposure import equalize_adapthist

from autoseg.preprocessing.normalization import normalize_intensities
from autoseg.schemas.preprocessing import ClaheConfig, NormalizationConfig

CLAHE_ONLY = NormalizationConfig(center=0, scale=1, clahe=ClaheConfig())


def make_chest_ct():
    """One slice of noisy air, then slices with tissue from -200 to 400 HU."""
    rng = np.random.default_rng(0)
    values = rng.normal(-1000, 3, (6, 128, 128))
    values[1:, 24:104, 24:104] = np.linspace(-200, 400, 80) + rng.normal(0, 10, (5, 80, 80))
    return values.astype(np.float32)


def test_clahe_matches_scikit_image_on_full_range_slice():
    plane = make_chest_ct()[3].clip(-1000, 380)
    expected = equalize_adapthist((plane + 1000) / 1380)
    assert np.abs(normalize_intensities(make_chest_ct(), CLAHE_ONLY)[3] - expected).mean() < 0.01


def test_clahe_does_not_amplify_slice_of_air():
    assert normalize_intensities(make_chest_ct(), CLAHE_ONLY)[0].mean() < 0.03


def test_clahe_tissue_contrast_is_robust_to_metal_and_padding():
    with_outliers = make_chest_ct()
    with_outliers[3, 60:63, 60:63], with_outliers[:, :4] = 30000, -3024
    difference = normalize_intensities(with_outliers, CLAHE_ONLY) - normalize_intensities(make_chest_ct(), CLAHE_ONLY)
    assert np.abs(difference[3, 24:104, 24:104]).mean() < 0.01


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 1), (2, 5, 7)])
@pytest.mark.parametrize("gray_level_count", [1, 2, 50])
def test_clahe_accepts_tiny_and_constant_images(shape, gray_level_count):
    values = np.random.default_rng(0).integers(gray_level_count, size=shape).astype(np.float32)
    assert np.isfinite(normalize_intensities(values, NormalizationConfig(clahe=ClaheConfig()))).all()


def test_include_background_counts_padding_but_not_nan():
    values = make_chest_ct().clip(-990)
    values[:, :, :9] = np.nan
    result = normalize_intensities(values, NormalizationConfig(clahe=ClaheConfig(), include_background=True))
    assert np.isnan(result[:, :, :9]).all()
    assert (result[:, :, 9:].mean(), result[:, :, 9:].std()) == pytest.approx((0, 1), abs=1e-4)
