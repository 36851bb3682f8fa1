import pytest

from autoseg.serving.watcher import DirectoryWatcher
from tests.serving.fixtures import SETTLE_SECONDS, write_series
from tests.support import read_files


@pytest.fixture
def poll_share(tmp_path):
    def poll(node):
        watcher = DirectoryWatcher(tmp_path / "share", "AUTOSEG", SETTLE_SECONDS, node.spool, node.jobs, node.database)
        for _ in range(3):
            watcher.poll_directory()
        node.run_until_idle()

    return poll


def test_exported_series_is_delivered_once_and_left_unchanged(start_node, tmp_path, deliveries, poll_share):
    write_series(tmp_path / "share")
    (tmp_path / "share" / "notes.txt").write_text("not DICOM")
    files, node = read_files(tmp_path / "share"), start_node()
    poll_share(node)
    node.spool.delete_expired_studies(0)
    poll_share(start_node())
    assert len(deliveries) == 1
    assert read_files(tmp_path / "share") == files


@pytest.mark.parametrize("byte_count", [300, -350, -20])
def test_partially_copied_end_slice_delays_its_series(start_node, tmp_path, deliveries, poll_share, caplog, byte_count):
    node, path = start_node(), write_series(tmp_path / "share" / "Doe Jane").files[-1]
    content = path.read_bytes()
    path.write_bytes(content[:byte_count])
    poll_share(node)
    assert not deliveries
    assert "Doe" not in caplog.text
    path.write_bytes(content)
    poll_share(node)
    node.run_until_idle(10 * SETTLE_SECONDS)
    assert node.get_states() == ["delivered"]
