"""Matching of a patient's series to channels and to structure files."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from autoseg.core.dataset import Channel
from autoseg.core.errors import InputError
from autoseg.core.names import parse_modalities
from autoseg.io.dicom.patient import DicomPatient
from autoseg.io.dicom.registration import CoordinateSpace, get_frame_uid
from autoseg.io.dicom.series import MODALITIES, DicomSeries
from autoseg.io.dicom.structure_file import StructureFile

logger = logging.getLogger(__name__)

# For a name that denotes several modalities: "PET_CT" is PET.
_MODALITY_PRECEDENCE = ("PET", "CT", "MR")
# The first match wins: "T2 FLAIR" is FLAIR, "T1 FLAIR" is T1, and "DWI ADC" is ADC.
_WEIGHTING_PATTERNS = {
    "ADC": r"d?adc",
    "DWI": r"dwi|dti|diff(usion)?|trace|hbv",
    "T1": r"[es]?t1[a-z]*|mprage|f?spgr|bravo|vibe",
    "FLAIR": r"(t2)?flair|t2f|fluid",
    "T2": r"[es]?t2[a-z]*",
    "PD": r"pdw?",
}
# Words of a channel name that are not searched for in SeriesDescription, unlike "neck", "simCT" or "STIR".
_STOP_WORD_PATTERN = "|".join([r"pet|pt|suv(bw)?|fdg|psma|(ce|nc|cb|p)?ct|cta|mri?", *_WEIGHTING_PATTERNS.values()])
_CONTRAST_PATTERN = r"t1w?(c|ce|gd)|cect|cta|ce|c|gd|gado?|post|contrast|km"
_NEGATION_PATTERN = r"non|no|without|wo|ohne|sans"
_NO_CONTRAST_PATTERN = rf"pre|native?|ncct|{_NEGATION_PATTERN}"
# Separates the words of "T1post" and "precontrast".
_COMPOUND_PATTERN = re.compile(r"(?<=t1)(pre|post)|(?<![a-z])(pre|post|non)(?=contrast|gad|gd)")
_WITHOUT_PATTERN = re.compile(r"\bw/o\b|(?<= )-c\b|\bc-(?!\w)")
# "C-spine", "no fat suppression" and "post-op" do not refer to a contrast agent.
_TREATMENT_PATTERN = r"op|surg|resect|biops|bx|treat|tx|therap|chemo|c?rt|xrt|srs|rad|irrad|plan|impl|sat|scan|norm"
_FALSE_CONTRAST_PATTERN = re.compile(
    rf"(?<![a-z])(c.?spine|({_NEGATION_PATTERN}).?(fs|fat|moco|angio)|(pre|post)[\W_]*({_TREATMENT_PATTERN})[a-z]*)"
)


def _tokenize_text(text: str) -> list[str]:
    """Split at separators only, so that "T1c" and "T2W" stay single tokens."""
    return re.findall(r"[^\W_]+", text.casefold())


def _has_token(text: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, token) for token in _tokenize_text(text))


def _parse_weighting(text: str) -> str | None:
    return next((weighting for weighting, pattern in _WEIGHTING_PATTERNS.items() if _has_token(text, pattern)), None)


def _get_channel_modality(channel_name: str) -> str | None:
    # Case folding prevents a split inside a token such as "SUVbw" in "SUVbw_early".
    modalities = parse_modalities(channel_name) | parse_modalities(channel_name.casefold())
    default = "MR" if _parse_weighting(channel_name) else None
    return next((modality for modality in _MODALITY_PRECEDENCE if modality in modalities), default)


def _parse_contrast(text: str) -> bool | None:
    """Return whether `text` denotes contrast enhancement, or None if it does not specify it."""
    text = _FALSE_CONTRAST_PATTERN.sub(" ", _WITHOUT_PATTERN.sub("without", text.casefold()))
    text = _COMPOUND_PATTERN.sub(r" \g<0> ", text)
    if re.search(r"\+ ?(c|gd|km)(?![a-z])", text):
        return True
    if _has_token(text, _NO_CONTRAST_PATTERN):
        return None if _has_token(text, "post") else False
    return True if _has_token(text, _CONTRAST_PATTERN) else None


def _is_contrast_enhanced(series: DicomSeries) -> bool:
    """SeriesDescription takes precedence, because ContrastBolusAgent may be set in every series of a study."""
    described_contrast = _parse_contrast(series.description)
    return series.has_contrast_agent if described_contrast is None else described_contrast


def _propose_mr_channel_name(series: DicomSeries) -> str | None:
    """Return a name such as MR_T2 or MR_T1c, or None if the weighting is unknown."""
    weighting = _parse_weighting(series.description)
    if weighting == "T1" and _is_contrast_enhanced(series):
        return "MR_T1c"
    return f"MR_{weighting}" if weighting else None


def find_candidate_series(channel_name: str, available_series: Sequence[DicomSeries]) -> list[DicomSeries]:
    """Return the series that match `channel_name` equally well: by their directory, or else by their header."""
    return _match_directories(channel_name, available_series) or _match_headers(channel_name, available_series)


def _match_modality(channel_name: str, available_series: Sequence[DicomSeries]) -> list[DicomSeries]:
    modality = _get_channel_modality(channel_name)
    return [series for series in available_series if modality in (None, series.modality)]


def _match_directories(channel_name: str, available_series: Sequence[DicomSeries]) -> list[DicomSeries]:
    tokens, candidates = _tokenize_text(channel_name), _match_modality(channel_name, available_series)
    return [series for series in candidates if tokens in map(_tokenize_text, series.directory_names)]


def _match_headers(channel_name: str, available_series: Sequence[DicomSeries]) -> list[DicomSeries]:
    tokens, weighting = _tokenize_text(channel_name), _parse_weighting(channel_name)
    candidates = _match_modality(channel_name, available_series)
    if weighting:
        candidates = [series for series in candidates if _parse_weighting(series.description) == weighting]
    contrast = _parse_contrast(channel_name)
    if weighting == "T1" or contrast is not None:
        contrast_matches = [series for series in candidates if _is_contrast_enhanced(series) == bool(contrast)]
        if contrast_matches or weighting:
            candidates = contrast_matches
    qualifiers = {token for token in tokens if not re.fullmatch(_STOP_WORD_PATTERN, token)}
    return [series for series in candidates if qualifiers <= set(_tokenize_text(series.description))] or candidates


def find_scan_series(patient: DicomPatient, channels: Sequence[Channel]) -> list[DicomSeries]:
    """Return every series that can be the first channel. A directory's name adds series but never excludes one."""
    name = channels[0].name
    matches = set(_match_directories(name, patient.series))
    # Per study and frame of reference, so that the better description of one scan does not hide another scan.
    sessions = defaultdict(list)
    for series in patient.series:
        if not any(_match_directories(channel.name, [series]) for channel in channels[1:]):
            sessions[series.study_uid, series.frame_of_reference_uid].append(series)
    for session_series in sessions.values():
        matches.update(_match_headers(name, session_series))
    return [series for series in patient.series if series in matches]


def _find_aligned_candidates(
    patient: DicomPatient, channel_name: str, space: CoordinateSpace, available_series: Sequence[DicomSeries]
) -> list[DicomSeries]:
    """Return the candidates that are aligned with `space`, preferring its frame of reference and then its study."""
    aligned_series = [series for series in available_series if patient.are_aligned(series, space)]
    candidates = find_candidate_series(channel_name, aligned_series)
    candidates = [series for series in candidates if get_frame_uid(series) == get_frame_uid(space)] or candidates
    if isinstance(space, DicomSeries):
        candidates = [series for series in candidates if series.study_uid == space.study_uid] or candidates
    if len(candidates) == 1 and _match_directories(channel_name, candidates):
        for other_series in set(_match_headers(channel_name, aligned_series)) - {candidates[0], space}:
            logger.warning(
                'Channel "%s" is %s, because of its directory, and not %s.', channel_name, candidates[0], other_series
            )
    return candidates


def _select_series(
    patient: DicomPatient, channel: Channel, reference: DicomSeries, scans: Sequence[DicomSeries]
) -> DicomSeries | None:
    def get_affinity(series: DicomSeries, scan: DicomSeries) -> tuple[bool, bool, bool]:
        is_same_frame = series.frame_of_reference_uid == scan.frame_of_reference_uid
        return is_same_frame, patient.are_aligned(series, scan), series.study_uid == scan.study_uid

    # A series that is closer to another of the patient's scans is used only through a registration.
    own_series = [
        series
        for series in patient.series
        if all(get_affinity(series, reference) >= get_affinity(series, scan) for scan in scans if scan is not series)
    ]
    candidates = (
        _find_aligned_candidates(patient, channel.name, reference, own_series)
        or _find_aligned_candidates(patient, channel.name, reference, patient.series)
        or find_candidate_series(channel.name, own_series)
    )
    if len(candidates) > 1:
        raise InputError(
            f'{len(candidates)} series match channel "{channel.name}": {"; ".join(map(str, candidates))}. '
            f'Keep one, or move only the correct one to a directory named "{channel.name}".'
        )
    if not candidates and not channel.optional:
        raise make_missing_channel_error(patient, channel.name)
    return candidates[0] if candidates else None


def make_missing_channel_error(patient: DicomPatient, channel_name: str) -> InputError:
    series_list = "; ".join([*map(str, patient.series), *patient.excluded_series]) or "no image series"
    return InputError(
        f'no series matches channel "{channel_name}". Found: {series_list}. Export the series, with a registration if '
        f'it is of another scan, or move one of these to a directory named "{channel_name}".'
    )


def match_channels(
    patient: DicomPatient, channels: Sequence[Channel], reference: DicomSeries
) -> dict[str, DicomSeries]:
    """Return the series by channel name, `reference` first. Optional channels without a series are omitted."""
    scans = find_scan_series(patient, channels)
    series_by_channel: dict[str, DicomSeries] = {}
    for index, channel in enumerate(channels):
        series = _select_series(patient, channel, reference, scans) if index else reference
        for other_name, other_series in series_by_channel.items():
            if other_series is series:
                raise InputError(
                    f'{series} matches both channel "{other_name}" and channel "{channel.name}". '
                    "Move each series to a directory named after its channel."
                )
        if series:
            series_by_channel[channel.name] = series
    return series_by_channel


def propose_channels(patients: Iterable[DicomPatient]) -> list[str]:
    """Return channel names for the series that are aligned with a structure file, the most often referenced first."""
    series_by_patient = {
        patient: [
            series
            for series in patient.series
            if any(patient.are_aligned(series, patient.get_space(file)) for file in patient.structure_files)
        ]
        for patient in patients
    }
    contoured_series = {
        series
        for patient in series_by_patient
        for file in patient.structure_files
        for series in patient.find_referenced_series(file)
    }
    has_multiple_mr = any(
        _has_multiple_mr(patient, aligned_series) for patient, aligned_series in series_by_patient.items()
    )
    channel_by_series = {
        series: name
        for aligned_series in series_by_patient.values()
        for series in aligned_series
        if (
            name := _propose_mr_channel_name(series) if has_multiple_mr and series.modality == "MR" else series.modality
        )
    }
    if contoured_series.isdisjoint(channel_by_series):  # they are MR of an unknown weighting, such as bSSFP
        channel_by_series |= dict.fromkeys(contoured_series, "MR")
    reference_counts = Counter(
        name
        for patient in series_by_patient
        for file in patient.structure_files
        for name in {channel_by_series.get(series) for series in patient.find_referenced_series(file)}
    )
    names = sorted(set(channel_by_series.values()), key=lambda name: (MODALITIES.index(name.split("_")[0]), name))
    reference_name = max(names, key=reference_counts.__getitem__, default=None)
    return sorted(names, key=lambda name: name != reference_name)


def _has_multiple_mr(patient: DicomPatient, aligned_series: Sequence[DicomSeries]) -> bool:
    """Return whether the channel name "MR" would match several series of one case."""
    mr_series = [series for series in aligned_series if series.modality == "MR"]
    spaces = [space for space in map(patient.get_space, patient.structure_files) if space not in mr_series]
    return len(set(map(get_frame_uid, mr_series))) < len(mr_series) or any(
        sum(patient.are_aligned(series, space) for series in mr_series) > 1 for space in spaces
    )


def find_reference_series(patient: DicomPatient, file: StructureFile, channel_name: str) -> DicomSeries:
    """Return the series of the reference channel `channel_name` that `file` belongs to."""
    referenced_series = patient.find_referenced_series(file)
    if file.referenced_series_uids and not referenced_series:
        raise InputError(
            f"{file.path} was drawn on a series that is absent, or is not a CT, PET or MR volume that autoseg reads. "
            "Its contours are never moved to another series. Export that series, or remove the file."
        )
    candidates = find_candidate_series(channel_name, referenced_series) if file.referenced_series_uids else []
    candidates = candidates or _find_aligned_candidates(patient, channel_name, patient.get_space(file), patient.series)
    if len(candidates) > 1:
        raise InputError(
            f"{file.path} may belong to any of {len(candidates)} series: {'; '.join(map(str, candidates))}. "
            f'Keep one, or move only the correct one to a directory named "{channel_name}".'
        )
    if not candidates:
        raise InputError(
            f"{file.path} has no {channel_name} series in its frame of reference, nor a registration to one. "
            "Export the referenced series, or choose another first channel."
        )
    return candidates[0]
