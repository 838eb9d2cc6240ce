import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, InputError, InputWarning


@pytest.mark.parametrize(
    ("name", "make_values", "reason"),
    [
        ("client", lambda rows: [f"P{row:05}" for row in rows], "identifier"),
        ("row", lambda rows: rows, "identifier"),
        ("person_id", lambda rows: rows // 2 * 7919, "identifier"),
        ("day", lambda rows: pd.Timestamp("2024-01-01") + pd.to_timedelta(rows % 90, "D"), "dates"),
        ("day", lambda rows: [f"{row % 28 + 1}/01/2024" for row in rows], "dates"),
        ("day", lambda rows: 20240101 + rows % 28, "dates"),
    ],
)
def test_identifiers_and_dates_are_excluded_with_warning(X, outcome, name, make_values, reason):
    table = X.assign(**{name: make_values(np.arange(len(X)))})
    with pytest.warns(InputWarning, match=f"column '{name}' is not used as a feature: .*{reason}"):
        model = CensoredNaiveBayes().fit(table, **outcome)
    assert model.fitted.design.names == list(X)


@pytest.mark.parametrize("name", ["spell", "censor1"])
def test_copy_of_outcome_is_excluded_with_warning(jobless, outcome, name):
    message = f"'{name}' is not used as a feature: it repeats the outcome"
    with pytest.warns(InputWarning, match=message):
        model = CensoredNaiveBayes().fit(jobless[["ui", name]], **outcome)
    assert model.fitted.design.names == ["ui"]


def test_exit_code_among_features_is_excluded_with_warning(register, rules):
    spells = rules.read(register).spells
    with pytest.warns(InputWarning, match="'exit' seems to leak the outcome"):
        model = CensoredNaiveBayes().fit(
            register[["age", "exit"]], duration=spells.duration, event=spells.event
        )
    assert model.fitted.design.names == ["age"]


def test_leak_raises_unless_column_is_included(jobless):
    table = jobless[["spell", "censor1", "ui", "censor4"]]
    outcome = {"duration": "spell", "event": "censor1"}
    with pytest.raises(InputError, match=r"'censor4' seems to leak the outcome.*`include`"):
        CensoredNaiveBayes().fit(table, **outcome)
    model = CensoredNaiveBayes(include=["censor4"]).fit(table, **outcome)
    assert model.fitted.design.names == ["ui", "censor4"]


def test_duration_in_another_unit_is_detected_as_leak(jobless):
    table = jobless[["spell", "censor1"]].assign(days=14 * jobless["spell"])
    with pytest.raises(InputError, match="'days' seems to leak the outcome"):
        CensoredNaiveBayes().fit(table, duration="spell", event="censor1")


def test_fit_raises_if_numeric_column_contains_text(X, outcome):
    log_wages = X["logwage"].astype(object)
    log_wages[5] = "unknown"
    with pytest.raises(InputError, match="'logwage' holds numbers as text, such as 'unknown'"):
        CensoredNaiveBayes().fit(X.assign(logwage=log_wages), **outcome)


def test_fit_accepts_max_feature_count():
    rng = np.random.default_rng(0)
    model = CensoredNaiveBayes().fit(rng.normal(size=(250, 2_000)), duration=rng.random(250))
    assert len(model.tables_) == 2_000


def test_fit_raises_above_feature_and_level_limits():
    with pytest.raises(InputError, match="at most 2,000 features"):
        CensoredNaiveBayes().fit(np.zeros((3, 2_001)), duration=[1, 2, 3])
    table = pd.DataFrame({"code": np.arange(70_000)})
    model = CensoredNaiveBayes(prior="flat", features=["code"], categorical=["code"])
    with pytest.raises(InputError, match=r"at most 60,000 levels.*'code'"):
        model.fit(table, duration=table["code"] % 9)
