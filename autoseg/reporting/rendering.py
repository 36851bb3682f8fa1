"""Rendering a self-contained HTML page from a template that extends base.html."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from autoseg.core.formatting import format_number


def render_page(
    package: str,
    template_name: str,
    context: Mapping[str, Any],
    filters: Iterable[Callable[..., str]],
    script_name: str | None = None,
) -> str:
    """Render a template of `package`. The page's Content-Security-Policy allows no script but `script_name`."""
    from autoseg.visualization.charts import create_svg_renderer  # imports matplotlib

    loader = ChoiceLoader([PackageLoader(package), PackageLoader("autoseg.reporting")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {function.__name__: function for function in (encode_base64, format_number, *filters)}

    def read_source(name: str) -> str:
        return loader.get_source(environment, name)[0].replace("\r", "")  # browsers hash a script without CR

    script = read_source(script_name) if script_name else ""
    with create_svg_renderer() as renderer:
        environment.globals |= {**context, "renderer": renderer}  # imported macros see only globals
        return environment.get_template(template_name).render(
            style=read_source("page.css"),
            script=script,
            script_digest=encode_base64(hashlib.sha256(script.encode()).digest()),
        )


def encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
