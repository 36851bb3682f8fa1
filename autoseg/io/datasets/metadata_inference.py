"""Inferring the content of a missing dataset.json from file names and label values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from autoseg.core.errors import InputError
from autoseg.io.datasets.bids import find_bids_cases, read_label_names
from autoseg.io.datasets.channels import RGB_CHANNEL_NAMES
from autoseg.io.datasets.layouts import DatasetLayout, find_case_files, list_mask_paths, match_labels_to_cases
from autoseg.io.datasets.listing import (
    NameIndex,
    get_image_stem,
    get_standard_key,
    has_label_keyword,
    is_label_keyword,
    list_directory,
    normalize_name,
    normalize_unicode,
    remove_case_name,
    remove_label_suffix,
    split_at_separators,
)
from autoseg.io.datasets.metadata import parse_dataset_metadata
from autoseg.io.formats.header import is_raster_image, is_slicer_segmentation
from autoseg.io.images import read_geometry, read_header
from autoseg.io.labels import IGNORE_LABEL, MAX_VALUES_IN_UNNAMED_LABEL_MAP, read_foreground_values, read_label_map
from autoseg.io.segments import read_structure_names

# Files with one qualifier are images if this many of them hold intensities before any holds labels.
_MIN_INTENSITY_IMAGE_COUNT = 3

# A file's qualifier is its stem without the case name; it is "" if the stem is the case name.
PathsByQualifier = defaultdict[str, list[Path]]


ValueReader = Callable[[Path], list[int] | None]


def infer_dataset_metadata(layout: DatasetLayout) -> dict[str, Any]:
    """Return the content of a dataset.json for `layout`. It does not depend on the unlabeled cases."""
    read_values = cache(read_foreground_values)
    if layout.is_bids:
        images, labels = _group_bids_files(layout)
    elif layout.label_directory:
        images, labels = _group_separate_directories(layout.image_directory, layout.label_directory)
    else:
        images, labels = _group_case_directories(layout.image_directory, read_values)
    label_values = _infer_label_values(labels, layout, read_values)
    if not images:
        raise InputError(
            f"{layout.image_directory} has no image that matches a label file. Name both after their case."
        )
    channel_names = list(images) if layout.is_bids else _infer_channel_names(images)
    content = {
        "channel_names": {str(index): name for index, name in enumerate(channel_names)},
        "labels": {"background": 0, **label_values},
    }
    unannotated = _find_unannotated_structures(layout, content)
    return content | {"unannotated": unannotated} if unannotated else content


def _infer_label_values(labels: PathsByQualifier, layout: DatasetLayout, read_values: ValueReader) -> dict[str, int]:
    label_directory = layout.label_directory or layout.image_directory
    segment_names, mask_names, label_map_paths = [], [], []
    named_label_map_path = None
    for qualifier, all_paths in labels.items():
        names_by_path = {path: read_structure_names(path) for path in all_paths}
        segment_names += [name for names in names_by_path.values() for name in names]
        paths = [path for path, names in names_by_path.items() if not names]
        if not qualifier or is_label_keyword(qualifier):
            label_map_paths += paths
        elif paths and _are_masks(paths, read_values):
            mask_names.append(remove_label_suffix(qualifier))
        elif paths:
            label_map_paths += paths
            named_label_map_path = max(paths, key=lambda path: len(read_values(path) or ()))
    is_in_label_directory = layout.label_directory is not None and not layout.is_bids
    if named_label_map_path and (mask_names or is_in_label_directory):
        raise InputError(
            f"{named_label_map_path} is named like the mask of one structure, but the files of that name have several "
            "label values. Split it into masks, or write a dataset.json, with which any value above 0 counts."
        )
    values = sorted({value for path in label_map_paths for value in read_values(path) or ()})
    name_by_value = read_label_names(label_map_paths[0], label_directory) if layout.is_bids and values else {}
    value_by_name = {name_by_value.get(value, f"label_{value}"): value for value in values}
    if len(value_by_name) < len(values):
        raise InputError(f"The dseg.tsv of {label_map_paths[0]} repeats a name. Make the names unique.")
    names = _deduplicate_names(mask_names)
    known_keys = set(map(get_standard_key, [*value_by_name, *names, IGNORE_LABEL, "background"]))
    spellings = {get_standard_key(name): name for name, _ in reversed(Counter(segment_names).most_common())}
    names += sorted((name for key, name in spellings.items() if key not in known_keys), key=str.casefold)
    value_by_name |= {name: value for value, name in enumerate(names, start=max(values, default=0) + 1)}
    if not value_by_name:
        if label_map_paths:
            read_label_map(label_map_paths[0])  # a read error is the more specific cause
        raise InputError(
            f"{label_directory} has no label file with foreground voxels. Add a label map to each case, "
            "such as labels.nii.gz in its directory, or a mask named after each structure."
        )
    return value_by_name


def _are_masks(paths: list[Path], read_values: ValueReader) -> bool:
    """A mask has one foreground value, which is the same in all cases or else 1 or 255, depending on the tool."""
    file_values = [read_values(path) or [] for path in paths]
    all_values = {value for values in file_values for value in values}
    return len(all_values) <= 1 or (all_values == {1, 255} and all(len(values) <= 1 for values in file_values))


def _find_unannotated_structures(layout: DatasetLayout, content: dict[str, Any]) -> dict[str, list[str]]:
    """Return the structures without a mask or segment, by case. Nothing shows that they are absent."""
    metadata = parse_dataset_metadata(content, f"The metadata inferred for {layout.image_directory}")
    name_index = NameIndex(structure.name for structure in metadata.structures)
    labels_by_case = {
        name: labels for name, (_, labels) in find_case_files(layout, metadata).items() if labels.has_labels
    }
    names_by_case, cases_with_label_map = {}, set()
    for case_name, labels in labels_by_case.items():
        names_by_file = [read_structure_names(path) for path in labels.label_maps]
        names_by_case[case_name] = {
            *labels.masks,
            *(name_index.find_name(name) for names in names_by_file for name in names),
        }
        if not all(names_by_file):
            cases_with_label_map.add(case_name)
    named_structures = set().union(*names_by_case.values())
    unannotated = {
        case_name: [
            structure.name
            for structure in metadata.structures
            if structure.name not in names
            if case_name not in cases_with_label_map
            or (structure.name in named_structures and structure.name != f"label_{structure.value}")
        ]
        for case_name, names in names_by_case.items()
    }
    return {case_name: names for case_name, names in unannotated.items() if names}


def _group_bids_files(layout: DatasetLayout) -> tuple[PathsByQualifier, PathsByQualifier]:
    """Return the 3D images that every labeled case has, with the masks' reference first, and the label paths."""
    cases = [case for case in find_bids_cases(layout.image_directory, layout.label_directory).values() if case.masks]
    labels: PathsByQualifier = defaultdict(list)
    for case in cases:
        for mask in case.masks:
            labels[next(iter(case.get_structure_names(mask)), "")].append(mask.path)
    cases = [case for case in cases if case.images]
    ambiguous_suffixes = {
        suffix
        for case in cases
        for suffix, count in Counter(suffix for suffix, _ in {(i.suffix, i.qualifier) for i in case.images}).items()
        if count > 1
    }
    images_by_case = [
        {image.qualifier if image.suffix in ambiguous_suffixes else image.suffix: image.path for image in case.images}
        for case in cases
    ]
    path_by_name = {
        name: path
        for name, path in sorted(images_by_case[0].items() if cases else ())
        if all(name in images for images in images_by_case) and _read_component_count(path) == 1
    }
    names = list(path_by_name)
    with suppress(InputError):
        names.sort(
            key=lambda name: not read_geometry(path_by_name[name]).is_same_grid(read_geometry(cases[0].masks[0].path))
        )
    return defaultdict(list, {name: [path_by_name[name]] for name in names}), labels


def _group_separate_directories(
    image_directory: Path, label_directory: Path
) -> tuple[PathsByQualifier, PathsByQualifier]:
    """Return the image paths and the label paths."""
    images: PathsByQualifier = defaultdict(list)
    labels: PathsByQualifier = defaultdict(list)
    listing = list_directory(image_directory)
    labels_by_case = match_labels_to_cases(label_directory, listing, {})
    for path in listing.image_paths:
        stem = get_image_stem(path)
        for case_name, qualifier in [(stem, ""), *reversed(split_at_separators(stem))]:
            if case_name in labels_by_case and not is_slicer_segmentation(path):
                images[qualifier].append(path)
                break
    for directory in listing.subdirectories:
        if (case_name := normalize_unicode(directory.name)) in labels_by_case:
            _add_paths(images, case_name, list_directory(directory).image_paths)
    for case_name, paths in labels_by_case.items():
        for path in paths:
            if path.is_dir():
                _add_paths(labels, case_name, list_directory(path).image_paths)
            else:
                labels[""].append(path)
    return images, labels


def _group_case_directories(root: Path, read_values: ValueReader) -> tuple[PathsByQualifier, PathsByQualifier]:
    """Return the image paths and the label paths, which are distinguished by name and by voxel values."""
    images: PathsByQualifier = defaultdict(list)
    labels: PathsByQualifier = defaultdict(list)
    for directory in list_directory(root).subdirectories:
        case_name = normalize_unicode(directory.name)
        for path in list_directory(directory).image_paths:
            if is_slicer_segmentation(path) and get_image_stem(path) == case_name:
                labels[""].append(path)
            else:
                _add_paths(labels if is_slicer_segmentation(path) else images, case_name, [path])
        _add_paths(labels, case_name, list_mask_paths(directory))
    for qualifier, paths in list(images.items()):
        if has_label_keyword(qualifier) or _contain_labels(paths, read_values):
            labels[qualifier] += images.pop(qualifier)
    labeled_directories = {path.relative_to(root).parts[0] for paths in labels.values() for path in paths}
    for qualifier, paths in list(images.items()):
        images[qualifier] = [path for path in paths if path.parent.name in labeled_directories]
        if not images[qualifier]:
            del images[qualifier]
    image_paths = [path for paths in images.values() for path in paths]
    has_one_image_per_case = len({path.parent for path in image_paths}) == len(image_paths)
    if has_one_image_per_case and len(images) > max(2, len(image_paths) / 2):  # named after series, not channels
        return defaultdict(list, {"": image_paths}), labels
    return images, labels


def _contain_labels(paths: list[Path], read_values: ValueReader) -> bool:
    """One invalid mask must not turn the masks of all cases into an input channel. Empty files are inconclusive."""
    intensity_image_count = 0
    for path in paths:
        values = read_values(path)
        if read_structure_names(path) or (values and len(values) <= MAX_VALUES_IN_UNNAMED_LABEL_MAP):
            return True
        intensity_image_count += values != []
        if intensity_image_count == _MIN_INTENSITY_IMAGE_COUNT:
            break
    return intensity_image_count == 0


def _add_paths(paths_by_qualifier: PathsByQualifier, case_name: str, paths: list[Path]) -> None:
    for path in paths:
        stem = get_image_stem(path)
        paths_by_qualifier["" if stem == case_name else remove_case_name(stem, case_name)].append(path)


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return one spelling of each name, in alphabetical order."""
    spellings = {normalize_name(name): unquote(name) for name in sorted(names, reverse=True)}
    return [spellings[name] for name in sorted(spellings)]


def _infer_channel_names(images: PathsByQualifier) -> list[str]:
    indices = [qualifier for qualifier in images if len(qualifier) == 4 and qualifier.isdecimal()]
    # CT comes first: outputs are written on the first channel's grid, and contours are defined on the CT.
    names = sorted(_deduplicate_names(images.keys() - {"", *indices}), key=lambda name: name.lower() != "ct")
    channel_count = max(len(names), len(indices))
    if channel_count <= 1:
        all_paths = [path for paths in images.values() for path in paths]
        is_raster = is_raster_image(all_paths[0])
        channel_count = max(map(_read_component_count, all_paths if is_raster else all_paths[:1]))
        if is_raster and channel_count == len(RGB_CHANNEL_NAMES):
            return list(RGB_CHANNEL_NAMES)
    if len(names) == channel_count:
        return names
    return ["image"] if channel_count == 1 else [f"channel_{index}" for index in range(channel_count)]


def _read_component_count(path: Path) -> int:
    with suppress(InputError):
        return read_header(path).component_count
    return 1
