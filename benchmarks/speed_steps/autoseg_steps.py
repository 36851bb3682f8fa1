"""autoseg's steps: python -m speed_steps.autoseg_steps predict|overhead|convolutions|preprocess|metrics [NAME]"""

import atexit
import importlib
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

from timing import read_clock, record_seconds


def schedule_every_window(inferer: Any, images: Any, region: Any, aggregator: Any, uncertainties: Any) -> None:
    """Replaces `SlidingWindowInferer._screen_region`. The windows in the air around the body run too."""
    aggregator.schedule_region(tuple(slice(0, size) for size in images.shape[1:]))


def _patch_inferer(image_name: str, measurements: dict[str, Any], run_network: bool = True) -> None:
    """Overwrite the output of every forward pass with synthetic logits, and count the windows."""
    import numpy as np

    from autoseg.core.segmentation import Crop
    from autoseg.inference.sliding_window.forward import ForwardPasses
    from autoseg.inference.sliding_window.inferer import SlidingWindowInferer
    from speed_steps.synthetic_logits import overwrite_logits

    target_array = np.load(f"{image_name}.resized_targets.npy")
    targets, current_bboxes = Crop(tuple(slice(0, size) for size in target_array.shape), target_array), []
    extract_patches, compute_logits = ForwardPasses._extract_patches, ForwardPasses._compute_logits
    run_windows, screen_region = SlidingWindowInferer._run_windows, SlidingWindowInferer._screen_region

    def extract_and_record_patches(self: ForwardPasses, images: Any, bboxes: Any) -> Any:
        current_bboxes[:] = bboxes
        return extract_patches(self, images, bboxes)

    def compute_synthetic_logits(self: ForwardPasses, network: Any, batch: Any, *args: Any) -> Any:
        shape = len(batch), self.output_layout.channel_count, *batch.shape[2:]
        logits = compute_logits(self, network, batch, *args) if run_network else batch.new_empty(shape)
        for patch_logits, bbox in zip(logits, current_bboxes, strict=True):
            overwrite_logits(patch_logits, targets.to_array(bbox))
        return logits

    def run_and_count_windows(self: SlidingWindowInferer, images: Any, aggregator: Any, *args: Any) -> None:
        run_windows(self, images, aggregator, *args)
        is_aggregated = aggregator._is_aggregated
        measurements.update({"windows": is_aggregated.size, "windows run": int(is_aggregated.sum())})
        measurements.update(patch_size=self.patch_size, shape=target_array.shape)

    def screen_and_time(self: SlidingWindowInferer, *args: Any) -> None:
        with record_seconds(measurements, "screening seconds"):
            screen_region(self, *args)

    SlidingWindowInferer._screen_region = screen_and_time
    ForwardPasses._extract_patches = extract_and_record_patches
    ForwardPasses._compute_logits = compute_synthetic_logits
    SlidingWindowInferer._run_windows = run_and_count_windows


def run_predict_command(image_name: str, windows: str = "screened") -> None:
    """Run the CLI, so that the timing includes start-up. `windows` is "screened" or "all"."""
    from autoseg.cli.main import main
    from autoseg.inference.sliding_window.inferer import SlidingWindowInferer

    if windows == "all":
        SlidingWindowInferer._screen_region = schedule_every_window
    measurements: dict[str, Any] = {}
    _patch_inferer(image_name, measurements)
    atexit.register(lambda: print(json.dumps(measurements)))
    model_path = f"{image_name}.safetensors"
    sys.argv = ["autoseg", "predict", "-i", image_name, "-o", "out", "-m", model_path, "--device", "cpu"]
    main()


def _import_lazy_modules() -> None:
    """For timings that exclude start-up in both tools."""
    for name in ("autoseg.io.formats.nifti", "scipy.ndimage", "scipy.sparse.csgraph", "scipy.spatial"):
        importlib.import_module(name)


def measure_overhead() -> dict[str, Any]:
    """Return the seconds of every phase of a prediction except the network."""
    import torch

    from autoseg.core.dataset import ImageSource
    from autoseg.inference.ensemble import Ensemble, combine_probabilities
    from autoseg.inference.model import Model
    from autoseg.inference.quality.input_checks import ImageSummary
    from autoseg.inference.result import create_mask_writers
    from autoseg.io.images import read_channels
    from autoseg.preprocessing.preprocessor import preprocess_case

    ensemble, path = Ensemble([Model.load(Path("scan.safetensors"))], torch.device("cpu")), Path("scan/ct_0000.nii.gz")
    (inferer,), seconds = ensemble.inferers, {}
    _import_lazy_modules()
    with record_seconds(seconds, "read"):
        volumes = read_channels({"CT": ImageSource(path=path)})
    with record_seconds(seconds, "check"):
        ensemble.find_input_errors({name: ImageSummary.from_volume(volume) for name, volume in volumes.items()})
    with record_seconds(seconds, "preprocess"):
        preprocessed = preprocess_case(volumes, inferer.model_config, {})
    _patch_inferer("scan", {}, run_network=False)
    probabilities = inferer(preprocessed)
    with record_seconds(seconds, "resample back"):
        prediction = combine_probabilities(
            [probabilities], ensemble.structures, volumes["CT"].geometry, ensemble.postprocessor
        )
    with record_seconds(seconds, "write"):
        writers = create_mask_writers("prediction", path, prediction.segmentation, ensemble.structures)
        for file_name, write_file in writers.items():
            write_file(Path(file_name))
    return seconds


def measure_convolutions(model_path: str) -> dict[str, Any]:
    """Return the GFLOP/s of all convolutions on one batch of windows, and of the fastest matrix product."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from autoseg.inference.model import Model
    from autoseg.networks.device import select_autocast_dtype

    model, dtype = Model.load(Path(model_path)), select_autocast_dtype(torch.device("cpu"))
    network, config = model.network.fuse_batch_norm().to(dtype), model.record.config
    patch_size = config.training.patch_size
    batch = torch.randn(max(1, 64**3 // math.prod(patch_size)), len(config.channels), *patch_size, dtype=dtype)
    with FlopCounterMode(display=False) as counter:
        network(batch)
    signed_timestamps: list[float] = []  # start times are negated, so the sum is the elapsed time
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
            layer.register_forward_pre_hook(lambda *_: signed_timestamps.append(-read_clock()))
            layer.register_forward_hook(lambda *_: signed_timestamps.append(read_clock()))
    convolution_gflops, matmul_gflops = [], []
    for size in (1024, 2048, 3072):
        for _ in range(6):  # consecutively, as in a prediction
            network(batch)
            convolution_gflops.append(counter.get_total_flops() / math.fsum(signed_timestamps) / 1e9)
            signed_timestamps.clear()
        matrix = torch.randn(size, size, dtype=dtype)
        for operand in (matrix, matrix.T) * 3:
            start_time = read_clock()
            matrix @ operand
            matmul_gflops.append(2 * size**3 / (read_clock() - start_time) / 1e9)
    return {
        "convolutions": statistics.median(convolution_gflops),
        "matmul": max(matmul_gflops),
        "dtype": str(dtype).removeprefix("torch."),
    }


def preprocess_dataset(task_name: str) -> None:
    """autoseg does this at the start of `train`, and nnU-Net during planning."""
    from autoseg.core.parallel import map_cases
    from autoseg.planning.task_context import open_task

    context = open_task(task_name, None)
    model_config = context.plan.get_model_config("3d")
    map_cases(lambda case: context.get_cached_case(case, model_config), context.dataset.cases, "Preprocessing")


def measure_metrics() -> dict[str, Any]:
    import numpy as np

    from autoseg.core.geometry import Geometry
    from autoseg.core.segmentation import Segmentation, split_label_map
    from autoseg.evaluation.metrics import compute_case_metrics

    _import_lazy_modules()
    pair, measurements = dict(np.load("pair.npz")), {}
    geometry = Geometry.from_spacing(pair["reference"].shape, pair["spacing"])
    label_values = {str(value): [value] for value in range(1, 5)}
    with record_seconds(measurements, "seconds"):
        prediction, reference = (
            Segmentation.from_label_masks(geometry, split_label_map(pair[name]), label_values)
            for name in ("prediction", "reference")
        )
        rows = compute_case_metrics("", prediction, reference)
    return measurements | {"dice": [row.dice for row in rows]}


if __name__ == "__main__":
    steps = {
        "predict": run_predict_command,
        "overhead": measure_overhead,
        "convolutions": measure_convolutions,
        "preprocess": preprocess_dataset,
        "metrics": measure_metrics,
    }
    print(json.dumps(steps[sys.argv[1]](*sys.argv[2:])))
