import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, Durations, InputError, InputWarning, TableFile, read_table


@pytest.mark.filterwarnings("ignore:.*is read as missing")
def test_codes_with_missing_tokens_give_same_model_from_every_reader(tmp_path):
    codes = ["1", "2", "none", "unknown", ""]
    rows = "".join(f"{i % 7 + i % 5},{codes[i % 5]}\n" for i in range(200))
    (path := tmp_path / "file.csv").write_text("weeks,code\n" + rows)
    tables = TableFile(path, text=["code"]), TableFile(path), read_table(path)
    model, people = CensoredNaiveBayes(categorical=["code"]), pd.DataFrame({"code": codes})
    expected, *actual = (
        model.fit(table, Durations("weeks")).predict_proba(people) for table in tables
    )
    assert len(np.unique(expected, axis=0)) == 5
    np.testing.assert_allclose(actual, [expected, expected])


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ('a,b\n"1,234",1\n', ",", 1.234),
        ('a,b\n"1,234",1\n', ".", 1234),
        ("a;b\n1.234;1\n", ",", 1234),
    ],
)
def test_ambiguous_number_requires_decimal(read_text, text, decimal, expected):
    with pytest.raises(InputError, match=r"column 'a' .*decimals or thousands.* row 2.*`decimal`"):
        read_text(text)
    assert read_text(text, decimal=decimal)["a"].tolist() == [expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a;b\n1.234;0,5\n", 1234), ('a,b\n"1,234",0.5\n', 1234), ("a,b\n1.234,1\n", 1.234)],
)
def test_other_columns_determine_decimal_mark(read_text, text, expected):
    assert read_text(text)["a"].tolist() == [expected]


def test_missing_token_among_numbers_warns_and_other_word_raises(read_text):
    rows = "a,b\n" + "".join(f"{i},x\n" for i in range(100))
    with pytest.warns(InputWarning, match="'n/a', 'unknown' is read as missing"):
        assert read_text(rows + "n/a,x\nunknown,x\n")["a"].isna().sum() == 2
    with pytest.raises(InputError, match="column 'a' must hold numbers: found 'lots' in row 102"):
        read_text(rows + "lots,x\n")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "dta", "sav", "sas7bdat"])
def test_file_with_wrong_suffix_raises(tmp_path, suffix):
    (path := tmp_path / f"file.{suffix}").write_text("id,town,wage\n007,Lund,1234.5\n")
    with pytest.raises(InputError, match="cannot be read as"):
        read_table(path)


def test_placeholders_are_masked_in_numbers_text_and_dates(read_text):
    text = "end;age;wage;job;weeks\n01.01.1900;99;-9,0;XX;99\n13.02.2024;30;refused;cook;5\n"
    missing = ["1900-01-01", -9, "xx", "Refused", "age=99"]
    for declared_types in ({}, {"dates": ["end"], "amounts": ["wage"], "text": ["job"]}):
        is_missing = read_text(text, missing=missing, **declared_types).isna().astype(int)
        assert is_missing.to_numpy().tolist() == [[1, 1, 1, 1, 0], [0, 0, 1, 0, 0]]


def test_amounts_accept_currencies_dates_and_timedeltas(read_text):
    text = "wage,born,wait,code\n1200 kr,03/04/1980,8 days,CAD001\n900 kr,,1 days 12:00:00,CAD002\n"
    table = read_text(text, amounts=["born", "wait"], date_order="dmy")
    assert table["wage"].tolist() == [1200, 900]
    assert table["born"].iloc[0] == pd.Timestamp("1980-04-03")
    assert (table["wait"] / np.timedelta64(1, "h")).tolist() == [192, 36]
    assert table["code"].tolist() == ["CAD001", "CAD002"]


def test_column_stays_numeric_in_batch_of_missing_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("bayes_cnb.io.spreadsheets._BLOCK_BYTES", 1_000)
    (path := tmp_path / "file.csv").write_text("a,b\n" + 500 * "1.5,x\n" + 500 * "n/a,x\n")
    with pytest.warns(InputWarning, match="'n/a' is read as missing"):
        assert {str(batch["a"].dtype) for batch in TableFile(path)._read_batches(1)} == {"float64"}


def test_long_integers_stay_text(read_text):
    ids = ["123456789012345678", "123456789012345679"]
    assert read_text("id,a\n" + "".join(f"{id},1\n" for id in ids))["id"].tolist() == ids
