"""`autoseg import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import autoseg
from autoseg.cli import options, output

if TYPE_CHECKING:
    from autoseg.io.dicom.import_result import ImportResult


def import_dicom(
    tree: Annotated[Path, Argument(help="Directory of DICOM series with RTSTRUCT or SEG, searched recursively.")],
    dataset: Annotated[Path, Argument(help="Output dataset directory.")],
    channels: options.ChannelsOption = None,
    aliases: Annotated[
        Path | None, Option(help="File that maps ROI names to structure names. Default: DATASET.aliases.json.")
    ] = None,
    key: Annotated[
        Path | None, Option(help="File that maps case names to patient IDs. Default: DATASET.key.json.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace edited files of the cases in TREE with their DICOM sources.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Convert a DICOM export to a dataset, or add it to one."""
    result = autoseg.import_dicom(
        tree, dataset, channels=options.split_names(channels), aliases=aliases, key=key, overwrite=overwrite
    )
    output.print_result(result, format_text, to_json, as_json)
    output.exit_on_failures(result.failures)


def format_text(result: ImportResult) -> str:
    return (
        f"{result.table()}\n\nDataset: {result.dataset}. To rename, merge or exclude structures, edit "
        f"{result.aliases} and import again. Keep {result.key} private: it contains the patient IDs."
    )


def to_json(result: ImportResult) -> dict[str, Any]:
    return result.to_json()
