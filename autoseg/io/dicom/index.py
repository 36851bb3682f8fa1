"""Indexing of a directory tree by patient: series, structure files and spatial registrations."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.errors import CaseError, InputError, InputErrorGroup
from autoseg.core.files import compute_content_hash
from autoseg.io.dicom.files import (
    MODALITY_BY_SOP_CLASS,
    UnreadableDicomError,
    find_dicom_files,
    get_frame_attributes,
    get_lossy_compression,
    read_dicom_header,
    translate_read_errors,
)
from autoseg.io.dicom.grid import ImageSlice, remove_reference_images
from autoseg.io.dicom.patient import DicomPatient
from autoseg.io.dicom.registration import DicomSpatialRegistration
from autoseg.io.dicom.rtstruct import RtStructFile
from autoseg.io.dicom.seg import SegFile
from autoseg.io.dicom.series import DicomSeries

if TYPE_CHECKING:
    from pydicom import Dataset

_STRUCTURE_FILE_READERS = {"RTSTRUCT": RtStructFile.from_header, "SEG": SegFile.from_header}
_NON_VOLUMETRIC_IMAGE_TYPES = {"LOCALIZER", "SCREEN SAVE", "PROJECTION IMAGE", "MIP", "REPROJECTION", "CT_SOM5 PROT"}
_NON_SCAN_MODALITIES = ("RTDOSE", "RTIMAGE", "OT", "SC", "DOC")
_LOCALIZER_PATTERN = re.compile(r"locali[sz]er|scout|surview|topogram|3.?pl(ane)?.?loc", re.IGNORECASE)
# The description marks a localizer in a series of at most this many parallel slices, or in any MR series.
_MAX_LOCALIZER_SLICE_COUNT = 9


def format_unique_name(patient_name: str, series_uid: str) -> str:
    """Return the case name of one of a patient's several scans. It is the same in every run."""
    return f"{patient_name}_{compute_content_hash(series_uid)[:8]}"


@dataclass(frozen=True)
class DicomIndex:
    patients: dict[str, DicomPatient]  # by case name
    unattributed_errors: list[UnreadableDicomError]  # for files in directories without a known patient

    @property
    def all_errors(self) -> list[UnreadableDicomError]:
        patient_errors = [error for patient in self.patients.values() for error in patient.errors]
        return list(dict.fromkeys([*self.unattributed_errors, *patient_errors]))

    def get_case_errors(self) -> list[CaseError]:
        """Return an error per patient with unreadable files. A file of no known patient has its directory as `case`."""
        errors = [CaseError(str(error.path.parent), error.code, str(error)) for error in self.unattributed_errors]
        for name, patient in self.patients.items():
            if patient.errors:
                cause = patient.errors[0] if len(patient.errors) == 1 else InputErrorGroup(patient.errors)
                errors.append(CaseError(name, UnreadableDicomError.code, str(cause)))
        return errors


def index_dicom_directory(root: Path, include_structures: bool = True) -> DicomIndex:
    """Read the header of every DICOM file at or under `root`; those of RTSTRUCT and SEG if `include_structures`."""
    builder = _DicomIndexBuilder(root, include_structures)
    paths, errors = find_dicom_files(root)
    builder.errors += [("", error) for error in errors]
    for path in paths:
        builder.add_file(path)
    return builder.build_index()


class _DicomIndexBuilder:
    def __init__(self, root: Path, include_structures: bool) -> None:
        self.root = root
        self.include_structures = include_structures
        self.patients: dict[str, DicomPatient] = {}
        # By patient, SeriesInstanceUID and FrameOfReferenceUID: the series, and whether it is uncorrected PET.
        self.series: dict[tuple[DicomPatient, str, str], tuple[DicomSeries, bool]] = {}
        self.patients_by_image_directory: dict[Path, set[DicomPatient]] = defaultdict(set)
        self.errors: list[tuple[str, UnreadableDicomError]] = []  # with the patient ID, if it was readable

    def add_file(self, path: Path) -> None:
        patient_id = ""
        try:
            with translate_read_errors(path):
                header, has_bulk_data = read_dicom_header(path)
                sop_class_uid = str(header.file_meta.get("MediaStorageSOPClassUID") or header.SOPClassUID)
                modality = MODALITY_BY_SOP_CLASS.get(sop_class_uid)
                if modality is None and len(header) > 1:
                    if has_bulk_data and header.get("Modality") not in _NON_SCAN_MODALITIES:
                        self._exclude_image(header, "not a CT, PET or MR storage class")
                    return
                if modality in _STRUCTURE_FILE_READERS and not self.include_structures:
                    return
                patient_id = _get_patient_id(header)
                if modality is None or not (has_bulk_data or modality == "REG"):
                    raise EOFError("end of file before PixelData or ROIContourSequence")
                patient = self.patients.setdefault(patient_id, DicomPatient(patient_id))
                name_parts = re.split(r"[\^=, ]", str(header.get("PatientName", "")))
                patient.identifiers |= {patient_id, str(header.get("PatientBirthDate", "")), *name_parts}
                patient.directories.add(path.parent)
                patient.instance_uids.add(str(header.get("SOPInstanceUID")))
                if modality == "REG":
                    patient.registrations.append(DicomSpatialRegistration.from_header(path, header))
                elif modality in _STRUCTURE_FILE_READERS:
                    patient.structure_files.append(_STRUCTURE_FILE_READERS[modality](path, header))
                elif slices := _build_slices(path, header):
                    series = self._get_or_create_series(patient, path, header, sop_class_uid)
                    series.unsorted_slices += slices
                    self.patients_by_image_directory[path.parent].add(patient)
                    if series.lossy_compression is None:
                        series.lossy_compression = get_lossy_compression(header)
                else:
                    self._exclude_image(header, "a localizer, projection or color image")
        except InputError as error:
            self.errors.append((patient_id, UnreadableDicomError(str(error), path)))

    def _exclude_image(self, header: Dataset, reason: str) -> None:
        """Record the image, so that a patient who has no other fails by name."""
        patient_id = _get_patient_id(header)
        patient = self.patients.setdefault(patient_id, DicomPatient(patient_id))
        entry = f"{header.get('Modality')} series {header.get('SeriesNumber') or '?'}: {reason}"
        if entry not in patient.excluded_series:
            patient.excluded_series.append(entry)

    def _get_or_create_series(
        self, patient: DicomPatient, path: Path, header: Dataset, sop_class_uid: str
    ) -> DicomSeries:
        series_uid = str(header.SeriesInstanceUID)
        # Without a FrameOfReferenceUID, a series must not count as aligned with any other.
        frame_of_reference_uid = str(header.get("FrameOfReferenceUID") or series_uid)
        key = (patient, series_uid, frame_of_reference_uid)
        if key not in self.series:
            directory_names = (self.root.resolve().name, *path.relative_to(self.root).parts[:-1])
            series = _create_series(header, frame_of_reference_uid, sop_class_uid, directory_names)
            self.series[key] = series, _is_uncorrected_pet(header)
        return self.series[key][0]

    def build_index(self) -> DicomIndex:
        for (patient, *_), (series, is_uncorrected) in self.series.items():
            series.unsorted_slices = remove_reference_images(series.unsorted_slices)
            if exclusion_reason := _get_exclusion_reason(patient, series, is_uncorrected):
                patient.excluded_series.append(f"{series.display_name}: {exclusion_reason}")
            else:
                patient.series.append(series)
        for patient in self.patients.values():
            patient.link_objects()
        unattributed_errors = []
        for patient_id, error in self.errors:
            patients = [self.patients[patient_id]] if patient_id in self.patients else self._find_patients(error.path)
            for patient in patients:
                patient.errors.append(error)
            if not patients:
                unattributed_errors.append(error)
        return DicomIndex(_assign_case_names(self.patients), unattributed_errors)

    def _find_patients(self, path: Path) -> list[DicomPatient]:
        """Return the patients with an image beside `path`, or else the only one that its directory can belong to.

        A directory of several patients' structure files, such as the output of `predict`, belongs to none of them.
        """
        if neighbors := self.patients_by_image_directory.get(path.parent):
            return list(neighbors)
        patients = [
            patient
            for patient in self.patients.values()
            if any(directory.is_relative_to(path.parent) for directory in patient.directories)
        ]
        if len(patients) != 1:
            return []
        is_root_of_patient = self.root in patients[0].directories and bool(patients[0].series)
        return patients if path.parent != self.root or is_root_of_patient else []


def _get_patient_id(header: Dataset) -> str:
    patient_id = str(header.get("PatientID") or header.get("PatientName") or "").strip()
    return patient_id or f"study_{compute_content_hash(str(header.get('StudyInstanceUID')))[:8]}"


def _assign_case_names(patients: dict[str, DicomPatient]) -> dict[str, DicomPatient]:
    """Append a hash to patient IDs that would collide on a case-insensitive file system."""
    counts = Counter(patient_id.casefold() for patient_id in patients)
    patients_by_name = {}
    for patient_id in sorted(patients):
        suffix = f"_{compute_content_hash(patient_id)[:6]}" if counts[patient_id.casefold()] > 1 else ""
        patients[patient_id].name = patient_id + suffix
        patients_by_name[patient_id + suffix] = patients[patient_id]
    return patients_by_name


def _build_slices(path: Path, header: Dataset) -> list[ImageSlice]:
    """Return no slices for a localizer or a screenshot, which may have the SeriesInstanceUID of a volume."""
    frames = get_frame_attributes(header)
    image_types = frames[0].get_code_strings("ImageType")
    is_derived_without_position = "DERIVED" in image_types and frames[0].get("ImagePositionPatient") is None
    is_color = header.get("SamplesPerPixel", 1) != 1
    if image_types & _NON_VOLUMETRIC_IMAGE_TYPES or is_derived_without_position or is_color:
        return []
    return [ImageSlice.from_frame(path, frame, index) for index, frame in enumerate(frames)]


def _create_series(
    header: Dataset, frame_of_reference_uid: str, sop_class_uid: str, directory_names: tuple[str, ...]
) -> DicomSeries:
    contrast_agent = str(header.get("ContrastBolusAgent") or "").strip().casefold()
    return DicomSeries(
        uid=str(header.SeriesInstanceUID),
        study_uid=str(header.get("StudyInstanceUID")),
        frame_of_reference_uid=frame_of_reference_uid,
        sop_class_uid=sop_class_uid,
        modality=MODALITY_BY_SOP_CLASS[sop_class_uid],
        series_number=str(header.get("SeriesNumber") or "?"),
        description=str(header.get("SeriesDescription") or header.get("ProtocolName") or ""),
        has_contrast_agent=contrast_agent not in ("", "no", "none") or bool(header.get("ContrastBolusAgentSequence")),
        directory_names=directory_names,
    )


def _is_uncorrected_pet(header: Dataset) -> bool:
    corrections = header.get("CorrectedImage")
    is_uncorrected = bool(corrections and "ATTN" not in corrections) or header.get("AttenuationCorrected") == "NO"
    return is_uncorrected and header.get("Modality") == "PT"


def _get_exclusion_reason(patient: DicomPatient, series: DicomSeries, is_uncorrected: bool) -> str | None:
    if is_uncorrected:
        return "no attenuation correction"
    if series.slice_count == 1:
        return "a single slice"
    if any(series.uid in file.referenced_series_uids for file in patient.structure_files):
        return None
    has_localizer_word = bool(_LOCALIZER_PATTERN.search(series.description))
    if not has_localizer_word and "survey" not in series.description.casefold():
        return None
    is_stack = all(map(series.unsorted_slices[0].has_same_pixel_grid, series.unsorted_slices))
    is_volume = is_stack and series.slice_count > _MAX_LOCALIZER_SLICE_COUNT
    return "a localizer" if not is_volume or (has_localizer_word and series.modality == "MR") else None
