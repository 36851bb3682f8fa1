"""The cases whose paths dataset.json lists under "training" (Decathlon) or "dataset" (nnU-Net)."""

import logging
import re
from collections import Counter
from functools import cache
from pathlib import Path

from autoseg.core.errors import format_name_list
from autoseg.io.datasets.channels import CaseImageFiles
from autoseg.io.datasets.layouts import CaseFiles, CaseLabelFiles, DatasetLayout, find_case_files
from autoseg.io.datasets.listing import get_image_stem, list_directory
from autoseg.io.datasets.metadata import DatasetMetadata, ListedCase

logger = logging.getLogger(__name__)


def is_listed_only(root: Path, layout: DatasetLayout | None, metadata: DatasetMetadata) -> bool:
    """Whether the list alone defines the cases. Otherwise it adds to those in the image and label directories."""
    if any(entry.name for entry in metadata.listed_cases):
        return True
    has_listed_labels = any((root / entry.label).exists() for entry in metadata.listed_cases)
    return has_listed_labels and (layout is None or layout.label_directory is None)


def find_listed_case_files(root: Path, layout: DatasetLayout | None, metadata: DatasetMetadata) -> dict[str, CaseFiles]:
    """Return the files of each case in `layout`, if any, where the paths in dataset.json take precedence."""
    case_names = _get_case_names(metadata.listed_cases)
    standard_entries: dict[str, Path] = {}
    listed_files: dict[str, CaseFiles] = {}
    find_indexed_images = cache(_index_channel_files)
    for case_name, entry in zip(case_names, metadata.listed_cases, strict=True):
        image_paths, label_path = [root / path for path in entry.images], root / entry.label
        if layout and _is_in_layout(image_paths, label_path, layout):
            standard_entries[case_name] = label_path
            continue
        images, labels = listed_files.setdefault(case_name, (CaseImageFiles(), CaseLabelFiles()))
        labels.label_maps.append(label_path)
        if len(image_paths) == 1 and not entry.name:
            stem = get_image_stem(image_paths[0]).removesuffix("_0000")
            image_paths_by_index = find_indexed_images(image_paths[0].parent).get(stem)
        else:
            image_paths_by_index = None
        for index, path in image_paths_by_index or enumerate(image_paths):
            images.add_path(path, index)
    files_by_case = {}
    if layout:
        case_by_label_stem = {get_image_stem(path): case_name for case_name, path in standard_entries.items()}
        files_by_case = find_case_files(layout, metadata, case_by_label_stem)
    for case_name, label_path in standard_entries.items():
        if case_name not in files_by_case:
            continue
        labels = files_by_case[case_name][1]
        if not labels.has_labels:
            labels.label_maps.append(label_path)  # reading it reports that it is missing
        elif label_path in labels.label_maps:
            stem = get_image_stem(label_path)
            labels.unused += [path for path in labels.label_maps if get_image_stem(path) != stem]
            labels.label_maps = [path for path in labels.label_maps if get_image_stem(path) == stem]
    if missing_names := [case_name for case_name in standard_entries if case_name not in files_by_case]:
        logger.warning(
            f'{metadata.source} lists cases under "training" that have no files: {format_name_list(missing_names)}.'
        )
    return dict(sorted((files_by_case | listed_files).items()))


def _is_in_layout(image_paths: list[Path], label_path: Path, layout: DatasetLayout) -> bool:
    """Paths of which no directory exists are from another machine, so only their names are used."""
    directories = {path.parent for path in (*image_paths, label_path)}
    if not any(map(Path.is_dir, directories)):
        return True
    return len(image_paths) == 1 and directories == {layout.image_directory, layout.label_directory}


def _get_case_names(entries: tuple[ListedCase, ...]) -> list[str]:
    """Name each case after its first image, or after that image's path if the file names repeat."""
    stems = [get_image_stem(entry.images[0]) for entry in entries]
    if all(
        stem.endswith("_0000") and stem != get_image_stem(entry.label)
        for stem, entry in zip(stems, entries, strict=True)
    ):
        stems = [stem.removesuffix("_0000") for stem in stems]
    path_counts = Counter(stem for stem, _ in set(zip(stems, (entry.images for entry in entries), strict=True)))
    return [
        entry.name or (stem if path_counts[stem] == 1 else f"{entry.images[0].parent.name}_{stem}")
        for stem, entry in zip(stems, entries, strict=True)
    ]


def _index_channel_files(directory: Path) -> dict[str, list[tuple[int, Path]]]:
    """Return (channel index, path) for the files named like `case_0000`, `case_0001`, by case name."""
    files_by_case: dict[str, list[tuple[int, Path]]] = {}
    for path in list_directory(directory).image_paths if directory.is_dir() else ():
        if match := re.fullmatch(r"(.+)_(\d{4})", get_image_stem(path)):
            files_by_case.setdefault(match[1], []).append((int(match[2]), path))
    return files_by_case
