import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def simulate_spells():
    """A generator of exponential spells in whole weeks, with a hazard ratio per binary feature.

    `interaction` multiplies the hazard where x0 and x1 are both 1. `mean_follow_up` is the mean
    censoring time at each level of x0.
    """

    def simulate(
        row_count, seed, hazard_ratios=(2.0, 0.7), interaction=1.0, mean_follow_up=(60, 60)
    ):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.integers(0, 2, (row_count, len(hazard_ratios)))).add_prefix("x")
        rate = np.prod(np.power(hazard_ratios, table.to_numpy() - 0.5), axis=1) / 20
        rate *= np.where(table["x0"] & table["x1"], interaction, 1)
        weeks = np.ceil(rng.exponential(1 / rate))
        follow_up = np.minimum(np.ceil(rng.exponential(np.take(mean_follow_up, table["x0"]))), 80)
        return table.assign(weeks=np.minimum(weeks, follow_up), ended=weeks <= follow_up)

    return simulate
