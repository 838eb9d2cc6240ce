"""Public entry points to the attributions, risk bands and scoring table of the lower layers."""

import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb.estimator.model import CensoredNaiveBayes
from bayes_cnb.export.scoring_table import build_scoring_table
from bayes_cnb.forecast.individual import risk_bands, select_attribution_columns
from bayes_cnb.io.frames import Table
from bayes_cnb.spells.rules import Column

__all__ = ["explain", "risk_bands", "scoring_table"]


def explain(
    model: CensoredNaiveBayes,
    X: Table,
    time: float | None = None,
    *,
    elapsed: Column = None,
    target: str | None = None,
) -> pd.DataFrame:
    """Return the numeric columns of `model.explain`, without ids or notes.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    X, time, elapsed, target
        As in `CensoredNaiveBayes.explain`, where X is `table`.

    Returns
    -------
    DataFrame
        `survival`, or for an exit `incidence`, is the `reference` plus each `reason_<feature>`.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 10, duration=[1, 2, 3, 4] * 5)
    >>> assessment.explain(model, [["a"]], 2).columns.tolist()
    ['survival', 'reference', 'reason_x0']
    """
    attributions = model.explain(X, time, elapsed=elapsed, target=target)
    return select_attribution_columns(attributions, model.fitted, target)


def scoring_table(model: CensoredNaiveBayes, times: ArrayLike | None = None) -> pd.DataFrame:
    """Return the class logits, and the weights that map class probabilities to predictions.

    Add the `prior` row and each feature's matching row. The softmax of the sum is p(class | x),
    and its dot product with a `horizon` row is the survival past that time. A table that needs
    more steps than these has the column `rule` instead of `kind`: docs/export.md gives them.

    Parameters
    ----------
    model : CensoredNaiveBayes
        A fitted model.
    times : array-like, optional
        The horizons; by default the edges.

    Returns
    -------
    DataFrame
        Columns that identify each row, and a column for each class.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, assessment
    >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 10, duration=[1, 2, 3, 4] * 5)
    >>> assessment.scoring_table(model)["kind"].tolist()
    ['prior', 'label', 'label', 'horizon']
    """
    return build_scoring_table(model.fitted, times)
