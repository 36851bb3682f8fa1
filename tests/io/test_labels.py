import numpy as np
import pytest

from autoseg.core.dataset import Case, LabelSource
from autoseg.core.errors import InputError
from autoseg.core.segmentation import Segmentation, split_label_map
from autoseg.io.labels import read_label_map, read_labels
from tests.io.samples import OBLIQUE, make_label_map, write_nifti, write_palette_image, write_raster_image


def read_segmentation(path, values, ignore=None, **fields):
    labels = (LabelSource(path=path, values=values, ignore=ignore),)
    return read_labels(Case(name="a", images={}, labels=labels, **fields))[0]


def count_voxels(segmentation):
    return {name: mask.voxel_count for name, mask in segmentation.masks.items()}


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.float32, np.float64])
def test_sparse_and_large_label_values_are_preserved(tmp_path, dtype):
    values = {"a": 3, "b": 255, "c": 256, "d": 70000}
    stored = make_label_map(*values.values(), dtype=dtype)
    segmentation = read_segmentation(
        write_nifti(tmp_path / "x.nii.gz", stored), {name: (value,) for name, value in values.items()}
    )
    assert np.array_equal(segmentation.to_label_map(values).array.T, stored)


def test_near_integer_values_are_rounded(tmp_path):
    labels = read_label_map(write_nifti(tmp_path / "x.nii", make_label_map(0.9999, 2.0001, -1e-6, dtype=np.float32)))
    assert np.array_equal(labels.array.T, make_label_map(1, 2))
    assert labels.array.dtype == np.uint8


@pytest.mark.parametrize("value", [np.float32(0.5), np.int16(-1), np.float32("nan"), np.float32(2**32), np.inf])
def test_invalid_label_values_are_rejected(tmp_path, value):
    path = write_nifti(tmp_path / "x.nii", make_label_map(1, value, dtype=type(value)))
    with pytest.raises(InputError, match=r"x\.nii has value \S+ in 7 voxels, but labels must be non-negative integers"):
        read_label_map(path)


def test_undeclared_label_value_is_rejected(tmp_path):
    path = write_nifti(tmp_path / "x.nii", make_label_map(1, 9, 9))
    with pytest.raises(InputError, match=r"has value 9 in 14 voxels, but dataset\.json lists 0-2, 5\. Add"):
        read_segmentation(path, {"a": (1,), "b": (2,), "c": (5,)})


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_absent_structure_is_negative_unless_unannotated(tmp_path, dtype):
    path, values = write_nifti(tmp_path / "x.nii", make_label_map(dtype=dtype)), {"a": (1,), "b": (2,)}
    assert count_voxels(read_segmentation(path, values)) == {"a": 0, "b": 0}
    assert count_voxels(read_segmentation(path, values, unannotated=("b",), negatives=("c",))) == {"a": 0, "c": 0}


def test_regions_and_ignore_label_are_read(tmp_path):
    segmentation = read_segmentation(
        write_nifti(tmp_path / "x.nii", make_label_map(1, 2, 3, 3)), {"whole": (1, 2), "core": (2,)}, ignore=3
    )
    assert count_voxels(segmentation) == {"whole": 14, "core": 7}
    assert segmentation.ignored.voxel_count == 14


def test_masks_keep_native_grid_and_treat_nonzero_as_foreground(tmp_path):
    first, second = (
        write_nifti(tmp_path / "a.nii", make_label_map(255)),
        write_nifti(tmp_path / "b.nii", make_label_map(1, 2), OBLIQUE),
    )
    sources = (LabelSource(path=first, values={"a": ()}), LabelSource(path=second, values={"b": ()}))
    a, b = read_labels(Case(name="x", images={}, labels=sources))
    assert (count_voxels(a), count_voxels(b)) == ({"a": 7}, {"b": 14})
    assert a.masks["a"].array.dtype == bool
    assert not a.geometry.is_same_grid(b.geometry)


@pytest.mark.parametrize("value", [1, 255])
def test_white_is_foreground_in_bilevel_image(tmp_path, value):
    mask = np.eye(4, 6, dtype=bool)
    inverted = write_palette_image(tmp_path / "p.png", ~mask, [255, 255, 255, 0, 0, 0])
    for path in (write_raster_image(tmp_path / "x.png", mask), inverted):
        assert np.array_equal(read_segmentation(path, {"a": (value,)}).to_label_map({"a": 1}).array[0], mask)


def test_palette_image_is_read_as_indices(tmp_path):
    indices = np.arange(12).reshape(3, 4) % 3
    path = write_palette_image(tmp_path / "x.png", indices, [0, 0, 0, 128, 0, 0, 0, 128, 0])
    assert np.array_equal(read_label_map(path).array[0], indices)


@pytest.mark.parametrize(
    ("visible_color", "hidden_color"),
    [((255,) * 3, (255,) * 3), ((0,) * 3, (0,) * 3), ((200, 0, 0), (0,) * 3), ((0,), (255,)), ((1,), (9,))],
)
@pytest.mark.parametrize("mask", [np.eye(4, 6, dtype=bool), np.zeros((4, 6), bool)])
def test_mask_in_alpha_channel_is_read(tmp_path, visible_color, hidden_color, mask):
    pixels = np.where(mask[..., None], (*visible_color, 255), (*hidden_color, 0)).astype(np.uint8)
    path = write_raster_image(tmp_path / "x.png", pixels)
    for values in ((), (1,)):
        assert np.array_equal(read_segmentation(path, {"a": values}).to_label_map({"a": 1}).array[0], mask)


def test_opaque_alpha_channel_is_ignored(tmp_path):
    indices = np.arange(12, dtype=np.uint8).reshape(3, 4) % 3
    path = write_raster_image(tmp_path / "x.png", np.dstack([indices, np.full_like(indices, 255)]))
    assert np.array_equal(read_label_map(path).array[0], indices)


def test_jpeg_mask_is_rejected(tmp_path):
    with pytest.raises(InputError, match="save it as PNG"):
        read_segmentation(write_raster_image(tmp_path / "x.jpg", np.eye(16, dtype=np.uint8) * 255), {"a": ()})


@pytest.mark.real_data
def test_real_sparse_label_map_round_trips(real_data):
    labels = read_label_map(real_data / "formats" / "many_labels" / "example_seg.nii.gz")
    label_masks = split_label_map(labels.array)
    assert label_masks[5].voxel_count == 38_634
    assert 30 < len(label_masks) < max(label_masks)
    segmentation = Segmentation.from_label_masks(
        labels.geometry, label_masks, {str(value): [value] for value in label_masks}
    )
    assert np.array_equal(segmentation.to_label_map({str(value): value for value in label_masks}).array, labels.array)
