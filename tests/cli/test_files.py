"""A file's labels, placeholders and types, passed through `fit` and `predict`."""

import io
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, load


@pytest.fixture
def spells(run_command):
    rng = np.random.default_rng(0)
    weeks, ended, region = (rng.integers(0, upper_bound, 300) for upper_bound in (12, 2, 3))
    frame = pd.DataFrame({"weeks": weeks + region, "ended": ended, "region": region})
    frame.to_csv("plain.csv", index=False)
    return frame


def predict_scores(run_command, model, file):
    return pd.read_csv(io.StringIO(run_command(f"predict {model} {file} --times 5").out))


@pytest.mark.parametrize(
    "codes", ["", "--event-codes 1 --censor-codes 0", "--event-codes job --censor-codes open"]
)
def test_value_labels_and_codes_give_same_fit(run_command, spells, codes):
    labels = {"weeks": {0: "under a week"}, "ended": {0: "open", 1: "job"}}
    labels["region"] = {0: "a", 1: "b", 2: "c"}
    pyreadstat.write_sav(spells, "labelled.sav", variable_value_labels=labels)
    run_command("fit plain.csv --duration weeks --event ended --categorical region -o plain.nc")
    run_command(f"fit labelled.sav --duration weeks --event ended {codes} -o labelled.nc")
    expected = predict_scores(run_command, "plain.nc", "plain.csv")
    np.testing.assert_allclose(
        predict_scores(run_command, "labelled.nc", "labelled.sav"), expected, atol=1e-6
    )
    np.testing.assert_allclose(predict_scores(run_command, "plain.nc", "labelled.sav"), expected)


def test_model_stores_missing_placeholders(run_command, spells):
    wages = np.arange(300) % 40 / 2
    spells.assign(wage=[None, None, *wages[2:]]).to_csv("blank.csv", index=False)
    spells.assign(wage=[-9, "refused", *wages[2:]]).to_csv("coded.csv", index=False)
    run_command("fit blank.csv --duration weeks --event ended -o blank.nc")
    run_command("fit coded.csv --duration weeks --event ended --missing -9,refused -o coded.nc")
    expected = predict_scores(run_command, "blank.nc", "blank.csv")
    pd.testing.assert_frame_equal(predict_scores(run_command, "coded.nc", "coded.csv"), expected)


def test_included_date_feature_uses_date_order(run_command, spells):
    born = pd.to_datetime([f"{1960 + i % 40}-{1 + i % 12}-{1 + i % 7}" for i in range(300)])
    spells.assign(born=born).to_csv("born.csv", index=False, date_format="%d/%m/%Y")
    command = "fit born.csv --duration weeks --event ended --include born -o model.nc"
    assert "whether the day or the month comes first" in run_command(command, 1).err
    run_command(f"{command} --date-order dmy")
    for column in (born, born.strftime("%d %b %Y")):
        model = CensoredNaiveBayes(include=["born"])
        model.fit(spells.assign(born=column), Durations("weeks", "ended"))
        assert model.fitted.design == load("model.nc").fitted.design


def test_timedelta_text_is_converted_to_unit(run_command, spells):
    timedelta_table = spells.assign(weeks=[f"{7 * weeks} days" for weeks in spells["weeks"]])
    timedelta_table.to_csv("spans.csv", index=False)
    for name in ("plain", "spans"):
        run_command(f"fit {name}.csv --duration weeks --event ended --unit weeks -o {name}.nc")
    expected = load("plain.nc").predict_proba(spells)
    model = CensoredNaiveBayes().fit(timedelta_table, Durations("weeks", "ended", unit="weeks"))
    for other in (load("spans.nc"), model):
        np.testing.assert_allclose(other.predict_proba(spells), expected)


def test_parquet_uuid_is_carried_through_as_id(run_command, spells):
    uuids = [UUID(int=2**127 + index) for index in range(len(spells))]
    id_column = pa.array([uuid.bytes for uuid in uuids], pa.uuid())
    pq.write_table(pa.table(spells).append_column("person", id_column), "spells.parquet")
    run_command("fit spells.parquet --duration weeks --event ended --id person -o model.nc")
    scores = predict_scores(run_command, "model.nc", "spells.parquet")
    assert scores["person"].tolist() == [str(uuid) for uuid in uuids]
