"""`autoseg demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import autoseg
from autoseg.cli import options, output


def demo(
    folder: Annotated[Path, Argument(help="The directory for the phantoms and results.")] = Path("autoseg_demo"),
    device: options.DeviceOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Generate phantoms, then plan, train, predict and evaluate."""
    result = autoseg.demo(folder, device=device)
    output.print_result(result, lambda summary: summary.table(), output.serialize_schema, as_json)
