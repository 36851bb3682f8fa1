import json
import logging
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import autoseg
from autoseg import InputError
from autoseg.cli.report import report as report_command
from autoseg.evaluation.summary import Summary
from autoseg.inference.model_resolution import resolve_models
from autoseg.io.phantoms import write_phantom_dataset
from tests.reporting.pages import MARKUP, ParsedPage
from tests.support import copy_task, edit_json, plan_small_task, rewrite_image

STRUCTURE_NAMES = [MARKUP, "=$\\x$", "'=quoted"]
DATASET_NAME = "SpecialCharacters"


def parse_report(path):
    return ParsedPage(path.read_text("utf-8"))


def get_section_ids(page):
    return [section.get("id") for section in page.find_all("section")]


@pytest.fixture(scope="module")
def finished_task(build_once):
    """Two folds of 2d and 3d, a comparison and a selection, with structure names that need escaping."""

    def build_task(root):
        dataset = root / DATASET_NAME
        write_phantom_dataset(dataset, training_case_count=4, test_case_count=0)
        labels = {"background": 0, **dict(zip(STRUCTURE_NAMES, (1, 2, 5), strict=True))}
        edit_json(dataset / "dataset.json", labels=labels)
        halves = [["phantom_000", "phantom_001"], ["phantom_002", "phantom_003"]]
        splits = [{"train": training, "val": validation} for training, validation in (halves[::-1], halves)]
        (dataset / "splits_final.json").write_text(json.dumps(splits))
        task = plan_small_task(dataset, root / "work", steps=6)
        for configuration in ("2d", "3d"):
            autoseg.train(task, configuration)
        autoseg.compare(task, ["CT,PET", "PET"])
        autoseg.select(task)

    return build_once("finished_report_task", build_task) / "work" / DATASET_NAME


@pytest.fixture
def task_without_dataset(finished_task, tmp_path):
    task = shutil.copytree(finished_task.parent, tmp_path / "work") / DATASET_NAME
    edit_json(task / "task.json", dataset_path=str(tmp_path / DATASET_NAME))
    return task


def test_planned_task_report_has_data_and_rationale_and_imports_lazily(planned_task, tmp_path):
    script = (
        "import sys, autoseg.api.report; print(*{'torch', 'matplotlib'} & set(sys.modules), end='|');"
        "autoseg.report(*sys.argv[1:]); print(*{'torch', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, planned_task, tmp_path], text=True).strip() == "|"
    page = parse_report(tmp_path / "report.html")
    assert get_section_ids(page) == [None, "data", "plan"]
    assert page.tables["Spacing, mm"][1][:4] == ["CT superior-inferior", "4", "4", "4"]
    assert "10 cases" in page.text
    for reason in json.loads((planned_task / "plan.json").read_text("utf-8"))["rationale"]["3d"].values():
        assert reason in page.text


def test_json_output_is_report_path(planned_task, tmp_path, capsys):
    task = copy_task(planned_task, tmp_path)
    report_command(str(task), as_json=True)
    assert json.loads(capsys.readouterr().out) == str(task / "report.html")


def test_partially_trained_task_reports_fold_and_case_coverage(trained_task, tmp_path):
    page = parse_report(autoseg.report(trained_task, tmp_path))
    summary = Summary.load(trained_task / "3d/fold0/summary.json")
    assert f"{100 * summary.mean_dice:.1f}% mean Dice" in page.text
    assert "2 held-out cases of 10" in page.text
    assert f"Model {trained_task.name} v1 ({resolve_models(trained_task, tmp_path).content_hash[:12]})" in page.text
    assert page.tables["Folds of 3d"][1][:3] == ["fold0", "Finished", "200"]
    assert len(page.find_all("img")) == 2
    assert "Training loss" in page.text


def test_finished_task_report_has_all_sections_with_literal_names(finished_task, tmp_path):
    path = autoseg.report(finished_task, tmp_path / "new" / "page.html")
    page, summary = parse_report(path), Summary.load(finished_task / "selection/summary.json")
    assert get_section_ids(page)[1:] == ["results", "comparison", "data", "training", "plan"]
    structure_rows = page.tables["Metrics by structure"][1:-1]
    for row, (name, aggregate) in zip(structure_rows, summary.structures.items(), strict=True):
        dice = aggregate.metrics["dice"]
        assert (row[0], row[1]) == (name, f"{100 * dice.mean:.1f} {100 * dice.low:.1f} to {100 * dice.high:.1f}")
    assert sorted(row[1] for row in page.tables["Metrics by case"][1:]) == sorted(STRUCTURE_NAMES * 4)
    candidates = page.tables["Candidates"][1:]
    assert [row[0] for row in candidates[:3]] == ["2d", "3d", "2d+3d"]
    assert [row[3] for row in candidates].count("Yes") == 1
    difference = json.loads((finished_task / "comparison/comparison.json").read_text("utf-8"))["differences"][0]
    assert page.tables["Paired differences"][1][1].startswith(f"{100 * difference['overall']['dice']['mean']:+.1f}")
    assert [image["src"][:15] for image in page.find_all("img")] == ["data:image/jpeg"] * 3
    assert str(finished_task.parents[1]) not in path.read_text("utf-8")


def test_missing_dataset_omits_only_overlays_and_report_is_idempotent(task_without_dataset, caplog):
    path = autoseg.report(task_without_dataset)
    page, modification_time = parse_report(path), path.stat().st_mtime_ns
    assert not page.find_all("img")
    assert "the dataset has moved" in page.text
    assert "Candidates" in page.tables
    with caplog.at_level(logging.INFO, "autoseg"):
        assert autoseg.report(task_without_dataset).stat().st_mtime_ns == modification_time
    assert "up to date" in caplog.text


def test_case_with_changed_labels_has_no_overlay(task_without_dataset, finished_task, tmp_path):
    dataset = shutil.copytree(finished_task.parents[1] / DATASET_NAME, tmp_path / DATASET_NAME)
    for path in (dataset / "labelsTr").iterdir():
        rewrite_image(path, np.zeros_like)
    page = parse_report(autoseg.report(task_without_dataset))
    assert not page.find_all("img")
    assert "whose files have changed" in page.text


def test_renamed_cases_omit_only_overlays(dataset_copy, tmp_path):
    def replace_case_suffix(old_suffix, new_suffix):
        for path in dataset_copy.glob("*Tr/*"):
            path.rename(path.with_name(re.sub(rf"(phantom_\d+){old_suffix}", rf"\1{new_suffix}", path.name)))

    edit_json(dataset_copy / "dataset.json", patients=r"(phantom_\d+)")
    replace_case_suffix("", "a")
    task = plan_small_task(dataset_copy, tmp_path / "work", steps=1)
    autoseg.train(task, fold="fold0")
    replace_case_suffix("a", "b")
    assert "no longer matches the plan" in parse_report(autoseg.report(task)).text


def test_stale_results_are_not_shown_as_current(task_without_dataset):
    task = task_without_dataset
    for model_path in task.glob("?d/fold0/model.safetensors"):
        model_path.write_bytes(b"other weights")
    (task / "3d/fold1/summary.json").unlink()
    (task / "3d/fold0/curve.json").unlink()
    edit_json(task / "plan.json", recommended="3d")
    page = parse_report(autoseg.report(task))
    assert "Candidates" not in page.tables
    assert "changed since select" in page.text
    assert "channel comparison is stale" in page.text
    assert "From fold0 of 3d." in page.text
    assert [row[1] for row in page.tables["Folds of 3d"][1:]] == ["Finished", "Not finished"]
    edit_json(task / "plan.json", folds=[["phantom_000", "phantom_002"], ["phantom_001", "phantom_003"]])
    page = parse_report(autoseg.report(task))
    assert "No metrics yet" in page.text
    assert "plan.json has changed" in page.text


def test_caveat_is_shown_in_every_section_with_metrics(task_without_dataset):
    task = task_without_dataset
    for path in [*task.rglob("summary.json"), task / "comparison/comparison.json"]:
        path.write_text(path.read_text("utf-8").replace('"caveat": null', '"caveat": "Known bias."'), "utf-8")
    expected_count = 5  # overview, results, channels, 2d and 3d
    assert parse_report(autoseg.report(task)).text.count("Known bias.") == expected_count
    shutil.rmtree(task / "selection")
    assert parse_report(autoseg.report(task)).text.count("Known bias.") == expected_count


def test_foreign_files_are_not_overwritten(planned_task, tmp_path):
    (tmp_path / "notes.html").write_text("<p>My notes")
    for name, message in (("notes.html", "not an autoseg report"), ("plan.json", "ends in .html")):
        with pytest.raises(InputError, match=message):
            autoseg.report(planned_task, tmp_path / name)
    assert (tmp_path / "notes.html").read_text() == "<p>My notes"
