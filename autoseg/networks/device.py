"""Device selection, the mixed-precision dtype of each device, and host-to-device transfers."""

import logging
import platform
import subprocess
from collections.abc import Sequence

import numpy as np
import torch

from autoseg.core.errors import InputError

logger = logging.getLogger(__name__)

DeviceNames = str | Sequence[str | int]

# A desktop session plus this process's CUDA context use less than this; another job rarely does.
_MAX_IDLE_MEMORY_GB = 2.5


def find_device(name: str | None = None) -> torch.device:
    """Return the device called `name`. The default is the accelerator, or the CPU if there is none."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name is None:
        return accelerator or torch.device("cpu")
    available_names = ["cpu"]
    if accelerator is not None:
        available_names += [
            accelerator.type,
            *(f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())),
        ]
    if name not in available_names:
        raise InputError(f"There is no device {name!r} on this machine. Choose from: {', '.join(available_names)}.")
    return torch.device(name)


def parse_devices(device: str | None, devices: DeviceNames | None) -> list[torch.device]:
    """Parse --device or --devices; the list is empty if both are None. An integer is a CUDA device index."""
    if devices is None:
        return [] if device is None else [find_device(device)]
    if device is not None:
        raise InputError("Pass --device or --devices, not both.")
    names = [str(name).strip() for name in (devices.split(",") if isinstance(devices, str) else devices)]
    parsed_devices = [find_device(f"cuda:{name}" if name.isdigit() else name) for name in names]
    device_types = {parsed_device.type for parsed_device in parsed_devices}
    if len(parsed_devices) != 1 and device_types not in ({"cpu"}, {"cuda"}):
        raise InputError(f"--devices must list only CUDA GPUs (0,1) or only CPUs (cpu,cpu), got {','.join(names)}.")
    return parsed_devices


def find_free_devices(required_gb: float = 0) -> list[torch.device]:
    """Return every visible, idle GPU with `required_gb` of free memory, or else the best single device."""
    if torch.cuda.device_count() < 2:
        return [find_device()]
    torch.cuda.empty_cache()
    used_gb_by_uuid, gpus, free_gb = _query_used_memory_gb(), [], {}
    for index in range(torch.cuda.device_count()):
        gpu, properties = torch.device("cuda", index), torch.cuda.get_device_properties(index)
        used_gb = used_gb_by_uuid.get(f"GPU-{properties.uuid}", 0)
        free_gb[gpu] = properties.total_memory / 1e9 - used_gb
        if used_gb < _MAX_IDLE_MEMORY_GB and free_gb[gpu] >= required_gb:
            gpus.append(gpu)
    if not gpus:
        gpus = [max(free_gb, key=free_gb.__getitem__)]
        logger.warning(
            "No GPU is idle with %.1f GB of free memory. Using %s, which has the most (%.1f GB).",
            required_gb,
            gpus[0],
            free_gb[gpus[0]],
        )
    return gpus


def is_busy_gpu(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return (total_bytes - free_bytes - torch.cuda.memory_reserved(device)) / 1e9 >= _MAX_IDLE_MEMORY_GB


def _query_used_memory_gb() -> dict[str, float]:
    """Keyed by GPU UUID. A CUDA query would create a context on every GPU, and fail in exclusive compute mode."""
    command = ["nvidia-smi", "--query-gpu=uuid,memory.used", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    except OSError, subprocess.SubprocessError:
        logger.warning("nvidia-smi failed, so all GPUs are assumed to be idle. Select GPUs with --devices.")
        return {}
    rows = (line.partition(", ") for line in lines)
    return {uuid: int(mebibytes) * 2**20 / 1e9 for uuid, _, mebibytes in rows if mebibytes.isdigit()}


def select_autocast_dtype(device: torch.device) -> torch.dtype:
    """Use bfloat16 only with hardware support: emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision without the weight cache, which prevents CUDA graph capture. No weight is used twice."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def get_device_name(device: torch.device) -> str:
    """Return a name that differs between machines that need different device profiles."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    dtype_name = str(select_autocast_dtype(device)).removeprefix("torch.")
    cpu_name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {dtype_name}"
    return f"{cpu_name}, {torch.get_num_threads()} threads" if device.type == "cpu" else f"{cpu_name}, {device.type}"


def copy_to_device(values: object, device: torch.device, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Copy array-like `values` through pinned memory: a copy from pageable memory would synchronize with the GPU."""
    tensor = torch.from_numpy(np.array(values)).to(dtype)
    return move_to_device(tensor.pin_memory() if device.type == "cuda" else tensor, device)


def move_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Asynchronous only on CUDA, which keeps the source alive until the copy ends. MPS would read freed memory."""
    return tensor.to(device, non_blocking=device.type == "cuda")
