"""The commands that assess a model on data: `evaluate`, `diagnose`, `report` and `drift`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import bayes_cnb
from bayes_cnb import assessment
from bayes_cnb._runtime.errors import InputError
from bayes_cnb.cli.options import (
    Date,
    File,
    FileOptions,
    Model,
    Names,
    Numbers,
    Output,
    SpellOptions,
    TableOutput,
    Times,
    make_exclusive_group,
    print_message,
)

if TYPE_CHECKING:
    import pandas as pd

    from bayes_cnb.spells.rules import Rules

_REFIT_GROUP = make_exclusive_group("Refit the model")
_DRIFT_STATUS = 3
_FORMAT_SPECS = {"time": "g", "rows": ".0f", "share": "g", "half_life": "g"}
_TABLE_TITLES = {
    "dates": "Each date of the back-test",
    "exits": "Each exit: predicted incidence against Aalen-Johansen",
    "calibration": "Calibration: predicted and observed shares, in groups of similar risk",
    "capacity": "Capacity: help the top share by predicted chance",
    "baselines": "The model beside the rules that it would replace",
    "half_lives": "Half-lives, after a first row with none: fit with the chosen one (--half-life)",
}


Groupings = Annotated[
    Names, Parameter(help="Columns to compare groups of; sex+region crosses two.")
]


@Parameter(name="*")
@dataclass(frozen=True)
class EvaluationOptions:
    """Each option sets the parameter of the same name in `assessment.report`."""

    times: Times = None
    ahead: bool = False
    """Count the times from entry. A back-test then uses that day's running spells."""
    target: Annotated[str | None, Parameter(metavar="EXIT")] = None
    """Evaluate and rank by this exit, not by survival."""
    by: Groupings = None
    share: float = 0.2
    """The share of people who get help."""
    back_test: Annotated[Names, Parameter(metavar="DATE,DATE"), _REFIT_GROUP] = None
    """On the data as of each date; evaluate on later spells."""


@Parameter(name="*")
@dataclass(frozen=True)
class DiagnosisOptions:
    """Each option sets the parameter of the same name in `assessment.diagnose`."""

    times: Times = None
    by: Groupings = None
    tolerance: float = 0.02
    """The smallest gap to report; 0.02 is two percentage points."""
    sensitivity: bool = False
    """Add prior sensitivity; needs the training rows."""
    loo: bool = False
    """Add PSIS-LOO; needs the training rows."""
    compare: Annotated[list[str] | None, Parameter(consume_multiple=1, metavar="MODEL")] = None
    """Rank these models and the first by PSIS-LOO."""
    plots: Path | None = None
    """Write the figures to this directory, as PNG."""


def evaluate(
    model: Model,
    file: File,
    /,
    *,
    options: EvaluationOptions = EvaluationOptions(),
    shares: Numbers = None,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    folds: Annotated[int | None, _REFIT_GROUP] = None,
    choose_half_life: bool = False,
    spell_options: SpellOptions = SpellOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Evaluate a model on new spells, by cross-validation or by a back-test.

    Example: bayes-cnb evaluate model.nc register.csv --back-test 2023-12-31 --ahead --times 180

    Parameters
    ----------
    shares
        The capacities to evaluate; by default 0.1,0.2,0.3.
    as_json
        Print JSON.
    folds
        By cross-validation, with this many folds.
    choose_half_life
        With --back-test: also try fits that favour recent time, and report the best.
    """
    if choose_half_life and not options.back_test:
        raise InputError("--choose-half-life needs a back-test. Give --back-test a recent date.")
    estimator, table, rules = _open_inputs(model, file, options.by, spell_options, file_options)
    dates = options.back_test
    horizons: dict[str, Any] = {"times": options.times, "ahead": options.ahead}
    if folds is not None:
        evaluation = assessment.cross_validate(estimator, table, rules, folds=folds, **horizons)
    elif dates:
        evaluation = assessment.back_test(estimator, table, dates, rules, **horizons)
    else:
        evaluation = assessment.evaluate(estimator, table, rules, **horizons)
    evaluation = evaluation.for_exit(options.target)
    tables = evaluation.tables(shares) if shares else evaluation.tables()
    group_tables = {name: evaluation.groups(name, options.share) for name in options.by or ()}
    if choose_half_life and dates:
        tables["half_lives"] = assessment.choose_half_life(
            estimator, table, dates, rules, times=evaluation.horizons, ahead=options.ahead
        )

    if as_json:
        results = evaluation.to_dict() | tables | {"groups": group_tables}
        text = json.dumps(results, default=lambda frame: frame.to_dict("records"))
        print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1))  # NaN is null
        return
    print(evaluation)
    for name, metric_table in tables.items():
        _print_table(_TABLE_TITLES[name], metric_table)
    for name, group_table in group_tables.items():
        title = f"Groups by {name}, when the top {options.share:.0%} get help; a gap exceeds chance"
        _print_table(title, group_table)


def diagnose(
    model: Model,
    file: File,
    /,
    *,
    options: DiagnosisOptions = DiagnosisOptions(),
    spell_options: SpellOptions = SpellOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Check the goodness of fit: compare observed with posterior predictive survival.

    Example: bayes-cnb diagnose model.nc spells.csv --by ui --plots figures
    """
    estimator, table, rules = _open_inputs(model, file, options.by, spell_options, file_options)
    other_models = {path: bayes_cnb.load(path) for path in options.compare or ()}
    arguments: dict[str, Any] = asdict(options) | {"compare": other_models}
    diagnosis = assessment.diagnose(estimator, table, rules, name=str(model), **arguments)
    print(diagnosis)
    if options.plots:
        print_message(f"saved {len(diagnosis.plots)} figures in {options.plots}")


def report(
    model: Model,
    file: File,
    /,
    *,
    output: Output,
    options: EvaluationOptions = EvaluationOptions(),
    folds: Annotated[int, _REFIT_GROUP] = 5,
    spell_options: SpellOptions = SpellOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Write one HTML page that reports a model's performance.

    Example: bayes-cnb report model.nc register.csv --back-test 2023-12-31 -o report.html

    Parameters
    ----------
    folds
        By cross-validation, if the file holds the training rows; 0 does not refit.
    """
    inputs = _open_inputs(model, file, options.by, spell_options, file_options)
    assessment.report(*inputs, path=output, folds=folds, name=model.name, **asdict(options))
    print_message(f"saved {output}")


def drift(
    model: Model,
    file: File,
    /,
    *,
    since: Date = None,
    until: Date = None,
    limit: float = 0.1,
    by: Names = None,
    flows: Path | None = None,
    fail: bool = False,
    set_aside: bool = False,
    trust_spells: bool = False,
    output: TableOutput = None,
    file_options: FileOptions = FileOptions(),
) -> int:
    """Test whether a file's features, entries and exits differ from what the model expects.

    Example: bayes-cnb drift model.nc register.csv --since 2024-10-01 --fail

    Parameters
    ----------
    since
        Compare only the spells that started on or after this date.
    until
        Compare only the spells that started on or before this date.
    limit
        The population stability index above which a feature has drifted.
    by
        Compare the entries and exits of each group too.
    flows
        Write the actual and expected entries and exits by month to this table.
    fail
        Exit with status 3 if anything has drifted, to stop a scheduled job.
    set_aside
        Omit an invalid or repeated row from the entries and exits, instead of stopping.
    trust_spells
        Skip the checks that the spells are plausible, and that earlier rows are included.
    """
    estimator, table = bayes_cnb.load(model), file_options.open_table(file, columns=[])
    options: dict[str, Any] = {"set_aside": set_aside, "trust_spells": trust_spells}
    options |= {"by": by, "since": since, "until": until}
    drift_table = assessment.drift(estimator, table, limit=limit, **options)
    if flows:
        flow_table = assessment.compare_flows(estimator, table, **options)
        bayes_cnb.write_table(flow_table, flows)
    bayes_cnb.write_table(drift_table.round(4), output)
    print_message(drift_table.attrs["verdict"])
    return _DRIFT_STATUS if fail and drift_table["drifted"].any() else 0


def _open_inputs(
    model: Path, file: Path, by: Names, spell_options: SpellOptions, file_options: FileOptions
) -> tuple[bayes_cnb.CensoredNaiveBayes, bayes_cnb.TableFile, Rules]:
    """Return the model, the file and the rules that read its spells.

    The file selects only the columns in `by`. The library adds those that the model needs.
    """
    estimator = bayes_cnb.load(model)
    rules = spell_options.build_rules(file_options, estimator.fitted.rules)
    table = file_options.open_table(file)
    columns: list[str] = []
    for grouping in by or ():
        columns += [grouping] if grouping in table.names else map(str.strip, grouping.split("+"))
    return estimator, replace(table, columns=columns), rules


def _print_table(title: str, table: pd.DataFrame) -> None:
    """Print `table`, with each interval in brackets after its estimate."""
    cells = table.astype(object).where(table.notna(), "")
    for name in table.select_dtypes("number"):
        format_spec = _FORMAT_SPECS.get(str(name), "z.3f")
        cells[name] = [
            value if value == "" else format(value, format_spec) for value in cells[name]
        ]
    for name in table:
        prefix = f"{name}_".removeprefix("observed_")
        if f"{prefix}lower" in table:
            lower, upper = cells.pop(f"{prefix}lower"), cells.pop(f"{prefix}upper")
            cells[name] += (" [" + lower + ", " + upper + "]").where(lower != "", "")
    print(f"\n{title}\n{cells.to_string(index=False)}")
