"""The Dirichlet concentration, given by table and by entry."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from bayes_cnb import CensoredNaiveBayes, InputError, load

X, WEEKS = pd.DataFrame({"kind": [*"aaaabbaabbbb"]}), [1] * 6 + [2] * 6


def fit_model(concentration):
    settings = {"prior": "dirichlet", "objective": "joint", "concentration": concentration}
    return CensoredNaiveBayes([1], **settings).fit(X, duration=WEEKS)


@pytest.mark.parametrize(
    "values",
    [
        [[5, 1], [1, 3]],
        {"b": [1, 3], "a": [5, 1]},
        pd.DataFrame({"b": [1, 3], "a": [5, 1]}),
    ],
)
def test_concentration_adds_pseudo_counts_by_entry(values, tmp_path):
    # The counts are [[4, 2], [2, 4]] and [6, 6]; the mode adds the concentration minus 1.
    model = fit_model({"kind": values, "class_prior": [9, 1]})
    model.save(tmp_path / "model.nc")
    for estimator in (model, clone(load(tmp_path / "model.nc")).fit(X, duration=WEEKS)):
        np.testing.assert_allclose(estimator.tables_["kind"], [[0.8, 0.2], [0.25, 0.75]], atol=1e-6)
        np.testing.assert_allclose(estimator.class_prior_, [0.7, 0.3], atol=1e-6)


def test_scalar_applies_to_named_table_only():
    model = fit_model({"kind": 3})
    np.testing.assert_allclose(model.tables_["kind"]["a"], [0.6, 0.4], atol=1e-6)
    np.testing.assert_allclose(model.class_prior_, fit_model(None).class_prior_)


@pytest.mark.parametrize(
    ("concentration", "message"),
    [
        ({"sort": 2}, "can name 'kind', 'class_prior': found 'sort'"),
        ({"kind": {"c": 2}}, "can name 'a', 'b': found 'c'"),
        ({"kind": [1, 2, 3]}, r"shape \(2, 2\), classes by levels"),
        ({"kind": 0.5}, "from 1 up"),
        ([1, 2], "or a dict"),
    ],
)
def test_fit_raises_if_concentration_is_invalid(concentration, message):
    with pytest.raises(InputError, match=message):
        fit_model(concentration)
