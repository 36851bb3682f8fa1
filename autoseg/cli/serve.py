"""`autoseg serve`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from autoseg.cli import options


def serve(
    config_path: Annotated[Path, Argument(metavar="CONFIG", help="The node's TOML file.")],
    check: Annotated[bool, Option("--check", help="Validate the file and load the models, then exit.")] = False,
    device: options.DeviceOption = None,
    workdir: options.WorkdirOption = None,
) -> None:
    """Run a DICOM node that segments received series and sends the contours."""
    from autoseg.serving.node import Node
    from autoseg.workspace.paths import resolve_work_directory

    node = Node(config_path, resolve_work_directory(workdir), device)
    for route in node.routes:
        channels = ", ".join(channel.name for channel in route.predictor.channels)
        typer.echo(f"Route {route.config.key}: called as {route.called_ae_title}, with channels {channels}.")
    if not check:
        node.run()
