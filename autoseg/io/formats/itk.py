"""NRRD and MetaImage, through SimpleITK."""

import errno
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib

from autoseg.core.errors import InputError
from autoseg.core.geometry import Volume
from autoseg.io.formats.header import (
    CHUNK_BYTES,
    MILLIMETERS_BY_UNIT,
    ImageHeader,
    Segment,
    build_geometry,
    check_image_size,
)

READ_ERRORS = (OSError, EOFError, RuntimeError, ValueError, isal_zlib.error)

_NRRD_FIELD = re.compile(r"([^:]*):(?!=)(.*)")  # `key:=value` is user data
_METAIMAGE_FIELD = re.compile(r"([^=:]*)[=:](.*)")
_ANATOMICAL_SPACE = re.compile(r"(?:left|right)-\w+-superior|[lr][ap]s", re.IGNORECASE)
_METAIMAGE_DIRECTION_FIELDS = ("transformmatrix", "orientation", "rotation")
_MAX_HEADER_LINES = 100_000
_GZIP_OR_ZLIB_WBITS = 32 + 15


def read_header(path: Path) -> ImageHeader:
    return _parse_header(path, _create_reader(path))


def read_image(path: Path) -> tuple[np.ndarray, ImageHeader]:
    reader = _create_reader(path)
    header = _parse_header(path, reader)
    _check_voxel_data(path, math.prod(header.shape) * _get_item_size(reader))
    voxels = sitk.GetArrayFromImage(reader.Execute())
    if voxels.dtype.kind == "c":
        raise InputError(f"{path} has the unsupported data type {voxels.dtype}. Save it as integers or real numbers.")
    if reader.GetNumberOfComponents() > 1:
        voxels = np.moveaxis(voxels, -1, 0)
    return voxels.reshape(header.shape), header


def write_image(path: Path, volume: Volume, reference_path: Path | None) -> None:
    axis_count = min(_create_reader(reference_path).GetDimension(), 3) if reference_path else 3
    geometry = volume.geometry
    image = sitk.GetImageFromArray(volume.array if axis_count == 3 else volume.array[0], isVector=False)
    image.SetOrigin(geometry.affine[:axis_count, 3].tolist())
    image.SetSpacing(geometry.spacing[::-1][:axis_count].tolist())
    image.SetDirection(geometry.directions[:, ::-1][:axis_count, :axis_count].ravel().tolist())
    try:
        sitk.WriteImage(image, str(path), useCompression=True, compressionLevel=1)
    except RuntimeError as error:
        raise OSError(str(error)) from error
    try:  # ITK ignores failed writes of the voxel data
        _check_voxel_data(path, volume.array.nbytes)
    except READ_ERRORS as error:  # type: ignore[misc]  # the stubs of isal declare its error as an instance
        raise OSError(
            errno.ENOSPC, "The image was only partly written; the disk is probably full", str(path)
        ) from error


def list_data_files(path: Path) -> list[Path]:
    """Return the data file of a detached header. Raise InputError unless it is in the header's directory."""
    fields, _ = _read_text_header(path)
    name = fields.get("datafile") if _is_nrrd(path) else fields["elementdatafile"]
    if name is None or (not _is_nrrd(path) and name in ("LOCAL", "Local", "local")):
        return []
    portable_path = PureWindowsPath(name)  # which recognizes both separators
    if portable_path.anchor or ".." in portable_path.parts or name.startswith("~"):
        raise InputError(
            f"{path} names the data file {name}, which is not a relative path inside its directory. "
            "Move the data file next to the header and correct the header, or save the image as a single file."
        )
    if name.startswith("LIST") or "%" in name or name == "-":
        raise InputError(f"{path} has its voxel data in a list of files ({name}). Save the image as a single file.")
    if not (path.parent / name).is_file():
        raise InputError(f"{path} names the data file {name}, which does not exist. Restore it next to the header.")
    return [path.parent / name]


def build_header(
    path: Path, image: sitk.Image | sitk.ImageFileReader, components_per_voxel: int, units: Sequence[str] = ()
) -> ImageHeader:
    """Axes after the third count as components. `units` has the length unit of each world axis (default: mm)."""
    width, height, depth, *extra_sizes = [*map(int, image.GetSize()), 1]
    shape = (depth, height, width)
    component_count = math.prod(extra_sizes) * components_per_voxel
    check_image_size(path, shape, component_count)
    dimension = image.GetDimension()
    axis_count = min(dimension, 3)
    axis_vectors = np.reshape(image.GetDirection(), (dimension, dimension)) * image.GetSpacing()
    affine = np.eye(4)
    affine[:axis_count, :axis_count] = axis_vectors[:axis_count, :axis_count]
    affine[:axis_count, 3] = image.GetOrigin()[:axis_count]
    for row, unit in zip(affine, units[:axis_count], strict=False):
        row *= MILLIMETERS_BY_UNIT.get(unit, 1.0)
    return ImageHeader(build_geometry(path, shape, affine), component_count)


def _create_reader(path: Path) -> sitk.ImageFileReader:
    list_data_files(path)  # validates the data file's path before ITK opens it
    reader = sitk.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if _is_nrrd(path) else "MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _parse_header(path: Path, reader: sitk.ImageFileReader) -> ImageHeader:
    fields, _ = _read_text_header(path)
    units = re.findall(r"\w+", fields.get("spaceunits", "").lower())  # ITK ignores this field
    header = build_header(path, reader, reader.GetNumberOfComponents(), units)
    if _is_nrrd(path):
        has_orientation = bool(_ANATOMICAL_SPACE.match(fields.get("space", ""))) and "spacedirections" in fields
    else:
        has_orientation = reader.GetDimension() > 2 and any(name in fields for name in _METAIMAGE_DIRECTION_FIELDS)
    return replace(header, has_orientation=has_orientation, segments=_parse_segments(reader, header.component_count))


def _parse_segments(reader: sitk.ImageFileReader, layer_count: int) -> tuple[Segment, ...]:
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
    indices = {int(match[1]) for key in fields if (match := re.fullmatch(r"Segment(\d+)_(?:Name|LabelValue)", key))}
    segments = []
    for index in sorted(indices):
        # Before version 4.11, 3D Slicer stored each segment as the value 1 in its own layer.
        default_layer = 0 if f"Segment{index}_LabelValue" in fields else index
        segment = Segment(
            fields.get(f"Segment{index}_Name", "").strip(),
            int(fields.get(f"Segment{index}_Layer", default_layer)),
            int(fields.get(f"Segment{index}_LabelValue", 1)),
        )
        if not 0 <= segment.layer < layer_count:
            raise ValueError(f"its segment {segment.name} is in layer {segment.layer}, but it has {layer_count} layers")
        segments.append(segment)
    return tuple(segments)


def _is_nrrd(path: Path) -> bool:
    return path.suffix.lower() in (".nrrd", ".nhdr")


def _read_text_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the header fields, by lowercase name without spaces, and the byte offset at which the header ends."""
    is_nrrd = _is_nrrd(path)
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        for line in itertools.islice(file, _MAX_HEADER_LINES):
            text = line.decode(errors="surrogateescape").rstrip("\r\n")
            if match := (_NRRD_FIELD if is_nrrd else _METAIMAGE_FIELD).match(text):
                fields.setdefault("".join(match[1].lower().split()), match[2].strip())
            if (is_nrrd and not text) or (not is_nrrd and "elementdatafile" in fields):
                return fields, file.tell()
        if not is_nrrd or "datafile" not in fields or file.read(1):
            raise EOFError("it ends inside its header")
        return fields, file.tell()


def _get_item_size(reader: sitk.ImageFileReader) -> int:
    return sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()


def _check_voxel_data(path: Path, declared_bytes: int) -> None:
    """ITK allocates any size that a header declares, and returns voxels that fail their checksum."""
    fields, data_offset = _read_text_header(path)
    if data_paths := list_data_files(path):
        path, data_offset = data_paths[0], max(0, int(fields.get("headersize", 0)))
    available_bytes = path.stat().st_size - data_offset
    fields = {name: value.lower() for name, value in fields.items()}
    if fields.get("encoding") in ("gz", "gzip") or fields.get("compresseddata") == "true":
        available_bytes = _count_decompressed_bytes(path, data_offset, declared_bytes)
    elif fields.get("encoding", "raw") != "raw" or fields.get("binarydata") == "false":
        available_bytes *= 8  # in text encodings, one digit can represent an 8-byte value
    if available_bytes < declared_bytes:
        raise EOFError(f"it ends before the {declared_bytes:,} bytes of voxel data that its header declares")


def _count_decompressed_bytes(path: Path, data_offset: int, declared_bytes: int) -> int:
    decompressor, total_bytes = isal_zlib.decompressobj(_GZIP_OR_ZLIB_WBITS), 0
    with path.open("rb") as file:
        file.seek(data_offset)
        while not decompressor.eof:
            compressed_chunk = decompressor.unconsumed_tail or file.read(CHUNK_BYTES)
            decompressed_bytes = len(decompressor.decompress(compressed_chunk, CHUNK_BYTES))
            if not (compressed_chunk or decompressed_bytes or decompressor.eof):
                raise EOFError("its compressed stream is incomplete")
            total_bytes += decompressed_bytes
            if total_bytes > declared_bytes + CHUNK_BYTES:
                raise ValueError(f"it contains more voxels than its header declares ({declared_bytes:,} bytes)")
    return total_bytes
