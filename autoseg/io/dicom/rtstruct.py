"""Reader for RT Structure Set (RTSTRUCT) files."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry
from autoseg.core.names import split_words
from autoseg.core.segmentation import Crop
from autoseg.io.dicom.checksum import has_unedited_masks
from autoseg.io.dicom.files import read_dicom_file, translate_read_errors
from autoseg.io.dicom.grid import SeriesGrid, resample_mask_nearest
from autoseg.io.dicom.rasterization import rasterize_contours
from autoseg.io.dicom.structure_file import (
    StructureFile,
    get_referenced_instance_uids,
    get_referenced_modality,
    get_timestamp,
)

if TYPE_CHECKING:
    from pydicom import Dataset

logger = logging.getLogger(__name__)

# INTERPOLATED_PLANAR is not in the standard, but some systems use it for interpolated contours.
_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR", "INTERPOLATED_PLANAR")
_OPEN_CONTOUR_TYPES = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")
# The maximum distance between a contour and its slice.
_SLICE_TOLERANCE_VOXELS = 0.25
_EQUIPMENT_WORDS = frozenset(("couch", "table", "tabletop", "rail", "rails", "headrest"))
_EXPORT_HINT = "Export the complete referenced series into the same directory."


class RtStructFile(StructureFile):
    @classmethod
    def from_header(cls, path: Path, header: Dataset) -> RtStructFile:
        rois = header.get("StructureSetROISequence", ())
        referenced_frames = header.get("ReferencedFrameOfReferenceSequence", ())
        frame_uids = {str(roi.ReferencedFrameOfReferenceUID) for roi in rois}
        if len(frame_uids) > 1:
            raise InputError(
                f"{path} has ROIs in {len(frame_uids)} frames of reference. Export one structure set for each."
            )
        roi_names = {int(roi.ROINumber): str(roi.get("ROIName") or f"ROI {roi.ROINumber}").strip() for roi in rois}
        if len(roi_names) < len(rois):
            raise ValueError("two ROIs have the same ROINumber")
        series_items = [
            series
            for frame in referenced_frames
            for study in frame.get("RTReferencedStudySequence", ())
            for series in study.get("RTReferencedSeriesSequence", ())
        ]
        # ApprovalStatus and the ROI types are stored after the contours.
        dataset = read_dicom_file(path)
        images = [image for series in series_items for image in series.get("ContourImageSequence", ())] or [
            image for contour in _iterate_contours(dataset) for image in contour.get("ContourImageSequence", ())
        ]
        return cls(
            path=path,
            uid=str(header.get("SOPInstanceUID")),
            frame_of_reference_uid=frame_uids.pop() if frame_uids else str(referenced_frames[0].FrameOfReferenceUID),
            referenced_series_uids=frozenset(str(item.get("SeriesInstanceUID") or "") for item in series_items) - {""},
            referenced_instance_uids=get_referenced_instance_uids(images),
            referenced_modality=get_referenced_modality(images),
            roi_names=roi_names,
            roi_types={
                int(observation.ReferencedROINumber): str(observation.get("RTROIInterpretedType") or "")
                for observation in dataset.get("RTROIObservationsSequence", ())
                if observation.get("ReferencedROINumber") is not None
            },
            approval_status=str(dataset.get("ApprovalStatus") or "").upper(),
            timestamp=get_timestamp(dataset),
            has_unedited_masks=has_unedited_masks(
                dataset,
                {roi.get("ROIGenerationAlgorithm") for roi in rois},
                lambda: (contour.get_item("ContourData").value or b"" for contour in _iterate_contours(dataset)),
            ),
        )

    def read_outlines(self) -> list[np.ndarray]:
        return [contour for contours in self._read_contours(self.roi_names)[0].values() for contour in contours]

    def read_masks(
        self, roi_numbers: Collection[int], geometry: Geometry, source_grid: SeriesGrid | None
    ) -> dict[int, Crop]:
        contours_by_roi, xor_roi_numbers = self._read_contours(roi_numbers)
        all_contours = [contour for contours in contours_by_roi.values() for contour in contours]
        if not all_contours:
            return dict.fromkeys(contours_by_roi, Crop.make_empty())
        grid = source_grid or (geometry if isinstance(geometry, SeriesGrid) else _reorient_grid(geometry, all_contours))
        if not self.references_grid(grid):
            self._check_contour_spacing(all_contours, grid)
        masks = {}
        for roi_number, contours in contours_by_roi.items():
            is_equipment = self._is_equipment(roi_number)
            must_fit = source_grid is not None and not is_equipment
            try:
                mask = self._rasterize_roi(roi_number, contours, grid, must_fit, is_xor=roi_number in xor_roi_numbers)
            except InputError:
                if not is_equipment:
                    raise
                logger.warning(
                    "%s: structure %d is equipment off the slices, and counts as unannotated.", self.path, roi_number
                )
                continue
            mask = resample_mask_nearest(mask, grid, geometry)
            if mask.voxel_count or not contours:
                masks[roi_number] = mask
            elif not is_equipment:
                self.report_vanished_roi(roi_number, np.concatenate(contours), geometry)
        return masks

    def _is_equipment(self, roi_number: int) -> bool:
        """Planning systems insert couch and fixation models at their full size, whatever the extent of the scan."""
        is_equipment_name = not _EQUIPMENT_WORDS.isdisjoint(split_words(self.roi_names[roi_number]))
        return is_equipment_name or self.roi_types.get(roi_number) in ("SUPPORT", "FIXATION")

    def _read_contours(self, roi_numbers: Collection[int]) -> tuple[dict[int, list[np.ndarray]], set[int]]:
        """Return each ROI's closed contours in mm, and the numbers of the ROIs that are CLOSEDPLANAR_XOR.

        An ROI with only points or open contours is omitted.
        """
        contours_by_roi: dict[int, list[np.ndarray]] = {roi_number: [] for roi_number in roi_numbers}
        open_roi_numbers, xor_roi_numbers = set(), set()
        with translate_read_errors(self.path):
            for roi in read_dicom_file(self.path).ROIContourSequence:
                roi_number = int(roi.ReferencedROINumber)
                if roi_number not in contours_by_roi:
                    continue
                for contour in roi.get("ContourSequence", ()):
                    if (geometric_type := contour.ContourGeometricType) in _OPEN_CONTOUR_TYPES:
                        open_roi_numbers.add(roi_number)
                    elif geometric_type not in _CLOSED_CONTOUR_TYPES:
                        raise ValueError(
                            f'ROI "{self.roi_names[roi_number]}" has the unknown ContourGeometricType {geometric_type}'
                        )
                    # Splitting the raw value is many times faster than creating a DS object for each number.
                    elif raw_value := contour.get_item("ContourData").value:
                        points = np.array(raw_value.rstrip(b"\0 ").split(b"\\"), dtype=float).reshape(-1, 3)
                        if not np.isfinite(points).all():
                            raise ValueError(f'ROI "{self.roi_names[roi_number]}" has non-finite ContourData')
                        contours_by_roi[roi_number].append(points)
                        if geometric_type == "CLOSEDPLANAR_XOR":
                            xor_roi_numbers.add(roi_number)
        return {
            roi_number: contours
            for roi_number, contours in contours_by_roi.items()
            if contours or roi_number not in open_roi_numbers
        }, xor_roi_numbers

    def _rasterize_roi(
        self, roi_number: int, contours: list[np.ndarray], grid: SeriesGrid, must_fit: bool, is_xor: bool
    ) -> Crop:
        if not contours:
            return Crop.make_empty()
        prefix = f'{self.path}: ROI "{self.roi_names[roi_number]}" has contours'
        start_indices = np.cumsum([0, *map(len, contours[:-1])])
        points = grid.to_index(np.concatenate(contours))
        lower, upper = (ufunc.reduceat(points[:, 0], start_indices) for ufunc in (np.minimum, np.maximum))
        if (upper - lower).max() > 2 * _SLICE_TOLERANCE_VOXELS:
            raise InputError(f"{prefix} that are not parallel to the image's slices. {_EXPORT_HINT}")
        coordinates = (lower + upper) / 2
        is_inside = np.abs(coordinates - (grid.shape[0] - 1) / 2) < grid.shape[0] / 2 + _SLICE_TOLERANCE_VOXELS
        if must_fit and not is_inside.all():
            raise InputError(f"{prefix} beyond the first or last slice, so slices are missing. {_EXPORT_HINT}")
        slice_indices = grid.find_nearest_slices(coordinates)
        distances = np.abs(coordinates - grid.slice_coordinates[slice_indices])
        min_distances = np.full(len(grid.slice_coordinates), np.inf)
        np.minimum.at(min_distances, slice_indices, distances)
        # Some systems add contours between slices. They would be taken for holes in those on the slices.
        is_on_slice = (distances <= _SLICE_TOLERANCE_VOXELS) & (distances <= min_distances[slice_indices] + 0.05)
        for coordinate in np.unique(coordinates[is_inside & ~is_on_slice]):
            if not (np.abs(coordinates[is_on_slice] - coordinate) < 1).any():
                raise InputError(f"{prefix} between the image's slices. {_EXPORT_HINT}")
        polygons = np.split(points[:, 1:], start_indices[1:])
        polygons = [polygons[index] for index in np.flatnonzero(is_on_slice)]
        shape = (len(grid.slice_coordinates), *grid.shape[1:])
        return grid.upsample_mask(rasterize_contours(polygons, slice_indices[is_on_slice], shape, is_xor))

    def _check_contour_spacing(self, contours: list[np.ndarray], grid: SeriesGrid) -> None:
        coordinates = grid.to_index(np.array([contour[0] for contour in contours]))[:, 0]
        intervals = np.diff(np.unique(grid.find_nearest_slices(coordinates)))
        if len(intervals) > 1 and np.median(intervals) > 1:
            raise InputError(
                f"{self.path} was contoured on thicker slices than the image has: its median contour spacing is "
                f"{np.median(intervals):g} slices. {_EXPORT_HINT}"
            )


def _iterate_contours(dataset: Dataset) -> Iterator[Dataset]:
    return (contour for roi in dataset.ROIContourSequence for contour in roi.get("ContourSequence", ()))


def _reorient_grid(geometry: Geometry, contours: list[np.ndarray]) -> SeriesGrid:
    """Permute the axes of `geometry` so that axis 0 is normal to `contours`."""
    extents = np.max([np.ptp(geometry.to_index(contour), axis=0) for contour in contours], axis=0)
    normal_axis = int(extents.argmin())
    geometry = geometry.reorder_axes([normal_axis, *(axis for axis in range(3) if axis != normal_axis)], [False] * 3)
    return SeriesGrid(geometry.shape, geometry.affine, "", np.arange(geometry.shape[0], dtype=float))
