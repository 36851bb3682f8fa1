"""Train a narrow model with nnU-Net for a few steps, and predict the held-out cases with nnUNetv2_predict.

    NNUNET_ENV/bin/python benchmarks/nnunet_reference.py DIRECTORY

DIRECTORY holds `settings.json` (see `nnunet_parity.py`), the dataset in `raw/` and the held-out images in `images/`.
The models are written to `results/`, and nnU-Net's masks to `reference/CONFIGURATION/`.
"""

import json
import multiprocessing
import os
import random
import sys
from pathlib import Path
from typing import Any

DATASET_ID, DATASET_NAME = 999, "Dataset999_Parity"
TRAINER_NAME = "nnUNetTrainerAdam"  # on a CPU, SGD predicts only background for over a thousand steps
_FEATURE_COUNTS = [8, 16, 32, 32]


def plan_and_preprocess(directory: Path, settings: dict[str, Any]) -> str:
    """Return the name of the plans, whose networks and patches are reduced to those in `settings`."""
    import setuptools  # noqa: F401  # provides distutils, which nnU-Net 2.8.1 imports
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning

    planning.extract_fingerprints([DATASET_ID], num_processes=1)
    plans_name = planning.plan_experiments([DATASET_ID], settings["planner"])
    plans_path = directory / "preprocessed" / DATASET_NAME / f"{plans_name}.json"
    plans = json.loads(plans_path.read_text())
    configurations = plans["configurations"]
    if "3d_lowres" in settings["configurations"]:  # nnU-Net plans a cascade only for large images
        configurations["3d_lowres"] = {"inherits_from": "3d_fullres", "data_identifier": "lowres"}
        configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
    configuration = configurations["2d" if "2d" in settings["configurations"] else "3d_fullres"]
    stage_count, dimension_count = settings["stage_count"], len(settings["patch_size"])
    arguments = configuration["architecture"]["arch_kwargs"]
    arguments.update(
        n_stages=stage_count,
        features_per_stage=_FEATURE_COUNTS[:stage_count],
        kernel_sizes=[[3] * dimension_count] * stage_count,
        strides=[[2 if stage else 1] * dimension_count for stage in range(stage_count)],
        n_conv_per_stage_decoder=[1] * (stage_count - 1),
    )
    if "n_blocks_per_stage" in arguments:
        arguments["n_blocks_per_stage"] = [1] * stage_count
    else:
        arguments["n_conv_per_stage"] = [2] * stage_count
    configuration.update(patch_size=settings["patch_size"], batch_size=settings["batch_size"], batch_dice=True)
    for name, overrides in settings["configurations"].items():
        configurations[name].update(overrides)
    plans_path.write_text(json.dumps(plans))
    names = [name.replace("cascade_", "") for name in settings["configurations"]]
    planning.preprocess([DATASET_ID], plans_name, names, [1] * len(names))
    return plans_name


def train_fold(plans_name: str, configuration: str, fold: int, settings: dict[str, Any]) -> None:
    """Use nnU-Net's data loader, training step and checkpoint writer. Flips are the only augmentation."""
    import numpy as np
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    torch.manual_seed(fold)
    np.random.seed(fold)
    random.seed(fold)
    trainer = get_trainer_from_args(
        DATASET_NAME, configuration, fold, TRAINER_NAME, plans_name, device=torch.device("cpu")
    )
    mirror_axes = trainer.inference_allowed_mirroring_axes = tuple(settings["mirror_axes"])
    patch_size = np.array(settings["patch_size"])
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size = lambda: (None, False, patch_size, mirror_axes)
    trainer.get_training_transforms = lambda _, __, scales, *___, use_mask_for_norm, **options: (
        trainer.get_validation_transforms(scales, **options)
    )
    trainer.plot_network_architecture = lambda: None
    trainer.oversample_foreground_percent = 0.75
    trainer.on_train_start()
    trainer.network.train()
    for step in range(settings["steps"]):
        trainer.lr_scheduler.step(step / settings["steps"] * trainer.num_epochs)
        batch, dims = next(trainer.dataloader_train), [axis + 2 for axis in mirror_axes if random.random() < 0.5]
        trainer.train_step({"data": batch["data"].flip(dims), "target": [part.flip(dims) for part in batch["target"]]})
    trainer._best_ema = np.float64(0)  # a NumPy scalar, as in a checkpoint of a complete training
    has_safetensors = (Path(sys.modules["nnunetv2"].__path__[0]) / "utilities/checkpoints.py").exists()
    trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.{'safetensors' if has_safetensors else 'pth'}")
    if configuration == "3d_lowres":
        write_previous_stage_labels(trainer)


def write_previous_stage_labels(trainer: Any) -> None:
    """The second stage trains on the reference labels, which saves predicting every training case with the first."""
    preprocessed = Path(trainer.preprocessed_dataset_folder_base)
    source = preprocessed / trainer.plans_manager.get_configuration("3d_cascade_fullres").data_identifier
    target = Path(trainer.output_folder_base, "predicted_next_stage", "3d_cascade_fullres")
    target.mkdir(parents=True, exist_ok=True)
    dataset = trainer.dataset_class(str(source))
    for name in dataset.identifiers:
        dataset.save_seg(dataset.load_case(name)[1][:][0].clip(0), str(target / name))


def predict_held_out_cases(directory: Path, plans_name: str, configuration: str, settings: dict[str, Any]) -> None:
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point

    output = directory / "reference" / configuration
    output.mkdir(parents=True, exist_ok=True)
    arguments = ["-i", directory / "images", "-o", output, "-d", DATASET_ID, "-c", configuration, "-p", plans_name]
    arguments += ["-tr", TRAINER_NAME, "-f", *range(settings["fold_count"]), "-device", "cpu", "-npp", 0, "-nps", 0]
    if configuration == "3d_cascade_fullres":
        arguments += ["-prev_stage_predictions", output.with_name("3d_lowres")]
    sys.argv = ["nnUNetv2_predict", "--disable_progress_bar", *map(str, arguments)]
    predict_entry_point()


def main(directory: Path) -> None:
    settings = json.loads((directory / "settings.json").read_text())
    os.environ.update({f"nnUNet_{name}": str(directory / name) for name in ("raw", "preprocessed", "results")})
    os.environ.update(nnUNet_def_n_proc="1", nnUNet_n_proc_DA="1")
    # Each spawned worker would import torch again, which takes longer than its work. One thread makes forking safe.
    multiprocessing.set_start_method("fork")
    fork_context = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda *_: fork_context
    multiprocessing.cpu_count = lambda: 1
    plans_name = plan_and_preprocess(directory, settings)
    cases = sorted(path.name.split(".")[0] for path in (directory / "raw" / DATASET_NAME / "labelsTr").iterdir())
    splits = [{"train": cases, "val": cases[:1]}] * settings["fold_count"]
    (directory / "preprocessed" / DATASET_NAME / "splits_final.json").write_text(json.dumps(splits))
    os.environ.update(nnUNet_n_proc_DA="0")  # planning rejects 0
    for configuration in settings["configurations"]:
        for fold in range(settings["fold_count"]):
            train_fold(plans_name, configuration, fold, settings)
        predict_held_out_cases(directory, plans_name, configuration, settings)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    main(Path(sys.argv[1]).resolve())
