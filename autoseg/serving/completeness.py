"""Evidence that a settled series lacks slices. DICOM marks no end of a series, and missing end slices leave no gap."""

import numpy as np
from pydicom import Dataset

from autoseg.core.errors import InputError
from autoseg.io.dicom.grid import compute_slice_offsets
from autoseg.io.dicom.series import DicomSeries
from autoseg.serving.spool import SeriesSnapshot

_MAX_SPACING_RATIO = 1.5  # of the slice spacing to its nominal value


class IncompleteInputError(InputError):
    """Further instances can make the input complete."""


def check_series_complete(series: DicomSeries, snapshot: SeriesSnapshot, header: Dataset) -> list[str]:
    """Raise `InputError` if slices are certainly missing, and return a review flag for each sign that they may be."""
    name = f"{series.modality} series {series.uid}"
    if snapshot.refused_count:
        raise IncompleteInputError(f"{snapshot.refused_count} instance(s) of {name} were refused. Send them again.")
    if snapshot.foreign_count:
        raise IncompleteInputError(
            f"{snapshot.foreign_count} instance(s) of {name} have another PatientID or StudyInstanceUID. "
            "Send the complete series with one identity."
        )
    slice_count = series.slice_count
    # Only PET must state its number of slices. ImagesInAcquisition may span several series.
    if series.modality == "PET" and (expected_count := _get_number(header, "NumberOfSlices")) > slice_count:
        raise IncompleteInputError(f"{name} has {slice_count} of {expected_count:g} slices. Send the others.")
    doubts = _check_numbering(series, header, name, len(snapshot.digests) - len(series.files))
    if (expected_count := _get_number(header, "ImagesInAcquisition")) > slice_count:
        doubts.append(f"it has {slice_count}, but ImagesInAcquisition is {expected_count:g}")
    if not snapshot.is_released:
        doubts.append("its transfer was interrupted")
    return [f"The {series.modality} series may lack slices: {'; '.join(doubts)}"] if doubts else []


def _check_numbering(series: DicomSeries, header: Dataset, name: str, localizer_count: int) -> list[str]:
    """`DicomSeries.grid` finds irregular gaps. This also finds regular ones, such as every second slice."""
    numbers = [image_slice.instance_number for image_slice in series.slices]
    nominal_spacing = abs(_get_number(header, "SpacingBetweenSlices")) or _get_number(header, "SliceThickness")
    spacings = np.diff(compute_slice_offsets(series.slices))
    is_wide = spacings > _MAX_SPACING_RATIO * (nominal_spacing or spacings.min())
    known_numbers = sorted({number for number in numbers if number is not None})
    if len(known_numbers) < len(numbers):
        return ["its slices are further apart than their thickness"] if is_wide.all() else []
    if known_numbers[-1] - known_numbers[0] >= len(numbers) + localizer_count:
        for index in np.flatnonzero(is_wide & (np.abs(np.diff(np.array(numbers))) > 1)).tolist():
            raise IncompleteInputError(
                f"{name} has a gap of {spacings[index]:.1f} mm between InstanceNumber {numbers[index]} and "
                f"{numbers[index + 1]}. Send the missing slices."
            )
        return ["its instance numbers are not consecutive"]
    return [f"its first InstanceNumber is {known_numbers[0]}"] if known_numbers[0] > 1 + localizer_count else []


def _get_number(header: Dataset, keyword: str) -> float:
    value = header.get(keyword)
    return float(value) if isinstance(value, int | float) else 0.0
