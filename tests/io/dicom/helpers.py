"""Helpers that read a DICOM directory through autoseg."""

import json

import numpy as np
from scipy import ndimage

from autoseg.core.dataset import Channel
from autoseg.core.errors import raise_input_errors
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.io.datasets.discovery import find_dataset
from autoseg.io.dicom.annotations import index_structure_sets
from autoseg.io.dicom.cases import find_dicom_cases
from autoseg.io.labels import read_labels
from tests.io.dicom.builders import SyntheticSeries

FIRST_CASE, SECOND_CASE = "patient001_scan1", "patient002_scan1"


def make_channels(*names):
    """The suffix "?" marks an optional channel."""
    return [Channel(name=name.rstrip("?"), optional=name.endswith("?")) for name in names]


def find_single_case(root, *names):
    cases, errors = find_dicom_cases(root, make_channels(*names or ["CT"]))
    raise_input_errors(errors)
    (case,) = cases
    return case


def read_channel_volume(root, channel="CT"):
    return find_single_case(root, channel).read_volumes()[channel]


def find_structure_sets(root):
    """Read them as predictions, so that autoseg's own results and every empty ROI count."""
    structure_sets, errors = index_structure_sets(root, as_predictions=True)
    raise_input_errors(errors)
    return structure_sets


def find_single_structure_set(root):
    (structure_set,) = find_structure_sets(root).values()
    return structure_set


def read_masks(root, geometry=None):
    structure_set = find_single_structure_set(root)
    geometry = geometry or structure_set.get_geometry()
    return {
        name: mask.to_array(geometry.bbox) for name, mask in structure_set.read_segmentation(geometry).masks.items()
    }


def make_segmentation(geometry, masks):
    return Segmentation(geometry, {name: Crop.from_array(mask) for name, mask in masks.items()})


def sample_at_points(array, geometry, points, order=1):
    indices = np.moveaxis(geometry.to_index(points), -1, 0)
    return ndimage.map_coordinates(array, indices, order=order, mode="nearest")


def assert_same_masks(actual, expected):
    assert list(actual) == list(expected)
    for name, mask in expected.items():
        np.testing.assert_array_equal(actual[name], mask, err_msg=name)


def write_contoured_series(directory, patient, *names, empty=(), **series_options):
    synthetic_series = SyntheticSeries(patient=patient, heights=(0, 2, 4), **series_options).write(directory)
    synthetic_series.write_rtstruct(
        directory / "rs", {name: [synthetic_series.make_rectangle(1)] for name in names} | dict.fromkeys(empty, ())
    )
    return synthetic_series


def read_voxel_counts(dataset):
    imported_dataset = find_dataset(dataset)
    assert not imported_dataset.errors
    return {
        case.name: {
            name: mask.voxel_count for segmentation in read_labels(case) for name, mask in segmentation.masks.items()
        }
        for case in imported_dataset.cases
    }


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def edit_aliases(result, changes):
    result.aliases.write_text(json.dumps(json.loads(result.aliases.read_text()) | changes))
