"""Assigning folds to devices, and training them in this process or in worker processes.

torch is imported only if a fold has work left.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError
from autoseg.core.parallel import is_under_torchrun
from autoseg.evaluation.summary import Summary
from autoseg.networks.serialization import has_valid_checksum
from autoseg.planning.task_context import TaskContext
from autoseg.schemas.task import FoldRun
from autoseg.workspace.paths import FoldDirectory
from autoseg.workspace.staleness import build_fold_run, check_overwrite, find_unfinished_runs

if TYPE_CHECKING:
    import torch

    from autoseg.cross_validation.process_pool import DeviceGroup
    from autoseg.networks.device import DeviceNames

ALL_FOLDS = "cv"

FoldRuns = dict[FoldDirectory, FoldRun]


@dataclass(frozen=True)
class TrainResult:
    """The result of `train` for one fold.

    Attributes:
        name: The configuration and the fold, such as "3d fold0".
        folder: The fold's directory.
        summary: The metrics on the held-out cases, or None for the fold "full".
        is_new: False if the fold was already finished.
    """

    name: str
    folder: Path
    summary: Summary | None
    is_new: bool


@dataclass(frozen=True)
class DeviceRequest:
    """The arguments `device` and `devices`, which are parsed only once a device is needed."""

    device: str | None = None
    devices: DeviceNames | None = None

    def parse_devices(self) -> list[torch.device]:
        from autoseg.networks.device import parse_devices

        return parse_devices(self.device, self.devices)

    def find_devices(self, required_gb: float = 0) -> list[torch.device]:
        """Return the requested devices or, by default, the free GPUs or the best single device."""
        from autoseg.networks.device import find_free_devices

        return self.parse_devices() or find_free_devices(required_gb)


def train_configuration(
    context: TaskContext,
    configuration: str,
    fold_name: str,
    device_request: DeviceRequest,
    *,
    overwrite: bool,
    steps: int | None = None,
    seed: int = 0,
    tensorboard: bool = False,
) -> list[TrainResult]:
    """Train one fold on all devices with data parallelism or, for ALL_FOLDS, one fold per device at a time."""
    fold_names = context.plan.fold_names if fold_name == ALL_FOLDS else [fold_name]
    runs = build_fold_runs(context, [configuration], fold_names, overwrite, steps, seed)
    if not is_under_torchrun() and (fold_name == ALL_FOLDS or not _has_work(runs)):
        return train_fold_per_device(context, runs, device_request, overwrite, tensorboard)
    from autoseg.networks.device import find_device

    devices = device_request.parse_devices() or [find_device()]
    return train_folds(context, runs, [devices], overwrite, tensorboard=tensorboard)


def build_fold_runs(
    context: TaskContext,
    configurations: Iterable[str],
    fold_names: Sequence[str],
    overwrite: bool,
    steps: int | None = None,
    seed: int = 0,
) -> FoldRuns:
    """Raises InputError before any training if a run would replace trained weights and `overwrite` is false."""
    runs = {
        context.directory.get_fold(configuration, fold_name): build_fold_run(
            context.plan, context.record.case_hashes, configuration, fold_name, steps, seed
        )
        for configuration in configurations
        for fold_name in fold_names
    }
    for fold, run in runs.items():
        check_overwrite(fold, run, overwrite)
    return runs


def train_fold_per_device(
    context: TaskContext, runs: FoldRuns, device_request: DeviceRequest, overwrite: bool, tensorboard: bool = False
) -> list[TrainResult]:
    if not _has_work(runs):
        return [_read_result(fold, run, is_new=False) for fold, run in runs.items()]
    estimates = [context.plan.estimates.get(fold.configuration_name) for fold in runs]
    required_gb = max((estimate.memory_gb for estimate in estimates if estimate), default=0)
    device_groups = [[device] for device in device_request.find_devices(required_gb)]
    return train_folds(context, runs, device_groups, overwrite, tensorboard=tensorboard)


def train_folds(
    context: TaskContext,
    runs: FoldRuns,
    device_groups: Sequence[DeviceGroup],
    overwrite: bool,
    stop_event: Event | None = None,
    tensorboard: bool = False,
) -> list[TrainResult]:
    """Train one fold per device group at a time. With a single device, no worker process is started."""
    from autoseg.cross_validation.fold_runner import train_fold
    from autoseg.cross_validation.process_pool import run_in_processes

    for devices in device_groups:
        gpu_indices = [device.index or 0 for device in devices if device.type == "cuda"]
        if len(set(gpu_indices)) < len(gpu_indices):
            raise InputError(f"--devices must list each GPU once to train a single fold, got {gpu_indices}.")
    stop_event = stop_event or Event()
    functions = {
        fold.name: partial(train_fold, context, fold, run, overwrite=overwrite, tensorboard=tensorboard)
        for fold, run in runs.items()
    }
    is_new_by_name: dict[str, bool] = {}
    if sum(map(len, device_groups)) > 1:
        unfinished_functions = {fold.name: functions[fold.name] for fold in find_unfinished_runs(runs)}
        is_new_by_name = run_in_processes(unfinished_functions, device_groups, stop_event)
    for name, function in functions.items():
        if name not in is_new_by_name:
            is_new_by_name[name] = function(device_groups[0][0], stop_event=stop_event)
    return [_read_result(fold, run, is_new_by_name[fold.name]) for fold, run in runs.items()]


def _has_work(runs: FoldRuns) -> bool:
    """`train_fold` also replaces a corrupt model, and removes the checkpoints that a killed process has left."""
    return bool(find_unfinished_runs(runs)) or any(
        fold.checkpoint_paths or not has_valid_checksum(fold.model_path) for fold in runs
    )


def _read_result(fold: FoldDirectory, run: FoldRun, is_new: bool) -> TrainResult:
    summary = Summary.load(fold.summary_path) if run.validation_cases else None
    return TrainResult(fold.name, fold.path, summary, is_new)
