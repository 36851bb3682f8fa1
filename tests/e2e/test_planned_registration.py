import numpy as np
import pytest

import autoseg
from autoseg import InputError
from autoseg.preprocessing.registration import registrar
from autoseg.preprocessing.registration.transform import RegistrationResult, SpatialTransform
from autoseg.schemas.plan import Plan
from tests.support import plan_small_task, rewrite_image

FAILURE = "the Jacobian is negative"


@pytest.fixture
def registration_calls(monkeypatch):
    """Replace Elastix with a stub that fails for an all-negative image. Return the transform type of each call."""
    transform_types = []

    def register_volumes(reference, moving, config):
        transform_types.append(config.transform_type)
        if moving[0].array.max() < 0:
            return RegistrationResult(None, FAILURE)
        return RegistrationResult(SpatialTransform(np.eye(4)), mean_displacement_mm=2.0)

    monkeypatch.setattr(registrar, "register_volumes", register_volumes)
    return transform_types


def make_image_negative(path):
    rewrite_image(path, lambda values: values - values.max() - 1)


def test_plan_registers_each_case_once_and_reports_failures(dataset_copy, tmp_path, registration_calls, caplog):
    make_image_negative(dataset_copy / "imagesTr/phantom_003_0001.nii.gz")
    task_directory = plan_small_task(dataset_copy, tmp_path / "work", register="PET:rigid")
    plan = Plan.load(task_directory / "plan.json")
    assert plan.unregistered_cases == {"PET": ("phantom_003",)}
    assert f"phantom_003: {FAILURE}" in plan.rationale["data"]["registration of PET"]
    assert "phantom_003: PET could not be registered" in caplog.text
    autoseg.train(task_directory, fold="fold0")
    assert registration_calls == ["rigid"] * 10


@pytest.mark.usefixtures("registration_calls")
def test_predict_rejects_a_failed_registration_unless_forced(phantom_dataset, tmp_path, monkeypatch):
    task_directory = plan_small_task(phantom_dataset, tmp_path / "work", steps=1, register="PET:rigid")
    (fold,) = autoseg.train(task_directory, fold="full")
    monkeypatch.setattr(registrar, "register_volumes", lambda *arguments: RegistrationResult(None, FAILURE))
    image_path, output_directory = phantom_dataset / "imagesTs/phantom_010_0000.nii.gz", tmp_path / "output"
    (failure,) = autoseg.predict(image_path, output_directory, fold.folder).failures
    assert f"(channel PET) could not be registered: {FAILURE}" in failure
    assert not list(output_directory.glob("*.nii.gz"))
    forced_result = autoseg.predict(image_path, output_directory, fold.folder, force=True)
    assert forced_result.flagged == ["phantom_010"]
    assert "could not be registered" in forced_result.review.read_text()


@pytest.mark.usefixtures("registration_calls")
def test_channel_that_fails_in_all_cases_is_rejected(dataset_copy, tmp_path):
    for path in (dataset_copy / "imagesTr").glob("*_0001.nii.gz"):
        make_image_negative(path)
    with pytest.raises(InputError, match="PET could not be registered in any case"):
        plan_small_task(dataset_copy, tmp_path / "work", register="PET")
