import numpy as np
import pandas as pd
import pytest

from bayes_cnb import (
    CensoredNaiveBayes,
    Dates,
    Durations,
    InputError,
    InputWarning,
    simulate_register,
)

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cnb.FitWarning")

EXITS = ["job", "training", "retired"]


@pytest.fixture(scope="module")
def spells():
    """Three exits and censoring. Only the old retire."""
    rng = np.random.default_rng(0)
    is_old = rng.random(3_000) < 0.3
    times = rng.exponential([10, 30, 8, 30], (len(is_old), 4))
    times[~is_old, 2] = np.inf
    exits = np.array([*EXITS, None])[times.argmin(axis=1)]
    return pd.DataFrame({"time": times.min(axis=1), "exit": exits, "is_old": is_old})


def make_leak(form, exits):
    rng = np.random.default_rng(1)
    is_job, uniform = (exits == "job").to_numpy(), rng.random(len(exits))
    wages = rng.lognormal(3, 0.3, len(exits))
    return {
        "label": np.where(is_job, rng.choice([*"abcdefgh"], len(exits)), None),
        "number": np.where(is_job, wages, np.nan),
        "zero elsewhere": wages * is_job,
        "partly filled": np.where(is_job & (uniform < 0.4), wages, np.nan),
        "partly flagged": is_job & (uniform < 0.4),
        "miscoded": is_job ^ (uniform < 0.01),
        "two exits": np.where(exits.isin(["job", "training"]), wages, np.nan),
        "rare exit": np.where(exits == "training", wages, np.nan),
    }[form]


@pytest.mark.parametrize(
    "form",
    [
        "label", "number", "zero elsewhere", "partly filled", "partly flagged", "miscoded",
        "two exits", "rare exit",
    ],
)  # fmt: skip
def test_column_that_reveals_an_exit_raises(spells, form):
    table = spells.assign(wage=make_leak(form, spells["exit"]))
    with pytest.raises(InputError, match=r"^column 'wage' seems to leak[^']*'.*`exclude` wage\)"):
        CensoredNaiveBayes().fit(table, Durations("time", "exit", exits=EXITS))


@pytest.mark.parametrize("extract_date", ["2024-12-31", "2023-06-30"])
def test_exit_leak_raises_at_an_earlier_extract_date_too(extract_date):
    register = simulate_register(3_000, seed=0)
    register["wage"] = make_leak("number", register["exit"])
    exits = register["exit"].dropna().unique()
    rules = Dates("start", "end", extract_date, "exit", exits=exits, id="person")
    with pytest.raises(InputError, match=r"'wage' seems to leak the outcome.*by 'job'"):
        CensoredNaiveBayes().fit(register, rules)


def test_column_filled_for_some_events_raises(spells):
    table = spells.assign(wage=make_leak("partly filled", spells["exit"]))
    table["exit"] = table["exit"] == "job"
    with pytest.raises(InputError, match="'wage' seems to leak the outcome"):
        CensoredNaiveBayes().fit(table, Durations("time", "exit"))


@pytest.mark.parametrize("exits", [EXITS, {"other": EXITS[:2], "retired": "retired"}])
def test_level_that_rules_out_an_exit_is_used(spells, exits):
    model = CensoredNaiveBayes([5], prior="dirichlet")
    assert model.fit(spells, Durations("time", "exit", exits=exits)).fitted.design.names == [
        "is_old"
    ]


@pytest.mark.parametrize("as_array", [False, True])
def test_leak_is_left_out_if_outcome_is_passed_as_values(spells, as_array):
    X = spells[["is_old"]].assign(wage=make_leak("number", spells["exit"]))
    X, leak_name = (X.to_numpy(float), "x1") if as_array else (X, "wage")
    outcome = {"duration": spells["time"].to_numpy(), "exit": spells["exit"].to_numpy()}
    model = CensoredNaiveBayes([5], prior="dirichlet")
    with pytest.warns(InputWarning, match=f"'{leak_name}' seems to leak.*is not used") as records:
        actual = model.fit(X, **outcome).predict_survival(X, [5])
    assert len(records) == 1
    assert f"{leak_name} (it seems to leak the outcome)" in model.summary().facts["Not used"]
    clean_X = spells[["is_old"]]
    expected = model.fit(clean_X, **outcome).predict_survival(clean_X, [5])
    np.testing.assert_allclose(actual, expected)
    assert leak_name in model.set_params(include=[leak_name]).fit(X, **outcome).tables_
