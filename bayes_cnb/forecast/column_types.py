"""Declare which columns of a `TableFile` are text, numeric or dates, so that none is inferred.

A table in memory has its dtypes already and is returned unchanged, apart from dates stored as text.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pandas as pd

from bayes_cnb.features.column_statistics import FeatureSelection
from bayes_cnb.features.design import Design
from bayes_cnb.io.columns import mask_missing_values, normalize_label
from bayes_cnb.io.dates import is_date_column, parse_dates
from bayes_cnb.io.table import TableFile
from bayes_cnb.spells.contract import build_scoring_rules, list_derivable_features
from bayes_cnb.spells.rules import Dates, Rules
from bayes_cnb.spells.schema import to_labels


def declare_columns[T](
    table: T,
    *,
    text: Iterable[str | None] = (),
    numeric: Iterable[str | None] = (),
    dates: Iterable[str | None] = (),
    inferred: Iterable[str] = (),
) -> T:
    """Return a file that reads these columns with these types, and infers those of `inferred`.

    Names that are None or empty are ignored.
    """
    if not isinstance(table, TableFile):
        return table
    text, numeric, dates = (list(filter(None, names)) for names in (text, numeric, dates))
    typed = [*text, *numeric, *dates]
    required = [*typed, *inferred]
    return replace(
        table,
        columns=None if table.columns is None else [*table.columns, *required],
        exclude=exclude_names(table.exclude, required),
        text=[*exclude_names(table.text, typed), *text],
        amounts=[*exclude_names(table.amounts, typed), *numeric],
        dates=[*exclude_names(table.dates, typed), *dates],
    )


def declare_outcome_columns[T](table: T, rules: Rules | None) -> T:
    """Return a file that reads the columns of `rules` with their types."""
    if rules is None or not isinstance(table, TableFile):
        return table
    file = _declare_missing_values(table, rules)
    file = declare_columns(file, text=[rules.id], numeric=[rules.weight])
    if isinstance(rules, Dates):
        file = replace(file, date_order=file.date_order or rules.date_order)
        dates = [rules.start, rules.end, rules.last_seen]
        return declare_columns(file, text=[rules.exit, rules.birth], dates=dates)
    text = [rules.event] if rules.has_codes else []
    numeric = [rules.duration, rules.duration_upper, rules.entry]
    return declare_columns(file, text=text, numeric=numeric, inferred=rules.columns)


def declare_feature_columns[T](table: T, design: Design, rules: Rules | None) -> T:
    """Return a file that reads each feature as in training, or the columns that derive it."""
    if not isinstance(table, TableFile):
        return table
    table = _declare_missing_values(table, rules)
    columns = list_file_columns(table)
    derived = list_derivable_features(rules, design.names, columns)
    if derived and isinstance(rules, Dates):
        table = declare_outcome_columns(table, build_scoring_rules(rules, design.names, columns))
    categorical = exclude_names(design.categorical_names, derived)
    numeric = exclude_names(design.names, [*categorical, *derived])
    return declare_columns(table, text=categorical, numeric=numeric)


def declare_training_columns[T](
    table: T, rules: Rules | None, selection: FeatureSelection
) -> tuple[T, FeatureSelection]:
    """Return a file that reads what a fit needs, and `selection` less the file's `exclude`.

    An explicit list of features gains those that `rules` derive, unless it names any of them.
    """
    derived = rules.derived_columns if rules else []
    if selection.features is not None and exclude_names(derived, selection.features) == derived:
        selection = replace(selection, features=[*selection.features, *derived])
    requested = [*(selection.features or ()), *selection.include]
    date_candidates = exclude_names(requested, [*selection.categorical, *derived])
    if isinstance(table, pd.DataFrame):
        return _parse_text_dates(table, date_candidates, rules), selection
    if not isinstance(table, TableFile):
        return table, selection

    file = _declare_missing_values(table, rules)
    if names := exclude_names(date_candidates, [*table.exclude, *table.text]):
        head = next(iter(replace(file, columns=names, text=names, amounts=())))
        file = declare_columns(file, dates=[name for name in head if is_date_column(head[name])])
    selection = replace(selection, categorical=exclude_names(selection.categorical, table.exclude))
    if selection.features is not None:
        features = exclude_names(selection.features, table.exclude)
        file = restrict_columns(file, exclude_names([*features, *selection.include], derived))
        selection = replace(selection, features=features)
    file = declare_columns(file, text=exclude_names(selection.categorical, derived))
    return declare_outcome_columns(file, rules), selection


def restrict_columns[T](table: T, columns: Sequence[str] = ()) -> T:
    """Return a file that reads only `columns` and those declared later.

    An invalid value in any other column then raises no error.
    """
    return replace(table, columns=columns) if isinstance(table, TableFile) else table


def list_file_columns(file: TableFile) -> list[str]:
    """Return every column of `file`, regardless of its `columns` and `exclude`."""
    return replace(file, columns=None, exclude=()).names


def exclude_names(names: Iterable[str], excluded: Iterable[str]) -> list[str]:
    """Return the `names` that are not in `excluded`, ignoring case and spacing."""
    excluded_keys = set(map(normalize_label, excluded))
    return [name for name in names if normalize_label(name) not in excluded_keys]


def _declare_missing_values[T](table: T, rules: Rules | None) -> T:
    if not (isinstance(table, TableFile) and rules and rules.missing):
        return table
    return replace(table, missing=[*to_labels(table.missing), *rules.missing])


def _parse_text_dates(
    frame: pd.DataFrame, candidates: Sequence[str], rules: Rules | None
) -> pd.DataFrame:
    """Return `frame` with the `candidates` that hold dates as text converted to dates."""
    if not (candidates and frame.columns.is_unique):
        return frame
    keys = set(map(normalize_label, candidates))
    matches = [name for name in frame if isinstance(name, str) and normalize_label(name) in keys]
    date_columns = [name for name in matches if is_date_column(frame[name])]
    if not date_columns:
        return frame
    texts = mask_missing_values(frame[date_columns], rules.missing if rules else ())
    date_order = rules.date_order if isinstance(rules, Dates) else None
    dates, _ = parse_dates([texts[name] for name in date_columns], date_order)
    return frame.assign(**dict(zip(date_columns, dates, strict=True)))
