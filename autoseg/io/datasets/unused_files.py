"""Reporting the files that look like images, but belong to no channel or structure."""

import logging
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path

from autoseg.core.dataset import Case, Channel
from autoseg.core.errors import CaseError
from autoseg.core.names import parse_modalities, split_words
from autoseg.io.datasets.listing import (
    NameIndex,
    format_file_names,
    get_any_image_stem,
    has_label_keyword,
    is_dicom_name,
    normalize_name,
    normalize_unicode,
    remove_case_name,
    split_at_separators,
)
from autoseg.io.formats.header import (
    SUPPORTED_EXTENSIONS_TEXT,
    get_image_format,
    is_raster_image,
    is_slicer_segmentation,
)
from autoseg.io.labels import MAX_VALUES_IN_UNNAMED_LABEL_MAP, read_foreground_values

_SIDECAR_EXTENSIONS = (".json", ".txt", ".csv", ".tsv", ".md", ".log", ".pdf", ".xlsx", ".yaml", ".yml")

logger = logging.getLogger(__name__)


def find_owner(path: Path, directory: Path, case_names: Container[str]) -> str | None:
    """Return the case that `path`, in `directory`, is named after or whose subdirectory it is in."""
    stem = get_any_image_stem(path)
    subdirectory_names = map(normalize_unicode, path.relative_to(directory).parent.parts[:1])
    prefixes = (prefix for prefix, _ in reversed(split_at_separators(stem)))
    return next((name for name in (*subdirectory_names, stem, *prefixes) if name in case_names), None)


def list_unsupported_masks(case: Case) -> list[Path]:
    """Return the files beside the masks of `case` that are named after one of its negatives, in any unknown format."""
    if not case.negatives:
        return []
    name_index = NameIndex(case.negatives)
    return [
        path
        for directory in dict.fromkeys(source.path.parent for source in case.labels if not any(source.values.values()))
        for path in sorted(directory.iterdir())
        if not get_image_format(path) and path.suffix.lower() not in _SIDECAR_EXTENSIONS and path.is_file()
        if name_index.find_exact_name(remove_case_name(path.name.removesuffix("".join(path.suffixes)), case.name))
    ]


def check_unused_training_files(
    paths_by_case: Mapping[str, list[Path]],
    cases: Sequence[Case],
    channel_names: Sequence[str],
    structure_names: Sequence[str],
    label_directory: Path | None,
) -> list[CaseError]:
    """Return an error for each case with an unused file that may be its missing mask or channel. Log the others.

    A file cannot stand for a structure if another case has both.
    `label_directory` is None if labels and images are in the same directories.
    """
    present_by_case = {case.name: _get_present_names(case) for case in cases}
    companions: defaultdict[str, set[str]] = defaultdict(set)
    for case in cases:
        for path in paths_by_case.get(case.name, ()):
            companions[_get_qualifier(path, case.name)] |= present_by_case[case.name]
    errors, ignored_paths = [], []
    for case in cases:
        for path in paths_by_case.get(case.name, ()):
            qualifier = _get_qualifier(path, case.name)
            is_in_label_directory = label_directory is not None and path.is_relative_to(label_directory)
            candidates = [] if is_in_label_directory else list(channel_names)
            if label_directory is None or is_in_label_directory or _is_named_as_label(path, qualifier):
                candidates += structure_names
            missing_names = [
                name
                for name in candidates
                if name not in present_by_case[case.name] and name not in case.unannotated
                if name not in companions[qualifier] or name.casefold() in qualifier
            ]
            if not missing_names:
                ignored_paths.append(path)
                continue
            message = (
                f"{_describe_unused_file(path)}, and the case has no file for {', '.join(missing_names[:5])}. "
                f'{_get_remedy(path)}, or list it under "ignored_files" in dataset.json.'
            )
            errors.append(CaseError(case.name, _get_error_code(path), message))
            break
    warn_about_unused_files(ignored_paths)
    return errors


def check_unused_input_files(
    paths: Iterable[Path], directory: Path, cases: Mapping[str, Case], channels: Sequence[Channel]
) -> list[CaseError]:
    """Return an error for each unused prediction input, except for a case's masks, doses and other modalities."""
    errors, ignored_paths = [], []
    is_label_by_qualifier: dict[str, bool] = {}
    for path in paths:
        case_name = directory.resolve().name if directory.resolve().name in cases else None
        case_name = find_owner(path, directory, cases) or (case_name if path.parent == directory else None)
        qualifier = _get_qualifier(path, case_name or "")
        is_ignorable = _is_named_as_label(path, qualifier) or has_label_keyword(path.parent.name)
        if case_name and not is_ignorable:
            if qualifier not in is_label_by_qualifier:
                values = read_foreground_values(path)
                is_label_by_qualifier[qualifier] = values is not None and len(values) <= MAX_VALUES_IN_UNNAMED_LABEL_MAP
            is_ignorable = is_label_by_qualifier[qualifier] or _is_auxiliary_image(path, cases[case_name], channels)
        if is_ignorable:
            ignored_paths.append(path)
        else:
            errors.append(make_unused_file_error(path, directory))
    warn_about_unused_files(ignored_paths)
    return errors


def make_unused_file_error(path: Path, directory: Path) -> CaseError:
    """The error is named after the file, since a case with the file's stem may be valid."""
    message = f"{_describe_unused_file(path)}. {_get_remedy(path)}, or move it elsewhere."
    return CaseError(path.relative_to(directory).as_posix(), _get_error_code(path), message)


def warn_about_unused_files(paths: Sequence[Path]) -> None:
    if paths:
        logger.warning(f"Ignored files that match no channel or structure: {format_file_names(paths)}.")


def _is_auxiliary_image(path: Path, case: Case, channels: Sequence[Channel]) -> bool:
    """Whether `path` is a dose, a thumbnail, a copy, or of a modality that no channel of the case can be."""
    stem = get_any_image_stem(path)
    qualifier = remove_case_name(stem, case.name)
    if "dose" in qualifier.lower() or (is_raster_image(path) and not is_raster_image(case.reference_path)):
        return True
    if any(stem == get_any_image_stem(source.path) for source in case.images.values()):
        return path.parent == case.reference_path.parent
    modalities, words = parse_modalities(qualifier), split_words(qualifier)
    for channel in channels:
        is_candidate = set(split_words(channel.name)) <= set(words)
        if channel.name not in case.images:
            is_candidate |= bool(modalities & parse_modalities(channel.name))
        if is_candidate:
            return False
    return bool(modalities)


def _get_present_names(case: Case) -> set[str]:
    return {*case.images, *(name for source in case.labels for name in source.values)}


def _get_qualifier(path: Path, case_name: str) -> str:
    """Numbered files, such as the slices of a DICOM series, have one qualifier."""
    stem = get_any_image_stem(path)
    qualifier = "" if stem == case_name else normalize_name(remove_case_name(stem, case_name))
    return re.sub(r"[\d.]{3,}", "", qualifier) if is_dicom_name(path) else qualifier


def _is_named_as_label(path: Path, qualifier: str) -> bool:
    return is_slicer_segmentation(path) or has_label_keyword(qualifier)


def _describe_unused_file(path: Path) -> str:
    return f"{path} is not used, as " + (
        "its name and directory match no case, channel or structure"
        if get_image_format(path)
        else "its format is not supported"
    )


def _get_remedy(path: Path) -> str:
    if is_dicom_name(path):
        return "Convert it with `autoseg import`"
    if get_image_format(path):
        return "Name it after its case and its channel or structure, at most one directory deep"
    return f"Convert it to one of {SUPPORTED_EXTENSIONS_TEXT}"


def _get_error_code(path: Path) -> str:
    return "unused_image" if get_image_format(path) else "unsupported_format"
