"""The planner: a pure function of fingerprint, time budget, and the device's profile and step times."""

import dataclasses
from typing import Literal

import numpy as np

from autoseg.core.errors import raise_input_errors
from autoseg.core.names import parse_laterality
from autoseg.planning.context import (
    MAX_VALIDATION_BUDGET_FRACTION,
    MIN_STEPS,
    CandidateConfig,
    PlanningContext,
    StepTimer,
)
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.presets import find_preset, select_preset_candidate
from autoseg.planning.rationale import CHANNEL_KEY, GAIN_KEY, describe_configuration, describe_structures
from autoseg.planning.rules.channels import compute_pet_gain, plan_channel
from autoseg.planning.rules.components import is_multifocal
from autoseg.planning.rules.geometry import DatasetGeometry, has_canonical_orientation
from autoseg.planning.rules.sizing import (
    CAPACITY_TIERS,
    AugmentationStatistics,
    CapacityTier,
    apply_large_image_rules,
    apply_schedule_rules,
    build_configuration,
    compute_max_zoom,
    compute_spacing_candidates,
)
from autoseg.planning.rules.structures import determine_mirror_axes, plan_structures
from autoseg.planning.splits import Folds
from autoseg.schemas.plan import Plan
from autoseg.schemas.task import DeviceProfile

_DEFAULT_BUDGET_SECONDS = {"cpu": 2 * 3600, "gpu": 6 * 3600}
# Longer training overfits, whatever the budget. Each combination of mirrored axes counts as more data.
_MAX_EPOCHS_PER_MIRRORING = 40
_STEP_LIMIT_RANGE = (3000, 150_000)
# These tiers are small enough for any dataset.
_UNRESTRICTED_TIER_COUNT = 3


def make_plan(
    fingerprint: Fingerprint,
    folds: Folds,
    folds_rationale: str,
    profile: DeviceProfile,
    budget_seconds: float | None,
    preset_name: str | None = None,
    world_size: int = 1,
    step_timer: StepTimer | None = None,
) -> Plan:
    """Plan each applicable configuration. `budget_seconds` is the time for one fold; None selects the default."""
    check_plannable(fingerprint)
    context, data_rationale = build_context(fingerprint, len(folds), profile, budget_seconds, world_size, step_timer)
    candidates: dict[Literal["2d", "3d"], CandidateConfig] = {}
    rationale: dict[str, dict[str, str]] = {}
    if preset_name is None:
        names, recommendation = _select_configuration_names(context.geometry)
        for name in names:
            candidate = _select_candidate(context, spatial_dims=2 if name == "2d" else 3)
            if candidate.steps >= MIN_STEPS:
                candidates[name], rationale[name] = candidate, describe_configuration(candidate, context)
            elif candidates:
                recommendation += f"; the budget is too short for {name}"
            else:
                raise context.create_budget_error(candidate)
    else:
        preset = find_preset(preset_name)
        channels = tuple(channel.replace(normalization=preset.normalization) for channel in context.channels)
        context, name = dataclasses.replace(context, channels=channels), preset.configuration_name
        recommendation = f"{name} (preset {preset_name})"
        candidates[name], rationale[name] = select_preset_candidate(preset, context)
        data_rationale = describe_structures(fingerprint, context.structures)
    return Plan(
        channels=context.channels,
        structures=context.structures,
        configurations={name: candidate.model_config.to_configuration() for name, candidate in candidates.items()},
        recommended=next(iter(candidates)),
        estimates={name: candidate.estimate for name, candidate in candidates.items()},
        rationale={"data": {**data_rationale, "folds": folds_rationale, "recommended": recommendation}, **rationale},
        folds=folds,
    )


def build_context(
    fingerprint: Fingerprint,
    fold_count: int,
    profile: DeviceProfile,
    budget_seconds: float | None,
    world_size: int,
    step_timer: StepTimer | None = None,
) -> tuple[PlanningContext, dict[str, str]]:
    """Apply the rules that are independent of the network. Return the context and their rationale."""
    geometry = DatasetGeometry.from_fingerprint(fingerprint)
    planned_channels = [plan_channel(channel, fingerprint) for channel in fingerprint.channels]
    channels = tuple(channel for channel, _ in planned_channels)
    structures = plan_structures(fingerprint)
    mirror_axes, mirror_rationale = determine_mirror_axes(fingerprint, structures)
    if geometry.slice_axis_first:
        mirror_axes, mirror_rationale = [], "none (the slice axis differs between cases)"
    gains = {channel.name: gain for channel in channels if (gain := compute_pet_gain(channel, fingerprint))}
    statistics = AugmentationStatistics(
        foreground_fraction=fingerprint.compute_foreground_fraction(),
        mirror_axes=mirror_axes,
        channel_gains=gains,
        structures_with_negatives=tuple(
            structure.name for structure in structures if fingerprint.count_negative_cases(structure.name)
        ),
        max_zoom=compute_max_zoom(fingerprint),
        has_contralateral_pairs=any(structure.contralateral for structure in structures),
        has_laterality=any(parse_laterality(structure.name)[0] for structure in structures),
        has_canonical_orientation=has_canonical_orientation(fingerprint),
        multifocal_structures=tuple(
            structure.name for structure in structures if is_multifocal(fingerprint, structure.name)
        ),
    )
    context = PlanningContext(
        geometry=geometry,
        channels=channels,
        structures=structures,
        augmentation_statistics=statistics,
        validation_case_count=len(fingerprint.cases) / fold_count,
        profile=profile,
        budget_seconds=budget_seconds or _DEFAULT_BUDGET_SECONDS[profile.device_type],
        has_explicit_budget=budget_seconds is not None,
        world_size=world_size,
        step_timer=step_timer,
    )
    return context, {
        **{CHANNEL_KEY.format(channel.name): channel_rationale for channel, channel_rationale in planned_channels},
        **{
            GAIN_KEY.format(name): f"random gain factor up to {gain:g} (the variation of uptake between cases)"
            for name, gain in gains.items()
        },
        **describe_structures(fingerprint, structures),
        "mirroring": mirror_rationale,
    }


def check_plannable(fingerprint: Fingerprint) -> None:
    """Raise InputError if a structure or a channel occurs in no case."""
    errors = [
        f'No case has the structure {structure.name}. Remove it from "labels", or add cases that contain it.'
        for structure in fingerprint.structures
        if not fingerprint.get_structure_fingerprints(structure.name)
    ]
    errors += [
        f"No case has the channel {channel.name}. Remove it from dataset.json, or add its files."
        for channel in fingerprint.channels
        if not fingerprint.get_channel_fingerprints(channel.name)
    ]
    raise_input_errors(errors)


def _select_configuration_names(geometry: DatasetGeometry) -> tuple[list[Literal["2d", "3d"]], str]:
    """Return the applicable configurations, the recommended one first, and the rationale."""
    slice_count = float(np.median(geometry.shapes[:, 0]))
    if slice_count < 4:
        return ["2d"], f"2d (median slice count {slice_count:g})"
    statistics = f"median slice count {slice_count:g}, anisotropy {geometry.anisotropy:.1f}"
    if slice_count < 32 and geometry.anisotropy >= 4:
        return ["2d", "3d"], f"2d (few, thick slices: {statistics})"
    return ["3d", "2d"], f"3d (through-plane context is available: {statistics})"


def _select_candidate(context: PlanningContext, spatial_dims: int) -> CandidateConfig:
    """Select the highest capacity tier that fits in memory, and whose `min_steps` the budget and the data allow."""
    selected = None
    for index, tier in enumerate(CAPACITY_TIERS):
        candidate = _build_tier_candidate(context, spatial_dims, tier)
        has_data = index < _UNRESTRICTED_TIER_COUNT or _compute_data_steps(context, candidate) >= tier.min_steps
        has_steps = has_data and _compute_steps(context, candidate, tier) >= tier.min_steps
        if context.fits_in_memory(candidate) and (selected is None or has_steps):
            selected = candidate, tier
    if selected is None:
        raise context.create_memory_error()
    candidate, tier = selected
    candidate = context.calibrate_candidate(candidate)
    model_config = candidate.model_config.replace_steps(_compute_steps(context, candidate, tier))
    model_config = apply_schedule_rules(model_config, context.count_epochs(model_config))
    return dataclasses.replace(candidate, model_config=model_config)


def _compute_steps(context: PlanningContext, candidate: CandidateConfig, tier: CapacityTier) -> int:
    step_limit = np.clip(max(_compute_data_steps(context, candidate), 2 * tier.min_steps), *_STEP_LIMIT_RANGE)
    return min(context.compute_steps_in_budget(candidate), int(step_limit) // 10 * 10)


def _compute_data_steps(context: PlanningContext, candidate: CandidateConfig) -> float:
    """Return the step count beyond which the candidate would overfit the dataset."""
    mirroring_count = 2 ** len(candidate.model_config.training.stages[0].augmentation.mirror_axes)
    return context.compute_steps_for_epochs(candidate.model_config, _MAX_EPOCHS_PER_MIRRORING * mirroring_count)


def _build_tier_candidate(context: PlanningContext, spatial_dims: int, tier: CapacityTier) -> CandidateConfig:
    for spacing in compute_spacing_candidates(context.geometry, spatial_dims, tier):
        configuration = build_configuration(
            context.geometry, spacing, spatial_dims, tier, context.augmentation_statistics
        )
        configuration = apply_large_image_rules(configuration, context.geometry, spacing, tier)
        model_config = context.build_model_config(configuration)
        if context.estimate_validation_seconds(model_config) <= MAX_VALIDATION_BUDGET_FRACTION * context.budget_seconds:
            break
    return context.build_candidate(model_config)
