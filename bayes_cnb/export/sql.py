"""The scoring query: one SELECT that numbers a table's rows and adds their predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import product

import numpy as np

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.export.sql_builder import QueryBuilder, quote_identifier
from bayes_cnb.export.sql_encoding import ABSENT, InputColumn, add_codes, list_input_columns
from bayes_cnb.export.sql_prediction import add_predictions
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.individual import format_column_name


@dataclass(frozen=True, kw_only=True)
class SqlOptions:
    """The arguments of `model.to_sql`."""

    table: str | Sequence[str]
    dialect: str
    elapsed: str | float | timedelta | None = None
    ahead: bool = False
    id: str | Sequence[str] | None = None
    time_zone: str | None = None

    def __post_init__(self) -> None:
        if np.ndim(self.elapsed):  # type: ignore[arg-type]
            raise InputError("in SQL, `elapsed` must be a column name or one number.")
        names = [*self.table_path, *self.id_columns]
        if not all(names) or not 1 <= len(self.table_path) <= 3 or self.elapsed == "":
            raise InputError("`table` and its columns need names, such as people or hr.people.")
        if self.ahead and self.elapsed is None:
            raise InputError("`ahead` applies to running spells. Pass `elapsed`.")

    @property
    def table_path(self) -> Sequence[str]:
        """The table's name, preceded by any database and schema."""
        return self.table.split(".") if isinstance(self.table, str) else self.table

    @property
    def id_columns(self) -> list[str]:
        return [self.id] if isinstance(self.id, str) else list(dict.fromkeys(self.id or ()))

    @property
    def row_column(self) -> str:
        """The row number's name. With `id` it differs, so an earlier result can be scored."""
        return "bayes_cnb_row_id" if self.id_columns else "bayes_cnb_row"


def build_scoring_query(fitted: Fitted, horizons: np.ndarray, options: SqlOptions) -> str:
    """Return a SELECT of the id columns, by default all columns, and the predictions."""
    builder, elapsed = QueryBuilder(options.dialect), options.elapsed
    inputs = list_input_columns(fitted, elapsed if isinstance(elapsed, str) else None)
    exit_indices = [None, *range(len(fitted.grid.exits))]
    result_names = [
        format_column_name(fitted, exit_index, horizon, options.ahead)
        for exit_index, horizon in product(exit_indices, horizons)
    ]
    column_count = 1 + len(result_names) + len(options.id_columns or inputs)
    builder.validate_column_count(column_count, "Divide `times` among several queries.")
    _validate_names(builder, [*options.id_columns, *result_names])
    _add_inputs(builder, options, inputs, result_names)
    add_codes(builder, fitted, inputs, options.time_zone)
    add_predictions(builder, fitted, horizons, elapsed, options.ahead)
    if len(options.table_path) == 1 and options.table_path[0].lower() in builder.ctes:
        raise InputError(
            f"the query itself uses the name {options.table_path[0]!r}. In `table`, write the "
            "schema before it."
        )

    columns = [f"t.{builder.quote_name(name)}" for name in options.id_columns] or ["t.*"]
    columns += [f"r.r{i} AS {quote_identifier(name)}" for i, name in enumerate(result_names)]
    table = "cnb_table"
    if builder.dialect.name == "duckdb":
        table = f"(SELECT {_format_other_columns(builder, result_names)} FROM cnb_table)"
    order = f"ORDER BY t.{options.row_column}" if builder.dialect.can_materialize else ""
    return builder.render_query(
        f"""SELECT {", ".join(columns)} FROM {table} AS t
        LEFT JOIN cnb_results AS r ON r.row_id = t.{options.row_column} {order}"""
    )


def _validate_names(builder: QueryBuilder, names: Sequence[str]) -> None:
    """Raise InputError if the database would truncate or confuse the column `names`."""
    for name in names:
        if len(name.encode()) > builder.dialect.max_name_bytes:
            raise InputError(
                f"the column {name!r} has too long a name for {builder.dialect.name}, whose limit "
                f"is {builder.dialect.max_name_bytes} bytes. Shorten it."
            )
    [(name, count)] = Counter(map(str.lower, names)).most_common(1)
    if count > 1:
        raise InputError(f"two columns would be called {name!r}. Rename the id or the exit.")


def _add_inputs(
    builder: QueryBuilder, options: SqlOptions, inputs: list[InputColumn], result_names: list[str]
) -> None:
    """Add `cnb_table`, the rows with a number, and `cnb_columns`, their inputs as text."""
    dialect, row_column = builder.dialect, options.row_column
    names = [builder.quote_name(column.name) for column in inputs]
    optional_names = [builder.quote_name(column.name) for column in inputs if column.is_optional]
    texts = [f"AS_TEXT({name if name in optional_names else f't.{name}'})" for name in names]
    source = ".".join(map(builder.quote_name, options.table_path)) + " AS t"
    columns = "t.*"
    if not options.id_columns and dialect.name == "duckdb":
        columns = _format_other_columns(builder, [row_column])
    elif not options.id_columns:
        # These databases cannot omit a column by name, so they reject it as ambiguous.
        reserved_names = [row_column, *map(quote_identifier, result_names)]
        zeros = ", ".join(f"0 AS {name}" for name in reserved_names)
        source += f""" CROSS JOIN (SELECT {zeros}{dialect.from_dual}) AS cnb_result_names
            WHERE 0 IN ({", ".join(reserved_names)})"""
    elif not optional_names:
        id_names = map(builder.quote_name, options.id_columns)
        columns = ", ".join(f"t.{name}" for name in dict.fromkeys([*id_names, *names]))

    # Without MATERIALIZED, each reference numbers the rows again. Ordering by the inputs ensures
    # that only rows with equal predictions can swap numbers.
    sort_keys = ", ".join(texts) or f"(SELECT NULL{dialect.from_dual})"
    order = "" if dialect.can_materialize else f"ORDER BY {sort_keys}"
    select_rows = f"SELECT {columns}, ROW_NUMBER() OVER ({order}) AS {row_column} FROM {source}"
    text_columns = "".join(f", {text} AS input_{index}" for index, text in enumerate(texts, 1))
    select_texts = f"SELECT t.{row_column} AS row_id{text_columns} FROM cnb_table AS t"
    builder.add_ctes(f"""
        -- The rows to score, numbered.
        cnb_table AS ({_allow_absent(builder, select_rows, optional_names if order else [])}),
        -- Their inputs as text, in a binary collation.
        cnb_columns AS ({_allow_absent(builder, select_texts, optional_names)})""")


def _format_other_columns(builder: QueryBuilder, excluded_names: Sequence[str]) -> str:
    """Return DuckDB's expression for all columns but those of `excluded_names` that exist."""
    names = ", ".join(builder.quote_text(name.lower()) for name in excluded_names)
    return f"COLUMNS(c -> LOWER(c) NOT IN ({names}))"


def _allow_absent(builder: QueryBuilder, select: str, names: Sequence[str]) -> str:
    """Return `select`, with `ABSENT` for each of the unqualified `names` that its table lacks."""
    defaults = [f"'{ABSENT}' AS {name}" for name in dict.fromkeys(names)]
    if builder.dialect.name == "sqlite" or not defaults:
        return select + "".join(f" NATURAL LEFT JOIN (SELECT {default})" for default in defaults)
    # A name that the inner query lacks is resolved in the outer one.
    join = "CROSS APPLY" if builder.dialect.name == "tsql" else "CROSS JOIN LATERAL"
    return f"""SELECT s.* FROM (SELECT {", ".join(defaults)}{builder.dialect.from_dual})
        AS cnb_defaults {join} ({select}) AS s"""
