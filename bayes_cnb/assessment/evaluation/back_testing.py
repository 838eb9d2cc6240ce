"""Back-tests: fit to the data as of a cut date, and evaluate on later outcomes."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from itertools import pairwise

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import InputError, InputWarning
from bayes_cnb._runtime.threads import track_progress
from bayes_cnb.assessment.evaluation.groups import Sample
from bayes_cnb.assessment.evaluation.result import Evaluation
from bayes_cnb.assessment.evaluation.validation import (
    EvaluationSplit,
    clone_for_refit,
    evaluate_splits,
    ignore_set_aside_warning,
    merge_episodes,
    prepare_refit_rules,
    read_with_outcome,
)
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.forecast.observed import Observed, read_observed
from bayes_cnb.io.frames import Table
from bayes_cnb.spells.rules import Dates, Rules
from bayes_cnb.spells.time_units import DAYS_PER_UNIT

type CutDates = str | date | Sequence[str | date]

_DEFAULT_HALF_LIFE_DAYS = (730, 365, 180, 90, 45)


def fit_as_of(
    model: CensoredNaiveBayes, X: Table, cut: str | date, rules: Rules | None = None
) -> CensoredNaiveBayes:
    """Return a copy of `model`, fitted to the data as of a date.

    Parameters
    ----------
    model : CensoredNaiveBayes
        Gives the settings and, if it is fitted, the features and the rules.
    X : DataFrame or TableFile
        Spells with dates.
    cut : str or date
        Spells that start later are excluded, and those that end later are censored.
    rules : Dates, optional
        How to read the spells; by default the rules of the fit.

    Returns
    -------
    CensoredNaiveBayes

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> rules = Dates("start", "end", "2024-12-31")
    >>> model = assessment.fit_as_of(CensoredNaiveBayes(), register, "2023-12-31", rules)
    >>> model.fitted.rules.extract_date
    '2023-12-31'
    """
    frame, rules = read_dated_spells(model, X, rules)
    [cut_date] = parse_cut_dates(cut, rules)
    with ignore_set_aside_warning():
        return clone_for_refit(model).fit(frame, replace(rules, extract_date=cut_date))


def back_test(
    model: CensoredNaiveBayes,
    X: Table,
    cut: CutDates,
    rules: Rules | None = None,
    *,
    times: ArrayLike | None = None,
    ahead: bool = False,
) -> Evaluation:
    """Fit to the data as of a date, and evaluate that fit on later outcomes.

    Parameters
    ----------
    model, X, rules
        As in `fit_as_of`.
    cut : str, date or a list of them
        Several dates give a rolling back-test, with a fit and a selection for each.
    times : array-like, optional
        The horizons.
    ahead : bool
        Evaluate the spells that were running on the cut date, with horizons counted from that day.
        Otherwise evaluate those that started after it, up to the next cut date.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model, rules = CensoredNaiveBayes(), Dates("start", "end", "2024-12-31")
    >>> result = assessment.back_test(model, register, "2023-12-31", rules, times=[180], ahead=True)
    >>> result.baselines([0.2])["rule"].tolist()
    ['model', 'longest wait', 'chance']
    """
    frame, rules = read_dated_spells(model, X, rules)
    cut_dates = parse_cut_dates(cut, rules)
    periods = list(pairwise([*cut_dates, str(rules.extract_date)]))
    splits = []
    for cut_date, next_date in track_progress(periods, "back-testing"):
        with ignore_set_aside_warning():
            fitted = clone_for_refit(model).fit(frame, replace(rules, extract_date=cut_date)).fitted
            # A window that starts on the cut date makes running spells enter at their elapsed time.
            data = read_observed(fitted, frame, replace(rules, window_start=cut_date))
        data = _select_test_rows(merge_episodes(data, rules), rules, cut_date, next_date, ahead)
        splits.append(EvaluationSplit(fitted, data))
    return evaluate_splits("back-test", splits, rules, times, ahead, cut_dates)


def _select_test_rows(
    data: Observed, rules: Dates, cut_date: str, next_date: str, ahead: bool
) -> Observed:
    """Return the spells running on `cut_date` if `ahead`, or else entrants up to `next_date`."""
    start, end = rules.parse_date_columns(data.frame)
    cut = np.datetime64(cut_date)
    if ahead:
        is_test = (start <= cut) & ~(end <= cut)  # a missing end compares false
    else:
        is_test = (start > cut) & (start <= np.datetime64(next_date))
        is_test &= data.cells.spells.entry_times == 0
    if not is_test.any():
        criterion = "is running on" if ahead else "starts after"
        raise InputError(f"no spell {criterion} the cut date, {cut_date}. Choose another date.")
    return Observed(data.frame[is_test], data.cells[is_test], data.account)


def read_dated_spells(
    model: CensoredNaiveBayes, X: Table, rules: Rules | None
) -> tuple[pd.DataFrame, Dates]:
    """Return the validated frame, and the rules for refits: `rules`, or by default the model's."""
    if rules is None and hasattr(model, "fitted_") and model.fitted.rules is not None:
        rules = model.fitted.rules.copy_for_new_table()
    if not isinstance(rules, Dates):
        raise InputError(
            "a back-test needs spells with dates. Use Dates rules, with `start` and `end` columns."
        )
    frame, _ = read_with_outcome(model, X, rules)
    return frame, prepare_refit_rules(frame, rules)


def parse_cut_dates(cut: CutDates, rules: Dates) -> list[str]:
    """Return the sorted ISO dates, which must lie inside the table's observation window."""
    values = list(cut) if np.ndim(cut) else [cut]  # type: ignore[arg-type]
    dates = sorted({rules.format_date(value, "the cut date") for value in values})
    if not dates:
        raise InputError("a back-test needs a cut date; got an empty list.")
    if dates[-1] >= str(rules.extract_date):
        raise InputError(
            f"the cut date must be before the extract date, {rules.extract_date}; got {dates[-1]}."
        )
    if rules.window_start is not None and dates[0] <= str(rules.window_start):
        raise InputError(
            f"the cut date must be after the window start, {rules.window_start}; got {dates[0]}."
        )
    return dates


def choose_half_life(
    model: CensoredNaiveBayes,
    X: Table,
    cut: CutDates,
    rules: Rules | None = None,
    *,
    half_lives: Sequence[float] | None = None,
    times: ArrayLike | None = None,
    ahead: bool = False,
) -> pd.DataFrame:
    """Back-test several half-lives of the calendar-time weights, and select one.

    Parameters
    ----------
    model, X, cut, rules, times, ahead
        As in `back_test`. `cut` should be recent, so that it follows any change in the market.
    half_lives : list of float, optional
        The candidates besides no half-life, in the unit of the rules; by default from 2 years to
        45 days.

    Returns
    -------
    DataFrame
        A row for each `half_life`, from none (NaN) to the shortest, with its `brier` score and
        `calibration_gap`, averaged over the horizons. `chosen` marks the first whose score is
        within one standard error of the best.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model, rules = CensoredNaiveBayes(), Dates("start", "end", "2024-12-31")
    >>> table = assessment.choose_half_life(model, register, "2024-06-30", rules, half_lives=[90])
    >>> table["chosen"].tolist()
    [True, False]
    """
    frame, rules = read_dated_spells(model, X, rules)
    if half_lives is None:
        unit_days = DAYS_PER_UNIT[rules.unit]
        half_lives = [float(f"{days / unit_days:.3g}") for days in _DEFAULT_HALF_LIFE_DAYS]
    candidates = [None, *sorted(set(half_lives), reverse=True)]
    losses, gaps = [], []
    for half_life in track_progress(candidates, "trying half-lives"):
        candidate_rules = replace(rules, half_life=half_life)
        with warnings.catch_warnings(action="ignore" if half_life else None, category=InputWarning):
            evaluation = back_test(model, frame, cut, candidate_rules, times=times, ahead=ahead)
        times = evaluation.horizons  # so that every candidate has the same horizons
        row_losses = np.zeros(len(evaluation.spells))  # the mean over the horizons
        for ranking in evaluation.rankings:
            row_losses[ranking.rows] += ranking.brier_losses / len(times)
        losses.append(row_losses)
        gaps.append(np.mean([ranking.calibration_gap.value for ranking in evaluation.rankings]))

    sample = Sample(evaluation.spells.weight, evaluation.spells.person)
    brier_scores = np.array([sample.estimate_mean(loss).value for loss in losses])
    excesses = [sample.estimate_mean(loss - losses[brier_scores.argmin()]) for loss in losses]
    chosen_index = np.argmax([excess.value <= excess.standard_error for excess in excesses])
    table = pd.DataFrame({"half_life": candidates, "brier": brier_scores, "calibration_gap": gaps})
    return table.astype(float).assign(chosen=table.index == chosen_index)
