"""BIDS datasets: images under sub-*/, and masks under derivatives/."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autoseg.core.dataset import Channel
from autoseg.core.errors import InputError
from autoseg.io.datasets.listing import get_image_stem, has_label_keyword, list_directory, walk_images
from autoseg.io.formats.header import get_image_format, is_slicer_segmentation

_CASE_ENTITIES = ("sub", "ses", "run")
_MASK_WORD = re.compile(r"dseg|msk|roi|lesion|manual", re.IGNORECASE)
_NATIVE_SPACES = ("orig", "native", "individual", "scanner")


@dataclass(frozen=True)
class BidsFile:
    path: Path
    entities: dict[str, str]  # such as {"sub": "01", "acq": "highres"}
    suffixes: tuple[str, ...]  # the other parts of the name, such as ("T1w", "seg")

    @classmethod
    def from_path(cls, path: Path, root: Path) -> BidsFile:
        directory_names = [name for name in path.relative_to(root).parent.parts if name.startswith(("sub-", "ses-"))]
        parts = [*directory_names, *get_image_stem(path).split("_")]
        matches = [re.fullmatch(r"(?!lesion|seg|mask)([a-z]+)-(.+)", part) for part in parts]
        suffixes = tuple(part for part, match in zip(parts, matches, strict=True) if not match)
        return cls(path, {match[1]: match[2] for match in matches if match}, suffixes)

    def format_entities(self, keys: Iterable[str]) -> str:
        return "_".join(f"{key}-{self.entities[key]}" for key in keys if key in self.entities)

    @property
    def session_name(self) -> str:
        return self.format_entities(("sub", "ses"))

    @property
    def case_name(self) -> str:
        return self.format_entities(_CASE_ENTITIES)

    @property
    def suffix(self) -> str:
        return "_".join(self.suffixes)

    @property
    def qualifier(self) -> str:
        """The name without the entities that identify the case, such as acq-highres_T1w."""
        entities = self.format_entities(key for key in self.entities if key not in _CASE_ENTITIES)
        return "_".join(filter(None, (entities, self.suffix)))

    @property
    def is_mask(self) -> bool:
        is_named_as_mask = has_label_keyword(self.qualifier) or _MASK_WORD.search(self.suffix)
        return is_slicer_segmentation(self.path) or (bool(is_named_as_mask) and "probseg" not in self.suffixes)


@dataclass(frozen=True)
class BidsCase:
    images: list[BidsFile]
    masks: list[BidsFile]

    def get_structure_names(self, mask: BidsFile) -> list[str]:
        """Return the parts of the mask's file name that may name its structure, the most specific first."""
        image_suffixes = {suffix for image in self.images for suffix in image.suffixes}
        words = [
            word
            for suffix in mask.suffixes
            if suffix not in image_suffixes
            for word in suffix.split("-")
            if not has_label_keyword(word) and word.lower() not in ("dseg", "msk", "roi", "manual")
        ]
        return list(filter(None, (mask.entities.get("label"), "_".join(words), mask.entities.get("desc"))))


def find_bids_image_directory(root: Path) -> Path | None:
    """Return the directory with the sub-* directories, if these keep their images in subdirectories."""
    for directory in filter(Path.is_dir, (root, root / "rawdata")):
        listings = [list_directory(path) for path in _list_subject_directories(directory)]
        has_derivatives = bool(listings) and (root / "derivatives").is_dir()
        if has_derivatives or (listings and not any(listing.image_paths for listing in listings)):
            return directory
    return None


def find_bids_cases(image_directory: Path, derivatives_directory: Path | None) -> dict[str, BidsCase]:
    """A case is a session, or one run of it if its masks name a run. Sessions without masks are included."""
    files = [file for path in _list_subject_directories(image_directory) for file in _list_files(path)]
    images_by_session = defaultdict(list)
    for file in files:
        if not file.is_mask:
            images_by_session[file.session_name].append(file)
    if derivatives_directory and derivatives_directory.is_dir():
        files += _list_files(derivatives_directory)
    cases: dict[str, BidsCase] = {}
    for mask in files:
        images = _select_run(images_by_session.get(mask.session_name, []), mask.entities.get("run"))
        if mask.is_mask and "sub" in mask.entities and _is_in_image_space(mask, images):
            cases.setdefault(mask.case_name, BidsCase(images, [])).masks.append(mask)
    labeled_sessions = {case.masks[0].session_name for case in cases.values()}
    cases |= {name: BidsCase(images, []) for name, images in images_by_session.items() if name not in labeled_sessions}
    return dict(sorted(cases.items()))


def assign_channels(cases: dict[str, BidsCase], channels: Sequence[Channel]) -> dict[str, dict[int, list[Path]]]:
    """Return the image paths by case name and channel index. Without masks, each run of a channel is its own case."""
    all_images = [image for case in cases.values() for image in case.images]
    # A name such as "MR" matches no file. It is unambiguous only if the dataset has one type of image.
    accepts_any_image = len(channels) == 1 and len({image.suffix for image in all_images}) == 1
    files_by_case: dict[str, dict[int, list[BidsFile]]] = {}
    for case_name, case in cases.items():
        images_by_index = {index: _find_images(case.images, channel.name) for index, channel in enumerate(channels)}
        if accepts_any_image and not _is_bids_suffix(channels[0].name):
            images_by_index = {0: case.images}
        runs = {image.entities.get("run") for image in images_by_index[0]}
        if len(runs) > 1 and None not in runs and not case.masks:
            files_by_case |= {
                f"{case_name}_run-{run}": {index: _select_run(images, run) for index, images in images_by_index.items()}
                for run in runs
            }
        else:
            files_by_case[case_name] = images_by_index
    return {
        case_name: {index: [image.path for image in images] for index, images in images_by_index.items() if images}
        for case_name, images_by_index in sorted(files_by_case.items())
    }


def read_label_names(label_map_path: Path, derivatives_directory: Path) -> dict[int, str]:
    """Return the names by label value from the closest dseg.tsv that applies to the label map."""
    parts = set(get_image_stem(label_map_path).split("_"))
    for directory in label_map_path.parents:
        if not directory.is_relative_to(derivatives_directory.parent):
            break
        for path in sorted(directory.glob("*dseg.tsv")):
            if parts.issuperset(path.stem.split("_")):
                try:
                    rows = csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines(), delimiter="\t")
                    return {int(row["index"]): row["name"] for row in rows}
                except (KeyError, ValueError, OSError) as error:
                    raise InputError(f'{path} must have the columns "index" and "name": {error!r}.') from error
    return {}


def _list_subject_directories(directory: Path) -> list[Path]:
    return [path for path in list_directory(directory).subdirectories if path.name.startswith("sub-")]


def _list_files(directory: Path) -> list[BidsFile]:
    return [BidsFile.from_path(path, directory.parent) for path in walk_images(directory) if get_image_format(path)]


def _select_run(images: list[BidsFile], run: str | None) -> list[BidsFile]:
    return [image for image in images if run is None or image.entities.get("run", run) == run]


def _is_in_image_space(mask: BidsFile, images: list[BidsFile]) -> bool:
    """A mask in a template's space overlaps the native image, but does not align with it."""
    spaces = {image.entities.get("space", image.suffix) for image in images}
    return "space" not in mask.entities or mask.entities["space"] in {*spaces, *_NATIVE_SPACES}


def _is_bids_suffix(channel_name: str) -> bool:
    return bool(re.fullmatch(r"t[12]w?|pdw?|flair|dwi|adc", channel_name, re.IGNORECASE))


def _find_images(images: list[BidsFile], channel_name: str) -> list[BidsFile]:
    name = channel_name.casefold()
    return [image for image in images if image.qualifier.casefold() == name] or [
        image for image in images if image.suffix.casefold() in (name, f"{name}w")
    ]
