from pathlib import Path

import numpy as np
import pytest

from autoseg.core.dataset import ImageSource
from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.formats.header import get_output_extension, split_extension
from autoseg.io.images import read_channels, read_geometry, read_volume, write_image
from tests.io.samples import SHAPE, SHEARED, is_same_volume, make_intensities, write_nifti


def read_as_channel(tmp_path, array):
    return read_channels({"PET": ImageSource(path=write_nifti(tmp_path / "x.nii.gz", array))})["PET"].array.T


@pytest.mark.parametrize("shape", [(*SHAPE, 2), (*SHAPE, 1, 2)])
def test_4d_file_is_read_as_channels(tmp_path, shape):
    voxels = make_intensities(shape)
    path = write_nifti(tmp_path / "x.nii.gz", voxels)
    channels = read_channels({name: ImageSource(path=path, component=index) for index, name in enumerate("ab")})
    assert np.array_equal(channels["b"].array.T, voxels[..., 1].reshape(SHAPE))
    with pytest.raises(InputError, match="2 volumes, expected 1"):
        read_volume(path)
    with pytest.raises(InputError, match="only 2 channels"):
        read_channels({"c": ImageSource(path=path, component=2)})


def test_non_finite_voxels_are_replaced_with_warning(tmp_path, caplog):
    voxels = make_intensities(dtype=np.float32) + 10
    voxels[0, 0, :3] = np.nan, np.inf, -np.inf
    voxels[2:] = np.nan
    finite = np.isfinite(voxels)
    assert np.array_equal(read_as_channel(tmp_path, voxels), np.where(finite, voxels, voxels[finite].min()))
    assert "x.nii.gz (channel PET): 153 NaN or infinite voxels" in caplog.text


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [((np.nan, np.inf), "only NaN"), ((0,), "constant value 0"), ((3, np.nan), "constant value 3")],
)
def test_constant_or_non_finite_channel_is_rejected(tmp_path, values, expected_message):
    with pytest.raises(InputError, match=rf"x\.nii\.gz \(channel PET\).* {expected_message}"):
        read_as_channel(tmp_path, np.resize(np.float32(values), SHAPE))


def test_nrrd_units_and_ras_space_are_converted(tmp_path):
    header = (
        "NRRD0004\ntype: short\ndimension: 3\nspace: right-anterior-superior\nsizes: 7 6 5\n"
        'space directions: (0.0008,0,0) (0,0.0015,0) (0,0,0.003)\nspace units: "m" "m" "m"\n'
        "endian: big\nencoding: raw\nspace origin: (0.01,-0.02,0.03)\n\n"
    )
    (tmp_path / "x.nrrd").write_bytes(header.encode() + make_intensities(dtype=">i2").T.tobytes())
    assert is_same_volume(read_volume(tmp_path / "x.nrrd"), read_volume(write_nifti(tmp_path / "x.nii")))


@pytest.mark.parametrize(
    ("name", "expected_message"), [("absent.nii.gz", "does not exist"), ("x.npy", "unsupported extension")]
)
def test_missing_file_or_unsupported_extension_is_rejected(tmp_path, name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_geometry(tmp_path / name)


@pytest.mark.parametrize("extension", [".nii.gz", ".nii", ".nrrd", ".mha", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.float32])
def test_write_round_trips_and_is_deterministic(tmp_path, extension, dtype):
    sheared = read_geometry(write_nifti(tmp_path / "grid.nii", affine=SHEARED))
    geometry = Geometry.from_spacing((1, 6, 7)) if extension == ".tif" else sheared
    volume = Volume((make_intensities(geometry.shape[::-1]) / 3).astype(dtype).T, geometry)
    first, second = tmp_path / "out" / f"a.1{extension}", tmp_path / "out" / f"b{extension}"
    write_image(first, volume)
    write_image(second, volume)
    assert is_same_volume(read_volume(first), volume)
    assert first.read_bytes() == second.read_bytes()
    assert sorted(first.parent.iterdir()) == [first, second]


def test_extensions_are_parsed_and_selected():
    assert split_extension("a.b c.NII.Gz") == ("a.b c", ".nii.gz")
    assert split_extension("Thumbs.db") == ("Thumbs.db", "")
    names = ("x.nii", "x.NRRD", "x.mha", "x.jpg", "x.dcm")
    assert [get_output_extension(Path(name)) for name in names] == [".nii.gz", ".nrrd", ".mha", ".png", ".nii.gz"]
    assert get_output_extension(Path("x.png"), floating_point=True) == ".tif"
