"""One side of an evaluation: its cases, and what is known about their structure names and their origin."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from autoseg.core.dataset import Structure
from autoseg.core.errors import CaseError, InputError, attribute_errors_to_case, format_name_list, raise_input_errors
from autoseg.core.files import read_json
from autoseg.io.datasets.listing import (
    get_any_image_stem,
    get_unique_path,
    group_label_paths,
    list_input_path,
    list_unsupported_images,
    make_no_images_error,
    may_be_dicom,
    normalize_unicode,
    remove_label_suffix,
    walk_images,
)
from autoseg.io.datasets.metadata import DatasetMetadata, parse_dataset_metadata
from autoseg.io.formats.header import SUPPORTED_EXTENSIONS_TEXT
from autoseg.schemas.review import ProvenanceRecord, read_provenance_records
from autoseg.schemas.task import FoldRun
from autoseg.workspace.paths import FoldDirectory

if TYPE_CHECKING:
    from autoseg.io.dicom.annotations import StructureSet

logger = logging.getLogger(__name__)


@dataclass
class MaskCollection:
    """The predictions of one model, or the references."""

    path: Path
    cases: dict[str, Path | StructureSet] = field(default_factory=dict)
    errors: list[CaseError] = field(default_factory=list)  # of the cases that are not in `cases`
    structures: tuple[Structure, ...] = ()  # from the model that wrote the files, or from a dataset.json
    metadata: DatasetMetadata | None = None
    records: dict[str, ProvenanceRecord] = field(default_factory=dict)  # by case
    fold: FoldDirectory | None = None  # if these are its validation predictions

    @classmethod
    def from_path(cls, path: Path, rename: Callable[[str], str | None], as_predictions: bool) -> MaskCollection:
        """Find the cases. `rename` maps ROI names to structure names, to choose among several structure sets."""
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        collection = cls(path / "labelsTr" if (path / "labelsTr").is_dir() else path)
        collection._read_declarations()
        if may_be_dicom(collection.path):
            from autoseg.io.dicom.annotations import index_structure_sets

            structure_sets, collection.errors = index_structure_sets(collection.path, rename, as_predictions)
            collection.cases.update(structure_sets)
        if not collection.cases:
            collection._find_label_files()
        if not collection.cases:
            raise_input_errors(collection.errors or [make_no_images_error(path)])
        return collection

    def get_series_uid(self, case_name: str) -> str | None:
        """Return the SeriesInstanceUID of the scan that the case's masks belong to, if it is recorded."""
        source = self.cases[case_name]
        if not isinstance(source, Path):
            return source.series_uid
        return self.records[case_name].series_uid if case_name in self.records else None

    def _read_declarations(self) -> None:
        directory = (self.path if self.path.is_dir() else self.path.parent).resolve()
        fold = FoldDirectory(directory.parent)
        if records := read_provenance_records(directory):
            self.records = {normalize_unicode(unquote(path.stem)): record for path, record in records.items()}
            self.structures = next(iter(records.values())).structures
        elif fold.run_path.exists():
            self.structures, self.fold = FoldRun.load(fold.run_path).config.structures, fold
        elif paths := [path for path in (directory / "dataset.json", fold.path / "dataset.json") if path.exists()]:
            metadata = parse_dataset_metadata(read_json(paths[0]), paths[0])
            has_labels = paths[0].parent == directory or directory.name.lower().startswith(("label", "mask"))
            self.structures = metadata.extra_labels.get(directory.name, metadata.structures if has_labels else ())
            self.metadata = metadata if self.structures else None

    def _find_label_files(self) -> None:
        if self.errors and self.path.is_file():
            return
        listing = list_input_path(self.path)
        outputs = {self.path / name for record in self.records.values() for name in record.files}
        output_directories = {parent for path in outputs for parent in path.parents}
        auxiliary_directories = {path for path in output_directories if unquote(path.name) not in self.records}
        paths_by_case = {
            unquote(name): paths
            for name, paths in group_label_paths(listing).items()
            if not auxiliary_directories.issuperset(paths)
        }
        for name, paths in zip(_remove_common_label_suffix(paths_by_case), paths_by_case.values(), strict=True):
            # `predict` may have written the same masks in several formats.
            has_one_origin = name in self.records and (outputs | output_directories).issuperset(paths)
            try:
                with attribute_errors_to_case(name, "ambiguous_labels"):
                    self.cases[name] = paths[0] if has_one_origin else get_unique_path(paths, "its labels")
            except CaseError as error:
                self.errors.append(error)
        if not paths_by_case:
            return
        # Other tools save probabilities, such as x.npz, next to each label map.
        for path in list_unsupported_images(listing):
            name = remove_label_suffix(get_any_image_stem(path))
            if name not in self.cases and not (self.metadata and self.metadata.is_ignored(path, self.path)):
                message = f"{path} has an unsupported format. Convert it to one of {SUPPORTED_EXTENSIONS_TEXT}."
                self.errors.append(CaseError(name, "unsupported_format", message))
        used_paths = output_directories.union(*paths_by_case.values())
        if unused_names := [
            path.name for path in listing.subdirectories if path not in used_paths and any(walk_images(path))
        ]:
            logger.warning(
                "Not read, because they are no case directories of masks: %s.", format_name_list(unused_names)
            )


def _remove_common_label_suffix(names: Iterable[str]) -> list[str]:
    """Remove suffixes such as `_mask`, if every name has one and the names remain distinct."""
    names = list(names)
    base_names = list(map(remove_label_suffix, names))
    return base_names if len(set(base_names) - set(names)) == len(names) else names
