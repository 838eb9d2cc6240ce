from datetime import date

import numpy as np
import pandas as pd
import pytest
import xlsxwriter

from bayes_cnb import InputError, InputWarning, read_table


def write_workbook(path, rows, merged_ranges=()):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as workbook:
        sheet = workbook.add_worksheet()
        for cell_range in merged_ranges:
            sheet.merge_range(cell_range, "")
        for row_index, row in enumerate(rows):
            sheet.write_row(row_index, 0, row)
    return path


def test_workbook_with_notes_sheet_title_and_text_number_is_read(
    tmp_path, assert_equals_clean_table
):
    rows = [
        ["id", "town", "wage", "country"],
        ["007", "Malmö", 1234.5, "NA"],
        ["008", "Umeå", None, "SE"],
        [],
        ["009", "Lund", "-2,25", "NA"],
    ]
    with xlsxwriter.Workbook(path := tmp_path / "book.XLSX") as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Read me")
        sheet = workbook.add_worksheet("Spells")
        sheet.write(0, 0, "Register extract")
        for row_index, row in enumerate(rows):
            sheet.write_row(row_index + 2, 1, row)
    assert_equals_clean_table(read_table(path))
    with pytest.raises(InputError, match="no sheet 'Data': its sheets are 'Notes', 'Spells'"):
        read_table(path, sheet="Data")


def test_error_cell_raises(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["weeks", *range(100)])
        sheet.write_column("B1", ["wage", *np.arange(100) / 7])
        sheet.write_formula("B5", "=1/0", value="#DIV/0!")
    with pytest.raises(InputError, match="'wage' must hold numbers: found '#DIV/0!' in row 5"):
        read_table(path)


@pytest.mark.parametrize("decimal", [None, ","])
def test_numeric_cell_is_not_reparsed(tmp_path, decimal):
    rows = [["a", "b", "c"], [2.125, "1,5", 2.125], ["n/a", 3, "1,5"], [1.25, 4, 7]]
    with pytest.warns(InputWarning, match="'n/a' is read as missing"):
        table = read_table(write_workbook(tmp_path / "book.xlsx", rows), decimal=decimal)
    np.testing.assert_array_equal(table, [[2.125, 1.5, 2.125], [np.nan, 3, 1.5], [1.25, 4, 7]])


def test_date_cells_are_dates_and_mixed_cells_are_text(tmp_path):
    rows = [["start", "end", "id"], [date(2024, 3, 4), date(9999, 12, 31), 199001010010]]
    rows += [[date(2024, 3, 5), "2024-04-01", "A7"]]
    table = read_table(write_workbook(tmp_path / "book.xlsx", rows), dates=["end"])
    assert table["start"].dt.day.tolist() == [4, 5]
    assert table["end"].dt.year.tolist() == [9999, 2024]
    assert table["id"].tolist() == ["199001010010", "A7"]


def test_merged_cells_are_filled(tmp_path):
    rows = [["Spells by office"], ["office", "weeks", "age"], [], ["Lund", 1, 30], [None, 2, 40]]
    rows += [["Umeå", 3]]
    merged_ranges = ["A1:C1", "A2:A3", "B2:B3", "C2:C3", "A4:A5", "B6:C6"]
    table = read_table(write_workbook(tmp_path / "book.xlsx", rows, merged_ranges))
    assert table.to_dict("list") == {
        "office": ["Lund", "Lund", "Umeå"],
        "weeks": [1, 2, 3],
        "age": [30, 40, 3],
    }
    assert table.index.tolist() == [4, 5, 6]


def test_hidden_sheets_and_charts_are_skipped(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
        (chart := workbook.add_chart({"type": "line"})).add_series({"values": "=New!$A$2:$A$3"})
        workbook.add_chartsheet().set_chart(chart)
        for title, weeks in [("Old", 1), ("New", 2)]:
            sheet = workbook.add_worksheet(title)
            sheet.write_row(0, 0, ["weeks", "age"])
            sheet.write_row(1, 0, [weeks, 30])
        workbook.get_worksheet_by_name("Old").hide()
    assert read_table(path)["weeks"].tolist() == [2]
    assert read_table(path, sheet="Old")["weeks"].tolist() == [1]


def test_serial_zero_is_read_as_date(tmp_path):
    rows = [["id", "end"], [1, date(2024, 3, 4)], [2, date(1899, 12, 31)]]
    table = read_table(write_workbook(tmp_path / "book.xlsx", rows), missing=["1899-12-30"])
    assert table["end"].tolist() == [pd.Timestamp("2024-03-04"), pd.NaT]
