"""Every supported transfer syntax, encoded by GDCM where it can, which is independent of the decoders."""

import gdcm
import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from autoseg.core.errors import InputError
from tests.io.dicom.builders import SyntheticSeries
from tests.io.dicom.helpers import read_channel_volume

ENCODERS = {
    uid.JPEGBaseline8Bit: lambda pixels: imagecodecs.jpeg8_encode(pixels, level=100),
    uid.JPEGExtended12Bit: lambda pixels: imagecodecs.jpeg8_encode(pixels, level=100, bitspersample=12),
    uid.JPEGLossless: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=6, bitspersample=12),
    uid.JPEGLSNearLossless: lambda pixels: imagecodecs.jpegls_encode(pixels, level=2),
    uid.JPEG2000: lambda pixels: imagecodecs.jpeg2k_encode(pixels, reversible=False, codecformat="j2k"),
    uid.HTJ2KLossless: lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True),
}


def compress_with_gdcm(path, syntax):
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"])
@pytest.mark.parametrize(("bits", "signed"), [(16, 1), (12, 0)])
def test_lossless_compression_preserves_values(tmp_path, syntax, bits, signed):
    series = SyntheticSeries(size=(40, 48), heights=(0, 2))
    series.pixels -= 500 * signed
    for path in series.write(tmp_path, BitsStored=bits, HighBit=bits - 1, PixelRepresentation=signed).files:
        compress_with_gdcm(path, syntax)
    np.testing.assert_array_equal(read_channel_volume(tmp_path).array, series.pixels)


@pytest.mark.parametrize(("offset", "value"), [(6, 0), (6, 17), (8, 99), (15, 0), (16, 0xD4)])
def test_corrupt_jpeg_header_is_rejected(tmp_path, offset, value):
    """The offsets are those of the precision, the row count and the second marker."""
    path = SyntheticSeries(heights=(0, 2)).write(tmp_path).files[1]
    compress_with_gdcm(path, "JPEGLosslessProcess14_1")
    content = bytearray(path.read_bytes())
    content[content.index(b"\xff\xd8\xff\xc3") + offset] = value
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{path.name} is truncated or corrupt"):
        read_channel_volume(tmp_path)


def write_encoded_series(directory, syntax, edit_stream=bytes):
    is_8_bit = syntax == uid.JPEGBaseline8Bit
    series = SyntheticSeries(size=(40, 48), heights=(0, 2))
    series.pixels = (series.pixels // 4).astype(np.uint8) if is_8_bit else (4 * series.pixels).astype(np.uint16)
    bits = 8 if is_8_bit else 12
    series.write(
        directory, BitsAllocated=8 if is_8_bit else 16, BitsStored=bits, HighBit=bits - 1, PixelRepresentation=0
    )
    for path, pixels in zip(series.files, series.pixels, strict=True):
        dataset = pydicom.dcmread(path)
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.add_new("PixelData", "OB", encapsulate([edit_stream(ENCODERS[syntax](pixels))]))
        dataset.save_as(path)
    return series


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_other_transfer_syntaxes_are_decoded(tmp_path, syntax):
    series = write_encoded_series(tmp_path, syntax)
    tolerance = 0 if syntax in (uid.JPEGLossless, uid.HTJ2KLossless) else 3
    np.testing.assert_allclose(read_channel_volume(tmp_path).array, series.pixels, atol=tolerance)


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_truncated_frame_is_rejected(tmp_path, syntax):
    write_encoded_series(tmp_path, syntax, lambda stream: bytes(stream[: len(stream) // 2]))
    with pytest.raises(InputError, match="truncated or corrupt"):
        read_channel_volume(tmp_path)


def test_corrupt_jpeg_2000_size_is_rejected_before_decoding(tmp_path):
    write_encoded_series(tmp_path, uid.JPEG2000, lambda stream: bytes(stream[:9] + b"\x7f" + stream[10:]))
    with pytest.raises(InputError, match=r"expected \(40, 48\)"):
        read_channel_volume(tmp_path)


def test_deflated_files_are_read(tmp_path):
    series = SyntheticSeries().write(tmp_path)
    for path in series.files:
        dataset = pydicom.dcmread(path)
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        dataset.save_as(path)
    np.testing.assert_array_equal(read_channel_volume(tmp_path).array, series.pixels)
