"""The result of evaluating several sets of predictions against the same references."""

from typing import TYPE_CHECKING, ClassVar

from autoseg.core.formatting import format_html_table, format_table
from autoseg.evaluation.dataframes import build_dataframe
from autoseg.evaluation.differences import COMPARED_METRICS, PairedDifference, format_interval_cells
from autoseg.evaluation.statistics import MIN_BOOTSTRAP_PATIENTS
from autoseg.evaluation.summary import Summary
from autoseg.schemas.versioning import VersionedSchema

if TYPE_CHECKING:
    import pandas as pd

COMPARISON_FILE = "comparison.json"


class PredictionComparison(VersionedSchema):
    """The metrics of several sets of predictions on the same cases, as stored in comparison.json.

    Attributes:
        summaries: The metrics of each set, by the name of its directory, in the order of the arguments.
        differences: Each set minus each preceding one.
    """

    FORMAT: ClassVar[str] = "autoseg-prediction-comparison"

    summaries: dict[str, Summary]
    differences: tuple[PairedDifference, ...]

    @property
    def caveats(self) -> list[str]:
        """Why the metrics are incomplete, or their CIs unreliable."""
        caveats = [f"{name}: {summary.caveat}" for name, summary in self.summaries.items() if summary.caveat]
        if any(summary.patients < MIN_BOOTSTRAP_PATIENTS for summary in self.summaries.values()):
            caveats.append(f"With fewer than {MIN_BOOTSTRAP_PATIENTS} patients, the CIs are too narrow.")
        return caveats

    def table(self) -> str:
        """Format the comparison as text.

        Returns:
            The means over structures of each set, then the paired differences per structure, all with 95% CIs.
        """
        paragraphs = [
            f"Means over structures, with 95% CIs:\n{format_table(*self._build_table())}",
            *(
                f"Paired difference, {difference.first} minus {difference.second}:\n{difference.table()}"
                for difference in self.differences
            ),
        ]
        return "\n\n".join([*paragraphs, *self.caveats])

    def to_dataframe(self) -> pd.DataFrame:
        """Return every metric of every set as a table. This requires pandas.

        Returns:
            The columns of `Summary.to_dataframe`, indexed by `predictions` and `structure`.

        Raises:
            InputError: If pandas is not installed.
        """
        rows = [
            {"predictions": name, "structure": structure, **aggregate.to_cells()}
            for name, summary in self.summaries.items()
            for structure, aggregate in summary.structures.items()
        ]
        return build_dataframe(["predictions", "structure"], rows)

    def _repr_html_(self) -> str:
        means = format_html_table(*self._build_table(), " ".join(self.caveats))
        return means + "".join(difference._repr_html_() for difference in self.differences)

    def _build_table(self) -> tuple[list[str], list[list[object]]]:
        rows: list[list[object]] = [
            [name, summary.overall.cases, summary.overall.miss_count, *format_interval_cells(summary.overall.metrics)]
            for name, summary in self.summaries.items()
        ]
        return ["Predictions", "Cases", "Missed", *(display.heading for display in COMPARED_METRICS.values())], rows
