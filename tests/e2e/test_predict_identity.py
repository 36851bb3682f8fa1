"""Which scan a result belongs to, and inputs that mix DICOM with image files."""

import json
import shutil
import subprocess
import sys

import pydicom
import pytest
from PIL import Image

import autoseg
from autoseg import InputError
from autoseg.io.images import read_volume
from tests.e2e.dicom_phantoms import write_patient
from tests.support import copy_case, edit_json, read_files, rewrite_image


@pytest.fixture
def images(phantom_dataset):
    return phantom_dataset / "imagesTs"


def read_series_uids(directory):
    datasets = {path.name: pydicom.dcmread(path) for path in directory.glob("*.dcm")}
    return {
        name: dataset.ReferencedFrameOfReferenceSequence[0]
        .RTReferencedStudySequence[0]
        .RTReferencedSeriesSequence[0]
        .SeriesInstanceUID
        for name, dataset in datasets.items()
    }


@pytest.mark.parametrize("fault", [None, "missing channel", "corrupt file", "broken link", "version 1 record"])
def test_result_of_another_scan_with_same_name_is_kept(trained_task, images, tmp_path, fault):
    copy_case(images, tmp_path / "alice", "phantom_010", "image")
    copy_case(images, tmp_path / "bob", "phantom_011", "image")
    copy_case(images, tmp_path / "bob", "phantom_012")
    review_path = autoseg.predict(tmp_path / "alice", tmp_path / "out", trained_task).review
    content, pet_path = (tmp_path / "out/image.nii.gz").read_bytes(), tmp_path / "bob/image_0001.nii.gz"
    if fault == "version 1 record":
        edit_json(tmp_path / "out/.autoseg/image.json", location_hash=None)
    elif fault:
        pet_path.unlink()
    if fault == "corrupt file":
        pet_path.write_bytes(b"truncated")
    elif fault == "broken link":
        pet_path.symlink_to("missing")
    (failure,) = autoseg.predict(tmp_path / "bob", tmp_path / "out", trained_task).failures
    assert failure.startswith("image: ")
    assert (tmp_path / "out/image.nii.gz").read_bytes() == content
    assert review_path.read_text().count(",image,") == 4  # the failure, and three structures


def test_moved_input_is_up_to_date_and_overwrite_replaces_another_scan(trained_task, images, tmp_path):
    copy_case(images, tmp_path / "alice", "phantom_010", "image")
    copy_case(images, tmp_path / "bob", "phantom_011", "image")
    autoseg.predict(tmp_path / "alice", tmp_path / "out", trained_task)
    moved_path = (tmp_path / "alice").rename(tmp_path / "moved")
    assert autoseg.predict(moved_path, tmp_path / "out", trained_task).up_to_date == ["image"]
    assert autoseg.predict(tmp_path / "bob", tmp_path / "out", trained_task, overwrite=True).written == ["image"]


def test_changed_case_with_version_1_record_is_predicted_again(trained_task, dataset_copy, tmp_path):
    input_directory = dataset_copy / "imagesTs"
    autoseg.predict(input_directory, tmp_path / "out", trained_task)
    edit_json(tmp_path / "out/.autoseg/phantom_010.json", location_hash=None)
    rewrite_image(input_directory / "phantom_010_0000.nii.gz", lambda ct: ct + 1)
    assert autoseg.predict(input_directory, tmp_path / "out", trained_task).written == ["phantom_010"]


def test_overwrite_keeps_corrected_mask_of_case_that_is_not_predicted(trained_task, images, tmp_path):
    autoseg.predict(images, tmp_path, trained_task)
    rewrite_image(tmp_path / "phantom_011.nii.gz", lambda labels: labels * (labels != 5))
    autoseg.predict(images / "phantom_010_0000.nii.gz", tmp_path, trained_task, structures=["Lesion"], overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("*.nii.gz")) == ["phantom_010.nii.gz", "phantom_011.nii.gz"]


def test_invalid_device_is_reported_before_overwrite_deletes_anything(trained_task, images, tmp_path):
    autoseg.predict(images / "phantom_010_0000.nii.gz", tmp_path, trained_task)
    files = read_files(tmp_path)
    with pytest.raises(InputError, match="no device"):
        autoseg.predict(images, tmp_path, trained_task, mirror=True, overwrite=True, device="tpu")
    assert read_files(tmp_path) == files


def test_later_series_in_reused_export_directory_keeps_first_result(trained_task, tmp_path):
    def predict_export():
        return autoseg.predict(tmp_path / "in", tmp_path / "out", trained_task, format="rtstruct")

    first_ct, _ = write_patient(tmp_path / "in", "A", 60)
    predict_export()
    shutil.rmtree(tmp_path / "in")
    second_ct, _ = write_patient(tmp_path / "in", "A", 61, frame="1.2.4")
    (second_name,) = predict_export().written
    expected = {"A.dcm": first_ct.series_uid, f"{second_name}.dcm": second_ct.series_uid}
    assert read_series_uids(tmp_path / "out") == expected
    assert predict_export().up_to_date == [second_name]
    shutil.rmtree(tmp_path / "in/A/PT")
    with pytest.raises(InputError, match="PET"):
        predict_export()
    assert read_series_uids(tmp_path / "out") == expected


def test_dicom_and_image_files_are_both_predicted_or_named(trained_task, images, tmp_path):
    write_patient(tmp_path / "in", "A", 60)
    copy_case(images, tmp_path / "in", "phantom_010", "A")
    result = autoseg.predict(tmp_path / "in", tmp_path / "nifti", trained_task)
    assert result.failures == []
    assert len(set(result.written)) == 2
    result = autoseg.predict(tmp_path / "in", tmp_path / "rtstruct", trained_task, format="rtstruct")
    assert result.written == ["A"]
    assert "A_0000.nii.gz is an image file" in result.failures[0]


def test_masks_and_thumbnails_next_to_dicom_are_named_in_warning(trained_task, images, tmp_path, caplog):
    write_patient(tmp_path / "in", "A", 60)
    Image.new("L", (8, 8)).save(tmp_path / "in/A/thumbnail.jpg")
    shutil.copy(images.parent / "labelsTs/phantom_010.nii.gz", tmp_path / "in/A/mask.nii.gz")
    assert autoseg.predict(tmp_path / "in", tmp_path / "out", trained_task).failures == []
    assert "mask.nii.gz, thumbnail.jpg" in caplog.text


def test_output_with_image_extension_is_one_file(trained_task, images, tmp_path):
    input_path, output_path = images / "phantom_010_0000.nii.gz", tmp_path / "one.nii.gz"
    assert autoseg.predict(input_path, output_path, trained_task).written == ["phantom_010"]
    assert list(tmp_path.iterdir()) == [output_path]
    assert set(read_volume(output_path).array.flat) == {0, 1, 2, 5}
    for path, options, message in (
        (input_path, {}, "pass --overwrite"),
        (images, {}, "contains 3 cases"),
        (input_path, {"previews": True}, "requires an output directory"),
        (input_path, {"format": "seg"}, "format must be nifti"),
    ):
        with pytest.raises(InputError, match=message):
            autoseg.predict(path, output_path, trained_task, **options)


NO_WORK_SCRIPT = """
import json, sys, autoseg
from autoseg.cli.app import app

input_path, output_path, *models = sys.argv[1:]
outcomes = []
for model in models:
    try:
        outcomes.append(len(autoseg.predict(input_path, output_path, model).up_to_date))
    except autoseg.InputError:
        outcomes.append("error")
print(json.dumps([outcomes, sorted({"torch", "scipy.ndimage"} & sys.modules.keys())]))
"""


def test_up_to_date_output_and_mistyped_task_do_not_import_torch(trained_task, images, tmp_path):
    autoseg.predict(images, tmp_path / "out", trained_task)
    bundle_path = autoseg.export(trained_task, tmp_path / "model.zip").path
    arguments = [images, tmp_path / "out", trained_task, bundle_path, "Task99_Mistyped"]
    process = subprocess.run(
        [sys.executable, "-c", NO_WORK_SCRIPT, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert json.loads(process.stdout) == [[3, 3, "error"], []]
