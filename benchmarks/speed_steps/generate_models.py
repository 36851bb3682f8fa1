"""Write an untrained model and the target map on its grid: python -m speed_steps.generate_models scan|large"""

import json
import sys
from pathlib import Path

import numpy as np

from autoseg.inference.model import Model
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.quality.input_checks import ImageSummary, TrainingStatistics
from autoseg.io.images import read_volume
from autoseg.networks.unet import UNet
from autoseg.preprocessing.preprocessor import compute_network_geometry
from autoseg.schemas.plan import ModelConfig, Plan
from speed_steps.synthetic_logits import resize_targets


def load_gpu_config() -> ModelConfig:
    """The planner's network and patch size, at exactly nnU-Net's target spacing."""
    config = Plan.load(Path("autoseg_work/Dataset900_Chest/plan.json")).get_model_config("3d")
    nnunet_plans = json.loads(Path("preprocessed/Dataset900_Chest/nnUNetPlans_torchres.json").read_text())
    spacing = np.array(nnunet_plans["configurations"]["3d_fullres"]["spacing"])[nnunet_plans["transpose_backward"]]
    return config.replace(grid=config.grid.replace(spacing=spacing.tolist(), spacing_tolerance=1))


def build_small_config(structure_count: int, spacing: float) -> ModelConfig:
    """A network like those planned for five minutes on two cores."""
    levels = [
        {
            "feature_count": 16 << depth,
            "stride": [2 if depth else 1] * 3,
            "kernel_size": [3] * 3,
            "block_count": 2 if depth else 1,
        }
        for depth in range(4)
    ]
    return ModelConfig.model_validate(
        {
            "channels": [
                {"name": "CT", "modality": "ct", "normalization": {"center": 40, "scale": 100, "asinh": True}}
            ],
            "structures": [{"name": f"structure {value}", "value": value} for value in range(1, structure_count + 1)],
            "grid": {"spacing": [spacing] * 3},
            "network": {"spatial_dims": 3, "levels": levels},
            "training": {
                "patch_size": [48] * 3,
                "batch_size": 2,
                "foreground_probability": 0.5,
                "stages": [{"steps": 1}],
            },
            "inference": {"max_tile_voxels": 160**3, "window_overlap": [24] * 3},
        }
    )


def main(image_name: str) -> None:
    ct = read_volume(Path(image_name, "ct_0000.nii.gz"))
    config = load_gpu_config() if image_name == "scan" else build_small_config(100, 1.5 * ct.geometry.spacing[0])
    statistics = TrainingStatistics.from_summaries([{"CT": ImageSummary.from_volume(ct)}])
    record = ModelRecord(config=config, training_statistics=statistics)
    Model(record, UNet.from_config(config)).save(Path(f"{image_name}.safetensors"))
    geometry = compute_network_geometry(ct.geometry, config.grid)
    if not np.allclose(geometry.directions, ct.geometry.directions):
        raise ValueError(f"The network grid must have the image's axis directions, got {geometry.directions.tolist()}.")
    np.save(f"{image_name}.resized_targets.npy", resize_targets(np.load(f"{image_name}.targets.npy"), geometry.shape))


if __name__ == "__main__":
    main(sys.argv[1])
