"""`select`: select the ensemble and the post-processing of a cross-validated task."""

from autoseg.cross_validation.model_selection import SelectResult, select_models
from autoseg.cross_validation.scheduler import DeviceRequest
from autoseg.planning.task_context import open_task
from autoseg.workspace.paths import PathLike


def select(task: PathLike, *, device: str | None = None, workdir: PathLike | None = None) -> SelectResult:
    """Select the configurations and the post-processing with the best out-of-fold Dice.

    The candidates are the configurations whose folds are all finished, their ensemble, and the averages of `compare`.

    Args:
        task: A task's name, a unique prefix of it, or its directory.
        device: The device for test-time mirroring, such as "cpu" or "cuda:1". Defaults to the fastest available.
        workdir: The work directory. Defaults to $AUTOSEG_WORKDIR, or ./autoseg_work.

    Returns:
        The `selection`, the `summary` of its out-of-fold metrics, their directory `folder`, and `is_new`.

    Raises:
        InputError: No configuration has all folds finished, a fold is stale, or the task is locked.
    """
    return select_models(open_task(task, workdir), DeviceRequest(device))
