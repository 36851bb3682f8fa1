"""Measure how well the ranking in review.csv detects the 10% of a task's cases with the lowest Dice.

    python benchmarks/review.py TASK [--configuration 2d] [--folds fold2,fold3,fold4]

Each fold's validation cases are reviewed with a calibration on only the other folds' cases.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from autoseg.cross_validation.out_of_fold import load_probabilities
from autoseg.evaluation.summary import read_metrics_csv
from autoseg.inference.batch.review_files import rank_cases
from autoseg.inference.ensemble import combine_probabilities
from autoseg.inference.model import Model
from autoseg.inference.postprocessing import Postprocessor
from autoseg.inference.quality.input_checks import ImageSummary
from autoseg.inference.quality.reviewer import Reviewer
from autoseg.planning.task_context import TaskContext, open_task
from autoseg.preprocessing.preprocessor import load_images
from autoseg.schemas.review import Review

BOOTSTRAP_SAMPLE_COUNT = 500


class ReviewedCase(NamedTuple):
    name: str
    review: Review
    dice: dict[str, float]  # measured, by structure


def review_fold(context: TaskContext, configuration: str, fold_name: str) -> Iterator[ReviewedCase]:
    plan, structure_names = context.plan, [structure.name for structure in context.plan.structures]
    folds = {name: context.directory.get_fold(configuration, name) for name in plan.fold_names}
    records = {name: Model.load(fold.model_path).record for name, fold in folds.items()}
    # The other folds trained on this fold's validation cases, so only their calibration samples are used.
    calibration_records = [
        records[fold_name].replace(calibration_samples=record.calibration_samples)
        for name, record in records.items()
        if name != fold_name
    ]
    postprocessor = Postprocessor.from_records([records[fold_name]])
    reviewer = Reviewer(calibration_records)
    rows = read_metrics_csv(folds[fold_name].path, {*structure_names, *context.record.case_hashes})
    for case in context.get_cases(plan.folds[plan.fold_names.index(fold_name)]):
        volumes = load_images(case)
        probabilities = load_probabilities(folds[fold_name].get_probabilities_path(case.name), structure_names)
        geometry = volumes[plan.channels[0].name].geometry
        prediction = combine_probabilities([probabilities], plan.structures, geometry, postprocessor)
        summaries = {name: ImageSummary.from_volume(volume) for name, volume in volumes.items()}
        dice = {row.structure: row.dice for row in rows if row.case == case.name and row.dice is not None}
        yield ReviewedCase(case.name, reviewer.review_prediction(prediction, summaries), dice)


def format_auroc(scores: np.ndarray, dice: np.ndarray, patients: np.ndarray) -> str:
    """A low score should predict a Dice in the lowest decile. The 95% CI is bootstrapped over patients."""
    is_positive = dice <= np.quantile(dice, 0.1)
    patient_rows = [np.flatnonzero(patients == patient) for patient in np.unique(patients)]
    rng, areas = np.random.default_rng(0), []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        patient_indices = rng.integers(len(patient_rows), size=len(patient_rows))
        rows = np.concatenate([patient_rows[index] for index in patient_indices])
        if is_positive[rows].any():
            areas.append(roc_auc_score(is_positive[rows], -scores[rows]))
    low, high = np.percentile(areas, [2.5, 97.5])
    return f"{roc_auc_score(is_positive, -scores):.2f} ({low:.2f}-{high:.2f}), for {is_positive.sum()} of {len(dice)}"


def print_statistics(cases: list[ReviewedCase], patient_by_case: dict[str, str]) -> None:
    ranking = rank_cases({case.name: case.review for case in cases})
    ranks = np.array([ranking.index(case.name) for case in cases])
    mean_dice = np.array([np.mean(list(case.dice.values())) for case in cases])
    case_patients = np.array([patient_by_case[case.name] for case in cases])
    contours = [
        (case.name, case.review.structures[name], dice)
        for case in cases
        for name, dice in case.dice.items()
        if case.review.structures[name].expected_dice is not None
    ]
    contour_patients = np.array([patient_by_case[case_name] for case_name, _, _ in contours])
    expected, usual, actual = np.array(
        [(review.expected_dice, review.usual_dice, dice) for _, review, dice in contours]
    ).T
    flag_counts = Counter(flag.partition(":")[0] for case in cases for flag in case.review.flags)
    flag_counts.update(flag.partition(":")[0] for _, review, _ in contours for flag in review.flags)
    print(f"  mean Dice {mean_dice.mean():.3f}; 10th percentile {np.quantile(mean_dice, 0.1):.3f}")
    print(f"  AUROC of the case ranking: {format_auroc(ranks, mean_dice, case_patients)}")
    print(f"  Spearman correlation of rank and Dice: {spearmanr(ranks, mean_dice)[0]:.2f}")
    print(f"  AUROC of single contours: {format_auroc(expected, actual, contour_patients)}")
    print(f"  expected_dice: MAE {np.abs(expected - actual).mean():.3f}, bias {(expected - actual).mean():+.3f}")
    print(f"  usual_dice, as a baseline: MAE {np.abs(usual - actual).mean():.3f}")
    print(f"  cases flagged: {sum(case.review.is_flagged for case in cases)}; flags: {dict(flag_counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--configuration")
    parser.add_argument("--folds", action="append", help="evaluate only these folds; repeat for another table")
    parser.add_argument("--workdir")
    options = parser.parse_args()
    context = open_task(options.task, options.workdir)
    plan = context.plan
    configuration = options.configuration or plan.recommended
    cases_by_fold = {name: list(review_fold(context, configuration, name)) for name in plan.fold_names}
    for fold_names in options.folds or [",".join(plan.fold_names)]:
        cases = [case for name in fold_names.split(",") for case in cases_by_fold[name] if case.dice]
        print(f"{context.directory.name} {configuration}, {fold_names}")
        print_statistics(cases, context.record.patients)


if __name__ == "__main__":
    main()
