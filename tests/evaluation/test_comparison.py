import numpy as np
import pytest
from scipy import stats

from autoseg.evaluation.comparison import (
    ChannelComparison,
    ComparisonCandidate,
    compute_volume_dependence,
    write_comparison_tables,
)
from autoseg.evaluation.differences import compute_paired_differences, compute_pairwise_differences
from autoseg.evaluation.metrics import StructureMetrics
from autoseg.evaluation.summary import summarize_metrics


def make_rows(dice_values, volumes=None, structure="a"):
    return [
        StructureMetrics(
            case=f"case{index}",
            structure=structure,
            dice=dice,
            hd95_mm=None if dice is None else 10 * (1 - dice),
            mean_surface_distance_mm=None if dice is None else 2,
            reference_ml=1 if volumes is None else volumes[index],
        )
        for index, dice in enumerate(dice_values)
    ]


def make_comparison():
    rows_by_candidate = {"CT": make_rows([0.5, 0.7, 0.9], [1, 2, 3]), "PET": make_rows([0.4, 0.5, 0.9], [1, 2, 3])}
    candidates = [
        ComparisonCandidate(
            name=name,
            channels=[name],
            configurations=["3d"],
            summary=summarize_metrics(rows),
            against_volume=compute_volume_dependence(rows, {}),
        )
        for name, rows in rows_by_candidate.items()
    ]
    differences = compute_pairwise_differences(rows_by_candidate, {})
    comparison = ChannelComparison(
        reference="CT", candidates=candidates, differences=differences, task_key="", models={}
    )
    return comparison, rows_by_candidate


def test_differences_are_paired():
    dice = np.random.default_rng(0).uniform(0.1, 0.8, 20)
    unchanged_rows = make_rows(dice, structure="b")
    rows_by_candidate = {"old": make_rows(dice) + unchanged_rows, "new": make_rows(dice + 0.1) + unchanged_rows}
    (difference,) = compute_pairwise_differences(rows_by_candidate, {})
    assert (difference.first, difference.second) == ("new", "old")
    assert list(dict(difference.structures["a"]["dice"]).values()) == pytest.approx([0.1] * 3)
    assert difference.overall["hd95_mm"].high == pytest.approx(-0.5)


def test_differences_pair_rows_by_case_and_structure():
    new_rows = make_rows([0.3, 0.6, 0.1])[::-1] + make_rows([0.9], structure="added")
    difference = compute_paired_differences(new_rows, make_rows([0.2, 0.5]), None, ("new", "old"))
    assert list(difference.structures) == ["a"]
    assert difference.table().splitlines()[1].startswith("a          +10.0 (+10.0 to +10.0)  -1.0 (-1.0 to -1.0)")


def test_false_positive_is_penalized_relative_to_true_negative():
    rows_by_candidate = {"correct": make_rows([0.8, None, None]), "spurious": make_rows([0.8, 0.0, None])}
    (difference,) = compute_pairwise_differences(rows_by_candidate, {})
    assert (difference.overall["dice"].mean, difference.overall["hd95_mm"].mean) == (-0.5, 5)


def test_correlations_match_scipy():
    rng = np.random.default_rng(0)
    volumes = rng.lognormal(3, 1, 30)
    dice = (0.2 * np.log(volumes) + rng.normal(0, 0.1, 30)).clip(0, 1).round(1)
    dependence = compute_volume_dependence(make_rows([*dice, 0.0], [*volumes, 0]), {})["a"]
    pearson = dependence.pearson["dice"]
    assert pearson.mean == pytest.approx(stats.pearsonr(volumes, dice).statistic)
    assert dependence.spearman["hd95_mm"].mean == pytest.approx(stats.spearmanr(volumes, -dice).statistic)
    assert 0 < pearson.low < pearson.mean < pearson.high <= 1
    assert dependence.pearson["mean_surface_distance_mm"] is None
    assert dependence.thirds[0].means["dice"] == pytest.approx(dice[np.argsort(volumes)[:10]].mean())
    assert dependence.thirds[2].largest_ml == volumes.max()


def test_comparison_csv_columns_are_stable(tmp_path):
    write_comparison_tables(tmp_path, *make_comparison())
    assert {path.name: path.read_text().splitlines()[0] for path in tmp_path.iterdir()} == {
        "scores.csv": "candidate,structure,metric,mean,low,high",
        "differences.csv": "first,second,structure,metric,mean,low,high",
        "correlations.csv": "candidate,structure,metric,method,correlation,low,high",
        "by_volume.csv": "candidate,case,structure,reference_ml,dice,hd95_mm,mean_surface_distance_mm",
    }


def test_comparison_json_keys_are_stable():
    document = make_comparison()[0].to_json()
    candidate = document["candidates"][0]
    assert list(document) == ["format", "version", "reference", "candidates", "differences", "task_key", "models"]
    assert (document["format"], document["version"]) == ("autoseg-comparison", 1)
    assert list(candidate) == ["name", "channels", "average_of", "configurations", "summary", "against_volume"]
    assert list(candidate["against_volume"]["a"]) == ["pearson", "spearman", "thirds"]
    assert list(candidate["against_volume"]["a"]["thirds"][0]) == ["smallest_ml", "largest_ml", "cases", "means"]
    assert list(document["differences"][0]) == ["first", "second", "overall", "structures"]
