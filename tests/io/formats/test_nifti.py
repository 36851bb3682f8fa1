import gzip
import itertools
import subprocess
import sys
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.images import read_geometry, read_volume, write_image
from tests.io.samples import (
    OBLIQUE,
    RAS,
    SHAPE,
    SHEARED,
    edit_header,
    is_same_volume,
    make_intensities,
    save_nibabel_image,
    write_nifti,
)


@pytest.fixture
def baseline_volume(tmp_path):
    return read_volume(write_nifti(tmp_path / "baseline.nii.gz"))


def write_qform_and_sform(path, qform, sform):
    image = nib.Nifti1Image(make_intensities(), None)
    image.set_qform(qform, code=1)
    image.set_sform(sform, code=0 if sform is None else 4)
    return save_nibabel_image(path, image)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_geometry_and_voxels_match_simpleitk(tmp_path):
    path = write_nifti(tmp_path / "x.nii.gz", affine=OBLIQUE)
    volume, image = read_volume(path), sitk.ReadImage(str(path))
    assert np.array_equal(volume.array, sitk.GetArrayFromImage(image))
    assert volume.array.dtype == np.int16
    assert volume.array.flags.c_contiguous
    assert volume.array.flags.writeable
    expected = image.TransformIndexToPhysicalPoint((3, 2, 1))
    assert volume.geometry.to_world(np.array([1, 2, 3])) == pytest.approx(expected, abs=1e-4)
    assert read_geometry(path).is_same_grid(volume.geometry)


@pytest.mark.parametrize("affine", [RAS, OBLIQUE, SHEARED])
def test_all_48_storage_orders_are_equivalent_and_round_trip(tmp_path, affine):
    expected = read_volume(write_nifti(tmp_path / "x.nii", affine=affine))
    for axes, flips in itertools.product(itertools.permutations(range(3)), np.ndindex(2, 2, 2)):
        stored = nib.Nifti1Image(make_intensities(), affine).as_reoriented(np.c_[axes, 1 - 2 * np.array(flips)])
        volume = read_volume(save_nibabel_image(tmp_path / "x.nii", stored))
        assert is_same_volume(volume, expected)
        write_image(tmp_path / "out.nii.gz", volume, reference_path=tmp_path / "x.nii")
        written = nib.load(tmp_path / "out.nii.gz")
        assert np.array_equal(written.affine, nib.load(tmp_path / "x.nii").affine)
        assert np.array_equal(written.dataobj, stored.dataobj)


def test_storage_variants_are_equivalent(tmp_path, baseline_volume):
    swapped = nib.Nifti1Image(make_intensities(), RAS, nib.Nifti1Header(endianness=">"), dtype=">i2")
    extended = nib.Nifti1Image(make_intensities(), RAS)
    extended.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 999))
    qform_only = write_qform_and_sform(tmp_path / "qform.nii", RAS, None)
    for path in (
        write_nifti(tmp_path / "two.nii.gz", image_class=nib.Nifti2Image),
        write_nifti(tmp_path / "trailing.nii.gz", make_intensities()[..., None]),
        write_nifti(tmp_path / "meters.nii.gz", affine=np.diag([1e-3, 1e-3, 1e-3, 1]) @ RAS, xyzt_units=1 + 8),
        write_nifti(tmp_path / "microns.nii.gz", affine=np.diag([1e3, 1e3, 1e3, 1]) @ RAS, xyzt_units=3),
        write_nifti(tmp_path / "x.nii.gz").rename(tmp_path / "UPPER.NII.GZ"),
        save_nibabel_image(tmp_path / "big-endian.nii", swapped),
        save_nibabel_image(tmp_path / "extension.nii.gz", extended),
        edit_header(write_nifti(tmp_path / "scaled.nii", make_intensities() * 2 + 8), scl_slope=0.5, scl_inter=-4),
        edit_header(write_nifti(tmp_path / "unscaled.nii"), scl_slope=0, scl_inter=7),
        edit_header(qform_only, pixdim=[0, 0.8, 1.5, 3, 0, 0, 0, 0]),
    ):
        volume = read_volume(path)
        assert is_same_volume(volume, baseline_volume), path.name
        assert volume.array.dtype == (np.float32 if path.name == "scaled.nii" else np.int16)


def test_sform_takes_precedence_with_warning_and_output_keeps_both(tmp_path, baseline_volume, caplog):
    path = write_qform_and_sform(tmp_path / "x.nii.gz", OBLIQUE, RAS)
    assert is_same_volume(read_volume(path), baseline_volume)
    assert "qform and sform disagree" in caplog.text
    write_image(tmp_path / "out.nii.gz", baseline_volume, reference_path=path)
    written, source = nib.load(tmp_path / "out.nii.gz").header, nib.load(path).header
    assert (written["qform_code"], written["sform_code"]) == (1, 4)
    assert np.array_equal(written.get_qform(), source.get_qform())
    assert np.array_equal(written.get_sform(), source.get_sform())


def test_matching_qform_and_sform_do_not_warn(tmp_path, caplog):
    read_volume(write_qform_and_sform(tmp_path / "x.nii.gz", OBLIQUE, OBLIQUE))
    assert not caplog.text


@pytest.mark.parametrize("read", [read_volume, read_geometry])
def test_mirrored_qform_and_sform_are_rejected(tmp_path, read):
    with pytest.raises(InputError, match=r"x\.nii\.gz.*mirror"):
        read(write_qform_and_sform(tmp_path / "x.nii.gz", np.diag([-1, 1, 1, 1]) @ RAS, RAS))


@pytest.mark.parametrize("row", [[0, 0, 0, 0], [0, 1.5, 0, 0], [np.nan, 0, 0, 0], [0.8, 0, 0, np.inf]])
def test_singular_affine_is_rejected(tmp_path, row):
    with pytest.raises(InputError, match="no position"):
        read_volume(edit_header(write_nifti(tmp_path / "x.nii"), srow_x=row))


def test_single_slice_may_omit_third_axis(tmp_path):
    path = edit_header(write_nifti(tmp_path / "x.nii", make_intensities((7, 6))), srow_z=[0, 0, 0, 0])
    volume = read_volume(path)
    assert volume.geometry.spacing == pytest.approx([1, 1.5, 0.8])
    write_image(tmp_path / "out.nii.gz", volume, reference_path=path)
    assert nib.load(tmp_path / "out.nii.gz").shape == (7, 6)


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz"])
def test_truncated_file_is_rejected(tmp_path, name):
    content = write_nifti(tmp_path / name).read_bytes()
    for size in (0, 2, 100, len(content) // 2, len(content) - 9, len(content) - 1):
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(InputError, match=f"{name} is corrupt or truncated"):
            read_volume(tmp_path / name)


def test_file_truncated_before_compression_is_rejected(tmp_path):
    (tmp_path / "x.nii.gz").write_bytes(gzip.compress(write_nifti(tmp_path / "x.nii").read_bytes()[:-2]))
    with pytest.raises(InputError, match="ends before the 420 bytes"):
        read_volume(tmp_path / "x.nii.gz")


def test_bit_flips_never_silently_alter_compressed_image(tmp_path, baseline_volume):
    path = write_nifti(tmp_path / "x.nii.gz")
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1 << offset % 8]) + content[offset + 1 :])
        try:
            assert is_same_volume(read_volume(path), baseline_volume)
        except InputError as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    ("dim", "expected_message"),
    [
        ([3, 30000, 30000, 30000], "past the limit"),
        ([3, 1000, 1000, 1900], "truncated"),
        ([4, 7, 6, 5, 500], "limit of 64 channels"),
        ([5, 7, 6, 5, 2, 2], "more than four axes"),
        ([3, 7, -6, 5], "empty axis"),
        ([3, 2, 2, 2], "more voxels than its header"),
    ],
)
def test_invalid_size_is_rejected_before_allocation(tmp_path, dim, expected_message):
    uncompressed_path = edit_header(
        write_nifti(tmp_path / "x.nii", make_intensities((20, 20, 5))), dim=[*dim, 1, 1, 1, 1][:8]
    )
    (tmp_path / "x.nii.gz").write_bytes(gzip.compress(uncompressed_path.read_bytes()))

    def read_invalid_file():
        with pytest.raises(InputError, match=expected_message):
            read_volume(tmp_path / "x.nii.gz")

    assert measure_peak_bytes(read_invalid_file) < 10e6


def test_reading_does_not_copy_voxels(tmp_path):
    path = write_nifti(tmp_path / "x.nii.gz", np.zeros((256, 256, 64), np.int16))
    assert measure_peak_bytes(lambda: read_volume(path)) < 1.3 * 256 * 256 * 64 * 2


def test_complex_voxels_are_rejected(tmp_path):
    with pytest.raises(InputError, match="complex64"):
        read_volume(write_nifti(tmp_path / "x.nii", make_intensities(dtype=np.complex64)))


def test_output_copies_only_spatial_header_of_4d_reference(tmp_path):
    reference_path = write_nifti(tmp_path / "x.nii", make_intensities((*SHAPE, 2)), xyzt_units=3, descrip=b"Jane Doe")
    edit_header(reference_path, scl_slope=2, scl_inter=5)
    labels = make_intensities(dtype=np.uint16)
    write_image(tmp_path / "out.nii.gz", Volume(labels.T, read_geometry(reference_path)), reference_path=reference_path)
    written = nib.load(tmp_path / "out.nii.gz")
    assert np.array_equal(written.dataobj, labels)
    assert written.get_data_dtype() == np.uint16
    assert written.header.get_xyzt_units()[0] == "micron"
    assert written.header["descrip"] == b""


def test_sheared_grid_is_written_without_qform(tmp_path):
    write_image(tmp_path / "out.nii.gz", read_volume(write_nifti(tmp_path / "x.nii", affine=SHEARED)))
    written = nib.load(tmp_path / "out.nii.gz")
    assert np.allclose(written.affine, SHEARED, atol=1e-5)
    assert written.header["qform_code"] == 0


def test_reference_on_different_grid_is_rejected(tmp_path):
    volume = Volume(make_intensities().T, Geometry.from_spacing(SHAPE[::-1]))
    with pytest.raises(ValueError, match="not on the grid"):
        write_image(tmp_path / "out.nii.gz", volume, reference_path=write_nifti(tmp_path / "x.nii"))


def test_nifti_io_does_not_import_simpleitk(tmp_path):
    script = (
        "import sys, pathlib, autoseg.io.datasets.discovery, autoseg.io.datasets.channels, autoseg.io.images as images;"
        "path = pathlib.Path(sys.argv[1]); images.write_image(path, images.read_volume(path), path);"
        "sys.exit('SimpleITK' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write_nifti(tmp_path / "x.nii.gz")], check=True)
