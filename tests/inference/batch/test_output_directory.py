import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoseg import InputError
from autoseg.inference.batch.output_directory import Shard, lock_shard


@given(st.lists(st.text("aB1_/é", min_size=1), unique=True, max_size=40), st.integers(1, 16))
def test_shards_partition_cases_evenly_in_any_input_order(names, shard_count):
    partitions = [Shard(index, shard_count).select_cases(names) for index in range(1, shard_count + 1)]
    assert sorted(name for partition in partitions for name in partition) == sorted(names)
    assert np.ptp([len(partition) for partition in partitions]) <= 1
    assert partitions[0] == Shard(1, shard_count).select_cases(names[::-1])


@pytest.mark.parametrize("text", ["0/4", "5/4", "3", "1/0", "-1/2", ""])
def test_invalid_shard_is_rejected(text):
    with pytest.raises(InputError, match="as in 3/16"):
        Shard.from_text(text)


@pytest.mark.parametrize(
    ("model_hash", "shard"), [("a", Shard(1, 2)), ("a", Shard(2, 3)), ("a", Shard()), ("b", Shard(2, 2))]
)
def test_conflicting_shard_or_model_cannot_lock_output_directory(tmp_path, model_hash, shard):
    with (
        lock_shard(tmp_path, "a", Shard(1, 2)),
        lock_shard(tmp_path, "a", Shard(2, 2)),
        pytest.raises(InputError, match="Another prediction"),
        lock_shard(tmp_path, model_hash, shard),
    ):
        pass
    with lock_shard(tmp_path, model_hash, shard):
        pass
