"""Deform sarcoma MRIs by a known smooth field of 8 mm, register them, and measure the residual error in the body.

    python benchmarks/registration.py DATA/Dataset101_Sarcoma STS_023 STS_013

The MRI and the CT show a limb in two postures, so their true alignment is unknown. `--to mr` registers to the original
MRI, for which it is known. `--to ct` registers both MRIs to the CT, and compares the transformed points.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage

from autoseg.core.geometry import Volume
from autoseg.io.images import read_volume
from autoseg.preprocessing.registration.registrar import register_volumes
from autoseg.preprocessing.resampling.images import resample_volume
from autoseg.schemas.preprocessing import RegistrationConfig

MEAN_DISPLACEMENT_MM, WAVELENGTH_MM = 8.0, 400.0
DisplacementField = Callable[[np.ndarray], np.ndarray]


def get_world_points(volume: Volume) -> np.ndarray:
    return volume.geometry.to_world(np.indices(volume.array.shape).reshape(3, -1).T)


def generate_displacement_field(body_points: np.ndarray, center: np.ndarray, seed: int) -> DisplacementField:
    """Three plane waves in random orthogonal directions."""
    rng = np.random.default_rng(seed)
    directions, phases = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.uniform(0, 2 * np.pi, 3)

    def evaluate_waves(points: np.ndarray) -> np.ndarray:
        return np.sin(2 * np.pi * (points - center) @ directions / WAVELENGTH_MM + phases)

    amplitude = MEAN_DISPLACEMENT_MM / np.linalg.norm(evaluate_waves(body_points), axis=1).mean()
    return lambda points: amplitude * evaluate_waves(points)


def register_points(reference: Volume, moving: Volume, config: RegistrationConfig, points: np.ndarray) -> np.ndarray:
    """Register the volumes, and map `points` from `reference` to `moving`."""
    start_time = sum(os.times()[:4])
    result = register_volumes(reference, [moving], config)
    print(f"  {result.failure or 'registered'}, in {sum(os.times()[:4]) - start_time:.0f} s of CPU time")
    return result.transform(points) if result.transform else points


def measure_error(ct: Volume, mr: Volume, target: str, config: RegistrationConfig, seed: int) -> None:
    body_points = get_world_points(ct)[((ct.array > -500) & (resample_volume(mr, ct.geometry) > 0)).ravel()]
    geometry, mr_points = mr.geometry, get_world_points(mr)
    field = generate_displacement_field(body_points, geometry.center, seed)
    indices = geometry.to_index(mr_points + field(mr_points)).T
    values = ndimage.map_coordinates(mr.array.astype(np.float32), indices, order=1)
    deformed = Volume(values.reshape(geometry.shape), geometry)
    # Tissue that was displaced out of the field of view cannot be recovered.
    indices = geometry.to_index(body_points - field(body_points))
    body_points = body_points[((indices > 0) & (indices < np.array(geometry.shape) - 1)).all(axis=1)]

    mapped_points = register_points(ct if target == "ct" else mr, deformed, config, body_points)
    baselines = {"the headers": body_points}
    if target == "ct":
        baselines["the original MRI's registration"] = register_points(ct, mr, config, body_points)
    for name, expected_points in baselines.items():
        errors = np.linalg.norm(mapped_points + field(mapped_points) - expected_points, axis=1)
        print(f"  versus {name}: mean {errors.mean():.2f} mm, 95th percentile {np.percentile(errors, 95):.2f} mm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--to", choices=("ct", "mr"), default="ct")
    parser.add_argument("--config", default="{}", help='JSON, as in a channel\'s "registration" in plan.json')
    options = parser.parse_args()
    config = RegistrationConfig.model_validate_json(options.config)
    for case_name in options.cases:
        ct, mr = (read_volume(options.dataset / "imagesTr" / f"{case_name}_000{index}.nii.gz") for index in (0, 2))
        print(f"{case_name}, spacing {' x '.join(f'{size:.2f}' for size in mr.geometry.spacing)} mm", flush=True)
        measure_error(ct, mr, options.to, config, seed=int(case_name.rpartition("_")[2]))


if __name__ == "__main__":
    main()
