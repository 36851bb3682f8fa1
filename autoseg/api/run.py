"""`run`: plan, train all folds, select and report, locally or on a Slurm cluster."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from autoseg.api.pipeline import Pipeline, RunResult
from autoseg.api.plan import PlanOptions
from autoseg.api.slurm.submit import SlurmResources, SubmitResult, submit_pipeline
from autoseg.core.errors import InputError
from autoseg.core.parallel import is_under_torchrun
from autoseg.cross_validation.scheduler import DeviceRequest, build_fold_runs, train_fold_per_device
from autoseg.planning.task_context import open_task
from autoseg.planning.task_planning import PlanResult
from autoseg.workspace.paths import PathLike, resolve_work_directory

if TYPE_CHECKING:
    from autoseg.networks.device import DeviceNames


def run(
    dataset: PathLike,
    *,
    channels: Sequence[str] | None = None,
    name: str | None = None,
    both: bool = False,
    device: str | None = None,
    devices: DeviceNames | None = None,
    slurm: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    workdir: PathLike | None = None,
    on_plan: Callable[[PlanResult], None] = lambda plan_result: None,
    **planning_options: Unpack[PlanOptions],
) -> RunResult | SubmitResult:
    """Plan, train all folds, select and write the report. Steps that are already finished are skipped.

    Args:
        dataset: The dataset's directory, or a planned task.
        channels: The names of the channels to use. Defaults to all.
        name: The task's name. Defaults to the name of the dataset's directory.
        both: Whether to train the 2D and the 3D configuration instead of only the recommended one.
        device: "cpu", "cuda", "cuda:1" or "mps".
        devices: Devices that each train one fold at a time, such as [0, 1]. Defaults to all free GPUs.
        slurm: If set, the work is submitted to Slurm and the call returns immediately. The keys are "partition" and
            "time" (such as "12h"), and optionally "account", "gpus", "cpus", "memory" and "sbatch".
        overwrite: Whether to replace a plan and folds that conflict with the options.
        workdir: The work directory. Defaults to $AUTOSEG_WORKDIR, or ./autoseg_work.
        on_plan: Called with the result of `plan` before local training starts.
        **planning_options: The options of `plan`, such as `budget`. Without any, a planned task keeps its options.

    Returns:
        The result of `select` with the path of the `report` or, with `slurm`, the task's directory `folder`, the
        submitted `jobs` and `is_new`.

    Raises:
        InputError: An argument or the dataset is invalid, or results would be replaced without `overwrite`.
        AutosegError: Training has failed, or Slurm cannot be reached.
    """
    if is_under_torchrun():
        raise InputError("Only `train` supports torchrun. Start `run` directly; it trains one fold per GPU.")
    pipeline = Pipeline.from_arguments(
        dataset, name, resolve_work_directory(workdir), {**planning_options, "channels": channels}, both, overwrite
    )
    if slurm is not None:
        if device is not None or devices is not None:
            raise InputError("--device and --devices cannot be used with --slurm. Set the GPU count with --gpus.")
        return submit_pipeline(pipeline, SlurmResources.from_dict(slurm, "The slurm argument"))
    device_request = DeviceRequest(device, devices)
    # Choosing among GPUs imports torch, and a task that is already planned may have nothing to do.
    if not pipeline.has_inherited_options and (devices is not None or not pipeline.directory.record_path.exists()):
        device = str(device_request.find_devices()[0])
    plan_result = pipeline.run_planning(device)
    on_plan(plan_result)
    context = open_task(plan_result.folder, None, skip_file_hashing=True)
    runs = build_fold_runs(context, pipeline.get_configurations(context.plan), context.plan.fold_names, overwrite)
    results = train_fold_per_device(context, runs, device_request, overwrite)
    if any(result.is_new for result in results):
        # The dataset may have changed during training, and the selection reads the labels again.
        context = open_task(plan_result.folder, None)
    return pipeline.select_and_report(context, device_request)
