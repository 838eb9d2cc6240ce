"""Fixtures that build registers and store them in each supported kind of table."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import TableFile


@pytest.fixture(params=["memory", "file", "dask"])
def store_table(request, tmp_path, monkeypatch):
    """Return a function that stores a table in memory, in a file of 3 batches, or in Dask."""

    def store_table(table):
        if request.param == "memory":
            return table
        if request.param == "dask":
            return dd.from_pandas(table.reset_index(drop=True), npartitions=3)
        table.to_parquet(tmp_path / "table.parquet", index=False)
        batch_rows = len(table) // 3 + 1
        monkeypatch.setattr(TableFile, "__iter__", lambda file: file._read_batches(batch_rows))
        return TableFile(tmp_path / "table.parquet")

    return store_table


@pytest.fixture(scope="session")
def concatenate_tables():
    """Return a function that concatenates tables by row and preserves datetime dtypes."""

    def concatenate_tables(*tables):
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        return pd.DataFrame(columns)

    return concatenate_tables


@pytest.fixture(scope="session")
def split_into_episodes(concatenate_tables):
    """Return a function that splits each spell of 30 days or more in two, and shuffles the rows."""

    def split_into_episodes(register, gap_days=0):
        rng = np.random.default_rng(0)
        days = (register["end"].fillna(pd.Timestamp("2024-12-31")) - register["start"]).dt.days
        short_spells, long_spells = register[days < 30], register[days >= 30]
        split_offsets = pd.to_timedelta(rng.integers(2, days[days >= 30] + 1), "D")
        split_dates = long_spells["start"] + split_offsets
        first_ends = split_dates - np.timedelta64(gap_days, "D")
        first_episodes = long_spells.assign(end=first_ends, exit="change")
        second_episodes = long_spells.assign(start=split_dates)
        episodes = concatenate_tables(short_spells, first_episodes, second_episodes)
        return episodes.sample(frac=1, random_state=0)

    return split_into_episodes
