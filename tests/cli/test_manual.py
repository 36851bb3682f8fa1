import re

import pytest
import typer

from autoseg.cli.app import app
from docs.generate_reference import NOTICE, REFERENCE_DIRECTORY, generate_plan_page, generate_python_page
from tests.cli.manual import REPOSITORY_ROOT, extract_commands

PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")])


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.relative_to(REPOSITORY_ROOT).as_posix())
def test_documented_commands_options_and_links_exist(page_path):
    commands_by_name = typer.main.get_command(app).commands
    for command in extract_commands(page_path):
        flags = {flag for parameter in commands_by_name[command.split()[0]].params for flag in parameter.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", command)) <= flags | {"--help"}, command
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text(encoding="utf-8")):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(encoding="utf-8"), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("name", "generate_page"), [("python-api", generate_python_page), ("plan", generate_plan_page)]
)
def test_generated_reference_matches_the_source(name, generate_page):
    page = (REFERENCE_DIRECTORY / f"{name}.md").read_text(encoding="utf-8")
    assert page.split() == " ".join([NOTICE, *generate_page()]).split(), "Run `make docs`."


def test_cli_reference_lists_every_option():
    """The text is not compared, since its format depends on Typer's version."""
    page = (REFERENCE_DIRECTORY / "cli.md").read_text(encoding="utf-8")
    sections_by_name = {section.partition("`")[0]: section for section in page.split("## `autoseg ")}
    missing_flags = [
        (name, flag)
        for name, command in typer.main.get_command(app).commands.items()
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("--") and flag not in sections_by_name.get(name, "")
    ]
    assert not missing_flags, "Run `make docs`."
