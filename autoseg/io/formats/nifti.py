"""NIfTI-1, NIfTI-2 and Analyze 7.5. nibabel parses the header; voxels are decompressed directly into their array."""

import logging
import math
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib
from nibabel import Nifti1Header, Nifti2Header, Spm2AnalyzeHeader
from nibabel.spatialimages import HeaderDataError

from autoseg.core.errors import InputError
from autoseg.core.geometry import FLIP_RAS_LPS, Geometry, Shape, Volume
from autoseg.io.formats.header import CHUNK_BYTES, COMPRESSION_LEVEL, ImageHeader, build_geometry, check_image_size

READ_ERRORS = (OSError, EOFError, ValueError, OverflowError, isal_zlib.error, HeaderDataError)

_MILLIMETERS_BY_UNIT_CODE = {1: 1000.0, 3: 0.001}
_SPATIAL_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
_MAX_DEFLATE_RATIO = 1032
_MAX_PADDING_BYTES = 1024
# Large, because the qform's quaternion is imprecise for rotations near 180 degrees.
_QFORM_TOLERANCE_VOXELS = 0.5

logger = logging.getLogger(__name__)


def read_header(path: Path) -> ImageHeader:
    return _parse_file_header(path, _read_fields(path))


def read_image(path: Path) -> tuple[np.ndarray, ImageHeader]:
    fields = _read_fields(path)
    header = _parse_file_header(path, fields)
    data_path = list_data_files(path)[0] if _is_detached(path) else path
    data_offset = max(fields.get_data_offset(), 0 if _is_detached(path) else fields.single_vox_offset)
    with _open_stream(data_path) as stream:
        voxels = _read_voxels(data_path, stream, data_offset, fields, header)
    if header.has_conflicting_affines:
        logger.warning(f"{path}: its qform and sform disagree. The sform is used; outputs keep both.")
    return voxels, header


def list_data_files(path: Path) -> list[Path]:
    """Return the .img file of a .hdr file."""
    if not _is_detached(path):
        return []
    data_path = path.with_suffix(".IMG" if path.suffix.isupper() else ".img")
    candidates = [data_path, data_path.with_name(f"{data_path.name}.gz")]
    data_paths = list(filter(Path.is_file, candidates))
    if len(data_paths) != 1:
        raise InputError(
            f"{path} needs one data file, {candidates[0].name} or {candidates[1].name}, but has {len(data_paths)}. "
            "Keep exactly one of them in its directory."
        )
    return data_paths


def write_image(path: Path, volume: Volume, reference_path: Path | None) -> None:
    fields = (
        copy_spatial_fields(_read_fields(reference_path)) if reference_path else _build_spatial_fields(volume.geometry)
    )
    array = np.ascontiguousarray(volume.array)
    fields.set_data_dtype(array.dtype)
    fields.set_slope_inter(1, 0)
    fields.set_data_offset(fields.single_vox_offset)
    with (
        path.open("wb") as file,
        igzip.IGzipFile("", "wb", COMPRESSION_LEVEL, file, mtime=0) if _is_compressed(path) else file as stream,
    ):
        stream.write(fields.binaryblock.ljust(fields.single_vox_offset, b"\0"))
        stream.write(array.data.cast("B"))


def parse_header(path: Path, fields: Nifti1Header) -> ImageHeader:
    """The sform takes precedence over the qform."""
    width, height, depth, *extra_sizes = (*map(int, fields.get_data_shape()), 1)
    shape = (depth, height, width)
    color_names = _get_data_type(path, fields).names
    color_count = len(color_names) if color_names else 1
    if sum(size != 1 for size in (*extra_sizes, color_count)) > 1:
        raise InputError(
            f"{path} has more than four axes (shape {fields.get_data_shape()}). "
            "Save each channel as a separate 3D file."
        )
    component_count = math.prod(extra_sizes) * color_count
    check_image_size(path, shape, component_count)
    if fields["sform_code"] > 0:
        geometry = _to_geometry(path, fields, shape, fields.get_sform())
    elif fields["qform_code"] > 0:
        geometry = _to_geometry(path, fields, shape, _get_qform(fields))
    else:  # use ITK's fallback, so that labels drawn in ITK-SNAP or 3D Slicer align
        fallback_affine = FLIP_RAS_LPS @ np.diag([*np.abs(fields["pixdim"][1:4]), 1])
        geometry = _to_geometry(path, fields, shape, fallback_affine)
        return ImageHeader(geometry, component_count, has_world_position=False, has_orientation=False)
    return ImageHeader(geometry, component_count)


def check_qform_agreement(path: Path, fields: Nifti1Header, sform: Geometry) -> bool:
    """Return False if qform and sform are both set and differ. Raise InputError if their handedness differs."""
    if fields["sform_code"] <= 0 or fields["qform_code"] <= 0:
        return True
    try:
        qform = _to_geometry(path, fields, sform.shape, _get_qform(fields))
    except InputError, ValueError:
        return False
    if sform.shape[0] > 1 and np.linalg.det(qform.affine) * np.linalg.det(sform.affine) < 0:
        raise InputError(
            f"{path} has a qform and an sform that are mirror images, so left and right are ambiguous. "
            "Determine which is correct, and set the other's code to 0."
        )
    corner_offsets = sform.to_index(qform.get_corners()) - sform.to_index(sform.get_corners())
    return bool(np.abs(corner_offsets[:, np.array(sform.shape) > 1]).max(initial=0) <= _QFORM_TOLERANCE_VOXELS)


def copy_spatial_fields(source: Nifti1Header) -> Nifti1Header:
    """The other fields describe intensities or may identify the patient."""
    fields = type(source)()
    fields.set_data_shape(source.get_data_shape()[:3])
    for name in _SPATIAL_FIELDS:
        fields[name] = source[name]
    return fields


def _parse_file_header(path: Path, fields: Nifti1Header) -> ImageHeader:
    header = parse_header(path, fields)
    return replace(header, has_conflicting_affines=not check_qform_agreement(path, fields, header.geometry))


def _is_detached(path: Path) -> bool:
    return path.suffix.lower() == ".hdr"


def _is_compressed(path: Path) -> bool:
    return path.name.lower().endswith(".gz")


def _open_stream(path: Path) -> BufferedIOBase:
    return igzip.IGzipFile(path, "rb") if _is_compressed(path) else path.open("rb")


def _read_fields(path: Path) -> Nifti1Header:
    with _open_stream(path) as stream:
        content = stream.read(Nifti2Header.sizeof_hdr)
    for header_class in (Nifti1Header, Nifti2Header):
        for byte_order, endianness in (("little", "<"), ("big", ">")):
            if int.from_bytes(content[:4], byte_order) == header_class.sizeof_hdr:  # type: ignore[arg-type]
                if len(block := content[: header_class.sizeof_hdr]) < header_class.sizeof_hdr:
                    raise EOFError("it ends inside its header")
                fields = header_class(block, endianness=endianness, check=False)
                if not 2 <= fields["dim"][0] <= 7:
                    continue
                if fields["magic"] == (header_class.pair_magic if _is_detached(path) else header_class.single_magic):
                    return fields
                if _is_detached(path) and header_class is Nifti1Header:
                    return _convert_analyze_header(Spm2AnalyzeHeader(block, endianness, check=False))
    raise ValueError("it does not start with a NIfTI header")


def _convert_analyze_header(analyze_fields: Spm2AnalyzeHeader) -> Nifti1Header:
    """Analyze 7.5 has other data in the bytes of NIfTI's qform, sform and units."""
    fields = Nifti1Header(endianness=analyze_fields.endianness)
    for name in ("dim", "pixdim", "datatype", "bitpix", "vox_offset", "scl_slope", "scl_inter"):
        fields[name] = analyze_fields[name]
    return fields


def _get_data_type(path: Path, fields: Nifti1Header) -> np.dtype:
    try:
        dtype = fields.get_data_dtype()
    except KeyError as error:
        raise ValueError(f"its header has the unknown data type code {error}") from error
    if not dtype.names and (dtype.kind not in "iuf" or dtype.itemsize > 8):
        raise InputError(f"{path} has the unsupported data type {dtype.name}. Save it as integers or real numbers.")
    return dtype


def _get_qform(fields: Nifti1Header) -> np.ndarray:
    """The standard treats any non-negative qfac as 1, whereas nibabel requires exactly 1."""
    fields = fields.copy()
    pixdim = fields["pixdim"]
    pixdim[:4] = [-1 if pixdim[0] < 0 else 1, *np.abs(pixdim[1:4])]
    return fields.get_qform()


def _to_geometry(path: Path, fields: Nifti1Header, shape: Shape, ras_affine: np.ndarray) -> Geometry:
    scale = _MILLIMETERS_BY_UNIT_CODE.get(int(fields["xyzt_units"]) & 7, 1.0)
    return build_geometry(path, shape, ras_affine * np.array([[-scale], [-scale], [scale], [1]]))


def _read_voxels(
    path: Path, stream: BufferedIOBase, data_offset: int, fields: Nifti1Header, header: ImageHeader
) -> np.ndarray:
    dtype = fields.get_data_dtype()
    declared_bytes = math.prod(header.shape) * (1 if dtype.names else dtype.itemsize)
    truncation_error = EOFError(f"it ends before the {declared_bytes:,} bytes of voxel data that its header declares")
    if data_offset + declared_bytes > path.stat().st_size * (_MAX_DEFLATE_RATIO if _is_compressed(path) else 1):
        raise truncation_error
    stream.seek(data_offset)
    buffer = np.empty(declared_bytes, np.uint8)
    chunks = (buffer.data[offset : offset + CHUNK_BYTES] for offset in range(0, declared_bytes, CHUNK_BYTES))
    if sum(map(stream.readinto, chunks)) < declared_bytes:
        raise truncation_error
    # gzip verifies its checksum only at the end of the stream.
    if len(stream.read(_MAX_PADDING_BYTES)) == _MAX_PADDING_BYTES:
        raise ValueError(f"it contains more voxels than its header declares ({declared_bytes:,} bytes)")
    if dtype.names:
        return np.moveaxis(buffer.reshape(*header.geometry.shape, -1), -1, 0)
    voxels = buffer.view(dtype).reshape(header.shape)
    if not dtype.isnative:
        voxels = voxels.byteswap(inplace=True).view(dtype.newbyteorder("="))
    slope, intercept = fields.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        voxels = voxels.astype(np.float32, copy=False)
        voxels *= slope
        voxels += intercept
    return voxels


def _build_spatial_fields(geometry: Geometry) -> Nifti1Header:
    fields = Nifti1Header() if max(geometry.shape) <= np.iinfo(np.int16).max else Nifti2Header()
    affine = FLIP_RAS_LPS @ geometry.affine[:, [2, 1, 0, 3]]
    is_orthogonal = np.allclose(geometry.directions.T @ geometry.directions, np.eye(3), atol=1e-4)
    fields.set_data_shape(geometry.shape[::-1])
    fields.set_xyzt_units("mm")
    fields.set_sform(affine, code="scanner")
    fields.set_qform(affine, code="scanner" if is_orthogonal else "unknown")  # a qform cannot represent shear
    return fields
