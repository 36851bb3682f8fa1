"""The result of an import."""

from pathlib import Path
from typing import Any

from pydantic import Field

from autoseg.core.formatting import format_table
from autoseg.core.records import FrozenModel


class ImportRow(FrozenModel):
    """An imported case, or a patient or series that produced none.

    Attributes:
        patient_id: The DICOM PatientID.
        case: The pseudonymous case name, or None if no case was written.
        series: The series description and slice count, by channel name.
        voxels: The voxel count by structure name; 0 for a negative.
        note: Why no case was written.
        failure: The error message, if the case failed.
    """

    patient_id: str
    case: str | None = None
    series: dict[str, str]
    voxels: dict[str, int] = Field(default_factory=dict)
    note: str = ""
    failure: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "patient_id": self.patient_id,
            "case": self.case,
            "series": dict(self.series),
            "voxels": dict(self.voxels),
            "note": self.note,
            "failure": self.failure,
        }


class ImportResult(FrozenModel):
    """The result of `import_dicom`.

    Attributes:
        dataset: The dataset directory.
        aliases: The alias file, which maps ROI names to structure names.
        key: The key file, which maps case names to patient IDs.
        channels: The channel names, the reference first.
        structures: The imported structures, including those of previous imports.
        rows: One row per case, and per patient or series that produced none.
        failures: One error message per failed case or unreadable file.
    """

    dataset: Path
    aliases: Path
    key: Path
    channels: tuple[str, ...]
    structures: tuple[str, ...]
    rows: tuple[ImportRow, ...]
    failures: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        """Return the output of `autoseg import --json`."""
        return {
            "dataset": str(self.dataset),
            "aliases": str(self.aliases),
            "key": str(self.key),
            "channels": list(self.channels),
            "structures": list(self.structures),
            "rows": [row.to_json() for row in self.rows],
            "failures": list(self.failures),
        }

    def table(self) -> str:
        """Return two text tables: the series and missing structures per case, and the case counts per structure."""
        return f"{self._format_case_table()}\n\n{self._format_structure_table()}"

    def _format_case_table(self) -> str:
        table_rows = (
            [
                row.patient_id,
                row.case,
                *(row.series.get(channel) for channel in self.channels),
                len(row.voxels.keys() & self.structures),
                row.note or ", ".join(name for name in self.structures if name not in row.voxels),
            ]
            for row in self.rows
        )
        return format_table(["Patient", "Case", *self.channels, "Structures", "Missing"], table_rows)

    def _format_structure_table(self) -> str:
        case_rows = [row for row in self.rows if row.case]
        table_rows = []
        for name in sorted({name for row in case_rows for name in row.voxels}):
            voxel_counts = [row.voxels.get(name) for row in case_rows]
            nonempty_count = sum(map(bool, voxel_counts))
            note = "" if nonempty_count else "excluded"
            table_rows.append([name, nonempty_count, voxel_counts.count(0), voxel_counts.count(None), note])
        return format_table(["Structure", "Contoured", "Empty", "Unannotated", ""], table_rows)
