"""Check a GPU against the CPU, and time training and prediction beside nnU-Net, in under ten minutes.

    pip install dynamic-network-architectures
    python benchmarks/gpu.py Task04_Hippocampus [--streaming-command ENV/bin/nnUNetv2_predict_streaming] [--reduced]

It needs neither SimpleITK nor the DICOM libraries. `--reduced` scales every part down for a CPU.
The exit status is 1 if the device disagrees with the CPU or a part fails. Speed is reported but not checked.
"""

import argparse
import itertools
import json
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from chest_phantom import ORGANS, generate_chest_ct
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from speed_steps.generate_ct import TRAINING_GRID
from speed_steps.nnunet_model_steps import MODEL_DIRECTORY, write_model
from timing import time_autoseg, time_command
from torch.nn import functional

import autoseg
from autoseg.core.files import write_json
from autoseg.core.geometry import Geometry, Volume
from autoseg.core.parallel import map_cases
from autoseg.evaluation.metrics import compute_dice
from autoseg.evaluation.summary import Summary
from autoseg.io.images import write_image
from autoseg.networks.device import find_device, get_device_name, select_autocast_dtype
from autoseg.planning.cost_model import estimate_training_bytes
from autoseg.planning.rules.sizing import CAPACITY_TIERS
from autoseg.planning.task_planning import PlanResult
from autoseg.preprocessing.cache import CachedCase
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.training.acceleration import tune_device_for_training
from autoseg.training.data.loader import PatchBatch, PatchLoader
from autoseg.training.data.sampler import PatchSampler
from autoseg.training.distributed import DistributedContext
from autoseg.training.engine import TrainingEngine
from autoseg.training.profiling import build_probe_config, create_noise_case

CPU, CORE_COUNT, SCAN_COUNT = torch.device("cpu"), 4, 8
Measurements = dict[str, object]


@dataclass(frozen=True)
class GpuBenchmark:
    hippocampus_root: Path
    device: torch.device
    is_reduced: bool
    scratch_directory: Path
    streaming_command: Path | None

    def plan_task(self, dataset_root: Path, budget: str) -> PlanResult:
        return autoseg.plan(
            dataset_root, budget=budget, device=str(self.device), workdir=self.scratch_directory / "work"
        )

    def time_autoseg(self, *arguments: object) -> float:
        return time_autoseg(self.scratch_directory, *arguments, "--device", self.device).seconds

    def measure_step_seconds(self, run_step: Callable[[], object]) -> float:
        warmup_steps, timed_steps = (2, 2) if self.is_reduced else (10, 60)
        timestamps = []
        for step_count in (warmup_steps, timed_steps):
            for _ in range(step_count):
                run_step()
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
            timestamps.append(time.perf_counter())
        return (timestamps[1] - timestamps[0]) / timed_steps


def iterate_batches(
    model_config: ModelConfig, case: CachedCase, device: torch.device, resident: bool
) -> Iterator[PatchBatch]:
    sampler = PatchSampler([case], model_config, 0)
    return PatchLoader([case], model_config, device, resident)(map(sampler.sample_batch, itertools.count()))


@contextmanager
def forbid_synchronization(device: torch.device) -> Iterator[None]:
    """Raise on any host-device synchronization, except with float16, whose loss scaling must check for overflow."""
    is_enforced = device.type == "cuda" and select_autocast_dtype(device) != torch.float16
    try:
        if is_enforced:
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        if is_enforced:
            torch.cuda.set_sync_debug_mode("default")


def check_cpu_agreement(benchmark: GpuBenchmark) -> Measurements:
    """Compare five mixed-precision steps, with resident and with prefetched data, against float32 on the CPU."""
    channels = [ChannelConfig(name=str(index)) for index in range(4)]
    model_config = build_probe_config(3, CAPACITY_TIERS[0]).replace_steps(10**5).replace(channels=channels)
    case = create_noise_case(benchmark.scratch_directory / "agreement", model_config, (64, 64, 64))

    def run_steps(device: torch.device, dtype: torch.dtype, resident: bool) -> list[torch.Tensor]:
        engine = TrainingEngine(model_config, 0, DistributedContext(device), dtype)
        batches = iterate_batches(model_config, case, device, resident)
        samples = torch.cat([tensor.flatten() for tensor in engine.augmenter(next(batches))])
        losses = [engine.step(0, next(batches)).loss]
        with forbid_synchronization(device):
            losses += [engine.step(step, next(batches)).loss for step in range(1, 5)]
        return [samples.cpu(), torch.stack(losses).cpu()]

    expected = run_steps(CPU, torch.float32, False)
    runs = [
        run_steps(benchmark.device, select_autocast_dtype(benchmark.device), resident) for resident in (False, True)
    ]
    sample_error, loss_error = (
        max(float((actual[index] - expected[index]).abs().max()) for actual in runs) for index in range(2)
    )
    return {
        "max sample error": sample_error,
        "max loss error": loss_error,
        "passed": sample_error < 0.01 and loss_error < 0.02,
    }


def train_hippocampus(benchmark: GpuBenchmark) -> Measurements:
    """Time the whole `train` command against its budget, and compare the device's masks with the CPU's."""
    root, budget_seconds = benchmark.hippocampus_root, 25 if benchmark.is_reduced else 45
    plan_result = benchmark.plan_task(root, f"{budget_seconds}s")
    seconds = benchmark.time_autoseg("train", plan_result.folder, "3d", "fold0")
    fold_directory = plan_result.folder / "3d" / "fold0"
    predictors = [autoseg.Predictor(fold_directory, device=name) for name in (str(benchmark.device), "cpu")]
    agreements = []
    for case_name in plan_result.plan.folds[0][:5]:
        path = root / "imagesTr" / f"{case_name}.nii.gz"
        device_masks, cpu_masks = (predictor.predict(path).segmentation.masks for predictor in predictors)
        agreements += [compute_dice(mask, cpu_masks[name]) or 0 for name, mask in device_masks.items()]
    return {
        "steps": plan_result.plan.rationale["3d"]["steps"],
        "budget seconds": budget_seconds,
        "planned seconds": plan_result.plan.estimates["3d"].seconds,
        "seconds for fold 0": seconds,
        "Dice (nnU-Net's logs: 89.22)": 100 * Summary.load(fold_directory / "summary.json").mean_dice,
        "min Dice between device and CPU masks": 100 * min(agreements),
        "passed": min(agreements) > 0.99,
    }


def measure_capacity_tiers(benchmark: GpuBenchmark) -> Measurements:
    """Time steps at several capacity tiers, with sampling and augmentation, and without torch.compile."""
    measurements: Measurements = {}
    case = create_noise_case(
        benchmark.scratch_directory / "tiers", build_probe_config(3, CAPACITY_TIERS[0]), (200, 256, 256)
    )
    for spatial_dims, tier_index in [(3, 0)] if benchmark.is_reduced else [(3, 3), (2, 3), (3, 6), (2, 7), (3, 8)]:
        model_config = build_probe_config(spatial_dims, CAPACITY_TIERS[tier_index]).replace_steps(10**5)
        label = f"{model_config.training.batch_size} x {model_config.training.patch_size}"
        with tune_device_for_training(benchmark.device):
            measurements[label] = measure_step_cost(benchmark, model_config, case)
    return measurements


def measure_step_cost(benchmark: GpuBenchmark, model_config: ModelConfig, case: CachedCase) -> str:
    device = benchmark.device
    batches = iterate_batches(model_config, case, device, resident=True)
    batch, is_cuda = next(batches), device.type == "cuda"
    baseline_bytes = torch.cuda.memory_allocated(device) if is_cuda else 0
    engine = TrainingEngine(model_config, 0, DistributedContext(device), select_autocast_dtype(device))
    engine.step(0, batch)  # cuDNN benchmarks its algorithms here, with large workspaces
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    line = f"{1000 * benchmark.measure_step_seconds(lambda: engine.step(0, next(batches))):.1f} ms"
    if is_cuda:
        memory_ratio = estimate_training_bytes(model_config) / (
            torch.cuda.max_memory_allocated(device) - baseline_bytes
        )
        engine.configure_acceleration(0, batch, remaining_steps=0)
        graph_ms = 1000 * benchmark.measure_step_seconds(lambda: engine.step(0, next(batches)))
        line += f", CUDA graph {graph_ms:.1f} ms; estimated / measured memory {memory_ratio:.2f}"
    return line


def build_nnunet_step(device: torch.device, patch_edge: int) -> Callable[[], None]:
    """nnU-Net's default network and optimizer for this patch size, with deep supervision, on a preloaded batch."""
    stage_count = int(np.log2(patch_edge)) - 1
    network = PlainConvUNet(
        *(1, stage_count, [min(32 * 2**stage, 320) for stage in range(stage_count)], torch.nn.Conv3d, 3),
        *([1] + [2] * (stage_count - 1), 2, 4, 2),
        conv_bias=True,
        norm_op=torch.nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=torch.nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    ).to(device)
    is_cuda = device.type == "cuda"
    forward = torch.compile(network) if is_cuda else network
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.99, weight_decay=3e-5, nesterov=True)
    scaler = torch.amp.GradScaler(device.type, enabled=is_cuda)
    images = torch.randn(2, 1, *[patch_edge] * 3, device=device)
    labels = [torch.randint(4, (2, *[patch_edge >> level] * 3), device=device) for level in range(stage_count - 2)]
    masks = [functional.one_hot(label, 4).movedim(-1, 1).bool() for label in labels]

    def run_step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, enabled=is_cuda):
            loss = 0
            for level, (logits, label, mask) in enumerate(zip(forward(images), labels, masks, strict=False)):
                probabilities, axes = logits.softmax(1), (2, 3, 4)
                dice = 2 * (probabilities * mask).sum(axes) / (probabilities.sum(axes) + mask.sum(axes) + 1e-5)
                loss = loss + (functional.cross_entropy(logits, label) - dice[:, 1:].mean()) / 2**level
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 12)
        scaler.step(optimizer)
        scaler.update()

    return run_step


def write_thoracic_dataset(benchmark: GpuBenchmark) -> Path:
    """Write SCAN_COUNT generated CTs into scans/, and link each five times, since the case count affects the plan."""
    directory, shape = benchmark.scratch_directory, (200, 512, 512)
    root, spacing = directory / "Thorax", np.array(TRAINING_GRID[1])
    if benchmark.is_reduced:
        shape, spacing = (25, 64, 64), 8 * spacing
    geometry = Geometry.from_spacing(shape, spacing)

    def write_case(seed: int) -> None:
        ct, labels = generate_chest_ct(shape, geometry.spacing, seed)
        for array, source, target in ((ct, "scans", "imagesTr/{}_0000"), (labels, "masks", "labelsTr/{}")):
            write_image(source_path := directory / source / f"ct{seed}_0000.nii.gz", Volume(array, geometry))
            for copy_index in range(5):
                link_path = root / f"{target.format(f'ct{seed}x{copy_index}')}.nii.gz"
                link_path.parent.mkdir(parents=True, exist_ok=True)
                link_path.hardlink_to(source_path)

    map_cases(write_case, range(SCAN_COUNT), "Writing")
    label_values = {name: value for value, name in enumerate(["background", *ORGANS])}
    write_json(root / "dataset.json", {"channel_names": {"0": "CT"}, "labels": label_values, "file_ending": ".nii.gz"})
    return root


def measure_throughput(benchmark: GpuBenchmark, model_config: ModelConfig) -> Measurements:
    """autoseg's steps include sampling and augmentation, and nnU-Net's do not."""
    device, training, nnunet_edge = benchmark.device, model_config.training, 32 if benchmark.is_reduced else 128
    case = create_noise_case(benchmark.scratch_directory / "throughput", model_config, np.add(training.patch_size, 64))
    measurements: Measurements = {
        "plan": f"{training.total_steps} steps of {training.batch_size} x {training.patch_size}"
    }
    for name, resident in (("data on the device", True), ("data prefetched", False)):
        with tune_device_for_training(device):
            engine = TrainingEngine(model_config, 0, DistributedContext(device), select_autocast_dtype(device))
            batches = iterate_batches(model_config, case, device, resident)
            engine.configure_acceleration(0, next(batches), training.total_steps)
            seconds = benchmark.measure_step_seconds(
                lambda engine=engine, batches=batches: engine.step(0, next(batches))
            )
        measurements[f"million voxels per second, {name}"] = (
            training.batch_size * math.prod(training.patch_size) / seconds / 1e6
        )
    with tune_device_for_training(device):
        seconds = benchmark.measure_step_seconds(build_nnunet_step(device, nnunet_edge))
    return measurements | {"million voxels per second, nnU-Net": 2 * nnunet_edge**3 / seconds / 1e6}


def measure_thorax(benchmark: GpuBenchmark) -> Measurements:
    """Use the plan for four minutes. Its fold is trained briefly, since the masks affect the prediction time."""
    directory, device = benchmark.scratch_directory, str(benchmark.device)
    plan_result = benchmark.plan_task(write_thoracic_dataset(benchmark), "30s" if benchmark.is_reduced else "4min")
    (fold,) = autoseg.train(plan_result.folder, "3d", "fold0", steps=60 if benchmark.is_reduced else 400, device=device)
    predictor, seconds = autoseg.Predictor(fold.folder, device=device), []
    for path in sorted((directory / "scans").iterdir())[:4]:
        start_time = time.perf_counter()
        predictor.predict(path).save(directory / "mask.nii.gz", overwrite=True)
        seconds.append(time.perf_counter() - start_time)
    measurements: Measurements = {
        "Dice of this fold": 100 * fold.summary.mean_dice,
        "seconds for one CT, model loaded, file to file": float(np.median(seconds[1:])),
        f"seconds for {SCAN_COUNT} CTs, whole command": benchmark.time_autoseg(
            "predict", "-i", "scans", "-o", "out", "-m", fold.folder
        ),
    }
    if benchmark.streaming_command:
        with chdir(directory):
            write_model()
        os.environ |= {f"nnUNet_{name}": str(directory / name) for name in ("raw", "preprocessed", "results")}
        arguments = ["-d", MODEL_DIRECTORY.parent.name, "-c", "3d_fullres", "-f", 0, "--disable_tta"]
        arguments += [
            "-chk",
            "checkpoint_final.pth",
            "-i",
            "scans",
            "-o",
            "nnunet_out",
            "-device",
            benchmark.device.type,
        ]
        nnunet_run = time_command(directory, benchmark.streaming_command, *arguments)
        measurements[f"seconds for {SCAN_COUNT} CTs, nnU-Net's default network, streaming"] = nnunet_run.seconds
    return measurements | measure_throughput(benchmark, plan_result.plan.get_model_config("3d"))


def main() -> None:
    parts = {
        "agreement": check_cpu_agreement,
        "sizes": measure_capacity_tiers,
        "hippocampus": train_hippocampus,
        "thorax": measure_thorax,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("hippocampus", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--streaming-command", type=Path, help="nnUNetv2_predict_streaming of nnU-Net 2.9")
    parser.add_argument("--reduced", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORE_COUNT])
    torch.set_num_threads(min(CORE_COUNT, torch.get_num_threads()))
    device = find_device(options.device)
    results: dict[str, Measurements] = {"run": {"device": get_device_name(device), "torch": torch.__version__}}
    print(results["run"])
    with tempfile.TemporaryDirectory() as scratch_directory:
        benchmark = GpuBenchmark(
            options.hippocampus, device, options.reduced, Path(scratch_directory), options.streaming_command
        )
        for name in options.parts:
            start_time = time.perf_counter()
            try:
                results[name] = parts[name](benchmark)
            except Exception:  # GPU time is expensive, so the other parts still run
                results[name] = {"error": traceback.format_exc(), "passed": False}
            print(f"{name} ({time.perf_counter() - start_time:.0f} s)")
            for label, value in results[name].items():
                print(f"  {label}: {value:.4g}" if isinstance(value, float) else f"  {label}: {value}", flush=True)
            options.output.write_text(json.dumps(results, indent=2))
    sys.exit(not all(measurements.get("passed", True) for measurements in results.values()))


if __name__ == "__main__":
    main()
