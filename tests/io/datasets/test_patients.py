import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from autoseg.core.errors import InputError
from autoseg.io.datasets.discovery import find_dataset
from tests.io.samples import create_nnunet_layout, write_dataset_json, write_raster_image


def find_patient_ids(root, cases, **overrides):
    return [case.patient for case in find_dataset(create_nnunet_layout(root, cases, **overrides)).cases]


@pytest.mark.parametrize(
    ("pattern", "group_count", "group_size", "expected"),
    [
        ("patient{:03}_frame{:02}", 6, 2, 6),
        ("Image_{:02}{:c}", 6, 2, 6),
        ("Study2021_{:05}-{:03}", 6, 3, 6),
        ("sub-{:02}_slice{}", 3, 12, 3),
        ("site{}_{:03}", 3, 12, 36),
        ("hippocampus_{}{:02}", 3, 4, 12),
        ("pt_{}{:02}", 3, 4, 12),
        ("BraTS2021_{}{:02}", 1, 5, 5),
    ],
)
def test_numbered_prefix_with_small_groups_is_patient_id(tmp_path, pattern, group_count, group_size, expected):
    cases = [pattern.format(group, ord("A") + index) for group in range(group_count) for index in range(group_size)]
    dataset = find_dataset(create_nnunet_layout(tmp_path, cases))
    assert len({case.patient for case in dataset.cases}) == expected
    assert ("numbered prefix" in dataset.patient_source) == (expected < len(cases))


def test_single_repeated_prefix_is_detected(tmp_path):
    assert find_patient_ids(tmp_path, ["case1", "case10", "case1_followup"]) == ["case1", "case10", "case1"]


@pytest.mark.parametrize("rule", ["(ann)-", "ann", {"ann-l": "ann", "ann-r": "ann"}, {"ann": ["ann-l", "ann-r"]}])
def test_pattern_or_map_groups_cases(tmp_path, rule):
    assert find_patient_ids(tmp_path, ["ann-l", "ann-r", "bob"], patients=rule) == ["ann", "ann", "bob"]


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ("(", "not a valid regular expression"),
        ("zed", "matches no case"),
        ({"ann-1": "ann"}, "Did you mean 'ann-l'"),
        ({"p": ["bob"], "q": ["bob"]}, 'two "patients"'),
    ],
)
def test_invalid_patient_rule_is_rejected(tmp_path, rule, expected_message):
    with pytest.raises(InputError, match=expected_message):
        find_patient_ids(tmp_path, ["ann-l", "bob"], patients=rule)


@pytest.mark.parametrize(
    ("pattern", "patient_count"),
    [
        ("case{0:02}_slice{1:03}", 3),
        ("case{0:02}_{1:03}", 3),
        ("liver_{0}_z{1}", 3),
        ("slice{1}_liver{0}", 3),
        ("slice{1}_liver{0}", 8),
        ("{2}-Slice-{1}", 3),
        ("{0:03}_{1:03}", 8),
        ("sub-{2}_ses-{1}", 3),
    ],
)
def test_slices_stay_with_their_patient(tmp_path, pattern, patient_count):
    index_by_case = {
        pattern.format(index, slice_index, "abcdefgh"[index] * 3): index
        for index in range(patient_count)
        for slice_index in range(12)
    }
    cases = find_dataset(create_nnunet_layout(tmp_path, index_by_case)).cases
    assert len({case.patient for case in cases}) == patient_count
    assert len({(case.patient, index_by_case[case.name]) for case in cases}) == patient_count


def test_cases_outside_pattern_are_grouped_by_prefix(tmp_path):
    assert find_patient_ids(tmp_path, ["ann-l", "pt1_a", "pt1_b"], patients="ann") == ["ann", "pt1", "pt1"]


def make_scan(seed, slice_count):
    voxels = gaussian_filter(np.random.default_rng(seed).normal(size=(slice_count, 32, 32)), 1.5)
    return (255 * (voxels - voxels.min()) / np.ptp(voxels)).astype(np.uint8)


def write_numbered_images(root, images_by_prefix, **overrides):
    for prefix, images in images_by_prefix.items():
        for index, pixels in enumerate(images):
            write_raster_image(root / f"imagesTr/{prefix}_{index}_0000.png", Image.fromarray(pixels))
            write_raster_image(root / f"labelsTr/{prefix}_{index}.png", Image.fromarray(pixels // 128))
    return write_dataset_json(root, **overrides)


def test_consecutive_slices_with_named_prefix_are_one_patient(tmp_path):
    write_numbered_images(tmp_path, {"anna": make_scan(0, 13), "bob": make_scan(1, 13)})
    (tmp_path / "labelsTr/bob_12.png").unlink()
    dataset = find_dataset(tmp_path)
    assert [case.patient for case in dataset.cases] == ["anna"] * 13 + ["bob"] * 12
    assert [case.patient for case in dataset.unlabeled] == ["bob"]
    assert dataset.patient_source == "the prefix of consecutive slices (anna_0 is anna)"


@pytest.mark.parametrize("images_per_patient", [1, 2])
def test_unrelated_images_with_class_prefix_are_not_one_patient(tmp_path, images_per_patient):
    images = [pixels for seed in range(90 // images_per_patient) for pixels in make_scan(seed, images_per_patient)]
    write_numbered_images(tmp_path, {"benign": images[:46], "malignant": images[46:]})
    assert len({case.patient for case in find_dataset(tmp_path).cases}) == 90


def test_patients_pattern_overrides_consecutive_slices(tmp_path):
    write_numbered_images(tmp_path, {"anna": make_scan(0, 12), "bob": make_scan(1, 12)}, patients=".*")
    assert len({case.patient for case in find_dataset(tmp_path).cases}) == 24


@pytest.mark.parametrize(
    ("prefix_count", "group_size", "has_shared_sequence", "expected"),
    [(6, 2, False, 6), (6, 2, True, 12), (2, 4, False, 8), (6, 12, False, 72), (1, 6, False, 6)],
)
def test_many_small_groups_with_named_prefix_are_patients(
    tmp_path, prefix_count, group_size, has_shared_sequence, expected
):
    cases = [
        f"{prefix}_{index + (group * group_size if has_shared_sequence else 0):03}"
        for group, prefix in enumerate(["anna", "bob", "carl", "dora", "emil", "fay"][:prefix_count])
        for index in range(group_size)
    ]
    assert len(set(find_patient_ids(tmp_path, cases))) == expected
