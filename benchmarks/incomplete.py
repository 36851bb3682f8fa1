"""Train with overlapping structures, with missing contours and with a missing channel.

    python benchmarks/incomplete.py overlap DATA/Task01_HNC
    python benchmarks/incomplete.py contours DATA/Task01_HNC
    python benchmarks/incomplete.py channels DATA/Dataset101_Sarcoma --budget 2min

Each study builds a variant of the dataset from symlinks, inside the work directory. Finished folds are reused.
"""

import argparse
from collections.abc import Collection
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from experiment import format_paired_difference

import autoseg
from autoseg.core.files import read_json, write_json
from autoseg.evaluation.metrics import compute_dice
from autoseg.evaluation.summary import read_metrics_csv
from autoseg.io.images import read_volume
from autoseg.planning.task_context import load_reference_segmentation, open_task
from autoseg.planning.task_planning import PlanResult

PAROTIDS = ("LeftParotid", "RightParotid")
TARGETS = {"PTV56": 1, "PTV63": 2, "PTV70": 3}


def plan_dataset(options: argparse.Namespace, dataset_root: Path) -> PlanResult:
    return autoseg.plan(dataset_root, budget=options.budget, profile=options.profile, workdir=options.workdir)


def create_variant(options: argparse.Namespace, excluded_files: Collection[str] = (), **metadata: Any) -> Path:
    root = options.workdir / "variants" / f"{options.dataset.name}_{options.study}"
    for path in options.dataset.resolve().glob("*Tr/*"):
        link = root / path.parent.name / path.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if path.name not in excluded_files and not link.is_symlink():
            link.symlink_to(path)
    write_json(root / "dataset.json", read_json(options.dataset / "dataset.json") | metadata)
    return root


def run_overlap_study(options: argparse.Namespace) -> None:
    plan_result = plan_dataset(options, create_variant(options, extra_labels={"targetsTr": TARGETS}))
    (fold,) = autoseg.train(plan_result.folder, fold="fold0")
    print(plan_result.plan.rationale["data"]["groups"], fold.summary and fold.summary.table(), sep="\n")
    predicted_counts, reference_counts = [], []
    for case_name in plan_result.plan.folds[0]:
        mask_paths = (fold.folder / "validation" / case_name).iterdir()
        masks = {path.name.split(".")[0]: read_volume(path).array > 0 for path in mask_paths}
        is_organ = np.any([mask for name, mask in masks.items() if name not in TARGETS], axis=0)
        predicted_counts.append((is_organ & np.any([masks[name] for name in TARGETS], axis=0)).sum())
        label_paths = [options.dataset / name / f"{case_name}.nii.gz" for name in ("labelsTr", "targetsTr")]
        reference_counts.append(np.all([read_volume(path).array > 0 for path in label_paths], axis=0).sum())
    print("Voxels in both an organ and a target:")
    for name, counts in (("predicted", predicted_counts), ("reference", reference_counts)):
        print(f"  {name}: {np.mean(counts):.0f} per case, in {np.count_nonzero(counts)} of {len(counts)} cases")


def run_contours_study(options: argparse.Namespace) -> None:
    baseline = plan_dataset(options, options.dataset)
    folds, rng = baseline.plan.folds, np.random.default_rng(0)
    training_cases = sorted(case_name for fold in folds[1:] for case_name in fold)
    unannotated: dict[str, list[str]] = {}
    for name in PAROTIDS:
        for case_name in rng.choice(training_cases, len(training_cases) // 2, replace=False).tolist():
            unannotated.setdefault(case_name, []).append(name)
    root = create_variant(options, unannotated=unannotated)
    all_cases = {*training_cases, *folds[0]}
    write_json(root / "splits_final.json", [{"train": sorted(all_cases - set(fold)), "val": fold} for fold in folds])
    runs = [
        read_metrics_csv(autoseg.train(plan_result.folder, fold="fold0")[0].folder, {*PAROTIDS, *all_cases})
        for plan_result in (baseline, plan_dataset(options, root))
    ]
    for name in PAROTIDS:
        dice = [{row.case: 100 * row.dice for row in rows if row.structure == name} for rows in runs]
        print_comparison(name, ("all contours", "half unannotated"), dice)


def run_channels_study(options: argparse.Namespace) -> None:
    excluded_files = [path.name for path in sorted(options.dataset.glob("imagesTr/*_0002.nii.gz"))[::4]]
    plan_result = plan_dataset(options, create_variant(options, excluded_files, optional_channels=["MR_T1"]))
    cases = {case.name: case for case in open_task(plan_result.folder, None).dataset.cases}
    dice: list[dict[str, float]] = [{}, {}]
    for fold, validation_cases in zip(autoseg.train(plan_result.folder), plan_result.plan.folds, strict=True):
        predictor = autoseg.Predictor(fold.folder)
        for case_name in validation_cases:
            paths = [options.dataset / "imagesTr" / f"{case_name}_000{index}.nii.gz" for index in range(3)]
            for dice_by_case, input_paths in zip(dice, (paths, paths[:2]), strict=True):
                inputs = dict(zip(("CT", "PET", "MR_T1"), input_paths, strict=False))
                prediction = predictor.predict(inputs).segmentation
                reference = load_reference_segmentation(cases[case_name], prediction.geometry, ["GTV"])
                dice_by_case[case_name] = 100 * (compute_dice(prediction.masks["GTV"], reference.masks["GTV"]) or 0)
    print(f"{len(excluded_files)} of {len(cases)} cases had no MRI in training.")
    print_comparison("GTV", ("with MRI", "without MRI"), dice)


def print_comparison(structure_name: str, conditions: tuple[str, str], dice: list[dict[str, float]]) -> None:
    means = ", ".join(f"{name} {mean(values.values()):.2f}" for name, values in zip(conditions, dice, strict=True))
    print(f"{structure_name}: {means}; difference {format_paired_difference(dice[1], dice[0], None)}")


def main() -> None:
    studies = {"overlap": run_overlap_study, "contours": run_contours_study, "channels": run_channels_study}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--budget", default="5min")
    parser.add_argument("--profile")
    parser.add_argument("--workdir", type=Path, default=Path("autoseg_work"))
    options = parser.parse_args()
    studies[options.study](options)


if __name__ == "__main__":
    main()
