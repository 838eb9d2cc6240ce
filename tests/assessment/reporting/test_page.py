import base64
import html
import re
from dataclasses import replace
from datetime import date
from xml.etree import ElementTree

import numpy as np
import pytest

from bayes_cnb import CensoredNaiveBayes, InputError, assessment, simulate_register

MARKUP_LABELS = {
    "north": "<b>",
    "south": "=1+1",
    "east": "<script>alert(1)</script>",
    "west": "東京 $^{$",
}


@pytest.fixture(scope="module")
def report_path(register, rules, tmp_path_factory):
    table = register.assign(region=register["region"].cat.rename_categories(MARKUP_LABELS))
    model = CensoredNaiveBayes().fit(table, rules)
    path = tmp_path_factory.mktemp("report") / "report.html"
    assessment.report(model, table, path=path, times=[180, 365], by=["region", "person"])
    return path


def test_report_omits_ids_and_escapes_figure_labels(report_path, register):
    page = report_path.read_text(encoding="utf-8")
    assert not set(re.findall(r"\b\d{8}\b", page)) & set(register["person"])
    assert "Too small to show: 4,000 of 4,000 groups" in page
    figures = [
        ElementTree.fromstring(base64.b64decode(data))
        for data in re.findall('base64,([^"]*)', page)
    ]
    assert {"region: <b>", "region: 東京 $^{$"} <= {
        text for figure in figures for text in figure.itertext()
    }


def extract_text(page):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", "", page, flags=re.S).split())


def test_report_confines_technical_terms_to_analyst_section(report_path):
    main_text, analyst_text = extract_text(report_path.read_text(encoding="utf-8")).split(
        "For analysts"
    )
    assert (
        main_text.index(str(date.today())) < main_text.index("Findings") < main_text.index("Whom")
    )
    assert "trained on 4,000 spells up to 2024-12-31" in main_text
    assert all(
        term in analyst_text and term not in main_text for term in ("MCCCLE", "MAP", "Laplace")
    )


def test_report_has_no_failed_check_for_correct_model(report_path):
    main_text = extract_text(report_path.read_text(encoding="utf-8")).split("For analysts")[0]
    assert "No check found a fault" in main_text


def test_report_marks_results_hypothetical_if_exits_are_censored(report_path):
    text = extract_text(report_path.read_text(encoding="utf-8"))
    assert "“training” or “moved”" in text
    assert "as if those exits did not exist" in text
    assert "would last past 365 days" in text
    assert "what happened" not in text
    assert "Observed" not in text


def test_report_flags_miscalibrated_top_risk_group(register_model):
    table = simulate_register(8_000, seed=4)
    risk = register_model.predict_survival(table, [180])[180]
    is_treated = (
        (risk > risk.quantile(0.9)) & (table.index % 2 == 0) & (table["start"] < "2024-12-01")
    )
    table.loc[is_treated, "end"] = table["start"] + np.timedelta64(20, "D")
    table.loc[is_treated, "exit"] = "job"
    failed_checks = extract_text(
        assessment.report(register_model, table, times=[180], folds=0)
    ).split("What is wrong")[1]
    assert "The top risk group is badly calibrated" in failed_checks.split("Whom")[0]


def test_report_supports_stock_sample(register, rules):
    stock = register[register["start"] < "2024-01-01"]
    model = CensoredNaiveBayes().fit(stock, replace(rules, window_start="2024-01-01"))
    text = extract_text(assessment.report(model, stock, folds=2))
    assert re.search(r"Of the \d+ spells judged, \d+% would last past", text)
    assert "waited longest" in text


def extract_element(page, element_id):
    [(_, content)] = re.findall(rf'<(\w+) id="{element_id}".*?>(.*?)</\1>', page, flags=re.S)
    return extract_text(content)


@pytest.fixture(scope="module")
def slow_register():
    """Return spells that are twice as long as those of `register`."""
    table = simulate_register(4_000, seed=5)
    end = table["start"] + 2 * (table["end"] - table["start"])
    has_ended = end <= "2024-12-31"
    return table.assign(end=end.where(has_ended), exit=table["exit"].where(has_ended))


@pytest.mark.parametrize("ahead", [False, True])
def test_back_test_report_checks_saved_model_on_other_table(register_model, slow_register, ahead):
    page = assessment.report(
        register_model, slow_register, times=[180], back_test="2023-12-31", ahead=ahead, folds=0
    )
    saved = assessment.evaluate(register_model, slow_register, times=[180]).overall().iloc[0]
    gap = 100 * (saved["observed"] - saved["predicted"])
    assert gap > 10
    assert "No check found a fault" not in page
    assert re.fullmatch(
        rf"On these data, the saved model fails \d of \d checks and is {gap:.0f} points off "
        r"overall; a refit of the model \w+ \d of \d checks[\w ]*\.",
        extract_element(page, "verdict"),
    )
    scope = extract_element(page, "scope")
    assert "a refit, not the saved model" in scope
    assert f"The saved model predicted {saved['predicted']:.0%}" in scope


def test_report_flags_miscalibrated_exit_unless_it_is_the_target(exits_model, slow_register):
    for target in (None, "job"):
        page = assessment.report(exits_model, slow_register, times=[180], target=target, folds=0)
        failures = extract_element(page, "faults")
        assert "The overall level is off: the saved model predicted" in failures
        assert ("The share that leaves by “job” is off" in failures) == (target is None)


def test_report_flags_only_the_back_test_date_that_precedes_a_change(register, rules):
    is_shortened = (register["start"] > "2024-03-31") & (register.index % 2 == 0)
    end = register["end"].mask(is_shortened, register["start"] + np.timedelta64(20, "D"))
    table = register.assign(end=end, exit=register["exit"].mask(is_shortened, "job"))
    table = table[table["start"] < "2024-12-01"]
    model = CensoredNaiveBayes(features=["age"]).fit(table, rules)
    page = assessment.report(
        model, table, times=[90], back_test=["2023-06-30", "2024-03-31"], folds=0
    )
    failures = extract_element(page, "faults")
    assert re.findall(r"is off in the back-test of ([\d-]+): the refit", failures) == ["2024-03-31"]
    assert "(a half-life)" in failures
    assert "the level after 2 of the back-test's dates" in html.unescape(page)


def test_back_test_report_states_if_saved_model_cannot_predict_horizon(register, rules):
    model = CensoredNaiveBayes(features=["age"]).fit(register.query("start > '2024-09-01'"), rules)
    page = assessment.report(model, register, times=[180], back_test="2023-12-31", folds=0)
    assert "The saved model could not be tested" in extract_element(page, "scope")
    assert "saved model" not in extract_element(page, "verdict")


@pytest.mark.parametrize("row_count", [50, 333])
def test_featureless_model_has_no_gain_over_chance(register, rules, row_count):
    model = CensoredNaiveBayes(features=[]).fit(register, rules)
    page = assessment.report(model, register[:row_count], times=[90], folds=0)
    assert "not clearly better than choosing by chance" in extract_element(page, "faults")


def test_report_on_training_rows_attributes_results_to_refit(report_path):
    page = report_path.read_text(encoding="utf-8")
    assert "a refit of the model" in extract_element(page, "verdict")
    assert "trained on these same spells, so they cannot test it" in extract_element(page, "scope")
    assert "The refit predicted" in extract_element(page, "findings")


def test_report_without_refit_does_not_clear_model_on_training_rows(register_model, register):
    page = assessment.report(register_model, register, times=[180], folds=0)
    assert "No check found a fault" not in page
    assert "so the figures flatter it" in extract_element(page, "scope")
    assert "does not cover the forecast of the caseload." in extract_element(page, "checks")
    assert "has no track record" in extract_element(page, "outlook")


@pytest.mark.parametrize("ahead", [False, True])
def test_report_names_only_checks_that_were_made(register_model, register, ahead):
    page = assessment.report(
        register_model,
        register,
        times=[90, 180],
        back_test="2023-12-31",
        ahead=ahead,
        by="person",
        folds=0,
    )
    checks = extract_element(page, "checks").partition("for the refit, at 180 days only:")[2]
    assert "the gain over choosing by chance" in checks
    assert ("waited longest" in checks) == ahead
    assert not any(term in checks for term in ("person", "each way", "dates"))


@pytest.mark.parametrize(
    ("large_group_count", "expected"),
    [
        (
            3,
            "37 are too small to test (under 30 people). No difference was found among the other 3",
        ),
        (0, "40 are too small to test (under 30 people)."),
    ],
)
def test_finding_counts_groups_too_small_to_test(
    register_model, register, large_group_count, expected
):
    table = register[: 37 * 20 + 3 * (300 if large_group_count else 20)]
    index = np.arange(len(table))
    table = table.assign(office=np.where(index < 37 * 20, index % 37, 37 + index % 3).astype(str))
    table["office"] = "office " + table["office"]
    page = assessment.report(register_model, table, times=[180], by="office", folds=0)
    findings = extract_element(page, "findings")
    assert f"Of the 40 groups of “office”, {expected}" in findings
    assert ("No difference" in findings) == bool(large_group_count)
    assert ("3 of the 40 groups" in extract_element(page, "checks")) == bool(large_group_count)


def test_group_marks_equal_those_of_evaluate_with_several_horizons(office_model, office_register):
    times = np.linspace(30, 180, 6)
    evaluation = assessment.evaluate(office_model, office_register, times=times)
    page = assessment.report(office_model, office_register, times=times, by="office", folds=0)
    expected, single_horizon = (
        [len(gap.split()) for gap in result.groups("office").query("time == 180")["gap"]]
        for result in (evaluation, evaluation.at())
    )
    rows = re.findall(r'<table class="groups">(.*?)</table>', page, flags=re.S)[0].split("<tr>")[2:]
    assert [row.count('class="gap"') for row in rows] == expected != single_horizon


@pytest.mark.parametrize("name", ["r.pdf", "r.docx", "r.CSV"])
def test_report_raises_if_path_has_suffix_of_other_format(register_model, register, tmp_path, name):
    with pytest.raises(InputError, match=r"the page is HTML\. End the name in \.html"):
        assessment.report(register_model, register, path=tmp_path / name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "report -o r.html --back-test 2023-06-30,2023-12-31",
        "report -o r.html --folds 2",
        "evaluate --back-test 2023-06-30,2023-12-31",
        "evaluate --folds 2",
    ],
)
def test_invalid_rows_give_one_warning_despite_refits(run_command, register, command):
    table = register[["start", "end", "age"]][:1_000].copy()
    table.loc[:9, "end"] = table["start"] - np.timedelta64(5, "D")
    table.to_csv("spells.csv", index=False)
    options = "--start start --end end --extract-date 2024-12-31 --set-aside invalid.csv"
    run_command(f"fit spells.csv {options} -o model.nc")
    errors = run_command(f"{command} model.nc spells.csv --times 90 --set-aside invalid.csv").err
    assert errors.count("warning") == 1
    assert "10 of the 1,000 rows were set aside" in errors
