"""An image series and the decoding of its voxels."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.geometry import Volume
from autoseg.io.dicom.files import FrameAttributes, read_dicom_file, translate_read_errors
from autoseg.io.dicom.grid import ImageSlice, SeriesGrid, build_series_grid, sort_slices
from autoseg.io.dicom.pixels import decode_frames
from autoseg.io.dicom.suv import apply_value_mapping, compute_suv_factors

# In order of preference as the reference channel.
MODALITIES = ("CT", "PET", "MR")


@dataclass(eq=False)
class DicomSeries:
    uid: str
    study_uid: str
    frame_of_reference_uid: str
    sop_class_uid: str
    modality: str
    series_number: str
    description: str
    has_contrast_agent: bool
    directory_names: tuple[str, ...]  # from the indexed root down to the directory of the first file
    unsorted_slices: list[ImageSlice] = field(default_factory=list)
    # If any instance has undergone lossy compression: its ratio and method by keyword, as far as it states them.
    lossy_compression: dict[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.display_name} in {self.unsorted_slices[0].path.parent}"

    @property
    def display_name(self) -> str:
        return f'{self.modality} series {self.series_number} "{self.description}" ({self.slice_count} slices)'

    @property
    def slice_count(self) -> int:
        return len(self.unsorted_slices)

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(image_slice.path for image_slice in self.unsorted_slices))

    @cached_property
    def instance_uids(self) -> set[str]:
        return {image_slice.sop_instance_uid for image_slice in self.unsorted_slices}

    @cached_property
    def slices(self) -> list[ImageSlice]:
        return sort_slices(self.unsorted_slices)

    @cached_property
    def grid(self) -> SeriesGrid:
        return build_series_grid(self.slices, self.uid)

    def read_volume(self) -> Volume:
        """Return float32 voxels: CT in Hounsfield units, PET in body-weight SUV."""
        grid = self.grid
        slice_indices = {
            (image_slice.path, image_slice.frame_index or 0): index for index, image_slice in enumerate(self.slices)
        }
        array = np.empty((len(slice_indices), *grid.shape[1:]), dtype=np.float32)
        frames = {}
        for path in self.files:
            with translate_read_errors(path):
                dataset = read_dicom_file(path)
                if "ModalityLUTSequence" in dataset:
                    raise InputError(f"{path} has an unsupported ModalityLUTSequence. Export it with a RescaleSlope.")
                for frame_index, (frame, pixels) in enumerate(decode_frames(dataset)):
                    index = slice_indices[path, frame_index]
                    if self.modality == "PET":
                        frame = apply_value_mapping(frame)
                    slope = frame.get("RescaleSlope")
                    np.multiply(pixels, float(1 if slope is None else slope), out=array[index], dtype=np.float32)
                    array[index] += float(frame.get("RescaleIntercept") or 0)
                    frames[index] = frame
                dataset.pop("PixelData", None)
        if self.modality == "PET":
            array *= self._compute_suv_factors([frames[index] for index in range(len(array))])[:, None, None]
        return Volume(grid.upsample_image(array), grid)

    def _compute_suv_factors(self, frames: list[FrameAttributes]) -> np.ndarray:
        with translate_read_errors(self.unsorted_slices[0].path):
            try:
                return np.array(compute_suv_factors(frames), dtype=np.float32)
            except InputError as error:
                raise InputError(
                    f"{self} cannot be converted to SUV: {error}. Export it in Bq/ml or as SUV, with the "
                    "patient's weight, the injected dose and the injection time."
                ) from error
