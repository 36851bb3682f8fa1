"""Expresses nnU-Net's plans, dataset.json and checkpoints as autoseg's model configuration and models."""

import math
from dataclasses import replace
from typing import Any

from autoseg.core.dataset import Channel, Structure
from autoseg.core.errors import InputError, check_voxel_count
from autoseg.core.names import parse_modalities
from autoseg.inference.model import Model
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.nnunet.checkpoints import Checkpoint, read_checkpoint
from autoseg.inference.nnunet.plans import NnunetConfiguration, NnunetPlans, ResamplingArguments
from autoseg.inference.nnunet.source import DATASET_FILE, PLANS_FILE, NnunetSource
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.io.datasets.metadata import parse_dataset_metadata
from autoseg.schemas.plan import ModelConfig

_MAX_TILE_VOXELS = 2**22
# nnU-Net gives a 2D image a slice spacing of 999 times its pixel spacing.
_MIN_2D_SPACING_RATIO = 900


def load_nnunet_models(source: NnunetSource) -> list[Model]:
    """Return one model per fold. Those of a cascade's first stage come first."""
    models = load_nnunet_models(source.previous_stage) if source.previous_stage else []
    channels, structures = _read_dataset(source)
    for member in source.checkpoints:
        checkpoint = read_checkpoint(source, member)
        config = _convert_config(source, checkpoint, channels, structures)
        if config.inference.is_cascade_stage != bool(source.previous_stage):
            raise InputError(
                f"{source.path} holds the configuration {checkpoint.configuration}. For a cascade, restore the names "
                "TRAINER__PLANS__CONFIGURATION of both directories, by which the first stage is found."
            )
        record = ModelRecord(config=config, training_statistics=TrainingStatistics(channels={}))
        models.append(Model.from_tensors(record, checkpoint.network_weights, source.archive.path / member))
    if any(model.record.config.structures != models[0].record.config.structures for model in models):
        raise InputError(f"{source.path} and its first stage differ in their labels. Use two stages of one dataset.")
    return models


def set_orientation(model: Model, orientation: str, source: object) -> Model:
    """Return `model` with the orientation of its training images, which must not contradict a recorded one."""
    config = model.record.config
    resize = config.grid.resize
    if resize is None or resize.has_2d_images:
        raise InputError(f"--orientation is only for nnU-Net models of 3D images, and {source} is not one. Omit it.")
    if resize.orientation not in (None, orientation):
        raise InputError(
            f"{source} records the orientation {resize.orientation}, not {orientation}. Omit --orientation."
        )
    grid = config.grid.replace(resize=resize.replace(orientation=orientation))
    return replace(model, record=model.record.replace(config=config.replace(grid=grid)))


def _read_dataset(source: NnunetSource) -> tuple[tuple[Channel, ...], tuple[Structure, ...]]:
    content, path = source.read_json(source.directory / DATASET_FILE), source.path / DATASET_FILE
    if isinstance(content, dict):
        keys = ("channel_names", "modality", "labels", "regions_class_order")
        content = {key: content[key] for key in keys if content.get(key) is not None}
    metadata = parse_dataset_metadata(content, path)
    structures = metadata.structures
    if not structures[0].region:
        if [structure.value for structure in structures] != list(range(1, len(structures) + 1)):
            raise InputError(f"{path} must have consecutive label values, as nnU-Net requires. Restore the file.")
        return metadata.channels, structures
    # The network has one sigmoid per region, in the order of the file's keys.
    regions = {structure.name: structure for structure in structures}
    pairs = zip(filter(regions.__contains__, content["labels"]), content["regions_class_order"], strict=True)
    return metadata.channels, tuple(
        regions[name].replace(value=value, group=group) for group, (name, value) in enumerate(pairs)
    )


def _convert_config(
    source: NnunetSource, checkpoint: Checkpoint, channels: tuple[Channel, ...], structures: tuple[Structure, ...]
) -> ModelConfig:
    plans, configuration = source.plans, source.get_configuration(checkpoint.configuration)
    description = f"The configuration {checkpoint.configuration} in {source.path / PLANS_FILE}"
    channel_counts = {len(configuration.normalization_schemes), len(configuration.use_mask_for_norm), len(channels)}
    if len(channel_counts) > 1 or plans.foreground_intensity_properties_per_channel.keys() != set(range(len(channels))):
        raise InputError(
            f"{description} is not for the {len(channels)} channel(s) of {DATASET_FILE}. Restore both files."
        )
    patch_size, is_2d = _to_3d(configuration.patch_size), len(configuration.patch_size) == 2
    check_voxel_count(patch_size, f"A patch of {source.path / PLANS_FILE}")
    mirror_axes = [axis + is_2d for axis in checkpoint.inference_allowed_mirroring_axes or ()]
    content = {
        "channels": [_convert_channel(plans, configuration, *pair) for pair in enumerate(channels)],
        "structures": structures,
        "grid": {
            "axes": plans.transpose_forward,
            "spacing": _to_3d(configuration.spacing),
            "keep_slice_spacing": is_2d,
            "resize": _convert_resizing(plans, configuration),
        },
        "network": _convert_network(configuration),
        "training": {
            "patch_size": patch_size,
            "batch_size": 1,
            "foreground_probability": 0,
            "stages": [{"steps": 0, "augmentation": {"mirror_axes": mirror_axes}}],
        },
        "inference": {
            "max_tile_voxels": max(_MAX_TILE_VOXELS, math.prod(patch_size)),
            "window_overlap": [size // 2 for size in patch_size],
            "window_grid": "nnunet",
            "is_cascade_stage": configuration.previous_stage is not None,
        },
    }
    return ModelConfig.from_dict(content, description)


def _convert_channel(
    plans: NnunetPlans, configuration: NnunetConfiguration, index: int, channel: Channel
) -> dict[str, Any]:
    scheme, properties = (
        configuration.normalization_schemes[index],
        plans.foreground_intensity_properties_per_channel[index],
    )
    normalizations = {
        "CTNormalization": {
            "center": properties.mean,
            "scale": max(properties.std, 1e-8),
            "clip_range": (properties.percentile_00_5, properties.percentile_99_5),
        },
        "ZScoreNormalization": {"include_background": True, "nonzero_mask": configuration.use_mask_for_norm[index]},
        "NoNormalization": {"center": 0, "scale": 1},
        "RescaleTo01Normalization": {"min_max": True},
        "RGBTo01Normalization": {"center": 0, "scale": 255},
    }
    modalities = [modality.lower() for modality in parse_modalities(channel.name)]
    modality = modalities[0] if modalities in (["ct"], ["pet"]) else "other"
    return {"name": channel.name, "modality": modality, "normalization": normalizations[scheme]}


def _convert_resizing(plans: NnunetPlans, configuration: NnunetConfiguration) -> dict[str, Any]:
    slice_spacing, *pixel_spacing = plans.original_median_spacing_after_transp
    has_2d_images = slice_spacing > _MIN_2D_SPACING_RATIO * max(pixel_spacing)
    return {
        "orientation": "RAS" if plans.image_reader_writer.endswith("WithReorient") and not has_2d_images else None,
        "has_2d_images": has_2d_images,
        "images": _convert_interpolation(configuration.resampling_fn_data, configuration.resampling_fn_data_kwargs),
        "labels": _convert_interpolation(configuration.resampling_fn_seg, configuration.resampling_fn_seg_kwargs),
        "logits": _convert_interpolation(
            configuration.resampling_fn_probabilities, configuration.resampling_fn_probabilities_kwargs
        ),
    }


def _convert_interpolation(function_name: str, arguments: ResamplingArguments) -> dict[str, Any]:
    force_separate_z, order, coarse_axis_order = arguments.force_separate_z, arguments.order, arguments.order_z
    if function_name == "resample_torch_fornnunet":
        order, coarse_axis_order = 1, 0
        if "force_separate_z" not in arguments.model_fields_set:
            force_separate_z = None
    thresholds = {None: arguments.separate_z_anisotropy_threshold, True: 0, False: None}
    return {
        "order": order,
        "coarse_axis_order": coarse_axis_order,
        "anisotropy_threshold": thresholds[force_separate_z],
    }


def _convert_network(configuration: NnunetConfiguration) -> dict[str, Any]:
    arguments = configuration.architecture.arch_kwargs
    normalization, norm_arguments = arguments.norm_op[:-2], arguments.norm_op_kwargs
    stages = zip(
        arguments.features_per_stage, arguments.strides, arguments.kernel_sizes, arguments.n_conv_per_stage, strict=True
    )
    return {
        "spatial_dims": len(configuration.patch_size),
        "levels": [
            {
                "feature_count": feature_count,
                "stride": _to_3d(stride),
                "kernel_size": _to_3d(kernel_size),
                "block_count": block_count - 1,
            }
            for feature_count, stride, kernel_size, block_count in stages
        ],
        "dynamic_unet": {
            "class_name": configuration.architecture.network_class_name,
            "decoder_convolution_counts": arguments.n_conv_per_stage_decoder,
            "convolution_bias": arguments.conv_bias,
            "normalization": normalization,
            "normalization_epsilon": norm_arguments.eps,
            "normalization_affine": normalization == "BatchNorm"
            if norm_arguments.affine is None
            else norm_arguments.affine,
            "negative_slope": arguments.nonlin_kwargs.negative_slope if arguments.nonlin == "LeakyReLU" else 0,
        },
    }


def _to_3d(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return (1, *values) if len(values) == 2 else values
