import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.evaluation.metrics import StructureMetrics, compute_case_metrics
from autoseg.evaluation.statistics import compute_paired_difference
from autoseg.evaluation.summary import Summary, summarize_metrics, write_evaluation

HIGHER_IS_BETTER = ["dice", "surface_dice", "precision", "recall", "lesion_sensitivity", "aggregated_dice"]
LOWER_IS_BETTER = [
    "hd_mm",
    "hd95_mm",
    "mean_surface_distance_mm",
    "added_path_mm",
    "false_positives_per_case",
]


def make_row(case, structure="organ", **metrics):
    return StructureMetrics(case=str(case), structure=structure, **metrics)


def get_width(interval):
    return interval.high - interval.low


def make_noisy_segmentation(rng, geometry):
    masks = {name: Crop.from_array(rng.random(geometry.shape) < rng.choice([0, 0.02, 0.3])) for name in "ab"}
    return Segmentation(geometry, masks)


def test_overall_mean_weights_structures_equally_and_excludes_negatives():
    rows = [make_row(1, "a", dice=0.9), make_row(2, "a", dice=0.7), make_row(1, "b", dice=0.2)]
    summary = summarize_metrics([*rows, make_row(2, "b", outcome="negative"), make_row(1, "c", outcome="negative")])
    assert summary.mean_dice == pytest.approx(0.5)
    assert [aggregate.get_mean("dice") for aggregate in summary.structures.values()] == pytest.approx([0.8, 0.2, None])
    assert (summary.overall.cases, summary.overall.outcomes["negative"]) == (2, 2)


@pytest.mark.parametrize("rows", [[], [make_row(1, outcome="negative")]])
def test_summary_without_metrics_has_no_mean(tmp_path, rows):
    summary = write_evaluation(tmp_path, rows)
    assert summary.mean_dice is None
    assert summary.table().splitlines()[-1].startswith("Mean")


def test_lesion_metrics_are_pooled_over_cases():
    large = make_row(1, dice=0.9, predicted_ml=40, reference_ml=50, reference_lesions=3, found_lesions=3)
    small = make_row(2, dice=0, predicted_ml=4, reference_ml=6, reference_lesions=1, false_lesions=3)
    overall = summarize_metrics([large, small, make_row(3, outcome="negative")]).overall
    assert overall.get_mean("aggregated_dice") == pytest.approx(0.81)
    assert overall.get_mean("lesion_sensitivity") == 0.75
    assert overall.get_mean("false_positives_per_case") == 1


def test_aggregated_dice_matches_hecktor_for_empty_prediction():
    rows = [make_row(1, dice=1, predicted_ml=4, reference_ml=4), make_row(2, dice=0, reference_ml=2, outcome="empty")]
    assert summarize_metrics(rows).overall.get_mean("aggregated_dice") == pytest.approx(0.8)


@pytest.mark.parametrize("is_emptied", [False, True])
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32 - 1))
def test_miss_improves_no_metric(is_emptied, seed):
    rng = np.random.default_rng(seed)
    geometries = [Geometry.from_spacing((4, 12, 12), (size,) * 3) for size in rng.choice([0.1, 1, 10], 3)]
    references, predictions = ([make_noisy_segmentation(rng, geometry) for geometry in geometries] for _ in range(2))

    def summarize_overall():
        pairs = enumerate(zip(predictions, references, strict=True))
        return summarize_metrics(
            [row for case, pair in pairs for row in compute_case_metrics(str(case), *pair)]
        ).overall

    before = summarize_overall()
    empty_masks = {name: Crop.make_empty() for name, mask in references[0].masks.items() if mask.voxel_count}
    predictions[0] = Segmentation(geometries[0], predictions[0].masks | empty_masks) if is_emptied else None
    after = summarize_overall()
    for metric in HIGHER_IS_BETTER + LOWER_IS_BETTER:
        if before.get_mean(metric) is not None and not (is_emptied and metric == "aggregated_dice"):
            gain = (after.get_mean(metric) - before.get_mean(metric)) * (1 if metric in HIGHER_IS_BETTER else -1)
            assert gain < 1e-9, metric


def test_missing_negative_on_small_grid_does_not_lower_distances():
    rows = [make_row(1, hd_mm=300, reference_ml=1), make_row(2, hd_mm=50, outcome="missing")]
    assert summarize_metrics(rows).overall.get_mean("hd_mm") == 300


def test_interval_matches_normal_approximation_in_any_row_order():
    values = np.random.default_rng(0).normal(0.8, 0.05, 400)
    rows = [make_row(case, dice=value) for case, value in enumerate(values)]
    interval = summarize_metrics(rows).overall.metrics["dice"]
    assert interval.low < interval.mean
    assert interval.mean == pytest.approx(values.mean())
    assert get_width(interval) == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.08)
    assert summarize_metrics(rows[::-1]).overall.metrics["dice"] == interval


def test_repeated_scans_of_patient_do_not_narrow_interval():
    values = np.random.default_rng(0).random(30)
    rows = [make_row(f"{patient}_{scan}", dice=value) for patient, value in enumerate(values) for scan in range(4)]
    grouped = summarize_metrics(rows, {row.case: row.case.split("_")[0] for row in rows})
    assert grouped.patients == 30
    assert get_width(grouped.overall.metrics["dice"]) == pytest.approx(
        2 * get_width(summarize_metrics(rows).overall.metrics["dice"]), rel=0.15
    )


def test_mixed_tolerances_are_rejected():
    with pytest.raises(InputError, match="tolerances"):
        summarize_metrics([make_row(1, tolerance_mm=1), make_row(2, tolerance_mm=2)])


def test_evaluation_files_round_trip(tmp_path):
    summary = write_evaluation(
        tmp_path / "new", [make_row("=1+1", dice=0.5, hd95_mm=3), make_row(2, outcome="negative")]
    )
    with (tmp_path / "new" / "cases.csv").open(newline="") as stream:
        leading_cells = [line[:4] for line in csv.reader(stream)]
    assert leading_cells == [
        ["case", "structure", "dice", "hd95_mm"],
        ["'=1+1", "organ", "0.5", "3.0"],
        ["2", "organ", "", ""],
    ]
    assert Summary.load(tmp_path / "new" / "summary.json") == summary


def test_failed_write_removes_previous_summary(tmp_path):
    (tmp_path / "summary.json").write_text("{}")
    (tmp_path / "cases.csv").mkdir()
    with pytest.raises(OSError):
        write_evaluation(tmp_path, [make_row(1, dice=1)])
    assert not (tmp_path / "summary.json").exists()


def test_table_shows_percentages_and_miss_count():
    rows = [
        make_row(1, dice=0.9, hd95_mm=2, surface_dice=1),
        make_row(2, dice=0, hd95_mm=98, surface_dice=0, outcome="empty"),
    ]
    line = summarize_metrics(rows).table().splitlines()[1]
    assert " ".join(line.split()) == "organ 2 1 45.00 0.0 to 90.0 50.00 50.00"


def test_paired_difference_detects_small_constant_gain():
    second = {str(case): value for case, value in enumerate(np.random.default_rng(0).random(20))}
    first = {case: value + 0.01 for case, value in second.items()} | {"unpaired": 9.0}
    assert compute_paired_difference(first, second).model_dump() == pytest.approx(
        dict.fromkeys(["mean", "low", "high"], 0.01)
    )


def test_paired_difference_resamples_patients():
    first, second = {"a": 1, "b": 0, "c": 1, "d": 0}, dict.fromkeys("abcd", 0)
    assert get_width(compute_paired_difference(first, second)) > 0
    assert get_width(compute_paired_difference(first, second, {"a": "1", "b": "1", "c": "2", "d": "2"})) == 0


def test_paired_difference_requires_common_cases():
    with pytest.raises(InputError, match="in common"):
        compute_paired_difference({"a": 1}, {"b": 1})


def test_cases_csv_columns_are_stable(tmp_path):
    write_evaluation(tmp_path, [make_row(1, dice=1)])
    assert (tmp_path / "cases.csv").read_text().splitlines()[0] == (
        "case,structure,dice,hd95_mm,hd_mm,mean_surface_distance_mm,surface_dice,precision,recall,added_path_mm,"
        "predicted_ml,reference_ml,reference_lesions,found_lesions,false_lesions,outcome,tolerance_mm"
    )


def test_summary_json_keys_are_stable(tmp_path):
    write_evaluation(tmp_path, [make_row(1, dice=1)])
    document = json.loads((tmp_path / "summary.json").read_text())
    assert list(document) == ["format", "version", "patients", "tolerance_mm", "overall", "structures", "caveat"]
    assert (document["format"], document["version"]) == ("autoseg-summary", 1)
    for aggregate in (document["overall"], document["structures"]["organ"]):
        assert list(aggregate) == ["cases", "outcomes", "metrics"]
        assert list(aggregate["outcomes"]) == ["compared", "missing", "empty", "spurious", "negative"]
        assert set(aggregate["metrics"]) == {*HIGHER_IS_BETTER, *LOWER_IS_BETTER, "predicted_ml", "reference_ml"}
        assert aggregate["metrics"]["dice"] == {"mean": 1, "low": 1, "high": 1}


@pytest.mark.parametrize(("second_patient", "expected"), [("anna", False), ("bob", True)])
def test_table_has_interval_only_for_several_patients(second_patient, expected):
    summary = summarize_metrics([make_row(1, dice=0.9), make_row(2, dice=0.7)], {"1": "anna", "2": second_patient})
    assert (" to " in summary.table()) == expected
