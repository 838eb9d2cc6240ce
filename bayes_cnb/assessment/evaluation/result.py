"""The result of an evaluation: predictions, outcomes, and the tables computed from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb._runtime.threads import map_in_threads
from bayes_cnb.assessment.evaluation.groups import MIN_GROUP_SIZE, Grouping, Sample, build_groups
from bayes_cnb.assessment.evaluation.metrics import Predictions, Ranking, compute_concordance
from bayes_cnb.forecast.individual import validate_fractions
from bayes_cnb.io.columns import format_number
from bayes_cnb.spells.spells import Spells
from bayes_cnb.spells.time_units import format_rounded_duration

DEFAULT_SHARES = (0.1, 0.2, 0.3)
_GROUP_ALPHA = 0.05  # the family-wise error rate of the tests in one table of groups


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`, `cross_validate` or `back_test`, with 95% confidence intervals.

    A spell is *long-term* at a horizon if it lasts past it. Each table has rows for every horizon.

    Attributes
    ----------
    source : {"training", "held-out", "cross-validation", "back-test"}
        How the evaluated rows relate to the training rows.
    horizons : ndarray
        The times at which the predictions are evaluated.
    ahead : bool
        Whether the horizons count from each spell's entry.
    exits : tuple of str
        The competing exits.
    dates : tuple of str
        The cut dates of a back-test.
    exit : str or None
        The exit whose incidence is evaluated; None for survival.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment, simulate
    >>> data = simulate(500, seed=0)
    >>> y = {"duration": data.duration, "event": data.event}
    >>> result = assessment.cross_validate(CensoredNaiveBayes(), data.X, **y, times=[1, 2])
    >>> result.scores.columns.tolist()
    ['metric', 'time', 'value', 'lower', 'upper']
    """

    source: str
    unit: str | None
    horizons: np.ndarray
    ahead: bool
    exits: tuple[str, ...]
    frame: pd.DataFrame
    spells: Spells  # with persons numbered from 0, or none under frequency weights
    predictions: Predictions
    dates: tuple[str, ...] = ()
    exit: str | None = None

    @property
    def origin(self) -> str:
        """A description of `source`, for a report."""
        if self.dates:
            date = self.dates[0] if len(self.dates) == 1 else f"each of {', '.join(self.dates)}"
            criterion = "were running that day" if self.ahead else "began afterwards"
            return (
                f"a back-test: the model was fitted to what was known on {date}, and evaluated on "
                f"the spells that {criterion}"
            )
        if self.source == "cross-validation":
            return "cross-validation: each spell was scored by a fit made without it"
        if self.source == "training":
            return "the training rows, so they are optimistic"
        return "rows other than the training set"

    @property
    def horizon(self) -> str:
        """The longest horizon, formatted with its unit."""
        return format_rounded_duration(self.horizons.max(), self.unit)

    @property
    def outcome(self) -> str:
        """The evaluated outcome at the longest horizon, as a verb phrase in the plural."""
        if self.exit is not None:
            return f"leave by “{self.exit}” within {self.horizon}"
        return f"last {'another' if self.ahead else 'past'} {self.horizon}"

    def for_exit(self, exit: str | None) -> Self:
        """Return the evaluation of the incidence of `exit`, or of survival if it is None.

        Parameters
        ----------
        exit : str or None
            One of `exits`.

        Returns
        -------
        Evaluation

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, y = [["a"], ["b"]] * 50, {"duration": [1, 2] * 50, "exit": ["job", "moved"] * 50}
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, **y)
        >>> result.for_exit("job").overall()["observed"].tolist()
        [0.5]
        """
        if exit is not None and exit not in self.exits:
            choices = f"Choose from {format_list(self.exits, 12)}"
            remedy = choices if self.exits else "Fit it with competing exits"
            raise InputError(f"the model has no exit {exit!r}. {remedy}.")
        return self if exit == self.exit else replace(self, exit=exit)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """Brier score, skill, AUC and calibration gap by horizon; concordance; log-likelihood.

        A row for each `metric` and `time` has its `value`, `lower` and `upper`.
        """
        by_horizon = map_in_threads(lambda ranking: ranking.scores, self.rankings, len(self.spells))
        statistics = [
            (metric, time, scores[metric])
            for metric in by_horizon[0]
            for time, scores in zip(self.horizons, by_horizon, strict=True)
        ]
        if self.exit is None:
            predictions = self.predictions
            concordance = compute_concordance(self.spells, predictions.risk, predictions.fit_index)
            sample = Sample(self.spells.weight, self.spells.person)
            log_likelihood = sample.estimate_mean(predictions.log_likelihood)
            statistics.append(("concordance", np.nan, concordance))
            statistics.append(("log_likelihood", np.nan, log_likelihood.with_limits(-np.inf, 0)))
        rows = [(metric, time, score.value, *score.interval) for metric, time, score in statistics]
        return pd.DataFrame(rows, columns=["metric", "time", "value", "lower", "upper"])

    def overall(self) -> pd.DataFrame:
        """Return the predicted and the observed proportion over all spells, with the scores.

        Returns
        -------
        DataFrame
            A row for each horizon.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
        >>> result.overall()["time"].tolist()
        [1.0, 2.0]
        """
        return self._tabulate_by_horizon(Ranking.tabulate_overall)

    def by_exit(self) -> pd.DataFrame:
        """Return `overall` for each exit: the predicted against the Aalen-Johansen incidence.

        Returns
        -------
        DataFrame
            A row for each exit and horizon.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, y = [["a"], ["b"]] * 50, {"duration": [1, 2] * 50, "exit": ["job", "moved"] * 50}
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, **y)
        >>> result.by_exit()["exit"].tolist()
        ['job', 'moved']
        """
        if not self.exits:
            raise InputError("the model has one kind of event. Fit it with competing exits.")
        tables = {exit: self.for_exit(exit).overall() for exit in self.exits}
        return _concat_tables(tables, "exit")

    def by_date(self) -> pd.DataFrame:
        """Return `overall` for each cut date of a back-test.

        Returns
        -------
        DataFrame
            A row for each date and horizon.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
        >>> spells = simulate_register(900, seed=0).drop(columns=["person", "exit"])
        >>> rules = Dates("start", "end", "2024-12-31")
        >>> result = assessment.back_test(CensoredNaiveBayes(), spells, "2023-12-31", rules)
        >>> result.at().by_date()["date"].tolist()
        ['2023-12-31']
        """
        if not self.dates:
            raise InputError("only a back-test has dates. Use back_test.")
        tables = {}
        for date_index, date in enumerate(self.dates):
            rows = self.predictions.fit_index == date_index
            spells, predictions = self.spells[rows], self.predictions.select_rows(rows)
            tables[date] = replace(self, spells=spells, predictions=predictions).overall()
        return _concat_tables(tables, "date")

    def calibration(self, bins: int = 10) -> pd.DataFrame:
        """Return the predicted and the observed proportion in quantile groups of risk.

        Parameters
        ----------
        bins : int
            The maximum number of groups. Each has at least 30 rows.

        Returns
        -------
        DataFrame
            A row for each horizon and group.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
        >>> len(result.calibration(bins=2))
        4
        """
        return self._tabulate_by_horizon(lambda ranking: ranking.tabulate_calibration(bins))

    def capacity(self, shares: Sequence[float] = DEFAULT_SHARES) -> pd.DataFrame:
        """Return the precision (`long_term`) and recall (`reached`) of selecting each top share.

        Parameters
        ----------
        shares : sequence of float
            The fractions of spells to select, highest risk first.

        Returns
        -------
        DataFrame
            A row for each horizon and share.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
        >>> bool((result.capacity([0.2])["reached"] > 0.2).all())
        True
        """
        fractions = validate_fractions(shares, "shares").tolist()
        return self._tabulate_by_horizon(lambda ranking: ranking.tabulate_capacity(fractions))

    def baselines(self, shares: Sequence[float] = DEFAULT_SHARES) -> pd.DataFrame:
        """Return `capacity` for each `rule`: the model, longest wait first, and random selection.

        Parameters
        ----------
        shares : sequence of float
            As in `capacity`.

        Returns
        -------
        DataFrame
            `model_gain` is the model's precision minus the rule's.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
        >>> "model_gain" in result.baselines([0.2])
        True
        """
        fractions = validate_fractions(shares, "shares").tolist()
        return self._tabulate_by_horizon(lambda ranking: ranking.tabulate_baselines(fractions))

    def groups(
        self, by: Grouping, share: float = 0.2, smallest: int = MIN_GROUP_SIZE
    ) -> pd.DataFrame:
        """Return each group's calibration, and its selection and error rates at the top `share`.

        Parameters
        ----------
        by : str, sequence of str or array-like
            A column, several to cross, or a value for each row.
        share : float
            The fraction of all spells to select.
        smallest : int
            Groups of fewer persons are suppressed: one empty row replaces them and their names.

        Returns
        -------
        DataFrame
            `gap` names the statistics in which a group differs significantly from the others.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks, times=[1])
        >>> result.groups("x0")["group"].tolist()
        ['a', 'b']
        """
        validate_fractions(share, "share")
        groups = build_groups(self.frame, by, smallest, self.spells.person)
        note = f"({groups.suppressed_count:,} suppressed: under {smallest} rows)"

        def tabulate_groups(ranking: Ranking) -> pd.DataFrame:
            table = ranking.tabulate_groups(groups, share, _GROUP_ALPHA / len(self.horizons))
            names = [*table["group"], note] if groups.suppressed_count else [*table["group"]]
            return table.reindex(range(len(names))).assign(group=names)

        return self._tabulate_by_horizon(tabulate_groups).astype({"rows": "Int64"})

    def tables(self, shares: Sequence[float] = DEFAULT_SHARES) -> dict[str, pd.DataFrame]:
        """Return every applicable table except `groups`, keyed by name.

        Parameters
        ----------
        shares : sequence of float
            As in `capacity`.

        Returns
        -------
        dict of DataFrame

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
        >>> list(result.tables())
        ['calibration', 'capacity', 'baselines']
        """
        tables = {"dates": self.by_date()} if len(self.dates) > 1 else {}
        if self.exits:
            tables["exits"] = self.by_exit()
        tables["calibration"] = self.calibration()
        return tables | {"capacity": self.capacity(shares), "baselines": self.baselines(shares)}

    def at(self, time: float | None = None) -> Self:
        """Return the evaluation restricted to one horizon.

        Parameters
        ----------
        time : float, optional
            One of `horizons`; by default the longest.

        Returns
        -------
        Evaluation

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
        >>> result.at(1).horizons
        array([1.])
        """
        if time is not None and time not in self.horizons:
            raise InputError(
                f"`time` must be one of {self.horizons.tolist()}; got {time}. Add it to `times`."
            )
        if len(self.horizons) == 1:
            return self
        time = self.horizons.max() if time is None else time
        index = self.horizons.tolist().index(time)
        predictions = self.predictions.select_horizon(index)
        return replace(self, horizons=self.horizons[[index]], predictions=predictions)

    def to_dict(self) -> dict[str, Any]:
        """Return the scores and their intervals as a JSON-serializable dictionary.

        Returns
        -------
        dict
            As `{"brier": {"6": ...}, ..., "intervals": {"brier": {"6": [...]}, ...}}`.

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 50, [1, 2, 1, 3] * 25
        >>> result = assessment.cross_validate(CensoredNaiveBayes(), X, duration=weeks)
        >>> list(result.to_dict()["brier"])
        ['1', '2']
        """
        values: dict[str, Any] = {}
        intervals: dict[str, Any] = {}
        for metric, time, value, *limits in self.scores.itertuples(index=False):
            if np.isnan(time):
                values[metric], intervals[metric] = value, limits
            else:
                values.setdefault(metric, {})[format_number(time)] = value
                intervals.setdefault(metric, {})[format_number(time)] = limits
        metadata = {"source": self.source, "ahead": self.ahead, "exit": self.exit}
        counts = {"rows": len(self.spells), "events": int(self.spells.event.sum())}
        return {**metadata, **counts, **values, "intervals": intervals}

    def __repr__(self) -> str:
        title = f"{len(self.spells):,} spells. The figures come from {self.origin}."
        if self.exit is not None:
            title += f" They are for the exit {self.exit!r}."
        scores = self.scores.to_string(index=False, na_rep="", float_format="{:.4g}".format)
        return f"{title}\n{scores}"

    @cached_property
    def rankings(self) -> list[Ranking]:
        """The ranking at each horizon."""
        exit_index = None if self.exit is None else self.exits.index(self.exit)

        def build_ranking(index: int) -> Ranking:
            predictions = self.predictions.select_horizon(index)
            return Ranking(self.spells, predictions, self.horizons[index], self.ahead, exit_index)

        return map_in_threads(build_ranking, range(len(self.horizons)), len(self.spells))

    def _tabulate_by_horizon(self, tabulate: Callable[[Ranking], pd.DataFrame]) -> pd.DataFrame:
        tables = map_in_threads(tabulate, self.rankings, len(self.spells))
        return _concat_tables(dict(zip(self.horizons, tables, strict=True)), "time")


def _concat_tables[K](tables: dict[K, pd.DataFrame], key_column: str) -> pd.DataFrame:
    """Concatenate `tables`, with their keys in a first column named `key_column`."""
    return pd.concat(tables, names=[key_column]).reset_index(level=0).reset_index(drop=True)
