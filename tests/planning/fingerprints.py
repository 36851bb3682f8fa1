"""Synthetic fingerprints that need no image files."""

import numpy as np

from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.planner import make_plan
from autoseg.schemas.task import BUILT_IN_PROFILES

CT_PERCENTILES = np.interp(np.arange(101), [0, 50, 55, 95, 100], [-1000, -990, -100, 100, 2000]).tolist()
POSITIVE_PERCENTILES = np.linspace(0, 12, 101).tolist()


def make_structure(size=40.0, offset=(0, 0, 0), thickness=None):
    extent = np.broadcast_to(size, 3).astype(float)
    mean_thickness = extent / 1.5 if thickness is None else np.broadcast_to(thickness, 3)
    return {
        "volume_ml": extent.prod() / 2000,
        "extent_mm": extent.tolist(),
        "mean_thickness_mm": mean_thickness.tolist(),
        "offset_mm": list(offset),
    }


def make_fingerprint(structures=None, shapes=None, spacings=None, channels=None, overlaps=()):
    """A value in `structures` or `channels` may be a function of the case index. Only case 3 has `overlaps`."""
    structures, channels = structures or {"organ": make_structure()}, channels or {"CT": CT_PERCENTILES}
    shapes = shapes or [(100, 256, 256)] * 20
    cases = {}
    for index, (shape, spacing) in enumerate(zip(shapes, spacings or [(2, 1, 1)] * len(shapes), strict=True)):
        case_structures = _evaluate_for_case(structures, index)
        cases[f"case{index:04d}"] = {
            "content_hash": str(index),
            "channels": {
                name: {
                    "shape": shape,
                    "spacing": spacing,
                    "digest": str(index),
                    "signal_percentiles": percentiles,
                    "foreground_percentiles": percentiles,
                }
                for name, percentiles in _evaluate_for_case(channels, index).items()
            },
            "structures": case_structures,
            "overlaps": overlaps if index == 3 else (),
            "foreground_ml": sum(structure["volume_ml"] for structure in case_structures.values() if structure),
        }
    return Fingerprint(
        channels=[{"name": name} for name in channels],
        structures=[{"name": name, "value": value} for value, name in enumerate(structures, start=1)],
        cases=cases,
    )


def plan_fingerprint(fingerprint, profile="gpu-8gb", budget=None, **options):
    case_names = list(fingerprint.cases)
    folds = tuple(tuple(case_names[index::5]) for index in range(5))
    return make_plan(fingerprint, folds, "", BUILT_IN_PROFILES[profile], budget, **options)


def _evaluate_for_case(values, index):
    return {name: value(index) if callable(value) else value for name, value in values.items()}
