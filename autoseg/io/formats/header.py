"""Supported file extensions, and the format-independent image header."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from autoseg.core.errors import MAX_CHANNELS, InputError, check_voxel_count
from autoseg.core.geometry import Geometry, Shape

ImageFormat = Literal["nifti", "itk", "raster"]

SEGMENTATION_EXTENSION = ".seg.nrrd"
FORMAT_BY_EXTENSION: dict[str, ImageFormat] = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr"), "nifti"),
    **dict.fromkeys((SEGMENTATION_EXTENSION, ".nrrd", ".nhdr", ".mha", ".mhd"), "itk"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"), "raster"),
}
SUPPORTED_EXTENSIONS_TEXT = ", ".join(FORMAT_BY_EXTENSION)
# A detached header and its data file cannot be replaced atomically, so outputs use the single-file variant.
SINGLE_FILE_EXTENSIONS = {".hdr": ".nii.gz", ".nhdr": ".nrrd", ".mhd": ".mha"}
TIFF_EXTENSIONS = (".tif", ".tiff")
DIRECTORY_SPACING_FILE = "spacing.json"  # for the TIFF stacks of its directory that have no spacing of their own
MILLIMETERS_BY_UNIT = {
    "m": 1000.0,
    "cm": 10.0,
    **dict.fromkeys(("um", "µm", "μm", "micron", "microns"), 0.001),
    "nm": 1e-6,
}
# At level 1, ISA-L's output depends on memory addresses, so it is not reproducible.
COMPRESSION_LEVEL = 3
# A gantry tilt of 60 degrees still gives 0.5.
MIN_DIRECTION_DETERMINANT = 1e-3
# Voxel data is decompressed in chunks that fit the CPU cache.
CHUNK_BYTES = 1 << 18


class Segment(NamedTuple):
    """An entry in the header of a 3D Slicer segmentation."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class ImageHeader:
    geometry: Geometry
    component_count: int = 1
    has_world_position: bool = True
    has_orientation: bool = True  # whether the header states the anatomical direction of each axis
    has_spacing: bool = True  # False for a TIFF stack whose 1 mm spacing is a placeholder
    has_conflicting_affines: bool = False  # a NIfTI header whose qform and sform disagree
    is_bilevel: bool = False  # a raster image that can store only black and white
    segments: tuple[Segment, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.component_count, *self.geometry.shape)


def split_extension(file_name: str) -> tuple[str, str]:
    """Return the stem and the lowercase extension, which is "" if it is not a supported image extension."""
    for extension in FORMAT_BY_EXTENSION:
        if file_name[-len(extension) :].lower() == extension:
            return file_name[: -len(extension)], extension
    return file_name, ""


def get_image_format(path: Path) -> ImageFormat | None:
    return FORMAT_BY_EXTENSION.get(split_extension(path.name)[1])


def is_raster_image(path: Path) -> bool:
    return get_image_format(path) == "raster"


def is_slicer_segmentation(path: Path) -> bool:
    return split_extension(path.name)[1] == SEGMENTATION_EXTENSION


def get_output_extension(reference_path: Path, floating_point: bool = False) -> str:
    """Return the extension for an output on the grid of the image at `reference_path`."""
    extension = reference_path.suffix.lower()
    if extension in TIFF_EXTENSIONS:
        from autoseg.io.images import read_geometry

        return ".tif" if floating_point or read_geometry(reference_path).shape[0] > 1 else ".png"
    if is_raster_image(reference_path):
        return ".tif" if floating_point else ".png"
    return SINGLE_FILE_EXTENSIONS.get(extension, extension) if get_image_format(reference_path) == "itk" else ".nii.gz"


def check_image_size(path: Path, shape: Shape, component_count: int) -> None:
    if min(component_count, *shape) < 1:
        raise InputError(
            f"{path} has an empty axis: its header declares shape {shape} and {component_count} components. "
            "Export the image again."
        )
    if component_count > MAX_CHANNELS:
        raise InputError(
            f"{path} contains {component_count} volumes, which exceeds the limit of {MAX_CHANNELS} channels. "
            "Save the volume to segment as a separate file."
        )
    check_voxel_count(shape if component_count == 1 else (component_count, *shape), str(path))


def check_spacing(path: Path, header: ImageHeader) -> None:
    if not header.has_spacing:
        raise InputError(
            f'{path} is a TIFF stack without a voxel spacing. Write {{"spacing": [z, y, x]}} in mm to '
            f"{path.with_suffix('.json').name} beside it, or to {DIRECTORY_SPACING_FILE} for the whole directory."
        )


def build_geometry(path: Path, shape: Shape, affine: np.ndarray) -> Geometry:
    """Validate `affine`, which maps the file's (i, j, k) to LPS millimeters, for an array indexed [k, j, i]."""
    affine = affine[:, [2, 1, 0, 3]]
    axes = affine[:3, :3]
    with np.errstate(all="ignore"):
        if shape[0] == 1 and not axes[:, 0].any():  # writers of single slices often omit the slice axis
            normal = np.cross(axes[:, 2], axes[:, 1])
            axes[:, 0] = normal / np.linalg.norm(normal)
        determinant = abs(np.linalg.det(axes / np.linalg.norm(axes, axis=0)))
    if not (np.isfinite(affine).all() and determinant > MIN_DIRECTION_DETERMINANT):
        raise InputError(
            f"{path} has a singular or non-finite affine (zero spacing, parallel axes or NaN), so its voxels "
            "have no position. Correct the header or export the image again."
        )
    return Geometry(shape, affine)
