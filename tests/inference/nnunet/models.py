"""Writes untrained models in nnU-Net's format, and predicts with them by the textbook method."""

import itertools
import json

import numpy as np
import safetensors.torch
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet
from scipy import ndimage
from skimage.transform import resize

from autoseg.core.geometry import Volume
from tests.support import make_geometry

PATCH_SIZE, SPACING = (8, 12, 12), (2.0, 1.3, 1.3)
LABELS = {"background": 0, "a": 1, "b": 2}


def make_configuration(dims=3, network_class=PlainConvUNet, **changes):
    counts_key = "n_conv_per_stage" if network_class is PlainConvUNet else "n_blocks_per_stage"
    resampling = {}
    for name, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        resampling[f"resampling_fn_{name}"] = "resample_data_or_seg_to_shape"
        resampling[f"resampling_fn_{name}_kwargs"] = {"order": order, "order_z": 0, "force_separate_z": None}
    return {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": PATCH_SIZE[-dims:],
        "spacing": SPACING[-dims:],
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [True],
        **resampling,
        "architecture": {
            "network_class_name": f"{network_class.__module__}.{network_class.__name__}",
            "arch_kwargs": {
                "n_stages": 2,
                "features_per_stage": [4, 8],
                "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
                "kernel_sizes": [[3] * dims] * 2,
                "strides": [[1] * dims, [2] * dims],
                counts_key: [2, 2],
                "n_conv_per_stage_decoder": [1],
                "conv_bias": True,
                "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
                "norm_op_kwargs": {"eps": 1e-5, "affine": True},
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
        },
    } | changes


def build_network(configuration, channel_count=1, output_count=3, seed=0):
    architecture, dims = configuration["architecture"], len(configuration["patch_size"])
    network_class = PlainConvUNet if "Plain" in architecture["network_class_name"] else ResidualEncoderUNet
    layers = {
        "conv_op": getattr(torch.nn, f"Conv{dims}d"),
        "norm_op": getattr(torch.nn, f"InstanceNorm{dims}d"),
        "nonlin": torch.nn.LeakyReLU,
    }
    torch.manual_seed(seed)
    network = network_class(channel_count, num_classes=output_count, **architecture["arch_kwargs"] | layers)
    head = network.eval().requires_grad_(False).decoder.seg_layers[-1]
    head.weight.sub_(head.weight.mean(1, keepdim=True)).mul_(20)  # every class wins somewhere, by a clear margin
    return network


def write_model(parent, name="3d_fullres", configurations=None, networks=None, dataset=None, suffix=".pth", **plans):
    """Return the model directory. `networks` has one entry per fold."""
    configurations = configurations or {name: make_configuration()}
    directory = parent / f"nnUNetTrainer__nnUNetPlans__{name}"
    for fold, network in enumerate(networks or [build_network(configurations[name])]):
        path, weights = directory / f"fold_{fold}/checkpoint_final{suffix}", network.state_dict()
        path.parent.mkdir(parents=True)
        if suffix == ".pth":
            header = {"init_args": {"configuration": name}, "inference_allowed_mirroring_axes": (0, 1)}
            torch.save({"network_weights": weights, "_best_ema": np.float32(0.5), **header}, path)
        else:
            header = {"configuration": json.dumps(name), "inference_allowed_mirroring_axes": "[0, 1]"}
            safetensors.torch.save_file(
                {key: value.detach() for key, value in network.named_parameters()}, path, header
            )
    intensities = {"mean": 90, "std": 30, "percentile_00_5": 40, "percentile_99_5": 160}
    defaults = {
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "original_median_spacing_after_transp": SPACING,
        "foreground_intensity_properties_per_channel": {"0": intensities},
    }
    (directory / "plans.json").write_text(json.dumps(defaults | plans | {"configurations": configurations}))
    (directory / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "CT"}, "labels": LABELS} | (dataset or {}))
    )
    return directory


def make_volume(shape=(9, 24, 15), spacing=(2.3, 1.0, 1.1)):
    """Smooth noise with a border of zeros, a notch of zeros that is open to it, and an enclosed zero."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 1.5)
    array = np.pad(np.rint(100 + 30 * noise / noise.std()), ((1, 0), (2, 1), (0, 3))).astype(np.float32)
    array[:, :7, :4] = array[4, 12, 8] = 0
    return Volume(array, make_geometry(array.shape, spacing))


def resize_like_nnunet(array, shape, order, is_anisotropic):
    options = {"mode": "edge", "anti_aliasing": False}
    if is_anisotropic:
        array, order = np.stack([resize(plane, shape[1:], order, **options) for plane in array]), 0
    return resize(array, shape, order, **options)


def compute_reference_logits(volume, networks, dims=3, mirror_axes=()):
    """Return dense logits for `make_volume()` and `make_configuration(dims)`. Outside the crop, they are NaN."""
    bbox = ndimage.find_objects((volume.array != 0).astype(int))[0]
    image, native_spacing = volume.array[bbox].copy(), volume.geometry.spacing
    mask = ndimage.binary_fill_holes(image != 0)
    image[mask] = (image[mask] - image[mask].mean()) / image[mask].std()
    spacing, patch_size = (
        (SPACING, PATCH_SIZE) if dims == 3 else ((native_spacing[0], *SPACING[1:]), (1, *PATCH_SIZE[1:]))
    )
    shape = np.rint(native_spacing / spacing * image.shape).astype(int)
    is_anisotropic = native_spacing[0] > 3 * native_spacing.min()
    padding = [(size // 2, size - size // 2) for size in np.maximum(patch_size - shape, 0)]
    padded = torch.from_numpy(np.pad(resize_like_nnunet(image, shape, 3, is_anisotropic), padding))
    impulse = np.zeros(patch_size)
    impulse[*(size // 2 for size in patch_size)] = 1
    weights = ndimage.gaussian_filter(impulse, np.divide(patch_size, 8), mode="constant")
    starts = [
        np.linspace(0, size - length, int(np.ceil((size - length) / max(length / 2, 1))) + 1).round().astype(int)
        for size, length in zip(padded.shape, patch_size, strict=True)
    ]
    flips = [axes for count in range(3) for axes in itertools.combinations([axis + 2 for axis in mirror_axes], count)]
    total, weight_sum = np.zeros((networks[0].decoder.num_classes, *padded.shape)), np.zeros(padded.shape)
    for corner, network, axes in itertools.product(itertools.product(*starts), networks, flips):
        window = tuple(slice(start, start + length) for start, length in zip(corner, patch_size, strict=True))
        logits = network(padded[window].reshape(1, 1, *patch_size[-dims:]).flip(axes)).flip(axes)
        total[:, *window] += logits.reshape(-1, *patch_size).numpy() * weights
        weight_sum[window] += weights
    unpadded = (total / weight_sum)[:, *(slice(low, low + size) for (low, _), size in zip(padding, shape, strict=True))]
    result = np.full((len(total), *volume.array.shape), np.nan)
    result[:, *bbox] = [resize_like_nnunet(channel, image.shape, 1, is_anisotropic) for channel in unpadded]
    return result
