import numpy as np
import pytest

from bayes_cnb import CensoredNaiveBayes, InputError


@pytest.fixture
def four_class_model(make_featureless_frame):
    """Return a model with class probabilities 0.5, 0.3, 0.1 and 0.1, at the durations 1 to 4."""
    return CensoredNaiveBayes([1, 2, 3], prior="flat").fit(
        make_featureless_frame(10), duration=np.repeat([1, 2, 3, 4], [5, 3, 1, 1])
    )


def test_predictions_given_elapsed_match_hand_calculation(four_class_model, make_featureless_frame):
    np.testing.assert_allclose(
        four_class_model.predict_proba(make_featureless_frame(1), elapsed=1), [[0, 0.6, 0.2, 0.2]]
    )
    np.testing.assert_allclose(
        four_class_model.predict_survival(make_featureless_frame(1), [0.5, 1, 2, 3], elapsed=1),
        [[1, 1, 0.4, 0.2]],
    )


def test_predict_remaining_matches_hand_calculation(four_class_model, make_featureless_frame):
    # The mean is 0.5 + 0.6 + 0.3 + 0.4. After 1, it is 0.6 · 1 + 0.2 · 2 + 0.2 · 3.
    np.testing.assert_allclose(
        four_class_model.predict_remaining(make_featureless_frame(1)), [[1, 1.8]]
    )
    np.testing.assert_allclose(
        four_class_model.predict_remaining(make_featureless_frame(2), elapsed=[1, 1.5]),
        [[1, 1.6], [0.5, 1.1]],
    )
    np.testing.assert_allclose(
        four_class_model.predict_remaining(make_featureless_frame(1), limit=2), [[1, 1.5]]
    )
    np.testing.assert_allclose(four_class_model.predict(make_featureless_frame(1)), [-1.8])


def test_predict_remaining_matches_survival_curve(model, X):
    curves = model.predict_survival(X, np.arange(3, 29), elapsed=3).to_numpy()
    remaining = model.predict_remaining(X, elapsed=3)
    np.testing.assert_allclose(remaining["restricted_mean"], curves[:, :-1].sum(axis=1))
    np.testing.assert_array_equal(
        remaining["median"], np.where(curves[:, -1] <= 0.5, (curves <= 0.5).argmax(axis=1), np.nan)
    )


def test_predict_survival_raises_if_horizon_exceeds_follow_up(model, X):
    with pytest.raises(
        InputError, match="horizon 29 is past the longest follow-up in training, 28"
    ):
        model.predict_survival(X, [6, 29])


def test_forecast_extrapolates_if_elapsed_exceeds_follow_up(model, X):
    extrapolated = model.forecast(X[:50], [4], elapsed=40, ahead=True, interval=0.9)
    interpolated = model.forecast(X[:50], [4], elapsed=10, ahead=True, interval=0.9)
    estimate, lower, upper = (f"survival_ahead_4{suffix}" for suffix in ("", "_lower", "_upper"))
    assert extrapolated[estimate].std() > 0.01
    assert (
        (extrapolated[lower] < extrapolated[estimate])
        & (extrapolated[estimate] < extrapolated[upper])
    ).all()
    assert (extrapolated[upper] - extrapolated[lower]).mean() > (
        interpolated[upper] - interpolated[lower]
    ).mean()
    assert extrapolated["note"].str.contains("carried forward").all()


def test_interval_and_exceedance_match_draws(sampled_model, X):
    draws = sampled_model.survival_draws(X[:20], [6], elapsed=2).to_numpy().reshape(-1, 20)
    np.testing.assert_allclose(
        sampled_model.predict_interval(X[:20], [6], 0.8, elapsed=2).T,
        np.quantile(draws, [0.1, 0.9], axis=0),
    )
    np.testing.assert_allclose(
        sampled_model.predict_above(X[:20], 6, 0.8, elapsed=2), (draws >= 0.8).mean(axis=0)
    )
