"""Records in the work directory: device profile, task, fold run, selection and training progress."""

import datetime
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from autoseg.core.errors import InputError
from autoseg.core.records import FrozenModel
from autoseg.schemas.plan import ModelConfig, WarmStart
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.schemas.versioning import VersionedSchema

CURVE_FILE = "curve.json"


class DeviceProfile(VersionedSchema):
    """The coefficients of the step time in `planning.cost_model`, and the device's memory."""

    FORMAT = "autoseg-profile"

    name: str
    device_type: Literal["cpu", "gpu"]
    memory_gb: PositiveFloat
    seconds_per_step: NonNegativeFloat
    seconds_per_teraflop: NonNegativeFloat
    seconds_per_gigavalue: NonNegativeFloat  # memory traffic, per 1e9 tensor elements
    seconds_per_sample: NonNegativeFloat = 0.0  # for the host to draw the parameters of a single-channel patch
    bytes_per_value: Literal[2, 4] = 2  # of the activations in training
    method: str


def _make_builtin_profile(
    name: str, memory_gb: float, seconds_per_step: float, seconds_per_teraflop: float, seconds_per_gigavalue: float
) -> DeviceProfile:
    is_gpu = name.startswith("gpu")
    return DeviceProfile(
        name=name,
        device_type="gpu" if is_gpu else "cpu",
        memory_gb=memory_gb,
        seconds_per_step=seconds_per_step,
        seconds_per_teraflop=seconds_per_teraflop,
        seconds_per_gigavalue=seconds_per_gigavalue,
        bytes_per_value=2 if is_gpu else 4,
        # task.json stores this text and `plan` compares it: changing it would replan existing tasks.
        method="estimated for this class of device, not measured",
    )


BUILT_IN_PROFILES = {
    profile.name: profile
    for profile in (
        _make_builtin_profile("laptop", 8, 0.01, 7.0, 3.0),
        _make_builtin_profile("gpu-8gb", 8, 0.015, 0.06, 0.15),
        _make_builtin_profile("gpu-24gb", 24, 0.012, 0.02, 0.06),
        _make_builtin_profile("gpu-80gb", 80, 0.012, 0.005, 0.02),
    )
}


class SourceModelInfo(FrozenModel):
    """The model from which a task is fine-tuned."""

    digest: str  # of the task's source.safetensors
    scan_digests: tuple[str, ...] | None  # of its training images; None if they are unknown
    other_folds: tuple[SourceModelInfo, ...] = ()  # of the same ensemble; saved as source/<digest>.safetensors

    @property
    def members(self) -> tuple[SourceModelInfo, ...]:
        return self, *self.other_folds


class TrainingHistory(VersionedSchema):
    """start/<digest>.json: what those initial weights were trained on. See `planning.finetuning.history`."""

    FORMAT = "autoseg-history"

    identifiers: tuple[str, ...]


class VersionRecord(VersionedSchema):
    """version.json: how a version of a task was made.

    Attributes:
        number: 1 for the first training. No number is used twice.
        parent: The version whose weights `update` continued from.
        date: The day on which `update` finished it.
        budget_seconds: The requested budget per fold, if any.
        steps: The requested steps per fold, if any.
        added: The names of the cases that the parent did not have.
        corrected: The names of the cases whose files differ from the parent's.
        removed: The names of the cases that only the parent had.
    """

    FORMAT = "autoseg-version"

    number: PositiveInt
    parent: PositiveInt | None = None
    date: datetime.date | None = None
    budget_seconds: float | None = None
    steps: PositiveInt | None = None
    added: tuple[str, ...] = ()
    corrected: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


class PlanningOptions(FrozenModel):
    """The resolved arguments of `plan`."""

    budget_seconds: float | None
    profile: DeviceProfile
    channels: tuple[str, ...] | None
    preset: str | None = None
    world_size: PositiveInt = 1  # --ranks
    registration: str | None = None  # --register
    source: SourceModelInfo | None = None


class TaskRecord(VersionedSchema):
    """task.json: the inputs from which the plan was made."""

    FORMAT = "autoseg-task"

    dataset_path: Path
    relative_dataset_path: Path  # relative to the task directory, in case both are moved together
    options: PlanningOptions
    data_hash: str  # of everything in the dataset that the plan depends on
    case_hashes: dict[str, str]
    patients: dict[str, str]  # the first case of each case's patient
    patient_ids: dict[str, str] = Field(default_factory=dict)  # where they differ from the case name
    # Digests of plan.json and of an inferred dataset.json as they were written, to detect edits.
    plan_digest: str
    metadata_digest: str | None
    uses_step_timer: bool = False  # planned for the local device, rather than for --profile


class FoldRun(VersionedSchema):
    """run.json: everything that a fold's weights and metrics depend on."""

    FORMAT = "autoseg-run"

    config: ModelConfig
    seed: int
    # Content hashes, by case name.
    training_cases: dict[str, str]
    validation_cases: dict[str, str]
    warm_start: WarmStart | None = None

    @property
    def completed_steps(self) -> int:
        """The steps that previous versions have trained the initial weights for."""
        return self.warm_start.schedule.completed_steps if self.warm_start and self.warm_start.schedule else 0

    def check_world_size(self, world_size: int) -> None:
        """Raise an `InputError` unless each of `world_size` processes gets at least one patch per step."""
        batch_size = self.config.training.batch_size
        if world_size > batch_size:
            raise InputError(
                f"{world_size} processes exceed batch_size={batch_size}. "
                f"Start fewer processes, or plan with --ranks {world_size}."
            )


class Selection(VersionedSchema, PostprocessingConfig):
    """selection.json: the configurations and the post-processing that `select` chose.

    Attributes:
        configurations: The ensembled configurations, such as "3d", or "CT-PET/3d" for a channel subset.
        largest_only: The structures of which only the largest connected component is kept.
        dice: The mean out-of-fold Dice of each candidate, with only the models' own post-processing.
        chosen_dice: The mean out-of-fold Dice of the selected candidate, with post-processing. It is None, and `dice`
            is empty, if no case can be scored.
        models: The SHA-256 of every compared model file, by its path relative to the task directory.
        nested_dice: The mean Dice if each fold is post-processed as selected on the other folds.
    """

    FORMAT = "autoseg-selection"

    configurations: tuple[str, ...]
    dice: dict[str, float]
    chosen_dice: float | None
    models: dict[str, str]
    nested_dice: float | None = None

    @property
    def description(self) -> str:
        text = f"all folds of {' and '.join(self.configurations)}"
        steps = self.describe_steps()
        return f"{text} ({'; '.join(steps)})" if steps else text


class CurvePoint(FrozenModel):
    """Means over the training batches since the previous point."""

    step: int
    seconds: float
    loss: float
    dice: tuple[float | None, ...]  # soft Dice per output structure
    validation_dice: float | None = None  # on held-out patches, or on whole cases in a stage with `validation`


class StageProgress(FrozenModel):
    index: int = 0  # the stage count, once training has ended
    first_step: int = 0
    best_dice: float | None = None
    validations_since_best: int = 0
    learning_rate_scale: float = 1.0


class TrainingProgress(VersionedSchema):
    """The record in a checkpoint and in curve.json."""

    FORMAT = "autoseg-checkpoint"

    full_precision: bool = False  # set after an overflow in mixed precision
    curve: tuple[CurvePoint, ...] = ()
    stage: StageProgress = StageProgress()

    @property
    def step(self) -> int:
        return self.curve[-1].step if self.curve else 0
