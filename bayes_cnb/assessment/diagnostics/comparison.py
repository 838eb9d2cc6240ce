"""Compare the data with a fit's posterior predictive curves, alone or with all diagnostics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

# The package's lazy attributes import ArviZ and Matplotlib only if a diagnostic needs them.
from bayes_cnb import assessment
from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.threads import limit_blas_threads, track_progress
from bayes_cnb.assessment.diagnostics.event_counts import select_period_ends
from bayes_cnb.assessment.diagnostics.goodness_of_fit import ALPHA, RUNNING, GoodnessOfFit
from bayes_cnb.assessment.diagnostics.stratification import ALL_ROWS, USER_DEFINED, Stratification
from bayes_cnb.assessment.evaluation.groups import (
    MIN_GROUP_SIZE,
    Grouping,
    build_groups,
    factorize_persons,
)
from bayes_cnb.estimator.labeling import resolve_horizons
from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.estimator.training import OutcomeArguments
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.observed import Observed, read_observed
from bayes_cnb.io.frames import Table
from bayes_cnb.spells.rules import Rules

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDDataLOO

type LooResult = ELPDDataLOO  # evaluated lazily, so `inspect.signature` works without the import
type _GroupCurves = list[tuple[str, dict[str, pd.DataFrame]]]  # each group's table for each state

_WORST_CURVE_COUNT = 5
_MAX_REPORTED_GAPS, _MAX_REPORTED_EFFECTS = 3, 10


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare_curves`: the data against the curves of a fit.

    Attributes
    ----------
    misfit : bool
        Whether any gap is both significant and at least the tolerance.
    verdict : str
        The same as text, with the worst gaps.
    gaps : DataFrame
        Each group's worst gap, worst first. Of its spells still running at `since` (missing: from
        the start), the `observed` and `predicted` fractions were in `state` at `time`. `p_value`
        is adjusted for every group and window that was tested.
    table, curves : DataFrame
        Survival at the horizons and on a fine grid of times, in all rows and in the groups of `by`.
        `outside` names the curves that leave the pointwise band from `lower` to `upper`.
    exits, exit_curves : DataFrame
        The same for each exit's incidence against Aalen-Johansen; empty with one kind of event.
    worst : list of DataFrame
        The curves for the first rows of `gaps`.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 40, [1, 1, 2, 2, 3, 3, 4, 4] * 10
    >>> model = CensoredNaiveBayes([2]).fit(X, duration=weeks)
    >>> assessment.compare_curves(model, X, duration=weeks).misfit
    False
    """

    gaps: pd.DataFrame
    worst: list[pd.DataFrame]
    horizons: np.ndarray
    interval: float
    tolerance: float
    unit: str | None
    curves: pd.DataFrame
    exit_curves: pd.DataFrame
    by: str | None = None
    suppressed: int = 0  # the number of groups that are too small to report

    @property
    def table(self) -> pd.DataFrame:
        return self._select_horizons(self.curves)

    @property
    def exits(self) -> pd.DataFrame:
        return self._select_horizons(self.exit_curves)

    @property
    def misfit(self) -> bool:
        return bool(self.gaps["misfit"].any())

    @property
    def verdict(self) -> str:
        return " ".join(self.findings())

    def __repr__(self) -> str:
        return "\n".join([self.tables_text(), "", *self.findings()])

    def tables_text(self) -> str:
        """Return `table` and `exits`, formatted as text.

        Returns
        -------
        str

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 40, [1, 1, 2, 2, 3, 3, 4, 4] * 10
        >>> model = CensoredNaiveBayes([2]).fit(X, duration=weeks)
        >>> "outside" in assessment.compare_curves(model, X, duration=weeks).tables_text()
        True
        """
        formats = {"float_format": "{:.3f}".format, "formatters": {"time": "{:g}".format}}
        tables = [table for table in (self.table, self.exits) if len(table)]
        return "\n\n".join(table.to_string(index=False, **formats) for table in tables)

    def findings(self) -> list[str]:
        """Return the sentences of the verdict.

        Returns
        -------
        list of str

        Examples
        --------
        >>> from bayes_cnb import CensoredNaiveBayes, assessment
        >>> X, weeks = [["a"], ["b"]] * 40, [1, 1, 2, 2, 3, 3, 4, 4] * 10
        >>> model = CensoredNaiveBayes([2]).fit(X, duration=weeks)
        >>> assessment.compare_curves(model, X, duration=weeks).findings()[0][:9]
        'No misfit'
        """
        gaps, tolerance = self.gaps, f"{100 * self.tolerance:g} points"
        misfits, significant = gaps[gaps["misfit"]], gaps[gaps["p_value"] < ALPHA]
        if len(misfits):
            summary = (
                f"Misfit: in {len(misfits):,} of {len(gaps):,} groups, the model is off by "
                f"{tolerance} or more, beyond chance."
            )
        elif len(significant):
            summary = (
                "No misfit that matters: every gap that is beyond chance is too small to matter, "
                f"at under {tolerance}."
            )
        elif len(gaps):
            count = f"{len(gaps):,} groups" if len(gaps) > 1 else "1 group"
            summary = f"No misfit: in {count}, early or late in the spell, no gap is beyond chance."
        else:
            summary = "Too few spells are at risk to test the fit."
        reported = misfits.drop_duplicates("look") if len(misfits) else significant.head(1)
        sentences = [summary, *map(self._format_gap, reported.index[:_MAX_REPORTED_GAPS])]
        if self.suppressed:
            sentences.append(f"{self.suppressed:,} small groups are suppressed.")
        return sentences

    def _select_horizons(self, curves: pd.DataFrame) -> pd.DataFrame:
        return curves[curves["time"].isin(self.horizons)].reset_index(drop=True)

    def _format_gap(self, row: int) -> str:
        gap = self.gaps.loc[row]
        unit = f" {self.unit}" if self.unit else ""
        scope = "In all spells:"
        if gap["kind"] != ALL_ROWS:
            scope = f"Where {gap['look']} is {gap['group']}:"
        if not np.isnan(gap["since"]):
            scope += f" of those that last past {gap['since']:g}{unit},"
        outcome = "still run at" if gap["state"] == RUNNING else f"have left for {gap['state']} by"
        direction = "low" if gap["gap"] > 0 else "high"
        return (
            f"{scope} {gap['observed']:.1%} {outcome} {gap['time']:g}{unit}, and the model "
            f"says {gap['predicted']:.1%} ({abs(100 * gap['gap']):.1f} points too {direction})."
        )


def compare_curves(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | np.ndarray | None = None,
    *,
    by: Grouping | None = None,
    times: ArrayLike | None = None,
    interval: float = 0.95,
    tolerance: float = 0.02,
    seed: int = 0,
    smallest: int = MIN_GROUP_SIZE,
    **outcome: Unpack[OutcomeArguments],
) -> Comparison:
    """Test for misfit by predicted risk, by each feature, by feature pairs and late in the spell.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    X : DataFrame or TableFile
        The training rows or new ones.
    y : Dates, Durations or array-like, optional
        The outcome, as `fit` takes it. By default X is read as the training table was.
    by : str or array-like, optional
        More groups to test, and to show in the table. The column need not be a feature.
    times : array-like, optional
        The table's horizons; by default the quartiles of the event times.
    interval : float
        The fraction of the replicates' Kaplan-Meier curves inside the band.
    tolerance : float
        The smallest gap that counts as misfit, as a fraction of the spells.
    seed : int
        Seeds the replicates.
    smallest : int
        The minimum size of a group that is named and tested. Smaller groups are suppressed.
    **outcome
        `duration`, `event`, `exit`, `entry` and `sample_weight`, as in `fit`.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(500, seed=0)
    >>> rules = Dates("start", "end", "2024-12-31")
    >>> model = CensoredNaiveBayes(features=["age", "education"]).fit(register, rules)
    >>> assessment.compare_curves(model, register).misfit
    False
    """
    data = read_observed(model.fitted, X, y, **outcome)
    groupings = [] if by is None else [by]
    return _compare(model.fitted, data, groupings, times, tolerance, smallest, interval, seed)[0]


@limit_blas_threads()
def _compare(
    fitted: Fitted,
    data: Observed,
    groupings: Sequence[Grouping],
    times: ArrayLike | None,
    tolerance: float,
    min_group_size: int,
    interval: float = 0.95,
    seed: int = 0,
) -> list[Comparison]:
    """Return a comparison for each grouping, or one if there is none. All share their gaps."""
    if not 0 <= tolerance < 1:
        raise InputError(f"`tolerance` must be from 0 to 1; got {tolerance}. Write 2% as 0.02.")
    horizons = resolve_horizons(fitted, times)
    id_hashes = data.cells.spells.person
    person = None if id_hashes is None else factorize_persons(id_hashes, len(id_hashes))
    partitions = [build_groups(data.frame, by, min_group_size, person) for by in groupings]
    stratifications = []
    for name, levels, codes, _ in partitions:
        levels = ["(all)" if level == "all" else level for level in levels]  # "all" is all rows
        stratifications.append(Stratification(USER_DEFINED, name, levels, codes))
    period_ends = np.union1d(select_period_ends(fitted), horizons)
    goodness = GoodnessOfFit(fitted, data.cells, period_ends, stratifications, seed)

    gaps = goodness.find_gaps(tolerance, min_group_size)
    worst = [
        goodness.tabulate_curves(group, interval, since)[state]
        for group, since, state in gaps[["since", "state"]].head(_WORST_CURVE_COUNT).itertuples()
    ]
    gaps = gaps.reset_index(drop=True)
    build_comparison = partial(Comparison, gaps, worst, horizons, interval, tolerance, fitted.unit)
    overall_curves = [("all", goodness.tabulate_curves(0, interval))]
    comparisons = []
    # `index` counts from the end, where the user's stratifications are.
    for index, (name, _, _, suppressed_count) in enumerate(partitions, -len(partitions)):
        levels = stratifications[index].levels
        first_group = goodness.risk_sets.group_offsets[index - 1]
        row_counts = np.bincount(goodness.risk_sets.group_codes[index])[: len(levels)]
        curves = overall_curves + [
            (levels[code], goodness.tabulate_curves(first_group + code, interval))
            for code in track_progress(np.flatnonzero(row_counts), "groups")
        ]
        comparisons.append(build_comparison(*_concat_curves(curves), name, suppressed_count))
    return comparisons or [build_comparison(*_concat_curves(overall_curves))]


def _concat_curves(curves: _GroupCurves) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `Comparison.curves` and `Comparison.exit_curves`."""
    table = pd.concat(
        state_curves.assign(group=level, exit=state)
        for level, by_state in curves
        for state, state_curves in by_state.items()
    )
    is_survival = table["exit"] == RUNNING
    model_columns = ["mcccle", "map", "lower", "upper", "outside"]
    survival = table[is_survival].reset_index()[["group", "time", "kaplan_meier", *model_columns]]
    exit_columns = ["group", "exit", "time", "aalen_johansen", *model_columns]
    return survival, table[~is_survival].reset_index().reindex(columns=exit_columns)


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`. It prints as the command does.

    Attributes
    ----------
    misfit : bool
        The verdict, which all `comparisons` share.
    status : str
        Whether the optimizer and the chains converged.
    comparisons : list of Comparison
        One for each of `by`.
    sensitivity, ranking : DataFrame or None
        The results of `prior_sensitivity` and of `compare_fits`, if requested.
    loo : ELPDData or None
        The result of `loo`, if requested.
    plots : list of Path
        The files that were written.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> X, weeks = [["a"], ["b"]] * 40, [1, 1, 2, 2, 3, 3, 4, 4] * 10
    >>> model = CensoredNaiveBayes([2]).fit(X, duration=weeks)
    >>> len(assessment.diagnose(model, X, duration=weeks).comparisons)
    1
    """

    status: str
    comparisons: list[Comparison]
    sensitivity: pd.DataFrame | None
    loo: LooResult | None
    ranking: pd.DataFrame | None
    plots: list[Path]

    @property
    def misfit(self) -> bool:
        return self.comparisons[0].misfit

    def __repr__(self) -> str:
        format_table = partial(pd.DataFrame.to_string, index=False, float_format="{:z.3f}".format)
        sections = [f"Status: {self.status}"]
        for comparison in self.comparisons:
            grouping = f", by {comparison.by}" if comparison.by else ""
            title = f"Survival against the posterior predictive band{grouping}"
            sections.append(f"{title}\n{comparison.tables_text()}")
        sections.append("\n".join(self.comparisons[0].findings()))
        if self.sensitivity is not None:
            effects = self.sensitivity.nlargest(_MAX_REPORTED_EFFECTS, "shift").reset_index()
            title = "The effects that move most, in posterior SDs, with the prior's weight"
            sections.append(f"{title}\n{format_table(effects)}")
        if self.ranking is not None:
            ranking = self.ranking.reset_index(names="model")
            sections.append(f"PSIS-LOO, best first\n{format_table(ranking)}")
        if self.loo is not None:
            sections.append(str(self.loo))
        return "\n\n".join(sections)


def diagnose(
    model: CensoredNaiveBayes,
    X: Table,
    y: Rules | np.ndarray | None = None,
    *,
    times: ArrayLike | None = None,
    by: str | Sequence[str] | None = None,
    tolerance: float = 0.02,
    smallest: int = MIN_GROUP_SIZE,
    sensitivity: bool = False,
    loo: bool = False,
    compare: Mapping[str, CensoredNaiveBayes] | None = None,
    name: str = "model",
    plots: str | Path | None = None,
    **outcome: Unpack[OutcomeArguments],
) -> Diagnosis:
    """Check a fit against the data, and on request against its prior and other fits.

    Parameters
    ----------
    model, X, y, times, tolerance, smallest, **outcome
        As in `compare_curves`.
    by : str or list of str, optional
        Columns whose groups get a table each; `sex+region` crosses two.
    sensitivity, loo : bool
        Add prior sensitivity or PSIS-LOO, which need the training rows.
    compare : dict, optional
        Other fits by name, to rank with this one by PSIS-LOO.
    name : str
        This fit's name in that ranking.
    plots : str or Path, optional
        A directory for the figures, as PNG files.

    Returns
    -------
    Diagnosis

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, Dates, assessment, simulate_register
    >>> register = simulate_register(500, seed=0)
    >>> rules = Dates("start", "end", "2024-12-31")
    >>> model = CensoredNaiveBayes(features=["age", "education"]).fit(register, rules)
    >>> assessment.diagnose(model, register).misfit
    False
    """
    groupings = [by] if isinstance(by, str) else list(by or ())
    data = read_observed(model.fitted, X, y, **outcome)
    comparisons = _compare(model.fitted, data, groupings, times, tolerance, smallest)
    shifts = assessment.prior_sensitivity(model, X, y, **outcome) if sensitivity else None
    ranking, loo_result, paths = None, None, []
    if compare:
        ranking = assessment.compare_fits({name: model, **compare}, X, y, **outcome)
    elif loo:
        loo_result = assessment.loo(model, X, y, **outcome)
    if plots is not None:
        from bayes_cnb.assessment.plots import save_figure

        figures = {"comparison": assessment.plot_comparison(comparisons[0])}
        for number, comparison in enumerate(comparisons[1:], 2):
            figures[f"comparison-{number}"] = assessment.plot_comparison(comparison)
        figures["effects"] = assessment.plot_effects(model)
        if model.fitted.posterior.convergence is not None:
            figures |= {"trace": assessment.plot_trace(model), "rank": assessment.plot_rank(model)}
        if model.exits_:
            evaluation = assessment.evaluate(model, X, y, times=comparisons[0].horizons, **outcome)
            figures["exits"] = assessment.plot_exits(evaluation)
        Path(plots).mkdir(parents=True, exist_ok=True)
        paths = [Path(plots, f"{stem}.png") for stem in figures]
        for figure, path in zip(figures.values(), paths, strict=True):
            save_figure(figure, path)
    return Diagnosis(model.summary().verdict, comparisons, shifts, loo_result, ranking, paths)
