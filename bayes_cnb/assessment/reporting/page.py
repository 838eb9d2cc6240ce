"""Render the report: one self-contained HTML page that evaluates a model."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import InputError, InputWarning
from bayes_cnb.assessment.caseload import Outlook, forecast_outlook
from bayes_cnb.assessment.effects import (
    build_effect_panels,
    compute_effect_variances,
    draw_effect_panels,
)
from bayes_cnb.assessment.evaluation import back_testing, plots
from bayes_cnb.assessment.evaluation.groups import MIN_GROUP_SIZE
from bayes_cnb.assessment.evaluation.validation import (
    EvaluationSplit,
    cross_validate,
    evaluate_splits,
    ignore_set_aside_warning,
    read_split,
    read_with_outcome,
)
from bayes_cnb.assessment.reporting.findings import Findings, format_verdict
from bayes_cnb.assessment.reporting.rendering import render_page, validate_page_path
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.estimator.training import OutcomeArguments
from bayes_cnb.forecast.fitted import Fitted, list_censored_exits
from bayes_cnb.io.frames import Table
from bayes_cnb.spells.rules import Dates, Rules
from bayes_cnb.spells.spells import tabulate_account

_OUTLOOK_REFIT_COUNT = 4  # one for each quarter of the last year
_MAX_GROUP_LEVELS = 12  # of a categorical feature that can be the default for `by`


def report(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | ArrayLike | None = None,
    *,
    path: str | Path | None = None,
    times: ArrayLike | None = None,
    by: str | Sequence[str] | None = None,
    share: float = 0.2,
    target: str | None = None,
    back_test: back_testing.CutDates | None = None,
    ahead: bool = False,
    folds: int = 5,
    name: str | None = None,
    **outcome: Unpack[OutcomeArguments],
) -> str:
    """Evaluate a model and render the results and failed checks as one HTML page.

    Parameters
    ----------
    model, X, y, times, ahead, **outcome
        As in `evaluate`. The findings use the longest of `times`.
    path : str or Path, optional
        The .html file to write.
    by : str or list of str, optional
        The columns to group by, each in a separate table; "sex+region" crosses two. By default, the
        strongest feature that has few levels.
    share : float
        The fraction of people who are selected for help.
    target : str, optional
        One of `exits_`: rank people by its incidence instead of survival.
    back_test : str, date or a list of them, optional
        Evaluate a refit by a back-test at these dates. Unless X holds the training rows, `model`
        itself is checked on X too.
    folds : int
        The number of cross-validation folds, used if X holds the training rows and there is no
        `back_test`. 0 disables cross-validation, and the refits for the caseload's track record.
    name : str, optional
        The model's name in the page header.

    Returns
    -------
    str
        The HTML.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(2_000, seed=1).drop(columns=["person", "exit"])
    >>> model = CensoredNaiveBayes().fit(register, Dates("start", "end", "2024-12-31"))
    >>> "Longest wait" in assessment.report(model, register, back_test="2023-12-31", ahead=True)
    True
    """
    validate_page_path(path)
    fitted = model.fitted
    frame, rules = read_with_outcome(model, X, y, **outcome)
    source, split = read_split(fitted, frame, rules)
    with ignore_set_aside_warning():  # `read_split` has issued it
        if back_test is not None:
            evaluation = back_testing.back_test(
                model, frame, back_test, rules, times=times, ahead=ahead
            )
        elif source == "training" and folds:
            evaluation = cross_validate(model, frame, rules, times=times, ahead=ahead, folds=folds)
        else:
            evaluation = evaluate_splits(source, [split], rules, times, ahead)
    evaluation = evaluation.for_exit(target)

    effect_horizon = min(evaluation.horizons.max(), fitted.grid.follow_up)
    effects = model.effects(effect_horizon, 0.95, exit=target)
    group_columns = _select_group_columns(fitted, effects) if by is None else np.ravel(by).tolist()
    censored_exits = list_censored_exits(rules, split.data.account)
    findings = Findings(evaluation, share, group_columns, bool(censored_exits))
    saved_fit = None if findings.is_refit else findings
    fits = [findings]
    if findings.is_refit and source != "training":
        is_ahead = ahead and bool(split.data.cells.spells.entry_times.any())
        with suppress(InputError):  # raised if the saved model cannot predict these horizons
            held_out = evaluate_splits(source, [split], rules, evaluation.horizons, is_ahead)
            saved_fit = replace(findings, full_evaluation=held_out.for_exit(target))
            fits = [saved_fit, findings]
    caveat = _describe_overlap(source, split, rules) if saved_fit else ""
    has_drifted = back_test is not None and findings.is_miscalibrated

    return render_page(
        "report.html",
        fitted,
        name,
        path,
        today=date.today(),
        version=version("bayes-cnb"),
        summary=model.summary(),
        converged=model.converged_,
        extract_date=getattr(rules, "extract_date", None),
        is_training_data=source == "training",
        caveat=caveat,
        verdict=format_verdict(fits, model.converged_, caveat),
        fits=fits,
        saved_fit=saved_fit,
        failure_messages=[message for fit in fits for message in fit.failure_messages],
        suggests_half_life=has_drifted and not getattr(rules, "half_life", None),
        censored_exits=censored_exits,
        has_delayed_entry=evaluation.spells.entry_times.any(),
        account=tabulate_account(split.data.account),
        evaluation=evaluation,
        findings=findings,
        min_group_size=MIN_GROUP_SIZE,
        capacity_figure=plots.plot_capacity(findings.evaluation),
        calibration_figure=plots.plot_calibration(findings.evaluation),
        exits_figure=plots.plot_exits(evaluation),
        outlook=_forecast_outlook(model, frame, rules, _OUTLOOK_REFIT_COUNT if folds else 0),
        effect_horizon=effect_horizon,
        # One figure for each panel, so that a narrow page can stack them.
        effect_figures={
            description: draw_effect_panels([panel])
            for description, panel in build_effect_panels(model, effects).items()
        },
    )


def _forecast_outlook(
    model: CensoredNaiveBayes, frame: pd.DataFrame, rules: Rules, refit_count: int
) -> Outlook | None:
    """Return the caseload's outlook, or None if `frame` lacks the dates or history for one."""
    if isinstance(rules, Dates):
        # The evaluation has issued the warnings about `frame`.
        with suppress(InputError), warnings.catch_warnings(action="ignore", category=InputWarning):
            return forecast_outlook(model, frame, str(rules.extract_date), refits=refit_count)
    return None


def _select_group_columns(fitted: Fitted, effects: pd.DataFrame) -> list[str]:
    """Return a list of the strongest feature that is binned or has few levels, if there is one."""
    candidates = {
        feature.name
        for feature in fitted.design.features
        if feature.cuts or len(feature) <= _MAX_GROUP_LEVELS
    }
    ranked_names = compute_effect_variances(effects.reset_index()).index
    return [name for name in ranked_names if name in candidates][:1]


def _describe_overlap(source: str, split: EvaluationSplit, rules: Rules) -> str:
    """Return the verdict's caveat if the spells of `split` may be training rows, or else ""."""
    training_rules = split.fitted.rules
    if source == "training":
        return "on the spells that it was trained on"
    if isinstance(rules, Dates) and isinstance(training_rules, Dates):
        start_dates = rules.parse_date_columns(split.data.frame)[0]
        if (start_dates <= np.datetime64(training_rules.extract_date)).any():
            return "on spells that it may have been trained on"
    return ""
