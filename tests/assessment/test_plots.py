"""Plots stay legible with many long names. A missing glyph or a collapsed layout is a warning."""

from itertools import combinations

import pytest

from bayes_cnb import assessment
from bayes_cnb.assessment.plots import format_label, get_cjk_fonts, wrap_labels

needs_cjk_font = pytest.mark.skipif(not get_cjk_fonts(), reason="needs a Japanese font")


def remove_whitespace(text):
    return "".join(text.split())


def get_legend_texts(figure):
    legends = [*figure.legends, *(axes.get_legend() for axes in figure.axes)]
    return [text for legend in legends if legend for text in legend.get_texts()]


@pytest.fixture(scope="module")
def figures(office_model, office_register, exit_names):
    evaluation = assessment.evaluate(office_model, office_register, times=[180])
    counts = office_model.caseload(office_register, [90, 180], "2024-12-31", by="office")
    comparison = assessment.compare_curves(office_model, office_register, by="office")
    people = office_register[20:30].set_index("office", drop=False)
    return {
        "effects": assessment.plot_effects(office_model, 180, exit=exit_names[0]),
        "exits": assessment.plot_exits(evaluation),
        "calibration": assessment.plot_calibration(evaluation.for_exit(exit_names[1])),
        "capacity": assessment.plot_capacity(evaluation.for_exit(exit_names[1])),
        "caseload": assessment.plot_caseload(counts),
        "comparison": assessment.plot_comparison(comparison),
        "person": assessment.plot_person(office_model, people),
    }


@needs_cjk_font
@pytest.mark.parametrize(
    "name", ["effects", "exits", "calibration", "capacity", "caseload", "comparison", "person"]
)
def test_labels_lie_inside_figure_and_do_not_overlap(figures, name):
    figure = figures[name]
    figure.draw_without_rendering()
    texts = [*figure.texts, *get_legend_texts(figure)]
    for axes in figure.axes:
        assert axes.bbox.width > 1.5 * figure.dpi
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label]
    if name == "effects":
        texts += figure.axes[0].get_yticklabels()
    boxes = {text: text.get_window_extent().padded(-1) for text in texts if text.get_text()}
    for text, box in boxes.items():
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), text
    for first, second in combinations(boxes, 2):
        assert not boxes[first].overlaps(boxes[second]), (first, second)


def test_effect_rows_name_offices_in_full_and_count_omitted_levels(figures, office_names):
    forest = figures["effects"].axes[0]
    labels = [remove_whitespace(label.get_text()) for label in forest.get_yticklabels()]
    expected = {remove_whitespace(f"office: {name}") for name in office_names}
    assert len(set(labels)) == len(labels) > 4
    assert set(labels) <= expected | {"sex:female", "sex:male"}
    assert forest.get_title("right") == f"The {len(labels)} clearest of 42 categories"


@pytest.mark.parametrize("name", ["exits", "caseload"])
def test_legend_names_exits_in_full(figures, exit_names, name):
    labels = {remove_whitespace(text.get_text()) for text in get_legend_texts(figures[name])}
    assert set(map(remove_whitespace, exit_names)) <= labels


@pytest.mark.parametrize("name", ["caseload", "comparison"])
def test_panels_have_distinct_labels(figures, name):
    labels = [(axes.get_title(), axes.get_ylabel()) for axes in figures[name].axes]
    assert len(set(labels)) == len(labels) >= 12


def test_format_label_elides_middle_by_display_width():
    assert format_label("abcdefghijklmnop", 9) == "abcd…mnop"
    assert format_label("東京都渋谷区神南", 9) == "東京…神南"


def test_wrap_labels_numbers_texts_that_differ_only_in_elided_part():
    texts = [f"{'a' * 50}{middle}{'z' * 50}" for middle in "121"]
    assert wrap_labels(texts, 9, 1) == ["aaaa…zzzz (1)", "aaaa…zzzz (2)", "aaaa…zzzz (1)"]
