"""`autoseg.plan`: validate and fingerprint a dataset, and plan its training."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TypedDict

from autoseg.api.report import report
from autoseg.core.errors import InputError
from autoseg.core.formatting import parse_gigabytes, parse_seconds
from autoseg.planning.finetuning.source import resolve_source
from autoseg.planning.presets import find_preset
from autoseg.planning.task_planning import PlanResult, get_task_directory, plan_task
from autoseg.reporting.page import REPORT_FILE
from autoseg.schemas.task import PlanningOptions
from autoseg.training.profiling import find_profile, find_step_seconds
from autoseg.workspace.paths import PathLike, resolve_work_directory


class PlanOptions(TypedDict, total=False):
    """The keyword arguments that other API functions forward to `plan`. None selects the default."""

    budget: str | None
    memory: str | None
    profile: str | None
    preset: str | None
    ranks: int | None
    register: str | None
    source: PathLike | None


def plan(
    dataset: PathLike,
    *,
    budget: str | None = None,
    memory: str | None = None,
    channels: Sequence[str] | None = None,
    name: str | None = None,
    profile: str | None = None,
    preset: str | None = None,
    ranks: int | None = None,
    register: str | None = None,
    source: PathLike | None = None,
    device: str | None = None,
    overwrite: bool = False,
    workdir: PathLike | None = None,
) -> PlanResult:
    """Validate and fingerprint a dataset, then write the task's plan.json and report.html.

    If the dataset and the options are unchanged, the existing plan is returned, including any manual edits.

    Args:
        dataset: The dataset's root directory. It is never written to.
        budget: Wall-clock time for one fold, such as "10min". Defaults to at most 2 h on a CPU and 6 h on a GPU.
        memory: Device memory limit, such as "8GB". Defaults to the device profile's.
        channels: Names of the input channels to use. Defaults to all.
        name: The task's name. Defaults to the name of the dataset directory.
        profile: Name or path of the device profile to plan for. By default, `device` is benchmarked once.
        preset: A published method, "ren2021" or "vesal2019", that replaces the planning rules.
        ranks: Number of data-parallel (DDP) processes per fold. Defaults to 1.
        register: Channels to register to the reference channel, such as "MR" or "T1+T2:rigid", or "none".
        source: A model to fine-tune: a task, a fold directory, a model file or an exported bundle.
        device: The device to benchmark, such as "cpu" or "cuda:0". Selected automatically by default.
        overwrite: Replace an edited plan, and delete trained folds that do not match the new plan.
        workdir: The work directory. Defaults to $AUTOSEG_WORKDIR, or else ./autoseg_work.

    Returns:
        The task directory (`folder`), its `plan`, and whether this call wrote the plan (`is_new`).

    Raises:
        InputError: An argument or the dataset is invalid; the budget or the memory is insufficient; or an edited
            plan or a trained fold would be lost and `overwrite` is False.
    """
    budget_seconds = None if budget is None else parse_seconds(budget)
    memory_gb = None if memory is None else parse_gigabytes(memory)
    if preset is not None:
        find_preset(preset)
    if ranks is not None and ranks < 1:
        raise InputError(f"ranks must be >= 1, got {ranks}.")
    if preset is not None and source is not None:
        raise InputError("Fine-tuning uses the source model's network, so pass either --preset or --from, not both.")
    work_directory = resolve_work_directory(workdir)
    task_directory = get_task_directory(dataset, name, work_directory)
    source_model = None if source is None else resolve_source(source, work_directory, task_directory, overwrite)

    def get_options() -> PlanningOptions:
        device_profile = find_profile(profile, device, work_directory)
        return PlanningOptions(
            budget_seconds=budget_seconds,
            profile=device_profile.replace(memory_gb=memory_gb or device_profile.memory_gb),
            channels=tuple(channels) if channels else None,
            preset=preset,
            world_size=ranks or 1,
            registration=register,
            source=source_model.info if source_model else None,
        )

    step_timer = None if profile else partial(find_step_seconds, device=device, workdir=work_directory)
    result = plan_task(Path(dataset), task_directory, channels, get_options, overwrite, source_model, step_timer)
    if result.is_new or not (result.folder / REPORT_FILE).exists():
        report(result.folder)
    return result
