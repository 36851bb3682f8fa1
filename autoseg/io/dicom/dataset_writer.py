"""Incremental writing of an imported dataset. It adds cases, and replaces only unedited files whose sources changed."""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from autoseg.core.errors import InputError, format_name_list
from autoseg.core.files import compute_content_hash, compute_file_digest, encode_file_name
from autoseg.core.geometry import Geometry, Volume
from autoseg.core.names import is_target_volume
from autoseg.core.segmentation import Crop
from autoseg.io.datasets.listing import get_image_stem, group_label_paths, list_directory
from autoseg.io.dicom.aliases import Aliases
from autoseg.io.dicom.annotations import StructureSet
from autoseg.io.dicom.cases import DicomCase
from autoseg.io.dicom.import_metadata import MetadataFile
from autoseg.io.dicom.import_state import ImportState
from autoseg.io.images import read_geometry, read_volume, write_image

logger = logging.getLogger(__name__)

# Part of the source hash of a case's masks. Increment it when the same contours give other masks.
_RASTERIZATION_VERSION = 2


@dataclass(frozen=True)
class _Output:
    path: Path
    source_hash: str
    build_volume: Callable[[], Volume]
    is_source_unchanged: bool  # since `import` last wrote `path`


class DatasetWriter:
    """Call `start_import`, then `write_case` for each case, then `finalize_dataset`."""

    def __init__(self, root: Path, overwrite: bool) -> None:
        self.root, self.overwrite = root, overwrite
        self._state = ImportState(root)
        self._metadata = MetadataFile(root / "dataset.json")
        self.channel_names = self._state.snapshot.channels or self._metadata.channel_names
        self._compute_digest = cache(compute_file_digest)

    @property
    def voxel_counts(self) -> Mapping[str, Mapping[str, int]]:
        """The voxel count by case and structure, for the cases of this and of previous imports."""
        return self._state.snapshot.voxel_counts

    @property
    def is_unchanged_version_1(self) -> bool:
        return self._state.is_deferred

    def start_import(self, channel_names: Sequence[str]) -> None:
        """`channel_names` starts with the dataset's existing channels."""
        if self._state.snapshot.structures is None:
            self._adopt_version_1_masks()
        if not self.voxel_counts and self.channel_names != list(channel_names):  # a previous import gave no case
            self._metadata.content.pop("channel_names", None)
        self.channel_names = list(channel_names)
        self._state.save_snapshot(channels=self.channel_names)

    def _adopt_version_1_masks(self) -> None:
        """Version 0.1 stored no digests. A mask is unedited if it is older than the state and has its voxel count."""
        import_time = self._state.path.stat().st_mtime_ns
        structures = _get_contoured_structures(self.voxel_counts)
        unannotated = {case: sorted(set(structures) - counts.keys()) for case, counts in self.voxel_counts.items()}
        kept_counts = {}
        for case_name, counts in self.voxel_counts.items():
            # It also took an organ's empty ROI for a negative.
            kept_counts[case_name] = {name: count for name, count in counts.items() if count or is_target_volume(name)}
            for name, count in counts.items():
                path = self._get_mask_path(case_name, name)
                with suppress(FileNotFoundError, InputError):
                    is_newer = count and path.stat().st_mtime_ns > import_time
                    if not is_newer and np.count_nonzero(read_volume(path).array) == count:
                        self._state.record_digest(path)
                if name not in kept_counts[case_name] and not self._state.has_user_content(path):
                    self._remove_file(path)
        self._state.save_snapshot(
            voxel_counts=kept_counts,
            structures=structures,
            unannotated=unannotated,
            optional_channels=self._metadata.content.get("optional_channels", []),
        )

    def write_case(
        self, case: DicomCase, structure_set: StructureSet, aliases: Aliases, kept_structures: Collection[str]
    ) -> dict[str, int]:
        """Write the images and masks of `case`, and return the voxel count of each annotated structure.

        Masks of a previous import that `structure_set` lacks are removed, except for `kept_structures`.

        Raises:
            InputError: If a source is invalid, or a file with the user's content is affected. Nothing is written then.
        """
        previous_counts = self.voxel_counts.get(case.name, {})
        label_directory = self._get_label_directory(case.name)
        settings = [[aliases[name] for name in structure_set.names], sorted(kept_structures), _RASTERIZATION_VERSION]
        label_hash = self._hash_sources([*structure_set.files, *case.reference.files], settings)
        has_masks = all(
            self._get_mask_path(case.name, name).exists() for name, count in previous_counts.items() if count
        )
        counts, outputs = dict(previous_counts), [self._describe_image(case, channel) for channel in case.series]
        if self.overwrite or not has_masks or self._state.get_source_hash(label_directory) != label_hash:
            masks = structure_set.read_segmentation(case.reference.grid, aliases.get).masks
            counts = {name: count for name, count in previous_counts.items() if name in kept_structures}
            counts |= {name: mask.voxel_count for name, mask in masks.items()}
            # An empty mask is written last, once it is known that another case has the structure.
            outputs += [
                self._describe_mask(case, name, mask)
                for name, mask in masks.items()
                if mask.voxel_count or self._get_mask_path(case.name, name).exists()
            ]
        if not counts and case.name not in self.voxel_counts:
            return {}
        stale_paths = [self._get_mask_path(case.name, name) for name in previous_counts if name not in counts]
        outputs = [output for output in outputs if self._needs_writing(output)]
        self._check_conflicts(outputs, stale_paths)
        # All channels are decoded first, so that a corrupt one leaves the case as it was.
        images = {output.path: output.build_volume() for output in outputs if output.path.parent != label_directory}
        if outputs or stale_paths:
            self._begin_change()
            self._state.set_source_hash(label_directory, None)
        for path in stale_paths:
            self._remove_file(path)
        self._state.set_voxel_counts(case.name, counts)
        for output in outputs:
            volume = images.pop(output.path) if output.path in images else output.build_volume()
            self._write_file(output.path, volume, output.source_hash)
        self._state.set_source_hash(label_directory, label_hash)
        return counts

    def _describe_image(self, case: DicomCase, channel: str) -> _Output:
        path = self._get_image_path(case.name, channel)
        matrix = case.compute_reference_transform(channel)
        source_hash = self._hash_sources(case.get_channel_files(channel), matrix.tolist())
        is_unchanged = self._state.get_source_hash(path) == source_hash
        return _Output(path, source_hash, partial(_read_image, case, channel), is_unchanged)

    def _describe_mask(self, case: DicomCase, name: str, mask: Crop) -> _Output:
        path, grid = self._get_mask_path(case.name, name), case.reference.grid
        source_hash = _hash_mask(mask, grid)
        previous_hash = self._state.get_source_hash(path)
        is_unchanged = previous_hash == source_hash
        if previous_hash is None and self._state.has_user_content(path):  # version 0.1 stored only the count
            is_unchanged = self.voxel_counts.get(case.name, {}).get(name) == mask.voxel_count
        return _Output(path, source_hash, partial(_to_volume, mask, grid), is_unchanged)

    def _needs_writing(self, output: _Output) -> bool:
        if not output.path.exists():
            return True
        if output.is_source_unchanged and not self.overwrite and self._state.get_source_hash(output.path):
            return False
        if not self._state.has_user_content(output.path) and self._state.get_source_hash(output.path):
            return not output.is_source_unchanged
        # The file is the user's, or it is from version 0.1 or an interrupted import.
        if _has_content(output.path, output.build_volume()):
            self._state.record_digest(output.path)
        elif self.overwrite or not output.is_source_unchanged:
            return True
        else:
            logger.warning("Keeping %s, which differs from its source. --overwrite replaces it.", output.path)
        self._state.set_source_hash(output.path, output.source_hash)
        return False

    def _check_conflicts(self, outputs: Iterable[_Output], stale_paths: Iterable[Path]) -> None:
        paths = [*(output.path for output in outputs), *stale_paths]
        if not self.overwrite and (conflicts := [str(path) for path in paths if self._state.has_user_content(path)]):
            raise InputError(
                f"the import would replace or delete {format_name_list(conflicts)}, edited or added since the last "
                "import. The case is unchanged. Move those files, or pass --overwrite to discard the edits."
            )

    def finalize_dataset(self, patient_by_case: Mapping[str, str]) -> list[str]:
        """Write the empty masks and dataset.json, and return the names of the imported structures."""
        structures = _get_contoured_structures(self.voxel_counts)
        previous_cases = set(self.voxel_counts)
        masks_by_case = {case_name: self._finalize_case(case_name, structures) for case_name in sorted(previous_cases)}
        masks_by_case = {case_name: names for case_name, names in masks_by_case.items() if names}
        snapshot, metadata = self._state.snapshot, self._metadata
        label_root = self.root / "labelsTr"
        label_paths = group_label_paths(list_directory(label_root)) if label_root.is_dir() else {}
        user_cases = {name: paths[0] for name, paths in label_paths.items() if name not in masks_by_case}
        previous_structures = set(snapshot.structures or ()) if metadata.content else set()
        added_structures = [name for name in structures if name not in previous_structures]
        # The label maps of the user's own cases may contain any value.
        unused_structures = set() if user_cases else previous_structures.difference(structures, *masks_by_case.values())
        new_labels = set(added_structures) - metadata.content.get("labels", {}).keys()
        optional_channels = [
            channel
            for channel in self.channel_names[1:]
            if not all(self._get_image_path(name, channel).exists() for name in (*masks_by_case, *user_cases))
        ]
        previous_optional = snapshot.optional_channels if metadata.content else []
        previous_unannotated = snapshot.unannotated if metadata.content else {}
        metadata.update_channels(self.channel_names, previous_optional, optional_channels)
        labels = metadata.update_labels(added_structures, unused_structures)
        metadata.update_patients(
            {name: patient_by_case[name] for name in masks_by_case}, previous_cases - masks_by_case.keys()
        )
        unannotated = {case: [name for name in labels if name not in names] for case, names in masks_by_case.items()}
        user_unannotated = {case: sorted(new_labels - _list_masks(path)) for case, path in user_cases.items()}
        metadata.update_unannotated(previous_unannotated, unannotated | user_unannotated, labels)
        if metadata.has_changed:
            self._state.store_upgrade()
        metadata.save()
        self._state.save_snapshot(structures=structures, unannotated=unannotated, optional_channels=optional_channels)
        return structures

    def _finalize_case(self, case_name: str, structures: Collection[str]) -> set[str]:
        """Return the structures that the case has a mask of. Remove a case without any."""
        reference_path = self._get_image_path(case_name, self.channel_names[0])
        label_directory = self._get_label_directory(case_name)
        for name in self.voxel_counts[case_name]:
            path = self._get_mask_path(case_name, name)
            if name not in structures or not reference_path.exists():
                if not self._state.has_user_content(path):
                    self._remove_file(path)
            elif not self.voxel_counts[case_name][name] and not path.exists():
                grid = read_geometry(reference_path)
                self._write_file(path, _to_volume(Crop.make_empty(), grid), _hash_mask(Crop.make_empty(), grid))
        if mask_names := _list_masks(label_directory):
            return mask_names
        for channel in self.channel_names:
            path = self._get_image_path(case_name, channel)
            if self.overwrite or not self._state.has_user_content(path):
                self._remove_file(path)
        with suppress(OSError):  # it is absent, or has the user's files
            label_directory.rmdir()
        self._state.set_source_hash(label_directory, None)
        self._state.set_voxel_counts(case_name, None)
        return set()

    def _begin_change(self) -> None:
        self._state.store_upgrade()
        self._metadata.mark_unfinished()

    def _write_file(self, path: Path, volume: Volume, source_hash: str) -> None:
        self._begin_change()
        # Invalidate first, so that an interrupted write cannot leave new content under the previous hash.
        self._state.set_source_hash(path, None)
        write_image(path, volume)
        self._state.record_digest(path)
        self._state.set_source_hash(path, source_hash)

    def _remove_file(self, path: Path) -> None:
        if path.exists():
            self._begin_change()
            path.unlink()
        self._state.record_digest(path)
        self._state.set_source_hash(path, None)

    def _get_image_path(self, case_name: str, channel: str) -> Path:
        return self.root / "imagesTr" / f"{case_name}_{self.channel_names.index(channel):04}.nii.gz"

    def _get_label_directory(self, case_name: str) -> Path:
        return self.root / "labelsTr" / case_name

    def _get_mask_path(self, case_name: str, structure: str) -> Path:
        return self._get_label_directory(case_name) / f"{encode_file_name(structure)}.nii.gz"

    def _hash_sources(self, paths: Iterable[Path], parameters: Any) -> str:
        return compute_content_hash(sorted(map(self._compute_digest, paths)), parameters)


def _get_contoured_structures(voxel_counts: Mapping[str, Mapping[str, int]]) -> list[str]:
    return sorted({name for counts in voxel_counts.values() for name, count in counts.items() if count})


def _list_masks(directory: Path) -> set[str]:
    paths = list_directory(directory).image_paths if directory.is_dir() else ()
    return {unquote(get_image_stem(path)) for path in paths}


def _hash_mask(mask: Crop, grid: Geometry) -> str:
    if not mask.voxel_count:
        return compute_content_hash(list(grid.shape))
    bounds = [(interval.start, interval.stop) for interval in mask.bbox]
    voxel_digest = hashlib.sha256(np.packbits(mask.array)).hexdigest()
    return compute_content_hash(list(grid.shape), grid.affine.tolist(), bounds, voxel_digest)


def _to_volume(mask: Crop, geometry: Geometry) -> Volume:
    return Volume(mask.to_array(geometry.bbox), geometry)


def _read_image(case: DicomCase, channel: str) -> Volume:
    """Convert to int16 if no value changes, which halves the size of CT and most MR."""
    volume = case.read_channel(channel)
    with np.errstate(invalid="ignore"):
        int16_array = volume.array.astype(np.int16)
    return Volume(int16_array, volume.geometry) if np.array_equal(int16_array, volume.array) else volume


def _has_content(path: Path, volume: Volume) -> bool:
    try:
        stored_volume = read_volume(path)
    except InputError:
        return False
    return stored_volume.geometry.is_same_grid(volume.geometry) and np.array_equal(stored_volume.array, volume.array)
