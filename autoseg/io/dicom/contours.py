"""Conversion of masks to closed polygons. Points are array indices, so voxel centers are integers."""

from collections import defaultdict

import numpy as np


def extract_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return a (row, column) polygon for each connected component of a 2D mask, halfway between voxel centers.

    Holes are joined to their outer contour by the keyhole technique, so they are preserved whether a reader
    combines the polygons of a slice by union or by exclusive or.
    """
    from skimage.measure import find_contours

    rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    padded_mask = np.zeros((np.ptp(rows) + 3, np.ptp(columns) + 3), dtype=bool)
    padded_mask[1:-1, 1:-1] = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    contours = [contour[:-1] for contour in find_contours(padded_mask, 0.5)]
    if len(contours) > 1:
        contours = _insert_keyholes(contours, padded_mask)
    return [_remove_collinear_points(contour) + np.array([rows[0] - 1, columns[0] - 1]) for contour in contours]


def _insert_keyholes(contours: list[np.ndarray], mask: np.ndarray) -> list[np.ndarray]:
    """Connect the top of each inner contour to the next contour on its left, between two rows of voxel centers."""
    contours = [np.roll(contour, -np.lexsort(contour.T[::-1])[0], axis=0) for contour in contours]
    # An inner contour must precede the contour that it is connected to.
    contours.sort(key=lambda contour: tuple(contour[0]), reverse=True)
    keyholes_by_junction: dict[tuple[float, float], list[np.ndarray]] = defaultdict(list)
    outer_contours = []
    for contour in contours:
        row, column = int(contour[0, 0] + 0.5), int(contour[0, 1])
        if keyholes_by_junction:
            for index in reversed(np.flatnonzero([tuple(point) in keyholes_by_junction for point in contour.tolist()])):
                keyholes = keyholes_by_junction.pop(tuple(contour[index]))
                contour = np.vstack([contour[: index + 1], *keyholes, contour[index + 1 :]])
        if mask[row, column]:
            outer_contours.append(contour)
            continue
        upper_row, lower_row = mask[row - 1 : row + 1, :column]
        boundary_column = np.flatnonzero(~(upper_row & lower_row))[-1]
        corner = (row - 0.5, boundary_column + 0.5)
        if upper_row[boundary_column] != lower_row[boundary_column]:
            junction = (row - 0.5, float(boundary_column))
        else:
            junction = (float(row), boundary_column + 0.5)
        keyholes_by_junction[junction].append(np.vstack([corner, contour, contour[0], corner, junction]))
    return outer_contours


def _remove_collinear_points(contour: np.ndarray) -> np.ndarray:
    directions = np.sign(np.diff(np.concatenate([contour[-1:], contour, contour[:1]]), axis=0))
    return contour[(directions[1:] != directions[:-1]).any(axis=1)]
