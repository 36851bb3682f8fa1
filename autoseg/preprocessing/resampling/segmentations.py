"""Resampling of probability maps and masks. Each target voxel gets the most probable class of each group."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.errors import check_voxel_count
from autoseg.core.geometry import (
    BoundingBox,
    Geometry,
    Volume,
    get_bbox_shape,
    get_relative_bbox,
    intersect_bboxes,
    is_bbox_empty,
    merge_bboxes,
    pad_bbox,
)
from autoseg.core.segmentation import Crop, ProbabilityMaps, Segmentation, count_overlapping_voxels, split_label_map
from autoseg.preprocessing.resampling.images import (
    get_slab_voxels,
    has_aligned_voxels,
    needs_antialiasing_grid,
    resample_to_tensor,
    resample_volume,
    to_float_tensor,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def compute_target_bbox(crop: Crop, source: Geometry, target: Geometry) -> BoundingBox:
    """Return the bounding box of the `target` voxels that interpolating `crop`, on `source`, can affect."""
    return crop.bbox if is_bbox_empty(crop.bbox) else target.get_enclosing_bbox(source.crop(pad_bbox(crop.bbox, 1)))


def resample_mean_probability(members: Sequence[ProbabilityMaps], name: str, target: Geometry) -> np.ndarray:
    """Return the probability of structure `name` on `target`, averaged over ensemble members on any grids."""
    return _compute_mean_probability(members, name, target, None).numpy()


def resample_and_argmax(
    members: Sequence[ProbabilityMaps],
    groups: Iterable[Sequence[str]],
    target: Geometry,
    device: torch.device | None = None,
) -> Segmentation:
    """Return the argmax, within each group, of the members' mean probabilities on `target`.

    It is computed on `device`, by default the CPU, in slabs and only where a structure can exceed the background.
    """
    masks: dict[str, Crop] = {}
    for group in groups:
        structure_bboxes = {
            name: merge_bboxes(*(compute_target_bbox(member.maps[name], member.geometry, target) for member in members))
            for name in group
        }
        candidates = [(_find_foreground_candidates(member, group), member.geometry) for member in members]
        group_bbox = merge_bboxes(*(compute_target_bbox(crop, source, target) for crop, source in candidates))
        labels = np.zeros(get_bbox_shape(group_bbox), dtype=np.uint8 if len(group) < 256 else np.int16)
        for slab in _split_into_slabs(group_bbox, device):
            occupied = merge_bboxes(*(_compute_slab_bbox(crop, source, target, slab) for crop, source in candidates))
            if not is_bbox_empty(bbox := intersect_bboxes(slab, occupied)):
                slab_labels = _compute_argmax(members, structure_bboxes, target, bbox, device)
                labels[get_relative_bbox(bbox, group_bbox)] = slab_labels
        label_masks = split_label_map(labels, group_bbox)
        masks |= {name: label_masks.get(label, Crop.make_empty()) for label, name in enumerate(group, start=1)}
    return Segmentation(target, masks)


def _split_into_slabs(bbox: BoundingBox, device: torch.device | None) -> Iterator[BoundingBox]:
    """Split along the first axis, or along the second if the image has one slice."""
    shape = get_bbox_shape(bbox)
    axis = 1 if shape[0] == 1 else 0
    thickness = max(1, get_slab_voxels(device) // max(1, math.prod(shape[axis + 1 :])))
    for start in range(bbox[axis].start, bbox[axis].stop, thickness):
        yield (*bbox[:axis], slice(start, min(start + thickness, bbox[axis].stop)), *bbox[axis + 1 :])


def _find_foreground_candidates(member: ProbabilityMaps, group: Sequence[str]) -> Crop:
    """A structure can exceed the background only near voxels where the group's probabilities sum to 0.5."""
    import torch

    group_bbox = merge_bboxes(*(member.maps[name].bbox for name in group))
    is_candidate = np.zeros(get_bbox_shape(group_bbox), bool)
    for slab in _split_into_slabs(group_bbox, None):
        total = torch.zeros(get_bbox_shape(slab))
        for crop in (member.maps[name] for name in group):
            if not is_bbox_empty(overlap := intersect_bboxes(crop.bbox, slab)):
                probability = to_float_tensor(crop.array[get_relative_bbox(overlap, crop.bbox)], None)
                total[get_relative_bbox(overlap, slab)].add_(probability)
        is_candidate[get_relative_bbox(slab, group_bbox)] = total.numpy() > 0.49
    return Crop.from_array(is_candidate, group_bbox)


def _compute_slab_bbox(crop: Crop, source: Geometry, target: Geometry, slab: BoundingBox) -> BoundingBox:
    """Like `compute_target_bbox`, for the part of `crop` that can affect `slab` of the target."""
    source_bbox = intersect_bboxes(pad_bbox(source.get_enclosing_bbox(target.crop(slab)), 1), crop.bbox)
    return compute_target_bbox(Crop.from_array(crop.to_array(source_bbox), source_bbox), source, target)


def _compute_argmax(
    members: Sequence[ProbabilityMaps],
    structure_bboxes: Mapping[str, BoundingBox],
    target: Geometry,
    slab: BoundingBox,
    device: torch.device | None,
) -> np.ndarray:
    """Return the label map of one group in `slab`: 0 for background, or a structure's 1-based index."""
    import torch

    dtype = torch.uint8 if len(structure_bboxes) < 256 else torch.int16
    labels = torch.zeros(get_bbox_shape(slab), dtype=dtype, device=device)
    maximum, total = torch.zeros(2, *labels.shape, device=device)
    for label, (name, bbox) in enumerate(structure_bboxes.items(), start=1):
        if not is_bbox_empty(overlap := intersect_bboxes(bbox, slab)):
            probability = _compute_mean_probability(members, name, target.crop(overlap), device)
            local_bbox = get_relative_bbox(overlap, slab)
            labels[local_bbox].masked_fill_(probability > maximum[local_bbox], label)
            maximum[local_bbox].clamp_(min=probability)
            total[local_bbox].add_(probability)
    # The background's probability is 1 - total. A tie goes to the structure.
    return labels.mul_(maximum.add_(total) > 1 - 1e-4).cpu().numpy()


def _compute_mean_probability(
    members: Sequence[ProbabilityMaps], name: str, target: Geometry, device: torch.device | None
) -> Tensor:
    import torch

    mean = torch.zeros(target.shape, dtype=torch.float32, device=device)
    for member in members:
        crop, source = member.maps[name], member.geometry
        bbox = compute_target_bbox(crop, source, target)
        if is_bbox_empty(bbox):
            continue
        source_bbox = pad_bbox(source.get_enclosing_bbox(target.crop(bbox)), 1)
        if needs_antialiasing_grid(source, target):  # all regions of the target must get the same intermediate grid
            source_bbox = pad_bbox(crop.bbox, 2 * math.ceil(target.spacing.max() / source.spacing.min()))
        source_bbox = intersect_bboxes(source_bbox, source.bbox)
        if not is_bbox_empty(source_bbox):
            volume = Volume(crop.to_array(source_bbox), source.crop(source_bbox))
            mean[bbox].add_(resample_to_tensor(device, volume, target.crop(bbox)), alpha=1 / len(members))
    return mean


def resample_segmentation(segmentation: Segmentation, target: Geometry) -> Segmentation:
    """Resample masks to `target`. Disjoint masks are resampled by one argmax, so no gaps open between them."""
    source = segmentation.geometry
    if source.is_same_grid(target):
        return Segmentation(target, segmentation.masks, segmentation.ignored)
    ignored = segmentation.ignored
    if ignored is not None:
        ignored = resample_segmentation(Segmentation(source, {"": ignored}), target).masks[""]
    if has_aligned_voxels(source, target):
        masks = {name: _reorient_mask(mask, source, target) for name, mask in segmentation.masks.items()}
    else:
        one_hot = ProbabilityMaps(source, segmentation.masks)
        masks = dict(resample_and_argmax([one_hot], _group_disjoint_masks(segmentation.masks), target).masks)
    return Segmentation(target, {name: masks[name] for name in segmentation.masks}, ignored)


def _reorient_mask(mask: Crop, source: Geometry, target: Geometry) -> Crop:
    if is_bbox_empty(mask.bbox) or is_bbox_empty(bbox := target.get_enclosing_bbox(source.crop(mask.bbox))):
        return Crop.make_empty()
    return Crop.from_array(resample_volume(Volume(mask.array, source.crop(mask.bbox)), target.crop(bbox)) > 0.5, bbox)


def merge_segmentations(segmentations: Iterable[Segmentation], target: Geometry) -> Segmentation:
    """Resample the segmentations of a case's label files to `target`, and merge them into one."""
    masks: dict[str, Crop] = {}
    ignored = None
    for segmentation in segmentations:
        resampled = resample_segmentation(segmentation, target)
        masks.update(resampled.masks)
        if resampled.ignored is not None:
            ignored = resampled.ignored if ignored is None else ignored | resampled.ignored
    return Segmentation(target, masks, ignored)


def extend_geometry(geometry: Geometry, segmentations: Iterable[Segmentation]) -> Geometry:
    """Pad `geometry` by an integer number of voxels so that it contains every mask of `segmentations`."""
    bboxes = [geometry.bbox]
    for segmentation in segmentations:
        bbox = merge_bboxes(*(mask.bbox for mask in segmentation.masks.values()))
        if not is_bbox_empty(bbox):
            corners = np.rint(geometry.to_index(segmentation.geometry.crop(bbox).get_corners()) + 0.5).astype(int)
            bboxes.append(tuple(slice(int(indices.min()), int(indices.max())) for indices in corners.T))
    extended_bbox = merge_bboxes(*bboxes)
    check_voxel_count(get_bbox_shape(extended_bbox), "A grid that contains all masks")
    return geometry.crop(extended_bbox)


def _group_disjoint_masks(masks: Mapping[str, Crop]) -> list[list[str]]:
    """Greedily partition the names into groups in which no two masks overlap."""
    previous_overlaps = defaultdict(list)
    for first_name, second_name in count_overlapping_voxels(masks):
        previous_overlaps[second_name].append(first_name)
    groups: defaultdict[int, list[str]] = defaultdict(list)
    index_by_name: dict[str, int] = {}
    for name in masks:
        used_indices = {index_by_name[other_name] for other_name in previous_overlaps[name]}
        index_by_name[name] = min(set(range(len(used_indices) + 1)) - used_indices)
        groups[index_by_name[name]].append(name)
    return list(groups.values())
