"""The report's section on the dataset: outliers and the distributions of volumes, geometry and intensities."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoseg.core.geometry import AXIS_NAMES
from autoseg.planning.fingerprint import ChannelFingerprint, Fingerprint
from autoseg.reporting.formatting import PIXEL_UNITS, select_display_units
from autoseg.reporting.outliers import MIN_OUTLIER_DETECTION_CASES, QuantityKey, find_data_outliers
from autoseg.schemas.preprocessing import ChannelConfig
from autoseg.visualization.chart_data import ChartAxis, StripPlot

_AXIS_NAMES_2D = {1: "height", 2: "width"}
_MAX_CHANNELS = 12
_PERCENTILE_LABELS = {1: "1st percentile", 50: "Median", 99: "99th percentile"}


class _DistributionRow(NamedTuple):
    label: str
    quantity: QuantityKey
    values: Mapping[str, float]  # by case


@dataclass(frozen=True)
class DistributionTable:
    title: str
    axis: ChartAxis
    strip_plots: list[StripPlot]


class DataSection:
    def __init__(
        self, fingerprint: Fingerprint, channels: tuple[ChannelConfig, ...], patients: Mapping[str, str]
    ) -> None:
        self._fingerprint, self.channels = fingerprint, channels
        self.case_count, self.patient_count = len(fingerprint.cases), len(set(patients.values()))
        self.units = select_display_units(fingerprint)
        self.can_detect_outliers = self.case_count >= MIN_OUTLIER_DETECTION_CASES
        self.outlier_reasons: dict[str, list[str]] = {}  # by case
        self._outlier_cases: dict[QuantityKey, list[str]] = defaultdict(list)
        for outlier in find_data_outliers(fingerprint, channels, self.units):
            self.outlier_reasons.setdefault(outlier.case, []).append(outlier.reason)
            self._outlier_cases[outlier.quantity].append(outlier.case)
        self.structure_names = [structure.name for structure in fingerprint.structures]
        self.negative_counts = {name: fingerprint.count_negative_cases(name) for name in self.structure_names}
        overlapping_pairs = Counter(overlap[:2] for case in fingerprint.cases.values() for overlap in case.overlaps)
        self.overlap_counts = overlapping_pairs.most_common()

    def build_volume_table(self) -> DistributionTable:
        rows = []
        for structure_name in self.structure_names:
            volumes = {
                name: structure.volume_ml * self.units.per_ml
                for name, case in self._fingerprint.cases.items()
                if (structure := case.structures.get(structure_name))
            }
            rows.append(_DistributionRow(structure_name, ("volume", structure_name), volumes))
        return self._build_table(f"{self.units.volume_quantity.capitalize()}, {self.units.volume}", rows)

    def build_geometry_tables(self) -> Iterator[DistributionTable]:
        """Channels that always have the reference channel's shape and spacing are omitted."""
        is_2d, cases = self._fingerprint.is_2d, self._fingerprint.cases
        axis_labels = _AXIS_NAMES_2D if is_2d else dict(enumerate(AXIS_NAMES))
        scans_by_channel = {
            channel_name: scans
            for index, (channel_name, scans) in enumerate(self._iterate_channel_scans())
            if not index or any(_get_grid(scan) != _get_grid(cases[case].reference) for case, scan in scans.items())
        }
        rows: dict[str, list[_DistributionRow]] = defaultdict(list)
        for channel_name, scans in scans_by_channel.items():
            for axis, axis_label in axis_labels.items():
                label = f"{channel_name} {axis_label}" if len(scans_by_channel) > 1 else axis_label.capitalize()
                sizes, spacings = np.array([_get_grid(scan) for scan in scans.values()])[..., axis].T
                for quantity, values in (("spacing", spacings), ("field_of_view", sizes * spacings), ("shape", sizes)):
                    key = (quantity, channel_name, AXIS_NAMES[axis])
                    rows[quantity].append(_DistributionRow(label, key, dict(zip(scans, values, strict=True))))
        if self.units != PIXEL_UNITS:
            yield self._build_table("Spacing, mm", rows["spacing"])
            yield self._build_table("Field of view, mm", rows["field_of_view"])
        yield self._build_table(f"Size, {'pixels' if is_2d else 'voxels'}", rows["shape"])

    def build_intensity_tables(self) -> Iterator[DistributionTable]:
        for channel_name, scans in self._iterate_channel_scans():
            rows = [
                _DistributionRow(
                    label,
                    (f"percentile_{percentile}", channel_name),
                    {case: scan.signal_percentiles[percentile] for case, scan in scans.items()},
                )
                for percentile, label in _PERCENTILE_LABELS.items()
            ]
            foreground_medians = {
                case: scan.foreground_percentiles[50] for case, scan in scans.items() if scan.foreground_percentiles
            }
            rows.append(_DistributionRow("Foreground median", ("foreground_median", channel_name), foreground_medians))
            # A logarithmic axis is useful only if the intensity scale differs widely between scans.
            upper_percentiles = [scan.signal_percentiles[99] for scan in scans.values()]
            allow_logarithmic = max(upper_percentiles) > 30 * min(upper_percentiles)
            yield self._build_table(f"Intensities of {channel_name}", rows, allow_logarithmic)

    def _iterate_channel_scans(self) -> Iterator[tuple[str, dict[str, ChannelFingerprint]]]:
        for channel in self.channels[:_MAX_CHANNELS]:
            scans = {
                name: case.channels[channel.name]
                for name, case in self._fingerprint.cases.items()
                if channel.name in case.channels
            }
            if scans:
                yield channel.name, scans

    def _build_table(
        self, title: str, rows: list[_DistributionRow], allow_logarithmic: bool = True
    ) -> DistributionTable:
        plots = [
            StripPlot.from_values(row.label, row.values, self._outlier_cases[row.quantity])
            for row in rows
            if row.values
        ]
        extrema = [value for plot in plots for value in (plot.minimum, plot.maximum)]
        return DistributionTable(
            title, ChartAxis.from_values(extrema, title, allow_logarithmic=allow_logarithmic), plots
        )


def _get_grid(scan: ChannelFingerprint) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return scan.shape, scan.spacing
