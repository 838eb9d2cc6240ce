"""Sphinx's settings. The repository is the source directory, so links also work on GitHub."""

import sys
from importlib.metadata import version as get_version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project = "bayes_cnb"
release = get_version("bayes-cnb")
root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "docs/*.md", "docs/reference/*", "notebooks/*.ipynb"]

extensions = [
    "cyclopts.ext.sphinx",
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "equations",
    "links",
]
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3
smartquotes_action = "qe"  # "--flag" must not become a dash
nb_execution_mode = "off"  # the tests run the notebooks

default_role = "literal"
autodoc_typehints = "none"  # the docstrings give the types
autodoc_preserve_defaults = True
napoleon_use_param = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_math_renderer = "mathml"
html_static_path = ["_site/manual.css"]
html_css_files = ["manual.css"]
html_extra_path = ["_site/index.html"]
html_show_copyright = False
html_copy_source = False


def format_separators(app, kind, name, value, options, lines):
    """Replace the two hyphens that Napoleon writes before a description with a dash."""
    lines[:] = [line.replace(" -- ", " – ") for line in lines]


def setup(app):
    app.connect("autodoc-process-docstring", format_separators, priority=600)
