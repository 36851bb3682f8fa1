import numpy as np
import pytest
import torch
from skimage.transform import resize

from autoseg.preprocessing.resampling.splines import Resizer
from autoseg.schemas.preprocessing import InterpolationConfig


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("target_shape", [(3, 101, 7), (11, 17, 7), (5, 40, 2)])
def test_resizing_matches_scikit_image(order, target_shape):
    image = np.random.default_rng(0).random((5, 40, 7), np.float32)
    config = InterpolationConfig(order=order, anisotropy_threshold=3, coarse_axis_order=0)
    resizer = Resizer.from_config(config, (image.shape, target_shape), (np.ones(3), np.ones(3)))
    expected = resize(image, target_shape, order, mode="edge", anti_aliasing=False)
    np.testing.assert_allclose(resizer.resize_image(torch.from_numpy(image)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("source_spacing", "target_spacing", "expected_axis"),
    [((1, 1, 3), (1, 1, 1), None), ((1, 1, 4), (5, 1, 1), 2), ((1, 1, 1), (5, 1, 1), 0), ((4, 4, 1), (5, 1, 1), None)],
)
def test_single_coarse_axis_of_first_anisotropic_spacing_is_separated(source_spacing, target_spacing, expected_axis):
    config = InterpolationConfig(order=3, anisotropy_threshold=3, coarse_axis_order=0)
    spacings = np.array(source_spacing), np.array(target_spacing)
    assert Resizer.from_config(config, ((2, 2, 2), (3, 3, 3)), spacings).coarse_axis == expected_axis
