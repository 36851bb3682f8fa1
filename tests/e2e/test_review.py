import csv
import hashlib
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import autoseg
from autoseg import InputError
from autoseg.core.geometry import Geometry, Volume
from autoseg.inference.model import Model
from autoseg.inference.predictor import Predictor
from autoseg.io.images import read_volume, write_image
from autoseg.io.phantoms import LABELS, generate_phantom
from autoseg.preprocessing.resampling.images import resample_volume
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import TaskRecord
from autoseg.workspace.staleness import build_fold_run
from tests.support import copy_case, copy_task, make_geometry, read_files

VOXEL_ML = 0.036
requires_colon_in_file_name = pytest.mark.skipif(sys.platform == "win32", reason="Windows file names have no colon")


@pytest.fixture(scope="module")
def two_fold_task(trained_task, tmp_path_factory):
    """fold1 is fold0 with perturbed weights. Together they have four calibration samples per structure."""
    task_directory = copy_task(trained_task, tmp_path_factory.mktemp("work"))
    fold_directory = shutil.copytree(task_directory / "3d/fold0", task_directory / "3d/fold1")
    case_hashes = TaskRecord.load(task_directory / "task.json").case_hashes
    build_fold_run(Plan.load(task_directory / "plan.json"), case_hashes, "3d", "fold1").save(
        fold_directory / "run.json"
    )
    model, generator = Model.load(fold_directory / "model.safetensors"), torch.Generator().manual_seed(0)
    for parameter in model.network.parameters():
        parameter.data *= 1 + 0.15 * torch.randn(parameter.shape, generator=generator)
    model.save(fold_directory / "model.safetensors")
    return task_directory


@pytest.fixture
def input_directory(dataset_copy):
    return dataset_copy / "imagesTs"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_review_rows(output_directory):
    with (output_directory / "review.csv").open(encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def read_review_cases(output_directory):
    return list(dict.fromkeys(row["case"] for row in read_review_rows(output_directory)))


def read_failed_cases(output_directory):
    return [row["case"] for row in read_review_rows(output_directory) if row["flags"].startswith("failed: ")]


def write_phantom_case(directory, name, transform):
    for index, volume in enumerate(transform(*generate_phantom(50)[:2])):
        write_image(directory / f"{name}_000{index}.nii.gz", volume)


def test_model_stores_validation_dice_and_training_volumes(trained_task, phantom_dataset):
    record = Model.load(trained_task / "3d/fold0/model.safetensors").record
    with (trained_task / "3d/fold0/cases.csv").open(encoding="utf-8-sig") as stream:
        rows = [row for row in csv.DictReader(stream) if row["structure"] == "Lesion"]
    expected = sorted((float(row["dice"]), float(row["predicted_ml"])) for row in rows)
    assert np.allclose(np.array(record.calibration_samples["Lesion"])[:, :2], expected, rtol=1e-3)
    validation_names = {row["case"] for row in rows}
    label_paths = [path for path in (phantom_dataset / "labelsTr").iterdir() if path.name[:11] not in validation_names]
    volumes_ml = [(read_volume(path).array == 5).sum() * VOXEL_ML for path in label_paths]
    expected_range = pytest.approx((min(volumes_ml), max(volumes_ml)), rel=1e-3)
    assert record.volume_statistics["Lesion"].deciles_ml[::10] == expected_range


def test_review_has_exact_volumes_and_approximate_dice(two_fold_task, dataset_copy, input_directory, output_directory):
    result = autoseg.predict(input_directory, output_directory, two_fold_task)
    rows = read_review_rows(output_directory)
    assert result.review == output_directory / "review.csv"
    assert not result.flagged
    assert len(rows) == 9
    for row in rows:
        mask, reference = (
            nibabel.load(directory / f"{row['case']}.nii.gz").get_fdata() == LABELS[row["structure"]]
            for directory in (output_directory, dataset_copy / "labelsTs")
        )
        dice = 2 * (mask & reference).sum() / np.sum([mask, reference])
        assert float(row["volume_ml"]) == pytest.approx(mask.sum() * VOXEL_ML, rel=1e-4)
        assert float(row["expected_dice"]) == pytest.approx(dice, abs=0.1)
    case_dice = [float(row["case_expected_dice"]) for row in rows]
    assert case_dice == sorted(case_dice)
    assert [row["rank"] for row in rows] == list("111222333")


def test_review_columns(trained_task, input_directory, output_directory):
    review_path = autoseg.predict(input_directory, output_directory, trained_task).review
    header = review_path.read_text(encoding="utf-8").splitlines()[0]
    assert header == "rank,case,case_expected_dice,structure,volume_ml,expected_dice,usual_dice,confidence,flags"


def test_failed_then_flagged_cases_rank_first_also_on_rerun(two_fold_task, input_directory, output_directory, caplog):
    def enlarge_volume(volume):
        return Volume(volume.array, Geometry(volume.array.shape, np.diag([1.6, 1.6, 1.6, 1]) @ volume.geometry.affine))

    transforms = {
        "z_low_uptake": lambda ct, pet: (ct, Volume(pet.array.clip(max=1.2), pet.geometry)),
        "z_enlarged": lambda ct, pet: (enlarge_volume(ct), enlarge_volume(pet)),
        "=offset": lambda ct, pet: (Volume(ct.array + 1024, ct.geometry), pet),
    }
    for name, transform in transforms.items():
        write_phantom_case(input_directory, name, transform)
    (input_directory / "z_broken_0000.nii.gz").touch()
    result = autoseg.predict(input_directory, output_directory, two_fold_task, force=True)
    flags = {(row["case"], row["structure"]): row["flags"] for row in read_review_rows(output_directory)}
    case_names = read_review_cases(output_directory)
    assert case_names[0] == "z_broken"
    assert flags["z_broken", ""].startswith("failed: ")
    assert [name.lstrip("'") for name in case_names[1:4]] == result.flagged
    assert set(result.flagged) == set(transforms)
    assert flags["z_low_uptake", "Lesion"].startswith("missing: 100% of the training cases")
    assert "Check z_low_uptake. Lesion is missing" in caplog.text
    assert "large: " in flags["z_enlarged", "Lesion"]
    assert "unusual: CT has a mean voxel size" in flags["z_enlarged", "Lesion"]
    assert "forced: CT has soft tissue at 10" in flags["'=offset", "Lesion"]
    assert result.flagged[-1] == "z_enlarged"
    assert {row["expected_dice"] for row in read_review_rows(output_directory) if row["case"] == "'=offset"} <= {
        "",
        "0.0",
    }

    previous_files, previous_mtime = read_files(output_directory), result.review.stat().st_mtime_ns
    assert autoseg.predict(input_directory, output_directory, two_fold_task).flagged == result.flagged
    assert read_files(output_directory) == previous_files
    assert result.review.stat().st_mtime_ns == previous_mtime
    (input_directory / "z_broken_0000.nii.gz").unlink()
    (output_directory / "z_low_uptake.nii.gz").unlink()
    autoseg.predict(input_directory / "phantom_010_0000.nii.gz", output_directory, two_fold_task)
    assert len(read_review_cases(output_directory)) == 5
    assert {"z_broken", "z_low_uptake"}.isdisjoint(read_review_cases(output_directory))


@requires_colon_in_file_name
@pytest.mark.parametrize("failing_stage", ["discovery", "reading"])
def test_failure_is_not_attributed_to_case_with_prefix_of_its_name(
    trained_task, input_directory, output_directory, tmp_path, failing_stage
):
    for name in ("pt1", "pt1: visit 2"):
        copy_case(input_directory, tmp_path / "in", "phantom_010", name)
    autoseg.predict(tmp_path / "in", output_directory, trained_task)
    pet_path = tmp_path / "in/pt1: visit 2_0001.nii.gz"
    if failing_stage == "discovery":
        pet_path.unlink()
    else:
        pet_path.write_bytes(b"truncated")
    result = autoseg.predict(tmp_path / "in", output_directory, trained_task)
    (failure,) = result.failures
    assert failure.startswith("pt1: visit 2: ")
    assert result.up_to_date == ["pt1"]
    assert [path.name for path in output_directory.glob("*.nii.gz")] == ["pt1.nii.gz"]
    assert read_failed_cases(output_directory) == ["pt1: visit 2"]
    assert read_review_cases(output_directory) == ["pt1: visit 2", "pt1"]


@requires_colon_in_file_name
def test_version_1_failure_file_of_another_shard_is_read(trained_task, input_directory, output_directory, tmp_path):
    for name in ("pt1", "pt1: visit 2"):
        copy_case(input_directory, tmp_path / "in", "phantom_010", name)
    (tmp_path / "in/pt1: visit 2_0001.nii.gz").unlink()
    autoseg.predict(tmp_path / "in", output_directory, trained_task, shard="2/2")
    (failures_path,) = output_directory.glob(".autoseg/review/failures-*.json")
    version_1_failures = ["deleted_case: no file", "pt1: visit 2: channel PET: no file"]
    failures_path.write_text(json.dumps(version_1_failures))
    autoseg.predict(tmp_path / "in", output_directory, trained_task, shard="1/2")
    assert read_review_cases(output_directory) == ["deleted_case", "pt1: visit 2", "pt1"]
    assert read_review_rows(output_directory)[1]["flags"] == "failed: channel PET: no file"
    assert json.loads((output_directory / "manifest.json").read_text())["failures"] == version_1_failures


def test_uncalibrated_model_logs_reason_and_ranks_by_confidence(
    trained_task, input_directory, output_directory, tmp_path, caplog
):
    model = Model.load(trained_task / "3d/fold0/model.safetensors")
    Model(model.record.replace(calibration_samples={}), model.network).save(tmp_path / "full")
    with caplog.at_level("INFO", "autoseg"):
        autoseg.predict(input_directory, output_directory, tmp_path / "full")
    rows = read_review_rows(output_directory)
    case_confidences = np.reshape([float(row["confidence"]) for row in rows], (3, 3)).mean(axis=1)
    assert "no held-out cases" in caplog.text
    assert {row["expected_dice"] for row in rows} == {""}
    assert (np.diff(case_confidences) >= -1e-4).all()
    assert "4 held-out cases" in Predictor(trained_task).model_set.calibration_note


def test_manifest_has_digests_of_model_inputs_and_outputs(trained_task, input_directory, output_directory):
    def compute_digest(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    autoseg.predict(input_directory, output_directory, trained_task)
    manifest = json.loads((output_directory / "manifest.json").read_text())
    case = manifest["cases"]["phantom_011"]
    assert list(manifest) == ["format", "version", "model", "cases", "failures"]
    assert (
        " ".join(manifest["model"]) == "key description sha256 largest_only mirror channels structures note identities"
    )
    assert manifest["model"]["sha256"] == [compute_digest(trained_task / "3d/fold0/model.safetensors")]
    assert case["inputs"] == {path.name: compute_digest(path) for path in input_directory.glob("phantom_011_*")}
    assert case["outputs"] == {"phantom_011.nii.gz": compute_digest(output_directory / "phantom_011.nii.gz")}
    assert case["software"]["torch"] == torch.__version__


def test_edited_review_is_not_overwritten(trained_task, input_directory, output_directory):
    review_path = autoseg.predict(input_directory, output_directory, trained_task).review
    edited_text = review_path.read_text() + "checked by AB\n"
    review_path.write_text(edited_text)
    with pytest.raises(InputError, match=r"review\.csv has been edited"):
        autoseg.predict(input_directory, output_directory, trained_task)
    assert review_path.rename(output_directory / "edited.csv").read_text() == edited_text
    assert len(autoseg.predict(input_directory, output_directory, trained_task).up_to_date) == 3
    assert review_path.exists()


def test_extra_outputs_do_not_affect_masks_or_evaluate(
    two_fold_task, dataset_copy, input_directory, output_directory, tmp_path
):
    input_path = input_directory / "phantom_010_0000.nii.gz"
    autoseg.predict(input_path, output_directory, two_fold_task, disagreement=True, previews=True, probabilities=True)
    labels = read_volume(output_directory / "phantom_010.nii.gz").array
    assert np.array_equal(labels, Predictor(two_fold_task).predict(input_path).labels().array)
    fold_labels = [
        Predictor(two_fold_task / "3d" / fold).predict(input_path).labels().array for fold in ("fold0", "fold1")
    ]
    percentages = read_volume(output_directory / "review/disagreement/phantom_010.nii.gz").array
    assert percentages.any()
    assert np.array_equal(percentages, 100 * np.mean(fold_labels != labels, axis=0))
    preview = np.array(Image.open(output_directory / "review/previews/phantom_010.png").convert("RGB"))
    assert np.ptp(preview, axis=2).max() > 100
    assert autoseg.evaluate(output_directory, dataset_copy / "labelsTs/phantom_010.nii.gz").mean_dice > 0.8
    with pytest.raises(InputError, match="one model"):
        autoseg.predict(input_path, tmp_path / "other", two_fold_task / "3d/fold0", disagreement=True)


def test_keyboard_interrupt_writes_review_of_finished_cases(
    trained_task, input_directory, output_directory, monkeypatch
):
    remaining_calls = [Predictor.predict_volumes]

    def interrupt_second_call(*arguments, **options):
        if not remaining_calls:
            raise KeyboardInterrupt
        return remaining_calls.pop()(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Predictor, "predict_volumes", interrupt_second_call)
        autoseg.predict(input_directory, output_directory, trained_task)
    assert read_review_cases(output_directory) == ["phantom_010"]
    assert autoseg.predict(input_directory, output_directory, trained_task).up_to_date == ["phantom_010"]


def test_concurrent_shards_write_same_files_as_single_run(trained_task, input_directory, output_directory, tmp_path):
    def predict_shard(index):
        return autoseg.predict(input_directory, output_directory, trained_task, shard=f"{index}/5")

    def read_visible_files(directory):
        return {name: content for name, content in read_files(directory).items() if not name.startswith(".")}

    (input_directory / "bad_0000.nii.gz").touch()
    autoseg.predict(input_directory, tmp_path / "unsharded", trained_task)
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(predict_shard, range(1, 6)))
    assert [len(result.written) for result in results] == [0, 1, 1, 1, 0]
    assert [len(result.failures) for result in results] == [1, 0, 0, 0, 0]
    assert read_visible_files(output_directory) == read_visible_files(tmp_path / "unsharded")
    assert read_review_cases(output_directory)[0] == "bad"


def test_mask_at_scan_edge_is_flagged_with_its_volume(trained_task):
    ct, pet, labels = generate_phantom(50)
    stop = round(np.argwhere(labels.array == LABELS["Lesion"])[:, 0].mean()) + 1
    bbox = (slice(0, stop), *ct.geometry.bbox[1:])
    volumes = {"CT": Volume(ct.array[bbox], ct.geometry.crop(bbox)), "PET": pet}
    lesion = Predictor(trained_task).predict_volumes(volumes, volumes).review.structures["Lesion"]
    assert lesion.flags[0].startswith(f"cut off: its {lesion.volume_ml:.3g} ml reach the superior edge")


def test_finer_voxels_are_not_flagged(trained_task):
    volumes = dict(zip(("CT", "PET"), generate_phantom(50, make_geometry((48, 64, 80), (2, 1.5, 1.5))), strict=False))
    assert Predictor(trained_task).predict_volumes(volumes, volumes).review.flag_messages == []


def test_header_without_orientation_is_flagged_for_lateral_structures(trained_task, input_directory, output_directory):
    paths = {"CT": input_directory / "phantom_010_0000.nii.gz", "PET": input_directory / "phantom_010_0001.nii.gz"}
    geometry = make_geometry((24, 32, 40), (4, 3, 3))
    ct, pet, _ = generate_phantom(50, geometry)
    images = {}
    for name, array in (("CT", ct.array), ("PET", resample_volume(pet, geometry))):
        images[name] = nibabel.Nifti1Image(array.T, None)
        images[name].header.set_zooms((3, 3, 4))
        images[name].to_filename(paths[name])
    assert autoseg.predict(input_directory, output_directory, trained_task).flagged == ["phantom_010"]
    assert "unoriented: the header of CT" in read_review_rows(output_directory)[0]["flags"]
    assert Predictor(trained_task).predict(images).review.flags[0].startswith("unoriented")
    assert Predictor(trained_task, structures=["Lesion"]).predict(paths).review.flags == ()
