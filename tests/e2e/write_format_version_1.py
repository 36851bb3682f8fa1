"""Write every stored format into the current directory. It runs on the code of commit df64998 and uses its names.

Usage: PYTHONPATH=<that commit's tree> python write_format_version_1.py THREAD_COUNT
"""

import itertools
import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
from autoseg.core.devices import BUILT_IN_PROFILES
from autoseg.workflows.phantoms import write_phantom_set
from autoseg.workflows.tasks import open_task
from autoseg.workflows.train import fold_runs, train_on

import autoseg
from autoseg.core.errors import StoppedError
from tests.io.dicom.builders import Scan


def reduce_plan(task_directory, steps):
    """Use two folds, and networks with few features."""
    document = json.loads((task_directory / "plan.json").read_text())
    cases = sorted(itertools.chain(*document["folds"]))
    document["folds"] = [cases[::2], cases[1::2]]
    for configuration in document["configurations"].values():
        configuration["training"]["steps"] = steps
        for level in configuration["network"]["levels"]:
            level["width"] = min(level["width"], 8)
    (task_directory / "plan.json").write_text(json.dumps(document))


def train_until_step(task_name, stop_step):
    context, step_counter = open_task(task_name, None), itertools.count(1)
    stop_event = SimpleNamespace(is_set=lambda: next(step_counter) >= stop_step)
    runs = fold_runs(context, ["3d"], ["fold0"], overwrite=False)
    with suppress(StoppedError):
        train_on(context, runs, [[torch.device("cpu")]], overwrite=False, stop=stop_event)


def main():
    assert Path(autoseg.__file__).is_relative_to(os.environ["PYTHONPATH"])
    torch.set_num_threads(int(sys.argv[1]))
    write_phantom_set(Path("Phantoms"), 5, 1)
    BUILT_IN_PROFILES["laptop"].save(Path("profile.json"))
    options = {"budget": "30s", "profile": "profile.json"}

    reduce_plan(autoseg.plan("Phantoms", name="Source", **options).folder, steps=10)
    for name in ("Interrupted", "Resumed"):
        shutil.copytree("autoseg_work/Source", f"autoseg_work/{name}")
        train_until_step(name, 4)
    autoseg.train("Resumed", "3d", "fold0", device="cpu")

    autoseg.train("Source", "3d", "cv", device="cpu")
    autoseg.select("Source")
    autoseg.export("Source", "model.zip")
    autoseg.predict("Phantoms/imagesTs", "predictions", "Source", probabilities=True, device="cpu")

    reduce_plan(autoseg.plan("Phantoms", name="Tuned", source="Source", **options).folder, steps=1)
    autoseg.compare("Tuned", ["CT", "PET"], device="cpu")

    series = Scan(patient="ID-1", heights=(0, 2, 4)).write(Path("dicom"))
    series.write_rtstruct(Path("dicom/rs"), {"Lt Parotid": [series.box(1)]})
    autoseg.import_dicom("dicom", "Imported")


if __name__ == "__main__":
    main()
