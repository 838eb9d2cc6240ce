"""Options that commands share. Each dataclass field is an option, and its docstring is the help."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Group, Parameter, Token, validators

import bayes_cnb
from bayes_cnb._runtime.errors import InputError, format_list

if TYPE_CHECKING:
    from bayes_cnb.spells.rules import Rules


def print_message(message: str) -> None:
    """Print `message` to standard error, after the program's name."""
    print(f"bayes-cnb: {message}", file=sys.stderr)


def make_exclusive_group(title: str) -> Parameter:
    """Return the annotation that makes a group of options mutually exclusive."""
    return Parameter(group=Group(title, validator=validators.mutually_exclusive))


def _parse_names(type_hint: type, tokens: Sequence[Token]) -> list[str]:
    """Return the comma-separated values. A value that contains a comma needs double quotes."""
    rows = csv.reader((token.value for token in tokens), skipinitialspace=True)
    return [name.strip() for row in rows for name in row]


def _parse_numbers(type_hint: type, tokens: Sequence[Token]) -> list[float]:
    return [float(text) for text in _parse_names(type_hint, tokens)]


def _split_outside_quotes(text: str, separator: str) -> list[str]:
    parts = re.split(rf'[{separator}](?=[^"]*(?:"[^"]*"[^"]*)*$)', text)
    return [part.strip() for part in parts]


def _parse_exits(type_hint: type, tokens: Sequence[Token]) -> list[tuple[str, list[str]]]:
    """Return (name, codes) pairs. In "job=full+part,training", the first exit has two codes."""
    exits = []
    for text in _split_outside_quotes(",".join(token.value for token in tokens), ","):
        name, *definition = _split_outside_quotes(text, "=")
        codes = _split_outside_quotes("=".join(definition), "+") if definition else [name]
        exits.append((name.strip('"'), [code.strip('"') for code in codes]))
    if len(dict(exits)) < len(exits):
        raise ValueError("Name each exit once, and join its codes with +.")
    return exits


Names = Annotated[list[str] | None, Parameter(converter=_parse_names, metavar="A,B")]
Numbers = Annotated[list[float] | None, Parameter(converter=_parse_numbers, metavar="X,Y")]
Count = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32), metavar="N")]
Column = Annotated[str | None, Parameter(metavar="COLUMN")]
Date = Annotated[str | None, Parameter(metavar="DATE")]
Model = Annotated[Path, Parameter(help="A model file from `fit`.")]
File = Annotated[Path, Parameter(help="A table: CSV, TSV, Excel, Parquet, Stata, SAS or SPSS.")]
Output = Annotated[Path, Parameter(alias="-o", help="The file to write.")]
TableOutput = Annotated[
    Path | None, Parameter(alias="-o", help=".csv, .tsv, .xlsx or .parquet; else CSV is printed.")
]
Times = Annotated[
    Numbers,
    Parameter(help="Horizons from the start of the spell; by default chosen from the data."),
]


@Parameter(name="*", group="When the file is ambiguous")
@dataclass(frozen=True)
class FileOptions:
    """Each option sets the field of the same name in `TableFile`."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark."""
    date_order: Literal["dmy", "mdy", "ymd", "excel"] | None = None
    """The order of day, month and year."""
    encoding: str | None = None
    """The text encoding, such as cp1250; UTF-8 is detected."""
    sheet: str | None = None
    """The workbook's sheet that holds the table."""
    missing: Annotated[Names, Parameter(allow_leading_hyphen=True)] = None
    """Placeholders for a missing value, such as 1900-01-01; age=99 is for one column."""

    def open_table(
        self, path: Path, columns: Sequence[str] | None = None, exclude: Sequence[str] = ()
    ) -> bayes_cnb.TableFile:
        """Return the file at `path`, to be read with these options."""
        return bayes_cnb.TableFile(path, columns=columns, exclude=exclude, **_get_set_options(self))


@Parameter(name="*", group="Spells, from durations or from dates; a model stores these")
@dataclass(frozen=True)
class SpellOptions:
    """Each option sets the field of the same name in `Durations` or `Dates`."""

    duration: Column = None
    """The observed duration of the spell."""
    duration_upper: Column = None
    """With --duration: the event lies after the duration, and by this; empty if it is exact."""
    event: Column = None
    """With --duration: 1, true or yes if it ended then; or a code."""
    entry: Column = None
    """With --duration: the duration at which observation began."""
    start: Column = None
    """The start date."""
    end: Column = None
    """With --start: the end date, empty while the spell runs."""
    last_seen: Column = None
    """With --start: the last date known to be running, if exits are learnt of only later."""
    exit: Column = None
    """With --start: the exit code. With none, every end is the event."""
    extract_date: Date = None
    """With --start: running spells are censored here."""
    window_start: Date = None
    """With --start: spells already running then enter late."""
    event_codes: Names = None
    """The codes that mean the event."""
    exits: Annotated[list[Any] | None, Parameter(converter=_parse_exits, metavar="A=X+Y,B")] = None
    """Competing exits, in place of --event-codes: codes, or a name for several. Put double quotes
    around a code with a comma: '"moved, abroad",job'. With --exits 1,2 the code 0 censors."""
    censor_codes: Names = None
    """The codes that censor; any other code stops the run."""
    continue_codes: Names = None
    """With --start and --id: the codes after which the spell continues in the next row."""
    weight: Column = None
    """A survey weight, or the number of spells that the row represents."""
    sampling_weights: bool | None = None
    """Take whole-number weights as sampling weights; the default with --id."""
    frequency_weights: bool | None = None
    """Take whole-number weights as counts, even if the rows look like single people."""
    id: Column = None
    """The person's identifier; one person's dated spells must not overlap."""
    unit: str | None = None
    """Minutes, hours, days (the default for dates), weeks, months or years."""
    time_zone: str | None = None
    """With --start: the zone of local times, such as Europe/Oslo; by default the start's."""
    birth: Column = None
    """With --start: the date of birth, which gives the age at the start."""
    derive: Names = None
    """With --start: add the features of season, history, or both."""
    register_start: Date = None
    """For history: from when the file holds every spell; by default its first start."""
    half_life: float | None = None
    """With --start: in a fit, time at risk this many units ago counts half."""
    set_aside: Path | None = None
    """Exclude invalid rows, and write them to this file with their reasons."""
    trust_spells: bool | None = None
    """Skip the checks that the spells are plausible."""

    def build_rules(self, file_options: FileOptions, model_rules: Rules | None = None) -> Rules:
        """Return the rules that these options specify, with defaults from `model_rules`."""
        options = _get_set_options(self)
        if file_options.missing:
            options["missing"] = file_options.missing
        if options.pop("frequency_weights", False):
            if self.sampling_weights:
                raise InputError("give --sampling-weights or --frequency-weights, not both.")
            options["sampling_weights"] = False
        if self.exits:
            options["exits"] = dict(self.exits)

        rules_class: Any
        if self.duration or (isinstance(model_rules, bayes_cnb.Durations) and not self.start):
            rules_class, required_names = bayes_cnb.Durations, ["duration", "event"]
        elif self.start or model_rules:
            rules_class, required_names = bayes_cnb.Dates, ["start", "end", "extract_date"]
            if file_options.date_order:
                options["date_order"] = file_options.date_order
        else:
            raise InputError(
                "the spells' columns are not specified. Give --duration and --event, "
                "or --start, --end and --extract-date."
            )
        if invalid_names := sorted(options.keys() - {field.name for field in fields(rules_class)}):
            raise InputError(
                f"{_format_flags(invalid_names)} cannot be combined with --{required_names[0]}. "
                "Use durations or dates, not both."
            )

        if model_rules is not None and type(model_rules) is rules_class:
            base_rules = model_rules if self.extract_date else model_rules.copy_for_new_table()
            options.setdefault("set_aside", bool(model_rules.set_aside))
            return replace(base_rules, **options)
        if missing_names := [name for name in required_names if name not in options]:
            raise InputError(f"reading these spells also needs {_format_flags(missing_names)}.")
        if model_rules is not None and model_rules.unit is not None:
            options.setdefault("unit", model_rules.unit)
        return rules_class(**options)


def _get_set_options(options: FileOptions | SpellOptions) -> dict[str, Any]:
    """Return the fields of `options` that are not None."""
    return {name: value for name, value in asdict(options).items() if value is not None}


def _format_flags(names: Iterable[str]) -> str:
    return format_list((f"--{name.replace('_', '-')}" for name in names), quote=False)
