"""Detect features that were recorded after the outcome, and so reveal it."""

from dataclasses import replace
from itertools import compress

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import format_list
from bayes_cnb.features.cells import Cells
from bayes_cnb.features.design import Design
from bayes_cnb.features.feature import Feature
from bayes_cnb.features.recoding import compute_exposures
from bayes_cnb.spells.validation import MIN_EVIDENCE_ROWS

_MIN_EXPECTED_COUNT = 15  # an outcome that is expected so often is absent by chance once in e¹⁵
_MIN_EXPECTED_CENSORED = 5  # suffices where the other exits are absent too
# A level that has no events is a leak, as a level that means "still running" is.
_MAX_EVENT_RATIO = 0.002  # observed to expected
_MIN_EVENT_FRACTION = 0.02  # the level's expected events, of all events
# A group of rows that has one outcome alone is a leak, even if a few of them are miscoded.
_MAX_OUTCOME_RATIO = 0.05  # observed to expected, of the other outcomes
_MIN_EXIT_FRACTION = 0.1  # the group's events, of all events of that exit
_MIN_EXCESS_Z_SCORE = 3
# A numeric feature is a leak if it explains more of the attainable variance of the duration ranks.
_MAX_EXPLAINED_FRACTION = 0.97


def find_leaks(
    sample: Cells, design: Design, exits: tuple[str, ...], is_weighted: bool
) -> dict[str, str]:
    """Return the features that reveal the event, an exit or the duration, each with the evidence.

    If `is_weighted`, each cell counts once, because the user's weights add no evidence.
    """
    if is_weighted:
        sample = Cells(sample.codes, replace(sample.spells, weight=np.ones(len(sample))))
    spells = sample.spells

    def sum_by_level(values: np.ndarray) -> np.ndarray:
        return sample.sum_by_level(spells.weight * values, design.row_count)

    outcomes = [spells.event & (spells.exit == index) for index in range(len(exits))]
    outcomes = [*(outcomes or [spells.event]), ~spells.event]
    exposures = (compute_exposures(replace(spells, event=mask, exit=None)) for mask in outcomes)
    # Levels by outcomes: each exit, and then censoring. The pooled hazards give `expected`.
    observed = np.column_stack([*map(sum_by_level, outcomes)])
    expected = np.column_stack([*map(sum_by_level, exposures)])
    ranks = pd.Series(spells.duration).rank().to_numpy()
    ranks = ranks - np.average(ranks, weights=spells.weight)
    rank_sums, total_squares = sum_by_level(ranks), spells.weight @ ranks**2

    reasons = {}
    for feature, rows in design.column_spans:
        reason = _detect_eventless_level(feature, observed[rows], expected[rows])
        reason = reason or _detect_exit(feature, observed[rows], expected[rows], exits)
        if not reason and feature.cuts and len(sample) >= MIN_EVIDENCE_ROWS:
            reason = _detect_duration(observed[rows].sum(axis=1), rank_sums[rows], total_squares)
        if reason:
            reasons[feature.name] = reason
    return reasons


def _detect_eventless_level(
    feature: Feature, observed: np.ndarray, expected: np.ndarray
) -> str | None:
    observed, expected = observed[:, :-1].sum(axis=1), expected[:, :-1].sum(axis=1)
    min_expected = max(_MIN_EXPECTED_COUNT, _MIN_EVENT_FRACTION * observed.sum())
    is_eventless = (observed <= _MAX_EVENT_RATIO * expected) & (expected >= min_expected)
    if not is_eventless.any():
        return None
    level = int(is_eventless.argmax())
    return (
        f"where it is {feature.levels[level]!r}, {observed[level]:,.0f} spells ended and about "
        f"{expected[level]:,.0f} would be expected"
    )


def _detect_exit(
    feature: Feature, observed: np.ndarray, expected: np.ndarray, exits: tuple[str, ...]
) -> str | None:
    """Return the evidence if a level, or all other levels together, determine how a spell ends.

    A level that merely rules out an exit, as youth rules out retirement, is no leak: its spells
    are censored like any others, and the remaining levels have its exits too.
    """
    # The groups are the levels, and then their complements.
    level_count, totals = len(observed), observed.sum(axis=0)
    observed = np.r_[observed, totals - observed]
    expected = np.r_[expected, expected.sum(axis=0) - expected]
    is_absent = observed <= _MAX_OUTCOME_RATIO * expected + 1e-9
    absent_counts = expected * is_absent
    lacks_exits = absent_counts[:, :-1].sum(axis=1) >= _MIN_EXPECTED_COUNT

    # A group and its complement have no exit in common.
    has_disjoint_exits = (is_absent | np.roll(is_absent, level_count, axis=0))[:, :-1].all(axis=1)
    has_disjoint_exits &= lacks_exits & np.roll(lacks_exits, level_count)
    has_disjoint_exits &= ~is_absent[:, :-1].all(axis=1)

    # A group has one exit alone, and more of it than its time at risk explains.
    groups, main_exits = np.arange(len(observed)), observed[:, :-1].argmax(axis=1)
    main_counts, main_expected = observed[groups, main_exits], expected[groups, main_exits]
    has_one_exit = (~is_absent[:, :-1]).sum(axis=1) == 1
    main_sds = np.sqrt(main_expected.clip(0))
    has_one_exit &= main_counts > main_expected + _MIN_EXCESS_Z_SCORE * main_sds
    has_one_exit &= main_counts >= _MIN_EXIT_FRACTION * totals[main_exits]
    # An early cohort is not censored either, so without other exits only non-missing is suspect.
    is_non_missing = feature.has_missing & (groups == groups[-1])
    absent_censored = absent_counts[:, -1]
    is_leak = lacks_exits & (is_non_missing | (absent_censored >= _MIN_EXPECTED_CENSORED))
    is_leak |= is_non_missing & (absent_censored >= _MIN_EXPECTED_COUNT)
    is_leak = (is_leak & has_one_exit) | has_disjoint_exits
    if not is_leak.any():
        return None

    group = int(np.flatnonzero(is_leak)[-1])
    negation = "not " if group >= level_count else ""
    present_exits = format_list(compress(exits, ~is_absent[group]))
    outcome = f"that ended did so by {present_exits}" if exits else "ended"
    return (
        f"where it is {negation}{feature.levels[group % level_count]!r}, nearly all spells "
        f"{outcome}, and about {absent_counts[group].sum():,.0f} other outcomes would be expected"
    )


def _detect_duration(
    level_weights: np.ndarray, rank_sums: np.ndarray, total_squares: float
) -> str | None:
    between_squares = (rank_sums**2 / np.maximum(level_weights, 1e-300)).sum()
    # Bins of a monotone function of the duration would explain this much of its ranks.
    max_between_squares = total_squares * (1 - ((level_weights / level_weights.sum()) ** 3).sum())
    if between_squares > _MAX_EXPLAINED_FRACTION * max_between_squares > 0:
        return "it follows the duration almost exactly"
    return None
