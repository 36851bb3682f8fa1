import numpy as np
import pytest
import SimpleITK as sitk

from autoseg.core.dataset import ImageSource
from autoseg.core.errors import InputError
from autoseg.io.images import read_channels, read_volume, write_image
from tests.io.samples import OBLIQUE, convert_image, is_same_volume, make_intensities, write_nifti

pytestmark = pytest.mark.parametrize("extension", [".nrrd", ".mha"])


@pytest.mark.parametrize("compress", [False, True])
def test_image_matches_source_nifti(tmp_path, extension, compress):
    source = write_nifti(tmp_path / "x.nii", make_intensities((70, 60, 50)), OBLIQUE)
    path = convert_image(source, tmp_path / f"x{extension}", compress).rename(tmp_path / f"é 1{extension.upper()}")
    assert is_same_volume(read_volume(path), read_volume(source))


@pytest.mark.parametrize("compress", [False, True])
def test_truncated_file_is_rejected(tmp_path, extension, compress):
    path = convert_image(write_nifti(tmp_path / "x.nii"), tmp_path / f"x{extension}", compress)
    content = path.read_bytes()
    for size in (0, 50, len(content) - 100, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="corrupt or truncated"):
            read_volume(path)


def test_bit_flip_in_compressed_data_is_rejected(tmp_path, extension):
    path = convert_image(write_nifti(tmp_path / "x.nii"), tmp_path / f"x{extension}")
    content = path.read_bytes()
    for offset in range(-150, -12, 5):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 4]) + content[offset + 1 :])
        with pytest.raises(InputError, match="corrupt"):
            read_volume(path)


@pytest.mark.parametrize(("size", "expected_message"), [(b"9000 9000 9000", "limit"), (b"7 6 500", "ends before")])
def test_oversized_header_is_rejected(tmp_path, extension, size, expected_message):
    path = convert_image(write_nifti(tmp_path / "x.nii"), tmp_path / f"x{extension}")
    path.write_bytes(path.read_bytes().replace(b"7 6 5", size, 1))
    with pytest.raises(InputError, match=expected_message):
        read_volume(path)


@pytest.mark.parametrize("size_limit", [100, 20_000])
def test_failed_write_leaves_no_file(tmp_path, extension, size_limit):
    resource = pytest.importorskip("resource")
    volume = read_volume(write_nifti(tmp_path / "x.nii", make_intensities((40, 30, 20))))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(OSError):
            write_image(tmp_path / "output" / f"x{extension}", volume)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "output").iterdir())


@pytest.mark.parametrize("vector", [False, True])
def test_fourth_axis_or_vector_is_read_as_channels(tmp_path, extension, vector):
    voxels, path = make_intensities((2, 5, 6, 7)), tmp_path / f"x{extension}"
    sitk.WriteImage(sitk.GetImageFromArray(np.moveaxis(voxels, 0, -1) if vector else voxels, vector), str(path))
    second = read_channels({"b": ImageSource(path=path, component=1)})["b"].array
    assert np.array_equal(second, voxels[1])
    assert second.flags.c_contiguous


def test_2d_reference_produces_2d_output(tmp_path, extension):
    image, path = sitk.GetImageFromArray(make_intensities((6, 7))), tmp_path / f"x{extension}"
    image.SetSpacing((0.5, 2))
    sitk.WriteImage(image, str(path))
    write_image(tmp_path / f"out{extension}", read_volume(path), reference_path=path)
    written = sitk.ReadImage(str(tmp_path / f"out{extension}"))
    assert (written.GetSize(), written.GetSpacing()) == ((7, 6), (0.5, 2))
