"""The key file of an imported dataset: the identity of each case, and of the structure files of its masks."""

from collections.abc import Collection, Iterable
from itertools import count

from pydantic import Field

from autoseg.core.records import FrozenModel
from autoseg.schemas.versioning import VersionedSchema


class StructureFileRecord(FrozenModel):
    """What a later import needs to choose between this file and its own."""

    uid: str = ""
    is_approved: bool = False
    timestamp: str = ""
    structures: tuple[str, ...]


class PseudonymEntry(FrozenModel):
    patient_id: str
    cases: dict[str, str] = Field(default_factory=dict)  # the reference channel's SeriesInstanceUID by case name


class PseudonymMap(VersionedSchema):
    """It is stored outside the dataset. Entries are never removed, so a pseudonym is never reassigned."""

    FORMAT = "autoseg import key"

    patients: dict[str, PseudonymEntry] = Field(default_factory=dict)
    structure_files: dict[str, list[StructureFileRecord]] = Field(default_factory=dict)  # by case name

    @property
    def patient_by_case(self) -> dict[str, str]:
        return {case_name: pseudonym for pseudonym, entry in self.patients.items() for case_name in entry.cases}

    @property
    def case_by_series(self) -> dict[tuple[str, str], str]:
        """The case name by patient ID and SeriesInstanceUID."""
        return {(entry.patient_id, uid): name for entry in self.patients.values() for name, uid in entry.cases.items()}

    def assign_pseudonyms(self, scans: Iterable[tuple[str, str]]) -> None:
        """Add a case name for each new pair of patient ID and SeriesInstanceUID."""
        pseudonym_by_id = {entry.patient_id: pseudonym for pseudonym, entry in self.patients.items()}
        for patient_id, series_uid in scans:
            if patient_id not in pseudonym_by_id:
                pseudonym_by_id[patient_id] = _find_unused_name("patient", 3, self.patients)
                self.patients[pseudonym_by_id[patient_id]] = PseudonymEntry(patient_id=patient_id)
            cases = self.patients[pseudonym_by_id[patient_id]].cases
            if series_uid not in cases.values():
                cases[_find_unused_name(f"{pseudonym_by_id[patient_id]}_scan", 1, cases)] = series_uid


def _find_unused_name(prefix: str, digit_count: int, used_names: Collection[str]) -> str:
    candidates = (f"{prefix}{index:0{digit_count}}" for index in count(len(used_names) + 1))
    return next(name for name in candidates if name not in used_names)
