"""Read a table with known outcomes for a fitted model, to evaluate or diagnose it."""

from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.features.cells import Cells
from bayes_cnb.forecast.batches import ScoringBatches, ScoringOptions, read_scoring_batch
from bayes_cnb.forecast.checks import warn_if_early_exits_missing
from bayes_cnb.forecast.column_types import declare_feature_columns, declare_outcome_columns
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.io.frames import Table, to_frame
from bayes_cnb.spells.contract import build_scoring_rules, list_dependencies
from bayes_cnb.spells.links import scan_table
from bayes_cnb.spells.parsing import OutcomeColumns
from bayes_cnb.spells.rules import Dates, OutcomeDefaults, Rules, resolve_outcome
from bayes_cnb.spells.spells import Account


class Observed(NamedTuple):
    """The rows that define a spell, with one cell per row."""

    frame: pd.DataFrame
    cells: Cells
    account: Account


def read_observed(
    fitted: Fitted, X: Any, y: Any = None, *, allow_intervals: bool = False, **outcome: Any
) -> Observed:
    """Return the encoded spells of `X`, by default read with the rules of the fit.

    `outcome` holds the fields of `OutcomeColumns`. Interval censoring needs `allow_intervals`.
    """
    defaults = OutcomeDefaults(fitted.rules, fitted.grid.exits, fitted.unit)
    reader = resolve_outcome(X, y, OutcomeColumns(**outcome), defaults)
    frame, spells, account = reader.read_frame(read_frame(fitted, X, reader.rules))
    if not allow_intervals:
        spells.validate_exact_times()
    if len(frame) == 0:
        raise InputError("there are no rows with a spell. Check the data and any filter on them.")
    return Observed(frame, Cells(read_scoring_batch(fitted, frame).codes, spells), account)


def read_frame(fitted: Fitted, X: Table, rules: Rules | None = None) -> pd.DataFrame:
    """Return every column of `X`, with the features and the columns of `rules` typed.

    The table must meet the fit's contract. If `rules` is None, derived features are added.
    """
    if rules and rules.unit and fitted.unit not in (None, rules.unit):
        raise InputError(f"the model counts time in {fitted.unit}, not {rules.unit}. Omit `unit`.")
    X = declare_feature_columns(declare_outcome_columns(X, rules), fitted.design, fitted.rules)
    frame = to_frame(X, fitted.columns)
    if rules is None:
        return ScoringBatches(fitted, frame, ScoringOptions()).derive_features()
    if isinstance(rules, Dates) and not rules.trust_spells:
        kinds = list_dependencies(build_scoring_rules(rules, fitted.design.names, [*frame]))
        unlinked_rules = replace(rules, id=None, continue_codes=(), derive=())
        scan = scan_table(frame, rules if kinds else unlinked_rules)
        fitted.contract.validate_links(scan, rules, kinds)
        warn_if_early_exits_missing(fitted, scan.statistics, rules)
    return frame
