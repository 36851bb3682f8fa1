"""`predict`: segments every case in a file or directory."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoseg.core.errors import InputError
from autoseg.inference.batch.output_directory import Shard
from autoseg.inference.batch.runner import PredictResult, predict_batch, predict_to_file
from autoseg.inference.model_set import ModelArgument, ModelSet
from autoseg.inference.result import DICOM_EXTENSION, OUTPUT_FORMATS, resolve_file_format
from autoseg.io.formats.header import get_image_format
from autoseg.io.images import read_header
from autoseg.workspace.paths import PathLike, resolve_work_directory

if TYPE_CHECKING:
    from autoseg.inference.predictor import Predictor


def predict(
    input: PathLike,
    output: PathLike,
    model: ModelArgument = None,
    *,
    format: str = "nifti",
    structures: Sequence[str] | None = None,
    names: PathLike | Mapping[str, Any] | None = None,
    probabilities: bool = False,
    disagreement: bool = False,
    previews: bool = False,
    shard: str | None = None,
    mirror: bool = False,
    orientation: str | None = None,
    force: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    workdir: PathLike | None = None,
) -> PredictResult:
    """Segment every case in `input`, skipping those whose outputs are up to date.

    Args:
        input: An image file, or a directory of images, of cases, of DICOM series, or of any mix of them.
        output: The output directory or, for one case, a file with an image extension or `.dcm`, which then selects the
            format. Masks have the grid of each case's reference channel.
        model: A task, `TASK@average`, a fold directory, a model file, an exported zip, or an nnU-Net model directory
            or zip. A list of them gives one result with the structures of all. Default: the only trained task in
            `workdir`.
        format: "nifti" for image files, "seg.nrrd" for 3D Slicer, or "rtstruct" or "seg" for DICOM input.
        structures: The structures to output, each as STRUCTURE or MODEL:STRUCTURE. Default: all.
        names: A JSON file of local ROI names and colors, or its content. See `Predictor`.
        probabilities: Whether to write each structure's probability map, with values in [0, 1].
        disagreement: Whether to write the percentage of models that differ from the result at each voxel.
        previews: Whether to write a PNG overlay of each case.
        shard: The one-based index and the count of a partition of the cases, such as "3/16". Default: all cases.
        mirror: Whether to apply test-time augmentation over the axes that training mirrored.
        orientation: For an nnU-Net model that does not record it: the axis codes of its training files, such as "RAS".
        force: Whether to segment out-of-distribution inputs instead of reporting them as failures.
        overwrite: Whether to replace edited outputs, other files with the same names, and the outputs of another scan
            or model.
        device: A PyTorch device, such as "cuda:0" or "cpu". Default: the fastest available device.
        workdir: The work directory. Default: `$AUTOSEG_WORKDIR`, otherwise `autoseg_work`.

    Returns:
        The written, up-to-date and flagged cases, the failures, and the path of `review.csv`. A case that fails raises
        no exception, unless `output` is a file, so check `failures`.

    Raises:
        InputError: If an argument is invalid, the model is missing or stale, `input` contains no usable case, or
            `output` is locked or contains another model's predictions.
    """
    input_path, output_path, parsed_shard = Path(input), Path(output), Shard.from_text(shard)
    extra_outputs = {"probabilities": probabilities, "disagreement": disagreement, "previews": previews}
    extra_output_types = [output_type for output_type, is_requested in extra_outputs.items() if is_requested]
    has_file_extension = bool(get_image_format(output_path)) or output_path.suffix.lower() == DICOM_EXTENSION
    is_file_output = has_file_extension and not output_path.is_dir()
    if is_file_output:
        format = resolve_file_format(output_path, None if format == "nifti" else format)
        if extra_output_types or shard:
            option = next(iter(extra_output_types), "shard")
            raise InputError(f"--{option} requires an output directory, but {output_path} is a file name.")
    elif output_path.is_file():
        raise InputError(f"output must be a directory, but {output_path} is a file.")
    _check_arguments(input_path, output_path, format)
    if names is not None and format == "nifti":
        raise InputError("--names requires a format that stores names. Pass --format rtstruct, seg or seg.nrrd.")
    model_set = ModelSet(model, resolve_work_directory(workdir), structures, names, mirror, orientation)
    if disagreement:
        model_set.check_disagreement_supported()

    @cache
    def load_predictor() -> Predictor:
        from autoseg.inference.predictor import Predictor  # imports torch

        return Predictor(model_set, device=device)

    if is_file_output:
        return predict_to_file(
            model_set, load_predictor, input_path, output_path, output_format=format, force=force, overwrite=overwrite
        )
    return predict_batch(
        model_set,
        load_predictor,
        input_path,
        output_path,
        output_format=format,
        extra_output_types=extra_output_types,
        shard=parsed_shard,
        force=force,
        overwrite=overwrite,
    )


def _check_arguments(input_path: Path, output_path: Path, output_format: str) -> None:
    if output_format not in OUTPUT_FORMATS:
        raise InputError(f"format must be one of {', '.join(OUTPUT_FORMATS)}, got {output_format!r}.")
    if not input_path.exists():
        raise InputError(f"The input {input_path} does not exist. Check the path.")
    if output_path.resolve() == input_path.resolve():
        raise InputError(f"The output {output_path} is the input. Choose another output.")
    if input_path.is_file() and get_image_format(input_path):
        read_header(input_path)  # rejects a file above the size limits before anything is written
