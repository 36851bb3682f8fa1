import errno
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from autoseg.networks.serialization import CorruptFileError, load_tensors, save_tensors
from autoseg.schemas.task import TrainingProgress

RECORD = TrainingProgress(full_precision=True)
TENSORS = {"weight": torch.arange(12.0).view(3, 4), "count": torch.tensor(7)}


@pytest.fixture
def path(tmp_path):
    save_tensors(tmp_path / "file.safetensors", TENSORS, RECORD)
    return tmp_path / "file.safetensors"


def test_record_and_tensors_round_trip(path):
    record, tensors = load_tensors(path, TrainingProgress)
    assert record == RECORD
    torch.testing.assert_close(tensors, TENSORS, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda content: content[:-1] + bytes([content[-1] ^ 4]), "checksum"),
        (lambda content: content.replace(b"true", b"null"), "checksum"),
        (lambda content: content[:-5], "cannot be parsed"),
        (lambda content: b"", "cannot be parsed"),
        (lambda content: safetensors.torch.save(TENSORS), "cannot be parsed"),
    ],
    ids=["flipped_bit", "edited_record", "truncated", "empty", "no_metadata"],
)
def test_failed_checksum_or_parse_raises_corrupt_file_error(path, corrupt, cause):
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(CorruptFileError, match=cause):
        load_tensors(path, TrainingProgress)


@pytest.mark.parametrize(
    ("owner", "function_name", "error_number"), [(Path, "open", errno.EACCES), (safetensors, "safe_open", errno.EIO)]
)
def test_os_error_is_not_corruption(path, monkeypatch, owner, function_name, error_number):
    def raise_os_error(*args):  # a mock, because file permissions do not apply to root
        raise OSError(error_number, "mock failure")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="mock failure"):
        patch.setattr(owner, function_name, raise_os_error)
        load_tensors(path, TrainingProgress)


def test_missing_file_is_not_corruption(tmp_path):
    with pytest.raises(FileNotFoundError):
        load_tensors(tmp_path / "missing.safetensors", TrainingProgress)
