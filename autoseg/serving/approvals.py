"""Scores a returned, approved structure set against the result that was sent, and keeps it for `autoseg import`."""

import logging
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.errors import InputError, raise_input_errors
from autoseg.core.names import standardize_name
from autoseg.core.segmentation import Segmentation
from autoseg.evaluation.metrics import compute_case_metrics
from autoseg.io.dicom.files import read_dicom_header, translate_read_errors
from autoseg.io.dicom.grid import SeriesGrid
from autoseg.io.dicom.index import index_dicom_directory
from autoseg.io.dicom.rtstruct import RtStructFile
from autoseg.io.dicom.structure_file import StructureFile
from autoseg.serving.database import Database, NodeDirectory
from autoseg.serving.jobs import Job, JobQueue
from autoseg.serving.redaction import Redactor
from autoseg.serving.spool import Spool, link_files
from autoseg.workspace.paths import remove_directory

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ApprovalScorer:
    directory: NodeDirectory
    database: Database
    spool: Spool
    jobs: JobQueue

    def score_series(self, series: sqlite3.Row) -> None:
        """Score each structure set of the row `series`. A repeat after a kill gives the same scores."""
        for path in self.spool.get_instance_paths(series["key"]):
            redactor = Redactor()
            try:
                with redactor.redact_logs():
                    self._score_file(path, series["patient_id"], redactor)
            except Exception as error:  # one structure set must not stop the node
                cause = redactor.redact_text(str(error))
                self.jobs.add_notice(f"The structure set of series {series['uid']} was not scored: {cause}")
            finally:
                self.spool.remove_snapshot()

    def _score_file(self, path: Path, patient_id: str, redactor: Redactor) -> None:
        with translate_read_errors(path):
            header, _ = read_dicom_header(path)
            redactor.add_header(header)
            approved_file = RtStructFile.from_header(path, header)
        if not approved_file.is_approved:
            raise InputError("its ApprovalStatus is not APPROVED.")
        # The last result that each route sent for the series.
        job_by_route = {
            job.route: job
            for series_uid in approved_file.referenced_series_uids
            for job in self.jobs.find_jobs(
                "was_sent AND series_key IN (SELECT key FROM series WHERE uid = ? AND patient_id = ?) ORDER BY id",
                *(series_uid, patient_id),
            )
        }
        if not job_by_route:
            raise InputError("no result was sent for the series that it references, or retention_days has passed.")
        for job in job_by_route.values():
            self._score_job(job, approved_file)

    def _score_job(self, job: Job, approved_file: StructureFile) -> None:
        with self.database.lock:
            snapshots = self.spool.read_snapshots(job.series_key)
        root = self.spool.link_snapshots(snapshots)
        link_files([self.directory.get_result_path(job.series_key, job.id)], root)
        index = index_dicom_directory(root)
        raise_input_errors(index.all_errors)
        (patient,) = index.patients.values()
        (series,), (sent_file,) = patient.series, patient.structure_files
        if approved_file.frame_of_reference_uid != series.frame_of_reference_uid:
            raise InputError("its frame of reference is not that of the series that it references.")
        names = list(sent_file.roi_names.values())
        sent, approved = (_read_segmentation(file, names, series.grid) for file in (sent_file, approved_file))
        if not approved.masks:
            raise InputError(f"none of its ROI names is among those that job {job.id} sent.")
        rows = compute_case_metrics(str(job.id), sent, approved)
        # A later approval replaces the scores of the structures that it contains.
        with self.database.begin_transaction() as connection:
            connection.executemany(
                """INSERT INTO scores VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET dice = excluded.dice,
                added_path_mm = excluded.added_path_mm, timestamp = excluded.timestamp
                WHERE excluded.timestamp >= timestamp""",
                [(job.id, row.structure, row.dice, row.added_path_mm, approved_file.timestamp) for row in rows],
            )
        self._keep_case(job, approved_file.path)
        logger.info("%s: scored %d of %d structures against the approved set.", job, len(rows), len(names))

    def _keep_case(self, job: Job, structure_set_path: Path) -> None:
        """Link the images and every approved set, among which `import` chooses. Each series directory is atomic."""
        case_directory = self.directory.approved_directory / job.series_key
        with self.database.lock:
            snapshots = self.spool.read_snapshots(job.scope_key)
        for source in self.spool.link_snapshots(snapshots).iterdir():
            target = self.directory.approved_directory / source.name
            target.parent.mkdir(exist_ok=True)
            remove_directory(target / "images")
            target.mkdir(exist_ok=True)
            source.rename(target / "images")
        if not (case_directory / structure_set_path.name).exists():
            link_files([structure_set_path], case_directory)


def _read_segmentation(file: StructureFile, names: Sequence[str], grid: SeriesGrid) -> Segmentation:
    """Read the ROIs called `names`. A name that only standardizes to one of them is used if it is unambiguous."""
    numbers = {}
    for name in names:
        matches = [number for number, roi_name in file.roi_names.items() if roi_name == name] or [
            number
            for number, roi_name in file.roi_names.items()
            if standardize_name(roi_name) == standardize_name(name)
        ]
        if len(matches) == 1:
            numbers[name] = matches[0]
    masks = file.read_masks(set(numbers.values()), grid, grid)
    return Segmentation(grid, {name: masks[number] for name, number in numbers.items() if number in masks})
