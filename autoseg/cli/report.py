"""`autoseg report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import options
from autoseg.cli.output import print_result


def report(
    task: options.TaskArgument,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The HTML file. Default: report.html in the task directory.")
    ] = None,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write an HTML report of a task's data, training and results."""
    print_result(autoseg.report(task, output, workdir=workdir), str, str, as_json)
