import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from autoseg.core.geometry import Geometry, Volume, intersect_bboxes, is_bbox_empty, merge_bboxes
from tests.support import STORAGE_ORDERS, reorder_volume


def draw_triples(elements):
    return st.tuples(elements, elements, elements)


@st.composite
def draw_geometry(draw):
    angles = draw(draw_triples(st.sampled_from([0, 45, 90]) | st.floats(-180, 180)))
    axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * draw(draw_triples(st.floats(0.2, 8)))
    origin = draw(draw_triples(st.floats(-900, 900)))
    return Geometry(draw(draw_triples(st.integers(2, 9))), nib.affines.from_matvec(axes, origin))


@given(draw_geometry(), draw_triples(st.floats(-20, 20)))
def test_index_round_trips_through_world_coordinates(geometry, index):
    assert geometry.to_index(geometry.to_world(np.array(index))) == pytest.approx(index, abs=1e-6)


@given(draw_geometry(), st.permutations(range(3)), draw_triples(st.booleans()))
def test_storage_order_preserves_positions_and_anatomical_volume(geometry, axes, flips):
    volume = Volume(np.arange(np.prod(geometry.shape)).reshape(geometry.shape), geometry)
    array = np.flip(volume.array.transpose(axes), tuple(np.flatnonzero(flips)))
    reordered = Volume(array, geometry.reorder_axes(axes, list(flips)))
    position = reordered.geometry.to_world(np.argwhere(array == 5)[0])
    assert position == pytest.approx(geometry.to_world(np.argwhere(volume.array == 5)[0]), abs=1e-6)
    assert np.array_equal(reordered.to_anatomical().array, volume.to_anatomical().array)
    assert reordered.to_anatomical().geometry.is_same_grid(geometry.to_anatomical())


@given(draw_geometry())
def test_crop_preserves_world_position(geometry):
    bbox = tuple(slice(1, size) for size in geometry.shape)
    cropped = geometry.crop(bbox)
    assert geometry.get_enclosing_bbox(cropped) == bbox
    assert geometry.compute_overlap_fraction(cropped) == 1
    assert cropped.compute_overlap_fraction(geometry) == 1


@given(draw_geometry())
def test_same_grid_tolerates_single_precision_but_not_tenth_voxel_shift(geometry):
    assert geometry.is_same_grid(Geometry(geometry.shape, geometry.affine.astype(np.float32)))
    shift = nib.affines.from_matvec(np.eye(3), [0, 0.1, 0])
    assert not geometry.is_same_grid(Geometry(geometry.shape, geometry.affine @ shift))


def test_axial_grid_points_superior_posterior_left():
    geometry = Geometry.from_spacing((4, 5, 6), (3, 2, 1))
    assert geometry.to_world(np.array([1, 1, 1])).tolist() == [1, 2, 3]
    assert geometry.get_anatomical_axes() == ([0, 1, 2], [False] * 3)
    assert geometry.voxel_ml == pytest.approx(0.006)


@pytest.mark.parametrize(("start", "expected_fraction"), [(3, 0.75), (12, 0)])
def test_overlap_fraction_of_shifted_grid(start, expected_fraction):
    geometry = Geometry.from_spacing((12, 4, 4))
    shifted = geometry.crop((slice(start, start + 12), *geometry.bbox[1:]))
    assert geometry.compute_overlap_fraction(shifted) == expected_fraction
    assert is_bbox_empty(geometry.get_enclosing_bbox(shifted)) == (expected_fraction == 0)


def test_merge_ignores_empty_bboxes():
    first, second = (slice(2, 4),) * 3, (slice(7, 9),) * 3
    assert is_bbox_empty(intersect_bboxes(first, second))
    assert merge_bboxes(first, intersect_bboxes(first, second)) == first
    assert merge_bboxes(first, second) == (slice(2, 9),) * 3


@pytest.mark.parametrize(("axes", "flips"), STORAGE_ORDERS[::7])
def test_touched_edges_are_named_in_any_storage_order(axes, flips):
    mask = np.zeros((4, 5, 6), bool)
    mask[2:, 1:3, :2] = True
    volume = reorder_volume(Volume(mask, Geometry.from_spacing(mask.shape)), axes, flips)
    bbox = tuple(slice(indices.min(), indices.max() + 1) for indices in volume.array.nonzero())
    assert volume.geometry.find_touched_edges(bbox) == ["superior", "right"]
