"""Rules from the connected components of the labels: which structures are lesions, and where the others can be."""

import math
import re

import numpy as np

from autoseg.core.geometry import EDGE_NAMES
from autoseg.core.names import is_anatomical_term, parse_laterality, split_words
from autoseg.planning.fingerprint import Fingerprint
from autoseg.schemas.postprocessing import MAX_TILT_SLOPE, ComponentPrior, RelativeRegion

# A label has several components if this fraction of its volume is outside the largest. A second lesion can be much
# smaller than the first, so unless the structure is an organ, this mean size of the other components suffices too.
_MAX_CONNECTED_SECONDARY_FRACTION = 0.05
_MIN_LESION_VOXELS = 8
_LESION_NAME = re.compile(
    r"[gcpi]tv|l[eéä]sion|tumou?r|tumeur|metast|\b(?:mets?|lns?|hcc|wmh|ggo)\b|cancer|carcinoma|sarcoma|glioma|"
    r"omas?\b|nodul|node|cyst|polyp|infarct|stroke|o?edema|ha?emorrhage|bleed|plaque|mass\b|necro|enhanc|fracture|"
    r"stone|embol|aneurysm|thromb|calcif|abscess|effusion|infect|ulcer|target",
    re.IGNORECASE,
)
# In addition to the organs for which `core.names` has a standard name.
_ORGAN_WORD = re.compile(
    r"trachea|bronch(?:us|i)|spleen|stomach|pancreas|duodenum|colon|bowel|adrenal|uterus|gland|femur|hippocampus|"
    r"myo(?:cardium)?|ventricle|atrium|m?[lr]vc?|inferior|superior|anterior|posterior|vena|cava|artery|vein"
)
# An anatomical structure is in most patients, at a similar size. The ratio is of the 90th to the 10th percentile.
_MIN_ANATOMICAL_CASES = 5
_MIN_ANATOMICAL_PRESENCE = 0.8
_MAX_ANATOMICAL_VOLUME_RATIO = 8.0
_MIN_MULTIFOCAL_CASE_FRACTION = 0.25
_MAX_ANCHOR_COUNT = 3
_EXTENT_MARGIN = 1.25
# Along an axis on which most training scans truncate a structure, a wider scan may show this many times more of it.
_TRUNCATED_EXTENT_FACTOR = 4.0


def has_second_component(name: str, component_count: int, largest_voxels: float, total_voxels: float) -> bool:
    """Return whether one label of the structure `name` has a further component that is not annotation noise."""
    secondary_voxels = total_voxels - largest_voxels
    has_lesion_size = component_count > 1 and round(secondary_voxels / (component_count - 1)) >= _MIN_LESION_VOXELS
    return secondary_voxels > _MAX_CONNECTED_SECONDARY_FRACTION * total_voxels or (
        has_lesion_size and not _is_organ_name(name)
    )


def is_multifocal(fingerprint: Fingerprint, name: str) -> bool:
    """Return whether the structure consists of lesions, of which a patient often has several."""
    is_disconnected = [
        components.largest_ml < (1 - _MAX_CONNECTED_SECONDARY_FRACTION) * instance.volume_ml
        for instance in fingerprint.get_structure_fingerprints(name)
        if (components := instance.components)
    ]
    fraction = sum(is_disconnected) / max(len(is_disconnected), 1)
    return fraction >= _MIN_MULTIFOCAL_CASE_FRACTION and not _has_anatomical_statistics(fingerprint, name)


def compute_lesion_thickness_mm(fingerprint: Fingerprint, name: str) -> float:
    """Return the mean run length of a sphere with the volume of the typical case's median component."""
    instances = fingerprint.get_structure_fingerprints(name)
    volume_ml = np.median([instance.components.median_ml for instance in instances if instance.components])
    return float(2 / 3 * np.cbrt(6000 * volume_ml / np.pi))


def learn_component_priors(fingerprint: Fingerprint) -> dict[str, ComponentPrior]:
    """Return a prior for each anatomical structure. Lesions get none, as the next patient may have one more.

    `fingerprint` must hold only training cases.
    """
    counts_by_name = {
        structure.name: _count_components(fingerprint, structure.name)
        for structure in fingerprint.structures
        if _has_anatomical_statistics(fingerprint, structure.name)
    }
    # A varying component count identifies lesions, whatever their name. The label of an organ can be in fragments.
    names = [
        name for name, counts in counts_by_name.items() if len(set(counts)) == 1 or (counts and _is_organ_name(name))
    ]
    if not names:
        return {}
    offsets, extents = (fingerprint.stack_structure_triples(names, field) for field in ("offset_mm", "extent_mm"))
    spreads = _compute_relative_spreads(offsets[..., 1:] if fingerprint.is_2d else offsets)
    max_extents = np.nanmax(extents, axis=1)
    max_extents[[_find_truncated_axes(fingerprint, name) for name in names]] *= _TRUNCATED_EXTENT_FACTOR
    priors = {}
    for index, name in enumerate(names):
        is_fixed = spreads[index] < np.nanmedian(extents[index], axis=0).max() / 3
        if not is_fixed.any():  # it has no typical location, as a lesion with an unknown name
            continue
        anchors = np.argsort(spreads[index], kind="stable")[: is_fixed.sum()]
        regions = []
        for anchor in anchors[anchors != index][:_MAX_ANCHOR_COUNT].tolist():
            relative_offsets = offsets[index] - offsets[anchor]
            # A truncated field of view moves the anchor's centroid by up to half its extent.
            margin = max_extents[index] + max_extents[anchor] / 2
            margin += MAX_TILT_SLOPE * np.linalg.norm(np.nanmedian(relative_offsets, axis=0))
            min_mm, max_mm = np.nanmin(relative_offsets, axis=0) - margin, np.nanmax(relative_offsets, axis=0) + margin
            regions.append(RelativeRegion(anchor=names[anchor], min_mm=min_mm.round(), max_mm=max_mm.round()))
        # A rare second component is an annotation error in a volume, but true anatomy in a cross-section.
        disconnected_fraction = np.mean(np.array(counts_by_name[name]) > 1)
        priors[name] = ComponentPrior(
            is_connected=bool(disconnected_fraction <= (0 if fingerprint.is_2d else 0.05)),
            max_extent_mm=np.ceil(_EXTENT_MARGIN * max_extents[index]),
            regions=regions,
        )
    return priors


def _has_anatomical_statistics(fingerprint: Fingerprint, name: str) -> bool:
    instances = fingerprint.get_structure_fingerprints(name)
    if len(instances) < _MIN_ANATOMICAL_CASES or _LESION_NAME.search(" ".join([name, *split_words(name)])):
        return False
    low, high = np.percentile([instance.volume_ml for instance in instances], [10, 90])
    presence = len(instances) / (len(instances) + fingerprint.count_negative_cases(name))
    return bool(presence >= _MIN_ANATOMICAL_PRESENCE and high / low <= _MAX_ANATOMICAL_VOLUME_RATIO)


def _is_organ_name(name: str) -> bool:
    """Every word must be anatomical, since `liver_HCC` is a lesion."""
    _, words = parse_laterality(name)
    singular_words = [word if is_anatomical_term(word) else re.sub("(?<=[^u])s$", "", word) for word in words]
    return is_anatomical_term("".join(words)) or (
        bool(words) and all(is_anatomical_term(word) or _ORGAN_WORD.fullmatch(word) for word in singular_words)
    )


def _count_components(fingerprint: Fingerprint, name: str) -> list[int]:
    """Return a count per label whose components were measured. It is 1 if all but the largest are noise."""
    counts = []
    for case in fingerprint.cases.values():
        if (instance := case.structures.get(name)) and (components := instance.components):
            voxel_ml = math.prod(case.reference.spacing) / 1000
            voxel_counts = components.largest_ml / voxel_ml, instance.volume_ml / voxel_ml
            counts.append(components.count if has_second_component(name, components.count, *voxel_counts) else 1)
    return counts


def _find_truncated_axes(fingerprint: Fingerprint, name: str) -> list[bool]:
    edges = [set(instance.touched_edges or ()) for instance in fingerprint.get_structure_fingerprints(name)]
    return [2 * sum(not touched.isdisjoint(axis_edges) for touched in edges) > len(edges) for axis_edges in EDGE_NAMES]


def _compute_relative_spreads(offsets: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each structure's offset from each other one, as the median over the axes.

    `offsets` is (structure, case, axis). The diagonal is relative to the body. Pairs with too few cases are infinite.
    """
    is_present = np.isfinite(offsets[:, :, 0]).astype(float)
    case_counts = is_present @ is_present.T
    divisors, variances = np.maximum(case_counts, 1), []
    for values in np.nan_to_num(offsets).transpose(2, 0, 1):
        sums, square_sums = values @ is_present.T, values**2 @ is_present.T
        variances.append(
            (square_sums + square_sums.T - 2 * values @ values.T) / divisors - ((sums - sums.T) / divisors) ** 2
        )
    spreads = np.median(np.sqrt(np.maximum(variances, 0)), axis=0)
    np.fill_diagonal(spreads, np.median(np.nanstd(offsets, axis=1), axis=1))
    return np.where(case_counts >= _MIN_ANATOMICAL_CASES, spreads, np.inf)
