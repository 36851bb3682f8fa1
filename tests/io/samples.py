"""Small test files, written by nibabel, SimpleITK, slicerio and Pillow, never by the code under test."""

import json

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import slicerio
from PIL import Image
from scipy.spatial.transform import Rotation

SHAPE = (7, 6, 5)  # as nibabel indexes it
RAS = nib.affines.from_matvec(np.diag([0.8, 1.5, 3.0]), [10, -20, 30])
OBLIQUE = nib.affines.from_matvec(Rotation.from_euler("xyz", [0.2, -0.3, 0.4]).as_matrix()) @ RAS
SHEARED = OBLIQUE @ nib.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 0.6], [0, 0, 1]]))


def make_intensities(shape=SHAPE, dtype=np.int16, seed=0):
    return np.random.default_rng(seed).integers(0, 200, shape).astype(dtype)


def make_label_map(*values, dtype=np.uint8):
    """A row of seven voxels for each value."""
    labels = np.zeros(SHAPE, dtype)
    for row, value in enumerate(values):
        labels[:, row, 2] = value
    return labels


def write_nifti(path, array=None, affine=RAS, image_class=nib.Nifti1Image, **fields):
    array = make_intensities() if array is None else array
    image = image_class(array, affine, dtype=array.dtype)
    for name, value in fields.items():
        image.header[name] = value
    return save_nibabel_image(path, image)


def save_nibabel_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image, path)
    return path


def edit_header(path, **fields):
    """For an uncompressed file; nibabel's writer would repair the header."""
    content = path.read_bytes()
    header = nib.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


def convert_image(source, path, compress=True):
    sitk.WriteImage(sitk.ReadImage(str(source)), str(path), compress)
    return path


def write_raster_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_palette_image(path, indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return write_raster_image(path, image)


def write_slicer_segmentation(path, layers, segments):
    """`layers` has the arguments of `make_label_map` for each layer; `segments` lists (name, layer, label value)."""
    voxels = np.stack([make_label_map(*values) for values in layers])
    slicerio.write_segmentation(
        str(create_empty_files(path.parent, path.name) / path.name),
        {
            "voxels": voxels if len(layers) > 1 else voxels[0],
            "ijkToLPS": np.diag([-1, -1, 1, 1]) @ RAS,
            "segments": [{"name": name, "layer": layer, "labelValue": value} for name, layer, value in segments],
        },
    )
    return path


def create_empty_files(root, *names):
    """Empty files suffice for discovery, but cannot be read."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def write_dataset_json(root, **overrides):
    content = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1, "tumor": 2}} | overrides
    root.mkdir(exist_ok=True)
    (root / "dataset.json").write_text(json.dumps({key: value for key, value in content.items() if value is not None}))
    return root


def create_nnunet_layout(root, cases=("a", "b"), **overrides):
    for case in cases:
        create_empty_files(root, f"imagesTr/{case}_0000.nii.gz", f"labelsTr/{case}.nii.gz")
    return write_dataset_json(root, **overrides)


def is_same_volume(first, second):
    first, second = first.to_anatomical(), second.to_anatomical()
    return first.geometry.is_same_grid(second.geometry) and np.array_equal(first.array, second.array)
