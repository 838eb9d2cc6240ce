"""A Sphinx extension that adds the links that would clutter the Markdown sources on GitHub."""

import re
from functools import cache
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.osutil import relative_uri

import bayes_cnb

_DOCS_DIRECTORY = Path(__file__).parents[1]
# Matches `name`, `assessment.name` and `model.name(arguments)`.
_MENTION = r"(?:bayes_cnb\.)?(?:assessment\.|pymc\.|model\.)?(\w+)(?:\(.*\))?"


@cache
def get_public_names() -> dict[str, str]:
    """Return the qualified name for each public name. The estimator's methods take precedence."""
    modules = bayes_cnb, bayes_cnb.assessment, bayes_cnb.pymc
    names = {name: f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    methods = [name for name in vars(bayes_cnb.CensoredNaiveBayes) if not name.startswith("_")]
    return names | {name: f"bayes_cnb.CensoredNaiveBayes.{name}" for name in methods}


def resolve_mention(code: str) -> str | None:
    """Return the qualified name of the public object that the inline `code` refers to, if any."""
    match = re.fullmatch(_MENTION, code)
    if match and code.startswith("assessment."):
        return f"bayes_cnb.assessment.{match[1]}"
    return match and get_public_names().get(match[1])


@cache
def find_mentions(path: Path) -> set[str | None]:
    """Return the qualified names of the objects in a guide's inline code and calls."""
    text = path.read_text(encoding="utf-8")
    inline_code = re.findall(r"(?<!`)`([^`\n]+)`", text)
    calls = re.findall(r"((?:assessment\.)?\w+)\(", text)
    return {resolve_mention(code) for code in inline_code + calls}


def link_to_reference(app: Sphinx, doctree: nodes.document) -> None:
    """Link inline code that names a public object to its reference entry."""
    if app.env.docname.startswith("docs/reference/"):  # there, such code is usually a parameter
        return
    for literal in list(doctree.findall(nodes.literal)):
        target = resolve_mention(literal.astext())
        if target and isinstance(literal.parent, nodes.paragraph):
            attributes = {"refdomain": "py", "reftype": "obj", "reftarget": target}
            literal.replace_self(addnodes.pending_xref("", literal.deepcopy(), **attributes))


def link_to_guides(
    app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]
) -> None:
    """Append to a docstring the guides that mention its object."""
    paths = sorted(_DOCS_DIRECTORY.glob("*.md"))
    links = [f":doc:`/docs/{path.stem}`" for path in paths if name in find_mentions(path)]
    if links:
        lines += ["", f"Guides: {', '.join(links)}.", ""]


def link_to_notebook(app: Sphinx, doctree: nodes.document) -> None:
    """Insert a download link below the title of a notebook."""
    path = app.env.doc2path(app.env.docname)
    if path.suffix == ".ipynb":
        link = addnodes.download_reference("", "Download this notebook", reftarget=path.name)
        doctree.next_node(nodes.section).insert(1, nodes.paragraph("", "", link))


def link_to_images(app: Sphinx, doctree: nodes.document, docname: str) -> None:
    """Link each image to its file, which a browser can enlarge."""
    for image in list(doctree.findall(nodes.image)):
        _, file_name = app.env.images[image["uri"]]
        uri = relative_uri(app.builder.get_target_uri(docname), f"_images/{file_name}")
        link = nodes.reference("", "", image.deepcopy(), refuri=uri, reftitle="Enlarge")
        image.replace_self(link)


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", link_to_guides, priority=600)  # after Napoleon
    app.connect("doctree-read", link_to_reference)
    app.connect("doctree-read", link_to_notebook, priority=400)  # before downloads are collected
    app.connect("doctree-resolved", link_to_images)
