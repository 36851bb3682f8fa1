"""The indexed objects of one patient, and the references between them."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.io.dicom.files import UnreadableDicomError
from autoseg.io.dicom.registration import CoordinateSpace, DicomSpatialRegistration, find_registrations, get_frame_uid
from autoseg.io.dicom.series import MODALITIES, DicomSeries
from autoseg.io.dicom.structure_file import StructureFile


@dataclass(eq=False)
class DicomPatient:
    id: str
    name: str = ""  # `id`, made unique on a case-insensitive file system
    identifiers: set[str] = field(default_factory=set)  # PatientID, PatientBirthDate and the parts of PatientName
    series: list[DicomSeries] = field(default_factory=list)  # those that can be a channel
    excluded_series: list[str] = field(default_factory=list)  # the display name and exclusion reason of the others
    instance_uids: set[str] = field(default_factory=set)  # including those of excluded images
    structure_files: list[StructureFile] = field(default_factory=list)
    registrations: list[DicomSpatialRegistration] = field(default_factory=list)
    directories: set[Path] = field(default_factory=set)
    errors: list[UnreadableDicomError] = field(default_factory=list)  # for files that may belong to this patient

    def link_objects(self) -> None:
        """Resolve the references of registrations and structure files, once all series are indexed."""
        for registration in self.registrations:
            registration.link_series(self.series)
        frame_uids = {series.frame_of_reference_uid for series in self.series}
        for index, file in enumerate(self.structure_files):
            # De-identification may have replaced the file's SeriesInstanceUID or FrameOfReferenceUID but not the other
            # references.
            named_series = [series for series in self.series if series.uid in file.referenced_series_uids]
            named_series = named_series or [
                series for series in self.series if series.instance_uids & file.referenced_instance_uids
            ]
            if named_series:
                file = replace(file, referenced_series_uids=frozenset(series.uid for series in named_series))
            if len(named_series) == 1 and file.frame_of_reference_uid not in frame_uids:
                file = replace(file, frame_of_reference_uid=named_series[0].frame_of_reference_uid)
            self.structure_files[index] = file

    def are_aligned(self, first: CoordinateSpace, second: CoordinateSpace) -> bool:
        """Return whether two spaces have the same frame of reference or are linked by a registration."""
        is_same_frame = get_frame_uid(first) == get_frame_uid(second)
        return is_same_frame or bool(find_registrations(self.registrations, first, second))

    def find_referenced_series(self, file: StructureFile) -> list[DicomSeries]:
        """Return the series that `file` names; only if it names none, all series in its frame of reference."""
        return [
            series
            for series in self.series
            if series.frame_of_reference_uid == file.frame_of_reference_uid
            and (series.uid in file.referenced_series_uids or not file.referenced_series_uids)
        ]

    def get_space(self, file: StructureFile) -> CoordinateSpace:
        """Return the series that `file` was drawn on if that is unique, or else its FrameOfReferenceUID."""
        candidates = self.find_referenced_series(file)
        if file.referenced_series_uids and candidates:
            modality = min((series.modality for series in candidates), key=MODALITIES.index)
            candidates = [series for series in candidates if series.modality == modality]
        return candidates[0] if len(candidates) == 1 else file.frame_of_reference_uid

    def check_series_complete(self, file: StructureFile, series: DicomSeries) -> None:
        """Detect missing first or last slices, which leave no gap. If no UID matches, all are stale."""
        missing_uids = file.referenced_instance_uids - self.instance_uids
        has_current_uids = bool(file.referenced_instance_uids & series.instance_uids)
        if missing_uids and has_current_uids and series.slice_count < len(file.referenced_instance_uids):
            raise InputError(
                f"{file.path} references images that are missing from {series}, {len(missing_uids)} in total. "
                "Export the complete series again."
            )
