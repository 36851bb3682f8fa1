import threading

import pytest

from autoseg.inference.batch.pipeline import run_pipelined

TIMEOUT_SECONDS = 30


def test_stages_run_concurrently_with_at_most_three_items_in_memory():
    loaded_items, loaded_counts = set(), []
    started = {(stage, item): threading.Event() for stage in ("read", "process") for item in range(22)}
    for key in (("read", 20), ("read", 21), ("process", 20)):
        started[key].set()

    def read_item(item):
        loaded_items.add(item)
        loaded_counts.append(len(loaded_items))
        started["read", item].set()

    def process_item(item):
        started["process", item].set()
        assert started["read", item + 1].wait(TIMEOUT_SECONDS)

    def write_item(item):
        assert started["process", item + 1].wait(TIMEOUT_SECONDS)
        assert started["read", item + 2].wait(TIMEOUT_SECONDS)
        loaded_items.remove(item)

    run_pipelined(range(20), read_item, process_item, write_item, "Testing")
    assert not loaded_items
    assert len(loaded_counts) == 20
    assert max(loaded_counts) == 3


@pytest.mark.parametrize(
    ("failing_stage", "error_type"), [("read", OSError), ("process", KeyboardInterrupt), ("write", OSError)]
)
def test_exception_preserves_previous_items_and_skips_later_ones(failing_stage, error_type):
    written_items, thread_count = [], threading.active_count()

    def create_stage(stage):
        def run_stage(item):
            if (stage, item) == (failing_stage, 3):
                raise error_type
            if stage == "write":
                written_items.append(item)

        return run_stage

    with pytest.raises(error_type):
        run_pipelined(range(9), *map(create_stage, ("read", "process", "write")), "Testing")
    assert written_items == [0, 1, 2]
    assert threading.active_count() == thread_count


def test_prepare_runs_while_first_item_is_read():
    barrier, processed = threading.Barrier(2, timeout=60), []
    run_pipelined([1], lambda item: barrier.wait(), processed.append, lambda item: None, "Test", barrier.wait)
    assert processed == [1]
