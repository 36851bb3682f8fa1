"""A synthetic dataset with known labels: CT and PET on different grids, two kidneys and a lesion.

The lesion is visible only in PET, and the kidneys differ only in laterality.
"""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from autoseg.core.files import write_json
from autoseg.core.geometry import Geometry, Volume, make_centered_grid
from autoseg.io.images import write_image

LABELS = {"background": 0, "Kidney_L": 1, "Kidney_R": 2, "Lesion": 5}


def write_phantom_dataset(root: Path, training_case_count: int, test_case_count: int) -> None:
    for index in range(training_case_count + test_case_count):
        split = "Tr" if index < training_case_count else "Ts"
        case_name = f"phantom_{index:03d}"
        ct, pet, labels = generate_phantom(index)
        write_image(root / f"images{split}" / f"{case_name}_0000.nii.gz", ct)
        write_image(root / f"images{split}" / f"{case_name}_0001.nii.gz", pet)
        write_image(root / f"labels{split}" / f"{case_name}.nii.gz", labels)
    write_json(root / "dataset.json", {"channel_names": {"0": "CT", "1": "PET"}, "labels": LABELS})


def generate_phantom(seed: int, geometry: Geometry | None = None) -> tuple[Volume, Volume, Volume]:
    """Return CT, PET and labels of a body centered on the world origin.

    `geometry` is the grid of the CT and the labels. The anatomy depends only on `seed`.
    """
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_rotvec(rng.uniform(-5, 5, 3), degrees=True).as_matrix()
    geometry = geometry or make_centered_grid(
        np.zeros(3), rotation @ np.diag([4.0, 3.0, 3.0])[::-1], np.array([24, 32, 40])
    )
    pet_geometry = make_centered_grid(np.zeros(3), np.diag([5.0, 5.0, 5.0])[::-1], np.array([24, 24, 28]))
    # Each ellipsoid is (center, radii) in LPS millimeters.
    ellipsoids = {
        "Kidney_L": (rng.normal([26, 14, 0], 2), rng.uniform([11, 11, 18], [14, 14, 24])),
        "Kidney_R": (rng.normal([-26, 14, 0], 2), rng.uniform([11, 11, 18], [14, 14, 24])),
        "Lesion": (rng.uniform([-15, -22, -18], [15, -14, 18]), rng.uniform(10, 14, 3)),
    }
    body = (np.zeros(3), np.array([56, 44, 200]))

    labels = np.zeros(geometry.shape, dtype=np.uint8)
    for name, ellipsoid in ellipsoids.items():
        labels[_rasterize_ellipsoid(geometry, *ellipsoid)] = LABELS[name]
    is_kidney = np.isin(labels, (LABELS["Kidney_L"], LABELS["Kidney_R"]))
    is_body = _rasterize_ellipsoid(geometry, *body)
    ct = np.where(is_body, 30, -1000) + 120 * is_kidney + rng.normal(0, 12, geometry.shape)
    is_lesion = _rasterize_ellipsoid(pet_geometry, *ellipsoids["Lesion"])
    uptake = 0.05 + _rasterize_ellipsoid(pet_geometry, *body) + 6.0 * is_lesion
    pet = uptake * rng.gamma(50, 1 / 50, pet_geometry.shape)
    return Volume(ct.astype(np.int16), geometry), Volume(pet.astype(np.float32), pet_geometry), Volume(labels, geometry)


def _rasterize_ellipsoid(geometry: Geometry, center: np.ndarray, radii: np.ndarray) -> np.ndarray:
    points = geometry.to_world(np.moveaxis(np.indices(geometry.shape), 0, -1))
    return np.linalg.norm((points - center) / radii, axis=-1) < 1
