"""Counts by calendar month equal those of a hand-worked table."""

import numpy as np

from bayes_cnb.spells.monthly import MonthGrid, MonthSample, count_by_month
from bayes_cnb.spells.spells import NO_EXIT, CalendarSpells
from bayes_cnb.spells.time_units import to_day_numbers

GRID = MonthGrid.ending_on(int(to_day_numbers("2024-03-15")), 3)


def make_spells(*rows):
    *dates, exits, weights = zip(*rows, strict=True)
    days = (to_day_numbers(np.array(values, "M8[D]")) for values in dates)
    return CalendarSpells(*days, np.array(exits), np.array(weights, float))


def test_count_by_month_matches_hand_calculation():
    spells = make_spells(
        ("2024-01-31", "2024-01-31", "2024-01-31", 0, 1),  # ends on its first day
        ("2023-12-01", "2023-12-01", "2024-03-01", 1, 10),  # aged 1, 2 and 3 months
        ("2024-01-10", "2024-01-10", "2024-02-10", NO_EXIT, 100),  # continues in the next row
        ("2024-01-10", "2024-02-10", "2024-03-20", 0, 100),  # ends after the last day
        ("2022-01-01", "2022-01-01", "NaT", NO_EXIT, 1_000),
        ("2024-03-16", "2024-03-16", "NaT", NO_EXIT, 5),  # starts after the last day
    )
    counts = count_by_month(spells, GRID, 2, np.zeros(6, int), 1)
    assert counts.entries.tolist() == [[101, 0, 0]]
    assert counts.stock.tolist() == [[1_110, 1_110, 1_100]]
    expected_at_risk = [[101, 10, 0, 1_000], [0, 210, 0, 1_000], [0, 100, 10, 1_000]]
    assert counts.at_risk[0].tolist() == expected_at_risk
    assert np.argwhere(counts.exits[0]).tolist() == [[0, 0, 0], [2, 2, 1]]
    assert counts.exits.sum() == 11


def test_month_sample_takes_each_month_at_the_rate():
    origins = GRID.boundaries[0] - np.arange(20_000)
    spells = CalendarSpells(origins, origins, origins + 30_000, *np.ones((2, 20_000)))
    sample = MonthSample.draw(spells, np.empty((0, 20_000), np.uint16), GRID, 0.25)
    np.testing.assert_allclose(np.bincount(sample.months), 5_000, rtol=0.05)
