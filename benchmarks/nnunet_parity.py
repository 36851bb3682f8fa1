"""Compare autoseg's masks with those of nnUNetv2_predict, for narrow models that nnU-Net trains for a few steps.

    python benchmarks/nnunet_parity.py --nnunet-python ENV/bin/python --data DATA --workdir SCRATCH

Models and nnU-Net's masks in SCRATCH are reused. Both tools apply the same test-time mirroring. Models this small run
in float32; the last column forces the mixed precision in which large ones run.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import SimpleITK as sitk

DATASET_NAME = "Dataset999_Parity"
MIN_DICE = 0.995
_DEFAULTS = {
    "planner": "ExperimentPlanner",
    "configurations": {"3d_fullres": {}},
    "stage_count": 3,
    "patch_size": [16, 24, 24],
    "batch_size": 2,
    "mirror_axes": [0, 1, 2],
    "fold_count": 1,
    "steps": 60,
    "training_case_count": 3,
    "held_out_case_count": 3,
}
EXPERIMENTS: dict[str, dict[str, Any]] = {
    name: _DEFAULTS | settings
    for name, settings in {
        "Task01_HNC": {
            "stage_count": 4,
            "patch_size": [32, 32, 32],
            "mirror_axes": [0],
            "steps": 800,
            "training_case_count": 8,
        },
        "Dataset027_ACDC": {
            "configurations": {"2d": {}},
            "stage_count": 4,
            "patch_size": [96, 96],
            "batch_size": 4,
            "mirror_axes": [0, 1],
            "fold_count": 2,
            "steps": 200,
            "training_case_count": 12,
        },
        "Dataset103_ISLES22": {
            "planner": "nnUNetPlannerResEncM",
            "configurations": {"3d_fullres": {"spacing": [2.6, 2.6, 2.6]}},  # most scans would not be resampled at 2 mm
            "patch_size": [32, 40, 32],
            "mirror_axes": [2],
            "steps": 150,
            "training_case_count": 8,
        },
        "regions": {"fold_count": 2},
        "cascade": {"configurations": {"3d_lowres": {"spacing": [3.9, 1.7, 1.7]}, "3d_cascade_fullres": {}}},
    }.items()
}


def write_phantom_dataset(directory: Path, case_count: int, has_regions: bool) -> None:
    """Nested ellipsoids in a body with a zero background. Some spacings are anisotropic over threefold."""
    for name in ("imagesTr", "labelsTr"):
        (directory / name).mkdir(parents=True)
    for index in range(case_count):
        rng = np.random.default_rng(index)
        spacing = np.array([(2.4, 3.6, 2.9)[index % 3], *rng.uniform(0.9, 1.15, 2)])
        shape = np.round([62, 42, 47] / spacing).astype(int)
        positions = (np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) * spacing
        radii = np.linalg.norm((positions - rng.uniform(-3, 3, 3)) / [16, 9, 11], axis=-1)
        labels = (radii < 1).astype(np.uint8) + (radii < 0.65)
        is_body = np.linalg.norm(positions / [30, 18, 21], axis=-1) < 1
        image = (is_body * rng.normal(100 + 60.0 * labels, 10)).astype(np.float32)
        for path, array in ((f"imagesTr/case{index}_0000.nii.gz", image), (f"labelsTr/case{index}.nii.gz", labels)):
            itk_image = sitk.GetImageFromArray(array)
            itk_image.SetSpacing(spacing[::-1].tolist())
            sitk.WriteImage(itk_image, directory / path)
    metadata = {
        "channel_names": {"0": "MR"},
        "labels": {"background": 0, "rim": 1, "core": 2},
        "file_ending": ".nii.gz",
    }
    if has_regions:
        metadata |= {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    (directory / "dataset.json").write_text(json.dumps(metadata))


def create_reference(python: str, dataset: Path, directory: Path, settings: dict[str, Any]) -> None:
    """Train on the first cases of `dataset`, and predict the last ones, with nnU-Net."""
    names = sorted(path.name.split(".")[0] for path in (dataset / "labelsTr").glob("[!.]*"))
    training_names, raw_directory = names[: settings["training_case_count"]], directory / "raw" / DATASET_NAME
    for source, target, selected_names in (
        ("imagesTr", raw_directory / "imagesTr", training_names),
        ("labelsTr", raw_directory / "labelsTr", training_names),
        ("imagesTr", directory / "images", names[-settings["held_out_case_count"] :]),
    ):
        target.mkdir(parents=True)
        for name in selected_names:
            for path in (dataset / source).glob(f"{name}[._]*"):
                shutil.copyfile(path, target / path.name)
    metadata = json.loads((dataset / "dataset.json").read_text()) | {"numTraining": len(training_names)}
    (raw_directory / "dataset.json").write_text(json.dumps(metadata))
    (directory / "settings.json").write_text(json.dumps(settings))
    with (directory / "nnunet.log").open("w") as log:
        command = [python, Path(__file__).with_name("nnunet_reference.py"), directory]
        if subprocess.run(command, stdout=log, stderr=subprocess.STDOUT).returncode:
            raise RuntimeError(f"nnU-Net failed:\n{Path(log.name).read_text()[-3000:]}")


def compare_masks(directory: Path, configuration: str) -> Iterator[tuple[int, float]]:
    """Yield the voxel count of nnU-Net's mask and the Dice against it, for each held-out case and structure."""
    import autoseg

    (model_directory,) = (directory / "results" / DATASET_NAME).glob(f"*__{configuration}")
    predictor = autoseg.Predictor(model_directory, mirror=True, device="cpu")
    for path in sorted((directory / "reference" / configuration).glob("*.nii.gz")):
        image_paths = sorted((directory / "images").glob(path.name.replace(".nii", "_*.nii")))
        images = dict(zip((channel.name for channel in predictor.channels), image_paths, strict=True))
        labels, reference = predictor.predict(images).labels().array, sitk.GetArrayFromImage(sitk.ReadImage(path))
        for structure in predictor.structures:
            mask, reference_mask = (np.isin(array, structure.label_values) for array in (labels, reference))
            total_count = mask.sum() + reference_mask.sum()
            yield int(reference_mask.sum()), float(2 * (mask & reference_mask).sum() / max(total_count, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nnunet-python", default=sys.executable)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--experiments", nargs="+", choices=list(EXPERIMENTS), default=list(EXPERIMENTS))
    options = parser.parse_args()
    print("| Data | Configuration | Masks | Voxels of nnU-Net's masks | Min Dice | In mixed precision |")
    print("|---" * 6 + "|")
    has_passed = True
    for name in options.experiments:
        settings, directory, dataset = EXPERIMENTS[name], options.workdir / name, options.data / name
        if not directory.exists():
            if name in ("regions", "cascade"):
                dataset = directory / "phantoms"
                write_phantom_dataset(dataset, 6, has_regions=name == "regions")
            create_reference(options.nnunet_python, dataset, directory, settings)
        for configuration in settings["configurations"]:
            counts, dices = zip(*compare_masks(directory, configuration), strict=True)
            with mock.patch("autoseg.inference.sliding_window.forward.MIN_BFLOAT16_FLOP", 0):
                mixed_dice = min(dice for _, dice in compare_masks(directory, configuration))
            print(
                f"| {name} | {configuration} | {len(counts)} | {min(counts)} to {max(counts)} | {min(dices):.4f} "
                f"| {mixed_dice:.4f} |",
                flush=True,
            )
            has_passed &= min(dices) >= MIN_DICE  # two empty masks have a Dice of 0 here
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
