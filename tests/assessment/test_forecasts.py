import numpy as np
import pandas as pd

from bayes_cnb import assessment

RISKS = [0.9, 0.7, 0.7, 0.7, 0.4, 0.3, 0.2, 0.1, np.nan]


def test_risk_bands_by_share_put_ties_in_higher_band():
    bands = assessment.risk_bands(RISKS, shares=[0.25, 0.75])
    assert bands.tolist() == [1, 1, 1, 1, 2, 2, 3, 3, pd.NA]


def test_risk_bands_by_threshold_include_the_threshold():
    bands = assessment.risk_bands(RISKS, thresholds=[0.4, 0.8])
    assert bands.tolist() == [1, 2, 2, 2, 2, 3, 3, 3, pd.NA]
