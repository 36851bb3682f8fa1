import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import autoseg
from autoseg.io.phantoms import write_phantom_dataset
from tests.support import copy_task, plan_small_task

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

DATASET_NAME = "Task07_Phantoms"


def pytest_addoption(parser):
    default = Path(__file__).parents[2] / "shared" / "data"
    parser.addoption("--data", type=Path, default=default, help="the directory of public datasets")


def pytest_configure(config):
    # xdist runs one worker per core, and the workers inherit this environment.
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def real_data(request):
    """The directory of public datasets. Tests that use it carry the marker `real_data`."""
    data_directory = request.config.getoption("--data")
    if not data_directory.is_dir():
        pytest.skip(f"no public data in {data_directory}")
    return data_directory


@pytest.fixture(autouse=True)
def unset_work_directory(monkeypatch):
    monkeypatch.delenv("AUTOSEG_WORKDIR", raising=False)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """`build_once(name, builder)` calls `builder(directory)` once for all xdist workers, and returns that path."""
    base_directory = tmp_path_factory.getbasetemp()
    root = (base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "fixtures"
    root.mkdir(exist_ok=True)

    def build_directory(name, builder):
        directory, marker = root / name, root / f"{name}.done"
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                builder(directory)
                marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def phantom_dataset(build_once):
    """Ten training and three test phantoms. Read-only: tests that modify them use `dataset_copy`."""
    return build_once("phantoms", lambda root: write_phantom_dataset(root / DATASET_NAME, 10, 3)) / DATASET_NAME


@pytest.fixture
def dataset_copy(phantom_dataset, tmp_path):
    return shutil.copytree(phantom_dataset, tmp_path / DATASET_NAME)


@pytest.fixture(scope="session")
def planned_task(build_once, phantom_dataset):
    """A read-only task with a plan of 4 steps and no trained fold."""
    return build_once("planned", lambda root: plan_small_task(phantom_dataset, root)) / DATASET_NAME


@pytest.fixture(scope="session")
def cross_validated_task(build_once, planned_task):
    """A read-only task whose five 3d folds are trained for 4 steps."""
    root = build_once("cross_validated", lambda root: autoseg.train(copy_task(planned_task, root), "3d", "cv"))
    return root / DATASET_NAME


@pytest.fixture(scope="session")
def trained_task(build_once, phantom_dataset):
    """A read-only task whose 3d fold0 has converged on the phantoms."""

    def train_fold(root):
        autoseg.train(plan_small_task(phantom_dataset, root, steps=200), "3d", "fold0")

    return build_once("trained", train_fold) / DATASET_NAME
