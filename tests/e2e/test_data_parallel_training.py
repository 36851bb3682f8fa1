"""The test runs this module under torchrun, as a script that trains on cached cases."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from autoseg.preprocessing.cache import CachedCase
from autoseg.training import trainer
from autoseg.training.distributed import DistributedContext
from autoseg.workspace.paths import FoldDirectory
from tests.support import make_model_config
from tests.training.cases import write_case

# A batch of 3 does not split evenly over 2 ranks, and the second structure is unannotated in one case.
CONFIG = make_model_config(
    structures=[{"name": "a", "value": 1}, {"name": "b", "value": 2}],
    batch_size=3,
    steps=15,
    frozen_batch_norm_fraction=0.2,
    weight_averaging_fraction=0.2,
    augmentation={"mirror_axes": [1], "affine_probability": 0.5, "max_zoom": 1.2, "intensity_strength": 1},
)
ANNOTATED = [[True, True], [True, False], [True, True]]


def train_weights(directory, run_name, kill_step=None):
    def kill_current_process(progress):
        if progress.step == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    cases = [
        CachedCase(directory / f"case{index}", np.ones(3), np.array(annotated))
        for index, annotated in enumerate(ANNOTATED)
    ]
    fold_directory, distributed = (
        FoldDirectory(directory / run_name),
        DistributedContext.initialize(torch.device("cpu")),
    )
    spec = trainer.TrainingSpec(CONFIG, cases, fold_directory, 0, distributed, on_checkpoint=kill_current_process)
    return trainer.train_network(spec).state_dict()


def run_two_ranks(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "tests.e2e.test_data_parallel_training", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)


@pytest.mark.skipif(os.name == "nt", reason="requires SIGKILL")
def test_two_ranks_match_single_process_after_kill_and_world_size_change(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "select_autocast_dtype", lambda device: torch.float32)
    for seed, annotated in enumerate(ANNOTATED):
        labels = np.random.default_rng(seed).integers(1 + sum(annotated), size=(14, 14, 14))
        write_case(tmp_path, labels, structure_count=2, annotated=annotated)
    expected = train_weights(tmp_path, "single_process")

    killed = run_two_ranks(tmp_path, "two_ranks", 10)
    assert killed.returncode != 0, killed.stderr
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert FoldDirectory(tmp_path / "two_ranks").checkpoint_paths[0].stem.endswith("010")
    shutil.copytree(tmp_path / "two_ranks", tmp_path / "resumed_on_one_rank")
    resumed = run_two_ranks(tmp_path, "two_ranks", 0)
    assert resumed.returncode == 0, resumed.stderr
    for run_name in ("two_ranks", "resumed_on_one_rank"):
        torch.testing.assert_close(train_weights(tmp_path, run_name), expected, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    trainer.CHECKPOINT_INTERVAL_SECONDS = -1
    trainer.select_autocast_dtype = lambda device: torch.float32
    train_weights(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
