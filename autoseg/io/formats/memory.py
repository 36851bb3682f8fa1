"""In-memory images: SimpleITK images, nibabel images, and (array, affine) pairs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.geometry import FLIP_RAS_LPS, Geometry
from autoseg.io.formats.header import build_geometry, check_image_size

WorldConvention = Literal["RAS", "LPS"]

_WORLD_TO_LPS = {"RAS": FLIP_RAS_LPS, "LPS": np.eye(4)}


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    name: Path  # replaces the file path in messages
    voxels: np.ndarray  # a copy, of shape (component_count, *geometry.shape)
    geometry: Geometry
    to_source_type: Callable[[np.ndarray], Any]  # converts an array of geometry.shape to the caller's image type
    has_orientation: bool = True


def copy_in_memory_image(image: object, world: WorldConvention | None) -> InMemoryImage:
    """Validate and copy `image`. `world` is required only for an (array, affine) pair."""
    if isinstance(image, tuple) and len(image) == 2 and isinstance(image[0], np.ndarray):
        return _from_array(*image, world)
    # If the caller has an image of either library, that library is already imported.
    if "SimpleITK" in sys.modules and isinstance(image, sys.modules["SimpleITK"].Image):
        return _from_simpleitk(image)
    if "nibabel" in sys.modules and isinstance(image, sys.modules["nibabel"].spatialimages.SpatialImage):
        return _from_nibabel(image)
    raise InputError(
        f"An object of type {type(image).__name__} has no world geometry. Pass a path, a SimpleITK or nibabel image, "
        "or the pair (array, affine) of a NumPy array and its 4 x 4 matrix."
    )


def _from_array(array: np.ndarray, affine: Any, world: WorldConvention | None) -> InMemoryImage:
    name = Path("The array")
    if world not in _WORLD_TO_LPS:
        raise InputError(
            f'world must be "RAS" or "LPS", got {world!r}. Pass world="RAS" (right, anterior, superior) as in nibabel, '
            'or world="LPS" (left, posterior, superior) as in DICOM and ITK.'
        )
    if np.shape(affine) != (4, 4) or not np.array_equal(affine[3], (0, 0, 0, 1)):
        violation = f"last row {affine[3]}" if np.shape(affine) == (4, 4) else f"shape {np.shape(affine)}"
        raise InputError(
            f"The affine must be 4 x 4 with last row 0 0 0 1, and map (i, j, k, 1) to millimeters, got {violation}."
        )
    if array.ndim not in (2, 3):
        raise InputError(f"{name} has {array.ndim} axes, expected 2 or 3. Pass multiple channels as a dict by name.")
    source_shape = array.shape
    lps_affine = _WORLD_TO_LPS[world] @ np.asarray(affine, dtype=np.float64)
    # Keep the caller's memory order, since transposing a large image is slow. A 2D array gets a leading slice axis.
    axes = [2, 1, 0] if array.ndim == 2 or array.flags.f_contiguous else [0, 1, 2]
    voxels = np.atleast_3d(array).transpose(axes)
    check_image_size(name, voxels.shape, 1)
    geometry = build_geometry(name, voxels.shape, lps_affine[:, [*axes[::-1], 3]])

    def to_array(values: np.ndarray) -> np.ndarray:
        return values.transpose(axes).reshape(source_shape)

    return InMemoryImage(name, _copy_voxels(name, voxels[None]), geometry, to_array)


def _from_simpleitk(image: Any) -> InMemoryImage:
    import SimpleITK as sitk

    from autoseg.io.formats import itk

    name, dimension = Path("The SimpleITK image"), image.GetDimension()
    header = itk.build_header(name, image, image.GetNumberOfComponentsPerPixel())
    axis_count = min(dimension, 3)
    origin, spacing = image.GetOrigin()[:axis_count], image.GetSpacing()[:axis_count]
    direction = np.reshape(image.GetDirection(), (dimension, dimension))[:axis_count, :axis_count]
    voxels = sitk.GetArrayViewFromImage(image)
    if image.GetNumberOfComponentsPerPixel() > 1:
        voxels = np.moveaxis(voxels, -1, 0)

    def to_simpleitk(values: np.ndarray) -> Any:
        result = sitk.GetImageFromArray(values if axis_count == 3 else values[0], isVector=False)
        result.SetOrigin(origin)
        result.SetSpacing(spacing)
        result.SetDirection(direction.ravel().tolist())
        return result

    return InMemoryImage(name, _copy_voxels(name, voxels).reshape(header.shape), header.geometry, to_simpleitk)


def _from_nibabel(image: Any) -> InMemoryImage:
    import nibabel

    from autoseg.io.formats import nifti

    name = Path(image.get_filename() or "The nibabel image")
    image_class = nibabel.Nifti2Image if isinstance(image.header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    try:
        fields = image_class.from_image(image).header  # the header that saving would write
        header = nifti.parse_header(name, fields)
        nifti.check_qform_agreement(name, fields, header.geometry)
        voxels = np.asanyarray(image.dataobj).T
    except nifti.READ_ERRORS as error:  # type: ignore[misc]
        raise InputError(f"{name} cannot be read: {error}. Copy or export it again.") from error

    def to_nibabel(values: np.ndarray) -> Any:
        spatial_fields = nifti.copy_spatial_fields(fields)
        spatial_fields.set_data_dtype(values.dtype)
        return image_class(values.T.reshape(image.shape[:3]), spatial_fields.get_best_affine(), spatial_fields)

    voxels = _copy_voxels(name, voxels).reshape(header.shape)
    return InMemoryImage(name, voxels, header.geometry, to_nibabel, header.has_orientation)


def _copy_voxels(name: Path, voxels: np.ndarray) -> np.ndarray:
    if voxels.dtype.kind not in "iuf" or np.ma.is_masked(voxels):
        violation = "masked voxels" if np.ma.is_masked(voxels) else f"voxels of type {voxels.dtype}"
        raise InputError(f"{name} has {violation}. Pass an unmasked array of integers or real numbers.")
    native_dtype = voxels.dtype.newbyteorder("=")
    dtype = np.float32 if native_dtype in (np.float16, np.longdouble) else native_dtype
    return np.array(voxels, dtype=dtype, order="C")
