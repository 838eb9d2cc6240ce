import sys
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from bayes_cnb import InputError, TableFile, read_table
from bayes_cnb.io.columns import encode_labels, look_up_label, to_numbers

DAYS_SINCE_1960 = (date(2024, 4, 1) - date(1960, 1, 1)).days
SPSS_SECONDS = (date(2024, 4, 1) - date(1582, 10, 14)).days * 86_400


@pytest.fixture
def write_file(tmp_path):
    def write_file(suffix, columns, **metadata):
        write = getattr(pyreadstat, f"write_{suffix.replace('xpt', 'xport')}")
        write(pd.DataFrame(columns), path := tmp_path / f"file.{suffix}", **metadata)
        return path

    return write_file


@pytest.mark.parametrize(
    ("suffix", "display_format", "count"),
    [
        *(
            ("dta", display_format, DAYS_SINCE_1960)
            for display_format in ["%td", "%tdCCYY-NN-DD", "%-tdD_m_Y", "%dM_d,_CY"]
        ),
        *[("dta", "%tm", 771), ("dta", "%tmCCYY!mNN", 771), ("dta", "%tq", 257)],
        ("dta", "%tcDDmonCCYY_HH:MM", DAYS_SINCE_1960 * 86_400_000),
        *(
            ("xpt", display_format, DAYS_SINCE_1960)
            for display_format in ["WORDDATE18.", "MONYY7.", "NLDATE.", "YYMMDDN8."]
        ),
        *(
            ("xpt", display_format, DAYS_SINCE_1960 * 86_400)
            for display_format in ["DTDATE9.", "DATETIME20.", "E8601DT."]
        ),
        *(("sav", display_format, SPSS_SECONDS) for display_format in ["MOYR8", "QYR8", "EDATE10"]),
    ],
)
def test_display_format_converts_numbers_to_dates(write_file, suffix, display_format, count):
    path = write_file(
        suffix, {"day": [count, np.nan], "age": 30}, variable_format={"day": display_format}
    )
    assert read_table(path)["day"].tolist() == [pd.Timestamp("2024-04-01"), pd.NaT]


def test_stata_weeks_and_half_years_are_dates(write_file):
    counts, display_formats = {"week": [64 * 52 + 2], "half": [129]}, {"week": "%tw", "half": "%th"}
    row = read_table(write_file("dta", counts, variable_format=display_formats)).iloc[0]
    assert row.tolist() == [pd.Timestamp("2024-01-15"), pd.Timestamp("2024-07-01")]


def test_time_format_gives_timedelta_and_user_format_gives_number(write_file):
    path = write_file(
        "xpt", {"a": [90.0], "b": [7.0]}, variable_format={"a": "TIME8.", "b": "YEARGRP."}
    )
    assert read_table(path).iloc[0].tolist() == [timedelta(seconds=90), 7]


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_apply_only_to_coded_columns(write_file, suffix):
    columns = {"sex": [1, 2, 1], "age": [30, 99, 41], "children": [0, 0, 2], "id": ["07", "", "09"]}
    labels = {"sex": {1: "female", 2: "male"}, "age": {99: "refused"}, "children": {0: "none"}}
    path = write_file(suffix, columns, variable_value_labels=labels)
    table = read_table(path).fillna({"id": ""})
    assert table.to_dict("list") == columns | {"sex": ["female", "male", "female"]}
    assert to_numbers(table["sex"]).tolist() == [1, 2, 1]
    assert read_table(path, amounts=["sex"])["sex"].tolist() == [1, 2, 1]
    assert read_table(path, text=["children"])["children"].tolist() == ["none", "none", "2"]
    for missing in (["Refused", 2], [99, "sex=male"]):
        is_missing = read_table(path, missing=missing)[["sex", "age"]].isna()
        assert is_missing.sum().tolist() == is_missing.iloc[1].tolist() == [1, 1]


def test_look_up_label_matches_code_or_label(write_file):
    labels = {"exit": {1: "Job", 2: "other", 3: "other"}}
    column = read_table(write_file("dta", {"exit": [1, 2, 3]}, variable_value_labels=labels))[
        "exit"
    ]
    outcome_by_code = {"job": "event", "2": "event", "3": "censored"}
    outcomes = [look_up_label(outcome_by_code, text, None) for text in encode_labels(column)[1]]
    assert outcomes == ["event", "event", "censored"]


def test_ordinal_variable_is_ordered_categorical(write_file):
    metadata = {"variable_value_labels": {"a": {1: "low", 2: "mid", 3: "high"}}}
    path = write_file("sav", {"a": [3, 1]}, variable_measure={"a": "ordinal"}, **metadata)
    assert read_table(path)["a"].dtype == pd.CategoricalDtype(["low", "mid", "high"], ordered=True)


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt"])
def test_batches_cover_every_row_once(write_file, suffix):
    frames = list(
        TableFile(write_file(suffix, {"a": np.arange(7.0)}), encoding="latin-1")._read_batches(3)
    )
    assert [len(frame) for frame in frames] == [3, 3, 1]
    assert pd.concat(frames)["a"].to_dict() == {i + 1: i for i in range(7)}


def test_sas_format_with_width_is_found_in_catalogue(write_file, monkeypatch):
    path = write_file("xpt", {"course": [1.0, 2.0]}, variable_format={"course": "WORKSHOP8."})
    path.with_suffix(".sas7bcat").write_text("corrupt")
    with pytest.raises(InputError, match=r"the catalogue .*file\.sas7bcat cannot be read"):
        read_table(path)
    metadata = pyreadstat.metadata_container()  # no open library writes a catalogue
    metadata.value_labels = {"WORKSHOP": {1.0: "R", 2.0: "SAS"}}
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: (None, metadata))
    assert read_table(path)["course"].tolist() == ["R", "SAS"]


def test_missing_pyreadstat_error_names_stats_extra(write_file, monkeypatch):
    path = write_file("dta", {"wage": [1.5]})
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match=r"bayes-cnb\[stats\]"):
        read_table(path)
