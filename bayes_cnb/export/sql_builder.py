"""Assemble a query from common table expressions (CTEs), and render it in a SQL dialect."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import batched
from typing import NamedTuple

import pandas as pd
from numpy.typing import ArrayLike
from sqlglot import exp, parse_one

from bayes_cnb._runtime.errors import InputError, format_list

INSTANT_MARK = "!"  # follows the text of a timestamp whose offset is only that of the session
_NUMBER_REGEX = "'^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)(e[-+]?[0-9]{1,4})?$'"
_MAX_DOUBLE = "1.7976931348623157e308"
_EPOCH = "CAST('1970-01-01' AS DATE)"
_MAX_FAN_OUT = 24  # of one CASE, sum or call: databases limit both depth and argument count
_LINE_WIDTH = 160
_MAX_PLAIN_INTEGER = 1e15  # up to here, a double holds any integer exactly


class Dialect(NamedTuple):
    """A database: the expansions of five macros of `x`, such as AS_TEXT(x), and its limits.

    No macro may raise an error, or depend on a collation or a session setting.
    """

    name: str
    as_text: str  # any value: ISO dates, numbers at full precision, NULL for NaN; binary collation
    as_number: str  # lower-case text to a finite number, or else NULL
    as_iso_date: str  # days since 1970 to YYYY-MM-DD
    after_clock: str = "LTRIM(x, '0123456789:. ')"  # the zone that follows a time of day
    # PostgreSQL expects a third of a CTE's rows to pass this filter. For a plain condition it
    # expects almost none, and plans joins of quadratic time.
    as_filter: str = "CASE WHEN x THEN 1 ELSE 0 END > 0"
    from_dual: str = ""  # completes a SELECT that reads no table
    can_materialize: bool = True  # whether it supports MATERIALIZED on a CTE
    max_columns: float = math.inf  # of one SELECT
    max_name_bytes: float = math.inf


_DIALECTS = [
    Dialect(
        "duckdb",
        as_text=f"""DECODE(ENCODE(CASE
            WHEN TYPEOF(x) IN ('DOUBLE', 'FLOAT') AND CAST(x AS TEXT) IN ('nan', '-nan') THEN NULL
            WHEN TYPEOF(x) = 'TIMESTAMP WITH TIME ZONE' THEN CAST(x AS TEXT) || '{INSTANT_MARK}'
            ELSE CAST(x AS TEXT) END)) COLLATE "C" """,
        as_number=f"""CASE WHEN REGEXP_MATCHES(x, {_NUMBER_REGEX})
            AND ISFINITE(TRY_CAST(x AS DOUBLE)) THEN TRY_CAST(x AS DOUBLE) END""",
        as_iso_date=f"CAST({_EPOCH} + CAST(x AS INT) AS TEXT)",
    ),
    Dialect(
        "postgres",
        # Unlike a cast, JSON ignores DateStyle.
        as_text=f"""CASE CAST(PG_TYPEOF(x) AS TEXT)
            WHEN 'double precision' THEN NULLIF(CAST(x AS TEXT), 'NaN')
            WHEN 'real' THEN NULLIF(CAST(x AS TEXT), 'NaN')
            WHEN 'timestamp with time zone' THEN (TO_JSON(x) #>> '{{}}') || '{INSTANT_MARK}'
            ELSE TO_JSON(x) #>> '{{}}' END COLLATE "C" """,
        as_number=f"""CASE WHEN LENGTH(x) < 1000 AND x ~ {_NUMBER_REGEX} THEN CASE
            WHEN ABS(CAST(x AS NUMERIC)) < 1e-300 THEN 0
            WHEN ABS(CAST(x AS NUMERIC)) <= {_MAX_DOUBLE} THEN CAST(x AS FLOAT8) END END""",
        as_iso_date=f"TO_CHAR(CAST({_EPOCH} + CAST(x AS INT) AS TIMESTAMP), 'YYYY-MM-DD')",
        max_columns=1_664,
        max_name_bytes=63,
    ),
    Dialect(
        "sqlite",
        as_text="CASE WHEN TYPEOF(x) = 'real' THEN QUOTE(x) ELSE CAST(x AS TEXT) END",
        # The comparison converts the text only if all of it is a number.
        as_number=f"""CASE WHEN ABS(CAST(x AS REAL)) <= {_MAX_DOUBLE}
            AND CAST(9e999 AS REAL) > x THEN CAST(x AS REAL) END""",
        as_iso_date="DATE(x + 2440587.5)",
        max_columns=2_000,
    ),
    Dialect(
        "tsql",
        as_text="CONVERT(NVARCHAR(4000), x, 126) COLLATE Latin1_General_100_BIN2",
        # TRY_CAST reads an empty text or a lone sign as 0, and 1d2 as 100.
        as_number="""CASE WHEN x LIKE '%[0-9]%' AND NOT x LIKE '%[^-+.0-9e]%'
            THEN TRY_CAST(x AS FLOAT) END""",
        as_iso_date=f"CONVERT(CHAR(10), DATEADD(DAY, x, {_EPOCH}), 23)",
        after_clock="SUBSTRING(x, PATINDEX('%[^0-9:. ]%', x + '?'), 40)",
        can_materialize=False,
        max_columns=4_096,
        max_name_bytes=128,
    ),
    Dialect(
        "oracle",
        as_text="TO_CHAR(x)",
        as_number="CAST(x AS NUMBER DEFAULT NULL ON CONVERSION ERROR)",
        as_iso_date="TO_CHAR(TO_DATE('1970-01-01', 'YYYY-MM-DD') + x, 'YYYY-MM-DD')",
        from_dual=" FROM dual",
        can_materialize=False,
        max_columns=1_000,
        max_name_bytes=128,
    ),
]


class QueryBuilder:
    """A list of commented CTEs, written in standard SQL with the macros of `Dialect`.

    User text must enter only through `quote_name`, `quote_text` and `add_table`, which escape it.
    """

    def __init__(self, dialect_name: str) -> None:
        dialects = {dialect.name: dialect for dialect in _DIALECTS}
        dialects |= {"sqlserver": dialects["tsql"], "postgresql": dialects["postgres"]}
        if str(dialect_name).lower() not in dialects:
            names = format_list(dialects, 7)
            raise InputError(f"the SQL dialect must be one of {names}: found {dialect_name!r}.")
        self.dialect = dialects[dialect_name.lower()]
        self.ctes: dict[str, str] = {}

    def quote_name(self, name: str) -> str:
        """Return a quoted table or column name. Oracle stores unquoted names in upper case."""
        is_plain = name.isidentifier() and name.isascii() and name.islower()
        is_oracle = self.dialect.name == "oracle"
        return quote_identifier(name.upper() if is_oracle and is_plain else name)

    def quote_text(self, text: str, dialect_name: str | None = None) -> str:
        """Return a string literal, by default in standard SQL."""
        is_tsql = self.dialect.name == "tsql"
        return (exp.National(this=text) if is_tsql else exp.Literal.string(text)).sql(dialect_name)

    def add_ctes(self, sql: str) -> None:
        """Add the CTEs in `sql`, the body of a WITH clause with a comment line before each.

        They are MATERIALIZED unless marked NOT MATERIALIZED, or each reference would repeat them.
        """
        for cte in parse_one(f"WITH {sql}", into=exp.With).expressions:
            [comment] = cte.args["alias"].comments
            is_inline = cte.args.get("materialized") is False or not self.dialect.can_materialize
            header = f"--{comment}\n{cte.alias} AS{'' if is_inline else ' MATERIALIZED'}"
            self.ctes[cte.alias] = f"{header} (\n{self._render(cte.this.pop())}\n)"

    def add_table(
        self, name: str, comment: str, columns: Mapping[str, ArrayLike] | pd.DataFrame
    ) -> None:
        """Add a CTE of constant integers, floats and text. It must have at least one row."""
        table, dialect = pd.DataFrame(columns), self.dialect.name
        self.validate_column_count(table.shape[1], "Fit with fewer `edges` or exits.")
        rows = [list(map(self._format_value, row)) for row in table.itertuples(False, None)]
        # The first row determines each column's type, which would otherwise be a slow decimal.
        double = exp.DataType.build("double").sql(dialect)
        rows[0] = [
            f"CAST({literal} AS {double})" if dtype.kind == "f" else literal
            for literal, dtype in zip(rows[0], table.dtypes, strict=True)
        ]
        names, lines = ", ".join(table.columns), map(",".join, rows)
        if dialect == "oracle":
            body = " UNION ALL\n".join(f"SELECT {line} FROM dual" for line in lines)
        else:
            body = "VALUES\n" + ",\n".join(f"({line})" for line in lines)
            body = f"SELECT * FROM ({body}) AS v" + ("" if dialect == "sqlite" else f"({names})")
        self.ctes[name] = f"-- {comment}\n{name}({names}) AS (\n{body}\n)"

    def format_greatest(self, *terms: str) -> str:
        """Return an expression for the maximum of `terms`."""
        if self.dialect.name == "tsql":  # GREATEST requires SQL Server 2022
            return f"(SELECT MAX(x) FROM (VALUES ({'), ('.join(terms)})) AS v(x))"
        if len(terms) > _MAX_FAN_OUT:
            groups = batched(terms, _MAX_FAN_OUT, strict=False)
            return self.format_greatest(*(self.format_greatest(*group) for group in groups))
        function = "MAX" if self.dialect.name == "sqlite" else "GREATEST"
        return f"{function}({', '.join(terms)})" if len(terms) > 1 else terms[0]

    def validate_column_count(self, column_count: int, remedy: str) -> None:
        if column_count > self.dialect.max_columns:
            raise InputError(
                f"the query needs {column_count:,} columns, and {self.dialect.name} allows "
                f"{self.dialect.max_columns:,}. {remedy}"
            )

    def render_query(self, select: str) -> str:
        """Return the CTEs followed by `select`, in the dialect."""
        return (
            "WITH\n" + ",\n\n".join(self.ctes.values()) + "\n\n" + self._render(parse_one(select))
        )

    def _format_value(self, value: float | str) -> str:
        if isinstance(value, str):
            return self.quote_text(value, self.dialect.name)
        is_integer = value.is_integer() and abs(value) < _MAX_PLAIN_INTEGER
        return str(int(value)) if is_integer else format_float(value)

    def _render(self, tree: exp.Expr) -> str:
        """Return the SELECT `tree` in the dialect, with the macros expanded."""
        dialect = self.dialect.name
        for call in reversed(list(tree.find_all(exp.Anonymous))):  # innermost first
            expansion = _parse_macro(getattr(self.dialect, call.name.lower()), dialect).copy()
            for column in list(expansion.find_all(exp.Column)):
                if column.name == "x":
                    column.replace(call.expressions[0].copy())
            call.replace(expansion)
        for lateral in tree.find_all(exp.Lateral):  # its own alias gets an AS, which Oracle rejects
            lateral.this.set("alias", lateral.args.pop("alias"))
        # The pretty printer would give every pair of parentheses three lines.
        for parentheses in reversed(list(tree.find_all(exp.Paren))):
            text = parentheses.sql(dialect)
            if len(text) <= _LINE_WIDTH and "\n" not in text:
                parentheses.replace(exp.var(text))
        return tree.sql(dialect, copy=False, pretty=True, max_text_width=_LINE_WIDTH)


@cache
def _parse_macro(expansion: str, dialect: str) -> exp.Expr:
    return parse_one(f"({expansion})", dialect)


def quote_identifier(name: str) -> str:
    return exp.to_identifier(name, quoted=True).sql()


def format_float(value: float) -> str:
    """Return a literal with an exponent, without which databases parse it as a decimal."""
    text = repr(float(value))
    return text if "e" in text else f"{text.removesuffix('.0')}e0"


def format_switch(index: str, results: Sequence[object], start: int = 0) -> str:
    """Return an expression for `results[index - start]`."""
    return format_search(index, [f"<= {start + i}" for i in range(len(results) - 1)], results)


def format_sum(terms: Sequence[str]) -> str:
    """Return the sum of `terms`, as a balanced tree that stays within the limits on depth."""
    if len(terms) > _MAX_FAN_OUT:
        return format_sum(list(map(format_sum, batched(terms, _MAX_FAN_OUT, strict=False))))
    return f"({' + '.join(terms)})"


def format_search(value: str, conditions: Sequence[str], results: Sequence[object]) -> str:
    """Return a search tree of CASEs for the result at the first condition that `value` meets.

    `conditions`, such as "<= 3", are ascending. The last of `results` is the default.
    """
    if not conditions:
        return str(results[0])
    size = -(-len(results) // _MAX_FAN_OUT)
    *subtrees, default = (
        format_search(value, conditions[start : start + size - 1], results[start : start + size])
        for start in range(0, len(results), size)
    )
    branches = [
        f"WHEN {value} {condition} THEN {subtree}"
        for condition, subtree in zip(conditions[size - 1 :: size], subtrees, strict=False)
    ]
    return f"CASE {' '.join(branches)} ELSE {default} END"
