"""The base class of RTSTRUCT and SEG readers."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.errors import MAX_STRUCTURES, InputError
from autoseg.core.geometry import Geometry
from autoseg.core.names import TARGET_VOLUME_TYPES
from autoseg.core.segmentation import Crop
from autoseg.io.dicom.files import MODALITY_BY_SOP_CLASS
from autoseg.io.dicom.grid import SeriesGrid
from autoseg.io.dicom.series import MODALITIES

if TYPE_CHECKING:
    from pydicom import Dataset

logger = logging.getLogger(__name__)

# The prefixes of Date and Time attributes, in order of preference.
_TIMESTAMP_PREFIXES = ("StructureSet", "Content", "Review", "InstanceCreation", "Series")


def get_timestamp(dataset: Dataset) -> str:
    """Return YYYYMMDDHHMMSS, or as much of it as `dataset` states."""
    for prefix in _TIMESTAMP_PREFIXES:
        if re.fullmatch(r"\d{8}", date := re.sub(r"\D", "", str(dataset.get(f"{prefix}Date") or ""))):
            return date + re.sub(r"\D", "", str(dataset.get(f"{prefix}Time") or ""))[:6]
    return ""


def get_referenced_modality(references: Iterable[Dataset]) -> str | None:
    modalities = {MODALITY_BY_SOP_CLASS.get(str(item.get("ReferencedSOPClassUID"))) for item in references}
    return next((modality for modality in MODALITIES if modality in modalities), None)


def get_referenced_instance_uids(references: Iterable[Dataset]) -> frozenset[str]:
    return frozenset(str(item.get("ReferencedSOPInstanceUID")) for item in references)


@dataclass(frozen=True, eq=False)
class StructureFile(ABC):
    path: Path
    uid: str  # SOPInstanceUID
    frame_of_reference_uid: str
    referenced_series_uids: frozenset[str]
    referenced_instance_uids: frozenset[str]
    referenced_modality: str | None
    roi_names: dict[int, str]  # by ROINumber or SegmentNumber
    roi_types: dict[int, str]  # RTROIInterpretedType
    approval_status: str  # empty if the file has none
    timestamp: str  # see `get_timestamp`
    has_unedited_masks: bool  # whether autoseg wrote the file, and its masks are unchanged

    def __str__(self) -> str:
        date = re.sub(r"(....)(..)(..)(\d*)", r"\1-\2-\3 \4", self.timestamp).strip() or "undated"
        return f"{self.path} ({self.approval_status.lower() or 'no approval status'}, {date})"

    @property
    def is_approved(self) -> bool:
        return self.approval_status == "APPROVED"

    @property
    def is_unedited_prediction(self) -> bool:
        """Whether it is autoseg's result with no sign of a review. A person's approval is one."""
        return self.has_unedited_masks and not self.is_approved

    def is_negative_if_empty(self, roi_number: int) -> bool:
        return self.has_unedited_masks or self.roi_types.get(roi_number) in TARGET_VOLUME_TYPES

    def __post_init__(self) -> None:
        if len(self.roi_names) > MAX_STRUCTURES:
            raise InputError(
                f"{self.path} has {len(self.roi_names)} structures, which exceeds the limit of {MAX_STRUCTURES}. "
                "Export only the required structures."
            )

    def references_grid(self, geometry: Geometry) -> bool:
        return isinstance(geometry, SeriesGrid) and geometry.series_uid in self.referenced_series_uids

    def report_vanished_roi(self, roi_number: int, points: np.ndarray, geometry: Geometry) -> None:
        """Handle an ROI that is not empty but has no voxel on `geometry`, which must never become a negative.

        `points` are world points on the ROI, of shape (N, 3).
        """
        distances = np.abs(geometry.to_index(points) - (np.array(geometry.shape) - 1) / 2)
        if not (distances <= np.array(geometry.shape) / 2).all(axis=1).any():
            raise InputError(
                f'{self.path}: "{self.roi_names[roi_number]}" lies entirely outside the image. '
                "Export it with the complete series that it was drawn on, or exclude it in the alias file."
            )
        logger.warning("%s: structure %d is smaller than a voxel, and counts as unannotated.", self.path, roi_number)

    def read_native_geometry(self) -> Geometry | None:
        """Return the voxel grid that the file itself defines, if any."""
        return None

    @abstractmethod
    def read_outlines(self) -> list[np.ndarray]:
        """Return planar polygons in mm, each of shape (N, 3), whose convex hull contains every structure."""

    @abstractmethod
    def read_masks(
        self, roi_numbers: Collection[int], geometry: Geometry, source_grid: SeriesGrid | None
    ) -> dict[int, Crop]:
        """Return masks on `geometry`, which must be in this file's frame of reference.

        `source_grid` is the grid of the referenced series, if that is available. An ROI that encloses no volume
        or no voxel center is omitted.
        """
