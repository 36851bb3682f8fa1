import numpy as np
import pytest
from PIL import ExifTags, Image

from autoseg.core.dataset import ImageSource
from autoseg.core.errors import InputError
from autoseg.core.geometry import Geometry, Volume
from autoseg.io.images import read_channels, read_geometry, read_volume, write_image
from tests.io.samples import make_intensities, write_palette_image, write_raster_image

GRAY = make_intensities((6, 9), np.uint8)
RGB = make_intensities((6, 9, 3), np.uint8)
GRAY_16_BIT = GRAY.astype(np.uint16) * 300


def read_rgb(path):
    channels = read_channels({name: ImageSource(path=path, component=index) for index, name in enumerate("RGB")})
    return np.stack([volume.array[0] for volume in channels.values()], axis=-1)


@pytest.mark.parametrize("extension", [".png", ".tif"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (GRAY, GRAY),
        (GRAY_16_BIT, GRAY_16_BIT),
        (GRAY_16_BIT.astype(">u2"), GRAY_16_BIT),
        (GRAY > 99, (GRAY > 99) * np.uint8(255)),
        (np.dstack([GRAY] * 3), GRAY),
        (np.dstack([GRAY, 255 - GRAY]), GRAY),
    ],
)
def test_grayscale_image_is_single_slice(tmp_path, extension, stored, expected):
    path = write_raster_image(tmp_path / f"x{extension}", stored)
    volume = read_volume(path)
    assert np.array_equal(volume.array, expected[None])
    assert volume.array.dtype == expected.dtype
    assert volume.array.flags.writeable
    assert volume.geometry.is_same_grid(Geometry.from_spacing((1, 6, 9)))


def test_color_components_are_read_as_channels(tmp_path):
    assert np.array_equal(read_rgb(write_raster_image(tmp_path / "rgb.tif", RGB)), RGB)
    assert np.array_equal(read_rgb(write_raster_image(tmp_path / "rgba.png", np.dstack([RGB, GRAY]))), RGB)
    assert np.array_equal(read_rgb(write_raster_image(tmp_path / "gray.png", GRAY)), np.dstack([GRAY] * 3))
    jpeg = write_raster_image(tmp_path / "x.JPG", RGB, quality=100, subsampling=0)
    assert np.allclose(read_rgb(jpeg), RGB.astype(int), atol=4)
    palette = make_intensities((200, 3), np.uint8)
    assert np.array_equal(read_rgb(write_palette_image(tmp_path / "p.png", GRAY, palette.tobytes())), palette[GRAY])


def test_color_image_is_rejected_as_single_channel(tmp_path):
    with pytest.raises(InputError, match="3 color components"):
        read_volume(write_raster_image(tmp_path / "x.png", RGB))


@pytest.mark.parametrize("extension", [".jpg", ".tif"])
def test_exif_orientation_is_applied(tmp_path, extension):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path = write_raster_image(
        tmp_path / f"x{extension}", GRAY, exif=exif, **({"quality": 100} if extension == ".jpg" else {})
    )
    assert np.allclose(read_volume(path).array[0], np.rot90(GRAY, -1).astype(int), atol=2)
    assert read_geometry(path).shape == (1, 9, 6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("extension", [".png", ".jpg", ".tif", ".bmp"])
def test_truncated_image_is_rejected(tmp_path, extension):
    path = write_raster_image(tmp_path / f"x{extension}", make_intensities((60, 90), np.uint8))
    content = path.read_bytes()
    for size in (0, 20, len(content) // 2, len(content) - 30):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match="corrupt or truncated"):
            read_volume(path)


def test_png_with_invalid_checksum_is_rejected(tmp_path):
    path = write_raster_image(tmp_path / "x.png", GRAY)
    content = bytearray(path.read_bytes())
    content[-14] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        read_volume(path)


def test_oversized_header_is_rejected(tmp_path):
    path = write_raster_image(tmp_path / "x.bmp", GRAY)
    content = path.read_bytes()
    path.write_bytes(content[:18] + (60000).to_bytes(4, "little") * 2 + content[26:])
    with pytest.raises(InputError, match="limit"):
        read_volume(path)


def test_png_stores_16_bit_labels_and_rejects_larger_values(tmp_path):
    labels = Volume(GRAY_16_BIT[None].astype(np.uint32), Geometry.from_spacing((1, 6, 9)))
    write_image(tmp_path / "x.png", labels)
    assert np.array_equal(Image.open(tmp_path / "x.png"), GRAY_16_BIT)
    with pytest.raises(InputError, match="65,535"):
        write_image(tmp_path / "y.png", Volume(labels.array * 9, labels.geometry))
    assert [path.name for path in tmp_path.iterdir()] == ["x.png"]
