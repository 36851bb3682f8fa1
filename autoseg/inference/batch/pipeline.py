"""The three concurrent stages of batch prediction: read the next case, segment this one, write the previous one."""

import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from autoseg.core.dataset import Case
from autoseg.core.errors import AutosegError, CaseError, InputError
from autoseg.core.files import compute_content_hash
from autoseg.core.geometry import Volume
from autoseg.core.parallel import track_progress
from autoseg.inference.batch.output_directory import OutputDirectory, compute_location_hash
from autoseg.inference.discovery import InputCase, get_channel_sources, get_input_paths, read_case_volumes
from autoseg.inference.model_set import ModelSet
from autoseg.inference.result import Result
from autoseg.io.images import compute_image_digest
from autoseg.schemas.review import ProvenanceRecord, Review, get_software_versions

if TYPE_CHECKING:
    from autoseg.inference.predictor import Predictor

logger = logging.getLogger(__name__)

# A smaller case is read before torch is imported, so that an invalid one fails at once.
_MIN_OVERLAPPED_BYTES = 2**23


def run_pipelined[Item](
    items: Sequence[Item],
    read_item: Callable[[Item], None],
    process_item: Callable[[Item], None],
    write_item: Callable[[Item], None],
    label: str,
    prepare: Callable[[], object] | None = None,
) -> None:
    """Pass each item through the three stages in order, with at most one item per stage.

    `process_item` runs in the calling thread, and so does `prepare` while the first item is read. After an exception or
    Ctrl-C, running stages finish before it propagates.
    """
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        pending_reads = deque(reader.submit(read_item, item) for item in items[:1])
        if prepare:
            prepare()
        pending_writes: deque[Future[None]] = deque()
        for next_index, item in enumerate(track_progress(items, label, unit="case"), start=1):
            pending_reads.pop().result()
            if next_index < len(items):
                pending_reads.append(reader.submit(read_item, items[next_index]))
            process_item(item)
            if pending_writes:
                pending_writes.pop().result()
            pending_writes.append(writer.submit(write_item, item))
        if pending_writes:
            pending_writes.pop().result()


def is_large_case(case: InputCase) -> bool:
    """Decompression releases the GIL, so it can overlap the import of torch. Parsing DICOM cannot."""
    if not isinstance(case, Case):
        return False
    return sum(path.stat().st_size for path in get_input_paths(case) if path.is_file()) > _MIN_OVERLAPPED_BYTES


def log_review_flags(case_name: str, review: Review) -> None:
    if review.is_flagged:
        logger.warning("Check %s. %s.", case_name, ". ".join(review.flag_messages))


@dataclass
class PredictionItem:
    """The state of one case in the pipeline."""

    case: InputCase
    record: ProvenanceRecord | None = None  # without the review and the outputs
    missing_output_types: Sequence[str] = ()
    failure: CaseError | None = None
    # These pass from one stage to the next, and are released as early as possible.
    volumes: dict[str, Volume] = field(default_factory=dict)
    result: Result[Volume] | None = None
    disagreement: Volume | None = None

    @contextmanager
    def capture_failure(self) -> Iterator[None]:
        """Store an error as a new CaseError, because the original's traceback would keep the voxels alive."""
        try:
            yield
        except (AutosegError, MemoryError) as error:
            code = error.code if isinstance(error, InputError) else "prediction_failed"
            message = error.message if isinstance(error, CaseError) else str(error)
            self.failure = CaseError(self.case.name, code, message)
            self.release_arrays()

    def release_arrays(self) -> None:
        self.volumes, self.result, self.disagreement = {}, None, None


@dataclass(frozen=True)
class BatchPipeline:
    model_set: ModelSet
    load_predictor: Callable[[], Predictor]  # cached; it imports torch, so it is called only for a case with work
    output_directory: OutputDirectory
    file_case_names: Collection[str]  # of all shards; a DICOM case must not take one
    output_types: Sequence[str]
    force: bool

    def run_items(self, items: Sequence[PredictionItem]) -> None:
        is_overlapped = (
            items and is_large_case(case := items[0].case) and not self.output_directory.has_record(case.name)
        )
        prepare = self.load_predictor if is_overlapped else None
        run_pipelined(items, self._read_item, self._segment_item, self._write_item, "Predicting", prepare)

    def _read_item(self, item: PredictionItem) -> None:
        directory = self.output_directory
        with item.capture_failure():
            try:
                item.record = record = self._create_record(item.case)
            except AutosegError:
                directory.remove_outputs_of_changed_files(item.case.name)
                raise
            if not isinstance(item.case, Case):
                item.case = item.case.resolve_name(
                    lambda name: name not in self.file_case_names and directory.is_result_of(name, record)
                )
            current_types = directory.remove_stale_outputs(item.case.name, record)
            item.missing_output_types = [name for name in self.output_types if name not in current_types]
            if item.missing_output_types:
                item.volumes = read_case_volumes(item.case)

    def _segment_item(self, item: PredictionItem) -> None:
        if not item.volumes:
            return
        predictor = self.load_predictor()  # its errors concern every case
        with item.capture_failure():
            result = predictor.predict_case(item.case, item.volumes, force=self.force)
            if "disagreement" in item.missing_output_types:
                item.disagreement = predictor.compute_disagreement(result)
            item.result = result if "previews" in item.missing_output_types else replace(result, volumes={})
            item.volumes = {}

    def _write_item(self, item: PredictionItem) -> None:
        case_name, result = item.case.name, item.result
        if result is not None and item.record is not None:
            with item.capture_failure():
                software = get_software_versions(self.load_predictor().device)
                record = item.record.replace(software=software, review=result.review)
                for output_type in item.missing_output_types:
                    if output_type == "disagreement" and item.disagreement is not None:
                        writers = result.create_disagreement_writers(case_name, item.disagreement)
                    else:
                        writers = result.create_writers(output_type, case_name)
                    self.output_directory.write_output(case_name, record, output_type, writers)
                log_review_flags(case_name, result.review)
        item.release_arrays()

    def _create_record(self, case: InputCase) -> ProvenanceRecord:
        paths = get_input_paths(case)
        reference_paths = () if isinstance(case, Case) else case.reference.files
        digests = {path: compute_image_digest(path) for path in dict.fromkeys([*reference_paths, *paths])}
        return ProvenanceRecord(
            model_hash=self.model_set.content_hash,
            models=self.model_set.identities,
            structures=self.model_set.structures,
            roi_names=self.model_set.roi_styles.names,
            input_hash=compute_content_hash(list(get_channel_sources(case)), [digests[path] for path in paths]),
            series_uid=None if isinstance(case, Case) else case.reference.uid,
            location_hash=compute_location_hash(case.reference_path) if isinstance(case, Case) else None,
            inputs={
                Path(os.path.relpath(path, self.output_directory.input_root)).as_posix(): digest
                for path, digest in digests.items()
            },
            outputs={},
        )
