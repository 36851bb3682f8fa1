"""Out-of-distribution checks: errors for probable input mistakes, and warnings for milder deviations.

The error checks use statistics that are insensitive to the field of view, so that cropped and extended images pass.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoseg.core.geometry import Volume
from autoseg.core.records import FrozenModel
from autoseg.preprocessing.normalization import compute_signal_percentiles, has_air, subsample_volume
from autoseg.schemas.preprocessing import ChannelConfig

MinMedianMax = tuple[float, float, float]

# Physical limits of a body's length and of a scanner's slice spacing.
_MAX_EXTENT_MM = 2500.0
_MAX_SPACING_MM = 20.0

# A warning requires a value that is outside the training range by more than these margins.
_SIZE_TOLERANCE_FACTOR = 1.5
_MIN_EXTENT_FRACTION = 0.8
_UPTAKE_TOLERANCE_FACTOR = 2.0
_QUARTILE_TOLERANCE = 0.2
_SOFT_TISSUE_TOLERANCE_HU = 150
# A CT is clipped if this fraction of its voxels has its minimum, and that is above any value of air.
_MIN_CLIPPED_FRACTION, _MAX_AIR_HU = 0.02, -700

_UINT8_MAX = 255
# A foreground is brighter in one channel than in another if its median is at a percentile that is this much higher.
_MIN_PERCENTILE_DIFFERENCE = 10
_MIN_FOREGROUND_CASE_COUNT, _MIN_CONSISTENT_FRACTION = 3, 0.9


class ChannelError(NamedTuple):
    channel: str
    message: str  # a predicate that follows the channel's name, without a period
    remedy: str = ""  # a sentence without a period


@dataclass(frozen=True, eq=False)
class ImageSummary:
    shape: Sequence[int]
    spacing: Sequence[float]
    percentiles: np.ndarray  # the 0th to the 100th, of the voxels above the minimum
    foreground_median: float | None = None  # of the voxels inside the structures
    saturated_minimum: float | None = None  # the minimum, if many voxels have it

    @classmethod
    def from_volume(cls, volume: Volume) -> ImageSummary:
        values = subsample_volume(volume).array
        minimum = float(values.min())
        return cls(
            volume.geometry.shape,
            volume.geometry.spacing.tolist(),
            np.array(compute_signal_percentiles(values)),
            saturated_minimum=minimum if (values == minimum).mean() > _MIN_CLIPPED_FRACTION else None,
        )

    @property
    def sizes_mm(self) -> np.ndarray:
        """Two rows, the spacing and the extent, with a column for each axis that is longer than one voxel."""
        return np.array([self.spacing, np.multiply(self.spacing, self.shape)])[:, np.array(self.shape) > 1]

    @property
    def mean_sizes_mm(self) -> np.ndarray:
        """The geometric means of the spacing and of the extent."""
        return np.exp(np.log(self.sizes_mm).mean(axis=1))


class ChannelStatistics(FrozenModel):
    """The distribution of one channel over the training cases."""

    voxel_size_mm: MinMedianMax  # geometric mean over the axes
    extent_mm: MinMedianMax  # geometric mean over the axes
    max_spacing_mm: float
    max_extent_mm: float
    soft_tissue_hu: float | None
    intensity_spread: MinMedianMax  # 99th minus 1st percentile
    percentile_99: MinMedianMax
    air_fraction: float  # of the images, those that contain air in Hounsfield units
    histogram_features: tuple[MinMedianMax, ...]  # see _compute_histogram_features
    percentile_1: MinMedianMax | None = None

    @classmethod
    def from_summaries(cls, summaries: Sequence[ImageSummary]) -> ChannelStatistics:
        percentiles = np.array([summary.percentiles for summary in summaries])
        soft_tissue_levels = [level for row in percentiles if (level := _estimate_soft_tissue_hu(row)) is not None]
        voxel_sizes, extents = np.array([summary.mean_sizes_mm for summary in summaries]).T
        max_spacing, max_extent = np.max([summary.sizes_mm.max(axis=1) for summary in summaries], axis=0)
        histogram_features = np.array([_compute_histogram_features(row) for row in percentiles])
        return cls(
            voxel_size_mm=_compute_range(voxel_sizes),
            extent_mm=_compute_range(extents),
            max_spacing_mm=max_spacing,
            max_extent_mm=max_extent,
            soft_tissue_hu=float(np.median(soft_tissue_levels)) if soft_tissue_levels else None,
            intensity_spread=_compute_range(percentiles[:, 99] - percentiles[:, 1]),
            percentile_99=_compute_range(percentiles[:, 99]),
            air_fraction=float(np.mean([has_air(row) for row in percentiles])),
            histogram_features=tuple(map(_compute_range, histogram_features.T)),
            percentile_1=_compute_range(percentiles[:, 1]),
        )


class TrainingStatistics(FrozenModel):
    """The distribution of the training images."""

    channels: dict[str, ChannelStatistics]
    # Channel pairs whose first is clearly brighter in every 2D image. RGB channels have a common scale, unlike MR.
    brighter_pairs: tuple[tuple[str, str], ...] = ()
    # Channel pairs for which `has_brighter_foreground` holds in almost every case, and the reverse in none.
    brighter_foreground_pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_summaries(cls, cases: Sequence[Mapping[str, ImageSummary]]) -> TrainingStatistics:
        names = dict.fromkeys(name for case in cases for name in case)
        channels = {
            name: ChannelStatistics.from_summaries([case[name] for case in cases if name in case]) for name in names
        }
        pairs = [pair for pair in itertools.permutations(names, 2) if all(_is_brighter(case, *pair) for case in cases)]
        foreground_pairs = [
            pair for pair in itertools.permutations(names, 2) if _is_consistently_brighter(cases, *pair)
        ]
        return cls(channels=channels, brighter_pairs=pairs, brighter_foreground_pairs=foreground_pairs)

    def find_input_errors(
        self, summaries: Mapping[str, ImageSummary], channels: Sequence[ChannelConfig]
    ) -> Iterator[ChannelError]:
        """Detect wrong intensity units, wrong spacing units and swapped channels."""
        known_channels = [channel for channel in channels if channel.name in self.channels.keys() & summaries.keys()]
        for channel in known_channels:
            summary, statistics = summaries[channel.name], self.channels[channel.name]
            error = _find_intensity_error(summary.percentiles, channel, statistics)
            if error := error or _find_spacing_error(summary, channel, statistics):
                yield error
        for first, second in itertools.combinations([channel.name for channel in known_channels], 2):
            if self._are_swapped(summaries, first, second):
                message = f"resembles {second}, and {second} resembles {first}"
                yield ChannelError(first, message, "Check the channel order")

    def _are_swapped(self, summaries: Mapping[str, ImageSummary], first: str, second: str) -> bool:
        features = [_compute_histogram_features(summaries[name].percentiles) for name in (first, second)]
        ranges = [self.channels[name].histogram_features for name in (first, second)]
        distance, swapped_distance = (
            sum(map(_compute_histogram_distance, order, ranges, strict=True)) for order in (features, features[::-1])
        )
        is_brightness_reversed = any(
            (brighter, darker) in self.brighter_pairs and _is_brighter(summaries, darker, brighter)
            for brighter, darker in ((first, second), (second, first))
        )
        return is_brightness_reversed or distance > max(3 * swapped_distance, 3.0)


def find_geometry_warning(summary: ImageSummary, channel: ChannelConfig, statistics: ChannelStatistics) -> str | None:
    """Describe the first deviation from the training range, as a predicate that follows the channel's name.

    Finer voxels lose no information. They are suspect only with a smaller field of view, as after a wrong spacing.
    """
    voxel_size, extent = summary.mean_sizes_mm
    for quantity, size, (minimum, _, maximum) in (
        ("voxel size", voxel_size, statistics.voxel_size_mm),
        ("field of view", extent, statistics.extent_mm),
    ):
        is_too_small = (
            size < minimum / _SIZE_TOLERANCE_FACTOR and extent < _MIN_EXTENT_FRACTION * statistics.extent_mm[0]
        )
        if is_too_small or size > maximum * _SIZE_TOLERANCE_FACTOR:
            return f"has a mean {quantity} of {size:.3g} mm (training range: {minimum:.3g} to {maximum:.3g} mm)"
    if (spacing := summary.sizes_mm[0].max()) > _SIZE_TOLERANCE_FACTOR * statistics.max_spacing_mm:
        return f"has a slice spacing of {spacing:.3g} mm (training maximum: {statistics.max_spacing_mm:.3g} mm)"
    return None


def find_intensity_warning(summary: ImageSummary, channel: ChannelConfig, statistics: ChannelStatistics) -> str | None:
    """Like `find_geometry_warning`. Such a deviation invalidates the expected Dice."""
    percentiles = summary.percentiles
    if channel.modality == "ct":
        if (
            statistics.air_fraction == 1
            and (minimum := summary.saturated_minimum) is not None
            and minimum > _MAX_AIR_HU
        ):
            return f"is clipped at {minimum:.0f} HU, whereas every training image contains air"
        level, expected_level = _estimate_soft_tissue_hu(percentiles), statistics.soft_tissue_hu
        if level is not None and expected_level is not None and abs(level - expected_level) > _SOFT_TISSUE_TOLERANCE_HU:
            return _describe_soft_tissue(level, expected_level)
    elif channel.modality == "pet":
        minimum, _, maximum = statistics.percentile_99
        if not minimum / _UPTAKE_TOLERANCE_FACTOR <= percentiles[99] <= maximum * _UPTAKE_TOLERANCE_FACTOR:
            return f"has a 99th percentile of {percentiles[99]:.3g} (training range: {minimum:.3g} to {maximum:.3g})"
    else:
        min_quartiles, _, max_quartiles = np.array(statistics.histogram_features[1:]).T
        quartiles = _compute_histogram_features(percentiles)[1:]
        if np.maximum(min_quartiles - quartiles, quartiles - max_quartiles).max() > _QUARTILE_TOLERANCE:
            return "has a different contrast than every training image"
    return None


def _find_intensity_error(
    percentiles: np.ndarray, channel: ChannelConfig, statistics: ChannelStatistics
) -> ChannelError | None:
    low, high = percentiles[1], percentiles[99]
    observation = f"has intensities from {low:.4g} to {high:.4g}"
    is_ct = channel.modality == "ct" or statistics.air_fraction > 0.5
    if is_ct and _is_windowed(percentiles, statistics):
        message = f"{observation}, like a CT that was windowed for display"
        return ChannelError(channel.name, message, "Export it in Hounsfield units, and check the channel order")
    if channel.modality == "ct":
        if high - low < min(50, statistics.intensity_spread[0] / 3):
            message = f"{observation}, which is too narrow for CT"
            return ChannelError(channel.name, message, "Check the channel order and the units")
        level, expected_level = _estimate_soft_tissue_hu(percentiles), statistics.soft_tissue_hu
        # In an image that is almost all air, the histogram peak is air and is close to `low`.
        if (
            level is not None
            and expected_level is not None
            and (level > expected_level + 500 or low + 300 < level < expected_level - 500)
        ):
            remedy = "Check the rescale intercept and the channel order"
            return ChannelError(channel.name, _describe_soft_tissue(level, expected_level), remedy)
    elif has_air(percentiles) and not statistics.air_fraction:
        return ChannelError(channel.name, f"{observation}, like a CT", "Check the channel order")
    elif channel.modality == "pet":
        minimum, median, maximum = statistics.percentile_99
        if high > max(5 * maximum, 100) or percentiles[100] < minimum / 100 or percentiles[5] < -20:
            message = f"{observation} (99th percentile in training: SUV {median:.3g})"
            return ChannelError(channel.name, message, "Convert to SUV, or check the channel order")
    return None


def _is_windowed(percentiles: np.ndarray, statistics: ChannelStatistics) -> bool:
    """Whether a CT was rescaled to unsigned 8 or 16 bits, unlike the training images."""
    if percentiles[0] < 0:
        return False
    if percentiles[100] > _UINT8_MAX:
        return bool(percentiles[99] - percentiles[1] > max(10_000, 3 * statistics.intensity_spread[2]))
    has_negative_values = statistics.percentile_1 is not None and statistics.percentile_1[1] < -10
    return has_negative_values or max(statistics.intensity_spread[1], statistics.percentile_99[1]) > _UINT8_MAX


def _find_spacing_error(
    summary: ImageSummary, channel: ChannelConfig, statistics: ChannelStatistics
) -> ChannelError | None:
    """A wrong unit scales both the voxel size and the extent. Another scanner or crop changes only one of them."""
    voxel_size, extent = summary.mean_sizes_mm
    max_spacing, max_extent = summary.sizes_mm.max(axis=1)
    has_wrong_unit = any(
        _is_scale_outlier(voxel_size, statistics.voxel_size_mm, sign)
        and _is_scale_outlier(extent, statistics.extent_mm, sign)
        for sign in (1, -1)
    )
    is_too_coarse = max_spacing > max(_MAX_SPACING_MM, 2 * statistics.max_spacing_mm)
    is_too_long = (
        max_extent > max(_MAX_EXTENT_MM, 2 * statistics.max_extent_mm) and max_spacing > 2 * statistics.max_spacing_mm
    )
    if not (has_wrong_unit or is_too_coarse or is_too_long):
        return None
    spacing_text = " x ".join(f"{spacing:.3g}" for spacing in summary.sizes_mm[0])
    message = f"has a spacing of {spacing_text} mm (training median: {statistics.voxel_size_mm[1]:.3g} mm)"
    return ChannelError(channel.name, message, "Correct the spacing or its unit in the header")


def _describe_soft_tissue(level: float, expected_level: float) -> str:
    return f"has soft tissue at {level:.0f} HU (training median: {expected_level:.0f} HU)"


def _is_brighter(summaries: Mapping[str, ImageSummary], first: str, second: str) -> bool:
    if not {first, second} <= summaries.keys() or min(summaries[first].shape) > 1:
        return False
    return bool(summaries[first].percentiles.mean() > 1.25 * summaries[second].percentiles.mean() > 0)


def has_brighter_foreground(summaries: Mapping[str, ImageSummary], first: str, second: str) -> bool:
    """Compare the percentile of the foreground's median in two channels, which is independent of their scales."""
    ranks = [
        np.searchsorted(summary.percentiles, summary.foreground_median)
        for name in (first, second)
        if (summary := summaries.get(name)) and summary.foreground_median is not None
    ]
    return len(ranks) == 2 and bool(ranks[0] - ranks[1] >= _MIN_PERCENTILE_DIFFERENCE)


def _is_consistently_brighter(cases: Sequence[Mapping[str, ImageSummary]], first: str, second: str) -> bool:
    positive_cases = [
        case
        for case in cases
        if all(name in case and case[name].foreground_median is not None for name in (first, second))
    ]
    brighter_count = sum(has_brighter_foreground(case, first, second) for case in positive_cases)
    if brighter_count < max(_MIN_FOREGROUND_CASE_COUNT, _MIN_CONSISTENT_FRACTION * len(positive_cases)):
        return False
    return not any(has_brighter_foreground(case, second, first) for case in positive_cases)


def _estimate_soft_tissue_hu(percentiles: np.ndarray) -> float | None:
    """Find the highest 60 HU interval that contains 5% of the voxels. Bone is too widely distributed to qualify."""
    lower, upper = percentiles[:-5], percentiles[5:]
    peak_indices = np.flatnonzero((upper - lower < 60) & (upper < percentiles[-1]))
    return float(percentiles[peak_indices[-1] + 2]) if peak_indices.size else None


def _compute_histogram_features(percentiles: np.ndarray) -> np.ndarray:
    """Return the logarithm of the intensity spread, and the relative positions of the three quartiles within it."""
    spread = max(percentiles[99] - percentiles[1], 1e-12)
    return np.array([np.log(spread), *((percentiles[[25, 50, 75]] - percentiles[1]) / spread)])


def _compute_histogram_distance(features: np.ndarray, ranges: Sequence[MinMedianMax]) -> float:
    """Measure from the median in half-widths of the training range, which have lower bounds because scanners vary."""
    minimum, median, maximum = np.array(ranges).T
    return float((np.abs(features - median) / np.maximum((maximum - minimum) / 2, [0.3, 0.05, 0.05, 0.05])).max())


def _is_scale_outlier(value: float, training_range: MinMedianMax, sign: int) -> bool:
    """Whether `value` is over half a decade from the median and outside the range: above if `sign` is 1, else below."""
    median, extreme = training_range[1], training_range[1 + sign]
    return bool(sign * np.log10(value / median) > 0.5 and sign * np.log(value / extreme) > np.log(1.5))


def _compute_range(values: np.ndarray) -> MinMedianMax:
    minimum, median, maximum = (float(f"{value:.5g}") for value in np.percentile(values, [0, 50, 100]))
    return minimum, median, maximum
