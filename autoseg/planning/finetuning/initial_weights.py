"""The files of a task's initial weights: one for all folds of a fine-tuning task, and warm starts for single folds."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError
from autoseg.core.files import has_digest, write_atomically
from autoseg.planning.finetuning.history import History, read_initial_history
from autoseg.schemas.plan import Plan, WarmStart, WarmStartSchedule
from autoseg.schemas.task import TrainingHistory
from autoseg.workspace.paths import TaskDirectory

if TYPE_CHECKING:  # planning without initial weights does not import torch
    from autoseg.inference.model import Model

FileContents = dict[Path, bytes]


@dataclass(frozen=True)
class FoldWeights:
    """The model from which one fold starts, before it is adapted to the plan's channels and structures."""

    model: Model
    history: History
    schedule: WarmStartSchedule | None = None


def attach_initial_weights(plan: Plan, model: Model, task: TaskDirectory) -> tuple[Plan, FileContents]:
    """Return `plan` with `initial_weights_digest` set, and the file to save."""
    content = serialize_for_path(_adapt_model(model, plan, plan.recommended), task.initial_weights_path)
    configuration = plan.configurations[plan.recommended]
    training = configuration.training.replace(initial_weights_digest=compute_digest(content))
    configurations = plan.configurations | {plan.recommended: configuration.replace(training=training)}
    return plan.replace(configurations=configurations), {task.initial_weights_path: content}


def attach_warm_starts(
    plan: Plan, weights_by_fold: Mapping[str, FoldWeights], task: TaskDirectory
) -> tuple[Plan, FileContents]:
    """Return `plan` with these entries of `warm_starts`, by "<configuration>/<fold>", and the files to save."""
    warm_starts = dict(plan.warm_starts)
    files: FileContents = {}
    histories: dict[str, History] = {}
    for key, weights in weights_by_fold.items():
        content = _adapt_model(weights.model, plan, key.partition("/")[0]).to_bytes()
        digest = compute_digest(content)
        # Folds that trained for zero steps have the same weights, and so share a file.
        histories[digest] = weights.history | histories.get(digest, frozenset())
        path, history = task.get_warm_start_path(digest), TrainingHistory(identifiers=sorted(histories[digest]))
        files |= {path: content, path.with_suffix(".json"): json.dumps(history.to_json()).encode()}
        warm_starts[key] = WarmStart(weights_digest=digest, schedule=weights.schedule)
    return plan.replace(warm_starts=warm_starts), files


def load_warm_starts(plan: Plan, task: TaskDirectory) -> dict[str, FoldWeights]:
    return {
        key: FoldWeights(
            load_verified_model(task.get_warm_start_path(start.weights_digest), start.weights_digest),
            read_initial_history(task, start.weights_digest),
            start.schedule,
        )
        for key, start in plan.warm_starts.items()
    }


def save_files(files: FileContents) -> None:
    for path, content in files.items():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def load_verified_model(path: Path, digest: str) -> Model:
    from autoseg.inference.model import Model

    if not has_digest(path, digest):
        raise InputError(
            f"{path} is missing or does not match the planned digest. Restore it, or run `autoseg plan --from` again."
        )
    return Model.load(path)


def serialize_for_path(model: Model, path: Path) -> bytes:
    """Serialize `model`, or return the bytes at `path` if they hold the same model in a previous format version.

    The task record and the fold runs store this file's digest, so rewriting it would make trained folds stale.
    """
    from autoseg.inference.model import Model

    content = model.to_bytes()
    if not path.is_file() or (stored_content := path.read_bytes()) == content:
        return content
    try:
        is_same_model = Model.load(path).to_bytes() == content
    except InputError:  # a corrupt file is replaced
        return content
    return stored_content if is_same_model else content


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _adapt_model(model: Model, plan: Plan, configuration: str) -> Model:
    from autoseg.planning.finetuning.weights import transfer_weights

    model_config = plan.get_model_config(configuration)
    # The initial weights are independent of these two values, so their digest must be too.
    training = model_config.training.replace(initial_weights_digest=None).replace_stage(0, steps=0)
    return transfer_weights(model, model_config.replace(training=training))
