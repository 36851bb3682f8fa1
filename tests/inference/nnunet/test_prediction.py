import json
import zipfile

import numpy as np
import pytest
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from scipy import ndimage, special

import autoseg
from autoseg import InputError
from autoseg.core.geometry import Volume
from autoseg.inference.model_resolution import resolve_models
from autoseg.inference.sliding_window import forward
from autoseg.io.images import write_image
from autoseg.networks.dynamic_unet import DynamicUNet
from autoseg.preprocessing.preprocessor import preprocess_case
from tests.inference.nnunet.models import (
    build_network,
    compute_reference_logits,
    make_configuration,
    make_volume,
    write_model,
)
from tests.io.dicom.builders import SyntheticSeries, rasterize_rtstruct
from tests.support import make_geometry, reorder_volume


def predict_volume(model, volume=None, **options):
    return autoseg.Predictor(model, device="cpu", **options).predict_volumes({"CT": volume or make_volume()}, {})


def write_cascade(parent):
    configuration = make_configuration()
    configurations = {
        "3d_fullres": configuration,
        "3d_lowres": {"inherits_from": "3d_fullres", "spacing": [3, 2, 2]},
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
    }
    write_model(parent, "3d_lowres", configurations, [build_network(configuration)])
    return write_model(parent, "3d_cascade_fullres", configurations, [build_network(configuration, channel_count=3)])


def write_postprocessing(directory, *steps):
    path = directory / "crossval_results_folds_0_1_2_3_4/postprocessing.json"
    path.parent.mkdir()
    content = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"] * len(steps),
        "postprocessing_kwargs": [{"labels_or_regions": labels} for labels in steps],
    }
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("dims", "network_class", "suffix", "shape", "spacing"),
    [
        (3, PlainConvUNet, ".pth", (12, 24, 15), (2.3, 1.0, 1.1)),
        (3, ResidualEncoderUNet, ".safetensors", (7, 24, 15), (4.7, 1.0, 0.95)),
        (2, PlainConvUNet, ".pth", (6, 24, 15), (5.0, 1.1, 0.8)),
    ],
    ids=["3d", "anisotropic and padded", "2d"],
)
def test_mirrored_fold_ensemble_matches_dense_reference(tmp_path, dims, network_class, suffix, shape, spacing):
    configuration, volume = make_configuration(dims, network_class), make_volume(shape, spacing)
    networks = [build_network(configuration, seed=seed) for seed in range(2)]
    result = predict_volume(
        write_model(tmp_path, "x", {"x": configuration}, networks, suffix=suffix), volume, mirror=True
    )
    logits = compute_reference_logits(volume, networks, dims, (0, 1))
    expected = np.nan_to_num(logits).argmax(0)
    assert np.bincount(expected.ravel()).min() > 20
    assert np.count_nonzero(result.labels().array != expected) <= 2
    probability = np.nan_to_num(special.softmax(logits, axis=0)[2])
    np.testing.assert_allclose(result.probabilities("b").array, probability, atol=0.011)


def test_regions_are_sigmoids_written_in_class_order(tmp_path):
    network = build_network(make_configuration(), output_count=2)
    dataset = {"labels": {"background": 0, "whole": [1, 2], "core": 2}, "regions_class_order": [1, 2]}
    labels = predict_volume(write_model(tmp_path, networks=[network], dataset=dataset)).labels().array
    whole, core = compute_reference_logits(make_volume(), [network]) > 0
    assert np.count_nonzero(labels != np.where(core, 2, whole)) <= 2


@pytest.mark.parametrize(
    ("scheme", "normalize"),
    [
        ("CTNormalization", lambda values: (values.clip(40, 160) - 90) / 30),
        ("ZScoreNormalization", lambda values: (values - values.mean()) / values.std()),
        ("NoNormalization", lambda values: values),
        ("RescaleTo01Normalization", lambda values: (values - values.min()) / np.ptp(values)),
        ("RGBTo01Normalization", lambda values: values / 255),
    ],
)
def test_normalization_follows_transposing_and_cropping(tmp_path, scheme, normalize):
    configuration = make_configuration(normalization_schemes=[scheme], use_mask_for_norm=[False], spacing=[1.1, 2.3, 1])
    directory = write_model(tmp_path, "x", {"x": configuration}, transpose_forward=[2, 0, 1])
    config, volume = resolve_models(directory, tmp_path).load_models()[0].record.config, make_volume()
    expected = normalize(volume.array[1:, 2:-1, :-3].transpose(2, 0, 1))
    np.testing.assert_allclose(preprocess_case({"CT": volume}, config, {}).images[0], expected, atol=1e-5)


def test_plans_before_version_2_3_1_give_same_labels(tmp_path):
    configuration = make_configuration(
        UNet_class_name="PlainConvUNet",
        UNet_base_num_features=4,
        unet_max_num_features=320,
        n_conv_per_stage_encoder=[2, 2],
        n_conv_per_stage_decoder=[1],
        conv_kernel_sizes=[[3, 3, 3]] * 2,
        pool_op_kernel_sizes=[[1, 1, 1], [2, 2, 2]],
    )
    networks = [build_network(configuration)]
    del configuration["architecture"]
    old_labels = predict_volume(write_model(tmp_path, "old", {"old": configuration}, networks)).labels().array
    np.testing.assert_array_equal(old_labels, predict_volume(write_model(tmp_path)).labels().array)


def test_stored_postprocessing_keeps_largest_component_of_union_then_of_label(tmp_path):
    directory = write_model(tmp_path)
    unfiltered = predict_volume(directory).labels().array
    expected = unfiltered.copy()
    for values in ([1, 2], [2]):
        components, _ = ndimage.label(np.isin(expected, values), np.ones((3, 3, 3)))
        expected[(components > 0) & (components != np.bincount(components.ravel())[1:].argmax() + 1)] = 0
    write_postprocessing(directory, [1, 2], 2)
    assert (expected != unfiltered).any()
    np.testing.assert_array_equal(predict_volume(directory).labels().array, expected)


@pytest.mark.parametrize(("reader", "orientation"), [("NibabelIOWithReorient", None), ("SimpleITKIO", "ras")])
def test_known_orientation_gives_same_labels_in_any_storage_order(tmp_path, reader, orientation):
    ras_volume = reorder_volume(make_volume(), [0, 1, 2], [False, True, True])
    expected = predict_volume(write_model(tmp_path / "stored order"), ras_volume).labels().to_anatomical().array
    directory = write_model(tmp_path, image_reader_writer=reader)
    for axes, flips in (([0, 1, 2], [False] * 3), ([2, 0, 1], [True, False, True])):
        labels = predict_volume(directory, reorder_volume(ras_volume, axes, flips), orientation=orientation).labels()
        np.testing.assert_array_equal(labels.to_anatomical().array, expected)


def test_cascade_receives_one_hot_labels_of_first_stage(tmp_path):
    (model,) = resolve_models(write_cascade(tmp_path), tmp_path).load_models()
    volume = make_volume(spacing=(2.0, 1.3, 1.3))
    first_stage = predict_volume(tmp_path / "nnUNetTrainer__nnUNetPlans__3d_lowres", volume)
    images = preprocess_case({"CT": volume}, model.record.config, {}, previous_stage=first_stage.segmentation).images
    labels = first_stage.labels().array[1:, 2:-1, :-3]
    assert len(model.previous_stage) == 1
    np.testing.assert_array_equal(images[1:], [labels == 1, labels == 2])


def test_zips_of_nnunet_and_of_export_give_same_labels_as_directory(tmp_path):
    directory = write_cascade(tmp_path / "results" / "Dataset001")
    write_postprocessing(directory, 1)
    with zipfile.ZipFile(tmp_path / "nnunet.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (tmp_path / "results").rglob("*.*"):
            archive.write(path, path.relative_to(tmp_path / "results"))
    autoseg.export(tmp_path / "nnunet.zip", tmp_path / "model.zip", orientation="LPS")
    assert not autoseg.export(directory, tmp_path / "model.zip", orientation="LPS").is_new
    expected = predict_volume(directory).labels().array
    for model in (tmp_path / "nnunet.zip", tmp_path / "nnunet.zip" / directory.name, directory.parent):
        np.testing.assert_array_equal(predict_volume(model).labels().array, expected)
    flipped_volume = reorder_volume(make_volume(), [0, 1, 2], [False, False, True])
    np.testing.assert_array_equal(
        predict_volume(tmp_path / "model.zip", flipped_volume).labels().array[..., ::-1], expected
    )


def test_batch_is_up_to_date_until_orientation_changes(tmp_path):
    directory = write_model(tmp_path)
    write_image(tmp_path / "in" / "case_0000.nii.gz", make_volume())
    result = autoseg.predict(tmp_path / "in", tmp_path / "out", directory)
    assert result.written == ["case"]
    assert "stored voxel order" in (tmp_path / "out" / "review.csv").read_text()
    assert autoseg.predict(tmp_path / "in", tmp_path / "out", directory).up_to_date == ["case"]
    assert autoseg.predict(tmp_path / "in", tmp_path / "out", directory, orientation="RAS", overwrite=True).written == [
        "case"
    ]
    assert "stored voxel order" not in (tmp_path / "out" / "review.csv").read_text()


def test_dicom_input_requires_orientation(tmp_path):
    directory, volume = write_model(tmp_path), make_volume()
    series = SyntheticSeries("CT", spacing=(1.0, 1.1), size=volume.array.shape[1:], heights=tuple(2.3 * np.arange(10)))
    series.pixels = volume.array.astype(np.int16)
    ct = series.write(tmp_path / "in", RescaleSlope=1, RescaleIntercept=0)
    with pytest.raises(InputError, match="requires --orientation"):
        autoseg.predict(tmp_path / "in", tmp_path / "out", directory, format="rtstruct")
    autoseg.export(directory, tmp_path / "model.zip", orientation="LPS")
    autoseg.predict(tmp_path / "in", tmp_path / "out", tmp_path / "model.zip", format="rtstruct")
    masks = rasterize_rtstruct(next((tmp_path / "out").glob("*.dcm")), ct)
    np.testing.assert_array_equal(masks["a"], predict_volume(directory).labels().array == 1)


def test_constant_windows_share_one_forward_pass(tmp_path, monkeypatch):
    configuration = make_configuration(normalization_schemes=["CTNormalization"])
    directory, batch_sizes = write_model(tmp_path, "x", {"x": configuration}), []
    tissue = make_volume().array[1:, 7:-1, :-3]
    air = np.random.default_rng(0).normal(-1000, 20, (40, *tissue.shape[1:]))
    volume = Volume(np.concatenate([tissue, air], dtype=np.float32), make_geometry((49, 19, 15), (2.0, 1.0, 1.1)))
    compute_logits = DynamicUNet.forward
    monkeypatch.setattr(
        DynamicUNet, "forward", lambda self, batch: batch_sizes.append(len(batch)) or compute_logits(self, batch)
    )
    labels, shared_count = predict_volume(directory, volume).labels().array, sum(batch_sizes)
    monkeypatch.setattr(forward, "_MAX_CONSTANT_RANGE", -1)
    np.testing.assert_array_equal(labels, predict_volume(directory, volume).labels().array)
    assert 2 * shared_count < sum(batch_sizes) - shared_count


def test_only_large_workloads_run_in_mixed_precision(tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "select_autocast_dtype", lambda device: torch.bfloat16)
    directory = write_model(tmp_path)
    expected = special.softmax(compute_reference_logits(make_volume(), [build_network(make_configuration())]), axis=0)[
        1
    ]
    errors = [np.nanmax(np.abs(predict_volume(directory).probabilities("a").array - expected))]
    monkeypatch.setattr(forward, "MIN_BFLOAT16_FLOP", 0)
    errors.append(np.nanmax(np.abs(predict_volume(directory).probabilities("a").array - expected)))
    assert errors[0] < 0.011
    assert 0.011 < errors[1] < 0.2
