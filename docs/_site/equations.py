"""A Sphinx extension that renders GitHub's math syntax as MathML, which needs no script.

Inline math is $`x`$, and an equation is a `math` code block. Its label is the paragraph before it:

    <a id="eq-name"></a>[(name)](#eq-name)
"""

import re

from docutils import nodes
from math_core import LatexToMathML
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

_CONVERTER = LatexToMathML()


def convert_anchors(app: Sphinx, docname: str, source: list[str]) -> None:
    """Replace equations' HTML anchors with MyST targets, so that links to them are checked."""
    source[0] = re.sub(r'^<a id="(eq-[\w-]+)"></a>', r"(\1)=\n", source[0], flags=re.MULTILINE)


def visit_inline_math(translator: HTML5Translator, node: nodes.math) -> None:
    latex = node.astext().strip("`")
    mathml = _CONVERTER.convert_with_local_state(latex, displaystyle=False)
    translator.body.append(f"{mathml}&NoBreak;")  # keeps punctuation on the same line
    raise nodes.SkipNode


def visit_math_block(translator: HTML5Translator, node: nodes.math_block) -> None:
    mathml = _CONVERTER.convert_with_local_state(node.astext(), displaystyle=True)
    translator.body.append(f"{translator.starttag(node, 'div', CLASS='equation')}{mathml}</div>")
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("source-read", convert_anchors)
    app.add_html_math_renderer("mathml", (visit_inline_math, None), (visit_math_block, None))
