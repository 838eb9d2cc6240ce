"""The scikit-learn estimator, which validates arguments and delegates to the lower layers."""

from collections.abc import Sequence, Sized
from copy import copy
from datetime import date, timedelta
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.output import write_bytes
from bayes_cnb.estimator import labeling, training
from bayes_cnb.estimator.brier import compute_brier_skill
from bayes_cnb.estimator.summary import Summary
from bayes_cnb.forecast import predictions
from bayes_cnb.forecast.batches import ScoringBatches, ScoringOptions, read_scoring_batch
from bayes_cnb.forecast.caseload import CaseloadOptions, forecast_caseload, parse_dated_times
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.individual import (
    ForecastOptions,
    tabulate_attributions,
    tabulate_forecasts,
    validate_fractions,
)
from bayes_cnb.forecast.marginal import MeasureOptions, tabulate_marginal
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.forecast.register import list_group_columns
from bayes_cnb.forecast.remaining import predict_remaining_columns
from bayes_cnb.forecast.timeline import Entrants, HazardRatio
from bayes_cnb.io.frames import Table, distribute_over_partitions
from bayes_cnb.likelihood.prediction import PredictionQuery, predict_class_probabilities
from bayes_cnb.priors.dirichlet import Concentration
from bayes_cnb.priors.power_prior import HistoricalModel
from bayes_cnb.spells.rules import Column, OutcomeColumns, Rules, resolve_outcome
from bayes_cnb.spells.spells import tabulate_account
from bayes_cnb.spells.time_units import convert_to_unit

# PyMC, xarray, h5netcdf and sqlglot are slow to import, so methods import them on first use.
if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

# `inspect.signature` evaluates annotations but not type aliases, so it needs neither import.
type PyMCModel = pm.Model
type Trace = xr.DataTree | xr.Dataset | pm.Approximation
type DataArray = xr.DataArray
type DataTree = xr.DataTree

_SAMPLER_SETTINGS = ("draws", "chains", "random_state")


class CensoredNaiveBayes(BaseEstimator):
    """Naive Bayes whose class is a right-censored duration.

    Prediction methods match columns by name, and return lazy results for a Dask DataFrame.

    Parameters
    ----------
    edges : array-like, optional
        The increasing upper bounds of the classes; by default chosen from the event times.
    prior : {"smooth", "flat", "dirichlet"}, a fitted model or the path of one
        "flat" gives the MCCCLE. A fitted model becomes the mean of a smooth prior.
    prior_weight : float
        The weight of the model given as `prior`, from 0 to 1.
    concentration : float or dict, optional
        The Dirichlet parameter, at least 1; by default 30 pseudo-rows per class. A dict maps a
        feature or "class_prior" to a number, an array of classes by levels, or values by level.
    objective : {"conditional", "joint"}
        The likelihood to maximise. "joint" is classical naive Bayes.
    categorical : sequence of str or int, optional
        Numeric columns to treat as categorical.
    features : sequence of str or int, optional
        The columns to use; by default all except identifiers, dates and the outcome.
    include : sequence of str or int, optional
        Columns to use although screening takes them for an identifier, a date or the outcome.
    draws : int
        The number of NUTS draws per chain. With 0, intervals use the Laplace approximation.
    chains : int
        The number of NUTS chains.
    random_state : int, RandomState or Generator, optional
        The seed of the posterior draws.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, simulate
    >>> data = simulate(500, seed=0)
    >>> model = CensoredNaiveBayes().fit(data.X, duration=data.duration, event=data.event)
    >>> model.predict(data.X).shape
    (500,)
    """

    fitted_: Fitted
    _fitted_settings = ""  # `_format_settings()` at the time of the fit
    _has_feature_names = True

    def __init__(
        self,
        edges: ArrayLike | None = None,
        *,
        prior: str | Path | CensoredNaiveBayes | HistoricalModel = "smooth",
        prior_weight: float = 1.0,
        concentration: Concentration | None = None,
        objective: str = "conditional",
        categorical: Sequence[str | int] | None = None,
        features: Sequence[str | int] | None = None,
        include: Sequence[str | int] | None = None,
        draws: int = 0,
        chains: int = 4,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
    ) -> None:
        self.edges = edges
        self.prior = prior
        self.prior_weight = prior_weight
        self.concentration = concentration
        self.objective = objective
        self.categorical = categorical
        self.features = features
        self.include = include
        self.draws = draws
        self.chains = chains
        self.random_state = random_state

    # Fitting

    def fit(
        self,
        X: Table,
        y: Rules | np.ndarray | None = None,
        *,
        duration: Column = None,
        event: Column = None,
        exit: Column = None,
        entry: Column = None,
        duration_upper: Column = None,
        sample_weight: Column = None,
        sampling_weights: bool = False,
    ) -> Self:
        """Fit the model to censored spells.

        Parameters
        ----------
        X : DataFrame, array, TableFile or Dask DataFrame
            One row per spell. Polars and Arrow tables are accepted too.
        y : Durations, Dates or structured array, optional
            Rules that read the spells from X, or scikit-survival's array. Or pass `duration`.
        duration : array-like or column name, optional
            The observed duration of each spell.
        event : array-like or column name, optional
            True if the spell ended at `duration`, and False if it was censored.
        exit : array-like or column name, optional
            For competing exits: the label of the exit, missing if the spell was censored.
        entry : array-like or column name, optional
            For delayed entry: the duration at which observation began.
        duration_upper : array-like or column name, optional
            For interval censoring: the event lies in (`duration`, `duration_upper`]. A missing
            value changes nothing.
        sample_weight : array-like or column name, optional
            The number of spells that the row represents.
        sampling_weights : bool
            Treat the weights as survey weights, even if they are integers.

        Returns
        -------
        self

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([1], prior="flat")
        >>> model.fit([[0]] * 4, duration=[1, 1, 2, 3], event=[1, 0, 1, 0]).class_prior_.round(2)
        array([0.25, 0.75])
        """
        outcome = OutcomeColumns(duration, event, entry, sample_weight, exit, duration_upper)
        reader = resolve_outcome(X, y, outcome, sampling_weights=sampling_weights)
        self.fitted_ = training.fit_model(X, reader, vars(self))
        self._has_feature_names = _has_column_names(X)
        self._fitted_settings = self._format_settings()
        return self

    def to_pymc(
        self,
        X: Table,
        y: Rules | np.ndarray | None = None,
        *,
        duration: Column = None,
        event: Column = None,
        exit: Column = None,
        entry: Column = None,
        duration_upper: Column = None,
        sample_weight: Column = None,
        sampling_weights: bool = False,
    ) -> PyMCModel:
        """Build the PyMC model whose mode `fit` finds.

        The smooth prior depends on the data, so this runs a fit unless the estimator is already
        fitted to these rows.

        Parameters
        ----------
        X, y, duration, event, exit, entry, duration_upper, sample_weight, sampling_weights
            As in `fit`.

        Returns
        -------
        pymc.Model
            With the variables `class_prior` and `table_<feature>`.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").to_pymc([[0]] * 4, duration=[1, 2, 3, 4])
        >>> "class_prior" in model.named_vars
        True
        """
        outcome = OutcomeColumns(duration, event, entry, sample_weight, exit, duration_upper)
        if self._fitted_settings == self._format_settings():
            model = training.rebuild_pymc_model(self.fitted, X, y, outcome)
            if model is not None:
                return model
        reader = resolve_outcome(X, y, outcome, sampling_weights=sampling_weights)
        return training.build_pymc_model(X, reader, vars(self))

    def with_posterior(self, trace: Trace) -> Self:
        """Return a copy of this fitted estimator that predicts from the draws of a PyMC model.

        Its point estimate is the mean of the draws' log tables, so it reflects a modified model.

        Parameters
        ----------
        trace : DataTree, Dataset or Approximation
            The result of `pm.sample` or `pm.fit`, with `class_prior` and each `table_<feature>`.

        Returns
        -------
        CensoredNaiveBayes

        Examples
        --------
        >>> import numpy as np, xarray as xr
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit(np.empty((4, 0)), duration=[1, 2, 3, 4])
        >>> trace = xr.Dataset({"class_prior": (("chain", "draw", "class"), [[[0.2, 0.8]] * 9])})
        >>> model.with_posterior(trace).class_prior_
        array([0.2, 0.8])
        """
        from bayes_cnb.estimator.traces import replace_posterior

        model = copy(self)
        model.fitted_ = replace_posterior(self.fitted, trace)
        return model

    def score(
        self,
        X: Table,
        y: Rules | np.ndarray | None = None,
        *,
        duration: Column = None,
        event: Column = None,
        exit: Column = None,
        entry: Column = None,
        duration_upper: Column = None,
        sample_weight: Column = None,
    ) -> float:
        """Return the Brier skill over Kaplan-Meier, at the deciles of the event times.

        If no outcome is passed, it is read from X by the rules of the fit.

        Parameters
        ----------
        X, y, duration, event, exit, entry, duration_upper, sample_weight
            As in `fit`. An interval-censored event cannot be assessed, and raises `InputError`.

        Returns
        -------
        float
            0 for no skill, and 1 for perfect predictions.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2] * 50
        >>> CensoredNaiveBayes([1]).fit(X, duration=weeks).score(X, duration=weeks) > 0.9
        True
        """
        outcome = OutcomeColumns(duration, event, entry, sample_weight, exit, duration_upper)
        observed = read_observed(self.fitted, X, y, **outcome._asdict())
        return compute_brier_skill(self.fitted, observed.cells)

    # Predictions of one quantity

    @distribute_over_partitions
    def predict_survival(
        self, X: Table, times: ArrayLike | None = None, *, elapsed: Column = None
    ) -> pd.DataFrame:
        """Predict the survival probability P(T > t | x).

        Parameters
        ----------
        X : table
            One row per spell.
        times : array-like, optional
            The horizons, from the start of the spell; by default the quartiles of the event times.
        elapsed : number, array-like or column name, optional
            Condition on T > elapsed.

        Returns
        -------
        DataFrame
            X's index by `times`.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.predict_survival([[0]], [1, 3]).round(2).to_numpy()
        array([[0.75, 0.25]])
        """
        index, codes, query = self._build_query(X, times, elapsed)
        survival = predictions.predict_point(self.fitted, codes, query)
        return pd.DataFrame(survival, index, pd.Index(query.times, name="time"), copy=False)

    @distribute_over_partitions
    def predict_incidence(
        self, X: Table, times: ArrayLike | None = None, elapsed: Column = None
    ) -> pd.DataFrame:
        """Predict each exit's cumulative incidence P(T ≤ t, exit | x).

        Survival and the incidences sum to 1. For intervals, pass `exit` to `predict_interval`.

        Parameters
        ----------
        X, times, elapsed
            As in `predict_survival`.

        Returns
        -------
        DataFrame
            X's index by the columns (exit, time).

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat")
        >>> model = model.fit([[0]] * 4, duration=[1, 2, 2, 3], exit=["job", "course", "job", None])
        >>> model.predict_incidence([[0]], [2]).round(2).iloc[0].to_dict()
        {('course', 2.0): 0.25, ('job', 2.0): 0.5}
        """
        index, codes, query = self._build_query(X, times, elapsed)
        if not self.exits_:
            raise InputError(
                "the model has one kind of event, whose incidence is 1 − survival. For competing "
                "exits, fit with `exit` or with rules that have `exits`."
            )
        incidences = {
            name: predictions.predict_point(self.fitted, codes, query._replace(exit=exit_index))
            for exit_index, name in enumerate(self.exits_)
        }
        return labeling.label_by_time(incidences, "exit", index, query.times)

    @distribute_over_partitions
    def predict_interval(
        self,
        X: Table,
        times: ArrayLike | None = None,
        interval: float = 0.9,
        *,
        elapsed: Column = None,
        exit: str | None = None,
    ) -> pd.DataFrame:
        """Predict central posterior intervals for survival, or for an exit's incidence.

        Parameters
        ----------
        X, times, elapsed
            As in `predict_survival`.
        interval : float
            The posterior probability inside the interval.
        exit : str, optional
            One of `exits_`: use its cumulative incidence instead of survival.

        Returns
        -------
        DataFrame
            X's index by the columns ("lower" or "upper", time).

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.predict_interval([[0]], [2]).columns.tolist()
        [('lower', 2.0), ('upper', 2.0)]
        """
        index, codes, query = self._build_query(X, times, elapsed, exit)
        bounds = predictions.predict_interval(self.fitted, codes, query, interval)
        blocks = {"lower": bounds[..., 0], "upper": bounds[..., 1]}
        return labeling.label_by_time(blocks, "bound", index, query.times)

    @distribute_over_partitions
    def predict_above(
        self,
        X: Table,
        time: float,
        threshold: float,
        *,
        elapsed: Column = None,
        exit: str | None = None,
    ) -> pd.Series:
        """Predict the posterior probability that survival at `time` is at least `threshold`.

        Parameters
        ----------
        X, elapsed, exit
            As in `predict_interval`.
        time : float
            The horizon, from the start of the spell.
        threshold : float
            A probability between 0 and 1.

        Returns
        -------
        Series

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([[0]] * 400, duration=[1, 2, 3, 4] * 100)
        >>> model.predict_above([[0]], 2, 0.3).tolist()
        [1.0]
        """
        thresholds = validate_fractions([threshold], "threshold")
        index, codes, query = self._build_query(X, [time], elapsed, exit)
        probabilities = predictions.predict_exceedance(self.fitted, codes, query, thresholds)
        return pd.Series(probabilities.ravel(), index, name="chance_above")

    def survival_draws(
        self,
        X: Table,
        times: ArrayLike | None = None,
        *,
        elapsed: Column = None,
        exit: str | None = None,
    ) -> DataArray:
        """Return posterior draws of survival, from NUTS or else from the Laplace approximation.

        Parameters
        ----------
        X, times, elapsed, exit
            As in `predict_interval`.

        Returns
        -------
        DataArray

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.survival_draws([[0]], [2]).dims
        ('chain', 'draw', 'row', 'time')
        """
        index, codes, query = self._build_query(X, times, elapsed, exit)
        draws = predictions.predict_draws(self.fitted, codes, query)
        name = "survival" if exit is None else "incidence"
        return labeling.label_by_draw(self.fitted, draws, name, row=index, time=query.times)

    @distribute_over_partitions
    def predict_remaining(
        self,
        X: Table,
        *,
        elapsed: Column = None,
        limit: float | None = None,
        interval: float | None = None,
    ) -> pd.DataFrame:
        """Predict the median and the restricted mean of the remaining duration.

        Parameters
        ----------
        X, elapsed
            As in `predict_survival`.
        limit : float, optional
            The duration at which the mean is restricted; by default the follow-up.
        interval : float, optional
            Add central posterior intervals with this probability, such as 0.9.

        Returns
        -------
        DataFrame
            The columns `median` and `restricted_mean`; with `interval`, also `median_lower`,
            `median_upper` and so on. A median or its bound is missing past the follow-up.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.predict_remaining([[0]], elapsed=2)["restricted_mean"].round(2).tolist()
        [1.5]
        """
        index, codes, query = self._build_query(X, elapsed=elapsed)
        limit = convert_to_unit(limit, self.fitted.unit)
        columns = predict_remaining_columns(self.fitted, codes, query.elapsed, limit, interval)
        return pd.DataFrame(columns, index)

    def predict_marginal(
        self,
        X: Table,
        times: ArrayLike | None = None,
        measure: str = "survival",
        by: str | Sequence[str] | None = None,
        exit: str | None = None,
        interval: float = 0.9,
        *,
        elapsed: float | None = None,
    ) -> pd.DataFrame:
        """Average the predicted curves over the rows of X, or over its groups.

        To compare the levels of a feature, use `assessment.estimate_contrast`.

        Parameters
        ----------
        X : table
            One row per spell. Rows are weighted if X has the fit's weight column.
        times : array-like, optional
            The horizons; by default about 30 that give the whole curve.
        measure : {"survival", "incidence", "rmst", "hazard", "cumulative_hazard"}
            "rmst" is the mean duration restricted to each time. "hazard" is that of the mean
            curve, averaged over a window around each time.
        by : str or sequence of str, optional
            The columns to group by.
        exit : str, optional
            One of `exits_`: give its incidence, the mean time lost to it, or its hazard.
        interval : float
            The posterior probability inside the interval.
        elapsed : float, optional
            Condition on T > elapsed.

        Returns
        -------
        DataFrame
            The columns of `by`, `time`, `estimate`, `lower` and `upper`.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.predict_marginal([[0]] * 4, [2, 4], "rmst")["estimate"].round(2).tolist()
        [1.75, 2.5]
        """
        horizons = None if times is None else labeling.resolve_horizons(self.fitted, times)
        options = MeasureOptions(measure, horizons, exit, elapsed)
        group_columns = list_group_columns(by)
        scoring = ScoringOptions(extra_columns=group_columns, weighted=True, inherit_id=False)
        batches = ScoringBatches(self.fitted, X, scoring)
        return tabulate_marginal(batches, options, group_columns, interval)

    @distribute_over_partitions
    def predict_proba(self, X: Table, *, elapsed: Column = None) -> np.ndarray:
        """Predict the class probabilities p(class | x).

        Parameters
        ----------
        X, elapsed
            As in `predict_survival`.

        Returns
        -------
        ndarray
            Rows by classes.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([1], prior="flat").fit([[0]] * 4, duration=[1, 1, 1, 2])
        >>> model.predict_proba([[0]]).round(2)
        array([[0.75, 0.25]])
        """
        batch = read_scoring_batch(self.fitted, X, elapsed)
        probabilities = predict_class_probabilities(self.fitted.tables, batch.codes)
        if batch.elapsed is None:
            return probabilities
        return predictions.condition_on_elapsed(self.fitted, probabilities, batch.elapsed)

    @distribute_over_partitions
    def predict(self, X: Table) -> np.ndarray:
        """Predict a risk score as in scikit-survival: higher for shorter spells.

        Parameters
        ----------
        X : table
            One row per spell.

        Returns
        -------
        ndarray
            Minus the mean duration, restricted to the follow-up.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.predict([[0]]).round(2)
        array([-2.5])
        """
        return predictions.predict_risk_score(self.fitted, read_scoring_batch(self.fitted, X).codes)

    def predict_survival_function(self, X: Table, return_array: bool = False) -> np.ndarray:
        """Predict survival functions, in the form that scikit-survival's scorers take.

        Parameters
        ----------
        X : table
            One row per spell.
        return_array : bool
            Return the values at `unique_times_` instead, rows by times.

        Returns
        -------
        ndarray
            One function of time per row.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.predict_survival_function([[0]])[0]([1, 3]).round(2)
        array([0.75, 0.25])
        """
        codes = read_scoring_batch(self.fitted, X).codes
        return labeling.predict_curves(self.fitted, codes, return_array)

    def predict_cumulative_hazard_function(
        self, X: Table, return_array: bool = False
    ) -> np.ndarray:
        """Predict cumulative hazard functions, −log S(t), in scikit-survival's form.

        Parameters
        ----------
        X, return_array
            As in `predict_survival_function`.

        Returns
        -------
        ndarray
            One function of time per row.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.predict_cumulative_hazard_function([[0]])[0]([2]).round(2)
        array([0.69])
        """
        codes = read_scoring_batch(self.fitted, X).codes
        return labeling.predict_curves(self.fitted, codes, return_array, as_hazard=True)

    # The tables that the commands write

    def forecast(
        self,
        table: Table,
        times: ArrayLike | None = None,
        as_of: str | date | None = None,
        elapsed: Column = None,
        ahead: bool = False,
        interval: float | None = None,
        shares: Sequence[float] | None = None,
        *,
        thresholds: Sequence[float] | None = None,
        target: str | None = None,
        remaining: bool = False,
        limit: float | None = None,
        id: str | Sequence[str] | None = None,
        start: str | None = None,
        running: bool = False,
        set_aside: bool = False,
        trust_spells: bool = False,
        output: str | Path | None = None,
    ) -> pd.DataFrame | None:
        """Score each row of a table, as the `predict` command does.

        Parameters
        ----------
        table : DataFrame, TableFile or Dask DataFrame
            One row per spell.
        times, elapsed, limit
            As in `predict_survival` and `predict_remaining`.
        as_of : date, optional
            Condition on the time from each start date to this date. A spell that was not running
            then gets a note and no score.
        ahead : bool
            Count the horizons from now instead of from the start of the spell.
        interval : float, optional
            Add central posterior intervals with this probability, such as 0.9.
        shares : sequence of float, optional
            Add risk bands at the longest horizon by fraction of rows, as `risk_bands` does.
        thresholds : sequence of float, optional
            Add risk bands at the longest horizon by predicted probability.
        target : str, optional
            One of `exits_`: assign the bands by its incidence instead of survival.
        remaining : bool
            Add the median and restricted mean remaining duration. Running spells always get them.
            With `interval`, add their bounds too.
        id : str or sequence of str, optional
            The columns to copy to the result; by default the fit's id, if the table has it.
        start : str, optional
            The column of start dates for `as_of`; by default as in the fit.
        running : bool
            With `as_of`: return only the running spells, and raise if an id has two.
        set_aside : bool
            Give a row with invalid dates a note instead of raising; by default as in the fit.
        trust_spells : bool
            Skip the plausibility checks, as in `Dates`; by default as in the fit.
        output : path, optional
            Write the result in batches to this file, or to standard output for "-".

        Returns
        -------
        DataFrame or None
            Survival and each exit's incidence, on the table's index; lazy for Dask. None if
            `output` is given.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.forecast([[0]], [1], elapsed=2, ahead=True).iloc[:, :2].round(2)
           elapsed  survival_ahead_1
        0      2.0               0.5
        """
        forecast_options = ForecastOptions(
            horizons=pd.unique(labeling.resolve_horizons(self.fitted, times)),
            ahead=ahead,
            interval=interval,
            shares=shares,
            thresholds=thresholds,
            target=target,
            remaining=remaining,
            limit=convert_to_unit(limit, self.fitted.unit),
        )
        scoring_options = ScoringOptions(
            as_of=as_of,
            elapsed=elapsed,
            start=start,
            id=id,
            running=running,
            set_aside=set_aside,
            trust_spells=trust_spells,
        )
        batches = ScoringBatches(self.fitted, table, scoring_options)
        return tabulate_forecasts(batches, forecast_options, output)

    def explain(
        self,
        table: Table,
        time: float | None = None,
        as_of: str | date | None = None,
        elapsed: Column = None,
        ahead: bool = False,
        *,
        target: str | None = None,
        top: int = 0,
        id: str | Sequence[str] | None = None,
        start: str | None = None,
        running: bool = False,
        set_aside: bool = False,
        trust_spells: bool = False,
        output: str | Path | None = None,
    ) -> pd.DataFrame | None:
        """Attribute each row's prediction to its features, as the `explain` command does.

        Parameters
        ----------
        table, as_of, elapsed, ahead, id, start, running, set_aside, trust_spells, output
            As in `forecast`.
        time : float, optional
            The horizon; by default the median event time.
        target : str, optional
            One of `exits_`: explain its incidence instead of survival.
        top : int
            The number of largest contributions to add as sentences: `why_1`, `why_2`, ….

        Returns
        -------
        DataFrame or None
            The prediction, which is the average person's `reference` plus each `reason_<feature>`.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> X = [["a"], ["b"]] * 10
        >>> model = CensoredNaiveBayes([2]).fit(X, duration=[1, 2, 3, 4] * 5)
        >>> model.explain(X, 2).columns.tolist()
        ['survival_2', 'reference', 'reason_x0']
        """
        options = ScoringOptions(
            as_of=as_of,
            elapsed=elapsed,
            start=start,
            id=id,
            running=running,
            set_aside=set_aside,
            trust_spells=trust_spells,
        )
        batches = ScoringBatches(self.fitted, table, options)
        horizon = self.fitted.baseline.resolve_horizon(convert_to_unit(time, self.fitted.unit))
        return tabulate_attributions(
            batches, horizon, ahead=ahead, target=target, top=top, output=output
        )

    def caseload(
        self,
        table: Table,
        times: ArrayLike | None = None,
        as_of: str | date | None = None,
        elapsed: Column = None,
        by: str | Sequence[str] | None = None,
        interval: float | None = 0.9,
        *,
        entrants: Entrants | None = None,
        hazard_ratio: HazardRatio | None = None,
        cumulative: bool = True,
        total: bool = False,
        start: str | None = None,
        set_aside: bool = False,
        trust_spells: bool = False,
    ) -> pd.DataFrame:
        """Forecast how many spells will be running, and how many will enter and end.

        Parameters
        ----------
        table : DataFrame, TableFile or Dask DataFrame
            One row per spell. Rows are weighted if the table has the fit's weight column.
        times : array-like, optional
            The horizons, counted from now; or, with `as_of`, dates.
        as_of : date, optional
            Count the spells that are running on this date, and apply the calendar effects that
            follow it: seasons, the current level and their uncertainty.
        elapsed, by, start, set_aside, trust_spells
            As in `forecast` and `predict_marginal`. `set_aside` skips rows with invalid dates.
        interval : float or None
            The probability of each count's predictive interval, which includes the uncertainty of
            the parameters and calendar effects, and sampling variation. None omits the bounds.
        entrants : "forecast", "last-year", float, mapping or Series, optional
            Add future entrants: as forecast from the monthly inflow; at each group's rate in the
            year up to `as_of`; at a rate per unit of time, in total or by group; or, from a Series
            by date, so many a month from each date's month onwards.
        hazard_ratio : float, Series or dict, optional
            A scenario that multiplies the hazards: throughout, from each date of a Series
            onwards, or either way for each exit that a dict names.
        cumulative : bool
            If False, count the entries and exits since the previous time instead of since now.
        total : bool
            With `by`, add the group "total".

        Returns
        -------
        DataFrame
            The columns of `by`, `time`, `state`, `expected`, `lower` and `upper`. A state is
            "running" or an exit; with one kind of event, "running" or "ended". A scenario adds
            `baseline`, the expected count without it. `cumulative=False` adds the state "entered"
            and the `opening` stock of each period. `attrs` holds the `unit`, the `interval`,
            and a `note` if some exit codes were treated as censoring.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([[0]] * 4000, duration=[1, 2, 3, 4] * 1000)
        >>> model.caseload([[0]] * 100, [1], elapsed=2).round()
           time    state  expected  lower  upper
        0   1.0  running      50.0     42     58
        1   1.0    ended      50.0     42     58
        """
        dates = parse_dated_times(times)
        horizons = labeling.resolve_horizons(self.fitted, times) if dates is None else dates
        group_columns = list_group_columns(by)
        options = ScoringOptions(
            as_of=as_of,
            elapsed=elapsed,
            start=start,
            extra_columns=group_columns,
            weighted=True,
            set_aside=set_aside,
            trust_spells=trust_spells,
        )
        caseload_options = CaseloadOptions(
            times=pd.unique(horizons),
            by=group_columns,
            interval=interval,
            entrants=entrants,
            hazard_ratio=hazard_ratio,
            cumulative=cumulative,
            total=total,
        )
        return forecast_caseload(ScoringBatches(self.fitted, table, options), caseload_options)

    # Inspection and export

    def summary(self) -> Summary:
        """Summarise the training data, the convergence and the strongest effects.

        Returns
        -------
        Summary
            It prints as text, and renders as HTML in a notebook.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> "4 events" in str(model.summary())
        True
        """
        return Summary(self.fitted)

    def effects(
        self, time: float | None = None, interval: float = 0.9, *, exit: str | None = None
    ) -> pd.DataFrame:
        """Return each level's log odds ratio of survival at `time`, against the average person.

        Parameters
        ----------
        time : float, optional
            The horizon; by default the median event time.
        interval, exit
            As in `predict_interval`.

        Returns
        -------
        DataFrame
            One row per level of each feature and of each interaction, such as `age × region`.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 10, duration=[1, 2, 3, 4] * 5)
        >>> len(model.effects(2))
        2
        """
        horizon = convert_to_unit(time, self.fitted.unit)
        exit_index = predictions.get_exit_index(self.fitted, exit)
        return labeling.tabulate_effects(self.fitted, horizon, interval, exit_index)

    def to_sql(
        self,
        times: ArrayLike | None = None,
        table: str | Sequence[str] = "people",
        dialect: str = "duckdb",
        elapsed: str | float | timedelta | None = None,
        *,
        ahead: bool = False,
        id: str | Sequence[str] | None = None,
        time_zone: str | None = None,
        output: str | Path | None = None,
    ) -> str:
        """Build one SELECT statement that scores a table inside its database.

        Parameters
        ----------
        times, ahead
            As in `forecast`.
        table : str or sequence of str
            A table or view, such as "hr.people". Pass a list of identifiers if one contains a dot.
        dialect : {"duckdb", "postgres", "sqlite", "tsql", "sqlserver", "oracle"}
            The SQL dialect.
        elapsed : column name or number, optional
            Condition on T > elapsed.
        id : str or sequence of str, optional
            The columns to copy to the result; by default all, and the row number.
        time_zone : str, optional
            The zone in which a TIMESTAMPTZ is read; by default that of the model's `Dates`.
        output : path, optional
            Also write the query to this file.

        Returns
        -------
        str
            A query that adds the columns `survival_<t>` and `<exit>_<t>`, as `forecast` does.

        Examples
        --------
        >>> import sqlite3
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> database = sqlite3.connect(":memory:")
        >>> _ = database.execute("CREATE TABLE people AS SELECT 'A17' AS person, 0 AS x0")
        >>> query = model.to_sql([1], dialect="sqlite", id="person")
        >>> [(person, round(survival, 2)) for person, survival in database.execute(query)]
        [('A17', 0.75)]
        >>> database.close()
        """
        from bayes_cnb.export.sql import SqlOptions, build_scoring_query

        horizons = pd.unique(labeling.resolve_horizons(self.fitted, times))
        options = SqlOptions(
            table=table, dialect=dialect, elapsed=elapsed, ahead=ahead, id=id, time_zone=time_zone
        )
        query = build_scoring_query(self.fitted, horizons, options)
        if output is not None:
            write_bytes(f"{query}\n".encode(), output)
        return query

    def save(self, path: str | Path) -> None:
        """Write the model to one netCDF file, which holds no pickle and no training row.

        Parameters
        ----------
        path : str or Path
            The file to write, for `load`. An existing file is replaced atomically.

        Returns
        -------
        None

        Examples
        --------
        >>> import os, tempfile
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.save(f"{directory}/model.nc")
        ...     os.listdir(directory)
        ['model.nc']
        """
        from bayes_cnb.estimator.storage import write_model

        write_model(self.fitted, self.get_params(deep=False), path)

    # Fitted attributes

    @property
    def fitted(self) -> Fitted:
        """The frozen record of the fit. Raises `NotFittedError` before `fit`.

        Returns
        -------
        Fitted
            Its fields may change between releases.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> float(model.fitted.grid.follow_up)
        4.0
        """
        if not hasattr(self, "fitted_"):
            check_is_fitted(self)
        return self.fitted_

    @property
    def edges_(self) -> np.ndarray:
        """The upper bounds of the classes. The last class is unbounded.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4]).edges_
        array([2.])
        """
        return self.fitted.grid.edges.copy()

    @property
    def unique_times_(self) -> np.ndarray:
        """The times at which whole curves are evaluated: the edges, up to the follow-up.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4]).unique_times_
        array([2., 4.])
        """
        return labeling.get_curve_times(self.fitted)

    @property
    def exits_(self) -> list[str]:
        """The names of the competing exits; empty if the model has one kind of event.

        Returns
        -------
        list of str

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> exits = ["job", "training", "job", None] * 10
        >>> CensoredNaiveBayes([2]).fit([[0]] * 40, duration=[1, 2, 3, 4] * 10, exit=exits).exits_
        ['job', 'training']
        """
        return [*self.fitted.grid.exits]

    @property
    def class_prior_(self) -> np.ndarray:
        """p(class). With competing exits, each bounded interval has one class per exit.

        Returns
        -------
        ndarray
            The unbounded class is last.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> model.class_prior_.round(2)
        array([0.5, 0.5])
        """
        return np.exp(self.fitted.tables[0])

    @property
    def tables_(self) -> dict[str, pd.DataFrame]:
        """p(level | class) for each feature that the model uses.

        Returns
        -------
        dict of DataFrame
            Classes by levels. The smooth prior may add interactions (`a × b`) and risk scores.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 10, duration=[1, 2, 3, 4] * 5)
        >>> model.tables_["x0"].shape
        (2, 2)
        """
        return labeling.label_tables(self.fitted)

    @property
    def converged_(self) -> bool:
        """Whether the optimiser reached a maximum.

        Returns
        -------
        bool

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4]).converged_
        True
        """
        return self.fitted.estimate.converged

    @property
    def log_likelihood_(self) -> float:
        """The log CCCL at the estimate; NaN after `with_posterior`, which has no training rows.

        Returns
        -------
        float

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> round(model.log_likelihood_, 2)  # 4 log ½
        -2.77
        """
        return self.fitted.estimate.log_likelihood

    @property
    def account_(self) -> pd.DataFrame:
        """The number of training rows that ended, were censored or were excluded, by reason.

        Returns
        -------
        DataFrame

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4])
        >>> int(model.account_["rows"].sum())
        4
        """
        return tabulate_account(self.fitted.account)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The columns of the training table, used or not. Those used are keys of `tables_`.

        Returns
        -------
        ndarray of str

        Examples
        --------
        >>> import pandas as pd
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> table = pd.DataFrame({"sex": ["f", "m"] * 10, "weeks": [1, 2, 3, 4] * 5})
        >>> CensoredNaiveBayes([2]).fit(table, duration="weeks").feature_names_in_.tolist()
        ['sex', 'weeks']
        """
        if not self._has_feature_names:
            raise AttributeError("feature_names_in_ requires a fit to a table with named columns.")
        return np.array(self.fitted.columns, object)

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training table, used or not.

        Returns
        -------
        int

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4]).n_features_in_
        1
        """
        return len(self.fitted.columns)

    @property
    def posterior_(self) -> DataTree:
        """The posterior draws of the tables and of the identified effects, for ArviZ.

        Returns
        -------
        DataTree
            From NUTS if `draws` > 0, and otherwise from the Laplace approximation.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes
        >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 10, duration=[1, 2, 3, 4] * 5)
        >>> "effect_x0" in model.posterior_["posterior"]
        True
        """
        return labeling.build_posterior_tree(self.fitted)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.categorical = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        tags.target_tags.required = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy that shares `prior`, so that a model given there stays fitted."""
        template = copy(self)
        template.prior = "smooth"
        cloned: Self = BaseEstimator.__sklearn_clone__(template)
        cloned.prior = self.prior
        return cloned

    def _format_settings(self) -> str:
        """Return the repr of the parameters that determine the posterior."""
        settings = self.get_params(deep=False)
        return repr([settings[name] for name in settings if name not in _SAMPLER_SETTINGS])

    def _build_query(
        self,
        X: Table,
        times: ArrayLike | None = None,
        elapsed: Column = None,
        exit: str | None = None,
    ) -> tuple[pd.Index, np.ndarray, PredictionQuery]:
        """Validate the arguments of a prediction, and return X's index and codes, and the query."""
        horizons = labeling.resolve_horizons(self.fitted, times)
        batch = read_scoring_batch(self.fitted, X, elapsed)
        exit_index = predictions.get_exit_index(self.fitted, exit)
        return batch.frame.index, batch.codes, PredictionQuery(horizons, batch.elapsed, exit_index)

    def _prepare_partitions(self, X: Table) -> Table:
        """Add the derived features, which depend on rows in other partitions of X."""
        return ScoringBatches(self.fitted, X, ScoringOptions()).derive_features()


def load(path: str | Path) -> CensoredNaiveBayes:
    """Read a model that `save` wrote.

    Parameters
    ----------
    path : str or Path
        The model file.

    Returns
    -------
    CensoredNaiveBayes

    Examples
    --------
    >>> import tempfile
    >>> from bayes_cnb import CensoredNaiveBayes, load
    >>> model = CensoredNaiveBayes([2]).fit([[0]] * 4, duration=[1, 2, 3, 4])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     model.save(f"{directory}/model.nc")
    ...     load(f"{directory}/model.nc").edges_
    array([2.])
    """
    from bayes_cnb.estimator.storage import read_model

    fitted, settings = read_model(path)
    model = CensoredNaiveBayes(**settings)
    model.fitted_ = fitted
    model._fitted_settings = model._format_settings()
    return model


def _has_column_names(X: Table) -> bool:
    """Return False for an array, and for a frame with integer column labels."""
    if not isinstance(X, Sized):  # a file or a lazy table
        return True
    return hasattr(X, "columns") and not any(isinstance(name, Integral) for name in X.columns)
