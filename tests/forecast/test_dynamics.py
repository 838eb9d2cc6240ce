"""The monthly series of a fit, and the calendar effects that are forecast from them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import linalg
from scipy.stats import qmc
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from bayes_cnb import CensoredNaiveBayes, Dates, TableFile, load, simulate_register
from bayes_cnb.forecast import dynamics
from bayes_cnb.io import table as table_module
from bayes_cnb.spells.monthly import to_months
from bayes_cnb.spells.time_units import to_day_numbers

RULES = Dates("start", "end", "2020-12-31")
NEXT_YEAR = to_months(to_day_numbers("2021-01-01")) + np.arange(12)


@pytest.mark.parametrize("model", [7, 8])  # one has a slope, and the other has none
def test_errors_and_forecast_match_kalman_filter(model):
    values, variances = np.sin(np.arange(20)) / 5, np.full(20, 0.01)
    values[3] = variances[3] = np.nan
    posterior = dynamics._SeriesPosterior(values, variances, is_inflow=False)
    posterior.weights = np.eye(len(posterior.weights))[model]
    mean, *paths = posterior.simulate(np.eye(4), np.random.default_rng(0))

    # The states are the constant, the level, the slope, and a pair for each harmonic.
    point = qmc.Sobol(5, scramble=False).random(32)[model - 1] + 1 / 64
    lower, upper = dynamics._PRIOR_RANGES.T
    scale, reversion, shock_ratio, season_sd = lower * (upper / lower) ** point[:4]
    trend = np.array([[1 - reversion, 1], [0, 0.8]])
    trend_noise = np.diag([0.2, 0.3] if point[4] > 0.5 else [1, 0]) ** 2 * scale**2
    rotations = [linalg.expm([[0, angle], [-angle, 0]]) for angle in (np.pi / 6, np.pi / 3)]
    kalman_filter = KalmanFilter(1, 7, tolerance=0)
    kalman_filter.bind(np.append(values, [np.nan] * 4))
    kalman_filter["design"], kalman_filter["selection"] = [[1, 1, 0, 1, 0, 1, 0]], np.eye(7)
    kalman_filter["transition"] = linalg.block_diag(1, trend, *rotations)
    kalman_filter["state_cov"] = linalg.block_diag(0, trend_noise, np.zeros((4, 4)))
    kalman_filter["obs_cov"] = [[(scale * shock_ratio) ** 2 + 0.01]]
    trend_covariance = linalg.solve_discrete_lyapunov(trend, trend_noise)
    season_covariance = np.diag([1, 1, 1 / 8, 1 / 8]) * season_sd**2
    covariance = linalg.block_diag(0.3**2, trend_covariance, season_covariance)
    kalman_filter.initialize_known(np.zeros(7), covariance)
    expected = kalman_filter.filter()

    error_variances = expected.forecasts_error_cov[0, 0]
    errors = expected.forecasts_error[0] / np.sqrt(error_variances)
    np.testing.assert_allclose(posterior.errors[model], errors[:20], atol=1e-8)
    np.testing.assert_allclose(mean, expected.forecasts[0, 20:], atol=1e-8)
    forecast_variances = ((paths - mean) ** 2).sum(axis=0)
    np.testing.assert_allclose(forecast_variances, error_variances[20:] - 0.01, atol=1e-8)


def test_paths_recover_the_seasons_of_inflow_and_hazard(seasonal_model):
    paths = dynamics.simulate_paths(seasonal_model.fitted.calendar, NEXT_YEAR, 10, seed=0)
    angles = 2 * np.pi * (np.arange(12) + 0.5) / 12
    np.testing.assert_allclose(paths.entry_rates[0], 25 * np.exp(0.3 * np.cos(angles)), rtol=0.08)
    log_ratios = np.log(paths.hazard_ratios[0, :, 1, 0])
    np.testing.assert_allclose(log_ratios - log_ratios.mean(), 0.3 * np.sin(angles), atol=0.08)


def test_steady_register_has_no_hazard_effect(exits_model):
    paths = dynamics.simulate_paths(exits_model.fitted.calendar, NEXT_YEAR + 48, 100, seed=0)
    assert (paths.hazard_ratios[0] == 1).all()


def test_bulk_closure_is_reported_and_excluded_from_point_forecast(seasonal_spells, seasonal_model):
    closure_date, spells = pd.Timestamp("2020-12-10"), seasonal_spells.copy()
    is_closed = (spells["start"] < "2020-06-01") & ~(spells["end"] <= closure_date)
    spells.loc[is_closed & (spells["office"] < "E"), "end"] = closure_date
    model = CensoredNaiveBayes(features=["skill"]).fit(spells, RULES)
    assert model.summary().facts["Closures"] == "bulk closures on 2020-12-10"
    assert "Closures" not in seasonal_model.summary().facts
    ended = model.caseload(spells, [31], "2020-12-31").iloc[1]
    actual = (spells["end"].between("2021-01-01", "2021-01-31") & (spells["start"] < "2021")).sum()
    assert ended["expected"] == pytest.approx(actual, rel=0.15)


def test_month_end_batches_are_not_bulk_closures(seasonal_spells):
    spells = seasonal_spells.assign(end=seasonal_spells["end"] + pd.offsets.MonthEnd(0))
    model = CensoredNaiveBayes([60, 200], features=["skill"], prior="flat").fit(spells, RULES)
    assert len(model.fitted.calendar.bulk_days) == 0


def test_saved_series_give_same_caseload_and_contain_no_small_count(tmp_path):
    spells = simulate_register(400, seed=0)
    rules = Dates("start", "end", "2024-12-31", "exit", exits=["job", "training", "moved"])
    model = CensoredNaiveBayes(features=["sex"]).fit(spells, rules)
    model.save(tmp_path / "model.nc")
    loaded = load(tmp_path / "model.nc")
    series = loaded.fitted.calendar
    counts = np.append(series.observed, series.stock)
    assert np.nansum(series.observed[:, 1]) > 200
    assert not ((counts > 0) & (counts < 5)).any()
    arguments = (spells, [90], "2024-12-31")
    pd.testing.assert_frame_equal(
        loaded.caseload(*arguments, entrants="forecast"),
        model.caseload(*arguments, entrants="forecast"),
    )


def test_series_do_not_depend_on_batches_or_row_order(
    seasonal_spells, seasonal_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(table_module, "_VALUES_PER_BATCH", 1)
    seasonal_spells[::-1].to_parquet(tmp_path / "spells.parquet")
    model = CensoredNaiveBayes(features=["skill"]).fit(
        TableFile(tmp_path / "spells.parquet"), RULES
    )
    actual, expected = model.fitted.calendar, seasonal_model.fitted.calendar
    np.testing.assert_allclose(actual.observed, expected.observed)
    np.testing.assert_allclose(actual.expected, expected.expected, atol=0.02)


def test_half_life_does_not_reweight_the_inflow(register):
    fits = [
        CensoredNaiveBayes([90], features=["sex"], prior="flat").fit(register, rules).fitted
        for rules in (Dates("start", "end", "2024-12-31", half_life=days) for days in (None, 90))
    ]
    np.testing.assert_array_equal(*(fitted.calendar.observed[:, 0] for fitted in fits))


def test_fit_and_forecast_do_not_import_statsmodels():
    program = (
        "import sys, bayes_cnb as b; table = b.simulate_register(300, seed=0);"
        "rules = b.Dates('start', 'end', '2024-12-31');"
        "model = b.CensoredNaiveBayes(features=['sex']).fit(table, rules);"
        "model.forecast(table, [90], '2024-12-31'); sys.exit('statsmodels' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
