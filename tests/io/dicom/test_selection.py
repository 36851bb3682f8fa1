"""Which structure files label which series."""

import shutil

import pydicom
import pytest

from autoseg.api.import_dicom import import_dicom
from autoseg.io.dicom.annotations import find_counterpart, index_structure_sets
from tests.io.dicom.builders import SyntheticSeries, edit_dicom_file
from tests.io.dicom.helpers import find_single_case, find_single_structure_set, make_segmentation

APPROVED, REJECTED = {"ApprovalStatus": "APPROVED"}, {"ApprovalStatus": "REJECTED"}
MORNING = {"StructureSetDate": "20240102", "StructureSetTime": "0900"}
EVENING = {"StructureSetDate": "20240102", "StructureSetTime": "180000.5"}


def get_chosen_file_names(root, **options):
    structure_sets, errors = index_structure_sets(root, **options)
    assert not errors
    return [file.path.name for structure_set in structure_sets.values() for file in structure_set.structure_files]


@pytest.mark.parametrize("names", ["ab", "ba"])
@pytest.mark.parametrize(
    ("preferred", "other", "reason"),
    [
        (APPROVED | MORNING, EVENING, "is approved"),
        (EVENING, MORNING, "is later"),
        (MORNING, REJECTED | EVENING, "is rejected"),
        (MORNING, {"Manufacturer": "autoseg"} | EVENING, "autoseg's own result"),
    ],
)
def test_set_is_chosen_by_approval_and_date(tmp_path, caplog, names, preferred, other, reason):
    series = SyntheticSeries()
    series.write_rtstruct(tmp_path / names[0], {"Lt Parotid": []}, **preferred)
    series.write_rtstruct(tmp_path / names[1], {"Parotid_L": [], "GTV": []}, **other)
    assert get_chosen_file_names(tmp_path) == [names[0]]
    assert reason in caplog.text


@pytest.mark.parametrize("other", [{}, MORNING, {"StructureSetDate": "20240102"}])
def test_tie_fails_only_that_patient(tmp_path, other):
    series = SyntheticSeries()
    series.write_rtstruct(tmp_path / "a", {"GTV": []}, **MORNING)
    series.write_rtstruct(tmp_path / "b", {"GTV": []}, **other)
    shutil.copy(SyntheticSeries(patient="P2").write_rtstruct(tmp_path / "c", {"GTV": []}), tmp_path / "copy")
    structure_sets, (error,) = index_structure_sets(tmp_path)
    assert list(structure_sets) == ["P2"]
    assert (error.case, error.code) == ("P1", "ambiguous_structure_set")


@pytest.mark.parametrize("output_format", ["rtstruct", "seg"])
def test_own_result_is_a_reference_only_once_edited_or_approved(tmp_path, output_format):
    series = SyntheticSeries().write(tmp_path)
    case, path = find_single_case(tmp_path), tmp_path / "result"
    segmentation = make_segmentation(case.reference.grid, {"GTV": series.pixels > 900})
    getattr(case, f"write_{output_format}")(path, segmentation)
    dataset = pydicom.dcmread(path)
    assert get_chosen_file_names(tmp_path) == []
    assert get_chosen_file_names(tmp_path, as_predictions=True) == ["result"]
    edit_dicom_file(path, **APPROVED)
    assert get_chosen_file_names(tmp_path) == ["result"]
    if output_format == "seg":
        dataset.PixelData = dataset.PixelData[::-1]
    else:
        del dataset.ROIContourSequence[0].ContourSequence[0]
    dataset.save_as(path)
    assert get_chosen_file_names(tmp_path) == ["result"]


def test_copy_with_other_file_meta_information_is_no_tie(tmp_path):
    series = SyntheticSeries()
    dataset = pydicom.dcmread(series.write_rtstruct(tmp_path / "a", {"GTV": [series.make_rectangle(1)]}))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    dataset.save_as(tmp_path / "b")
    assert len(get_chosen_file_names(tmp_path)) == 1


def test_contours_are_never_moved_to_another_phase(tmp_path):
    exported_phase = SyntheticSeries().write(tmp_path / "tree")
    exported_phase.write_rtstruct(tmp_path / "tree/present", {"Liver": [exported_phase.make_rectangle(1)]})
    SyntheticSeries().write_rtstruct(tmp_path / "tree/absent", {"GTV": [exported_phase.make_rectangle(1)]})
    result = import_dicom(tmp_path / "tree", tmp_path / "data")
    (failure,) = result.failures
    assert "absent was drawn on a series that is absent" in failure
    assert result.structures == ("Liver",)


def test_counterpart_is_of_same_series_or_another_channel(tmp_path):
    def write_structure_set(name, series):
        series.write(tmp_path / name).write_rtstruct(tmp_path / name / "rs", {"GTV": []})
        return index_structure_sets(tmp_path / name)[0]["P1"]

    series = SyntheticSeries()
    reference, same_series = write_structure_set("a", series), write_structure_set("b", series)
    other_phase, pet = write_structure_set("c", SyntheticSeries()), write_structure_set("d", SyntheticSeries("PT"))
    assert find_counterpart(reference, [other_phase, pet, same_series]) is same_series
    assert find_counterpart(reference, [other_phase, pet]) is pet
    assert find_counterpart(reference, [other_phase]) is None


@pytest.mark.parametrize("output_format", ["rtstruct", "seg"])
@pytest.mark.parametrize(
    ("algorithm", "attributes", "expected"),
    [
        ("AUTOMATIC", {}, []),
        ("AUTOMATIC", APPROVED, ["result"]),
        (
            "AUTOMATIC",
            dict.fromkeys(("StructureSetLabel", "StructureSetDescription", "ContentDescription"), "Other"),
            ["result"],
        ),
        ("MANUAL", {}, ["result"]),
        ("", {}, ["result"]),
    ],
)
def test_own_result_is_recognized_after_export_by_planning_system(
    tmp_path, output_format, algorithm, attributes, expected
):
    series = SyntheticSeries().write(tmp_path)
    case, path = find_single_case(tmp_path), tmp_path / "result"
    getattr(case, f"write_{output_format}")(path, make_segmentation(case.reference.grid, {"GTV": series.pixels > 990}))
    edit_dicom_file(path, Manufacturer="Planning system")
    assert get_chosen_file_names(tmp_path) == []
    dataset = pydicom.dcmread(path)
    dataset.remove_private_tags()
    dataset.update(attributes)
    if output_format == "seg":
        dataset.SegmentSequence[0].SegmentAlgorithmType = algorithm
    else:
        dataset.StructureSetROISequence[0].ROIGenerationAlgorithm = algorithm
    dataset.save_as(path)
    assert get_chosen_file_names(tmp_path) == expected


@pytest.mark.parametrize("output_format", ["rtstruct", "seg"])
def test_series_is_found_by_image_references_of_contours_or_frames(tmp_path, output_format):
    series = SyntheticSeries().write(tmp_path)
    case, path = find_single_case(tmp_path), tmp_path / "result"
    getattr(case, f"write_{output_format}")(path, make_segmentation(case.reference.grid, {"GTV": series.pixels > 990}))
    dataset = pydicom.dcmread(path)
    delattr(dataset, "ReferencedSeriesSequence" if output_format == "seg" else "ReferencedFrameOfReferenceSequence")
    dataset.save_as(path)
    SyntheticSeries().write(tmp_path / "other phase")
    assert find_single_structure_set(tmp_path).series_uid == series.series_uid


@pytest.mark.parametrize("patient_ids", [["P1"], ["P1", "P2"]])
def test_empty_file_among_structure_files_fails_no_other_patient(tmp_path, patient_ids):
    for patient_id in patient_ids:
        SyntheticSeries(patient=patient_id).write_rtstruct(tmp_path / f"{patient_id}.dcm", {"GTV": []})
    (tmp_path / "P3.dcm").touch()
    structure_sets, (error,) = index_structure_sets(tmp_path)
    assert list(structure_sets) == patient_ids
    assert "P3.dcm" in error.message


@pytest.mark.parametrize("root", [".", "P1"])
def test_empty_file_in_patient_directory_fails_that_patient(tmp_path, root):
    SyntheticSeries().write(tmp_path / "P1/ct").write_rtstruct(tmp_path / "P1/draft.dcm", {"GTV": []})
    (tmp_path / "P1/approved.dcm").touch()
    structure_sets, (error,) = index_structure_sets(tmp_path / root)
    assert not structure_sets
    assert error.case == "P1"
