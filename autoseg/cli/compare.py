"""`autoseg compare`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option
from typer.core import TyperCommand

import autoseg
from autoseg.cli import options, output

if TYPE_CHECKING:
    from autoseg.api.compare import CompareResult


class ListOptionCommand(TyperCommand):
    """Parses `--channels A B` as `--channels A --channels B`, since an option takes a fixed number of values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        is_channel_list = False
        for argument in args:
            if argument.startswith("-"):
                is_channel_list = argument.partition("=")[0] == "--channels"
            elif is_channel_list and expanded_args[-1] != "--channels":
                expanded_args.append("--channels")
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


def compare(
    task: options.TaskArgument,
    channels: Annotated[list[str], Option(help="The combinations, after the task: CT,PET CT,MR PET,MR.")],
    average: Annotated[
        list[str] | None,
        Option(help="An ensemble, such as CT,PET+CT,MR, or none. Repeatable. Default: all that omit a channel."),
    ] = None,
    configuration: Annotated[str | None, Option(help="2d or 3d. Default: the recommended one.")] = None,
    device: options.DeviceOption = None,
    overwrite: options.OverwriteOption = False,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Train combinations of channels on the same folds, and compare their metrics."""
    result = autoseg.compare(
        task,
        channels,
        averages=[text.split("+") for text in average if text != "none"] if average else None,
        configuration=configuration,
        device=device,
        overwrite=overwrite,
        workdir=workdir,
    )
    output.print_result(result, format_text, to_json, as_json)


def format_text(result: CompareResult) -> str:
    from autoseg.reporting.sections.comparison import format_comparison

    tables, state = format_comparison(result.study, result.units), "Compared" if result.is_new else "Compared already"
    return f"{tables}\n\n{state}. The tables are in {result.folder}, and the charts in {result.report}."


def to_json(result: CompareResult) -> dict[str, Any]:
    return {
        "folder": result.folder,
        "study": output.serialize_schema(result.study),
        "is_new": result.is_new,
        "report": result.report,
        "units": result.units.to_dict(),
    }
