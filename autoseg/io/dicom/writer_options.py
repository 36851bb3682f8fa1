"""What a caller can set in the RTSTRUCT and SEG files that autoseg writes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from autoseg.core.errors import InputError

MAX_LONG_STRING_BYTES = 64  # the limit of the VR LO


@dataclass(frozen=True)
class WriterOptions:
    """Traceability, local conventions and review flags. Text is truncated to the limit of its VR.

    Attributes:
        model_name: The name of the model that made the segmentation.
        model_version: Its version.
        model_hash: The digest of its weights.
        roi_names: The ROI name to write, by structure name. The ROI type follows the structure name.
        roi_colors: 8-bit RGB by structure name.
        roi_descriptions: ROIDescription or SegmentDescription by structure name.
        review_flags: Messages for the reviewer, written to StructureSetDescription or ImageComments.
        superseded_uid: The SOPInstanceUID of an earlier result that this one replaces.
        uid_seed: If set, the new UIDs are a function of it, the source series and the format. Otherwise they are
            random. It must change whenever the content does.
        created: The creation date and time. Default: now.
    """

    model_name: str = ""
    model_version: str = ""
    model_hash: str = ""
    roi_names: Mapping[str, str] = field(default_factory=dict)
    roi_colors: Mapping[str, Sequence[int]] = field(default_factory=dict)
    roi_descriptions: Mapping[str, str] = field(default_factory=dict)
    review_flags: Sequence[str] = ()
    superseded_uid: str = ""
    uid_seed: str | None = None
    created: datetime | None = None

    def get_roi_name(self, structure_name: str) -> str:
        return self.roi_names.get(structure_name, structure_name)


def check_roi_names(names: Iterable[str]) -> None:
    """Raise `InputError` if DICOM cannot encode one of `names`, or if two differ only in case."""
    seen_names = set()
    for name in names:
        if not name.strip() or len(name.encode()) > MAX_LONG_STRING_BYTES or "\\" in name or not name.isprintable():
            raise InputError(
                f"DICOM cannot encode the structure name {name!r}. Rename it to 1 to {MAX_LONG_STRING_BYTES} "
                "bytes of printable characters with no backslash, or write NIfTI."
            )
        if name.strip().casefold() in seen_names:
            raise InputError(f"Two structures have the ROI name {name!r}. Give each a unique name.")
        seen_names.add(name.strip().casefold())
