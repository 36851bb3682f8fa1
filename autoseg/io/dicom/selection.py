"""The choice among the structure files of one scan, by approval and date."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autoseg.core.errors import InputError
from autoseg.core.names import UNION_PREFIX, standardize_name
from autoseg.io.dicom.files import read_dicom_file, translate_read_errors
from autoseg.io.dicom.structure_file import StructureFile

# Maps an ROI name to a structure name, or to None to exclude the ROI.
type RoiRenamer = Callable[[str], str | None]


@dataclass(frozen=True)
class StructureSelection:
    files: list[StructureFile]  # no two have a structure in common
    reasons: list[str]  # sentences that explain the choice; empty if there was none to make


def get_structure_names(file: StructureFile, rename: RoiRenamer) -> set[str]:
    return {name.removeprefix(UNION_PREFIX) for name in map(rename, file.roi_names.values()) if name}


def select_structure_files(
    files: Sequence[StructureFile],
    rename: RoiRenamer = standardize_name,
    *,
    series_uid: str | None = None,
    allow_predictions: bool = False,
) -> StructureSelection:
    """Choose the files that label one scan.

    A rejected file is never chosen. Of files that share a structure, only one is: an approved one first, then one that
    was drawn on `series_uid` itself, then the later. Files that share no structure are all chosen.

    Args:
        files: The RTSTRUCT and SEG files of the scan.
        rename: Maps an ROI name to a structure name, or to None to ignore the ROI.
        series_uid: The series that the labels are for, if some files were drawn on other channels.
        allow_predictions: Whether autoseg's own unedited results can be chosen.

    Raises:
        InputError: If two files share a structure and neither takes precedence.
    """
    usable_files, reasons = [], []
    for file in files:
        if file.approval_status == "REJECTED":
            reasons.append(f"Skipped {file.path}: it is rejected.")
        elif file.is_unedited_prediction and not allow_predictions:
            reasons.append(f"Skipped {file.path}: it is autoseg's own result, neither edited nor approved.")
        elif get_structure_names(file, rename):
            usable_files.append(file)

    def get_rank(file: StructureFile) -> tuple[bool, bool, str]:
        return file.is_approved, series_uid in file.referenced_series_uids, file.timestamp

    selected_names: dict[StructureFile, set[str]] = {}
    for file in sorted(usable_files, key=get_rank, reverse=True):
        names = get_structure_names(file, rename)
        preferred_file = next((other for other, other_names in selected_names.items() if names & other_names), None)
        if preferred_file is None:
            selected_names[file] = names
            continue
        if preferred_file.is_approved != file.is_approved:
            cause = "is approved"
        elif get_rank(preferred_file)[1] != get_rank(file)[1]:
            cause = "was drawn on the first channel"
        elif is_later(preferred_file.timestamp, file.timestamp):
            cause = "is later"
        elif _are_copies(preferred_file, file):
            cause = "is identical"
        else:
            raise InputError(
                f"{preferred_file} and {file} both have {', '.join(sorted(names & selected_names[preferred_file]))}, "
                "and neither approval nor date decides between them. Approve or remove one."
            )
        reasons.append(f"Skipped {file} with {', '.join(sorted(names))}: {preferred_file.path} {cause}.")
    selected_files = [file for file in files if file in selected_names]
    if selected_files and (reasons or len(selected_files) > 1):
        reasons.insert(0, f"Using {' and '.join(map(str, selected_files))}.")
    return StructureSelection(selected_files, reasons)


def _are_copies(first: StructureFile, second: StructureFile) -> bool:
    """Compare the datasets, because each transfer rewrites the file meta information."""
    with translate_read_errors(second.path):
        return first.uid == second.uid and read_dicom_file(first.path) == read_dicom_file(second.path)


def is_later(first_timestamp: str, second_timestamp: str) -> bool:
    """Compare at the precision that both have, so that a missing date or time decides nothing."""
    length = min(len(first_timestamp), len(second_timestamp))
    return first_timestamp[:length] > second_timestamp[:length]
