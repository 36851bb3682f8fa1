import json
import shutil

import numpy as np
import pytest

import autoseg
from autoseg import InputError
from autoseg.cli.evaluate import evaluate as evaluate_command
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.images import read_volume, write_image
from tests.reporting.pages import ParsedPage
from tests.support import STORAGE_ORDERS, edit_json, reorder_volume, rewrite_image


@pytest.fixture
def references(dataset_copy):
    return dataset_copy / "labelsTs"


@pytest.fixture
def predictions(references, tmp_path):
    return shutil.copytree(references, tmp_path / "output" / "predictions")


def translate_image(path, offset_mm):
    volume = read_volume(path)
    affine = volume.geometry.affine.copy()
    affine[0, 3] += offset_mm
    write_image(path, Volume(volume.array, Geometry(volume.array.shape, affine)))


def parse_report(predictions):
    return ParsedPage((predictions / "evaluation/report.html").read_text("utf-8"))


def test_masks_are_compared_in_world_space_under_dataset_names(predictions, references):
    for path, order in zip(sorted(predictions.iterdir()), STORAGE_ORDERS[7::14], strict=True):
        write_image(path, reorder_volume(read_volume(path), *order))
    summary = autoseg.evaluate(predictions, references)
    assert summary.mean_dice == 1
    assert list(summary.structures) == ["Kidney_L", "Kidney_R", "Lesion"]
    assert (predictions / "evaluation/cases.csv").read_text("utf-8-sig").startswith("case,structure,dice,hd95_mm")
    translate_image(predictions / "phantom_010.nii.gz", 30)
    assert autoseg.evaluate(predictions, references).mean_dice == pytest.approx(2 / 3, abs=0.01)
    translate_image(predictions / "phantom_010.nii.gz", 70)
    with pytest.raises(InputError, match=r"phantom_010: .* barely overlaps"):
        autoseg.evaluate(predictions, references)


def test_missing_or_empty_prediction_counts_as_miss(predictions, references):
    (predictions / "phantom_010.nii.gz").unlink()
    rewrite_image(predictions / "phantom_011.nii.gz", np.zeros_like)
    summary = autoseg.evaluate(predictions, references)
    assert summary.mean_dice == pytest.approx(1 / 3)
    assert summary.overall.miss_count == 6
    assert summary.overall.get_mean("hd95_mm") > 50


def test_false_positive_outside_cropped_reference_is_counted(tmp_path, references):
    labels = read_volume(references / "phantom_010.nii.gz")
    bbox = (slice(0, 24), slice(0, 32), slice(20, 40))
    write_image(tmp_path / "a/cropped.nii.gz", Volume(labels.array[bbox] == 1, labels.geometry.crop(bbox)))
    write_image(tmp_path / "b/both.nii.gz", Volume(np.isin(labels.array, (1, 2)), labels.geometry))
    left_count, right_count = ((labels.array == value).sum() for value in (1, 2))
    summary = autoseg.evaluate(tmp_path / "b/both.nii.gz", tmp_path / "a/cropped.nii.gz")
    assert summary.mean_dice == pytest.approx(2 * left_count / (2 * left_count + right_count))


def test_label_value_only_in_prediction_is_false_positive(predictions, references, dataset_copy):
    (dataset_copy / "dataset.json").unlink()
    rewrite_image(references / "phantom_010.nii.gz", lambda labels: labels * (labels != 5))
    assert autoseg.evaluate(predictions, references).structures["5"].get_mean("dice") == pytest.approx(2 / 3)


def test_unannotated_structures_are_not_evaluated(predictions, references, dataset_copy):
    rewrite_image(references / "phantom_010.nii.gz", lambda labels: labels * (labels != 5))
    edit_json(dataset_copy / "dataset.json", unannotated={"phantom_010": ["Lesion"]})
    lesion = autoseg.evaluate(predictions, references).structures["Lesion"]
    assert (lesion.cases, lesion.get_mean("dice")) == (2, 1)


def test_per_structure_masks_match_by_standardized_name(tmp_path, references):
    for path in references.iterdir():
        labels = read_volume(path)
        case_directory = tmp_path / "masks" / path.name.split(".")[0]
        write_image(case_directory / "left kidney.nii.gz", Volume(labels.array == 1, labels.geometry))
    structures = autoseg.evaluate(tmp_path / "masks", references).structures
    mean_dice = {name: aggregate.get_mean("dice") for name, aggregate in structures.items()}
    assert mean_dice == {"Kidney_L": 1, "Kidney_R": 0, "Lesion": 0}


def test_directories_without_common_case_are_rejected(predictions, dataset_copy):
    with pytest.raises(InputError, match="No case in"):
        autoseg.evaluate(predictions, dataset_copy / "labelsTr")


def test_deleting_false_positive_prediction_does_not_improve_dice(predictions, references, dataset_copy):
    (dataset_copy / "dataset.json").unlink()
    rewrite_image(references / "phantom_010.nii.gz", np.zeros_like)
    initial_dice = autoseg.evaluate(predictions, references).mean_dice
    (predictions / "phantom_010.nii.gz").unlink()
    assert initial_dice < 1
    assert autoseg.evaluate(predictions, references).mean_dice == initial_dice


def test_report_has_metrics_and_has_overlays_only_with_images(predictions, references, dataset_copy):
    (predictions / "phantom_010.nii.gz").unlink()
    autoseg.evaluate(predictions, references)
    page = parse_report(predictions)
    assert "66.7% mean Dice" in page.text
    assert not page.find_all("img")
    errors = {(row[0], row[3]) for row in page.tables["Metric outliers"][1:]}
    assert errors == {("phantom_010", "The prediction is missing.")}
    (dataset_copy / "imagesTs/phantom_012_0001.nii.gz").unlink()
    autoseg.evaluate(predictions, references, images=dataset_copy / "imagesTs")
    page = parse_report(predictions)
    assert len(page.find_all("img")) == 2
    assert "No overlay for phantom_012" in page.text
    with pytest.raises(InputError, match="no image for any reference"):
        autoseg.evaluate(predictions, references, images=dataset_copy / "imagesTr")


def test_json_output_is_summary_file_without_format_keys(predictions, references, capsys):
    evaluate_command([predictions], references, as_json=True)
    output = json.loads(capsys.readouterr().out)
    assert list(output) == ["patients", "tolerance_mm", "overall", "structures", "caveat"]
    document = json.loads((predictions / "evaluation/summary.json").read_text())
    assert {"format": "autoseg-summary", "version": 1, **output} == document
