"""The hyperparameters of the smooth prior. The model page of the manual gives the same table.

All SDs are on the scale of a log hazard ratio.
"""

# A time shape of order j has (1 + j) ** -ORDER_DECAY times the SD of order 0. Of a random walk,
# that would be the power 1; of independent effects in each interval, the power 0.
ORDER_DECAY = 0.7

# The median SD of a standardised term: a hazard ratio of 1.2 for one standard deviation.
EFFECT_SD = 0.2
# A departure from a straight line, from the pilot's link or from a constant effect has half the
# variance of a main effect.
DEPARTURE_SCALE = 0.7
# With more columns than this, the variance of their sum stays constant.
MAX_UNSCALED_COLUMNS = 10
# The SD of a log SD: over all terms of a model, and at each lower level of the hierarchy (log 2).
GLOBAL_LOG_SD = 2.0
LOCAL_LOG_SD = 0.7

# The baseline log hazard has a diffuse prior along the first orders, to which its trend was fitted.
INTERCEPT_SD = 3.0
DIFFUSE_ORDER_COUNT = 6
# The frailty variance is log-normal, with its median halfway from proportional hazards to
# proportional odds, and 95% of its mass between 0.07 and 3.5.
FRAILTY_MEDIAN = 0.5
FRAILTY_LOG_SD = 1.0

# The prior expectation of the number of interactions, shared equally among the candidates.
EXPECTED_INTERACTION_COUNT = 0.25
# The weakly informative SD under which `effects` reports a feature of few levels.
RELEASED_SD = 0.5

# The numbers of time shapes in the pilot's baseline hazard and in the discrepancy's estimate.
PILOT_ORDER_COUNT = 5
DISCREPANCY_ORDER_COUNT = 6
