import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from autoseg.core.errors import InputError
from autoseg.io.dicom.cases import find_dicom_cases
from autoseg.io.dicom.index import format_unique_name
from tests.io.dicom.builders import ORIENTATIONS, SyntheticSeries, make_translation
from tests.io.dicom.helpers import find_single_case, make_channels, sample_at_points
from tests.io.samples import create_empty_files

ROTATION_90_DEGREES = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def get_matched_descriptions(root, *names):
    return {name: series.description for name, series in find_single_case(root, *names).series.items()}


def write_described_series(directory, modality, *descriptions):
    for description in descriptions:
        SyntheticSeries(modality, heights=(0, 2)).write(directory, SeriesDescription=description)


def test_patients_are_found_in_any_directory_layout(tmp_path):
    first_series = SyntheticSeries(patient="a/b").write(tmp_path / "x" / "y")
    first_series.files[0] = first_series.files[0].rename(tmp_path / "stray")
    second_series = SyntheticSeries(patient="P2").write(tmp_path / "x" / "y")
    SyntheticSeries(patient="P2").write(tmp_path / "dose", SOPClassUID=uid.RTDoseStorage)
    rtstruct_path = second_series.write_rtstruct(tmp_path / "x" / "y" / "rs", {"truncated": []})
    rtstruct_path.write_bytes(rtstruct_path.read_bytes()[:400])
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "._slice.dcm").write_bytes(b"\0\5\x16\7")
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    cases, errors = find_dicom_cases(tmp_path, make_channels("planning CT"))
    assert not errors
    assert {case.name: set(case.files) for case in cases} == {
        "P2": set(second_series.files),
        "a/b": set(first_series.files),
    }


def test_case_names_are_unique_ignoring_case(tmp_path):
    for patient in ("ab", "AB"):
        SyntheticSeries(patient=patient).write(tmp_path)
    cases, _ = find_dicom_cases(tmp_path, make_channels("CT"))
    assert len({case.name.lower() for case in cases}) == 2


def test_libraries_are_imported_lazily(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "x.nii.gz").write_bytes(b"\x1f\x8b")
    SyntheticSeries().write(tmp_path / "dicom")
    script = """if True:
        import sys, pathlib, autoseg.api.import_dicom
        from autoseg.core.dataset import Channel
        from autoseg.io.dicom.cases import find_dicom_cases
        assert find_dicom_cases(pathlib.Path("other"), [Channel(name="CT")]) == ([], [])
        assert "pydicom" not in sys.modules
        find_dicom_cases(pathlib.Path("dicom"), [Channel(name="CT")])[0][0].read_volumes()
        assert "highdicom" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_invalid_patients_are_reported_and_others_are_kept(tmp_path):
    write_described_series(tmp_path / "1", "CT", "ct")
    write_described_series(tmp_path / "1", "MR", "soft", "bone")
    SyntheticSeries(patient="P2").write(tmp_path / "2")
    truncated_path = SyntheticSeries(patient="P3").write(tmp_path / "3").files[0]
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    cases, (ambiguous_error, corrupt_error) = find_dicom_cases(tmp_path, make_channels("CT", "MR?"))
    assert [case.name for case in cases] == ["P2"]
    assert (ambiguous_error.case, ambiguous_error.code) == ("P1", "channel_mismatch")
    assert ambiguous_error.message.startswith("2 series match")
    for text in ('"soft"', '"bone"', 'directory named "MR"'):
        assert text in ambiguous_error.message
    assert (corrupt_error.case, corrupt_error.code) == ("P3", "unreadable_dicom")
    assert corrupt_error.message.startswith(f"{truncated_path} is truncated")


@pytest.mark.parametrize("name", ["IM0001", "IM0001.dcm"])
def test_unreadable_file_fails_only_patient_in_same_directory(tmp_path, monkeypatch, name):
    SyntheticSeries(patient="P1").write(tmp_path / "1")
    first_path = SyntheticSeries(patient="P2").write(tmp_path / "2").files[0]
    unreadable_path, original_open = first_path.rename(first_path.with_name(name)), Path.open

    def open_or_deny(path, *arguments):  # file permissions do not apply to root
        if path == unreadable_path:
            raise PermissionError(13, "Permission denied")
        return original_open(path, *arguments)

    monkeypatch.setattr(Path, "open", open_or_deny)
    cases, (error,) = find_dicom_cases(tmp_path, make_channels("CT"))
    assert [case.name for case in cases] == ["P1"]
    assert error.case == "P2"
    assert error.message.startswith(f"{unreadable_path} cannot be opened")


def test_directory_name_resolves_ambiguous_channel(tmp_path, caplog):
    write_described_series(tmp_path / "others", "CT", "bone")
    write_described_series(tmp_path / "ct", "CT", "soft")
    write_described_series(tmp_path / "MR_T1", "MR", "protocol 7")
    assert get_matched_descriptions(tmp_path, "MR_T1", "CT") == {"CT": "soft", "MR_T1": "protocol 7"}
    assert "because of its directory" in caplog.text


def test_localizers_screenshots_and_uncorrected_pet_are_excluded(tmp_path):
    series = SyntheticSeries().write(tmp_path, SeriesDescription="ct")
    localizer = SyntheticSeries(series_uid=series.series_uid, heights=(0,), orientation=ORIENTATIONS["sagittal"])
    localizer.write(tmp_path / "a", ImageType=["DERIVED", "SECONDARY", "LOCALIZER"])
    SyntheticSeries().write(tmp_path, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
    SyntheticSeries().write(tmp_path, SOPClassUID=uid.SecondaryCaptureImageStorage)
    SyntheticSeries(heights=(0,)).write(tmp_path)
    SyntheticSeries("PT").write(tmp_path, SeriesDescription="nac", CorrectedImage=["DECY"])
    SyntheticSeries("PT").write(tmp_path, SeriesDescription="ac", CorrectedImage=["DECY", "ATTN"])
    write_described_series(tmp_path, "MR", "3-Plane Localizer", "mr")
    assert get_matched_descriptions(tmp_path, "CT", "SUV", "MRI") == {"CT": "ct", "SUV": "ac", "MRI": "mr"}


def test_mr_series_are_matched_by_description(tmp_path):
    expected = {"MR_T1": "Sag MPRAGE", "t1ce": "t1_tse_tra +C", "MR_T2": "T2W_TSE", "FLAIR": "Ax T2 FLAIR"}
    write_described_series(tmp_path, "MR", *expected.values())
    assert get_matched_descriptions(tmp_path, *expected) == expected


@pytest.mark.parametrize(
    ("description", "agent", "channel"),
    [
        ("T1 W/O CONTRAST", None, "T1"),
        ("T1 ohne KM", None, "T1"),
        ("Sag T1 C-spine", None, "T1"),
        ("T1 -C", None, "T1"),
        ("T1 pre", "Gd", "T1"),
        ("T1", "Gd", "T1c"),
        ("PRE-OP T1 +C", None, "T1c"),
        ("pre RT T1", "Gd", "T1c"),
        ("T1 post-operative", None, "T1"),
        ("T1 +C w/o FS", None, "T1c"),
        ("T1 non fat sat", "Gd", "T1c"),
        ("pre-SBRT T1 +C", None, "T1c"),
        ("pre-SBRT T1 post", "Gd", "T1c"),
        ("T1 postcontrast", None, "T1c"),
        ("AX T1post", None, "T1c"),
        ("T1 precontrast", "Gd", "T1"),
    ],
)
def test_t1_series_are_matched_by_contrast(tmp_path, description, agent, channel):
    SyntheticSeries().write(tmp_path)
    SyntheticSeries("MR", heights=(0, 2)).write(tmp_path, SeriesDescription=description, ContrastBolusAgent=agent)
    assert list(get_matched_descriptions(tmp_path, "CT", "T1?", "T1c?")) == ["CT", channel]


def test_missing_channel_is_rejected_unless_optional(tmp_path):
    write_described_series(tmp_path, "CT", "ct")
    write_described_series(tmp_path, "MR", "t2_tse")
    assert list(find_single_case(tmp_path, "CT", "MR_T1?", "PET?").read_volumes()) == ["CT"]
    with pytest.raises(InputError, match=r'P1: no series matches channel "MR_T1". Found: .*t2_tse'):
        find_single_case(tmp_path, "CT", "MR_T1")


def test_series_matching_two_channels_is_rejected(tmp_path):
    SyntheticSeries().write(tmp_path)
    with pytest.raises(InputError, match="matches both"):
        find_single_case(tmp_path, "CT", "CECT")


@pytest.mark.parametrize("channel", ["simCT", "kVCT", "planningCT", "ldCT", "CTAC", "SUVbw_early", "FDGPET", "STIR"])
def test_channel_name_selects_series_of_its_modality(tmp_path, channel):
    for modality in ("CT", "PT", "MR"):
        write_described_series(tmp_path, modality, modality)
    expected = {"SUVbw_early": "PT", "FDGPET": "PT", "STIR": "MR"}.get(channel, "CT")
    assert get_matched_descriptions(tmp_path, channel) == {channel: expected}


@pytest.mark.parametrize(("modality", "channel"), [("CT", "simCT"), ("MR", "STIR")])
def test_specific_modality_word_is_matched_against_description(tmp_path, modality, channel):
    write_described_series(tmp_path, modality, f"neck {channel}", "neck")
    assert get_matched_descriptions(tmp_path, channel) == {channel: f"neck {channel}"}


def test_errors_identify_patient_ids_with_colons_and_unattributed_files(tmp_path):
    SyntheticSeries(patient="pt1").write(tmp_path / "1")
    SyntheticSeries("MR", patient="pt1: visit 2").write(tmp_path / "2")
    create_empty_files(tmp_path, "3/empty.dcm")
    cases, errors = find_dicom_cases(tmp_path, make_channels("CT"))
    assert [case.name for case in cases] == ["pt1"]
    assert [(error.case, error.code) for error in errors] == [
        (str(tmp_path / "3"), "unreadable_dicom"),
        ("pt1: visit 2", "channel_mismatch"),
    ]


@pytest.fixture
def unregistered_series(tmp_path):
    return SyntheticSeries().write(tmp_path), SyntheticSeries("MR", frame="1.2.4").write(tmp_path)


@pytest.mark.parametrize("reference", ["CT", "MR"])
def test_rigid_registration_is_applied_in_either_direction(tmp_path, unregistered_series, reference):
    ct, mr = unregistered_series
    path = ct.write_registration(tmp_path / "reg", mr, make_translation(3, 0, 1), ROTATION_90_DEGREES)
    matrix = ROTATION_90_DEGREES @ make_translation(3, 0, 1)
    moving, matrix = (mr, matrix) if reference == "CT" else (ct, np.linalg.inv(matrix))
    case = find_single_case(tmp_path, reference, moving.modality)
    volume = case.read_volumes()[moving.modality]
    points = moving.get_voxel_centers() @ matrix[:3, :3].T + matrix[:3, 3]
    np.testing.assert_allclose(sample_at_points(volume.array, volume.geometry, points), moving.pixels, atol=0.01)
    assert path in case.files


@pytest.mark.parametrize(
    ("matrices", "message"),
    [
        ([], "different frames of reference"),
        ([np.diag([1.1, 1, 1, 1])], "not a rigid"),
        ([np.diag([-1, 1, 1, 1])], "not a rigid"),
        ([make_translation(1, 0, 0), make_translation(2, 0, 0)], "conflicting registrations"),
    ],
)
def test_frames_without_unique_rigid_registration_are_rejected(tmp_path, unregistered_series, matrices, message):
    ct, mr = unregistered_series
    for index, matrix in enumerate(matrices):
        ct.write_registration(tmp_path / f"reg{index}", mr, matrix)
    with pytest.raises(InputError, match=message):
        find_single_case(tmp_path, "CT", "MR?").read_volumes()


def test_series_without_frame_of_reference_are_not_aligned(tmp_path):
    for modality in ("CT", "MR"):
        SyntheticSeries(modality).write(tmp_path, FrameOfReferenceUID=None)
    with pytest.raises(InputError, match="different frames of reference"):
        find_single_case(tmp_path, "CT", "MR").read_volumes()


def test_each_scan_is_a_case_whatever_its_directory(tmp_path):
    first = SyntheticSeries().write(tmp_path / "planning CT", SeriesDescription="planning")
    second = SyntheticSeries(frame="1.2.4").write(tmp_path / "later", SeriesDescription="replanning")
    pet = SyntheticSeries("PT").write(tmp_path / "PET")
    third = SyntheticSeries(frame="1.2.5", heights=range(10)).write(
        tmp_path / "later", SeriesDescription="Skeletal survey"
    )
    cases, errors = find_dicom_cases(tmp_path, make_channels("planning CT", "PET?"))
    assert not errors
    assert {case.name: [series.uid for series in case.series.values()] for case in cases} == {
        format_unique_name("P1", first.series_uid): [first.series_uid, pet.series_uid],
        format_unique_name("P1", second.series_uid): [second.series_uid],
        format_unique_name("P1", third.series_uid): [third.series_uid],
    }


def test_result_names_are_stable_across_runs(tmp_path):
    series_by_name = {}

    def assign_names(root):
        for case in find_dicom_cases(root, make_channels("CT"))[0]:
            owners = {name: series_uid == case.reference.uid for name, series_uid in series_by_name.items()}
            series_by_name[case.resolve_name(owners.get).name] = case.reference.uid

    first, second = (SyntheticSeries().write(tmp_path / name).series_uid for name in ("first", "second"))
    for root in (tmp_path / "first", tmp_path / "second", tmp_path, tmp_path / "second"):
        assign_names(root)
    assert series_by_name == {"P1": first, format_unique_name("P1", second): second}


def test_registration_applies_per_referenced_image(tmp_path):
    ct = SyntheticSeries().write(tmp_path)
    t1, t2, _ = (
        SyntheticSeries("MR", frame="1.2.4").write(tmp_path, SeriesDescription=name) for name in ("T1", "T2", "FLAIR")
    )
    SyntheticSeries("PT", frame="1.2.4").write(tmp_path)
    t1_matrix, t2_matrix = make_translation(1, 0, 0), make_translation(0, 2, 0)

    def compute_transform(*channels):
        return find_single_case(tmp_path, *channels).compute_reference_transform(channels[-1])

    ct.write_registration(tmp_path / "reg", None, items=[(t1, t1_matrix)])
    np.testing.assert_allclose(compute_transform("CT", "PET"), t1_matrix)
    ct.write_registration(tmp_path / "reg", None, items=[(t1, t1_matrix), (t2, t2_matrix)])
    np.testing.assert_allclose(compute_transform("CT", "T1"), t1_matrix)
    np.testing.assert_allclose(compute_transform("CT", "T2"), t2_matrix)
    np.testing.assert_allclose(compute_transform("T1", "T2"), make_translation(-1, 2, 0))
    with pytest.raises(InputError, match="no rigid spatial registration lists both"):
        compute_transform("CT", "FLAIR")
    with pytest.raises(InputError, match="conflicting registrations"):
        compute_transform("CT", "PET")


def test_registration_of_absent_series_is_not_applied_to_another(tmp_path):
    ct = SyntheticSeries().write(tmp_path / "tree")
    SyntheticSeries("MR", frame="1.2.4").write(tmp_path / "tree")
    absent_series = SyntheticSeries("MR", frame="1.2.4").write(tmp_path / "absent")
    items = [(ct, np.eye(4)), (absent_series, make_translation(1, 0, 0))]
    ct.write_registration(tmp_path / "tree/reg", None, items=items)
    with pytest.raises(InputError, match="no rigid spatial registration lists both"):
        find_single_case(tmp_path / "tree", "CT", "MR").read_volumes()


def test_patient_with_only_unsupported_images_fails_by_name(tmp_path):
    SyntheticSeries().write(tmp_path, SOPClassUID=uid.UltrasoundImageStorage, Modality="US")
    _, (error,) = find_dicom_cases(tmp_path, make_channels("CT"))
    assert error.case == "P1"
    assert "US series ?: not a CT, PET or MR" in error.message
