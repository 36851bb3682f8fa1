"""Scoring of paired cases. A case that cannot be read stops no other case."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from autoseg.core.errors import CaseError, InputError, format_name_list, raise_input_errors
from autoseg.core.geometry import Geometry
from autoseg.core.parallel import map_cases
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.evaluation.collection import MaskCollection
from autoseg.evaluation.metrics import StructureMetrics, compute_case_metrics
from autoseg.evaluation.pairing import MAX_LISTED_NAMES, CasePairing
from autoseg.io.datasets.patients import find_patients, infer_patients

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredPredictions:
    pairing: CasePairing
    rows: list[StructureMetrics]
    geometries: list[Geometry]  # of the scored cases
    reference_errors: list[CaseError]  # these cases are excluded
    prediction_errors: list[CaseError]  # these cases are misses

    @property
    def caveat(self) -> str | None:
        """Name the failed cases without their messages, which contain paths."""
        sentences = [
            f"{outcome}: {format_name_list(list(dict.fromkeys(Path(error.case).name for error in errors)), 10)}."
            for outcome, errors in (
                ("Excluded, because their references are invalid", self.reference_errors),
                ("Counted as misses, because their predictions are invalid", self.prediction_errors),
            )
            if errors
        ]
        return " ".join(sentences) or None


class _CaseResult(NamedTuple):
    rows: list[StructureMetrics]
    geometry: Geometry
    has_prediction: bool
    error: CaseError | None  # of the prediction


class _InvalidReference(NamedTuple):
    """`map_cases` would raise an error that is returned by itself."""

    error: CaseError


def score_predictions(pairings: Sequence[CasePairing], tolerance_mm: float) -> list[ScoredPredictions]:
    """Score each of `pairings`, which share their references, on the same cases and structures.

    Raises:
        InputError: If no prediction of one pairing could be compared with its reference.
    """
    references = pairings[0].references
    case_names, reference_errors = list(references.cases), list(references.errors)
    results_by_pairing: list[dict[str, _CaseResult]] = []
    for pairing in pairings:
        outcomes = map_cases(partial(_score_case, pairing, tolerance_mm), case_names, "Evaluating")
        reference_errors += [outcome.error for outcome in outcomes if isinstance(outcome, _InvalidReference)]
        results = {
            name: outcome
            for name, outcome in zip(case_names, outcomes, strict=True)
            if isinstance(outcome, _CaseResult)
        }
        if not any(result.has_prediction for result in results.values()):
            raise_input_errors([*reference_errors, *_list_prediction_errors(pairing, results)])
        results_by_pairing.append(results)
        case_names = list(results)
        _log_unevaluated_structures(pairing)
    all_structures = dict.fromkeys(
        row.structure for results in results_by_pairing for result in results.values() for row in result.rows
    )
    for case_name in filter(pairings[0].has_open_structure_set, case_names):
        _add_negative_references(
            case_name, [results[case_name] for results in results_by_pairing], list(all_structures), tolerance_mm
        )
    return [
        ScoredPredictions(
            pairing,
            [row for name in case_names for row in results[name].rows],
            [results[name].geometry for name in case_names],
            reference_errors,
            _list_prediction_errors(pairing, results),
        )
        for pairing, results in zip(pairings, results_by_pairing, strict=True)
    ]


def find_reference_patients(references: MaskCollection) -> dict[str, str]:
    """Return the patient of each case, from DICOM or as `plan` determines it."""
    patients = {name: source.patient_name for name, source in references.cases.items() if not isinstance(source, Path)}
    if references.metadata and not patients:
        with suppress(InputError):  # the rule for the training cases need not match test cases
            return find_patients(list(references.cases), references.metadata)[0]
    return patients or infer_patients(list(references.cases))


def _score_case(pairing: CasePairing, tolerance_mm: float, case_name: str) -> _CaseResult | _InvalidReference:
    """An invalid prediction is a miss, so it improves no metric."""
    case_error = None
    try:
        prediction, reference = pairing.read_pair(case_name)
    except InputError as error:
        case_error = CaseError(case_name, error.code, error.message if isinstance(error, CaseError) else str(error))
        try:
            prediction, reference = pairing.read_pair(case_name, include_prediction=False)
        except InputError:
            return _InvalidReference(case_error)
    rows = compute_case_metrics(case_name, prediction, reference, tolerance_mm)
    return _CaseResult(rows, reference.geometry, prediction is not None, case_error)


def _add_negative_references(
    case_name: str, results: Sequence[_CaseResult], all_structures: Sequence[str], tolerance_mm: float
) -> None:
    """An undeclared label map does not list its absent values, so take them from the other predictions.

    A missing prediction could have contained any value, so it takes those of all cases.
    """
    structures = all_structures
    if all(result.has_prediction for result in results):
        structures = list(dict.fromkeys(row.structure for result in results for row in result.rows))
    for result in results:
        scored_structures = {row.structure for row in result.rows}
        masks = {name: Crop.make_empty() for name in structures if name not in scored_structures}
        negative = Segmentation(result.geometry, masks)
        prediction = negative if result.has_prediction else None
        result.rows.extend(compute_case_metrics(case_name, prediction, negative, tolerance_mm))


def _list_prediction_errors(pairing: CasePairing, results: dict[str, _CaseResult]) -> list[CaseError]:
    return [*pairing.predictions.errors, *(result.error for result in results.values() if result.error)]


def _log_unevaluated_structures(pairing: CasePairing) -> None:
    if pairing.unpredicted_structures:
        names = ", ".join(sorted(pairing.unpredicted_structures))
        logger.warning("Not evaluated, because the model has no such structure: %s.", names)
    cases_by_structure = defaultdict(list)
    for structure, case_name in sorted(pairing.unannotated_structures):
        cases_by_structure[structure].append(case_name)
    if labels := [f"{structure} ({format_name_list(cases)})" for structure, cases in cases_by_structure.items()]:
        logger.warning(
            "Predicted in %s but not evaluated, because the reference does not annotate it: %s.",
            pairing.predictions.path,
            format_name_list(labels, MAX_LISTED_NAMES),
        )
