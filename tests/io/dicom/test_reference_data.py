"""Public DICOM files with published reference values."""

import tarfile

import numpy as np
import pydicom
import pytest

from autoseg.core.geometry import Geometry
from autoseg.io.images import read_volume
from tests.io.dicom.helpers import (
    find_single_case,
    find_single_structure_set,
    read_channel_volume,
    read_masks,
    sample_at_points,
)

pytestmark = pytest.mark.real_data


@pytest.fixture(scope="module")
def formats_directory(real_data):
    return real_data / "formats"


@pytest.mark.parametrize(("channel", "voxel_count"), [("CT", 17_090), ("PET", 555), ("MR_T1", 17_090)])
def test_sarcoma_series_and_contours_equal_published_nifti(formats_directory, channel, voxel_count):
    root = formats_directory / "sarcoma_dicom"
    volume = find_single_case(root / "dicom", "CT", "PET", "MR_T1").read_volumes()[channel].to_anatomical()
    image, mask = (read_volume(root / "nifti" / f"{channel}_{part}.nii.gz") for part in ("image", "mask"))
    assert volume.geometry.is_same_grid(image.to_anatomical().geometry)
    np.testing.assert_allclose(volume.array, image.to_anatomical().array, atol=1e-3)
    for source in (root / "dicom" / channel, root / "dicom" / channel / "mask"):
        (actual_mask,) = read_masks(source, mask.geometry).values()
        np.testing.assert_array_equal(actual_mask, mask.array > 0)
        assert actual_mask.sum() == voxel_count
    if channel == "PET":
        values = volume.array[mask.to_anatomical().array > 0]
        assert (values.mean(), values.max()) == pytest.approx((7.370, 21.676), abs=1e-3)


def test_suv_reference_objects_yield_expected_values(formats_directory, tmp_path):
    with tarfile.open(formats_directory / "suv_dro.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directories = sorted(path.parent for path in tmp_path.glob("*/DRO_*/PT"))
    assert len(directories) == 17
    for directory in directories:
        mask = read_volume(directory / "mask" / "DRO_mask.nii.gz").to_anatomical()
        values = read_channel_volume(directory, "PET").to_anatomical().array[mask.array > 0]
        # DRO_2_3 stores SUV by surface area in steps of 0.01, which are 0.038 by body weight.
        tolerance = 0.038 if directory.name == "DRO_2_3" else 0.005
        assert np.percentile(values, [0, 50, 100]) == pytest.approx([0.2, 1, 4], abs=tolerance), directory.name


def test_tilted_ct_preserves_pixel_positions(formats_directory):
    volume = read_channel_volume(formats_directory / "tilted_ct")
    rows, columns = np.mgrid[:512:7, :512:7][..., None]
    for image in map(pydicom.dcmread, (formats_directory / "tilted_ct").glob("I*")):
        row_direction, column_direction = np.reshape(image.ImageOrientationPatient, (2, 3)) * image.PixelSpacing[0]
        points = np.array(image.ImagePositionPatient) + rows * column_direction + columns * row_direction
        expected = image.pixel_array[::7, ::7] * image.RescaleSlope + image.RescaleIntercept
        np.testing.assert_allclose(sample_at_points(volume.array, volume.geometry, points), expected, atol=0.01)


def test_seg_files_yield_expected_masks(formats_directory):
    liver = read_volume(formats_directory / "seg" / "liver_seg.nrrd")
    actual_mask = read_masks(formats_directory / "seg" / "liver.dcm", liver.geometry)["Liver"]
    np.testing.assert_array_equal(actual_mask, liver.array > 0)
    overlapping_voxel_counts = [9_602, 11_888, 10_743, 6_693, 4_713]
    assert [
        mask.sum() for mask in read_masks(formats_directory / "seg" / "partial_overlaps.dcm").values()
    ] == overlapping_voxel_counts
    assert [mask.sum() for mask in read_masks(formats_directory / "seg").values()] == [
        107_098,
        *overlapping_voxel_counts,
    ]


def test_clinical_contours_match_polygon_volume(formats_directory):
    image = pydicom.dcmread(formats_directory / "breast_rtstruct" / "ct.0.dcm")
    affine = Geometry.from_spacing((1, 1, 1), (-3, *image.PixelSpacing)).affine.copy()
    affine[:3, 3] = image.ImagePositionPatient
    grid = Geometry((100, 512, 512), affine)
    masks = find_single_structure_set(formats_directory / "breast_rtstruct").read_segmentation(grid).masks
    assert len(masks) == 10
    assert [name for name, mask in masks.items() if not mask.voxel_count] == ["Areola"]
    assert masks["Heart"].voxel_count * grid.voxel_ml == pytest.approx(439.7, rel=2e-3)
    assert masks["Lt Lung"].voxel_count * grid.voxel_ml == pytest.approx(2005, rel=2e-3)
