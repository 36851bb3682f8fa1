import pytest
import torch

from autoseg.networks.dynamic_unet import ChannelsLastInstanceNorm, Float32InputConvolution


@pytest.mark.parametrize("shape", [(1, 4, 32, 128, 128), (3, 4, 3, 5, 7)])
def test_instance_norm_is_accurate_with_large_constant_regions(shape):
    generator = torch.Generator().manual_seed(0)
    features = 1.3 + 0.1 * torch.randn(shape, generator=generator)
    features[:, :, : shape[2] // 2] = 1.7
    norm = torch.nn.InstanceNorm3d(4, affine=True).requires_grad_(False)
    norm.weight.uniform_(generator=generator)
    norm.bias.uniform_(generator=generator)
    expected = norm(features)
    output = ChannelsLastInstanceNorm(norm)(features.contiguous(memory_format=torch.channels_last_3d))
    torch.testing.assert_close(output, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("channel_count", [1, 2, 3])
def test_input_convolution_ignores_autocast(channel_count):
    convolution = torch.nn.Conv3d(channel_count, 4, (1, 3, 5), padding=(0, 1, 2), bias=False).requires_grad_(False)
    images = torch.randn(2, channel_count, 3, 6, 7).contiguous(memory_format=torch.channels_last_3d)
    with torch.autocast("cpu", torch.bfloat16):
        output = Float32InputConvolution(convolution)(images)
    torch.testing.assert_close(output, convolution(images))
