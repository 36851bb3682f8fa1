"""From a DICOM export to predicted structure sets and their metrics."""

import numpy as np
import pydicom
import pytest

import autoseg
from autoseg import InputError
from autoseg.io.images import read_volume, write_image
from autoseg.io.phantoms import LABELS
from tests.e2e.dicom_phantoms import write_patient
from tests.io.dicom.builders import SyntheticSeries, rasterize_rtstruct
from tests.support import run_cli


def test_dicom_outputs_have_same_dice_as_label_maps(trained_task, tmp_path):
    ct, labels = write_patient(tmp_path / "in", "A 1", 60)
    write_image(tmp_path / "labels" / "A 1.nii.gz", labels)
    SyntheticSeries(patient="no PET", frame="1.2.4").write(tmp_path / "in" / "other")
    dice = {}
    for output_format in ("nifti", "rtstruct", "seg"):
        result = autoseg.predict(tmp_path / "in", tmp_path / output_format, trained_task, format=output_format)
        assert result.written == ["A 1"]
        assert str(result.failures[0]).startswith("no PET: ")
        assert autoseg.predict(
            tmp_path / "in", tmp_path / output_format, trained_task, format=output_format
        ).up_to_date == ["A 1"]
        dice[output_format] = autoseg.evaluate(tmp_path / output_format, tmp_path / "labels").mean_dice
    assert dice["nifti"] > 0.85
    assert dice["rtstruct"] == dice["seg"] == dice["nifti"]
    assert autoseg.evaluate(tmp_path / "nifti", tmp_path / "rtstruct").mean_dice == 1
    assert autoseg.evaluate(tmp_path / "rtstruct", tmp_path / "seg").mean_dice == 1

    rtstruct = pydicom.dcmread(tmp_path / "rtstruct" / "A 1.dcm")
    assert rtstruct.ApprovalStatus == "UNAPPROVED"
    predicted = read_volume(tmp_path / "nifti" / "A 1.nii.gz").array
    for name, mask in rasterize_rtstruct(tmp_path / "rtstruct" / "A 1.dcm", ct).items():
        assert np.array_equal(mask, predicted == LABELS[name])


def test_clinical_roi_names_are_matched_to_model_structures(trained_task, tmp_path):
    ct, _ = write_patient(tmp_path / "in", "A", 60)
    kidney = [ct.make_rectangle(index, 17, 25, 24, 32) for index in range(8, 16)]
    ct.write_rtstruct(tmp_path / "in/A/rs", {"Lt Kidney": kidney, "Couch": [ct.make_rectangle(1)]})
    autoseg.predict(tmp_path / "in", tmp_path / "out", trained_task, format="rtstruct")
    summary = autoseg.evaluate(tmp_path / "out", tmp_path / "in")
    assert list(summary.structures) == ["Kidney_L"]
    assert 0.5 < summary.mean_dice < 1
    (tmp_path / "names.json").write_text('{"Lt Kidney": null, "Couch": "Lesion"}')
    summary = autoseg.evaluate(tmp_path / "out", tmp_path / "in", aliases=tmp_path / "names.json")
    assert list(summary.structures) == ["Lesion"]
    assert summary.mean_dice == 0


def test_dicom_output_requires_dicom_input(trained_task, phantom_dataset, tmp_path):
    with pytest.raises(InputError, match="no DICOM series"):
        autoseg.predict(phantom_dataset / "imagesTs", tmp_path / "out", trained_task, format="rtstruct")


def test_imported_dataset_can_be_planned_and_trained(tmp_path):
    for index, roi_name in enumerate(["Lt Kidney", "kidney left", "Kidney_L"]):
        ct, _ = write_patient(tmp_path / "tree", f"P{index}", index, frame=f"1.2.{index}")
        rois = {roi_name: [ct.make_rectangle(index, 17, 25, 24, 32) for index in range(8, 16)]}
        ct.write_rtstruct(
            tmp_path / f"tree/rs{index}", rois | ({"GTV": [ct.make_rectangle(9, 10, 20, 20, 30)]} if index else {})
        )
    process = run_cli("import", "tree", "Set", cwd=tmp_path)
    assert process.returncode == 0
    assert "Set.key.json" in process.stdout
    plan_result = autoseg.plan(tmp_path / "Set", budget="30s", profile="laptop", workdir=tmp_path / "work")
    assert {(structure.name, structure.group) for structure in plan_result.plan.structures} == {
        ("GTV", 0),
        ("Kidney_L", 1),
    }
    assert "unannotated in 1" in plan_result.plan.rationale["data"]["structure GTV"]
    assert autoseg.train(plan_result.folder, fold="fold0", steps=2)[0].summary.overall.cases == 1


def test_non_overlapping_series_is_rejected(trained_task, tmp_path):
    SyntheticSeries("CT").write(tmp_path / "in/ct")
    SyntheticSeries("PT", origin=(0, 0, 900)).write(tmp_path / "in/pet")
    (failure,) = autoseg.predict(tmp_path / "in", tmp_path / "out", trained_task, format="rtstruct").failures
    assert "barely overlaps" in str(failure)
