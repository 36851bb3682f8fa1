"""PNG, JPEG, TIFF and BMP, through Pillow. A raster image is a single slice with 1 mm spacing, or a TIFF stack."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.formats.header import TIFF_EXTENSIONS, ImageHeader

READ_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, RuntimeError, IndexError, struct.error)

_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_JPEG_FORMATS = ("JPEG", "MPO")
_TRANSPOSING_EXIF_ORIENTATIONS = (5, 6, 7, 8)
_DEEP_COLOR_PNG_MODES = ("RGB;16B", "RGBA;16B", "LA;16B")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_header(path: Path) -> ImageHeader:
    if _needs_tifffile(path):
        from autoseg.io.formats import tiff

        return tiff.read_header(path)
    with _open_image(path) as image:
        return _parse_header(image)


def read_image(path: Path, as_labels: bool = False) -> tuple[np.ndarray, ImageHeader]:
    """With `as_labels`, a palette image yields its indices, and transparent pixels are background."""
    if _needs_tifffile(path):
        from autoseg.io.formats import tiff

        voxels, alpha, header = tiff.read_image(path)
    else:
        voxels, alpha, header = _read_with_pillow(path, as_labels, use_transparency=as_labels)
    return _apply_alpha(voxels, alpha, header) if as_labels and alpha is not None else (voxels, header)


def exceeds_opaque_8_bit_color(path: Path, as_labels: bool) -> bool:
    """Whether the result of `read_image` depends on transparency, more than 8 bits per color, or several pages."""
    if _needs_tifffile(path):
        return True
    with _open_image(path) as image:
        if _is_deep_color_png(image):
            return True
        if not (as_labels and image.has_transparency_data):
            return False
    opaque_labels, _, _ = _read_with_pillow(path, as_labels, use_transparency=False)
    return not np.array_equal(read_image(path, as_labels)[0], opaque_labels)


def _read_with_pillow(
    path: Path, as_labels: bool, use_transparency: bool
) -> tuple[np.ndarray, np.ndarray | None, ImageHeader]:
    with _open_image(path) as image:
        image.verify()  # decoding alone skips a PNG's checksums
    with _open_image(path) as image:
        header = _parse_header(image)
        if image.format in _JPEG_FORMATS:
            ImageOps.exif_transpose(image, in_place=True)
        alpha = None
        if _is_deep_color_png(image):
            from imagecodecs import png_decode  # Pillow discards the low byte

            pixels = png_decode(path.read_bytes())
            if pixels.shape[-1] != 3:
                pixels, alpha = pixels[..., :-1], pixels[..., -1]
        elif image.mode.startswith(("I", "F")) or (as_labels and _has_label_indices(image, header, use_transparency)):
            pixels = np.array(image)
        else:
            pixels = np.array(image.convert("L" if header.component_count == 1 else "RGB"))
            if use_transparency and image.has_transparency_data:
                alpha = np.array(image.convert("RGBA").getchannel("A"))
    pixels = np.atleast_3d(pixels.astype(pixels.dtype.newbyteorder("="), copy=False))
    return np.moveaxis(pixels, -1, 0)[:, None], None if alpha is None else alpha[None], header


def list_data_files(path: Path) -> list[Path]:
    """Return the JSON files with the spacing of a TIFF stack."""
    if not _needs_tifffile(path):
        return []
    from autoseg.io.formats import tiff

    return tiff.list_spacing_files(path)


def write_image(path: Path, volume: Volume, reference_path: Path | None) -> None:
    extension = path.suffix.lower()
    if volume.geometry.shape[0] > 1 and extension in TIFF_EXTENSIONS:
        from autoseg.io.formats import tiff

        tiff.write_stack(path, volume)
        return
    if volume.geometry.shape[0] != 1 or extension not in (".png", *TIFF_EXTENSIONS):
        raise ValueError(
            "A raster image must be a TIFF file or a single slice in PNG format, "
            f"got shape {volume.geometry.shape} and extension {extension}."
        )
    pixels = volume.array[0]
    if pixels.dtype.kind != "f":
        pixels = pixels.astype(np.result_type(*map(np.min_scalar_type, (pixels.min(), pixels.max()))))
    if pixels.dtype not in (np.uint8, np.uint16) and extension == ".png":
        raise InputError(
            f"PNG stores only integers from 0 to 65,535, got {pixels.dtype} values from {pixels.min()} to "
            f"{pixels.max()}. Use label values in that range."
        )
    Image.fromarray(pixels).save(path)


def _needs_tifffile(path: Path) -> bool:
    """Pillow reads only the first page of a stack, and only 8 bits of each color component."""
    with path.open("rb") as file:
        if file.read(4) not in _TIFF_SIGNATURES:
            return False
    import tifffile

    with tifffile.TiffFile(path) as tiff_file:
        page = tiff_file.pages.first
        tiff_file.filehandle.seek(tiff_file.pages.next_page_offset or 0)
        if any(tiff_file.filehandle.read(tiff_file.tiff.offsetsize)):
            raise EOFError("it ends before its last page")
        is_stack = math.prod(tiff_file.series[0].shape) > page.size or len(tiff_file.series) > 1
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        has_unsupported_samples = page.samplesperpixel > (4 if is_rgb else 2) or page.bitspersample > 8
        return is_stack or page.bitspersample > 32 or (page.samplesperpixel > 1 and has_unsupported_samples)


def _is_deep_color_png(image: ImageFile.ImageFile) -> bool:
    return image.format == "PNG" and any(tile.args in _DEEP_COLOR_PNG_MODES for tile in image.tile)


def _has_label_indices(image: Image.Image, header: ImageHeader, use_transparency: bool) -> bool:
    """Index 0 is not the background if it is a visible color in an image with transparency."""
    if image.mode != "P" or header.is_bilevel:
        return False
    if not use_transparency:
        return True
    first_entry = image.crop((0, 0, 1, 1))
    first_entry.putpixel((0, 0), 0)
    *color, opacity = np.array(first_entry.convert("RGBA"))[0, 0]
    return not (opacity and any(color) and np.array(image.convert("RGBA").getchannel("A")).min() == 0)


def _apply_alpha(voxels: np.ndarray, alpha: np.ndarray, header: ImageHeader) -> tuple[np.ndarray, ImageHeader]:
    """Return the labels of an image with an alpha channel. If its colors hold no labels, the alpha channel does."""
    has_uniform_color = (voxels == voxels[:, :1, :1, :1]).all()
    if alpha.min() == alpha.max() and (alpha.any() or not has_uniform_color):
        return voxels, header
    if not has_uniform_color:
        visible = voxels[:, alpha > 0].T
        is_gray_label = visible[0, 0] > 0 and (visible[0] == visible[0, 0]).all()
        if is_gray_label or (visible != visible[0]).any():
            return np.where(alpha > 0, voxels, 0), header
    return alpha[None], replace(header, is_bilevel=len(np.unique(alpha[alpha > 0])) <= 1)


@contextmanager
def _open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    with path.open("rb") as file:  # opened by path, Pillow memory-maps a rotated TIFF with width and height swapped
        try:
            image = Image.open(file, formats=_PILLOW_FORMATS)
        except Image.UnidentifiedImageError as error:
            raise ValueError("it does not start with a PNG, JPEG, TIFF or BMP header") from error
        except Image.DecompressionBombError as error:
            raise InputError(
                f"{path} exceeds the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Split the image into tiles."
            ) from error
        yield image


def _parse_header(image: Image.Image) -> ImageHeader:
    width, height = image.size
    is_jpeg = image.format in _JPEG_FORMATS
    if is_jpeg and image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_EXIF_ORIENTATIONS:
        width, height = height, width
    is_grayscale, is_bilevel = Image.getmodebase(image.mode) == "L", image.mode == "1"
    if image.mode == "P":
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        is_grayscale = bool((palette == palette[:, :1]).all())
        is_bilevel = palette[palette.any(axis=1)].tolist() == [[255, 255, 255]]
    return ImageHeader(
        Geometry.from_spacing((1, height, width)),
        component_count=1 if is_grayscale else 3,
        has_world_position=False,
        has_orientation=False,
        is_bilevel=is_bilevel,
    )
