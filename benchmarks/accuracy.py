"""Reproduce the results in docs/results.md. It takes hours on idle cores; an interrupted run resumes.

    python benchmarks/accuracy.py DATA table --profile benchmarks/results/profile.json [--devices 0,0,0] > accuracy.csv
    python benchmarks/accuracy.py DATA curve --plot dice_against_time.png
    python benchmarks/accuracy.py DATA nnunet --nnunet NNUNET_ENV

`--only Hippo` selects one dataset. The table's runs are those of `autoseg run`: five folds, then `select`, whose
metrics are nested. With a profile, the plans are the same on any device, so a GPU can train those of a CPU.
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path
from statistics import mean

from experiment import (
    ACDC,
    HIPPOCAMPUS,
    HNC,
    ISLES,
    SARCOMA,
    Experiment,
    VariantResult,
    format_paired_difference,
    read_case_dice,
)
from matplotlib.figure import Figure

import autoseg
from autoseg.core.formatting import parse_seconds
from autoseg.cross_validation.model_selection import NESTED_DIRECTORY
from autoseg.evaluation.metrics import compute_lesion_f1
from autoseg.evaluation.statistics import compute_paired_difference
from autoseg.evaluation.summary import read_metrics_csv
from autoseg.schemas.task import TaskRecord

# (dataset name, budget)
TABLE_ROWS = [
    (HIPPOCAMPUS, "1min"),
    (SARCOMA, "5min"),
    (HIPPOCAMPUS, "10min"),
    (HNC, "10min"),
    (ISLES, "10min"),
    (ACDC, "20min"),
]
CURVE_ROWS = [
    *((HIPPOCAMPUS, budget) for budget in ("1min", "3min", "10min")),
    *((ACDC, budget) for budget in ("1min", "3min", "20min")),
]


def train_first_fold(options: argparse.Namespace, dataset_name: str, budget: str) -> VariantResult:
    return Experiment(options.data / dataset_name, budget, [0], options.workdir, profile=options.profile).run_variant(
        ""
    )


def print_table(options: argparse.Namespace, rows: list[tuple[str, str]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for index, (dataset_name, budget) in enumerate(rows):
        row = run_cross_validation(options, dataset_name, budget)
        writer.writerows([row.values()] if index else [row.keys(), row.values()])
        sys.stdout.flush()


def run_cross_validation(options: argparse.Namespace, dataset_name: str, budget: str) -> dict[str, object]:
    """Dice is the mean over the cases that have a label, as in nnU-Net's published results."""
    plan_result = autoseg.plan(
        options.data / dataset_name,
        budget=budget,
        profile=options.profile,
        name=f"{dataset_name}-{budget}",
        workdir=options.workdir,
    )
    task_directory, plan = plan_result.folder, plan_result.plan
    folds = autoseg.train(task_directory, devices=options.devices)
    selected = autoseg.select(task_directory)
    patients = TaskRecord.load(task_directory / "task.json").patients
    metrics = [row for row in read_metrics_csv(selected.folder / NESTED_DIRECTORY, patients) if row.reference_ml]
    labeled_cases = {row.case for row in metrics}
    dice = {
        name: value
        for name, value in read_case_dice(selected.folder / NESTED_DIRECTORY).items()
        if name in labeled_cases
    }
    trained_dice = {name: value for fold in folds for name, value in read_case_dice(fold.folder).items()}
    interval = compute_paired_difference(dice, dict.fromkeys(dice, 0.0), patients)
    training = plan.configurations[plan.recommended].training
    return {
        "dataset": dataset_name,
        "budget": budget,
        "batch": " x ".join(map(str, (training.batch_size, *training.patch_size))),
        "steps": training.total_steps,
        "cases": len(dice),
        "dice_as_trained": round(mean(trained_dice[name] for name in dice), 2),
        "dice": round(interval.mean, 2),
        "dice_low": round(interval.low, 2),
        "dice_high": round(interval.high, 2),
        "lesion_f1": round(100 * mean(map(compute_lesion_f1, metrics)), 1),
        "hd95_mm": round(mean(row.hd95_mm for row in metrics if row.hd95_mm is not None), 1),
        "selection": selected.selection.description,
    }


def plot_curve(options: argparse.Namespace, rows: list[tuple[str, str]]) -> None:
    dataset_names = list(dict(rows))
    figure = Figure(figsize=(3 * len(dataset_names), 2.8), layout="constrained")
    for axes, dataset_name in zip(figure.subplots(1, len(dataset_names), squeeze=False)[0], dataset_names, strict=True):
        budgets = options.budgets or [budget for name, budget in rows if name == dataset_name]
        minutes = [parse_seconds(budget) / 60 for budget in budgets]
        dice = [mean(train_first_fold(options, dataset_name, budget).dice.values()) for budget in budgets]
        print(
            dataset_name, *(f"{budget}: {value:.2f}" for budget, value in zip(budgets, dice, strict=True)), flush=True
        )
        axes.semilogx(minutes, dice, "o-", color="#0072B2")
        axes.set(title=dataset_name.partition("_")[2], xlabel="Budget in minutes", ylabel="Dice on fold 0")
        axes.set_xticks(minutes, [f"{value:g}" for value in minutes])
        axes.minorticks_off()
    figure.savefig(options.plot, dpi=110)


def compare_with_nnunet(options: argparse.Namespace, rows: list[tuple[str, str]]) -> None:
    """Skips the sarcoma dataset, since nnU-Net requires all channels on one grid."""
    for dataset_name, budget in [row for row in rows if row[0] != SARCOMA]:
        result = train_first_fold(options, dataset_name, budget)
        for factor in (1, 10) if (dataset_name, budget) == (HIPPOCAMPUS, "1min") else (1,):
            dice, steps = train_nnunet_fold(options, dataset_name, factor * parse_seconds(budget), list(result.dice))
            nnunet_dice = {case_name: dice[case_name] for case_name in result.dice}
            print(
                f"{dataset_name}, {budget}: autoseg {mean(result.dice.values()):.2f}; "
                f"nnU-Net, with {factor} times the budget, {mean(nnunet_dice.values()):.2f} in {steps} steps; "
                f"{format_paired_difference(result.dice, nnunet_dice, result.patients)}",
                flush=True,
            )


def train_nnunet_fold(
    options: argparse.Namespace, dataset_name: str, seconds: float, validation_cases: list[str]
) -> tuple[dict[str, float], str]:
    """Return the Dice of each validation case, and the step count."""
    dataset_root, scratch_directory = options.data / dataset_name, options.workdir / "nnunet" / dataset_name
    output_directory = scratch_directory.with_name(f"{dataset_name}-{seconds:g}s")
    if not (output_directory / "steps.json").exists():
        script = Path(__file__).with_name("nnunet_training.py")
        arguments = [dataset_root, scratch_directory, output_directory, f"--seconds={seconds}"]
        command = [options.nnunet / "bin/python", script, *arguments, "--held-out", *validation_cases]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    autoseg.evaluate(output_directory, dataset_root / "labelsTr", output_directory / "evaluation")
    return read_case_dice(output_directory / "evaluation"), (output_directory / "steps.json").read_text()


def main() -> None:
    commands = {"table": print_table, "curve": plot_curve, "nnunet": compare_with_nnunet}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--only", default="", help="a substring of a dataset name or of a budget")
    parser.add_argument("--budgets", nargs="+", help="override the budgets of the curve")
    parser.add_argument("--devices", help="as for `autoseg train`; a repeated device trains several folds at once")
    parser.add_argument("--nnunet", type=Path, help="a virtual environment with nnunetv2")
    parser.add_argument("--plot", type=Path, default=Path("dice_against_time.png"))
    parser.add_argument("--profile")
    parser.add_argument("--workdir", type=Path, default=Path("autoseg_work"))
    options = parser.parse_args()
    rows = CURVE_ROWS if options.command == "curve" else TABLE_ROWS
    commands[options.command](options, [row for row in rows if options.only in " ".join(row)])


if __name__ == "__main__":
    main()
