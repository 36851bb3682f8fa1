import csv

import numpy as np
import pytest

from autoseg.core.formatting import format_duration, format_number, format_table, parse_seconds, write_csv


def round_trip_csv(tmp_path, columns, rows):
    write_csv(tmp_path / "table.csv", columns, rows)
    with (tmp_path / "table.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream))


@pytest.mark.parametrize(
    ("text", "expected"), [("90s", "90 s"), ("1h30min", "90 min"), ("2.5h", "2.5 h"), ("5d", "120 h")]
)
def test_duration_is_parsed_and_formatted(text, expected):
    assert format_duration(parse_seconds(text)) == expected


@pytest.mark.parametrize(("value", "expected"), [(None, "–"), (0.12345, "0.123"), (12345.6, "12346"), (-0.0, "0")])
def test_number_is_formatted_with_three_significant_digits(value, expected):
    assert format_number(value) == expected


@pytest.mark.parametrize("name", ["=1+1", "+node", "-ve", "@SUM(A1)", " =1+1", "\tx", "\rx", "＝1+1"])
def test_csv_escapes_formula_prefixes(tmp_path, name):
    assert round_trip_csv(tmp_path, [name], [[name]]) == [[f"'{name}"], [f"'{name}"]]


def test_csv_preserves_other_text(tmp_path):
    names = ["a,=b", 'the "left"', "two\nlines", "two\rlines", "Rückenmark", "<b>", ""]
    assert round_trip_csv(tmp_path, names, [names]) == [names, names]


def test_csv_preserves_numbers_and_writes_none_as_empty(tmp_path):
    row = [-1, -0.25, np.float64(-1.5), np.float32(0.5), None]
    assert round_trip_csv(tmp_path, "abcde", iter([row]))[1] == ["-1", "-0.25", "-1.5", "0.5", ""]


def test_failed_csv_write_keeps_previous_file(tmp_path):
    round_trip_csv(tmp_path, ["old"], [])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "table.csv", ["new"], ([1 / divisor] for divisor in (1, 0)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old\n"]


def test_table_aligns_text_left_and_numbers_right():
    table = format_table(["name", "dice", "n"], [["brainstem", 91.256, 12], ["eye", None, 3]])
    assert table.splitlines() == ["name        dice   n", "brainstem  91.26  12", "eye            -   3"]


def test_table_escapes_control_characters():
    assert format_table(["name"], [["a\n\x1b[2J"]]) == "name\na\\n\\x1b[2J"


def test_table_without_rows_has_only_header():
    assert format_table(["a", "b"], []) == "a  b"
