import itertools

import numpy as np
import pytest
import torch
from scipy import special

from autoseg.core.errors import AutosegError
from autoseg.inference.sliding_window import forward
from autoseg.inference.sliding_window.inferer import SlidingWindowInferer
from autoseg.inference.sliding_window.tiling import WindowGrid
from autoseg.preprocessing.preprocessor import PreprocessedCase
from tests.support import make_geometry, make_model_config

CPU = torch.device("cpu")
PATCH_SIZE = (12, 12, 12)
BILATERAL_STRUCTURES = [
    {"name": "L", "value": 1, "contralateral": "R"},
    {"name": "R", "value": 2, "contralateral": "L"},
]


class StubNetwork(torch.nn.Module):
    def __init__(self, compute_logits):
        super().__init__()
        self.forward = compute_logits

    def to_inference(self, device):
        return self


class WindowCountingNetwork(StubNetwork):
    """Detects bright voxels, with higher logits near the center of its input."""

    def __init__(self, screening_gain):
        super().__init__(self.compute_logits)
        self.screening_gain, self.window_count = screening_gain, 0

    def compute_logits(self, images):
        is_window = images.shape[2:] == PATCH_SIZE
        if is_window:
            self.window_count += len(images)
        center_distance = torch.linspace(-1, 1, images.shape[-1]).abs()
        intensity = images[:, :1] * (1 if is_window else self.screening_gain)
        return torch.cat([0 * intensity, 12 * intensity - 10 - 2 * center_distance], dim=1)


def make_case(images):
    return PreprocessedCase(images, make_geometry(images.shape[1:]))


def make_noise_case(shape=(21, 30, 17)):
    return make_case(np.random.default_rng(0).normal(size=(1, *shape)).astype(np.float32))


def infer_probability(config, networks, case, structure_name="a", mirror_tta=False):
    probabilities = SlidingWindowInferer(config, networks, CPU, mirror_tta)(case)
    return probabilities.maps[structure_name].to_array(probabilities.geometry.bbox).astype(np.float32)


def replace_inference(config, **changes):
    return config.replace(inference=config.inference.replace(**changes))


def infer_all_windows(network, image):
    starts = [np.arange(0, size - 11, 6) for size in image.shape]
    gaussian = np.exp(-0.5 * ((np.arange(12) - 5.5) / 1.5) ** 2)
    total = np.zeros((2, *image.shape))
    for corner in itertools.product(*starts):
        bbox = tuple(slice(start, start + 12) for start in corner)
        probabilities = network(torch.from_numpy(image[bbox])[None, None])[0].softmax(0).numpy()
        total[:, *bbox] += probabilities * np.einsum("i,j,k", gaussian, gaussian, gaussian)
    return total[1] / total.sum(axis=0)


def test_min_window_count_averages_windows_with_equal_weights():
    config = replace_inference(make_model_config(), min_window_count=3, max_tile_voxels=1)
    window_probabilities = iter([0.2, 0.5, 0.8])

    def compute_logits(images):
        assert images.shape == (1, 1, *PATCH_SIZE)
        return torch.cat([0 * images, 0 * images + torch.tensor(next(window_probabilities)).logit()], dim=1)

    probability = infer_probability(config, [StubNetwork(compute_logits)], make_noise_case((12, 12, 20)))
    np.testing.assert_allclose(probability[0, 0], np.repeat([0.2, 0.35, 0.5, 0.65, 0.8], 4), atol=0.005)


@pytest.mark.parametrize("spatial_dims", [2, 3])
@pytest.mark.parametrize("max_tile_voxels", [1, 10**6])
def test_voxelwise_network_is_invariant_to_tiling(spatial_dims, max_tile_voxels):
    config = replace_inference(make_model_config(spatial_dims), max_tile_voxels=max_tile_voxels)
    output_slices = slice(1, -1) if spatial_dims == 2 else slice(None)
    networks = [
        StubNetwork(lambda x, gain=gain: torch.cat([0 * x, gain * x], 1)[:, :, output_slices]) for gain in (1, 3)
    ]
    case = make_noise_case()
    expected = sum(1 / (1 + np.exp(-gain * case.images[0])) for gain in (1, 3)) / 2
    np.testing.assert_allclose(infer_probability(config, networks, case), expected, atol=0.011)


def test_mirror_tta_swaps_contralateral_outputs():
    def compute_logits(images):
        position = torch.linspace(-40, 40, images.shape[-1]).expand_as(images)
        return torch.cat([0 * position - 50, position, -position], dim=1)

    config = make_model_config(structures=BILATERAL_STRUCTURES, augmentation={"mirror_axes": [0, 2]})
    left = infer_probability(config, [StubNetwork(compute_logits)], make_noise_case(PATCH_SIZE), "L", mirror_tta=True)
    assert (left[..., 6:] > 0.99).all()
    assert (left[..., :6] < 0.01).all()


def test_non_finite_output_is_retried_in_float32_and_then_raises(monkeypatch):
    monkeypatch.setattr(forward, "select_autocast_dtype", lambda device: torch.bfloat16)
    overflowing_network = StubNetwork(
        lambda x: torch.cat([0 * x, 0 * x + (torch.nan if torch.is_autocast_enabled("cpu") else 9)], 1)
    )
    assert infer_probability(make_model_config(), [overflowing_network], make_noise_case()).min() > 0.99
    nan_network = StubNetwork(lambda x: torch.cat([x, x * torch.nan], 1))
    with pytest.raises(AutosegError, match="not finite"):
        infer_probability(make_model_config(), [nan_network], make_noise_case())


def test_tile_size_decreases_after_out_of_memory_error():
    def infer_with_limit(max_voxels):
        def compute_logits(images):
            if images.numel() > max_voxels:
                raise torch.OutOfMemoryError
            return torch.cat([0 * images, 0 * images + 9], dim=1)

        return infer_probability(make_model_config(), [StubNetwork(compute_logits)], make_noise_case())

    assert infer_with_limit(3000).min() > 0.99
    with pytest.raises(AutosegError, match="too little memory"):
        infer_with_limit(100)


@pytest.mark.parametrize(
    ("screening_gain", "max_window_count"),
    [(1, 50), (0.4, 50), (0, 210)],
    ids=["screening detects all", "screening detects one end", "screening detects nothing"],
)
def test_only_background_windows_are_skipped(screening_gain, max_window_count):
    image = np.random.default_rng(0).normal(0, 0.01, (36, 42, 48)).astype(np.float32)
    image[8:12, 9:14, 3:6], image[8:12, 9:14, 6:44] = 2, 1  # an elongated structure that is brighter at one end
    network = WindowCountingNetwork(screening_gain)
    config = replace_inference(make_model_config(), window_overlap=(6, 6, 6))
    probability = infer_probability(config, [network], make_case(image[None]))
    assert network.window_count <= max_window_count
    np.testing.assert_allclose(probability, infer_all_windows(network, image), atol=0.03)
    assert (probability[8:12, 9:14, 3:44] > 0.5).all()


def test_windows_expand_beyond_body_bbox():
    images = np.full((1, 36, 48, 48), -1000, np.float32)
    images[:, 14:20, 20:30, 20:30] = 0
    config = replace_inference(make_model_config(), window_overlap=(6, 6, 6))
    air_network = StubNetwork(lambda x: torch.cat([0 * x, -(x + 500) / 50], dim=1))
    np.testing.assert_array_equal(infer_probability(config, [air_network], make_case(images)) > 0.5, images[0] < -500)


def test_member_uncertainty_is_ratio_of_single_pass_to_averaged_uncertainty():
    def infer_member_uncertainty(*probabilities):
        networks = [
            StubNetwork(lambda x, p=probability: torch.cat([0 * x, 0 * x + torch.tensor(p).logit()], dim=1))
            for probability in probabilities
        ]
        return SlidingWindowInferer(make_model_config(), networks, CPU)(make_noise_case()).member_uncertainty

    assert not infer_member_uncertainty(0.9)
    assert infer_member_uncertainty(0.9, 0.3) == {"a": pytest.approx(((0.1 + 0.3) / 2) / 0.4, rel=1e-3)}


def test_structure_missed_by_screening_is_detected_when_another_is_not_missed():
    images = np.full((1, 38, 50, 50), 0.01, np.float32)
    images[0, 0, 0, 0] = images[0, -1, -1, -1] = 0
    images[:, 2:6, 2:6, 2:6], images[:, 28:32, 40:44, 40:44] = 1, 2

    def compute_logits(x):
        window_gain = 20 if x.shape[2:] == PATCH_SIZE else 0
        return torch.cat([0 * x, 20 * (x == 1) - 10, window_gain * (x == 2) - 10], dim=1)

    structures = [{"name": "a", "value": 1}, {"name": "b", "value": 2}]
    config = replace_inference(make_model_config(structures=structures), window_overlap=(6, 6, 6))
    probability = infer_probability(config, [StubNetwork(compute_logits)], make_case(images), "b")
    np.testing.assert_array_equal(probability > 0.5, images[0] == 2)


class VoxelCountingNetwork(StubNetwork):
    def __init__(self, offset=0):
        super().__init__(self.compute_logits)
        self.offset, self.voxel_count = offset, 0

    def compute_logits(self, images):
        self.voxel_count += images.numel()
        return torch.cat([0 * images, 20 * images - 10 + self.offset], dim=1)


def count_adaptive_voxels(image, networks, overlap=6):
    config = replace_inference(make_model_config(), window_overlap=(overlap,) * 3, adaptive_screening=True)
    probability = infer_probability(replace_inference(config, max_tile_voxels=12**3), networks, make_case(image[None]))
    return probability, [network.voxel_count for network in networks]


@pytest.mark.parametrize("value", [0, 1], ids=["structure is absent", "structure is everywhere"])
def test_adaptive_screening_runs_no_more_than_every_window(value):
    image = np.random.default_rng(0).normal(value, 0.01, (36, 42, 48)).astype(np.float32)
    _, (voxel_count,) = count_adaptive_voxels(image, [VoxelCountingNetwork()])
    assert voxel_count == 5 * 6 * 7 * 12**3


@pytest.mark.parametrize("overlap", [3, 4, 5, 6])
@pytest.mark.parametrize("shape", [(13, 14, 13), (23, 14, 32), (48, 48, 48)])
def test_adaptive_screening_adds_no_voxels_at_any_overlap(shape, overlap):
    image = np.random.default_rng(0).normal(1, 0.01, shape).astype(np.float32)
    _, (voxel_count,) = count_adaptive_voxels(image, [VoxelCountingNetwork()], overlap)
    assert voxel_count == np.prod(WindowGrid.create_gaussian(shape, PATCH_SIZE, (overlap,) * 3).counts) * 12**3


@pytest.mark.parametrize("air_width", [0, 96], ids=["windows", "tiles"])
def test_adaptive_screening_skips_folds_in_background(air_width):
    image = np.random.default_rng(0).normal(0, 0.01, (48, 48, 48)).astype(np.float32)
    image[2:5, 3:6, 2:6] = image[43:46, 44:47, 2:4] = 0.55
    body_voxel_count, image = image.size, np.pad(image, [(0, 0), (0, 0), (0, air_width)], constant_values=-1000)
    offsets = np.linspace(-1, 1, 5)
    probability, voxel_counts = count_adaptive_voxels(image, [VoxelCountingNetwork(offset) for offset in offsets])
    expected = np.mean([special.expit(20 * image - 10 + offset) for offset in offsets], axis=0)
    np.testing.assert_allclose(probability, expected, atol=0.011)
    assert sum(count < body_voxel_count / 2 for count in voxel_counts) == 2
