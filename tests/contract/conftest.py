"""Registers whose rows depend on earlier rows, and their models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates

RULES = Dates("start", "end", "2024-12-31", "exit", id="person", exits=["job", "training"])


def simulate_rows(person_count, seed, has_episodes=False, extract_date="2024-12-31"):
    """Return spells from 2020 on. Half of the people return, and then stay longer.

    If `has_episodes`, a spell changes plan after 40 days on average, in a row of its own.
    """
    rng, rows = np.random.default_rng(seed), []
    last_day = (pd.Timestamp(extract_date) - pd.Timestamp("2020-01-01")).days
    for person in range(person_count):
        day, past_count = rng.integers(last_day), 0
        region = rng.choice(["north", "south"])
        wage = np.nan if rng.random() < 0.05 else rng.integers(20, 40)
        while day <= last_day:
            mean_days = 60 * (1 + past_count) * (1.5 if region == "north" else 1)
            end_day = day + 1 + int(rng.exponential(mean_days))
            change_day, plan = day + 1 + int(rng.exponential(40)), "basic"
            if has_episodes and change_day < end_day:
                rows.append((person, day, change_day, "change", plan, region, wage))
                day, plan = change_day, "intensive"
            rows.append((person, day, end_day, rng.choice(["job", "training"]), plan, region, wage))
            day, past_count = end_day + 2 + int(rng.exponential(250)), past_count + 1
            if rng.random() < 0.5:
                break
    table = pd.DataFrame(rows, columns=["person", "start", "end", "exit", "plan", "region", "wage"])
    table = table[table["start"] <= last_day].reset_index(drop=True)
    is_running = table["end"] > last_day
    for name in ("start", "end"):
        table[name] = pd.to_datetime(table[name], unit="D", origin="2020-01-01")
    table.loc[is_running, ["end", "exit"]] = None
    return table if has_episodes else table.drop(columns="plan")


@pytest.fixture(scope="session")
def simulate_spells():
    return simulate_rows


@pytest.fixture(scope="session")
def tables():
    """Return the training table of each model in `models`."""
    spells = simulate_rows(2_000, seed=0)
    episodes = simulate_rows(1_500, seed=1, has_episodes=True)
    return {"plain": spells, "history": spells, "episodes": episodes}


@pytest.fixture(scope="session")
def models(tables):
    rules = {
        "plain": RULES,
        "history": replace(RULES, derive=["history"]),
        "episodes": replace(RULES, continue_codes=["change"]),
    }
    return {
        name: CensoredNaiveBayes([30, 90, 180], prior="dirichlet").fit(tables[name], rules[name])
        for name in rules
    }
