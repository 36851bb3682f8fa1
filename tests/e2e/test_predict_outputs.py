"""Structure selection, several models, local names, and the formats that store them."""

import json
from datetime import date

import numpy as np
import pydicom
import pytest
import slicerio
import torch
from matplotlib.text import Text
from typer.testing import CliRunner

import autoseg
from autoseg import InputError
from autoseg.cli.app import app
from autoseg.inference.model import Model
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.io.images import read_volume
from autoseg.networks.unet import UNet
from autoseg.schemas.review import Review, StructureReview
from tests.e2e.dicom_phantoms import write_patient
from tests.io.dicom.builders import rasterize_rtstruct
from tests.support import make_model_config

NAMES = {"left kidney": {"name": "Niere li", "color": "#ff8000"}, "Lesion": "GTVp", "Heart": "Herz"}


@pytest.fixture(scope="module")
def input_path(phantom_dataset):
    return phantom_dataset / "imagesTs/phantom_010_0000.nii.gz"


@pytest.fixture(scope="module")
def full_result(trained_task, input_path):
    return autoseg.Predictor(trained_task).predict(input_path)


@pytest.fixture(scope="module")
def other_model(trained_task, tmp_path_factory):
    """The same network with other names for its channels, and with Kidney_L renamed to Spleen."""
    model = Model.load(trained_task / "3d/fold0/model.safetensors")
    text = model.record.model_dump_json().replace("Kidney_L", "Spleen").replace('"CT"', '"planning CT"')
    path = tmp_path_factory.mktemp("model") / "other.safetensors"
    Model(model.record.model_validate_json(text), model.network).save(path)
    return path


def test_structures_selects_masks_without_changing_them(trained_task, input_path, full_result, tmp_path):
    review_path = autoseg.predict(input_path, tmp_path, trained_task, structures=["lesion", "Lt Kidney"]).review
    labels = full_result.labels().array
    assert np.array_equal(read_volume(tmp_path / "phantom_010.nii.gz").array, labels * (labels != 2))
    assert "Kidney_R" not in review_path.read_text()
    with pytest.raises(InputError, match="structures"):
        autoseg.predict(input_path, tmp_path, trained_task)
    with pytest.raises(InputError, match="Choose from: Kidney_L, Kidney_R, Lesion"):
        autoseg.Predictor(trained_task, structures=["Liver"])


def test_two_models_give_one_slicer_file_with_layers(trained_task, other_model, input_path, full_result, tmp_path):
    (tmp_path / "names.json").write_text(json.dumps(NAMES))
    arguments = ["predict", "-i", input_path, "-o", tmp_path / "out", "-m", trained_task, "-m", other_model]
    arguments += ["--format", "seg.nrrd", "--names", tmp_path / "names.json"]
    arguments += ["--structures", "Kidney_L,Spleen,other:Lesion"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    segmentation = slicerio.read_segmentation(str(tmp_path / "out/phantom_010.seg.nrrd"))
    segments = {segment["name"]: segment for segment in segmentation["segments"]}
    assert list(segments) == ["Niere li", "Spleen", "GTVp"]
    assert segments["Niere li"]["color"] == pytest.approx([1, 128 / 255, 0], abs=1e-5)
    for name, structure_name in (("Niere li", "Kidney_L"), ("Spleen", "Kidney_L"), ("GTVp", "Lesion")):
        mask = segmentation["voxels"][segments[name]["layer"]] == segments[name]["labelValue"]
        assert np.array_equal(mask.T, full_result.mask(structure_name).array)


def test_model_of_another_channel_is_resampled_to_reference_grid(trained_task, input_path, full_result, tmp_path):
    channels = [{"name": "SUV", "modality": "pet", "normalization": {"center": 0, "scale": 1}}]
    config = make_model_config(channels=channels, grid={"spacing": [5, 5, 5]})
    network = UNet.from_config(config)
    for name, parameter in network.named_parameters():
        parameter.data = torch.tensor([0.0, 9.0]) if parameter.shape == (2,) and "bias" in name else 0 * parameter.data
    record = ModelRecord(config=config, training_statistics=TrainingStatistics(channels={}))
    Model(record, network).save(tmp_path / "constant.safetensors")
    result = autoseg.Predictor([trained_task, tmp_path / "constant.safetensors"]).predict(input_path)
    assert result.mask("a").geometry.is_same_grid(full_result.labels().geometry)
    assert result.mask("a").array.mean() > 0.95
    assert np.median(result.probabilities("a").array) > 0.99
    assert np.array_equal(result.mask("Lesion").array, full_result.mask("Lesion").array)
    assert len(result.save(tmp_path / "masks.nii.gz")) == 4


def test_structure_of_two_models_must_be_qualified(trained_task, other_model):
    with pytest.raises(InputError, match="Several models predict Kidney_R, Lesion"):
        autoseg.Predictor([trained_task, other_model])


def test_dicom_directory_is_saved_with_local_names_and_model_identity(trained_task, other_model, tmp_path):
    ct, _ = write_patient(tmp_path / "in", "A", 60)
    structures = ["Kidney_L", "Spleen"]
    predictor = autoseg.Predictor([trained_task, other_model], structures=structures, names=NAMES)
    result = predictor.predict(tmp_path / "in")
    result.save(tmp_path / "rs.dcm")
    result.save(tmp_path / "seg.dcm", format="seg")
    masks = rasterize_rtstruct(tmp_path / "rs.dcm", ct)
    assert list(masks) == ["Niere li", "Spleen"]
    assert np.array_equal(masks["Niere li"], result.mask("Kidney_L").array)
    assert pydicom.dcmread(tmp_path / "rs.dcm").ROIContourSequence[0].ROIDisplayColor == [255, 128, 0]
    for name in ("rs.dcm", "seg.dcm"):
        text = str(pydicom.dcmread(tmp_path / name).ContributingEquipmentSequence[0].to_json_dict())
        assert "Task07_Phantoms + other" in text
        assert "1 + unknown" in text
        assert " + ".join(identity.hash for identity in predictor.identities) in text
        assert str(date.today().year) in text


def test_dicom_output_of_file_input_is_rejected(full_result, tmp_path):
    with pytest.raises(InputError, match="requires DICOM input"):
        full_result.save(tmp_path / "x.dcm")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"Lesion": {"colour": "#ff0000"}}, "colour"),
        ({"Lesion": {"color": "red"}}, "#rrggbb"),
        ({"Lesion": {"color": [1.0, 0.5, 0]}}, "integer"),
        ({"Lesion": "kidney_l"}, "Two structures"),
        ({"Lesion": "A", "LESION": "B"}, "second entry"),
        ({"Lesion": "x" * 65}, "cannot encode"),
    ],
)
def test_invalid_names_are_rejected(trained_task, names, message):
    with pytest.raises(InputError, match=message):
        autoseg.Predictor(trained_task, names=names)


def test_show_returns_figure_that_a_notebook_can_display(full_result):
    figure = full_result.show()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "Lesion" in {text.get_text() for text in figure.findobj(Text)}


def test_review_displays_as_table_with_escaped_text():
    review = Review(structures={"<b>": StructureReview(volume_ml=1.5, flags=["small"])}, flags=["<i>"])
    assert "<td>&lt;b&gt;</td><td>1.50</td>" in review._repr_html_()
    assert "The scan is &lt;i&gt;" in review._repr_html_()
