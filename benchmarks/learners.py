"""bayes_cnb and its peers behind one interface.

A learner maps (X, duration, event, horizons) to a function from new rows to their survival.
"""

import numpy as np
import pandas as pd
import xgboost
from glum import GeneralizedLinearRegressor
from lifelines import CoxPHFitter
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from bayes_cnb import CensoredNaiveBayes

DAY_PERIOD_STARTS = np.array([0, 30, 60, 90, 180, 365, 730])


def make_bayes_cnb_learner(**settings):
    def fit(X, duration, event, horizons):
        model = CensoredNaiveBayes(**settings).fit(X, duration=duration, event=event)
        return lambda rows: model.predict_survival(rows, horizons).to_numpy()

    return fit


def fit_lifelines_cox(X, duration, event, horizons):
    def encode(frame):
        return pd.get_dummies(frame, drop_first=True, dtype=float)

    model = CoxPHFitter(penalizer=1e-4).fit(encode(X).assign(T=duration, E=event), "T", "E")
    return lambda rows: model.predict_survival_function(encode(rows), times=horizons).to_numpy().T


def fit_glum_piecewise(X, duration, event, horizons):
    """Fit a piecewise-exponential model of one exit, on the periods of DAY_PERIOD_STARTS."""
    starts = DAY_PERIOD_STARTS[duration.max() > DAY_PERIOD_STARTS]
    ends, encode = np.r_[starts[1:], np.inf], _make_categorical_encoder(X)
    [model] = _fit_poisson_models(encode(X), duration, [event], starts)
    period_effects = model.coef_[-len(starts) :]
    horizon_exposures = np.clip(horizons[:, None], starts, ends) - starts
    baseline = horizon_exposures @ np.exp(period_effects - period_effects[0])

    def predict(rows):
        first_period = pd.Categorical.from_codes(np.zeros(len(rows), int), starts)
        rates = model.predict(encode(rows).assign(period=first_period))
        return np.exp(-np.outer(rates, baseline))

    return predict


def fit_glum_exits(X, duration, exit, starts):
    """Return a piecewise-exponential model for each exit, on the periods that begin at `starts`.

    A missing number becomes the median and a flag, and a missing label becomes a level.
    """
    numbers = X.select_dtypes("number")
    flags = numbers.isna().loc[:, numbers.isna().any()].add_suffix("_missing")
    labels = X.drop(columns=numbers.columns).astype(str).fillna("missing").astype("category")
    features = pd.concat([numbers.fillna(numbers.median()), flags, labels], axis=1)
    exit_codes, exit_names = pd.factorize(exit)
    events = [exit_codes == code for code in range(len(exit_names))]
    return _fit_poisson_models(features, duration, events, starts)


def _fit_poisson_models(X, duration, events, starts):
    """Return a Poisson regression on person-period rows for each event mask in `events`."""
    ends, period_counts = np.r_[starts[1:], np.inf], np.searchsorted(starts, duration)
    person = np.repeat(np.arange(len(X)), period_counts)
    first_rows = np.repeat(period_counts.cumsum() - period_counts, period_counts)
    period = np.arange(len(person)) - first_rows
    offset = np.log(np.minimum(duration[person], ends[period]) - starts[period])
    is_last_period = period == period_counts[person] - 1
    person_periods = X.take(person).assign(period=pd.Categorical.from_codes(period, starts))
    models = []
    for event in events:
        model = GeneralizedLinearRegressor(family="poisson", alpha=1e-6, l1_ratio=0)
        ended = event[person] & is_last_period
        models.append(model.fit(person_periods, ended.astype(float), offset=offset))
    return models


def fit_xgboost_cox(X, duration, event, horizons):
    """Fit XGBoost's Cox model with its defaults, which is its fastest configuration."""
    encode = _make_categorical_encoder(X)
    X = encode(X)
    model = xgboost.XGBRegressor(objective="survival:cox", enable_categorical=True)
    model.fit(X, np.where(event, duration, -duration))
    baseline = _compute_breslow_hazard(model.predict(X), duration, event, horizons)
    return lambda rows: np.exp(-np.outer(model.predict(encode(rows)), baseline))


def fit_boosted_cox(X, duration, event, horizons):
    """Fit XGBoost's Cox model, with the number of rounds chosen by 3-fold cross-validation."""
    encode = _make_numeric_encoder(X)
    data = xgboost.DMatrix(encode(X), np.where(event, 1, -1) * (duration + 1e-6))
    settings = {
        "objective": "survival:cox",
        "eta": 0.05,
        "max_depth": 3,
        "subsample": 0.7,
        "min_child_weight": 5,
        "nthread": 1,
    }
    round_count = len(xgboost.cv(settings, data, 1000, nfold=3, early_stopping_rounds=30))
    model = xgboost.train(settings, data, round_count)
    baseline = _compute_breslow_hazard(model.predict(data), duration, event, horizons)
    return lambda rows: np.exp(-np.outer(model.predict(xgboost.DMatrix(encode(rows))), baseline))


def fit_ridge_cox(X, duration, event, horizons):
    model = CoxPHSurvivalAnalysis(alpha=1, ties="efron")
    return _fit_scikit_survival(model, X, duration, event, horizons)


def fit_survival_forest(X, duration, event, horizons):
    grid = np.unique(np.r_[np.quantile(duration, np.linspace(0, 1, 150)), horizons])
    model = RandomSurvivalForest(100, min_samples_leaf=15, random_state=0)
    return _fit_scikit_survival(model, X, grid[np.searchsorted(grid, duration)], event, horizons)


def _fit_scikit_survival(model, X, duration, event, horizons):
    encode = _make_numeric_encoder(X)
    model.fit(encode(X), Surv.from_arrays(event, duration))

    def predict(rows):
        curves = model.predict_survival_function(encode(rows), return_array=True)
        curves = np.c_[np.ones(len(rows)), curves]
        return curves[:, np.searchsorted(model.unique_times_, horizons, "right")]

    return predict


def _compute_breslow_hazard(ratios, duration, event, horizons):
    times, indices = np.unique(duration, return_inverse=True)
    risk_set_sums = np.bincount(indices, ratios)[::-1].cumsum()[::-1]
    cumulative_hazard = np.r_[0, np.cumsum(np.bincount(indices, event) / risk_set_sums)]
    return cumulative_hazard[np.searchsorted(times, horizons, "right")]


def _make_categorical_encoder(X):
    dtypes = {name: pd.CategoricalDtype(X[name].unique()) for name in X if X[name].dtype == object}
    return lambda frame: frame.astype(dtypes) if dtypes else frame


def _make_numeric_encoder(X):
    """Return an encoder to standardized dummies, median-imputed numbers and missingness flags."""
    training_dummies = pd.get_dummies(X, dtype=float).astype(float)

    def expand_columns(frame):
        dummies = pd.get_dummies(frame, dtype=float)
        dummies = dummies.reindex(columns=training_dummies.columns, fill_value=0)
        return np.c_[dummies.fillna(training_dummies.median()), dummies.isna()].astype(float)

    means, sds = expand_columns(X).mean(axis=0), expand_columns(X).std(axis=0)
    return lambda frame: (expand_columns(frame) - means)[:, sds > 1e-9] / sds[sds > 1e-9]
