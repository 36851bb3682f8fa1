import pytest

from autoseg.core.dataset import Channel
from autoseg.io.datasets.channels import find_cases
from autoseg.io.datasets.discovery import find_dataset
from tests.io.samples import (
    SHAPE,
    create_empty_files,
    make_intensities,
    make_label_map,
    write_dataset_json,
    write_nifti,
)

SESSIONS = ["sub-ann_ses-1", "sub-ann_ses-2", "sub-bob_ses-1"]


def write_bids_dataset(root, mask_suffix, values=(1,), image_directory="."):
    """The last session has no mask."""
    for session in [*SESSIONS, "sub-cy_ses-1"]:
        directory = session.replace("_", "/")
        for name in ("FLAIR", "acq-fast_T1w"):
            write_nifti(root / image_directory / directory / f"anat/{session}_{name}.nii.gz")
        write_nifti(
            root / image_directory / directory / f"func/{session}_run-1_bold.nii", make_intensities((*SHAPE, 2))
        )
        if session in SESSIONS:
            mask_directory = root / "derivatives/manual" / directory / "anat"
            write_nifti(mask_directory / f"{session}_{mask_suffix}.nii.gz", make_label_map(*values))
            write_nifti(mask_directory / f"{session}_space-MNI_desc-brain_mask.nii.gz", make_label_map(1))
    return root


@pytest.mark.parametrize(
    ("mask_suffix", "image_directory", "expected_name"),
    [
        ("label-lesion_mask", ".", "lesion"),
        ("space-T1w_desc-tumor_mask", ".", "tumor"),
        ("FLAIR_lesion-manual", ".", "lesion"),
        ("FLAIR_seg", ".", "label_1"),
        ("msk", "rawdata", "label_1"),
    ],
)
def test_sessions_are_cases_and_subjects_are_patients(tmp_path, caplog, mask_suffix, image_directory, expected_name):
    dataset = find_dataset(write_bids_dataset(tmp_path, mask_suffix, image_directory=image_directory))
    assert not dataset.errors
    assert [channel.name for channel in dataset.channels] == ["FLAIR", "T1w"]
    assert [structure.name for structure in dataset.structures] == [expected_name]
    assert [case.name for case in dataset.cases] == SESSIONS
    assert [case.patient for case in dataset.cases] == ["sub-ann", "sub-ann", "sub-bob"]
    assert [case.name for case in dataset.unlabeled] == ["sub-cy_ses-1"]
    assert "sub-ann_ses-1_run-1_bold.nii" in caplog.text
    assert "space-MNI" in caplog.text


def test_label_map_is_named_by_dseg_tsv(tmp_path):
    write_bids_dataset(tmp_path, "desc-organs_dseg", (1, 4))
    (tmp_path / "derivatives/manual/dseg.tsv").write_text("index\tname\n1\tCord\n4\tGray matter\n")
    dataset = find_dataset(tmp_path)
    assert dataset.cases[0].labels[0].values == {"Cord": (1,), "Gray matter": (4,)}


def test_dataset_json_selects_channels_and_rater(tmp_path):
    write_bids_dataset(write_bids_dataset(tmp_path, "label-lesion_desc-a_mask"), "label-lesion_desc-b_mask")
    metadata = {"channel_names": ["T1"], "labels": {"lesion": 1}}
    assert "Keep only one" in find_dataset(write_dataset_json(tmp_path, **metadata)).errors[0].message
    case = find_dataset(write_dataset_json(tmp_path, **metadata, ignored_files=["*desc-a_*"])).cases[0]
    assert case.reference_path.name == "sub-ann_ses-1_acq-fast_T1w.nii.gz"
    assert case.labels[0].path.name == "sub-ann_ses-1_label-lesion_desc-b_mask.nii.gz"


def test_each_run_is_a_prediction_input(tmp_path):
    names = ("1/anat/sub-1_run-1_T1w", "1/anat/sub-1_run-2_T1w", "2/anat/sub-2_T1w", "3/anat/sub-3_T2w")
    cases, errors = find_cases(
        create_empty_files(tmp_path, *(f"sub-{name}.nii" for name in names)), [Channel(name="T1w")]
    )
    assert [case.name for case in cases] == ["sub-1_run-1", "sub-1_run-2", "sub-2"]
    assert [error.case for error in errors] == ["sub-3"]
