import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from autoseg.networks.unet import ConvBlock, UNet
from autoseg.planning.cost_model import compute_forward_cost
from tests.support import make_model_config


@pytest.mark.parametrize(
    ("activation", "formula"), [("relu", lambda x: x.clamp(min=0)), ("silu", lambda x: x / (1 + (-x).exp()))]
)
def test_residual_block_adds_input_before_activation(activation, formula):
    config = make_model_config().network.replace(activation=activation)
    block = ConvBlock(config, 4, config.levels[0], residual=True)
    features = torch.randn(2, 4, 6, 8, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual, expected = block(features), formula(block.norm(block.convolution(features)) + features)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), features) for output in (actual, expected)))


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("dimensions", [2, 3])
def test_fusing_batch_norm_preserves_output(dimensions, activation):
    config = make_model_config(dimensions).network.replace(activation=activation)
    network = UNet(config, channel_count=1, output_count=2)
    images = torch.randn(2, 1, 6, 8, 8, generator=torch.Generator().manual_seed(0)) * 3 + 1
    for _ in range(5):
        network(images)
    torch.testing.assert_close(network.fuse_batch_norm()(images), network.eval()(images), atol=1e-5, rtol=1e-4)


def test_weight_init_scale_applies_to_inner_convolutions_only():
    default_config = make_model_config()
    scaled_config = default_config.replace(network=default_config.network.replace(weight_init_scale=0.5))
    default, scaled = (UNet.from_config(config).state_dict() for config in (default_config, scaled_config))
    for name, weight in default.items():
        is_inner = weight.ndim > 1 and name not in ("encoder.0.0.convolution.weight", "head.weight")
        assert torch.equal(scaled[name], weight / 2 if is_inner else weight), name


def test_pointwise_last_block_changes_only_the_full_resolution_decoder():
    config = make_model_config().network
    network = UNet(config.replace(levels=[*config.levels, config.levels[1]], pointwise_last_block=True), 1, 2)
    assert [block.convolution.kernel_size for block in network.decoder] == [(3, 3, 3), (1, 1, 1)]


def test_2d_output_depends_only_on_slice_and_context_slices():
    network = UNet.from_config(make_model_config(2)).eval()
    images = torch.zeros(1, 1, 9, 8, 8)
    perturbed = images.clone()
    perturbed[:, :, 4] = 1
    is_affected = (network(perturbed) - network(images)).abs().amax(dim=(0, 1, 3, 4)) > 0
    assert is_affected.tolist() == [False, False, True, True, True, False, False]


@pytest.mark.parametrize("is_pointwise", [False, True])
@pytest.mark.parametrize("dimensions", [2, 3])
def test_cost_model_matches_flop_and_weight_counts(dimensions, is_pointwise):
    config = make_model_config(dimensions).network.replace(dilations=(2, 4), pointwise_last_block=is_pointwise)
    network = UNet(config, channel_count=2, output_count=1)
    with FlopCounterMode(display=False) as counter:
        voxel_count = network(torch.zeros(1, 2, 8, 16, 16)).numel()
    cost = compute_forward_cost(config, channel_count=2)
    weight_count = sum(weight.numel() for weight in network.parameters() if weight.ndim > 1)
    assert cost.flops * voxel_count == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert cost.weight_count == pytest.approx(weight_count, rel=0.01)


def test_seed_determines_weights_without_changing_global_rng():
    rng_state = torch.get_rng_state()
    first, same_seed, other_seed = (UNet.from_config(make_model_config(), seed).head.weight for seed in (1, 1, 2))
    assert torch.equal(first, same_seed)
    assert not torch.equal(first, other_seed)
    assert torch.equal(rng_state, torch.get_rng_state())
