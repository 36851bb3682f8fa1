import json
from contextlib import suppress

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from autoseg.core.dataset import Case, ImageSource, LabelSource
from autoseg.core.errors import InputError
from autoseg.io.formats.header import get_output_extension
from autoseg.io.images import compute_image_digest, read_channels, read_geometry, read_volume, write_image
from autoseg.io.labels import read_aligned_labels, read_label_map
from tests.io.samples import is_same_volume, make_intensities, write_raster_image

STACK = make_intensities((5, 6, 9), np.uint16) * 300


def write_with_pillow(path):
    first_page, *pages = map(Image.fromarray, STACK)
    write_raster_image(path, first_page, save_all=True, append_images=pages, compression="tiff_lzw")


def write_page_by_page(path):
    for page in STACK:
        tifffile.imwrite(path, page, append=True)


WRITERS = [
    write_with_pillow,
    write_page_by_page,
    lambda path: sitk.WriteImage(sitk.GetImageFromArray(STACK), path),
    lambda path: tifffile.imwrite(path, STACK, imagej=True, metadata={"axes": "ZYX"}),
]


@pytest.mark.parametrize("write", WRITERS)
def test_stack_is_volume_with_spacing_of_sidecar(tmp_path, write):
    write(path := tmp_path / "a_0000.tif")
    assert np.array_equal(read_volume(path).array, STACK)
    digest = compute_image_digest(path)
    (tmp_path / "a.json").write_text(json.dumps({"spacing": [3, 2, 0.5]}))
    assert read_geometry(path).spacing.tolist() == [3, 2, 0.5]
    assert compute_image_digest(path) != digest
    output_path = tmp_path / f"output{get_output_extension(path)}"
    write_image(output_path, read_volume(path), path)
    assert is_same_volume(read_volume(output_path), read_volume(path))


@pytest.mark.parametrize("write", WRITERS)
def test_truncated_stack_is_rejected_unless_all_voxels_remain(tmp_path, write):
    write(path := tmp_path / "x.tif")
    content = path.read_bytes()
    for size in range(1, len(content), 23):
        path.write_bytes(content[:size])
        with suppress(InputError):
            assert np.array_equal(read_volume(path).array, STACK), f"truncated to {size} bytes"


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "resolution": (2, 0.5), "metadata": {"axes": "ZCYX", "spacing": 3, "unit": "um"}},
        {"ome": True, "metadata": {"axes": "ZCYX", "PhysicalSizeZ": 3, "PhysicalSizeY": 2, "PhysicalSizeX": 0.5}},
    ],
)
def test_hyperstack_has_channels_and_spacing(tmp_path, options):
    tifffile.imwrite(tmp_path / "x.tif", np.stack([STACK // 2, STACK], axis=1), **options)
    volume = read_channels({"b": ImageSource(path=tmp_path / "x.tif", component=1)})["b"]
    assert np.array_equal(volume.array, STACK)
    assert np.allclose(volume.geometry.spacing, [0.003, 0.002, 0.0005])


@pytest.mark.parametrize("extension", [".tif", ".png"])
@pytest.mark.parametrize("component_count", [3, 4])
def test_16_bit_color_keeps_all_bits(tmp_path, extension, component_count):
    pixels, path = make_intensities((6, 9, component_count), np.uint16) + 500, tmp_path / f"x{extension}"
    sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=True), path)
    assert np.array_equal(read_channels({"G": ImageSource(path=path, component=1)})["G"].array[0], pixels[..., 1])


def write_with_unit(path, unit):
    tifffile.imwrite(path, STACK, imagej=True, resolution=(1, 1), metadata={"axes": "ZYX", "spacing": 2, "unit": unit})


@pytest.mark.parametrize("write", [*WRITERS, lambda path: write_with_unit(path, "pixel")])
def test_channel_without_spacing_is_rejected(tmp_path, write):
    write(path := tmp_path / "a_0000.tif")
    with pytest.raises(InputError, match=r"without a voxel spacing.*a_0000\.json.*spacing\.json"):
        read_channels({"CT": ImageSource(path=path)})


@pytest.mark.parametrize(("unit", "millimeters"), [("mm", 1), ("inch", 25.4), ("\\u00B5m", 0.001)])
def test_imagej_unit_is_converted(tmp_path, unit, millimeters):
    write_with_unit(tmp_path / "x.tif", unit)
    assert np.allclose(read_geometry(tmp_path / "x.tif").spacing, np.multiply([2, 1, 1], millimeters))


def test_directory_spacing_applies_only_to_stacks_without_one(tmp_path):
    write_page_by_page(path := tmp_path / "a.tif")
    write_with_unit(tmp_path / "b.tif", "mm")
    digest = compute_image_digest(path)
    (tmp_path / "spacing.json").write_text(json.dumps({"spacing": [5, 4, 3]}))
    channels = read_channels({name: ImageSource(path=tmp_path / f"{name}.tif") for name in "ab"})
    assert channels["a"].geometry.spacing.tolist() == [5, 4, 3]
    assert channels["b"].geometry.spacing.tolist() == [2, 1, 1]
    assert compute_image_digest(path) != digest


def test_training_label_without_spacing_takes_that_of_its_image(tmp_path):
    write_with_unit(image_path := tmp_path / "image.tif", "mm")
    tifffile.imwrite(tmp_path / "label.tif", (STACK % 7 == 0).astype(np.uint8), photometric="minisblack")
    label = LabelSource(path=tmp_path / "label.tif", values={"Lesion": (1,)})
    case = Case(name="a", images={"CT": ImageSource(path=image_path)}, labels=[label])
    (segmentation,) = read_aligned_labels(case, read_geometry(image_path))
    assert segmentation.geometry.spacing.tolist() == [2, 1, 1]


@pytest.mark.parametrize(("photometric", "color_count"), [("rgb", 3), ("minisblack", 1)])
@pytest.mark.parametrize("shape", [(6, 7), (2, 6, 7)])
def test_mask_in_16_bit_alpha_channel_is_read(tmp_path, photometric, color_count, shape):
    mask = np.broadcast_to(np.eye(6, 7, dtype=bool), shape)
    pixels = np.full((*shape, color_count + 1), 65535, np.uint16)
    pixels[~mask, -1] = 0
    tifffile.imwrite(tmp_path / "x.tif", pixels, photometric=photometric, extrasamples=["unassalpha"])
    assert np.array_equal(read_label_map(tmp_path / "x.tif").array.reshape(shape) > 0, mask)
