"""Export of a fold's training curve as TensorBoard event files."""

import importlib.util
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.files import write_atomically
from autoseg.schemas.task import TrainingProgress
from autoseg.schemas.versioning import compute_config_hash

_EVENT_FILE_PREFIX = "events.out.tfevents."


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise InputError("TensorBoard is not installed. Run `pip install tensorboard`, or omit --tensorboard.")


def write_tensorboard_events(log_directory: Path, progress: TrainingProgress, structure_names: Sequence[str]) -> None:
    """Synchronize the events in `log_directory` with `progress.curve`. `structure_names` label its Dice values.

    Each call adds one file with the new points, named by the step and hash of the last point. A running TensorBoard
    picks it up, and files with points that resuming from an older checkpoint has discarded are detected and removed.
    """
    require_tensorboard()
    from torch.utils.tensorboard import SummaryWriter

    curve = progress.curve
    file_names = [f"{_EVENT_FILE_PREFIX}{point.step:09d}.{compute_config_hash(point)}" for point in curve]
    point_counts = {name: count for count, name in enumerate(file_names, start=1)}
    written_count = 0
    for path in log_directory.glob(f"{_EVENT_FILE_PREFIX}*"):
        if path.name in point_counts:
            written_count = max(written_count, point_counts[path.name])
        else:
            path.unlink()
    if written_count == len(curve):
        return
    start_time = time.time() - curve[-1].seconds
    # SummaryWriter chooses its file name and does not write atomically, so it writes to a staging directory.
    with tempfile.TemporaryDirectory(prefix="autoseg-tensorboard-") as staging_directory:
        with SummaryWriter(staging_directory) as writer:
            for point in curve[written_count:]:
                scalars = {"loss": point.loss, "validation_dice": point.validation_dice}
                scalars |= {f"soft_dice/{name}": dice for name, dice in zip(structure_names, point.dice, strict=True)}
                for tag, value in scalars.items():
                    if value is not None:
                        writer.add_scalar(tag, value, point.step, walltime=start_time + point.seconds)
        (event_path,) = Path(staging_directory).iterdir()
        with write_atomically(log_directory / file_names[-1]) as temporary_path:
            shutil.copyfile(event_path, temporary_path)
