import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import autoseg
from autoseg import InputError
from autoseg.io.images import read_volume, write_image
from autoseg.io.phantoms import generate_phantom
from tests.support import copy_case, make_geometry

RAS_TO_LPS = np.diag([-1, -1, 1, 1])


@pytest.fixture(scope="module")
def predictor(trained_task):
    return autoseg.Predictor(trained_task)


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """An oblique, flipped case."""
    directory = tmp_path_factory.mktemp("case")
    geometry = make_geometry((22, 34, 40), (4.4, 2.8, 3), (8, -6, 12)).reorder_axes([2, 0, 1], [True, False, True])
    paths = {name: directory / f"x_{name}.nii.gz" for name in ("CT", "PET")}
    for path, volume in zip(paths.values(), generate_phantom(99, geometry), strict=False):
        write_image(path, volume)
    return paths


@pytest.fixture(scope="module")
def expected_path(trained_task, image_paths):
    """The label map that `autoseg.predict` writes for `image_paths`."""
    directory = image_paths["CT"].parent
    autoseg.predict(directory, directory / "out", trained_task)
    return directory / "out/x.nii.gz"


def load_arrays(paths):
    return {name: (np.asarray(nibabel.load(path).dataobj), nibabel.load(path).affine) for name, path in paths.items()}


def test_simpleitk_input_returns_simpleitk_images(predictor, image_paths, expected_path):
    images = {name: sitk.ReadImage(path) for name, path in image_paths.items()}
    result, expected = predictor.predict(images), sitk.GetArrayFromImage(sitk.ReadImage(expected_path))
    assert set(expected.flat) == {0, 1, 2, 5}
    assert np.array_equal(sitk.GetArrayFromImage(result.labels()), expected)
    assert np.array_equal(sitk.GetArrayFromImage(result.mask("Lesion")), expected == 5)
    for getter in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(result.probabilities("Lesion"), getter)() == getattr(images["CT"], getter)()


def test_nibabel_reference_returns_nibabel_image_with_mixed_input_types(
    predictor, image_paths, expected_path, tmp_path
):
    ct = nibabel.load(image_paths["CT"])
    ct.header["descrip"], ct.header["cal_max"] = b"Jane Doe", 400
    for pet in (nibabel.load(image_paths["PET"]), image_paths["PET"], sitk.ReadImage(image_paths["PET"])):
        predictor.predict({"PET": pet, "CT": ct}).labels().to_filename(tmp_path / "x.nii")
        labels = nibabel.load(tmp_path / "x.nii")
        assert np.array_equal(labels.dataobj, nibabel.load(expected_path).dataobj)
        assert labels.get_data_dtype() == np.uint8
        assert np.array_equal(labels.affine, ct.affine)
        assert b"Jane" not in labels.header.binaryblock


@pytest.mark.parametrize(("world", "order", "dtype"), [("RAS", "F", "<f4"), ("RAS", "C", ">f8"), ("LPS", "C", "<f4")])
def test_array_input_returns_array_with_same_axes(predictor, image_paths, expected_path, world, order, dtype):
    transform = RAS_TO_LPS if world == "LPS" else np.eye(4)
    images = {
        name: (array.astype(dtype, order), transform @ affine)
        for name, (array, affine) in load_arrays(image_paths).items()
    }
    assert np.array_equal(predictor.predict(images, world=world).labels(), nibabel.load(expected_path).dataobj)


def test_multi_component_image_provides_all_channels(predictor, image_paths):
    ct = sitk.ReadImage(image_paths["CT"], sitk.sitkFloat32)
    pet = sitk.Resample(sitk.ReadImage(image_paths["PET"]), ct)
    expected = sitk.GetArrayFromImage(predictor.predict({"CT": ct, "PET": pet}).labels())
    for image in (sitk.Compose(ct, pet), sitk.JoinSeries(ct, pet)):
        assert np.array_equal(sitk.GetArrayFromImage(predictor.predict(image).labels()), expected)
    stack = np.stack([sitk.GetArrayFromImage(image).T for image in (ct, pet)], axis=-1)
    labels = predictor.predict(nibabel.Nifti1Image(stack, nibabel.load(image_paths["CT"]).affine)).labels()
    assert expected.any()
    assert np.array_equal(labels.dataobj, expected.T)


def test_input_array_is_not_modified(predictor, image_paths):
    images = load_arrays(image_paths)
    pet, _ = images["PET"]
    pet[0, 0, 0] = np.nan
    assert predictor.predict(images, world="RAS").mask("Lesion").any()
    assert np.isnan(pet[0, 0, 0])


INVALID_INPUTS = {
    "has no world geometry": lambda ct, affine: ct,
    "must be 4 x 4": lambda ct, affine: (ct, affine.T),
    "singular or non-finite affine": lambda ct, affine: (ct, affine * [1, 0, 1, 1]),
    "has 4 axes": lambda ct, affine: (ct[None], affine),
    "type complex": lambda ct, affine: (ct * 1j, affine),
    "constant value 0": lambda ct, affine: (ct * 0, affine),
    "soft tissue at 10": lambda ct, affine: (ct + 1024, affine),
    "barely overlaps": lambda ct, affine: (ct, affine + np.outer([900, 0, 0, 0], [0, 0, 0, 1])),
    "the limit of": lambda ct, affine: (np.broadcast_to(ct[0, 0, 0], (30_000,) * 3), affine),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_in_memory_images_are_validated_like_files(predictor, image_paths, message):
    images = load_arrays(image_paths)
    with pytest.raises(InputError, match=message):
        predictor.predict(images | {"CT": INVALID_INPUTS[message](*images["CT"])}, world="RAS")


def test_ambiguous_input_is_rejected(predictor, image_paths):
    with pytest.raises(InputError, match='world="RAS"'):
        predictor.predict(load_arrays(image_paths))
    with pytest.raises(InputError, match="the model expects CT, PET"):
        predictor.predict(nibabel.load(image_paths["CT"]))
    with pytest.raises(InputError, match="got CT, MR"):
        predictor.predict({"CT": image_paths["CT"], "MR": image_paths["PET"]})
    ct = nibabel.load(image_paths["CT"])
    ct.header.set_qform(ct.affine * [-1, 1, 1, 1], code=1)
    with pytest.raises(InputError, match="mirror images"):
        predictor.predict(image_paths | {"CT": ct})


def test_save_matches_predict_and_rejects_invalid_paths(predictor, image_paths, expected_path, tmp_path):
    result = predictor.predict(image_paths)
    assert result.save(tmp_path / "x.nii.gz")[0].read_bytes() == expected_path.read_bytes()
    saved = read_volume(*predictor.predict(load_arrays(image_paths), world="RAS").save(tmp_path / "x.nrrd"))
    assert saved.geometry.is_same_grid(result.labels().geometry)
    assert np.array_equal(saved.array, result.labels().array)
    for name, message in (("x.nrrd", "exists"), ("x.png", "cannot store"), ("x", "not an image file name")):
        with pytest.raises(InputError, match=message):
            result.save(tmp_path / name)
    with pytest.raises(InputError, match="is an input"):
        result.save(image_paths["PET"], overwrite=True)


def test_mask_is_invariant_to_default_dtype(predictor, image_paths, expected_path):
    torch.set_default_dtype(torch.float64)
    try:
        labels = predictor.predict(image_paths).labels()
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(labels.array, read_volume(expected_path).array)


SCRIPT_PROLOGUE = """
import contextlib, gc, io, logging, os, pickle, random, signal, threading, warnings
import matplotlib, matplotlib.figure, nibabel, numpy, SimpleITK, skimage, sklearn.model_selection, torch, torch._dynamo

def get_global_state():
    root = logging.getLogger()
    return {
        "generators": pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist())),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "backends": (torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(), numpy.geterr()),
        "logging": (root.level, root.handlers[:], logging.getLogger("autoseg").level),
        "warnings": warnings.filters[:],
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "process": (dict(os.environ), os.getcwd(), gc.get_threshold(), [*map(signal.getsignal, (2, 15))]),
    }

initial_state = get_global_state()
print = lambda *values: None
"""
SCRIPT_EPILOGUE = """
changed_keys = [key for key, value in get_global_state().items() if value != initial_state[key]]
assert not changed_keys, changed_keys
"""


def test_documented_examples_run_silently_without_changing_global_state(dataset_copy, tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/python.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    shutil.move(dataset_copy, tmp_path / "Phantoms")
    # This case has no reference, so `evaluate` logs a warning, which must not be printed by default.
    copy_case(tmp_path / "Phantoms/imagesTs", tmp_path / "Phantoms/imagesTs", "phantom_010", "phantom_020")
    (tmp_path / "script.py").write_text("\n".join([SCRIPT_PROLOGUE, *examples, SCRIPT_EPILOGUE]))
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert result.stderr == ""
    assert result.stdout == ""
    assert result.returncode == 0
    assert (tmp_path / "out/review.csv").exists()
    assert read_volume(tmp_path / "labels.nii.gz").array.shape == (24, 32, 40)
