import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, assessment


@pytest.fixture(scope="module")
def two_group_model():
    """Return a model whose S(2) is 1/4 in group a, 3/4 in group b, and 1/2 pooled."""
    X = pd.DataFrame({"group": list("aaaabbbb")})
    return CensoredNaiveBayes([2], prior="flat").fit(X, duration=[2, 2, 2, 4, 2, 4, 4, 4])


def test_score_and_evaluate_match_hand_computed_skill(two_group_model):
    # Censoring: 1 of 5 at time 1, then 1 of the 3 at risk after time 2, so G(2) = 4/5 · 2/3.
    # Three spells have a known status at 2, and each has weight 15/8:
    #   a ended (1/4)², a survived (3/4)², b survived (1/4)²: sum 11/16; null 3 · (1/2)² = 12/16.
    X = pd.DataFrame({"group": list("baaab")})
    outcome = {"duration": [1, 2, 2, 3, 3], "event": np.array([0, 1, 0, 0, 0], bool)}
    scores = assessment.evaluate(two_group_model, X, times=[2], **outcome).to_dict()
    assert scores["brier"]["2"] == pytest.approx(15 / 8 * 11 / 16 / 5, abs=1e-6)
    assert scores["skill"]["2"] == pytest.approx(1 / 12, abs=1e-6)
    assert two_group_model.score(X, **outcome) == pytest.approx(1 / 12, abs=1e-6)
