"""Reading label maps and masks, and validating their values."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from autoseg.core.dataset import Case, LabelSource
from autoseg.core.errors import CaseError, InputError, format_name_list
from autoseg.core.geometry import Geometry, Volume, is_bbox_empty
from autoseg.core.segmentation import Crop, Segmentation, split_label_map
from autoseg.io.datasets.listing import NameIndex
from autoseg.io.formats.header import ImageHeader
from autoseg.io.images import extract_component, read_geometry, read_image, resolve_geometry
from autoseg.io.segments import has_default_name, list_segments, read_segment_masks

# Rescaled files store 0.9999 for 1; interpolated files deviate much more.
INTEGER_TOLERANCE = 0.01
MAX_LABEL_VALUE = 2**32 - 1
# An intensity image has more distinct values than this.
MAX_VALUES_IN_UNNAMED_LABEL_MAP = 16
IGNORE_LABEL = "ignore"


def read_labels(case: Case) -> list[Segmentation]:
    """Return one segmentation per label file, on that file's native grid."""
    segmentations = []
    negative_masks = dict.fromkeys(case.negatives, Crop.make_empty())
    for source in case.labels:
        segmentation = _read_label_source(source)
        masks = {name: mask for name, mask in segmentation.masks.items() if name not in case.unannotated}
        segmentations.append(Segmentation(segmentation.geometry, masks | negative_masks, segmentation.ignored))
        negative_masks = {}
    return segmentations


def read_aligned_labels(case: Case, reference: Geometry) -> list[Segmentation]:
    """Like `read_labels`, but validate each grid against `reference`, the grid of the case's first channel."""
    return [
        replace(segmentation, geometry=_resolve_label_geometry(case, reference, source, segmentation))
        for source, segmentation in zip(case.labels, read_labels(case), strict=True)
    ]


def _resolve_label_geometry(
    case: Case, reference: Geometry, source: LabelSource, segmentation: Segmentation
) -> Geometry:
    geometry = segmentation.geometry
    if reference.is_same_grid(geometry):
        return geometry
    if geometry.shape == (1, 1, 1) and not any(mask.voxel_count for mask in segmentation.masks.values()):
        return reference  # 3D Slicer saves an empty segmentation as one voxel
    for image in list(case.images.values())[1:]:
        if read_geometry(image.path).is_same_grid(geometry):  # it was drawn on that channel
            return resolve_geometry(reference, case.reference_path, geometry, image.path, image.pairing, is_label=False)
    return resolve_geometry(reference, case.reference_path, geometry, source.path, source.pairing, is_label=True)


def read_label_map(path: Path) -> Volume:
    """Read non-negative integers, in the smallest unsigned dtype. White in a 1-bit image is 255."""
    return _read_label_image(path)[0]


def read_foreground_values(path: Path) -> list[int] | None:
    """Return the values above 0, or None if the file is not a valid label map."""
    with suppress(InputError):
        foreground = Crop.from_array(read_label_map(path).array).array
        return np.unique(foreground[foreground > 0]).tolist()
    return None


def find_unnamed_segment_errors(cases: Sequence[Case]) -> list[CaseError]:
    """Default segment names are matched by value, which is unsafe if named segments show that values vary."""
    unnamed_paths, has_varying_values = {}, False
    for case in cases:
        for source in (source for source in case.labels if len(source.values) > 1):
            with suppress(InputError):  # reading the case reports it
                segments, name_index = list_segments(source.path), NameIndex(source.values)
                if segments and all(map(has_default_name, segments)):
                    unnamed_paths[case.name] = source.path
                has_varying_values |= any(
                    segment.value not in source.values[name]
                    for segment in segments
                    if (name := name_index.find_name(segment.name))
                )
    return [
        CaseError(
            case_name,
            "unnamed_segments",
            f"{path} has only default segment names, and the other files do not number their segments as the labels "
            "do, so its structures are ambiguous. Name its segments in 3D Slicer.",
        )
        for case_name, path in unnamed_paths.items()
        if has_varying_values and read_foreground_values(path) != []
    ]


def _read_label_image(path: Path) -> tuple[Volume, ImageHeader]:
    if path.suffix.lower() in (".jpg", ".jpeg"):
        raise InputError(
            f"{path} is a JPEG, whose lossy compression alters label values. Threshold it and save it as PNG."
        )
    voxels, header = read_image(path, as_labels=True)
    return _round_labels(path, extract_component(path, voxels, header, None)), header


def _round_labels(path: Path, volume: Volume) -> Volume:
    if volume.array.dtype == np.uint8:
        return volume
    foreground = Crop.from_array(volume.array)  # most voxels are background, which needs no validation
    if is_bbox_empty(foreground.bbox):
        return Volume(np.zeros(volume.array.shape, np.uint8), volume.geometry)
    rounded = np.rint(foreground.array) if foreground.array.dtype.kind == "f" else foreground.array
    with np.errstate(invalid="ignore"):
        is_valid = (np.abs(foreground.array - rounded) <= INTEGER_TOLERANCE) & (rounded >= 0)
    is_valid &= rounded <= np.float64(MAX_LABEL_VALUE)
    if not is_valid.all():
        values, voxel_counts = np.unique(foreground.array[~is_valid], return_counts=True)
        raise InputError(
            f"{path} has {_format_invalid_values(values, voxel_counts)}, but labels must be non-negative integers. "
            "Export it again, and resample labels only with nearest-neighbor interpolation."
        )
    labels = np.zeros(volume.array.shape, np.min_scalar_type(int(rounded.max())))
    labels[foreground.bbox] = rounded
    return Volume(labels, volume.geometry)


def _read_label_source(source: LabelSource) -> Segmentation:
    if list_segments(source.path):
        return _read_named_segments(source)
    labels, header = _read_label_image(source.path)
    declared_values = {value for values in source.values.values() for value in values}
    # A 1-bit image has no label values: if only one value is declared, white is that structure.
    if not declared_values or (len(declared_values) == 1 and header.is_bilevel):
        foreground = Crop.from_array(labels.array)
        _check_reserved_values(source, foreground.array)
        return Segmentation(labels.geometry, dict.fromkeys(source.values, Crop(foreground.bbox, foreground.array != 0)))
    masks_by_value = split_label_map(labels.array)
    ignore_mask = masks_by_value.pop(source.ignore, None) if source.ignore else None
    if undeclared_values := sorted(masks_by_value.keys() - declared_values):
        voxel_counts = np.array([masks_by_value[value].voxel_count for value in undeclared_values])
        raise InputError(
            f"{source.path} has {_format_invalid_values(np.array(undeclared_values), voxel_counts)}, "
            f"but dataset.json lists {_format_ranges({0, source.ignore or 0, *declared_values})}. "
            'Add it to "labels" or correct the file.'
        )
    return Segmentation.from_label_masks(labels.geometry, masks_by_value, source.values, ignore_mask)


def _check_reserved_values(source: LabelSource, labels: np.ndarray) -> None:
    """Reading a label map as a mask would merge its structures, and make all but one of them negatives."""
    values = np.unique(labels[labels > 0]).tolist() if source.reserved_values else []
    if len(values) > 1 and (shared_values := source.reserved_values.intersection(values)):
        raise InputError(
            f"{source.path} is named like the mask of one structure, but has several values, and dataset.json assigns "
            f"{_format_ranges(shared_values)} to another structure. If it is a label map, name it `labels`; "
            "otherwise save it with the values 0 and 1."
        )


def _read_named_segments(source: LabelSource) -> Segmentation:
    """3D Slicer numbers segments in drawing order, so label values count only in a file without any names."""
    geometry, mask_by_segment = read_segment_masks(source.path)
    mask_by_segment = {segment: mask for segment, mask in mask_by_segment.items() if not is_bbox_empty(mask.bbox)}
    is_unnamed = all(has_default_name(segment) and segment.layer == 0 for segment in mask_by_segment)
    name_index = NameIndex([*source.values, IGNORE_LABEL])
    names_by_value = defaultdict(list)
    for name, values in (source.values | {IGNORE_LABEL: (source.ignore or -1,)}).items():
        for value in values:
            names_by_value[value].append(name)
    masks = dict.fromkeys([*source.values, IGNORE_LABEL], Crop.make_empty())
    for segment, mask in mask_by_segment.items():
        if matched_name := name_index.find_name(segment.name):
            # A region contains the structures whose label values it includes.
            values = source.values.get(matched_name, ())
            names = {matched_name}
            if values:
                names |= {name for name in names_by_value[values[0]] if set(values) <= set(source.values[name])}
        elif is_unnamed:
            names = set(names_by_value[segment.value] if any(source.values.values()) else source.values)
        else:
            names = set()
        if not names:
            raise InputError(
                f'{source.path} has the segment "{segment.name}", but its structures are '
                f"{format_name_list(list(source.values), 10)}. "
                'Rename or delete the segment, or add it to "labels" in dataset.json.'
            )
        for name in names:
            masks[name] |= mask
    ignore_mask = masks.pop(IGNORE_LABEL)
    return Segmentation(geometry, masks, None if is_bbox_empty(ignore_mask.bbox) else ignore_mask)


def _format_invalid_values(values: np.ndarray, voxel_counts: np.ndarray) -> str:
    mode_index = voxel_counts.argmax()
    text = f"value {values[mode_index]!s} in {voxel_counts[mode_index]:,} voxels"
    return f"{text} and {len(values) - 1:,} more such values" if len(values) > 1 else text


def _format_ranges(values: Collection[int]) -> str:
    """Format {0, 1, 2, 5} as "0-2, 5"."""
    starts = sorted(value for value in values if value - 1 not in values)
    ends = sorted(value for value in values if value + 1 not in values)
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
