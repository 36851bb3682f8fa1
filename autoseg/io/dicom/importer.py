"""Conversion of a directory tree of DICOM series and structure files to cases of a pseudonymized dataset."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autoseg.core.dataset import Channel
from autoseg.core.errors import InputError, format_name_list, raise_input_errors
from autoseg.core.files import remove_partial_files
from autoseg.core.formatting import format_count
from autoseg.io.dicom.aliases import Aliases, get_alias_targets, update_alias_file
from autoseg.io.dicom.annotations import StructureSet
from autoseg.io.dicom.cases import DicomCase, build_case, log_unused_series
from autoseg.io.dicom.dataset_writer import DatasetWriter
from autoseg.io.dicom.import_result import ImportResult, ImportRow
from autoseg.io.dicom.import_state import IMPORT_LOCK_FILE
from autoseg.io.dicom.index import DicomIndex, index_dicom_directory
from autoseg.io.dicom.matching import find_candidate_series, find_reference_series, propose_channels
from autoseg.io.dicom.patient import DicomPatient
from autoseg.io.dicom.pseudonyms import PseudonymMap, StructureFileRecord
from autoseg.io.dicom.selection import get_structure_names, is_later, select_structure_files
from autoseg.io.dicom.series import DicomSeries
from autoseg.io.dicom.structure_file import StructureFile
from autoseg.workspace.paths import acquire_lock

logger = logging.getLogger(__name__)


def import_dicom_directory(
    dicom_directory: Path,
    dataset_directory: Path,
    requested_channels: Sequence[str] | None,
    alias_path: Path,
    key_path: Path,
    overwrite: bool = False,
) -> ImportResult:
    """Add the contoured series in `dicom_directory` to `dataset_directory`. See `autoseg.import_dicom`."""
    index = index_dicom_directory(dicom_directory)
    patients = list(index.patients.values())
    export_channels = _resolve_export_channels(dicom_directory, index, requested_channels)
    dataset_directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(dataset_directory / IMPORT_LOCK_FILE, f"Another import is writing {dataset_directory}."):
        remove_partial_files(dataset_directory)
        writer = DatasetWriter(dataset_directory, overwrite)
        pseudonyms = PseudonymMap.load(key_path) if key_path.exists() else PseudonymMap()
        if unknown_cases := sorted(writer.voxel_counts.keys() - pseudonyms.patient_by_case.keys()):
            raise InputError(
                f"The key file {key_path} does not list {format_name_list(unknown_cases)}, so the case names in "
                f"{dataset_directory} cannot be preserved. Restore its key file, or import into a new directory."
            )
        existing_channels = writer.channel_names if writer.voxel_counts else []
        channel_names = _extend_channels(existing_channels, export_channels, bool(requested_channels), patients)
        aliases = update_alias_file(alias_path, patients)
        writer.start_import(channel_names)
        channels = [Channel(name=name, optional=True) for name in requested_channels or channel_names]
        rows = _CaseImporter(writer, channels, aliases, pseudonyms).import_patients(patients, key_path)
        structures = writer.finalize_dataset(pseudonyms.patient_by_case)
    if unmapped_structures := sorted(set(structures).difference(get_alias_targets(aliases))):
        logger.warning(
            "No alias maps to %s any more. To apply %s to the cases that have it, import their export again.",
            format_name_list(unmapped_structures),
            alias_path,
        )
    return ImportResult(
        dataset=dataset_directory,
        aliases=alias_path,
        key=key_path,
        channels=tuple(channel_names),
        structures=tuple(structures),
        rows=tuple(_mark_if_unlabeled(row, structures) for row in rows),
        failures=(
            *map(str, index.unattributed_errors),
            *(f"{row.patient_id}: {row.failure}" for row in rows if row.failure),
        ),
    )


def _resolve_export_channels(
    dicom_directory: Path, index: DicomIndex, requested_channels: Sequence[str] | None
) -> list[str]:
    """Raise `InputError` if no case could result."""
    patients = index.patients.values()
    proposed_channels = propose_channels(patients)
    names = list(requested_channels or proposed_channels)
    structure_paths = [str(file.path) for patient in patients for file in patient.structure_files]
    if not names or not structure_paths:
        found = f" It has {format_name_list(structure_paths)}." if structure_paths else ""
        message = (
            f"{dicom_directory} has no RTSTRUCT or SEG with its CT, PET or MR series.{found} "
            "Export both, or specify the channels."
        )
        raise_input_errors([message, *index.all_errors])
    for name in names:
        if not any(find_candidate_series(name, patient.series) for patient in patients):
            raise InputError(
                f'No series in {dicom_directory} matches channel "{name}". '
                f"Available channels: {', '.join(proposed_channels)}."
            )
    return names


def _extend_channels(
    existing_names: Sequence[str], names: Sequence[str], is_requested: bool, patients: Sequence[DicomPatient]
) -> list[str]:
    """Return the dataset's channels, whose indices never change, followed by the new ones."""
    if is_requested and existing_names and names[0] != existing_names[0]:
        raise InputError(
            f'The first channel is "{names[0]}", but the labels of the dataset are on the grid of '
            f'"{existing_names[0]}". List that channel first, or import into a new directory.'
        )

    def is_existing_channel(name: str) -> bool:
        """A proposed name depends on the export: MR_T1 in one is MR in another that has a single sequence."""
        return any(
            set(find_candidate_series(name, patient.series)) & set(find_candidate_series(existing_name, patient.series))
            for patient in patients
            for existing_name in existing_names
        )

    new_names = [name for name in names if name not in existing_names]
    return [*existing_names, *(name for name in new_names if is_requested or not is_existing_channel(name))]


@dataclass
class _PatientPlan:
    patient: DicomPatient
    scans: list[tuple[DicomCase, list[StructureFile]]] = field(default_factory=list)  # with their chosen files
    failures: list[str] = field(default_factory=list)


class _CaseImporter:
    def __init__(
        self, writer: DatasetWriter, channels: Sequence[Channel], aliases: Aliases, pseudonyms: PseudonymMap
    ) -> None:
        self.writer, self.channels, self.aliases, self.pseudonyms = writer, channels, aliases, pseudonyms
        self._alias_targets = set(get_alias_targets(aliases))
        self._case_by_series = pseudonyms.case_by_series

    def import_patients(self, patients: Sequence[DicomPatient], key_path: Path) -> list[ImportRow]:
        """Write one case per contoured scan. Return a row for each case and failure, and for each other patient."""
        plans = [self._plan_patient(patient) for patient in patients]
        self.pseudonyms.assign_pseudonyms(
            (plan.patient.id, case.reference.uid) for plan in plans for case, _ in plan.scans
        )
        # The key file is saved before the first case is written, and not once per case, which would be quadratic.
        if self.pseudonyms.case_by_series != self._case_by_series or not key_path.exists():
            self.pseudonyms.save(key_path)
        self._case_by_series = self.pseudonyms.case_by_series
        try:
            return [row for plan in plans for row in self._import_patient(plan)]
        finally:
            if not self.writer.is_unchanged_version_1:
                self.pseudonyms.save(key_path)

    def _plan_patient(self, patient: DicomPatient) -> _PatientPlan:
        plan = _PatientPlan(patient)
        if patient.errors:
            plan.failures.append("\n".join(map(str, patient.errors)))
            return plan
        files_by_reference: dict[DicomSeries, list[StructureFile]] = defaultdict(list)
        for file in patient.structure_files:
            try:
                files_by_reference[find_reference_series(patient, file, self.channels[0].name)].append(file)
            except InputError as error:
                if self._select_files(patient, [file]):
                    plan.failures.append(str(error))
        for reference, files in files_by_reference.items():
            try:
                chosen_files = self._select_files(patient, files, reference.uid)
                # A case of a previous import loses the masks of a file that has been rejected or excluded since.
                if chosen_files or self._case_by_series.get((patient.id, reference.uid)) in self.writer.voxel_counts:
                    plan.scans.append((build_case(patient, self.channels, reference), chosen_files))
            except InputError as error:
                plan.failures.append(str(error))
        if plan.scans and not plan.failures:
            log_unused_series(patient, {series for case, _ in plan.scans for series in case.series.values()})
        return plan

    def _select_files(
        self, patient: DicomPatient, files: Sequence[StructureFile], series_uid: str | None = None
    ) -> list[StructureFile]:
        selection = select_structure_files(files, self.aliases.get, series_uid=series_uid)
        if selection.reasons:
            logger.warning("%s: %s", patient.id, " ".join(selection.reasons))
        return selection.files

    def _import_patient(self, plan: _PatientPlan) -> Iterator[ImportRow]:
        patient = plan.patient
        candidate_descriptions = {
            channel.name: ", ".join(map(_describe_series, candidates))
            for channel in self.channels
            if (candidates := find_candidate_series(channel.name, patient.series))
        }
        skipped_row = ImportRow(patient_id=patient.id, series=candidate_descriptions, note="failed")
        if not plan.scans and not plan.failures:
            yield skipped_row.replace(note="no chosen structure" if patient.structure_files else "no structure set")
        for failure in plan.failures:
            yield skipped_row.replace(failure=failure)
        for case, files in plan.scans:
            named_case = replace(case, name=self._case_by_series[patient.id, case.reference.uid])
            try:
                yield self._import_case(patient, named_case, files)
            except InputError as error:
                yield skipped_row.replace(failure=str(error))

    def _import_case(self, patient: DicomPatient, case: DicomCase, files: list[StructureFile]) -> ImportRow:
        files, kept_records = self._compare_with_previous_imports(patient, case.name, files)
        kept_structures = {name for record in kept_records for name in record.structures}
        structure_set = StructureSet(patient, files, case.reference)
        voxel_counts = self.writer.write_case(case, structure_set, self.aliases, kept_structures)
        self.pseudonyms.structure_files[case.name] = kept_records + [
            StructureFileRecord(
                uid=file.uid,
                is_approved=file.is_approved,
                timestamp=file.timestamp,
                structures=tuple(sorted(get_structure_names(file, self.aliases.get))),
            )
            for file in files
        ]
        logger.info("%s: %d series and %s", case.name, len(case.series), format_count(len(voxel_counts), "structure"))
        descriptions = {channel: _describe_series(series) for channel, series in case.series.items()}
        return ImportRow(patient_id=patient.id, case=case.name, series=descriptions, voxels=voxel_counts)

    def _compare_with_previous_imports(
        self, patient: DicomPatient, case_name: str, files: list[StructureFile]
    ) -> tuple[list[StructureFile], list[StructureFileRecord]]:
        """Return the files to import, and the previously imported files outside this export whose masks remain."""
        if self.writer.overwrite or case_name not in self.writer.voxel_counts:
            return files, []
        unknown_source = StructureFileRecord(structures=tuple(self.writer.voxel_counts[case_name]))
        export_uids = {file.uid for file in patient.structure_files}
        kept_records = []
        for record in self.pseudonyms.structure_files.get(case_name, [unknown_source]):
            names = self._alias_targets.intersection(record.structures)
            if record.uid in export_uids or not names:
                continue
            rivals = [file for file in files if names & get_structure_names(file, self.aliases.get)]
            if all(_takes_precedence(record, file) for file in rivals):
                kept_records.append(record.replace(structures=tuple(sorted(names))))
                files = [file for file in files if file not in rivals]
                for file in rivals:
                    logger.warning(
                        "%s: Skipped %s: %s has an approved or later structure set. --overwrite replaces it.",
                        *(patient.id, file, case_name),
                    )
            elif record.uid:
                logger.warning("%s: %s replaces the previous structure set of %s.", patient.id, rivals[0], case_name)
        return files, kept_records


def _takes_precedence(record: StructureFileRecord, file: StructureFile) -> bool:
    if record.is_approved != file.is_approved:
        return record.is_approved
    return is_later(record.timestamp, file.timestamp)


def _describe_series(series: DicomSeries) -> str:
    return f"{series.description or f'series {series.series_number}'} ({series.slice_count})"


def _mark_if_unlabeled(row: ImportRow, structures: Collection[str]) -> ImportRow:
    if row.case and row.voxels.keys().isdisjoint(structures):
        return row.replace(case=None, note="only empty ROIs")
    return row
