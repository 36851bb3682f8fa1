"""The fine-tuning planner: the source model's network and preprocessing, with training planned for the new dataset."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from autoseg.core.dataset import Structure
from autoseg.core.errors import InputError, raise_input_errors
from autoseg.core.geometry import AXIS_NAMES
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.quality.input_checks import ChannelStatistics
from autoseg.planning.context import MIN_STEPS, CandidateConfig, PlanningContext, StepTimer
from autoseg.planning.finetuning.weights import match_channels, match_structures, plan_head_rows
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.planner import build_context
from autoseg.planning.rationale import CHANNEL_KEY, describe_batch_size
from autoseg.planning.rules.geometry import SPACING_TOLERANCE, DatasetGeometry
from autoseg.planning.rules.sizing import CAPACITY_TIERS, build_configuration
from autoseg.planning.splits import Folds
from autoseg.schemas.plan import Configuration, ModelConfig, Plan
from autoseg.schemas.preprocessing import ChannelConfig, GridConfig
from autoseg.schemas.task import PlanningOptions
from autoseg.schemas.training import OptimizerConfig

# With lower learning rates, a short run does not learn a new structure; see docs/how-to/fine-tune.md.
FINETUNING_OPTIMIZER = OptimizerConfig(muon_learning_rate=0.01, adam_learning_rate=0.005)
# Without an explicit budget, training ends after this many epochs, clipped to this range of steps.
_DEFAULT_EPOCH_COUNT = 300
_DEFAULT_STEP_RANGE = (2000, 50_000)
# Soft tissue varies by less between scanners, so a larger difference indicates another rescale intercept.
_MAX_SOFT_TISSUE_DIFFERENCE_HU = 300


def make_finetuning_plan(
    fingerprint: Fingerprint,
    folds: Folds,
    folds_rationale: str,
    options: PlanningOptions,
    source: ModelRecord,
    step_timer: StepTimer | None = None,
) -> Plan:
    context, data_rationale = build_context(
        fingerprint, len(folds), options.profile, options.budget_seconds, options.world_size, step_timer
    )
    channels, channel_rationale = inherit_channels(context, fingerprint, source)
    geometry = reorder_geometry(context.geometry, source.config.grid)
    context = dataclasses.replace(context, channels=channels, geometry=geometry)
    _check_source_spacing(context, source.config, "Plan without --from, or use a source model with a finer spacing.")
    candidate = _fit_to_resources(context, _inherit_configuration(context, source.config))
    training, name = candidate.model_config.training, f"{source.config.network.spatial_dims}d"
    if training.patch_size == source.config.training.patch_size:
        patch_size_reason = "as in the source model"
    else:
        patch_size_reason = "smaller than in the source model, to fit the budget and the memory"
    return Plan(
        channels=channels,
        structures=context.structures,
        configurations={name: candidate.model_config.to_configuration()},
        recommended=name,
        estimates={name: candidate.estimate},
        rationale={
            "data": {
                **data_rationale,
                **channel_rationale,
                "folds": folds_rationale,
                "recommended": f"{name} (as in the source model)",
            },
            name: {
                "network": "architecture, initial weights, spacing and inference settings of the source model",
                "structures": _describe_structure_matches(context.structures, source.config.structures),
                "patch size": f"{' x '.join(map(str, training.patch_size))} voxels ({patch_size_reason})",
                "batch size": describe_batch_size(training, context.world_size),
                "steps": f"{candidate.steps} (about {candidate.step_seconds:.2g} s each on {context.profile.name})",
            },
        },
        folds=folds,
    )


def adapt_configuration(context: PlanningContext, config: ModelConfig) -> Configuration:
    """Return `config` with the settings that depend on the structures planned for those of `context`."""
    context = dataclasses.replace(context, geometry=reorder_geometry(context.geometry, config.grid))
    _check_source_spacing(context, config, "Plan a new task with `autoseg plan --name`.")
    inherited = _inherit_configuration(context, config)
    augmentation, loss = inherited.training.stages[0].augmentation, inherited.training.stages[0].loss
    stages = [
        stage.replace(
            # A new structure can rule out a flip or a rotation, for example if it exists on one side only.
            augmentation=stage.augmentation.replace(
                mirror_axes=[axis for axis in stage.augmentation.mirror_axes if axis in augmentation.mirror_axes],
                rotation_degrees=np.minimum(
                    stage.augmentation.rotation_degrees, augmentation.rotation_degrees
                ).tolist(),
                truncation_probability=augmentation.truncation_probability,
            ),
            loss=stage.loss.replace(skip_dice_if_absent=loss.skip_dice_if_absent),
        )
        for stage in config.training.stages
    ]
    exponents = inherited.training.component_sampling_exponents
    return inherited.replace(training=config.training.replace(stages=stages, component_sampling_exponents=exponents))


def _describe_structure_matches(structures: Sequence[Structure], source_structures: Sequence[Structure]) -> str:
    matches = match_structures(structures, source_structures)
    names_by_status = {
        "transferred": [
            name if name == source_name else f"{name} from {source_name}" for name, source_name in matches.items()
        ],
        "new": [structure.name for structure in structures if structure.name not in matches],
        "dropped": [structure.name for structure in source_structures if structure.name not in matches.values()],
    }
    return "; ".join(f"{status}: {', '.join(names)}" for status, names in names_by_status.items() if names)


def inherit_channels(
    context: PlanningContext, fingerprint: Fingerprint, source: ModelRecord
) -> tuple[tuple[ChannelConfig, ...], dict[str, str]]:
    source_channels = {channel.name: channel for channel in source.config.channels}
    matches = match_channels(context.channels, source.config.channels)
    has_same_reference = matches.get(context.channels[0].name) == source.config.channels[0].name
    channels, rationale = [], {}
    for channel in context.channels:
        source_channel = source_channels[matches[channel.name]] if channel.name in matches else None
        if source_channel is None:
            text = "zero-initialized weights (not in the source model)"
        elif source_channel.normalization.center is not None and source_channel.modality != channel.modality:
            text = f"weights of the source channel {source_channel.name}, with new normalization (the modality differs)"
        else:
            text = f"weights and normalization of the source channel {source_channel.name}"
            normalization = source_channel.normalization
            source_statistics = source.training_statistics.channels.get(source_channel.name)
            if offset := _estimate_ct_offset(channel, fingerprint, source_statistics):
                center, clip_range = normalization.center, normalization.clip_range
                normalization = normalization.replace(
                    center=None if center is None else center + offset,
                    clip_range=clip_range and (clip_range[0] + offset, clip_range[1] + offset),
                )
                text += f", shifted by {offset:+g} (the difference in soft-tissue intensity)"
            registration = source_channel.registration if has_same_reference else None
            channel = channel.replace(normalization=normalization, registration=registration)
        channels.append(channel)
        rationale[CHANNEL_KEY.format(channel.name)] = text
    if dropped_names := [name for name in source_channels if name not in matches.values()]:
        rationale["dropped channels"] = f"{', '.join(dropped_names)} (in the source model, but not in this task)"
    return tuple(channels), rationale


def _estimate_ct_offset(
    channel: ChannelConfig, fingerprint: Fingerprint, source_statistics: ChannelStatistics | None
) -> int:
    """Return the intensity offset from the source model's CT, such as 1000 for images stored as HU + 1000, or 0."""
    if channel.modality != "ct" or source_statistics is None or source_statistics.soft_tissue_hu is None:
        return 0
    summaries = [image.to_summary() for image in fingerprint.get_channel_fingerprints(channel.name).values()]
    soft_tissue_hu = ChannelStatistics.from_summaries(summaries).soft_tissue_hu
    offset = 0 if soft_tissue_hu is None else round(soft_tissue_hu - source_statistics.soft_tissue_hu)
    return offset if abs(offset) > _MAX_SOFT_TISSUE_DIFFERENCE_HU else 0


def reorder_geometry(geometry: DatasetGeometry, grid: GridConfig) -> DatasetGeometry:
    order = [geometry.axes.index(axis) for axis in grid.axes]
    return DatasetGeometry(
        axes=list(grid.axes),
        slice_axis_first=grid.slice_axis_first,
        spacings=geometry.spacings[:, order],
        shapes=geometry.shapes[:, order],
        mean_thicknesses_mm=geometry.mean_thicknesses_mm[:, order],
        foreground_extent_mm=geometry.foreground_extent_mm[order],
    )


def _check_source_spacing(context: PlanningContext, source_config: ModelConfig, remedy: str) -> None:
    """Raise InputError if the images lack an axis of the source network, or its spacing cannot resolve a structure."""
    geometry, spacing = context.geometry, np.array(source_config.grid.spacing)
    spatial_dims = source_config.network.spatial_dims
    if geometry.shapes[:, -spatial_dims:].max(axis=0).min() == 1:
        raise InputError(
            f"Every case is a single slice along an axis that the source model's {spatial_dims}D network convolves. "
            "Plan without --from."
        )
    is_downsampled = spacing > SPACING_TOLERANCE * np.median(geometry.spacings, axis=0)
    is_downsampled[0] &= not source_config.grid.keep_slice_spacing
    raise_input_errors(
        [
            f"{structure.name} is {thickness[axis]:.2g} mm thick ({AXIS_NAMES[geometry.axes[axis]]}), so resampling to "
            f"the source model's spacing of {spacing[axis]:.2g} mm would erase it. {remedy}"
            for structure, thickness in zip(context.structures, geometry.mean_thicknesses_mm, strict=True)
            for axis in np.flatnonzero(is_downsampled & (thickness < spacing))[:1]
        ]
    )


def _inherit_configuration(context: PlanningContext, source_config: ModelConfig) -> Configuration:
    grid, network, source_training = source_config.grid, source_config.network, source_config.training
    statistics = context.augmentation_statistics
    if grid.slice_axis_first:
        statistics = dataclasses.replace(statistics, mirror_axes=[])
    training = build_configuration(
        context.geometry, np.array(grid.spacing), network.spatial_dims, CAPACITY_TIERS[0], statistics
    ).training
    training = training.replace(patch_size=source_training.patch_size, batch_size=source_training.batch_size)
    optimizer, source_optimizer = FINETUNING_OPTIMIZER, source_training.stages[0].optimizer
    if not source_optimizer.muon_learning_rate:
        # Weights trained with Adam alone have a small norm, and Muon's updates would overwrite them.
        optimizer = optimizer.replace(muon_learning_rate=None, adam_learning_rate=source_optimizer.adam_learning_rate)
    _, merged_output_indices = plan_head_rows(context.structures, source_config)
    return Configuration(
        grid=grid,
        network=network.replace(merged_output_indices=merged_output_indices),
        training=training.replace_stage(0, optimizer=optimizer),
        inference=source_config.inference,
    )


def _fit_to_resources(context: PlanningContext, configuration: Configuration) -> CandidateConfig:
    """Reduce the patch size until the configuration fits in memory and gets `MIN_STEPS` within the budget."""
    divisor = np.array(configuration.network.size_divisor)
    while True:
        # The source model's tile size is kept, because another would change the predicted probabilities.
        model_config = context.build_model_config(configuration).replace(inference=configuration.inference)
        candidate = context.build_candidate(model_config)
        steps, fits_in_memory = context.compute_steps_in_budget(candidate), context.fits_in_memory(candidate)
        if fits_in_memory and steps >= MIN_STEPS:
            break
        patch_size = np.array(configuration.training.patch_size)
        axis = (patch_size / divisor).argmax()
        if patch_size[axis] <= 2 * divisor[axis]:
            raise context.create_budget_error(candidate) if fits_in_memory else context.create_memory_error()
        patch_size[axis] -= divisor[axis]
        overlap = np.minimum(configuration.inference.window_overlap, patch_size // 2)
        configuration = configuration.replace(
            training=configuration.training.replace(patch_size=patch_size.tolist()),
            inference=configuration.inference.replace(window_overlap=overlap.tolist()),
        )
    candidate = context.calibrate_candidate(candidate)
    steps = max(context.compute_steps_in_budget(candidate), MIN_STEPS)
    if not context.has_explicit_budget:
        default_steps = context.compute_steps_for_epochs(configuration, _DEFAULT_EPOCH_COUNT)
        steps = min(steps, int(np.clip(default_steps, *_DEFAULT_STEP_RANGE)) // 10 * 10)
    return dataclasses.replace(candidate, model_config=model_config.replace_steps(steps))
