import shutil

import numpy as np
import pydicom
import pytest

from autoseg.core.errors import MAX_VOXELS, InputError
from tests.io.dicom.builders import (
    ORIENTATIONS,
    TILTED,
    SyntheticSeries,
    edit_dicom_file,
    format_decimals,
    make_dataset,
)
from tests.io.dicom.helpers import read_channel_volume, sample_at_points


def assert_pixel_positions(volume, series, atol=0.1):
    np.testing.assert_allclose(
        sample_at_points(volume.array, volume.geometry, series.get_voxel_centers()), series.pixels, atol=atol
    )


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_slices_are_sorted_by_position(tmp_path, orientation):
    series = SyntheticSeries(orientation=ORIENTATIONS[orientation], spacing=(0.7, 1.3))
    series.write(tmp_path, InstanceNumber=lambda index: index * 5 % 6)
    assert_pixel_positions(read_channel_volume(tmp_path), series)


@pytest.mark.parametrize(
    "heights", [(0, 2, 4, 6), (0, 2.5, 5, 10, 15, 20), (0, 3, 6, 8, 10, 12), (0, 1, 2, 5, 8, 11, 12, 13)]
)
@pytest.mark.parametrize("orientation", [ORIENTATIONS["axial"], TILTED])
def test_tilted_and_irregular_slices_keep_their_positions(tmp_path, heights, orientation):
    series = SyntheticSeries(orientation=orientation, direction=(0, 0, 1), heights=heights).write(tmp_path)
    assert_pixel_positions(read_channel_volume(tmp_path), series)


def test_incommensurate_slice_spacings_are_interpolated(tmp_path):
    series = SyntheticSeries(heights=(0, 4.22, 8.44, 12.66, 13.8, 21.18, 28.56, 35.94))
    series.pixels[:] = np.rint(np.multiply(series.heights, 100))[:, None, None]
    volume = read_channel_volume(series.write(tmp_path).files[0].parent)
    heights = np.arange(len(volume.array)) * volume.geometry.spacing[0]
    np.testing.assert_allclose(volume.array[:, 0, 0] / 100, heights, atol=0.11)


def test_rounded_positions_yield_regular_grid(tmp_path):
    series = SyntheticSeries(heights=np.round(np.arange(10) * 0.625, 1)).write(tmp_path)
    np.testing.assert_array_equal(read_channel_volume(tmp_path).array, series.pixels)


@pytest.mark.parametrize(
    ("missing_indices", "has_instance_numbers"), [([3], True), ([3, 5], True), ([3], False), ([1], False)]
)
def test_missing_slice_is_rejected(tmp_path, missing_indices, has_instance_numbers):
    series = SyntheticSeries(heights=range(0, 18, 2)).write(
        tmp_path, **({} if has_instance_numbers else {"InstanceNumber": None})
    )
    for index in missing_indices:
        series.files[index].unlink()
    with pytest.raises(InputError, match=f"missing between .*{series.files[missing_indices[0] - 1].name}"):
        read_channel_volume(tmp_path)


def test_duplicate_slice_is_rejected(tmp_path):
    shutil.copy(SyntheticSeries().write(tmp_path).files[2], tmp_path / "copy")
    with pytest.raises(InputError, match=r"copy.* same position"):
        read_channel_volume(tmp_path)


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless])
def test_truncated_last_slice_is_rejected(tmp_path, syntax):
    path = SyntheticSeries(heights=(0, 2, 4)).write(tmp_path).files[-1]
    path = path.rename(path.with_suffix(".dcm"))
    if syntax:
        dataset = pydicom.dcmread(path)
        dataset.compress(syntax)
        dataset.save_as(path)
    content = path.read_bytes()
    for size in range(0, len(content) - 10, 17):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=f"{path.name} is truncated"):
            read_channel_volume(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ImageOrientationPatient": format_decimals(TILTED)}, "differ in size, pixel spacing or orientation"),
        ({"PixelSpacing": [2, 2]}, "differ in size, pixel spacing or orientation"),
        ({"PixelSpacing": [0, 0]}, "PixelSpacing is .* expected values > 0"),
        ({"ImagePositionPatient": [0, -5.1, 24.7]}, "7.3 mm off the grid"),
        ({"ModalityLUTSequence": [make_dataset(ModalityLUTType="HU")]}, "unsupported ModalityLUTSequence"),
    ],
)
def test_inconsistent_slice_is_rejected(tmp_path, change, message):
    edit_dicom_file(SyntheticSeries().write(tmp_path).files[2], **change)
    with pytest.raises(InputError, match=message):
        read_channel_volume(tmp_path)


def test_voxel_count_above_limit_is_rejected(tmp_path):
    SyntheticSeries().write(tmp_path, Rows=60_000, Columns=60_000)
    with pytest.raises(InputError, match=f"{MAX_VOXELS:,}"):
        read_channel_volume(tmp_path)


def test_rescale_is_applied_per_slice(tmp_path):
    series = SyntheticSeries().write(
        tmp_path, RescaleSlope=lambda index: 0.5 + 30 * index, RescaleIntercept=lambda index: -index
    )
    index = np.arange(6)[:, None, None]
    np.testing.assert_array_equal(read_channel_volume(tmp_path).array, series.pixels * (0.5 + 30 * index) - index)


def test_multiframe_position_and_rescale_are_applied_per_frame(tmp_path):
    series = SyntheticSeries(orientation=ORIENTATIONS["oblique"]).write_multiframe(tmp_path / "ct", slopes=range(1, 7))
    series.pixels = series.pixels * np.arange(1, 7)[:, None, None] - 5
    assert_pixel_positions(read_channel_volume(tmp_path), series)


def test_files_without_preamble_are_read(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    for path in series.files:
        dataset = pydicom.Dataset()
        dataset.update(pydicom.dcmread(path))
        dataset.save_as(path, implicit_vr=True)
        assert b"DICM" not in path.read_bytes()
    np.testing.assert_array_equal(read_channel_volume(tmp_path).array, series.pixels)


def test_big_endian_files_without_preamble_are_read(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    for path, pixels in zip(series.files, series.pixels, strict=True):
        dataset = pydicom.Dataset()
        dataset.update({element.tag: element for element in pydicom.dcmread(path)})
        dataset.PixelData = pixels.astype(">i2").tobytes()
        pydicom.dcmwrite(path, dataset, implicit_vr=False, little_endian=False)
    np.testing.assert_array_equal(read_channel_volume(tmp_path).array, series.pixels)


@pytest.mark.parametrize("instance_number", [0, 4])
def test_reference_image_in_another_plane_is_skipped(tmp_path, instance_number):
    series = SyntheticSeries().write(tmp_path)
    reference_image = SyntheticSeries(series_uid=series.series_uid, heights=(0,), orientation=ORIENTATIONS["sagittal"])
    reference_image.write(tmp_path / "0", InstanceNumber=instance_number)
    np.testing.assert_array_equal(read_channel_volume(tmp_path).array, series.pixels)
