"""The Typer application. A command imports its libraries only when it runs."""

from typing import Annotated

import typer

from autoseg import __version__
from autoseg.cli import (
    compare,
    demo,
    evaluate,
    export,
    import_dicom,
    plan,
    predict,
    report,
    run,
    select,
    serve,
    status,
    train,
    update,
)

app = typer.Typer(
    help="Self-configuring medical image segmentation.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"autoseg {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(plan.plan)
app.command()(train.train)
app.command()(select.select)
app.command()(update.update)
app.command()(predict.predict)
app.command()(run.run)
app.command()(evaluate.evaluate)
app.command("import")(import_dicom.import_dicom)
app.command(cls=compare.ListOptionCommand)(compare.compare)
app.command()(export.export)
app.command()(report.report)
app.command()(serve.serve)
app.command()(status.status)
app.command()(demo.demo)
