"""Recognition of the files that autoseg wrote, and of later edits of their masks, by a private checksum."""

import hashlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydicom import Dataset

MANUFACTURER = "autoseg"  # also the private creator
STRUCTURE_SET_LABEL = "autoseg"
CONTENT_DESCRIPTION = "Automatic, unapproved; not for clinical use"
_GROUP, _ELEMENT_OFFSET = 0x0009, 0x01


def _compute_checksum(values: Iterable[bytes]) -> str:
    """Hash ContourData or PixelData values. Their padding depends on the writer, so it is excluded."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.rstrip(b"\0 ") + b"\n")
    return digest.hexdigest()


def set_checksum(dataset: Dataset, values: Iterable[bytes]) -> None:
    dataset.private_block(_GROUP, MANUFACTURER, create=True).add_new(_ELEMENT_OFFSET, "LO", _compute_checksum(values))


def has_unedited_masks(
    dataset: Dataset, algorithms: set[str | None], read_values: Callable[[], Iterable[bytes]]
) -> bool:
    """Return whether `dataset` is autoseg's result with unchanged masks, also after a planning system exported it.

    Args:
        dataset: An RTSTRUCT or SEG.
        algorithms: Its values of ROIGenerationAlgorithm or SegmentAlgorithmType, which decide if it has no checksum.
        read_values: Returns its ContourData or PixelData values.
    """
    if (checksum := _get_checksum(dataset)) is not None:
        return checksum == _compute_checksum(read_values())
    if str(dataset.get("Manufacturer")).casefold() == MANUFACTURER:
        return algorithms.isdisjoint(("MANUAL", "SEMIAUTOMATIC"))
    return algorithms == {"AUTOMATIC"} and _has_own_description(dataset)


def _has_own_description(dataset: Dataset) -> bool:
    """A planning system replaces Manufacturer, but usually keeps the label or the description."""
    descriptions = (str(dataset.get(keyword)) for keyword in ("StructureSetDescription", "ContentDescription"))
    has_own_label = dataset.get("StructureSetLabel") == STRUCTURE_SET_LABEL
    return has_own_label or any(CONTENT_DESCRIPTION in description for description in descriptions)


def _get_checksum(dataset: Dataset) -> str | None:
    """Return the stored checksum. Version 0.1 wrote none, and de-identification removes it."""
    try:
        value = dataset.get_private_item(_GROUP, _ELEMENT_OFFSET, MANUFACTURER).value
    except KeyError:
        return None
    return value.decode("ascii") if isinstance(value, bytes) else value
