"""`evaluate`: compute segmentation metrics of predictions against references, in world space."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, Unpack, overload

from autoseg.core.errors import CaseError, InputError, InputErrorGroup
from autoseg.core.files import encode_file_name
from autoseg.core.names import standardize_name
from autoseg.evaluation.collection import MaskCollection
from autoseg.evaluation.differences import compute_pairwise_differences, write_differences_csv
from autoseg.evaluation.metrics import check_tolerance
from autoseg.evaluation.pairing import create_pairings
from autoseg.evaluation.prediction_comparison import COMPARISON_FILE, PredictionComparison
from autoseg.evaluation.scoring import find_reference_patients, score_predictions
from autoseg.evaluation.summary import Summary, write_evaluation
from autoseg.reporting.evaluation_directory import EvaluationDirectory
from autoseg.reporting.evaluation_pages import build_comparison_page, build_evaluation_page, find_image_readers
from autoseg.reporting.page import REPORT_FILE
from autoseg.workspace.paths import PathLike

logger = logging.getLogger(__name__)


class IncompleteEvaluationError(InputErrorGroup):
    """Some cases are invalid. The others were evaluated, and all output files were written.

    Attributes:
        errors: One `CaseError` per failure.
        result: What `evaluate` would have returned. An invalid prediction is a miss, and an invalid reference is
            excluded.
    """

    def __init__(self, errors: Sequence[CaseError], result: Summary | PredictionComparison) -> None:
        super().__init__(errors)
        self.result, self.args = result, (self.errors, result)


class _EvaluateOptions(TypedDict, total=False):
    tolerance_mm: float
    aliases: PathLike | None
    images: PathLike | None
    overwrite: bool


@overload
def evaluate(  # type: ignore[overload-overlap]  # a string is also a sequence of strings
    predictions: PathLike, references: PathLike, output: PathLike | None = None, **options: Unpack[_EvaluateOptions]
) -> Summary: ...
@overload
def evaluate(
    predictions: Sequence[PathLike],
    references: PathLike,
    output: PathLike | None = None,
    **options: Unpack[_EvaluateOptions],
) -> PredictionComparison: ...
def evaluate(
    predictions: PathLike | Sequence[PathLike],
    references: PathLike,
    output: PathLike | None = None,
    *,
    tolerance_mm: float = 2.0,
    aliases: PathLike | None = None,
    images: PathLike | None = None,
    overwrite: bool = False,
) -> Summary | PredictionComparison:
    """Evaluate predictions against references, and write cases.csv, summary.json and report.html.

    Every reference is evaluated. A reference without a prediction counts as a miss.

    Args:
        predictions: A file, or a directory of label maps, 3D Slicer segmentations, per-case mask directories, or DICOM
            structure sets. A sequence of such paths compares them: each gets a subdirectory of `output`, next to
            comparison.json, differences.csv and a report of the paired differences.
        references: The reference segmentations, in any of the same layouts. Their grids may differ from the
            predictions' grids.
        output: The output directory. Defaults to `evaluation` or, for a sequence, `comparison` in the directory of
            the first predictions.
        tolerance_mm: The surface Dice tolerance, in mm.
        aliases: An alias file that maps ROI names to structure names, as `import_dicom` writes it.
        images: The images of the cases. If provided, the report has overlays of the worst, median and best case.
        overwrite: Whether to replace output files that were edited, or that `evaluate` did not write.

    Returns:
        A `Summary` of the means with 95% CIs, per structure and overall or, for a sequence, a `PredictionComparison`.
        Overlap metrics are in [0, 1], distances in mm and volumes in ml.

    Raises:
        IncompleteEvaluationError: If some cases cannot be read or aligned. Its `result` covers the others.
        InputError: If no case can be evaluated, structure names conflict, `tolerance_mm` is negative or not finite,
            or `output` contains files that must not be overwritten.
    """
    check_tolerance(tolerance_mm)
    is_comparison = not isinstance(predictions, str | os.PathLike)
    paths = [Path(predictions)] if isinstance(predictions, str | os.PathLike) else list(map(Path, predictions))
    names = _derive_distinct_names(paths)
    roi_aliases: dict[str, str | None] = {}
    if aliases:
        from autoseg.io.dicom.aliases import read_aliases

        roi_aliases = read_aliases(Path(aliases))

    def find_masks(path: Path, as_predictions: bool) -> MaskCollection:
        return MaskCollection.from_path(
            path, lambda name: roi_aliases.get(name, standardize_name(name)), as_predictions
        )

    prediction_collections = [find_masks(path, as_predictions=True) for path in paths]
    reference_collection = find_masks(Path(references), as_predictions=False)
    pairings = create_pairings(reference_collection, prediction_collections, roi_aliases)
    default_parent = paths[0] if paths[0].is_dir() else paths[0].parent
    output_directory = EvaluationDirectory(
        Path(output) if output else default_parent / ("comparison" if is_comparison else "evaluation"),
        list(map(encode_file_name, names)) if is_comparison else [],
        overwrite,
    )
    image_readers = find_image_readers(Path(images), reference_collection) if images else None
    scored_sets = dict(zip(names, score_predictions(pairings, tolerance_mm), strict=True))
    patients, references_name = find_reference_patients(reference_collection), Path(references).resolve().name
    summaries, pages = {}, {}
    result: Summary | PredictionComparison
    with output_directory.record_outputs():
        for (name, scored), directory in zip(scored_sets.items(), output_directory.result_directories, strict=True):
            result = summaries[name] = write_evaluation(directory, scored.rows, patients, scored.caveat)
            pages[name] = build_evaluation_page(f"{name} versus {references_name}", scored, result, image_readers)
            pages[name].write_html(directory / REPORT_FILE)
        if is_comparison:
            rows_by_name = {name: scored.rows for name, scored in scored_sets.items()}
            differences = compute_pairwise_differences(rows_by_name, patients)
            result = PredictionComparison(summaries=summaries, differences=differences)
            write_differences_csv(output_directory.path, differences)
            result.save(output_directory.path / COMPARISON_FILE)
            build_comparison_page(references_name, result, pages).write_html(output_directory.path / REPORT_FILE)
    logger.info("Wrote the metrics and %s to %s.", REPORT_FILE, output_directory.path)
    errors = [error for scored in scored_sets.values() for error in scored.reference_errors + scored.prediction_errors]
    if errors:
        raise IncompleteEvaluationError(list(dict.fromkeys(errors)), result)
    return result


def _derive_distinct_names(paths: Sequence[Path]) -> list[str]:
    """Name each path by its last component, and by as many preceding ones as distinguish all paths."""
    if not paths:
        raise InputError("predictions is empty. Pass at least one path.")
    # Path.resolve would name the predictions after a symlink's target.
    path_parts = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100
    for part_count in range(1, max(map(len, path_parts)) + 1):
        names = ["/".join(parts[-part_count:]) for parts in path_parts]
        if len({name.casefold() for name in names}) == len(names):
            return names
    raise InputError(f"predictions must be distinct paths, got {', '.join(map(str, paths))}. Pass each one once.")
