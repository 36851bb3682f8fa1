"""Pairing of predictions with references by case and structure name, on a common grid."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.errors import InputError, format_name_list, raise_input_errors
from autoseg.core.geometry import Geometry, merge_bboxes
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.evaluation.collection import MaskCollection
from autoseg.evaluation.mask_reader import Aliases, MaskReader, create_readers
from autoseg.io.datasets.listing import remove_label_suffix
from autoseg.io.formats.header import check_spacing, is_raster_image, is_slicer_segmentation
from autoseg.io.images import read_header, resolve_geometry
from autoseg.preprocessing.resampling.segmentations import extend_geometry, resample_segmentation

if TYPE_CHECKING:
    from autoseg.io.dicom.annotations import StructureSet

logger = logging.getLogger(__name__)

MAX_LISTED_NAMES = 20
# How far the scan is assumed to extend beyond a reference that does not record its field of view.
_ASSUMED_MARGIN_MM = 500


class CasePairing:
    """Matches each reference with its prediction, and reads the pairs on demand.

    `model_structures` are the names that any evaluated model predicts; None if that is unknown for one of them.
    """

    def __init__(self, predictions: MaskReader, references: MaskReader, model_structures: set[str] | None) -> None:
        self._prediction_reader, self.reference_reader = predictions, references
        self.predictions, self.references = predictions.collection, references.collection
        self._model_structures = model_structures
        self._pairing = self.references.metadata.pairing if self.references.metadata else None
        self.prediction_names = _match_cases(self.predictions, self.references)
        self.unpredicted_structures: set[str] = set()  # in a reference, and not evaluated
        self.unannotated_structures: set[tuple[str, str]] = set()  # (structure, case) in a prediction, not evaluated
        self._check_structure_names()

    def _check_structure_names(self) -> None:
        predicted_names, reference_names = (
            dict.fromkeys(_list_shared_names(reader)) for reader in (self._prediction_reader, self.reference_reader)
        )
        prediction_only = [name for name in predicted_names if name not in reference_names]
        reference_only = [name for name in reference_names if name not in predicted_names]
        are_declared = self.predictions.structures and self.references.structures
        if prediction_only and reference_only and (are_declared or len(reference_only) == len(reference_names)):
            remedy = "in the references' dataset.json" if are_declared else "in both, or map them with --aliases"
            raise InputError(
                f"Only the predictions have {format_name_list(prediction_only, MAX_LISTED_NAMES)} "
                f"({self.predictions.path}), and only the references have "
                f"{format_name_list(reference_only, MAX_LISTED_NAMES)} ({self.references.path}). "
                f"Use the same structure names {remedy}."
            )

    def read_pair(self, case_name: str, include_prediction: bool = True) -> tuple[Segmentation | None, Segmentation]:
        """Return the prediction (None if missing) and the reference, with the same geometry and structure names."""
        prediction_name = self.prediction_names.get(case_name) if include_prediction else None
        prediction, reference = self._read_native_pair(case_name, prediction_name)
        masks = dict(reference.masks)
        if self.has_open_structure_set(case_name):
            masks = dict.fromkeys(prediction.masks if prediction else (), Crop.make_empty()) | masks
        elif self._model_structures is not None and not self.references.structures:
            # A clinical structure set has many ROIs that the model was not trained on.
            masks = {name: mask for name, mask in masks.items() if name in self._model_structures}
            self.unpredicted_structures.update(reference.masks.keys() - masks.keys())
            if reference.masks and not masks:
                raise InputError(
                    f"the model predicts none of the reference's structures ({', '.join(reference.masks)}). "
                    "Rename them to the model's structure names, or map them with --aliases."
                )
        reference = replace(reference, masks=masks)
        if prediction is None:
            return None, resample_segmentation(
                reference, self._pad_if_cropped(case_name, reference, reference.geometry)
            )
        self.unannotated_structures.update(
            [(name, case_name) for name, mask in prediction.masks.items() if name not in masks and mask.voxel_count]
        )
        predicted_masks = {name: prediction.masks.get(name, Crop.make_empty()) for name in masks}
        prediction = Segmentation(prediction.geometry, predicted_masks)
        geometry = extend_geometry(reference.geometry, [prediction])
        geometry = self._pad_if_cropped(case_name, reference, geometry)
        return resample_segmentation(prediction, geometry), resample_segmentation(reference, geometry)

    def _pad_if_cropped(self, case_name: str, reference: Segmentation, geometry: Geometry) -> Geometry:
        """The distance of a miss is the diagonal of `geometry`, so that of a crop would score better than an error."""
        source = self.references.cases[case_name]
        if isinstance(source, Path):
            bbox = merge_bboxes(*(mask.bbox for mask in reference.masks.values()))
            is_slicer_file = is_slicer_segmentation(self.reference_reader.get_header_path(case_name))
            is_cropped = is_slicer_file and bbox == reference.geometry.bbox
        else:
            is_cropped = not source.has_series
        if not is_cropped:
            return geometry
        margins = [int(_ASSUMED_MARGIN_MM / spacing) for spacing in geometry.spacing]
        return geometry.crop(
            tuple(slice(-margin, size + margin) for size, margin in zip(geometry.shape, margins, strict=True))
        )

    def has_open_structure_set(self, case_name: str) -> bool:
        """Whether the reference is a label map without a declaration, in which any absent structure is a negative."""
        return self.reference_reader.is_label_map(case_name) and not self.references.structures

    def _read_native_pair(
        self, case_name: str, prediction_name: str | None
    ) -> tuple[Segmentation | None, Segmentation]:
        """Image files keep their native grids. Contours are rasterized on the grid of their counterpart."""
        prediction_source = None if prediction_name is None else self.predictions.cases[prediction_name]
        reference_source = self.references.cases[case_name]
        prediction = None
        if prediction_name is not None and isinstance(prediction_source, Path):
            prediction = self._prediction_reader.read_masks(prediction_name, self._pairing)
        if isinstance(reference_source, Path):
            reference = self._read_reference_masks(case_name)
        else:
            geometry = _compute_contour_geometry(
                reference_source, prediction.geometry if prediction else prediction_source
            )
            reference = reference_source.read_segmentation(geometry, self.reference_reader.resolve_roi_name)
        if not isinstance(prediction_source, Path | None):
            geometry = reference.geometry
            if isinstance(reference_source, Path):  # its grid may be a crop, which would hide false positives
                geometry = _compute_contour_geometry(prediction_source, geometry)
            prediction = prediction_source.read_segmentation(geometry, self._prediction_reader.resolve_roi_name)
        if prediction is None or prediction_name is None:
            return None, reference
        if _is_placeholder(reference):
            return prediction, replace(reference, geometry=prediction.geometry)
        geometry = reference.geometry
        if not _is_placeholder(prediction):
            reference_path = self.reference_reader.get_header_path(case_name)
            path = self._prediction_reader.get_header_path(prediction_name)
            geometry = resolve_geometry(geometry, reference_path, prediction.geometry, path, self._pairing, False)
        return replace(prediction, geometry=geometry), reference

    def _read_reference_masks(self, case_name: str) -> Segmentation:
        """Distances are measured on the reference's grid, so a TIFF stack must state its spacing."""
        reference = self.reference_reader.read_masks(case_name, self._pairing)
        if is_raster_image(path := self.reference_reader.get_header_path(case_name)):
            check_spacing(path, read_header(path))
        return reference


def create_pairings(
    references: MaskCollection, predictions: Sequence[MaskCollection], aliases: Aliases
) -> list[CasePairing]:
    """Pair each of `predictions` with `references`, so that all are evaluated on the same structures."""
    reference_reader, prediction_readers = create_readers(references, predictions, aliases)
    model_structures = None
    if all(collection.structures for collection in predictions):
        model_structures = {name for reader in prediction_readers for name in _list_shared_names(reader)}
    return [CasePairing(reader, reference_reader, model_structures) for reader in prediction_readers]


def _compute_contour_geometry(
    structure_set: StructureSet, counterpart: StructureSet | Geometry | Path | None
) -> Geometry:
    """Return the grid to rasterize `structure_set` on. A miss must be scored even if no grid is available."""
    from autoseg.io.dicom.annotations import compute_common_geometry

    if isinstance(counterpart, Path | None):
        return structure_set.estimate_geometry()
    return compute_common_geometry(structure_set, counterpart)


def _list_shared_names(reader: MaskReader) -> list[str]:
    return list(map(reader.get_spelling, reader.structure_names))


def _is_placeholder(segmentation: Segmentation) -> bool:
    """3D Slicer saves an empty segmentation as one voxel."""
    is_empty = segmentation.geometry.shape == (1, 1, 1)
    return is_empty and not any(mask.voxel_count for mask in segmentation.masks.values())


def _match_cases(predictions: MaskCollection, references: MaskCollection) -> dict[str, str]:
    """Return the prediction's name for each reference that has one."""
    names_by_series = {uid: name for name in predictions.cases if (uid := predictions.get_series_uid(name))}
    names_by_alias = {remove_label_suffix(name): name for name in predictions.cases}
    names_by_alias |= {alias: name for name in predictions.cases for alias in _list_case_aliases(predictions, name)}
    structure_sets = {source: name for name, source in predictions.cases.items() if not isinstance(source, Path)}
    is_single_pair = len(references.cases) == len(predictions.cases) == 1 and (
        predictions.path.is_file() or references.path.is_file()
    )

    def find_prediction(case_name: str) -> str | None:
        source, series_uid = references.cases[case_name], references.get_series_uid(case_name)
        if structure_sets and not isinstance(source, Path):
            from autoseg.io.dicom.annotations import find_counterpart

            counterpart = find_counterpart(source, structure_sets)
            return None if counterpart is None else structure_sets[counterpart]
        if series_uid in names_by_series:
            return names_by_series[series_uid]
        aliases = [*_list_case_aliases(references, case_name), remove_label_suffix(case_name)]
        name = next(iter(predictions.cases)) if is_single_pair else None
        name = next((names_by_alias[alias] for alias in aliases if alias in names_by_alias), name)
        is_other_scan = name is not None and series_uid and predictions.get_series_uid(name)
        return None if is_other_scan else name

    matches = {name: match for name in references.cases if (match := find_prediction(name)) is not None}
    if not matches:
        message = (
            f"No case in {predictions.path} (such as {next(iter(predictions.cases))}) has the name and the DICOM "
            f"series of a case in {references.path} (such as {next(iter(references.cases))}). Check both paths."
        )
        raise_input_errors([*references.errors, *predictions.errors, message])
    if missing_cases := [name for name in references.cases if name not in matches]:
        names = format_name_list(missing_cases, MAX_LISTED_NAMES)
        logger.warning("Counted as misses, because %s has no prediction of that scan: %s.", predictions.path, names)
    failed_cases = {error.case for error in references.errors}
    if unmatched_cases := sorted(predictions.cases.keys() - matches.values() - failed_cases):
        names = format_name_list(unmatched_cases, MAX_LISTED_NAMES)
        logger.warning("Not evaluated, because these predictions in %s have no reference: %s.", predictions.path, names)
    return matches


def _list_case_aliases(collection: MaskCollection, case_name: str) -> list[str]:
    """A series' name depends on which other series of its patient were in the input."""
    source = collection.cases[case_name]
    return [case_name] if isinstance(source, Path) else [source.unique_name, case_name]
