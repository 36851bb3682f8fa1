"""The baselines, in nnU-Net's environment: python -m speed_steps.nnunet_steps warm_up|predict|metrics"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from timing import read_clock, record_seconds

_TIMED_TILE_COUNT = 3  # after one warm-up tile


def warm_up() -> None:
    for name in (
        "inference.predict_from_raw_data",
        "training.nnUNetTrainer.nnUNetTrainer",
        "experiment_planning.plan_and_preprocess_api",
    ):
        importlib.import_module(f"nnunetv2.{name}")


def measure_prediction() -> dict[str, Any]:
    """Run nnU-Net's predictor on one fold without test-time augmentation, and extrapolate from a few tiles."""
    seconds: dict[str, Any] = {}
    with record_seconds(seconds, "start"):
        import torch
        from nnunetv2.inference.export_prediction import export_prediction_from_logits
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
        from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        directory = Path("preprocessed/Dataset900_Chest")
        dataset = json.loads((directory / "dataset.json").read_text())
        plans = PlansManager(str(directory / "nnUNetPlans_torchres.json"))
        configuration, output_count = plans.get_configuration("3d_fullres"), len(dataset["labels"])
        network = nnUNetTrainer.build_network_architecture(plans, configuration, 1, output_count, False)
        predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
        predictor.manual_initialization(network, plans, configuration, [network.state_dict()], dataset, "", None)
    from speed_steps.synthetic_logits import overwrite_logits, resize_targets

    with record_seconds(seconds, "read and preprocess"):
        preprocessor = configuration.preprocessor_class(verbose=False)
        data, _, properties = preprocessor.run_case(["scan/ct_0000.nii.gz"], None, plans, configuration, dataset)

    shape = np.maximum(data.shape[1:], configuration.patch_size)
    tiles, timestamps = predictor._internal_get_sliding_window_slicers(shape), []
    predictor._internal_get_sliding_window_slicers = lambda shape: tiles[:1] * (1 + _TIMED_TILE_COUNT)
    network.register_forward_hook(lambda *_: timestamps.append(read_clock()))
    logits = predictor.predict_logits_from_preprocessed_data(torch.from_numpy(np.asarray(data)))
    seconds["tiles"] = float(np.diff(timestamps).min()) * len(tiles)

    logits = logits.clone()
    targets = np.load("scan.targets.npy").transpose(plans.transpose_forward)
    overwrite_logits(logits, resize_targets(targets, logits.shape[1:]))
    with record_seconds(seconds, "resample back and write"):
        export_prediction_from_logits(logits, properties, configuration, plans, dataset, "nnunet")
    return {"seconds": seconds, "tiles": len(tiles), "patch_size": configuration.patch_size, "shape": data.shape[1:]}


def measure_metrics() -> dict[str, Any]:
    import surface_distance

    pair, measurements = dict(np.load("pair.npz")), {}
    with record_seconds(measurements, "seconds"):
        for label in range(1, 5):
            masks = pair["reference"] == label, pair["prediction"] == label
            distances = surface_distance.compute_surface_distances(*masks, pair["spacing"])
            surface_distance.compute_dice_coefficient(*masks)
            surface_distance.compute_average_surface_distance(distances)
            surface_distance.compute_surface_dice_at_tolerance(distances, 2)
            for percent in (95, 100):
                surface_distance.compute_robust_hausdorff(distances, percent)
    return measurements


if __name__ == "__main__":
    print(json.dumps({"warm_up": warm_up, "predict": measure_prediction, "metrics": measure_metrics}[sys.argv[1]]()))
