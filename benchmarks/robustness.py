"""Evaluate a trained fold on its validation cases under simulated domain shifts.

    python benchmarks/robustness.py TASK [--fold 0]

Every prediction is compared with the original labels, on their grid. The upper bound is the Dice of the labels
themselves, resampled to the perturbed image's grid and back.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import autoseg
from autoseg.core.geometry import (
    BoundingBox,
    Geometry,
    Volume,
    intersect_bboxes,
    make_centered_grid,
    merge_bboxes,
    pad_bbox,
)
from autoseg.core.segmentation import Segmentation
from autoseg.evaluation.metrics import compute_dice
from autoseg.evaluation.statistics import compute_paired_difference
from autoseg.planning.task_context import load_reference_segmentation, open_task
from autoseg.preprocessing.preprocessor import load_images
from autoseg.preprocessing.resampling.images import resample_volume
from autoseg.preprocessing.resampling.segmentations import resample_segmentation
from autoseg.schemas.plan import Plan

ChannelVolumes = dict[str, Volume]
BASELINE = "unmodified"


def resample_channels(volumes: ChannelVolumes, geometry: Geometry) -> ChannelVolumes:
    return {
        name: Volume(resample_volume(volume, geometry, float(volume.array.min())), geometry)
        for name, volume in volumes.items()
    }


def crop_channels(volumes: ChannelVolumes, geometry: Geometry, bbox: BoundingBox, margin: int) -> ChannelVolumes:
    return resample_channels(volumes, geometry.crop(intersect_bboxes(pad_bbox(bbox, margin), geometry.bbox)))


def generate_perturbations(
    volumes: ChannelVolumes, plan: Plan, foreground_bbox: BoundingBox
) -> Iterator[tuple[str, ChannelVolumes, np.ndarray]]:
    """Yield a name, the perturbed volumes, and the world-space affine that maps them back to the original."""
    rng, identity = np.random.default_rng(0), np.eye(4)
    reference = next(iter(volumes.values())).geometry
    yield BASELINE, volumes, identity
    noisy, blurred, biased = {}, {}, dict(volumes)
    for channel in plan.channels:
        values, geometry = volumes[channel.name].array.astype(np.float32), volumes[channel.name].geometry
        noise = rng.normal(0, 15 if channel.modality == "ct" else 0.1 * values.std(), geometry.shape)
        noisy[channel.name] = Volume(values + noise * (values > values.min()), geometry)
        sigma = 0.6 * geometry.spacing.min() / geometry.spacing
        blurred[channel.name] = Volume(ndimage.gaussian_filter(values, sigma), geometry)
        if channel.modality == "other":
            coordinates = np.ix_(*(np.linspace(-1, 1, size) for size in geometry.shape))
            field = sum(rng.uniform(-1, 1) * axis for axis in coordinates)
            biased[channel.name] = Volume(values * 1.3 ** (field / np.abs(field).max()), geometry)
    yield "noise: 15 HU, or 0.1 standard deviations", noisy, identity
    yield "blur: sigma of 0.6 voxels", blurred, identity
    if any(channel.modality == "other" for channel in plan.channels):
        yield "bias field: up to 30%", biased, identity

    anatomical, spacing_factors = reference.to_anatomical(), np.array([1.5, 1, 1])
    shape = np.ceil(anatomical.shape / spacing_factors).astype(int)
    thick_geometry = make_centered_grid(anatomical.center, anatomical.affine[:3, :3] * spacing_factors, shape)
    yield "slice thickness times 1.5", resample_channels(volumes, thick_geometry), identity
    # The patient is rotated relative to the scanner, so the header is unchanged.
    rotation = Rotation.from_rotvec([15, 0, 0], degrees=True).as_matrix()
    rotated = make_centered_grid(reference.center, rotation @ reference.affine[:3, :3], np.array(reference.shape))
    yield (
        "rotation by 15 degrees",
        {name: Volume(volume.array, reference) for name, volume in resample_channels(volumes, rotated).items()},
        rotated.affine @ np.linalg.inv(reference.affine),
    )
    yield "cropped to 8 voxels around the structures", crop_channels(volumes, reference, foreground_bbox, 8), identity
    padded_bbox = tuple(slice(-(size // 4), size + size // 4) for size in reference.shape)
    yield "padded by 50%", resample_channels(volumes, reference.crop(padded_bbox)), identity


def compute_mean_dice(prediction: Segmentation, reference: Segmentation) -> float:
    masks = resample_segmentation(prediction, reference.geometry).masks
    values = [compute_dice(masks[name], mask) for name, mask in reference.masks.items()]
    return 100 * float(np.mean([value for value in values if value is not None]))


def count_laterality_errors(prediction: Segmentation, reference: Segmentation, pairs: dict[str, str]) -> np.ndarray:
    """Return the count of predicted voxels that are closer to the contralateral reference, and the total count."""
    counts = np.zeros(2, int)
    for pair in pairs.items():
        mask = prediction.masks[pair[0]]
        points = prediction.geometry.crop(mask.bbox).to_world(np.argwhere(mask.array))
        ipsilateral_distances, contralateral_distances = (
            np.linalg.norm(points - reference.geometry.crop(reference.masks[name].bbox).center, axis=1) for name in pair
        )
        counts += (contralateral_distances < ipsilateral_distances).sum(), len(points)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--workdir", type=Path)
    options = parser.parse_args()
    context = open_task(options.task, options.workdir)
    plan, structure_names = context.plan, [structure.name for structure in context.plan.structures]
    predictor = autoseg.Predictor(context.directory.get_fold(plan.recommended, f"fold{options.fold}").path)
    dice: dict[str, dict[str, float]] = defaultdict(dict)
    upper_bounds: dict[str, list[float]] = defaultdict(list)
    pairs = {structure.name: structure.contralateral for structure in plan.structures if structure.contralateral}
    laterality_counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, int))
    for case in context.get_cases(plan.folds[options.fold]):
        volumes = load_images(case)
        reference = load_reference_segmentation(case, next(iter(volumes.values())).geometry, structure_names)
        foreground_bbox = merge_bboxes(*(mask.bbox for mask in reference.masks.values()))
        for name, perturbed, to_original in generate_perturbations(volumes, plan, foreground_bbox):
            result = predictor.predict_volumes(perturbed, dict.fromkeys(perturbed, f"{case.name}, {name}")).segmentation
            geometry = Geometry(result.geometry.shape, to_original @ result.geometry.affine)
            prediction = Segmentation(geometry, result.masks)
            dice[name][case.name] = compute_mean_dice(prediction, reference)
            upper_bounds[name].append(compute_mean_dice(resample_segmentation(reference, geometry), reference))
            laterality_counts[name] += count_laterality_errors(prediction, reference, pairs)
        for name, included_names in (("both sides", list(pairs)), ("one side", list(pairs)[:1])) if pairs else ():
            bbox = merge_bboxes(*(reference.masks[structure_name].bbox for structure_name in included_names))
            cropped = crop_channels(volumes, reference.geometry, bbox, 4)
            result = predictor.predict_volumes(cropped, dict.fromkeys(cropped, case.name)).segmentation
            laterality_counts[f"cropped to 4 voxels around {name}"] += count_laterality_errors(result, reference, pairs)
    for name, dice_by_case in dice.items():
        difference = compute_paired_difference(dice_by_case, dice[BASELINE], context.record.patients)
        print(
            f"{name}: {np.mean(list(dice_by_case.values())):.2f} "
            f"({difference.mean:+.2f}; {difference.low:+.2f} to {difference.high:+.2f}); "
            f"upper bound {np.mean(upper_bounds[name]):.2f}"
        )
    for name, (error_count, voxel_count) in laterality_counts.items() if pairs else ():
        print(
            f"laterality errors, {name}: {error_count} of {voxel_count} voxels, {error_count / max(voxel_count, 1):.2%}"
        )


if __name__ == "__main__":
    main()
