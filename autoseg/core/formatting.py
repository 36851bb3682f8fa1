"""Parsing and formatting of quantities, CSV files and terminal tables."""

import csv
import html
import re
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path

from autoseg.core.errors import InputError
from autoseg.core.files import write_atomically

MISSING_VALUE = "–"

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_GIGABYTES_PER_UNIT = {"mb": 1e-3, "g": 1.0, "gb": 1.0, "gib": 2**30 / 1e9}
_QUANTITY_PATTERN = re.compile(r"\s*(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*")
_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def parse_seconds(text: str) -> float:
    return _parse_quantity(text, _SECONDS_PER_UNIT, "90s, 10min or 1h30min")


def parse_gigabytes(text: str) -> float:
    return _parse_quantity(text, _GIGABYTES_PER_UNIT, "8GB")


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.3g} min"
    return f"{seconds / 3600:.2g} h" if seconds < 36_000 else f"{seconds / 3600:.0f} h"


def format_number(value: float | None) -> str:
    """Format with three significant digits, or as an integer if 100 <= |value| < 1e7."""
    if value is None:
        return MISSING_VALUE
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value + 0.0:.3g}"


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write None as an empty cell, and prefix an apostrophe to text that a spreadsheet would run as a formula."""
    with (
        write_atomically(path) as partial_path,
        partial_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(map(_escape_formula, columns))
        writer.writerows(map(_escape_formula, row) for row in rows)


def format_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Right-align numeric columns and left-align the others. None is shown as a dash."""
    row_list = list(rows)
    padded_columns = []
    for index, heading in enumerate(columns):
        values = [row[index] for row in row_list]
        cells = [_format_cell(value) for value in (heading, *values)]
        justify = str.rjust if any(isinstance(value, Real) for value in values) else str.ljust
        width = max(map(len, cells))
        padded_columns.append([justify(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded_columns, strict=True))


def format_html_table(columns: Sequence[str], rows: Iterable[Sequence[object]], caption: str | None = None) -> str:
    """Format the cells of `format_table` for a notebook. All text is escaped, also against MathJax."""

    def format_element(tag: str, value: object) -> str:
        return f"<{tag}>{html.escape(_format_cell(value))}</{tag}>"

    header = "".join(format_element("th", heading) for heading in columns)
    body = "".join(f"<tr>{''.join(format_element('td', value) for value in row)}</tr>" for row in rows)
    return (
        f'<table class="tex2jax_ignore mathjax_ignore">{format_element("caption", caption) if caption else ""}'
        f"<thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
    )


def _parse_quantity(text: str, unit_factors: dict[str, float], examples: str) -> float:
    terms = _QUANTITY_PATTERN.findall(text.lower())
    if not _QUANTITY_PATTERN.sub("", text.lower()) and all(unit in unit_factors for _, unit in terms):
        total = sum(float(magnitude) * unit_factors[unit] for magnitude, unit in terms)
        if total > 0:
            return total
    raise InputError(f"{text!r} is not a positive amount with a unit. Write it like {examples}.")


def _escape_formula(value: object) -> object:
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_PREFIXES) or value[:1] in tuple("\t\r\n")):
        return f"'{value}"
    return value


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.2f}"
    # Control characters would break the line or send escape codes to the terminal.
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))
