"""Export of a network to ONNX with dynamic spatial axes, verified against PyTorch."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from autoseg.core.errors import AutosegError, InputError
from autoseg.networks.unet import UNet

INPUT_NAME = "images"
OUTPUT_NAME = "logits"
OPSET_VERSION = 18
# Relative to the largest absolute logit. float32 rounding accounts for about 1% of this.
RELATIVE_TOLERANCE = 1e-4

_DYNAMIC_AXES = {2: "depth", 3: "height", 4: "width"}


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(f"--onnx requires the extra `onnx`. Install it with `pip install {' '.join(missing)}`.")


def to_onnx(network: UNet, channel_count: int) -> tuple[bytes, float]:
    """Return the serialized model, and its maximum relative error at input shapes other than the traced one."""
    network = network.fuse_batch_norm()
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            network,
            (_make_random_input(network, channel_count, (3, 4, 5)),),
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            dynamic_shapes=(dict.fromkeys(_DYNAMIC_AXES, torch.export.Dim.AUTO),),
            opset_version=OPSET_VERSION,
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto  # type: ignore[union-attr]
    graph = proto.graph
    # The exporter records the source file and line of every operation, which would leak local paths.
    for message in (proto, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        message.ClearField("metadata_props")
        message.ClearField("doc_string")
    graph.ClearField("value_info")
    for value in (*graph.input, *graph.output):
        for axis, name in _DYNAMIC_AXES.items():
            excludes_context = value.name == OUTPUT_NAME and axis == 2 and network.config.context_slice_count
            value.type.tensor_type.shape.dim[axis].dim_param = "inner_depth" if excludes_context else name
    content = proto.SerializeToString()
    return content, check_onnx(content, network, channel_count)


def check_onnx(content: bytes, network: UNet, channel_count: int) -> float:
    """Return the maximum relative error against `network`. Raise AutosegError if it exceeds the tolerance."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    max_error = 0.0
    for multiples in ((1, 1, 1), (4, 3, 2), (2, 5, 3)):
        images = _make_random_input(network, channel_count, multiples)
        with torch.inference_mode():
            expected = network(images).numpy()
        (actual,) = session.run(None, {INPUT_NAME: images.numpy()})
        error = np.abs(actual - expected).max() / np.abs(expected).max() if actual.shape == expected.shape else np.inf
        if not error <= RELATIVE_TOLERANCE:
            raise AutosegError(
                f"The ONNX network differs from PyTorch's by a relative error of {error:.2g} (tolerance "
                f"{RELATIVE_TOLERANCE:g}) for input shape {list(images.shape)}. "
                "Export without --onnx, or try other versions of torch and onnxruntime."
            )
        max_error = max(max_error, float(error))
    return max_error


def _make_random_input(network: UNet, channel_count: int, multiples: tuple[int, int, int]) -> torch.Tensor:
    depth, height, width = np.multiply(network.config.size_divisor, multiples).tolist()
    shape = (1, channel_count, depth + 2 * network.config.context_slice_count, height, width)
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """The exporter warns about its internals, and about libraries that this network does not use."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
