"""Reading the masks of one side of an evaluation, under the structure names that all sides share."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from autoseg.core.dataset import Case, LabelSource, Pairing, Structure
from autoseg.core.errors import InputError, format_name_list
from autoseg.core.names import UNION_PREFIX, standardize_name
from autoseg.core.segmentation import Crop, Segmentation, split_label_map
from autoseg.evaluation.collection import MaskCollection
from autoseg.io.datasets.listing import (
    get_image_stem,
    get_standard_key,
    get_unique_path,
    is_label_keyword,
    list_directory,
    list_unsupported_images,
    remove_case_name,
)
from autoseg.io.formats.header import is_slicer_segmentation
from autoseg.io.images import resolve_geometry
from autoseg.io.labels import read_label_map, read_labels
from autoseg.io.segments import has_default_name, list_segments, read_segment_names, read_segments
from autoseg.preprocessing.resampling.segmentations import extend_geometry, merge_segmentations

type Aliases = Mapping[str, str | None]


class MaskReader:
    """Reads the cases of `collection`. `create_readers` relates the readers of an evaluation to each other."""

    def __init__(self, collection: MaskCollection, aliases: Aliases, uses_default_names: bool) -> None:
        self.collection, self._uses_default_names = collection, uses_default_names
        declared_names = {structure.name: structure.name for structure in collection.structures}
        local_names = {
            local: name for record in collection.records.values() for name, local in record.roi_names.items()
        }
        united_aliases = {
            name: alias.removeprefix(UNION_PREFIX)
            for name, alias in aliases.items()
            if alias and alias.startswith(UNION_PREFIX)
        }
        self._united_names = set(united_aliases)
        self._aliases = {**aliases, **united_aliases, **declared_names, **local_names}
        self._label_files = {name: self._find_label_file(name) for name in collection.cases}
        self._file_names = {name: self._list_names(name) for name in collection.cases}
        # The meaning of the values in a label map: structures or, for a binary mask, the only structure name.
        self.value_structures = collection.structures
        self.sole_name: str | None = None
        self.exact_names: Container[str] = ()  # the references declare them, so they are distinct even if synonymous
        self.spellings: Mapping[str, str] = {}  # by standard key

    @property
    def structure_names(self) -> list[str]:
        """The distinct names in the declarations and the file headers, after aliasing."""
        is_dicom = not isinstance(next(iter(self.collection.cases.values())), Path)
        file_names = dict.fromkeys(name for names in self._file_names.values() for name in names or ())
        names = [
            *(structure.name for structure in self.value_structures),
            self.sole_name,
            *(self._aliases.get(name, standardize_name(name) if is_dicom else name) for name in file_names),
        ]
        return list(dict.fromkeys(filter(None, names)))

    def resolve_name(self, file_name: str) -> str | None:
        """Return the shared name of a structure, or None if an alias excludes it."""
        name = self._aliases.get(file_name, file_name)
        return None if name is None else self.get_spelling(name)

    def resolve_roi_name(self, roi_name: str) -> str | None:
        """Like `resolve_name`, but keep the prefix that tells a structure set to unite several ROIs."""
        name = self.resolve_name(roi_name)
        return f"{UNION_PREFIX}{name}" if roi_name in self._united_names else name

    def get_spelling(self, name: str) -> str:
        return name if name in self.exact_names else self.spellings.get(get_standard_key(name), name)

    def is_label_map(self, case_name: str) -> bool:
        """Whether the case's file has only label values, in which an absent structure is a negative."""
        return self._file_names[case_name] is None

    def get_header_path(self, case_name: str) -> Path:
        """Return the file that defines the grid of `read_masks`. A structure set has only a description."""
        source = self.collection.cases[case_name]
        if not isinstance(source, Path):
            return Path(str(source))
        return self._label_files[case_name] or list_directory(source).image_paths[0]

    def borrow_value_names(self, counterparts: Sequence[MaskReader]) -> None:
        """Name the values of label maps that have no declaration. Never guess among several names."""
        case_name = next(filter(self.is_label_map, self.collection.cases), None)
        if self.value_structures or case_name is None:
            return
        problem = f"{case_name}: {self.get_header_path(case_name)} has label values without names"
        remedy = f'Name them under "labels" in a dataset.json in {self.get_header_path(case_name).parent}.'
        if declarations := [reader.value_structures for reader in counterparts if reader.value_structures]:
            if len(set(map(_get_label_values, declarations))) > 1:
                raise InputError(f"{problem}, and the predictions assign different structures to them. {remedy}")
            self.value_structures = declarations[0]
            return
        readers_by_name = {
            name: reader for reader in (self, *counterparts) for name in reader.structure_names if not name.isdecimal()
        }
        if len({get_standard_key(name) for name in readers_by_name}) > 1:
            path = next(iter(readers_by_name.values())).collection.path
            raise InputError(f"{problem}, whereas {path} has {format_name_list(list(readers_by_name), 10)}. {remedy}")
        self.sole_name = next(iter(readers_by_name), None)

    def read_masks(self, case_name: str, pairing: Pairing | None) -> Segmentation:
        """Read a case that is stored in image files, on its native grid."""
        path, metadata = self._label_files[case_name], self.collection.metadata
        if path is None:
            segmentation = self._read_mask_directory(Path(str(self.collection.cases[case_name])), pairing)
        elif not self.is_label_map(case_name) and not metadata:
            segmentation = read_segments(path)
        elif self.collection.structures:
            values = {structure.name: structure.label_values for structure in self.collection.structures}
            source = LabelSource(path=path, values=values, ignore=metadata.ignore_value if metadata else None)
            (segmentation,) = read_labels(Case(name=case_name, images={}, labels=[source]))
        else:
            segmentation = self._read_unnamed_label_map(path)
        masks = self._rename_masks(segmentation.masks, self.collection.cases[case_name])
        if metadata:  # as in `plan`, a declared structure is a negative unless it is listed as unannotated
            declared_names = [self.resolve_name(structure.name) for structure in self.collection.structures]
            masks = dict.fromkeys(filter(None, declared_names), Crop.make_empty()) | masks
            unannotated_names = set(map(self.resolve_name, metadata.unannotated.get(case_name, ())))
            masks = {name: mask for name, mask in masks.items() if name not in unannotated_names}
        return replace(segmentation, masks=masks)

    def _find_label_file(self, case_name: str) -> Path | None:
        """Return the one file that holds all structures of the case, or None if there is no such image file."""
        source = self.collection.cases[case_name]
        if not isinstance(source, Path):
            return None
        if not source.is_dir():
            return source
        path, *other_paths = list_directory(source).image_paths
        holds_all = is_slicer_segmentation(path) or self._is_generic_name(get_image_stem(path), case_name)
        return path if holds_all and not other_paths else None

    def _is_generic_name(self, stem: str, case_name: str) -> bool:
        is_generic = stem == case_name or is_label_keyword(remove_case_name(stem, case_name))
        return is_generic and stem not in self._aliases

    def _list_names(self, case_name: str) -> Sequence[str] | None:
        """Return the structure names in the case's files, or None for a label map."""
        source, path = self.collection.cases[case_name], self._label_files[case_name]
        if not isinstance(source, Path):
            return source.names
        with suppress(InputError):  # reading the case reports it
            if path is None:
                paths = list_directory(source).image_paths
                return [name for path in paths for name in _list_mask_names(path)]
            # 3D Slicer's default names, such as Segment_1, identify no structure outside 3D Slicer.
            segments = list_segments(path)
            if any(self._uses_default_names or segment.layer or not has_default_name(segment) for segment in segments):
                return read_segment_names(path)
            return None
        return ()

    def _read_unnamed_label_map(self, path: Path) -> Segmentation:
        """A label value that has no name becomes a structure that is named after the value."""
        label_map = read_label_map(path)
        label_masks = split_label_map(label_map.array)
        label_values = {structure.name: structure.label_values for structure in self.value_structures}
        if self.sole_name:
            if len(label_masks) > 1:
                raise InputError(
                    f"{path} has {len(label_masks)} label values without names, so it is not known which one is "
                    f'{self.sole_name}. Name them under "labels" in a dataset.json in {path.parent}.'
                )
            label_values = {self.sole_name: tuple(label_masks)}
        unnamed_values = sorted(label_masks.keys() - {value for values in label_values.values() for value in values})
        label_values |= {str(value): (value,) for value in unnamed_values}
        return Segmentation.from_label_masks(label_map.geometry, label_masks, label_values)

    def _read_mask_directory(self, directory: Path, pairing: Pairing | None) -> Segmentation:
        listing = list_directory(directory)
        if unsupported_paths := list_unsupported_images(listing):
            raise InputError(f"{unsupported_paths[0]} has an unsupported format. Convert it to NIfTI, or remove it.")
        paths_by_name: dict[str, list[Path]] = {}
        segmentations: list[Segmentation] = []
        for path in listing.image_paths:
            segmentation = self._read_mask_file(path)
            geometry = segmentation.geometry
            if segmentations and geometry.shape == segmentations[0].geometry.shape:  # other masks are crops
                first_path = listing.image_paths[0]
                geometry = resolve_geometry(segmentations[0].geometry, first_path, geometry, path, pairing, False)
            segmentations.append(replace(segmentation, geometry=geometry))
            for name in segmentation.masks:
                paths_by_name.setdefault(name, []).append(path)
                get_unique_path(paths_by_name[name], f"the mask of {name}")
        return merge_segmentations(segmentations, extend_geometry(segmentations[0].geometry, segmentations))

    def _read_mask_file(self, path: Path) -> Segmentation:
        names = _list_mask_names(path)
        if names == read_segment_names(path):
            return read_segments(path)
        label_map = read_label_map(path)
        foreground = Crop.from_array(label_map.array)
        if self._is_generic_name(names[0], path.parent.name) and len(split_label_map(foreground.array)) > 1:
            raise InputError(f"{path} is a label map among masks of single structures. Keep only one of the two kinds.")
        return Segmentation(label_map.geometry, {names[0]: Crop(foreground.bbox, foreground.array != 0)})

    def _rename_masks(self, masks: Mapping[str, Crop], source: object) -> dict[str, Crop]:
        """As in a structure set, two spellings of one name are ambiguous, and other names are united on purpose."""
        renamed_masks: dict[str, Crop] = {}
        file_names: dict[tuple[str, str], str] = {}
        for file_name, mask in masks.items():
            if (name := self.resolve_name(file_name)) is None:
                continue
            key = (name, get_standard_key(file_name))
            if file_name not in self._united_names and file_names.setdefault(key, file_name) != file_name:
                raise InputError(
                    f'"{file_names[key]}" and "{file_name}" in {source} both map to {name}. '
                    "Rename one of them, or exclude it with --aliases."
                )
            renamed_masks[name] = renamed_masks[name] | mask if name in renamed_masks else mask
        return renamed_masks


def create_readers(
    references: MaskCollection, predictions: Sequence[MaskCollection], aliases: Aliases
) -> tuple[MaskReader, list[MaskReader]]:
    """Return the readers of `references` and of each of `predictions`. The references' spelling of a name wins."""
    collections = [references, *predictions]
    uses_default_names = all(
        not collection.structures and isinstance(source, Path) and is_slicer_segmentation(source)
        for collection in collections
        for source in collection.cases.values()
    )
    readers = [MaskReader(collection, aliases, uses_default_names) for collection in collections]
    reference_reader, *prediction_readers = readers
    reference_reader.borrow_value_names(prediction_readers)
    for reader in prediction_readers:
        reader.borrow_value_names([reference_reader])
    exact_names = {structure.name for structure in reference_reader.value_structures}
    spellings: dict[str, str] = {}
    for reader in readers:
        for name in reader.structure_names:
            spellings.setdefault(get_standard_key(name), name)
        reader.exact_names, reader.spellings = exact_names, spellings
    return reference_reader, prediction_readers


def _list_mask_names(path: Path) -> tuple[str, ...]:
    """A file in a case's directory is named after its structure, unless it names its segments."""
    if all(map(has_default_name, list_segments(path))):
        return (unquote(get_image_stem(path)),)
    return read_segment_names(path)


def _get_label_values(structures: Sequence[Structure]) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((get_standard_key(structure.name), structure.label_values) for structure in structures)
