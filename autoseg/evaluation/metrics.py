"""Overlap, surface distance and lesion detection metrics per structure. docs/reference/metrics.md defines them."""

import itertools
import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from autoseg.core import lazy_scipy

if TYPE_CHECKING:
    from scipy.sparse import csr_array

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry, intersect_bboxes, merge_bboxes
from autoseg.core.records import FrozenModel
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.evaluation.surfaces import FlatGrid, compute_directed_distances, extract_surface

DISTANCE_METRICS = ("hd95_mm", "hd_mm", "mean_surface_distance_mm")
Outcome = Literal["compared", "missing", "empty", "spurious", "negative"]

# Image headers store single precision, so a spacing of 2 mm may be read as 2.0000002.
_ROUNDING_FACTOR = 1 + 1e-5
_THICK_SLICE_RATIO = 1.5  # of the largest to the median spacing
_VOXELS_PER_RUN = 50  # labeling this many voxels takes as long as linking one run


class StructureMetrics(FrozenModel):
    """The metrics of one structure in one case. The fields are the columns of cases.csv; None means undefined."""

    case: str
    structure: str
    dice: float | None = None
    hd95_mm: float | None = None
    hd_mm: float | None = None
    mean_surface_distance_mm: float | None = None
    surface_dice: float | None = None
    precision: float | None = None
    recall: float | None = None
    added_path_mm: float | None = None
    predicted_ml: float = 0.0
    reference_ml: float = 0.0
    reference_lesions: int = 0
    found_lesions: int = 0
    false_lesions: int = 0
    outcome: Outcome = "compared"
    tolerance_mm: float = 2.0


def compute_lesion_f1(row: StructureMetrics) -> float:
    return 2 * row.found_lesions / max(row.found_lesions + row.reference_lesions + row.false_lesions, 1)


def compute_dice(prediction: Crop, reference: Crop) -> float | None:
    """Return the Dice coefficient, or None if both masks are empty."""
    voxel_count = prediction.voxel_count + reference.voxel_count
    if not voxel_count:
        return None
    bbox = intersect_bboxes(prediction.bbox, reference.bbox)
    return 2 * int(np.count_nonzero(prediction.to_array(bbox) & reference.to_array(bbox))) / voxel_count


def check_tolerance(tolerance_mm: float) -> None:
    if not 0 <= tolerance_mm < math.inf:
        raise InputError(f"The surface Dice tolerance must be finite and >= 0 mm, got {tolerance_mm}.")


def compute_case_metrics(
    case_name: str, prediction: Segmentation | None, reference: Segmentation, tolerance_mm: float = 2.0
) -> list[StructureMetrics]:
    """Return one row per structure that `reference` annotates. Both segmentations must have the same geometry."""
    check_tolerance(tolerance_mm)
    if prediction is not None and not prediction.geometry.is_same_grid(reference.geometry):
        raise ValueError(f"{case_name}: the prediction must be resampled onto the reference's grid first.")
    rows = []
    for name, reference_mask in reference.masks.items():
        predicted_mask = None if prediction is None else prediction.masks.get(name)
        if reference.ignored is not None:
            reference_mask = reference_mask - reference.ignored
            predicted_mask = None if predicted_mask is None else predicted_mask - reference.ignored
        metrics = _compute_mask_metrics(predicted_mask, reference_mask, reference.geometry, tolerance_mm)
        rows.append(StructureMetrics(case=case_name, structure=name, tolerance_mm=tolerance_mm, **metrics))
    return rows


def _compute_mask_metrics(
    prediction: Crop | None, reference: Crop, geometry: Geometry, tolerance_mm: float
) -> dict[str, Any]:
    is_missing = prediction is None
    prediction = prediction or Crop.make_empty()
    predicted_count, reference_count = prediction.voxel_count, reference.voxel_count
    if not (is_missing or predicted_count or reference_count):
        return {"outcome": "negative"}
    grid = FlatGrid(geometry, merge_bboxes(prediction.bbox, reference.bbox))
    predicted_mask, reference_mask = grid.flatten_mask(prediction), grid.flatten_mask(reference)
    intersection = predicted_mask & reference_mask
    intersection_count = np.count_nonzero(intersection)
    reference_lesion_count, detected_lesion_count = _count_lesions(reference_mask, intersection, grid)
    predicted_lesion_count, true_positive_lesion_count = _count_lesions(predicted_mask, intersection, grid)
    if predicted_count and reference_count:
        outcome = "compared"
        surface_metrics = _compute_surface_metrics(predicted_mask, reference_mask, grid, tolerance_mm)
    else:
        outcome = "missing" if is_missing else "empty" if reference_count else "spurious"
        surface_metrics = {**dict.fromkeys(DISTANCE_METRICS, _compute_diagonal_mm(geometry)), "surface_dice": 0.0}
    added_path_mm = _compute_added_path_mm(predicted_mask, reference_mask, grid, geometry) if reference_count else None
    return {
        "outcome": outcome,
        "dice": 2 * intersection_count / max(predicted_count + reference_count, 1),
        "precision": intersection_count / max(predicted_count, 1),
        "recall": intersection_count / reference_count if reference_count else None,
        "added_path_mm": added_path_mm,
        "predicted_ml": predicted_count * geometry.voxel_ml,
        "reference_ml": reference_count * geometry.voxel_ml,
        "reference_lesions": reference_lesion_count,
        "found_lesions": detected_lesion_count,
        "false_lesions": predicted_lesion_count - true_positive_lesion_count,
        **surface_metrics,
    }


def _compute_surface_metrics(
    prediction: np.ndarray, reference: np.ndarray, grid: FlatGrid, tolerance_mm: float
) -> dict[str, float]:
    predicted_surface = extract_surface(prediction, grid.strides)
    reference_surface = extract_surface(reference, grid.strides)
    directed_distances = (
        compute_directed_distances(predicted_surface, reference_surface, grid),
        compute_directed_distances(reference_surface, predicted_surface, grid),
    )
    pooled_distances = np.concatenate(directed_distances)
    return {
        "hd95_mm": max(np.percentile(distances, 95) for distances in directed_distances),
        "hd_mm": pooled_distances.max(),
        "mean_surface_distance_mm": pooled_distances.mean(),
        "surface_dice": np.mean(pooled_distances <= tolerance_mm * _ROUNDING_FACTOR),
    }


def _compute_added_path_mm(prediction: np.ndarray, reference: np.ndarray, grid: FlatGrid, geometry: Geometry) -> float:
    """Return the length of the reference's in-plane contours that the predicted contours do not cover."""
    in_plane_axes = np.arange(len(grid.axes))
    if len(in_plane_axes) == 3:
        spacing = geometry.spacing
        has_thick_slices = spacing.max() > _THICK_SLICE_RATIO * _ROUNDING_FACTOR * np.median(spacing)
        slice_axis = spacing.argmax() if has_thick_slices else geometry.get_anatomical_axes()[0][0]
        in_plane_axes = np.delete(in_plane_axes, slice_axis)
    strides = grid.strides[in_plane_axes]
    added_voxel_count = np.count_nonzero(extract_surface(reference, strides) > extract_surface(prediction, strides))
    return float(added_voxel_count * grid.spacing[in_plane_axes].mean())


def _compute_diagonal_mm(geometry: Geometry) -> float:
    """Return the longest diagonal, which is an upper bound on the distance between two voxels."""
    corners = geometry.get_corners()
    return max(map(math.dist, corners, corners[::-1], strict=True))


def _count_lesions(mask: np.ndarray, subset: np.ndarray, grid: FlatGrid) -> tuple[int, int]:
    """Return the number of connected components of `mask`, and the number of those that intersect its `subset`."""
    starts, stops = _find_runs(mask)
    if not len(starts):
        return 0, 0
    if len(starts) * _VOXELS_PER_RUN > mask.size:
        labels, component_count = lazy_scipy.ndimage.label(mask.reshape(grid.shape), np.ones((3,) * len(grid.shape)))
        run_labels = labels.ravel()[starts]
    else:
        graph = _build_run_graph(starts, stops, grid)
        component_count, run_labels = lazy_scipy.csgraph.connected_components(graph, directed=False)
    intersected_labels = run_labels[np.searchsorted(starts, _find_runs(subset)[0], side="right") - 1]
    return int(component_count), int(np.count_nonzero(np.bincount(intersected_labels)))


def _find_runs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices of the run-length encoding. An organ has far fewer runs than voxels."""
    transitions = np.flatnonzero(mask[1:] != mask[:-1]) + 1
    return transitions[::2].copy(), transitions[1::2].copy()


def _build_run_graph(starts: np.ndarray, stops: np.ndarray, grid: FlatGrid) -> csr_array:
    """Link each run to the first adjacent run in each neighboring row.

    This covers every adjacency: of two adjacent runs, at least one is the first that is adjacent to the other.
    """
    run_indices = np.arange(len(starts))
    neighbors = []
    for row_offset in itertools.product((-1, 0, 1), repeat=len(grid.shape) - 1):
        offset = np.dot((*row_offset, 0), grid.strides)
        candidates = np.minimum(np.searchsorted(stops, starts + offset), run_indices[-1])
        is_adjacent = (starts[candidates] <= stops + offset) & (stops[candidates] >= starts + offset)
        neighbors.append(np.where(is_adjacent, candidates, run_indices))
    column_indices = np.stack(neighbors, axis=1).ravel()
    row_pointers = np.arange(0, len(column_indices) + 1, len(neighbors))
    return lazy_scipy.sparse.csr_array(
        (np.ones(len(column_indices)), column_indices, row_pointers), shape=(len(starts), len(starts))
    )
