"""Reading and writing image files in any supported format, and checking their alignment in world space."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

import numpy as np

from autoseg.core.dataset import ImageSource, Pairing
from autoseg.core.errors import InputError
from autoseg.core.files import compute_content_hash, compute_file_digest, write_atomically
from autoseg.core.formatting import format_count
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.formats.header import (
    SINGLE_FILE_EXTENSIONS,
    SUPPORTED_EXTENSIONS_TEXT,
    ImageHeader,
    check_spacing,
    get_image_format,
    is_raster_image,
)

# As a fraction of the smaller field of view.
MIN_OVERLAP = 0.5
# Below this displacement, pairing by voxel index and pairing in world space select the same voxels.
MAX_ROUNDING_ERROR_VOXELS = 0.4

logger = logging.getLogger(__name__)


def read_header(path: Path) -> ImageHeader:
    with _translate_read_errors(path) as format_module:
        return format_module.read_header(path)


def read_geometry(path: Path) -> Geometry:
    return read_header(path).geometry


def read_image(path: Path, as_labels: bool = False) -> tuple[np.ndarray, ImageHeader]:
    """Return the voxels, with shape `header.shape`, and the header.

    With `as_labels`, a palette image yields its indices, not its colors, and transparent pixels are background.
    """
    with _translate_read_errors(path) as format_module:
        return format_module.read_image(path, as_labels) if is_raster_image(path) else format_module.read_image(path)


def read_volume(path: Path) -> Volume:
    """Read a single-component image."""
    return extract_component(path, *read_image(path), None)


def list_image_files(path: Path) -> list[Path]:
    """Return `path` and the files that are read with it: a detached header's data, or a TIFF stack's spacing."""
    if path.suffix.lower() in (".gz", ".nii") or not get_image_format(path):
        return [path]
    with _translate_read_errors(path) as format_module:
        return [path, *format_module.list_data_files(path)]


def compute_image_digest(path: Path) -> str:
    """Hash `list_image_files(path)`. For a single file, this is `compute_file_digest`."""
    digests = [compute_file_digest(file_path) for file_path in list_image_files(path)]
    return digests[0] if len(digests) == 1 else compute_content_hash(digests)


def get_decoding_revision(path: Path, as_labels: bool) -> int:
    """Return 1 for a file that release 0.1.0 decoded to other voxels, so that results cached from it are stale."""
    if not is_raster_image(path):
        return 0
    with suppress(InputError), _translate_read_errors(path) as format_module:  # reading the case reports it
        return int(format_module.exceeds_opaque_8_bit_color(path, as_labels))
    return 0


def read_channels(images: Mapping[str, ImageSource]) -> dict[str, Volume]:
    """Read each channel of a case on its native grid. The intensities are finite and not constant."""
    decoded_images = {path: read_image(path) for path in dict.fromkeys(source.path for source in images.values())}
    channels = {}
    for name, source in images.items():
        voxels, header = decoded_images[source.path]
        check_spacing(source.path, header)
        channels[name] = extract_component(source.path, voxels, header, source.component)
        sanitize_intensities(channels[name].array, f"{source.path} (channel {name})")
    return channels


def write_image(path: Path, volume: Volume, reference_path: Path | None = None) -> None:
    """Write `volume` atomically, in the format of `path`'s extension.

    `reference_path` is an image on the same grid. If it has the same format, its spatial header is copied.
    """
    format_module = _import_format_module(path)
    if single_file_extension := SINGLE_FILE_EXTENSIONS.get(path.suffix.lower()):
        raise InputError(f"{path} would be a detached header. Use the extension {single_file_extension}.")
    if reference_path and get_image_format(reference_path) != get_image_format(path):
        reference_path = None
    if reference_path and not read_geometry(reference_path).is_same_grid(volume.geometry):
        raise ValueError(f"The volume for {path} is not on the grid of reference_path {reference_path}.")
    if volume.array.dtype == bool:
        volume = Volume(volume.array.view(np.uint8), volume.geometry)
    elif volume.array.dtype.kind == "f":
        volume = Volume(volume.array.astype(np.float32, copy=False), volume.geometry)
    with write_atomically(path) as temporary_path:
        format_module.write_image(temporary_path, volume, reference_path)


def sanitize_intensities(array: np.ndarray, description: str) -> None:
    """Replace non-finite values in place with the minimum. Raise InputError if the image is constant."""
    minimum, maximum = array.min(), array.max()
    replaced_count = 0
    if not (np.isfinite(minimum) and np.isfinite(maximum)):
        is_finite = np.isfinite(array)
        if not is_finite.any():
            raise InputError(f"{description} has only NaN or infinite values. Export the image again.")
        minimum, maximum = array.min(where=is_finite, initial=np.inf), array.max(where=is_finite, initial=-np.inf)
        replaced_count = array.size - int(np.count_nonzero(is_finite))
        array[~is_finite] = minimum
    if minimum == maximum:
        raise InputError(f"{description} has the constant value {minimum:g}. Export the image again.")
    if replaced_count:
        logger.warning(
            f"{description}: {replaced_count:,} NaN or infinite voxels were replaced with the minimum, {minimum:g}."
        )


def resolve_geometry(
    reference: Geometry, reference_path: Path, geometry: Geometry, path: Path, pairing: Pairing | None, is_label: bool
) -> Geometry:
    """Return the grid on which the voxels of `path`, whose header has `geometry`, are paired with `reference`.

    Raises:
        InputError: If the two cannot be aligned, or if their headers conflict and `pairing` does not resolve that.
    """
    if reference.is_same_grid(geometry):
        return geometry
    has_same_shape = reference.shape == geometry.shape
    is_raster_pair = is_raster_image(path) and is_raster_image(reference_path)
    if has_same_shape and (pairing == "index" or (is_raster_pair and _has_default_affine(geometry))):
        return reference
    headers = [read_header(image_path) for image_path in (reference_path, path) if _is_image_file(image_path)]
    if pairing == "world" and all(header.has_world_position for header in headers):
        check_overlap(reference, geometry, path)
        return geometry
    has_conflicting_affines = any(header.has_conflicting_affines for header in headers)
    # Two acquisitions often have the same matrix size, whereas a label of its image's size was drawn on that image.
    is_ambiguous = (
        (has_same_shape or has_conflicting_affines) if is_label else has_same_shape and has_conflicting_affines
    )
    if is_ambiguous and not _has_same_voxels(reference, geometry):
        raise _make_ambiguous_geometry_error(reference, geometry, path, has_conflicting_affines)
    check_alignment(reference, geometry, path)
    return geometry


def check_alignment(reference: Geometry, geometry: Geometry, path: Path) -> None:
    """Raise InputError unless `geometry`, read from `path`, can be resampled onto `reference` in world space."""
    if reference.is_same_grid(geometry):
        return
    has_same_shape = reference.shape == geometry.shape
    if _is_image_file(path) and not read_header(path).has_world_position:
        if not has_same_shape:
            raise InputError(
                f"{path} has size {_format_size(geometry)} and its reference image {_format_size(reference)}. "
                "It has no position in space, so the two cannot be aligned. Save both at the same size."
            )
        raise _make_ambiguous_geometry_error(reference, geometry, path)
    # A header that was copied only in part has the origin 0, or the other's origin with another spacing or direction.
    reference_origin, origin = reference.affine[:3, 3], geometry.affine[:3, 3]
    has_lost_header = not (origin.any() and reference_origin.any()) or np.allclose(origin, reference_origin, atol=1e-3)
    if has_same_shape and has_lost_header and _is_image_file(path) and not _has_same_voxels(reference, geometry):
        raise _make_ambiguous_geometry_error(reference, geometry, path)
    check_overlap(reference, geometry, path)


def check_overlap(reference: Geometry, geometry: Geometry, description: object) -> None:
    if (overlap := reference.compute_overlap_fraction(geometry)) < MIN_OVERLAP:
        distance_mm = np.linalg.norm(reference.center - geometry.center)
        raise InputError(
            f"{description} barely overlaps its reference image: the overlap is {overlap:.0%} of the smaller field of "
            f"view (minimum {MIN_OVERLAP:.0%}), and their centers are {distance_mm:.0f} mm apart. "
            "Check that both belong to this case, then register them or correct the header."
        )


def _import_format_module(path: Path) -> ModuleType:
    """Return the module that defines `read_header`, `read_image`, `list_data_files`, `write_image` and `READ_ERRORS`.

    The imports are lazy, so that reading NIfTI does not load SimpleITK.
    """
    match get_image_format(path):
        case "nifti":
            from autoseg.io.formats import nifti

            return nifti
        case "itk":
            from autoseg.io.formats import itk

            return itk
        case "raster":
            from autoseg.io.formats import raster

            return raster
        case None:
            raise InputError(f"{path} has an unsupported extension. Convert it to one of {SUPPORTED_EXTENSIONS_TEXT}.")


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[ModuleType]:
    """Yield the format module for `path`, and re-raise its library's exceptions as InputError."""
    format_module = _import_format_module(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist or is a broken symlink. Restore the file or correct the path.")
    try:
        yield format_module
    except PermissionError as error:
        raise InputError(f"{path} is not readable. Change its permissions.") from error
    except format_module.READ_ERRORS as error:
        cause = str(error).strip().rpartition("\n")[2].rstrip(".")  # ITK's last line is the most specific
        raise InputError(f"{path} is corrupt or truncated: {cause}. Copy or export it again.") from error


def extract_component(path: Path, voxels: np.ndarray, header: ImageHeader, component: int | None) -> Volume:
    """Select `component` from the result of `read_image`. None requires a single-component image."""
    component_count = len(voxels)
    if is_raster_image(path) and (component is None or component_count == 1) and (voxels == voxels[0]).all():
        return Volume(voxels[0].copy(), header.geometry)  # grayscale, stored as one component or as three equal ones
    if component is None and component_count > 1:
        noun = "color components" if is_raster_image(path) else "volumes"
        raise InputError(
            f"{path} contains {component_count} {noun}, expected 1. "
            "Save it with one value per voxel or, if they are channels, list each in dataset.json."
        )
    if (component or 0) >= component_count:
        raise InputError(
            f"{path} contains only {format_count(component_count, 'channel')}, but channel index {component} is "
            "required. Export it with all channels."
        )
    return Volume(np.ascontiguousarray(voxels[component or 0]), header.geometry)


def _has_default_affine(geometry: Geometry) -> bool:
    """Libraries write an axis-aligned affine with unit spacing and zero origin for an array without a header."""
    return bool(np.isin(np.abs(geometry.affine), (0, 1)).all() and not geometry.affine[:3, 3].any())


def _is_image_file(path: Path) -> bool:
    """DICOM series and in-memory images are identified by paths that are not image files."""
    return bool(get_image_format(path)) and path.is_file()


def _has_same_voxels(reference: Geometry, geometry: Geometry) -> bool:
    """Whether the grids differ only in axis order, flips and rounding."""
    reference, geometry = reference.to_anatomical(), geometry.to_anatomical()
    offsets = reference.to_index(geometry.get_corners()) - reference.to_index(reference.get_corners())
    return reference.shape == geometry.shape and bool(np.abs(offsets).max() < MAX_ROUNDING_ERROR_VOXELS)


def _make_ambiguous_geometry_error(
    reference: Geometry, geometry: Geometry, path: Path, has_conflicting_affines: bool = False
) -> InputError:
    if has_conflicting_affines:
        cause = "is on another grid than its reference image, and the qform and sform of one of the two disagree"
    else:
        cause = "has the same size as its reference image, but another position, spacing or orientation"
    if reference.compute_overlap_fraction(geometry) < MIN_OVERLAP:
        cause = f"barely overlaps its reference image in world space. It {cause}"
    return InputError(
        f"{path} {cause} ({_format_grid(geometry)}, against {_format_grid(reference)}), so their pairing is ambiguous. "
        "If the voxels correspond one to one, save it with that image's header or, for training, set "
        '"pairing": "index" in dataset.json. If both headers are correct, set "pairing": "world".'
    )


def _format_grid(geometry: Geometry) -> str:
    origin = ", ".join(f"{coordinate + 0:.4g}" for coordinate in geometry.affine[:3, 3])
    return f"origin ({origin}) and spacing {' x '.join(f'{step:.4g}' for step in geometry.spacing[::-1])} mm"


def _format_size(geometry: Geometry) -> str:
    depth, height, width = geometry.shape
    return f"{width} x {height} x {depth}" if depth > 1 else f"{width} x {height}"
