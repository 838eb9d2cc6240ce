import numpy as np

from bayes_cnb import assessment


def test_plot_calibration_limits_fit_the_points(model, X, outcome):
    result = assessment.evaluate(model, X, times=[1], **outcome)
    [axes] = assessment.plot_calibration(result).axes
    assert np.ptp(result.calibration()["predicted"]) > 0.6 * np.ptp(axes.get_xlim())


def test_plot_capacity_shows_baseline_rules(register_model, register):
    result = assessment.back_test(register_model, register, "2023-12-31", times=[90], ahead=True)
    [axes] = assessment.plot_capacity(result).axes
    assert [line.get_label() for line in axes.lines] == [
        "The model",
        "Longest wait first",
        "Chance",
    ]
