import codecs
import json

import pytest

from autoseg.core.errors import InputError
from autoseg.io.datasets.discovery import find_dataset
from tests.io.samples import create_empty_files, create_nnunet_layout, write_dataset_json


def test_json_encoding_and_unused_keys_are_ignored(tmp_path):
    expected = find_dataset(create_nnunet_layout(tmp_path))
    content = {
        "labels": {"tumor": "2", "liver": 1.0, "background": 0},
        "numTraining": 99,
        "numPatients": 3,
        "file_ending": ".png",
        "relase": "1.0",
        "test": ["./imagesTs/absent.nii.gz"],
        "channel_names": {"0": "CT"},
    }
    (tmp_path / "dataset.json").write_bytes(codecs.BOM_UTF8 + json.dumps(content).encode())
    assert find_dataset(tmp_path) == expected


def test_malformed_json_error_includes_line_number(tmp_path):
    (create_nnunet_layout(tmp_path) / "dataset.json").write_text('{\n"labels": {"a": 1}\n"channel_names": {}}')
    with pytest.raises(InputError, match=r"dataset\.json is not valid JSON.* line 3"):
        find_dataset(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"patient": "x"}, '"patient". Write "patients"'),
        ({"unanotated": {}}, 'Write "unannotated"'),
        ({"Optional-Channels": []}, 'Write "optional_channels"'),
        ({"extra_label": {}}, 'Write "extra_labels"'),
        ({"labels": None}, "labels: Field required"),
        ({"labels": {"background": 0}}, "0 structures"),
        ({"labels": {f"s{i}": i for i in range(1, 1002)}}, "at most 1000"),
        ({"labels": {"liver": 1, "Liver": 2}}, "'liver' more than once"),
        ({"labels": {"1": "liver", "2": "liver"}}, "'liver' more than once"),
        ({"labels": {"liver": 1, "spleen": 1}}, "value 1 more than once"),
        ({"labels": {"liver": 1.5}}, "labels.liver"),
        ({"labels": {"background": 1, "liver": 0}}, "Use 0 for the background"),
        ({"labels": {"liver": 1, "ignore": 1}}, '"ignore" needs'),
        ({"labels": {"whole": [1, 2], "core": 2}}, "regions_class_order"),
        ({"labels": {"whole": [1, 2], "core": [1]}, "regions_class_order": [1, 2]}, "would be predicted as"),
        ({"labels": {"a": [1, 2], "b": [2, 3]}, "regions_class_order": [1, 3]}, "would be predicted as"),
        ({"pairing": "voxel"}, "pairing: Input should be 'index' or 'world'"),
        ({"dataset": {"a": {"images": []}}}, "has the entry"),
        ({"extra_labels": {"more": {"LIVER": 1}}}, "'liver' more than once"),
        ({"channel_names": {"1": "CT"}}, "Use 0, 1, 2"),
        ({"channel_names": [f"c{i}" for i in range(65)]}, "at most 64"),
        ({"optional_channels": ["CT"]}, "first channel"),
        ({"optional_channels": ["PET"]}, "'PET' under \"optional_channels\""),
        ({"unannotated": {"a": ["livre"]}}, "Did you mean 'liver'"),
        ({"unannotated": {"c": ["liver"]}}, "'c' under \"unannotated\""),
    ],
)
def test_invalid_entry_is_named_in_error(tmp_path, overrides, expected_message):
    with pytest.raises(InputError, match=rf"dataset\.json.*{expected_message}"):
        find_dataset(create_nnunet_layout(tmp_path, **overrides))


@pytest.mark.parametrize("order", [list, sorted])
def test_regions_follow_class_order_regardless_of_key_order(tmp_path, order):
    labels = {"background": 0, "whole": [1, 2, 3], "masses": [2, 3], "tumor": 2, "Ignore": 4}
    dataset = find_dataset(
        create_nnunet_layout(tmp_path, labels=dict(order(labels.items())), regions_class_order=[1, 3, 2])
    )
    expected = [("whole", 1, (1, 2, 3)), ("masses", 3, (2, 3)), ("tumor", 2, (2,))]
    assert [(structure.name, structure.value, structure.region) for structure in dataset.structures] == expected
    (source,) = dataset.cases[0].labels
    assert source.ignore == 4
    assert source.values == {name: region for name, _, region in expected}


def test_duplicate_channel_names_get_index_suffix(tmp_path):
    create_empty_files(
        create_nnunet_layout(tmp_path, ["a"], channel_names={"1": "CT", "0": "CT"}), "imagesTr/a_0001.nii.gz"
    )
    assert list(find_dataset(tmp_path).cases[0].images) == ["CT", "CT_1"]


def test_metadata_path_overrides_dataset_json(tmp_path):
    metadata_path = write_dataset_json(tmp_path / "work", labels={"kidney": 7}) / "dataset.json"
    assert [
        structure.name for structure in find_dataset(create_nnunet_layout(tmp_path / "data"), metadata_path).structures
    ] == ["kidney"]
