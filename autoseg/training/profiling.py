"""Device profiles: finding the one to plan with, and measuring a device by timing real training steps.

torch and the training code are imported only when needed, so that `plan --profile` starts quickly.
"""

import importlib.util
import itertools
import logging
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import psutil

from autoseg.core.dataset import Structure, get_structure_groups
from autoseg.core.errors import InputError
from autoseg.core.files import compute_content_hash, encode_file_name, read_json, write_json
from autoseg.planning.cost_model import RUNTIME_BYTES, compute_step_cost, estimate_training_bytes
from autoseg.planning.rules.geometry import DatasetGeometry
from autoseg.planning.rules.sizing import CAPACITY_TIERS, AugmentationStatistics, CapacityTier, build_configuration
from autoseg.preprocessing.cache import CachedCase, write_cached_case
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.schemas.task import BUILT_IN_PROFILES, DeviceProfile
from autoseg.schemas.versioning import compute_config_hash

if TYPE_CHECKING:
    import torch

    from autoseg.training.losses import LossOutput

logger = logging.getLogger(__name__)

# Spatial dimensions and capacity. They vary in size and width, so that the three cost terms are identifiable.
_PROBES = {
    "cpu": [
        (3, CAPACITY_TIERS[0]),
        (3, CAPACITY_TIERS[2]),
        (2, CAPACITY_TIERS[2]),
        (3, CapacityTier(2 * 40**3, 32, 2, 0)),
    ],
    "gpu": [(3, CAPACITY_TIERS[0]), (3, CAPACITY_TIERS[4]), (2, CAPACITY_TIERS[7]), (3, CAPACITY_TIERS[7])],
}
# Each config is timed in rounds of at least one step, until it has had both this many rounds and this much time.
_MIN_ROUND_COUNT = 2
_PROBE_SECONDS, _CALIBRATION_SECONDS = 0.5, 1.0
_TIMED_SAMPLING_STEP_COUNT = 200
# A run also spends time on its validation curve, checkpoints and plots.
_MONITORING_FACTOR = 1.04
# The fraction of a step that does not parallelize over threads (Amdahl's law).
_SERIAL_FRACTION = 0.15


def find_profile(name: str | None, device: str | None, workdir: Path) -> DeviceProfile:
    """Return the profile with this name or path. If `name` is None, return that of `device`, measured on first use."""
    profile_directory = workdir / "profiles"
    if name is not None:
        for path in (Path(name), profile_directory / f"{encode_file_name(name)}.json"):
            if path.is_file():
                return DeviceProfile.load(path)
        if name not in BUILT_IN_PROFILES:
            choices = [*BUILT_IN_PROFILES, *(path.stem for path in sorted(profile_directory.glob("[!.]*.json")))]
            raise InputError(
                f"There is no profile {name}. Pass --profile the path of a profile, or one of: {'; '.join(choices)}."
            )
        return BUILT_IN_PROFILES[name]
    # Naming the device imports torch, so the last name is stored with a hash of everything that determines it.
    last_device_path, environment_hash = workdir / ".last-device", _compute_environment_hash(device)
    if "torch" not in sys.modules and last_device_path.exists():
        last_path = profile_directory / read_json(last_device_path).get(environment_hash, "")
        if last_path.is_file():
            return DeviceProfile.load(last_path)
    from autoseg.networks.device import find_device, get_device_name

    torch_device = find_device(device)
    device_name = get_device_name(torch_device)
    path = profile_directory / f"{encode_file_name(device_name)}.json"
    if not path.exists():
        logger.info("Measuring the training speed of %s. The profile is saved for later runs.", device_name)
        measure_profile(torch_device).save(path)
    write_json(last_device_path, {environment_hash: path.name})
    return DeviceProfile.load(path)


def find_step_seconds(model_config: ModelConfig, device: str | None, workdir: Path) -> float | None:
    """Return the mean step time of `model_config`, or None if the device lacks the memory or is a busy GPU.

    A measured time is stored, so that a work directory gives the same plan again.
    """
    profile = find_profile(None, device, workdir)
    path = workdir / "profiles" / f".steps-{compute_config_hash(profile, model_config)}.json"
    if path.exists():
        return float(read_json(path))
    import torch

    from autoseg.networks.device import find_device, is_busy_gpu

    torch_device = find_device(device)
    # With --memory, the plan can be for a larger machine, and a CPU raises no out-of-memory error in time.
    required_gb = (estimate_training_bytes(model_config, profile.bytes_per_value) + RUNTIME_BYTES) / 1e9
    if required_gb <= profile.memory_gb and not is_busy_gpu(torch_device):
        logger.info("Timing the training step of the %dd configuration.", model_config.network.spatial_dims)
        with suppress(torch.OutOfMemoryError):
            write_json(path, seconds := _measure_planned_step_seconds(model_config, torch_device))
            return seconds
    logger.warning("%s is busy or lacks the memory to time a step, so the budget is only estimated.", torch_device)
    return None


def _compute_environment_hash(device: str | None) -> str:
    """The boot time covers a change of hardware or driver, and the modification time a reinstalled torch."""
    torch_spec = importlib.util.find_spec("torch")
    torch_mtime = Path(torch_spec.origin).stat().st_mtime if torch_spec and torch_spec.origin else None
    variables = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MKL_NUM_THREADS")]
    return compute_content_hash(
        device, platform.node(), psutil.boot_time(), os.process_cpu_count(), torch_mtime, variables
    )


def measure_profile(device: torch.device) -> DeviceProfile:
    """Time the sampler, and fit the cost model's other three terms to the step times of four probe networks."""
    import torch
    from scipy.optimize import nnls

    from autoseg.networks.device import get_device_name, select_autocast_dtype

    device_type: Literal["cpu", "gpu"] = "cpu" if device.type == "cpu" else "gpu"
    configs = [build_probe_config(dimensions, capacity) for dimensions, capacity in _PROBES[device_type]]
    with _prepare_timing(configs[0], (96, 192, 192), device) as case:
        per_sample = _measure_sample_seconds(configs[0], case)
        seconds, method = _measure_idle_step_seconds(configs, case, device, _PROBE_SECONDS)
    costs = np.array([(1, *compute_step_cost(config)) for config in configs])
    sampling_seconds = per_sample * np.array([config.training.batch_size for config in configs])
    coefficients, _ = nnls(costs / seconds[:, None], 1 - sampling_seconds / seconds)  # minimizes the relative error
    per_step, per_teraflop, per_gigavalue = (float(f"{coefficient:.3g}") for coefficient in coefficients)
    memory_bytes = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total / 2
    return DeviceProfile(
        name=get_device_name(device),
        device_type=device_type,
        memory_gb=round(memory_bytes / 1e9, 1),
        seconds_per_step=per_step,
        seconds_per_sample=float(f"{per_sample:.3g}"),
        seconds_per_teraflop=per_teraflop,
        seconds_per_gigavalue=per_gigavalue,
        bytes_per_value=4 if select_autocast_dtype(device) == torch.float32 else 2,
        method=method,
    )


def _measure_planned_step_seconds(model_config: ModelConfig, device: torch.device) -> float:
    """Steps with frozen batch normalization are faster, so both modes are timed."""
    training = model_config.training
    configs = [
        model_config.replace(training=training.replace_stage(0, frozen_batch_norm_fraction=fraction))
        for fraction in (0, 1)
    ]
    with _prepare_timing(model_config, [size + 32 for size in training.patch_size], device) as case:
        seconds, _ = _measure_idle_step_seconds(configs, case, device, _CALIBRATION_SECONDS)
    frozen_fraction = training.stages[0].frozen_batch_norm_fraction
    return _MONITORING_FACTOR * float(seconds @ [1 - frozen_fraction, frozen_fraction])


@contextmanager
def _prepare_timing(model_config: ModelConfig, shape: Sequence[int], device: torch.device) -> Iterator[CachedCase]:
    """Set the device up as for training, and yield a temporary case of `shape`."""
    import torch

    from autoseg.training.acceleration import tune_device_for_training
    from autoseg.training.augmentation.intensity import preserve_global_rng_state

    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        preserve_global_rng_state(),
        torch.enable_grad(),
        tune_device_for_training(device),
    ):
        yield create_noise_case(Path(directory, "noise"), model_config, shape)


def _measure_idle_step_seconds(
    configs: list[ModelConfig], case: CachedCase, device: torch.device, min_seconds: float
) -> tuple[np.ndarray, str]:
    """Return the step time of each config as on an idle machine, and a description of the method."""
    import torch

    thread_count = torch.get_num_threads()
    initial_external_seconds, start_time = _get_external_cpu_seconds(), time.perf_counter()
    seconds = _measure_step_seconds(configs, case, device, time.perf_counter, min_seconds)
    external_load = (_get_external_cpu_seconds() - initial_external_seconds) / (time.perf_counter() - start_time)
    if device.type != "cpu" or external_load <= (psutil.cpu_count() or thread_count) - thread_count + 0.15:
        return seconds, "wall time of training steps"
    # Contention inflates the wall time of synchronized threads, but not the CPU time of a single thread.
    torch.set_num_threads(1)
    try:
        seconds = _measure_step_seconds(configs, case, device, time.thread_time, min_seconds)
    finally:
        torch.set_num_threads(thread_count)
    seconds *= _SERIAL_FRACTION + (1 - _SERIAL_FRACTION) / thread_count
    return seconds, "single-thread CPU time of training steps, scaled to all threads, because the machine was busy"


def _get_external_cpu_seconds() -> float:
    """Return the cumulative CPU time of all other processes."""
    times = psutil.cpu_times()
    return float(times.user + times.system + getattr(times, "nice", 0)) - time.process_time()


def build_probe_config(dimensions: int, capacity: CapacityTier) -> ModelConfig:
    """Plan a network for a large, isotropic, single-channel dataset with three structures."""
    spacings = np.ones((1, 3))
    geometry = DatasetGeometry([0, 1, 2], False, spacings, spacings * 1000, spacings * 10, spacings[0] * 30)
    configuration = build_configuration(
        geometry, spacings[0], dimensions, capacity, AugmentationStatistics(0.01, [], {})
    )
    return ModelConfig(
        channels=(ChannelConfig(name="noise"),),
        structures=tuple(Structure(name=str(value), value=value) for value in (1, 2, 3)),
        **dict(configuration),
    )


def create_noise_case(stem: Path, model_config: ModelConfig, shape: Sequence[int]) -> CachedCase:
    """Write a synthetic case for `model_config`: stripes of its structures, plus noise."""
    rng, structure_count = np.random.default_rng(0), len(model_config.structures)
    stripes = np.broadcast_to(np.arange(shape[-1], dtype=np.int16) // 16, shape)
    labels = np.stack([stripes % (len(group) + 1) for group in get_structure_groups(model_config.structures)])
    class_locations = rng.integers(shape, size=(structure_count + 1, 100, 3))
    images = rng.standard_normal((len(model_config.channels), *shape), dtype=np.float32) + labels[0]
    spacing = np.array(model_config.grid.spacing)
    return write_cached_case(stem, images, labels, class_locations, spacing, [True] * structure_count)


def _measure_sample_seconds(model_config: ModelConfig, case: CachedCase) -> float:
    from autoseg.training.data.sampler import PatchSampler

    sampler, start_time = PatchSampler([case], model_config, 0), time.thread_time()
    patch_count = sum(len(sampler.sample_batch(step)) for step in range(_TIMED_SAMPLING_STEP_COUNT))
    return (time.thread_time() - start_time) / patch_count


def _measure_step_seconds(
    configs: list[ModelConfig], case: CachedCase, device: torch.device, clock: Callable[[], float], min_seconds: float
) -> np.ndarray:
    """Return the median step time of each config. They run in turn, so that only one occupies the device's memory."""
    # A GPU is timed over several steps, because its work overlaps with the host's preparation of the next step.
    step_count, medians = 1 if device.type == "cpu" else 5, []
    for config in configs:
        steps, durations = _run_probe_steps(config, case, device), list[float]()
        while len(durations) <= _MIN_ROUND_COUNT or sum(durations[1:]) < min_seconds:  # the first round is a warmup
            start_time = clock()
            *_, last_output = itertools.islice(steps, step_count)
            last_output.loss.item()  # synchronizes with the device
            durations.append(clock() - start_time)
        medians.append(np.median(durations[1:]) / step_count)
    return np.array(medians)


def _run_probe_steps(model_config: ModelConfig, case: CachedCase, device: torch.device) -> Iterator[LossOutput]:
    from autoseg.networks.device import select_autocast_dtype
    from autoseg.training.data.loader import PatchLoader
    from autoseg.training.data.sampler import PatchSampler
    from autoseg.training.distributed import DistributedContext
    from autoseg.training.engine import TrainingEngine

    sampler = PatchSampler([case], model_config, 0)
    engine = TrainingEngine(model_config, 0, DistributedContext(device), select_autocast_dtype(device))
    loader = PatchLoader([case], model_config, device, resident=device.type == "cuda")
    for batch in loader(map(sampler.sample_batch, itertools.count())):
        engine.configure_acceleration(0, batch, 0)
        yield engine.step(0, batch)
