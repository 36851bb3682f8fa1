from typer.testing import CliRunner

import autoseg
from autoseg.cli.app import app


def test_version_option_prints_package_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"autoseg {autoseg.__version__}\n")
