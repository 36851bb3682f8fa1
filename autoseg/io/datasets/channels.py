"""Grouping image files into cases and channels, for both training and prediction."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from autoseg.core.dataset import Case, Channel, ImageSource
from autoseg.core.errors import CaseError, InputError
from autoseg.io.datasets.bids import assign_channels, find_bids_cases, find_bids_image_directory
from autoseg.io.datasets.listing import (
    DirectoryListing,
    format_file_names,
    get_image_stem,
    get_unique_path,
    has_label_keyword,
    is_dicom_name,
    list_directory,
    list_input_path,
    make_no_images_error,
    normalize_name,
    normalize_unicode,
    remove_case_name,
    split_at_separators,
    walk_images,
)
from autoseg.io.datasets.unused_files import check_unused_input_files, warn_about_unused_files
from autoseg.io.formats.header import get_image_format, is_raster_image, is_slicer_segmentation
from autoseg.io.images import read_header

RGB_CHANNEL_NAMES = ("R", "G", "B")
_INDEXED_STEM = re.compile(r"(.+)_(\d{4})")


@dataclass
class CaseImageFiles:
    by_channel: defaultdict[int, list[Path]] = field(default_factory=lambda: defaultdict(list))
    unassigned: list[Path] = field(default_factory=list)  # their names identify no channel

    @classmethod
    def from_channels(cls, paths_by_channel: dict[int, list[Path]]) -> CaseImageFiles:
        return cls(defaultdict(list, paths_by_channel))

    def add_path(self, path: Path, channel_index: int | None) -> None:
        (self.unassigned if channel_index is None else self.by_channel[channel_index]).append(path)

    @property
    def paths(self) -> list[Path]:
        return [path for paths in (*self.by_channel.values(), self.unassigned) for path in paths]


def find_cases(path: Path, channels: Sequence[Channel]) -> tuple[list[Case], list[CaseError]]:
    """Return the cases in a file or directory, and an error for each invalid case and each unused image."""
    cases, errors = {}, []
    path = path.absolute()
    bids_directory = find_bids_image_directory(path) if path.is_dir() else None
    if bids_directory:
        paths_by_case = assign_channels(find_bids_cases(bids_directory, None), channels)
        files_by_case = {name: CaseImageFiles.from_channels(paths) for name, paths in paths_by_case.items()}
    else:
        files_by_case = _group_input_files(path, channels)
    reported_paths: set[Path] = set()
    for case_name, files in files_by_case.items():
        try:
            cases[case_name] = Case(name=case_name, images=resolve_image_sources(case_name, files, channels))
            reported_paths.update(source.path for source in cases[case_name].images.values())
        except InputError as error:
            errors.append(CaseError(case_name, error.code, str(error)))
            reported_paths.update(files.paths)
    paths = walk_images(path) if path.is_dir() else (file for files in files_by_case.values() for file in files.paths)
    # DICOM files are found by their content, in `io.dicom`.
    unused_paths = [file for file in paths if file not in reported_paths and not is_dicom_name(file)]
    if path.is_dir():
        # BIDS names the type of each image, so one that matches no channel is not a misnamed input.
        named_paths = {
            file
            for file in unused_paths
            if bids_directory and (file.name.startswith("sub-") or "derivatives" in file.relative_to(path).parts)
            if get_image_format(file)
        }
        warn_about_unused_files(sorted(named_paths))
        errors += check_unused_input_files(
            [file for file in unused_paths if file not in named_paths], path, cases, channels
        )
    else:
        warn_about_unused_files(unused_paths)
    if not cases and not errors:
        raise make_no_images_error(path)
    return list(cases.values()), errors


def group_images_by_case(
    listing: DirectoryListing, channels: Sequence[Channel], known_cases: Container[str] = ()
) -> dict[str, CaseImageFiles]:
    """Group files and subdirectories by case. A stem in `known_cases` is a case name, and is not split further."""
    files_by_case: defaultdict[str, CaseImageFiles] = defaultdict(CaseImageFiles)
    index_by_name = _index_channel_names(channels)
    stem_by_path = {path: get_image_stem(path) for path in _list_scans(listing)}
    stems = set(stem_by_path.values())
    has_indices = _has_channel_index_suffixes([stem for stem in stems if stem not in known_cases], channels)
    parsed_stems = {
        path: (stem, None) if stem in known_cases else _parse_stem(stem, index_by_name, has_indices)
        for path, stem in stem_by_path.items()
    }
    cases_with_channels = {case_name for case_name, index in parsed_stems.values() if index is not None}
    for path, (case_name, channel_index) in parsed_stems.items():
        if case_name not in known_cases and case_name not in cases_with_channels:
            # `x_dose` next to `x_CT`, or `x_mask` next to `x`, belongs to case `x`.
            matching_cases = (
                prefix
                for prefix, suffix in reversed(split_at_separators(case_name))
                if prefix in cases_with_channels or (prefix in stems and has_label_keyword(suffix))
            )
            case_name = next(matching_cases, case_name)
        files_by_case[case_name].add_path(path, channel_index)
    for directory in listing.subdirectories:
        case_name = normalize_unicode(directory.name)
        for path in _list_scans(list_directory(directory)):
            files_by_case[case_name].add_path(path, parse_channel_index(case_name, path, channels))
    return dict(sorted(files_by_case.items()))


def parse_channel_index(case_name: str, path: Path, channels: Sequence[Channel]) -> int | None:
    """Return the channel that a file in a case directory is named after, if any."""
    index_by_name, stem = _index_channel_names(channels), get_image_stem(path)
    qualifier = remove_case_name(stem, case_name)
    if normalize_name(qualifier) in index_by_name:
        return index_by_name[normalize_name(qualifier)]
    if stem == case_name or has_label_keyword(qualifier):
        return None
    if re.fullmatch(r"\d{4}", qualifier):
        return int(qualifier)
    return _parse_stem(qualifier, index_by_name, has_indices=True)[1]


def resolve_image_sources(case_name: str, files: CaseImageFiles, channels: Sequence[Channel]) -> dict[str, ImageSource]:
    """Return the source of each channel by name, in channel order."""
    candidates = dict(files.by_channel)
    # If any file names a channel, the unassigned files are masks or doses, except one named exactly as the case.
    default_paths = [path for path in files.unassigned if get_image_stem(path) == case_name]
    if not default_paths and not candidates:
        default_paths = [
            path
            for path in files.unassigned
            if not has_label_keyword(remove_case_name(get_image_stem(path), case_name))
        ]
    if default_paths:
        if len(set(map(get_image_stem, default_paths))) > 1:
            raise _make_missing_channel_error(case_name, channels[0], 0, default_paths)
        candidates[0] = candidates.get(0, []) + default_paths
    for index, paths in candidates.items():
        if index >= len(channels):
            raise InputError(
                f"{paths[0]} is numbered as channel {index}, but the channels are {_format_channels(channels)}. "
                "Remove the file or correct its name."
            )
    path_by_index = {
        index: get_unique_path(candidates[index], f"channel {channels[index].name}") for index in sorted(candidates)
    }
    if list(path_by_index) == [0] and len(channels) > 1:
        path = path_by_index[0]
        component_count = read_header(path).component_count
        is_rgb = is_raster_image(path) and are_rgb_channels(channel.name for channel in channels)
        if component_count == len(channels) or is_rgb:
            return {channel.name: ImageSource(path=path, component=index) for index, channel in enumerate(channels)}
        if component_count > 1:
            raise InputError(
                f"{path} contains {component_count} channels, but the channels are {_format_channels(channels)}. "
                "Save it with exactly these channels, or save one file per channel."
            )
    for index, channel in enumerate(channels):
        if index not in path_by_index and not channel.optional:
            raise _make_missing_channel_error(case_name, channel, index, files.paths)
    return {
        channels[index].name: ImageSource(path=path, pairing=channels[index].pairing)
        for index, path in path_by_index.items()
    }


def are_rgb_channels(channel_names: Iterable[str]) -> bool:
    return [name.lower() for name in channel_names] in (["r", "g", "b"], ["red", "green", "blue"])


def _group_input_files(path: Path, channels: Sequence[Channel]) -> dict[str, CaseImageFiles]:
    listing = list_input_path(path)
    directory = path if path.is_dir() else path.parent
    if path.is_file() and len(channels) > 1:  # the other channels are sibling files
        listing = DirectoryListing(sorted({path, *list_directory(directory).image_paths}), [])
    channel_names = {normalize_name(channel.name) for channel in channels}
    channel_named_paths = [
        image_path
        for image_path in _list_scans(listing)
        if normalize_name(remove_case_name(get_image_stem(image_path), "")) in channel_names
    ]
    if channel_named_paths and (path.is_dir() or path in channel_named_paths):
        # A file such as CT.nii.gz implies that the directory is a single case.
        case_name, files = normalize_unicode(directory.resolve().name), CaseImageFiles()
        for image_path in _list_scans(listing):
            files.add_path(image_path, parse_channel_index(case_name, image_path, channels))
        return {case_name: files}
    files_by_case = group_images_by_case(listing, channels)
    return {case_name: files for case_name, files in files_by_case.items() if path.is_dir() or path in files.paths}


def _list_scans(listing: DirectoryListing) -> list[Path]:
    return [path for path in listing.image_paths if not is_slicer_segmentation(path)]


def _index_channel_names(channels: Sequence[Channel]) -> dict[str, int]:
    if are_rgb_channels(channel.name for channel in channels):  # `eye_R` is a right eye, not a red channel
        return {}
    return {normalize_name(channel.name): index for index, channel in enumerate(channels)}


def _has_channel_index_suffixes(stems: list[str], channels: Sequence[Channel]) -> bool:
    """`amos_0001`, `amos_0002`, ... are numbered cases, not the channels of one case."""
    matches = [match for match in map(_INDEXED_STEM.fullmatch, stems) if match]
    prefixes, indices = {match[1] for match in matches}, {int(match[2]) for match in matches}
    if max(indices, default=0) < len(channels):
        return True
    return 0 in indices and (len(prefixes) > 1 or any(map(str.isdigit, min(prefixes))))


def _parse_stem(stem: str, index_by_name: dict[str, int], has_indices: bool) -> tuple[str, int | None]:
    """Return the case name and the channel index, which is None if the stem identifies no channel."""
    if has_indices and (match := _INDEXED_STEM.fullmatch(stem)):
        return match[1], int(match[2])
    for prefix, suffix in split_at_separators(stem):
        if normalize_name(suffix) in index_by_name:
            return prefix, index_by_name[normalize_name(suffix)]
    return stem, None


def _format_channels(channels: Sequence[Channel]) -> str:
    return ", ".join(f"{index} ({channel.name})" for index, channel in enumerate(channels))


def _make_missing_channel_error(case_name: str, channel: Channel, index: int, present_paths: list[Path]) -> InputError:
    location = f" in {present_paths[0].parent} ({format_file_names(present_paths)})" if present_paths else ""
    return InputError(
        f"no file is named as channel {channel.name}{location}. "
        f"Add it as {case_name}_{index:04d} or {case_name}_{channel.name}, with an image extension."
    )
