"""The chosen RTSTRUCT and SEG files of one scan as a segmentation."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autoseg.core.errors import CaseError, InputError, check_voxel_count
from autoseg.core.files import OUTPUT_MARKER
from autoseg.core.geometry import Geometry, merge_bboxes
from autoseg.core.names import UNION_PREFIX, is_target_volume, standardize_name
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.io.dicom.grid import SeriesGrid, estimate_series_grid, transform_geometry
from autoseg.io.dicom.index import format_unique_name, index_dicom_directory
from autoseg.io.dicom.patient import DicomPatient
from autoseg.io.dicom.registration import CoordinateSpace, compute_transform, find_registrations, get_frame_uid
from autoseg.io.dicom.selection import RoiRenamer, get_structure_names, select_structure_files
from autoseg.io.dicom.series import MODALITIES, DicomSeries
from autoseg.io.dicom.structure_file import StructureFile

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StructureSet:
    patient: DicomPatient
    structure_files: Sequence[StructureFile]
    space: CoordinateSpace  # of the result of `get_geometry` and the argument of `read_segmentation`
    is_prediction: bool = False  # if so, every empty ROI is a negative

    def __str__(self) -> str:
        return ", ".join(str(file.path) for file in self.structure_files)

    @property
    def frame_of_reference_uid(self) -> str:
        return get_frame_uid(self.space)

    @property
    def series_uid(self) -> str | None:
        return _get_series_uid(self.space, self.structure_files[0])

    @property
    def has_series(self) -> bool:
        return isinstance(self.space, DicomSeries)

    @property
    def modality(self) -> str | None:
        """The modality of the contoured series, if it is known."""
        return self.structure_files[0].referenced_modality if isinstance(self.space, str) else self.space.modality

    @property
    def patient_name(self) -> str:
        return self.patient.name

    @property
    def unique_name(self) -> str:
        return format_unique_name(self.patient.name, self.series_uid or self.frame_of_reference_uid)

    @property
    def names(self) -> list[str]:
        return [name for file in self.structure_files for name in file.roi_names.values()]

    @property
    def segment_names(self) -> dict[int, str]:
        """The names by SegmentNumber or ROINumber. Empty for several files, whose numbers would collide."""
        return dict(self.structure_files[0].roi_names) if len(self.structure_files) == 1 else {}

    @property
    def files(self) -> tuple[Path, ...]:
        """Every file that the masks depend on."""
        paths = {file.path for file in self.structure_files}
        for space in map(self.patient.get_space, self.structure_files):
            registrations = find_registrations(self.patient.registrations, space, self.space)
            paths.update(registration.path for registration in registrations)
            if isinstance(space, DicomSeries):
                paths.update(space.files)
        return tuple(sorted(paths))

    def get_geometry(self) -> Geometry | None:
        """Return the grid of the referenced series if it was indexed, or else the native grid of a SEG."""
        return self.structure_files[0].read_native_geometry() if isinstance(self.space, str) else self.space.grid

    def estimate_geometry(self) -> Geometry:
        """Return `get_geometry`, or else a grid that is derived from the contours and gives approximate volumes."""
        return self.get_geometry() or estimate_series_grid(self.read_outlines(), self.series_uid or "", str(self))

    def read_outlines(self) -> list[np.ndarray]:
        """Return the outlines of the files that need no registration."""
        files = [file for file in self.structure_files if file.frame_of_reference_uid == self.frame_of_reference_uid]
        return [outline for file in files for outline in file.read_outlines()]

    def read_segmentation(self, geometry: Geometry, rename: RoiRenamer = str) -> Segmentation:
        """Rasterize the ROIs on `geometry`. `rename` maps an ROI name to a structure name, or to None to skip it.

        An empty target volume is a negative. Any other empty ROI is omitted, because templates leave organs undrawn.
        """
        masks: dict[str, Crop] = {}
        roi_names: dict[tuple[str, str], str] = {}  # by structure name and standardized ROI name
        for file in self.structure_files:
            aliases = {number: alias for number, roi_name in file.roi_names.items() if (alias := rename(roi_name))}
            for number, mask in self._read_masks(file, aliases, geometry).items():
                name, roi_name = aliases[number].removeprefix(UNION_PREFIX), file.roi_names[number]
                if not mask.voxel_count:
                    if self.is_prediction or file.is_negative_if_empty(number) or is_target_volume(name):
                        masks.setdefault(name, mask)
                    continue
                # Two spellings of one name may be two observers' versions; other names were merged on purpose.
                if not aliases[number].startswith(UNION_PREFIX):
                    other_roi_name = roi_names.setdefault((name, standardize_name(roi_name)), roi_name)
                    if other_roi_name != roi_name:
                        raise InputError(
                            f'"{other_roi_name}" and "{roi_name}" in {file.path} both map to {name}. In the alias '
                            f'file, rename or exclude one of them, or map it to "{UNION_PREFIX}{name}" to unite them.'
                        )
                masks[name] = masks[name] | mask if name in masks else mask
        return Segmentation(geometry, masks)

    def _read_masks(self, file: StructureFile, aliases: dict[int, str], geometry: Geometry) -> dict[int, Crop]:
        if not aliases:
            return {}
        space = self.patient.get_space(file)
        matrix = compute_transform(self.patient.registrations, self.space, space, f"{file.path} and the image")
        source_grid = None
        if isinstance(space, DicomSeries):
            self.patient.check_series_complete(file, space)
            source_grid = space.grid
        return file.read_masks(aliases, transform_geometry(geometry, matrix), source_grid)


def _get_series_uid(space: CoordinateSpace, file: StructureFile) -> str | None:
    return min(file.referenced_series_uids, default=None) if isinstance(space, str) else space.uid


def index_structure_sets(
    root: Path, rename: RoiRenamer = standardize_name, as_predictions: bool = False
) -> tuple[dict[str, StructureSet], list[CaseError]]:
    """Return a structure set per contoured scan by case name, and an error for each scan or patient that fails.

    autoseg's own unedited results take precedence if `as_predictions`. Otherwise they count only if `root` is such a
    file or an output directory of `predict`, and the scan has no other structure file.
    """
    index = index_dicom_directory(root)
    allow_predictions = as_predictions or root.is_file() or (root / OUTPUT_MARKER).is_dir()
    structure_sets: dict[str, StructureSet] = {}
    errors = index.get_case_errors()
    for patient in index.patients.values():
        if patient.errors:
            continue
        scans = _group_by_scan(patient)
        chosen_sets = []
        for scan in scans:
            name = scan.unique_name if len(scans) > 1 else patient.name
            files = [file for file in scan.structure_files if file.is_unedited_prediction == as_predictions]
            try:
                selection = select_structure_files(
                    files if files and allow_predictions else scan.structure_files,
                    rename,
                    allow_predictions=allow_predictions,
                )
            except InputError as error:
                errors.append(CaseError(name, "ambiguous_structure_set", str(error)))
                continue
            if selection.reasons:
                logger.warning("%s: %s", name, " ".join(selection.reasons))
            if selection.files:
                chosen_sets.append(replace(scan, structure_files=selection.files, is_prediction=as_predictions))
        merged_sets = _merge_modalities(chosen_sets, rename)
        is_only_scan = len(scans) - len(chosen_sets) + len(merged_sets) == 1
        structure_sets |= {patient.name if is_only_scan else scan.unique_name: scan for scan in merged_sets}
    return structure_sets, errors


def _group_by_scan(patient: DicomPatient) -> list[StructureSet]:
    files_by_scan = defaultdict(list)
    for file in patient.structure_files:
        space = patient.get_space(file)
        files_by_scan[space, _get_series_uid(space, file)].append(file)
    return [StructureSet(patient, files, space) for (space, _), files in files_by_scan.items()]


def _merge_modalities(structure_sets: list[StructureSet], rename: RoiRenamer) -> list[StructureSet]:
    """Add the structures that were drawn on a PET or MR to the one contoured CT that is aligned with it."""

    def get_names(structure_set: StructureSet) -> set[str]:
        return {name for file in structure_set.structure_files for name in get_structure_names(file, rename)}

    merged_sets: list[StructureSet] = []
    for scan in sorted(structure_sets, key=lambda scan: (*MODALITIES, None).index(scan.modality)):
        hosts = [host for host in merged_sets if _are_channels_of_one_scan(host, scan)]
        if len(hosts) == 1 and get_names(hosts[0]).isdisjoint(get_names(scan)):
            files = [*hosts[0].structure_files, *scan.structure_files]
            merged_sets[merged_sets.index(hosts[0])] = replace(hosts[0], structure_files=files)
        else:
            merged_sets.append(scan)
    return merged_sets


def _are_channels_of_one_scan(first: StructureSet, second: StructureSet) -> bool:
    """Two series of one modality never are, even in one frame of reference: they may be phases of a 4DCT."""
    modalities = {first.modality, second.modality} - {None}
    may_be_one_scan = len(modalities) == 2 or None in (first.series_uid, second.series_uid)
    return may_be_one_scan and first.patient.are_aligned(first.space, second.space)


def find_counterpart(reference: StructureSet, predictions: Iterable[StructureSet]) -> StructureSet | None:
    """Return the prediction for the series of `reference`, or else the only one for another channel of that scan."""
    predictions = list(predictions)
    matches = [other for other in predictions if reference.series_uid and other.series_uid == reference.series_uid]
    matches = matches or [
        other
        for other in predictions
        if other.patient.id == reference.patient.id and _are_channels_of_one_scan(reference, other)
    ]
    if len(matches) > 1:  # a test export may hold one series under several patient IDs
        matches = [other for other in matches if other.patient.id == reference.patient.id]
    return matches[0] if len(matches) == 1 else None


def compute_common_geometry(structure_set: StructureSet, other: StructureSet | Geometry) -> Geometry:
    """Return a grid that contains both `structure_set` and `other`, a structure set or the grid of masks."""
    structure_sets = [structure_set] if isinstance(other, Geometry) else [structure_set, other]
    if structure_sets[-1].frame_of_reference_uid != structure_set.frame_of_reference_uid:
        raise InputError(
            f"{structure_set} and {other} are in different frames of reference. "
            "Compare structure sets of the same series."
        )
    grids = [other] if isinstance(other, Geometry) else []
    grids += [grid for member in structure_sets if (grid := member.get_geometry())]
    if not grids:
        raise InputError(
            f"{structure_set} has contours but no voxel grid. Put the referenced series in the same directory."
        )
    for grid in grids:
        if isinstance(grid, SeriesGrid):
            return grid
    outlines = [outline for member in structure_sets for outline in member.read_outlines()]
    indices = np.rint(grids[0].to_index(np.vstack([grids[0].center, *outlines])))
    bbox = tuple(slice(int(axis_indices.min()), int(axis_indices.max()) + 1) for axis_indices in indices.T)
    grid = grids[0].crop(merge_bboxes(grids[0].bbox, bbox))
    check_voxel_count(grid.shape, f"The grid that contains {structure_set} and its counterpart")
    return grid
