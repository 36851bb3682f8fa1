"""Discovering the cases of a dataset in any supported layout, without modifying it."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autoseg.core.dataset import Case, Dataset, LabelSource, Structure
from autoseg.core.errors import CaseError, InputError, format_name_list
from autoseg.core.files import read_json
from autoseg.io.datasets.channels import CaseImageFiles, resolve_image_sources
from autoseg.io.datasets.file_lists import find_listed_case_files, is_listed_only
from autoseg.io.datasets.layouts import CaseFiles, CaseLabelFiles, DatasetLayout, detect_layout
from autoseg.io.datasets.listing import (
    NameIndex,
    get_unique_path,
    group_label_paths,
    is_dicom_name,
    list_directory,
    normalize_unicode,
    walk_images,
)
from autoseg.io.datasets.metadata import DatasetMetadata, check_known_names, parse_dataset_metadata
from autoseg.io.datasets.metadata_inference import infer_dataset_metadata
from autoseg.io.datasets.patients import find_dataset_patients, group_numbered_cases
from autoseg.io.datasets.unused_files import (
    check_unused_training_files,
    find_owner,
    list_unsupported_masks,
    make_unused_file_error,
    warn_about_unused_files,
)
from autoseg.io.formats.header import get_image_format
from autoseg.io.labels import find_unnamed_segment_errors
from autoseg.io.segments import read_structure_names

_MAX_LISTED_NAMES = 20

logger = logging.getLogger(__name__)


def find_dataset(root: Path, metadata_path: Path | None = None) -> Dataset:
    """`metadata_path` overrides the dataset.json in `root`. If there is neither, the metadata is inferred.

    An invalid case does not raise: it is omitted from the result's cases and listed in its errors.
    """
    root = root.resolve()
    has_dataset_json = (root / "dataset.json").exists()
    if metadata_path is None and has_dataset_json:
        metadata_path = root / "dataset.json"
    content = read_json(metadata_path) if metadata_path else infer_dataset_metadata(detect_layout(root))
    metadata = parse_dataset_metadata(content, metadata_path or f"The metadata inferred for {root}")
    layout = _select_layout(root, metadata)
    files_by_case = find_listed_case_files(root, layout, metadata)
    if not files_by_case:
        raise InputError(f"{root} contains no images of the channels in {metadata.source}. Add them.")
    check_known_names(metadata.unannotated, files_by_case, "unannotated", metadata.source)
    cases, errors, patient_source = _build_cases(root, files_by_case, metadata)
    used_paths = {image.path for case in cases for image in case.images.values()}
    used_paths |= {label.path for case in cases for label in case.labels}
    searched_directories = _list_searched_directories(root, layout, metadata)
    if layout:
        errors += _check_unused_files(searched_directories, used_paths, cases, files_by_case, layout, metadata)
    errors += find_unnamed_segment_errors(cases)
    failed_names = {error.case for error in errors}
    cases = [case for case in cases if case.name not in failed_names]
    if not errors and not any(case.labels for case in cases):
        raise InputError(
            f"No case in {root} has labels. Add a label map to each case (all 0 for a negative case), "
            "or masks named after the structures."
        )
    return Dataset(
        root=root,
        channels=metadata.channels,
        structures=metadata.all_structures,
        cases=tuple(case for case in cases if case.labels),
        unlabeled=tuple(case for case in cases if not case.labels),
        unused_directories=tuple(
            directory
            for directory in list_directory(root).subdirectories
            if not any(searched.is_relative_to(directory) for searched in searched_directories)
            if any(path not in used_paths and not metadata.is_ignored(path, root) for path in walk_images(directory))
        ),
        patient_source=patient_source,
        splits=_read_splits(root / "splits_final.json"),
        inferred_metadata=None if has_dataset_json else content,
        errors=tuple(errors),
    )


def log_unused_data(dataset: Dataset, planned_structures: Sequence[Structure]) -> None:
    """Name the structures, cases and directories of `dataset` that training does not use."""
    planned_names = {structure.name for structure in planned_structures}
    if absent_names := [structure.name for structure in dataset.structures if structure.name not in planned_names]:
        logger.warning(f"Left out, because no case contains them: {format_name_list(absent_names, _MAX_LISTED_NAMES)}.")
    if case_names := [case.name for case in dataset.unlabeled]:
        logger.warning(
            f"Unlabeled, so neither trained on nor validated ({len(case_names)}): {', '.join(case_names)}. "
            "A negative case needs a label map that is all 0."
        )
    if directory_names := [directory.name for directory in dataset.unused_directories]:
        logger.info(f"Directories whose images are not used: {format_name_list(directory_names, _MAX_LISTED_NAMES)}.")


def _select_layout(root: Path, metadata: DatasetMetadata) -> DatasetLayout | None:
    """Return None if the paths in dataset.json alone define the cases."""
    try:
        layout = detect_layout(root)
    except InputError:
        if is_listed_only(root, None, metadata):
            return None
        raise
    return None if is_listed_only(root, layout, metadata) else layout


def _list_searched_directories(root: Path, layout: DatasetLayout | None, metadata: DatasetMetadata) -> list[Path]:
    """Return the directories in which every image must be accounted for."""
    if layout is None:
        return []
    extra_directories = [root / name for name in metadata.extra_labels]
    if layout.label_directory is None:
        return list(dict.fromkeys([*list_directory(root).subdirectories, *extra_directories]))
    image_directories = [layout.image_directory]
    if layout.is_bids:
        image_directories = [path for path in layout.image_directory.glob("sub-*") if path.is_dir()]
    return [*image_directories, layout.label_directory, *extra_directories]


def _check_unused_files(
    directories: Sequence[Path],
    used_paths: set[Path],
    cases: Sequence[Case],
    files_by_case: Mapping[str, CaseFiles],
    layout: DatasetLayout,
    metadata: DatasetMetadata,
) -> list[CaseError]:
    has_case_directories = layout.label_directory is None or layout.is_bids
    owner_by_path = {
        path: case_name
        for case_name, (images, labels) in files_by_case.items()
        for path in (*images.paths, *labels.unused, *labels.label_maps)
    }
    paths_by_case: defaultdict[str, list[Path]] = defaultdict(list)
    for case in cases:
        mask_paths = list_unsupported_masks(case)
        paths_by_case[case.name] += [path for path in mask_paths if not metadata.is_ignored(path, layout.root)]
    errors: dict[Path, CaseError] = {}
    ignored_paths = list_directory(layout.image_directory).image_paths if has_case_directories else []
    for directory in directories:
        is_extra_directory = directory.name in metadata.extra_labels
        parent = directory.parent if has_case_directories and not is_extra_directory else directory
        for path in walk_images(directory):
            if path in used_paths or metadata.is_ignored(path, layout.root):
                continue
            if case_name := owner_by_path.get(path) or find_owner(path, parent, files_by_case):
                paths_by_case[case_name].append(path)
            elif is_extra_directory or (layout.is_bids and get_image_format(path)):
                ignored_paths.append(path)
            else:  # one error per DICOM series
                key = path.parent if is_dicom_name(path) else path
                errors.setdefault(key, make_unused_file_error(path, directory.parent))
    warn_about_unused_files([path for path in ignored_paths if not metadata.is_ignored(path, layout.root)])
    return list(errors.values()) + check_unused_training_files(
        paths_by_case,
        cases,
        [channel.name for channel in metadata.channels],
        [structure.name for structure in metadata.structures],
        layout.label_directory,
    )


def _build_cases(
    root: Path, files_by_case: Mapping[str, CaseFiles], metadata: DatasetMetadata
) -> tuple[list[Case], list[CaseError], str]:
    """Return the valid cases, with or without labels, the errors of the others, and the source of the patient IDs."""
    extra_label_index = {name: group_label_paths(list_directory(root / name)) for name in metadata.extra_labels}
    labeled_names = [case_name for case_name, (_, labels) in files_by_case.items() if labels.has_labels]
    unlabeled_names = [case_name for case_name, (_, labels) in files_by_case.items() if not labels.has_labels]
    if not labeled_names:
        labeled_names, unlabeled_names = unlabeled_names, []
    patient_by_case, patient_source = find_dataset_patients(labeled_names, unlabeled_names, metadata)
    cases, errors = [], []
    for case_name, (images, labels) in files_by_case.items():
        extra_label_paths = {name: paths.get(case_name, []) for name, paths in extra_label_index.items()}
        try:
            cases.append(
                _build_case(case_name, patient_by_case[case_name], images, labels, extra_label_paths, metadata)
            )
        except InputError as error:
            errors.append(CaseError(case_name, error.code, str(error)))
    if not metadata.patients and all(patient_by_case[name] == name for name in labeled_names):
        cases, patient_source = group_numbered_cases(cases) or (cases, patient_source)
    return cases, errors, patient_source


def _build_case(
    case_name: str,
    patient: str,
    images: CaseImageFiles,
    labels: CaseLabelFiles,
    extra_label_paths: dict[str, list[Path]],
    metadata: DatasetMetadata,
) -> Case:
    if not images.paths:
        label_path = next(iter(labels.label_maps or next(iter(labels.masks.values()))))
        raise InputError(
            f"the case has labels, but no image: {label_path}. "
            f"Add its image of channel {metadata.channels[0].name}, or remove the labels."
        )
    image_sources = resolve_image_sources(case_name, images, metadata.channels)
    if not labels.has_labels:
        if extra_paths := [path for paths in extra_label_paths.values() for path in paths]:
            raise InputError(
                f"{images.paths[0]} has no labels other than {extra_paths[0]}. Add a label map (all 0 for a negative "
                "case) or masks named after the structures."
            )
        return Case(name=case_name, images=image_sources, patient=patient)
    unannotated = metadata.unannotated.get(case_name, ())
    if ignored_masks := [name for name in unannotated if name in labels.masks]:
        logger.warning(
            f'{case_name}: the mask of {", ".join(ignored_masks)} is ignored, as it is listed under "unannotated".'
        )
    label_sources = []
    values_without_mask = {}
    for structure in metadata.structures:
        if structure.name in labels.masks:
            path = get_unique_path(labels.masks[structure.name], f"the mask of {structure.name}")
            label_sources.append(LabelSource(path=path, values={structure.name: ()}))
        else:
            values_without_mask[structure.name] = structure.label_values
    negatives = () if labels.label_maps else tuple(name for name in values_without_mask if name not in unannotated)
    if reserved_values := frozenset(value for name in negatives for value in values_without_mask[name]):
        label_sources = [source.model_copy(update={"reserved_values": reserved_values}) for source in label_sources]
    if values_without_mask:
        label_sources[:0] = _build_label_map_sources(labels.label_maps, values_without_mask, metadata)
    for directory_name, structures in metadata.extra_labels.items():
        values = {structure.name: structure.label_values for structure in structures}
        if extra_label_paths[directory_name]:
            path = get_unique_path(extra_label_paths[directory_name], f"the label map in {directory_name}")
            label_sources.append(LabelSource(path=path, values=values))
        elif values.keys() - unannotated:
            raise InputError(
                f"{directory_name} has no label map for this case. Add one, or list {', '.join(values)} as "
                '"unannotated" for this case in dataset.json.'
            )
    return Case(
        name=case_name,
        images=image_sources,
        labels=tuple(
            source.replace(pairing=metadata.pairing) if metadata.pairing else source for source in label_sources
        ),
        unannotated=unannotated,
        negatives=negatives,
        patient=patient,
    )


def _build_label_map_sources(
    paths: list[Path], values: dict[str, tuple[int, ...]], metadata: DatasetMetadata
) -> list[LabelSource]:
    """Several files are unambiguous only if each names its segments, and no structure is in two of them."""
    if len(paths) < 2:
        return [LabelSource(path=path, values=values, ignore=metadata.ignore_value) for path in paths]
    name_index, paths_by_name = NameIndex(values), defaultdict(list)
    for path in paths:
        if not (segment_names := read_structure_names(path)):
            get_unique_path(paths, "the label map")
        for name in set(filter(None, map(name_index.find_name, segment_names))):
            paths_by_name[name].append(path)
    path_by_name = {name: get_unique_path(paths_by_name[name] or paths[:1], f"the mask of {name}") for name in values}
    return [
        LabelSource(
            path=path,
            values={name: values[name] for name in values if path_by_name[name] == path},
            ignore=metadata.ignore_value,
        )
        for path in paths
    ]


def _read_splits(path: Path) -> tuple[dict[str, tuple[str, ...]], ...] | None:
    if not path.exists():
        return None
    folds = read_json(path)
    if not (isinstance(folds, list) and folds and all(map(_is_valid_fold, folds))):
        raise InputError(
            f'{path} must be a list of folds, each like {{"train": ["case1", ...], "val": ["case2", ...]}}. '
            "Correct it, or remove it to have the folds generated."
        )
    return tuple({subset: tuple(map(normalize_unicode, fold[subset])) for subset in ("train", "val")} for fold in folds)


def _is_valid_fold(fold: Any) -> bool:
    return isinstance(fold, dict) and all(
        isinstance(case_names, list) and case_names and all(isinstance(name, str) for name in case_names)
        for case_names in (fold.get("train"), fold.get("val"))
    )
