import numpy as np
import pytest

from autoseg.core.errors import InputError
from autoseg.core.geometry import Volume
from autoseg.core.segmentation import Crop, ProbabilityMaps, Segmentation
from autoseg.preprocessing.preprocessor import check_crop, find_structures_at_crop_edge, preprocess_case
from autoseg.preprocessing.resampling.segmentations import resample_and_argmax
from autoseg.schemas.preprocessing import GridConfig
from tests.support import STORAGE_ORDERS, make_geometry, make_model_config, reorder_volume

GEOMETRY = make_geometry((3, 21, 8))
GRID = GridConfig(spacing=(1, 1, 1), crop_size=(10, 12))  # keeps rows 5 to 14, and pads the columns


def make_row_segmentation(start, stop, order=STORAGE_ORDERS[0]):
    mask = np.zeros(GEOMETRY.shape, bool)
    mask[:, start:stop] = True
    reordered = reorder_volume(Volume(mask, GEOMETRY), *order)
    return Segmentation(reordered.geometry, {"a": Crop.from_array(reordered.array), "absent": Crop.make_empty()})


def test_crop_follows_normalization_and_outside_is_background():
    volumes = {"MR": Volume(np.random.default_rng(0).normal(size=GEOMETRY.shape), GEOMETRY)}
    uncropped, cropped = (
        preprocess_case(volumes, make_model_config(channels=[{"name": "MR"}], grid={"crop_size": crop_size}), {})
        for crop_size in (None, GRID.crop_size)
    )
    np.testing.assert_array_equal(cropped.images, np.pad(uncropped.images[:, :, 5:15], [(0, 0)] * 3 + [(2, 2)]))
    all_foreground = ProbabilityMaps(cropped.geometry, {"a": Crop.from_array(np.ones(cropped.geometry.shape))})
    mask = resample_and_argmax([all_foreground], [["a"]], GEOMETRY).masks["a"]
    assert mask.bbox == make_row_segmentation(5, 15).masks["a"].bbox


@pytest.mark.parametrize("order", STORAGE_ORDERS[::7])
def test_crop_that_removes_one_row_of_a_structure_raises(order):
    check_crop([make_row_segmentation(5, 15, order)], GEOMETRY, GRID)
    for start, stop in ((4, 14), (6, 16)):
        with pytest.raises(InputError, match=r"10 x 12 voxels would cut off 10% of a\."):
            check_crop([make_row_segmentation(start, stop, order)], GEOMETRY, GRID)


def test_structure_is_at_crop_edge_only_where_image_continues():
    assert find_structures_at_crop_edge(make_row_segmentation(6, 14), GRID) == []
    assert find_structures_at_crop_edge(make_row_segmentation(5, 9), GRID) == ["a"]
    assert find_structures_at_crop_edge(make_row_segmentation(9, 15), GRID) == ["a"]
    assert find_structures_at_crop_edge(make_row_segmentation(0, 21), GRID.replace(crop_size=None)) == []
