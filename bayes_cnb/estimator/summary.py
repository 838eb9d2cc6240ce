"""The summary of a fit, as text for a terminal and as HTML for a notebook."""

import html
import textwrap
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from bayes_cnb._runtime.errors import format_list
from bayes_cnb.estimator.labeling import tabulate_effects
from bayes_cnb.forecast.fitted import Fitted, format_censoring_note
from bayes_cnb.spells.spells import CENSORED, ENDED, count_rows, tabulate_account
from bayes_cnb.spells.time_units import format_day

_MAX_EFFECTS = 8
_LINE_WIDTH = 100
_HEADING_WIDTH = 11

_format_names = partial(format_list, max_count=50, quote=False)


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `CensoredNaiveBayes.summary`. It prints as text, and as HTML in a notebook.

    Attributes
    ----------
    verdict : str
        Whether the optimiser converged, and which posterior gives the intervals.
    facts : dict of str
        Descriptions of the rows, features, edges and follow-up, by heading.
    tables : dict of DataFrame
        The row counts by outcome and the strongest effects, by title.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes
    >>> model = CensoredNaiveBayes([2], prior="flat").fit([[0]] * 4, duration=[1, 2, 3, 4])
    >>> model.summary().facts["Rows"]
    '4, with 4 events and 0 censored'
    """

    fitted: Fitted

    @property
    def verdict(self) -> str:
        estimate = self.fitted.estimate
        status = "converged"
        if not estimate.converged:
            status = f"NOT converged, {estimate.newton_decrement:.2g} short"
        convergence = self.fitted.posterior.convergence
        return f"{status}; {convergence or 'intervals from the Laplace approximation'}"

    @property
    def facts(self) -> dict[str, str]:
        fitted, design, grid = self.fitted, self.fitted.design, self.fitted.grid
        names = design.names
        estimate = f"{fitted.prior.title}, log CCCL {fitted.estimate.log_likelihood:,.2f}"
        if fitted.posterior.name == "trace":
            estimate = "the mean of a PyMC trace"
        event_count = count_rows(fitted.account, ENDED)
        censored_count = count_rows(fitted.account, CENSORED)
        row_count, total_weight = event_count + censored_count, fitted.level_weights[0]
        weights_by_kind = {
            "frequency": f"counts, which add up to {total_weight:,.0f} spells",
            "sampling": "sampling weights: each row is one spell, and their scale does not matter",
        }
        effective_size = f"{fitted.weight_scale * total_weight:,.0f} independent spells"
        exclusions = (f"{name} ({reason})" for name, reason in fitted.excluded_columns.items())
        edges = (f"{edge:.4g}" if edge < 1e4 else f"{edge:.0f}" for edge in grid.edges)
        start = f"{grid.truncation_time:,.6g} to " if fitted.baseline.min_elapsed else ""
        days = [*map(format_day, fitted.calendar.bulk_days)] if fitted.calendar else []
        facts = {
            "Estimate": estimate,
            "Status": self.verdict,
            "Rows": f"{row_count:,}, with {event_count:,} events and {censored_count:,} censored",
            "Weights": weights_by_kind.get(fitted.weight_kind or "", ""),
            "Features": f"{len(names)}: {_format_names(names)}" if names else "none",
            "Crossed": _format_names(interaction.name for interaction in design.interactions),
            "Curved": _format_names(risk_score.name for risk_score in design.risk_scores),
            "Exits": _format_names(grid.exits),
            "Not used": "; ".join(exclusions),
            "Edges": _format_names(edges, max_count=40),
            "Follow-up": start + fitted.format_duration(grid.follow_up),
            "Worth": effective_size if fitted.weight_scale != 1 else "",
            "Closures": f"bulk closures on {_format_names(days, max_count=20)}" if days else "",
            "Meaning": format_censoring_note(fitted),
        }
        return {heading: text for heading, text in facts.items() if text}

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        fitted, tables = self.fitted, {}
        account = tabulate_account(fitted.account)
        if len(account) > 2:  # otherwise the "Rows" fact has the same counts
            tables["Account of the rows"] = account.assign(rows=account["rows"].map("{:,}".format))
        if fitted.design.features:
            horizon = fitted.format_duration(fitted.baseline.median_event_time)
            title = f"Strongest effects: odds of lasting past {horizon} against the average person"
            tables[title] = _tabulate_strongest_effects(fitted)
        return tables

    def __repr__(self) -> str:
        wrapper = textwrap.TextWrapper(_LINE_WIDTH, subsequent_indent=" " * _HEADING_WIDTH)
        paragraphs = []
        for heading, text in self.facts.items():
            wrapper.initial_indent = heading.ljust(_HEADING_WIDTH)
            paragraphs.append(wrapper.fill(text))
        for title, table in self.tables.items():
            paragraphs.append(f"\n{title}\n{table.to_string(index=False)}")
        return "\n".join(paragraphs)

    def _repr_html_(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            elements = [pd.Series(self.facts).to_frame().to_html(header=False)]
            for title, table in self.tables.items():
                elements.append(f"<p><b>{html.escape(title)}</b></p>{table.to_html(index=False)}")
        return "".join(elements)


def _tabulate_strongest_effects(fitted: Fitted) -> pd.DataFrame:
    """Return, for the strongest features, the level whose interval is furthest from no effect."""
    effects = tabulate_effects(fitted, None, 0.9).reset_index()
    effects["strength"] = np.maximum(effects["lower"], -effects["upper"])
    effects = effects.sort_values("strength", ascending=False, kind="stable")
    effects = effects.drop_duplicates("feature")[:_MAX_EFFECTS]
    # An interaction's level includes its columns' effects, so it follows the columns.
    is_column = effects["feature"].isin(fitted.design.names)
    effects = pd.concat([effects[is_column], effects[~is_column]])
    log_ratios = effects[["log_odds_ratio", "lower", "upper"]].clip(-50, 50)
    ratios = log_ratios.apply(np.exp).map("{:.3g}".format)
    table = effects[["feature", "level"]].assign(share=effects["share"].map("{:.1%}".format))
    table["odds ratio"] = ratios["log_odds_ratio"]
    table["90% interval"] = ratios["lower"] + " to " + ratios["upper"]
    return table
