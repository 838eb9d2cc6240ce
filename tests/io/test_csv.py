import pytest

from bayes_cnb import InputError, read_table

CLEAN_CSV = "id,town,wage,country\n007,Malmö,1234.5,NA\n008,Umeå,,SE\n009,Lund,-2.25,NA\n"
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", " , "),
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV.replace("town", "Town"),
        CLEAN_CSV.replace("\n008", "\n\n  \n,,,\n008") + "\n,,,\n",
        CLEAN_CSV.replace("1234.5", '"1,234.5"').replace("-2.25", "(2.25)"),
        CLEAN_CSV.replace("1234.5", "1.2345E3").replace("-", "−").rstrip(),
        "Register extract, 2024\n\n" + CLEAN_CSV,
        "Register extract,,,\nBy,the office,,\n,,,\n" + CLEAN_CSV,
        '"id", "town", "wage", "country"\n"007", "Malmö", "1,234.5", "NA"\n'
        '"008", "Umeå", "", "SE"\n"009", "Lund", -2.25, "NA"\n',
        SEMICOLON_CSV,
        "sep=;\n" + SEMICOLON_CSV.replace("1234", "1.234"),
        SEMICOLON_CSV.replace("1234", "1\xa0234"),
    ],
)
def test_csv_dialects_and_title_rows_give_same_table(read_text, assert_equals_clean_table, text):
    assert_equals_clean_table(read_text(text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_encodings_are_detected(read_text, assert_equals_clean_table, encoding):
    assert_equals_clean_table(read_text(CLEAN_CSV, encoding))


@pytest.mark.parametrize("text", ["北京", "é", "Ã©", "€", "대구"])
@pytest.mark.parametrize("row_count", [1, 300_000])
def test_single_non_ascii_value_is_read_as_utf8(read_text, text, row_count):
    assert read_text("a,b\n" + row_count * "x,1\n" + f"{text},2\n")["a"].iloc[-1] == text


@pytest.mark.parametrize("name", ["latin-1", "latin1", "ISO-8859-1", "l1", "utf-16-le"])
def test_encoding_accepts_codec_aliases(read_text, assert_equals_clean_table, name):
    assert_equals_clean_table(read_text(CLEAN_CSV, name, encoding=name))


@pytest.mark.parametrize("row_count", [9, 100])
@pytest.mark.parametrize("delimiter", ";\t|")
def test_commas_in_every_value_are_not_detected_as_delimiter(read_text, delimiter, row_count):
    table = read_text(f"name{delimiter}wage\n" + row_count * f"Berg, A, B{delimiter}1,5\n")
    assert table.iloc[0].tolist() == ["Berg, A, B", 1.5]


@pytest.mark.parametrize("title_lines", [2, 12])
def test_commas_in_title_and_decimals_are_not_detected_as_delimiter(read_text, title_lines):
    title = title_lines * "Extracted by the office, 2024\n"
    table = read_text(title + "name;wage\n" + 60 * "Berg, A;1,5\n")
    assert table.iloc[0].to_dict() == {"name": "Berg, A", "wage": 1.5}


def test_index_is_spreadsheet_row_number(read_text):
    assert read_text("Title\n\n" + CLEAN_CSV.replace("\n009", "\n \n\n009")).index.tolist() == [
        4,
        5,
        8,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows below its header"),
        ("a,b", "no rows below its header"),
        ("a,a\n1,2\n", "'a' repeats"),
        ("a,b\n1,2\n3,4\n1,2,3\n", "row 4 has 3 values"),
        ("a,b\nx,2\nTotal,2\n", "row 3 holds totals"),
        ('a,b\n1,"x\n2,y\n3,z\n', "quote"),
        pytest.param('a,b\n1,"x\n' + 50_000 * "2,y\n", "quote", id="a long open quote"),
    ],
)
def test_malformed_csv_raises_with_cause(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


def format_csv(labels, row_count):
    rows = (f"{index},{labels[index % len(labels)]}\n" for index in range(row_count))
    return "id,town\n" + "".join(rows)


@pytest.mark.parametrize("row_count", [3, 300])
@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1250", ["Łódź"]),
        ("cp1250", ["Gdańsk"]),
        ("cp1250", ["Plzeň", "Třebíč", "Brno"]),
        ("cp1250", ["Győr", "Pécs"]),
        ("iso8859-2", ["Łódź"]),
        ("cp1251", ["Москва"]),
        ("koi8-r", ["Москва"]),
        ("cp1253", ["Αθήνα"]),
        ("cp1254", ["İzmir", "Muğla"]),
        ("cp1254", ["Muğla"]),
        ("cp1250", ["Přerov"]),
        ("cp1257", ["Rīga", "Liepāja"]),
        ("cp932", ["東京", "大阪"]),
    ],
)
def test_other_code_pages_require_encoding(read_text, encoding, labels, row_count):
    text = format_csv(labels, row_count)
    with pytest.raises(InputError, match=r"encoding is ambiguous.*Set `encoding`"):
        read_text(text, encoding)
    assert set(read_text(text, encoding, encoding=encoding)["town"]) == set(labels)


@pytest.mark.parametrize("row_count", [3, 300])
@pytest.mark.parametrize(
    "labels",
    [
        ["Köln", "Bonn"],
        ["Tromsø"],
        ["Bodø", "Østfold", "Præstø"],
        ["Genève"],
        ["Hafnarfjörður", "Reykjavík"],
        ["Zürich", "Genève"],
        ["São Paulo", "Brasília"],
        ["Besançon", "Orléans", "Nîmes"],
        ["Cádiz", "Logroño"],
        ["fee in £", "fee in €"],
    ],
)
def test_cp1252_is_detected(read_text, labels, row_count):
    assert set(read_text(format_csv(labels, row_count), "cp1252")["town"]) == set(labels)


@pytest.mark.parametrize("invalid_label", [b"Z\xfcrich", b"a\x96b", b"\xa0", b"K\xc3"])
@pytest.mark.parametrize("row_count", [300, 150_000])
def test_invalid_byte_in_utf8_raises_with_encoding_as_remedy(tmp_path, invalid_label, row_count):
    content = format_csv(["Köln", "Bonn"], row_count).encode() + b"1," + invalid_label + b"\n"
    (path := tmp_path / "file.csv").write_bytes(content)
    with pytest.raises(InputError, match="`encoding`"):
        read_table(path)


@pytest.mark.parametrize("head_bytes", range(100, 112))
def test_utf8_is_detected_if_head_ends_inside_character(read_text, monkeypatch, head_bytes):
    monkeypatch.setattr("bayes_cnb.io.spreadsheets._HEAD_BYTES", head_bytes)
    assert set(read_text(format_csv(["北京市"], 30))["town"]) == {"北京市"}
