"""The on-disk cache of preprocessed training cases: memory-mapped arrays, named by content hash."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autoseg.core.dataset import Case, get_structure_groups
from autoseg.core.errors import attribute_errors_to_case
from autoseg.core.files import write_atomically
from autoseg.core.geometry import Geometry
from autoseg.core.segmentation import Crop, Segmentation
from autoseg.preprocessing.normalization import estimate_tissue_threshold, subsample_volume
from autoseg.preprocessing.preprocessor import check_crop, load_images, load_labels, preprocess_case
from autoseg.preprocessing.registration.cache import log_registration_failures, register_channels
from autoseg.preprocessing.resampling.segmentations import merge_segmentations
from autoseg.schemas.plan import ModelConfig
from autoseg.schemas.versioning import compute_config_hash

IGNORE_LABEL = -1
_LOCATIONS_PER_CLASS = 500
_MAX_FLOAT16_VALUE = 6e4
# Increment this whenever the same input would be preprocessed differently.
_CACHE_REVISION = 1


@dataclass(frozen=True, eq=False)
class CachedCase:
    stem: Path  # the path of its files, without their suffixes
    spacing: np.ndarray
    annotated: np.ndarray  # a boolean per structure

    @property
    def images(self) -> np.ndarray:
        """float16, of shape (channels, depth, height, width)."""
        return _memory_map_array(self.stem.with_suffix(".images.npy"))

    @property
    def labels(self) -> np.ndarray:
        """A label map per group: 0 for background, a structure's 1-based index in its group, or IGNORE_LABEL."""
        return _memory_map_array(self.stem.with_suffix(".labels.npy"))

    @property
    def class_locations(self) -> np.ndarray:
        """Random voxel indices of shape (structures + 1, locations, 3). The last row is the body; -1 if absent."""
        return _memory_map_array(self.stem.with_suffix(".landmarks.npy"))


# Each memory map holds a file descriptor, and some systems allow only 256.
@functools.lru_cache(maxsize=150)
def _memory_map_array(path: Path) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))


def get_cached_case(
    cache_directory: Path,
    case: Case,
    case_hash: str,
    model_config: ModelConfig,
    registration_directory: Path | None = None,
) -> CachedCase:
    """Return a case from the cache, preprocessing it on a miss. Safe to call from several processes at once."""
    exponents = sorted(model_config.training.component_sampling_exponents.items())
    stem = cache_directory / compute_config_hash(
        _CACHE_REVISION, case_hash, model_config.channels, model_config.structures, model_config.grid, *exponents
    )
    if stem.with_suffix(".npz").exists():
        with np.load(stem.with_suffix(".npz")) as metadata:
            return CachedCase(stem, metadata["spacing"], metadata["annotated"])
    with attribute_errors_to_case(case.name):
        return _build_cached_case(stem, case, model_config, registration_directory)


def write_cached_case(
    stem: Path,
    images: np.ndarray,
    labels: np.ndarray,
    class_locations: np.ndarray,
    spacing: np.ndarray,
    annotated: list[bool],
) -> CachedCase:
    arrays = {
        ".images.npy": images.clip(-_MAX_FLOAT16_VALUE, _MAX_FLOAT16_VALUE).astype(np.float16),
        ".labels.npy": labels,
        ".landmarks.npy": class_locations,
    }
    for suffix, array in arrays.items():
        with write_atomically(stem.with_suffix(suffix)) as temporary_path:
            np.save(temporary_path, array)
    # Written last, because it marks the cache entry as complete.
    with write_atomically(stem.with_suffix(".npz")) as temporary_path:
        np.savez(temporary_path, spacing=spacing, annotated=annotated)
    return CachedCase(stem, spacing, np.array(annotated))


def _build_cached_case(
    stem: Path, case: Case, model_config: ModelConfig, registration_directory: Path | None
) -> CachedCase:
    volumes = load_images(case)
    registrations = register_channels(volumes, model_config.channels, registration_directory)
    log_registration_failures(registrations, case.name)
    preprocessed = preprocess_case(volumes, model_config, registrations)
    geometry, structures = preprocessed.geometry, model_config.structures
    reference = volumes[model_config.channels[0].name]
    native_segmentations = load_labels(case, reference.geometry)
    check_crop(native_segmentations, reference.geometry, model_config.grid)
    segmentation = merge_segmentations(native_segmentations, geometry)
    masks = {
        name: mask if (mask := segmentation.masks[name]).voxel_count else _make_one_voxel_mask(native, name, geometry)
        for native in native_segmentations
        for name in native.masks
    }

    groups = get_structure_groups(structures)
    labels = np.zeros((len(groups), *geometry.shape), dtype=np.min_scalar_type(-max(map(len, groups)) - 1))
    for label_map, group in zip(labels, groups, strict=True):
        # Where two structures of a group overlap by a few voxels, the smaller one keeps them.
        for name in sorted((name for name in group if name in masks), key=lambda name: -masks[name].voxel_count):
            label_map[masks[name].bbox][masks[name].array] = group.index(name) + 1
        if segmentation.ignored is not None:
            label_map[segmentation.ignored.bbox][segmentation.ignored.array] = IGNORE_LABEL

    rng = np.random.default_rng(0)
    exponents = model_config.training.component_sampling_exponents
    locations = [
        masks.get(name, Crop.make_empty()).sample_indices(_LOCATIONS_PER_CLASS, rng, exponents.get(name, 0.0))
        for name in (structure.name for structure in structures)
    ]
    subsample = subsample_volume(reference)
    body_mask = Crop.from_array(subsample.array > estimate_tissue_threshold(subsample.array))
    body_points = subsample.geometry.to_world(body_mask.sample_indices(_LOCATIONS_PER_CLASS, rng))
    locations.append(geometry.to_index(body_points).round().clip(0, np.array(geometry.shape) - 1))
    class_locations = np.array(
        [indices if len(indices) else np.full((_LOCATIONS_PER_CLASS, 3), -1) for indices in locations], dtype=np.int32
    )
    annotated = [structure.name in masks for structure in structures]
    return write_cached_case(stem, preprocessed.images, labels, class_locations, geometry.spacing, annotated)


def _make_one_voxel_mask(segmentation: Segmentation, name: str, geometry: Geometry) -> Crop:
    """Keep one voxel of a structure that resampling would erase, so that the case does not become a negative."""
    native_indices = segmentation.masks[name].sample_indices(1, np.random.default_rng(0))
    for index in geometry.to_index(segmentation.geometry.to_world(native_indices)).round().astype(int):
        if ((index >= 0) & (index < geometry.shape)).all():
            return Crop(tuple(slice(start, start + 1) for start in index.tolist()), np.ones((1, 1, 1), dtype=bool))
    return Crop.make_empty()
