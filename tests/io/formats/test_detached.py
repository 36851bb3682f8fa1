import nibabel as nib
import numpy as np
import pytest

from autoseg.core.errors import InputError
from autoseg.core.files import compute_file_digest
from autoseg.io.formats.header import get_output_extension
from autoseg.io.images import compute_image_digest, list_image_files, read_header, read_volume, write_image
from tests.io.samples import OBLIQUE, RAS, convert_image, is_same_volume, make_intensities, write_nifti

EXTENSIONS = [".mhd", ".nhdr", ".hdr"]


def write_detached_image(tmp_path, extension, compress=False):
    (tmp_path / "data").mkdir()
    source = write_nifti(tmp_path / "x.nii", affine=OBLIQUE)
    return convert_image(source, tmp_path / "data" / f"Scan 1{extension}", compress)


@pytest.mark.parametrize("extension", EXTENSIONS)
@pytest.mark.parametrize("compress", [False, True])
def test_image_matches_source_and_output_is_single_file(tmp_path, extension, compress):
    path = write_detached_image(tmp_path, extension, compress)
    assert is_same_volume(read_volume(path), read_volume(tmp_path / "x.nii"))
    assert read_header(path).has_orientation
    output_path = tmp_path / "output" / f"x{get_output_extension(path)}"
    write_image(output_path, read_volume(path), path)
    assert list(output_path.parent.iterdir()) == [output_path]
    assert is_same_volume(read_volume(output_path), read_volume(path))
    with pytest.raises(InputError, match="detached header"):
        write_image(tmp_path / f"y{extension}", read_volume(path))


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_digest_and_truncation_check_cover_data_file(tmp_path, extension):
    path = write_detached_image(tmp_path, extension)
    digest, (_, data_path) = compute_image_digest(path), list_image_files(path)
    data_path.write_bytes(data_path.read_bytes()[:-1])
    assert compute_image_digest(path) != digest
    with pytest.raises(InputError, match="truncated"):
        read_volume(path)
    data_path.unlink()
    with pytest.raises(InputError, match=data_path.name):
        read_volume(path)


@pytest.mark.parametrize("extension", [".nii", ".nrrd", ".mha"])
def test_digest_of_single_file_is_file_digest(tmp_path, extension):
    path = convert_image(write_nifti(tmp_path / "x.nii"), tmp_path / f"y{extension}")
    assert compute_image_digest(path) == compute_file_digest(path)


@pytest.mark.parametrize("extension", [".mhd", ".nhdr"])
@pytest.mark.parametrize("prefix", ["../", "{}/", "..\\"])
def test_data_file_outside_directory_is_rejected(tmp_path, extension, prefix):
    path = write_detached_image(tmp_path, extension)
    _, data_path = list_image_files(path)
    data_path.rename(tmp_path / data_path.name)
    path.write_text(path.read_text().replace(data_path.name, prefix.format(tmp_path) + data_path.name))
    with pytest.raises(InputError, match="not a relative path inside its directory"):
        read_header(path)


def test_analyze_image_is_scaled_and_has_no_orientation(tmp_path):
    image = nib.Spm2AnalyzeImage(make_intensities(dtype=np.float32) / 7, RAS)
    image.set_data_dtype(np.int16)
    nib.save(image, tmp_path / "x.hdr")
    volume = read_volume(tmp_path / "x.hdr")
    assert np.allclose(volume.array.T, make_intensities() / 7, atol=1e-2)
    assert np.allclose(volume.geometry.spacing, [3, 1.5, 0.8])
    assert not read_header(tmp_path / "x.hdr").has_orientation


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("x.nrrd", "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nspacings: 1 1 2\nencoding: raw\n\n"),
        ("x.mha", "NDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"),
    ],
)
def test_header_without_directions_has_no_orientation(tmp_path, name, header):
    (tmp_path / name).write_bytes(header.encode() + bytes(8))
    assert not read_header(tmp_path / name).has_orientation
