import gc
import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk

from autoseg.core.dataset import Case
from autoseg.core.files import compute_content_hash, compute_file_digest
from autoseg.core.geometry import Volume
from autoseg.io.datasets.discovery import find_dataset
from autoseg.io.images import write_image
from autoseg.planning.fingerprint import compute_case_hashes, extract_case_fingerprint, extract_fingerprint
from tests.support import STORAGE_ORDERS, make_geometry, reorder_volume


def write_box_case(directory, storage_order=STORAGE_ORDERS[0], shape=(10, 20, 30)):
    geometry = make_geometry(shape, (3, 2, 1), (5, 0, 10))
    image, labels = np.full(shape, -1000, np.int16), np.zeros(shape, np.uint8)
    image[:, 2:18, 5:25], labels[2:6, 4:9, 15:25] = 40, 1
    image[labels == 1] = 200
    for name, array in {"images": image, "labels": labels}.items():
        write_image(directory / name / "a.nii.gz", reorder_volume(Volume(array, geometry), *storage_order))
    label_source = {"path": directory / "labels/a.nii.gz", "values": {"box": (1,), "absent": (2,)}}
    return Case(name="a", images={"CT": {"path": directory / "images/a.nii.gz"}}, labels=[label_source])


@pytest.mark.parametrize("storage_order", STORAGE_ORDERS[::11])
def test_fingerprint_uses_anatomical_axes_for_any_storage_order(tmp_path, storage_order):
    case = extract_case_fingerprint(write_box_case(tmp_path, storage_order), "hash")
    box = case.structures["box"]
    assert case.reference.shape == (10, 20, 30)
    assert case.reference.spacing == (3, 2, 1)
    assert box.extent_mm == (12, 10, 10)
    assert box.mean_thickness_mm == (12, 10, 10)
    assert box.offset_mm == pytest.approx((-3, -7, 5), abs=1e-3)
    assert box.volume_ml == pytest.approx(1.2)
    assert case.foreground_ml == pytest.approx(1.2)
    assert case.structures["absent"] is None
    assert case.channels["CT"].foreground_percentiles[50] == 200
    assert case.channels["CT"].signal_percentiles[50] == 40
    default_order_case = extract_case_fingerprint(write_box_case(tmp_path / "default"), "hash")
    assert case.reference.digest == default_order_case.reference.digest


def test_peak_memory_is_independent_of_case_count(tmp_path):
    template_case = write_box_case(tmp_path, shape=(60, 128, 128))
    dataset = find_dataset(tmp_path)

    def measure_peak_bytes(case_count):
        cases = [template_case.replace(name=str(index)) for index in range(case_count)]
        gc.collect()
        tracemalloc.start()
        try:
            extract_fingerprint(dataset.replace(cases=cases), {case.name: case.name for case in cases})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(40) < 2 * measure_peak_bytes(8)


@pytest.mark.parametrize(
    ("extension", "image_dtype", "foreground", "background", "is_stale"),
    [
        (".png", np.uint8, (1, 1, 1, 255), (0, 0, 0, 255), False),
        (".png", np.uint8, (1, 1, 1, 255), (0, 0, 0, 0), False),
        (".png", np.uint8, (1, 1, 1, 1), (1, 1, 1, 0), True),
        (".png", np.uint16, (1, 1, 1), (0, 0, 0), True),
        (".tif", np.uint16, (1, 1, 1), (0, 0, 0), True),
    ],
)
def test_case_hash_changes_only_if_decoding_changed(tmp_path, extension, image_dtype, foreground, background, is_stale):
    image_path, label_path = tmp_path / "images" / f"a{extension}", tmp_path / "labels" / "a.png"
    labels = np.where(np.eye(6, 7, dtype=bool)[..., None], foreground, background).astype(np.uint8)
    for path, pixels in {image_path: np.arange(126, dtype=image_dtype).reshape(6, 7, 3), label_path: labels}.items():
        path.parent.mkdir()
        sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=True), path)
    images = [(name, compute_file_digest(image_path), index) for index, name in enumerate("RGB")]
    stored_hash = compute_content_hash(images, [(compute_file_digest(label_path), {"label_1": [1]}, None)], [], [])
    assert (compute_case_hashes(find_dataset(tmp_path))["a"] != stored_hash) == is_stale
