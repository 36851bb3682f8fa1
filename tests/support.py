"""Small model configurations, geometries and tasks that many tests use."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import autoseg
from autoseg.core.geometry import Volume, make_centered_grid
from autoseg.io.images import read_volume, write_image
from autoseg.schemas.plan import ModelConfig, Plan
from autoseg.schemas.training import StageConfig

STORAGE_ORDERS = [
    (list(axes), list(flips))
    for axes in itertools.permutations(range(3))
    for flips in itertools.product([False, True], repeat=3)
]


def make_model_config(dimensions=3, structures=None, channels=None, grid=None, later_stages=(), **training):
    """`training` takes the keys of TrainingConfig and those of its first stage."""
    kernel_size = [3 if dimensions == 3 else 1, 3, 3]
    first_stage = {"steps": 20} | {key: training.pop(key) for key in StageConfig.model_fields if key in training}
    return ModelConfig.model_validate(
        {
            "channels": channels or [{"name": "CT", "normalization": {"center": 0, "scale": 1}}],
            "structures": structures or [{"name": "a", "value": 1}],
            "grid": {"spacing": [1, 1, 1], "keep_slice_spacing": dimensions == 2, **(grid or {})},
            "network": {
                "spatial_dims": dimensions,
                "context_slice_count": 3 - dimensions,
                "levels": [
                    {"feature_count": feature_count, "stride": stride, "kernel_size": kernel_size, "block_count": 1}
                    for feature_count, stride in ((4, [1, 1, 1]), (8, [dimensions - 1, 2, 2]))
                ],
            },
            "training": {
                "patch_size": [12 if dimensions == 3 else 1, 12, 12],
                "batch_size": 2,
                "foreground_probability": 0.5,
                "stages": [first_stage, *later_stages],
                **training,
            },
            "inference": {"max_tile_voxels": 10**6, "window_overlap": [4 if dimensions == 3 else 0, 4, 4]},
        }
    )


def make_geometry(shape, spacing=(1, 1, 1), degrees=(0, 0, 0), center=(0, 0, 0), shear=0.0):
    steps = np.diag(np.array(spacing, float))[::-1].copy()
    steps[1, 0] = shear * spacing[0]
    rotation = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    return make_centered_grid(np.array(center, float), rotation @ steps, np.array(shape))


@st.composite
def geometries(draw, extent=40.0):
    """A hypothesis strategy over orientation, storage order, spacing, shear and position."""
    spacing = np.array(draw(st.tuples(*[st.floats(0.8, 2.0)] * 3)))
    degrees = draw(st.one_of(st.just((0, 0, 0)), st.tuples(*[st.floats(-100, 100)] * 3)))
    center = draw(st.tuples(*[st.floats(-500, 500)] * 3))
    shear = draw(st.sampled_from([0, 0, 0.3]))
    geometry = make_geometry(np.ceil(extent / spacing).astype(int), spacing, degrees, center, shear)
    return geometry.reorder_axes(*draw(st.sampled_from(STORAGE_ORDERS)))


def get_world_coordinates(geometry):
    return geometry.to_world(np.moveaxis(np.indices(geometry.shape), 0, -1))


def reorder_volume(volume, axes, flips):
    """Return the same image in another storage order."""
    array = np.flip(volume.array.transpose(axes), tuple(np.flatnonzero(flips).tolist()))
    return Volume(np.ascontiguousarray(array), volume.geometry.reorder_axes(axes, flips))


def compute_centroid(array, geometry):
    return (get_world_coordinates(geometry) * array[..., None]).sum(axis=(0, 1, 2)) / array.sum()


def rewrite_image(path, transform):
    volume = read_volume(path)
    write_image(path, Volume(transform(volume.array), volume.geometry))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def copy_case(source, target, name, new_name=None):
    target.mkdir(parents=True, exist_ok=True)
    for path in source.glob(f"{name}[_.]*"):
        shutil.copy(path, target / path.name.replace(name, new_name or name))


def copy_task(task_directory, work_directory):
    return shutil.copytree(task_directory, Path(work_directory) / task_directory.name)


def plan_small_task(dataset_directory, work_directory, steps=4, **options):
    """Plan a task, reduce its step count, batch size and feature counts, and return its directory."""
    result = autoseg.plan(dataset_directory, budget="30s", profile="laptop", workdir=work_directory, **options)
    document = result.plan.to_json()
    for configuration in document["configurations"].values():
        training = configuration["training"]
        training["stages"][0]["steps"] = steps
        training["batch_size"] = min(training["batch_size"], 8)
        for level in configuration["network"]["levels"]:
            level["feature_count"] = min(level["feature_count"], 32)
    Plan.from_json(document, "test").save(result.folder / "plan.json")
    return result.folder


def read_files(directory):
    """Return the bytes of every file below `directory`, by relative path."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def run_cli(*arguments, cwd, **options):
    command = [sys.executable, "-m", "autoseg", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)
