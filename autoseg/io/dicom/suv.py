"""Conversion of PET pixel values to body-weight SUV."""

import math
import re
from collections.abc import Sequence
from datetime import date, datetime, time
from typing import Any

from autoseg.core.errors import InputError
from autoseg.io.dicom.files import FrameAttributes

_SECONDS_PER_DAY = 86_400
# Timestamps are in seconds since this local time.
_EPOCH = datetime(2000, 1, 1)
# Private data elements, as (manufacturer, tag).
_PHILIPS_SUV_SCALE_FACTOR = ("PHILIPS", 0x70531000)
_PHILIPS_ACTIVITY_SCALE_FACTOR = ("PHILIPS", 0x70531009)
_GE_SCAN_DATETIME = ("GE", 0x0009100D)
_SIEMENS_DECAY_CORRECTION_DATETIME = ("SIEMENS", 0x00711022)
# Units, SUVType and a scale factor.
_UNITS_BY_UCUM_CODE = {
    "bq/ml": ("BQML", "", 1),
    "kbq/ml": ("BQML", "", 1e3),
    "mbq/ml": ("BQML", "", 1e6),
    "g/ml{suvbw}": ("GML", "BW", 1),
    "g/ml{suvlbm}": ("GML", "LBM", 1),
    "g/ml{suvlbm(james128)}": ("GML", "LBMJAMES128", 1),
    "g/ml{suvlbm(janma)}": ("GML", "LBMJANMA", 1),
    "g/ml{suvibw}": ("GML", "IBW", 1),
    "cm2/ml{suvbsa}": ("CM2ML", "BSA", 1),
}
_MAX_INJECTION_TIME_DIFFERENCE_SECONDS = 120
# De-identification sets times to 00:00:00. If an injection or a scan really is at midnight, this limits the uptake.
_MAX_UPTAKE_FROM_MIDNIGHT_SECONDS = 3 * 3600


def apply_value_mapping(frame: FrameAttributes) -> FrameAttributes:
    """Express the Real World Value Mapping of enhanced PET as the rescale and unit attributes of classic PET."""
    from pydicom import Dataset

    if frame.get("Units"):
        return frame
    for mapping in frame.get("RealWorldValueMappingSequence") or ():
        code = str(mapping.MeasurementUnitsCodeSequence[0].get("CodeValue")).casefold()
        # UCUM annotations appear before or after the unit.
        annotation = "".join(re.findall(r"\{.*?\}", code))
        unit = _UNITS_BY_UCUM_CODE.get(code.replace(annotation, "") + annotation)
        if unit and "RealWorldValueSlope" in mapping:
            attributes = Dataset()
            attributes.Units, attributes.SUVType, scale = unit
            attributes.add_new("RescaleSlope", "FD", scale * mapping.RealWorldValueSlope)
            attributes.add_new("RescaleIntercept", "FD", scale * mapping.RealWorldValueIntercept)
            return FrameAttributes((attributes, *frame.datasets))
    return frame


def compute_suv_factors(frames: Sequence[FrameAttributes]) -> list[float]:
    """Return, for each frame, the factor that converts its rescaled values to body-weight SUV."""
    timed_frames = [frame for frame in frames if frame.get("AcquisitionTime") and frame.get("SeriesDate")]
    first_acquisition_time = min((_get_timestamp(frame, "Acquisition") for frame in timed_frames), default=math.inf)
    return [_compute_suv_factor(frame, first_acquisition_time) for frame in frames]


def _compute_suv_factor(frame: FrameAttributes, first_acquisition_time: float) -> float:
    units = _get_required_value(frame, "Units")
    if units == "GML":
        suv_type = frame.get("SUVType") or "BW"
        return 1.0 if suv_type == "BW" else _get_weight_kg(frame) / _compute_normalization_mass_kg(frame, suv_type)
    if units == "CM2ML":
        du_bois_area_cm2 = 71.84 * _get_weight_kg(frame) ** 0.425 * _get_height_cm(frame) ** 0.725
        return 1000 * _get_weight_kg(frame) / du_bois_area_cm2
    if units == "BQML":
        return _compute_activity_factor(frame, first_acquisition_time)
    if units == "CNTS":
        if activity_scale := float(_get_private_value(frame, _PHILIPS_ACTIVITY_SCALE_FACTOR) or 0):
            return activity_scale * _compute_activity_factor(frame, first_acquisition_time)
        suv_scale = float(_get_private_value(frame, _PHILIPS_SUV_SCALE_FACTOR) or 0)
        if suv_scale and frame.get("SUVType") in (None, "BW"):
            return suv_scale
    raise InputError(f"Units is {units}, with no scale factor to activity concentration")


def _compute_activity_factor(frame: FrameAttributes, first_acquisition_time: float) -> float:
    """Return the SUV of an activity concentration of 1 Bq/ml."""
    tracer = FrameAttributes((_get_required_value(frame, "RadiopharmaceuticalInformationSequence")[0],))
    dose_bq = _get_positive_value(tracer, "RadionuclideTotalDose")
    if dose_bq < 1e4:  # entered in MBq
        dose_bq *= 1e6
    enhanced_keyword = {"YES": "DecayCorrectionDateTime", "NO": "FrameReferenceDateTime"}.get(
        frame.get("DecayCorrected")
    )
    decay_correction = None if enhanced_keyword else _get_required_value(frame, "DecayCorrection")
    if decay_correction != "ADMIN":
        half_life = _get_positive_value(tracer, "RadionuclideHalfLife")
        if enhanced_keyword:
            reference_time = _to_timestamp(_parse_datetime(_get_required_value(frame, enhanced_keyword)))
        elif decay_correction == "START":
            reference_time = _get_scan_start_time(frame, first_acquisition_time, half_life)
        elif decay_correction == "NONE":
            reference_time = _get_timestamp(frame, "Acquisition") + _compute_mean_activity_offset(frame, half_life)
        else:
            raise InputError(f"DecayCorrection is {decay_correction}, expected START, ADMIN or NONE")
        dose_bq *= 0.5 ** (_compute_uptake_seconds(tracer, reference_time, half_life) / half_life)
    return 1000 * _get_weight_kg(frame) / dose_bq


def _get_scan_start_time(frame: FrameAttributes, first_acquisition_time: float, half_life: float) -> float:
    for element in (_GE_SCAN_DATETIME, _SIEMENS_DECAY_CORRECTION_DATETIME):
        if value := _get_private_value(frame, element):
            return _to_timestamp(_parse_datetime(value))
    series_time = _get_timestamp(frame, "Series")
    if series_time <= first_acquisition_time + 1:
        return series_time
    # Postprocessing has overwritten SeriesTime, but FrameReferenceTime is the offset from the scan start.
    # GE measures it to the start of the frame, other manufacturers to the time of mean activity.
    offset = 0 if _has_manufacturer(frame, "GE") else _compute_mean_activity_offset(frame, half_life)
    frame_reference_seconds = float(_get_required_value(frame, "FrameReferenceTime")) / 1000
    return _get_timestamp(frame, "Acquisition") + offset - frame_reference_seconds


def _compute_mean_activity_offset(frame: FrameAttributes, half_life: float) -> float:
    """Return the seconds from the start of the frame until the decaying activity equals its mean over the frame."""
    decay_constant = math.log(2) / half_life
    exponent = decay_constant * _get_positive_value(frame, "ActualFrameDuration") / 1000
    return math.log(exponent / -math.expm1(-exponent)) / decay_constant


def _compute_uptake_seconds(tracer: FrameAttributes, reference_time: float, half_life: float) -> float:
    time_of_day = _get_injection_time_of_day(tracer)
    max_seconds = 8 * half_life
    if half_life > _SECONDS_PER_DAY / 6:
        injection_date = _parse_datetime(_get_required_value(tracer, "RadiopharmaceuticalStartDateTime"))
        injection = datetime.combine(injection_date, time_of_day)
        uptake_seconds = reference_time - _to_timestamp(injection)
    else:
        # The time of day suffices for a short half-life, and de-identification shifts some dates but not others.
        injection = datetime.combine(_EPOCH, time_of_day)
        half_day = _SECONDS_PER_DAY / 2
        uptake_seconds = (reference_time - _to_timestamp(injection) + half_day) % _SECONDS_PER_DAY - half_day
    is_midnight = (time_of_day == time.min, reference_time % _SECONDS_PER_DAY == 0)
    if all(is_midnight):
        raise InputError("the injection time and the scan time are both 00:00:00")
    if any(is_midnight):
        max_seconds = min(max_seconds, _MAX_UPTAKE_FROM_MIDNIGHT_SECONDS)
    if not -600 <= uptake_seconds <= max_seconds:
        raise InputError(
            f"the scan time is {uptake_seconds / 60:.0f} minutes after the injection time, "
            f"expected -10 to {max_seconds / 60:.0f}"
        )
    return uptake_seconds


def _get_injection_time_of_day(tracer: FrameAttributes) -> time:
    """Reconcile the two attributes that state it. One that is 00:00:00 beside another value has been zeroed."""
    times = []
    # The date (YYYYMMDD) is replaced, not parsed: de-identification may have made it invalid.
    if time_component := str(tracer.get("RadiopharmaceuticalStartDateTime") or "")[8:]:
        times.append(_parse_datetime(f"{_EPOCH:%Y%m%d}{time_component}").time())
    if not times or tracer.get("RadiopharmaceuticalStartTime"):
        times.append(_parse_time(_get_required_value(tracer, "RadiopharmaceuticalStartTime")))
    times = [value for value in times if value != time.min] or times
    difference = datetime.combine(_EPOCH, times[0]) - datetime.combine(_EPOCH, times[-1])
    if abs(difference.total_seconds()) > _MAX_INJECTION_TIME_DIFFERENCE_SECONDS:
        raise InputError(
            f"RadiopharmaceuticalStartDateTime has the time {times[0]}, but RadiopharmaceuticalStartTime is {times[-1]}"
        )
    return times[0]


def _compute_normalization_mass_kg(frame: FrameAttributes, suv_type: str) -> float:
    """Return the mass that `suv_type` uses instead of body weight; the mean of both formulas if PatientSex is O."""
    weight, height = _get_weight_kg(frame), _get_height_cm(frame)
    squared_ratio = (weight / height) ** 2
    masses_by_type = {
        "LBM": (1.10 * weight - 120 * squared_ratio, 1.07 * weight - 148 * squared_ratio),
        "LBMJAMES128": (1.10 * weight - 128 * squared_ratio, 1.07 * weight - 148 * squared_ratio),
        "LBMJANMA": tuple(
            9270 * weight / (intercept + slope * 1e4 * squared_ratio / weight)
            for intercept, slope in ((6680, 216), (8780, 244))
        ),
        "IBW": (48 + 1.06 * (height - 152), 45.5 + 0.91 * (height - 152)),
    }
    male_mass, female_mass = masses_by_type.get(suv_type, (0, 0))
    sex = _get_required_value(frame, "PatientSex")
    mass = {"M": male_mass, "F": female_mass}.get(sex, (male_mass + female_mass) / 2)
    if mass <= 0:
        raise InputError(f"SUVType {suv_type} defines no positive mass for {weight:g} kg and {height:g} cm")
    return mass


def _get_weight_kg(frame: FrameAttributes) -> float:
    weight = _get_positive_value(frame, "PatientWeight")
    return weight / 1000 if weight >= 1000 else weight


def _get_height_cm(frame: FrameAttributes) -> float:
    height = _get_positive_value(frame, "PatientSize")
    return height * 100 if height < 3 else height


def _get_timestamp(frame: FrameAttributes, keyword_prefix: str) -> float:
    """Combine the attributes `<keyword_prefix>Date`, which defaults to SeriesDate, and `<keyword_prefix>Time`."""
    date_value = frame.get(f"{keyword_prefix}Date") or _get_required_value(frame, "SeriesDate")
    time_value = _get_required_value(frame, f"{keyword_prefix}Time")
    return _to_timestamp(datetime.combine(_parse_date(date_value), _parse_time(time_value)))


def _to_timestamp(local_time: datetime) -> float:
    return (local_time - _EPOCH).total_seconds()


def _parse_date(value: object) -> date:
    from pydicom.valuerep import DA

    return DA(str(value).strip())


def _parse_time(value: object) -> time:
    from pydicom.valuerep import TM

    # TM rejects ACR-NEMA's colons and some scanners' UTC offsets and extra decimals.
    return TM(re.sub(r":|(?<=\.\d{6})\d+|[+-].*", "", str(value)).strip())


def _parse_datetime(value: object) -> datetime:
    """Parse a DT value. The UTC offset is discarded, because the DA and TM values it is compared with have none."""
    from pydicom.valuerep import DT

    parsed = DT(str(value).replace(":", "").strip())
    return datetime.combine(parsed.date(), parsed.time())


def _has_manufacturer(frame: FrameAttributes, manufacturer: str) -> bool:
    return str(frame.get("Manufacturer")).upper().startswith(manufacturer)


def _get_private_value(frame: FrameAttributes, element: tuple[str, int]) -> Any:
    manufacturer, tag = element
    value = frame.get(tag) if _has_manufacturer(frame, manufacturer) else None
    return value.decode("ascii").strip("\0 ") if isinstance(value, bytes) else value


def _get_required_value(frame: FrameAttributes, keyword: str) -> Any:
    value = frame.get(keyword)
    if value is None or value == []:
        raise InputError(f"{keyword} is missing")
    return value


def _get_positive_value(frame: FrameAttributes, keyword: str) -> float:
    value = float(_get_required_value(frame, keyword))
    if not 0 < value < math.inf:
        raise InputError(f"{keyword} is {value:g}, expected a finite value > 0")
    return value
