"""`import_dicom`: convert a DICOM export to a dataset."""

from collections.abc import Sequence
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.io.dicom.import_result import ImportResult
from autoseg.io.dicom.import_state import check_import_directory
from autoseg.io.dicom.importer import import_dicom_directory
from autoseg.workspace.paths import PathLike


def import_dicom(
    tree: PathLike,
    dataset: PathLike,
    *,
    channels: Sequence[str] | None = None,
    aliases: PathLike | None = None,
    key: PathLike | None = None,
    overwrite: bool = False,
) -> ImportResult:
    """Convert DICOM series with RTSTRUCT or SEG files to a pseudonymized dataset.

    Each contoured series is a case. A call adds to `dataset`: it keeps the cases of other exports and everything that
    the user added or edited, and rewrites only the files whose sources have changed. CT is written in
    Hounsfield units and PET in body-weight SUV, each on its native grid.

    Args:
        tree: The directory to search recursively for DICOM files. It is never modified.
        dataset: The output directory: new, empty, or written by a previous import.
        channels: Channel names such as `["CT", "PET"]`. Labels are written on the grid of the first. By default,
            every modality that is aligned with a structure set, the most often contoured one first.
        aliases: The JSON file that maps ROI names to structure names. Default: `<dataset>.aliases.json`.
        key: The JSON file that maps case names to patient IDs. Default: `<dataset>.key.json`. Both files may
            identify patients and must be outside `dataset`.
        overwrite: Make the cases of `tree` equal to their sources, discarding edits and previously imported masks.

    Returns:
        The output paths, channel and structure names, and one row per case. A case that fails does not raise;
        it is listed in `failures`.

    Raises:
        InputError: If a path, a channel name or the alias file is invalid, if `tree` has no structure set with its
            series, or if another import is writing `dataset`.
    """
    dicom_directory, dataset_directory = Path(tree), Path(dataset).resolve()
    alias_path = Path(aliases or dataset_directory.with_name(f"{dataset_directory.name}.aliases.json"))
    key_path = Path(key or dataset_directory.with_name(f"{dataset_directory.name}.key.json"))
    _check_paths(dicom_directory, dataset_directory, alias_path, key_path)
    _check_channel_names(channels or ())
    return import_dicom_directory(dicom_directory, dataset_directory, channels, alias_path, key_path, overwrite)


def _check_paths(dicom_directory: Path, dataset_directory: Path, alias_path: Path, key_path: Path) -> None:
    if not dicom_directory.is_dir():
        raise InputError(f"{dicom_directory} is not a directory. Specify the directory that contains the DICOM export.")
    for path in (dataset_directory, alias_path, key_path):
        if path.resolve().is_relative_to(dicom_directory.resolve()):
            raise InputError(
                f"{path} is inside the input directory {dicom_directory}, which is never modified. "
                "Choose a path outside it."
            )
    for path in (dicom_directory, alias_path, key_path):
        if path.resolve().is_relative_to(dataset_directory):
            raise InputError(
                f"{path} may identify patients and is inside the dataset {dataset_directory}. Choose a path outside it."
            )
    check_import_directory(dataset_directory)


def _check_channel_names(channels: Sequence[str]) -> None:
    if not all(channels) or len({name.casefold() for name in channels}) < len(channels):
        raise InputError(f"channels must be non-empty, unique names, got {list(channels)}.")
