"""Training on accelerators: cuDNN autotuning, torch.compile, CUDA graphs, and a check against the CPU."""

import copy
import gc
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from autoseg.core.errors import AutosegError
from autoseg.networks.device import autocast

logger = logging.getLogger(__name__)

# Compilation takes about a minute, so shorter runs do not gain from it.
_MIN_RUN_SECONDS_TO_COMPILE = 600
_BENCHMARK_REPEAT_COUNT = 5
_MIN_GRADIENT_SIMILARITY = 0.95
_MAX_GRADIENT_ERROR = 0.05
# In these calls the optimizers allocate their state and cuDNN selects its algorithms. A graph can capture neither.
_WARMUP_CALL_COUNT = 2


def compile_if_faster(network: nn.Module, images: Tensor, dtype: torch.dtype, steps: int) -> Callable[..., Tensor]:
    """Return the compiled network if the run is long and it works, matches eager mode and is faster; else `network`."""
    state = copy.deepcopy(network.state_dict())
    try:
        expected_gradient, eager_seconds = _benchmark_pass(network, network, images, dtype)
        if steps * eager_seconds < _MIN_RUN_SECONDS_TO_COMPILE:
            return network
        try:
            compiled = torch.compile(network, dynamic=False)
            gradient, compiled_seconds = _benchmark_pass(compiled, network, images, dtype)
        except Exception as error:  # a missing compiler raises no specific type
            logger.info("torch.compile failed, so training runs in eager mode: %s", str(error).partition("\n")[0])
            return network
        similarity = torch.cosine_similarity(gradient, expected_gradient, dim=0)
        if similarity > _MIN_GRADIENT_SIMILARITY and compiled_seconds < eager_seconds:
            logger.info("Using torch.compile (speedup %.1fx).", eager_seconds / compiled_seconds)
            return compiled
        return network
    finally:
        network.load_state_dict(state)  # the benchmark updated the batch normalization statistics
        network.zero_grad()


def check_gradient_against_cpu(network: nn.Module, cpu_network: nn.Module, images: Tensor) -> None:
    """Raise AutosegError unless both networks, which have equal weights, give the same float32 gradient."""
    state = copy.deepcopy(network.state_dict())
    gradient, _ = _benchmark_pass(network, network, images, torch.float32, repeat_count=1)
    network.load_state_dict(state)
    network.zero_grad()
    expected_gradient, _ = _benchmark_pass(cpu_network, cpu_network, images.cpu(), torch.float32, repeat_count=1)
    relative_error = float((gradient - expected_gradient).norm() / expected_gradient.norm())
    if not relative_error <= _MAX_GRADIENT_ERROR:
        raise AutosegError(
            f"The gradient on {images.device} differs from the CPU's by {relative_error:.0%}, so training would give a "
            "wrong model. Update PyTorch, or pass --device cpu."
        )


def _benchmark_pass(
    forward: Callable[..., Tensor],
    network: nn.Module,
    images: Tensor,
    dtype: torch.dtype,
    repeat_count: int = _BENCHMARK_REPEAT_COUNT,
) -> tuple[Tensor, float]:
    """Return the flattened gradient of a forward and backward pass, and its minimum duration in seconds."""
    durations = []
    for _ in range(repeat_count):
        network.zero_grad()
        start_time = time.perf_counter()
        with autocast(images.device, dtype):
            logits = forward(images)
        (logits.float().square().mean() * 1024).backward()  # scaled, or the gradient would underflow in float16
        gradient = torch.cat(
            [weight.grad.flatten() for weight in network.parameters() if weight.grad is not None]
        ).cpu()
        durations.append(time.perf_counter() - start_time)
        del logits
    return gradient, min(durations)


@contextmanager
def tune_device_for_training(device: torch.device) -> Iterator[None]:
    """On CUDA, make `device` current and enable cuDNN autotuning. Release cached memory on entry and on exit."""
    if device.type != "cuda":
        yield
        return
    previous_benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with torch.cuda.device(device):
            release_memory(device)
            yield
    finally:
        torch.backends.cudnn.benchmark = previous_benchmark
        release_memory(device)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()  # a reference cycle keeps a CUDA graph's memory pool alive
        torch.cuda.empty_cache()


class CudaGraphWrapper:
    """Captures a function of fixed-shape tensors as a CUDA graph, after which its Python code no longer runs.

    Without a graph, the launch overhead of a training step's many small kernels leaves the GPU mostly idle. If the
    capture fails, `on_capture_failure` discards what the aborted call left behind, and all calls run in eager mode.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], on_capture_failure: Callable[[], None]) -> None:
        self.function, self.on_capture_failure = function, on_capture_failure
        self.call_count = 0
        self.stream = torch.cuda.Stream()  # the default stream cannot be captured
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        self.call_count += 1
        if self.call_count <= _WARMUP_CALL_COUNT:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = self.function(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if self.call_count == _WARMUP_CALL_COUNT + 1:
            self._capture_graph(inputs)
        if self.graph is None:
            return self.function(*inputs)
        for static_input, new_input in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(new_input)
        self.graph.replay()
        return [output.clone() for output in self.static_outputs]

    def _capture_graph(self, inputs: Sequence[Tensor]) -> None:
        graph, previous_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # "thread_local", because the loader's threads pin memory during the capture.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                self.static_outputs = self.function(*inputs)
        except RuntimeError as error:
            logger.info("CUDA graph capture failed, so training runs in eager mode: %s", str(error).partition("\n")[0])
            torch.cuda.set_stream(previous_stream)  # a failed capture leaves its stream current
            self.on_capture_failure()
        else:
            self.graph, self.static_inputs = graph, inputs
