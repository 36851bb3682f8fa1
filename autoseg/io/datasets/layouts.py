"""Detecting a dataset's directory layout, and pairing each case's images with its labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from autoseg.core.errors import InputError
from autoseg.io.datasets.bids import assign_channels, find_bids_cases, find_bids_image_directory
from autoseg.io.datasets.channels import CaseImageFiles, group_images_by_case, parse_channel_index
from autoseg.io.datasets.listing import (
    DirectoryListing,
    NameIndex,
    get_image_stem,
    group_label_paths,
    has_label_keyword,
    is_label_keyword,
    list_directory,
    normalize_unicode,
    remove_case_name,
    remove_label_prefix,
    remove_label_suffix,
    split_at_separators,
)
from autoseg.io.datasets.metadata import DatasetMetadata
from autoseg.io.formats.header import SUPPORTED_EXTENSIONS_TEXT, is_slicer_segmentation
from autoseg.io.segments import read_structure_names

_IMAGE_DIRECTORY_NAMES = ("imagestr", "images", "image", "imgs", "img")
_LABEL_DIRECTORY_NAMES = ("labelstr", "labels", "label", "masks", "mask", "segmentations", "annotations", "gt")


@dataclass
class CaseLabelFiles:
    label_maps: list[Path] = field(default_factory=list)
    masks: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # by structure name
    unused: list[Path] = field(default_factory=list)

    @property
    def has_labels(self) -> bool:
        return bool(self.label_maps or self.masks)


CaseFiles = tuple[CaseImageFiles, CaseLabelFiles]


@dataclass(frozen=True)
class DatasetLayout:
    """If `label_directory` is None, `image_directory` has one subdirectory per case with its images and labels."""

    root: Path
    image_directory: Path
    label_directory: Path | None
    is_bids: bool = False


def detect_layout(root: Path) -> DatasetLayout:
    directories = {path.name.lower(): path for path in list_directory(root, include_predictions=True).subdirectories}
    image_directory = next((directories[name] for name in _IMAGE_DIRECTORY_NAMES if name in directories), None)
    label_directory = next((directories[name] for name in _LABEL_DIRECTORY_NAMES if name in directories), None)
    if image_directory and label_directory:
        return DatasetLayout(root, image_directory, label_directory)
    if (root / "derivatives").is_dir() and (bids_directory := find_bids_image_directory(root)):
        return DatasetLayout(root, bids_directory, root / "derivatives", is_bids=True)
    if image_directory:
        raise InputError(f"{root} has {image_directory.name}, but no label directory. Add labelsTr or labels.")
    if not any(list_directory(directory).image_paths for directory in directories.values()):
        raise InputError(
            f"{root} is not a dataset: expected imagesTr and labelsTr, images and labels, one directory per case, "
            f"or BIDS with masks under derivatives, with the extensions {SUPPORTED_EXTENSIONS_TEXT}. "
            "For DICOM, run `autoseg import` first."
        )
    return DatasetLayout(root, root, None)


def find_case_files(
    layout: DatasetLayout, metadata: DatasetMetadata, case_by_label_stem: Mapping[str, str] | None = None
) -> dict[str, CaseFiles]:
    """Return the files of every case that has any, sorted by case name."""
    classifier = _LabelClassifier(metadata)
    if layout.label_directory is None:
        files_by_case = _find_files_in_case_directories(layout.image_directory, classifier)
    elif layout.is_bids:
        files_by_case = _find_bids_files(layout, classifier)
    else:
        listing = list_directory(layout.image_directory)
        labels_by_case = match_labels_to_cases(layout.label_directory, listing, case_by_label_stem or {})
        images_by_case = group_images_by_case(listing, metadata.channels, known_cases=labels_by_case)
        files_by_case = {
            case_name: (
                images_by_case.get(case_name, CaseImageFiles()),
                _classify_label_paths(case_name, labels_by_case.get(case_name, []), classifier),
            )
            for case_name in images_by_case.keys() | labels_by_case.keys()
        }
    for images, labels in files_by_case.values():
        _remove_ignored_files(images, labels, metadata, layout.root)
    labels_by_name = {case_name: labels for case_name, (_, labels) in files_by_case.items()}
    classifier.match_prefixed_masks(labels_by_name)
    if layout.label_directory is None or layout.is_bids:
        _adopt_unmatched_label_maps(list(labels_by_name.values()), layout.is_bids)
    return {
        case_name: (images, labels)
        for case_name, (images, labels) in sorted(files_by_case.items())
        if images.paths or labels.has_labels
    }


def match_labels_to_cases(
    label_directory: Path, image_listing: DirectoryListing, case_by_label_stem: Mapping[str, str]
) -> dict[str, list[Path]]:
    """Return label paths by case name. `x_mask` belongs to case `x`, unless an image is also named `x_mask`."""
    stems = [
        *map(get_image_stem, image_listing.image_paths),
        *(normalize_unicode(directory.name) for directory in image_listing.subdirectories),
    ]
    possible_case_names = {*stems, *(prefix for stem in stems for prefix, _ in split_at_separators(stem))}
    paths_by_case: defaultdict[str, list[Path]] = defaultdict(list)
    for stem, paths in group_label_paths(list_directory(label_directory)).items():
        candidates = (case_by_label_stem.get(stem, stem), remove_label_suffix(stem))
        paths_by_case[next((name for name in candidates if name in possible_case_names), stem)] += paths
    return dict(paths_by_case)


def list_mask_paths(case_directory: Path) -> list[Path]:
    """Return the images in subdirectories such as `segmentations` and `structures`."""
    return [
        path
        for directory in list_directory(case_directory).subdirectories
        if is_label_keyword(directory.name) or directory.name.lower() == "structures"
        for path in list_directory(directory).image_paths
    ]


class _LabelClassifier:
    """Sorts a case's files into masks, label maps and unused files, according to their names."""

    def __init__(self, metadata: DatasetMetadata) -> None:
        self.metadata = metadata
        self._structure_index = NameIndex(structure.name for structure in metadata.structures)

    def add_paths(self, case_name: str, paths: Sequence[Path], labels: CaseLabelFiles) -> None:
        for path in paths:
            stem = get_image_stem(path)
            qualifier = remove_case_name(stem, case_name)
            self.add_path(path, (stem, qualifier, remove_label_suffix(qualifier)), is_label_keyword(qualifier), labels)

    def add_path(self, path: Path, names: Sequence[str], is_label_map: bool, labels: CaseLabelFiles) -> None:
        structure_name = next(filter(None, map(self._structure_index.find_exact_name, map(unquote, names))), None)
        if read_structure_names(path):
            labels.label_maps.append(path)
        elif structure_name:
            labels.masks[structure_name].append(path)
        elif is_label_map or is_slicer_segmentation(path):
            labels.label_maps.append(path)
        else:
            labels.unused.append(path)

    def match_synonyms(self, case_name: str, labels: CaseLabelFiles) -> None:
        """Use a file such as `Lt Parotid` for a structure that has no file with its own name, `Parotid_L`."""
        exact_names = set(labels.masks)
        for path in [] if labels.label_maps else list(labels.unused):
            name = self._structure_index.find_name(unquote(remove_label_suffix(_get_qualifier(path, case_name))))
            if name and name not in exact_names:
                labels.masks[name].append(path)
                labels.unused.remove(path)

    def match_prefixed_masks(self, labels_by_case: Mapping[str, CaseLabelFiles]) -> None:
        """Use files such as `mask_Liver`, if they name several structures. A sole `seg_liver` may be a label map."""
        matches = [
            (labels, path, name)
            for case_name, labels in labels_by_case.items()
            for path in ([] if labels.label_maps else labels.unused)
            if (name := self._structure_index.find_name(unquote(remove_label_prefix(_get_qualifier(path, case_name)))))
            if name not in labels.masks
        ]
        for labels, path, name in matches if len({name for _, _, name in matches}) > 1 else ():
            labels.masks[name].append(path)
            labels.unused.remove(path)


def _adopt_unmatched_label_maps(all_labels: Sequence[CaseLabelFiles], is_bids: bool) -> None:
    """A case's single unmatched file is its label map, unless other cases show that it may be another structure."""
    if any(labels.masks for labels in all_labels):
        return
    has_named_label_maps = any(labels.label_maps for labels in all_labels)
    for labels in all_labels:
        if len(labels.unused) == 1 and not labels.label_maps and not _is_dose(path := labels.unused[0]):
            is_named_as_label = not is_bids and has_label_keyword(get_image_stem(path))
            if is_named_as_label or not has_named_label_maps:
                labels.label_maps, labels.unused = labels.unused, []


def _get_qualifier(path: Path, case_name: str) -> str:
    return remove_case_name(get_image_stem(path), case_name)


def _is_dose(path: Path) -> bool:
    return "dose" in get_image_stem(path).lower()


def _remove_ignored_files(
    images: CaseImageFiles, labels: CaseLabelFiles, metadata: DatasetMetadata, root: Path
) -> None:
    if not metadata.ignored_files:
        return
    path_lists = (
        *images.by_channel.values(),
        images.unassigned,
        *labels.masks.values(),
        labels.label_maps,
        labels.unused,
    )
    for paths in path_lists:
        paths[:] = [path for path in paths if not metadata.is_ignored(path, root)]
    images.by_channel = defaultdict(list, {index: paths for index, paths in images.by_channel.items() if paths})
    labels.masks = defaultdict(list, {name: paths for name, paths in labels.masks.items() if paths})


def _find_files_in_case_directories(root: Path, classifier: _LabelClassifier) -> dict[str, CaseFiles]:
    extra_label_directories = {root / name for name in classifier.metadata.extra_labels}
    return {
        normalize_unicode(directory.name): _classify_case_directory(directory, classifier)
        for directory in list_directory(root).subdirectories
        if directory not in extra_label_directories
    }


def _find_bids_files(layout: DatasetLayout, classifier: _LabelClassifier) -> dict[str, CaseFiles]:
    cases = find_bids_cases(layout.image_directory, layout.label_directory)
    files_by_case = {}
    for case_name, paths_by_channel in assign_channels(cases, classifier.metadata.channels).items():
        labels = CaseLabelFiles()
        for mask in cases[case_name].masks if case_name in cases else ():
            names = cases[case_name].get_structure_names(mask)
            classifier.add_path(mask.path, names, not names, labels)
        files_by_case[case_name] = (CaseImageFiles.from_channels(paths_by_channel), labels)
    return files_by_case


def _classify_label_paths(case_name: str, paths: list[Path], classifier: _LabelClassifier) -> CaseLabelFiles:
    labels = CaseLabelFiles(label_maps=[path for path in paths if not path.is_dir()])
    mask_paths = [mask_path for path in paths if path.is_dir() for mask_path in list_directory(path).image_paths]
    classifier.add_paths(case_name, mask_paths, labels)
    classifier.match_synonyms(case_name, labels)
    return labels


def _classify_case_directory(directory: Path, classifier: _LabelClassifier) -> CaseFiles:
    case_name, images, labels = normalize_unicode(directory.name), CaseImageFiles(), CaseLabelFiles()
    classifier.add_paths(case_name, list_directory(directory).image_paths, labels)
    image_paths, labels.unused = labels.unused, []
    for path in image_paths:
        images.add_path(path, parse_channel_index(case_name, path, classifier.metadata.channels))
    classifier.add_paths(case_name, list_mask_paths(directory), labels)
    unused_paths = [
        path for path in images.unassigned if images.by_channel or has_label_keyword(_get_qualifier(path, case_name))
    ]
    images.unassigned = [path for path in images.unassigned if path not in unused_paths]
    labels.unused += unused_paths
    classifier.match_synonyms(case_name, labels)
    return images, labels
