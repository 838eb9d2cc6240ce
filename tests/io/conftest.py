import numpy as np
import pytest

from bayes_cnb import read_table


@pytest.fixture
def read_text(tmp_path):
    """Return a function that saves text as a CSV file and reads it with `read_table`."""

    def read_text(content, file_encoding="utf-8", **options):
        (tmp_path / "file.csv").write_bytes(content.encode(file_encoding))
        return read_table(tmp_path / "file.csv", **options)

    return read_text


@pytest.fixture
def assert_equals_clean_table():
    """Return a check that a table holds the three rows that the CSV and Excel tests save."""

    def assert_equals_clean_table(table):
        table = table.rename(columns=str.lower)
        assert [text.strip() for text in table["id"]] == ["007", "008", "009"]
        assert [text.strip() for text in table["town"]] == ["Malmö", "Umeå", "Lund"]
        assert [text.strip() for text in table["country"]] == ["NA", "SE", "NA"]
        np.testing.assert_array_equal(table["wage"], [1234.5, np.nan, -2.25])

    return assert_equals_clean_table
