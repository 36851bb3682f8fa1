"""Reader for Segmentation (SEG) files of type BINARY, FRACTIONAL and LABELMAP."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from autoseg.core.errors import InputError, check_voxel_count
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, split_label_map
from autoseg.io.dicom.checksum import has_unedited_masks
from autoseg.io.dicom.files import (
    FrameAttributes,
    get_frame_attributes,
    read_dicom_file,
    read_dicom_header,
    translate_read_errors,
)
from autoseg.io.dicom.grid import (
    POSITION_TOLERANCE_MM,
    ImageSlice,
    SeriesGrid,
    build_stack_geometry,
    compute_slice_offsets,
    resample_mask_nearest,
    sort_slices,
)
from autoseg.io.dicom.pixels import decode_frames
from autoseg.io.dicom.rasterization import unite_masks
from autoseg.io.dicom.structure_file import (
    StructureFile,
    get_referenced_instance_uids,
    get_referenced_modality,
    get_timestamp,
)

if TYPE_CHECKING:
    from pydicom import Dataset


class SegFile(StructureFile):
    @classmethod
    def from_header(cls, path: Path, header: Dataset) -> SegFile:
        background_value = header.get("PixelPaddingValue", 0) if header.SegmentationType == "LABELMAP" else None
        labels = {int(segment.SegmentNumber): str(segment.SegmentLabel).strip() for segment in header.SegmentSequence}
        series_items = header.get("ReferencedSeriesSequence", ())
        images = [image for series in series_items for image in series.get("ReferencedInstanceSequence", ())] or [
            image for frame in get_frame_attributes(header) for image in frame.get("SourceImageSequence") or ()
        ]
        return cls(
            path=path,
            uid=str(header.get("SOPInstanceUID")),
            frame_of_reference_uid=str(header.get("FrameOfReferenceUID") or header.SeriesInstanceUID),
            referenced_series_uids=frozenset(str(series.SeriesInstanceUID) for series in series_items),
            referenced_instance_uids=get_referenced_instance_uids(images),
            referenced_modality=get_referenced_modality(images),
            roi_names={number: label for number, label in labels.items() if number != background_value},
            roi_types={},
            approval_status=str(header.get("ApprovalStatus") or "").upper(),
            timestamp=get_timestamp(header),
            has_unedited_masks=has_unedited_masks(
                header,
                {segment.get("SegmentAlgorithmType") for segment in header.SegmentSequence},
                lambda: [read_dicom_file(path).PixelData],
            ),
        )

    def read_native_geometry(self) -> Geometry:
        """Return the grid from the first stored frame to the last. Writers often omit empty frames."""
        with translate_read_errors(self.path):
            return self._build_geometry(get_frame_attributes(read_dicom_header(self.path)[0]))

    def read_outlines(self) -> list[np.ndarray]:
        with translate_read_errors(self.path):
            slices = self._build_slices(get_frame_attributes(read_dicom_header(self.path)[0]))
        corners = np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) * (np.array(slices[0].shape) - 1)
        return [image_slice.position + corners @ image_slice.axes.T for image_slice in slices]

    def read_masks(
        self, roi_numbers: Collection[int], geometry: Geometry, source_grid: SeriesGrid | None
    ) -> dict[int, Crop]:
        with translate_read_errors(self.path):
            dataset = read_dicom_file(self.path)
            check_voxel_count((dataset.Rows, dataset.Columns), str(self.path))
            frames = get_frame_attributes(dataset)
            slices = self._build_slices(frames)
            positions = np.array([image_slice.position for image_slice in slices])
            grid = source_grid or geometry
            if isinstance(grid, SeriesGrid) and self.references_grid(grid) and _are_slices_on_grid(slices, grid):
                plane_indices = grid.find_nearest_slices(grid.to_index(positions)[:, 0])
                segments = _decode_segments(self.path, dataset, plane_indices, roi_numbers)
                masks = {number: grid.upsample_mask(mask) for number, mask in segments}
            else:
                grid = self._build_geometry(frames)
                masks = dict(_decode_segments(self.path, dataset, np.rint(grid.to_index(positions)[:, 0]), roi_numbers))
        resampled_masks = {}
        for number, mask in masks.items():
            if source_grid is not None and grid is not source_grid and mask.voxel_count:
                self._check_inside_series(number, _get_voxel_centers(mask, grid), source_grid)
            resampled_mask = resample_mask_nearest(mask, grid, geometry)
            if resampled_mask.voxel_count or not mask.voxel_count:
                resampled_masks[number] = resampled_mask
            else:
                self.report_vanished_roi(number, _get_voxel_centers(mask, grid), geometry)
        return resampled_masks

    def _check_inside_series(self, number: int, points: np.ndarray, grid: SeriesGrid) -> None:
        shape = np.array(grid.shape)
        # The margin of half a voxel allows for a SEG that was resampled to a grid of its own.
        if (np.abs(grid.to_index(points) - (shape - 1) / 2) > shape / 2 + 0.49).any():
            raise InputError(
                f'{self.path}: segment "{self.roi_names[number]}" extends outside the series that it references. '
                "Export the SEG and the complete series again."
            )

    def _build_slices(self, frames: list[FrameAttributes]) -> list[ImageSlice]:
        return [ImageSlice.from_frame(self.path, frame, index) for index, frame in enumerate(frames)]

    def _build_geometry(self, frames: list[FrameAttributes]) -> Geometry:
        slices = sort_slices(self._build_slices(frames))
        offsets = compute_slice_offsets(slices)
        spacings = {
            abs(float(frame.get("SpacingBetweenSlices") or frame.get("SliceThickness") or 0)) for frame in frames
        }
        if 0 in spacings:
            raise InputError(f"{self.path} has neither SpacingBetweenSlices nor SliceThickness. Export it with either.")
        if len(spacings) > 1:
            raise InputError(
                f"{self.path} has frames with slice spacings from {min(spacings):g} to {max(spacings):g} mm. "
                "Put the referenced series in the same directory."
            )
        spacing = spacings.pop()
        if offsets[-1] < POSITION_TOLERANCE_MM:
            return build_stack_geometry(slices, np.zeros(len(slices)), slices[0].normal * spacing)
        if np.abs(offsets - np.rint(offsets / spacing) * spacing).max() > POSITION_TOLERANCE_MM:
            # If slices overlap, SliceThickness is not their spacing.
            spacing = min(interval for interval in np.diff(offsets) if interval > POSITION_TOLERANCE_MM)
        coordinates = np.rint(offsets / spacing)
        return build_stack_geometry(slices, coordinates, (slices[-1].position - slices[0].position) / coordinates[-1])


def _get_voxel_centers(mask: Crop, geometry: Geometry) -> np.ndarray:
    """Return world points in mm for the first and last voxel of each row of `mask`, which span its convex hull."""
    planes, rows = np.nonzero(mask.array.any(axis=2))
    lines = mask.array[planes, rows]
    end_columns = (lines.argmax(axis=1), lines.shape[1] - 1 - lines[:, ::-1].argmax(axis=1))
    indices = np.vstack([np.column_stack([planes, rows, columns]) for columns in end_columns])
    return geometry.crop(mask.bbox).to_world(indices)


def _are_slices_on_grid(slices: list[ImageSlice], grid: SeriesGrid) -> bool:
    positions = np.array([image_slice.position for image_slice in slices])
    coordinates = grid.slice_coordinates[grid.find_nearest_slices(grid.to_index(positions)[:, 0])]
    axes: np.ndarray = np.array([image_slice.axes for image_slice in slices])
    axis_errors: np.ndarray = axes - grid.affine[:3, 1:3]
    corner_errors: np.ndarray = np.dot(np.abs(axis_errors), slices[0].shape)
    position_errors = np.abs(grid.to_world(np.outer(coordinates, [1, 0, 0])) - positions)
    return bool(
        slices[0].shape == grid.shape[1:]
        and corner_errors.max() < POSITION_TOLERANCE_MM
        and position_errors.max() < 2 * POSITION_TOLERANCE_MM
    )


def _decode_segments(
    path: Path, dataset: Dataset, plane_indices: np.ndarray, segment_numbers: Collection[int]
) -> Iterator[tuple[int, Crop]]:
    """Yield each segment's number and mask. `plane_indices` has one index along axis 0 per frame."""
    crops_by_segment: dict[int, list[Crop]] = {number: [] for number in segment_numbers}
    threshold = dataset.MaximumFractionalValue / 2 if dataset.SegmentationType == "FRACTIONAL" else 0
    peaks: dict[int, int] = defaultdict(int)  # the maximum pixel value by segment number
    for plane_index, (frame, pixels) in zip(plane_indices.astype(int).tolist(), decode_frames(dataset), strict=True):
        frame_bbox = (slice(plane_index, plane_index + 1), *(slice(0, size) for size in pixels.shape))
        if dataset.SegmentationType == "LABELMAP":
            frame_masks = split_label_map(pixels[None], frame_bbox)
        else:
            number = int(frame.get("ReferencedSegmentNumber"))
            frame_masks = {number: Crop.from_array(pixels[None] > threshold, frame_bbox)}
            if threshold:
                peaks[number] = max(peaks[number], int(pixels.max()))
        for number in frame_masks.keys() & crops_by_segment.keys():
            crops_by_segment[number].append(frame_masks[number])
    # Such values are a mask on the wrong scale rather than a probability map, and would become a negative.
    if (1 in peaks.values() and threshold >= 1) or 0 < max(peaks.values(), default=0) <= threshold:
        raise InputError(
            f"{path} has a fractional segment with no value above half of MaximumFractionalValue "
            f"({dataset.MaximumFractionalValue}). Export it as BINARY, or correct MaximumFractionalValue."
        )
    for number, crops in crops_by_segment.items():
        yield number, unite_masks(crops)
