import pytest

from autoseg.io.datasets.discovery import find_dataset
from tests.io.samples import (
    create_empty_files,
    create_nnunet_layout,
    make_label_map,
    write_dataset_json,
    write_nifti,
    write_slicer_segmentation,
)


def find_case_directories(root, *label_names):
    return find_dataset(write_dataset_json(create_empty_files(root, "a/CT.nii", "b/CT.nii", *label_names)))


@pytest.mark.parametrize(
    ("name", "expected"), [("tumor.voi", ["b"]), ("b_Tumor.zip", ["b"]), ("tumor.nii(1).gz", ["b"]), ("tumor.json", [])]
)
def test_mask_in_unknown_format_is_not_a_negative(tmp_path, name, expected):
    dataset = find_case_directories(tmp_path, "a/liver.nii", "a/tumor.nii", "b/liver.nii", f"b/{name}")
    assert [error.case for error in dataset.errors] == expected


@pytest.mark.parametrize(("name", "expected"), [("body.nii", ["b"]), ("seg_final.nii", [])])
def test_other_mask_is_not_adopted_as_missing_label_map(tmp_path, name, expected):
    assert [error.case for error in find_case_directories(tmp_path, "a/seg.nii", f"b/{name}").errors] == expected


def test_masks_with_prefix_are_matched(tmp_path):
    cases = find_case_directories(tmp_path, "a/mask_Liver.nii", "b/mask_Tumor.nii").cases
    assert [source.values for case in cases for source in case.labels] == [{"liver": ()}, {"tumor": ()}]


def test_sole_file_with_prefix_is_label_map(tmp_path):
    case, _ = find_case_directories(tmp_path, "a/seg_liver.nii", "b/seg_liver.nii").cases
    assert case.labels[0].values == {"liver": (1,), "tumor": (2,)}


def test_listed_label_takes_precedence_in_label_directory(tmp_path):
    create_nnunet_layout(tmp_path, training=[{"image": "imagesTr/a_0000.nii.gz", "label": "labelsTr/a_fixed.nii.gz"}])
    cases = find_dataset(create_empty_files(tmp_path, "labelsTr/a_fixed.nii.gz")).cases
    assert [source.path.name for case in cases for source in case.labels] == ["a_fixed.nii.gz", "b.nii.gz"]


@pytest.mark.parametrize(("names", "expected"), [(("liver", "tumor"), []), (("tumor", "liver"), ["b"])])
def test_default_segment_names_are_rejected_if_values_vary(tmp_path, names, expected):
    for case_name, (first, second) in {"a": names, "b": ("Segment_1", "Segment_2")}.items():
        write_slicer_segmentation(tmp_path / case_name / "x.seg.nrrd", [(1, 2)], [(first, 0, 1), (second, 0, 2)])
    assert [error.case for error in find_case_directories(tmp_path).errors] == expected


def test_images_named_after_their_series_are_one_channel(tmp_path):
    for index, case_name in enumerate("abc"):
        write_nifti(tmp_path / case_name / f"{index} Body 3.0.nii")
        write_nifti(tmp_path / case_name / "seg.nii", make_label_map(1))
    assert [list(case.images) for case in find_dataset(tmp_path).cases] == [["image"]] * 3
