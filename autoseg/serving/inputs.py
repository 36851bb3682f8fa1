"""Selects the channels of a job among the series of one patient and one study."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from pydicom import Dataset
from pydicom.multival import MultiValue

from autoseg.core.dataset import Channel
from autoseg.core.errors import InputError, raise_input_errors
from autoseg.core.files import compute_content_hash
from autoseg.io.dicom.cases import DicomCase, build_case
from autoseg.io.dicom.files import read_dicom_header, translate_read_errors
from autoseg.io.dicom.index import DicomIndex, index_dicom_directory
from autoseg.io.dicom.matching import find_candidate_series, find_scan_series
from autoseg.io.dicom.patient import DicomPatient
from autoseg.io.dicom.series import DicomSeries
from autoseg.serving.completeness import IncompleteInputError, check_series_complete
from autoseg.serving.instances import normalize_patient_name
from autoseg.serving.spool import SeriesSnapshot

# Attribute patterns by channel name.
type ChannelMatch = Mapping[str, Mapping[str, str]]


class UnsuitableSeriesError(InputError):
    """The series can be no channel of the route's models."""


@dataclass(frozen=True)
class JobInput:
    case: DicomCase
    flags: list[str]

    @property
    def content_hash(self) -> str:
        """The spool names each file by its digest."""
        return compute_content_hash(
            {
                channel: sorted(path.name for path in self.case.get_channel_files(channel))
                for channel in self.case.series
            }
        )


def read_first_header(paths: Sequence[Path]) -> Dataset:
    """Return the elements of the first file that can be parsed, if any. Indexing reports a corrupt file."""
    header = Dataset()
    with suppress(InputError), translate_read_errors(Path()):
        raw_header, _ = read_dicom_header(min(paths))
        for tag in raw_header.keys():  # noqa: SIM118 (iterating over a Dataset would parse its elements)
            with suppress(Exception):
                header.add(raw_header[tag])
    return header


def match_attributes(header: Dataset, patterns: Mapping[str, str]) -> bool:
    """`patterns` are case-insensitive globs by keyword. An attribute with several values matches if any does."""
    for keyword, pattern in patterns.items():
        value = header.get(keyword)
        values = value if isinstance(value, MultiValue) else ["" if value is None else value]
        if not any(fnmatchcase(str(item).strip().casefold(), pattern.casefold()) for item in values):
            return False
    return True


@dataclass(frozen=True)
class IndexedSnapshot:
    """The series in the scope of a job. Each is in the subdirectory of `root` that is named by its key."""

    snapshots: list[SeriesSnapshot]
    index: DicomIndex
    headers: dict[str, Dataset]  # by series key

    @classmethod
    def from_directory(cls, root: Path, snapshots: list[SeriesSnapshot]) -> IndexedSnapshot:
        headers = {snapshot.key: read_first_header(list((root / snapshot.key).iterdir())) for snapshot in snapshots}
        return cls(snapshots, index_dicom_directory(root, include_structures=False), headers)

    def select_input(
        self, series_key: str, channels: Sequence[Channel], channel_match: ChannelMatch
    ) -> JobInput | None:
        """Return the case whose first channel is the series, or None if it is a further channel of another job.

        Raises:
            IncompleteInputError: A channel or a slice has not arrived.
            UnsuitableSeriesError: The series matches no channel.
            InputError: The input is unreadable, ambiguous or inconsistent.
        """
        snapshots = {snapshot.key: snapshot for snapshot in self.snapshots}
        raise_input_errors(self.index.all_errors[:1])
        if len(self.index.patients) > 1:
            raise InputError("The instances of one study name several patients. Correct them and send them again.")
        patient = self._assign_channels(next(iter(self.index.patients.values()), DicomPatient("")), channel_match)
        reference = next((series for series in patient.series if _get_series_key(series) == series_key), None)
        if reference is None:
            if refused_count := snapshots[series_key].refused_count:
                raise IncompleteInputError(f"{refused_count} instance(s) were refused. Send them again.")
            raise UnsuitableSeriesError("It is a localizer, a single slice or an uncorrected PET.")
        candidates = {channel.name: find_candidate_series(channel.name, patient.series) for channel in channels}
        candidates[channels[0].name] = find_scan_series(patient, channels)
        for name in channel_match:
            candidates[name] = [series for series in candidates[name] if name in series.directory_names]
        if not any(reference in channel_candidates for channel_candidates in candidates.values()):
            raise UnsuitableSeriesError(f"This {reference.modality} series is not {' or '.join(candidates)}.")
        if (scans := candidates[channels[0].name]) and reference not in scans:
            return None
        for index, channel in enumerate(channels):
            if not candidates[channel.name] and not (index and channel.optional):
                raise IncompleteInputError(f"No series of this patient and study matches channel {channel.name} yet.")

        case = build_case(patient, [channel for channel in channels if candidates[channel.name]], reference)
        if any(series not in candidates[name] for name, series in case.series.items() if name in channel_match):
            raise IncompleteInputError("The series that channel_match selects is not aligned with this one.")
        keys = [_get_series_key(series) for series in case.series.values()]
        if len({normalize_patient_name(self.headers[key]) for key in keys} - {""}) > 1:
            raise InputError("The channels have one PatientID but differ in PatientName. Correct it and send again.")
        flags = []
        for key, series in zip(keys, case.series.values(), strict=True):
            if sum(_get_series_key(other_series) == key for other_series in patient.series) > 1:
                raise InputError(f"Series {series.uid} has several frames of reference. Send each as its own series.")
            flags += check_series_complete(series, snapshots[key], self.headers[key])
        return JobInput(case, flags)

    def _assign_channels(self, patient: DicomPatient, channel_match: ChannelMatch) -> DicomPatient:
        """Treat each series that matches a channel's patterns as if it were in a directory of that name."""
        assigned_series = []
        for series in patient.series:
            header = self.headers[_get_series_key(series)]
            names = tuple(name for name, patterns in channel_match.items() if match_attributes(header, patterns))
            assigned_series.append(replace(series, directory_names=names))
        return replace(patient, series=assigned_series)


def _get_series_key(series: DicomSeries) -> str:
    return series.unsorted_slices[0].path.parent.name
