"""The frailty link and the pilot likelihood against closed forms and finite differences."""

import numpy as np
import pytest
from scipy.special import logit, softmax

from bayes_cnb.features.cells import merge_cells
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.priors.smooth.pilot import (
    FrailtyLink,
    PilotLikelihood,
    build_links,
    convert_to_class_logits,
)

POOLED_HAZARDS, SCORES = np.array([0.1, 0.3, 0.2, 0.5]), np.array([-1.0, 0.0, 0.5, 2.0])
LINK = FrailtyLink(POOLED_HAZARDS, np.array([9.0, 20, 10, 15]), np.ones((4, 1)))


def compute_survival(frailty_variance):
    hazards = LINK.compute_hazards(np.array([0, np.log(frailty_variance)]), SCORES).values
    return np.exp(-hazards.cumsum(axis=1))


def test_small_frailty_variance_gives_proportional_hazards():
    expected = np.exp(-np.outer(np.exp(SCORES), POOLED_HAZARDS.cumsum()))
    np.testing.assert_allclose(compute_survival(1e-9), expected, atol=1e-3)


def test_unit_frailty_variance_gives_proportional_odds():
    log_odds_ratios = logit(compute_survival(1)) - logit(np.exp(-POOLED_HAZARDS.cumsum()))
    slope = log_odds_ratios[-1, 0] / SCORES[-1]
    np.testing.assert_allclose(log_odds_ratios, np.outer(slope * SCORES, np.ones(4)), atol=1e-12)


def test_class_logits_of_two_exits_add_to_actuarial_probabilities():
    # Each exit is survived with probability 0.8 and 0.5, and a tie is split equally.
    first, second = (-np.log([[survival]]) for survival in (0.8, 0.5))
    logits = convert_to_class_logits(first, 0, 2) + convert_to_class_logits(second, 1, 2)
    np.testing.assert_allclose(softmax(logits[0]), [0.2 * 0.75, 0.5 * 0.9, 0.8 * 0.5])


def test_pilot_gradient_matches_finite_differences(exits_model, register):
    fitted, rng = exits_model.fitted, np.random.default_rng(0)
    likelihood = fitted.build_likelihood(merge_cells(read_observed(fitted, register).cells))
    pilot = PilotLikelihood(likelihood, build_links(fitted.baseline))
    logits, direction = rng.normal(0, 0.2, (2, fitted.design.row_count, 6 * 3))
    forward, backward = (pilot.evaluate(logits + step * direction)[0] for step in (1e-6, -1e-6))
    _, gradient = pilot.evaluate(logits)
    assert np.vdot(gradient, direction) == pytest.approx((forward - backward) / 2e-6, rel=1e-5)
