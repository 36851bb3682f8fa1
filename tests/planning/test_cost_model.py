import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoseg.planning.cost_model import estimate_training_bytes
from autoseg.preprocessing.cache import write_cached_case
from autoseg.training.data.loader import PatchLoader
from autoseg.training.data.sampler import PatchSampler
from autoseg.training.distributed import DistributedContext
from autoseg.training.engine import TrainingEngine
from tests.support import make_model_config


class TensorMemoryTracker(TorchDispatchMode):
    """Tracks the peak total size of the tensors that are allocated in its context."""

    def __init__(self):
        super().__init__()
        self.bytes_by_storage, self.peak_bytes = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            if storage._cdata not in self.bytes_by_storage:
                self.bytes_by_storage[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.bytes_by_storage.pop, storage._cdata)
        self.peak_bytes = max(self.peak_bytes, sum(self.bytes_by_storage.values()))
        return result


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize(("spatial_dims", "structure_count"), [(3, 1), (3, 20), (2, 3)])
def test_memory_estimate_is_within_15_percent_of_peak_tensor_memory(
    tmp_path, spatial_dims, structure_count, activation
):
    device, patch_size = torch.device("cpu"), [32, 32, 32] if spatial_dims == 3 else [1, 160, 160]
    structures = [{"name": str(value), "value": value} for value in range(1, structure_count + 1)]
    config = make_model_config(spatial_dims, structures, patch_size=patch_size)
    levels = [level.replace(feature_count=4 * level.feature_count) for level in config.network.levels]
    config = config.replace(network=config.network.replace(activation=activation, levels=levels))
    labels, class_locations = np.zeros((1, 40, 160, 160), np.int8), np.full((structure_count + 1, 1, 3), 20)
    annotated = [True] * structure_count
    cases = [write_cached_case(tmp_path / "case", labels.astype(float), labels, class_locations, np.ones(3), annotated)]
    with TensorMemoryTracker() as tracker:
        engine = TrainingEngine(config, 0, DistributedContext(device), torch.bfloat16)
        loader, sampler = PatchLoader(cases, config, device, False), PatchSampler(cases, config, 0)
        for batch in loader(map(sampler.sample_batch, range(2))):
            engine.step(0, batch)
    assert estimate_training_bytes(config) == pytest.approx(tracker.peak_bytes, rel=0.15)
