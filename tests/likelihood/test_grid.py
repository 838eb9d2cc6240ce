import numpy as np
import pytest

from bayes_cnb import InputError
from bayes_cnb.likelihood.grid import compute_quantile_edges, validate_edges
from bayes_cnb.spells.product_limit import fit_kaplan_meier
from bayes_cnb.spells.spells import Spells


def test_quantile_edges_equal_event_times_if_few():
    spells = Spells(np.array([1.0, 2, 2, 5]), np.ones(4, bool), np.ones(4))
    assert compute_quantile_edges(fit_kaplan_meier(spells), 16).tolist() == [1, 2]


@pytest.mark.parametrize("edges", [[], [3, 1], [1, 1], [-1], [np.nan], "many", np.arange(5_000)])
def test_validate_edges_raises_if_invalid(edges):
    with pytest.raises(InputError, match="edges"):
        validate_edges(edges)
