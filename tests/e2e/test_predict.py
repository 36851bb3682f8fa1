import hashlib
import json
import os
import shutil
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import autoseg
from autoseg import InputError
from autoseg.cli.app import app
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.images import read_volume, write_image
from autoseg.io.phantoms import LABELS, generate_phantom
from tests.support import (
    STORAGE_ORDERS,
    compute_centroid,
    copy_case,
    copy_task,
    edit_json,
    make_geometry,
    plan_small_task,
    read_files,
    reorder_volume,
    rewrite_image,
)


@pytest.fixture(scope="module")
def predictor(trained_task):
    return autoseg.Predictor(trained_task)


@pytest.fixture
def input_directory(dataset_copy):
    return dataset_copy / "imagesTs"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def predict_label_map(predictor, ct, pet):
    volumes = {"CT": ct, "PET": pet}
    segmentation = predictor.predict_volumes(volumes, dict.fromkeys(volumes, "image")).segmentation
    return segmentation.to_label_map({name: value for name, value in LABELS.items() if value})


def scale_spacing(volume, factor):
    return Volume(volume.array, Geometry(volume.array.shape, np.diag([factor] * 3 + [1]) @ volume.geometry.affine))


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha"])
def test_oblique_flipped_anisotropic_image_keeps_world_position(trained_task, tmp_path, output_directory, extension):
    geometry = make_geometry((19, 50, 56), (5.5, 2, 2.2), (8, -6, 12)).reorder_axes([2, 0, 1], [True, False, True])
    ct, pet, reference = generate_phantom(99, geometry)
    write_image(tmp_path / "in" / f"x_CT{extension}", ct)
    write_image(tmp_path / "in" / f"x_PET{extension}", pet)
    assert autoseg.predict(tmp_path / "in", output_directory, trained_task).written == ["x"]
    # Another library reads the result, so that an error in the reader cannot cancel one in the writer.
    labels = SimpleITK.ReadImage(output_directory / f"x{extension}")
    statistics = SimpleITK.LabelShapeStatisticsImageFilter()
    statistics.Execute(labels)
    assert labels.GetSize() == geometry.shape[::-1]
    assert statistics.GetLabels() == (1, 2, 5)
    for value in statistics.GetLabels():
        expected_centroid = compute_centroid(reference.array == value, geometry)
        assert np.linalg.norm(statistics.GetCentroid(value) - expected_centroid) < 1.5
    if extension == ".nii.gz":
        output_image, input_image = (nibabel.load(tmp_path / name) for name in ("out/x.nii.gz", "in/x_CT.nii.gz"))
        assert np.array_equal(output_image.get_sform(), input_image.get_sform())


@settings(max_examples=12)
@given(st.sampled_from(STORAGE_ORDERS), st.sampled_from(STORAGE_ORDERS))
def test_mask_is_invariant_to_storage_order(predictor, ct_order, pet_order):
    ct, pet, _ = generate_phantom(50)
    expected = reorder_volume(predict_label_map(predictor, ct, pet), *ct_order)
    labels = predict_label_map(predictor, reorder_volume(ct, *ct_order), reorder_volume(pet, *pet_order))
    assert expected.array.any()
    assert np.array_equal(labels.array, expected.array)


INVALID_INPUTS = {
    "channel order": lambda ct, pet: (pet, ct),
    "soft tissue at 10": lambda ct, pet: (Volume(ct.array + 1024, ct.geometry), pet),
    "soft tissue at -9": lambda ct, pet: (Volume(ct.array - 1024, ct.geometry), pet),
    "Convert to SUV": lambda ct, pet: (ct, Volume(pet.array * 3000, pet.geometry)),
    "spacing of 0.5": lambda ct, pet: (ct, scale_spacing(pet, 0.1)),
    "spacing of 40 x 3 x 3": lambda ct, pet: (Volume(ct.array, make_geometry(ct.array.shape, (40, 3, 3))), pet),
    "constant value 0": lambda ct, pet: (ct, Volume(pet.array * 0, pet.geometry)),
    "spacing of 40": lambda ct, pet: (scale_spacing(ct, 10), scale_spacing(pet, 10)),
    "spacing of 0.4": lambda ct, pet: (scale_spacing(ct, 0.1), scale_spacing(pet, 0.1)),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_out_of_distribution_case_fails_and_others_finish(trained_task, input_directory, output_directory, message):
    for index, volume in enumerate(INVALID_INPUTS[message](*generate_phantom(50)[:2])):
        write_image(input_directory / f"bad_000{index}.nii.gz", volume)
    result = autoseg.predict(input_directory, output_directory, trained_task)
    (failure,) = result.failures
    assert failure.startswith("bad: ")
    assert "bad_000" in failure
    assert message in failure
    assert len(result.written) == 3
    assert not (output_directory / "bad.nii.gz").exists()


def test_force_accepts_out_of_distribution_case(trained_task, input_directory, output_directory):
    rewrite_image(input_directory / "phantom_010_0000.nii.gz", lambda ct: ct + 1024)
    assert len(autoseg.predict(input_directory, output_directory, trained_task, force=True).written) == 3
    assert len(autoseg.predict(input_directory, output_directory, trained_task).up_to_date) == 3


def test_broken_symlink_fails_only_its_case(trained_task, input_directory, output_directory):
    (input_directory / "phantom_010_0000.nii.gz").unlink()
    (input_directory / "phantom_010_0000.nii.gz").symlink_to("missing")
    result = autoseg.predict(input_directory, output_directory, trained_task)
    assert len(result.written) == 2
    assert "cannot be read" in result.failures[0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject file names that are not UTF-8")
def test_non_utf8_name_fails_only_its_case_and_is_in_review(trained_task, input_directory, output_directory):
    copy_case(input_directory, input_directory, "phantom_010", os.fsdecode(b"Zo\xeb"))
    result = autoseg.predict(input_directory, output_directory, trained_task)
    assert len(result.written) == 3
    assert len(result.failures) == 1
    assert "not valid UTF-8" in result.review.read_text()


def test_other_output_types_are_kept_until_input_changes(trained_task, input_directory, output_directory):
    autoseg.predict(input_directory, output_directory, trained_task)
    assert len(autoseg.predict(input_directory, output_directory, trained_task, probabilities=True).written) == 3
    rewrite_image(input_directory / "phantom_011_0000.nii.gz", lambda ct: ct + 1)
    assert autoseg.predict(input_directory, output_directory, trained_task).written == ["phantom_011"]
    case_names = sorted(path.name for path in (output_directory / "probabilities").iterdir())
    assert case_names == ["phantom_010", "phantom_012"]


def test_output_inside_input_is_not_a_case_but_can_be_used_as_labels(trained_task, input_directory, tmp_path):
    for _ in range(2):
        assert not autoseg.predict(input_directory, input_directory / "out", trained_task).failures
    shutil.copytree(input_directory, tmp_path / "new/images", ignore=shutil.ignore_patterns("out"))
    shutil.copytree(input_directory / "out", tmp_path / "new/labels")
    assert len(autoseg.plan(tmp_path / "new", profile="laptop", workdir=tmp_path / "work").plan.folds) == 3


@pytest.mark.parametrize(
    "geometry",
    [
        make_geometry((14, 14, 28), (4, 3, 3), center=(0, 10, 0)),
        make_geometry((60, 90, 90), (4, 3, 3)),
        make_geometry((90, 100, 120)),
    ],
    ids=["cropped", "wide", "fine"],
)
def test_other_fields_of_view_are_segmented(predictor, geometry):
    ct, pet, reference = generate_phantom(50, geometry)
    labels = predict_label_map(predictor, ct, pet).array
    for value in (LABELS["Kidney_L"], LABELS["Kidney_R"]):
        mask, expected = labels == value, reference.array == value
        assert 2 * (mask & expected).sum() / (mask.sum() + expected.sum()) > 0.8


def test_rerun_predicts_only_missing_or_changed_cases(trained_task, input_directory, output_directory):
    autoseg.predict(input_directory, output_directory, trained_task)
    assert len(autoseg.predict(input_directory, output_directory, trained_task).up_to_date) == 3
    (output_directory / "phantom_010.nii.gz").unlink()
    rewrite_image(input_directory / "phantom_011_0000.nii.gz", lambda ct: ct + 1)
    result = autoseg.predict(input_directory, output_directory, trained_task)
    assert result.written == ["phantom_010", "phantom_011"]
    assert result.up_to_date == ["phantom_012"]


def test_version_1_provenance_record_is_up_to_date(trained_task, input_directory, output_directory):
    def compute_digest(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def compute_version_1_hash(*parts):
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]

    (output_directory / ".autoseg").mkdir(parents=True)
    mask_path = shutil.copy(input_directory.parent / "labelsTs/phantom_010.nii.gz", output_directory)
    input_paths = sorted(input_directory.glob("phantom_010_*"))
    models_hash = compute_version_1_hash([compute_digest(trained_task / "3d/fold0/model.safetensors")], [])
    record = {
        "format": "autoseg-receipt",
        "version": 1,
        "model": compute_version_1_hash(models_hash, False),
        "structures": [],
        "job": compute_version_1_hash(["CT", "PET"], [compute_digest(path) for path in input_paths]),
        "outputs": {"nifti": {"phantom_010.nii.gz": compute_digest(output_directory / mask_path)}},
    }
    (output_directory / ".autoseg/phantom_010.json").write_text(json.dumps(record))
    assert autoseg.predict(input_directory, output_directory, trained_task).up_to_date == ["phantom_010"]


def test_failed_case_loses_stale_output(trained_task, input_directory, output_directory):
    autoseg.predict(input_directory, output_directory, trained_task)
    (input_directory / "phantom_010_0000.nii.gz").write_bytes(b"truncated")
    (input_directory / "phantom_011_0001.nii.gz").unlink()
    assert len(autoseg.predict(input_directory, output_directory, trained_task).failures) == 2
    assert [path.name for path in output_directory.glob("*.nii.gz")] == ["phantom_012.nii.gz"]


def test_inputs_and_unrelated_files_are_not_overwritten(trained_task, dataset_copy, input_directory):
    original_files = read_files(dataset_copy)
    for input_path in (input_directory, input_directory / "phantom_010_0000.nii.gz"):
        with pytest.raises(InputError, match="input"):
            autoseg.predict(input_path, input_directory, trained_task, overwrite=True)
    assert len(autoseg.predict(input_directory, dataset_copy / "labelsTs", trained_task).failures) == 3
    files = {name: content for name, content in read_files(dataset_copy).items() if ".lock" not in name}
    assert files == original_files


def test_edited_output_is_kept(trained_task, input_directory, output_directory):
    autoseg.predict(input_directory, output_directory, trained_task)
    edited_path = output_directory / "phantom_010.nii.gz"
    rewrite_image(edited_path, lambda labels: labels * (labels != 5))
    rewrite_image(input_directory / "phantom_010_0000.nii.gz", lambda ct: ct + 1)
    (failure,) = autoseg.predict(input_directory, output_directory, trained_task).failures
    assert "has been edited" in failure
    assert 5 not in read_volume(edited_path).array


def test_outputs_of_another_model_require_overwrite(trained_task, input_directory, output_directory):
    autoseg.predict(input_directory, output_directory, trained_task)
    input_path = input_directory / "phantom_010_0000.nii.gz"
    with pytest.raises(InputError, match="another model"):
        autoseg.predict(input_path, output_directory, trained_task, mirror=True)
    autoseg.predict(input_path, output_directory, trained_task, mirror=True, overwrite=True)
    assert [path.name for path in output_directory.glob("*.nii.gz")] == ["phantom_010.nii.gz"]


def test_provenance_record_cannot_delete_outside_output_directory(
    trained_task, input_directory, output_directory, tmp_path
):
    autoseg.predict(input_directory, output_directory, trained_task)
    edit_json(output_directory / ".autoseg/phantom_010.json", outputs={"nifti": {"../unrelated": None}})
    (tmp_path / "unrelated").touch()
    with pytest.raises(InputError, match="inside the output directory"):
        autoseg.predict(input_directory, output_directory, trained_task)
    assert (tmp_path / "unrelated").exists()


def test_probability_maps_are_consistent_with_mask(trained_task, input_directory, output_directory):
    autoseg.predict(input_directory, output_directory, trained_task, probabilities=True)
    labels = read_volume(output_directory / "phantom_010.nii.gz")
    probability = read_volume(output_directory / "probabilities/phantom_010/Lesion.nii.gz")
    assert probability.geometry.is_same_grid(labels.geometry)
    assert len(np.unique(probability.array)) > 20
    assert (labels.array[probability.array > 0.5] == 5).all()
    assert probability.array[labels.array == 5].min() > 0.25


def test_default_model_is_only_trained_task(trained_task, input_directory, output_directory, tmp_path):
    work_directory = tmp_path / "work"
    task_directory = copy_task(trained_task, work_directory)
    result = autoseg.predict(input_directory, output_directory, workdir=work_directory)
    assert result.model == "Task07_Phantoms 3d: fold0"
    shutil.copytree(task_directory, work_directory / "Other")
    with pytest.raises(InputError, match="Other, Task07_Phantoms"):
        autoseg.predict(input_directory, output_directory, workdir=work_directory)


def test_channel_subset_model_uses_original_channel_indices(dataset_copy, input_directory, output_directory, tmp_path):
    task_directory = plan_small_task(dataset_copy, tmp_path / "work", steps=60, channels=["pet"])
    (fold,) = autoseg.train(task_directory, fold="full")
    autoseg.predict(input_directory, output_directory, fold.folder)
    pet = read_volume(input_directory / "phantom_010_0001.nii.gz")
    labels = read_volume(output_directory / "phantom_010.nii.gz")
    assert labels.geometry.is_same_grid(pet.geometry)
    assert pet.array[labels.array == 5].mean() > 5


def test_json_output_fields(trained_task, input_directory, output_directory):
    (input_directory / "phantom_012_0001.nii.gz").unlink()
    api_result = autoseg.predict(input_directory, output_directory, trained_task)
    (output_directory / "phantom_011.nii.gz").unlink()
    arguments = ["predict", "-i", input_directory, "-o", output_directory, "-m", trained_task, "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 1
    assert api_result.failures[0].startswith("phantom_012: ")
    assert json.loads(result.stdout) == {
        "model": "Task07_Phantoms 3d: fold0",
        "written": ["phantom_011"],
        "up_to_date": ["phantom_010"],
        "failures": api_result.failures,
        "flagged": [],
        "review": str(output_directory / "review.csv"),
    }
