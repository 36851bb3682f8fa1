"""`autoseg evaluate`."""

from collections.abc import Sequence
from operator import methodcaller
from pathlib import Path
from typing import Annotated

from typer import Option

import autoseg
from autoseg.cli import options
from autoseg.cli.output import exit_on_failures, print_result, serialize_schema


def evaluate(
    predictions: Annotated[
        list[Path],
        Option("--predictions", "-p", help="Predicted masks or RT Structure Sets. Repeat it to compare models."),
    ],
    references: Annotated[Path, Option("--references", "-r", help="Reference masks or RT Structure Sets.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Directory for the tables and the report. Default: PREDICTIONS/evaluation, "
            "or comparison in the first of several.",
        ),
    ] = None,
    tolerance: Annotated[float, Option(help="Surface Dice tolerance, in mm.")] = 2.0,
    aliases: Annotated[Path | None, Option(help="Alias file of ROI names, as `import` writes it.")] = None,
    images: Annotated[
        Path | None, Option("--images", "-i", help="The cases' images, for the report's overlays.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace edited or foreign output files.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Compute segmentation metrics of predictions against references."""
    errors: Sequence[Exception] = ()
    try:
        result = autoseg.evaluate(
            predictions if len(predictions) > 1 else predictions[0],
            references,
            output,
            tolerance_mm=tolerance,
            aliases=aliases,
            images=images,
            overwrite=overwrite,
        )
    except autoseg.IncompleteEvaluationError as error:
        result, errors = error.result, error.errors
    print_result(result, methodcaller("table"), serialize_schema, as_json)
    exit_on_failures(errors)
