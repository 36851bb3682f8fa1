"""Rigid and deformable registration in stages, and validation of the resulting transform."""

from collections.abc import Sequence

import numpy as np

from autoseg.core.geometry import Volume
from autoseg.preprocessing.registration.elastix import (
    RegistrationError,
    RegistrationInput,
    compute_registration_geometry,
    estimate_deformation,
    estimate_rigid_matrix,
)
from autoseg.preprocessing.registration.transform import RegistrationResult, SpatialTransform
from autoseg.schemas.preprocessing import RegistrationConfig

_RIGID_MARGIN_MM = 30.0
_DEFORMABLE_MARGIN_MM = 10.0
_MIN_SLICE_COUNT = 4
_MIN_OVERLAP_VOXELS = 2000
_MIN_RETAINED_OVERLAP = 0.5
# After versus before registration. Interpolation alone changes mutual information by a few percent.
_MIN_MUTUAL_INFORMATION_RATIO = 0.95
_MIN_MUTUAL_INFORMATION_BITS = 0.1


def register_volumes(reference: Volume, moving: Sequence[Volume], config: RegistrationConfig) -> RegistrationResult:
    """Estimate one transform for all `moving` volumes. A failure is returned in the result, not raised."""
    try:
        return _run_stages(reference, moving, config)
    except RegistrationError as error:
        return RegistrationResult(None, str(error))


def _run_stages(reference: Volume, moving: Sequence[Volume], config: RegistrationConfig) -> RegistrationResult:
    slice_count = min(min(volume.geometry.shape) for volume in (reference, *moving))
    if slice_count < _MIN_SLICE_COUNT:
        raise RegistrationError(f"registration requires at least {_MIN_SLICE_COUNT} slices, got {slice_count}")
    initial = _build_input(reference, moving, SpatialTransform(np.eye(4)), _RIGID_MARGIN_MM)
    # The rigid and coarse stages have few parameters, so they need fewer samples and iterations.
    fast_config = config.replace(
        iteration_count=min(config.iteration_count, 250), sample_count=min(config.sample_count, 2000)
    )
    transform = SpatialTransform(estimate_rigid_matrix(initial, fast_config))
    if config.transform_type == "deformable":
        stages = [config]
        if spacing_mm := config.coarse_grid_spacing_mm:
            stages.insert(0, fast_config.replace(shrink_factors=(2, 1), grid_spacing_mm=spacing_mm, rigidity_weight=0))
        for stage in stages:
            inputs = _build_input(reference, moving, transform, _DEFORMABLE_MARGIN_MM)
            transform = transform.compose_deformation(estimate_deformation(inputs, stage))
    _check_transform(initial, RegistrationInput.from_volumes(reference, moving, transform, initial.geometry), transform)
    body_indices = np.argwhere(initial.fixed_masks.any(axis=0))
    points = initial.geometry.to_world(body_indices[:: len(body_indices) // 50_000 + 1])
    displacements_mm = np.linalg.norm(transform(points) - points, axis=1)
    return RegistrationResult(transform, mean_displacement_mm=float(displacements_mm.mean()))


def _build_input(
    reference: Volume, moving: Sequence[Volume], transform: SpatialTransform, margin_mm: float
) -> RegistrationInput:
    geometry = compute_registration_geometry(reference, moving, transform, margin_mm)
    inputs = RegistrationInput.from_volumes(reference, moving, transform, geometry)
    if (voxel_count := inputs.fixed_masks.sum(axis=(1, 2, 3)).min()) < _MIN_OVERLAP_VOXELS:
        raise RegistrationError(
            f"it overlaps the body in the reference in {voxel_count} voxels (minimum {_MIN_OVERLAP_VOXELS})"
        )
    return inputs


def _check_transform(initial: RegistrationInput, registered: RegistrationInput, transform: SpatialTransform) -> None:
    if (jacobian := transform.compute_min_jacobian()) <= 0:
        raise RegistrationError(f"the deformation folds (minimum Jacobian determinant {jacobian:.2f})")
    common_masks = initial.fixed_masks & registered.fixed_masks
    if (retained := common_masks.sum() / initial.fixed_masks.sum()) < _MIN_RETAINED_OVERLAP:
        raise RegistrationError(
            f"the transform retains {retained:.0%} of the initial overlap (minimum {_MIN_RETAINED_OVERLAP:.0%})"
        )
    before, after = (inputs.compute_mutual_information(common_masks) for inputs in (initial, registered))
    if after < _MIN_MUTUAL_INFORMATION_RATIO * before:
        raise RegistrationError(f"mutual information fell from {before:.2f} to {after:.2f} bits")
    if after < _MIN_MUTUAL_INFORMATION_BITS:
        raise RegistrationError(
            f"mutual information with the reference is {after:.2f} bits (minimum {_MIN_MUTUAL_INFORMATION_BITS})"
        )
