"""`train`: train one or all folds of a planned task."""

from typing import TYPE_CHECKING

from autoseg.core.errors import InputError
from autoseg.core.parallel import is_under_torchrun
from autoseg.cross_validation.scheduler import ALL_FOLDS, DeviceRequest, TrainResult, train_configuration
from autoseg.planning.task_context import open_task
from autoseg.workspace.paths import FULL_FOLD, PathLike

if TYPE_CHECKING:
    from autoseg.networks.device import DeviceNames

MAX_SEED = 2**32 - 1


def train(
    task: PathLike,
    configuration: str | None = None,
    fold: str = "cv",
    *,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
    devices: DeviceNames | None = None,
    tensorboard: bool = False,
    overwrite: bool = False,
    workdir: PathLike | None = None,
) -> list[TrainResult]:
    """Train folds and evaluate them on their held-out cases. An interrupted fold resumes from its last checkpoint.

    Args:
        task: A task's name, a unique prefix of it, or its directory.
        configuration: "2d" or "3d". Defaults to the plan's recommended configuration.
        fold: "fold0", "fold1" and so on, "cv" for all of them, or "full" to train on all cases.
        steps: The number of optimizer steps, instead of the plan's. 0 is valid only for fine-tuning.
        seed: The seed of the initial weights and the samples, from 0 to 2**32 - 1.
        device: "cpu", "cuda", "cuda:1" or "mps". Defaults to the fastest available device.
        devices: Several devices, such as [0, 1]. They train a single fold with data parallelism. For "cv", each
            device trains one fold at a time, and the default is all free GPUs.
        tensorboard: Whether to also write the training curves as TensorBoard events.
        overwrite: Whether to replace a fold that was trained with another plan, step count or seed.
        workdir: The work directory. Defaults to $AUTOSEG_WORKDIR, or ./autoseg_work.

    Returns:
        One result per fold, with its `name`, `folder`, validation `summary` and `is_new`.

    Raises:
        InputError: An argument is invalid, the dataset has changed since planning, or a fold is locked or would be
            replaced without `overwrite`.
        AutosegError: The loss is not finite, the device is out of memory, or a worker process has died.
    """
    if steps is not None and steps < 0:
        raise InputError(f"steps must be >= 0, got {steps}.")
    if not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed must be between 0 and {MAX_SEED}, got {seed}.")
    if is_under_torchrun() and devices is not None:
        raise InputError("--devices cannot be used under torchrun, which starts one process per device. Omit it.")
    context = open_task(task, workdir)
    plan, configuration = context.plan, context.resolve_configuration_name(configuration)
    if fold not in (choices := [*plan.fold_names, ALL_FOLDS, FULL_FOLD]):
        raise InputError(f"{context.directory.name} has no fold {fold}. Choose from: {', '.join(choices)}.")
    if steps == 0 and plan.get_model_config(configuration).training.initial_weights_digest is None:
        raise InputError("steps must be >= 1 unless the task was planned with --from, got 0.")
    return train_configuration(
        context,
        configuration,
        fold,
        DeviceRequest(device, devices),
        overwrite=overwrite,
        steps=steps,
        seed=seed,
        tensorboard=tensorboard,
    )
