"""The interface to Elastix: its input images, its parameter maps, and its results as SpatialTransforms."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import linalg, ndimage
from scipy.interpolate import BSpline
from scipy.spatial.transform import Rotation

from autoseg.core.errors import AutosegError
from autoseg.core.geometry import Geometry, Volume, intersect_bboxes, make_centered_grid, merge_bboxes
from autoseg.core.segmentation import Crop
from autoseg.preprocessing.normalization import estimate_tissue_threshold, subsample_volume
from autoseg.preprocessing.registration import worker
from autoseg.preprocessing.registration.transform import SpatialTransform
from autoseg.preprocessing.resampling.images import resample_volume
from autoseg.schemas.preprocessing import RegistrationConfig

_MAX_VOXELS = 2**23
_MIN_SPACING_MM = 1.0
_BODY_MASK_DILATION_MM = 10.0  # the metric includes some air, because the body contour is the most reliable feature
_HISTOGRAM_BIN_COUNT = 32
# The rigid pyramid is in millimeters, independent of the spacing, because headers can be centimeters off.
_RIGID_PYRAMID_MM = (12.0, 6.0, 3.0)
_FIELD_POINTS_PER_KNOT = 3


class RegistrationError(Exception):
    """These images cannot be registered. The message is a clause that completes "could not be registered: "."""


@dataclass(frozen=True, eq=False)
class RegistrationInput:
    """The reference and the moving channels on one orthogonal grid."""

    geometry: Geometry
    images: np.ndarray  # the reference, then each moving channel, scaled to [0, 1]
    moving_masks: np.ndarray  # per moving channel, its field of view
    fixed_masks: np.ndarray  # per moving channel, where the metric is sampled

    @classmethod
    def from_volumes(
        cls, reference: Volume, moving: Sequence[Volume], transform: SpatialTransform, geometry: Geometry
    ) -> RegistrationInput:
        images = np.stack(
            [
                resample_volume(reference, geometry, fill=np.nan),
                *(transform.resample_volume(volume, geometry) for volume in moving),
            ]
        )
        view_masks = ~np.isnan(images)
        subsamples = [subsample_volume(volume).array for volume in (reference, *moving)]
        tissue_mask = images[0] > estimate_tissue_threshold(subsamples[0])
        dilation_size = 2 * np.round(_BODY_MASK_DILATION_MM / geometry.spacing).astype(int) + 1
        body_mask = ndimage.maximum_filter(tissue_mask, dilation_size)
        # A channel's minimum value inside the body is padding.
        signal_masks = np.array(
            [
                image > subsample.min() + 1e-5 * np.ptp(subsample)
                for image, subsample in zip(images[1:], subsamples[1:], strict=True)
            ]
        )
        fixed_masks = view_masks[1:] & view_masks[0] & body_mask & (signal_masks | ~tissue_mask)
        for image, view_mask, subsample in zip(images, view_masks, subsamples, strict=True):
            # Outliers such as metal or high bladder uptake would otherwise occupy most histogram bins.
            low, high = np.percentile(subsample, [0.5, 99.5])
            if view_mask.any() and not view_mask.all():  # extrapolate, so that smoothing sees no field-of-view edge
                nearest = ndimage.distance_transform_edt(~view_mask, return_distances=False, return_indices=True)
                image[:] = image[*nearest]
            image[:] = ((image - low) / ((high - low) or 1)).clip(0, 1)
        return cls(geometry, images, view_masks[1:], fixed_masks)

    def compute_mutual_information(self, masks: np.ndarray) -> float:
        """Return the mean, in bits, over the moving channels, each compared with the reference within its mask."""
        reference, pairs = self.images[0], zip(self.images[1:], masks, strict=True)
        return float(np.mean([_compute_mutual_information(reference[mask], image[mask]) for image, mask in pairs]))


def compute_registration_geometry(
    reference: Volume, moving: Sequence[Volume], transform: SpatialTransform, margin_mm: float
) -> Geometry:
    """Return a grid, parallel to the reference's, over the part of its body that any moving channel covers."""
    anatomical, subsample = reference.geometry.to_anatomical(), subsample_volume(reference)
    body = subsample.geometry.crop(Crop.from_array(subsample.array > estimate_tissue_threshold(subsample.array)).bbox)
    moving_bbox = merge_bboxes(
        *(anatomical.get_enclosing_bbox(transform.map_geometry_to_reference(volume.geometry)) for volume in moving)
    )
    overlap = anatomical.crop(intersect_bboxes(anatomical.get_enclosing_bbox(body), moving_bbox))
    extent_mm = (overlap.shape + 2 * np.ceil(margin_mm / anatomical.spacing)) * anatomical.spacing
    spacing = anatomical.spacing.clip(_MIN_SPACING_MM)
    while (extent_mm / spacing).prod() > _MAX_VOXELS:
        spacing = spacing.clip(1.1 * spacing.min())
    directions, _ = linalg.polar(anatomical.directions)
    return make_centered_grid(overlap.center, directions * spacing, np.round(extent_mm / spacing).astype(int))


def _compute_mutual_information(first: np.ndarray, second: np.ndarray) -> float:
    bin_count = _HISTOGRAM_BIN_COUNT
    rows, columns = ((values * (bin_count - 1)).round().astype(int) for values in (first, second))
    histogram = np.bincount(rows * bin_count + columns, minlength=bin_count**2).reshape(bin_count, bin_count)
    joint = histogram / max(1, len(rows))
    independent = np.outer(joint.sum(axis=1), joint.sum(axis=0))
    ratios: np.ndarray = joint[joint > 0] / independent[joint > 0]
    log_ratios: np.ndarray = np.log2(ratios)
    return float(joint[joint > 0] @ log_ratios)


def estimate_rigid_matrix(inputs: RegistrationInput, config: RegistrationConfig) -> np.ndarray:
    """Return the 4 x 4 world-space matrix of the residual rigid motion of the moving channels."""
    pyramid = [np.round(size_mm / inputs.geometry.spacing[::-1]).clip(1).astype(int) for size_mm in _RIGID_PYRAMID_MM]
    result = _run_elastix(
        inputs,
        {
            **_build_common_parameters(inputs, pyramid, []),
            "Transform": ["EulerTransform"],
            "AutomaticScalesEstimation": ["true"],
            "AutomaticTransformInitialization": ["false"],
            "MaximumNumberOfIterations": [config.iteration_count],
            "NumberOfSpatialSamples": [config.sample_count],
        },
    )
    (x_angle, y_angle, z_angle), translation = np.array(result["TransformParameters"], float).reshape(2, 3)
    center, matrix = np.array(result["CenterOfRotationPoint"], float), np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("ZXY", [z_angle, x_angle, y_angle]).as_matrix()
    matrix[:3, 3] = center + translation - matrix[:3, :3] @ center
    elastix_to_world = _compute_elastix_to_world(inputs.geometry)
    return elastix_to_world @ matrix @ np.linalg.inv(elastix_to_world)


def estimate_deformation(inputs: RegistrationInput, config: RegistrationConfig) -> SpatialTransform:
    """Return the residual B-spline deformation of the moving channels, as a dense displacement field."""
    penalties = [("TransformRigidityPenalty", config.rigidity_weight)] if config.rigidity_weight else []
    result = _run_elastix(
        inputs,
        {
            **_build_common_parameters(inputs, [np.full(3, factor) for factor in config.shrink_factors], penalties),
            "Transform": ["BSplineTransform"],
            "FinalGridSpacingInPhysicalUnits": [config.grid_spacing_mm],
            "GridSpacingSchedule": [factor / config.shrink_factors[-1] for factor in config.shrink_factors],
            "MaximumNumberOfIterations": [config.iteration_count],
            "NumberOfSpatialSamples": [config.sample_count],
        },
    )
    knot_counts, knot_origin, knot_spacing = (
        np.array(result[f"Grid{key}"], float)[::-1] for key in ("Size", "Origin", "Spacing")
    )
    field = np.array(result["TransformParameters"], float).reshape(3, *knot_counts.astype(int))
    geometry = inputs.geometry
    extent_mm = (np.array(geometry.shape) - 1) * geometry.spacing
    shape = np.ceil(extent_mm / knot_spacing * _FIELD_POINTS_PER_KNOT).astype(int) + 1
    cubic_basis = BSpline.basis_element(range(-2, 3), extrapolate=False)
    for axis in range(3):  # each product moves its axis to the end
        positions = (np.linspace(0, extent_mm[axis], shape[axis]) - knot_origin[axis]) / knot_spacing[axis]
        weights = np.nan_to_num(cubic_basis(positions - np.arange(knot_counts[axis])[:, None]))
        field = np.tensordot(field, weights, axes=(1, 0))
    field_geometry = Geometry(field.shape[1:], geometry.affine * [*(extent_mm / geometry.spacing / (shape - 1)), 1])
    world_field = np.tensordot(_compute_elastix_to_world(geometry)[:3, :3], field, axes=1).astype(np.float32)
    return SpatialTransform(np.eye(4), world_field, field_geometry)


def _compute_elastix_to_world(geometry: Geometry) -> np.ndarray:
    """Elastix gets images at the origin with identity directions, because its rigidity penalty ignores directions."""
    matrix = geometry.affine.copy()
    matrix[:3, :3] = geometry.directions[:, ::-1]
    return matrix


def _build_common_parameters(
    inputs: RegistrationInput, pyramid: Sequence[np.ndarray], penalties: Sequence[tuple[str, float]]
) -> dict[str, Sequence[object]]:
    channel_count = len(inputs.fixed_masks)
    metrics = [*[("AdvancedMattesMutualInformation", 1 / channel_count)] * channel_count, *penalties]
    return {
        "Registration": ["MultiMetricMultiResolutionRegistration"],
        "Metric": [name for name, _ in metrics],
        **{f"Metric{index}Weight": [weight] for index, (_, weight) in enumerate(metrics)},
        "FixedImagePyramid": ["FixedSmoothingImagePyramid"] * len(metrics),
        "MovingImagePyramid": ["MovingSmoothingImagePyramid"] * len(metrics),
        "Interpolator": ["LinearInterpolator"] * len(metrics),
        "ImageSampler": ["RandomSparseMask"] * len(metrics),
        "NumberOfResolutions": [len(pyramid)],
        "ImagePyramidSchedule": np.concatenate(pyramid).tolist(),
        "Optimizer": ["AdaptiveStochasticGradientDescent"],
        "NewSamplesEveryIteration": ["true"],
        "ErodeMask": ["false"],
        "RandomSeed": [1],
        "ResampleInterpolator": ["FinalNearestNeighborInterpolator"],
        "WriteResultImage": ["false"],
        "WriteIterationInfo": ["false"],
    }


def _run_elastix(inputs: RegistrationInput, parameters: Mapping[str, Sequence[object]]) -> dict[str, list[str]]:
    """Run the worker in a subprocess, and return the transform parameter map."""
    with tempfile.TemporaryDirectory(prefix="autoseg-elastix-") as directory_name:
        directory = Path(directory_name)
        np.savez(
            directory / worker.IMAGES_FILE,
            images=inputs.images,
            moving_masks=inputs.moving_masks,
            fixed_masks=inputs.fixed_masks,
            spacing=inputs.geometry.spacing[::-1],
        )
        parameter_map = {key: list(map(str, values)) for key, values in parameters.items()}
        (directory / worker.PARAMETERS_FILE).write_text(json.dumps(parameter_map))
        command = [sys.executable, "-P", worker.__file__]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
        if process.returncode:  # for example out of memory, which is not a property of the case
            raise AutosegError(f"Elastix exited with status {process.returncode}. {process.stderr[-500:]}".strip())
        if not (directory / worker.RESULT_FILE).exists():
            log_text = (directory / "elastix.log").read_text(errors="replace")
            causes = re.findall(r"Description: (?:ITK ERROR: \S+ )?(.*)", log_text)
            raise RegistrationError(f"Elastix failed ({causes[0].strip(' .') if causes else 'no cause was logged'})")
        return dict(json.loads((directory / worker.RESULT_FILE).read_text()))
