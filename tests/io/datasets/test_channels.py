import sys
from pathlib import Path

import pytest

from autoseg.core.dataset import Channel
from autoseg.core.errors import InputError
from autoseg.io.datasets.channels import find_cases
from tests.io.samples import (
    SHAPE,
    convert_image,
    create_empty_files,
    make_intensities,
    make_label_map,
    write_nifti,
    write_raster_image,
)

CT = [Channel(name="CT")]
CT_PET = [*CT, Channel(name="PET")]


def find_stems_by_case(path, channels):
    cases, errors = find_cases(path, channels)
    assert not errors
    return {case.name: [source.path.stem for source in case.images.values()] for case in cases}


@pytest.mark.parametrize(
    ("files", "channels", "expected"),
    [
        (["a", "b_0000", "c_ct"], CT, {"a": ["a"], "b": ["b_0000"], "c": ["c_ct"]}),
        (["amos_0001", "amos_0002"], CT, {"amos_0001": ["amos_0001"], "amos_0002": ["amos_0002"]}),
        (["x_0000", "x_0001"], CT, {"x_0000": ["x_0000"], "x_0001": ["x_0001"]}),
        (["a", "a_2", "a_seg"], CT, {"a": ["a"], "a_2": ["a_2"]}),
        (["a_CT", "a_dose"], CT, {"a": ["a_CT"]}),
        (["p/scan", "p/mask", "q/q"], CT, {"p": ["scan"], "q": ["q"]}),
        (["a_0001", "a_0000", "b-pet", "b-CT"], CT_PET, {"a": ["a_0000", "a_0001"], "b": ["b-CT", "b-pet"]}),
        (
            ["p/PET", "p/CT", "p/mask_CT", "q/x_0000", "q/x_0001"],
            CT_PET,
            {"p": ["CT", "PET"], "q": ["x_0000", "x_0001"]},
        ),
        (["CT_image", "PET_image", "CT_mask"], CT_PET, {"in": ["CT_image", "PET_image"]}),
        (["a_T1", "a_MR_T1"], [Channel(name="MR_T1"), Channel(name="T1")], {"a": ["a_MR_T1", "a_T1"]}),
    ],
)
def test_cases_and_channels_are_found(tmp_path, files, channels, expected):
    assert (
        find_stems_by_case(create_empty_files(tmp_path / "in", *(f"{name}.nii" for name in files)), channels)
        == expected
    )


def test_single_file_is_grouped_with_sibling_channels(tmp_path):
    create_empty_files(tmp_path, "a_0000.nii", "a_0001.nii", "b_0000.nii", "p/CT.nii", "p/PET.nii")
    assert find_stems_by_case(tmp_path / "a_0000.nii", CT) == {"a": ["a_0000"]}
    assert find_stems_by_case(tmp_path / "a_0001.nii", CT_PET) == {"a": ["a_0000", "a_0001"]}
    assert find_stems_by_case(tmp_path / "p/CT.nii", CT_PET) == {"p": ["CT", "PET"]}


def test_single_file_may_contain_all_channels(tmp_path):
    rgb_path = write_raster_image(tmp_path / "eye_R.png", make_intensities((4, 4, 3), "u1"))
    for path, channels in (
        (write_nifti(tmp_path / "x.nii", make_intensities((*SHAPE, 2))), CT_PET),
        (rgb_path, [Channel(name=name) for name in "RGB"]),
    ):
        (case,), _ = find_cases(path, channels)
        assert case.name == path.stem
        assert [source.component for source in case.images.values()] == list(range(len(channels)))


def test_invalid_case_does_not_affect_other_cases(tmp_path):
    create_empty_files(tmp_path, "a_CT.nii", "a_PET.nii", "b_PET.nii", "c_CT.nii", "c_CT.nii.gz", "c_PET.nii", "d.nii")
    create_empty_files(tmp_path, "e/one.nii", "e/two.nii")
    cases, errors = find_cases(tmp_path, CT_PET)
    assert [case.name for case in cases] == ["a"]
    expected_messages = ("channel CT", "Keep only one", "corrupt", "one.nii, two.nii")
    for case, expected_message, error in zip("bcde", expected_messages, errors, strict=True):
        assert error.case == case
        assert expected_message in error.message


def test_extra_channels_are_not_treated_as_cases(tmp_path):
    cases, errors = find_cases(create_empty_files(tmp_path, "pt1_0000.nii", "pt1_0001.nii"), CT)
    assert not cases
    assert "numbered as channel 1" in errors[0].message


def test_misnamed_optional_channel_is_reported(tmp_path):
    write_nifti(create_empty_files(tmp_path, "a_MRI.nii") / "a_CT.nii")
    cases, errors = find_cases(tmp_path, [*CT, Channel(name="MR", optional=True)])
    assert [list(case.images) for case in cases] == [["CT"]]
    assert [(error.case, error.code) for error in errors] == [("a_MRI.nii", "unused_image")]


def test_unused_scans_are_errors(tmp_path):
    unused_names = ["b.npy", "c.img", "p/CT_week4.nii", "p/replan.nii", "site/q/CT.nii", "x/CT.mgz"]
    create_empty_files(tmp_path, "a.nii", "p/CT.nii", "p/1.dcm", *unused_names)
    write_nifti(tmp_path / "p/replan.nii")
    convert_image(tmp_path / "p/replan.nii", tmp_path / "d.mhd")
    cases, errors = find_cases(tmp_path, CT)
    assert [case.name for case in cases] == ["a", "d", "p"]
    assert [error.case for error in errors] == unused_names


@pytest.mark.parametrize("directory_name", [".", "p"])
def test_masks_doses_and_other_modalities_are_named_in_warning(tmp_path, caplog, directory_name):
    names = ["PET.nii", "rtdose.nii", "p.seg.nrrd", "thumbnail.png", "GTV.nii", "masks/Cord.nii"]
    create_empty_files(tmp_path / "p", "CT.nii", *names)
    write_nifti(tmp_path / "p/GTV.nii", make_label_map(1))
    cases, errors = find_cases(tmp_path / directory_name, CT)
    assert [case.name for case in cases] == ["p"]
    assert not errors
    assert [name for name in names if Path(name).name not in caplog.text] == []


def test_hidden_files_and_previous_output_are_skipped(tmp_path):
    create_empty_files(tmp_path, "a.nii", "._a.nii", ".cache/b.nii", "out/a.nii.gz", "out/.autoseg/a.json")
    assert find_stems_by_case(tmp_path, CT) == {"a": ["a"]}


@pytest.mark.parametrize("name", ["absent", "notes.txt", "."])
def test_path_without_images_is_rejected(tmp_path, name):
    path = create_empty_files(tmp_path, "notes.txt") / name
    with pytest.raises(InputError, match=r"no images|cannot be listed"):
        find_cases(path, CT)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows file names cannot contain a colon")
def test_error_is_attributed_to_case_whose_name_contains_colon(tmp_path):
    create_empty_files(tmp_path, "pt1_CT.nii", "pt1_PET.nii", "pt1: visit 2_PET.nii")
    cases, errors = find_cases(tmp_path, CT_PET)
    assert [case.name for case in cases] == ["pt1"]
    assert [error.case for error in errors] == ["pt1: visit 2"]
