import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.coding import Code

from autoseg.core.errors import MAX_STRUCTURES, InputError
from autoseg.core.geometry import Geometry, Volume
from autoseg.core.names import standardize_name
from autoseg.io.dicom.annotations import compute_common_geometry
from tests.io.dicom.builders import ORIENTATIONS, TILTED, SyntheticSeries, make_translation, rasterize_rtstruct
from tests.io.dicom.helpers import (
    assert_same_masks,
    find_single_case,
    find_single_structure_set,
    find_structure_sets,
    make_segmentation,
    read_channel_volume,
    read_masks,
)


def make_box_mask(series, *bboxes):
    """Return the exclusive or of `bboxes`."""
    mask = np.zeros(series.shape, dtype=bool)
    for bbox in bboxes:
        mask[bbox] ^= True
    return mask


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_holes_keyholes_islands_and_empty_rois_are_rasterized(tmp_path, orientation):
    series = SyntheticSeries(orientation=ORIENTATIONS[orientation], spacing=(0.6, 1.7)).write(tmp_path)
    outer_contour, inner_contour = series.make_rectangle(1, 1, 1, 10, 12), series.make_rectangle(1, 3, 3, 8, 9)
    rois = {
        "hole": [outer_contour, inner_contour],
        "keyhole": [np.vstack([outer_contour, outer_contour[0], inner_contour[0], inner_contour[::-1]])],
        "islands": [
            outer_contour,
            inner_contour,
            series.make_rectangle(1, 5, 5, 6, 7),
            series.make_rectangle(4, -5, 11, 3, 30),
        ],
        "empty": [],
        "isocenter": [series.make_polygon(2, [(4, 4)])],
    }
    series.write_rtstruct(tmp_path / "rs", rois, series_uid="")
    ring = make_box_mask(series, np.s_[1, 1:10, 1:12], np.s_[1, 3:8, 3:9])
    islands = ring | make_box_mask(series, np.s_[1, 5:6, 5:7], np.s_[4, :3, 11:])
    expected = {"hole": ring, "keyhole": ring, "islands": islands, "empty": make_box_mask(series)}
    assert_same_masks(read_masks(tmp_path), expected)


def test_oblique_edges_are_sampled_at_voxel_centers(tmp_path):
    series, rng = SyntheticSeries(orientation=TILTED, direction=(0, 0, 1)).write(tmp_path), np.random.default_rng(0)
    contours = [series.make_polygon(index, rng.uniform(-3, 16, (3, 2))) for index in range(6) for _ in range(4)]
    path = series.write_rtstruct(tmp_path / "rs", {"triangles": contours}, contour_type="CLOSEDPLANAR_XOR")
    assert_same_masks(read_masks(tmp_path), rasterize_rtstruct(path, series))


@pytest.mark.parametrize("with_images", [True, False])
def test_contours_are_rasterized_on_any_axis_order(tmp_path, with_images):
    series = SyntheticSeries(orientation=ORIENTATIONS["sagittal"]).write(tmp_path / "ct")
    series.write_rtstruct(tmp_path / "rs", {"a": [series.make_rectangle(1), series.make_rectangle(2)]})
    expected = Volume(
        make_box_mask(series, np.s_[1:3, 2:6, 3:9]), read_channel_volume(tmp_path).geometry
    ).to_anatomical()
    actual = read_masks(tmp_path if with_images else tmp_path / "rs", expected.geometry)
    assert_same_masks(actual, {"a": expected.array})


def test_irregular_slice_spacing_leaves_no_gaps(tmp_path):
    series = SyntheticSeries(heights=(0, 1, 2, 5, 8, 11)).write(tmp_path / "ct")
    path = series.write_rtstruct(tmp_path / "rs", {"a": [series.make_rectangle(index) for index in (1, 2, 3, 4)]})
    for root in (tmp_path, path):
        mask = read_masks(root, read_channel_volume(tmp_path).geometry)["a"]
        assert np.flatnonzero(mask[:, 3, 4]).tolist() == list(range(1, 10))


def test_contours_between_slices_are_ignored(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    series.write_rtstruct(
        tmp_path / "rs", {"a": [series.make_rectangle(1) + np.array([0, 0, z]) for z in (0, 0.4, 1, 1.6, 2, 3)]}
    )
    assert_same_masks(read_masks(tmp_path), {"a": make_box_mask(series, np.s_[1:3, 2:6, 3:9])})


def test_interpolated_contours_are_read_and_unknown_types_are_rejected(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    path = series.write_rtstruct(tmp_path / "rs", {"a": [series.make_rectangle(index) for index in (1, 2, 3)]})

    def read_masks_with_type(geometric_type):
        dataset = pydicom.dcmread(path)
        with pydicom.config.disable_value_validation():
            dataset.ROIContourSequence[0].ContourSequence[1].add_new("ContourGeometricType", "CS", geometric_type)
            dataset.save_as(path)
        return read_masks(tmp_path)

    assert_same_masks(read_masks_with_type("INTERPOLATED_PLANAR"), {"a": make_box_mask(series, np.s_[1:4, 2:6, 3:9])})
    with pytest.raises(InputError, match="ContourGeometricType CLOSED_SPLINE"):
        read_masks_with_type("CLOSED_SPLINE")


@pytest.mark.parametrize(
    ("source_series", "message"),
    [
        (SyntheticSeries(heights=(8, 10, 12)), "beyond the first or last slice"),
        (SyntheticSeries(heights=(1, 3, 4)), "between the image's slices"),
        (SyntheticSeries(heights=(0, 4, 8)), "thicker slices"),
        (SyntheticSeries(heights=(4, 6, 8), orientation=TILTED), "not parallel"),
    ],
)
def test_misaligned_contours_are_rejected(tmp_path, source_series, message):
    SyntheticSeries().write(tmp_path)
    source_series.write_rtstruct(
        tmp_path / "rs", {"a": [source_series.make_rectangle(index, 0, 0, 12, 9) for index in range(3)]}, series_uid=""
    )
    with pytest.raises(InputError, match=message):
        read_masks(tmp_path)


@pytest.mark.parametrize("undefined_length", [False, True])
def test_truncated_rtstruct_is_rejected(tmp_path, undefined_length):
    series = SyntheticSeries(heights=(0, 2)).write(tmp_path)
    path = series.write_rtstruct(
        tmp_path / "rs", {"a": [series.make_rectangle(0), series.make_rectangle(1)], "b": [series.make_rectangle(1)]}
    )
    dataset = pydicom.dcmread(path)
    dataset["ROIContourSequence"].is_undefined_length = undefined_length
    dataset.save_as(path)
    content = path.read_bytes()
    for size in range(132, len(content), 14):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="rs is truncated"):
            read_masks(tmp_path)


def test_rtstruct_without_contour_sequence_is_rejected(tmp_path):
    path = SyntheticSeries().write_rtstruct(tmp_path / "rs", {"a": []})
    path.write_bytes(path.read_bytes().partition(b"\x06\x30\x39\x00")[0])
    with pytest.raises(InputError, match="end of file before PixelData or ROIContourSequence"):
        find_structure_sets(tmp_path)


def test_structure_count_above_limit_is_rejected(tmp_path):
    SyntheticSeries().write_rtstruct(tmp_path / "rs", {f"s{number}": [] for number in range(MAX_STRUCTURES + 1)})
    with pytest.raises(InputError, match="exceeds the limit"):
        find_structure_sets(tmp_path)


def test_duplicate_standard_names_are_rejected_unless_excluded(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    series.write_rtstruct(
        tmp_path / "rs",
        {"Lt Parotid": [series.make_rectangle(1)], "parotid left": [series.make_rectangle(2)], "cord": []},
    )
    structure_set = find_single_structure_set(tmp_path)
    with pytest.raises(InputError, match=r'"Lt Parotid" and "parotid left" in .* both map to Parotid_L'):
        structure_set.read_segmentation(structure_set.get_geometry(), standardize_name)
    assert list(structure_set.read_segmentation(structure_set.get_geometry(), {"cord": "SpinalCord"}.get).masks) == [
        "SpinalCord"
    ]


def test_structure_file_in_another_frame_requires_registration(tmp_path):
    ct, mr = SyntheticSeries().write(tmp_path), SyntheticSeries("MR", frame="1.2.4", heights=(0, 6, 12)).write(tmp_path)
    ct.write_rtstruct(tmp_path / "on_ct", {"a": []})
    mr.write_rtstruct(tmp_path / "also_on_mr", {"b": [mr.make_rectangle(1)]})
    assert len(find_structure_sets(tmp_path)) == 2
    ct.write_registration(tmp_path / "reg", mr, make_translation(2, 1, -2))
    assert_same_masks(read_masks(tmp_path), {"a": make_box_mask(ct), "b": make_box_mask(ct, np.s_[1:4, 3:7, 5:11])})


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_every_segmentation_type_is_read(tmp_path, segmentation_type):
    series = SyntheticSeries(size=(11, 13)).write(tmp_path, PatientSex="O", AccessionNumber="")
    masks = {
        "a": make_box_mask(series, np.s_[0, 2:5, 1:9], np.s_[4, 1, 1]),
        "b": make_box_mask(series, np.s_[2, 6:]),
        "c": make_box_mask(series),
    }
    pixels = np.stack(list(masks.values()), axis=-1)
    tissue = Code("85756007", "SCT", "Tissue")
    segments = [
        highdicom.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL") for number, name in enumerate(masks, 1)
    ]
    sources = [pydicom.dcmread(path) for path in series.files]
    pixels = pixels * 0.4 + 0.3 if segmentation_type == "FRACTIONAL" else pixels
    seg = highdicom.seg.Segmentation(
        sources, pixels, segmentation_type, segments, "1.5", 1, "1.6", 1, "x", "x", "1", "1"
    )
    seg.save_as(tmp_path / "seg")
    assert_same_masks(read_masks(tmp_path), masks)
    grid = read_channel_volume(tmp_path).geometry
    assert_same_masks(read_masks(tmp_path / "seg", Geometry(grid.shape, grid.affine)), masks)


def test_common_geometry_contains_both_structure_sets(tmp_path):
    series = SyntheticSeries().write(tmp_path / "ct")
    case = find_single_case(tmp_path)
    for name, bbox in {"small": np.s_[2], "large": np.s_[:5]}.items():
        case.write_seg(tmp_path / name, make_segmentation(case.reference.grid, {"a": make_box_mask(series, bbox)}))
    small, large = (find_structure_sets(tmp_path / name)[case.name] for name in ("small", "large"))
    assert small.get_geometry().shape == (1, *series.size)
    for prediction in (large, large.get_geometry()):
        grid = compute_common_geometry(small, prediction)
        assert [structure_set.read_segmentation(grid).masks["a"].voxel_count for structure_set in (small, large)] == [
            12 * 14,
            5 * 12 * 14,
        ]


def test_common_geometry_requires_same_frame_and_grid(tmp_path):
    first = find_single_structure_set(SyntheticSeries().write_rtstruct(tmp_path / "first", {"a": []}))
    second = find_single_structure_set(SyntheticSeries(frame="1.2.4").write_rtstruct(tmp_path / "second", {"a": []}))
    assert first.get_geometry() is None
    with pytest.raises(InputError, match="different frames of reference"):
        compute_common_geometry(first, second)
    with pytest.raises(InputError, match="no voxel grid"):
        compute_common_geometry(first, first)


@pytest.mark.parametrize("orientation", ["axial", "oblique"])
def test_voxel_centers_on_contours_are_inside(tmp_path, orientation):
    series = SyntheticSeries(orientation=ORIENTATIONS[orientation], spacing=(0.9765625, 1.3)).write(tmp_path)
    polygons = [
        (1, [(1, 1), (1, 9), (9, 9), (9, 1)]),
        (1, [(3, 3), (3, 7), (7, 7), (7, 3)]),
        (2, [(0, 0), (4, 4), (4, 0)]),
    ]
    series.write_rtstruct(tmp_path / "rs", {"a": [series.make_polygon(*polygon).round(2) for polygon in polygons]})
    expected = make_box_mask(series, np.s_[1, 1:10, 1:10], np.s_[1, 4:7, 4:7])
    expected[2, :5, :5] = np.tri(5, dtype=bool)
    assert_same_masks(read_masks(tmp_path), {"a": expected})


@pytest.mark.parametrize("contour_type", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_overlapping_contours_unite_unless_xor(tmp_path, contour_type):
    series = SyntheticSeries().write(tmp_path)
    outer, hole, overlapping = boxes = [(0, 0, 9, 9), (2, 2, 6, 6), (5, 5, 11, 13)]
    contours = [series.make_rectangle(1, *box) for box in (outer, hole, overlapping)]
    duplicates = [np.roll(contour, 1, axis=0)[::-1] for contour in contours[:2]]
    series.write_rtstruct(tmp_path / "rs", {"a": contours + duplicates}, contour_type=contour_type)
    outer, hole, overlapping = (
        make_box_mask(series, np.s_[1, top:bottom, left:right]) for top, left, bottom, right in boxes
    )
    expected = outer & ~hole | overlapping if contour_type == "CLOSED_PLANAR" else overlapping
    assert_same_masks(read_masks(tmp_path), {"a": expected})


def test_rois_with_one_name_are_united(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    series.write_rtstruct(tmp_path / "rs", [("Lesion", [series.make_rectangle(index)]) for index in (1, 2)])
    assert_same_masks(read_masks(tmp_path), {"Lesion": make_box_mask(series, np.s_[1:3, 2:6, 3:9])})


def test_couch_may_extend_beyond_scan(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    contours = [series.make_rectangle(0) + np.array([0, 0, z]) for z in range(-6, 20, 2)]
    series.write_rtstruct(tmp_path / "rs", {"CouchSurface": contours})
    assert_same_masks(read_masks(tmp_path), {"CouchSurface": make_box_mask(series, np.s_[:, 2:6, 3:9])})


def test_couch_between_slices_is_unannotated(tmp_path, caplog):
    series = SyntheticSeries().write(tmp_path)
    couch_contours = [series.make_rectangle(index) + np.array([0, 0, 0.9]) for index in range(6)]
    series.write_rtstruct(tmp_path / "rs", {"GTV": [series.make_rectangle(1)], "CouchSurface": couch_contours})
    assert list(read_masks(tmp_path)) == ["GTV"]
    assert "equipment off the slices" in caplog.text


def test_roi_without_voxels_is_never_a_negative(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    series.write_rtstruct(tmp_path / "rs", {"GTV": [series.make_polygon(1, [(1.2, 1.2), (1.2, 1.8), (1.8, 1.2)])]})
    assert read_masks(tmp_path) == {}
    series.write_rtstruct(tmp_path / "rs", {"GTV": [series.make_rectangle(1, 40, 40, 50, 50)]})
    with pytest.raises(InputError, match="entirely outside the image"):
        read_masks(tmp_path)


@pytest.mark.parametrize("defect", ["shifted", "wrong scale", "missing last slice", "unknown frame"])
def test_seg_is_checked_against_its_series(tmp_path, defect):
    series = SyntheticSeries().write(tmp_path)
    case, path, mask = find_single_case(tmp_path), tmp_path / "seg", make_box_mask(series, np.s_[1:4, 2:6])
    case.write_seg(path, make_segmentation(case.reference.grid, {"GTV": mask}))
    dataset = pydicom.dcmread(path)
    if defect == "shifted":
        for frame in dataset.PerFrameFunctionalGroupsSequence:
            frame.PlanePositionSequence[0].ImagePositionPatient[2] += 8
    elif defect == "wrong scale":
        dataset.update(
            {"SegmentationType": "FRACTIONAL", "MaximumFractionalValue": 255, "PixelData": mask[1:4].tobytes()}
        )
        dataset.update({"BitsAllocated": 8, "BitsStored": 8, "HighBit": 7})
    elif defect == "missing last slice":
        series.files[-1].unlink()
    else:
        dataset.FrameOfReferenceUID = "1.9"
    dataset.save_as(path)
    messages = {"shifted": "extends outside", "wrong scale": "no value above half", "missing last slice": "are missing"}
    if defect in messages:
        with pytest.raises(InputError, match=messages[defect]):
            read_masks(tmp_path)
    else:
        assert_same_masks(read_masks(tmp_path), {"GTV": mask})
