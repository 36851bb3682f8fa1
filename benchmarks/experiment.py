"""Train variants of a dataset's default plan, and compare their validation Dice case by case.

    python benchmarks/experiment.py DATASET --folds 0 1 "" "training.batch_size=4 training.stages.0.steps=500"

A variant is a list of overrides of the configuration in plan.json; "" is the default plan. `seed=1` changes the seed,
and `min_steps_factor=0.5` halves the minimum step count of each capacity tier, so that a larger tier is planned. Each
variant is compared with the first. Finished runs are reused, so repeating a command only prints.
"""

import argparse
import csv
import json
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple
from unittest import mock

import autoseg
from autoseg.core.files import compute_content_hash, read_json, write_json
from autoseg.evaluation.statistics import compute_paired_difference
from autoseg.planning import planner
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import TaskRecord

HIPPOCAMPUS, HNC, ACDC, SARCOMA = "Task04_Hippocampus", "Task01_HNC", "Dataset027_ACDC", "Dataset101_Sarcoma"
ISLES = "Dataset103_ISLES22"


def set_nested_value(container: Any, key_path: list[str], value: Any) -> None:
    """`*` in `key_path` matches every item of a list."""
    first_key, *remaining_keys = key_path
    keys = range(len(container)) if first_key == "*" else [int(first_key) if isinstance(container, list) else first_key]
    for key in keys:
        if remaining_keys:
            set_nested_value(container[key], remaining_keys, value)
        else:
            container[key] = value


class VariantResult(NamedTuple):
    dice: dict[str, float]  # the mean of each validation case, in percent
    patients: dict[str, str]
    cost: str  # per fold


@dataclass(frozen=True)
class Experiment:
    dataset: Path
    budget: str
    folds: list[int]
    workdir: Path
    configuration: str | None = None
    profile: str | None = None
    preset: str | None = None
    register: str | None = None

    def run_variant(self, variant: str) -> VariantResult:
        overrides = {name: json.loads(value) for name, value in (item.split("=") for item in variant.split())}
        variant_hash = compute_content_hash(self.budget, self.configuration, self.preset, self.register, overrides)
        seed, factor = overrides.pop("seed", 0), overrides.pop("min_steps_factor", 1)
        tiers = [replace(tier, min_steps=round(tier.min_steps * factor)) for tier in planner.CAPACITY_TIERS]
        with mock.patch.object(planner, "CAPACITY_TIERS", tiers):
            plan_result = autoseg.plan(
                self.dataset,
                budget=self.budget,
                profile=self.profile,
                preset=self.preset,
                register=self.register,
                name=f"{self.dataset.name}-{variant_hash[:8]}",
                workdir=self.workdir,
            )
        task_directory, plan_json = plan_result.folder, plan_result.plan.to_json()
        configuration = self.configuration or overrides.get("recommended", plan_result.plan.recommended)
        for name, value in overrides.items():
            key_path = name.split(".")
            container = plan_json if key_path[0] in plan_json else plan_json["configurations"][configuration]
            set_nested_value(container, key_path, value)
        plan = Plan.from_json(plan_json, variant)
        plan.save(task_directory / "plan.json")

        dice, costs = {}, []
        for fold in self.folds:
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            (train_result,) = autoseg.train(task_directory, configuration, f"fold{fold}", seed=seed)
            cost_path = train_result.folder / "cost.json"
            if train_result.is_new:
                write_json(cost_path, [time.process_time() - cpu_start, time.perf_counter() - wall_start])
            costs.append(read_json(cost_path))
            dice |= read_case_dice(train_result.folder)
        cpu_seconds, wall_seconds = map(mean, zip(*costs, strict=True))
        step_count = plan.get_model_config(configuration).training.total_steps
        cost = f"{step_count} steps, {cpu_seconds:.0f} CPU-s, {wall_seconds:.0f} s"
        return VariantResult(dice, TaskRecord.load(task_directory / "task.json").patients, cost)


def read_case_dice(directory: Path) -> dict[str, float]:
    """Return the mean Dice of each case in `directory`/cases.csv, in percent."""
    dice_by_case = defaultdict(list)
    with (directory / "cases.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            if row["dice"]:
                dice_by_case[row["case"]].append(100 * float(row["dice"]))
    return {case_name: mean(values) for case_name, values in dice_by_case.items()}


def format_paired_difference(first: dict[str, float], second: dict[str, float], patients: dict[str, str] | None) -> str:
    difference = compute_paired_difference(first, second, patients)
    return f"{difference.mean:+.2f}; 95% CI {difference.low:+.2f} to {difference.high:+.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("variants", nargs="*", default=[""])
    parser.add_argument("--budget", default="1min")
    parser.add_argument("--folds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--configuration", choices=["2d", "3d"])
    parser.add_argument("--profile", help="plan with this device profile, to get the same step count on any machine")
    parser.add_argument("--preset")
    parser.add_argument("--register")
    parser.add_argument("--workdir", type=Path, default=Path("autoseg_work"))
    options = vars(parser.parse_intermixed_args())
    variants = options.pop("variants")
    experiment, baseline_dice = Experiment(**options), None
    for variant in variants:
        dice, patients, cost = experiment.run_variant(variant)
        difference = f" ({format_paired_difference(dice, baseline_dice, patients)})" if baseline_dice else ""
        baseline_dice = baseline_dice or dice
        print(
            f"{experiment.dataset.name} Dice {mean(dice.values()):.2f}{difference}; {cost}; {variant or 'default'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
