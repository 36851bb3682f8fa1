import sys
from types import SimpleNamespace

import pytest
import torch

from autoseg import InputError
from autoseg.networks.device import find_free_devices, parse_devices


@pytest.fixture
def four_gpus(monkeypatch):
    memory_bytes = [24e9, 24e9, 4e9, 24e9]
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    for module in (torch.accelerator, torch.cuda):
        monkeypatch.setattr(module, "device_count", lambda: len(memory_bytes))
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda index: SimpleNamespace(uuid="abcd"[index], total_memory=memory_bytes[index]),
    )


@pytest.mark.parametrize("devices", ["3, cuda:1", [3, 1]])
def test_integers_are_cuda_device_indices(four_gpus, devices):
    assert parse_devices(None, devices) == [torch.device("cuda:3"), torch.device("cuda:1")]


@pytest.mark.parametrize(
    ("device", "devices", "message"),
    [
        ("cpu", "0", "not both"),
        (None, "0,4", "no device 'cuda:4'"),
        (None, "0,cpu", "only CUDA GPUs"),
        (None, "", "''"),
    ],
)
def test_invalid_device_list_raises(four_gpus, device, devices, message):
    with pytest.raises(InputError, match=message):
        parse_devices(device, devices)


@pytest.mark.skipif(sys.platform == "win32", reason="requires a shell script")
@pytest.mark.parametrize(
    ("used_mebibytes", "expected_indices"),
    [
        ({"d": 900, "hidden": 0, "c": 0, "b": 9000, "a": 0}, [0, 3]),
        ({"a": 20000, "b": 9000, "c": 0, "d": 15000}, [1]),
        ({"a": "[N/A]", "b": 9000, "c": 0, "d": 15000}, [0]),
    ],
)
def test_busy_and_small_gpus_are_excluded(four_gpus, monkeypatch, tmp_path, used_mebibytes, expected_indices):
    script = tmp_path / "nvidia-smi"
    commands = [f"echo 'GPU-{uuid}, {mebibytes}'" for uuid, mebibytes in used_mebibytes.items()]
    script.write_text("\n".join(["#!/bin/sh", *commands]))
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [device.index for device in find_free_devices(required_gb=8)] == expected_indices
