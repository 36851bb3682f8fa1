"""nnU-Net plans, trains and predicts a small cascade, whose masks autoseg must reproduce."""

import importlib.util
import sys

import pytest

from benchmarks.nnunet_parity import EXPERIMENTS, MIN_DICE, compare_masks, create_reference, write_phantom_dataset


@pytest.mark.skipif(importlib.util.find_spec("nnunetv2") is None, reason="nnunetv2 is not installed")
def test_masks_match_nnunet_predict(tmp_path):
    settings = EXPERIMENTS["cascade"] | {"steps": 30, "mirror_axes": [1], "held_out_case_count": 2}
    write_phantom_dataset(tmp_path / "phantoms", 5, has_regions=False)
    create_reference(sys.executable, tmp_path / "phantoms", tmp_path, settings)
    for configuration in settings["configurations"]:
        voxel_counts, dices = zip(*compare_masks(tmp_path, configuration), strict=True)
        assert min(voxel_counts) > 100
        assert min(dices) >= MIN_DICE
