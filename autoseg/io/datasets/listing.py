"""Listing the images in a directory, and parsing case names, channel names and label keywords from file names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from autoseg.core.errors import InputError, format_name_list
from autoseg.core.files import OUTPUT_MARKER
from autoseg.core.names import standardize_name
from autoseg.io.formats.header import (
    SINGLE_FILE_EXTENSIONS,
    SUPPORTED_EXTENSIONS_TEXT,
    get_image_format,
    is_raster_image,
    split_extension,
)
from autoseg.io.images import list_image_files

_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_MAX_LISTED_FILE_NAMES = 10
_UNSUPPORTED_EXTENSION = re.compile(
    r"\.(?:dcm|dicom|ima|img|raw|zraw|nii|nia|nrrd|mha|mhd|hdr|mgz|mgh|mnc|gipl|vtk|vti|rec|brik|mif|mrc|npy|npz|b2nd"
    r"|h5|hdf5?|mat|gif|webp|avif|heic|jp2|j2k|jxl|jfif|p[bgpn]m|svs|ndpi|czi|lsm|nd2|lif|btf|stl)"
    r"(?:\.(?:gz|bz2|xz|zst|zip))?$",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[_\-. ]+")
_LABEL_KEYWORD = r"(?:seg(?:mentation)?s?|label(?:map)?s?|masks?|gt|annotations?|(?:ground[_\-. ]?)?truth)"
_LABEL_SUFFIX = re.compile(rf"(?<=.)[_\-. ]+{_LABEL_KEYWORD}$", re.IGNORECASE)
_LABEL_PREFIX = re.compile(rf"^{_LABEL_KEYWORD}[_\-. ]+(?=.)", re.IGNORECASE)
_IMAGE_SUFFIX = re.compile(r"(?<=.)[_\-. ](?:image|img)$", re.IGNORECASE)


@dataclass(frozen=True)
class DirectoryListing:
    image_paths: list[Path]
    subdirectories: list[Path]
    # Files that look like images but have no reader. The data files of detached headers are among them.
    unsupported_paths: list[Path] = field(default_factory=list)


class NameIndex:
    """Finds a structure by name: ignoring letter case or, failing that, by its TG-263 name if that is unique."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_key = {normalize_unicode(name).casefold(): name for name in names}

    @cached_property
    def _by_standard_key(self) -> dict[str, list[str]]:
        names_by_key = defaultdict(list)
        for name in self._by_key.values():
            names_by_key[get_standard_key(name)].append(name)
        return names_by_key

    def find_exact_name(self, query: str) -> str | None:
        return self._by_key.get(normalize_unicode(query).casefold())

    def find_name(self, query: str) -> str | None:
        if name := self.find_exact_name(query):
            return name
        synonyms = self._by_standard_key.get(get_standard_key(query), [])
        return synonyms[0] if len(synonyms) == 1 else None


def get_standard_key(name: str) -> str:
    """Return a comparison key that is equal for synonyms such as `Parotid_L` and `lt parotid`."""
    return standardize_name(name).casefold()


def list_directory(directory: Path, include_predictions: bool = False) -> DirectoryListing:
    """Skip hidden and system entries and, by default, subdirectories that contain only the output of `predict`."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{directory} cannot be listed: {error.strerror}. Check the path.") from error
    listing = DirectoryListing([], [])
    for entry in entries:
        path = directory / entry.name
        if entry.name.startswith(".") or entry.name in _SYSTEM_DIRECTORIES:
            continue
        if entry.is_dir():
            if include_predictions or not _contains_only_predictions(path):
                listing.subdirectories.append(path)
        elif get_image_format(path):
            listing.image_paths.append(path)
        elif _UNSUPPORTED_EXTENSION.search(entry.name):
            listing.unsupported_paths.append(path)
    return listing


def list_unsupported_images(listing: DirectoryListing) -> list[Path]:
    """Return the files that look like images, have no reader, and belong to no detached header."""
    data_paths = set()
    for path in listing.image_paths if listing.unsupported_paths else ():
        if path.suffix.lower() in SINGLE_FILE_EXTENSIONS:
            with suppress(InputError):  # reading the image reports it
                data_paths.update(list_image_files(path))
    return [path for path in listing.unsupported_paths if path not in data_paths]


def walk_images(directory: Path) -> Iterator[Path]:
    """Yield every file that looks like an image, at any depth, except in task directories."""
    pending, visited = [directory], set()
    while pending:
        current = pending.pop()
        if (real_path := current.resolve()) in visited or (current / "fingerprint.json").exists():
            continue
        visited.add(real_path)
        listing = list_directory(current)
        yield from (*listing.image_paths, *list_unsupported_images(listing))
        pending += (path for path in reversed(listing.subdirectories) if os.access(path, os.R_OK | os.X_OK))


def list_input_path(path: Path) -> DirectoryListing:
    """List a directory, or treat an image file as a directory that contains only that file."""
    if not path.is_file():
        return list_directory(path)
    if not get_image_format(path):
        raise make_no_images_error(path)
    return DirectoryListing([path], [])


def make_no_images_error(path: Path) -> InputError:
    return InputError(
        f"{path} contains no images. Pass a file, or a directory of files, with one of the extensions "
        f"{SUPPORTED_EXTENSIONS_TEXT}. For a detached header and its data file, pass the header."
    )


def group_label_paths(listing: DirectoryListing) -> dict[str, list[Path]]:
    """Group label maps and directories of masks by name."""
    paths_by_name = defaultdict(list)
    for path in listing.image_paths:
        paths_by_name[get_image_stem(path)].append(path)
    for directory in listing.subdirectories:
        if list_directory(directory).image_paths:
            paths_by_name[normalize_unicode(directory.name)].append(directory)
    return dict(sorted(paths_by_name.items()))


def may_be_dicom(path: Path) -> bool:
    """Whether to search `path` for DICOM. Raster images do not exclude it, since exports often have thumbnails."""
    if path.is_file():
        return not get_image_format(path)
    listing = list_directory(path)
    nested_paths = [image for directory in listing.subdirectories for image in list_directory(directory).image_paths]
    return all(map(is_raster_image, listing.image_paths + nested_paths))


def is_prediction_output(path: Path) -> bool:
    """Whether `predict` has written a provenance record for the file."""
    stem, extension = split_extension(path.name)
    return (path.parent / OUTPUT_MARKER / f"{stem if extension else path.stem}.json").exists()


def _contains_only_predictions(directory: Path) -> bool:
    if not os.path.isdir(directory / OUTPUT_MARKER):  # noqa: PTH112 (Path.is_dir raises without permission)
        return False
    return all(map(is_prediction_output, list_directory(directory, include_predictions=True).image_paths))


def get_unique_path(paths: list[Path], description: str) -> Path:
    if len(paths) > 1:
        raise InputError(f"{' and '.join(map(str, paths))} could each be {description}. Keep only one of them.")
    return paths[0]


def format_file_names(paths: Iterable[Path]) -> str:
    return format_name_list(sorted({path.name for path in paths}), _MAX_LISTED_FILE_NAMES)


def normalize_unicode(text: str) -> str:
    """Convert to NFC: macOS stores file names decomposed, whereas other systems and editors compose them."""
    return unicodedata.normalize("NFC", text)


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores letter case, Unicode normalization form and percent-encoding."""
    return normalize_unicode(unquote(name)).casefold()


def get_image_stem(path: Path) -> str:
    return normalize_unicode(split_extension(path.name)[0])


def get_any_image_stem(path: Path) -> str:
    """Like `get_image_stem`, but also remove the extension of an unsupported format."""
    return (
        get_image_stem(path) if get_image_format(path) else normalize_unicode(_UNSUPPORTED_EXTENSION.sub("", path.name))
    )


def is_dicom_name(path: Path) -> bool:
    return path.suffix.lower() in (".dcm", ".dicom", ".ima")


def remove_case_name(stem: str, case_name: str) -> str:
    """Return the file's qualifier: the stem without case name and image suffix, so `CT` for `pt1_CT_image`."""
    pairs = [pair for prefix, suffix in split_at_separators(stem) for pair in ((prefix, suffix), (suffix, prefix))]
    qualifier = next((remainder for name, remainder in pairs if name.casefold() == case_name.casefold()), stem)
    return _IMAGE_SUFFIX.sub("", qualifier)


def is_label_keyword(name: str) -> bool:
    return bool(re.fullmatch(_LABEL_KEYWORD, name, re.IGNORECASE))


def has_label_keyword(name: str) -> bool:
    return any(map(is_label_keyword, _SEPARATOR.split(name)))


def remove_label_prefix(stem: str) -> str:
    return _LABEL_PREFIX.sub("", stem)


def remove_label_suffix(stem: str) -> str:
    return _LABEL_SUFFIX.sub("", stem)


def split_at_separators(stem: str) -> list[tuple[str, str]]:
    """Return (prefix, suffix) for each separator that leaves both non-empty, shortest prefix first."""
    splits = [(stem[: match.start()], stem[match.end() :]) for match in _SEPARATOR.finditer(stem)]
    return [split for split in splits if all(split)]
