"""Measure the change in Dice when a planner rule is ablated. An interrupted run resumes.

    python benchmarks/ablations.py DATA [--only HNC] [--budget 1min] [--folds 0] > ablations.csv

Runs are shared with experiment.py in the same work directory.
"""

import argparse
import csv
import sys
from pathlib import Path
from statistics import mean

from experiment import HNC, SARCOMA, Experiment

from autoseg.evaluation.statistics import compute_paired_difference

STAGE = "training.stages.0"
# A variant of the plan, and the datasets on which it ablates a rule.
ABLATIONS = {
    "seed=1": (HNC, SARCOMA),  # ablates nothing, so it measures the run-to-run variance
    f"{STAGE}.optimizer.muon_learning_rate=null": (HNC,),
    f"{STAGE}.loss.dice_weight=0": (HNC,),
    f"{STAGE}.loss.squared_denominator=false": (HNC, SARCOMA),
    "channels.0.normalization.asinh=false": (HNC, SARCOMA),
    "grid.spacing_tolerance=1": (HNC, SARCOMA),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="", help="a substring of a dataset name or of a variant")
    parser.add_argument("--budget", default="1min")
    parser.add_argument("--folds", type=int, nargs="+", default=[0])
    parser.add_argument("--profile")
    parser.add_argument("--workdir", type=Path, default=Path("autoseg_work"))
    options = vars(parser.parse_args())
    data_directory, name_filter = options.pop("data"), options.pop("only")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["dataset", "variant", "baseline_dice", "dice_change", "change_low", "change_high"])
    for variant, dataset_names in ABLATIONS.items():
        for dataset_name in dataset_names:
            if name_filter not in f"{dataset_name} {variant}":
                continue
            baseline, ablated = map(Experiment(data_directory / dataset_name, **options).run_variant, ("", variant))
            change = compute_paired_difference(ablated.dice, baseline.dice, baseline.patients)
            values = mean(baseline.dice.values()), change.mean, change.low, change.high
            writer.writerow([dataset_name, variant, *(round(value, 2) for value in values)])
            sys.stdout.flush()


if __name__ == "__main__":
    main()
