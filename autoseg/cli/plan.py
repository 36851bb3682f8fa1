"""`autoseg plan`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import autoseg
from autoseg.cli import options, output

if TYPE_CHECKING:
    from autoseg.planning.task_planning import PlanResult


def plan(
    dataset: Annotated[Path, Argument(help="The dataset directory.")],
    budget: options.BudgetOption = None,
    memory: options.MemoryOption = None,
    channels: options.ChannelsOption = None,
    name: options.NameOption = None,
    profile: options.ProfileOption = None,
    preset: options.PresetOption = None,
    ranks: options.RanksOption = None,
    register: options.RegisterOption = None,
    source: options.SourceOption = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Validate and fingerprint a dataset, and plan its training."""
    result = autoseg.plan(
        dataset,
        budget=budget,
        memory=memory,
        channels=options.split_names(channels),
        name=name,
        profile=profile,
        preset=preset,
        ranks=ranks,
        register=register,
        source=source,
        device=device,
        overwrite=overwrite,
        workdir=workdir,
    )
    output.print_result(result, _format_text_with_next_command, to_json, as_json)


def to_json(result: PlanResult) -> dict[str, Any]:
    return {"folder": str(result.folder), "plan": output.serialize_schema(result.plan), "is_new": result.is_new}


def format_text(result: PlanResult) -> str:
    from autoseg.reporting.page import REPORT_FILE
    from autoseg.reporting.plan_summary import format_plan_summary
    from autoseg.workspace.paths import TaskDirectory

    task_directory = TaskDirectory(result.folder)
    if not result.is_new:
        return f"{task_directory.name} is planned already with these options: {task_directory.plan_path}"
    return (
        f"{format_plan_summary(task_directory, result.plan)}\n\n"
        f"Plan: {task_directory.plan_path}\nReport, with the full rationale: {result.folder / REPORT_FILE}"
    )


def _format_text_with_next_command(result: PlanResult) -> str:
    from autoseg.workspace.paths import resolve_work_directory

    is_found_by_name = result.folder.parent == resolve_work_directory() and not result.folder.name.startswith("-")
    task = result.folder.name if is_found_by_name else str(result.folder)
    return f"{format_text(result)}\nNext: autoseg train {shlex.quote(task)}"
