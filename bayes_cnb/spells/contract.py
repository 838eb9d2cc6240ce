"""Read a table to score as of a date, and check it against what the fit recorded of its table.

History features and the clock of a later episode depend on a subject's earlier rows. No single row
shows that those are missing, so the contract holds how often the training rows had them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, InputWarning, warn
from bayes_cnb.io.columns import encode_labels, get_column, normalize_label
from bayes_cnb.spells.links import TableScan
from bayes_cnb.spells.periods import CONTINUED, read_periods
from bayes_cnb.spells.schema import (
    AGE_COLUMN,
    EMPTY_GROUP,
    HISTORY_COLUMNS,
    SEASON_COLUMN,
    UNLISTED_GROUP,
    DateSchema,
    Schema,
)
from bayes_cnb.spells.spells import CalendarSpells, SubjectIndex
from bayes_cnb.spells.time_units import (
    MISSING_DAY,
    compute_time_between,
    format_day,
    round_times,
    to_day_numbers,
)
from bayes_cnb.spells.validation import (
    MIN_EVIDENCE_ROWS,
    TRUST_REMEDY,
    DateStatistics,
    detect_stale_table,
)

SPELLS, EPISODES = "spells", "episodes"  # the kinds of earlier row that a row can depend on

_PERIOD_COUNT = 26  # two before the training window, of which period 0 has no lower bound
_PERIOD_EDGES = np.arange(_PERIOD_COUNT + 1) - 0.5
_MIN_Z_SCORE = 3.0
# Limits on observed / expected earlier rows. A valid subset of the subjects may have half as many.
_MAX_WARNING_RATIO, _MAX_ERROR_RATIO, _MAX_TRUNCATED_RATIO = 0.5, 0.25, 0.1
_ASSUMED_FRACTION = 0.3  # of rows with an earlier row, for a model file that has no contract
_ASSUMED_WINDOW_DAYS = 730

ONGOING_CODES = {"", "0", "false", "no", "running", "ongoing", "open", "censored", "alive"}


@dataclass(frozen=True)
class TableContract:
    """Aggregate properties of a training table of dates. The field names are keys of saved models.

    The calendar is divided into periods of `period_days`. The training window ends on `last_day`.
    """

    last_day: int = 0
    period_days: int = 1
    row_counts: list[int] = field(default_factory=list)  # by the period of the start date
    # kind -> rows by the period of their start, and by that of their first earlier row's end
    dependent_counts: dict[str, list[list[int]]] = field(default_factory=dict)
    missing_id_fraction: float = 0.0
    ended_codes: list[str] = field(default_factory=list)  # codes that always had an end date
    has_daily_dates: bool = False  # as opposed to dates that are rounded to months
    is_assumed: bool = False  # the counts are defaults, and were not measured

    @classmethod
    def measure(
        cls, statistics: DateStatistics, schema: DateSchema, index: SubjectIndex | None = None
    ) -> Self:
        """Return the contract of a training table. `index` is None if rows are independent."""
        start_days = statistics.start_counts.index.to_numpy()
        ended_groups = statistics.ended_counts.index.difference(statistics.open_counts.index)
        code_groups = [schema.code_groups[index] for index in ended_groups if index >= 0]
        contract = cls(
            ended_codes=[code for group in code_groups for code in group.codes],
            has_daily_dates=len(start_days) > 2 * _count_months(start_days),
        )
        last_day = int(schema.extract_day)
        end_counts = statistics.end_counts.sort_index().loc[:last_day]
        if index is None or end_counts.empty:
            return contract
        # The first percentile, so that a few very old rows do not widen the periods.
        first_day = end_counts.index[end_counts.cumsum().searchsorted(0.01 * end_counts.sum())]
        contract = contract._with_window(int(first_day), last_day)
        dependent_counts = {}
        for kind in list_dependencies(schema):
            start_periods, end_periods = contract._find_dependencies(index, kind)
            counts, _, _ = np.histogram2d(start_periods, end_periods, _PERIOD_EDGES)
            dependent_counts[kind] = counts.astype(int).tolist()
        return replace(
            contract,
            row_counts=contract._count_by_period(statistics.start_counts, _PERIOD_COUNT).tolist(),
            dependent_counts=dependent_counts,
            missing_id_fraction=index.missing_id_count / index.row_count,
        )

    @classmethod
    def assume(cls, schema: DateSchema) -> Self:
        """Return a contract that requires a table to reach back as far as `schema` says."""
        last_day = int(schema.extract_day)
        first_day = last_day - _ASSUMED_WINDOW_DAYS
        if schema.register_start is not None:
            first_day = int(to_day_numbers(str(schema.register_start)))
        # An earlier spell ends in any period of the window, and an earlier episode in the same one.
        is_in_window = np.arange(_PERIOD_COUNT) >= 2
        patterns = {
            SPELLS: np.tri(_PERIOD_COUNT) * is_in_window / is_in_window.sum(),
            EPISODES: np.eye(_PERIOD_COUNT),
        }
        row_count = 10**6
        dependent_counts = {
            kind: (row_count * _ASSUMED_FRACTION * patterns[kind]).astype(int).tolist()
            for kind in list_dependencies(schema)
        }
        contract = cls(
            row_counts=[row_count] * _PERIOD_COUNT,
            dependent_counts=dependent_counts,
            is_assumed=True,
        )
        return contract._with_window(first_day, last_day)

    def validate_links(self, scan: TableScan, schema: DateSchema, kinds: Sequence[str]) -> None:
        """Raise `InputError` if the table lacks earlier rows of `kinds`; warn if it may."""
        kinds = [kind for kind in kinds if kind in self.dependent_counts]
        index = scan.subject_index
        if schema.trust_spells or not kinds or index is None:
            return
        for kind in kinds:
            self._validate_earlier_rows(index, scan.statistics, schema, kind)
        missing_count, row_count = index.missing_id_count, index.row_count
        if is_excess(missing_count, self.missing_id_fraction * row_count):
            warn(
                f"column {schema.id!r} is empty in {missing_count:,} of {row_count:,} "
                "rows, so they are not linked to the person's other rows. Fill in the ids.",
                InputWarning,
            )

    def warn_if_dates_rounded(self, statistics: DateStatistics, schema: DateSchema) -> None:
        """Issue an `InputWarning` if the start dates are rounded to months, unlike in training."""
        start_counts = statistics.start_counts
        has_ties = len(start_counts) >= 6 and start_counts.sum() >= 5 * len(start_counts)
        is_monthly = len(start_counts) == _count_months(start_counts.index.to_numpy())
        if self.has_daily_dates and has_ties and is_monthly:
            warn(
                f"column {schema.start!r} holds one date in each month, but the model was fitted "
                "on exact dates, so each elapsed time may be a month off. Give the exact dates.",
                InputWarning,
            )

    def _validate_earlier_rows(
        self, index: SubjectIndex, statistics: DateStatistics, schema: DateSchema, kind: str
    ) -> None:
        means, variances = self._predict_dependencies(index, statistics, kind)
        min_counts = means - _MIN_Z_SCORE * np.sqrt(variances)
        remedy = f"Include each person's earlier rows, as in the fit. {TRUST_REMEDY}"

        # A row late in its period depends on rows that are up to one period later than expected.
        end_counts = self._count_by_period(statistics.end_counts, len(means) + 1).cumsum()[1:]
        max_ratio = 0.0 if self.is_assumed else _MAX_TRUNCATED_RATIO
        is_truncated = (end_counts < min_counts) & (end_counts <= max_ratio * means)
        if is_truncated.any():
            period = np.flatnonzero(is_truncated & (end_counts == end_counts[is_truncated][0]))[-1]
            last_day = self.last_day + (period + 2 - _PERIOD_COUNT) * self.period_days
            last_date = min(format_day(last_day), statistics.last_date)
            raise InputError(
                f"this table lacks the earlier {kind} that the model uses: column {schema.end!r} "
                f"holds {end_counts[period]:,} dates up to {last_date}, but about "
                f"{means[period]:,.0f} of its rows should follow one that had ended by then. "
                f"{remedy}"
            )

        _, end_periods = self._find_dependencies(index, kind)
        count, expected_count = len(end_periods), means[-1]
        is_too_low = count < min_counts[-1] and count <= _MAX_WARNING_RATIO * expected_count
        if is_too_low and not self.is_assumed:
            columns = f"column {schema.id!r}" + f" and column {schema.exit!r}" * (kind == EPISODES)
            message = (
                f"this table seems to lack the earlier {kind} that the model uses: by {columns}, "
                f"{count:,} rows follow one, where the training table suggests about "
                f"{expected_count:,.0f}. {remedy}"
            )
            is_certain = expected_count >= 5 * MIN_EVIDENCE_ROWS
            if is_certain and count <= _MAX_ERROR_RATIO * expected_count:
                raise InputError(message)
            warn(message, InputWarning)
        elif statistics.end_counts.empty and index.row_count >= MIN_EVIDENCE_ROWS:
            warn(
                f"column {schema.end!r} holds no date, so no person has earlier {kind}. {remedy}",
                InputWarning,
            )
        elif kind == SPELLS:
            self._warn_if_history_longer(end_periods, schema)

    def _with_window(self, first_day: int, last_day: int) -> Self:
        period_days = max(math.ceil((last_day - first_day + 1) / (_PERIOD_COUNT - 2)), 1)
        return replace(self, last_day=last_day, period_days=period_days)

    def _to_periods(self, days: np.ndarray) -> np.ndarray:
        offsets = (days.astype(np.int64) - self.last_day - 1) // self.period_days
        return np.maximum(offsets + _PERIOD_COUNT, 0)

    def _count_by_period(self, day_counts: pd.Series, length: int | None = None) -> np.ndarray:
        periods = self._to_periods(day_counts.index.to_numpy())
        return np.bincount(periods, day_counts.to_numpy(float), length or 1)[:length].astype(int)

    def _find_dependencies(self, index: SubjectIndex, kind: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the periods of each dependent row's start, and of its first earlier row's end."""
        rows = np.arange(len(index["start"]))
        follows_subject = np.append(False, index.has_next)[: len(rows)]
        follows_episode = follows_subject & np.roll(index["continues"], 1)
        first_episodes = np.maximum.accumulate(np.where(follows_episode, 0, rows))
        first_rows, is_dependent = first_episodes, follows_episode
        if kind == SPELLS:
            first_rows = np.maximum.accumulate(np.where(follows_subject, 0, rows))
            is_dependent = first_rows < first_episodes
        starts, ends = index["start"][is_dependent], index["end"][first_rows[is_dependent]]
        return self._to_periods(starts), self._to_periods(ends)

    def _predict_dependencies(
        self, index: SubjectIndex, statistics: DateStatistics, kind: str
    ) -> list[np.ndarray]:
        """Return the mean and variance of the rows whose first earlier row ended by each period.

        A row that starts after the training window takes the last period's fractions and lags.
        """
        row_counts = self._count_by_period(statistics.start_counts)
        periods = np.flatnonzero(row_counts)
        training_periods = np.minimum(periods, _PERIOD_COUNT - 1)
        scales = row_counts[periods] / np.maximum(self.row_counts, 1)[training_periods]
        means = scales[:, None] * np.array(self.dependent_counts[kind])[training_periods]
        # Both tables' counts are taken as Poisson, in clusters of one subject's rows.
        rows_per_subject = index.row_count / max(index.row_count - index.has_next.sum(), 1)
        variances = means * (1 + scales[:, None]) * rows_per_subject
        end_periods = (periods - training_periods)[:, None] + np.arange(_PERIOD_COUNT)
        return [
            np.bincount(end_periods.ravel(), terms.ravel(), _PERIOD_COUNT).cumsum()
            for terms in (means, variances)
        ]

    def _warn_if_history_longer(self, end_periods: np.ndarray, schema: DateSchema) -> None:
        older_count = np.count_nonzero(end_periods == 0)
        had_older_rows = self.is_assumed or np.array(self.dependent_counts[SPELLS])[:, 0].any()
        if older_count >= MIN_EVIDENCE_ROWS and not had_older_rows:
            warn(
                f"{older_count:,} rows follow a spell that ended before the training table began, "
                "so their history is longer than the model has seen. Remove the rows whose "
                f"{schema.end!r} is before {schema.register_start}.",
                InputWarning,
            )


def list_dependencies(schema: DateSchema) -> list[str]:
    """Return the kinds of earlier row that `schema` links a row to."""
    return [EPISODES] * bool(schema.continue_codes) + [SPELLS] * ("history" in schema.derive)


def is_excess(count: float, expected_count: float) -> bool:
    """Return whether `count` is significantly more than twice `expected_count`."""
    return count > 2 * expected_count + _MIN_Z_SCORE * math.sqrt(expected_count)


def _count_months(day_numbers: np.ndarray) -> int:
    return len(np.unique(day_numbers.astype("M8[D]").astype("M8[M]")))


class Snapshot(NamedTuple):
    """A batch of rows on the as-of date."""

    frame: pd.DataFrame  # with the derived features
    elapsed: np.ndarray  # since the start of the spell, also for a later episode
    inactive_rows: dict[str, np.ndarray]  # reason -> mask; a later reason takes precedence
    spells: CalendarSpells  # with exit 0 in every row, and a weight of 1 if valid and 0 if not


def list_derivable_features(
    rules: Schema | None, features: Sequence[str], columns: Sequence[str]
) -> list[str]:
    """Return the `features` that are absent from `columns` and that `rules` can derive."""
    derived_columns = rules.derived_columns if rules else []
    return [name for name in derived_columns if name in features and name not in columns]


def build_scoring_rules[RulesT: DateSchema](
    rules: RulesT, features: Sequence[str], columns: Sequence[str], reads_spells: bool = False
) -> RulesT:
    """Return `rules` reduced to the columns on which a score depends.

    If `reads_spells`, those include each of the end, exit and id columns that the table has.
    """
    derivable_features = list_derivable_features(rules, features, columns)
    column_keys = {*map(normalize_label, columns)}
    has_end, has_exit, has_id = (
        name is not None and normalize_label(name) in column_keys
        for name in (rules.end, rules.exit, rules.id)
    )
    uses_season = SEASON_COLUMN in derivable_features
    uses_history = bool(set(HISTORY_COLUMNS) & set(derivable_features))
    uses_end = uses_history or (has_end and bool(reads_spells or rules.continue_codes))
    uses_episodes = uses_end and bool(rules.continue_codes)
    if not (uses_episodes or (uses_end and has_exit)):
        rules = replace(
            rules, exit=None, continue_codes=(), event_codes=(), censor_codes=(), exits=()
        )
    return replace(
        rules,
        end=rules.end if uses_end else "",
        id=rules.id if uses_history or uses_episodes or (reads_spells and has_id) else None,
        birth=rules.birth if AGE_COLUMN in derivable_features else None,
        derive=["season"] * uses_season + ["history"] * uses_history,
        weight=None,
        last_seen=None,
        window_start=None,
        set_aside=bool(rules.set_aside),
    )


def find_exit_codes(codes: pd.Series, rules: DateSchema, contract: TableContract) -> np.ndarray:
    """Return the mask of the codes that a running spell cannot have."""
    label_indices, labels = encode_labels(codes)
    keys = [*map(normalize_label, labels), ""]
    ended_keys = {*map(normalize_label, contract.ended_codes)}
    is_ongoing = np.array([key in ONGOING_CODES for key in keys])[label_indices]
    had_ended = np.array([key in ended_keys for key in keys])[label_indices]
    groups = rules.find_groups(codes)
    return rules.is_event(groups) | ((had_ended | (groups == UNLISTED_GROUP)) & ~is_ongoing)


def warn_if_exits_incomplete(statistics: DateStatistics, rules: DateSchema) -> None:
    """Warn if the exits stop long before the as-of date, or if many have no listed code."""
    if evidence := detect_stale_table(statistics, rules):
        warn(f"the as-of date seems later than the table: {evidence}.", InputWarning)
    uncoded_count = statistics.ended_counts.reindex([EMPTY_GROUP, UNLISTED_GROUP]).sum()
    # With episodes, `read_snapshot` rejects these rows.
    if rules.exit and not rules.continue_codes and uncoded_count >= MIN_EVIDENCE_ROWS:
        warn(
            f"column {rules.exit!r} holds none of the fit's codes in {uncoded_count:,.0f} rows "
            "that have ended, so they count towards no exit. Correct the codes, or fit again.",
            InputWarning,
        )


def read_snapshot(frame: pd.DataFrame, rules: DateSchema, contract: TableContract) -> Snapshot:
    """Return a batch from `links.link_table` as of `rules.extract_date`."""
    periods = read_periods(frame, rules)
    periods.validate_times_of_day()
    if rules.continue_codes:  # any code that is not known may be one that continues the spell
        periods.validate_exit_codes()
    if rules.exit is not None:
        codes = get_column(periods.frame, rules.exit)
        is_undated = find_exit_codes(codes, rules, contract) & (periods.end == MISSING_DAY)
        constraint = f"needs a date in column {rules.end!r} for a code that ends a spell"
        periods.invalid_rows.reject(codes, is_undated, constraint)
    periods = periods.apply_links()
    as_of_day, origin = rules.extract_day, periods.origin
    has_begun = origin <= as_of_day
    has_ended = periods.end <= as_of_day
    inactive_rows = {
        "the spell starts after the as-of date": ~has_begun,
        "the spell had ended by the as-of date": has_ended,
        "this episode had ended by the as-of date": has_ended & periods.has_role(CONTINUED),
        "this episode starts after the as-of date": has_begun & (periods.start > as_of_day),
    }
    for status in reversed(periods.invalid_rows.statuses):
        inactive_rows[status.reason] = status.mask
    elapsed = compute_time_between(np.minimum(origin, as_of_day), as_of_day, rules.unit)
    is_valid = ~periods.invalid_rows.mask
    spells = periods.to_calendar(periods.start, np.zeros(len(origin), np.int8), is_valid)
    return Snapshot(periods.derive_features(), round_times(elapsed), inactive_rows, spells)
