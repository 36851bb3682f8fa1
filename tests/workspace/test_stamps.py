import pytest

from autoseg.workspace.paths import TaskDirectory
from autoseg.workspace.stamps import OutputStamp, iterate_file_statuses


@pytest.fixture
def create_stamp(tmp_path):
    """Return a function that creates the stamp of out.html, which is current."""
    for name in ("Task/plan.json", "Task/3d/fold0/run.json", "Task@CT/plan.json", "Other/plan.json", "out.html"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")

    def create(option="first"):
        return OutputStamp(TaskDirectory(tmp_path / "Task"), tmp_path / "out.html", option)

    assert not create().is_current()
    create().save()
    return create


@pytest.mark.parametrize(
    "name", ["Task/plan.json", "Task/3d/fold0/summary.json", "Task@CT/plan.json", "out.html", "Task/.stamps.json"]
)
def test_changed_file_invalidates_stamp(create_stamp, tmp_path, name):
    (tmp_path / name).write_text("changed")
    assert not create_stamp().is_current()


def test_stamp_depends_on_options_but_not_on_other_tasks(create_stamp, tmp_path):
    (tmp_path / "Other/plan.json").write_text("changed")
    assert create_stamp().is_current()
    assert not create_stamp("second").is_current()


def test_input_that_changes_before_save_invalidates_stamp(create_stamp, tmp_path):
    stamp = create_stamp()
    (tmp_path / "Task/plan.json").write_text("changed")
    stamp.save()
    assert not create_stamp().is_current()


def test_file_statuses_follow_symlinked_directories_and_stop_at_cycles(tmp_path):
    dataset_root, images_directory = tmp_path / "dataset", tmp_path / "images"
    dataset_root.mkdir()
    images_directory.mkdir()
    (images_directory / "case.nii").write_bytes(b"123")
    (dataset_root / "imagesTr").symlink_to(images_directory)
    (images_directory / "cycle").symlink_to(dataset_root)
    statuses = [(path, size) for path, size, _ in iterate_file_statuses(dataset_root)]
    assert statuses == [(str(dataset_root / "imagesTr" / "case.nii"), 3)]
