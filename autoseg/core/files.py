"""Atomic writes, JSON files, portable file names and content hashes."""

import hashlib
import json
import math
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autoseg.core.errors import InputError

PARTIAL_PREFIX = ".partial-"
# The subdirectory that marks an output directory of `predict`, and holds its provenance records.
OUTPUT_MARKER = ".autoseg"

_UNSAFE_FILE_NAME_PATTERN = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^[. ]|[. ]$')
# Windows opens a device for these names, with any extension.
_RESERVED_FILE_NAME_PATTERN = re.compile(r"(?:CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(?:COM|LPT)[0-9¹²³]) *(?:\.|$)", re.I)
_NUMBER_LIST_PATTERN = re.compile(r"\[\n[-+\d\s.,e]+\]")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the extension of `path`, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{''.join(path.suffixes[-2:])[-20:]}")
    try:
        yield partial_path
        with partial_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def read_json(path: Path) -> Any:
    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):  # json would keep only the last value
            key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise InputError(f'{path} lists "{key}" twice in one object. Merge the entries.')
        return content

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. Correct that line."
        ) from error
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as UTF-8 text: {error}") from error


def write_json(path: Path, value: Any) -> None:
    """Write indented JSON, with each list of numbers on one line."""
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    write_text(path, _NUMBER_LIST_PATTERN.sub(lambda match: json.dumps(json.loads(match[0])), text) + "\n")


def remove_partial_files(directory: Path, recursive: bool = True, older_than_seconds: float = -math.inf) -> None:
    """Remove the temporary files of killed writers.

    Hold the lock on `directory`, or set `older_than_seconds` to keep files that are still being written.
    """
    for partial_path in (directory.rglob if recursive else directory.glob)(f"{PARTIAL_PREFIX}*"):
        with suppress(FileNotFoundError):
            if time.time() - partial_path.stat().st_mtime > older_than_seconds:
                partial_path.unlink()


def encode_file_name(text: str) -> str:
    """Encode `text` as one path component that is valid on any system. `urllib.parse.unquote` decodes it."""
    name = _UNSAFE_FILE_NAME_PATTERN.sub(lambda match: f"%{ord(match[0]):02X}", text)
    return f"%{ord(name[0]):02X}{name[1:]}" if _RESERVED_FILE_NAME_PATTERN.match(name) else name


def find_name_errors(names: Iterable[str]) -> list[str]:
    """Report names with invalid UTF-8. Python decodes those bytes as surrogates, which JSON records would corrupt."""
    return [f"{name}: this name is not valid UTF-8. Rename it." for name in names if re.search("[\udc80-\udcff]", name)]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file, in hexadecimal."""
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Restore the file, or its permissions.") from error


def has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and compute_file_digest(path) == digest


def compute_content_hash(*parts: Any) -> str:
    """Hash JSON values and pydantic models to 24 hexadecimal digits.

    The hash of a model depends on its field names. `schemas.versioning.compute_config_hash` does not.
    """
    text = json.dumps(parts, sort_keys=True, default=lambda model: model.model_dump(mode="json"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]
