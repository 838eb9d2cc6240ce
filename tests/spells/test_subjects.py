import numpy as np
import pandas as pd
import pytest

from bayes_cnb.spells.spells import hash_labels


@pytest.mark.parametrize(
    "ids",
    [
        pd.Series([7.0, 199001010010.0, np.nan]),
        pd.Series([7, 199001010010, None], dtype="Int64"),
        pd.Series([" 7", "199001010010.0", ""], dtype="category"),
        pd.Series([7, "199001010010", None]),
    ],
)
def test_hash_labels_is_independent_of_dtype(ids):
    string_hashes = hash_labels(pd.Series(["7", "199001010010", "007"]))
    assert hash_labels(ids).tolist() == [*string_hashes[:2], 0]
    assert len({0, *string_hashes}) == 4
    assert len(hash_labels(ids[:0])) == 0
