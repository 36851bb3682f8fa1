"""Train nnU-Net on a dataset for a fixed time, and predict the validation cases.

    NNUNET_ENV/bin/python benchmarks/nnunet_training.py DATASET SCRATCH OUTPUT --seconds 600 --held-out CASE...

Run it in nnU-Net's environment. All settings are defaults, except that the learning rate schedule follows wall time.
Planning, preprocessing and prediction are excluded from its budget, although autoseg's budget includes validation.
"""

import argparse
import json
import os
import shutil
import time
from pathlib import Path

DATASET_NAME = "Dataset999_Benchmark"


def link_dataset(dataset: Path, raw_directory: Path) -> None:
    """nnU-Net reads only its native layout, so a Decathlon dataset is converted with symlinks."""
    metadata = json.loads((dataset / "dataset.json").read_text())
    is_decathlon = "modality" in metadata
    for directory_name in ("imagesTr", "labelsTr"):
        (raw_directory / directory_name).mkdir(parents=True)
        for file in (dataset / directory_name).glob("[!.]*"):
            name = (
                file.name.replace(".nii", "_0000.nii") if is_decathlon and directory_name == "imagesTr" else file.name
            )
            (raw_directory / directory_name / name).symlink_to(file.resolve())
    if is_decathlon:
        metadata = {
            "channel_names": metadata["modality"],
            "labels": {name: int(value) for value, name in metadata["labels"].items()},
            "numTraining": metadata["numTraining"],
            "file_ending": ".nii.gz",
        }
    (raw_directory / "dataset.json").write_text(json.dumps(metadata))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--held-out", nargs="+", required=True)
    parser.add_argument("--configuration", default="3d_fullres")
    options = parser.parse_args()
    for name in ("raw", "preprocessed", "results"):
        os.environ[f"nnUNet_{name}"] = str(options.scratch / name)
    os.environ.update(nnUNet_n_proc_DA="2", nnUNet_def_n_proc="2")
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args
    from torch import device

    splits_path = options.scratch / "preprocessed" / DATASET_NAME / "splits_final.json"
    if not splits_path.exists():
        shutil.rmtree(options.scratch, ignore_errors=True)
        link_dataset(options.dataset, options.scratch / "raw" / DATASET_NAME)
        planning.extract_fingerprints([999], num_processes=2)
        planning.plan_experiments([999])
        planning.preprocess([999], configurations=[options.configuration], num_processes=[2])
    cases = {file.name.split(".")[0] for file in (options.scratch / "raw" / DATASET_NAME / "labelsTr").iterdir()}
    splits_path.write_text(json.dumps([{"train": sorted(cases - set(options.held_out)), "val": options.held_out}]))

    os.environ.update(nnUNet_n_proc_DA="0")  # workers would compete for the cores; planning rejects 0
    trainer = get_trainer_from_args(DATASET_NAME, options.configuration, 0, device=device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    start_time, step_count = time.perf_counter(), 0
    while (elapsed_fraction := (time.perf_counter() - start_time) / options.seconds) < 1:
        trainer.lr_scheduler.step(elapsed_fraction * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
    trainer.perform_actual_validation()
    shutil.copytree(Path(trainer.output_folder, "validation"), options.output, dirs_exist_ok=True)
    (options.output / "steps.json").write_text(str(step_count))


if __name__ == "__main__":
    main()
