import json
from dataclasses import asdict

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from bayes_cnb import Dates, InputError, TableFile
from bayes_cnb.spells.rules import OutcomeColumns, OutcomeDefaults, resolve_outcome

TABLE = pd.DataFrame({"t": [1, 2, 3, 4], "reason": ["training", None, "job", " Job"]})


def resolve_columns(table, **columns):
    return resolve_outcome(table, columns=OutcomeColumns(duration="t", **columns))


def get_first_batch(source):
    return next(source.map_batches(lambda batch: batch, "reading"))


@pytest.mark.parametrize("exit", ["reason", TABLE["reason"], ["training", np.nan, "job", "job"]])
def test_missing_exit_label_means_censored(exit):
    reader = resolve_columns(TABLE, exit=exit)
    source = reader.open_source(TABLE)
    spells = get_first_batch(source).spells
    assert reader.exits == ("job", "training")
    assert spells.event.tolist() == [True, False, True, True]
    assert spells[::-1].exit.tolist() == [0, 0, 0, 1]
    assert get_first_batch(source) is get_first_batch(source)


def test_exit_names_are_collected_from_all_batches(tmp_path):
    TABLE.to_csv(tmp_path / "spells.csv", index=False)
    for table in (dd.from_pandas(TABLE, 4), TableFile(tmp_path / "spells.csv")):
        source = resolve_columns(table, exit="reason").open_source(table)
        for _ in range(2):
            exits = source.map_batches(lambda batch: batch.spells.exit, "reading")
            assert np.concatenate(list(exits)).tolist() == [1, 0, 0, 0]


def test_default_exits_keep_their_order_if_one_is_absent():
    reader = resolve_outcome(
        TABLE,
        columns=OutcomeColumns(duration="t", exit=TABLE["reason"]),
        defaults=OutcomeDefaults(exits=["training", "ill", "job"]),
    )
    assert reader.read_frame(TABLE).spells.exit.tolist() == [0, 0, 2, 2]


def test_codes_are_grouped_into_exits_and_counted():
    table = pd.DataFrame(
        {
            "start": "2024-01-01",
            "end": ["2024-01-05", "2024-01-06", "2024-01-07", "2024-03-01", None],
            "code": ["full", "part", "course", "course", None],
        }
    )
    exits = {"job": ["full", "part"], "training": "course"}
    rules = Dates("start", "end", "2024-01-31", "code", exits=exits)
    _, spells, account = resolve_outcome(table, rules).read_frame(table)
    assert spells.exit.tolist() == [0, 0, 1, 0, 0]
    assert +account == {
        ("ended", "code is job"): 2,
        ("ended", "code is training"): 1,
        ("censored", "still running at the extract date"): 2,
    }
    assert Dates(**json.loads(json.dumps(asdict(rules)))) == rules


def test_status_coded_0_1_2_raises_with_remedy():
    with pytest.raises(InputError, match="`exits`"):
        resolve_columns(TABLE, event=[0, 1, 2, 1]).read_frame(TABLE)
    with pytest.raises(InputError, match="If 0 means censored"):
        resolve_columns(TABLE, exit=[0, 1, 2, 1])
