"""`export`: writes a trained model as one zip, which `predict -m` accepts on any machine."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError
from autoseg.evaluation.summary import SUMMARY_FILE, Summary, read_metrics_csv, summarize_metrics
from autoseg.inference.export.bundle import CARD_FILE, RECORD_FILE, BundleRecord, is_bundle_current, write_bundle
from autoseg.inference.model_resolution import ResolvedModels, resolve_models
from autoseg.planning.fingerprint import Fingerprint
from autoseg.schemas.task import FoldRun, TaskRecord
from autoseg.workspace.paths import FoldDirectory, PathLike, resolve_work_directory
from autoseg.workspace.stamps import OutputStamp

if TYPE_CHECKING:
    from autoseg.inference.model import Model


@dataclass(frozen=True)
class ExportResult:
    """The outcome of `autoseg.export`.

    Attributes:
        path: The zip file.
        model: A description of the exported models.
        is_new: False if the zip was already up to date.
    """

    path: Path
    model: str
    is_new: bool


def export(
    task: PathLike,
    output: PathLike,
    *,
    onnx: bool = False,
    orientation: str | None = None,
    overwrite: bool = False,
    workdir: PathLike | None = None,
) -> ExportResult:
    """Export the models that `predict` would use for `task`, with a model card. The dataset is not required.

    Args:
        task: A task, `TASK@average`, a fold directory, a model file, or an nnU-Net model directory or zip.
        output: The file to write, with the extension `.zip`.
        onnx: Whether to add each network in ONNX format, verified against PyTorch.
        orientation: For an nnU-Net model that does not record it: the axis codes of its training files, such as
            "RAS" or "LPS". It is stored in the zip.
        overwrite: Whether to replace an existing file with different content.
        workdir: The work directory. Default: `$AUTOSEG_WORKDIR`, otherwise `autoseg_work`.

    Returns:
        The path of the zip, a description of its models, and whether it was written.

    Raises:
        InputError: If `output` is not a zip path or has different content, or the model is missing or stale.
        AutosegError: If the output of an ONNX network differs from PyTorch's.
    """
    output_path = Path(output)
    if output_path.is_dir() or output_path.suffix.lower() != ".zip":
        raise InputError(f"output must be a file with the extension .zip, such as model.zip, got {output_path}.")
    resolved_models = resolve_models(task, resolve_work_directory(workdir), orientation)
    if resolved_models.bundle:
        raise InputError(f"{task} is already an exported model. Pass its source task instead.")
    if resolved_models.nnunet and onnx:
        raise InputError(f"--onnx is only for autoseg's own networks, and {task} is an nnU-Net model. Omit it.")
    stamp = None
    if resolved_models.task:
        sources = [str(path) for path in (*resolved_models.paths, resolved_models.results_directory)]
        stamp = OutputStamp(resolved_models.task, output_path, resolved_models.content_hash, sources, onnx)
        if stamp.is_current():
            return ExportResult(output_path, resolved_models.description, is_new=False)
    is_new = _export_models(resolved_models, output_path, onnx, overwrite)
    if stamp:
        stamp.save()
    return ExportResult(output_path, resolved_models.description, is_new)


def _export_models(resolved_models: ResolvedModels, output_path: Path, onnx: bool, overwrite: bool) -> bool:
    """Write the zip unless it is up to date, and return whether it was written. This imports torch."""
    from autoseg.inference.export.onnx_metadata import generate_onnx_files
    from autoseg.networks.onnx_export import require_onnx

    if onnx:
        require_onnx()
    models = resolved_models.load_models()
    if resolved_models.nnunet:
        contents = [model.to_bytes() for model in (*models[0].previous_stage, *models)]
    else:
        contents = [path.read_bytes() for path in resolved_models.paths]
    model_files = {f"models/{index}.safetensors": content for index, content in enumerate(contents)}
    record = BundleRecord(
        models={name: hashlib.sha256(content).hexdigest() for name, content in model_files.items()},
        onnx=onnx,
        name=resolved_models.identity.name,
        model_version=resolved_models.identity.version,
        **dict(resolved_models.postprocessing),
    )
    card = _render_card(resolved_models, models).encode()
    if output_path.exists():
        if is_bundle_current(output_path, record, card):
            return False
        if not overwrite:
            raise InputError(
                f"{output_path} exists with different content. Pass --overwrite to replace it, or choose another path."
            )

    def generate_members() -> Iterator[tuple[str, bytes]]:
        yield CARD_FILE, card
        yield RECORD_FILE, json.dumps(record.to_json(), indent=2).encode()
        yield from model_files.items()
        if onnx:
            yield from generate_onnx_files(models, resolved_models.postprocessing)

    write_bundle(output_path, generate_members())
    return True


def _render_card(resolved_models: ResolvedModels, models: Sequence[Model]) -> str:
    from autoseg.reporting.model_card import render_model_card

    task, results_directory = resolved_models.task, resolved_models.results_directory
    postprocessing = resolved_models.postprocessing
    folds = [FoldDirectory(path.parent) for path in resolved_models.paths]
    if task is None or not all(fold.run_path.exists() for fold in folds):
        return render_model_card(models, postprocessing, None, {}, None, is_selected=False)
    patients, fingerprint = TaskRecord.load(task.record_path).patients, Fingerprint.load(task.fingerprint_path)
    training_case_names = {name for fold in folds for name in FoldRun.load(fold.run_path).training_cases}
    fingerprint = fingerprint.replace(
        cases={name: case for name, case in fingerprint.cases.items() if name in training_case_names}
    )
    summary = (
        Summary.load(results_directory / SUMMARY_FILE)
        if results_directory
        else _summarize_folds(folds, fingerprint, patients)
    )
    is_selected = results_directory == task.selection_path.parent
    return render_model_card(models, postprocessing, fingerprint, patients, summary, is_selected)


def _summarize_folds(
    folds: Sequence[FoldDirectory], fingerprint: Fingerprint, patients: dict[str, str]
) -> Summary | None:
    from autoseg.cross_validation.out_of_fold import merge_caveats

    validated_folds = [fold for fold in folds if fold.summary_path.exists()]
    known_names = {*patients, *(structure.name for structure in fingerprint.structures)}
    rows = [row for fold in validated_folds for row in read_metrics_csv(fold.path, known_names)]
    return summarize_metrics(rows, patients).replace(caveat=merge_caveats(validated_folds)) if rows else None
