"""Forecast the calendar effects: paths of the monthly series, and each group's ratio to them.

Each series is a constant, a damped level and slope, two harmonics and a monthly shock: equation
(calendar-state). That is a stationary Gaussian process, whose variances are averaged over a grid.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple, Self

import numpy as np
import scipy  # loads `scipy.stats`, which is slow to import, on first use
from scipy.linalg import solve_triangular
from scipy.special import softmax

from bayes_cnb.forecast.series import BAND_LOADINGS, CalendarSeries
from bayes_cnb.spells.monthly import BAND_COUNT, get_month_ends, to_months

# The log-uniform prior of a series' monthly variation. A hazard is on the log scale, and the inflow
# on that of 2√rate, so that every standard deviation is a relative change.
_PRIOR_RANGES = np.array(
    [
        (0.01, 0.6),  # the scale of the level's innovations
        (0.01, 0.4),  # 1 − the level's autocorrelation
        (0.1, 1.5),  # the shock's standard deviation over that scale
        (0.01, 0.4),  # the standard deviation of the first harmonic's coefficients
    ]
)
_GRID_SIZE = 32
_FIXED_SEASON_SDS = (0.05, 0.2)  # of further models, which have seasons and nothing else
_SLOPE_DAMPING = 0.8
_HAZARD_SD, _INFLOW_SD = 0.3, 1.0  # of the constant
_STEADY_PRIOR = 0.25  # the prior probability that a series does not vary
_MAX_STEADY_POSTERIOR = 0.05  # above this, the point forecast has no effect on a hazard
_HALF_LIFE_MONTHS = 24  # of a month's weight in the likelihood and in the bootstrap
_SCALE_DEGREES_OF_FREEDOM = 8  # each path is Student's t, because volatility changes
_PRIOR_MONTHS = 6  # normal innovations weigh as much as this many observed months
_MIN_MONTH_DAYS = 15  # a shorter last month is forecast and not observed
_SUPPRESSED_COUNT = 3.0  # stands for a count from 1 to 4

_SIGNIFICANCE_LEVEL = 0.01  # of Pearson's test that the groups differ
_DISCOUNT = 0.7  # per month, of the counts that give a group's current ratio
_LEADS = np.array([1, 3, 6, 12])  # months ahead at which the forecast errors are measured
_MIN_MONTHS = 3  # before the first rolling forecast
_VARIANCE_GRID = np.geomspace(1e-5, 4, 30)
_PRIOR_VARIANCE = 0.2**2  # of a ratio, if the table has too little history to estimate it


class CalendarPaths(NamedTuple):
    """Calendar effects by draw and month. Draw 0 is the point forecast."""

    entry_rates: np.ndarray  # per day
    hazard_ratios: np.ndarray  # by band and exit
    bulk_hazards: np.ndarray  # by band and exit; added to the hazard of a whole month


class _Models(NamedTuple):
    """The stationary moments of equation (calendar-state), by model. The first model is steady."""

    persistence: np.ndarray  # the level's autocorrelation, given the slope
    level_variance: np.ndarray
    level_slope_covariance: np.ndarray
    season_variance: np.ndarray
    shock_variance: np.ndarray

    def compute_autocovariances(self, lag_count: int, is_inflow: bool) -> np.ndarray:
        """Return the autocovariances of a series, lags by models."""
        lags = np.arange(lag_count)[:, None]
        decay = self.persistence**lags
        slope_response = (decay - _SLOPE_DAMPING**lags) / (self.persistence - _SLOPE_DAMPING)
        trend = decay * self.level_variance + slope_response * self.level_slope_covariance
        angles = 2 * np.pi * lags / 12
        season = (np.cos(angles) + np.cos(2 * angles) / 8) * self.season_variance
        constant = np.full(len(self.persistence), _INFLOW_SD if is_inflow else _HAZARD_SD) ** 2
        constant[0] *= is_inflow  # a steady hazard is that of the fit
        return np.asarray(constant + trend + season + (lags == 0) * self.shock_variance)


class _SeriesPosterior:
    """The models' weights, given the `values` of a series and their sampling `variances`.

    Both are by month, and NaN where the series is unobserved. So are the standardised one-step
    errors: `errors` for each model, and `innovations` for their average.
    """

    def __init__(self, values: np.ndarray, variances: np.ndarray, is_inflow: bool) -> None:
        self.variances, self.is_inflow = variances, is_inflow
        level_variances, is_observed = _list_models().level_variance, np.isfinite(values)
        model_count, observed_values = len(level_variances), values[is_observed]
        self.errors, error_sds = np.full((2, model_count, len(values)), np.nan)
        for model, factor in self._factorize(range(model_count), 0):
            self.errors[model, is_observed] = solve_triangular(factor, observed_values, lower=True)
            error_sds[model, is_observed] = factor.diagonal()
        log_densities = -(self.errors**2) / 2 - np.log(error_sds)
        log_likelihoods = np.nansum(log_densities * _compute_recency_weights(len(values)), axis=1)

        is_short = is_observed[1:].sum() < _PRIOR_MONTHS
        # A short series cannot rule out the models whose level varies by orders of magnitude.
        prior = 1 / (1 + is_short * level_variances[1:] / _HAZARD_SD**2)
        prior = np.append(_STEADY_PRIOR, (1 - _STEADY_PRIOR) * prior / prior.sum())
        self.weights = softmax(np.log(prior) + log_likelihoods)
        self.innovations = np.full(len(values), np.nan)
        if not is_short:
            errors = self.weights @ self.errors
            self.innovations = (errors - np.nanmean(errors[1:])) / max(np.nanstd(errors[1:]), 1e-9)

    def simulate(self, innovations: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return the posterior mean, and a path for each column of `innovations`, by month."""
        month_count, draw_count = innovations.shape
        drawn_models = generator.choice(len(self.weights), draw_count, p=self.weights)
        past_errors = self.errors[:, np.isfinite(self.variances)]
        paths = np.zeros((1 + draw_count, month_count))
        for model, factor in self._factorize(np.flatnonzero(self.weights > 1e-9), month_count):
            past_factor, future_factor = np.hsplit(factor[-month_count:], [-month_count])
            mean = past_factor @ past_errors[model]
            draws = np.flatnonzero(drawn_models == model)
            paths[0] += self.weights[model] * mean
            paths[1 + draws] = mean + (future_factor @ innovations[:, draws]).T
        return paths

    def _factorize(self, models: Iterable, future_count: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each model with its Cholesky factor for the observed and `future_count` months."""
        variances = np.append(self.variances, np.full(future_count, 1e-10))
        autocovariances = _list_models().compute_autocovariances(len(variances), self.is_inflow)
        months = np.flatnonzero(np.isfinite(variances))
        lags, noise = np.abs(months[:, None] - months), np.diag(variances[months])
        for model in models:
            yield model, np.linalg.cholesky(autocovariances[:, model].take(lags) + noise)


def simulate_paths(
    series: CalendarSeries, months: np.ndarray, draw_count: int, seed: int
) -> CalendarPaths:
    """Return the point forecast and `draw_count` draws of the effects in each of `months`.

    Every series takes its innovations from the same past month, which preserves their dependence.
    """
    observed_series, posteriors = _fit_series(series)
    observed_count = len(observed_series.observed)
    leads = np.maximum(months - observed_series.grid.first_month - observed_count, 0)
    shape = (int(leads.max()) + 1, draw_count)
    month_generator, normal_generator, generator = np.random.default_rng(seed).spawn(3)

    # The last row of each pool stands for the prior. The first month has no one-step forecast.
    recency = np.append(_compute_recency_weights(observed_count)[1:], _PRIOR_MONTHS)
    past_months = 1 + month_generator.choice(len(recency), shape, p=recency / recency.sum())
    pool = np.column_stack([posterior.innovations for posterior in posteriors])
    innovations = np.pad(pool, [(0, 2), (0, 0)], constant_values=np.nan)[past_months]
    normal_innovations = normal_generator.standard_normal(innovations.shape)
    innovations = np.where(np.isnan(innovations), normal_innovations, innovations)
    precisions = generator.chisquare(_SCALE_DEGREES_OF_FREEDOM, (draw_count, 1))
    innovations *= np.sqrt(_SCALE_DEGREES_OF_FREEDOM / precisions)

    effects = np.empty((1 + draw_count, len(leads), len(posteriors)))
    for index, posterior in enumerate(posteriors):
        paths = posterior.simulate(innovations[..., index], generator)[:, leads]
        is_negligible = index > 0 and posterior.weights[0] > _MAX_STEADY_POSTERIOR
        effects[..., index] = paths - paths[0] * is_negligible
    inflow, exits, bands = np.split(effects, [1, -len(BAND_LOADINGS)], axis=-1)
    log_ratios = exits[..., None, :] + (bands @ BAND_LOADINGS)[..., None]
    bulk_hazards = np.pad(observed_series.bulk_hazards, [(0, 2), (0, 0), (0, 0)])
    bulk_months = np.vstack([np.full(len(leads), -1), past_months[leads].T])  # none in draw 0
    return CalendarPaths(
        entry_rates=series.entry_rate * np.maximum(1 + inflow[..., 0] / 2, 0) ** 2,
        hazard_ratios=np.exp(log_ratios.clip(-20, 20)),
        bulk_hazards=bulk_hazards[bulk_months],
    )


@lru_cache(maxsize=8)
def _fit_series(series: CalendarSeries) -> tuple[CalendarSeries, list[_SeriesPosterior]]:
    """Return the months that are used, and the posterior of each series."""
    last_day = series.grid.last_day
    previous_month_end = int(get_month_ends(to_months(last_day) - 1))
    if last_day - previous_month_end < _MIN_MONTH_DAYS:
        series = series.truncate(previous_month_end)
    observed = np.nan_to_num(series.observed, nan=_SUPPRESSED_COUNT)
    expected = np.where(series.expected >= 1, series.expected, np.nan)
    # The second term removes the bias of the logarithm of a Poisson count.
    values = np.log((observed + 0.5) / (expected + 0.5)) + 0.5 * expected / (expected + 0.5) ** 2
    variances = series.null_variances / expected / np.sqrt((observed + 0.5) * (expected + 0.5))
    values[:, 0] = 2 * (np.sqrt((observed[:, 0] + 0.25) / expected[:, 0]) - 1)
    variances[:, 0] = 1 / expected[:, 0]
    return series, [
        _SeriesPosterior(values[:, index], variances[:, index], is_inflow=index == 0)
        for index in range(values.shape[1])
    ]


def _compute_recency_weights(month_count: int) -> np.ndarray:
    return 0.5 ** (np.arange(month_count)[::-1] / _HALF_LIFE_MONTHS)


@cache
def _list_models() -> _Models:
    """Return the steady model, models at Sobol points of the prior, and purely seasonal ones."""
    sampler = scipy.stats.qmc.Sobol(len(_PRIOR_RANGES) + 1, scramble=False)
    points = sampler.random(_GRID_SIZE) + 0.5 / _GRID_SIZE
    lower, upper = _PRIOR_RANGES.T
    grid = np.column_stack([lower * (upper / lower) ** points[:, :-1], points[:, -1]])
    steady, *seasonal = [(0, 1, 0, season_sd, 0) for season_sd in (0, *_FIXED_SEASON_SDS)]
    scale, reversion, shock_ratio, season_sd, slope_quantile = np.vstack([steady, grid, seasonal]).T
    # Half of the models have a smooth trend, and the others a level with no slope.
    level_sd, slope_sd = scale * np.where(slope_quantile > 0.5, [[0.2], [0.3]], [[1], [0]])
    # The solution of the discrete Lyapunov equation of the level and the slope.
    persistence, slope_variance = 1 - reversion, slope_sd**2 / (1 - _SLOPE_DAMPING**2)
    covariance = _SLOPE_DAMPING * slope_variance / (1 - persistence * _SLOPE_DAMPING)
    increment = level_sd**2 + slope_variance + 2 * persistence * covariance
    level_variance = increment / (1 - persistence**2)
    shock_variance = (scale * shock_ratio) ** 2
    return _Models(persistence, level_variance, covariance, season_sd**2, shock_variance)


class GroupEffects(NamedTuple):
    """Ratios to the whole table, by group and series: the inflow, each exit, and each age band."""

    ratios: np.ndarray
    variances: np.ndarray  # relative, of the ratio over the months up to each of `_LEADS`

    @classmethod
    def from_prior(cls, entry_counts: np.ndarray, exit_count: int, in_model: bool) -> Self:
        """Return the effects with no history. `entry_counts` are the groups' effective counts.

        If the groups are `in_model`, the posterior already holds their hazards' uncertainty.
        """
        ratios = np.ones((len(entry_counts), 1 + exit_count + BAND_COUNT))
        variances = np.zeros((*ratios.shape, len(_LEADS)))
        ratios[:, 0] = entry_counts / max(entry_counts.sum(), 1e-300)
        if len(entry_counts) > 1:
            variances[:, 0] = _PRIOR_VARIANCE + 1 / np.maximum(entry_counts[:, None], 1)
            variances[:, 1:-BAND_COUNT] = _PRIOR_VARIANCE * (not in_model)
        return cls(ratios, variances)

    @classmethod
    def from_history(cls, entries: np.ndarray, exits: np.ndarray, expected: np.ndarray) -> Self:
        """Estimate from counts by group and month. `exits` and `expected` are by band and exit."""
        expected = expected * exits.sum(axis=0) / np.maximum(expected.sum(axis=0), 1e-300)
        mean_entries = np.broadcast_to(entries.mean(axis=0), entries.shape)
        estimates = [_forecast_ratios(entries, mean_entries)]
        for exit in range(exits.shape[-1]):
            observed = exits[..., exit].sum(axis=-1)
            estimates.append(_forecast_ratios(observed, expected[..., exit].sum(axis=-1)))
            expected[..., exit] *= estimates[-1][0][:, None, None]
        for band in range(BAND_COUNT):
            counts = (values[:, :, band].sum(axis=-1) for values in (exits, expected))
            estimates.append(_forecast_ratios(*counts))
        ratios, variances = zip(*estimates, strict=True)
        return cls(np.stack(ratios, axis=1), np.stack(variances, axis=1))

    @property
    def hazard_ratios(self) -> np.ndarray:
        """The ratios by group, band and exit."""
        return _combine_series(self.ratios)

    def draw_deviations(
        self, group: int, leads: np.ndarray, normal_draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return gamma factors with mean 1, by draw and lead, of a group's inflow and hazards.

        `normal_draws` is draws by series. It is transformed as in Wilson and Hilferty (1931).
        """
        variances = np.stack([np.interp(leads, _LEADS, row) for row in self.variances[group]], -1)
        variances = np.minimum(variances, _VARIANCE_GRID[-1]) / 9
        factors = np.maximum(1 - variances + normal_draws[:, None] * np.sqrt(variances), 0) ** 3
        return factors[..., 0], _combine_series(factors)


def _combine_series(ratios: np.ndarray) -> np.ndarray:
    """Return the products (..., bands, exits) of the band and exit series in the last axis."""
    return np.asarray(ratios[..., -BAND_COUNT:, None] * ratios[..., None, 1:-BAND_COUNT])


def _forecast_ratios(observed: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's current ratio, and its relative variance at each of `_LEADS`.

    The variance includes the negative binomial overdispersion of past forecasts of all groups.
    """
    month_count = observed.shape[1]
    origins = np.arange(min(_MIN_MONTHS, month_count), month_count + 1)
    estimates = [_estimate_ratios(observed[:, :stop], expected[:, :stop]) for stop in origins]
    ratios, variances = np.stack(estimates, axis=-1)
    totals = np.cumulative_sum(np.stack([observed, expected]), axis=-1, include_initial=True)
    excess_variances = []
    for lead in _LEADS[np.less(_LEADS, len(origins))]:
        counts, means = np.diff(totals[..., [origins[:-lead], origins[lead:]]], axis=-2)[..., 0, :]
        means = np.maximum(means * ratios[:, :-lead], 1e-3)
        sizes = 1 / (variances[:, :-lead] + _VARIANCE_GRID[:, None, None])
        log_likelihoods = scipy.stats.nbinom.logpmf(counts.round(), sizes, sizes / (sizes + means))
        excess_variances.append(_VARIANCE_GRID[log_likelihoods.sum(axis=(1, 2)).argmax()])
    excess_variances = excess_variances or [_PRIOR_VARIANCE]
    excess = np.pad(excess_variances, (0, len(_LEADS) - len(excess_variances)), "edge")
    return ratios[:, -1], variances[:, -1:] + excess


def _estimate_ratios(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return (ratios, relative variances): the recent ratio, shrunk toward the long-run one."""
    ratios, variances = _shrink_ratios(observed.sum(axis=1), expected.sum(axis=1))
    weights = _DISCOUNT ** np.arange(observed.shape[1])[::-1]
    weights *= weights.sum() / (weights @ weights)  # so that a weighted sum has Poisson variance
    changes, change_variances = _shrink_ratios(observed @ weights, ratios * (expected @ weights))
    return np.stack([ratios * changes, np.maximum(variances, change_variances)])


def _shrink_ratios(observed: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Poisson-gamma posterior means and relative variances of observed over expected.

    The prior variance is the DerSimonian-Laird estimate, or 0 if Pearson's test does not reject 0.
    """
    is_informative = expected >= 1
    means, degrees_of_freedom = expected[is_informative], np.count_nonzero(is_informative) - 1
    statistic = ((observed[is_informative] - means) ** 2 / means).sum()
    if degrees_of_freedom < 1 or statistic < scipy.stats.chi2.isf(
        _SIGNIFICANCE_LEVEL, degrees_of_freedom
    ):
        return np.ones(len(observed)), np.zeros(len(observed))
    prior_count = (means.sum() - means @ means / means.sum()) / (statistic - degrees_of_freedom)
    return (observed + prior_count) / (expected + prior_count), 1 / (observed + prior_count)
