"""Extracting commands from the documentation."""

import re
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def extract_commands(page_path):
    """The arguments of each `autoseg` command in the page's code blocks and inline code."""
    code = re.findall(r"```.*?```\n|`[^`\n]+`", page_path.read_text(encoding="utf-8"), flags=re.DOTALL)
    return re.findall(r"(?:^|`)autoseg ([a-z]+\b[^`#\n]*)", "".join(code), flags=re.MULTILINE)
