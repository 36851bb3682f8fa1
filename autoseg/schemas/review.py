"""Reference-free quality estimates of a prediction, and the provenance record of its output files."""

import platform
from collections.abc import Collection, Iterable
from pathlib import Path
from statistics import fmean
from typing import Self

from pydantic import Field, model_validator

from autoseg import __version__
from autoseg.core.dataset import Structure
from autoseg.core.errors import InputError
from autoseg.core.files import OUTPUT_MARKER
from autoseg.core.formatting import format_html_table
from autoseg.core.records import FrozenModel
from autoseg.schemas.versioning import VersionedSchema


class StructureReview(FrozenModel):
    """The quality estimate of one predicted structure.

    Attributes:
        volume_ml: The predicted volume, in milliliters.
        confidence: The network's uncalibrated confidence, in [0, 1]. None for an empty mask.
        expected_dice: The calibrated Dice estimate. None without a calibration that applies, or for a plausibly empty
            mask.
        usual_dice: The structure's mean Dice over the validation cases.
        flags: The names of the checks that failed.
    """

    volume_ml: float
    confidence: float | None = None
    expected_dice: float | None = None
    usual_dice: float | None = None
    flags: tuple[str, ...] = ()


class Review(FrozenModel):
    """The quality estimate of one case.

    Attributes:
        structures: The estimate of each structure, by name.
        flags: The names of the checks that failed for the scan.
        is_out_of_distribution: Whether the intensities or the channel order are unlike the training data. The
            calibration then does not apply, so no mask has an expected Dice.
    """

    structures: dict[str, StructureReview]
    flags: tuple[str, ...] = ()
    is_out_of_distribution: bool = False

    @property
    def expected_dice(self) -> float | None:
        """The mean over the structures that have an estimate."""
        return _compute_mean(structure.expected_dice for structure in self.structures.values())

    @property
    def flag_messages(self) -> list[str]:
        """One message per flag, which names the structure or the scan."""
        messages = [f"{name} is {flag}" for name, structure in self.structures.items() for flag in structure.flags]
        return [*messages, *(f"The scan is {flag}" for flag in self.flags)]

    @property
    def is_flagged(self) -> bool:
        return bool(self.flag_messages)

    @property
    def sort_key(self) -> tuple[bool, bool, float]:
        """Sorts out-of-distribution, then flagged cases first, and then by expected Dice or, without it, confidence.

        Nothing supports an entirely empty result, so it is the first of its group.
        """
        confidence = _compute_mean(structure.confidence for structure in self.structures.values())
        score = next(value for value in (self.expected_dice, confidence, 0.0) if value is not None)
        return not self.is_out_of_distribution, not self.is_flagged, score

    def _repr_html_(self) -> str:
        columns = ("structure", "volume_ml", "expected_dice", "usual_dice", "confidence", "flags")
        rows = [
            (name, *(getattr(structure, column) for column in columns[1:-1]), "; ".join(structure.flags))
            for name, structure in self.structures.items()
        ]
        return format_html_table(columns, rows, " ".join(f"The scan is {flag}." for flag in self.flags))


class ModelIdentity(FrozenModel):
    """What traces a result to its model. It contains no path.

    Attributes:
        name: The name of the task that trained the model or, if that is unknown, of the model's file.
        version: The task's version, or None if it is unknown.
        hash: A hash of the weights and the post-processing, which is equal for a task and its export.
    """

    name: str
    version: int | None = None
    hash: str

    def __str__(self) -> str:
        version_text = "" if self.version is None else f" v{self.version}"
        return f"{self.name}{version_text} ({self.hash[:12]})"


class ProvenanceRecord(VersionedSchema):
    """The model and the inputs from which the output files of one case were made."""

    FORMAT = "autoseg-receipt"

    model_hash: str
    models: tuple[ModelIdentity, ...] = ()  # empty if release 0.1.0 wrote the record
    structures: tuple[Structure, ...]
    roi_names: dict[str, str] = Field(default_factory=dict)  # the local names in DICOM and .seg.nrrd, by structure
    input_hash: str
    series_uid: str | None = None  # the SeriesInstanceUID of a DICOM case's reference channel
    location_hash: str | None = None  # of the absolute path of a file case's reference channel
    inputs: dict[str, str] = Field(default_factory=dict)  # digests, by path relative to the input directory
    software: dict[str, str] = Field(default_factory=dict)
    review: Review | None = None
    # By output type, such as "nifti": digests by path relative to the output directory. None until it is written.
    outputs: dict[str, dict[str, str | None]]

    @property
    def files(self) -> dict[str, str | None]:
        return {name: digest for digests in self.outputs.values() for name, digest in digests.items()}

    def is_same_scan(self, other: ProvenanceRecord) -> bool:
        """Whether `other` has the same inputs, or a later state of the same DICOM series or of the same file."""
        if self.input_hash == other.input_hash:
            return True
        if self.series_uid or self.location_hash:
            return (self.series_uid, self.location_hash) == (other.series_uid, other.location_hash)
        # Release 0.1.0 stored neither. The first input belongs to the reference channel.
        return next(iter(other.inputs.values()), None) in self.inputs.values()

    def get_complete_output_types(self, output_directory: Path) -> Collection[str]:
        """Return the output types whose files were all written and still exist."""
        return [
            output_type
            for output_type, digests in self.outputs.items()
            if all(digest and (output_directory / name).exists() for name, digest in digests.items())
        ]

    @model_validator(mode="after")
    def _check_output_paths(self) -> Self:
        for name in self.files:
            if Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"outputs must be inside the output directory, got {name}")
        return self


def read_provenance_records(output_directory: Path) -> dict[Path, ProvenanceRecord]:
    records = {}
    for path in sorted((output_directory / OUTPUT_MARKER).glob("[!.]*.json")):
        try:
            records[path] = ProvenanceRecord.load(path)
        except InputError as error:
            if not isinstance(error.__cause__, FileNotFoundError):  # another shard may have just removed it
                raise
    return records


def get_software_versions(device: object) -> dict[str, str]:
    import numpy as np
    import torch

    versions = {"autoseg": __version__, "numpy": np.__version__, "torch": str(torch.__version__)}
    return {**versions, "python": platform.python_version(), "device": str(device)}


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return round(fmean(defined_values), 4) if defined_values else None
