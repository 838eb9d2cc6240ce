"""Build the manual, and check its pages in Chromium."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from bayes_cnb.priors.smooth import hyperparameters

ROOT = Path(__file__).parents[1]
A4_CONTENT_WIDTH = 718  # CSS pixels, inside Chromium's default margins

# Returns the text of each matching element whose content is wider than its box or the viewport.
FIND_CLIPPED = """elements => elements
    .filter(element => element.scrollWidth > element.clientWidth + 1
        || element.getBoundingClientRect().right > innerWidth + 1)
    .map(element => element.textContent.slice(0, 80))"""


@pytest.fixture(scope="session")
def site_directory(tmp_path_factory, worker_id):
    """Return the site, built once for all test processes. A Sphinx warning fails the build."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory if worker_id == "master" else base_directory.parent) / "site"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            arguments = [
                "--quiet",
                "--fail-on-warning",
                "--conf-dir",
                "docs",
                ".",
                directory / "html",
            ]
            subprocess.run([sys.executable, "-m", "sphinx", *arguments], cwd=ROOT, check=True)
    return directory / "html"


def test_every_cited_equation_has_label_and_formula():
    model_text = (ROOT / "docs" / "model.md").read_text(encoding="utf-8")
    labels = re.findall(r'<a id="eq-([\w-]+)"></a>\[\(\1\)\]\(#eq-\1\)\n\n```math\n', model_text)
    assert len(labels) == len(set(labels)) == model_text.count("```math")

    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("bayes_cnb/**/*.py"))
    citations = re.findall(r"[Ee]quations?((?:(?:,|\s+and|\s+or)?\s+\([\w-]+\))+)", source)
    cited_labels = set(re.findall(r"\(([\w-]+)\)", "".join(citations)))
    assert "cccl" in cited_labels
    assert cited_labels - set(labels) == set()


def test_hyperparameter_table_matches_source():
    model_text = (ROOT / "docs" / "model.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([A-Z_]+)` \| ([\d.]+) \|", model_text, re.MULTILINE)
    expected = {name: value for name, value in vars(hyperparameters).items() if name.isupper()}
    assert {name: float(value) for name, value in rows} == expected


@pytest.mark.parametrize(
    ("media", "width"), [("screen", 390), ("screen", 1280), ("print", A4_CONTENT_WIDTH)]
)
def test_pages_load_offline_without_clipping(site_directory, page, media, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    failed_urls = []
    page.on("requestfailed", lambda request: failed_urls.append(request.url))
    # On a screen, a wide table or code block scrolls within its own box.
    selector = ".equation, math" + (", pre, .table-wrapper, .text_html" if media == "print" else "")

    clipped = {}
    for path in sorted(site_directory.glob("*/**/*.html")):
        page.goto(path.as_uri())
        clipped[path.name] = page.eval_on_selector_all(selector, FIND_CLIPPED)
        if page.evaluate("document.documentElement.scrollWidth") > width:
            clipped[path.name].append("the page scrolls sideways")
    assert "model.html" in clipped
    assert {name: texts for name, texts in clipped.items() if texts} == {}
    assert failed_urls == []


def test_root_page_opens_manual(site_directory, page):
    page.goto((site_directory / "index.html").as_uri())
    page.wait_for_url("**/docs/index.html")
    assert page.inner_text("h1").startswith("bayes_cnb")


def test_equation_reference_links_to_typeset_equation(site_directory, page):
    page.goto((site_directory / "docs" / "model.html").as_uri())
    page.get_by_role("link", name="(bayes)").last.click()
    assert page.locator(":target + * math mfrac").count() == 1
    assert not re.search(r"[$`\\]", page.inner_text("article"))


def test_guide_and_reference_link_to_each_other(site_directory, page):
    page.goto((site_directory / "docs" / "input.html").as_uri())
    page.locator("article").get_by_role("link", name="Dates", exact=True).first.click()
    page.wait_for_url("**/reference/data.html#bayes_cnb.Dates")
    page.locator(":target + dd").get_by_role("link", name="Input").click()
    page.wait_for_url("**/docs/input.html")


def test_reference_lists_attribute_with_its_type(site_directory, page):
    page.goto((site_directory / "docs" / "reference" / "data.html").as_uri())
    assert "event (ndarray) – " in page.inner_text("[id='bayes_cnb.Simulation'] + dd")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_is_downloadable_with_described_enlargeable_plots(site_directory, page, path):
    page_path = site_directory / "notebooks" / f"{path.stem}.html"
    page.goto(page_path.as_uri())
    download_path = page_path.parent / page.get_attribute("a.download", "href")
    assert download_path.read_bytes() == path.read_bytes()

    images = page.locator("article img").all()
    assert images
    for image in images:
        assert len(image.get_attribute("alt").split()) >= 8
        assert image.evaluate("image => image.parentElement.href == image.src")
