"""Write noisy images with bright blobs, which are trivial to learn: python -m speed_steps.generate_blobs ROW SIZE"""

import math
import sys
from pathlib import Path

import numpy as np
from chest_phantom import rasterize_ellipsoid

from autoseg.core.files import write_json
from autoseg.core.geometry import Geometry, Shape, Volume
from autoseg.io.images import write_image


def write_case(image_path: Path, label_path: Path, shape: Shape, structure_count: int, seed: int) -> None:
    rng, coordinates = np.random.default_rng(seed), [np.arange(size) for size in shape]
    labels = np.zeros(shape, np.min_scalar_type(structure_count))
    for index in range(max(structure_count, math.prod(shape) // 500**2)):
        center = rng.uniform(0.1, 0.9, 3) * np.subtract(shape, 1)
        bbox, mask = rasterize_ellipsoid(coordinates, center, rng.uniform(4, 8, 3))
        labels[bbox][mask] = 1 + index % structure_count
    intensities = rng.integers(20, 50, shape, np.uint8)
    intensities[labels > 0] += 100 + labels[labels > 0] % 101
    write_image(image_path, Volume(intensities, Geometry.from_spacing(shape)))
    write_image(label_path, Volume(labels, Geometry.from_spacing(shape)))


def write_dicom_patients(patient_count: int) -> None:
    from tests.io.dicom.helpers import write_contoured_series

    for number in range(1, patient_count + 1):
        write_contoured_series(Path("export", str(number)), f"P{number}", "GTV", "Liver", frame=f"1.2.{number}")


def main(row: str, size: int) -> None:
    if row == "patients":
        write_dicom_patients(size)
        return
    shape = {"structures": (48, 64, 64), "labels": (96, 128, 128), "pixels": (1, 96, 96)}.get(row, (20, 20, 20))
    structure_count = size if row in ("structures", "labels") else 1
    extension = ".png" if row == "pixels" else ".nii.gz"
    for index in range(size if row == "cases" else 10):
        paths = Path(f"Data/imagesTr/c{index}_0000{extension}"), Path(f"Data/labelsTr/c{index}{extension}")
        write_case(*paths, shape, structure_count, index)
    labels = {"background": 0} | {f"blob {value}": value for value in range(1, structure_count + 1)}
    write_json(Path("Data/dataset.json"), {"channel_names": {"0": "gray"}, "labels": labels})
    if row == "pixels":
        shape = (1, math.isqrt(size), math.isqrt(size))
    for index in range(size if row == "scans" else 1):
        paths = Path(f"imagesTs/n{index}_0000{extension}"), Path(f"labelsTs/n{index}{extension}")
        write_case(*paths, shape, structure_count, 10**6 + index)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
