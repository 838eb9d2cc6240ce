"""The commands that apply a fitted model: to each row, to sums and averages of rows, or in SQL."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import bayes_cnb
from bayes_cnb import assessment
from bayes_cnb._runtime.errors import InputError
from bayes_cnb.cli.options import (
    Column,
    Count,
    Date,
    File,
    FileOptions,
    Model,
    Names,
    Numbers,
    SpellOptions,
    TableOutput,
    Times,
    make_exclusive_group,
    print_message,
)

if TYPE_CHECKING:
    import pandas as pd

_EARLIEST_DATE = "1900-01-01"
_ELAPSED_GROUP = make_exclusive_group("For spells that are already running")
_BANDS_GROUP = make_exclusive_group(
    "Risk bands, by the probability at the longest time; ties take the higher risk"
)


@Parameter(name="*")
@dataclass(frozen=True)
class ElapsedOptions:
    """The options that give the elapsed time of running spells."""

    as_of: Annotated[Date, _ELAPSED_GROUP] = None
    """Condition on the time from the start date to this date."""
    elapsed: Annotated[Column, _ELAPSED_GROUP] = None
    """Condition on the time in this column."""
    start: Column = None
    """With --as-of: the start date; by default as in the fit."""
    set_aside: bool = False
    """With --as-of: skip an invalid or repeated row instead of stopping."""
    trust_spells: bool = False
    """Skip the checks that the spells are plausible, and that earlier rows are included."""


Ids = Annotated[Names, Parameter(help="Columns to carry through; by default the model's id.")]
Ahead = Annotated[bool, Parameter(help="For running spells: count the horizons from now.")]
Running = Annotated[bool, Parameter(help="With --as-of: write only the spells that were running.")]
Measure = Literal["survival", "incidence", "rmst", "hazard", "cumulative_hazard"]
Contrast = Literal["difference", "rmst_difference", "hazard_ratio", "cumulative_hazard_ratio"]
Exit = Annotated[
    str | None,
    Parameter(name="--target", metavar="EXIT", help="Measure this exit, not all exits together."),
]
Elapsed = Annotated[float | None, Parameter(help="Condition on lasting past this time.")]
Interval = Annotated[float, Parameter(help="The probability of each interval.")]
Plot = Annotated[Path | None, Parameter(help="Draw the result in this .png, .svg or .pdf file.")]


@Parameter(name="*")
@dataclass(frozen=True)
class ForecastOptions:
    """Each option sets the parameter of the same name in `CensoredNaiveBayes.forecast`."""

    times: Times = None
    ahead: Ahead = False
    interval: float | None = None
    """Add posterior intervals, such as 0.9, for the remaining duration too."""
    remaining: bool = False
    """Add the median and restricted mean remaining duration, as running spells always do."""
    limit: float | None = None
    """The duration that restricts the mean; by default the follow-up."""
    shares: Annotated[Numbers, _BANDS_GROUP] = None
    """0.1,0.3 gives the top 10%, the next 20% and the rest."""
    thresholds: Annotated[Numbers, _BANDS_GROUP] = None
    """Band 1 is at or above the highest."""
    target: str | None = None
    """Band by the incidence of this exit, not by survival."""
    id: Ids = None


def predict(
    model: Model,
    file: File,
    /,
    *,
    forecast_options: ForecastOptions = ForecastOptions(),
    output: TableOutput = None,
    running: Running = False,
    elapsed_options: ElapsedOptions = ElapsedOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Predict each person's survival probability, and the incidence of each exit.

    Example: bayes-cnb predict model.nc people.csv --times 6,13,26 --interval 0.9
    """
    estimator, table = bayes_cnb.load(model), file_options.open_table(file)
    options = asdict(forecast_options) | asdict(elapsed_options)
    estimator.forecast(table, output=output or "-", running=running, **options)


def explain(
    model: Model,
    file: File,
    /,
    *,
    time: Annotated[float | None, Parameter(alias="--times")] = None,
    ahead: Ahead = False,
    target: str | None = None,
    top: Count | None = None,
    person: Annotated[str | None, Parameter(metavar="ID")] = None,
    state: Annotated[str | None, Parameter(metavar="WORDS")] = None,
    id: Ids = None,
    output: TableOutput = None,
    running: Running = False,
    elapsed_options: ElapsedOptions = ElapsedOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Attribute each person's risk to their features.

    Example: bayes-cnb explain model.nc people.csv --time 13 --id person --top 3

    Parameters
    ----------
    time
        The horizon; by default the median event time.
    target
        Explain the incidence of this exit, not survival.
    top
        Add this number of each person's largest contributions, as sentences.
    person
        Write a printable page about this person to -o, which ends in .html.
    state
        On that page, the words after "still", such as "in hospital"; by default registered.
    """
    estimator, table = bayes_cnb.load(model), file_options.open_table(file)
    options = asdict(elapsed_options)
    options.update(ahead=ahead, target=target, id=id)
    if top is not None:
        options["top"] = top
    if output and output.suffix.lower() in (".html", ".htm"):
        options.update(person=person, name=model.name, state=state or "registered")
        assessment.person_page(estimator, table, time, path=output, **options)
        print_message(f"saved {output}")
    elif person is None and state is None:
        estimator.explain(table, time, output=output or "-", running=running, **options)
    else:
        raise InputError("--person and --state are for a page. Name it, as in -o person.html.")


def caseload(
    model: Model,
    file: File,
    /,
    *,
    times: Annotated[Names, Parameter(metavar="X,Y")] = None,
    by: Names = None,
    interval: float = 0.9,
    entrants: Annotated[Names, Parameter(metavar="HOW")] = None,
    hazard_ratio: Annotated[Names, Parameter(metavar="RATIO")] = None,
    flows: bool = False,
    total: bool = False,
    back_test: Annotated[Names, Parameter(metavar="DATES")] = None,
    plot: Plot = None,
    output: TableOutput = None,
    elapsed_options: ElapsedOptions = ElapsedOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Forecast the number of spells that are running, that enter, and that take each exit.

    Example: bayes-cnb caseload model.nc register.csv --as-of 2024-12-31 --times 90,180 --by office

    Parameters
    ----------
    times
        Horizons from now, or dates.
    by
        Count each combination of these columns' values separately.
    interval
        The probability that the count falls inside its interval.
    entrants
        Add entrants: forecast, last-year, a number per unit of time, or DATE=N,... for N a month
        from each date's month onwards.
    hazard_ratio
        A scenario: 0.8 slows every exit by 20%, 2025-03-01=0.8 from that date, and job=0.8 or
        job:2025-03-01=0.8 one exit. Separate several by commas.
    flows
        Give each period's opening stock, entries and exits, not the exits since now.
    total
        With --by: add the total of the groups.
    back_test
        Refit as of these past dates, and compare the forecasts with the actual counts. --as-of is
        then the file's extract date.
    """
    estimator, table = bayes_cnb.load(model), file_options.open_table(file)
    horizons = times and [*map(_parse_number, times)]
    options: dict[str, Any] = {"by": by, "interval": interval}
    if entrants:
        options["entrants"] = _parse_entrants(entrants)
    if back_test:
        if hazard_ratio or flows or total:
            raise InputError("--back-test takes no --hazard-ratio, --flows or --total.")
        rules: Any = estimator.fitted.rules
        if elapsed_options.as_of and hasattr(rules, "extract_date"):
            options["rules"] = replace(rules, extract_date=elapsed_options.as_of)
        counts = assessment.back_test_caseload(estimator, table, back_test, horizons, **options)
        print_message(counts.attrs["verdict"])
    else:
        options.update(asdict(elapsed_options), cumulative=not flows, total=total)
        if hazard_ratio:
            options["hazard_ratio"] = _parse_hazard_ratio(hazard_ratio, estimator.exits_)
        counts = estimator.caseload(table, horizons, **options)
    if plot:
        draw = assessment.plot_caseload_back_test if back_test else assessment.plot_caseload
        draw(counts, plot)
    bayes_cnb.write_table(counts, output)
    if counts.attrs["note"]:
        print_message(f"note: {counts.attrs['note']} To count them, fit with --exits.")


def _parse_entrants(items: list[str]) -> object:
    """Return a keyword or a rate, or a Series from items of the form DATE=N."""
    import pandas as pd  # not at the top, so that --help starts quickly

    from bayes_cnb.io.dates import parse_date

    if len(items) == 1 and "=" not in items[0]:
        return _parse_number(items[0])
    dates, _, counts = zip(*(item.partition("=") for item in items), strict=True)
    index = pd.DatetimeIndex([parse_date(day, "each DATE in --entrants DATE=N") for day in dates])
    return pd.Series([*map(_parse_number, counts)], index)


def _parse_hazard_ratio(items: list[str], exits: Sequence[str]) -> object:
    """Return the scenario of items such as 0.8, DATE=0.8, EXIT=0.8 and EXIT:DATE=0.8."""
    import pandas as pd

    ratios: dict[str, dict[str, object]] = {}
    for item in items:
        key, _, ratio = item.rpartition("=")
        exit, _, day = key.rpartition(":")
        if key in exits or (not exit and key[:1].isalpha()):
            exit, day = key, ""
        for name in [exit] if exit else exits or [""]:
            ratios.setdefault(name, {})[day or _EARLIEST_DATE] = _parse_number(ratio)
    scenario = {
        name: values[_EARLIEST_DATE] if [*values] == [_EARLIEST_DATE] else pd.Series(values)
        for name, values in ratios.items()
    }
    return scenario[""] if [*scenario] == [""] else scenario


def marginal(
    model: Model,
    file: File,
    /,
    *,
    times: Times = None,
    measure: Measure = "survival",
    by: Names = None,
    exit: Annotated[Exit, Parameter(alias="--exit")] = None,
    elapsed: Elapsed = None,
    interval: Interval = 0.9,
    plot: Plot = None,
    output: TableOutput = None,
    file_options: FileOptions = FileOptions(),
) -> None:
    """Average the predicted curves over a table, or over its groups.

    Example: bayes-cnb marginal model.nc people.csv --by region --plot survival.png

    Parameters
    ----------
    measure
        rmst is the mean duration, restricted to each time.
    by
        Average each combination of these columns' values separately.
    """
    result = bayes_cnb.load(model).predict_marginal(
        file_options.open_table(file), times, measure, by, exit, interval, elapsed=elapsed
    )
    _write_result(result, output, plot)


def contrast(
    model: Model,
    file: File,
    /,
    *,
    feature: str,
    times: Times = None,
    reference: str | None = None,
    levels: Annotated[Names, Parameter(allow_leading_hyphen=True)] = None,
    measure: Literal[Contrast, Measure] = "difference",
    exit: Exit = None,
    elapsed: Elapsed = None,
    interval: Interval = 0.9,
    plot: Plot = None,
    output: TableOutput = None,
    spell_options: SpellOptions = SpellOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Compare the levels of a feature, adjusted for the other features.

    Example: bayes-cnb contrast model.nc trial.csv --feature arm --reference placebo --times 365

    Parameters
    ----------
    feature
        The feature whose levels or values are compared.
    reference
        By default the first level, or a number's lower quartile.
    levels
        By default the other levels, or a number's upper quartile.
    measure
        A difference or a ratio is against the reference. The others give adjusted curves.
    """
    estimator = bayes_cnb.load(model)
    result = assessment.estimate_contrast(
        estimator,
        file_options.open_table(file, columns=[]),
        feature,
        times,
        reference=reference,
        levels=levels,
        measure=measure,
        exit=exit,
        interval=interval,
        elapsed=elapsed,
        y=spell_options.build_rules(file_options, estimator.fitted.rules),
    )
    _write_result(result, output, plot)
    if reference is None:
        print_message(f"the reference is {result.attrs['reference']}")


def _write_result(result: pd.DataFrame, output: Path | None, plot: Path | None) -> None:
    if plot:
        assessment.plot_marginal(result, plot)
    bayes_cnb.write_table(result, output)
    if result.attrs["note"]:
        print_message(f"note: {result.attrs['note']}")


def export(
    model: Model,
    /,
    *,
    times: Times = None,
    sql: Annotated[str | None, Parameter(metavar="DIALECT")] = None,
    table: Annotated[str | None, Parameter(metavar="NAME")] = None,
    elapsed: Column = None,
    ahead: bool = False,
    id: Names = None,
    time_zone: Annotated[str | None, Parameter(metavar="ZONE")] = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
) -> None:
    """Write the model as a scoring table, or as one SQL query.

    Example: bayes-cnb export model.nc --times 6,13 --sql postgres -o scoring.sql

    Parameters
    ----------
    sql
        Write a SELECT for postgres, sqlserver, oracle, duckdb or sqlite.
    table
        With --sql: the table or view to score; by default people.
    elapsed
        With --sql: condition on the time in this column, or on this number.
    ahead
        With --elapsed: count the horizons from now.
    id
        With --sql: the columns to carry through; by default all.
    time_zone
        With --sql: the zone in which a TIMESTAMPTZ is read; by default the model's.
    output
        The query's file, or .csv, .tsv, .xlsx or .parquet for the table; else it is printed.
    """
    if sql is None:
        if table or elapsed or ahead or id or time_zone:
            raise InputError(
                "--table, --elapsed, --ahead, --id and --time-zone are for SQL. Give --sql too."
            )
        bayes_cnb.write_table(assessment.scoring_table(bayes_cnb.load(model), times), output)
        return
    options: dict[str, Any] = {"ahead": ahead, "id": id, "time_zone": time_zone, "output": output}
    query = bayes_cnb.load(model).to_sql(
        times, table or "people", sql, _parse_number(elapsed), **options
    )
    if output is None:
        print(query)


def _parse_number(text: str | None) -> Any:
    """Return `text` as a number if it is one, and otherwise unchanged."""
    try:
        return text and float(text)
    except ValueError:
        return text
