"""Train on eight cases from scratch and from a source model, with the same budget, and evaluate on the other cases.

    python benchmarks/fine_tuning.py DATASET SOURCE_FOLD --budget 30s --rates 1 0.2

DATASET has nnU-Net's layout. The source model's training cases are excluded. `--rates` are factors on the planned
learning rates.
"""

import argparse
import shutil
from pathlib import Path
from statistics import mean

from experiment import format_paired_difference, read_case_dice

import autoseg
from autoseg.schemas.task import FoldRun

TRAINING_CASE_COUNT = 8


def write_split_dataset(dataset_root: Path, source_fold_directory: Path, output_root: Path) -> None:
    excluded_cases = FoldRun.load(source_fold_directory / "run.json").training_cases
    label_paths = sorted((dataset_root / "labelsTr").iterdir())
    for index, label_path in enumerate(path for path in label_paths if path.name.split(".")[0] not in excluded_cases):
        split = "Tr" if index < TRAINING_CASE_COUNT else "Ts"
        image_paths = (dataset_root / "imagesTr").glob(f"{label_path.name.split('.')[0]}_????.*")
        for directory_name, paths in ((f"labels{split}", [label_path]), (f"images{split}", image_paths)):
            (output_root / directory_name).mkdir(parents=True, exist_ok=True)
            for path in paths:
                shutil.copyfile(path, output_root / directory_name / path.name)
    shutil.copyfile(dataset_root / "dataset.json", output_root / "dataset.json")


def train_and_evaluate(
    root: Path, options: argparse.Namespace, learning_rate_factor: float | None
) -> tuple[dict[str, float], int]:
    """Return each test case's mean Dice, and the step count. A factor of None trains from scratch; 0 skips training."""
    plan_result = autoseg.plan(
        root,
        source=None if learning_rate_factor is None else options.source,
        name=f"{root.name}-{learning_rate_factor}",
        budget=options.budget,
        profile=options.profile,
        workdir=options.workdir,
    )
    plan, task_directory = plan_result.plan, plan_result.folder
    configuration = plan.configurations[plan.recommended]
    training = configuration.training
    if plan_result.is_new and learning_rate_factor is not None:
        stage, factor = training.stages[0], learning_rate_factor or 1
        optimizer = stage.optimizer.replace(
            muon_learning_rate=factor * stage.optimizer.muon_learning_rate,
            adam_learning_rate=factor * stage.optimizer.adam_learning_rate,
        )
        training = training.replace_stage(0, optimizer=optimizer, steps=stage.steps if learning_rate_factor else 0)
        plan = plan.replace(configurations={plan.recommended: configuration.replace(training=training)})
        plan.save(task_directory / "plan.json")
    autoseg.train(task_directory, fold="full")
    autoseg.predict(root / "imagesTs", task_directory / "test", task_directory, force=True)
    autoseg.evaluate(task_directory / "test", root / "labelsTs", task_directory / "test-metrics")
    return read_case_dice(task_directory / "test-metrics"), training.stages[0].steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("source", type=Path, help="a fold directory")
    parser.add_argument("--budget", default="30s")
    parser.add_argument("--rates", type=float, nargs="+", default=[1.0], help="0 evaluates the unmodified source model")
    parser.add_argument("--profile", help="plan with this device profile, to get the same step count on any machine")
    parser.add_argument("--workdir", type=Path, default=Path("autoseg_work"))
    options = parser.parse_args()
    root = options.workdir / "eight" / options.dataset.name
    write_split_dataset(options.dataset, options.source, root)
    baseline_dice, step_count = train_and_evaluate(root, options, None)
    print(
        f"from scratch: Dice {mean(baseline_dice.values()):.1f} on {len(baseline_dice)} cases, "
        f"after {step_count} steps",
        flush=True,
    )
    for factor in options.rates:
        dice, step_count = train_and_evaluate(root, options, factor)
        print(
            f"fine-tuned at {factor:g} times the learning rates: Dice {mean(dice.values()):.1f} "
            f"({format_paired_difference(dice, baseline_dice, None)}), after {step_count} steps",
            flush=True,
        )


if __name__ == "__main__":
    main()
