from threading import Event

import numpy as np
import pytest
import torch

from autoseg.core.errors import StoppedError
from autoseg.training import trainer
from autoseg.training.distributed import DistributedContext
from autoseg.training.engine import TrainingEngine
from autoseg.training.trainer import TrainingSpec, train_network
from autoseg.workspace.paths import FoldDirectory
from tests.support import make_model_config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")

TRAINING_OPTIONS = {
    "augmentation": {"mirror_axes": [1], "affine_probability": 0.5, "max_zoom": 1.2, "intensity_strength": 1},
    "frozen_batch_norm_fraction": 0.5,
    "weight_averaging_fraction": 0.3,
    "later_stages": [
        {"steps": 10, "loss": {"focal_weight": 1, "tversky_weight": 1}, "optimizer": {"muon_learning_rate": None}}
    ],
}


@pytest.fixture
def train_weights(make_case, monkeypatch, tmp_path):
    """Train in float32 on three cases, the first of which is unannotated."""
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(trainer, "select_autocast_dtype", lambda device: torch.float32)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    cases = [
        make_case(np.random.default_rng(seed).integers(2, size=(14, 14, 14)), annotated=[seed > 0]) for seed in range(3)
    ]

    def run_training(run_name, device, dimensions=3, **options):
        config, distributed = (
            make_model_config(dimensions, initial_patch_size=[8, 8, 8], **TRAINING_OPTIONS),
            DistributedContext(torch.device(device)),
        )
        spec = TrainingSpec(config, cases, FoldDirectory(tmp_path / run_name), 0, distributed, **options)
        return torch.cat([tensor.flatten().float() for tensor in train_network(spec).state_dict().values()])

    return run_training


@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("resident", [False, True])
def test_cuda_graph_training_matches_cpu(train_weights, monkeypatch, dimensions, resident):
    expected = train_weights("cpu", "cpu", dimensions)
    update_weights, captured_modes = TrainingEngine._update_weights, []

    def record_capture(engine, *inputs):
        if torch.cuda.is_current_stream_capturing():
            captured_modes.append(engine.network.training)
        return update_weights(engine, *inputs)

    monkeypatch.setattr(TrainingEngine, "_update_weights", record_capture)
    monkeypatch.setattr(trainer, "fits_on_device", lambda *_: resident)
    torch.testing.assert_close(train_weights("gpu", "cuda", dimensions), expected, atol=2e-3, rtol=0)
    assert captured_modes == [True, False, True]


@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")])
def test_training_resumes_on_either_device(train_weights, first_device, second_device):
    stop_event = Event()
    with pytest.raises(StoppedError):
        train_weights("resumed", first_device, stop_event=stop_event, on_checkpoint=lambda progress: stop_event.set())
    actual, expected = train_weights("resumed", second_device), train_weights("uninterrupted", "cpu")
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_float16_training_matches_float32(train_weights, monkeypatch):
    expected = train_weights("float32", "cuda")
    monkeypatch.setattr(trainer, "select_autocast_dtype", lambda device: torch.float16)
    torch.testing.assert_close(train_weights("float16", "cuda"), expected, atol=0.1, rtol=0)
