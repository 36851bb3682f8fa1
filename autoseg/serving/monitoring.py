"""The monitoring page: one self-contained HTML file without patient data."""

import itertools
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np

from autoseg.core.files import write_text
from autoseg.reporting.rendering import render_page
from autoseg.serving.control_charts import BASELINE_COUNT, RUN_LENGTH, ControlChart
from autoseg.serving.database import Database, NodeDirectory
from autoseg.serving.jobs import Job, JobState
from autoseg.serving.status import RECENT_DAYS, SECONDS_PER_DAY, NodeStatus, format_time
from autoseg.visualization.chart_data import Chart, ChartAxis, ChartSeries

_MAX_TABLE_ROWS = 200
_DAY_AXIS = ChartAxis("Days from now", -RECENT_DAYS, 0)


@dataclass(frozen=True)
class StructureCharts:
    model: str
    structure: str
    dice: ControlChart  # in percent
    added_path: ControlChart  # in mm


def read_structure_charts(database: Database) -> list[StructureCharts]:
    """Return the charts of each model version and structure. Two routes that send one result count once."""
    rows = database.fetch_rows(
        """SELECT model, structure, max(id) AS id, 100 * dice AS dice, added_path_mm
        FROM scores JOIN jobs ON job_id = id
        WHERE dice IS NOT NULL GROUP BY model, structure, series_key ORDER BY model, structure, id"""
    )
    charts = []
    for (model, structure), group in itertools.groupby(rows, lambda row: (row["model"], row["structure"])):
        job_ids, dice, added_path = zip(
            *((row["id"], row["dice"], row["added_path_mm"] or 0.0) for row in group), strict=True
        )
        charts.append(
            StructureCharts(
                model,
                structure,
                ControlChart.from_values(job_ids, dice, higher_is_better=True),
                ControlChart.from_values(job_ids, added_path, higher_is_better=False),
            )
        )
    return charts


def write_monitoring_page(directory: NodeDirectory, database: Database) -> None:
    status, now = NodeStatus.from_database(directory, database), time.time()
    latencies = [(job, job.delivered_time - job.completed_time) for job in status.jobs if job.delivered_time]
    percentiles = np.percentile([seconds for _, seconds in latencies], [50, 95]).tolist() if latencies else None
    context = {
        "title": directory.name,
        "status": status,
        "now": now,
        "latency_percentiles": percentiles,
        "volume_chart": _build_volume_chart(status.jobs, now),
        "latency_chart": _build_latency_chart(latencies, now),
        "structure_charts": read_structure_charts(database),
        "BASELINE_COUNT": BASELINE_COUNT,
        "MAX_TABLE_ROWS": _MAX_TABLE_ROWS,
        "RECENT_DAYS": RECENT_DAYS,
        "RUN_LENGTH": RUN_LENGTH,
    }
    write_text(directory.page_path, render_page("autoseg.serving", "monitoring.html", context, [format_time]))


def _build_volume_chart(jobs: list[Job], now: float) -> Chart:
    groups = {
        "Delivered": [job for job in jobs if job.delivered_time],
        "Refused or failed": [job for job in jobs if job.state in (JobState.REFUSED, JobState.FAILED)],
    }
    series = []
    for style_index, (name, members) in enumerate(groups.items()):
        counts = Counter(int((job.completed_time - now) / SECONDS_PER_DAY) for job in members)
        series.append(ChartSeries(name, style_index, line=[(day, counts[day]) for day in range(1 - RECENT_DAYS, 1)]))
    values = [count for item in series for _, count in item.line]
    return Chart("Volume", _DAY_AXIS, ChartAxis.from_values(values, "Jobs per day", include_zero=True), series)


def _build_latency_chart(latencies: list[tuple[Job, float]], now: float) -> Chart:
    points = [((job.completed_time - now) / SECONDS_PER_DAY, seconds) for job, seconds in latencies]
    y_axis = ChartAxis.from_values(
        [seconds for _, seconds in points],
        "Seconds from completion to delivery",
        include_zero=True,
        allow_logarithmic=True,
    )
    return Chart("Latency", _DAY_AXIS, y_axis, [ChartSeries("", 0, scatter=points)])
