"""The reports of `autoseg evaluate`, with overlays on the images that belong to the references."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

from autoseg.core.dataset import Channel
from autoseg.core.errors import CaseError, InputError, attribute_errors_to_case
from autoseg.core.geometry import Volume
from autoseg.evaluation.collection import MaskCollection
from autoseg.evaluation.prediction_comparison import PredictionComparison
from autoseg.evaluation.scoring import ScoredPredictions
from autoseg.evaluation.summary import Summary
from autoseg.io.datasets.channels import find_cases
from autoseg.io.datasets.listing import may_be_dicom, remove_label_suffix
from autoseg.io.images import check_alignment
from autoseg.preprocessing.preprocessor import load_images
from autoseg.reporting.formatting import PHYSICAL_UNITS, PIXEL_UNITS
from autoseg.reporting.page import ReportPage
from autoseg.reporting.sections.comparison import get_metric_displays
from autoseg.reporting.sections.results import ExampleCase, ResultsSection
from autoseg.visualization.slices import is_raster_geometry

_MAX_FINDINGS_PER_PAGE = 4

type ImageReaders = Mapping[str, Callable[[], dict[str, Volume]]]


def build_evaluation_page(
    title: str, scored: ScoredPredictions, summary: Summary, image_readers: ImageReaders | None
) -> ReportPage:
    units = PIXEL_UNITS if all(map(is_raster_geometry, scored.geometries)) else PHYSICAL_UNITS
    page = ReportPage(
        title,
        results=ResultsSection(summary, scored.rows, units),
        results_description="Every valid reference is evaluated, and one without a prediction counts as a miss.",
        warnings=list(filter(None, [scored.caveat])),
        model_descriptions=_describe_models(scored.pairing.predictions),
    )
    if image_readers is None:
        page.missing_overlays_reason = "For overlays of these cases, pass their images with --images."
    else:
        page.add_overlays(partial(_render_overlay, scored, image_readers))
    return page


def build_comparison_page(
    references_name: str, comparison: PredictionComparison, pages: Mapping[str, ReportPage]
) -> ReportPage:
    """`pages` has the result of `build_evaluation_page` for each set of predictions."""
    units = next(page.results.units for page in pages.values() if page.results)
    return ReportPage(
        f"{', '.join(pages)} versus {references_name}",
        predictions=comparison,
        prediction_metrics=get_metric_displays(units),
        warnings=[
            f"{name}: {message}"
            for name, page in pages.items()
            for _, message in islice(page.iterate_findings(), _MAX_FINDINGS_PER_PAGE)
        ],
        model_descriptions=[f"{name}: {line}" for name, page in pages.items() for line in page.model_descriptions],
    )


def find_image_readers(images_path: Path, references: MaskCollection) -> ImageReaders:
    """Return a reader for each reference that has images. Without a dataset.json, each case has one channel."""
    if not images_path.exists():
        raise InputError(f"{images_path} does not exist. Check the path.")
    channels = references.metadata.channels if references.metadata else (Channel(name="Scan"),)
    readers: ImageReaders = {}
    readers_by_series: ImageReaders = {}
    errors: list[CaseError] = []
    if may_be_dicom(images_path):
        from autoseg.io.dicom.cases import find_dicom_cases

        dicom_cases, errors = find_dicom_cases(images_path, channels)
        readers = {case.name: case.read_volumes for case in dicom_cases}
        readers_by_series = {case.reference.uid: case.read_volumes for case in dicom_cases}
    if not readers and not errors:
        cases, errors = find_cases(images_path, channels)
        readers = {case.name: partial(load_images, case) for case in cases}

    def find_reader(case_name: str) -> Callable[[], dict[str, Volume]] | None:
        if readers_by_series and (series_uid := references.get_series_uid(case_name)):
            return readers_by_series.get(series_uid)
        if len(readers) == len(references.cases) == 1:
            return next(iter(readers.values()))
        return readers.get(case_name) or readers.get(remove_label_suffix(case_name))

    matched_readers = {name: reader for name in references.cases if (reader := find_reader(name))}
    if not matched_readers:
        cause, example = errors[0] if errors else "Check the path.", next(iter(references.cases))
        raise InputError(f"{images_path} has no image for any reference (such as {example}). {cause}")
    return matched_readers


def _describe_models(predictions: MaskCollection) -> list[str]:
    if predictions.fold and predictions.fold.model_path.exists():
        from autoseg.inference.model_resolution import resolve_models

        return [f"Model {resolve_models(predictions.fold.model_path, predictions.fold.path).identity}"]
    descriptions = [
        f"Model {model}"
        for record in predictions.records.values()
        for model in record.models or [f"with hash {record.model_hash}"]
    ]
    return list(dict.fromkeys(descriptions)) or ["The model is not recorded with the predictions"]


def _render_overlay(scored: ScoredPredictions, image_readers: ImageReaders, example: ExampleCase) -> bytes:
    from autoseg.visualization.overlays import draw_overlay, encode_figure

    with attribute_errors_to_case(example.case):
        if example.case not in image_readers:
            raise InputError("--images has no image for this case. Add its files there.")
        images = image_readers[example.case]()
        prediction, reference = scored.pairing.read_pair(example.case)
        check_alignment(reference.geometry, next(iter(images.values())).geometry, Path(example.case))
    return encode_figure(draw_overlay(images, prediction, reference, error_structure=example.error_structure), "jpeg")
