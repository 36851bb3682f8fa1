"""Detection of outlier cases in a dataset fingerprint. docs/reference/report.md lists the rules."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from autoseg.core.errors import format_name_list
from autoseg.core.formatting import format_number
from autoseg.core.geometry import AXIS_NAMES, LEFT_RIGHT_AXIS
from autoseg.planning.fingerprint import Fingerprint
from autoseg.reporting.formatting import PHYSICAL_UNITS, DisplayUnits
from autoseg.schemas.preprocessing import ChannelConfig

MIN_OUTLIER_DETECTION_CASES = 8  # the quartiles of fewer cases are unreliable
_MIN_MAJORITY_FRACTION = 0.9
_MIN_LATERAL_OFFSET_MM = 10.0

# The quantity's name, then the channel or structure, then the axis if it has one.
type QuantityKey = tuple[str, ...]


@dataclass(frozen=True)
class DataOutlier:
    case: str
    quantity: QuantityKey
    reason: str
    ratio: float = math.inf  # to the median, at least 1; infinite for categorical findings


def find_tukey_outliers(values: Mapping[str, float], iqr_factor: float, min_deviation: float) -> list[str]:
    """Return the cases over `iqr_factor` IQRs outside the quartiles and over `min_deviation` from the median."""
    if len(values) < MIN_OUTLIER_DETECTION_CASES:
        return []
    lower_quartile, median, upper_quartile = np.percentile(list(values.values()), [25, 50, 75]).tolist()
    margin = iqr_factor * (upper_quartile - lower_quartile)
    low, high = lower_quartile - margin, upper_quartile + margin
    return [case for case, value in values.items() if not low <= value <= high and abs(value - median) > min_deviation]


def find_data_outliers(
    fingerprint: Fingerprint, channels: tuple[ChannelConfig, ...], units: DisplayUnits
) -> list[DataOutlier]:
    """Return categorical findings first, because they are likely errors, then the others by decreasing ratio."""
    structure_names = [structure.name for structure in fingerprint.structures]
    outliers = [
        *(outlier for name in structure_names for outlier in _find_laterality_outliers(fingerprint, name, units)),
        *_find_duplicate_scans(fingerprint),
        *(outlier for channel in channels for outlier in _find_intensity_outliers(fingerprint, channel)),
        *(outlier for name in structure_names for outlier in _find_size_outliers(fingerprint, name, units)),
        *_find_geometry_outliers(fingerprint, units),
    ]
    return sorted(outliers, key=lambda outlier: -outlier.ratio)


def _find_ratio_outliers(
    values: Mapping[str, float], min_ratio: float, quantity: QuantityKey, description: str, unit: str
) -> Iterator[DataOutlier]:
    values = {case: value for case, value in values.items() if value > 0}
    log_values = {case: math.log(value) for case, value in values.items()}
    cases = find_tukey_outliers(log_values, 2, math.log(min_ratio))
    median = float(np.median(list(values.values()))) if cases else 0.0
    for case in cases:
        reason = f"{description} is {format_number(values[case])} {unit} (median {format_number(median)})"
        yield DataOutlier(case, quantity, reason, max(values[case], median) / min(values[case], median))


def _find_duplicate_scans(fingerprint: Fingerprint) -> Iterator[DataOutlier]:
    cases_by_digest = defaultdict(list)
    for name, case in fingerprint.cases.items():
        cases_by_digest[case.reference.digest].append(name)
    for name, *duplicates in cases_by_digest.values():
        if duplicates:
            reason = f"Duplicate of {format_name_list(duplicates)}; they are assigned to the same fold"
            yield DataOutlier(name, ("duplicate",), reason)


def _find_geometry_outliers(fingerprint: Fingerprint, units: DisplayUnits) -> Iterator[DataOutlier]:
    reported_cases: set[str] = set()
    reference_channel = fingerprint.channels[0].name
    for quantity, table, min_ratio, description in (
        ("spacing", fingerprint.spacings, 2.5, "Spacing"),
        ("field_of_view", fingerprint.spacings * fingerprint.shapes, 2, "Field of view"),
    ):
        for axis, axis_name in enumerate(AXIS_NAMES):
            values = dict(zip(fingerprint.cases, table[:, axis].tolist(), strict=True))
            unit = f"{units.length} {axis_name}" if units == PHYSICAL_UNITS else units.length
            key = (quantity, reference_channel, axis_name)
            for outlier in _find_ratio_outliers(values, min_ratio, key, description, unit):
                if outlier.case not in reported_cases:  # one header error affects all six values
                    reported_cases.add(outlier.case)
                    yield outlier


def _find_intensity_outliers(fingerprint: Fingerprint, channel: ChannelConfig) -> Iterator[DataOutlier]:
    """Check calibrated channels only. The others are z-score normalized per scan, so their scale is irrelevant."""
    scans = {
        name: case.channels[channel.name] for name, case in fingerprint.cases.items() if channel.name in case.channels
    }
    if channel.modality == "pet":
        percentiles = {name: scan.signal_percentiles[99] for name, scan in scans.items()}
        key = ("percentile_99", channel.name)
        yield from _find_ratio_outliers(percentiles, 5, key, f"The 99th percentile of {channel.name}", "SUV")
    elif channel.modality == "ct":
        medians = {name: scan.foreground_percentiles[50] for name, scan in scans.items() if scan.foreground_percentiles}
        dataset_median = float(np.median(list(medians.values()) or 0))
        for case in find_tukey_outliers(medians, 2, 200):
            reason = (
                f"The foreground intensity of {channel.name} is {format_number(medians[case])} "
                f"(median {format_number(dataset_median)})"
            )
            yield DataOutlier(case, ("foreground_median", channel.name), reason)


def _find_size_outliers(fingerprint: Fingerprint, structure_name: str, units: DisplayUnits) -> Iterator[DataOutlier]:
    annotations = {
        name: case.structures[structure_name]
        for name, case in fingerprint.cases.items()
        if structure_name in case.structures
    }
    positives = {case: structure for case, structure in annotations.items() if structure}
    if len(positives) >= _MIN_MAJORITY_FRACTION * len(annotations):
        for case in sorted(annotations.keys() - positives.keys()):
            reason = (
                f"No {structure_name}, which {len(positives)} of {len(annotations)} cases have; "
                "training treats this case as a negative"
            )
            yield DataOutlier(case, ("absent", structure_name), reason)
    volumes = {case: structure.volume_ml * units.per_ml for case, structure in positives.items()}
    description = f"The {units.volume_quantity} of {structure_name}"
    volume_outliers = list(_find_ratio_outliers(volumes, 2, ("volume", structure_name), description, units.volume))
    yield from volume_outliers
    # An isolated voxel barely changes the volume, but can multiply the extent.
    extents = {case: max(structure.extent_mm) for case, structure in positives.items()}
    reported_cases = {outlier.case for outlier in volume_outliers}
    description = f"The extent of {structure_name}"
    for outlier in _find_ratio_outliers(extents, 2, ("extent", structure_name), description, units.length):
        if outlier.case not in reported_cases:
            yield outlier


def _find_laterality_outliers(
    fingerprint: Fingerprint, structure_name: str, units: DisplayUnits
) -> Iterator[DataOutlier]:
    positives = {
        name: structure
        for name, case in fingerprint.cases.items()
        if (structure := case.structures.get(structure_name))
    }
    if len(positives) < MIN_OUTLIER_DETECTION_CASES or units != PHYSICAL_UNITS:
        return
    offsets = np.array([structure.offset_mm[LEFT_RIGHT_AXIS] for structure in positives.values()])
    median = float(np.median(offsets))
    if abs(median) > _MIN_LATERAL_OFFSET_MM and np.mean(offsets * median > 0) >= _MIN_MAJORITY_FRACTION:
        expected_side, opposite_side = ("left", "right") if median > 0 else ("right", "left")
        for case, offset in zip(positives, offsets, strict=True):
            if offset / median < -0.5:
                reason = (
                    f"{structure_name} is on the {opposite_side}, but on the {expected_side} in most cases. "
                    "Check for swapped labels or a flipped axis"
                )
                yield DataOutlier(case, ("laterality", structure_name), reason)
