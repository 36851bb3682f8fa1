"""Sphinx configuration. The source directory is the repository root, so that links also work on a git host."""

from autoseg import __version__

project = "autoseg"
release = __version__
extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "autoseg_*"]
nitpicky = True
myst_heading_anchors = 3
highlight_language = "text"
html_theme = "furo"
