import ntpath
from urllib.parse import unquote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from autoseg.core.errors import InputError
from autoseg.core.files import (
    compute_content_hash,
    encode_file_name,
    read_json,
    remove_partial_files,
    write_atomically,
    write_text,
)


def test_interrupted_write_leaves_only_previous_file(tmp_path):
    path = tmp_path / "new" / "x.nii.gz"
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as partial_path:
        partial_path.write_text("half")
        assert partial_path.name.startswith(".")
        assert partial_path.name.endswith(".nii.gz")
        raise KeyboardInterrupt
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "old"


def test_partial_file_of_killed_writer_is_removed(tmp_path):
    write_text(tmp_path / "kept", "")
    unfinished_write = write_atomically(tmp_path / "deep" / "x")
    unfinished_write.__enter__().touch()
    remove_partial_files(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["deep", "kept"]


@given(st.text(min_size=1))
@example("..")
@example("../a%2Fb\\c ")
def test_encoded_file_name_is_one_reversible_visible_component(text):
    name = encode_file_name(text)
    assert unquote(name) == text
    assert not name.startswith(".")
    assert not set(name) & set("/\\\0")


def test_content_hash_depends_on_values_but_not_on_key_order():
    assert compute_content_hash({"a": 1, "b": 2}) == compute_content_hash({"b": 2, "a": 1})
    assert compute_content_hash({"a": 1, "b": 2}) != compute_content_hash({"a": 2, "b": 1})


@pytest.mark.parametrize(("content", "message"), [(b'{\n"a": }', "line 2"), (b'"Zo\xeb"', "UTF-8")])
def test_invalid_json_is_rejected(tmp_path, content, message):
    (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_json(tmp_path / "x.json")


@pytest.mark.parametrize("name", ["CON", "nul", "Aux.left", "COM1", "LPT9 .x"])
def test_windows_device_names_are_encoded(name):
    assert not ntpath.isreserved(f"{encode_file_name(name)}.nii.gz")
    assert unquote(encode_file_name(name)) == name
    assert encode_file_name("CONTOUR") == "CONTOUR"


def test_repeated_json_key_is_rejected(tmp_path):
    (tmp_path / "x.json").write_text('{"labels": {"liver": 1, "tumor": 2, "liver": 3}}')
    with pytest.raises(InputError, match='"liver" twice'):
        read_json(tmp_path / "x.json")
