"""The dataset fingerprint: per-case geometry, intensity and structure statistics.

Triples are ordered superior-inferior, anterior-posterior, left-right. Lengths are in millimeters.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from autoseg.core.dataset import Case, Channel, Dataset, ImageSource, LabelSource, Structure
from autoseg.core.errors import attribute_errors_to_case
from autoseg.core.files import compute_content_hash
from autoseg.core.geometry import Geometry, Volume, is_bbox_empty
from autoseg.core.parallel import map_cases
from autoseg.core.records import FrozenModel
from autoseg.core.segmentation import (
    Crop,
    Segmentation,
    compute_centroid_index,
    count_overlapping_voxels,
    label_components,
)
from autoseg.inference.quality.input_checks import ImageSummary
from autoseg.io.images import compute_image_digest, get_decoding_revision
from autoseg.preprocessing.normalization import (
    compute_percentiles,
    compute_signal_percentiles,
    estimate_tissue_threshold,
    subsample_volume,
)
from autoseg.preprocessing.preprocessor import load_images, load_labels
from autoseg.preprocessing.resampling.segmentations import merge_segmentations
from autoseg.schemas.postprocessing import Triple
from autoseg.schemas.versioning import VersionedSchema

_SAMPLES_PER_STRUCTURE = 300


class ChannelFingerprint(FrozenModel):
    shape: tuple[int, int, int] = Field(description="Image size in voxels.")
    spacing: Triple = Field(description="Voxel size in mm.")
    digest: str = Field(description="Hash of the voxel values, independent of file name, format and axis order.")
    signal_percentiles: tuple[float, ...] = Field(description="Intensity percentiles 0 to 100, excluding padding.")
    foreground_percentiles: tuple[float, ...] = Field(
        description="Intensity percentiles 0 to 100 inside the structures, which are weighted equally."
    )

    def to_summary(self) -> ImageSummary:
        foreground_median = self.foreground_percentiles[50] if self.foreground_percentiles else None
        return ImageSummary(self.shape, self.spacing, np.array(self.signal_percentiles), foreground_median)


class ComponentFingerprint(FrozenModel):
    """The 26-connected components of a structure in one case."""

    count: int = Field(description="Number of components.")
    smallest_ml: float = Field(description="Volume of the smallest in ml.")
    median_ml: float = Field(description="Median volume in ml.")
    largest_ml: float = Field(description="Volume of the largest in ml.")


class StructureFingerprint(FrozenModel):
    volume_ml: float = Field(description="Volume in ml.")
    extent_mm: Triple = Field(description="Size of the bounding box.")
    mean_thickness_mm: Triple = Field(description="Mean run length of the mask along each axis.")
    offset_mm: Triple = Field(description="Position of the centroid relative to the body's centroid.")
    components: ComponentFingerprint | None = Field(default=None, description="Null if release 0.1.0 measured it.")
    touched_edges: tuple[str, ...] | None = Field(
        default=None, description="Faces of the reference image that it reaches. Null if release 0.1.0 measured it."
    )


class CaseFingerprint(FrozenModel):
    content_hash: str = Field(description="Hash of the case's file contents and label definitions.")
    channels: dict[str, ChannelFingerprint] = Field(description="By channel name; the reference channel is first.")
    structures: dict[str, StructureFingerprint | None] = Field(
        description="By structure name. Null is an annotated negative; unannotated structures are omitted."
    )
    overlaps: tuple[tuple[str, str, float], ...] = Field(
        default=(), description="Pairs of structure names with their intersection volume in ml."
    )
    foreground_ml: float = Field(description="Volume of the union of all structures in ml.")
    body_std_mm: Triple | None = Field(
        default=None, description="Standard deviation of the body's voxel positions. Null if release 0.1.0 measured it."
    )

    @property
    def reference(self) -> ChannelFingerprint:
        return next(iter(self.channels.values()))

    @property
    def volume_ml(self) -> float:
        return float(np.prod(self.reference.shape) * np.prod(self.reference.spacing)) / 1000


class Fingerprint(VersionedSchema):
    FORMAT = "autoseg-fingerprint"

    channels: tuple[Channel, ...] = Field(description="Input channels; the reference channel is first.")
    structures: tuple[Structure, ...] = Field(description="Structures to segment.")
    cases: dict[str, CaseFingerprint] = Field(description="By case name.")

    @cached_property
    def spacings(self) -> np.ndarray:
        return np.array([case.reference.spacing for case in self.cases.values()])

    @cached_property
    def shapes(self) -> np.ndarray:
        return np.array([case.reference.shape for case in self.cases.values()])

    @property
    def is_2d(self) -> bool:
        return bool((self.shapes[:, 0] == 1).all())

    def get_channel_fingerprints(self, name: str) -> dict[str, ChannelFingerprint]:
        """Return one entry per case that has the channel, by case name."""
        return {case_name: case.channels[name] for case_name, case in self.cases.items() if name in case.channels}

    def get_structure_fingerprints(self, name: str) -> list[StructureFingerprint]:
        """Return one entry per case that contains the structure."""
        return [structure for case in self.cases.values() if (structure := case.structures.get(name))]

    def count_negative_cases(self, name: str) -> int:
        """Count the cases in which the structure is annotated as absent."""
        return sum(name in case.structures and case.structures[name] is None for case in self.cases.values())

    def compute_median(
        self, name: str, field: Literal["volume_ml", "extent_mm", "mean_thickness_mm", "offset_mm"]
    ) -> np.ndarray:
        return np.median([getattr(structure, field) for structure in self.get_structure_fingerprints(name)], axis=0)

    def stack_structure_triples(self, names: Sequence[str], field: str) -> np.ndarray:
        """Return `field` with shape (structure, case, 3), and NaN where a structure is absent or unannotated."""
        values = np.full((len(names), len(self.cases), 3), np.nan)
        for case_index, case in enumerate(self.cases.values()):
            for structure_index, name in enumerate(names):
                if structure := case.structures.get(name):
                    values[structure_index, case_index] = getattr(structure, field)
        return values

    def select_cases(self, case_names: Iterable[str]) -> Fingerprint:
        return self.replace(cases={name: self.cases[name] for name in case_names})

    def compute_foreground_fraction(self, name: str | None = None) -> float:
        """Return the fraction of the total image volume inside the structure `name`, or inside any structure."""
        if name:
            volumes_ml = [structure.volume_ml for structure in self.get_structure_fingerprints(name)]
        else:
            volumes_ml = [case.foreground_ml for case in self.cases.values()]
        return sum(volumes_ml) / sum(case.volume_ml for case in self.cases.values())


def compute_case_hashes(dataset: Dataset) -> dict[str, str]:
    """Hash each case's file contents and label definitions. File paths do not affect the hash."""

    def compute_case_hash(case: Case) -> str:
        sources: list[ImageSource | LabelSource] = [*case.images.values(), *case.labels]
        with attribute_errors_to_case(case.name):
            images = [(name, compute_image_digest(image.path), image.component) for name, image in case.images.items()]
            labels = [(compute_image_digest(label.path), label.values, label.ignore) for label in case.labels]
            revisions = [get_decoding_revision(source.path, isinstance(source, LabelSource)) for source in sources]
        # Defaults are omitted, so that stored hashes remain valid.
        options = [*(source.pairing for source in sources if source.pairing == "index"), *filter(None, revisions)]
        return compute_content_hash(images, labels, sorted(case.unannotated), sorted(case.negatives), *options)

    hashes = map_cases(compute_case_hash, dataset.cases, "Checking files")
    return {case.name: case_hash for case, case_hash in zip(dataset.cases, hashes, strict=True)}


def extract_fingerprint(
    dataset: Dataset, case_hashes: Mapping[str, str], previous: Fingerprint | None = None
) -> Fingerprint:
    """Read only the cases whose hash is not in `previous`. Memory use is independent of the case count.

    Structures that no case contains are omitted.
    """
    previous_cases = previous.cases.values() if previous else ()
    previous_by_hash = {case.content_hash: case for case in previous_cases if case.body_std_mm}

    def get_case_fingerprint(case: Case) -> CaseFingerprint:
        case_hash = case_hashes[case.name]
        with attribute_errors_to_case(case.name):
            return previous_by_hash.get(case_hash) or extract_case_fingerprint(case, case_hash)

    case_fingerprints = map_cases(get_case_fingerprint, dataset.cases, "Extracting fingerprint", dataset.errors)
    cases = dict(zip((case.name for case in dataset.cases), case_fingerprints, strict=True))
    present_names = {name for case in cases.values() for name, structure in case.structures.items() if structure}
    structures = tuple(structure for structure in dataset.structures if structure.name in present_names)
    # If no structure is present, all are kept so that `check_plannable` names them.
    return Fingerprint(channels=dataset.channels, structures=structures or dataset.structures, cases=cases)


def extract_case_fingerprint(case: Case, case_hash: str) -> CaseFingerprint:
    volumes = load_images(case)
    subsamples = {name: subsample_volume(volume) for name, volume in volumes.items()}
    reference_geometry = next(iter(volumes.values())).geometry
    body_center, body_std_mm = _measure_body(next(iter(subsamples.values())), reference_geometry.center)

    segmentations = load_labels(case, reference_geometry)
    rng = np.random.default_rng(0)
    structure_points = [
        segmentation.geometry.to_world(mask.sample_indices(_SAMPLES_PER_STRUCTURE, rng))
        for segmentation in segmentations
        for mask in segmentation.masks.values()
    ]
    foreground_points = np.concatenate([np.zeros((0, 3)), *structure_points])
    merged = merge_segmentations(segmentations, reference_geometry)
    anatomical_geometry = reference_geometry.to_anatomical()
    return CaseFingerprint(
        content_hash=case_hash,
        channels={
            name: _measure_channel(volume, subsamples[name], foreground_points) for name, volume in volumes.items()
        },
        structures={
            name: _measure_structure(mask, segmentation.geometry, anatomical_geometry, body_center)
            for segmentation in segmentations
            for name, mask in segmentation.masks.items()
        },
        overlaps=_measure_overlaps(merged),
        foreground_ml=_count_foreground_voxels(merged) * reference_geometry.voxel_ml,
        body_std_mm=body_std_mm,
    )


def _measure_body(volume: Volume, default_center: np.ndarray) -> tuple[np.ndarray, Triple]:
    """Return the body's centroid and its standard deviation per axis. `volume` is in anatomical order."""
    body_indices = np.argwhere(volume.array > estimate_tissue_threshold(volume.array))
    if not len(body_indices):
        return default_center, (0.0, 0.0, 0.0)
    std_mm = _round_triple(body_indices.std(axis=0) * volume.geometry.spacing)
    return volume.geometry.to_world(body_indices.mean(axis=0)), std_mm


def _measure_channel(volume: Volume, subsample: Volume, foreground_points: np.ndarray) -> ChannelFingerprint:
    foreground_values = volume.sample_nearest(foreground_points)
    geometry = volume.geometry.to_anatomical()
    return ChannelFingerprint(
        shape=geometry.shape,
        spacing=_round_triple(geometry.spacing),
        digest=hashlib.sha256(subsample.array.tobytes()).hexdigest()[:24],
        signal_percentiles=compute_signal_percentiles(subsample.array),
        foreground_percentiles=compute_percentiles(foreground_values) if foreground_values.size else (),
    )


def _measure_structure(
    mask: Crop, mask_geometry: Geometry, anatomical_geometry: Geometry, body_center: np.ndarray
) -> StructureFingerprint | None:
    if is_bbox_empty(mask.bbox):
        return None
    volume = Volume(mask.array, mask_geometry.crop(mask.bbox)).to_anatomical()
    geometry, voxel_count = volume.geometry, mask.voxel_count
    run_counts = [
        np.count_nonzero(np.diff(volume.array, axis=axis, prepend=False, append=False)) / 2 for axis in range(3)
    ]
    centroid_index = compute_centroid_index(volume.array)
    _, voxel_counts = label_components(mask.array)
    smallest_ml, median_ml, largest_ml = _round_triple(np.percentile(voxel_counts, [0, 50, 100]) * geometry.voxel_ml)
    return StructureFingerprint(
        volume_ml=voxel_count * geometry.voxel_ml,
        extent_mm=_round_triple(geometry.spacing * geometry.shape),
        mean_thickness_mm=_round_triple(voxel_count / np.array(run_counts) * geometry.spacing),
        offset_mm=_round_triple((geometry.to_world(centroid_index) - body_center) @ anatomical_geometry.directions),
        components=ComponentFingerprint(
            count=len(voxel_counts), smallest_ml=smallest_ml, median_ml=median_ml, largest_ml=largest_ml
        ),
        touched_edges=anatomical_geometry.find_touched_edges(anatomical_geometry.get_enclosing_bbox(geometry)),
    )


def _measure_overlaps(segmentation: Segmentation) -> tuple[tuple[str, str, float], ...]:
    return tuple(
        (first_name, second_name, voxel_count * segmentation.geometry.voxel_ml)
        for (first_name, second_name), voxel_count in count_overlapping_voxels(segmentation.masks).items()
    )


def _count_foreground_voxels(segmentation: Segmentation) -> int:
    return int(np.count_nonzero(segmentation.to_label_map(dict.fromkeys(segmentation.masks, 1)).array))


def _round_triple(values: np.ndarray) -> Triple:
    first, second, third = (float(f"{value:.5g}") for value in values)
    return first, second, third
