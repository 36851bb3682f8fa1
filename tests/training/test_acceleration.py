import copy
import time
from unittest import mock

import pytest
import torch

from autoseg.core.errors import AutosegError
from autoseg.networks.unet import UNet
from autoseg.training.acceleration import CudaGraphWrapper, check_gradient_against_cpu, compile_if_faster
from tests.support import make_model_config


class FakeClock:
    """Advances only during a forward pass."""

    now = 0.0

    def add_duration(self, seconds, forward):
        def run_forward(images):
            self.now += seconds
            return forward(images)

        return run_forward


@pytest.mark.parametrize(
    ("behavior", "steps", "is_compiled"),
    [("fast", 900, True), ("fast", 100, False), ("slow", 900, False), ("wrong", 900, False), ("raises", 900, False)],
)
def test_compiled_network_is_used_only_if_correct_and_faster(monkeypatch, behavior, steps, is_compiled):
    clock, network = FakeClock(), UNet.from_config(make_model_config())
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    eager_forward, initial_state = network.forward, copy.deepcopy(network.state_dict())
    network.forward = clock.add_duration(1, eager_forward)

    def compile_mock(network, **options):
        if behavior == "raises":
            raise RuntimeError("no compiler")
        forward = (lambda images: eager_forward(images) - 5) if behavior == "wrong" else eager_forward
        return clock.add_duration(2 if behavior == "slow" else 0.5, forward)

    monkeypatch.setattr(torch, "compile", compile_mock)
    images = torch.randn(2, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    assert (compile_if_faster(network, images, torch.float32, steps) is not network) == is_compiled
    torch.testing.assert_close(network.state_dict(), initial_state, atol=0, rtol=0)
    assert all(weight.grad is None for weight in network.parameters())


def test_gradient_check_accepts_contiguous_layout_and_rejects_wrong_gradients():
    network, cpu_network = (UNet.from_config(make_model_config()) for _ in range(2))
    network.memory_format = torch.contiguous_format
    network.to(memory_format=network.memory_format)
    initial_state = copy.deepcopy(network.state_dict())
    images = torch.randn(2, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))
    check_gradient_against_cpu(network, cpu_network, images)
    torch.testing.assert_close(network.state_dict(), initial_state, atol=0, rtol=0)
    network.head.weight.register_hook(torch.neg)
    with pytest.raises(AutosegError, match="--device cpu"):
        check_gradient_against_cpu(network, cpu_network, images)


def test_failed_graph_capture_falls_back_to_eager_mode():
    on_capture_failure = mock.Mock()
    with mock.patch.object(torch, "cuda") as cuda:
        cuda.graph.side_effect = RuntimeError("operation not permitted when stream is capturing")
        wrapper = CudaGraphWrapper(lambda value: [2 * value], on_capture_failure)
        outputs = [wrapper(value) for value in range(5)]
    assert outputs == [[0], [2], [4], [6], [8]]
    on_capture_failure.assert_called_once()
