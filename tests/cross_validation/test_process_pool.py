import pytest
import torch

from autoseg.cross_validation.process_pool import build_worker_environment


@pytest.mark.parametrize(("inherited", "expected"), [(None, "2,0"), ("5,GPU-b,GPU-c", "GPU-c,5")])
def test_worker_environment_restricts_gpus_and_threads(monkeypatch, inherited, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    environment = build_worker_environment([torch.device("cuda:2"), torch.device("cuda:0")], process_count=4)
    assert environment["CUDA_VISIBLE_DEVICES"] == expected
    assert environment["OMP_NUM_THREADS"] == "4"
