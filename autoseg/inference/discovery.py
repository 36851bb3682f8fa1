"""Finds the cases of a prediction input: DICOM series, image files, or both."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.dataset import Case, Channel
from autoseg.core.errors import CaseError, InputError, format_name_list, raise_input_errors
from autoseg.core.geometry import Volume
from autoseg.core.parallel import DICOM_LOCK
from autoseg.inference.model_set import ModelSet
from autoseg.io.datasets.channels import find_cases
from autoseg.io.datasets.listing import format_file_names, get_any_image_stem, has_label_keyword, walk_images
from autoseg.io.dicom.files import find_dicom_files
from autoseg.io.formats.header import TIFF_EXTENSIONS, get_image_format, is_raster_image, is_slicer_segmentation
from autoseg.preprocessing.preprocessor import load_images

if TYPE_CHECKING:
    from autoseg.io.dicom.cases import DicomCase

logger = logging.getLogger(__name__)

type InputCase = Case | DicomCase


def find_input_cases(path: Path, model_set: ModelSet) -> tuple[list[InputCase], list[CaseError]]:
    """Return every case in a file or directory, and an error for each that is invalid."""
    path = path.absolute()
    dicom_paths = {file for file in find_dicom_files(path)[0] if not get_image_format(file)}
    cases: list[InputCase] = []
    errors: list[CaseError] = []
    if dicom_paths:
        from autoseg.io.dicom.cases import find_dicom_cases

        dicom_cases, errors = find_dicom_cases(path, model_set.channels)
        cases += dicom_cases
        if not cases and not errors:
            logger.warning("Ignored DICOM files that are no CT, MR or PET series: %s.", format_file_names(dicom_paths))
    image_paths = set(walk_images(path)) - dicom_paths if (cases or errors) and path.is_dir() else set()
    auxiliary_paths = {file for file in image_paths if _is_mask_or_thumbnail(file, model_set)}
    if auxiliary_paths:
        logger.warning("Ignored masks and thumbnails next to DICOM: %s.", format_file_names(auxiliary_paths))
    if (cases or errors) and image_paths == auxiliary_paths:
        return cases, errors
    file_cases, file_errors = _find_file_cases(path, model_set)
    cases += (case for case in file_cases if case.reference_path not in auxiliary_paths)
    ignored_paths = dicom_paths | auxiliary_paths
    return cases, errors + [error for error in file_errors if path / error.case not in ignored_paths]


def find_single_case(path: Path, model_set: ModelSet, remedy: str) -> InputCase:
    """Raise InputError, which ends with `remedy`, if `path` contains several cases."""
    cases, errors = find_input_cases(path, model_set)
    raise_input_errors(errors)
    if len(cases) != 1:
        names = format_name_list([case.name for case in cases])
        raise InputError(f"{path} contains {len(cases)} cases ({names}), expected 1. {remedy}")
    return cases[0]


def get_input_paths(case: InputCase) -> Sequence[Path]:
    return [source.path for source in case.images.values()] if isinstance(case, Case) else case.files


def get_channel_sources(case: InputCase) -> dict[str, object]:
    """Return the file or DICOM series of each channel."""
    if isinstance(case, Case):
        return {name: source.path for name, source in case.images.items()}
    return dict(case.series)


def read_case_volumes(case: InputCase) -> dict[str, Volume]:
    if isinstance(case, Case):
        return load_images(case)
    with DICOM_LOCK:
        return case.read_volumes()


def _find_file_cases(path: Path, model_set: ModelSet) -> tuple[list[Case], list[CaseError]]:
    """File suffixes index the channels of the training dataset, even if the model uses only a subset of them."""
    model_channels = {channel.name: channel for channel in model_set.channels}
    channels = [model_channels.get(name, Channel(name=name, optional=True)) for name in model_set.source_channels]
    cases, errors = find_cases(path, channels)
    return [
        case.replace(images={name: source for name, source in case.images.items() if name in model_channels})
        for case in cases
    ], errors


def _is_mask_or_thumbnail(path: Path, model_set: ModelSet) -> bool:
    if is_raster_image(path) and path.suffix.lower() not in TIFF_EXTENSIONS and not model_set.expects_raster_images:
        return True
    return is_slicer_segmentation(path) or any(map(has_label_keyword, (get_any_image_stem(path), path.parent.name)))
