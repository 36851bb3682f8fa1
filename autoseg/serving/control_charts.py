"""Shewhart charts of individual values, with limits from the first cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from autoseg.core.formatting import format_number
from autoseg.visualization.chart_data import Chart, ChartAxis, ChartSeries, LabeledPoint

BASELINE_COUNT = 20
RUN_LENGTH = 9  # Nelson's second rule
_SIGMAS_PER_MOVING_RANGE = 3 / 1.128  # three standard deviations; 1.128 is d2 for ranges of two values
_MAX_PLOTTED_POINTS = 200


@dataclass(frozen=True)
class ControlChart:
    """Only deterioration signals. `center` and `limit` are None until the baseline is complete."""

    job_ids: Sequence[int]
    values: Sequence[float]
    center: float | None
    limit: float | None
    signal_indices: list[int]

    @classmethod
    def from_values(cls, job_ids: Sequence[int], values: Sequence[float], higher_is_better: bool) -> ControlChart:
        """The limits stay fixed after the baseline, so that a slow drift cannot widen them."""
        if len(values) < BASELINE_COUNT:
            return cls(job_ids, values, None, None, [])
        center, direction = fmean(values[:BASELINE_COUNT]), -1 if higher_is_better else 1
        margin = _SIGMAS_PER_MOVING_RANGE * float(np.abs(np.diff(values[:BASELINE_COUNT])).mean())
        signal_indices, run_length = [], 0
        for index, value in enumerate(values):
            deterioration = round(direction * (value - center), 9)
            run_length = run_length + 1 if deterioration > 0 else 0
            if deterioration > margin or run_length >= RUN_LENGTH:
                signal_indices.append(index)
        return cls(job_ids, values, center, center + direction * margin, signal_indices)

    @property
    def has_recent_signal(self) -> bool:
        return any(index >= len(self.values) - RUN_LENGTH for index in self.signal_indices)

    def to_chart(self, title: str, y_title: str) -> Chart:
        indices = range(len(self.values))[-_MAX_PLOTTED_POINTS:]
        first, last = indices.start, max(indices.stop + 1, BASELINE_COUNT)
        levels = {"Baseline mean": self.center, "Control limit": self.limit}
        series = [
            ChartSeries(name, style_index, line=[(first, level), (last, level)])
            for style_index, (name, level) in enumerate(levels.items())
            if level is not None
        ]
        points = [
            LabeledPoint(
                index + 1,
                self.values[index],
                f"Job {self.job_ids[index]}: {format_number(self.values[index])}",
                index in self.signal_indices,
            )
            for index in indices
        ]
        y_axis = ChartAxis.from_values([point.y for point in points] + [item.line[0][1] for item in series], y_title)
        return Chart(title, ChartAxis("Approved case", first, last), y_axis, series or [ChartSeries("", 0)], points)
