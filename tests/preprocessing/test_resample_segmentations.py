import numpy as np
import pytest

from autoseg.core.geometry import Volume
from autoseg.core.segmentation import Crop, ProbabilityMaps, Segmentation
from autoseg.preprocessing.resampling import segmentations
from autoseg.preprocessing.resampling.images import resample_volume
from autoseg.preprocessing.resampling.segmentations import resample_and_argmax, resample_segmentation
from tests.support import STORAGE_ORDERS, get_world_coordinates, make_geometry, reorder_volume


def make_random_probabilities(geometry):
    """Return a dense array with the background first, and the same probabilities as ProbabilityMaps."""
    rng = np.random.default_rng(0)
    distances = [np.linalg.norm(get_world_coordinates(geometry) - rng.uniform(-6, 6, 3), axis=-1) for _ in "abc"]
    weights = np.array([np.ones(geometry.shape), *(np.maximum(7 - distance, 0) for distance in distances)])
    dense = (weights / weights.sum(axis=0)).astype(np.float32)
    return dense, ProbabilityMaps(geometry, dict(zip("abc", map(Crop.from_array, dense[1:]), strict=True)))


@pytest.mark.parametrize(
    "target", [make_geometry((30, 35, 40), (0.8, 0.7, 0.6)), make_geometry((9, 9, 9), (2.5, 2.7, 2.2))]
)
def test_sparse_argmax_equals_dense_argmax_of_mean(target, monkeypatch):
    monkeypatch.setattr(segmentations, "get_slab_voxels", lambda device: 2000)
    members = [
        make_random_probabilities(make_geometry((20, 20, 20), (1.5, 1.5, 1.5))),
        make_random_probabilities(make_geometry((10, 30, 30), (3, 1, 1))),
    ]
    dense_sum = sum(
        np.array([resample_volume(Volume(channel, maps.geometry), target) for channel in dense])
        for dense, maps in members
    )
    segmentation = resample_and_argmax([maps for _, maps in members], [["a", "b", "c"]], target)
    labels = segmentation.to_label_map({"a": 1, "b": 2, "c": 3}).array
    is_unambiguous = np.diff(np.sort(dense_sum, axis=0)[-2:], axis=0)[0] > 1e-3
    assert len(np.unique(labels)) == 4
    np.testing.assert_array_equal(labels[is_unambiguous], dense_sum.argmax(axis=0)[is_unambiguous])


def test_adjacent_masks_leave_no_gap_and_overlap_is_preserved():
    source = make_geometry((8, 8, 8), (2, 2, 2))
    labels = np.random.default_rng(0).integers(4, size=source.shape)
    masks = {str(label): Crop.from_array(labels == label) for label in range(4)}
    masks["all"] = Crop.from_array(np.ones(source.shape, bool))
    target = make_geometry((11, 11, 11), (1.3, 1.3, 1.3))
    resampled = resample_segmentation(Segmentation(source, masks), target).masks
    assert (sum(resampled[str(label)].to_array(target.bbox).astype(int) for label in range(4)) == 1).all()
    assert resampled["all"].voxel_count == 11**3


def test_masks_are_exact_for_any_storage_order_and_crop():
    geometry = make_geometry((5, 6, 7), (3, 1, 2))
    labels = Volume(np.random.default_rng(0).integers(3, size=geometry.shape), geometry)
    bbox = (slice(-2, 4), slice(1, 9), slice(0, 7))
    for order in STORAGE_ORDERS:
        reordered = reorder_volume(labels, *order)
        masks = {"a": Crop.from_array(reordered.array == 1), "empty": Crop.make_empty()}
        segmentation = Segmentation(reordered.geometry, masks, Crop.from_array(reordered.array == 2))
        resampled = resample_segmentation(segmentation, geometry.crop(bbox))
        for label, mask in enumerate([resampled.masks["a"], resampled.ignored], start=1):
            expected = Crop.from_array(labels.array == label).to_array(bbox)
            np.testing.assert_array_equal(mask.to_array(resampled.geometry.bbox), expected)
        assert not resampled.masks["empty"].voxel_count
