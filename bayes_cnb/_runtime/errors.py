"""The public exception and warnings, the input limits, and formatters for their messages."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

MAX_CLASSES = 1_000
MAX_FEATURES = 2_000
MAX_LEVELS = 60_000  # summed over features; a level code has 16 bits
MAX_PARAMETERS = 5_000_000  # levels × classes
MAX_DRAW_ENTRIES = 500_000_000  # parameters × chains × draws

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class InputError(ValueError):
    """Raised for invalid data, files or parameters. The message gives the location and a remedy.

    Examples
    --------
    >>> from bayes_cnb import CensoredNaiveBayes, InputError
    >>> try:
    ...     CensoredNaiveBayes().fit([[0], [0]], duration=[2, -3])
    ... except InputError as error:
    ...     "found -3 in row 1" in str(error)
    True
    """


class InputWarning(UserWarning):
    """Issued when part of the input is ignored, such as a level absent from the training data.

    Examples
    --------
    >>> import warnings
    >>> from bayes_cnb import CensoredNaiveBayes, InputWarning
    >>> model = CensoredNaiveBayes([2]).fit([["a"], ["b"]] * 10, duration=[1, 2, 3, 4] * 5)
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     survival = model.predict_survival([["c"]], [2])
    >>> caught[0].category is InputWarning
    True
    """


class FitWarning(UserWarning):
    """Issued when an estimate is on the boundary, or the optimiser or sampler has not converged.

    Examples
    --------
    Each level has no rows in one class, so the MCCCLE lies on the boundary.

    >>> import warnings
    >>> from bayes_cnb import CensoredNaiveBayes, FitWarning
    >>> model = CensoredNaiveBayes([1], prior="flat")
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     model = model.fit([["a"], ["b"]] * 5, duration=[1, 2] * 5)
    >>> caught[0].category is FitWarning
    True
    """


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning attributed to the first stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def check_limit(count: int, max_count: int, noun: str, remedy: str) -> None:
    """Raise `InputError` if `count` exceeds `max_count`. `noun` is a plural, such as "classes"."""
    if count > max_count:
        raise InputError(f"at most {max_count:,} {noun} are supported: found {count:,}. {remedy}")


def format_invalid_values(values: Any) -> str:
    """Return the first value of a Series and its index, as "found -3 in row 17 (and 2 more)"."""
    value = values.iloc[0]
    if values.isna().iloc[0]:
        value_text = "an empty value"
    elif isinstance(value, float):
        value_text = f"{value:.15g}"
    else:
        value_text = repr(value) if isinstance(value, str) else str(value)
    suffix = f" (and {len(values) - 1:,} more)" if len(values) > 1 else ""
    return f"found {value_text} in row {values.index[0]}{suffix}"


def format_list(items: Iterable[object], max_count: int = 8, quote: bool = True) -> str:
    """Return the first `max_count` items joined by commas, followed by the number omitted."""
    texts = [repr(str(item)) if quote else str(item) for item in items]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix
