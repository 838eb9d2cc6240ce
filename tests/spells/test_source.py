from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import (
    CensoredNaiveBayes,
    Dates,
    Durations,
    InputError,
    InputWarning,
    load,
    simulate_register,
)
from bayes_cnb.spells.rules import resolve_outcome

FIT_COMMAND = (
    "fit register.csv --start start --end end --exit exit --extract-date 2024-12-31 -o model.nc"
)


@pytest.fixture(scope="module")
def invalid_register(register, concatenate_tables):
    """Return the register plus two rows with reversed dates, one with no start, and a duplicate."""
    closed_rows = register[register["end"] > register["start"]]
    reversed_rows = closed_rows[:2].assign(
        start=closed_rows["end"][:2], end=closed_rows["start"][:2]
    )
    undated_row = closed_rows[2:3].assign(start=np.datetime64("NaT", "s"))
    return concatenate_tables(register, reversed_rows, undated_row, closed_rows[3:4])


def predict_pooled_survival(table, rules):
    """Return the 180-day survival of a model with no features."""
    model = CensoredNaiveBayes(features=[]).fit(table, rules)
    return model.predict_survival(pd.DataFrame(index=[0]), [180]).iloc[0, 0]


def test_set_aside_counts_and_writes_invalid_rows(
    invalid_register, rules, register_model, store_table, tmp_path
):
    with pytest.raises(InputError, match="`set_aside`"):
        CensoredNaiveBayes().fit(store_table(invalid_register), rules)
    output_path = tmp_path / "invalid.csv"
    with pytest.warns(InputWarning, match="4 of the 4,004 rows were set aside"):
        model = CensoredNaiveBayes().fit(
            store_table(invalid_register), replace(rules, set_aside=output_path)
        )
    assert pd.read_csv(output_path)["bad_row_reason"].tolist() == [
        *["column 'end' must not be before column 'start'"] * 2,
        "column 'start' must hold a date in every row",
        "it overlaps or repeats another row of the same id",
    ]
    assert sum(model.fitted.account.values()) == len(invalid_register)
    assert model.fitted.rules.set_aside is True  # a model does not store the output path
    np.testing.assert_allclose(model.fitted.tables, register_model.fitted.tables, atol=1e-6)


def test_set_aside_raises_if_too_many_rows_are_invalid():
    table = pd.DataFrame({"t": [-1, np.nan, 2, 3, 4], "ended": [1, 1, None, 1, 0]})
    rules = Durations("t", "ended", set_aside=True)
    with pytest.warns(InputWarning, match="3 of the 5 rows"):
        assert rules.read(table).spells.duration.tolist() == [3, 4]
    with pytest.raises(InputError, match="too many to set aside"):
        rules.read(pd.concat([table] * 10))


def test_set_aside_excludes_all_episodes_if_one_is_invalid(rules):
    table = pd.DataFrame(
        [("a", None, "2024-02-01", "change"), ("a", "2024-02-01", "2024-03-01", "job")],
        columns=["person", "start", "end", "exit"],
    )
    with pytest.warns(InputWarning, match="2 of the 2 rows"):
        replace(rules, continue_codes=["change"], set_aside=True).read(table)


def test_commands_set_aside_invalid_rows(run_command, invalid_register):
    invalid_register.to_csv("register.csv", index=False)
    command = f"{FIT_COMMAND} --exits work=job,other=training+moved --id person --sampling-weights"
    assert "overwrite the input" in run_command(f"{command} --set-aside register.csv", 1).err
    run_command(f"{command} --set-aside invalid.csv --trust-spells --half-life 365")
    assert pd.read_csv("invalid.csv")["bad_row"].tolist() == [4002, 4003, 4004, 4005]
    rules = load("model.nc").fitted.rules
    assert rules.exits == {"work": ("job",), "other": ("training", "moved")}
    assert (rules.sampling_weights, rules.trust_spells, rules.half_life) == (True, True, 365)
    output = run_command(
        "predict model.nc register.csv --as-of 2024-12-31 --set-aside --trust-spells"
    ).out
    assert output.count("set aside: ") == 4


def test_half_life_splits_spells_into_weighted_segments():
    table = pd.DataFrame({"start": ["2024-12-06", "2024-12-11"], "end": [None, "2024-12-21"]})
    reader = resolve_outcome(table, Dates("start", "end", "2024-12-31", half_life=10))
    _, segments, account = reader.open_source(table).batch
    # The bands end on 11, 21 and 31 December.
    assert segments.entry.tolist() == [0, 5, 15, 0]
    assert segments.duration.tolist() == [5, 15, 25, 10]
    assert segments.weight.tolist() == [0.25, 0.5, 1, 0.5]
    assert segments.event.tolist() == [False, False, False, True]
    assert pd.factorize(segments.person)[0].tolist() == [0, 0, 0, 1]
    assert sum(account.values()) == len(reader.read_frame(table).spells) == 2


@pytest.fixture(scope="module")
def stationary_survival(rules):
    return predict_pooled_survival(simulate_register(50_000, seed=4), rules)


def test_half_life_tracks_recent_drop_in_hazard(rules, store_table, stationary_survival):
    register = simulate_register(8_000, seed=3, slump=1 / 3)
    unweighted = predict_pooled_survival(register, rules)
    weighted = predict_pooled_survival(store_table(register), replace(rules, half_life=120))
    # The recent hazard is two thirds of the stationary one, ignoring heterogeneity.
    expected = stationary_survival ** (2 / 3)
    assert abs(weighted - expected) < abs(unweighted - expected) / 2
