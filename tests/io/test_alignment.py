import nibabel as nib
import numpy as np
import pytest

from autoseg.core.dataset import Case, ImageSource, LabelSource
from autoseg.core.errors import InputError
from autoseg.io.images import check_alignment, read_geometry
from autoseg.preprocessing.preprocessor import load_images, load_labels
from tests.io.samples import RAS, edit_header, make_intensities, make_label_map, write_nifti, write_raster_image


def check_files(reference, other):
    check_alignment(read_geometry(reference), read_geometry(other), other)


def make_shifted_affine(shift_voxels):
    return RAS @ nib.affines.from_matvec(np.eye(3), [shift_voxels, 0, 0])


def test_overlapping_grids_are_accepted(tmp_path):
    reference = write_nifti(tmp_path / "ct.nii")
    check_files(reference, write_nifti(tmp_path / "small.nii", make_intensities((2, 2, 2)), make_shifted_affine(3)))
    check_files(
        reference, write_nifti(tmp_path / "large.nii", make_intensities((40, 40, 40)), make_shifted_affine(-20))
    )
    check_files(reference, write_nifti(tmp_path / "shifted.nii", affine=make_shifted_affine(2)))


@pytest.mark.parametrize("shift_voxels", [5, 125])
def test_insufficient_overlap_is_rejected(tmp_path, shift_voxels):
    with pytest.raises(InputError, match=rf"pet\.nii barely overlaps.* {shift_voxels * 0.8:.0f} mm apart"):
        check_files(
            write_nifti(tmp_path / "ct.nii"),
            write_nifti(tmp_path / "pet.nii", affine=make_shifted_affine(shift_voxels)),
        )


def test_images_without_world_position_require_equal_shapes(tmp_path):
    for write, extension in (
        (write_raster_image, ".png"),
        (lambda path, array: write_nifti(path, array, None), ".nii"),
    ):
        reference = write(tmp_path / f"image{extension}", make_intensities((6, 8), np.uint8))
        check_files(reference, write(tmp_path / f"same{extension}", make_intensities((6, 8), np.uint8)))
        with pytest.raises(InputError, match="no position in space"):
            check_files(reference, write(tmp_path / f"smaller{extension}", make_intensities((6, 7), np.uint8)))


@pytest.mark.parametrize("affine", [None, np.eye(4)])
def test_label_map_with_default_affine_is_rejected(tmp_path, affine):
    around_origin = nib.affines.from_matvec(np.eye(3) * 5, [-12, -12, -12])
    with pytest.raises(InputError, match="save it with that image's header"):
        check_files(
            write_nifti(tmp_path / "ct.nii", affine=around_origin), write_nifti(tmp_path / "x.nii", affine=affine)
        )


def test_default_affine_is_detected_when_reference_has_unit_spacing(tmp_path):
    headerless = write_nifti(tmp_path / "x.nii", affine=np.eye(4))
    with pytest.raises(InputError, match="save it with that image's header"):
        check_files(write_nifti(tmp_path / "ct.nii", affine=nib.affines.from_matvec(np.eye(3), [1, 1, 0])), headerless)
    check_files(
        write_nifti(tmp_path / "mirrored.nii", affine=nib.affines.from_matvec(np.diag([-1, 1, 1]), [6, 0, 0])),
        headerless,
    )


def make_case(tmp_path, label_affine=RAS, pet_affine=RAS, pairing=None, **image_fields):
    images = {
        "CT": ImageSource(path=edit_header(write_nifti(tmp_path / "ct.nii"), **image_fields)),
        "PET": ImageSource(path=write_nifti(tmp_path / "pet.nii", affine=pet_affine), pairing=pairing),
    }
    label_path = write_nifti(tmp_path / "label.nii", make_label_map(1), label_affine)
    return Case(name="a", images=images, labels=[LabelSource(path=label_path, values={"a": (1,)}, pairing=pairing)])


def load_label_geometry(case):
    return load_labels(case, read_geometry(case.reference_path))[0].geometry


@pytest.mark.parametrize("affine", [make_shifted_affine(1), RAS @ np.diag([1, 1, 1.3, 1])])
def test_label_with_same_shape_and_another_grid_requires_pairing(tmp_path, affine):
    with pytest.raises(InputError, match=r'label\.nii has the same size.*"pairing": "index".*"pairing": "world"'):
        load_label_geometry(make_case(tmp_path, affine))
    for pairing, file_name in (("index", "ct.nii"), ("world", "label.nii")):
        geometry = load_label_geometry(make_case(tmp_path, affine, pairing=pairing))
        assert geometry.is_same_grid(read_geometry(tmp_path / file_name))


def test_rounded_or_flipped_label_grid_is_not_ambiguous(tmp_path):
    load_label_geometry(make_case(tmp_path, make_shifted_affine(0.1)))
    load_label_geometry(make_case(tmp_path, make_shifted_affine(6) @ np.diag([-1, 1, 1, 1])))


def test_label_on_grid_of_second_channel_is_not_ambiguous(tmp_path):
    geometry = load_label_geometry(make_case(tmp_path, make_shifted_affine(1), make_shifted_affine(1)))
    assert geometry.is_same_grid(read_geometry(tmp_path / "pet.nii"))


def test_cropped_label_of_image_with_conflicting_affines_is_ambiguous(tmp_path):
    case = make_case(tmp_path, qform_code=1, qoffset_x=12)
    write_nifti(tmp_path / "label.nii", make_label_map(1)[:5], make_shifted_affine(2))
    with pytest.raises(InputError, match="qform and sform"):
        load_label_geometry(case)


def test_channel_that_lost_its_origin_requires_pairing(tmp_path):
    affine = nib.affines.from_matvec(RAS[:3, :3])
    with pytest.raises(InputError, match=r"pet\.nii .* has the same size"):
        load_images(make_case(tmp_path, pet_affine=affine))
    volumes = load_images(make_case(tmp_path, pet_affine=affine, pairing="index"))
    assert volumes["PET"].geometry.is_same_grid(volumes["CT"].geometry)
