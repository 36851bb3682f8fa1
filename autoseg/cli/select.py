"""`autoseg select`."""

from typing import TYPE_CHECKING, Any

import autoseg
from autoseg.cli import options, output

if TYPE_CHECKING:
    from autoseg.cross_validation.model_selection import SelectResult


def select(
    task: options.TaskArgument,
    device: options.DeviceOption = None,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Select the ensemble and post-processing with the best out-of-fold Dice."""
    output.print_result(autoseg.select(task, device=device, workdir=workdir), format_text, to_json, as_json)


def format_text(result: SelectResult) -> str:
    selection = result.selection
    candidates = ", ".join(f"{name} {100 * dice:.2f}" for name, dice in selection.dice.items())
    lines = [
        f"Out-of-fold Dice as trained: {candidates or 'none, as no case can be scored'}",
        f"{'Selected' if result.is_new else 'Selected already'}: {selection.description}.",
    ]
    if selection.nested_dice is not None:
        lines.append(f"Nested Dice (each fold post-processed as the others select): {100 * selection.nested_dice:.2f}")
    lines.append(f"Its metrics, on the cases that it was selected on, are in {result.folder}:")
    return "\n".join([*lines, result.summary.table()])


def to_json(result: SelectResult) -> dict[str, Any]:
    selection = result.selection
    return {
        "folder": result.folder,
        "selection": {
            "configurations": selection.configurations,
            "largest_only": selection.largest_only,
            "dice": selection.dice,
            "chosen_dice": selection.chosen_dice,
            "models": selection.models,
            "thresholds": selection.thresholds,
            "min_component_ml": selection.min_component_ml,
            "min_peak_probabilities": selection.min_peak_probabilities,
            "mirror_tta": selection.mirror_tta,
            "nested_dice": selection.nested_dice,
        },
        "summary": output.serialize_schema(result.summary),
        "is_new": result.is_new,
    }
