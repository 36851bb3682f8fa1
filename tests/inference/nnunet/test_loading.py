import argparse
import shutil
import zipfile

import pytest
import torch

import autoseg
from autoseg import InputError
from autoseg.inference.model_resolution import resolve_models
from tests.inference.nnunet.models import make_configuration, write_model
from tests.support import edit_json

CHECKPOINT = "fold_0/checkpoint_final.pth"


def load_models(path, orientation=None):
    return resolve_models(path, path.parent, orientation).load_models()


def edit_checkpoint(directory, edit):
    content = torch.load(directory / CHECKPOINT, weights_only=False)
    edit(content)
    torch.save(content, directory / CHECKPOINT)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(options=argparse.Namespace()), "contains argparse.Namespace"),
        (
            lambda content: content["network_weights"].update({"gate.weight": torch.ones(1)}),
            "unused tensors: gate.weight",
        ),
        (
            lambda content: content["network_weights"].pop("decoder.transpconvs.0.bias"),
            "missing tensors: decoder.transp",
        ),
        (
            lambda content: content["network_weights"].update({"decoder.seg_layers.0.bias": torch.ones(9)}),
            "another shape",
        ),
        (lambda content: content.pop("init_args"), "not an nnU-Net v2 checkpoint"),
    ],
)
def test_unsupported_checkpoint_is_rejected_by_name(tmp_path, edit, message):
    directory = write_model(tmp_path)
    edit_checkpoint(directory, edit)
    with pytest.raises(InputError, match=message):
        load_models(directory)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_truncated_checkpoint_is_rejected(tmp_path, suffix):
    path = (write_model(tmp_path, suffix=suffix) / CHECKPOINT).with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="is damaged"):
        load_models(path)


def test_checkpoint_from_numpy_1_loads(tmp_path):
    path = write_model(tmp_path) / CHECKPOINT
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))
    assert len(load_models(path)) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architecture": {"network_class_name": "lab.nets.PlainConvUNet", "arch_kwargs": {}}},
            "lab.nets.PlainConvUNet is not",
        ),
        ({"normalization_schemes": ["LabNormalization"]}, "LabNormalization is not supported"),
        ({"preprocessor_name": "LabPreprocessor"}, "LabPreprocessor is not supported"),
        ({"resampling_fn_data": "no_resampling_hack"}, "no_resampling_hack is not supported"),
        ({"inherits_from": "3d_fullres"}, "inherits from itself"),
        ({"previous_stage": "3d_lowres"}, "requires a first stage in nnUNetTrainer__nnUNetPlans__3d_lowres"),
        ({"use_mask_for_norm": [True, True]}, "not for the 1 channel"),
    ],
)
def test_unsupported_plans_are_rejected_by_name(tmp_path, changes, message):
    directory = write_model(tmp_path)
    edit_json(directory / "plans.json", configurations={"3d_fullres": make_configuration(**changes)})
    with pytest.raises(InputError, match=message):
        load_models(directory)


def test_fold_all_is_used_only_on_request_or_alone(tmp_path):
    directory = write_model(tmp_path)
    shutil.copytree(directory / "fold_0", directory / "fold_all")
    assert resolve_models(directory, tmp_path).description.endswith("(nnU-Net: fold_0)")
    assert resolve_models(directory / "fold_all", tmp_path).description.endswith("(nnU-Net: fold_all)")
    shutil.rmtree(directory / "fold_0")
    assert resolve_models(directory, tmp_path).description.endswith("(nnU-Net: fold_all)")
    (directory / "fold_all/checkpoint_final.pth").rename(directory / "fold_all/checkpoint_best.pth")
    with pytest.raises(InputError, match="Finish its training"):
        resolve_models(directory, tmp_path)


def test_directory_with_several_configurations_requires_choice(tmp_path):
    for name in ("2d", "3d_fullres"):
        write_model(tmp_path, name)
    with pytest.raises(InputError, match="Choose one"):
        resolve_models(tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("orientation", "message"), [("LPS", "records the orientation RAS"), ("RLS", "one letter each")]
)
def test_invalid_or_contradicting_orientation_is_rejected(tmp_path, orientation, message):
    with pytest.raises(InputError, match=message):
        load_models(write_model(tmp_path, image_reader_writer="SimpleITKIOWithReorient"), orientation)


def test_onnx_export_is_rejected(tmp_path):
    with pytest.raises(InputError, match="only for autoseg's own networks"):
        autoseg.export(write_model(tmp_path), tmp_path / "model.zip", onnx=True)
