import itertools
import json
import math
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage, special
from typer.testing import CliRunner

import autoseg
from autoseg import InputError
from autoseg.cli.app import app
from autoseg.core.files import compute_file_digest
from autoseg.evaluation.summary import Summary
from autoseg.inference.model_resolution import resolve_models
from autoseg.io.phantoms import generate_phantom
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import Selection, TaskRecord
from autoseg.workspace.staleness import build_fold_run
from tests.support import copy_task, edit_json, get_world_coordinates, make_geometry, read_files


@pytest.fixture(scope="module")
def selected_task(trained_task, tmp_path_factory):
    """A copy in which fold0 is selected with post-processing. The other folds are only started."""
    task_directory = copy_task(trained_task, tmp_path_factory.mktemp("export"))
    plan, record = Plan.load(task_directory / "plan.json"), TaskRecord.load(task_directory / "task.json")
    for name in plan.fold_names[1:]:
        build_fold_run(plan, record.case_hashes, "3d", name).save(task_directory / "3d" / name / "run.json")
    model_name = "3d/fold0/model.safetensors"
    Selection(
        configurations=["3d"],
        largest_only=["Lesion"],
        dice={},
        chosen_dice=1,
        models={model_name: compute_file_digest(task_directory / model_name)},
    ).save(task_directory / "selection/selection.json")
    shutil.copy(task_directory / "3d/fold0/summary.json", task_directory / "selection")
    return task_directory


@pytest.fixture(scope="module")
def bundle_path(selected_task):
    return autoseg.export(selected_task, selected_task.parent / "model.zip", onnx=True).path


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(members, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def export_card(model, output_path):
    return read_members(autoseg.export(model, output_path).path)["README.md"].decode()


def make_record_editor(**changes):
    return lambda members: members | {"bundle.json": json.dumps(json.loads(members["bundle.json"]) | changes)}


def test_zipped_and_extracted_bundles_match_task(selected_task, bundle_path, phantom_dataset, tmp_path):
    input_directory = phantom_dataset / "imagesTs"
    autoseg.predict(input_directory, tmp_path / "task", selected_task)
    expected = {name: content for name, content in read_files(tmp_path / "task").items() if name.endswith(".nii.gz")}
    assert not autoseg.predict(input_directory, tmp_path / "zip", bundle_path, workdir=tmp_path / "none").failures
    assert len(expected) == 3
    assert expected.items() <= read_files(tmp_path / "zip").items()
    shutil.unpack_archive(bundle_path, tmp_path / "extracted")
    extracted_models = autoseg.Predictor(tmp_path / "extracted").resolved_models
    assert extracted_models.postprocessing.largest_only == ("Lesion",)
    assert extracted_models.content_hash == autoseg.Predictor(selected_task).resolved_models.content_hash


def test_bundle_contains_no_case_name_or_path(selected_task, bundle_path, phantom_dataset):
    package_directories = [Path(module.__file__).parent for module in (autoseg, torch)]
    paths = [selected_task.parents[1], phantom_dataset.parent, *package_directories, sys.prefix]
    private_strings = ["phantom_0", "site-packages", "unet.py", *map(str, paths)]
    members = read_members(bundle_path)
    assert {Path(name).suffix for name in members} == {".md", ".json", ".safetensors", ".onnx"}
    leaks = [(name, text) for name, content in members.items() for text in private_strings if text.encode() in content]
    assert leaks == []


def test_bundle_has_identity_of_its_task(selected_task, bundle_path):
    identity = resolve_models(bundle_path, bundle_path.parent).identity
    assert identity == resolve_models(selected_task, bundle_path.parent).identity
    assert (identity.name, identity.version) == ("Task07_Phantoms", 1)


def test_model_card_has_data_metrics_and_caveats(selected_task, bundle_path, tmp_path):
    card = read_members(bundle_path)["README.md"].decode()
    dice = Summary.load(selected_task / "3d/fold0/summary.json").structures["Lesion"].metrics["dice"]
    metrics_row = f"| Lesion | 2 | 0 | {100 * dice.mean:.1f} ({100 * dice.low:.1f} to {100 * dice.high:.1f}) |"
    assert metrics_row in card
    assert "8 cases from 8 patients" in card
    assert "not a medical device" in card
    assert "| Lesion | 5 | largest connected component |" in card
    assert "select the ensemble" in card

    fold_directory = copy_task(selected_task, tmp_path) / "3d/fold0"
    edit_json(fold_directory / "summary.json", caveat="These cases chose the checkpoint.")
    fold_card = export_card(fold_directory, tmp_path / "fold.zip")
    assert metrics_row in fold_card
    assert "chose the checkpoint" in fold_card
    assert "select the ensemble" not in fold_card
    standalone_path = shutil.copy(fold_directory / "model.safetensors", tmp_path)
    assert "No held-out metrics" in export_card(standalone_path, tmp_path / "standalone.zip")


def test_export_is_idempotent_and_requires_overwrite_for_different_file(selected_task, tmp_path):
    output_path = tmp_path / "model.zip"
    assert autoseg.export(selected_task, output_path).is_new
    assert not autoseg.export(selected_task, output_path).is_new
    content = output_path.read_bytes()
    output_path.write_bytes(content[:50_000] + b"damage" + content[50_006:])
    with pytest.raises(InputError, match="is corrupt"):
        autoseg.Predictor(output_path)
    with pytest.raises(InputError, match="--overwrite"):
        autoseg.export(selected_task, output_path)
    assert autoseg.export(selected_task, output_path, overwrite=True).is_new
    assert output_path.read_bytes() == content


def test_changed_metrics_make_bundle_stale(selected_task, tmp_path):
    task_directory = copy_task(selected_task, tmp_path)
    autoseg.export(task_directory, tmp_path / "model.zip")
    edit_json(task_directory / "selection/summary.json", caveat="These cases chose the checkpoint.")
    with pytest.raises(InputError, match="--overwrite"):
        autoseg.export(task_directory, tmp_path / "model.zip")


def test_bundle_with_previous_card_revision_is_up_to_date(selected_task, bundle_path, tmp_path):
    path = write_members(read_members(bundle_path) | {"README.md": b"Previous wording"}, tmp_path / "model.zip")
    assert not autoseg.export(selected_task, path, onnx=True).is_new


def test_json_output_fields(trained_task, tmp_path):
    result = CliRunner().invoke(app, ["export", str(trained_task), "-o", str(tmp_path / "model.zip"), "--json"])
    assert result.exit_code == 0
    expected = {"path": str(tmp_path / "model.zip"), "model": "Task07_Phantoms 3d: fold0", "is_new": True}
    assert json.loads(result.stdout) == expected


@pytest.mark.parametrize(
    ("edit_members", "message"),
    [
        (lambda members: {"checkpoint_final.pth": b"pickle"}, "has no bundle.json"),
        (lambda members: members | {"bundle.json": b"{"}, "is corrupt"),
        (lambda members: {"bundle.json": members["bundle.json"]}, "models/0.safetensors is missing"),
        (lambda members: members | {"models/0.safetensors": b"other"}, "does not match its SHA-256"),
        (lambda members: {"bundle.json": members["bundle.json"], "models/0.safetensors": bytes(2**21)}, "the limit"),
        (make_record_editor(version=2), "Upgrade autoseg"),
        (make_record_editor(models={"../model.safetensors": ""}), "is invalid"),
        (make_record_editor(largest_only=["Liver"]), "no structure Liver"),
    ],
)
def test_invalid_bundle_is_rejected(bundle_path, tmp_path, edit_members, message):
    members = {name: content for name, content in read_members(bundle_path).items() if not name.startswith("onnx")}
    with pytest.raises(InputError, match=message):
        autoseg.Predictor(write_members(edit_members(members), tmp_path / "model.zip"))


def test_missing_or_truncated_bundle_is_rejected(bundle_path, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        autoseg.Predictor(tmp_path / "model.zip")
    (tmp_path / "model.zip").write_bytes(bundle_path.read_bytes()[:-100])
    with pytest.raises(InputError, match="is corrupt"):
        autoseg.Predictor(tmp_path / "model.zip")


def test_onnx_guide_reproduces_prediction_without_autoseg(selected_task, bundle_path):
    import onnxruntime

    members = read_members(bundle_path)
    metadata = json.loads(members["onnx/networks.json"])
    (member,) = metadata["members"]
    geometry = make_geometry((23, 31, 38), member["grid"]["spacing"])
    volumes = dict(zip(("CT", "PET"), generate_phantom(20, geometry), strict=False))
    images = []
    for channel in member["channels"]:
        volume, normalization = volumes[channel["name"]], channel["normalisation"]
        indices = np.moveaxis(volume.geometry.to_index(get_world_coordinates(geometry)), -1, 0)
        values = ndimage.map_coordinates(volume.array.astype(np.float32), indices, order=1, mode="nearest")
        values = values.clip(*normalization["clip"] or (-np.inf, np.inf))
        values = (values - normalization["centre"]) / normalization["scale"]
        images.append(np.arcsinh(values) if normalization["compress"] else values)
    session, patch_size = onnxruntime.InferenceSession(members["onnx/0.onnx"]), np.array(member["patch"])
    max_starts = geometry.shape - patch_size
    counts = 1 + np.ceil(max_starts.clip(0) / (patch_size - member["inference"]["overlap"])).astype(int)
    starts = [
        np.linspace(0, max_start, count).round().astype(int) if max_start > 0 else [max_start // 2]
        for max_start, count in zip(max_starts, counts, strict=True)
    ]
    gaussians = (np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (size / 8)) ** 2) for size in patch_size)
    weights = math.prod(np.ix_(*gaussians))
    padded_images = np.pad(np.array(images, np.float32), [(0, 0), *zip(patch_size, patch_size, strict=True)])
    total = np.zeros((len(metadata["outputs"][0]), *padded_images.shape[1:]))
    for start in itertools.product(*starts):
        bbox = tuple(map(slice, start + patch_size, start + 2 * patch_size, strict=True))
        (logits,) = session.run(["logits"], {"images": padded_images[None, :, *bbox]})
        total[:, *bbox] += weights * special.softmax(logits[0], axis=0)
    class_indices = total.argmax(axis=0)[*map(slice, patch_size, -patch_size, strict=True)]

    expected = autoseg.Predictor(selected_task).predict_volumes(volumes, volumes).segmentation
    for index, name in enumerate(metadata["outputs"][0][1:], start=1):
        mask = expected.masks[name].to_array(geometry.bbox)
        assert mask.sum() > 50
        assert (mask != (class_indices == index)).sum() <= 0.02 * mask.sum()


def test_networks_json_keeps_version_1_keys(bundle_path):
    metadata = json.loads(read_members(bundle_path)["onnx/networks.json"])
    (member,) = metadata["members"]
    assert " ".join(metadata) == "format version reference members outputs structures largest_only " + (
        "thresholds min_component_ml min_peak_probabilities mirror_tta component_priors"
    )
    assert " ".join(member) == "networks channels grid multiple_of neighbours patch inference mirrorings"
    assert set(member["grid"]) == {"axes", "slices_first", "spacing", "keep_slices", "tolerance", "crop"}
    assert set(member["inference"]) == {
        "tile_voxels",
        "overlap",
        "mirror",
        "patches",
        "largest_component",
        "use_component_priors",
        "adaptive_screening",
    }


def test_onnx_guide_documents_every_preprocessing_key(bundle_path):
    members = read_members(bundle_path)
    guide = members["onnx/README.md"].decode()
    (member,) = json.loads(members["onnx/networks.json"])["members"]
    channel = member["channels"][0]
    keys = [*channel, *channel["normalisation"], *member["grid"], *member["inference"]]
    assert [key for key in keys if f"{key}`" not in guide] == []
