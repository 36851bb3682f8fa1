"""Conversion of metrics to DataFrames. pandas is an optional dependency."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError
from autoseg.evaluation.statistics import ConfidenceInterval

if TYPE_CHECKING:
    import pandas as pd


def build_dataframe(index_columns: list[str], rows: Sequence[Mapping[str, object]]) -> pd.DataFrame:
    try:
        import pandas as pd
    except ImportError as error:
        raise InputError("to_dataframe() requires pandas. Install it with `pip install pandas`.") from error
    return pd.DataFrame(rows, columns=None if rows else index_columns).set_index(index_columns)


def flatten_intervals(intervals: Mapping[str, ConfidenceInterval | None]) -> dict[str, float]:
    """Return the columns `metric`, `metric_low` and `metric_high` of each metric. An undefined value is NaN."""
    return {
        metric + suffix: getattr(interval, attribute) if interval else math.nan
        for metric, interval in intervals.items()
        for attribute, suffix in (("mean", ""), ("low", "_low"), ("high", "_high"))
    }
