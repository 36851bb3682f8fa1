import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import autoseg
from autoseg import InputError
from autoseg.cli.update import format_text, to_json
from autoseg.cross_validation import version_comparison
from autoseg.evaluation.summary import read_metrics_csv
from autoseg.inference.ensemble import group_by_config
from autoseg.inference.model import Model
from autoseg.inference.model_resolution import resolve_models
from autoseg.io.phantoms import LABELS, write_phantom_dataset
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import FoldRun
from autoseg.training.engine import TrainingEngine
from autoseg.workspace.paths import TaskDirectory
from tests.support import copy_case, edit_json, plan_small_task, rewrite_image

FOLDS = (("phantom_000", "phantom_001", "phantom_002"), ("phantom_003", "phantom_004", "phantom_005"))


class Project:
    """A dataset with two spare cases, and its task, which has two folds of a tiny network."""

    def __init__(self, root):
        self.dataset, self.task = root / "Data", root / "work" / "Data"

    @property
    def plan(self):
        return Plan.load(self.task / "plan.json")

    def add_case(self, name, new_name=None, split="Ts"):
        for kind in ("images", "labels"):
            copy_case(self.dataset / f"{kind}{split}", self.dataset / f"{kind}Tr", name, new_name)

    def remove_case(self, name):
        for path in self.dataset.glob(f"*Tr/{name}[_.]*"):
            path.unlink()

    def rewrite_labels(self, name, transform):
        rewrite_image(self.dataset / "labelsTr" / f"{name}.nii.gz", transform)

    def resolve(self, suffix=""):
        return resolve_models(f"{self.task}{suffix}", self.task.parent)

    def keep_only_fold0(self):
        for name in ("selection", "3d/fold1"):
            shutil.rmtree(self.task / name)
        return self


def read_weights(path):
    return torch.cat([tensor.flatten() for tensor in Model.load(path).network.state_dict().values()])


def read_initial_weights(task, fold_name):
    warm_start = FoldRun.load(task / "3d" / fold_name / "run.json").warm_start
    return read_weights(TaskDirectory(task).get_warm_start_path(warm_start.weights_digest))


def read_scored_cases(directory):
    return {row.case for row in read_metrics_csv(directory, ())}


@pytest.fixture(scope="module")
def copy_project(build_once):
    def build_project(root):
        project = Project(root / "original")
        write_phantom_dataset(project.dataset, 6, 2)
        document = Plan.load(plan_small_task(project.dataset, project.task.parent, steps=2) / "plan.json").to_json()
        for level in document["configurations"]["3d"]["network"]["levels"]:
            level["feature_count"] = 4
        document["configurations"]["3d"]["training"]["stages"][0]["augmentation"]["mirror_axes"] = []
        Plan.from_json(document | {"folds": FOLDS}, "test").save(project.task / "plan.json")
        autoseg.run(project.task)
        # Each copy then finds its own dataset by the relative path.
        (root / "original").rename(root / "template")

    template = build_once("updatable", build_project) / "template"
    return lambda root: Project(shutil.copytree(template, root))


@pytest.fixture
def project(copy_project, tmp_path):
    return copy_project(tmp_path / "project")


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr("autoseg.api.update.refresh_report", lambda task: task.path / "report.html")


def test_added_corrected_and_removed_cases_make_a_restorable_version(project):
    first_identity = project.resolve().identity
    first_weights = [read_weights(path) for path in project.resolve().paths]
    project.add_case("phantom_006")
    project.rewrite_labels("phantom_001", lambda values: values * (values != LABELS["Lesion"]))
    project.remove_case("phantom_004")
    with pytest.raises(InputError, match="autoseg update Data"):
        autoseg.run(project.task)

    original_function = version_comparison.compute_paired_differences
    with mock.patch.object(version_comparison, "compute_paired_differences", wraps=original_function) as compute:
        result = autoseg.update(project.task)
    version = result.version
    assert (version.added, version.corrected, version.removed) == (("phantom_006",), ("phantom_001",), ("phantom_004",))
    assert project.plan.folds == (FOLDS[0], ("phantom_003", "phantom_005"), ("phantom_006",))
    for index, weights in enumerate(first_weights):
        assert read_initial_weights(project.task, f"fold{index}").equal(weights)
    new_volumes, previous_volumes = (
        {(row.case, row.structure): row.reference_ml for row in rows} for rows in compute.call_args.args[:2]
    )
    assert previous_volumes == pytest.approx(new_volumes, rel=1e-3)
    assert "Change from version 1" in format_text(result)
    assert json.loads(json.dumps(to_json(result), default=str))["change"]["structures"].keys() == LABELS.keys() - {
        "background"
    }
    assert "as selected" in project.resolve().description
    assert project.resolve("@v1").identity == first_identity

    second_identity = project.resolve().identity
    assert second_identity.version == 2
    assert not autoseg.update(project.task).is_new
    assert not autoseg.run(project.task).is_new
    assert autoseg.update(project.task, restore=1).versions == [1, 2]
    assert project.resolve().identity == first_identity
    assert project.resolve("@v2").identity == second_identity
    assert not (project.task / "3d" / "fold2").exists()
    with pytest.raises(InputError, match="no version 7"):
        autoseg.update(project.task, restore=7)


def test_weights_do_not_depend_on_held_out_cases(copy_project, tmp_path):
    def update_twice(changed_cases):
        project = copy_project(tmp_path / f"changed_{len(changed_cases)}")
        # An update trains every fold, so a leak could pass through the other fold's weights in the second one.
        shutil.rmtree(project.task / "selection")
        for name in changed_cases:
            project.rewrite_labels(name, lambda values: np.roll(values, 3, axis=0))
            rewrite_image(project.dataset / "imagesTr" / f"{name}_0000.nii.gz", lambda values: values + 40)
        with mock.patch("autoseg.cross_validation.task_update.select_models"):
            for _ in range(2):
                autoseg.update(project.task, steps=1)
        return [read_weights(project.task / "3d" / name / "model.safetensors") for name in ("fold0", "fold1")]

    expected, actual = update_twice(()), update_twice(FOLDS[0])
    assert actual[0].equal(expected[0])
    assert not actual[1].equal(expected[1])


def copy_until_model_is_switched(source, target, copy=shutil.copy2):
    if source.match("v2/3d/fold0/model.safetensors"):
        raise KeyboardInterrupt
    copy(source, target)


@pytest.mark.parametrize(
    ("function", "side_effect", "version_in_use"),
    [
        ("autoseg.cross_validation.fold_runner.write_evaluation", KeyboardInterrupt, 1),
        ("shutil.copy2", copy_until_model_is_switched, 2),
    ],
)
def test_interrupted_update_keeps_predicting_and_resumes(project, function, side_effect, version_in_use):
    project.keep_only_fold0()
    with mock.patch(function, side_effect=side_effect), pytest.raises(KeyboardInterrupt):
        autoseg.update(project.task, steps=3)
    assert project.resolve().identity.version == version_in_use
    assert len(project.resolve().load_models()) == 1
    with mock.patch.object(TrainingEngine, "step", side_effect=AssertionError):
        result = autoseg.update(project.task)
    assert result.is_new
    assert result.versions == [1, 2]
    assert project.resolve().load_models()[0].record.config.training.total_steps == 3


def test_untrained_fold_still_trains_as_planned(project):
    autoseg.update(project.keep_only_fold0().task, steps=1)
    assert [result.is_new for result in autoseg.train(project.task)] == [False, True]
    models = project.resolve().load_models()
    assert [model.record.config.training.total_steps for model in models] == [1, 2]
    assert len(group_by_config(models)) == 1


def test_overwritten_model_gets_its_own_version(project):
    autoseg.update(project.keep_only_fold0().task, steps=1)
    second_identity = project.resolve().identity
    autoseg.train(project.task, fold="fold0", seed=1, overwrite=True)
    assert autoseg.update(project.task, restore=2).versions == [1, 2, 3]
    assert project.resolve().identity == second_identity


def test_new_structure_is_added_to_the_network(project):
    edit_json(project.dataset / "dataset.json", labels=LABELS | {"Node": 6})
    for name in ("phantom_000", "phantom_003"):
        project.rewrite_labels(name, lambda values: np.where(values == LABELS["Lesion"], 6, values).astype(np.uint8))
    result = autoseg.update(project.keep_only_fold0().task)
    assert "Node" in [structure.name for structure in project.resolve().load_models()[0].record.config.structures]
    assert "Node" not in result.change.structures


def test_patient_that_joins_two_folds_is_left_out_of_the_metrics(project):
    project.keep_only_fold0().add_case("phantom_006")
    edit_json(
        project.dataset / "dataset.json",
        patients={"twin": ["phantom_002", "phantom_003"], "A": ["phantom_000", "phantom_006"]},
    )
    autoseg.update(project.task)
    assert project.plan.leaked_cases == ("phantom_002", "phantom_003")
    assert read_scored_cases(project.task / "3d" / "fold0") == {"phantom_000", "phantom_001", "phantom_006"}


def test_renamed_case_returns_to_its_fold(project):
    project.add_case("phantom_003", "renamed", split="Tr")
    project.remove_case("phantom_003")
    autoseg.update(project.keep_only_fold0().task)
    assert "renamed" in project.plan.folds[1]


def test_fold_restarts_if_new_splits_hold_out_its_training_cases(project, caplog):
    splits = [{"train": FOLDS[index], "val": FOLDS[1 - index]} for index in range(2)]
    (project.dataset / "splits_final.json").write_text(json.dumps(splits))
    autoseg.update(project.keep_only_fold0().task)
    assert FoldRun.load(project.task / "3d" / "fold0" / "run.json").warm_start is None
    assert "3d fold0 cannot continue" in caplog.text


def test_fine_tuning_starts_each_fold_from_the_source_fold_that_held_it_out(project):
    project.add_case("phantom_006")
    options = {"name": "Tuned", "budget": "30s", "profile": "laptop", "workdir": project.task.parent}
    bundle = autoseg.export(project.task, project.dataset.parent / "model.zip").path
    for source in (bundle, project.task):
        result = autoseg.plan(project.dataset, source=source, **options)
        assert result.plan.folds == (*FOLDS, ("phantom_006",))
        assert not result.plan.leaked_cases
    autoseg.train(result.folder, fold="fold1", steps=0)
    assert read_weights(result.folder / "3d/fold1/model.safetensors").equal(
        read_weights(project.task / "3d/fold1/model.safetensors")
    )
    result.plan.replace(folds=(FOLDS[1], FOLDS[0], ("phantom_006",))).save(result.folder / "plan.json")
    with pytest.raises(InputError, match="were trained on phantom_003"):
        autoseg.train(result.folder, fold="fold0", steps=0)


@pytest.mark.parametrize(("fold_name", "expected_cases"), [("fold0", set(FOLDS[0])), ("full", set())])
def test_cases_that_the_source_has_seen_are_not_scored(project, fold_name, expected_cases):
    (source,) = autoseg.train(project.task, fold=fold_name)
    options = {"name": "Tuned", "budget": "30s", "profile": "laptop", "workdir": project.task.parent}
    task = autoseg.plan(project.dataset, source=source.folder, **options).folder
    Plan.load(task / "plan.json").replace(folds=FOLDS).save(task / "plan.json")
    autoseg.train(task, steps=0)
    assert read_scored_cases(autoseg.select(task).folder) == expected_cases
    assert "validation leaves them out" in autoseg.report(task).read_text(encoding="utf-8")
    assert autoseg.export(task, project.dataset.parent / "model.zip").is_new


def test_unlabeled_scans_are_ranked_by_uncertainty(project, caplog):
    for name in ("phantom_006", "phantom_007"):
        copy_case(project.dataset / "imagesTs", project.dataset / "imagesTr", name)
    copy_case(project.dataset / "imagesTs", project.dataset / "imagesTr", "phantom_007", "broken")
    (project.dataset / "imagesTr" / "broken_0000.nii.gz").write_bytes(b"truncated")
    suggestions = autoseg.update(project.task).suggestions
    assert {suggestion.case for suggestion in suggestions} == {"phantom_006", "phantom_007"}
    assert suggestions[0].uncertainty >= suggestions[1].uncertainty
    assert "broken is not ranked" in caplog.text


def test_commands_with_nothing_to_do_do_not_import_torch(project):
    plan_options = {"budget": "30s", "profile": "laptop"}
    autoseg.plan(project.dataset, workdir=project.task.parent, **plan_options)
    autoseg.report(project.task)
    script = f"""
import contextlib, sys, autoseg
assert not autoseg.plan({str(project.dataset)!r}, **{plan_options}).is_new
assert not autoseg.train("Data")[0].is_new
for function in (autoseg.run, autoseg.select, autoseg.update):
    assert not function("Data").is_new
for function in (autoseg.train, autoseg.run, autoseg.select, autoseg.update, lambda task: autoseg.compare(task, [])):
    with contextlib.suppress(autoseg.InputError):
        function("Mistyped")
sys.exit("torch" in sys.modules)
"""
    environment = os.environ | {"AUTOSEG_WORKDIR": str(project.task.parent)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
