"""A dated table is validated for scoring as it is for fitting."""

from dataclasses import replace
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, InputWarning, TableFile, assessment

AS_OF = "2024-12-31"
DATED_COMMANDS = [
    f"predict model.nc table.csv --as-of {AS_OF} -o result.csv",
    f"predict model.nc table.csv --as-of {AS_OF} --running -o result.csv",
    f"explain model.nc table.csv --as-of {AS_OF} -o result.csv",
    f"explain model.nc table.csv --as-of {AS_OF} --ahead --person 00000006 -o result.html",
    f"caseload model.nc table.csv --as-of {AS_OF} -o result.csv",
]
OUTCOME_COMMANDS = [
    "evaluate model.nc table.csv",
    "diagnose model.nc table.csv",
    "drift model.nc table.csv -o result.csv",
    "report model.nc table.csv -o result.html",
    f"fit table.csv --start start --end end --exit exit --exits job,training,moved --id person "
    f"--extract-date {AS_OF} -o result.nc",
]


@pytest.fixture
def get_errors(run_command, exits_model):
    """Return a function that runs commands that must fail and leave their outputs unchanged."""

    def get_errors(table, commands):
        exits_model.save("model.nc")
        table.to_csv("table.csv", index=False)
        output_paths = [Path(f"result.{suffix}") for suffix in ("csv", "html", "nc")]
        for path in output_paths:
            path.write_text("earlier result")
        errors = [run_command(command, status=1).err for command in commands]
        assert {path.read_text() for path in output_paths} == {"earlier result"}
        return errors

    return get_errors


@pytest.fixture(scope="module")
def no_exit_model(register):
    rules = Dates("start", "end", AS_OF)
    model = CensoredNaiveBayes([90, 365], prior="dirichlet", features=["sex"])
    return model.fit(register.drop(columns="exit"), rules)


def count_running(model, table, **options):
    """Return the number of spells that a caseload counts, as the sum over its states."""
    return model.caseload(table, [30], interval=None, **options)["expected"].sum()


def test_commands_raise_if_end_column_is_renamed(register, get_errors):
    for error in get_errors(register.rename(columns={"end": "end_date"}), DATED_COMMANDS):
        assert "no column 'end', but column 'exit' shows ended spells" in error
        assert f"in row 2 (and {register['end'].count() - 1:,} more)" in error


@pytest.mark.parametrize("code", ["job", "training", "deceased"])
def test_any_exit_code_without_end_date_raises(register, register_model, code):
    table = register[register["end"].isna()].astype({"exit": object})
    table.loc[table.index[3], "exit"] = code
    for rows in (table, table.drop(columns="end"), dd.from_pandas(table, npartitions=2)):
        with pytest.raises(InputError, match=f"'exit' .* found '{code}' in row {table.index[3]}"):
            register_model.caseload(rows, [30], AS_OF)


@pytest.mark.parametrize("absent_columns", [[], ["end"], ["exit"], ["end", "exit", "person"]])
def test_running_spells_need_no_end_or_exit_column(register, exits_model, absent_columns):
    table = register[register["end"].isna()].assign(exit="open").drop(columns=absent_columns)
    assert count_running(exits_model, table, as_of=AS_OF) == pytest.approx(len(table))


def test_censor_code_of_running_spells_needs_no_end_date(register, rules):
    table = register.astype({"exit": object}).fillna({"exit": "active"})
    rules = replace(rules, censor_codes=[*rules.censor_codes, "active"])
    model = CensoredNaiveBayes([90], prior="dirichlet", features=[]).fit(table, rules)
    running_rows = table[table["end"].isna()].drop(columns="end")
    assert count_running(model, running_rows, as_of=AS_OF) == pytest.approx(len(running_rows))


def test_renamed_end_column_raises_without_exit_column(register, exits_model, no_exit_model):
    table = register.rename(columns={"end": "closed", "exit": "reason"})
    for model in (exits_model, no_exit_model):
        with pytest.raises(InputError, match="no column 'end', but column 'closed' may hold"):
            model.caseload(table, [30], AS_OF)


def test_ended_spells_without_end_dates_warn(register, exits_model, no_exit_model):
    table = register.drop(columns=["end", "exit"])
    for model, rows in [(exits_model, table), (no_exit_model, table.assign(end=pd.NaT))]:
        with pytest.warns(InputWarning, match="no row has an end date in column 'end'"):
            model.forecast(rows, [30], AS_OF)
    long_spells = table[register["end"].isna() & (table["start"] < "2023-12-31")]
    assert exits_model.forecast(long_spells, [30], AS_OF)["elapsed"].min() > 365


def test_commands_raise_alike_if_end_dates_are_blank(register, get_errors):
    table = register.assign(end=register["end"].mask(register.index % 10 == 0))
    for error in get_errors(table, DATED_COMMANDS + OUTCOME_COMMANDS):
        assert "column 'exit' needs a date in column 'end' for an event code: found" in error
        assert "in row 2 " in error


def test_commands_raise_alike_if_table_is_stacked(register, get_errors):
    for error in get_errors(pd.concat([register] * 2), DATED_COMMANDS + OUTCOME_COMMANDS):
        assert "'person'" in error
        assert "more pairs)" in error


def test_caseload_with_elapsed_column_raises_if_rows_repeat(register, exits_model):
    table = register[:200].drop(columns=["start", "end", "exit"]).assign(waited=np.arange(200))
    with pytest.raises(InputError, match=r"column 'person' .* 3 of 203 rows repeat"):
        exits_model.caseload(pd.concat([table, table[:3]]), [30], elapsed="waited")


def test_caseload_warns_if_table_without_ids_is_stacked(register, no_exit_model):
    with pytest.warns(InputWarning, match="rows repeat an earlier row"):
        no_exit_model.caseload(pd.concat([register] * 2), [30], AS_OF)


def test_caseload_groups_are_not_padded_by_spaces_after_separators(register, exits_model, tmp_path):
    (tmp_path / "table.csv").write_text(register[:200].to_csv(index=False).replace(",", ", "))
    counts = exits_model.caseload(TableFile(tmp_path / "table.csv"), [30], AS_OF, by="sex")
    assert set(counts["sex"]) == {"female", "male"}


def test_undated_scores_allow_copies_of_one_row(register, exits_model):
    scenarios = pd.concat([register[:1].assign(age=age) for age in (25, 60)])
    forecasts = exits_model.forecast(scenarios, [180])
    assert forecasts["survival_180"].is_monotonic_increasing


def test_caseload_reports_and_limits_rows_set_aside(register, exits_model):
    running_rows = register[register["end"].isna()]
    table = pd.concat([register, running_rows[:5]], ignore_index=True)
    with pytest.warns(InputWarning, match="5 of the 4,005 rows were set aside: it overlaps"):
        count = count_running(exits_model, table, as_of=AS_OF, set_aside=True)
    assert count == pytest.approx(len(running_rows))
    table = register.assign(start=register["start"].mask(register.index % 3 == 0))
    with pytest.raises(InputError, match="too many to set aside"):
        count_running(exits_model, table, as_of=AS_OF, set_aside=True)


def test_blank_feature_warns_although_training_had_missing_values(register, exits_model):
    with pytest.warns(
        InputWarning, match="'last_wage' is empty in 4,000 of 4,000 rows, against 5%"
    ):
        exits_model.predict_survival(register.assign(last_wage=np.nan))


def test_caseload_warns_if_weight_column_is_renamed(register, rules):
    model = CensoredNaiveBayes([90], prior="dirichlet", features=[])
    model.fit(register.assign(weight=1.5), replace(rules, weight="weight"))
    with pytest.warns(InputWarning, match="no column 'weight'"):
        model.caseload(register.assign(wgt=1.5), [30], AS_OF)


def test_start_dates_rounded_to_months_warn_unless_rounded_in_training(register, no_exit_model):
    table = register.assign(start=register["start"].dt.to_period("M").dt.start_time)
    with pytest.warns(InputWarning, match="'start' holds one date in each month"):
        no_exit_model.forecast(table, as_of=AS_OF)
    model = CensoredNaiveBayes([90], prior="dirichlet", features=[])
    model.fit(table, no_exit_model.fitted.rules)
    assert model.forecast(table, as_of=AS_OF)["elapsed"].count() == register["end"].isna().sum()


def test_model_in_hours_raises_on_dates_without_times():
    rng = np.random.default_rng(0)
    starts = pd.Timestamp("2024-12-01") + pd.to_timedelta(rng.uniform(0, 720, 300), "h").round("s")
    table = pd.DataFrame(
        {"start": starts, "end": starts + pd.to_timedelta(rng.integers(1, 20, 300), "h")}
    )
    rules = Dates("start", "end", AS_OF, unit="hours")
    model = CensoredNaiveBayes([6], prior="dirichlet").fit(table, rules)
    with pytest.raises(InputError, match="column 'start' holds no times of day"):
        model.forecast(table.assign(start=starts.normalize()), as_of=AS_OF)


def test_as_of_before_extract_date_warns_in_every_dated_call(register, exits_model):
    as_of = "2023-03-31"
    is_running = (register["start"] <= as_of) & ~(register["end"] <= as_of)
    person = register["person"][is_running].iloc[0]
    for score in (
        exits_model.forecast,
        exits_model.explain,
        exits_model.caseload,
        lambda table, as_of: assessment.person_page(
            exits_model, table, 30, as_of, ahead=True, person=person
        ),
    ):
        with pytest.warns(InputWarning, match=r"fitted on data up to 2024-12-31.*back-test"):
            score(register, as_of=as_of)
