"""A model with history features or episodes requires each person's earlier rows."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import InputError, InputWarning, TableFile, assessment, load
from bayes_cnb.spells.contract import TableContract

AS_OF = "2024-12-31"
CUTS = {
    "ended in the last year": lambda table: table[~(table["end"] < "2024-01-01")],
    "ended in the last four years": lambda table: table[~(table["end"] < "2021-01-01")],
    "started in the last two years": lambda table: table[table["start"] >= "2023-01-01"],
    "running": lambda table: table[table["end"].isna()],
    "latest row of each person": lambda table: table.drop_duplicates("person", keep="last"),
}
SUBSETS = {
    "all rows": lambda table: table.sample(frac=1, random_state=0),
    "one region": lambda table: table[table["region"] == "south"],
    "one person": lambda table: table[table["person"] == table["person"].mode()[0]],
    "running people": lambda table: select_people(table, table["end"].isna()),
    "recent people": lambda table: select_people(table, table["start"] >= "2024-12-01"),
}


def select_people(table, mask):
    return table[table["person"].isin(table["person"][mask])]


@pytest.fixture(scope="module")
def old_models(models):
    """Return the models with the contract that is assumed for a file of format version 2."""
    old_models = {name: copy(model) for name, model in models.items()}
    for model in old_models.values():
        model.fitted_ = replace(model.fitted, contract=TableContract.assume(model.fitted.rules))
    return old_models


def test_released_model_gets_assumed_contract():
    fitted = load(Path(__file__).parents[2] / "models" / "exits.nc").fitted
    assert fitted.contract == TableContract.assume(fitted.rules)


@pytest.mark.parametrize("cut", CUTS)
def test_every_method_raises_if_history_is_cut(models, tables, cut):
    model, table = models["history"], CUTS[cut](tables["history"])
    for score in (
        model.predict_survival,
        model.score,
        lambda table: model.predict_proba(dd.from_pandas(table, npartitions=2)),
        lambda table: model.forecast(table, as_of=AS_OF),
        lambda table: model.explain(table, as_of=AS_OF),
        lambda table: model.caseload(table, as_of=AS_OF),
        lambda table: assessment.evaluate(model, table),
        lambda table: assessment.cross_validate(model, table),
    ):
        with pytest.raises(InputError, match=r"lacks? the earlier spells.*each person's earlier"):
            score(table)


def test_saved_model_names_the_date_at_which_history_is_cut(models, tables, run_command):
    models["history"].save("model.nc")
    CUTS["ended in the last year"](tables["history"]).to_csv("cut.csv", index=False)
    error = run_command(f"predict model.nc cut.csv --as-of {AS_OF}", status=1).err
    assert "column 'end' holds 0 dates up to 2023-1" in error
    assert "--trust-spells" in error
    run_command(f"predict model.nc cut.csv --as-of {AS_OF} --trust-spells")


def test_drift_of_features_needs_no_earlier_rows(models, tables):
    table = CUTS["started in the last two years"](tables["history"])
    assert assessment.drift(models["history"], table)["feature"].tolist() == ["wage", "region"]


def test_given_history_columns_need_no_earlier_rows(models, tables):
    model, table = models["history"], tables["history"]
    running_rows = CUTS["running"](model.fitted.rules.read(table).frame)
    expected = model.predict_survival(table).loc[running_rows.index]
    pd.testing.assert_frame_equal(model.predict_survival(running_rows), expected)


@pytest.mark.parametrize("name", ["history", "episodes"])
@pytest.mark.parametrize("subset", SUBSETS)
def test_subset_of_people_is_scored_as_in_whole_table(models, old_models, tables, name, subset):
    table = SUBSETS[subset](tables[name])
    expected = models[name].forecast(tables[name], [400], AS_OF).loc[table.index, "elapsed"]
    for model in (models[name], old_models[name]):
        pd.testing.assert_series_equal(model.forecast(table, [400], AS_OF)["elapsed"], expected)
    actual = models[name].predict_survival(table)
    np.testing.assert_allclose(actual, models[name].predict_survival(tables[name]).loc[table.index])


@pytest.mark.parametrize("name", ["history", "episodes"])
@pytest.mark.parametrize("person_count", [30, 300, 3_000])
def test_later_extract_meets_contract(models, simulate_spells, name, person_count):
    table = simulate_spells(person_count, 5, name == "episodes", extract_date="2027-03-10")
    for select_rows in SUBSETS.values():
        rows = select_rows(table)
        forecasts = models[name].forecast(rows, [90], "2027-03-10", running=True)
        assert len(forecasts) == rows["end"].isna().sum()


@pytest.mark.parametrize(
    ("name", "cut"),
    [("history", "ended in the last year"), ("history", "running"), ("episodes", "running")],
)
def test_assumed_contract_raises_if_rows_are_cut(old_models, tables, name, cut):
    with pytest.raises(InputError, match="lacks the earlier"):
        old_models[name].forecast(CUTS[cut](tables[name]), as_of=AS_OF)


def test_history_longer_than_in_training_warns(models, tables):
    table = tables["history"]
    shift = pd.Timedelta(days=2_500)
    older_rows = table.dropna(subset="end")
    older_rows = older_rows.assign(start=older_rows["start"] - shift, end=older_rows["end"] - shift)
    with pytest.warns(InputWarning, match=r"history is longer .* before 2020-01"):
        models["history"].predict_survival(pd.concat([older_rows, table], ignore_index=True))


def test_current_episodes_without_end_and_exit_columns_raise(models, tables, tmp_path):
    current_rows = CUTS["running"](tables["episodes"]).drop(columns=["end", "exit"])
    current_rows.to_csv(tmp_path / "current.csv", index=False)
    model = models["episodes"]
    for table in (current_rows, current_rows[:1], TableFile(tmp_path / "current.csv")):
        for score in (model.forecast, model.explain, model.caseload):
            with pytest.raises(InputError, match=r"no column 'end'.* earlier episodes"):
                score(table, as_of=AS_OF)
    # From the start, or with a given elapsed time, no other row is needed.
    assert model.forecast(current_rows, [90], elapsed=30)["survival_90"].notna().all()
    assert model.forecast(current_rows[:9], as_of=AS_OF, trust_spells=True)["elapsed"].notna().all()


@pytest.mark.parametrize(
    "select_rows",
    [
        CUTS["running"],
        CUTS["latest row of each person"],
        lambda table: table[table["exit"] != "change"],
    ],
)
def test_episodes_raise_if_earlier_ones_are_missing(models, tables, select_rows):
    with pytest.raises(InputError, match=r"lacks? the earlier episodes"):
        models["episodes"].caseload(select_rows(tables["episodes"]), as_of=AS_OF)


def test_episodes_raise_if_continue_code_is_renamed(models, tables):
    table = tables["episodes"].copy()
    table.loc[table.index[table["exit"] == "change"][::20], "exit"] = "transfer"
    with pytest.raises(InputError, match="an unlisted code in column 'exit'"):
        models["episodes"].forecast(table, as_of=AS_OF)


def test_model_of_whole_spells_raises_on_table_of_episodes(models, tables):
    with pytest.raises(InputError, match=r"look like episodes .* unlisted code in column 'exit'"):
        models["plain"].forecast(tables["episodes"], as_of=AS_OF)


def test_missing_ids_warn_if_rows_are_linked(models, tables):
    table = tables["history"]
    with pytest.warns(InputWarning, match="column 'person' is empty in 40 of"):
        models["history"].predict_survival(table.assign(person=table["person"][40:]))


def test_evaluation_warns_if_early_exits_are_missing(models, tables):
    model, table = models["plain"], CUTS["ended in the last year"](tables["plain"])
    with pytest.warns(InputWarning, match=r"no date up to 2023-12-31.*`window_start`"):
        assessment.evaluate(model, table, times=[90])
    rules = replace(model.fitted.rules, window_start="2023-12-31")
    assert assessment.evaluate(model, table, rules, times=[90]).source == "held-out"
