"""`autoseg update`."""

import shlex
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import autoseg
from autoseg.cli import options, output

if TYPE_CHECKING:
    from autoseg.api.update import UpdateResult


def update(
    task: options.TaskArgument,
    budget: Annotated[
        str | None, Option(help="The training time per fold, such as 5min. Default: in proportion to the changes.")
    ] = None,
    steps: Annotated[int | None, Option(help="The training steps per fold, instead of a budget.")] = None,
    restore: Annotated[int | None, Option(metavar="VERSION", help="Make this version current again.")] = None,
    suggest: Annotated[int, Option(help="How many unlabeled scans to suggest for labeling, or 0.")] = 10,
    device: options.DeviceOption = None,
    devices: Annotated[str | None, Option(help="GPUs, one fold per GPU, such as 0,1. Default: all free.")] = None,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Continue training with added, corrected or removed cases, or for longer."""
    result = autoseg.update(
        task,
        budget=budget,
        steps=steps,
        restore=restore,
        suggest=suggest,
        device=device,
        devices=devices,
        workdir=workdir,
    )
    output.print_result(result, partial(format_text, is_restored=restore is not None), to_json, as_json)


def format_text(result: UpdateResult, is_restored: bool = False) -> str:
    name, version = result.folder.name, result.version
    if is_restored:
        return f"{name} is at version {version.number}. Stored versions: {', '.join(map(str, result.versions))}."
    if result.is_new:
        paragraphs = _format_new_version(result)
    else:
        paragraphs = [
            f"{name} is up to date with its dataset, at version {version.number}. To train longer, pass --budget."
        ]
    if result.suggestions:
        lines = [f"  {item.case} (uncertainty {100 * item.uncertainty:.1f}%)" for item in result.suggestions]
        paragraphs.append("\n".join(["Unlabeled scans that are most useful to label next:", *lines]))
    return "\n\n".join(paragraphs)


def _format_new_version(result: UpdateResult) -> list[str]:
    name, version = result.folder.name, result.version
    paragraphs = [
        f"{name} is now at version {version.number}. "
        f"Cases: {len(version.added)} added, {len(version.corrected)} corrected, {len(version.removed)} removed."
    ]
    if result.summary:
        paragraphs.append(f"Out-of-fold metrics, as selected:\n{result.summary.table()}")
    if result.change:
        heading = f"Change from version {version.parent} on the same held-out cases and labels, with 95% CIs:"
        paragraphs.append(f"{heading}\n{result.change.table()}")
        if (dice := result.change.overall["dice"]) and dice.high < 0:
            paragraphs.append(f"The mean Dice is LOWER than that of version {version.parent}.")
    else:
        paragraphs.append("No case is held out in both versions, so they cannot be compared.")
    if version.parent:
        paragraphs.append(
            f"To use the previous version, pass `-m {shlex.quote(f'{name}@v{version.parent}')}`. "
            f"To return to it, run `autoseg update {shlex.quote(name)} --restore {version.parent}`."
        )
    return [*paragraphs, f"The report is {result.report}."]


def to_json(result: UpdateResult) -> dict[str, Any]:
    return {
        "folder": result.folder,
        "version": output.serialize_schema(result.version),
        "versions": result.versions,
        "change": result.change.model_dump(mode="json") if result.change else None,
        "summary": output.serialize_schema(result.summary) if result.summary else None,
        "suggestions": [suggestion._asdict() for suggestion in result.suggestions],
        "report": result.report,
        "is_new": result.is_new,
    }
