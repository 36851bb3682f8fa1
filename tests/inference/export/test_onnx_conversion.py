import io

import pytest

from autoseg import AutosegError
from autoseg.networks.onnx_export import check_onnx, to_onnx
from autoseg.networks.unet import UNet
from tests.support import make_model_config


def test_2d_network_converts_with_dynamic_shapes_and_different_weights_fail_check():
    import onnx

    network, other_network = (UNet.from_config(make_model_config(2), seed) for seed in (0, 1))
    content, _ = to_onnx(network, channel_count=1)
    onnx.checker.check_model(onnx.load(io.BytesIO(content)), full_check=True)
    with pytest.raises(AutosegError, match="differs from PyTorch's"):
        check_onnx(content, other_network.fuse_batch_norm(), channel_count=1)
