"""Resolves the `model` argument of `predict`, `export` and `plan --from` to model files.

Only `load_models` imports torch, so that a command can first find out whether it has any work.
"""

import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError
from autoseg.core.files import compute_content_hash, compute_file_digest, encode_file_name
from autoseg.inference.export.bundle import Bundle, is_bundle
from autoseg.inference.nnunet.source import NnunetSource, find_nnunet_source
from autoseg.preprocessing.orientation import parse_orientation
from autoseg.schemas.plan import Plan
from autoseg.schemas.postprocessing import PostprocessingConfig
from autoseg.schemas.review import ModelIdentity
from autoseg.schemas.task import Selection, TaskRecord
from autoseg.workspace.paths import (
    CHANNEL_SUBSET_SEPARATOR,
    MODEL_FILE,
    PathLike,
    TaskDirectory,
    exclude_channel_subsets,
)
from autoseg.workspace.staleness import find_compared_models, find_current_folds, find_selected_models
from autoseg.workspace.versions import find_readable_copy, find_version

if TYPE_CHECKING:
    from autoseg.inference.model import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedModels:
    paths: list[Path]  # empty if the models are in a bundle or from nnU-Net
    postprocessing: PostprocessingConfig
    description: str
    task: TaskDirectory | None = None
    results_directory: Path | None = None  # out-of-fold metrics, if the models were evaluated as an ensemble
    bundle: Bundle | None = None
    nnunet: NnunetSource | None = None
    orientation: str | None = None  # the caller's value, for an nnU-Net model that does not record one

    @cached_property
    def digests(self) -> list[str]:
        """The sorted SHA-256 digests of the model files. A bundle has the same digests as its source task."""
        if self.nnunet:
            return self.nnunet.digests
        return sorted(self.bundle.record.models.values() if self.bundle else map(compute_file_digest, self.paths))

    @property
    def content_hash(self) -> str:
        settings = self.postprocessing.model_dump(mode="json", exclude_defaults=True, exclude={"largest_only"})
        if self.orientation:
            settings["orientation"] = self.orientation
        return compute_content_hash(self.digests, self.postprocessing.largest_only, *sorted(settings.items()))

    @cached_property
    def identity(self) -> ModelIdentity:
        version = None
        if self.task:
            name, version = self.task.name, self.task.read_version()
        elif self.bundle:
            name, version = self.bundle.record.name or self.bundle.path.resolve().stem, self.bundle.record.model_version
        elif self.nnunet:
            name = self.nnunet.name
        else:
            name = self.paths[0].stem
        return ModelIdentity(name=name, version=version, hash=self.content_hash)

    def load_models(self) -> list[Model]:
        from autoseg.inference.model import Model, link_cascade
        from autoseg.inference.nnunet.conversion import load_nnunet_models, set_orientation

        if self.nnunet:
            models = load_nnunet_models(self.nnunet)
        else:
            models = self.bundle.load_models() if self.bundle else [Model.load(path) for path in self.paths]
        if self.orientation:
            models = [set_orientation(model, self.orientation, self.description) for model in models]
        return link_cascade(models, self.description)


def resolve_models(model: PathLike | None, work_directory: Path, orientation: str | None = None) -> ResolvedModels:
    """Resolve a task, TASK@v1, TASK@average, a fold directory, a model file, a bundle, an nnU-Net model, or None.

    None is the only trained task. A task never resolves to stale folds. A fold directory or model file is used as it
    is. `orientation` is that of an nnU-Net model's training images, such as "RAS".
    """
    axis_codes = None if orientation is None else parse_orientation(orientation)
    return replace(_resolve_argument(model, work_directory), orientation=axis_codes)


def _resolve_argument(model: PathLike | None, work_directory: Path) -> ResolvedModels:
    if model is None:
        return _resolve_task(find_readable_copy(_find_only_trained_task(work_directory)))
    path = Path(model)
    if source := find_nnunet_source(path):
        return ResolvedModels([], source.read_postprocessing(), source.description, nnunet=source)
    if is_bundle(path):
        bundle = Bundle.from_path(path)
        return ResolvedModels([], bundle.record.to_postprocessing(), str(path), bundle=bundle)
    for model_path in (path, path / MODEL_FILE):
        if model_path.is_file():
            task = TaskDirectory(model_path.resolve().parent.parent.parent)
            return ResolvedModels(
                [model_path], PostprocessingConfig(), str(model_path), task if task.record_path.is_file() else None
            )
    if path.suffix.lower() in (".zip", ".safetensors") and not (work_directory / path.name).is_dir():
        raise InputError(f"The model {path} does not exist. Check the path.")
    if match := re.fullmatch(rf"(.+){CHANNEL_SUBSET_SEPARATOR}(average\d*)", str(model)):
        return _resolve_average(TaskDirectory.find_by_name(match[1], work_directory), match[2])
    match = re.fullmatch(rf"(.+){CHANNEL_SUBSET_SEPARATOR}v(\d+)", str(model))
    if match and not (work_directory / path / "task.json").exists():  # a channel may be called v1
        return _resolve_task(find_version(TaskDirectory.find_by_name(match[1], work_directory), int(match[2])))
    return _resolve_task(find_readable_copy(TaskDirectory.find_by_name(model, work_directory)))


def _find_only_trained_task(work_directory: Path) -> TaskDirectory:
    trained_tasks = exclude_channel_subsets(
        [
            task
            for task in TaskDirectory.find_all(work_directory)
            if task.selection_path.exists() or any(fold.is_finished for fold in task.find_started_folds())
        ]
    )
    if not trained_tasks:
        raise InputError(f"{work_directory} has no trained task. Train one first, or pass a model with -m.")
    if len(trained_tasks) > 1:
        raise InputError(f"Choose a task with -m: {', '.join(task.name for task in trained_tasks)}.")
    return trained_tasks[0]


def _resolve_task(task: TaskDirectory) -> ResolvedModels:
    """Use the selection if it is current, otherwise the current folds of the first configuration that has any."""
    plan, record = Plan.load(task.plan_path), TaskRecord.load(task.record_path)
    if task.selection_path.exists():
        selection = Selection.load(task.selection_path)
        if paths := find_selected_models(task, plan, record, selection):
            description = f"{task.name}: {selection.description}, as selected"
            return ResolvedModels(paths, selection.to_postprocessing(), description, task, task.selection_path.parent)
        logger.warning(
            "The folds or the plan of %s have changed since `select`, so the selection is ignored.", task.name
        )
    stale_names: list[str] = []
    for configuration in dict.fromkeys((plan.recommended, "3d", "2d")):
        folds = find_current_folds(task, plan, record, configuration)
        stale_names += [
            fold.name for fold in task.find_started_folds(configuration) if fold.is_finished and fold not in folds
        ]
        if folds:
            if stale_names:
                logger.warning(
                    "Ignoring stale folds of %s, which do not match plan.json: %s.", task.name, ", ".join(stale_names)
                )
            description = f"{task.name} {configuration}: {', '.join(fold.fold_name for fold in folds)}"
            return ResolvedModels([fold.model_path for fold in folds], PostprocessingConfig(), description, task)
    if stale_names:
        raise InputError(
            f"All finished folds of {task.name} are stale, because they do not match plan.json: "
            f"{', '.join(stale_names)}. Revert the plan, run `autoseg train {task.name} --overwrite`, "
            "or pass the directory of one fold as the model."
        )
    raise InputError(f"{task.name} has no finished fold. Run `autoseg train {task.name}` first.")


def _resolve_average(task: TaskDirectory, average_name: str) -> ResolvedModels:
    from autoseg.evaluation.comparison import ChannelComparison

    if not task.comparison_path.exists():
        raise InputError(f"{task.name} has no average of channel subsets. Run `autoseg compare` on it first.")
    comparison = ChannelComparison.load(task.comparison_path)
    averages = {average.name: average for average in comparison.averages}
    if average_name not in averages:
        raise InputError(
            f"The comparison of {task.name} has no {average_name}. Available averages: {', '.join(averages) or 'none'}."
        )
    average = averages[average_name]
    plan, record = Plan.load(task.plan_path), TaskRecord.load(task.record_path)
    paths = find_compared_models(task, plan, record, comparison.task_key, comparison.models, average.configurations)
    if not paths:
        raise InputError(
            f"The plan or the folds of {task.name}'s {average_name} have changed or were deleted. "
            "Run `autoseg compare` again."
        )
    description = f"{task.name}: the average of {', '.join(average.average_of)}"
    return ResolvedModels(
        paths, PostprocessingConfig(), description, task, task.comparison_path.parent / encode_file_name(average_name)
    )
