"""`demo`: plan, train, predict and evaluate on generated phantoms."""

import logging
from pathlib import Path

from autoseg.api.evaluate import evaluate
from autoseg.api.plan import plan
from autoseg.api.predict import predict
from autoseg.api.train import train
from autoseg.core.errors import InputError, raise_input_errors
from autoseg.evaluation.summary import Summary
from autoseg.io.phantoms import write_phantom_dataset
from autoseg.workspace.paths import PathLike

logger = logging.getLogger(__name__)

_MARKER_FILE = ".autoseg-demo"


def demo(folder: PathLike = "autoseg_demo", *, device: str | None = None) -> Summary:
    """Generate a phantom dataset, train one fold, and evaluate it on test phantoms.

    Args:
        folder: The directory for the dataset and the results. It must be new, empty, or a previous demo's.
        device: "cpu", "cuda", "cuda:1" or "mps". Defaults to the fastest available device.

    Returns:
        The metrics on the five test phantoms.

    Raises:
        InputError: `folder` contains other files, or `device` is not available.
    """
    root = Path(folder)
    dataset_path, predictions_directory = root / "Phantoms", root / "predictions"
    if root.exists() and not (root / _MARKER_FILE).exists() and (root.is_file() or any(root.iterdir())):
        raise InputError(f"{root} contains other files. Pass a new or empty directory for the demo.")
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER_FILE).touch()
    logger.info("Generating CT and PET phantoms in %s.", dataset_path)
    write_phantom_dataset(dataset_path, training_case_count=20, test_case_count=5)
    task_path = plan(dataset_path, budget="35s", device=device, workdir=root / "autoseg_work").folder
    train(task_path, fold="fold0", device=device)
    raise_input_errors(predict(dataset_path / "imagesTs", predictions_directory, task_path, device=device).failures)
    return evaluate(predictions_directory, dataset_path / "labelsTs", root / "evaluation")
