import pytest

import autoseg
from autoseg import InputError
from tests.support import edit_json


def test_conflicting_structure_names_are_rejected(trained_task, dataset_copy, tmp_path):
    autoseg.predict(dataset_copy / "imagesTs", tmp_path / "out", trained_task)
    edit_json(dataset_copy / "dataset.json", labels={"background": 0, "Kidney_L": 1, "Kidney_R": 2, "Tumor": 5})
    with pytest.raises(InputError, match=r"Only the predictions have Lesion.*Tumor"):
        autoseg.evaluate(tmp_path / "out", dataset_copy / "labelsTs")
