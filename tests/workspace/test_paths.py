import pytest

from autoseg.core.errors import InputError
from autoseg.core.files import write_text
from autoseg.workspace.paths import TaskDirectory


@pytest.fixture
def work_directory(tmp_path):
    for name in ("Task01_HNC", "Task01_HNC@CT", "Task01_HNC@CT-PET", "Task01_HNC@MR-PET", "Task02"):
        write_text(tmp_path / name / "task.json", "{}")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "expected"),
    [("task01", "Task01_HNC"), ("Task01@CT", "Task01_HNC@CT"), ("Task01@mr", "Task01_HNC@MR-PET")],
)
def test_task_is_found_by_unique_prefix(work_directory, name, expected):
    assert TaskDirectory.find_by_name(name, work_directory).name == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("Task0", r"Task01_HNC or Task02\."), ("Task03", "has no task"), ("missing/Task02", "no directory")],
)
def test_ambiguous_or_unknown_task_is_rejected(work_directory, name, message):
    with pytest.raises(InputError, match=message):
        TaskDirectory.find_by_name(name, work_directory)
