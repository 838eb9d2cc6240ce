from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, assessment, load, simulate_register
from bayes_cnb.spells.schema import HISTORY_COLUMNS

EPISODE_RULES = Dates(
    "start",
    "end",
    "2024-12-31",
    "exit",
    id="person",
    event_codes=["job"],
    censor_codes=["training", "moved"],
    continue_codes=["change"],
)
HISTORY_RULES = replace(EPISODE_RULES, birth="born", derive=["season", "history"])
SMALL_TABLE = pd.DataFrame(
    [
        ("a", "2024-03-11", "2024-03-31", "job", "y"),
        ("a", "2024-03-01", "2024-03-11", "change", "x"),
        ("a", "2024-05-10", None, None, "y"),
        ("b", "2023-01-05", "2023-01-06", "job", "x"),
        ("b", "2023-02-06", "2023-02-08", "job", "x"),
    ],
    columns=["person", "start", "end", "exit", "plan"],
).assign(born="1990-03-05")


@pytest.fixture(scope="module")
def recurrent_register():
    return simulate_register(2_000, seed=2, birth=True, returning=0.3)


@pytest.fixture(scope="module")
def recurrent_episodes(recurrent_register, split_into_episodes):
    return split_into_episodes(recurrent_register)


@pytest.fixture(scope="module")
def history_model(recurrent_episodes):
    return CensoredNaiveBayes().fit(recurrent_episodes, HISTORY_RULES)


@pytest.fixture(scope="module")
def episode_model(register, split_into_episodes):
    return CensoredNaiveBayes().fit(split_into_episodes(register), EPISODE_RULES)


def compute_if_lazy(result):
    return result.compute() if hasattr(result, "compute") else result


def test_episodes_and_derived_features_match_hand_calculation():
    frame, spells, account = HISTORY_RULES.read(SMALL_TABLE)
    assert spells.entry.tolist() == [10, 0, 0, 0, 0]
    assert spells.duration.tolist() == [30, 10, 235, 1, 2]
    assert account["censored", "goes on in the next episode"] == 1
    # Person a turns 34 during the first spell. The first spell of b is too early to have a history.
    assert frame["age_at_start"].tolist() == [33, 33, 34, 32, 32]
    assert frame["start_month"].tolist() == ["Mar", "Mar", "May", "Jan", "Feb"]
    expected_history = [[0, 0, np.nan], [0, 0, np.nan], [1, 30, 40], [np.nan] * 3, [1, 1, 31]]
    np.testing.assert_array_equal(frame[[*HISTORY_COLUMNS]], expected_history)


def test_zero_length_episode_merges_into_previous_episode():
    frame, spells, _ = EPISODE_RULES.read(SMALL_TABLE[:2].assign(end="2024-03-11"))
    assert (frame["plan"].item(), spells.duration.item(), spells.event.item()) == ("x", 10, True)


def test_read_raises_if_episode_is_missing():
    with pytest.raises(InputError, match="over a month passes between rows 1 and 2"):
        EPISODE_RULES.read(SMALL_TABLE[1:])


@pytest.mark.parametrize("gap_days", [0, 1])
def test_fit_to_equal_episodes_matches_fit_to_spells(
    register, register_model, split_into_episodes, store_table, gap_days
):
    episodes = split_into_episodes(register, gap_days)
    model = CensoredNaiveBayes().fit(store_table(episodes), EPISODE_RULES)
    assert sum(model.fitted.account.values()) == len(episodes)
    np.testing.assert_allclose(
        model.predict_survival(register[:50]),
        register_model.predict_survival(register[:50]),
        atol=1e-6,
    )


def test_history_features_use_no_future_information(recurrent_episodes):
    extract_date = pd.Timestamp("2023-09-30")
    earlier_table = recurrent_episodes[recurrent_episodes["start"] <= extract_date].copy()
    earlier_table.loc[earlier_table["end"] > extract_date, ["end", "exit"]] = None
    full_frame = HISTORY_RULES.read(recurrent_episodes).frame
    earlier_frame = replace(HISTORY_RULES, extract_date=extract_date).read(earlier_table).frame
    assert (earlier_frame["past_spells"] > 0).sum() > 50
    columns = [*HISTORY_COLUMNS]
    expected = full_frame.loc[earlier_frame.index, columns]
    pd.testing.assert_frame_equal(earlier_frame[columns], expected)


def test_fitting_and_scoring_derive_same_features(recurrent_episodes, history_model, store_table):
    feature_names = history_model.fitted.design.names
    assert {"age_at_start", "start_month", *HISTORY_COLUMNS} <= {*feature_names}
    frame = HISTORY_RULES.read(recurrent_episodes.reset_index(drop=True)).frame
    expected = history_model.predict_survival(frame[feature_names], [180])
    table = store_table(recurrent_episodes)
    model = CensoredNaiveBayes().fit(table, HISTORY_RULES)
    survival = compute_if_lazy(model.predict_survival(table, [180])).iloc[frame.index]
    np.testing.assert_allclose(survival, expected, atol=1e-6)
    forecasts = compute_if_lazy(model.forecast(table, [180])).iloc[frame.index]
    np.testing.assert_allclose(forecasts[["survival_180"]], expected, atol=1e-6)


def test_loaded_model_scores_one_subject_as_in_full_table(
    recurrent_episodes, history_model, tmp_path
):
    history_model.save(tmp_path / "model.nc")
    latest_subject = recurrent_episodes.loc[recurrent_episodes["start"].idxmax(), "person"]
    is_subject = recurrent_episodes["person"] == latest_subject
    actual = load(tmp_path / "model.nc").predict_survival(recurrent_episodes[is_subject])
    expected = history_model.predict_survival(recurrent_episodes)[is_subject]
    np.testing.assert_allclose(actual, expected)


@pytest.mark.usefixtures("allow_past_as_of")
def test_forecast_uses_current_episode_and_time_since_spell_start(
    register, register_model, episode_model, split_into_episodes, store_table
):
    as_of = pd.Timestamp("2024-06-30")
    options = {"times": [30], "as_of": as_of, "ahead": True, "running": True}
    table = store_table(split_into_episodes(register))
    actual = compute_if_lazy(episode_model.forecast(table, **options))
    actual = actual.astype({"person": str}).sort_values("person")
    expected = register_model.forecast(register, **options)
    assert len(expected) == ((register["start"] <= as_of) & ~(register["end"] <= as_of)).sum()
    assert actual["person"].tolist() == expected["person"].tolist()
    columns = ["elapsed", "survival_ahead_30"]
    np.testing.assert_allclose(actual[columns], expected[columns], atol=1e-6)


def test_forecast_raises_if_subject_has_two_running_spells(
    concatenate_tables, register, register_model, store_table
):
    table = concatenate_tables(register, register[register["end"].isna()][:1])
    with pytest.raises(InputError, match="only one running spell"):
        register_model.forecast(store_table(table), as_of="2024-12-31", running=True)


def test_commands_support_episodes_and_derived_features(
    run_command, recurrent_episodes, history_model
):
    recurrent_episodes.to_csv("register.csv", index=False)
    run_command(
        "fit register.csv --start start --end end --exit exit --extract-date 2024-12-31 "
        "--event-codes job --censor-codes training,moved --id person --continue-codes change "
        "--birth born --derive season,history --register-start 2022-01-01 -o model.nc"
    )
    run_command(
        "predict model.nc register.csv --as-of 2024-12-31 --running --ahead --times 1 -o scores.csv"
    )
    expected = history_model.forecast(
        recurrent_episodes, [1], "2024-12-31", ahead=True, running=True
    )
    actual = pd.read_csv("scores.csv")
    np.testing.assert_allclose(actual["survival_ahead_1"], expected["survival_ahead_1"], atol=1e-4)
    assert "training" in run_command("evaluate model.nc register.csv").out
    assert "No drift" in run_command("drift model.nc register.csv").err


@pytest.mark.parametrize("ahead", [False, True])
def test_back_test_of_episodes_matches_back_test_of_spells(
    recurrent_register, recurrent_episodes, ahead
):
    def run_back_test(table):
        return assessment.back_test(
            CensoredNaiveBayes(), table, "2023-12-31", HISTORY_RULES, times=[90], ahead=ahead
        )

    actual, expected = run_back_test(recurrent_episodes), run_back_test(recurrent_register)
    assert len(actual.spells) == len(expected.spells)
    assert actual.to_dict()["auc"] == pytest.approx(expected.to_dict()["auc"], abs=1e-6)


def test_birth_year_is_read_as_first_of_july():
    table = pd.DataFrame({"start": ["2024-06-30", "2024-07-01", "2024-07-01"], "end": None})
    rules = Dates("start", "end", "2024-12-31", birth="born")
    ages = rules.read(table.assign(born=[1990, 1990, None])).frame["age_at_start"]
    np.testing.assert_array_equal(ages, [33, 34, np.nan])
