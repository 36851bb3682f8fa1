"""Files that the first release wrote must open, count as up to date, predict and resume, without being rewritten."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import autoseg
from autoseg.core.files import compute_file_digest, read_json
from autoseg.io.images import read_volume
from autoseg.schemas.task import BUILT_IN_PROFILES, DeviceProfile
from autoseg.workspace.paths import TaskDirectory

VERSION_1_COMMIT = "df64998"
REPOSITORY_ROOT = Path(__file__).parents[2]
PLAN_OPTIONS = {"budget": "30s", "profile": "profile.json"}
# Commands regenerate these from the stored formats, with the wording of the running release.
# digests.json holds the digest of the manifest, and .stamps.json that of the report.
DERIVED_FILE_NAMES = ("report.html", "manifest.json", "digests.json", ".stamps.json")


def write_version_1_files(directory):
    archive = subprocess.check_output(["git", "archive", VERSION_1_COMMIT, "autoseg", "tests"], cwd=REPOSITORY_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory / "code", filter="data")
    (directory / "files").mkdir()
    script_path = Path(__file__).with_name("write_format_version_1.py")
    environment = {name: value for name, value in os.environ.items() if name != "AUTOSEG_WORKDIR"}
    subprocess.run(
        [sys.executable, script_path, str(torch.get_num_threads())],  # the weights depend on the thread count
        cwd=directory / "files",
        env=environment | {"PYTHONPATH": str(directory / "code")},
        check=True,
        timeout=600,
    )


def has_version_1_commit():
    command = ["git", "cat-file", "-e", VERSION_1_COMMIT]
    return shutil.which("git") and subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True).returncode == 0


def compute_digests(directory):
    return {
        str(path.relative_to(directory)): compute_file_digest(path)
        for path in directory.rglob("*")
        if path.is_file() and path.name not in DERIVED_FILE_NAMES and ".lock" not in path.name
    }


@pytest.fixture(autouse=True)
def version_1_directory(build_once, monkeypatch):
    """Run the test in the directory of version-1 files, and fail it if it changes, adds or removes one."""
    if not has_version_1_commit():
        pytest.skip(f"the git history has no commit {VERSION_1_COMMIT}")
    directory = build_once("format_version_1", write_version_1_files) / "files"
    monkeypatch.chdir(directory)
    # task.json stores absolute paths, so the tests use the original directory, serialized by a lock.
    with FileLock(directory.with_name("files.lock")):
        expected_digests = compute_digests(directory)
        yield directory
        assert compute_digests(directory) == expected_digests


def test_profile_equals_builtin_profile():
    assert DeviceProfile.load(Path("profile.json")) == BUILT_IN_PROFILES["laptop"]


@pytest.mark.parametrize(("name", "source"), [("Source", None), ("Tuned", "Source")])
def test_plan_is_up_to_date(name, source):
    assert read_json(Path("autoseg_work", name, "plan.json"))["version"] == 1
    assert not autoseg.plan("Phantoms", name=name, source=source, **PLAN_OPTIONS).is_new


def test_status_reads_folds_and_selection():
    (source,), (interrupted,) = autoseg.status("Source"), autoseg.status("Interrupted")
    assert source.selected == ["3d"]
    assert [(fold.is_finished, fold.steps) for fold in source.folds] == [(True, 10)] * 2
    assert [(fold.is_finished, fold.step) for fold in interrupted.folds] == [(False, 4)]


def test_folds_and_selection_are_up_to_date():
    assert [fold.is_new for fold in autoseg.train("Source", "3d", "cv", device="cpu")] == [False, False]
    assert not autoseg.select("Source").is_new


def test_comparison_of_fine_tuning_task_is_up_to_date():
    assert not autoseg.compare("Tuned", ["CT", "PET"], device="cpu").is_new


def test_report_shows_selection(tmp_path):
    assert "as selected" in autoseg.report("Source", tmp_path).read_text()


def test_export_is_up_to_date():
    assert not autoseg.export("Source", "model.zip").is_new


@pytest.mark.parametrize("model", ["Source", "model.zip"])
def test_predictions_are_up_to_date(model, tmp_path):
    output_directory = shutil.copytree("predictions", tmp_path / "predictions")
    result = autoseg.predict("Phantoms/imagesTs", output_directory, model, probabilities=True, device="cpu")
    assert result.up_to_date == ["phantom_005"]
    assert compute_digests(output_directory) == compute_digests(Path("predictions"))


@pytest.mark.parametrize("model", ["Source", "model.zip"])
def test_masks_and_probabilities_are_identical(model, tmp_path):
    autoseg.predict("Phantoms/imagesTs", tmp_path, model, probabilities=True, device="cpu")
    expected_paths = list(Path("predictions").rglob("*.nii.gz"))
    assert len(expected_paths) == 4
    assert read_volume(Path("predictions/phantom_005.nii.gz")).array.any()
    for expected_path in expected_paths:
        actual = read_volume(tmp_path / expected_path.relative_to("predictions"))
        assert np.array_equal(actual.array, read_volume(expected_path).array)


def test_interrupted_fold_resumes_to_identical_weights(tmp_path, caplog):
    task = TaskDirectory(shutil.copytree("autoseg_work/Interrupted", tmp_path / "Interrupted"))
    expected_cache = compute_digests(task.cache_directory)
    with caplog.at_level("INFO", "autoseg"):
        autoseg.train(task.path, "3d", "fold0", device="cpu")
    assert "step 4" in caplog.text
    expected_weights = load_file("autoseg_work/Resumed/3d/fold0/model.safetensors")
    torch.testing.assert_close(load_file(task.get_fold("3d", "fold0").model_path), expected_weights, rtol=0, atol=0)
    assert compute_digests(task.cache_directory) == expected_cache


def test_task_can_be_updated(tmp_path):
    task_directory = shutil.copytree("autoseg_work/Resumed", tmp_path / "Resumed")
    result = autoseg.update(task_directory, steps=1)
    assert result.version.number == 2
    assert result.change is not None


def test_dicom_import_is_up_to_date():
    image_paths = list(Path("Imported").rglob("*.nii.gz"))
    expected_times = [path.stat().st_mtime_ns for path in image_paths]
    assert image_paths
    autoseg.import_dicom("dicom", "Imported")
    assert [path.stat().st_mtime_ns for path in image_paths] == expected_times
