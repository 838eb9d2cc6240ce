import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, assessment, simulate_register


def test_drift_is_detected_only_in_the_changed_period(register_model):
    table = simulate_register(8_000, seed=5)
    table["age"] = table["age"].mask(table["start"] >= "2024-10-01", table["age"] // 2 + 9)
    recent = assessment.drift(register_model, table, since="2024-10-01")
    assert recent.loc[recent["drifted"], "feature"].tolist() == ["age"]
    row_count = (table["start"] >= "2024-10-01").sum()
    assert recent.attrs["verdict"].startswith(f"Drift in 'age', among {row_count:,} rows")
    earlier = assessment.drift(register_model, table, since="2024-01-01", until="2024-09-30")
    assert earlier.attrs["verdict"].startswith("No drift")


def test_drift_ignores_high_psi_of_small_samples(register_model):
    tables = [
        assessment.drift(register_model, simulate_register(60, seed=seed)) for seed in range(30)
    ]
    assert np.median([table["psi"].max() for table in tables]) > 0.1
    assert sum(table["drifted"].any() for table in tables) <= 1


def test_drift_raises_if_period_has_no_dates_or_no_rows(model, X, register_model, register):
    with pytest.raises(InputError, match="fitted from dates"):
        assessment.drift(model, X, since="2024-01-01")
    with pytest.raises(InputError, match="no rows to compare"):
        assessment.drift(register_model, register, since=pd.Timestamp("2030-01-01"))


def test_drift_does_not_flag_training_rows(register_benchmark):
    spells = register_benchmark["simulate_spells"](np.full(730, 5), np.ones(730))
    spells.loc[spells["start"] >= "2018-10-01", "office"] = "A"
    model = CensoredNaiveBayes([90]).fit(spells, Dates("start", "end", "2018-12-31"))
    table = assessment.drift(model, spells, since="2018-10-01")
    assert table["psi"].max() > 1
    assert not table["drifted"].any()
    assert table.attrs["verdict"].startswith("No drift")


def test_drift_does_not_flag_seasons(seasonal_model, seasonal_spells):
    table = assessment.drift(seasonal_model, seasonal_spells, until="2021-04-30", by="office")
    assert table.attrs["verdict"].endswith("or in the entries and exits of 4 months.")
    flows = assessment.compare_flows(seasonal_model, seasonal_spells, "office")
    assert not flows["drifted"].any()
    assert 0.85 <= flows["actual"].between(flows["lower"], flows["upper"]).mean() <= 0.97
    office = seasonal_spells[seasonal_spells["office"] == "A"]
    expected = [office[name].between("2021-01-01", "2021-01-31").sum() for name in ("start", "end")]
    assert flows["actual"][:2].tolist() == expected


def test_drift_flags_exits_that_slow_by_a_third(register_benchmark, run_command):
    ratios = np.where(np.arange(1_186) < 1_095, 1, 2 / 3)  # for the first quarter of 2020
    spells = register_benchmark["simulate_spells"](np.full(1_186, 5), ratios)
    model = CensoredNaiveBayes().fit(spells, Dates("start", "end", "2019-12-31"))
    table = assessment.drift(model, spells)
    [row] = table[table["drifted"]].itertuples()
    assert row.feature == "(ended)"
    assert row.now / row.training == pytest.approx(2 / 3, abs=0.1)
    model.save("model.nc")
    spells.to_csv("spells.csv", index=False)
    output = run_command("drift model.nc spells.csv --by office --flows flows.csv --fail", status=3)
    assert "Drift in the entries or exits" in output.err
    assert len(pd.read_csv("flows.csv")) == 8 * 3 * 2


def test_drift_flags_the_group_whose_inflow_stops(seasonal_model, seasonal_spells):
    is_lost = (seasonal_spells["office"] == "C") & (seasonal_spells["start"] > "2021-03-31")
    flows = assessment.compare_flows(
        seasonal_model, seasonal_spells[~is_lost], "office", until="2021-06-30"
    )
    assert flows.loc[
        flows["drifted"], ["office", "state"]
    ].drop_duplicates().to_numpy().tolist() == [["C", "entered"]]
