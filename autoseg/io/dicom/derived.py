"""Shared by the RTSTRUCT and SEG writers: common attributes, colors, and Implicit VR encoding."""

import colorsys
import json
import struct
import uuid
import zlib
from collections.abc import Iterable
from datetime import date, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import DataElement, Dataset, FileMetaDataset
from pydicom.datadict import tag_for_keyword
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_dataset
from pydicom.tag import ItemTag, Tag
from pydicom.uid import UID, ImplicitVRLittleEndian

from autoseg import __version__
from autoseg.core.files import write_atomically
from autoseg.core.names import is_target_volume, standardize_name
from autoseg.core.segmentation import Segmentation
from autoseg.io.dicom.checksum import CONTENT_DESCRIPTION, MANUFACTURER
from autoseg.io.dicom.files import read_dicom_header, translate_read_errors
from autoseg.io.dicom.grid import ImageSlice
from autoseg.io.dicom.series import DicomSeries
from autoseg.io.dicom.writer_options import MAX_LONG_STRING_BYTES, WriterOptions, check_roi_names

SOFTWARE_VERSION = __version__
# Attributes that are copied from the source images.
_REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyDate"),
    *("StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")
MAX_SHORT_TEXT_BYTES = 1024  # the limit of the VR ST


class Code(NamedTuple):
    """A coded concept. Importing pydicom's own class would load all of its code dictionaries."""

    value: str
    scheme: str
    meaning: str


_PROCESSING_EQUIPMENT = Code("109102", "DCM", "Processing Equipment")


def make_dataset(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def make_image_reference(series: DicomSeries, image_slice: ImageSlice) -> Dataset:
    reference = make_dataset(
        ReferencedSOPClassUID=series.sop_class_uid, ReferencedSOPInstanceUID=image_slice.sop_instance_uid
    )
    if image_slice.frame_index is not None:
        reference.ReferencedFrameNumber = image_slice.frame_index + 1
    return reference


def make_code_sequence(code: Code) -> list[Dataset]:
    return [make_dataset(CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning)]


def create_uid(options: WriterOptions, series: DicomSeries, role: str) -> str:
    """Return a UID in the UUID root 2.25. `role` distinguishes the UIDs that derive from one `options.uid_seed`."""
    if options.uid_seed is None:
        return f"2.25.{uuid.uuid4().int}"
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, json.dumps([options.uid_seed, series.uid, role])).int}"


def truncate_text(text: str, max_bytes: int = MAX_SHORT_TEXT_BYTES) -> str:
    """Fit `text` to a single value of `max_bytes`, without backslashes and control characters."""
    printable_text = "".join(character if character.isprintable() else " " for character in text).replace("\\", "/")
    encoded = printable_text.encode()
    return printable_text if len(encoded) <= max_bytes else f"{encoded[: max_bytes - 3].decode(errors='ignore')}..."


def format_model(options: WriterOptions) -> str:
    return " ".join(filter(None, (options.model_name, options.model_version)))


def format_description(dataset: Dataset, options: WriterOptions) -> str:
    """Return the text that a reviewer sees. The flags come last, so that truncation preserves the provenance."""
    provenance = f"autoseg {SOFTWARE_VERSION}, {date.fromisoformat(dataset.InstanceCreationDate)}"
    if model := format_model(options):
        provenance += f", model {truncate_text(model, 2 * MAX_LONG_STRING_BYTES)}"
    if options.model_hash:
        provenance += f", hash {options.model_hash}"
    flags = [f"CHECK: {'; '.join(options.review_flags)}"] if options.review_flags else []
    revision = [f"Supersedes {options.superseded_uid}"] if options.superseded_uid else []
    return truncate_text(". ".join([*revision, CONTENT_DESCRIPTION, provenance, *flags]))


def create_derived_instance(
    sop_class_uid: UID, modality: str, segmentation: Segmentation, series: DicomSeries, options: WriterOptions
) -> Dataset:
    """Return an instance with new UIDs and the patient, study and frame of reference of `series`."""
    if not segmentation.masks or not segmentation.geometry.is_same_grid(series.grid):
        raise ValueError(f"segmentation must have at least one structure and be on the grid of {series}.")
    roi_names = list(map(options.get_roi_name, segmentation.masks))
    check_roi_names(roi_names)
    with translate_read_errors(series.files[0]):
        source, _ = read_dicom_header(series.files[0])
        keywords = [*_REQUIRED_KEYWORDS, *(keyword for keyword in _OPTIONAL_KEYWORDS if keyword in source)]
        copied_attributes = {keyword: str(source.get(keyword) or "") for keyword in keywords}
        dataset = make_dataset(**copied_attributes)
    texts = [*copied_attributes.values(), *roi_names, *options.review_flags, *options.roi_descriptions.values()]
    # Older treatment planning systems reject UTF-8, so it is used only if Latin-1 does not suffice.
    is_latin_1 = max("".join([*texts, format_model(options), options.model_hash])) <= "\xff"
    markers = [text for text, value in (("REVISED", options.superseded_uid), ("CHECK", options.review_flags)) if value]
    created = options.created or datetime.now()
    dataset.update(
        make_dataset(
            SpecificCharacterSet="ISO_IR 100" if is_latin_1 else "ISO_IR 192",
            SOPClassUID=sop_class_uid,
            SOPInstanceUID=create_uid(options, series, f"{modality} instance"),
            SeriesInstanceUID=create_uid(options, series, f"{modality} series"),
            FrameOfReferenceUID=series.frame_of_reference_uid,
            Modality=modality,
            SeriesNumber=900,
            SeriesDescription=" ".join(["autoseg (automatic, unapproved)", *markers]),
            SeriesDate=f"{created:%Y%m%d}",
            SeriesTime=f"{created:%H%M%S}",
            InstanceNumber=1,
            InstanceCreationDate=f"{created:%Y%m%d}",
            InstanceCreationTime=f"{created:%H%M%S}",
            Manufacturer=MANUFACTURER,
            ManufacturerModelName="autoseg",
            DeviceSerialNumber="0",
            SoftwareVersions=SOFTWARE_VERSION,
        )
    )
    if format_model(options) or options.model_hash:
        dataset.ContributingEquipmentSequence = [
            make_dataset(
                PurposeOfReferenceCodeSequence=make_code_sequence(_PROCESSING_EQUIPMENT),
                Manufacturer=MANUFACTURER,
                ManufacturerModelName=truncate_text(options.model_name, MAX_LONG_STRING_BYTES),
                SoftwareVersions=truncate_text(options.model_version, MAX_LONG_STRING_BYTES),
                DeviceSerialNumber=truncate_text(options.model_hash, MAX_LONG_STRING_BYTES),
                ContributionDateTime=f"{created:%Y%m%d%H%M%S}",
            )
        ]
    return dataset


def save_instance(path: Path, dataset: Dataset) -> None:
    """Write `dataset` in Implicit VR, because Explicit VR limits ContourData to 64 kB."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    with write_atomically(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


def get_roi_color(options: WriterOptions, name: str) -> list[int]:
    return [int(component) for component in options.roi_colors.get(name) or compute_display_color(name)]


def compute_display_color(name: str) -> tuple[int, ...]:
    """Return 8-bit RGB, determined by `name`: red to orange for target volumes, other hues otherwise."""
    checksum = zlib.crc32(standardize_name(name).encode())
    fraction = checksum % 256 / 256
    hue = fraction * 0.15 - 0.05 if is_target_volume(name) else 0.14 + fraction * 0.72
    rgb = colorsys.hsv_to_rgb(hue % 1, 1 - checksum // 256 % 3 * 0.2, 1)
    return tuple(round(255 * component) for component in rgb)


# The following functions encode Implicit VR directly: pydicom takes seconds for thousands of small items.


def encode_dataset(dataset: Dataset) -> bytes:
    stream = DicomBytesIO()
    stream.is_implicit_VR = stream.is_little_endian = True
    write_dataset(stream, dataset)
    return stream.getvalue()


def encode_element(keyword: str, value: bytes) -> bytes:
    """Encode one data element. A `value` of odd length is padded with a space."""
    if len(value) % 2:
        value += b" "
    return _encode_tag_length_value(tag_for_keyword(keyword) or 0, value)


def encode_sequence_items(items: Iterable[bytes]) -> bytes:
    """Encode the value of a sequence. The elements of each item must be in ascending tag order."""
    return b"".join(_encode_tag_length_value(ItemTag, item) for item in items)


def set_encoded_sequence(dataset: Dataset, keyword: str, items: Iterable[bytes]) -> None:
    # Implicit VR does not store the VR, so readers parse these OB bytes as a sequence.
    dataset.add(DataElement(Tag(keyword), "OB", encode_sequence_items(items)))


def _encode_tag_length_value(tag: int, value: bytes) -> bytes:
    return struct.pack("<HHI", tag >> 16, tag & 0xFFFF, len(value)) + value
