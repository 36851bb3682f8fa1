import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from autoseg.core.errors import InputError
from autoseg.networks.unet import UNet
from autoseg.planning.cost_model import compute_forward_cost
from tests.planning.fingerprints import (
    CT_PERCENTILES,
    POSITIVE_PERCENTILES,
    make_fingerprint,
    make_structure,
    plan_fingerprint,
)

FINGERPRINTS = {
    "ren2021": make_fingerprint(
        channels={"CT": CT_PERCENTILES} | dict.fromkeys(["PET", "T1", "T2"], POSITIVE_PERCENTILES)
    ),
    "vesal2019": make_fingerprint(
        dict.fromkeys("abcd", make_structure()), [(180, 512, 512)] * 40, [(2.5, 0.98, 0.98)] * 40
    ),
}


def plan_preset(preset, profile="gpu-24gb", budget=None):
    return plan_fingerprint(FINGERPRINTS[preset], profile, budget, preset_name=preset)


def get_convolution_channels(network):
    layer_types = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
    return [(layer.in_channels, layer.out_channels) for layer in network.modules() if isinstance(layer, layer_types)]


def build_reduced_network(preset):
    plan = plan_preset(preset, "laptop", 120)
    return UNet.from_config(plan.get_model_config(plan.recommended)).double().eval()


def apply_conv_norm(block, features):
    return block.norm(block.convolution(features))


def test_ren2021_has_published_hyperparameters():
    config = plan_preset("ren2021").get_model_config("3d")
    (stage,) = config.training.stages
    assert config.grid.spacing == (1, 1, 1)
    assert config.training.patch_size == (64, 128, 128)
    assert config.training.batch_size == 2
    assert stage.steps == 60 * 16 * 64 // 2
    assert stage.steps == 60 * stage.validation.interval_steps
    assert stage.optimizer.muon_learning_rate is None
    assert stage.optimizer.adam_learning_rate == 3e-5
    assert (stage.loss.focal_weight, stage.loss.dice_weight, stage.loss.cross_entropy_weight) == (1, 1, 0)
    assert all(channel.normalization.scale is None for channel in config.channels)
    with torch.device("meta"):
        assert get_convolution_channels(UNet.from_config(config)) == [
            *[(4, 64), (64, 64), (64, 128), (128, 128), (128, 256), (256, 256), (256, 512), (512, 512)],
            *[(512, 256), (256, 128), (128, 64)],
            *[(256, 256), (128, 128), (64, 64)] * 2,
            (64, 2),
        ]


def test_ren2021_has_published_architecture():
    network, images = build_reduced_network("ren2021"), torch.randn(1, 4, 8, 16, 16).double()

    def apply_residual_block(first, second, features):
        features = apply_conv_norm(first, features).relu()
        return (apply_conv_norm(second, features) + features).relu()

    features, skips = images, []
    for depth, level in enumerate(network.encoder):
        features = apply_residual_block(*level, functional.max_pool3d(features, 2) if depth else features)
        skips.append(features)
    decoder_levels = zip(network.upsample, network.decoder, network.refine, skips[2::-1], strict=True)
    for upsample, first, (second,), skip in decoder_levels:
        features = apply_residual_block(first, second, upsample(features) + skip)
    torch.testing.assert_close(network(images), network.head(features))


def test_vesal2019_has_published_hyperparameters():
    config = plan_preset("vesal2019").get_model_config("2d")
    dice_stage, tversky_stage = config.training.stages
    assert config.grid.crop_size == (288, 288)
    assert config.inference.keep_largest_component
    assert config.channels[0].normalization.clahe
    assert dice_stage.augmentation.affine_probability == 0
    assert (dice_stage.loss.dice_weight, dice_stage.loss.tversky_weight) == (1, 0)
    assert dice_stage.optimizer.adam_learning_rate == 1e-4
    assert dice_stage.validation.learning_rate_decay_factor == 0.2
    assert dice_stage.validation.early_stopping_validation_count
    assert (tversky_stage.loss.dice_weight, tversky_stage.loss.tversky_weight) == (0, 1)
    assert tversky_stage.steps == 50 * 32 * 180 // 8
    assert tversky_stage.validation.early_stopping_validation_count is None
    with torch.device("meta"):
        assert get_convolution_channels(UNet.from_config(config)) == [
            *[(2, 32), (32, 32), (34, 64), (64, 64), (98, 128), (128, 128), (226, 256), (256, 256)],
            *[(482, 512), (512, 512), (512, 512), (512, 512)],
            *[(512, 256), (256, 128), (128, 64), (64, 32)],
            *[(256 + 482, 256), (128 + 226, 128), (64 + 98, 64), (32 + 34, 32)],
            *[(256, 256), (128, 128), (64, 64), (32, 32)],
            (32, 5),
        ]


def test_vesal2019_has_published_architecture():
    network, images = build_reduced_network("vesal2019"), torch.randn(1, 1, 1, 80, 80).double()

    def apply_double_conv(first, second, features):
        return apply_conv_norm(second, apply_conv_norm(first, features).relu()).relu()

    features, skips = torch.cat([images[0], torch.zeros_like(images[0])], dim=1), []
    *encoder_levels, bottleneck = network.encoder
    for first, second in encoder_levels:
        skips.append(torch.cat([features, apply_double_conv(first, second, features)], dim=1))
        features = functional.max_pool2d(skips[-1], 2)
    assert [block.convolution.dilation for block in bottleneck] == [(1, 1), (2, 2), (3, 3), (4, 4)]
    features = sum([features := apply_conv_norm(block, features).relu() for block in bottleneck])
    decoder_levels = zip(network.upsample, network.decoder, network.refine, skips[::-1], strict=True)
    for upsample, first, (second,), skip in decoder_levels:
        features = apply_double_conv(first, second, torch.cat([upsample(features), skip], dim=1))
    torch.testing.assert_close(network(images)[:, :, 0], network.head(features))


@pytest.mark.parametrize("preset", FINGERPRINTS)
def test_cost_model_matches_measured_flops(preset):
    network, channel_count = build_reduced_network(preset), len(FINGERPRINTS[preset].channels)
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, channel_count, 8, 16, 16).double())
    estimated_flops = compute_forward_cost(network.config, channel_count).flops * 8 * 16 * 16
    assert estimated_flops == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("preset", FINGERPRINTS)
def test_budget_reduces_preset_at_constant_field_of_view(preset):
    published, reduced = plan_preset(preset), plan_preset(preset, "laptop", 1800)
    name = published.recommended
    assert published.rationale[name]["size"] == "as in the paper"
    assert 1400 < reduced.estimates[name].seconds <= 1800
    assert "REDUCED" in reduced.rationale[name]["size"]
    assert "REDUCED" in reduced.rationale[name]["steps"]
    published_field_of_view, reduced_field_of_view = (
        np.multiply(plan.configurations[name].training.patch_size, plan.configurations[name].grid.spacing)
        for plan in (published, reduced)
    )
    assert published_field_of_view == pytest.approx(reduced_field_of_view, rel=0.01)


def test_step_override_scales_all_stages():
    training = plan_preset("vesal2019").get_model_config("2d").replace_steps(10).training
    assert [stage.steps for stage in training.stages] == [10, 5]


def test_unknown_preset_is_rejected():
    with pytest.raises(InputError, match="ren2021, vesal2019"):
        plan_fingerprint(FINGERPRINTS["ren2021"], preset_name="ren")


def test_insufficient_budget_is_rejected():
    with pytest.raises(InputError, match="too short"):
        plan_preset("ren2021", "laptop", 5)


def test_3d_preset_rejects_2d_images():
    with pytest.raises(InputError, match="single slice"):
        plan_fingerprint(make_fingerprint(shapes=[(1, 256, 256)] * 20), preset_name="ren2021")
