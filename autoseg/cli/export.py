"""`autoseg export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import autoseg
from autoseg.cli import options
from autoseg.cli.output import print_result

if TYPE_CHECKING:
    from autoseg.api.export import ExportResult


def export(
    task: Annotated[str, Argument(help="A task, TASK@average, a fold directory, a model file or an nnU-Net model.")],
    output_path: Annotated[Path, Option("--output", "-o", help="The zip file to write.")],
    onnx: Annotated[bool, Option("--onnx", help="Add each network in ONNX format, verified against PyTorch.")] = False,
    orientation: options.OrientationOption = None,
    overwrite: options.OverwriteOption = False,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write a trained model and its model card as one zip, for `predict -m` on any machine."""
    result = autoseg.export(task, output_path, onnx=onnx, orientation=orientation, overwrite=overwrite, workdir=workdir)
    print_result(result, format_text, to_json, as_json)


def format_text(result: ExportResult) -> str:
    return f"{'Exported' if result.is_new else 'Exported already'} to {result.path}: {result.model}."


def to_json(result: ExportResult) -> dict[str, Any]:
    return {"path": result.path, "model": result.model, "is_new": result.is_new}
