import sys

import pytest

from autoseg import InputError
from autoseg.schemas.task import CurvePoint, TrainingProgress
from autoseg.training.tensorboard_writer import write_tensorboard_events


def make_progress(*losses):
    curve = [
        CurvePoint(step=5 * index, seconds=index, loss=loss, dice=(0.5, None), validation_dice={2: 0.25}.get(index))
        for index, loss in enumerate(losses, start=1)
    ]
    return TrainingProgress(curve=curve)


def read_scalars(accumulator):
    accumulator.Reload()
    tags = accumulator.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in accumulator.Scalars(tag)] for tag in tags}


def test_events_match_curve_after_each_resume(tmp_path):
    accumulator_type = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator
    write_tensorboard_events(tmp_path, make_progress(), ["a", "b"])
    write_tensorboard_events(tmp_path, make_progress(4, 3), ["a", "b"])
    live_accumulator = accumulator_type(str(tmp_path))
    assert read_scalars(live_accumulator) == {
        "loss": [(5, 4), (10, 3)],
        "soft_dice/a": [(5, 0.5), (10, 0.5)],
        "validation_dice": [(10, 0.25)],
    }
    for _ in range(2):
        write_tensorboard_events(tmp_path, make_progress(4, 3, 2, 1), ["a", "b"])
    assert read_scalars(live_accumulator)["loss"] == [(5, 4), (10, 3), (15, 2), (20, 1)]
    write_tensorboard_events(tmp_path, make_progress(4, 3, 9), ["a", "b"])  # resumed from an older checkpoint
    assert read_scalars(accumulator_type(str(tmp_path)))["loss"] == [(5, 4), (10, 3), (15, 9)]


def test_missing_tensorboard_raises_with_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        write_tensorboard_events(tmp_path, make_progress(1), ["a", "b"])
