import numpy as np

from bayes_cnb import assessment


def test_plot_effects_draws_categorical_levels_as_rows_and_numeric_features_as_curves(
    register_model,
):
    forest, *curves = assessment.plot_effects(register_model, 180).axes
    labels = [label.get_text() for label in forest.get_yticklabels()]
    assert "disability: yes" in labels
    assert not any(label.startswith("age") for label in labels)
    [age_axes] = [axes for axes in curves if axes.get_xlabel() == "age"]
    ages, effects = age_axes.lines[-1].get_data()
    np.testing.assert_allclose(effects, register_model.effects(180).loc["age", "log_odds_ratio"])
    assert 18 <= min(ages) < 21 < 61 < max(ages) <= 64
