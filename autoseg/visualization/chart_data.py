"""The content of the report's charts, in data units. `charts` renders it; this module does not import matplotlib."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from autoseg.core.formatting import format_number

type Points = Sequence[tuple[float, float]]

_MAX_STRIP_OUTLIERS = 8


@dataclass(frozen=True)
class ChartAxis:
    title: str
    low: float
    high: float
    is_logarithmic: bool = False

    @classmethod
    def from_values(
        cls, values: Sequence[float], title: str, *, include_zero: bool = False, allow_logarithmic: bool = False
    ) -> Self:
        """Enclose `values` with a margin. If allowed, the scale is logarithmic when they span over a decade."""
        low, high = (float(np.min(values)), float(np.max(values))) if len(values) else (0.0, 1.0)
        if allow_logarithmic and high > 10 * low > 0:
            return cls(title, low / 1.2, high * 1.2, is_logarithmic=True)
        low = min(low, 0) if include_zero else low
        margin = max(0.05 * (high - low), 0.02 * abs(high)) or 1.0
        return cls(title, low if include_zero and not low else low - margin, high + margin)


DICE_AXIS = ChartAxis("Dice %", 0, 100)


@dataclass(frozen=True)
class LabeledPoint:
    x: float
    y: float
    tooltip: str
    is_outlier: bool = False


@dataclass(frozen=True)
class ChartSeries:
    name: str
    style_index: int  # selects the color and the dash pattern
    line: Points = ()
    scatter: Points = ()


@dataclass(frozen=True)
class Chart:
    title: str
    x_axis: ChartAxis
    y_axis: ChartAxis
    series: list[ChartSeries] = field(default_factory=list)
    labeled_points: list[LabeledPoint] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class StripPlot:
    """The distribution of one quantity over the cases."""

    name: str
    sorted_values: np.ndarray
    minimum: float
    lower_quartile: float
    median: float
    upper_quartile: float
    maximum: float
    outliers: dict[str, float]  # by tooltip

    @classmethod
    def from_values(cls, name: str, values: Mapping[str, float], outlier_cases: Iterable[str] = ()) -> Self:
        """`values` is keyed by case name. Of `outlier_cases`, those furthest from the median are kept."""
        sorted_values = np.sort(list(values.values()))
        minimum, lower_quartile, median, upper_quartile, maximum = np.percentile(
            sorted_values, [0, 25, 50, 75, 100]
        ).tolist()
        cases = sorted(values.keys() & outlier_cases, key=lambda case: (-abs(values[case] - median), case))
        outliers = {f"{case}: {format_number(values[case])}": values[case] for case in cases[:_MAX_STRIP_OUTLIERS]}
        return cls(name, sorted_values, minimum, lower_quartile, median, upper_quartile, maximum, outliers)

    @property
    def case_count(self) -> int:
        return len(self.sorted_values)
