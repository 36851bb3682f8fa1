"""The identity of a received instance, and the comparison of two copies of one instance."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Self

import numpy as np
from pydicom import Dataset
from pydicom.filereader import read_partial

from autoseg.core.errors import InputError
from autoseg.core.files import compute_content_hash
from autoseg.io.dicom.files import MODALITY_BY_SOP_CLASS, read_dicom_file, translate_read_errors
from autoseg.io.dicom.pixels import decode_frames

# C-STORE failure statuses, from PS3.4 B.2.3.
OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0xA700, 0xC000

_UID_PATTERN = re.compile(r"[0-9][0-9.]{0,63}")
_UID_KEYWORDS = ("SOPClassUID", "SOPInstanceUID", "StudyInstanceUID", "SeriesInstanceUID")
_SERIES_INSTANCE_UID_TAG = 0x0020000E
_ROLE_BY_MODALITY = {"RTSTRUCT": "structure_set", "REG": "registration", "SEG": "other", None: "other"}
# With the pixels, these determine the voxel values and their positions.
_NUMERIC_KEYWORDS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "PatientWeight")


class InstanceRefusedError(InputError):
    """The instance was not stored. The message contains no patient data."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class InstanceIdentity:
    patient_id: str
    study_uid: str
    series_uid: str
    uid: str
    role: str

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Parse the start of a DICOM file, or raise `InstanceRefusedError`."""
        try:
            header = read_partial(BytesIO(content), lambda tag, *_: int(tag) > _SERIES_INSTANCE_UID_TAG, force=True)
            uids = [str(header.get(keyword, "")) for keyword in _UID_KEYWORDS]
            patient_id = str(header.get("PatientID") or header.get("PatientName") or "").strip()
        except Exception as error:  # pydicom raises many types, and its messages may quote patient data
            raise InstanceRefusedError(CANNOT_UNDERSTAND, f"its header is corrupt ({type(error).__name__})") from None
        for keyword, uid in zip(_UID_KEYWORDS, uids, strict=True):
            if not _UID_PATTERN.fullmatch(uid):
                raise InstanceRefusedError(CANNOT_UNDERSTAND, f"its {keyword} is absent or not a valid UID")
        sop_class_uid, uid, study_uid, series_uid = uids
        role = _ROLE_BY_MODALITY.get(MODALITY_BY_SOP_CLASS.get(sop_class_uid), "image")
        return cls(patient_id, study_uid, series_uid, uid, role)

    @property
    def study_key(self) -> str:
        return compute_content_hash(self.patient_id, self.study_uid)

    @property
    def series_key(self) -> str:
        """Includes the role, because a screenshot or a structure set may reuse the UID of an image series."""
        return compute_content_hash(self.patient_id, self.study_uid, self.series_uid, self.role)


def normalize_patient_name(header: Dataset) -> str:
    return "".join(filter(str.isalnum, str(header.get("PatientName", "")).casefold()))


def is_same_image(first_path: Path, second_path: Path) -> bool:
    """Ignore the encoding and descriptive attributes, which a planning system changes when it exports an image."""
    try:
        with translate_read_errors(first_path):
            first, second = read_dicom_file(first_path), read_dicom_file(second_path)
            return (
                normalize_patient_name(first) == normalize_patient_name(second)
                and first.get("FrameOfReferenceUID") == second.get("FrameOfReferenceUID")
                and first.get("RadiopharmaceuticalInformationSequence")
                == second.get("RadiopharmaceuticalInformationSequence")
                and all(
                    first_values.shape == second_values.shape and np.allclose(first_values, second_values, atol=1e-3)
                    for first_values, second_values in zip(_decode_values(first), _decode_values(second), strict=True)
                )
            )
    except InputError:
        return False


def _decode_values(dataset: Dataset) -> Iterator[np.ndarray]:
    for frame, pixels in decode_frames(dataset):
        yield pixels * float(frame.get("RescaleSlope") or 1) + float(frame.get("RescaleIntercept") or 0)
        yield from (np.array(frame.get(keyword) or (), dtype=float) for keyword in _NUMERIC_KEYWORDS)
