"""DICOM series as input cases, and their segmentations as RTSTRUCT or SEG."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.core.dataset import Channel
from autoseg.core.errors import CaseError, InputError
from autoseg.core.geometry import Volume
from autoseg.core.segmentation import Segmentation
from autoseg.io.dicom.grid import transform_geometry
from autoseg.io.dicom.index import format_unique_name, index_dicom_directory
from autoseg.io.dicom.matching import find_scan_series, make_missing_channel_error, match_channels
from autoseg.io.dicom.patient import DicomPatient
from autoseg.io.dicom.registration import DicomSpatialRegistration, compute_transform, find_registrations
from autoseg.io.dicom.series import DicomSeries
from autoseg.io.dicom.writer_options import WriterOptions
from autoseg.io.images import check_overlap, sanitize_intensities

logger = logging.getLogger(__name__)

_MISMATCH_CODE = "channel_mismatch"


@dataclass(frozen=True, eq=False)
class DicomCase:
    name: str
    series: dict[str, DicomSeries]  # by channel name, the reference first
    registrations: Sequence[DicomSpatialRegistration]
    patient_name: str = ""

    @property
    def unique_name(self) -> str:
        return format_unique_name(self.patient_name, self.reference.uid)

    @property
    def reference(self) -> DicomSeries:
        return next(iter(self.series.values()))

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file that the volumes depend on."""
        return tuple(sorted({path for channel in self.series for path in self.get_channel_files(channel)}))

    def resolve_name(self, is_own_result: Callable[[str], bool | None]) -> DicomCase:
        """Return the case under the name that its result has, or else under one that replaces no other result.

        Args:
            is_own_result: Returns whether the existing result of a name is of this series, or None if there is none.
        """
        if is_own_result(self.unique_name):
            return replace(self, name=self.unique_name)
        has_patient_name = is_own_result(self.patient_name)
        if has_patient_name is None:
            return self
        return replace(self, name=self.patient_name if has_patient_name else self.unique_name)

    def get_channel_files(self, channel: str) -> list[Path]:
        series = self.series[channel]
        registrations = find_registrations(self.registrations, series, self.reference)
        return [*series.files, *(registration.path for registration in registrations)]

    def compute_reference_transform(self, channel: str) -> np.ndarray:
        """Return the 4 x 4 transform from the frame of reference of `channel` to that of the reference series."""
        series, reference = self.series[channel], self.reference
        return compute_transform(self.registrations, series, reference, f"{series} and {reference}")

    def read_channel(self, channel: str) -> Volume:
        matrix = self.compute_reference_transform(channel)
        volume = self.series[channel].read_volume()
        return Volume(volume.array, transform_geometry(volume.geometry, matrix))

    def read_volumes(self) -> dict[str, Volume]:
        """Return each channel on its native grid, in the frame of reference of the reference series."""
        volumes = {channel: self.read_channel(channel) for channel in self.series}
        reference_geometry = next(iter(volumes.values())).geometry
        for channel, volume in volumes.items():
            description = f"{self.series[channel]} (channel {channel})"
            sanitize_intensities(volume.array, description)
            check_overlap(reference_geometry, volume.geometry, description)
        return volumes

    def write_rtstruct(self, path: Path, segmentation: Segmentation, options: WriterOptions | None = None) -> str:
        from autoseg.io.dicom.rtstruct_writer import write_rtstruct

        return write_rtstruct(path, segmentation, self.reference, options or WriterOptions())

    def write_seg(self, path: Path, segmentation: Segmentation, options: WriterOptions | None = None) -> str:
        from autoseg.io.dicom.seg_writer import write_seg

        return write_seg(path, segmentation, self.reference, options or WriterOptions())


def build_case(patient: DicomPatient, channels: Sequence[Channel], reference: DicomSeries) -> DicomCase:
    """Return the case, named after the patient, whose first channel is `reference`."""
    return DicomCase(patient.name, match_channels(patient, channels, reference), patient.registrations, patient.name)


def find_dicom_cases(root: Path, channels: Sequence[Channel]) -> tuple[list[DicomCase], list[CaseError]]:
    """Return a case per series that can be the first channel, and an error for each series or patient that fails.

    A patient's only scan is named after the patient ID. For several, see `format_unique_name`.
    """
    index = index_dicom_directory(root, include_structures=False)
    cases, errors = [], index.get_case_errors()
    for patient in index.patients.values():
        if not patient.errors:
            patient_cases, patient_errors = _find_patient_cases(patient, channels)
            cases += patient_cases
            errors += patient_errors
    return cases, sorted(errors, key=lambda error: error.case)


def _find_patient_cases(patient: DicomPatient, channels: Sequence[Channel]) -> tuple[list[DicomCase], list[CaseError]]:
    outcomes: dict[DicomSeries, DicomCase | InputError] = {}
    for reference in find_scan_series(patient, channels):
        try:
            outcomes[reference] = build_case(patient, channels, reference)
        except InputError as error:
            outcomes[reference] = error
    if not outcomes:
        return [], [CaseError(patient.name, _MISMATCH_CODE, str(make_missing_channel_error(patient, channels[0].name)))]
    used_series = {
        series for case in outcomes.values() if isinstance(case, DicomCase) for series in case.series.values()
    }
    # A series that fails as a first channel is no scan of its own if it is another channel of a case.
    outcomes = {
        series: case for series, case in outcomes.items() if isinstance(case, DicomCase) or series not in used_series
    }
    cases, errors = [], []
    for reference, outcome in outcomes.items():
        name = format_unique_name(patient.name, reference.uid) if len(outcomes) > 1 else patient.name
        if isinstance(outcome, InputError):
            errors.append(CaseError(name, _MISMATCH_CODE, str(outcome)))
            continue
        cases.append(replace(outcome, name=name))
        for channel in channels:
            logger.info("%s: channel %s is %s", name, channel.name, outcome.series.get(channel.name, "absent"))
    if not errors:
        log_unused_series(patient, used_series)
    return cases, errors


def log_unused_series(patient: DicomPatient, used_series: set[DicomSeries]) -> None:
    if unused_series := [series for series in patient.series if series not in used_series]:
        logger.warning("%s: not used: %s.", patient.name, "; ".join(map(str, unused_series)))
