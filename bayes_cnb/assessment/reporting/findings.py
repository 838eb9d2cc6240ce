"""Interpret an evaluation for non-statisticians: its findings, its checks and the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from bayes_cnb.assessment.evaluation.groups import MIN_GROUP_SIZE, build_groups
from bayes_cnb.assessment.evaluation.result import DEFAULT_SHARES, Evaluation
from bayes_cnb.assessment.reporting.rendering import format_percent, join_phrases

_BASELINE_DESCRIPTIONS = {
    "longest wait": "choosing those who have waited longest",
    "chance": "choosing by chance",
}
_METRIC_DESCRIPTIONS = {
    "selected": "the share chosen",
    "missed": "the share missed",
    "false_alarms": "the share of false alarms",
}
# With many rows any calibration gap is significant, so a gap must also exceed a tolerance.
_TOLERANCE = 0.02  # over all spells
_GROUP_TOLERANCE = 0.03
# Widens a 95% interval to 99.4%: a Bonferroni correction for the page's ten or so checks.
_MULTIPLICITY_FACTOR = 1.4
_ROUNDING_ERROR = 1e-9  # of the gain of a model that ranks all spells equally


class GroupMetrics(NamedTuple):
    """The result of `Evaluation.groups` for one column, at the longest horizon."""

    column: str
    table: pd.DataFrame
    group_count: int  # including the suppressed groups, and those with no spell at the horizon
    suppressed_count: int

    @property
    def tested_rows(self) -> pd.DataFrame:
        """The rows of the groups that could be compared with the others."""
        return self.table[self.table["calibration_gap"].notna() & (self.group_count > 1)]


class Check(NamedTuple):
    """A check that was run. It passes if it has no `failure_messages`."""

    description: str
    failure_messages: list[str]


@dataclass(frozen=True)
class Findings:
    """The metrics and checks of the saved model or a refit, at the longest horizon."""

    full_evaluation: Evaluation  # at every horizon
    selected_fraction: float  # of the spells, highest-ranked first
    group_columns: Sequence[str]
    has_censored_exits: bool  # if so, all probabilities are hypothetical

    @cached_property
    def evaluation(self) -> Evaluation:
        return self.full_evaluation.at()

    @property
    def is_refit(self) -> bool:
        return self.evaluation.source in ("back-test", "cross-validation")

    @property
    def fit_name(self) -> str:
        return "the refit" if self.is_refit else "the saved model"

    @property
    def outcome_phrase(self) -> str:
        return ("would " if self.has_censored_exits else "") + self.evaluation.outcome

    @cached_property
    def overall_metrics(self) -> pd.Series:
        return self.evaluation.overall().iloc[0]

    @cached_property
    def exit_metrics(self) -> pd.DataFrame:
        return self.evaluation.by_exit()

    @cached_property
    def date_metrics(self) -> pd.DataFrame:
        return self.evaluation.by_date()

    @cached_property
    def baseline_metrics(self) -> pd.DataFrame:
        """`Evaluation.baselines`, with `long_term` or `exited` renamed to `precision`."""
        table = self.evaluation.baselines(sorted({*DEFAULT_SHARES, self.selected_fraction}))
        columns = table.columns.str.replace("long_term|exited", "precision", regex=True)
        return table.set_axis(columns, axis=1)

    @cached_property
    def rule_metrics(self) -> pd.DataFrame:
        """The rows of `baseline_metrics` at `selected_fraction`, indexed by rule."""
        table = self.baseline_metrics
        return table[table["share"] == self.selected_fraction].set_index("rule")

    @cached_property
    def group_metrics(self) -> list[GroupMetrics]:
        """The metrics by group. As in `evaluate`, the tests are corrected for all horizons."""
        evaluation, metrics = self.full_evaluation, []
        for column in self.group_columns:
            table = evaluation.groups(column, self.selected_fraction)
            table = table[table["time"] == evaluation.horizons.max()]
            groups = build_groups(evaluation.frame, column, person=evaluation.spells.person)
            group_count = len(groups.levels) + groups.suppressed_count
            metrics.append(GroupMetrics(column, table, group_count, groups.suppressed_count))
        return metrics

    @cached_property
    def checks(self) -> list[Check]:
        """Every check that has an observed value."""
        return list(self._run_checks())

    @property
    def failure_messages(self) -> list[str]:
        return [message for check in self.checks for message in check.failure_messages]

    @property
    def is_miscalibrated(self) -> bool:
        return _exceeds_tolerance(self.overall_metrics, _TOLERANCE)

    def describe_calibration(self) -> str:
        """Return the observed and the predicted proportion over all spells."""
        row_count, observed, predicted = self.overall_metrics[["rows", "observed", "predicted"]]
        return (
            f"Of the {row_count:,.0f} spells judged, {format_percent(observed)} "
            f"{self.outcome_phrase}. {self.fit_name.capitalize()} predicted "
            f"{format_percent(predicted)}."
        )

    def describe_results(self) -> Iterator[str]:
        """Yield sentences on calibration, on selection and on differences between groups."""
        yield self.describe_calibration()
        rules = self.rule_metrics
        selected, precision, recall = rules.loc["model", ["selected", "precision", "reached"]]
        comparisons = join_phrases(
            f"{format_percent(rule_precision)} when {_BASELINE_DESCRIPTIONS[str(rule)]}"
            for rule, rule_precision in rules["precision"].drop("model").items()
        )
        yield (
            f"Among the {format_percent(selected)} that it ranks highest, "
            f"{format_percent(precision)} {self.outcome_phrase}, against {comparisons}. Its choice "
            f"reaches {format_percent(recall)} of all such people."
        )
        for groups in self.group_metrics:
            yield " ".join([*_describe_untested_groups(groups), *_describe_tested_groups(groups)])

    def _run_checks(self) -> Iterator[Check]:
        table, message = pd.DataFrame([self.overall_metrics]), "The overall level is off"
        yield from self._check_calibration(table, "the overall level", message)
        yield from self._check_risk_groups()
        yield from self._check_gain_over_baselines()
        if len(self.evaluation.dates) > 1:
            description = "the level after {} of the back-test's dates"
            message = "The level is off in the back-test of {date}"
            yield from self._check_calibration(
                self.date_metrics, description, message, _GROUP_TOLERANCE
            )
        if self.evaluation.exits:
            table = self.exit_metrics[self.exit_metrics["exit"] != self.evaluation.exit]
            message = "The share that leaves by “{exit}” is off"
            yield from self._check_calibration(table, "the share that leaves each way", message)
        yield from self._check_groups()

    def _check_calibration(
        self, table: pd.DataFrame, description: str, message: str, tolerance: float = _TOLERANCE
    ) -> Iterator[Check]:
        """Yield one check of the rows that have an observed value, if there are any.

        `description` is formatted with their count, and `message` with each row that fails.
        """
        rows = [row for _, row in table.dropna(subset="observed").iterrows()]
        failed_rows = [row for row in rows if _exceeds_tolerance(row, tolerance)]
        messages = [f"{message.format_map(row)}: {self._format_gap(row)}." for row in failed_rows]
        if rows:
            yield Check(description.format(len(rows)), messages)

    def _check_risk_groups(self) -> Iterator[Check]:
        table, messages = self.evaluation.calibration(), []
        tested_count = table["observed"].count()
        if len(table) < 2 or not tested_count:
            return
        *lower_rows, top_row = (row for _, row in table.iterrows())
        if _exceeds_tolerance(top_row, _GROUP_TOLERANCE):
            messages.append(f"The top risk group is badly calibrated: {self._format_gap(top_row)}.")
        failed_rows = [row for row in lower_rows if _exceeds_tolerance(row, _GROUP_TOLERANCE)]
        if failed_rows:
            worst_row = max(failed_rows, key=lambda row: abs(row["predicted"] - row["observed"]))
            messages.append(
                f"The level is off in {len(failed_rows)} of the {len(lower_rows)} lower risk "
                f"groups. At worst, {self._format_gap(worst_row)}."
            )
        yield Check(f"the level in {tested_count} groups of similar risk", messages)

    def _check_gain_over_baselines(self) -> Iterator[Check]:
        rules = self.rule_metrics.drop("model").dropna(subset="model_gain_lower")
        for rule, row in rules.iterrows():
            description, messages = _BASELINE_DESCRIPTIONS[str(rule)], []
            if row["model_gain_lower"] < _ROUNDING_ERROR:
                is_worse = row["model_gain_upper"] < -_ROUNDING_ERROR
                comparison = "worse than" if is_worse else "not clearly better than"
                messages.append(f"Choosing by {self.fit_name} is {comparison} {description}.")
            yield Check(f"the gain over {description}", messages)

    def _check_groups(self) -> Iterator[Check]:
        for groups in self.group_metrics:
            table, messages = groups.tested_rows, []
            if table.empty:
                continue
            gaps = table["calibration_gap"].abs()
            gaps = gaps[table["gap"].str.contains("calibration_gap") & (gaps > _GROUP_TOLERANCE)]
            if len(gaps):
                worst_row = table.loc[gaps.idxmax()]
                messages.append(
                    f"The error differs from the rest in {len(gaps):,} of the groups of "
                    f"“{groups.column}”. It is largest for {worst_row['group']}: "
                    f"{self._format_gap(worst_row)}."
                )
            scope = "the" if len(table) == groups.group_count else f"{len(table):,} of the"
            scope += f" {groups.group_count:,} groups of “{groups.column}”"
            yield Check(f"differences in error among {scope}", messages)

    def _format_gap(self, row: pd.Series) -> str:
        predicted, observed = map(format_percent, row[["predicted", "observed"]])
        return f"{self.fit_name} predicted {predicted}, and the data give {observed}"


def format_verdict(fits: Sequence[Findings], converged: bool, caveat: str) -> str:
    """Return one sentence on all `fits`. `caveat` says why the saved model's test is optimistic."""
    if not converged:
        return "Do not rely on this model: the search for its best fit did not finish."
    names = ["a refit of the model" if fit.is_refit else "the saved model" for fit in fits]
    if not caveat and all(fit.checks and not fit.failure_messages for fit in fits):
        return f"No check found a fault in {join_phrases(names, 'or in')}."
    clauses = []
    for name, fit in zip(names, fits, strict=True):
        failure_count = sum(bool(check.failure_messages) for check in fit.checks)
        result = f"fails {failure_count}" if failure_count else f"passes {len(fit.checks)}"
        clause = f"{name} {result} of {len(fit.checks)} checks"
        if fit.is_miscalibrated:
            gap = fit.overall_metrics["predicted"] - fit.overall_metrics["observed"]
            clause += f" and is {abs(100 * gap):.0f} points off overall"
        if caveat and not (fit.is_refit or failure_count):
            clause += f", but {caveat}"
        clauses.append(clause)
    return f"On these data, {'; '.join(clauses)}."


def _exceeds_tolerance(row: pd.Series, tolerance: float) -> bool:
    """Return whether predicted − observed exceeds both `tolerance` and the widened interval."""
    gap = row["predicted"] - row["observed"]
    half_width = row["upper" if gap > 0 else "lower"] - row["observed"]
    return bool(abs(gap) > max(tolerance, _MULTIPLICITY_FACTOR * abs(half_width)))


def _describe_untested_groups(groups: GroupMetrics) -> Iterator[str]:
    if groups.group_count == 1:
        yield f"Everyone has the same “{groups.column}”, so there are no groups to compare."
        return
    censored_count = groups.group_count - groups.suppressed_count - len(groups.tested_rows)
    counts = {
        f"too small to test (under {MIN_GROUP_SIZE} people)": groups.suppressed_count,
        "not followed for long enough to test": censored_count,
    }
    clauses = [
        f"{count:,} {'is' if count == 1 else 'are'} {reason}"
        for reason, count in counts.items()
        if count
    ]
    if clauses:
        yield f"Of the {groups.group_count:,} groups of “{groups.column}”, {join_phrases(clauses)}."


def _describe_tested_groups(groups: GroupMetrics) -> Iterator[str]:
    table = groups.tested_rows
    if table.empty:
        return
    scope = f"the {len(table):,} groups of “{groups.column}”"
    if len(table) < groups.group_count:
        scope = f"the other {len(table):,}"
    significant_count = (table["gap"] != "").sum()
    if not significant_count:
        half_width = (table["calibration_gap_upper"] - table["calibration_gap"]).median()
        yield (
            f"No difference was found among {scope}, though a typical group's share is known "
            f"only to within {100 * half_width:.2g} points."
        )
        return
    if significant_count == len(table) > 1:
        yield f"{scope[0].upper()}{scope[1:]} differ by more than chance would explain."
    else:
        verb = "differs" if significant_count == 1 else "differ"
        yield f"Among {scope}, {significant_count:,} {verb} by more than chance would explain."
    metrics = [metric for metric in _METRIC_DESCRIPTIONS if table["gap"].str.contains(metric).any()]
    for metric in metrics[:2] if len(table) > 1 else ():
        rows = table.loc[table[metric].idxmin()], table.loc[table[metric].idxmax()]
        minimum, maximum = (f"{format_percent(row[metric])} ({row['group']})" for row in rows)
        yield f"{_METRIC_DESCRIPTIONS[metric].capitalize()} runs from {minimum} to {maximum}."
