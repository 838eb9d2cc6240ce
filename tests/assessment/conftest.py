"""A register with 40 offices and three exits, whose long names share their beginnings."""

import numpy as np
import pytest

from bayes_cnb import CensoredNaiveBayes, Dates, simulate_register


@pytest.fixture(scope="session")
def office_names():
    return [
        *(f"Public Employment Service of the Northern Region, branch {i:02}" for i in range(26)),
        *(f"東京労働局管内公共職業安定所ハローワーク渋谷第{i}出張所" for i in range(12)),
        *(f"Arbeitsvermittlungsdienstleistungszentrumsaußenstelle{side}" for side in "AB"),
    ]


@pytest.fixture(scope="session")
def exit_names():
    prefix = "Left the register for employment"
    return [f"{prefix} with a subsidy", f"{prefix} without a subsidy", "転居のため登録を抹消"]


@pytest.fixture(scope="session")
def office_register(office_names, exit_names):
    """Return spells in which every office has 100 people, and durations depend on the office."""
    table = simulate_register(4_000, seed=2)[["person", "age", "sex", "start", "end", "exit"]]
    office_index = np.arange(len(table)) % len(office_names)
    duration = ((table["end"] - table["start"]) * 0.96**office_index).dt.ceil("D")
    exit_by_code = dict(zip(["job", "training", "moved"], exit_names, strict=True))
    return table.assign(
        office=np.array(office_names)[office_index],
        end=table["start"] + duration,
        exit=table["exit"].map(exit_by_code),
    )


@pytest.fixture(scope="session")
def office_model(office_register, exit_names):
    rules = Dates("start", "end", "2024-12-31", "exit", id="person", exits=exit_names)
    return CensoredNaiveBayes().fit(office_register, rules)
