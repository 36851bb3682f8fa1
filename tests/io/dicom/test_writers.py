import re
import shutil
import subprocess

import highdicom
import numpy as np
import pydicom
import pytest

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry
from autoseg.io.images import read_volume
from tests.io.dicom.builders import ORIENTATIONS, TILTED, SyntheticSeries, rasterize_rtstruct
from tests.io.dicom.helpers import assert_same_masks, find_single_case, make_segmentation, read_masks, sample_at_points

GRIDS = {
    **{name: {"orientation": orientation} for name, orientation in ORIENTATIONS.items()},
    "tilted": {"orientation": TILTED, "direction": (0, 0, 1)},
    "irregular": {"heights": (0, 2, 4, 7, 10)},
}


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def make_random_masks(shape, seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)[1:]
    masks = {f"noise {fraction}": rng.random(shape) < fraction for fraction in (0.1, 0.5, 0.85)}
    masks["rings"] = np.maximum(abs(rows - 5), abs(columns - 6)) % 2 == 1
    return masks | {"full": np.ones(shape, dtype=bool), "empty": np.zeros(shape, dtype=bool)}


def write_masks(directory, series, masks, output_format):
    """`masks` have one plane per slice of `series`."""
    case = find_single_case(directory)
    grid = case.reference.grid
    heights = np.linspace(0, series.heights[-1], grid.shape[0])
    slices = np.abs(heights[:, None] - series.heights).argmin(axis=1)
    path = directory / f"{output_format}.dcm"
    getattr(case, f"write_{output_format}")(
        path, make_segmentation(grid, {name: mask[slices] for name, mask in masks.items()})
    )
    return path


@pytest.fixture(params=[*GRIDS, "multiframe"])
def series(request, tmp_path):
    series = SyntheticSeries(
        **{"size": (11, 13), "spacing": (0.7, 1.9), "heights": (0, 2, 4)} | GRIDS.get(request.param, {})
    )
    if request.param == "multiframe":
        return series.write_multiframe(tmp_path / "ct", slopes=[1] * 3)
    return series.write(tmp_path)


@pytest.mark.parametrize("output_format", ["rtstruct", "seg"])
def test_random_masks_round_trip_exactly(tmp_path, series, output_format, request):
    masks = make_random_masks(series.shape, seed=list(request.node.name.encode()))
    path = write_masks(tmp_path, series, masks, output_format)
    if output_format == "rtstruct":
        # No contour lies inside another, so readers that take their union preserve the holes too.
        assert_same_masks(rasterize_rtstruct(path, series, np.logical_or), masks)
    else:
        seg = highdicom.seg.segread(path)
        highdicom_masks = {name: np.zeros(series.shape, dtype=bool) for name in masks}
        for group, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
            offsets = series.get_voxel_centers()[:, 0, 0] - np.array(
                group.PlanePositionSequence[0].ImagePositionPatient
            )
            (index,) = np.flatnonzero(np.abs(offsets).max(axis=1) < 1e-4)
            number = group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
            highdicom_masks[seg.get_segment_description(number).segment_label][index] = pixels
        assert_same_masks(highdicom_masks, masks)
    grid = find_single_case(tmp_path).reference.grid
    autoseg_masks = {
        name: sample_at_points(mask, grid, series.get_voxel_centers(), order=0)
        for name, mask in read_masks(tmp_path).items()
    }
    assert_same_masks(autoseg_masks, masks)


@pytest.mark.parametrize("output_format", ["rtstruct", "seg"])
def test_empty_mask_round_trips(tmp_path, output_format):
    series = SyntheticSeries().write(tmp_path)
    masks = {"Ösophagus 食道": np.zeros(series.shape, dtype=bool)}
    write_masks(tmp_path, series, masks, output_format)
    assert_same_masks(read_masks(tmp_path), masks)


def test_rtstruct_has_expected_attributes_and_references(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    types = {"GTVp": "GTV", "ptv 70": "PTV", "Lt Parotid": "ORGAN", "BODY": "EXTERNAL", "Lung-GTV": "ORGAN"}
    masks = dict.fromkeys(types, series.pixels > 500)
    previous_dataset, dataset = (pydicom.dcmread(write_masks(tmp_path, series, masks, "rtstruct")) for _ in range(2))
    assert dataset.SOPInstanceUID != previous_dataset.SOPInstanceUID
    assert dataset.SeriesInstanceUID not in (previous_dataset.SeriesInstanceUID, series.series_uid)
    assert (dataset.PatientID, dataset.StudyInstanceUID, dataset.ApprovalStatus) == (
        "P1",
        "1.2.3.1",
        "UNAPPROVED",
    )
    assert {roi.ROIGenerationAlgorithm for roi in dataset.StructureSetROISequence} == {"AUTOMATIC"}
    assert [roi.RTROIInterpretedType for roi in dataset.RTROIObservationsSequence] == list(types.values())
    assert len({tuple(roi.ROIDisplayColor) for roi in dataset.ROIContourSequence}) == len(types)
    (study,) = dataset.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    assert study.RTReferencedSeriesSequence[0].SeriesInstanceUID == series.series_uid
    heights = {image.SOPInstanceUID: image.ImagePositionPatient[2] for image in map(pydicom.dcmread, series.files)}
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        assert heights[contour.ContourImageSequence[0].ReferencedSOPInstanceUID] == contour.ContourData[2]


def test_contour_data_may_exceed_64_kilobytes(tmp_path):
    series = SyntheticSeries(size=(70, 70), heights=(0, 2), orientation=ORIENTATIONS["oblique"]).write(tmp_path)
    masks = {"sieve": (np.indices(series.shape)[1:] % 2 == 0).any(axis=0)}
    dataset = pydicom.dcmread(write_masks(tmp_path, series, masks, "rtstruct"))
    contour_data = dataset.ROIContourSequence[0].ContourSequence[0].get_item("ContourData").value
    assert dataset.file_meta.TransferSyntaxUID == pydicom.uid.ImplicitVRLittleEndian
    assert len(contour_data) > 2**16
    assert max(map(len, contour_data.split(b"\\"))) <= 16
    assert_same_masks(read_masks(tmp_path), masks)


def test_invalid_name_or_grid_is_rejected(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    for name in ("x" * 65, "a\\b"):
        with pytest.raises(InputError, match="cannot encode the structure name"):
            write_masks(tmp_path, series, {name: series.pixels > 0}, "rtstruct")
    misaligned_segmentation = make_segmentation(Geometry.from_spacing(series.shape), {"a": series.pixels > 0})
    with pytest.raises(ValueError, match="the grid of"):
        find_single_case(tmp_path).write_seg(tmp_path / "seg.dcm", misaligned_segmentation)


@require_program("dciodvfy")
@pytest.mark.parametrize("output_format", ["rtstruct", "seg"])
@pytest.mark.parametrize("series", ["oblique", "irregular", "multiframe"], indirect=True)
def test_dciodvfy_reports_no_error(tmp_path, series, output_format):
    masks = make_random_masks(series.shape, 0) | {"GTV": series.pixels > 900}
    report = subprocess.run(
        ["dciodvfy", write_masks(tmp_path, series, masks, output_format)], capture_output=True, text=True
    ).stderr
    assert re.search("^(RTStructureSet|Segmentation)$", report, re.MULTILINE)
    assert not re.findall(".*Error.*", report)


@require_program("plastimatch")
@pytest.mark.parametrize("orientation", ["axial", "prone"])
def test_plastimatch_rasterizes_same_mask(tmp_path, orientation):
    series = SyntheticSeries(size=(40, 48), spacing=(0.8, 1.1), orientation=ORIENTATIONS[orientation]).write(
        tmp_path / "in"
    )
    slices, rows, columns = np.indices(series.shape)
    radius = np.hypot(rows - 18, columns - 22) + slices
    mask = ((radius < 17) & (radius > 10) | (radius < 5)) & (slices > 0)
    path = write_masks(tmp_path / "in", series, {"shell": mask}, "rtstruct").rename(tmp_path / "rs.dcm")
    command = ["plastimatch", "convert", "--input", path, "--referenced-ct", "in", "--output-prefix", "out"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    volume = read_volume(tmp_path / "out" / "shell.mha")
    np.testing.assert_array_equal(
        sample_at_points(volume.array, volume.geometry, series.get_voxel_centers(), order=0) > 0, mask
    )
