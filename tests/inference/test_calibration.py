"""A short run of the simulation-based calibration in benchmarks/."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore:the chains did not mix")
def test_ranks_of_true_parameters_are_uniform():
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "calibration.py"))
    assert benchmark["compute_uniformity_p_values"](trial_count=60, bin_count=4).min() > 0.003
