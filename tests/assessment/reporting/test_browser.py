"""Both pages in Chromium, on a phone, on a desktop and on paper, with 40 long office names."""

import re
import shutil
import subprocess
import unicodedata

import pytest

from bayes_cnb import assessment
from bayes_cnb.assessment.plots import get_cjk_fonts

MARKUP_LABELS = ["<b>", "<script>alert(1)</script> $x$ " + "long" * 20]
A4_CONTENT_WIDTH = 673  # CSS pixels, inside margins of 16 mm
FIRST_SCREEN_HEIGHT = 660  # of a phone, without the browser's toolbars
LAYOUTS = [("screen", 390), ("screen", 1280), ("print", A4_CONTENT_WIDTH)]
LIST_OVERFLOWING_ELEMENTS = """[...document.querySelectorAll("body *")]
    .filter(element => element.getBoundingClientRect().right > innerWidth
        || (element.clientWidth && element.scrollWidth > element.clientWidth + 1))
    .map(element => element.outerHTML.slice(0, 100))"""


@pytest.fixture(scope="module")
def paths(office_model, office_register, office_names, exit_names, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    paths = {name: directory / f"{name}.html" for name in ("report", "person")}
    options = {"name": "northern_region_model_" * 3 + "2024.nc", "target": exit_names[1]}
    table = office_register.assign(note=MARKUP_LABELS * (len(office_register) // 2))
    assessment.report(
        office_model,
        table,
        path=paths["report"],
        times=[90, 180],
        by=["office", "note"],
        back_test="2023-06-30",
        folds=0,
        **options,
    )
    spell = table[table["end"].isna() & (table["office"] == office_names[30])][:1]
    assessment.person_page(
        office_model,
        spell.assign(person=MARKUP_LABELS[1]),
        180,
        "2024-12-31",
        ahead=True,
        path=paths["person"],
        **options,
    )
    return paths


def open_page(page, path, media, width):
    page.set_viewport_size({"width": width, "height": FIRST_SCREEN_HEIGHT})
    page.emulate_media(media=media)
    page.goto(path.as_uri())


@pytest.mark.parametrize("name", ["report", "person"])
@pytest.mark.parametrize(("media", "width"), LAYOUTS)
def test_page_renders_offline_without_overflow(page, paths, name, media, width):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_page(page, paths[name], media, width)
    assert [url for url in requests if not url.startswith("data:")] == [paths[name].as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(LIST_OVERFLOWING_ELEMENTS) == []
    assert min(page.evaluate("[...document.images].map(image => image.naturalWidth)")) > 0
    assert page.locator("script, td b, h1 b").count() == 0
    assert MARKUP_LABELS[1] in page.inner_text("body")


@pytest.mark.parametrize(("media", "width"), LAYOUTS)
def test_report_shows_row_for_every_office(page, paths, office_register, media, width):
    open_page(page, paths["report"], media, width)
    names = page.locator(".groups td:first-child:visible").all_inner_texts()
    assert sorted(names) == sorted({*office_register["office"], *MARKUP_LABELS})
    assert len(names) == 42


@pytest.mark.skipif(
    not (shutil.which("pdftotext") and get_cjk_fonts()), reason="needs Poppler and a Japanese font"
)
def test_printed_report_has_figures_for_every_office(page, paths, office_names):
    page.goto(paths["report"].as_uri())
    command = ["pdftotext", "-raw", "-", "-"]
    output = subprocess.run(command, input=page.pdf(format="A4"), capture_output=True, check=True)
    text = "".join(unicodedata.normalize("NFKC", output.stdout.decode()).split())
    for name in office_names:
        assert re.search("".join(name.split()) + r"\d+<?\d+%", text), name


def test_verdict_is_one_sentence_on_first_screen_of_phone(page, paths):
    open_page(page, paths["report"], "screen", 390)
    box = page.locator("#verdict").bounding_box()
    assert box["y"] + box["height"] <= FIRST_SCREEN_HEIGHT
    assert re.fullmatch(r"[^.]+\.", page.inner_text("#verdict").strip())


def test_person_page_prints_on_one_sheet_with_key_to_colors(page, paths):
    open_page(page, paths["person"], "print", A4_CONTENT_WIDTH)
    get_colors = "elements => elements.map(element => getComputedStyle(element).backgroundColor)"
    raises_color, lowers_color = page.locator(".key").evaluate_all(get_colors)
    sentences = page.locator("#reasons li").all_inner_texts()
    expected = [raises_color if "raises" in text else lowers_color for text in sentences]
    assert page.locator(".bar").evaluate_all(get_colors) == expected != []
    assert raises_color != lowers_color
    assert b"/Count 1\n" in page.pdf(format="A4")
