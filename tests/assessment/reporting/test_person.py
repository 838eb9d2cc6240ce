"""`person_page` agrees with `explain`, uses its reader's words, and forecasts only the future."""

import re
from pathlib import Path

import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, Durations, InputError, assessment

AS_OF = "2024-12-31"


def extract_text(page):
    return " ".join(re.sub(r"<style>.*</style>|<[^>]*>", "", page, flags=re.S).split())


@pytest.fixture(scope="module")
def running_spell(register):
    return register[register["end"].isna()][:1].assign(start=pd.Timestamp("2024-08-31"))


@pytest.mark.parametrize("target", [None, "job"])
def test_person_page_matches_explain(run_command, register, exits_model, target):
    exits_model.save("model.nc")
    register.to_csv("register.csv", index=False)
    options = {"as_of": AS_OF, "ahead": True, "target": target, "top": 2, "running": True}
    row = exits_model.explain(register, 180, **options).iloc[5]
    run_command(
        f"explain model.nc register.csv --as-of {AS_OF} --time 180 --ahead --top 2 --person "
        f"{row['person']} -o person.html {f'--target {target}' if target else '--state jobless'}"
    )
    page = Path("person.html").read_text("utf-8")
    text, probability = extract_text(page), row[f"{target or 'survival'}_ahead_180"]
    outcome = "will have left for the reason “job” by" if target else "is still jobless on"
    assert f"{outcome} 29 June 2025 is {probability:.0%}" in text
    assert f"as long, it is {row['reference']:.0%}" in text
    assert 0 < text.index(row["why_1"]) < text.index(row["why_2"])
    assert page.count("<li>") == 2
    assert "the model model.nc (checksum" in text


def test_person_page_has_no_technical_terms(register, rules, running_spell):
    model = CensoredNaiveBayes(features=["age"]).fit(register, rules)
    spell = running_spell.assign(start=register["start"].min())
    text = extract_text(assessment.person_page(model, spell, 180, AS_OF, ahead=True))
    assert "still registered on 29 June 2025" in text
    assert "nobody leaves for the reason “training” or “moved”" in text
    assert "has seen nobody who was registered for that long" in text
    assert not re.search("spell|hazard|censor|follow-up|posterior|horizon", text)


@pytest.mark.parametrize(
    ("unit", "time", "options", "expected"),
    [
        ("days", 365, {}, "on 31 August 2025"),
        ("days", 365, {"as_of": AS_OF}, "on 31 August 2025"),
        ("days", 1, {"elapsed": 30, "ahead": True}, "1 day from now"),
        ("weeks", 2, {"as_of": AS_OF, "ahead": True}, "on 14 January 2025"),
        ("months", 2, {"as_of": AS_OF, "ahead": True}, "on 28 February 2025"),
        ("months", 7, {"as_of": "2024-12-15"}, "on 31 March 2025"),
        ("hours", 48, {"as_of": AS_OF, "ahead": True}, "48 hours later"),
    ],
)
@pytest.mark.usefixtures("allow_past_as_of")
def test_person_page_dates_horizon(register, running_spell, unit, time, options, expected):
    rules = Dates("start", "end", AS_OF, unit=unit, trust_spells=True)
    model = CensoredNaiveBayes(features=["sex"], prior="dirichlet").fit(register, rules)
    page = assessment.person_page(model, running_spell, time, **options)
    assert f"is still registered {expected} is" in extract_text(page)


@pytest.mark.parametrize(("time", "expected"), [(1, "over 99%"), (2, "under 1%")])
def test_person_page_shows_no_certainty(time, expected):
    model = CensoredNaiveBayes([1, 2]).fit([["a"]] * 4_000, duration=[1, 3] + [2] * 3_998)
    text = extract_text(assessment.person_page(model, [["a"]], time))
    assert (
        f"after the start is {expected}. The model is 90% sure that the chance is {expected}."
        in text
    )
    assert not re.search(r"\b(0|100)%", text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "the table has 4,000"),
        ({"person": 1}, "no row for the person '1'"),
        ({"person": "00000001", "as_of": "2000-01-01"}, "no running spell"),
        ({"path": "person.pdf"}, "the page is HTML"),
        ({"state": " "}, "`state` must be"),
    ],
)
@pytest.mark.usefixtures("allow_past_as_of")
def test_person_page_raises_on_invalid_options(register, exits_model, options, message):
    with pytest.raises(InputError, match=message):
        assessment.person_page(exits_model, register, 180, **options)


@pytest.mark.parametrize("options", ["", "--elapsed age", f"--as-of {AS_OF}"])
def test_person_page_raises_if_spell_has_ended(run_command, register, exits_model, options):
    exits_model.save("model.nc")
    register.to_csv("register.csv", index=False)
    person = register.dropna(subset="end")["person"].iloc[0]
    command = f"explain model.nc register.csv --time 180 --person {person} -o p.html {options}"
    assert re.search("as --as-of a date on which .* was running", run_command(command, 1).err)
    assert not Path("p.html").exists()


def test_person_page_reads_outcome_of_duration_table(jobless):
    model = CensoredNaiveBayes([6], features=["ui"]).fit(jobless, Durations("spell", "censor1"))
    row = jobless[:1].assign(spell=5)
    with pytest.raises(InputError, match="'censor1' shows that this spell has ended"):
        assessment.person_page(model, row.assign(censor1=1), 6)
    with pytest.raises(InputError, match="has passed"):
        assessment.person_page(model, row.assign(censor1=0), 4)
    expected = assessment.person_page(model, row[["ui"]], 6)
    assert assessment.person_page(model, row.assign(censor1=0), 6) == expected


@pytest.mark.parametrize(
    ("time", "options"),
    [(90, {"as_of": AS_OF}), (122, {"as_of": AS_OF}), (90, {"elapsed": 100}), (90, {})],
)
def test_person_page_raises_if_horizon_has_passed(exits_model, running_spell, time, options):
    with pytest.raises(InputError, match=r"has passed.*Pass a longer `time`, or `ahead`"):
        assessment.person_page(exits_model, running_spell, time, **options)
