"""Synthetic thoracic CTs with organ labels. Depends only on NumPy and SciPy.

Array axes point superior, posterior and left. The body has the same size in millimeters at any spacing, and lies on
a couch, in a circular field of view with padding around it.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

ORGANS = ("Esophagus", "Heart", "Trachea", "Aorta")
_NOISE_HU, _PADDING_HU = 20, -1024

# In drawing order: label value, Hounsfield units, and center and radii in millimeters.
_ELLIPSOIDS = (
    (0, 150, (0, 138, 0), (9000, 5, 230)),  # couch
    (0, -100, (0, 0, 0), (9000, 125, 180)),  # fat
    (0, 45, (0, 0, 0), (9000, 110, 163)),  # muscle
    (0, -820, (20, 5, -85), (130, 85, 58)),  # lungs
    (0, -820, (20, 5, 90), (130, 85, 53)),
    (0, 500, (0, 65, 0), (9000, 22, 22)),  # spine
    (0, 30, (0, 76, 0), (9000, 7, 7)),  # spinal canal
    (2, 110, (-40, -40, 15), (55, 50, 60)),
    (4, 190, (-20, 38, 28), (140, 13, 13)),
    (4, 190, (60, -30, -5), (50, 15, 15)),
    (4, 190, (105, 3, 12), (14, 48, 16)),
    (3, -960, (130, 2, -14), (70, 9, 9)),
    (1, 20, (30, 27, -3), (150, 7, 9)),
)


def generate_chest_ct(shape: Sequence[int], spacing: Sequence[float], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Hounsfield units as int16, and uint8 labels that number ORGANS from 1."""
    rng = np.random.default_rng(seed)
    coordinates = _compute_centered_coordinates(shape, spacing)
    ct, labels = np.full(shape, -1000, np.int16), np.zeros(shape, np.uint8)
    scale = rng.uniform(0.92, 1.08)
    for label, intensity, center, radii in _ELLIPSOIDS:
        bbox, mask = rasterize_ellipsoid(coordinates, rng.normal(center, 1.5) * scale, np.multiply(radii, scale))
        ct[bbox][mask], labels[bbox][mask] = intensity, label
    # Reconstruction correlates the noise within a slice.
    noise = ndimage.gaussian_filter(rng.standard_normal((2 * shape[1], 2 * shape[2])), 0.7)
    noise = (noise * _NOISE_HU / noise.std()).astype(np.int16)
    is_padding = coordinates[1][:, None] ** 2 + coordinates[2] ** 2 > coordinates[2][-1] ** 2
    for ct_slice in ct:
        row, column = rng.integers(shape[1:])
        ct_slice += noise[row : row + shape[1], column : column + shape[2]]
        np.copyto(ct_slice, _PADDING_HU, where=is_padding | (ct_slice < _PADDING_HU))
    return ct, labels


def rasterize_ellipsoid(
    coordinates: Sequence[np.ndarray], center: np.ndarray, radii: np.ndarray
) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return the bounding box and the mask within it. `coordinates` has the voxel positions along each axis."""
    bbox, squared_distances = [], []
    for positions, midpoint, radius in zip(coordinates, center, radii, strict=True):
        bbox.append(slice(*np.searchsorted(positions, [midpoint - radius, midpoint + radius])))
        squared_distances.append(((positions[bbox[-1]] - midpoint) / radius) ** 2)
    depth, height, width = squared_distances
    return tuple(bbox), height[:, None] + width < 1 - depth[:, None, None]


def add_random_structures(labels: np.ndarray, spacing: Sequence[float], total_count: int) -> None:
    """Add structures of 5 to 60 mm radius throughout the body, with label values up to `total_count`."""
    rng = np.random.default_rng(0)
    coordinates = _compute_centered_coordinates(labels.shape, spacing)
    max_offsets = np.minimum([np.inf, 70, 115], [0.9 * positions[-1] for positions in coordinates])
    max_radii = np.geomspace(60, 5, total_count - len(ORGANS))  # largest first, so that none is fully overwritten
    for label, max_radius in enumerate(max_radii, start=len(ORGANS) + 1):
        center = rng.uniform(-1, 1, 3) * max_offsets
        radii = np.maximum(max_radius * rng.uniform(0.5, 1, 3), np.multiply(spacing, 1.5))
        bbox, mask = rasterize_ellipsoid(coordinates, center, radii)
        labels[bbox][mask] = label


def _compute_centered_coordinates(shape: Sequence[int], spacing: Sequence[float]) -> list[np.ndarray]:
    return [(np.arange(size) - (size - 1) / 2) * step for size, step in zip(shape, spacing, strict=True)]
