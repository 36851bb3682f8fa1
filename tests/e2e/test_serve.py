"""`autoseg serve` as a process: against DCMTK and Orthanc, and under SIGKILL."""

import json
import shutil
import subprocess
import sys

import pydicom
import pytest

import autoseg
from tests.cli.manual import REPOSITORY_ROOT
from tests.serving.fixtures import get_contours, write_model, write_series
from tests.serving.kills import run_kill_trial
from tests.serving.peers import LOOPBACK_ONLY_PREFIX, ORTHANC, STORESCU, can_isolate_network
from tests.support import run_cli


@pytest.fixture(params=["phantom", pytest.param("STS_002", marks=pytest.mark.real_data)])
def study(request, tmp_path):
    """The directory of each series, and a model with three channels."""
    is_phantom = request.param == "phantom"
    model = write_model(
        tmp_path / "model.safetensors", ["CT", "PET", "MR"], spacing=(2, 1, 1) if is_phantom else (4,) * 3
    )
    for modality, name in (("MR", "MR_T1"), ("CT", "CT"), ("PT", "PET")):
        if is_phantom:
            write_series(tmp_path / "in", modality, "STS_002")
        else:
            source = request.getfixturevalue("real_data") / "formats/sarcoma_dicom/dicom" / name / "image"
            shutil.copytree(source, tmp_path / "in" / name)
    return sorted((tmp_path / "in").iterdir()), model


def test_study_from_storescu_reaches_orthanc_with_the_contours_of_predict(study, tmp_path):
    if not (ORTHANC.exists() and STORESCU.exists() and can_isolate_network()):
        pytest.skip("needs DCMTK, Orthanc and network namespaces")
    series_directories, model = study
    script = [sys.executable, "-m", "tests.serving.orthanc_round_trip", tmp_path, model, *series_directories]
    subprocess.run([*LOOPBACK_ONLY_PREFIX, *script], cwd=REPOSITORY_ROOT, check=True)
    (stored_path,) = (path for path in (tmp_path / "orthanc").rglob("*") if path.is_file())
    autoseg.predict(tmp_path / "in", tmp_path / "out", model, format="rtstruct")
    contours = get_contours(pydicom.dcmread(stored_path))
    assert contours[0]
    assert contours == get_contours(pydicom.dcmread(tmp_path / "out" / "STS_002.dcm"))

    status_text = run_cli("status", cwd=tmp_path).stdout
    assert status_text.startswith("node.node: 1 delivered.")
    page = (tmp_path / "autoseg_work/node.node/monitoring.html").read_text()
    assert "STS_002" not in (tmp_path / "node.log").read_text().replace(str(tmp_path), "") + status_text + page
    (entry,) = json.loads(run_cli("status", "node.toml", "--json", "--patient-ids", cwd=tmp_path).stdout)
    assert [(job["state"], job["patient_id"]) for job in entry["node"]["jobs"]] == [("delivered", "STS_002")]


def test_kills_lose_and_duplicate_nothing(tmp_path):
    result = run_kill_trial(tmp_path, kill_count=3)
    assert result.lost_count == 0
    assert result.duplicated_count == 0
    assert result.distinct_contour_count == 1
