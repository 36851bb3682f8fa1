"""Spatial Registration (REG) instances, whose matrices apply per referenced image (PS3.3 C.20.2)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.errors import InputError
from autoseg.io.dicom.files import FrameAttributes
from autoseg.io.dicom.series import DicomSeries
from autoseg.io.dicom.structure_file import get_referenced_instance_uids, get_referenced_modality

if TYPE_CHECKING:
    from pydicom import Dataset

# A series, or the FrameOfReferenceUID of a structure file whose series is not available.
type CoordinateSpace = DicomSeries | str


def get_frame_uid(space: CoordinateSpace) -> str:
    return space if isinstance(space, str) else space.frame_of_reference_uid


@dataclass(eq=False)
class _RegistrationItem:
    frame_of_reference_uid: str
    instance_uids: frozenset[str]
    modality: str | None  # of `instance_uids`, if the item states their SOP class
    matrix: np.ndarray  # 4 x 4, to the registered frame of reference
    series: list[DicomSeries] = field(default_factory=list)  # the indexed series that have one of `instance_uids`


@dataclass(frozen=True, eq=False)
class DicomSpatialRegistration:
    path: Path
    frame_of_reference_uid: str  # the registered frame of reference
    items: list[_RegistrationItem]

    @classmethod
    def from_header(cls, path: Path, header: Dataset) -> DicomSpatialRegistration:
        items = []
        for item in header.RegistrationSequence:
            matrix = np.eye(4)
            for matrix_item in item.MatrixRegistrationSequence[0].MatrixSequence:
                values = FrameAttributes((matrix_item,)).get_floats("FrameOfReferenceTransformationMatrix", 16)
                matrix = values.reshape(4, 4) @ matrix
            images = item.get("ReferencedImageSequence", ())
            uids, modality = get_referenced_instance_uids(images), get_referenced_modality(images)
            items.append(_RegistrationItem(str(item.get("FrameOfReferenceUID") or ""), uids, modality, matrix))
        return cls(path, str(header.FrameOfReferenceUID), items)

    def link_series(self, available_series: Sequence[DicomSeries]) -> None:
        for item in self.items:
            item.series = [series for series in available_series if series.instance_uids & item.instance_uids]

    def references_series(self, space: CoordinateSpace) -> bool:
        return any(space in item.series for item in self.items)

    def find_matrices(self, space: CoordinateSpace) -> list[np.ndarray]:
        """Return the matrices that apply to `space`. Several may conflict."""
        if self.references_series(space):
            return [item.matrix for item in self.items if space in item.series]
        if get_frame_uid(space) == self.frame_of_reference_uid:
            return [np.eye(4)]
        # An item that lists one sequence or phase says nothing about another, as the patient may have moved between
        # them. It does apply to the other modality of a hybrid scanner, whose images planning systems do not list.
        return [
            item.matrix
            for item in self.items
            if item.frame_of_reference_uid == get_frame_uid(space)
            and (isinstance(space, str) or space.modality not in self._get_listed_modalities(item))
        ]

    def _get_listed_modalities(self, item: _RegistrationItem) -> set[str | None]:
        """If no item matches a series, all UIDs are stale. Otherwise an unmatched item lists an absent series."""
        has_current_uids = any(other_item.series for other_item in self.items)
        return {item.modality, *(series.modality for series in item.series)} if has_current_uids else set()

    def compute_transforms(self, source: CoordinateSpace, target: CoordinateSpace) -> list[np.ndarray]:
        source_matrices, target_matrices = self.find_matrices(source), self.find_matrices(target)
        for matrix in (*source_matrices, *target_matrices):
            rotation = matrix[:3, :3]
            is_orthonormal = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-3)
            if not (is_orthonormal and np.linalg.det(rotation) > 0 and np.allclose(matrix[3], [0, 0, 0, 1])):
                raise InputError(f"{self.path} is not a rigid registration. Replace it with a rigid registration.")
        return [
            np.eye(4) if np.array_equal(source_matrix, target_matrix) else np.linalg.inv(target_matrix) @ source_matrix
            for source_matrix in source_matrices
            for target_matrix in target_matrices
        ]


def find_registrations(
    registrations: Sequence[DicomSpatialRegistration], source: CoordinateSpace, target: CoordinateSpace
) -> list[DicomSpatialRegistration]:
    """Return the registrations between two spaces. Those that list the images take precedence."""
    if source == target:
        return []
    reference_counts = {
        registration: registration.references_series(source) + registration.references_series(target)
        for registration in registrations
        if registration.find_matrices(source) and registration.find_matrices(target)
    }
    if get_frame_uid(source) == get_frame_uid(target):
        # Within one frame of reference, only a registration that moves one series against the other has an effect.
        reference_counts = {
            registration: count
            for registration, count in reference_counts.items()
            if count and not np.array_equal(registration.find_matrices(source), registration.find_matrices(target))
        }
    max_count = max(reference_counts.values(), default=0)
    return [registration for registration, count in reference_counts.items() if count == max_count]


def compute_transform(
    registrations: Sequence[DicomSpatialRegistration],
    source: CoordinateSpace,
    target: CoordinateSpace,
    description: str,
) -> np.ndarray:
    """Return the 4 x 4 transform from `source` to `target`. `description` names both objects in errors."""
    matches = find_registrations(registrations, source, target)
    if not matches:
        if get_frame_uid(source) == get_frame_uid(target):
            return np.eye(4)
        raise InputError(
            f"{description} are in different frames of reference, and no rigid spatial registration lists both. "
            "Register them in the treatment planning system and export the registration (REG) too."
        )
    matrix, *other_matrices = (matrix for match in matches for matrix in match.compute_transforms(source, target))
    if not all(np.allclose(matrix, other_matrix, atol=1e-3) for other_matrix in other_matrices):
        paths = ", ".join(str(registration.path) for registration in matches)
        raise InputError(f"{description} are linked by conflicting registrations: {paths}. Keep one.")
    return matrix
