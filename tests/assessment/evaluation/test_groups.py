import numpy as np
import pandas as pd
import pytest

from bayes_cnb import assessment, simulate_register

STATISTICS = ["predicted", "calibration_gap", "selected", "missed", "false_alarms"]


@pytest.fixture(scope="module")
def result(model, X, outcome):
    return assessment.evaluate(model, X, times=[13], **outcome)


def flag_gaps(table):
    return table["gap"].dropna().astype(bool)


def test_random_groups_have_overlapping_intervals_and_no_gap(result):
    table = result.groups(np.random.default_rng(0).integers(0, 5, 3_343))
    assert table["lower"].max() < table["upper"].min()
    for name in STATISTICS:
        assert (table[name].between(table[f"{name}_lower"], table[f"{name}_upper"])).all()
        assert table[f"{name}_lower"].max() < table[f"{name}_upper"].min()
    assert not flag_gaps(table).any()


@pytest.mark.parametrize("office_count", [2, 5, 60])
def test_false_positive_rate_of_gaps_is_at_most_ten_percent(result, office_count):
    rng = np.random.default_rng(office_count)
    has_gap = [
        flag_gaps(result.groups(rng.integers(0, office_count, 3_343))).any() for _ in range(60)
    ]
    assert np.mean(has_gap) <= 0.1


def test_groups_detects_miscalibrated_group(register_model, rules):
    table = simulate_register(6_000, seed=2)
    office = np.random.default_rng(0).choice(list("abcde"), len(table))
    delayed_end = table["end"] + (table["end"] - table["start"])
    table["end"] = table["end"].mask(office == "c", delayed_end)
    groups = assessment.evaluate(register_model, table, rules, times=[180]).groups(office)
    assert "calibration_gap" in groups["gap"][2]
    assert groups["calibration_gap_upper"][2] < -0.1


def test_group_dependent_censoring_causes_no_gap(register_model, rules):
    table = simulate_register(30_000, seed=3)
    office = np.random.default_rng(0).choice(["steady", "busy"], len(table))
    move_date = table["start"] + pd.to_timedelta(
        np.random.default_rng(1).geometric(0.01, 30_000), "D"
    )
    is_censored = (office == "busy") & (
        move_date < table["end"].fillna(pd.Timestamp(rules.extract_date))
    )
    table = table.assign(
        end=table["end"].mask(is_censored, move_date), exit=table["exit"].mask(is_censored, "moved")
    )
    groups = assessment.evaluate(register_model, table, rules, times=[180]).groups(office)
    assert not flag_gaps(groups).any()


def test_groups_crosses_columns(register_model, register):
    result = assessment.evaluate(register_model, register, times=[180])
    table = result.groups(["sex", "disability"])
    assert table["group"].tolist() == ["female, no", "female, yes", "male, no", "male, yes"]
    assert (
        table["rows"].tolist() == register.value_counts(["sex", "disability"]).sort_index().tolist()
    )
    pd.testing.assert_frame_equal(result.groups("sex+disability"), table)


def test_small_groups_are_suppressed_with_their_names(result, X):
    table = result.groups(np.where(X.index < 5, "tiny", np.where(X.index < 9, "tinier", "large")))
    assert table["group"].tolist() == ["large", "(2 suppressed: under 30 rows)"]
    assert table.iloc[1, 2:].isna().all()
