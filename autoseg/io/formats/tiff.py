"""TIFF stacks and TIFF images with more than 8 bits per color component, through tifffile."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from autoseg.core.errors import InputError
from autoseg.core.files import read_json
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.formats.header import DIRECTORY_SPACING_FILE, MILLIMETERS_BY_UNIT, ImageHeader, check_image_size

_MILLIMETERS_BY_TIFF_UNIT = MILLIMETERS_BY_UNIT | {"mm": 1.0, "inch": 25.4, "in": 25.4}


def read_header(path: Path) -> ImageHeader:
    with tifffile.TiffFile(path) as file:
        return _parse_header(path, file)


def read_image(path: Path) -> tuple[np.ndarray, np.ndarray | None, ImageHeader]:
    """Return the voxels, the alpha channel if there is one, and the header."""
    with tifffile.TiffFile(path) as file:
        header = _parse_header(path, file)
        axes, _ = _get_axes(path, file)
        has_alpha = _has_alpha(file, axes)
        voxels = file.asarray() if len(file.series) == 1 else np.stack([page.asarray() for page in file.pages])
    component_axes = [index for index, axis in enumerate(axes) if axis in "CS"]
    voxels = np.moveaxis(voxels, component_axes, range(len(component_axes))).reshape(-1, *header.geometry.shape)
    alpha = voxels[header.component_count] if has_alpha else None
    return voxels[: header.component_count].astype(np.uint8 if voxels.dtype == bool else voxels.dtype), alpha, header


def write_stack(path: Path, volume: Volume) -> None:
    metadata = {"axes": "ZYX", "spacing_mm": volume.geometry.spacing.tolist()}
    tifffile.imwrite(path, volume.array, photometric="minisblack", compression="zlib", metadata=metadata)


def list_spacing_files(path: Path) -> list[Path]:
    """Return the JSON files that the spacing of a stack depends on."""
    candidates = (_find_sidecar(path), path.with_name(DIRECTORY_SPACING_FILE))
    return [candidate for candidate in candidates if candidate and candidate.is_file()]


def _find_sidecar(path: Path) -> Path | None:
    """Return the JSON file in which nnU-Net stores the spacing of a stack."""
    case_name, _, channel_index = path.stem.rpartition("_")
    has_channel_index = len(channel_index) == 4 and channel_index.isdecimal()
    stems = [path.stem, case_name] if has_channel_index else [path.stem]
    return next(filter(Path.is_file, (path.with_name(f"{stem}.json") for stem in stems)), None)


def _get_axes(path: Path, file: tifffile.TiffFile) -> tuple[str, tuple[int, ...]]:
    """Return tifffile's axis codes and the shape. C and S are components; any other axis but Y and X is slices."""
    series = file.series[0]
    if len(file.series) == 1:
        return series.axes, series.shape
    # A stack that was written page by page has one series per page.
    if any(other.shape != series.keyframe.shape for other in file.series):
        raise InputError(f"{path} contains {len(file.series)} images of different sizes. Save each as a separate file.")
    return f"Z{series.axes}", (len(file.series), *series.shape)


def _has_alpha(file: tifffile.TiffFile, axes: str) -> bool:
    """Whether the sample after the gray value or the three colors is opacity. Others are further channels."""
    page = file.pages.first
    is_gray_or_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB or page.samplesperpixel == 2
    return is_gray_or_rgb and "C" not in axes and any(page.extrasamples[:1])


def _parse_header(path: Path, file: tifffile.TiffFile) -> ImageHeader:
    axes, sizes = _get_axes(path, file)
    slice_counts = [size for axis, size in zip(axes, sizes, strict=True) if axis not in "CSYX" and size > 1]
    if len(slice_counts) > 1:
        raise InputError(f"{path} has the axes {axes} with shape {sizes}. Save each 3D volume as a separate file.")
    shape = (math.prod(slice_counts), sizes[axes.index("Y")], sizes[axes.index("X")])
    component_count = math.prod(size for axis, size in zip(axes, sizes, strict=True) if axis in "CS")
    if file.pages.first.photometric == tifffile.PHOTOMETRIC.RGB and "C" not in axes:
        component_count = 3
    elif _has_alpha(file, axes):
        component_count -= 1
    check_image_size(path, shape, component_count)
    _check_completeness(file, math.prod(sizes))
    spacing = _find_spacing(path, file)
    geometry = Geometry.from_spacing(shape, spacing) if spacing and shape[0] > 1 else Geometry.from_spacing(shape)
    has_spacing = spacing is not None or shape[0] == 1
    return ImageHeader(
        geometry, component_count, has_world_position=False, has_orientation=False, has_spacing=has_spacing
    )


def _check_completeness(file: tifffile.TiffFile, value_count: int) -> None:
    """tifffile logs that an ImageJ stack is truncated, and returns its remaining pages."""
    declared_count = (file.imagej_metadata or {}).get("images", 0) * file.pages.first.size
    if value_count < declared_count:
        raise EOFError("it ends before its last page")


def _find_spacing(path: Path, file: tifffile.TiffFile) -> tuple[float, float, float] | None:
    """Return the spacing in mm of slices, rows and columns: that of the sidecar, the metadata or the directory."""
    if spacing := _read_json_spacing(_find_sidecar(path)):
        return spacing
    if (embedded_spacing := _read_embedded_spacing(file)) is not None:
        return _validate_spacing(embedded_spacing, path)
    return _read_json_spacing(path.with_name(DIRECTORY_SPACING_FILE))


def _read_json_spacing(path: Path | None) -> tuple[float, float, float] | None:
    if path and path.is_file() and isinstance(content := read_json(path), dict) and "spacing" in content:
        return _validate_spacing(content["spacing"], path)
    return None


def _validate_spacing(spacing: Any, path: Path) -> tuple[float, float, float]:
    match spacing:
        case [z, y, x] if all(isinstance(step, int | float) and 0 < step < math.inf for step in (z, y, x)):
            return z, y, x
    raise InputError(f"{path} has the spacing {spacing}. Write three positive numbers: z, y and x in mm.")


def _read_embedded_spacing(file: tifffile.TiffFile) -> list[float] | None:
    """A unit that is not a known length, such as ImageJ's "pixel", gives no spacing."""
    imagej = file.imagej_metadata or {}
    if scale := _MILLIMETERS_BY_TIFF_UNIT.get(str(imagej.get("unit")).replace("\\u00B5", "u")):
        x_resolution, y_resolution = file.pages.first.resolution
        return [scale * imagej.get("spacing", 1.0), scale / y_resolution, scale / x_resolution]  # ImageJ omits a 1
    if file.ome_metadata:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        with suppress(KeyError):
            return [
                pixels[f"PhysicalSize{axis}"] * _MILLIMETERS_BY_TIFF_UNIT[pixels.get(f"PhysicalSize{axis}Unit", "um")]
                for axis in "ZYX"
            ]
    return file.shaped_metadata[0].get("spacing_mm") if file.shaped_metadata else None
