"""Convert any table to a pandas DataFrame, or map a function over its batches."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, cast

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike
from pandas.api.types import is_hashable
from scipy import sparse

from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.threads import track_progress
from bayes_cnb.io.columns import mark_repeated_names, normalize_label, to_numbers
from bayes_cnb.io.numbers import get_first_values
from bayes_cnb.io.table import TableFile

_DECIMAL_PATTERN = r"-?(0|[1-9]\d*)(\.\d+)?(E[+-]\d+)?|NaN"

type Table = pd.DataFrame | TableFile | ArrayLike  # or a Dask or Narwhals-compatible table


def to_frame(X: Any, names: Sequence[str] | None = None) -> pd.DataFrame:
    """Return a table or a 2-D array as a DataFrame with unique string column names.

    An array's columns take `names`. Columns of lists or records are dropped from a table.
    """
    if isinstance(X, TableFile):
        return X.read()
    if is_dask(X):
        X = X.compute()
    elif isinstance(X, pa.RecordBatch | pa.RecordBatchReader):
        X = pa.table(X)
    if isinstance(X, pd.DataFrame):
        frame = X
    elif isinstance(table := nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame):
        frame = _collect_table(table)
    else:
        return _normalize_column_names(_convert_array(X, names))
    return _drop_nested_columns(_normalize_column_names(frame))


def format_column_name(name: Any) -> str:
    """Return a column name as a string. Position 3 becomes "x3", as in scikit-learn."""
    return f"x{name}" if isinstance(name, int | np.integer) else str(name)


def is_dask(table: Any) -> bool:
    """Return whether `table` is a Dask DataFrame, without importing Dask."""
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(table, module.DataFrame)


def is_batched(table: Any) -> bool:
    """Return whether `table` is read in batches and not held in memory."""
    return is_dask(table) or isinstance(table, TableFile)


def map_batches[R](
    table: Any, function: Callable[[pd.DataFrame], R], description: str
) -> Iterable[R]:
    """Return `function` of each batch. With Dask, only the results leave the workers."""
    if not is_dask(table):
        return map(function, track_progress(table, description))
    import dask

    results: tuple[R, ...] = dask.compute(*map(dask.delayed(function), table.to_delayed()))
    return results


def restore_decimals(partition: pd.DataFrame, categorical: Sequence[str]) -> pd.DataFrame:
    """Return a Dask partition with floats for the `Decimal` objects that Dask turned into text."""
    categorical_keys = {*map(normalize_label, categorical)}
    partition = partition.copy(deep=False)
    for name, column in partition.items():
        if (
            isinstance(column.dtype, pd.StringDtype)
            and normalize_label(name) not in categorical_keys
        ):
            texts = get_first_values(column)
            if texts.str.fullmatch(_DECIMAL_PATTERN).all() and texts.str.contains(r"\.").any():
                partition[name] = to_numbers(column)
    return partition


def distribute_over_partitions[F: Callable[..., Any]](method: F) -> F:
    """Make a prediction method lazy for a Dask DataFrame, by mapping it over the partitions.

    The model's `_prepare_partitions` first computes what depends on more than one partition.
    """

    @wraps(method)
    def call_method(model: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask(X):
            return method(model, X, *args, **kwargs)

        def predict_partition(partition: pd.DataFrame) -> Any:
            return method(model, partition, *args, **kwargs)

        X = model._prepare_partitions(X)
        return X.map_partitions(predict_partition, meta=predict_partition(X._meta))

    return cast(F, call_method)


def _collect_table(table: nw.DataFrame[Any] | nw.LazyFrame[Any]) -> pd.DataFrame:
    """Return a Narwhals table in pandas, which has no 128-bit integers."""
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    for name, dtype in table.schema.items():
        if dtype in (nw.Int128, nw.UInt128):
            fits_int64 = (table[name].cast(nw.Float64).abs() < 2.0**63).all()
            table = table.with_columns(table[name].cast(nw.Int64 if fits_int64 else nw.String))
    return table.to_pandas()


def _convert_array(X: Any, names: Sequence[str] | None) -> pd.DataFrame:
    """Return a dense, sparse or nested-list matrix as a DataFrame with columns `names`."""
    is_nested_list = isinstance(X, list | tuple)
    array = (
        X.toarray() if sparse.issparse(X) else np.asanyarray(X, object if is_nested_list else None)
    )
    if array.ndim != 2:
        remedy = (
            "Reshape your data: for one feature, pass frame[['name']] or array.reshape(-1, 1)."
            if array.ndim
            else "Pass a DataFrame, a 2-D array, or TableFile(path) for a file."
        )
        raise InputError(
            "X must be a table, with a row for each spell and a column for each feature: found "
            f"a {type(X).__name__} with {array.ndim} dimensions. {remedy}"
        )
    if names is not None and array.shape[1] != len(names):
        raise InputError(
            f"X has {array.shape[1]} features, but CensoredNaiveBayes is expecting "
            f"{len(names)} features as input. An array must have the {len(names)} columns of "
            "training, in their order. Or pass a DataFrame, whose columns are matched by name."
        )
    # From a nested list, pandas infers a dtype for each column.
    return pd.DataFrame(X if is_nested_list else array, columns=names)


def _normalize_column_names(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with string column names, of which any repeats are marked."""
    if not all(isinstance(name, str) for name in frame.columns):
        frame = frame.set_axis([format_column_name(name) for name in frame], axis=1)
    if frame.columns.has_duplicates:
        frame = frame.set_axis(mark_repeated_names(frame.columns), axis=1)
    return frame


def _drop_nested_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` without its columns of lists or records, which cannot be features."""
    nested_names = [
        name
        for name, dtype in zip(frame.columns, frame.dtypes, strict=True)
        if (dtype == np.object_ or isinstance(dtype, pd.ArrowDtype))
        and not all(map(is_hashable, get_first_values(frame[name], 1)))
    ]
    return frame.drop(columns=nested_names) if nested_names else frame
