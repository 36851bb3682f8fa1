import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.evaluation.metrics import compute_case_metrics, compute_dice

seeds = st.integers(0, 2**32 - 1)
SHAPE = (12, 30, 30)
GEOMETRY = Geometry.from_spacing(SHAPE, (3.0, 1.0, 1.0))


def evaluate_masks(prediction, reference, geometry=GEOMETRY, ignored=None, **options):
    predicted_segmentation = (
        None if prediction is None else Segmentation(geometry, {"organ": Crop.from_array(prediction)})
    )
    ignored_mask = None if ignored is None else Crop.from_array(ignored)
    reference_segmentation = Segmentation(geometry, {"organ": Crop.from_array(reference)}, ignored_mask)
    (row,) = compute_case_metrics("case", predicted_segmentation, reference_segmentation, **options)
    return row


def make_box_mask(*bboxes, shape=SHAPE):
    mask = np.zeros(shape, bool)
    for bbox in bboxes:
        mask[bbox] = True
    return mask


CUBE, EMPTY = make_box_mask(np.s_[2:6, 5:15, 5:15]), make_box_mask()


def make_random_mask(rng, shape):
    """From a few isolated voxels through dense noise to smooth components."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), rng.choice([0, 1, 3]))
    return field >= np.quantile(field, rng.choice([0.5, 0.9, 0.99, 0.998]))


def make_random_geometry(rng, shape, shear=0.0):
    affine = np.eye(4)
    skew = np.eye(3) + np.triu(rng.uniform(-shear, shear, (3, 3)), 1)
    affine[:3, :3] = Rotation.from_rotvec(rng.normal(size=3)).as_matrix() @ skew * rng.uniform(0.4, 4, 3)
    affine[:3, 3] = rng.uniform(-200, 200, 3)
    return Geometry(shape, affine)


def get_surface_points(mask, geometry):
    interior = ndimage.binary_erosion(mask.squeeze()).reshape(mask.shape)
    return geometry.to_world(np.argwhere(mask & ~interior))


@pytest.mark.parametrize("shear", [0.0, 0.8])
@pytest.mark.parametrize("shape", [(9, 20, 17), (2, 25, 25), (1, 50, 40), (40, 50, 1), (1, 90, 1)])
@given(seed=seeds)
def test_distances_match_brute_force(shape, shear, seed):
    rng = np.random.default_rng(seed)
    geometry = make_random_geometry(rng, shape, shear)
    prediction, reference = make_random_mask(rng, shape), make_random_mask(rng, shape)
    distance_matrix = cdist(get_surface_points(prediction, geometry), get_surface_points(reference, geometry))
    directed = distance_matrix.min(axis=0), distance_matrix.min(axis=1)
    pooled = np.concatenate(directed)
    row = evaluate_masks(prediction, reference, geometry, tolerance_mm=3.0)
    assert row.hd_mm == pytest.approx(pooled.max())
    assert row.hd95_mm == pytest.approx(max(np.percentile(distances, 95) for distances in directed))
    assert row.mean_surface_distance_mm == pytest.approx(pooled.mean())
    assert row.surface_dice == pytest.approx(np.mean(pooled <= 3.00003))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(14, 30, 26), (1, 60, 50)])
@pytest.mark.parametrize("seed", range(4))
def test_metrics_match_monai(shape, seed, monkeypatch):
    torch = pytest.importorskip("torch")
    # Importing MONAI 1.6 decorates one of its networks with this, which torch 2.16 lacks.
    monkeypatch.setattr(torch.jit, "interface", lambda module_class: module_class, raising=False)
    monai = pytest.importorskip("monai.metrics")
    rng = np.random.default_rng(seed)
    spacing = tuple(rng.uniform(0.5, 4, 3).tolist())
    masks = make_random_mask(rng, shape), make_random_mask(rng, shape)
    row = evaluate_masks(*masks, Geometry.from_spacing(shape, spacing))
    tensors = [torch.from_numpy(mask.squeeze())[None, None] for mask in masks]
    options = {"include_background": True, "spacing": spacing[1:] if shape[0] == 1 else spacing}
    expected = {
        "dice": monai.compute_dice(*tensors),
        "hd_mm": monai.compute_hausdorff_distance(*tensors, **options),
        "hd95_mm": monai.compute_hausdorff_distance(*tensors, percentile=95, **options),
        "mean_surface_distance_mm": monai.compute_average_surface_distance(*tensors, symmetric=True, **options),
        "surface_dice": monai.compute_surface_dice(*tensors, class_thresholds=[2.0], **options),
    }
    assert row.model_dump(include=set(expected)) == pytest.approx(
        {name: value.item() for name, value in expected.items()}, rel=1e-5
    )


def test_distances_are_exact_for_large_noisy_mask():
    shape = (40, 140, 140)
    noise = np.random.default_rng(0).random(shape) < 0.4
    geometry = Geometry.from_spacing(shape, (2.0, 1.0, 1.0))
    noise[20, 70, 70] = True
    distances = np.linalg.norm(get_surface_points(noise, geometry) - geometry.to_world(np.array([20, 70, 70])), axis=1)
    row = evaluate_masks(noise, make_box_mask(np.s_[20, 70, 70], shape=shape), geometry)
    assert row.hd95_mm == pytest.approx(np.percentile(distances, 95))
    assert row.mean_surface_distance_mm == pytest.approx(distances.sum() / (len(distances) + 1))


@pytest.mark.parametrize("shape", [(9, 20, 17), (1, 60, 60), (30, 30, 1)])
@given(seed=seeds, is_sparse=st.booleans())
def test_lesion_counts_match_connected_component_labeling(shape, seed, is_sparse):
    rng = np.random.default_rng(seed)
    prediction, reference = make_random_mask(rng, shape), make_random_mask(rng, shape)
    if is_sparse:
        padding = [(0, 2 * size if size > 1 else 0) for size in shape]
        prediction, reference = np.pad(prediction, padding), np.pad(reference, padding)
        prediction[-1, -1, -1] = True
    predicted_labels, predicted_count = ndimage.label(prediction, np.ones((3, 3, 3)))
    reference_labels, reference_count = ndimage.label(reference, np.ones((3, 3, 3)))
    row = evaluate_masks(prediction, reference, Geometry.from_spacing(prediction.shape))
    assert row.reference_lesions == reference_count
    assert row.found_lesions == len(set(reference_labels[prediction & reference]))
    assert row.false_lesions == predicted_count - len(set(predicted_labels[prediction & reference]))


@pytest.mark.parametrize("shape", [(7, 12, 10), (1, 20, 16)])
@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (2.0, 0.7, 0.9), (0.5, 1.0, 5.0)])
def test_metrics_are_invariant_to_storage_order(shape, spacing):
    rng = np.random.default_rng(3)
    masks = [ndimage.gaussian_filter(rng.normal(size=shape), 1) > 0 for _ in range(2)]
    geometry = Geometry.from_spacing(shape, spacing)
    expected = evaluate_masks(*masks, geometry).model_dump()
    for axes, flips in itertools.product(itertools.permutations(range(3)), [(0, 0, 0), (1, 0, 1), (1, 1, 1)]):
        reordered_masks = [np.flip(mask.transpose(axes), np.flatnonzero(flips)) for mask in masks]
        assert evaluate_masks(
            *reordered_masks, geometry.reorder_axes(list(axes), list(flips))
        ).model_dump() == pytest.approx(expected)


def test_perfect_prediction_has_best_metrics():
    row = evaluate_masks(CUBE, CUBE)
    assert (row.dice, row.precision, row.recall, row.surface_dice) == (1, 1, 1, 1)
    assert (row.hd_mm, row.hd95_mm, row.mean_surface_distance_mm, row.added_path_mm) == (0, 0, 0, 0)


def test_metrics_of_prediction_with_one_missing_slice():
    row = evaluate_masks(make_box_mask(np.s_[2:5, 5:15, 5:15]), CUBE)
    assert (row.dice, row.precision, row.recall) == pytest.approx((6 / 7, 1, 0.75))
    assert (row.predicted_ml, row.reference_ml) == pytest.approx((0.9, 1.2))
    assert (row.hd_mm, row.added_path_mm) == (3, 36)


def test_added_path_counts_only_missing_contour():
    assert evaluate_masks(CUBE | make_box_mask(np.s_[8:10, 5:15, 5:15]), CUBE).added_path_mm == 0
    assert evaluate_masks(make_box_mask(np.s_[2:6, 5:15, 5:18]), CUBE).added_path_mm == 4 * 8


def test_added_path_uses_thick_sagittal_slices():
    assert evaluate_masks(EMPTY, CUBE, Geometry.from_spacing(SHAPE, (0.5, 0.5, 4.0))).added_path_mm == 10 * 24 * 0.5


def test_surface_dice_tolerance_is_inclusive():
    geometry = Geometry.from_spacing(SHAPE, (float(np.float32(1.1)), 1.0, 1.0))
    assert evaluate_masks(np.roll(CUBE, 1, axis=0), CUBE, geometry, tolerance_mm=1.1).surface_dice == 1
    assert evaluate_masks(np.roll(CUBE, 1, axis=0), CUBE, geometry, tolerance_mm=0.9).surface_dice < 1


def test_diagonally_adjacent_lesions_are_connected():
    reference = make_box_mask(np.s_[0:2, 0:2, 0:2], np.s_[2:4, 2:4, 2:4], np.s_[8:10, 20:25, 20:25])
    row = evaluate_masks(make_box_mask(np.s_[0, 0, 0], np.s_[11, 0, 29], np.s_[11, 29, 0]), reference)
    assert (row.reference_lesions, row.found_lesions, row.false_lesions) == (2, 1, 2)


@pytest.mark.parametrize(
    ("prediction", "reference", "outcome", "recall", "added_path_mm"),
    [
        (EMPTY, CUBE, "empty", 0, 144),
        (None, CUBE, "missing", 0, 144),
        (CUBE, EMPTY, "spurious", None, None),
        (None, EMPTY, "missing", None, None),
    ],
)
def test_one_empty_mask_has_worst_metrics(prediction, reference, outcome, recall, added_path_mm):
    row = evaluate_masks(prediction, reference)
    assert (row.outcome, row.recall, row.added_path_mm) == (outcome, recall, added_path_mm)
    assert row.dice == row.precision == row.surface_dice == 0
    assert row.hd_mm == row.hd95_mm == row.mean_surface_distance_mm == pytest.approx(np.linalg.norm([36, 30, 30]))


def test_true_negative_has_undefined_metrics():
    row = evaluate_masks(EMPTY, EMPTY)
    assert (row.outcome, row.dice, row.hd95_mm, row.precision, row.false_lesions) == (
        "negative",
        None,
        None,
        None,
        0,
    )


def test_only_reference_structures_are_evaluated():
    prediction = Segmentation(GEOMETRY, {"unannotated": Crop.from_array(CUBE), "b": Crop.from_array(CUBE)})
    rows = compute_case_metrics(
        "case", prediction, Segmentation(GEOMETRY, {"a": Crop.from_array(CUBE), "b": Crop.from_array(CUBE)})
    )
    assert [(row.structure, row.outcome, row.dice) for row in rows] == [
        ("a", "missing", 0),
        ("b", "compared", 1),
    ]


def test_ignored_voxels_are_excluded():
    ignored = make_box_mask(np.s_[5:])
    assert evaluate_masks(CUBE ^ ignored, CUBE, ignored=ignored) == evaluate_masks(CUBE & ~ignored, CUBE & ~ignored)
    assert evaluate_masks(ignored, EMPTY, ignored=ignored).outcome == "negative"


def test_single_voxel_geometry_has_zero_distance():
    voxel = np.ones((1, 1, 1), bool)
    assert evaluate_masks(voxel, voxel, Geometry.from_spacing((1, 1, 1))).hd_mm == 0


def test_compute_dice_of_crops():
    assert compute_dice(Crop.from_array(np.roll(CUBE, 5, axis=2)), Crop.from_array(CUBE)) == 0.5
    assert compute_dice(Crop.from_array(np.roll(CUBE, 12, axis=2)), Crop.from_array(CUBE)) == 0
    assert compute_dice(Crop.make_empty(), Crop.from_array(CUBE)) == 0
    assert compute_dice(Crop.make_empty(), Crop.make_empty()) is None


@pytest.mark.parametrize("tolerance_mm", [-1, np.nan, np.inf])
def test_invalid_tolerance_is_rejected(tolerance_mm):
    with pytest.raises(InputError, match="tolerance"):
        evaluate_masks(CUBE, CUBE, tolerance_mm=tolerance_mm)


def test_different_geometries_are_rejected():
    with pytest.raises(ValueError, match="onto the reference"):
        compute_case_metrics("case", Segmentation(Geometry.from_spacing(SHAPE), {}), Segmentation(GEOMETRY, {}))


def test_evaluation_does_not_import_torch():
    script = "import sys, autoseg.evaluation.summary; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
