"""Training one fold from the state of its directory, then validating and calibrating it on its held-out cases."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from threading import Event

import torch

from autoseg.core.errors import InputError, attribute_errors_to_case, format_name_list
from autoseg.core.files import remove_partial_files
from autoseg.core.formatting import format_count, format_duration
from autoseg.core.parallel import map_cases, track_progress
from autoseg.cross_validation.out_of_fold import save_probabilities
from autoseg.evaluation.metrics import StructureMetrics, compute_case_metrics
from autoseg.evaluation.summary import write_evaluation
from autoseg.inference.ensemble import Ensemble
from autoseg.inference.model import Model
from autoseg.inference.model_record import ModelRecord
from autoseg.inference.quality.calibration import (
    QualityFeatures,
    VolumeStatistics,
    create_calibration_samples,
)
from autoseg.inference.quality.input_checks import TrainingStatistics
from autoseg.inference.quality.uncertainty import compute_quality_features
from autoseg.inference.result import create_mask_writers
from autoseg.networks.serialization import CorruptFileError
from autoseg.networks.unet import OutputLayout, UNet
from autoseg.planning.finetuning.history import CaseIndex, get_source_history, read_initial_history
from autoseg.planning.finetuning.initial_weights import load_verified_model
from autoseg.planning.finetuning.source import LEAK_CAVEAT
from autoseg.planning.fingerprint import Fingerprint
from autoseg.planning.rules.components import learn_component_priors
from autoseg.planning.task_context import TaskContext, load_reference_segmentation
from autoseg.preprocessing.cache import CachedCase
from autoseg.preprocessing.preprocessor import load_images
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.task import FoldRun, TrainingProgress
from autoseg.training.distributed import DistributedContext
from autoseg.training.monitoring import VALIDATION_CAVEAT, count_validation_batches
from autoseg.training.tensorboard_writer import require_tensorboard, write_tensorboard_events
from autoseg.training.trainer import TrainingSpec, train_network
from autoseg.visualization.charts import save_training_curves
from autoseg.workspace.paths import FoldDirectory, remove_directory
from autoseg.workspace.staleness import check_overwrite, is_same_run

logger = logging.getLogger(__name__)

# Folds that train concurrently write to one cache, so a more recent partial file may still be in use.
_PARTIAL_CACHE_FILE_MIN_AGE_SECONDS = 3600
_MAX_MONITORED_CASE_COUNT = 16


def train_fold(
    context: TaskContext,
    fold: FoldDirectory,
    run: FoldRun,
    device: torch.device,
    overwrite: bool,
    stop_event: Event | None = None,
    tensorboard: bool = False,
) -> bool:
    """Return whether the fold had work left. Setting `stop_event` saves a checkpoint and raises StoppedError."""
    distributed = DistributedContext.initialize(device)
    is_main_process = distributed.is_main_process
    run.check_world_size(distributed.world_size)
    if tensorboard:
        require_tensorboard()
    with fold.acquire_lock() if is_main_process else nullcontext():
        model = _prepare_fold(fold, run, overwrite) if is_main_process else None
        is_new, needs_training = distributed.all_reduce_any(
            is_main_process and not (model and fold.is_finished), is_main_process and not model
        )
        if needs_training:
            model = _train_model(context, fold, run, distributed, stop_event or Event(), tensorboard)
        if is_main_process and model:
            if is_new:
                _finalize_fold(context, fold, run, model, distributed.device)
            for checkpoint_path in fold.checkpoint_paths:
                checkpoint_path.unlink()
        distributed.barrier()
    return is_new


def _prepare_fold(fold: FoldDirectory, run: FoldRun, overwrite: bool) -> Model | None:
    """Remove the files that do not belong to `run`, and return the model if it is already trained."""
    check_overwrite(fold, run, overwrite)
    if not is_same_run(fold, run):
        remove_directory(fold.path)
        run.save(fold.run_path)
    remove_partial_files(fold.path)
    try:
        if fold.model_path.exists():
            return Model.load(fold.model_path)
    except CorruptFileError:
        logger.warning("%s is corrupt, so this fold is trained again.", fold.model_path)
        fold.model_path.unlink()
    fold.summary_path.unlink(missing_ok=True)
    return None


def _finalize_fold(context: TaskContext, fold: FoldDirectory, run: FoldRun, model: Model, device: torch.device) -> None:
    """Validate, then save the model with its calibration, then write the summary that marks the fold as finished.

    Until the model is saved, the final checkpoint holds its weights, so an interrupted validation repeats no step.
    """
    rows: list[StructureMetrics] = []
    record = model.record
    if run.validation_cases:
        rows, calibration_samples = _validate_model(context, fold, run, model, device)
        record = record.replace(calibration_samples=calibration_samples)
    # An existing file lacks the calibration if format version 1 was interrupted during validation.
    if not fold.model_path.exists() or record != model.record:
        Model(record, model.network).save(fold.model_path)
    if run.validation_cases:
        write_evaluation(fold.path, rows, context.record.patients, _get_caveat(context, run))


def _validate_model(
    context: TaskContext, fold: FoldDirectory, run: FoldRun, model: Model, device: torch.device
) -> tuple[list[StructureMetrics], dict[str, list[tuple[float, ...]]]]:
    """Write the held-out cases' probabilities and masks, and return their metrics and calibration samples."""
    ensemble = Ensemble([model], device)
    structure_names = [structure.name for structure in ensemble.structures]
    rows = []
    observations: dict[str, list[tuple[float, QualityFeatures]]] = {name: [] for name in structure_names}
    cases = [case for case in context.scored_cases if case.name in run.validation_cases]
    for case in track_progress(cases, "Validating", unit="case"):
        with attribute_errors_to_case(case.name):
            volumes = load_images(case)
            prediction = ensemble.predict(volumes, ensemble.register_channels(volumes, context.registration_directory))
            del volumes
            segmentation = prediction.segmentation
            reference = load_reference_segmentation(case, segmentation.geometry, structure_names)
        save_probabilities(
            fold.get_probabilities_path(case.name), prediction.weighted_probabilities[0], structure_names
        )
        mask_writers = create_mask_writers(case.name, case.reference_path, segmentation, ensemble.structures)
        for file_name, write_mask in mask_writers.items():
            write_mask(fold.validation_directory / file_name)
        for row in compute_case_metrics(case.name, segmentation, reference):
            rows.append(row)
            if row.dice is not None and row.predicted_ml:
                features = compute_quality_features(prediction, row.structure)
                observations[row.structure].append((row.dice, features))
    return rows, {name: create_calibration_samples(pairs) for name, pairs in observations.items()}


def _select_monitored_cases(run: FoldRun) -> dict[str, str]:
    """The validation curve needs only a sample of the held-out cases, and each must be preprocessed first."""
    if _has_online_validation(run):
        return run.validation_cases
    case_count = min(count_validation_batches(run.config.training.total_steps), _MAX_MONITORED_CASE_COUNT)
    cases = list(run.validation_cases.items())
    return dict(cases[:: math.ceil(len(cases) / case_count)]) if cases and case_count else {}


def _has_online_validation(run: FoldRun) -> bool:
    return any(stage.validation and stage.steps for stage in run.config.training.stages)


def _get_caveat(context: TaskContext, run: FoldRun) -> str | None:
    """The caveat is copied into the model card, so it must not name a case."""
    caveats = []
    if _has_online_validation(run):
        caveats.append(VALIDATION_CAVEAT)
    if context.plan.leaked_cases:
        caveats.append(LEAK_CAVEAT)
    return " ".join(caveats) or None


def _train_model(
    context: TaskContext,
    fold: FoldDirectory,
    run: FoldRun,
    distributed: DistributedContext,
    stop_event: Event,
    tensorboard: bool,
) -> Model:
    start_time, config = time.monotonic(), run.config
    title, structure_names = f"{context.directory.name} {fold.name}", list(OutputLayout(config).structure_channels)
    step_count, cases_text = config.training.total_steps, format_count(len(run.training_cases), "case")
    logger.info("%s: %d steps on %s, on %s.", title, step_count, cases_text, distributed.device)
    initial_weights = _load_initial_weights(context, run)
    if distributed.is_main_process:
        remove_partial_files(context.directory.cache_directory, older_than_seconds=_PARTIAL_CACHE_FILE_MIN_AGE_SECONDS)
    else:
        distributed.barrier()  # until rank 0 has filled the cache
    training_cases = _get_cached_cases(context, run.training_cases, config)
    validation_cases = _get_cached_cases(context, _select_monitored_cases(run), config)
    if distributed.is_main_process:
        distributed.barrier()

    def write_curves(progress: TrainingProgress) -> None:
        save_training_curves(fold.path / "curve.png", progress, structure_names, title)
        if tensorboard:
            write_tensorboard_events(fold.path / "tensorboard", progress, structure_names)

    network = train_network(
        TrainingSpec(
            config,
            training_cases,
            fold,
            (run.seed + run.completed_steps) % 2**32,  # an update must not repeat the same patches
            distributed,
            validation_cases,
            initial_weights,
            stop_event,
            write_curves,
        )
    )
    logger.info("Trained in %s.", format_duration(time.monotonic() - start_time))
    fingerprint = Fingerprint.load(context.directory.fingerprint_path)
    record = ModelRecord(
        config=config,
        training_statistics=_compute_training_statistics(fingerprint, run),
        volume_statistics=_compute_volume_statistics(fingerprint, run),
        component_priors=(
            learn_component_priors(fingerprint.select_cases(run.training_cases))
            if config.inference.use_component_priors
            else {}
        ),
    )
    return Model(record, network)


def _compute_training_statistics(fingerprint: Fingerprint, run: FoldRun) -> TrainingStatistics:
    summaries = [
        {name: channel.to_summary() for name, channel in fingerprint.cases[case_name].channels.items()}
        for case_name in run.training_cases
    ]
    return TrainingStatistics.from_summaries(summaries)


def _compute_volume_statistics(fingerprint: Fingerprint, run: FoldRun) -> dict[str, VolumeStatistics]:
    training = fingerprint.select_cases(run.training_cases)
    return {
        structure.name: VolumeStatistics.from_volumes(
            [label.volume_ml for label in labels] + [0.0] * training.count_negative_cases(structure.name),
            [label.touched_edges for label in labels],
        )
        for structure in run.config.structures
        if (labels := training.get_structure_fingerprints(structure.name))
    }


def _get_cached_cases(context: TaskContext, case_hashes: Mapping[str, str], config: ModelConfig) -> list[CachedCase]:
    return map_cases(
        lambda case: context.get_cached_case(case, config), context.get_cases(case_hashes), "Preprocessing"
    )


def _load_initial_weights(context: TaskContext, run: FoldRun) -> dict[str, torch.Tensor] | None:
    config, directory = run.config, context.directory
    digest, path = config.training.initial_weights_digest, directory.initial_weights_path
    history = get_source_history(source) if (source := context.record.options.source) else frozenset()
    if run.warm_start:
        digest = run.warm_start.weights_digest
        path, history = directory.get_warm_start_path(digest), read_initial_history(directory, digest)
    if digest is None:
        return None
    seen_cases = CaseIndex.from_task(directory).find_seen_cases(history) - set(context.plan.leaked_cases)
    if leaked_cases := sorted(seen_cases & run.validation_cases.keys()):
        raise InputError(
            f'The weights in {path} were trained on {format_name_list(leaked_cases)}, which "folds" in '
            f'{directory.plan_path} holds out. Revert that edit, or add these cases to "leaked_cases".'
        )
    weights = load_verified_model(path, digest).network.state_dict()
    try:
        UNet.from_config(config).load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The network in {context.directory.plan_path} no longer fits the weights in {path}. Revert that edit."
        ) from error
    return weights
