"""`review.csv` and `manifest.json`. Both are regenerated from the provenance records, so they cover every shard."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from autoseg.core.errors import CaseError, InputError
from autoseg.core.files import OUTPUT_MARKER, PARTIAL_PREFIX, compute_file_digest, read_json, write_json
from autoseg.core.formatting import write_csv
from autoseg.inference.batch.output_directory import Shard
from autoseg.inference.result import OUTPUT_FORMATS
from autoseg.schemas.review import ProvenanceRecord, Review, read_provenance_records

REVIEW_FILE = "review.csv"
MANIFEST_FILE = "manifest.json"
_METRIC_COLUMNS = ("volume_ml", "expected_dice", "usual_dice", "confidence")
_COLUMNS = ("rank", "case", "case_expected_dice", "structure", *_METRIC_COLUMNS, "flags")


class ReviewFiles:
    """Call its methods only under `lock_output_directory`.

    `model_entry` is the manifest's `model` object, and `case_names` are the cases of all shards.
    """

    def __init__(
        self, output_directory: Path, model_entry: Mapping[str, Any], shard: Shard, case_names: Collection[str]
    ) -> None:
        self._directory, self._model_entry, self._shard = output_directory, model_entry, shard
        self._case_names = case_names
        self._state_directory = output_directory / OUTPUT_MARKER / "review"
        self._digests_path = self._state_directory / "digests.json"  # of the file versions that autoseg wrote

    def check_unedited(self) -> None:
        """Users add comments to these files, which regenerating them would lose."""
        for path in (self._directory / REVIEW_FILE, self._directory / MANIFEST_FILE):
            if path.exists() and compute_file_digest(path) not in self._read_digests():
                raise InputError(
                    f"{path} has been edited, or autoseg did not write it. Rename it, and run the command again."
                )

    def update_files(self, shard_failures: Sequence[CaseError]) -> dict[str, Review]:
        """Replace this shard's previous failures, regenerate both files, and return the reviews by case name."""
        self.check_unedited()
        records = {
            unquote(path.stem): record
            for path, record in read_provenance_records(self._directory).items()
            if set(OUTPUT_FORMATS).intersection(record.get_complete_output_types(self._directory))
        }
        # A directory without any prediction may belong to the user, so it is left unchanged.
        self._write_failures(shard_failures if records or self._shard.count > 1 else ())
        failures = self._read_failures()
        reviews = {case_name: record.review for case_name, record in records.items() if record.review}
        partial_paths = {name: self._directory / f"{PARTIAL_PREFIX}{name}" for name in (REVIEW_FILE, MANIFEST_FILE)}
        try:
            if records:
                write_csv(partial_paths[REVIEW_FILE], _COLUMNS, _generate_rows(reviews, failures))
                write_json(partial_paths[MANIFEST_FILE], _build_manifest(self._model_entry, records, failures))
            self._replace_files(partial_paths)
        finally:
            for path in partial_paths.values():
                path.unlink(missing_ok=True)
        return reviews

    def _replace_files(self, partial_paths: Mapping[str, Path]) -> None:
        """Store the new digests first, so that both versions count as unedited if the process is killed."""
        new_digests = {name: compute_file_digest(path) for name, path in partial_paths.items() if path.exists()}
        self._write_digests({*self._read_digests(), *new_digests.values()})
        for name, partial_path in partial_paths.items():
            path = self._directory / name
            previous_digest = compute_file_digest(path) if path.exists() else None
            if name in new_digests and previous_digest != new_digests[name]:
                partial_path.replace(path)
            elif name not in new_digests and previous_digest in self._read_digests():
                path.unlink()
        self._write_digests(set(new_digests.values()))

    def _read_digests(self) -> set[str]:
        return set(read_json(self._digests_path)) if self._digests_path.exists() else set()

    def _write_digests(self, digests: set[str]) -> None:
        if digests != self._read_digests():
            write_json(self._digests_path, sorted(digests))

    def _write_failures(self, failures: Sequence[CaseError]) -> None:
        """Also delete the failure files of runs with another model or shard count."""
        prefix = f"failures-{self._shard.get_group_prefix(self._model_entry['key'])}"
        shard_path = self._state_directory / f"{prefix}{self._shard.index}.json"
        for path in self._state_directory.glob("failures-*.json"):
            if path == shard_path or not path.name.startswith(prefix):
                path.unlink()
        if failures:
            entries = [{"case": error.case, "code": error.code, "message": error.message} for error in failures]
            write_json(shard_path, entries)

    def _read_failures(self) -> list[CaseError]:
        failures = [
            _parse_version_1_failure(entry, self._case_names)
            if isinstance(entry, str)
            else CaseError(entry["case"], entry["code"], entry["message"])
            for path in self._state_directory.glob("failures-*.json")
            for entry in read_json(path)
        ]
        return sorted(failures, key=str)


def rank_cases(reviews: Mapping[str, Review]) -> list[str]:
    """Sort the case names by review priority, highest first."""
    return sorted(reviews, key=lambda case_name: (reviews[case_name].sort_key, case_name))


def _parse_version_1_failure(text: str, case_names: Collection[str]) -> CaseError:
    """Version 1 stored "case: message". A name may contain the separator, so the longest known name takes priority."""
    matching_names = (name for name in case_names if text.startswith(f"{name}: "))
    case_name = max(matching_names, key=len, default=text.partition(": ")[0])
    return CaseError(case_name, "unknown", text[len(case_name) + len(": ") :])


def _generate_rows(reviews: Mapping[str, Review], failures: Sequence[CaseError]) -> Iterator[Sequence[object]]:
    for rank, failure in enumerate(failures, start=1):
        yield rank, failure.case, None, None, *[None] * len(_METRIC_COLUMNS), f"failed: {failure.message}"
    # A result that remains under the name of a failed case is of another scan, or was edited.
    for rank, case_name in enumerate(rank_cases(reviews), start=len(failures) + 1):
        review = reviews[case_name]
        for structure_name, structure in review.structures.items():
            metrics = structure.volume_ml, structure.expected_dice, structure.usual_dice, structure.confidence
            flags = "; ".join((*structure.flags, *review.flags))
            yield rank, case_name, review.expected_dice, structure_name, *metrics, flags


def _build_manifest(
    model_entry: Mapping[str, Any], records: Mapping[str, ProvenanceRecord], failures: Sequence[CaseError]
) -> dict[str, Any]:
    return {
        "format": "autoseg-manifest",
        "version": 1,
        "model": model_entry,
        "cases": {
            case_name: {"inputs": record.inputs, "outputs": record.files, "software": record.software}
            for case_name, record in records.items()
        },
        "failures": [str(failure) for failure in failures],
    }
