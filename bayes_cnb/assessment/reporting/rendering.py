"""Render the HTML templates, and format the values that both pages show."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterable
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.output import validate_output_path, write_bytes
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.spells.spells import CENSORED, ENDED, count_rows


def validate_page_path(path: str | Path | None) -> None:
    """Raise `InputError` if `path` cannot be written, or has the suffix of another format."""
    if path is None:
        return
    if Path(path).suffix.lower() not in ("", ".html", ".htm"):
        raise InputError(
            f"cannot write {path}: the page is HTML. End the name in .html; "
            "for a PDF, print the page from a browser."
        )
    validate_output_path(path)


def render_page(
    template_name: str, fitted: Fitted, name: str | None, path: str | Path | None, **context: object
) -> str:
    """Render a template about the model `name`, with autoescaping, and write it to any `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bayes_cnb.assessment.reporting", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_number=_format_number,
        percent=format_percent,
        long_date=_format_long_date,
        join_phrases=join_phrases,
        records=lambda table: table.to_dict("records"),
        data_uri=_encode_data_uri,
    )
    model = {
        "name": name,
        "checksum": hashlib.sha256(fitted.tables.tobytes()).hexdigest()[:8],
        "spell_count": count_rows(fitted.account, ENDED, CENSORED),
        "extract_date": getattr(fitted.rules, "extract_date", None),
    }
    page = environment.get_template(template_name).render(context, model=model, fitted=fitted)
    if path is not None:
        write_bytes(page.encode(), path)
    return page


def format_percent(value: float) -> str:
    """Return a fraction as a whole percentage. Only 0 and 1 give "0%" and "100%"."""
    if 0 < value < 0.01:
        return "under 1%"
    if 0.99 < value < 1:
        return "over 99%"
    return _format_number(value, "z.0%")


def _format_long_date(day: object) -> str:
    """Return a date, or its ISO text, as "29 June 2025", followed by any time of day."""
    timestamp = pd.Timestamp(str(day))
    time_of_day = "" if timestamp == timestamp.normalize() else f" at {timestamp:%H:%M}"
    return f"{timestamp.day} {timestamp.month_name()} {timestamp.year}{time_of_day}"


def join_phrases(phrases: Iterable[str], conjunction: str = "and") -> str:
    """Return "a, b and c"."""
    *leading, last = phrases
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def _format_number(value: float, format_spec: str) -> str:
    return "–" if pd.isna(value) else format(value, format_spec)


def _encode_data_uri(figure: Figure) -> str:
    """Return the figure as an SVG data URI, with text elements that the browser renders."""
    buffer = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
