"""Decoding of pixel data. Call it inside `translate_read_errors`."""

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from autoseg.io.dicom.files import FrameAttributes, get_frame_attributes

if TYPE_CHECKING:
    from pydicom import Dataset

# EOI in JPEG and JPEG-LS, EOC in JPEG 2000.
_END_MARKER = b"\xff\xd9"
# Encoders pad a frame after the end marker.
_MAX_PADDING_BYTES = 16
_SOC_AND_SIZ_MARKERS = b"\xff\x4f\xff\x51"
_JP2_SIGNATURE = b"\0\0\0\x0cjP  "


def decode_frames(dataset: Dataset) -> Iterator[tuple[FrameAttributes, np.ndarray]]:
    """Return an iterator over each frame's attributes and stored pixel values, of shape (Rows, Columns)."""
    from pydicom import uid
    from pydicom.encaps import generate_frames
    from pydicom.pixels import iter_pixels

    frames, transfer_syntax = get_frame_attributes(dataset), dataset.file_meta.TransferSyntaxUID
    decoder_names = {
        **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
        **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
        **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
    }
    if decoder_name := decoder_names.get(transfer_syntax):
        streams = generate_frames(dataset.PixelData, number_of_frames=len(frames))
        arrays = (_decode_stream(stream, decoder_name, dataset) for stream in streams)
        return zip(frames, arrays, strict=True)
    if transfer_syntax.is_compressed and transfer_syntax != uid.RLELossless:
        raise NotImplementedError(f"the transfer syntax {transfer_syntax.name} is not supported")
    if dataset.BitsAllocated == 1 and not transfer_syntax.is_compressed:
        return zip(frames, _unpack_binary_frames(dataset, len(frames)), strict=True)
    # Naming the plugin keeps pydicom from trying GDCM, if installed, which can abort the process on a corrupt stream.
    plugin = "pydicom" if transfer_syntax.is_compressed else ""
    return zip(frames, iter_pixels(dataset, decoding_plugin=plugin), strict=True)


def _decode_stream(stream: bytes, decoder_name: str, dataset: Dataset) -> np.ndarray:
    import imagecodecs

    # The JPEG decoder fills a truncated frame with gray. A JP2 container may have boxes after the codestream.
    if _END_MARKER not in (stream if stream.startswith(_JP2_SIGNATURE) else stream.rstrip(b"\0")[-_MAX_PADDING_BYTES:]):
        raise EOFError("a compressed frame has no end marker")
    shape = (dataset.Rows, dataset.Columns)
    if decoder_name == "jpeg2k_decode":
        _check_jpeg_2000_size(stream, shape)
    # A fixed buffer makes a corrupt frame size an error instead of a huge allocation.
    pixels = getattr(imagecodecs, decoder_name)(stream, out=bytearray(4 * shape[0] * shape[1]))
    if pixels.shape != shape:
        raise ValueError(f"a compressed frame has the shape {pixels.shape}, expected {shape}")
    # PixelRepresentation determines the sign: JPEG streams have none, and that of JPEG 2000 is often wrong.
    stored_bits = min(dataset.BitsStored, 8 * pixels.itemsize)
    unused_bits = 8 * pixels.itemsize - stored_bits
    is_signed = dataset.PixelRepresentation == 1 and stored_bits == dataset.BitsStored
    return (pixels.view(f"{'i' if is_signed else 'u'}{pixels.itemsize}") << unused_bits) >> unused_bits


def _check_jpeg_2000_size(stream: bytes, shape: tuple[int, int]) -> None:
    """OpenJPEG allocates the image that the SIZ marker segment describes, whatever the output buffer."""
    right, bottom, left, top = struct.unpack_from(">4I", stream, stream.index(_SOC_AND_SIZ_MARKERS) + 8)
    if (bottom - top, right - left) != shape:
        raise ValueError(f"a compressed frame has the shape {(bottom - top, right - left)}, expected {shape}")


def _unpack_binary_frames(dataset: Dataset, frame_count: int) -> Iterator[np.ndarray]:
    """pydicom 3.0 cannot iterate over frames that are not byte-aligned."""
    packed_bits = np.frombuffer(dataset.PixelData, dtype=np.uint8)
    pixel_count = dataset.Rows * dataset.Columns
    for start in range(0, frame_count * pixel_count, pixel_count):
        bits = np.unpackbits(packed_bits[start // 8 : (start + pixel_count + 7) // 8], bitorder="little")
        yield bits[start % 8 :][:pixel_count].reshape(dataset.Rows, dataset.Columns)
