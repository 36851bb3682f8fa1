"""Write synthetic chest CTs: python -m speed_steps.generate_ct training|scan|large SCALE"""

import sys
from pathlib import Path

import numpy as np
from chest_phantom import ORGANS, add_random_structures, generate_chest_ct, rasterize_ellipsoid
from scipy import ndimage

from autoseg.core.files import write_json
from autoseg.core.geometry import Geometry, Volume
from autoseg.core.parallel import map_cases
from autoseg.io.images import write_image

# (slice count, spacing). The test spacing differs from the training spacing, so that both tools must resample.
TRAINING_GRID, TEST_GRID, LARGE_GRID = (200, (2.5, 0.98, 0.98)), (200, (2.2, 1.07, 1.07)), (600, (1.0, 0.94, 0.94))


def generate_case(grid: tuple[int, tuple[float, ...]], scale: float, seed: int) -> tuple[Volume, np.ndarray]:
    slice_count, spacing = grid
    shape = [round(size * scale) for size in (slice_count, 512, 512)]
    geometry = Geometry.from_spacing(shape, np.divide(spacing, scale))
    ct, labels = generate_chest_ct(geometry.shape, geometry.spacing, seed)
    return Volume(ct, geometry), labels


def write_training_dataset(scale: float) -> None:
    root, case_count = Path("raw/Dataset900_Chest"), max(5, round(20 * scale**2))

    def write_case(seed: int) -> None:
        ct, labels = generate_case(TRAINING_GRID, scale, seed)
        write_image(root / f"imagesTr/ct{seed}_0000.nii.gz", ct)
        write_image(root / f"labelsTr/ct{seed}.nii.gz", Volume(labels, ct.geometry))

    map_cases(write_case, range(case_count), "Writing")
    labels = {name: value for value, name in enumerate(["background", *ORGANS])}
    metadata = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": case_count, "file_ending": ".nii.gz"}
    write_json(root / "dataset.json", metadata)


def write_test_case(scale: float) -> None:
    ct, labels = generate_case(TEST_GRID, scale, 100)
    write_image(Path("scan/ct_0000.nii.gz"), ct)
    write_image(Path("offset/ct_0000.nii.gz"), Volume(ct.array + 1000, ct.geometry))  # as Task01_HNC stores it
    write_image(Path("scan.labels.nii.gz"), Volume(labels, ct.geometry))
    targets = generate_targets(labels, ct.geometry.spacing)
    np.save("scan.targets.npy", targets)
    # A prediction that is shifted by a few millimeters, with half of the uncertain voxels as false positives.
    prediction = np.where(np.arange(labels.shape[1])[:, None] // 8 % 2, np.abs(targets), labels).astype(np.uint8)
    prediction = np.roll(prediction, (1, 2, -1), (0, 1, 2))
    np.savez("pair.npz", reference=labels, prediction=prediction, spacing=ct.geometry.spacing)


def write_large_case(scale: float) -> None:
    ct, labels = generate_case(LARGE_GRID, scale, 101)
    add_random_structures(labels, ct.geometry.spacing, 100)
    write_image(Path("large/ct_0000.nii.gz"), ct)
    np.save("large.targets.npy", generate_targets(labels, ct.geometry.spacing))


def generate_targets(labels: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Mark uncertain voxels with negative values: a margin around each structure, and one distant blob."""
    rng, targets = np.random.default_rng(0), labels.astype(np.int8)
    coordinates = [np.arange(size) * step for size, step in zip(labels.shape, spacing, strict=True)]
    for label, tight_bbox in enumerate(ndimage.find_objects(labels), start=1):
        if tight_bbox:
            bbox = tuple(slice(max(span.start - 2, 0), span.stop + 2) for span in tight_bbox)
            dilated_mask = ndimage.maximum_filter(labels[bbox] == label, (3, 5, 5))
            center = np.array([positions[span].mean() for positions, span in zip(coordinates, bbox, strict=True)])
            blob = rasterize_ellipsoid(coordinates, center + rng.uniform(-60, 60, 3), np.full(3, 5.0))
            for region_bbox, mask in ((bbox, dilated_mask), blob):
                targets[region_bbox][mask & (targets[region_bbox] == 0)] = -label
    return targets


if __name__ == "__main__":
    writers = {"training": write_training_dataset, "scan": write_test_case, "large": write_large_case}
    writers[sys.argv[1]](float(sys.argv[2]))
