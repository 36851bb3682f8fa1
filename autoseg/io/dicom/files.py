"""Detection, parsing and pixel decoding of DICOM files, with corruption reported as `InputError`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from autoseg.core.errors import InputError
from autoseg.core.parallel import DICOM_LOCK
from autoseg.io.datasets.listing import list_directory

if TYPE_CHECKING:
    from pydicom import Dataset

_ROI_CONTOUR_SEQUENCE_TAG = 0x30060039
_PIXEL_DATA_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)
_UNDEFINED_LENGTH = 0xFFFFFFFF
_PREAMBLE_BYTES = 128
_DICOM_PREFIX = b"DICM"
# Baseline and extended JPEG. Other transfer syntaxes can be lossless.
_LOSSY_TRANSFER_SYNTAXES = ("1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51")
_STORAGE_UID_PREFIX = "1.2.840.10008.5.1.4.1.1."
MODALITY_BY_SOP_CLASS = {
    _STORAGE_UID_PREFIX + suffix: modality
    for modality, suffixes in {
        "CT": ("2", "2.1", "2.2"),
        "MR": ("4", "4.1", "4.4"),
        "PET": ("128", "128.1", "130"),
        "RTSTRUCT": ("481.3",),
        "SEG": ("66.4", "66.7"),
        "REG": ("66.1",),
    }.items()
    for suffix in suffixes
}


class UnreadableDicomError(InputError):
    """The header of the file at `path` could not be indexed."""

    code = "unreadable_dicom"

    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message)
        self.path = path

    def __reduce__(self) -> tuple[type, tuple[str, Path]]:
        return type(self), (str(self), self.path)


def find_dicom_files(root: Path) -> tuple[list[Path], list[UnreadableDicomError]]:
    """Return the DICOM files at or under `root`, and an error for each subdirectory that cannot be listed.

    Files are detected by their first bytes. Hidden files are skipped.
    """
    paths, directories = ([], [root]) if root.is_dir() else ([root], [])
    visited, errors = set(), []
    for directory in directories:
        if directory.resolve() in visited:  # symlinks may form a cycle
            continue
        visited.add(directory.resolve())
        try:
            directories += list_directory(directory, include_predictions=True).subdirectories
        except InputError as error:
            if directory == root:
                raise
            errors.append(UnreadableDicomError(str(error), directory / "*"))
            continue
        paths += [path for path in directory.iterdir() if not path.name.startswith(".")]
    return sorted(path for path in paths if path.is_file() and is_dicom_file(path)), errors


def is_dicom_file(path: Path) -> bool:
    if path.suffix.lower() == ".dcm":
        return True
    try:
        with path.open("rb") as stream:
            first_bytes = stream.read(_PREAMBLE_BYTES + len(_DICOM_PREFIX))
    except OSError:
        return True  # it may be a slice, so the patient in the same directory must fail
    # Older treatment planning systems write no preamble and start with an element of group 2 or 8, in either
    # byte order.
    has_no_preamble = first_bytes[:2] in (b"\x02\0", b"\x08\0", b"\0\x08") and b"1.2.840.10008." in first_bytes
    return first_bytes[_PREAMBLE_BYTES:] == _DICOM_PREFIX or has_no_preamble


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Hold `DICOM_LOCK` and convert exceptions to an `InputError` that names `path`.

    pydicom parses lazily and raises many exception types, so every access to a file's values needs this context.
    """
    try:
        with DICOM_LOCK, warnings.catch_warnings(action="ignore"):
            yield
    except InputError, MemoryError:
        raise
    except PermissionError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror}). Check its permissions.") from error
    except NotImplementedError as error:
        raise InputError(f"{path} cannot be decoded ({error}). Export it uncompressed.") from error
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{path} is truncated or corrupt ({cause}). Export it again.") from error


def read_dicom_header(path: Path) -> tuple[Dataset, bool]:
    """Return the elements before PixelData or ROIContourSequence, and whether the file has such bulk data."""
    from pydicom.filereader import read_partial

    has_bulk_data = False

    def is_bulk_data_tag(tag: int, *_: object) -> bool:
        nonlocal has_bulk_data
        has_bulk_data = int(tag) == _ROI_CONTOUR_SEQUENCE_TAG or int(tag) in _PIXEL_DATA_TAGS
        return has_bulk_data

    with path.open("rb") as stream:
        header = read_partial(stream, is_bulk_data_tag, force=True)
    return header, has_bulk_data


def read_dicom_file(path: Path) -> Dataset:
    from pydicom import dcmread
    from pydicom.dataelem import RawDataElement
    from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

    dataset = dcmread(path, force=True)
    for element in dataset.values():
        # pydicom returns a truncated value without raising.
        if isinstance(element, RawDataElement) and (len(element.value or b"") < element.length < _UNDEFINED_LENGTH):
            raise EOFError(f"end of file inside element {element.tag}")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit_vr, is_little_endian = dataset.original_encoding
        explicit_syntax = ExplicitVRLittleEndian if is_little_endian else ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if is_implicit_vr else explicit_syntax
    return dataset


@dataclass(frozen=True)
class FrameAttributes:
    """The attributes of one frame: per-frame functional groups first, then shared ones, then the top level."""

    datasets: tuple[Dataset, ...]

    def get(self, key: str | int) -> Any:
        """Return the value for a keyword or tag, or None if it is absent or empty."""
        for dataset in self.datasets:
            if key in dataset:
                value = dataset[key].value
                return None if value == "" else value
        return None

    def get_floats(self, keyword: str, multiplicity: int) -> np.ndarray:
        values = np.array(self.get(keyword) or (), dtype=float)
        if values.shape != (multiplicity,) or not np.isfinite(values).all():
            raise ValueError(f"{keyword} is {values.tolist()}, expected {multiplicity} finite numbers")
        return values

    def get_code_strings(self, keyword: str) -> set[str]:
        value = self.get(keyword) or ()
        return {value} if isinstance(value, str) else set(value)


def get_frame_attributes(dataset: Dataset) -> list[FrameAttributes]:
    def get_macro_items(group: Dataset) -> list[Dataset]:
        """Return the first item of each macro, and `group` itself for the macros that have several."""
        public_elements = (group[tag] for tag in group.keys() if not tag.is_private)  # noqa: SIM118
        return [*(element.value[0] for element in public_elements if element.VR == "SQ" and element.value), group]

    shared_groups = dataset.get("SharedFunctionalGroupsSequence", ())
    shared_items = [item for group in shared_groups for item in get_macro_items(group)]
    items_by_frame = [get_macro_items(group) for group in dataset.get("PerFrameFunctionalGroupsSequence", ())] or [[]]
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if len(items_by_frame) != frame_count:
        raise ValueError(f"NumberOfFrames is {frame_count}, but {len(items_by_frame)} frames have a position")
    return [FrameAttributes((*frame_items, *shared_items, dataset)) for frame_items in items_by_frame]


def get_lossy_compression(header: Dataset) -> dict[str, Any] | None:
    """Return None unless the pixels have undergone lossy compression; otherwise its ratio and method, if stated."""
    is_lossy_syntax = header.file_meta.get("TransferSyntaxUID") in _LOSSY_TRANSFER_SYNTAXES
    if header.get("LossyImageCompression") != "01" and not is_lossy_syntax:
        return None
    keywords = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
    return {keyword: header.get(keyword) for keyword in keywords if header.get(keyword)}
