from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from dateutil.relativedelta import relativedelta
from hypothesis import given
from hypothesis import strategies as st

from bayes_cnb import CensoredNaiveBayes, Dates, Durations, InputError, load
from bayes_cnb.spells.time_units import (
    compute_time_between,
    convert_to_unit,
    round_times,
    to_day_numbers,
)

pytestmark = pytest.mark.usefixtures("allow_boundary_warning")


@given(st.dates(date(1950, 1, 1), date(2050, 1, 1)), st.integers(0, 4_000))
def test_compute_time_between_matches_relativedelta_months(start, day_count):
    end = start + timedelta(day_count)
    whole_months = max(k for k in range(140) if start + relativedelta(months=k) <= end)
    last_anniversary = start + relativedelta(months=whole_months)
    next_anniversary = start + relativedelta(months=whole_months + 1)
    expected = whole_months + (end - last_anniversary) / (next_anniversary - last_anniversary)
    [actual] = compute_time_between(to_day_numbers([start]), to_day_numbers([end]), "months")
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("unit", "start", "end"),
    [
        ("months", "2024-01-01", "2024-02-01"),
        ("months", "2023-01-31", "2023-02-28"),
        ("months", "2024-02", "2024-03"),
        ("years", "2023-03-15", "2024-03-15"),
        ("years", "2020-02-29", "2021-02-28"),
    ],
)
def test_calendar_month_or_year_has_duration_one(unit, start, end):
    table = pd.DataFrame({"start": [start], "end": [end]})
    assert Dates("start", "end", "2024-12-31", unit=unit).read(table).spells.duration == [1]


@pytest.mark.parametrize("denominator", [10, 100, 7, 12])
def test_round_times_removes_floating_point_error(denominator):
    times = np.arange(2_000) / denominator
    float32_multiples = np.arange(2_000, dtype="f") * np.float32(1 / denominator)
    for perturbed in (times, times.astype("f"), (2020.3 + times) - 2020.3, float32_multiples):
        assert round_times(perturbed).tolist() == times.tolist()


def test_round_times_preserves_distinct_times():
    times = [1, 1.000001, 123_456_789, 123_456_790, 2e-9, 3e-9, np.inf]
    assert round_times(np.array(times)).tolist() == times


@pytest.mark.parametrize(
    "perturb_times", [lambda times: times.astype("f"), lambda times: (times + 2020.3) - 2020.3]
)
def test_fit_ignores_floating_point_error_at_edges(perturb_times, store_table):
    table = store_table(pd.DataFrame({"t": perturb_times(np.tile([0.1, 0.2, 0.3, 0.4], 10))}))
    model = CensoredNaiveBayes([0.1, 0.2], prior="flat").fit(table, Durations("t"))
    assert model.predict_survival(pd.DataFrame(index=[0]), [0.1]).iloc[0, 0] == pytest.approx(0.75)


@pytest.mark.parametrize(
    "eight_weeks",
    [
        timedelta(weeks=8),
        [np.timedelta64(56, "D")],
        np.array([8], "m8[W]"),
        np.timedelta64(56, "D"),
    ],
)
def test_convert_to_unit_converts_timedeltas(eight_weeks):
    assert convert_to_unit(eight_weeks, "weeks") == 8
    assert convert_to_unit(eight_weeks, "Day") == 56
    with pytest.raises(InputError, match="it is 'fortnights'"):
        convert_to_unit(eight_weeks, "fortnights")


@pytest.mark.parametrize("by_name", [False, True])
def test_model_fitted_on_timedeltas_accepts_timedeltas(by_name, tmp_path, make_featureless_frame):
    table = pd.DataFrame({"t": pd.to_timedelta([7, 14, 56, 70], "D")})
    model = CensoredNaiveBayes([14], prior="flat", features=[])
    model.fit(table, duration="t" if by_name else table["t"]).save(tmp_path / "model.nc")
    loaded_model, X = load(tmp_path / "model.nc"), make_featureless_frame(1)
    survival = loaded_model.predict_survival(X, np.array([1, 8], "m8[W]"))
    np.testing.assert_allclose(survival, [[0.75, 0.25]], atol=1e-6)
    conditional_survival = loaded_model.predict_survival(X, [56], elapsed=timedelta(weeks=2))
    assert conditional_survival.iloc[0, 0] == pytest.approx(0.5)
