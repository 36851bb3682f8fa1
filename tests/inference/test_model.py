import pickle

import pytest
import torch

from autoseg.core.errors import InputError
from autoseg.inference.model import Model
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.networks.serialization import save_tensors
from autoseg.networks.unet import UNet
from autoseg.schemas import versioning
from tests.support import make_model_config


@pytest.fixture
def model_path(tmp_path):
    config = make_model_config()
    record = ModelRecord(config=config, training_statistics=TrainingStatistics(channels={}))
    Model(record, UNet.from_config(config)).save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("byte_index", [3, 400, -1000, -1])
def test_flipped_bit_is_detected(model_path, byte_index):
    content = bytearray(model_path.read_bytes())
    content[byte_index] ^= 1
    model_path.write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        Model.load(model_path)


def test_pickle_is_rejected_without_execution(tmp_path):
    class MarkerCreator:
        def __reduce__(self):
            return (tmp_path / "marker").touch, ()

    (tmp_path / "model").write_bytes(pickle.dumps(MarkerCreator()))
    with pytest.raises(InputError, match="not written by autoseg"):
        Model.load(tmp_path / "model")
    assert not (tmp_path / "marker").exists()


def test_oversized_network_config_is_rejected_without_allocation(model_path, tmp_path):
    document = Model.load(model_path).record.to_json()
    document["config"]["network"]["levels"][1]["feature_count"] = 10**6
    save_tensors(tmp_path / "model", {"x": torch.zeros(1)}, ModelRecord.from_json(document, "test"))
    with pytest.raises(InputError, match="do not match"):
        Model.load(tmp_path / "model")


def test_newer_format_version_is_rejected(model_path, tmp_path, monkeypatch):
    model = Model.load(model_path)
    with monkeypatch.context() as patch:
        patch.setattr(versioning, "get_current_version", lambda format_name: 99)
        model.save(tmp_path / "model")
    with pytest.raises(InputError, match="autoseg-model version 99"):
        Model.load(tmp_path / "model")
