"""Printing results as text or as JSON."""

import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from autoseg.schemas.versioning import VersionedSchema


def print_result[Value](
    result: Value, format_text: Callable[[Value], str], to_json: Callable[[Value], Any], as_json: bool
) -> None:
    """`to_json` returns JSON values and paths. Any other object raises TypeError, so that no field is implicit."""
    typer.echo(json.dumps(to_json(result), default=os.fspath, indent=2) if as_json else format_text(result))


def serialize_schema(schema: VersionedSchema) -> dict[str, Any]:
    """The stored form of `schema`, without its format name and version."""
    return {key: value for key, value in schema.to_json().items() if key not in ("format", "version")}


def exit_on_failures(failures: Sequence[object]) -> None:
    for failure in failures:
        typer.echo(f"Error: {failure}", err=True)
    if failures:
        raise typer.Exit(1)
