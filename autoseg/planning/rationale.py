"""The plan's rationale: one line per decision, with its value and the reason. The text is for display only."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from autoseg.core.dataset import Structure, get_structure_groups
from autoseg.core.formatting import format_duration
from autoseg.planning.context import CandidateConfig, PlanningContext
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.rules.components import is_multifocal
from autoseg.planning.rules.geometry import compute_receptive_field
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.training import TrainingConfig

# Keys of the per-channel entries under "data". Stored plans of all format versions use them, so they must not change.
CHANNEL_KEY = "channel {}"
GAIN_KEY = "uptake in {}"
REGISTRATION_KEY = "registration of {}"


def remove_channel_rationale(data_rationale: Mapping[str, str], channel_names: Iterable[str]) -> dict[str, str]:
    """Return `data_rationale` without the entries of the channels in `channel_names`."""
    removed_keys = {key.format(name) for name in channel_names for key in (CHANNEL_KEY, GAIN_KEY, REGISTRATION_KEY)}
    return {key: text for key, text in data_rationale.items() if key not in removed_keys}


def describe_structures(fingerprint: Fingerprint, structures: Sequence[Structure]) -> dict[str, str]:
    rationale = {f"structure {structure.name}": _describe_structure(fingerprint, structure) for structure in structures}
    groups = get_structure_groups(structures)
    if len(groups) > 1:
        rationale["groups"] = f"{' | '.join(map(', '.join, groups))} (one softmax per group, as structures overlap)"
    return rationale


def describe_configuration(candidate: CandidateConfig, context: PlanningContext) -> dict[str, str]:
    model_config, profile = candidate.model_config, context.profile
    levels, training = model_config.network.levels, model_config.training
    budget = (
        f"the {'' if context.has_explicit_budget else 'default '}budget of {format_duration(context.budget_seconds)}"
    )
    step_limit = budget
    if candidate.steps < context.compute_steps_in_budget(candidate):
        step_limit = f"the dataset size: training for all of {budget} would overfit"
    return {
        "spacing": _describe_spacing(model_config, context),
        "patch size": _describe_patch_size(model_config, context),
        "batch size": describe_batch_size(training, context.world_size),
        "feature count": f"{levels[0].feature_count} to {levels[-1].feature_count} "
        f"(the highest capacity tier that fits in {profile.memory_gb:.3g} GB and reaches its minimum step count)",
        "depth": _describe_depth(model_config),
        "foreground oversampling": f"{training.foreground_probability:.0%} of patches "
        f"(foreground is {100 * context.augmentation_statistics.foreground_fraction:.2g}% of the volume)",
        **_describe_stage(model_config, context.count_epochs(model_config)),
        "steps": f"{candidate.steps} (about {candidate.step_seconds:.2g} s each on {profile.name}; "
        f"limited by {step_limit})",
    }


def describe_batch_size(training: TrainingConfig, world_size: int) -> str:
    details = f"{training.mean_batch_voxels:,.0f} voxels per step"
    if world_size > 1:
        details += f", partitioned over {world_size} DDP ranks"
    return f"{training.batch_size} ({details})"


def _describe_structure(fingerprint: Fingerprint, structure: Structure) -> str:
    name = structure.name
    present_count = len(fingerprint.get_structure_fingerprints(name))
    negative_count = fingerprint.count_negative_cases(name)
    case_counts = {
        "present": present_count,
        "negative": negative_count,
        "unannotated": len(fingerprint.cases) - present_count - negative_count,
    }
    clauses = [
        ", ".join(f"{status} in {count}" for status, count in case_counts.items() if count) + " cases",
        f"median volume {fingerprint.compute_median(name, 'volume_ml'):.3g} ml",
        f"{100 * fingerprint.compute_foreground_fraction(name):.2g}% of the image volume",
    ]
    if is_multifocal(fingerprint, name):
        lesions = [case.components for case in fingerprint.get_structure_fingerprints(name) if case.components]
        clauses.append(
            f"multifocal (median {np.median([case.count for case in lesions]):g} components of "
            f"{np.median([case.median_ml for case in lesions]):.2g} ml), so patches are sampled per component"
        )
    if structure.contralateral:
        clauses.append(f"contralateral to {structure.contralateral}")
    return "; ".join(clauses)


def _describe_spacing(model_config: ModelConfig, context: PlanningContext) -> str:
    spatial_dims = model_config.network.spatial_dims
    spacing = np.array(model_config.grid.spacing)[-spatial_dims:]
    median_spacing = np.median(context.geometry.spacings, axis=0)[-spatial_dims:]
    reason = "the median spacing"
    if (spacing > 1.01 * median_spacing).any():
        reason = f"coarser than the median, {_format_size(median_spacing)} mm, for more context within the budget"
    elif (spacing < 0.99 * median_spacing).any():
        reason = f"finer than the median, {_format_size(median_spacing)} mm, to resolve the thinnest structure"
    return f"{_format_size(spacing)} mm ({reason})"


def _describe_patch_size(model_config: ModelConfig, context: PlanningContext) -> str:
    network = model_config.network
    axes = slice(-network.spatial_dims, None)
    patch_size = np.array(model_config.training.patch_size)[axes]
    details = [
        f"field of view {_format_size(patch_size * model_config.grid.spacing[axes])} mm",
        f"foreground extent {_format_size(context.geometry.foreground_extent_mm[axes])} mm",
    ]
    stage = model_config.training.stages[0]
    if stage.initial_patch_size:
        initial_size = _format_size(np.array(stage.initial_patch_size)[axes])
        details.append(f"{initial_size} in the first {1 - stage.frozen_batch_norm_fraction:.0%} of steps")
    if network.context_slice_count:
        details.append(f"{2 * network.context_slice_count} adjacent slices as additional input channels")
    return f"{_format_size(patch_size)} voxels ({'; '.join(details)})"


def _describe_depth(model_config: ModelConfig) -> str:
    network = model_config.network
    axes = slice(-network.spatial_dims, None)
    receptive_field_mm = compute_receptive_field(network) * model_config.grid.spacing
    details = ["limited by the patch size", f"receptive field {_format_size(receptive_field_mm[axes])} mm"]
    if anisotropic_count := sum(1 in list(level.kernel_size)[axes] for level in network.levels):
        details.append(f"anisotropic kernels on {anisotropic_count} of {len(network.levels)} levels")
    if network.pointwise_last_block:
        details.append("fewer full-resolution layers, as the images are much larger than a patch")
    if network.dilations:
        details.append(f"bottleneck dilations {', '.join(map(str, network.dilations))}")
    return f"{_format_size(np.log2(network.size_divisor)[axes])} downsamplings ({'; '.join(details)})"


def _describe_stage(model_config: ModelConfig, epoch_count: float) -> dict[str, str]:
    (stage,) = model_config.training.stages
    rotation_degrees = stage.augmentation.rotation_degrees[0]
    rotation = f"in-plane rotation up to {rotation_degrees:g} degrees"
    if rotation_degrees == 180:
        rotation += " (the anatomy has no canonical in-plane orientation)"
    if tilt_degrees := max(stage.augmentation.rotation_degrees[1:]):
        rotation += f", and up to {tilt_degrees:g} about the other axes"
    loss = "cross-entropy + batch Dice (stable gradients, and equal weight for small structures)"
    if stage.loss.sample_dice_weight:
        loss += " + per-sample Dice (equal weight for small and large lesions)"
    if stage.loss.skip_dice_if_absent:
        loss += f"; Dice is skipped if absent from the batch for {', '.join(stage.loss.skip_dice_if_absent)}"
    schedule = "constant"
    if stage.reduced_augmentation_fraction:
        schedule = f"reduced in the last {stage.reduced_augmentation_fraction:.0%} of steps"
    weight_averaging = "off (too few epochs to overfit)"
    if stage.weight_averaging_fraction:
        weight_averaging = f"last {stage.weight_averaging_fraction:.0%} of steps (reduces overfitting to label noise)"
    return {
        "spatial augmentation": f"{rotation}; "
        f"zoom up to {stage.augmentation.max_zoom:g} (the variation of structure size between cases)",
        "loss": loss,
        "batch normalization": f"frozen in the last {stage.frozen_batch_norm_fraction:.0%} of steps "
        "(running statistics, as in inference)",
        "augmentation schedule": f"{schedule} (training runs for {epoch_count:,.1f} epochs)",
        "weight averaging": weight_averaging,
    }


def _format_size(values: Iterable[float]) -> str:
    return " x ".join(f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in values)
