"""Rules for the structures: softmax groups, contralateral pairs and mirroring axes."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from autoseg.core.dataset import Structure
from autoseg.core.geometry import AXIS_NAMES, LEFT_RIGHT_AXIS
from autoseg.core.names import parse_laterality
from autoseg.planning.fingerprint import Fingerprint

# Separately contoured neighbors overlap by a few voxels. Above this fraction of either structure's volume in any
# case, the overlap is treated as intentional.
_MAX_INCIDENTAL_OVERLAP_FRACTION = 0.02


def plan_structures(fingerprint: Fingerprint) -> tuple[Structure, ...]:
    """Assign each structure, with its contralateral structure, to the first group in which it has no overlap."""
    overlapping_pairs = {
        frozenset((first_name, second_name))
        for case in fingerprint.cases.values()
        for first_name, second_name, overlap_ml in case.overlaps
        if any(
            structure and overlap_ml > _MAX_INCIDENTAL_OVERLAP_FRACTION * structure.volume_ml
            for structure in (case.structures[first_name], case.structures[second_name])
        )
    }
    contralateral_names = {
        name: contralateral_name
        for name, contralateral_name in _find_contralateral_names(fingerprint).items()
        if frozenset((name, contralateral_name)) not in overlapping_pairs
    }

    overlapping_names: defaultdict[str, set[str]] = defaultdict(set)
    for pair in overlapping_pairs:
        for name in pair:
            overlapping_names[name] |= pair
    group_by_name: dict[str, int] = {}
    for structure in fingerprint.structures:
        if structure.name in group_by_name:
            continue
        names = {structure.name, contralateral_names.get(structure.name, structure.name)}
        conflicting_groups = {
            group_by_name[other_name]
            for name in names
            for other_name in overlapping_names[name]
            if other_name in group_by_name
        }
        group_by_name |= dict.fromkeys(names, min(set(range(len(conflicting_groups) + 1)) - conflicting_groups))
    return tuple(
        structure.replace(group=group_by_name[structure.name], contralateral=contralateral_names.get(structure.name))
        for structure in fingerprint.structures
    )


def determine_mirror_axes(fingerprint: Fingerprint, structures: Sequence[Structure]) -> tuple[list[int], str]:
    """Return the anatomical axes along which mirroring preserves the data distribution, and the rationale."""
    axes, clauses = [], []
    offsets = fingerprint.stack_structure_triples([structure.name for structure in structures], "offset_mm")
    for axis in np.flatnonzero(fingerprint.shapes.max(axis=0) > 1).tolist():
        if asymmetry := _find_asymmetry(fingerprint, structures, offsets[:, :, axis], axis):
            clauses.append(f"not {AXIS_NAMES[axis]} ({asymmetry})")
            continue
        axes.append(axis)
        if axis == LEFT_RIGHT_AXIS and any(structure.contralateral for structure in structures):
            clauses.append(f"{AXIS_NAMES[axis]} (with contralateral labels swapped)")
        else:
            clauses.append(AXIS_NAMES[axis])
    return axes, "; ".join(clauses)


def _find_contralateral_names(fingerprint: Fingerprint) -> dict[str, str]:
    """Pair names that differ only in laterality if position and volume are symmetric, unlike the heart's ventricles."""
    name_by_laterality = {parse_laterality(structure.name): structure.name for structure in fingerprint.structures}
    contralateral_names: dict[str, str] = {}
    for (laterality, words), left_name in name_by_laterality.items():
        right_name = name_by_laterality.get(("R", words))
        if laterality != "L" or not right_name:
            continue
        offsets = np.array([fingerprint.compute_median(name, "offset_mm") for name in (left_name, right_name)])
        distances = np.abs(offsets[0] - offsets[1])
        asymmetry_mm = max(abs(offsets[:, LEFT_RIGHT_AXIS].sum()), *distances[:LEFT_RIGHT_AXIS])
        left_ml, right_ml = (fingerprint.compute_median(name, "volume_ml") for name in (left_name, right_name))
        if asymmetry_mm < distances[LEFT_RIGHT_AXIS] / 3 and 2 / 3 < left_ml / right_ml < 3 / 2:
            contralateral_names |= {left_name: right_name, right_name: left_name}
    return contralateral_names


def _find_asymmetry(
    fingerprint: Fingerprint, structures: Sequence[Structure], offsets: np.ndarray, axis: int
) -> str | None:
    """Describe the first asymmetry that rules out mirroring along `axis`. `offsets` is (structure, case)."""
    is_swapped = np.array([axis == LEFT_RIGHT_AXIS and bool(structure.contralateral) for structure in structures])
    for index in np.flatnonzero(~is_swapped).tolist():
        name = structures[index].name
        if axis == LEFT_RIGHT_AXIS and parse_laterality(name)[0]:
            return f"{name} has no contralateral structure"
        extent_mm = fingerprint.compute_median(name, "extent_mm")[axis]
        if _has_consistent_offset(offsets[index], extent_mm):
            return f"{name} is consistently off-center"
        # The relative position of two structures can be constant even if their absolute positions vary.
        is_ordered = _has_consistent_offset(offsets[index] - offsets[:index], extent_mm) & ~is_swapped[:index]
        if is_ordered.any():
            return f"{name} is consistently offset from {structures[int(is_ordered.argmax())].name}"
    return None


def _has_consistent_offset(offsets: np.ndarray, extent_mm: float) -> np.ndarray:
    """Test along the last axis: most offsets exceed `extent_mm` / 10, and over 80% of those have the same sign."""
    positive_count, negative_count = (offsets > extent_mm / 10).sum(axis=-1), (offsets < -extent_mm / 10).sum(axis=-1)
    offset_count = positive_count + negative_count
    is_majority = offset_count > np.isfinite(offsets).sum(axis=-1) / 2
    return is_majority & (np.abs(positive_count - negative_count) > 0.6 * offset_count)
