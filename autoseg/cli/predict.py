"""`autoseg predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import autoseg
from autoseg.cli import options
from autoseg.cli.output import exit_on_failures, print_result

if TYPE_CHECKING:
    from autoseg.inference.batch.runner import PredictResult


def predict(
    input_path: Annotated[Path, Option("--input", "-i", help="An image, a directory of images or cases, or DICOM.")],
    output_path: Annotated[Path, Option("--output", "-o", help="The output directory or, for one case, a file.")],
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            help="A task, a fold directory, a model file, a zip or an nnU-Net model. Repeat it to combine the "
            "structures of several. Default: the only trained task.",
        ),
    ] = None,
    format: Annotated[
        str, Option(help="nifti (image files), seg.nrrd (3D Slicer), or for DICOM input, rtstruct or seg.")
    ] = "nifti",
    structures: Annotated[
        str | None, Option(help="Output only these structures, such as Brainstem,Parotid_L or MODEL:Brainstem.")
    ] = None,
    names: Annotated[
        Path | None, Option(help="A JSON file of local ROI names and colors, for rtstruct, seg and seg.nrrd.")
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each structure's probability map.")
    ] = False,
    disagreement: Annotated[
        bool, Option("--disagreement", help="Also write ensemble disagreement maps. Doubles the inference time.")
    ] = False,
    previews: Annotated[bool, Option("--previews", help="Also write a PNG overlay of each case.")] = False,
    shard: Annotated[str | None, Option(help="Process one partition of the cases, such as 3/16 (one-based).")] = None,
    mirror: Annotated[
        bool, Option("--mirror", help="Apply test-time augmentation over the axes that training mirrored.")
    ] = False,
    orientation: options.OrientationOption = None,
    force: Annotated[bool, Option("--force", help="Accept out-of-distribution inputs.")] = False,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Segment new images."""
    result = autoseg.predict(
        input_path,
        output_path,
        models,
        format=format,
        structures=options.split_names(structures),
        names=names,
        probabilities=probabilities,
        disagreement=disagreement,
        previews=previews,
        shard=shard,
        mirror=mirror,
        orientation=orientation,
        force=force,
        overwrite=overwrite,
        device=device,
        workdir=workdir,
    )
    print_result(result, format_text, to_json, as_json)
    exit_on_failures(result.failures)


def format_text(result: PredictResult) -> str:
    text = (
        f"Cases: {len(result.written)} predicted, {len(result.up_to_date)} up to date, {len(result.failures)} failed."
    )
    if result.review:
        text += f"\n{len(result.flagged)} flagged. {result.review} lists the cases by review priority."
    return text


def to_json(result: PredictResult) -> dict[str, Any]:
    return {
        "model": result.model,
        "written": result.written,
        "up_to_date": result.up_to_date,
        "failures": result.failures,
        "flagged": result.flagged,
        "review": result.review,
    }
