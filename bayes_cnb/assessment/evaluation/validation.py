"""Evaluate fits on their test rows: a model on a table, or its refits by cross-validation."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone

from bayes_cnb._runtime.errors import InputError, InputWarning
from bayes_cnb._runtime.threads import track_progress
from bayes_cnb.assessment.evaluation.groups import factorize_persons
from bayes_cnb.assessment.evaluation.metrics import Predictions
from bayes_cnb.assessment.evaluation.result import Evaluation
from bayes_cnb.estimator.brier import (
    FollowUp,
    predict_model_probabilities,
    predict_null_probabilities,
    select_predictable_rows,
    shift_to_entry,
    validate_has_events,
)
from bayes_cnb.estimator.labeling import resolve_horizons
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.estimator.training import OutcomeArguments
from bayes_cnb.features.cells import Cells
from bayes_cnb.features.design import warn_unseen
from bayes_cnb.forecast.batches import read_scoring_batch
from bayes_cnb.forecast.column_types import declare_outcome_columns
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.observed import Observed, read_frame, read_observed
from bayes_cnb.forecast.predictions import predict_risk_score
from bayes_cnb.io.columns import match_column_name
from bayes_cnb.io.frames import Table, to_frame
from bayes_cnb.spells.rules import (
    Dates,
    Durations,
    OutcomeColumns,
    OutcomeDefaults,
    OutcomeReader,
    Rules,
    resolve_outcome,
)
from bayes_cnb.spells.source import SpellSource
from bayes_cnb.spells.spells import Spells

_MAX_ENTRY_STRATA, _MIN_STRATUM_ROWS = 50, 20  # for the AUC under delayed entry


class EvaluationSplit(NamedTuple):
    """A fit, and the rows on which it is evaluated."""

    fitted: Fitted
    data: Observed


def evaluate(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | ArrayLike | None = None,
    *,
    times: ArrayLike | None = None,
    ahead: bool = False,
    **outcome: Unpack[OutcomeArguments],
) -> Evaluation:
    """Evaluate a fitted model on spells whose outcome is known.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    X : DataFrame or TableFile
        The training rows or new ones.
    y : Dates, Durations or array-like, optional
        The outcome, as `fit` takes it. By default X is read as the training table was.
    times : array-like, optional
        The horizons; by default the quartiles of the training event times.
    ahead : bool
        Count the horizons from each spell's entry, not from its start.
    **outcome
        `duration`, `event`, `exit`, `entry`, `duration_upper` and `sample_weight`, as in `fit`.
        An interval-censored event cannot be assessed, and raises `InputError`.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> rules = Dates("start", "end", "2024-12-31")
    >>> register = simulate_register(4_000, seed=1).drop(columns=["person", "exit"])
    >>> old, new = register[:2_000], register[2_000:]
    >>> result = assessment.evaluate(CensoredNaiveBayes().fit(old, rules), new, times=[180])
    >>> result.source, result.to_dict()["auc"]["180"] > 0.65
    ('held-out', True)
    """
    frame, rules = read_with_outcome(model, X, y, **outcome)
    source, split = read_split(model.fitted, frame, rules)
    return evaluate_splits(source, [split], rules, times, ahead)


def cross_validate(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | ArrayLike | None = None,
    *,
    times: ArrayLike | None = None,
    ahead: bool = False,
    folds: int = 5,
    seed: int = 0,
    **outcome: Unpack[OutcomeArguments],
) -> Evaluation:
    """Predict each fold from a fit to the others. The spells of one id are in one fold.

    Parameters
    ----------
    model : CensoredNaiveBayes
        Gives the settings and, if it is fitted, the features. It is not modified.
    X : DataFrame or TableFile
        The rows to divide into folds.
    y, times, ahead, **outcome
        As in `evaluate`.
    folds : int
        The number of folds.
    seed : int
        Seeds the assignment of persons to folds.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> rules = Dates("start", "end", "2024-12-31")
    >>> assessment.cross_validate(CensoredNaiveBayes(), register, rules, folds=2).source
    'cross-validation'
    """
    frame, rules = read_with_outcome(model, X, y, **outcome)
    rules = prepare_refit_rules(frame, rules)
    if not frame.index.is_unique:
        frame = frame.reset_index(drop=True)
    row_folds = _assign_folds(factorize_persons(rules.hash_ids(frame), len(frame)), folds, seed)

    splits = []
    for fold in track_progress(range(folds), "cross-validating"):
        # Later folds would repeat the warnings of the first.
        with (
            warnings.catch_warnings(action="ignore" if fold else None, category=InputWarning),
            ignore_set_aside_warning(),
        ):
            fitted = clone_for_refit(model).fit(frame[row_folds != fold], rules).fitted
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            test_data = read_observed(fitted, frame[row_folds == fold], rules)
            splits.append(EvaluationSplit(fitted, merge_episodes(test_data, rules)))
    unseen = [fitted.design.count_unseen(data.cells.codes) for fitted, data in splits]
    feature_names = sorted({name for _, names in unseen for name in names})
    warn_unseen(sum(row_count for row_count, _ in unseen), feature_names)

    evaluation = evaluate_splits("cross-validation", splits, rules, times, ahead)
    input_order = np.argsort(frame.index.get_indexer(evaluation.frame.index))
    return replace(
        evaluation,
        frame=evaluation.frame.iloc[input_order],
        spells=evaluation.spells[input_order],
        predictions=evaluation.predictions.select_rows(input_order),
    )


def _assign_folds(person: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold, from a random permutation of the persons."""
    person_count = person.max(initial=-1) + 1
    if not 2 <= fold_count <= person_count:
        raise InputError(
            f"`folds` must be from 2 to the number of people, {person_count}; got {fold_count}."
        )
    return np.random.default_rng(seed).permutation(person_count)[person] % fold_count


def read_with_outcome(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | ArrayLike | None = None,
    **outcome: Unpack[OutcomeArguments],
) -> tuple[pd.DataFrame, Rules]:
    """Return a frame that contains its outcome, and rules that read any subset of its rows."""
    columns = OutcomeColumns(**outcome)
    if hasattr(model, "fitted_"):
        fitted = model.fitted
        defaults = OutcomeDefaults(fitted.rules, fitted.grid.exits, fitted.unit)
        reader = resolve_outcome(X, y, columns, defaults)
        frame = read_frame(fitted, X, reader.rules)
    else:
        reader = resolve_outcome(X, y, columns)
        frame = to_frame(declare_outcome_columns(X, reader.rules))
    return (frame, reader.rules) if reader.rules else _append_outcome_columns(frame, reader)


def _append_outcome_columns(
    frame: pd.DataFrame, reader: OutcomeReader
) -> tuple[pd.DataFrame, Durations]:
    """Return `frame` with the parsed outcome in new columns, and the rules for them."""
    frame, spells, _ = reader.read_frame(frame)
    spells.validate_exact_times()
    event: ArrayLike = spells.event
    if spells.exit is not None:
        exit_codes = np.where(spells.event, spells.exit.astype(int), -1)
        event = pd.Categorical.from_codes(exit_codes, reader.exits)
    columns = {"(duration)": spells.duration, "(event)": event, "(weight)": spells.weight}
    rules = Durations("(duration)", "(event)", unit=reader.unit, weight="(weight)")
    rules = replace(rules, exits=reader.exits, sampling_weights=reader.sampling_weights)
    if spells.entry is not None:
        columns["(entry)"] = spells.entry
        rules = replace(rules, entry="(entry)")
    frame = frame.drop(columns=[match_column_name(frame.columns, name) for name in reader.columns])
    return frame.assign(**columns), rules


def prepare_refit_rules[R: (Dates, Rules)](frame: pd.DataFrame, rules: R) -> R:
    """Validate the whole of `frame`, and return rules for fits to subsets of it.

    They skip the plausibility checks, which a subset may fail, and write no file of invalid rows.
    """
    rules.read(frame).spells.validate_exact_times()
    return replace(rules, trust_spells=True, set_aside=bool(rules.set_aside))


@contextmanager
def ignore_set_aside_warning() -> Iterator[None]:
    """Ignore the warning on invalid rows, once it has been issued for the whole table."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* rows were set aside", InputWarning)
        yield


def clone_for_refit(model: CensoredNaiveBayes) -> CensoredNaiveBayes:
    """Return an unfitted copy of `model` without sampling, restricted to any fitted features."""
    copy: CensoredNaiveBayes = clone(model).set_params(draws=0)
    if hasattr(model, "fitted_"):
        design = model.fitted.design
        copy.set_params(features=design.names, categorical=design.categorical_names, include=None)
    return copy


def read_split(fitted: Fitted, frame: pd.DataFrame, rules: Rules) -> tuple[str, EvaluationSplit]:
    """Return the source of `frame`, "training" or "held-out", and its spells with the fit."""
    data = read_observed(fitted, frame, rules)
    cells = data.cells
    if isinstance(rules, Dates) and rules.half_life is not None:
        # The training fingerprint is that of the spells after splitting by calendar period.
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            batch = SpellSource.from_table(frame, rules, for_fitting=True).batch
            cells = Cells(read_scoring_batch(fitted, batch.frame).codes, batch.spells)
    source = "training" if fitted.is_training_data(cells) else "held-out"
    return source, EvaluationSplit(fitted, merge_episodes(data, rules))


def merge_episodes(data: Observed, rules: Rules) -> Observed:
    """Return a row per spell: the features of its first episode, and the outcome of its last."""
    if not (isinstance(rules, Dates) and rules.continue_codes):
        return data
    episodes = data.cells.spells
    person, entry = factorize_persons(episodes.person, len(episodes)), episodes.entry_times
    start_dates, _ = rules.parse_date_columns(data.frame)
    order = np.lexsort((entry, start_dates, person))
    is_first = np.append(True, np.diff(person[order]) != 0) | (entry[order] == 0)
    first_rows, last_rows = order[is_first], order[np.roll(is_first, -1)]
    first_rows, last_rows = np.sort(first_rows), last_rows[np.argsort(first_rows)]
    cells = data.cells[first_rows]
    spells = replace(episodes[last_rows], entry=entry[first_rows], weight=cells.spells.weight)
    return Observed(data.frame.iloc[first_rows], Cells(cells.codes, spells), data.account)


def evaluate_splits(
    source: str,
    splits: Sequence[EvaluationSplit],
    rules: Rules,
    times: ArrayLike | None,
    ahead: bool,
    dates: Sequence[str] = (),
) -> Evaluation:
    """Return the pooled evaluation of `splits`. In a back-test, `dates` has one for each split."""
    splits = [_restrict_to_predictable(split, ahead) for split in splits]
    spells_by_split = [split.data.cells.spells for split in splits]
    spells = _concatenate_spells(spells_by_split)
    shortest_fit = min((split.fitted for split in splits), key=lambda fitted: fitted.grid.follow_up)
    horizons = _select_horizons(shortest_fit, spells_by_split if dates else [spells], times, ahead)
    predictions = [
        _predict_split(split, horizons, ahead, fit_index) for fit_index, split in enumerate(splits)
    ]
    arrays = (np.concatenate(field, axis=-1) for field in zip(*predictions, strict=True))
    person = factorize_persons(spells.person, len(spells))
    has_frequency_weights = not rules.sampling_weights and (spells.weight % 1 == 0).all()
    is_independent = has_frequency_weights and person.max() + 1 == len(spells)
    return Evaluation(
        source=source,
        unit=rules.unit or shortest_fit.unit,
        horizons=horizons,
        ahead=ahead,
        exits=shortest_fit.grid.exits,
        frame=pd.concat([split.data.frame for split in splits]),
        spells=replace(spells, person=None if is_independent else person),
        predictions=Predictions(*arrays),
        dates=tuple(dates),
    )


def _restrict_to_predictable(split: EvaluationSplit, ahead: bool) -> EvaluationSplit:
    """Return `split` with only the rows that its fit can predict, and explicit entry times."""
    fitted, data = split
    rows, cells = select_predictable_rows(fitted, data.cells, ahead)
    frame = data.frame.iloc[rows] if len(rows) < len(data.frame) else data.frame
    spells = replace(cells.spells, entry=cells.spells.entry_times)
    return EvaluationSplit(fitted, Observed(frame, Cells(cells.codes, spells), data.account))


def _concatenate_spells(samples: Sequence[Spells]) -> Spells:
    """Concatenate samples that all have the same optional fields."""
    names = [name for name, values in vars(samples[0]).items() if values is not None]
    fields = {name: np.concatenate([getattr(spells, name) for spells in samples]) for name in names}
    return Spells(**fields)


def _select_horizons(
    fitted: Fitted, samples: Sequence[Spells], times: ArrayLike | None, ahead: bool
) -> np.ndarray:
    """Return `times`, which must be evaluable in every sample, or the quartiles that are."""
    horizons = pd.unique(resolve_horizons(fitted, times))
    for spells in samples:
        validate_has_events(spells)
        is_evaluable = np.array([_is_evaluable(spells, horizon, ahead) for horizon in horizons])
        if not (is_evaluable.any() if times is None else is_evaluable.all()):
            raise InputError(_format_horizon_error(spells, horizons[~is_evaluable][0], ahead))
        horizons = horizons[is_evaluable]
    return horizons


def _is_evaluable(spells: Spells, horizon: float, ahead: bool) -> bool:
    """Return whether `spells` have an event before `horizon` and follow-up past it."""
    _, follow_up = FollowUp.from_spells(spells, horizon, ahead)
    return bool((follow_up.spells.event & ~follow_up.survived).any())


def _format_horizon_error(spells: Spells, horizon: float, ahead: bool) -> str:
    duration = (shift_to_entry(spells) if ahead else spells).duration
    message = (
        f"these rows cannot evaluate the horizon {horizon:g}. `times` must be at least their first "
        f"event time, {duration[spells.event].min():g}, and below their longest follow-up, "
        f"{duration.max():g}."
    )
    if not ahead and spells.entry_times.all():
        message += " All have delayed entry, so pass `ahead` for times counted from entry."
    return message


def _predict_split(
    split: EvaluationSplit, horizons: np.ndarray, ahead: bool, fit_index: int
) -> Predictions:
    fitted, cells = split.fitted, split.data.cells
    queries = [(horizons, ahead, index) for index in [None, *range(len(fitted.grid.exits))]]

    def predict_states(cells: Cells) -> np.ndarray:
        return np.array([predict_model_probabilities(fitted, cells, *query) for query in queries])

    auc_scores = probabilities = predict_states(cells)
    entry_times, entry_stratum = cells.spells.entry_times, np.zeros(len(cells), int)
    if entry_times.any() and not ahead:
        # A later entry shortens the time to the horizon, which would inflate the AUC.
        stratum_starts = _select_entry_strata(entry_times)
        entry_stratum = np.searchsorted(stratum_starts, entry_times, "right") - 1
        aligned_spells = replace(cells.spells, entry=stratum_starts[entry_stratum])
        auc_scores = predict_states(Cells(cells.codes, aligned_spells))
    return Predictions(
        probabilities,
        np.array([predict_null_probabilities(fitted, cells.spells, *query) for query in queries]),
        auc_scores,
        fit_index * (_MAX_ENTRY_STRATA + 1) + entry_stratum,
        predict_risk_score(fitted, cells.codes),
        fitted.build_likelihood(cells).evaluate_pointwise(fitted.tables),
        np.full(len(cells), fit_index),
    )


def _select_entry_strata(entry_times: np.ndarray) -> np.ndarray:
    """Return the first entry time of each stratum: 0, then quantiles of the delayed entries."""
    delayed_times = entry_times[entry_times > 0]
    stratum_count = np.clip(len(delayed_times) // _MIN_STRATUM_ROWS, 1, _MAX_ENTRY_STRATA)
    quantiles = np.arange(stratum_count) / stratum_count
    return np.union1d(0, np.quantile(delayed_times, quantiles, method="lower"))
