"""Active learning: ranking a dataset's unlabeled scans by the uncertainty of the task's model."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from autoseg.core.dataset import Case
from autoseg.core.errors import InputError, attribute_errors_to_case
from autoseg.core.files import compute_content_hash, compute_file_digest, read_json, write_json
from autoseg.core.parallel import track_progress
from autoseg.cross_validation.scheduler import DeviceRequest
from autoseg.inference.model_resolution import resolve_models
from autoseg.io.images import compute_image_digest
from autoseg.planning.task_context import TaskContext
from autoseg.preprocessing.preprocessor import load_images

logger = logging.getLogger(__name__)

# Two folds show where models disagree. With all five, ranking could take longer than the update.
_MODEL_COUNT = 2


class LabelSuggestion(NamedTuple):
    case: str
    path: Path  # of its reference image
    uncertainty: float  # from 0 to 1; roughly the Dice that the model expects to lose, averaged over structures


def suggest_cases(context: TaskContext, count: int, device_request: DeviceRequest) -> list[LabelSuggestion]:
    """Return the `count` most uncertain scans, at most one per patient. Scores are cached by model and image."""
    if not count or not context.dataset.unlabeled:
        return []
    model_paths = resolve_models(context.directory.path, context.directory.path.parent).paths[:_MODEL_COUNT]
    model_digests = list(map(compute_file_digest, model_paths))
    cases_by_key = {}
    for case in context.dataset.unlabeled:
        try:
            images = [(name, compute_image_digest(image.path), image.component) for name, image in case.images.items()]
            cases_by_key[compute_content_hash(model_digests, images)] = case
        except InputError as error:
            logger.warning("%s is not ranked. %s", case.name, error)
    cache_path = context.directory.cache_directory / "uncertainty.json"
    cached_scores = read_json(cache_path) if cache_path.exists() else {}
    scores = {key: score for key, score in cached_scores.items() if key in cases_by_key}
    if missing_cases := {key: case for key, case in cases_by_key.items() if key not in scores}:
        new_scores = _score_cases(context, model_paths, list(missing_cases.values()), device_request)
        for key, score in zip(missing_cases, new_scores, strict=True):
            if score is not None:
                scores[key] = score
                write_json(cache_path, scores)
    suggestions: dict[str, LabelSuggestion] = {}
    for key in sorted(scores, key=lambda key: (-scores[key], cases_by_key[key].name)):
        case = cases_by_key[key]
        suggestions.setdefault(case.patient or case.name, LabelSuggestion(case.name, case.reference_path, scores[key]))
    return list(suggestions.values())[:count]


def _score_cases(
    context: TaskContext, model_paths: Sequence[Path], cases: Sequence[Case], device_request: DeviceRequest
) -> Iterator[float | None]:
    """Yield None for a scan that cannot be predicted, which must not fail the update."""
    from autoseg.inference.ensemble import Ensemble
    from autoseg.inference.model import Model
    from autoseg.inference.quality.uncertainty import compute_quality_features

    models = [Model.load(path) for path in model_paths]
    ensemble = Ensemble(models, device_request.find_devices()[0])
    presence = {name: values.presence_fraction for name, values in models[0].record.volume_statistics.items()}
    for case in track_progress(cases, "Ranking unlabeled scans", unit="case"):
        try:
            with attribute_errors_to_case(case.name):
                volumes = load_images(case)
                prediction = ensemble.predict(
                    volumes, ensemble.register_channels(volumes, context.registration_directory)
                )
        except InputError as error:
            logger.warning("%s is not ranked. %s", case.name, error)
            yield None
            continue
        uncertainties = []
        for name, mask in prediction.segmentation.masks.items():
            if mask.voxel_count:
                features = compute_quality_features(prediction, name)
                uncertainties.append(min(features.uncertainty + features.ensemble_disagreement, 1.0))
            else:  # an empty mask is wrong as often as the structure is present
                uncertainties.append(presence.get(name, 1.0))
        yield round(fmean(uncertainties), 4)
