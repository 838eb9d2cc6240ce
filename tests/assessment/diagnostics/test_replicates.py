import numpy as np
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations
from bayes_cnb.forecast.batches import read_scoring_batch
from bayes_cnb.forecast.observed import read_observed
from bayes_cnb.forecast.replicates import draw_events, draw_replicates
from bayes_cnb.likelihood.prediction import predict_class_probabilities


def test_replicates_match_censoring_in_each_group(simulate_spells):
    table = simulate_spells(6_000, 0, mean_follow_up=(6, 200))
    fitted = CensoredNaiveBayes().fit(table, Durations("weeks", "ended")).fitted
    cells, rng = read_observed(fitted, table).cells, np.random.default_rng(0)
    probabilities = predict_class_probabilities(fitted.tables, cells.codes)
    [(_, spells)] = draw_replicates(fitted.build_likelihood(cells), [probabilities], rng)
    for _, group in table.groupby("x0"):
        assert spells.event[group.index].mean() == pytest.approx(group["ended"].mean(), abs=0.03)
        assert spells.duration[group.index].mean() == pytest.approx(group["weeks"].mean(), rel=0.08)


@pytest.mark.parametrize("elapsed", [0, 7, 25])
def test_drawn_events_match_predicted_incidence_across_last_edge(simulate_spells, elapsed):
    table, times = simulate_spells(3_000, 0), [elapsed + 2, elapsed + 9, 60]
    labels = np.where(np.arange(len(table)) % 3, "job", "course")
    model = CensoredNaiveBayes([4, 10, 20]).fit(
        table[["x0"]], duration=table["weeks"], exit=np.where(table["ended"], labels, None)
    )
    fitted, row_count = model.fitted, 40_000
    codes = read_scoring_batch(fitted, table[:1]).codes
    probabilities = predict_class_probabilities(fitted.tables, codes).repeat(row_count, 0)
    event_times, exit = draw_events(
        probabilities,
        fitted.baseline.weights,
        np.full(row_count, elapsed),
        np.random.default_rng(0),
    )
    predicted = model.predict_incidence(table[:1], times, elapsed=elapsed)
    assert event_times.min() > elapsed
    for exit_index, name in enumerate(model.exits_):
        actual = [np.mean((event_times <= time) & (exit == exit_index)) for time in times]
        np.testing.assert_allclose(actual, predicted[name].iloc[0], atol=0.01)  # 4 standard errors
