"""Batch prediction: discovers the cases, locks the output directory, runs the pipeline and updates the review files."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autoseg.core.dataset import Case, fits_single_label_map
from autoseg.core.errors import CaseError, InputError, raise_input_errors
from autoseg.core.files import find_name_errors
from autoseg.inference.batch.output_directory import OutputDirectory, Shard, lock_output_directory, lock_shard
from autoseg.inference.batch.pipeline import BatchPipeline, PredictionItem, is_large_case, log_review_flags
from autoseg.inference.batch.review_files import REVIEW_FILE, ReviewFiles, rank_cases
from autoseg.inference.discovery import (
    InputCase,
    find_input_cases,
    find_single_case,
    get_input_paths,
    read_case_volumes,
)
from autoseg.inference.model_set import ModelSet
from autoseg.inference.result import DICOM_FORMATS
from autoseg.io.formats.header import split_extension

if TYPE_CHECKING:
    from autoseg.inference.predictor import Predictor

logger = logging.getLogger(__name__)


@dataclass
class PredictResult:
    """The outcome of `autoseg.predict`.

    Attributes:
        model: A description of the models that were used.
        written: The names of the cases for which files were written.
        up_to_date: The names of the cases whose outputs were already current.
        failures: One "case: message" string per failure.
        flagged: The written or up-to-date cases that have a review flag, highest priority first.
        review: The path of `review.csv`, or None if the output is one file or contains no prediction.
    """

    model: str
    written: list[str] = field(default_factory=list)
    up_to_date: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    flagged: list[str] = field(default_factory=list)
    review: Path | None = None


def predict_batch(
    model_set: ModelSet,
    load_predictor: Callable[[], Predictor],
    input_path: Path,
    output_path: Path,
    *,
    output_format: str,
    extra_output_types: Sequence[str],
    shard: Shard,
    force: bool,
    overwrite: bool,
) -> PredictResult:
    """Write the missing and stale outputs of the cases in `shard`. A failed case does not stop the others."""
    cases, discovery_errors = _find_cases(input_path, model_set, output_format)
    input_paths = [path for case in cases for path in get_input_paths(case)]
    if output_path.resolve() in {directory.resolve() for directory in {path.parent for path in input_paths}}:
        raise InputError(f"{output_path} contains input images. Choose another output directory.")
    case_names = [*(case.name for case in cases), *(error.case for error in discovery_errors)]
    shard_case_names = shard.select_cases(case_names)
    items = [PredictionItem(case) for case in cases if case.name in shard_case_names]
    failures = [error for error in discovery_errors if error.case in shard_case_names]
    _log_models(model_set)
    if model_set.may_lack_orientation and not all(isinstance(case, Case) for case in cases):
        load_predictor().check_orientation_known("DICOM input")
    if overwrite:
        load_predictor()  # an invalid model or device must be reported before anything is deleted

    model_hash, input_root = model_set.content_hash, input_path if input_path.is_dir() else input_path.parent
    review_files = ReviewFiles(output_path, _build_model_entry(model_set), shard, case_names)
    with lock_shard(output_path, model_hash, shard):
        with lock_output_directory(output_path):
            review_files.check_unedited()
            directory = OutputDirectory(
                output_path, model_hash, input_root, input_paths, overwrite, is_sharded=shard.count > 1
            )
            if directory.was_cleared:
                review_files.update_files(())
        file_case_names = {case.name for case in cases if isinstance(case, Case)}
        output_types = [output_format, *extra_output_types]
        pipeline = BatchPipeline(model_set, load_predictor, directory, file_case_names, output_types, force)
        try:
            for failure in failures:
                directory.remove_outputs_of_changed_files(failure.case)
            pipeline.run_items(items)
        finally:
            failures += [item.failure for item in items if item.failure is not None]
            with lock_output_directory(output_path):
                reviews = review_files.update_files(failures)

    completed_items = {item.case.name: item for item in items if item.failure is None}
    return PredictResult(
        model=model_set.description,
        written=[name for name, item in completed_items.items() if item.missing_output_types],
        up_to_date=[name for name, item in completed_items.items() if not item.missing_output_types],
        failures=[str(failure) for failure in failures],
        flagged=[name for name in rank_cases(reviews) if name in completed_items and reviews[name].is_flagged],
        review=output_path / REVIEW_FILE if reviews else None,
    )


def predict_to_file(
    model_set: ModelSet,
    load_predictor: Callable[[], Predictor],
    input_path: Path,
    output_path: Path,
    *,
    output_format: str,
    force: bool,
    overwrite: bool,
) -> PredictResult:
    """Segment the only case in `input_path`. No record is kept, so an existing file is never up to date."""
    case = find_single_case(input_path, model_set, f"Pass a directory as the output, instead of {output_path}.")
    _check_output_format([case], input_path, output_format)
    mask_directory = output_path.with_name(split_extension(output_path.name)[0])
    is_split = output_format == "nifti" and not fits_single_label_map(model_set.structures)
    if (target := mask_directory if is_split else output_path).exists() and not overwrite:
        raise InputError(f"{target} exists. Choose another output, or pass --overwrite to replace it.")
    _log_models(model_set)
    with ThreadPoolExecutor(1) as reader:
        pending_read = reader.submit(read_case_volumes, case)
        if is_large_case(case):
            load_predictor()
        volumes = pending_read.result()
    result = load_predictor().predict_case(case, volumes, force=force)
    result.save(output_path, format=output_format, overwrite=overwrite)
    if is_split:
        logger.warning("The structures may overlap, so each is written to its own file in %s.", mask_directory)
    log_review_flags(case.name, result.review)
    flagged = [case.name] if result.review.is_flagged else []
    return PredictResult(model_set.description, written=[case.name], flagged=flagged)


def _log_models(model_set: ModelSet) -> None:
    logger.info("Predicting with %s.", model_set.description)
    if note := model_set.calibration_note:
        logger.info(note)


def _check_output_format(cases: Sequence[InputCase], input_path: Path, output_format: str) -> None:
    if output_format in DICOM_FORMATS and cases and all(isinstance(case, Case) for case in cases):
        raise InputError(
            f"--format {output_format} requires DICOM input, but {input_path} contains no DICOM series. "
            "Use the format nifti or seg.nrrd."
        )


def _find_cases(input_path: Path, model_set: ModelSet, output_format: str) -> tuple[list[InputCase], list[CaseError]]:
    cases, errors = find_input_cases(input_path, model_set)
    if not errors:
        _check_output_format(cases, input_path, output_format)
    valid_cases = []
    for case in cases:
        if find_name_errors([case.name]):
            errors.append(CaseError(case.name, "invalid_name", "the name is not valid UTF-8. Rename the case."))
        elif output_format in DICOM_FORMATS and isinstance(case, Case):
            message = (
                f"--format {output_format} requires DICOM input, but {case.reference_path} is an image file. "
                "Move it elsewhere, or use the format nifti or seg.nrrd."
            )
            errors.append(CaseError(case.reference_path.name, "unsupported_format", message))
        else:
            valid_cases.append(case)
    if not valid_cases:
        raise_input_errors(errors)
    return valid_cases, errors


def _build_model_entry(model_set: ModelSet) -> dict[str, Any]:
    """Build the `model` object of manifest.json, whose keys are public."""
    resolved = [member.resolved_models for member in model_set.members]
    return {
        "key": model_set.content_hash,
        "description": model_set.description,
        "sha256": [digest for models in resolved for digest in models.digests],
        "largest_only": [name for models in resolved for name in models.postprocessing.largest_only],
        "mirror": any(member.mirror_tta for member in model_set.members),
        "channels": [channel.name for channel in model_set.channels],
        "structures": {structure.name: structure.value for structure in model_set.structures},
        "note": model_set.calibration_note,
        "identities": [identity.model_dump() for identity in model_set.identities],
    }
