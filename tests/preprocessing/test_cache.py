import numpy as np
import pytest

from autoseg.core.dataset import Case
from autoseg.core.errors import InputError
from autoseg.core.geometry import Volume
from autoseg.io.images import write_image
from autoseg.preprocessing.cache import IGNORE_LABEL, get_cached_case
from tests.support import STORAGE_ORDERS, make_geometry, make_model_config, reorder_volume

GEOMETRY = make_geometry((12, 12, 12), (2, 2, 2))
CONFIG = make_model_config(structures=[{"name": "a", "value": 300}], grid={"spacing": [2, 2, 2]})


def write_case(directory, labels):
    write_image(directory / "ct.nii.gz", Volume(np.random.default_rng(0).normal(size=GEOMETRY.shape), GEOMETRY))
    write_image(directory / "labels.nii.gz", labels)
    label_source = {"path": directory / "labels.nii.gz", "values": {"a": (300,)}, "ignore": 7}
    return Case(name="x", images={"CT": {"path": directory / "ct.nii.gz"}}, labels=[label_source])


def test_labels_on_another_grid_are_resampled_with_the_ignore_label(tmp_path):
    labels = np.zeros((24, 24, 24), np.uint16)
    labels[2:8, 4:12, 6:16], labels[20:] = 300, 7
    case = write_case(tmp_path, reorder_volume(Volume(labels, make_geometry(labels.shape)), *STORAGE_ORDERS[29]))
    expected = np.zeros(GEOMETRY.shape, int)
    expected[1:4, 2:6, 3:8], expected[10:] = 1, IGNORE_LABEL
    np.testing.assert_array_equal(get_cached_case(tmp_path, case, "hash", CONFIG).labels[0], expected)


def test_subvoxel_structure_keeps_one_voxel(tmp_path):
    labels = np.zeros((24, 24, 24), np.uint16)
    labels[4, 9, 15] = 300
    case = write_case(tmp_path, Volume(labels, make_geometry(labels.shape)))
    assert np.argwhere(get_cached_case(tmp_path, case, "hash", CONFIG).labels[0]).tolist() == [[2, 4, 7]]


def test_labels_with_little_image_overlap_raise(tmp_path):
    shifted = make_geometry(GEOMETRY.shape, (2, 2, 2), center=(20, 0, 0))
    case = write_case(tmp_path, Volume(np.zeros(GEOMETRY.shape, np.uint16), shifted))
    with pytest.raises(InputError, match=r"x: .*labels.nii.gz barely overlaps"):
        get_cached_case(tmp_path, case, "hash", CONFIG)


def test_cache_misses_only_if_case_hash_or_preprocessing_changes(tmp_path):
    case = write_case(tmp_path, Volume(np.zeros(GEOMETRY.shape, np.uint16), GEOMETRY))
    cached = get_cached_case(tmp_path, case, "hash", CONFIG)
    (tmp_path / "ct.nii.gz").unlink()
    assert get_cached_case(tmp_path, case, "hash", CONFIG.replace_steps(5)).stem == cached.stem
    for case_hash, config in (("other", CONFIG), ("hash", make_model_config(structures=CONFIG.structures))):
        with pytest.raises(InputError, match=r"ct\.nii\.gz does not exist"):
            get_cached_case(tmp_path, case, case_hash, config)


def test_edited_crop_size_that_cuts_a_structure_raises(tmp_path):
    case = write_case(tmp_path, Volume(np.full(GEOMETRY.shape, 300, np.uint16), GEOMETRY))
    config = make_model_config(structures=CONFIG.structures, grid={"spacing": [2, 2, 2], "crop_size": [6, 12]})
    with pytest.raises(InputError, match=r"x: the crop .* 50% of a"):
        get_cached_case(tmp_path, case, "hash", config)
