"""Time reading and writing a 300-slice CT with 30 ROIs. Run from the repository root: python -m benchmarks.dicom"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from autoseg.core.dataset import Channel
from autoseg.core.formatting import format_table
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.io.dicom.annotations import index_structure_sets
from autoseg.io.dicom.cases import find_dicom_cases
from tests.io.dicom.builders import SyntheticSeries

REPEAT_COUNT = 3
CHANNELS = [Channel(name="CT")]


def generate_segmentation(geometry: Geometry) -> Segmentation:
    """Overlapping ellipsoids: a body on every slice, two lungs with holes, and 27 organs."""
    rng = np.random.default_rng(0)
    ellipsoids = {"Body": ((150, 256, 256), (400, 150, 220))}
    ellipsoids |= {f"Lung {side}": ((170, 250, column), (90, 100, 70)) for side, column in (("R", 160), ("L", 350))}
    for index in range(27):
        ellipsoids[f"Organ {index}"] = (rng.integers(100, (200, 400, 400)), rng.integers(15, 60, 3))
    masks = {}
    for name, (center, radii) in ellipsoids.items():
        bbox = tuple(
            slice(max(midpoint - radius, 0), min(midpoint + radius, size))
            for midpoint, radius, size in zip(center, radii, geometry.shape, strict=True)
        )
        axes = np.ogrid[bbox]
        offsets = [(axis - midpoint) / radius for axis, midpoint, radius in zip(axes, center, radii, strict=True)]
        mask = sum(offset**2 for offset in offsets) < 1
        if name.startswith("Lung"):
            mask &= (axes[1] % 40 > 3) | (axes[2] % 40 > 3)
        masks[name] = Crop.from_array(mask, bbox)
    return Segmentation(geometry, masks)


def time_function(function: Callable[[], object]) -> list[float]:
    """Return the median wall time, the median CPU time and the maximum CPU time, in seconds."""
    wall_seconds, cpu_seconds = [], []
    for _ in range(REPEAT_COUNT):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        function()
        wall_seconds.append(time.perf_counter() - wall_start)
        cpu_seconds.append(time.process_time() - cpu_start)
    return [statistics.median(wall_seconds), statistics.median(cpu_seconds), max(cpu_seconds)]


def run_benchmark(directory: Path) -> list[list[object]]:
    SyntheticSeries(size=(512, 512), spacing=(0.9765625,) * 2, heights=tuple(range(0, 600, 2))).write(directory)
    (case,), _ = find_dicom_cases(directory, CHANNELS)
    segmentation = generate_segmentation(case.reference.grid)
    path = directory / "structures.dcm"

    def read_segmentation() -> Segmentation:
        (indexed_case,), _ = find_dicom_cases(directory, CHANNELS)
        structure_set = index_structure_sets(directory, as_predictions=True)[0][indexed_case.name]
        return structure_set.read_segmentation(indexed_case.read_volumes()["CT"].geometry)

    rows: list[list[object]] = []
    for modality, write_file in (("RTSTRUCT", case.write_rtstruct), ("SEG", case.write_seg)):
        write_seconds = time_function(partial(write_file, path, segmentation))
        rows.append([f"Write {modality}", *write_seconds, path.stat().st_size / 1e6])
        rows.append([f"Read CT and {modality}", *time_function(read_segmentation), None])
        for name, mask in read_segmentation().masks.items():
            expected_mask = segmentation.masks[name]
            assert mask.voxel_count == (mask & expected_mask).voxel_count == expected_mask.voxel_count
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        print(
            format_table(["Operation", "Wall s", "CPU s", "Max CPU s", "MB"], run_benchmark(Path(temporary_directory)))
        )
