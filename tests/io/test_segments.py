import numpy as np
import pytest
import slicerio

from autoseg.core.dataset import Case, LabelSource
from autoseg.core.errors import InputError
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.io.images import read_geometry
from autoseg.io.labels import read_labels
from autoseg.io.segments import read_segment_names, read_segments, write_segments
from tests.io.samples import OBLIQUE, make_label_map, write_nifti, write_slicer_segmentation


def count_voxels(path, values, ignore=None):
    (segmentation,) = read_labels(
        Case(name="a", images={}, labels=[LabelSource(path=path, values=values, ignore=ignore)])
    )
    return {name: mask.voxel_count for name, mask in segmentation.masks.items()}


def make_segmentation(tmp_path, **label_maps):
    geometry = read_geometry(write_nifti(tmp_path / "ct.nii", affine=OBLIQUE))
    return Segmentation(geometry, {name: Crop.from_array(labels.T > 0) for name, labels in label_maps.items()})


@pytest.mark.parametrize(("tumor", "expected_layers"), [((0, 0, 1), [0, 0, 0]), ((0, 1), [0, 1, 0])])
def test_slicerio_reads_written_segments(tmp_path, tumor, expected_layers):
    label_maps = {"Liver": make_label_map(1, 1), "Tumor": make_label_map(*tumor), "Node": make_label_map()}
    path = tmp_path / "x.seg.nrrd"
    write_segments(path, make_segmentation(tmp_path, **label_maps), {"Tumor": (255, 0, 51)}, {"Liver": 300})
    content = slicerio.read_segmentation(str(path))
    assert [segment["name"] for segment in content["segments"]] == list(label_maps)
    assert [segment["layer"] for segment in content["segments"]] == expected_layers
    assert content["segments"][0]["labelValue"] == 300
    assert content["segments"][1]["color"] == [1, 0, 0.2]
    assert np.allclose(content["ijkToLPS"], np.diag([-1, -1, 1, 1]) @ OBLIQUE, atol=1e-5)
    for name in ("Liver", "Tumor"):
        assert np.array_equal(slicerio.extract_segments(content, [(name, 1)])["voxels"], label_maps[name])


def test_reference_geometry_is_the_grid_of_the_image_in_ras(tmp_path):
    path, labels = tmp_path / "x.seg.nrrd", make_label_map(1)
    write_segments(path, make_segmentation(tmp_path, Liver=labels))
    (parameter,) = slicerio.read_segmentation(str(path))["conversionParameters"]
    *numbers, _ = parameter["value"].split(";")
    assert parameter["name"] == "Reference image geometry"
    assert np.allclose(np.array(numbers[:16], float).reshape(4, 4), OBLIQUE, atol=1e-5)
    assert list(map(int, numbers[16:])) == [bound for size in labels.shape for bound in (0, size - 1)]


def test_file_corrected_with_slicerio_is_a_label(tmp_path):
    path = tmp_path / "x.seg.nrrd"
    write_segments(path, make_segmentation(tmp_path, Liver=make_label_map(1, 1), Tumor=make_label_map(0, 1)))
    content = slicerio.read_segmentation(str(path))
    content["voxels"][1, 0, 0, 0] = content["segments"][1]["labelValue"]
    slicerio.write_segmentation(str(path), content)
    assert count_voxels(path, {"tumor": (1,), "liver": (2,), "node": (3,)}) == {"tumor": 8, "liver": 14, "node": 0}


def test_names_and_geometry_round_trip(tmp_path):
    names = ["Ösophagus", "PTV 50/60 := <b>", "a\\n\ndata file: x"]
    segmentation = make_segmentation(tmp_path, **dict.fromkeys(names, make_label_map(1)))
    write_segments(tmp_path / "x.seg.nrrd", segmentation)
    assert read_segment_names(tmp_path / "x.seg.nrrd") == tuple(names)
    assert read_segments(tmp_path / "x.seg.nrrd").geometry.is_same_grid(segmentation.geometry)
    assert read_segment_names(tmp_path / "ct.nii") == ()


def test_segments_are_matched_by_name_or_synonym(tmp_path):
    segments = [("Lt Parotid", 0, 1), ("tumor", 0, 2), ("Tumor", 1, 1), ("Unused", 0, 7)]
    path = write_slicer_segmentation(tmp_path / "x.seg.nrrd", [(1, 2, 2), (0, 0, 1, 1)], segments)
    assert count_voxels(path, {"Tumor": (1,), "Parotid_L": (2,)}) == {"Tumor": 21, "Parotid_L": 7}


def test_region_contains_its_inner_segments(tmp_path):
    path = write_slicer_segmentation(tmp_path / "x.seg.nrrd", [(1, 2, 2)], [("Tumor", 0, 1), ("Liver", 0, 2)])
    assert count_voxels(path, {"tumor": (2,), "liver": (1, 2)}) == {"tumor": 7, "liver": 21}


def test_default_names_are_matched_by_value(tmp_path):
    path = write_slicer_segmentation(tmp_path / "x.seg.nrrd", [(1, 2, 2)], [("Segment_1", 0, 1), ("Segment_2", 0, 2)])
    assert count_voxels(path, {"a": (2,), "b": (1,)}) == {"a": 14, "b": 7}
    assert count_voxels(path, {"mask": ()}) == {"mask": 21}


@pytest.mark.parametrize("segments", [[("Tumour", 0, 2)], [("Segment_2", 0, 2)], []])
def test_segment_without_structure_is_rejected(tmp_path, segments):
    path = write_slicer_segmentation(tmp_path / "x.seg.nrrd", [(1, 2)], [("Liver", 0, 1), *segments])
    with pytest.raises(InputError, match=r'x\.seg\.nrrd has the segment "(Tumour|Segment_2)"'):
        count_voxels(path, {"Liver": (1,), "Tumor": (2,)})
