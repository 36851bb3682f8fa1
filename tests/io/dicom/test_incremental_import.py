"""Importing into a dataset that has cases already."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from autoseg.api.import_dicom import import_dicom
from autoseg.core.geometry import Volume
from autoseg.io.datasets.discovery import find_dataset
from autoseg.io.images import read_volume, write_image
from tests.io.dicom.builders import SyntheticSeries
from tests.io.dicom.helpers import (
    FIRST_CASE,
    SECOND_CASE,
    edit_aliases,
    read_files,
    read_voxel_counts,
    write_contoured_series,
)

GTV_PATH = Path("data/labelsTr", FIRST_CASE, "GTV.nii.gz")
DATASET, TREE = Path("data"), Path("tree")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def series(change_directory):
    """An imported patient with GTV and Liver."""
    series = write_contoured_series(TREE, "P1", "GTV", "Liver")
    import_dicom(TREE, DATASET)
    return series


def shift_mask(path):
    """Edit the mask without changing its voxel count, and return the file's bytes."""
    volume = read_volume(path)
    write_image(path, Volume(np.roll(volume.array, 1, axis=1), volume.geometry))
    return path.read_bytes()


def rename_structures(**names):
    path = Path("data.aliases.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | names))


def read_metadata():
    return json.loads((DATASET / "dataset.json").read_text())


def convert_to_version_1():
    path = DATASET / ".import.json"
    state = {key: json.loads(path.read_text())[key] for key in ("format", "version", "made_from", "voxels")}
    state["made_from"] = {name: value for name, value in state["made_from"].items() if name.startswith("imagesTr")}
    path.write_text(json.dumps(state))
    key = json.loads(Path("data.key.json").read_text())
    Path("data.key.json").write_text(json.dumps({name: key[name] for name in ("format", "version", "patients")}))


@pytest.mark.parametrize("is_version_1", [False, True])
def test_second_export_adds_cases_channels_and_structures(series, is_version_1):
    if is_version_1:
        convert_to_version_1()
    previous_files = read_files(DATASET / "labelsTr") | read_files(DATASET / "imagesTr")
    write_contoured_series(Path("second"), "P0", "Bladder", "GTV", frame="1.2.4")
    SyntheticSeries("PT", "P0", "1.2.4").write(Path("second"))
    assert not import_dicom("second", DATASET).failures
    assert previous_files.items() < (read_files(DATASET / "labelsTr") | read_files(DATASET / "imagesTr")).items()
    assert read_metadata() == {
        "channel_names": {"0": "CT", "1": "PET"},
        "optional_channels": ["PET"],
        "labels": {"background": 0, "GTV": 1, "Liver": 2, "Bladder": 3},
        "patients": {FIRST_CASE: "patient001", SECOND_CASE: "patient002"},
        "unannotated": {FIRST_CASE: ["Bladder"], SECOND_CASE: ["Liver"]},
    }


def test_user_files_and_metadata_edits_are_kept(series):
    shutil.copy(DATASET / f"imagesTr/{FIRST_CASE}_0000.nii.gz", DATASET / "imagesTr/manual_0000.nii.gz")
    shutil.copytree(GTV_PATH.parent, DATASET / "labelsTr/manual")
    shutil.copy(GTV_PATH, GTV_PATH.with_name("Heart.nii.gz"))
    edited = read_metadata() | {"name": "Mine", "channel_names": {"0": "planning CT"}}
    edited |= {"labels": edited["labels"] | {"Heart": 7}, "unannotated": {FIRST_CASE: ["Liver"], "manual": ["Heart"]}}
    (DATASET / "dataset.json").write_text(json.dumps(edited))
    write_contoured_series(TREE / "b", "P2", "Bladder", frame="1.2.4")
    import_dicom(TREE, DATASET)
    metadata = read_metadata()
    assert (metadata["name"], metadata["channel_names"]) == ("Mine", {"0": "planning CT"})
    assert metadata["labels"] == edited["labels"] | {"Bladder": 8}
    assert {case.name: set(case.unannotated) for case in find_dataset(DATASET).cases} == {
        "manual": {"Heart", "Bladder"},
        FIRST_CASE: {"Liver", "Bladder"},
        SECOND_CASE: {"GTV", "Liver", "Heart"},
    }


@pytest.mark.parametrize("is_version_1", [False, True])
def test_edited_mask_survives_alias_change_until_overwrite(series, is_version_1):
    original_voxels = read_volume(GTV_PATH).array
    if is_version_1:
        convert_to_version_1()
    edited_bytes = shift_mask(GTV_PATH)
    os.utime(GTV_PATH, (0, GTV_PATH.stat().st_mtime + 1))
    rename_structures(Liver="Spleen")
    assert not import_dicom(TREE, DATASET).failures
    assert GTV_PATH.read_bytes() == edited_bytes
    assert read_voxel_counts(DATASET) == {FIRST_CASE: {"GTV": 24, "Spleen": 24}}
    import_dicom(TREE, DATASET, overwrite=True)
    np.testing.assert_array_equal(read_volume(GTV_PATH).array, original_voxels)


@pytest.mark.parametrize("change", ["contours", "alias"])
def test_change_to_edited_mask_fails_case_and_modifies_nothing(series, change):
    shift_mask(GTV_PATH)
    previous_files = read_files(DATASET / "labelsTr")
    if change == "alias":
        edit_aliases(import_dicom(TREE, DATASET), {"GTV": "GTVp"})
    else:
        series.write_rtstruct(TREE / "rs", {"GTV": [series.make_rectangle(2)]})
    (failure,) = import_dicom(TREE, DATASET).failures
    assert "GTV.nii.gz, edited or added" in failure
    assert read_files(DATASET / "labelsTr") == previous_files
    assert not import_dicom(TREE, DATASET, overwrite=True).failures


def test_later_export_of_same_scan_follows_approval(series):
    def import_structure_set(name, slice_count, **values):
        contours = [series.make_rectangle(index) for index in range(slice_count)]
        series.write_rtstruct(TREE / "rs", {name: contours}, **values)
        import_dicom(TREE, DATASET)
        return read_voxel_counts(DATASET)[FIRST_CASE]

    assert import_structure_set("Heart", 1) == {"GTV": 24, "Liver": 24, "Heart": 24}
    assert import_structure_set("GTV", 2, ApprovalStatus="APPROVED", SOPInstanceUID="1.7") == {"GTV": 48, "Heart": 24}
    assert import_structure_set("GTV", 3, ApprovalStatus="UNAPPROVED") == {"GTV": 48, "Heart": 24}
    assert import_structure_set("GTV", 2, ApprovalStatus="REJECTED", SOPInstanceUID="1.7") == {"Heart": 24}


def test_failed_case_keeps_previous_files(series):
    series.files[0].write_bytes(series.files[0].read_bytes()[:-20])
    assert import_dicom(TREE, DATASET).failures
    assert read_voxel_counts(DATASET) == {FIRST_CASE: {"GTV": 24, "Liver": 24}}


def test_empty_organ_is_unannotated_and_empty_target_is_negative(series):
    write_contoured_series(TREE / "b", "P2", empty=["GTV", "Liver"], frame="1.2.4")
    import_dicom(TREE, DATASET)
    assert read_voxel_counts(DATASET)[SECOND_CASE] == {"GTV": 0}
    assert read_metadata()["unannotated"] == {SECOND_CASE: ["Liver"]}


def test_empty_organ_of_version_1_becomes_unannotated(series):
    write_contoured_series(TREE / "b", "P2", "GTV", frame="1.2.4")
    import_dicom(TREE, DATASET)
    volume, path = read_volume(GTV_PATH), DATASET / "labelsTr" / SECOND_CASE / "Liver.nii.gz"
    write_image(path, Volume(np.zeros_like(volume.array), volume.geometry))
    (DATASET / "dataset.json").write_text(json.dumps(read_metadata() | {"unannotated": {}}))
    convert_to_version_1()
    state = json.loads((DATASET / ".import.json").read_text())
    state["voxels"][SECOND_CASE]["Liver"] = 0
    (DATASET / ".import.json").write_text(json.dumps(state))
    shutil.rmtree(TREE / "b")
    import_dicom(TREE, DATASET)
    assert not path.exists()
    assert read_metadata()["unannotated"] == {SECOND_CASE: ["Liver"]}


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process writes")
def test_written_bytes_are_linear_in_patient_count():
    def count_written_bytes(dataset):
        start_count = psutil.Process().io_counters().write_chars
        import_dicom(TREE, dataset)
        return psutil.Process().io_counters().write_chars - start_count

    bytes_per_patient = {}
    for index in range(1, 41):
        write_contoured_series(TREE / str(index), f"P{index}", "GTV", frame=f"1.2.{index}")
        if index in (10, 40):
            bytes_per_patient[index] = count_written_bytes(f"data{index}") / index
    assert bytes_per_patient[40] < 1.1 * bytes_per_patient[10]


@pytest.mark.usefixtures("series")
def test_import_without_changes_does_not_rewrite_version_1():
    convert_to_version_1()
    expected_files = read_files(Path())
    import_dicom(TREE, DATASET)
    assert read_files(Path()) == expected_files
