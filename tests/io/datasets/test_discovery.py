import json
import unicodedata

import numpy as np
import pytest

from autoseg.core.errors import InputError
from autoseg.core.files import encode_file_name
from autoseg.io.datasets.discovery import find_dataset
from autoseg.io.images import check_alignment, read_channels
from autoseg.io.labels import read_labels
from tests.io.samples import (
    SHAPE,
    create_empty_files,
    create_nnunet_layout,
    make_intensities,
    make_label_map,
    write_dataset_json,
    write_nifti,
    write_raster_image,
    write_slicer_segmentation,
)

CT_PET_NAMES = {"0": "CT", "1": "PET"}
DECATHLON_LABELS = {"0": "background", "1": "liver", "2": "tumor"}


def count_voxels(case):
    return {name: mask.voxel_count for segmentation in read_labels(case) for name, mask in segmentation.masks.items()}


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (["imagesTr/#_0000", "imagesTr/#_0001"], ["labelsTr/#"]),
        (["imagesTr/#"], ["labelsTr/#"]),
        (["images/#__ct", "images/#__PET"], ["masks/#_mask"]),
        (["images/#/CT", "images/#/PET"], ["labels/#/liver", "labels/#/Tumor"]),
        (["#/CT", "#/PET"], ["#/liver", "#/tumor"]),
        (["#/#_CT", "#/#_PET"], ["#/#_seg"]),
        (["#/CT_image", "#/PET_image"], ["#/segmentations/liver", "#/tumor_mask"]),
    ],
)
@pytest.mark.parametrize(
    "overrides",
    [{"channel_names": CT_PET_NAMES}, {"channel_names": None, "modality": CT_PET_NAMES, "labels": DECATHLON_LABELS}],
)
def test_all_layouts_yield_same_cases(tmp_path, images, labels, overrides):
    voxels, names = make_intensities((*SHAPE, 2)), ["Zoë v1.2", "case_0001"]
    for name in names:
        for index, path in enumerate(images):
            write_nifti(tmp_path / f"{path.replace('#', name)}.nii.gz", voxels[..., index] if images[1:] else voxels)
        for index, path in enumerate(labels):
            label_map = make_label_map(*[1] * (index + 1)) if labels[1:] else make_label_map(1, 2, 2)
            write_nifti(tmp_path / f"{path.replace('#', name)}.nii.gz", label_map)
    dataset = find_dataset(write_dataset_json(tmp_path, **overrides))
    assert [case.name for case in dataset.cases] == names
    assert not dataset.errors
    assert not dataset.inferred_metadata
    for case in dataset.cases:
        channels = read_channels(case.images)
        assert list(channels) == ["CT", "PET"]
        assert np.array_equal(channels["PET"].array.T, voxels[..., 1])
        assert count_voxels(case) == {"liver": 7, "tumor": 14}


def test_training_list_pairs_differently_named_files(tmp_path):
    create_empty_files(tmp_path, "imagesTr/img1.nii.gz", "labelsTr/label1.nii.gz")
    training = [{"image": "./imagesTr/img1.nii.gz", "label": "./labelsTr/label1.nii.gz"}]
    (case,) = find_dataset(write_dataset_json(tmp_path, training=training)).cases
    assert (case.name, case.labels[0].path.name) == ("img1", "label1.nii.gz")


def test_system_files_and_name_encoding_are_ignored(tmp_path, caplog):
    system_files = (".DS_Store", "._a_0000.nii.gz", "Thumbs.db", "__MACOSX/a.nii.gz", "notes.txt")
    create_empty_files(
        create_nnunet_layout(tmp_path),
        *(f"{directory}/{name}" for directory in ("imagesTr", "labelsTr") for name in system_files),
    )
    create_empty_files(tmp_path, unicodedata.normalize("NFD", "imagesTr/é_0000.NII.GZ"), "labelsTr/é.Nrrd")
    dataset = find_dataset(tmp_path)
    assert [case.name for case in dataset.cases] == ["a", "b", "é"]
    assert not dataset.errors
    assert not caplog.text


def test_errors_are_collected_for_all_cases(tmp_path):
    create_nnunet_layout(tmp_path, "abcdefg", channel_names=CT_PET_NAMES)
    create_empty_files(tmp_path, *(f"imagesTr/{case}_0001.nii.gz" for case in "acdef"))
    write_nifti(tmp_path / "imagesTr/b_0000.nii.gz")
    write_nifti(tmp_path / "imagesTr/g_0000.nii.gz", make_intensities((*SHAPE, 3)))
    (tmp_path / "labelsTr/c.nii.gz").rename(tmp_path / "labelsTr/h.nii.gz")
    create_empty_files(tmp_path, "imagesTr/d_0000.nii", "labelsTr/e.nii", "imagesTr/f_0002.nii.gz")
    dataset = find_dataset(tmp_path)
    assert [case.name for case in dataset.cases] == ["a"]
    expected_messages = (
        "channel PET",
        "Keep only one",
        "Keep only one",
        "channel 2",
        "3 channels",
        "no image",
    )
    for case, expected_message, error in zip("bdefgh", expected_messages, dataset.errors, strict=True):
        assert error.case == case
        assert expected_message in error.message
        assert str(tmp_path) in error.message


def test_case_directory_without_image_is_error_and_without_labels_is_unlabeled(tmp_path):
    create_empty_files(
        write_dataset_json(tmp_path), "a/CT.nii", "a/liver.nii", "b/liver.nii", "c/CT.nii", "notes/read.me"
    )
    dataset = find_dataset(tmp_path)
    (image_error,) = dataset.errors
    assert image_error.case == "b"
    assert image_error.message.startswith("the case has labels, but no image")
    assert [case.name for case in dataset.unlabeled] == ["c"]


def test_undeclared_mask_is_not_used_as_label_map(tmp_path):
    create_empty_files(write_dataset_json(tmp_path), "a/CT.nii", "a/liver.nii", "b/CT.nii", "b/spleen.nii")
    (error,) = find_dataset(tmp_path).errors
    assert error.case == "b"
    assert "spleen.nii is not used" in error.message


def test_optional_channel_may_be_absent(tmp_path):
    create_empty_files(
        create_nnunet_layout(tmp_path, channel_names=CT_PET_NAMES, optional_channels=["PET"]), "imagesTr/a_0001.nii.gz"
    )
    write_nifti(tmp_path / "imagesTr/b_0000.nii.gz")
    assert [list(case.images) for case in find_dataset(tmp_path).cases] == [["CT", "PET"], ["CT"]]


def test_structure_without_mask_is_negative_unless_unannotated(tmp_path):
    special_name = "PTV 50/60 <b> %20"
    for case in "ab":
        create_empty_files(tmp_path, f"imagesTr/{case}_0000.nii.gz")
        write_nifti(tmp_path / "labelsTr" / case / f"{encode_file_name(special_name)}.nii.gz", make_label_map(1))
    case_a, case_b = find_dataset(
        write_dataset_json(tmp_path, labels={special_name: 1, "cord": 2}, unannotated={"b": ["cord"]})
    ).cases
    assert (count_voxels(case_a), count_voxels(case_b)) == ({special_name: 7, "cord": 0}, {special_name: 7})


def test_extra_labels_may_overlap_and_are_required_unless_unannotated(tmp_path):
    create_nnunet_layout(tmp_path, "abc", extra_labels={"targetsTr": {"PTV": 1}}, unannotated={"b": ["PTV"]})
    write_nifti(tmp_path / "labelsTr/a.nii.gz", make_label_map(1, 2))
    write_nifti(tmp_path / "targetsTr/a.nii.gz", make_label_map(1, 1))
    dataset = find_dataset(tmp_path)
    assert [(structure.name, structure.value) for structure in dataset.structures] == [
        ("liver", 1),
        ("tumor", 2),
        ("PTV", 1),
    ]
    assert count_voxels(dataset.cases[0]) == {"liver": 7, "tumor": 7, "PTV": 14}
    (error,) = dataset.errors
    assert error.case == "c"
    assert error.message.startswith("targetsTr has no label map")


def test_splits_are_read_and_validated(tmp_path):
    path = create_nnunet_layout(tmp_path) / "splits_final.json"
    path.write_text(json.dumps([{"train": ["a"], "val": ["b"]}]))
    assert find_dataset(tmp_path).splits == ({"train": ("a",), "val": ("b",)},)
    for invalid_splits in ([], {"train": ["a"]}, [{"train": ["a"]}], [{"train": "a", "val": "b"}], [["a"]]):
        path.write_text(json.dumps(invalid_splits))
        with pytest.raises(InputError, match=r"splits_final\.json must be a list of folds"):
            find_dataset(tmp_path)


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [((), "cannot be listed"), (("a/1.dcm",), "autoseg import"), (("images/a.png",), "no label directory")],
)
def test_invalid_dataset_directory_is_rejected(tmp_path, files, expected_message):
    with pytest.raises(InputError, match=expected_message):
        find_dataset(create_empty_files(tmp_path / "data", *files))


def infer_dataset(tmp_path):
    """Return the dataset in `data`. Assert that no file is added, and that the inferred metadata reproduces it."""
    root = tmp_path / "data"
    before = sorted(root.rglob("*"))
    dataset = find_dataset(root)
    (tmp_path / "saved.json").write_text(json.dumps(dataset.inferred_metadata))
    assert find_dataset(root, tmp_path / "saved.json") == dataset
    assert sorted(root.rglob("*")) == before
    assert not dataset.errors
    return dataset


@pytest.mark.parametrize(
    ("images", "label", "channels"),
    [
        (["images/#"], "labels/#", ["image"]),
        (["images/#_0000", "images/#_0001"], "labels/#", ["channel_0", "channel_1"]),
        (["images/#_ADC", "images/#_MR_T1", "images/#_ct"], "labels/#_seg", ["ct", "ADC", "MR_T1"]),
        (["#/imaging"], "#/segmentation", ["imaging"]),
        (["#/#"], "#/#_gt", ["image"]),
        (["#/#-t1", "#/#-t1ce"], "#/organs", ["t1", "t1ce"]),
    ],
)
def test_channels_and_label_values_are_inferred(tmp_path, images, label, channels):
    for case, values in (("x_0001", (1, 2)), ("x_0002", (9,))):
        for path in images:
            write_nifti(tmp_path / "data" / f"{path.replace('#', case)}.nii.gz")
        write_nifti(tmp_path / "data" / f"{label.replace('#', case)}.nii.gz", make_label_map(*values))
    dataset = infer_dataset(tmp_path)
    assert [channel.name for channel in dataset.channels] == channels
    assert count_voxels(dataset.cases[1]) == {"label_1": 0, "label_2": 0, "label_9": 7}


def test_masks_are_distinguished_from_channels_and_missing_masks_are_unannotated(tmp_path):
    for name in ("a/CT", "a/PET", "b/CT", "b/PET"):
        write_nifti(tmp_path / "data" / f"{name}.nii.gz")
    for name, values in (("a/GTV", ()), ("b/GTV", (255,)), ("a/Cord", (1,))):
        write_nifti(tmp_path / "data" / f"{name}.nii.gz", make_label_map(*values))
    dataset = infer_dataset(tmp_path)
    assert dataset.inferred_metadata["unannotated"] == {"b": ["Cord"]}
    assert [count_voxels(case) for case in dataset.cases] == [{"Cord": 7, "GTV": 0}, {"GTV": 7}]


def test_rgb_channels_are_inferred_from_mixed_raster_images(tmp_path):
    for case, shape in (("eye_L", (6, 8)), ("eye_R", (6, 8, 3))):
        write_raster_image(tmp_path / f"data/images/{case}.jpg", make_intensities(shape, np.uint8))
        write_raster_image(tmp_path / f"data/labels/{case}.png", np.eye(6, 8, dtype=bool))
    for case in infer_dataset(tmp_path).cases:
        assert list(read_channels(case.images)) == ["R", "G", "B"]
        assert count_voxels(case) == {"label_255": 6}


def test_metadata_path_overrides_inferred_names(tmp_path):
    write_nifti(tmp_path / "data/a/imaging.nii.gz")
    write_nifti(tmp_path / "data/a/segmentation.nii.gz", make_label_map(1, 2))
    (case,) = find_dataset(tmp_path / "data", write_dataset_json(tmp_path) / "dataset.json").cases
    assert list(case.images) == ["CT"]
    assert count_voxels(case) == {"liver": 7, "tumor": 7}


@pytest.mark.parametrize(("image", "label"), [("images/#", "labels/#"), ("#/#", "#/#"), ("#/CT", "#/Segmentation")])
def test_structures_are_inferred_from_segment_names(tmp_path, image, label):
    segments_by_case = {"a": [("Tumor", 0, 1), ("Liver", 0, 2)], "b": [("liver", 0, 1), ("Tumor", 0, 2)]}
    for case, segments in (segments_by_case | {"c": [("Liver", 0, 1), ("Liver", 0, 2)]}).items():
        write_nifti(tmp_path / "data" / f"{image.replace('#', case)}.nii")
        write_slicer_segmentation(tmp_path / "data" / f"{label.replace('#', case)}.seg.nrrd", [(1, 2, 2)], segments)
    expected = [{"Liver": 14, "Tumor": 7}, {"Liver": 7, "Tumor": 14}, {"Liver": 21}]
    assert [count_voxels(case) for case in infer_dataset(tmp_path).cases] == expected


def test_several_slicer_files_and_synonyms_are_matched(tmp_path):
    create_empty_files(write_dataset_json(tmp_path, labels={"Parotid_L": 1, "GTV": 2}), "a/CT.nii", "b/CT.nii")
    write_slicer_segmentation(tmp_path / "a/organs.seg.nrrd", [(1, 1)], [("parotid left", 0, 1)])
    write_slicer_segmentation(tmp_path / "a/targets.seg.nrrd", [(1,)], [("GTV", 0, 1)])
    write_nifti(tmp_path / "b/Lt Parotid.nii", make_label_map(1))
    expected = [{"Parotid_L": 14, "GTV": 7}, {"Parotid_L": 7, "GTV": 0}]
    assert [count_voxels(case) for case in find_dataset(tmp_path).cases] == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [([(1,), (1, 2)], ["label_1", "label_2"]), ([(1,), (255,)], ["liver"]), ([(0.5,), (1,)], ["liver"])],
)
def test_mask_or_label_map_is_inferred_from_all_cases(tmp_path, values, expected):
    for case, case_values in zip("ab", values, strict=True):
        write_nifti(tmp_path / f"data/{case}/CT.nii")
        write_nifti(tmp_path / f"data/{case}/liver.nii", make_label_map(*case_values, dtype=np.float32))
    assert [structure.name for structure in infer_dataset(tmp_path).structures] == expected


def test_label_map_named_after_one_structure_is_rejected(tmp_path):
    write_nifti(create_empty_files(write_dataset_json(tmp_path), "a/CT.nii") / "a/liver.nii", make_label_map(1, 2))
    with pytest.raises(InputError, match="assigns 2 to another structure"):
        count_voxels(find_dataset(tmp_path).cases[0])


def test_mask_with_several_values_is_not_merged_without_metadata(tmp_path):
    write_nifti(tmp_path / "images/a.nii")
    write_nifti(tmp_path / "labels/a/liver.nii", make_label_map(1, 2))
    with pytest.raises(InputError, match=r"liver\.nii is named like the mask of one structure"):
        find_dataset(tmp_path)


@pytest.mark.parametrize(("image", "label"), [("images/#", "labels/#"), ("#/CT", "#/GTV")])
def test_unlabeled_cases_change_nothing_else(tmp_path, image, label):
    for case in ("pt1_1", "pt2_1"):
        write_nifti(tmp_path / "data" / f"{image.replace('#', case)}.nii")
        write_nifti(tmp_path / "data" / f"{label.replace('#', case)}.nii", make_label_map(1))
    expected = infer_dataset(tmp_path)
    for case in ("pt1_2", "pt3_1"):
        write_nifti(tmp_path / "data" / f"{image.replace('#', case)}.nii")
    dataset = infer_dataset(tmp_path)
    assert [(case.name, case.patient) for case in dataset.unlabeled] == [("pt1_2", "pt1_1"), ("pt3_1", "pt3")]
    assert dataset.replace(unlabeled=()) == expected


@pytest.mark.parametrize("name", ["tumour.nii", "tumor.npy", "tumor.raw", "tumor_old.nii", "x/y/tumor.nii", "rs.dcm"])
def test_unused_file_never_leaves_a_negative(tmp_path, name):
    create_empty_files(tmp_path, "a/tumor.nii", "a/tumor_old.nii", f"b/{name}")
    create_empty_files(tmp_path, *(f"{case}/{stem}.nii" for case in "abc" for stem in ("CT", "liver", "Body")))
    dataset = find_dataset(write_dataset_json(tmp_path))
    assert [case.negatives for case in dataset.cases] == [(), ("tumor",)]
    assert [(error.case, name in error.message) for error in dataset.errors] == [("b", True)]
    assert not find_dataset(write_dataset_json(tmp_path, ignored_files=[f"b/{name}"])).errors


def test_unused_files_outside_cases_are_reported(tmp_path):
    names = ("imagesTr/c_0000.npy", "imagesTr/d_0000.nii", "labelsTr/d.mgz", "imagesTs/e_0000.nii", "docs/a.txt")
    dataset = find_dataset(create_empty_files(create_nnunet_layout(tmp_path), *names))
    assert [(error.case, error.code) for error in dataset.errors] == [
        ("imagesTr/c_0000.npy", "unsupported_format"),
        ("d", "unsupported_format"),
    ]
    assert not dataset.unlabeled
    assert [directory.name for directory in dataset.unused_directories] == ["imagesTs"]


@pytest.mark.parametrize(
    ("image_directory", "listed_image", "label_directory"),
    [
        ("imagesTr", "a_0000", "labelsTr"),
        ("imagesTr", "a", "labelsTr"),
        ("imagesTr", "a", "reviewed"),
        ("scans", "a_0000", "contours"),
    ],
)
def test_training_list_selects_files(tmp_path, image_directory, listed_image, label_directory):
    image_names = [f"{image_directory}/a_000{index}.nii" for index in (0, 1)]
    create_empty_files(tmp_path, *image_names, "labelsTr/a.nii", f"{label_directory}/a.nii")
    training = [{"image": f"./{image_directory}/{listed_image}.nii", "label": f"./{label_directory}/a.nii"}]
    (case,) = find_dataset(write_dataset_json(tmp_path, channel_names=CT_PET_NAMES, training=training)).cases
    assert case.name == "a"
    assert [source.path for source in case.images.values()] == [tmp_path / name for name in image_names]
    assert case.labels[0].path == tmp_path / label_directory / "a.nii"


def test_dataset_key_selects_files(tmp_path):
    create_empty_files(tmp_path, "x/y/2.nii", "x/y/1.nii", "other/3.nii")
    cases = {"a": {"images": ["x/y/2.nii", "x/y/1.nii"], "label": str(tmp_path / "other/3.nii")}}
    (case,) = find_dataset(write_dataset_json(tmp_path, channel_names=CT_PET_NAMES, dataset=cases)).cases
    assert [source.path.name for source in (*case.images.values(), *case.labels)] == ["2.nii", "1.nii", "3.nii"]


def test_pairing_applies_to_labels_and_other_channels(tmp_path):
    create_nnunet_layout(tmp_path, "a", channel_names=CT_PET_NAMES, pairing="index")
    (case,) = find_dataset(create_empty_files(tmp_path, "imagesTr/a_0001.nii")).cases
    assert [source.pairing for source in (*case.images.values(), *case.labels)] == [None, "index", "index"]


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "case_count", "patient_count"),
    [
        ("Task01_HNC", 80, 80),
        ("Task04_Hippocampus", 260, 260),
        ("Dataset027_ACDC", 200, 100),
        ("Dataset101_Sarcoma", 41, 41),
        ("Dataset102_Retina", 28, 14),
        ("Dataset103_ISLES22", 250, 250),
    ],
)
def test_public_datasets_load_unmodified(real_data, name, case_count, patient_count):
    dataset = find_dataset(real_data / name)
    assert (len(dataset.cases), len({case.patient for case in dataset.cases})) == (case_count, patient_count)
    case = dataset.cases[7]
    channels = read_channels(case.images)
    for channel, volume in channels.items():
        check_alignment(read_labels(case)[0].geometry, volume.geometry, case.images[channel].path)
    assert any(count_voxels(case).values())
    assert not dataset.errors
