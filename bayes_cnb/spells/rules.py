"""The public rules, `Durations` and `Dates`, and the reader of any form of outcome arguments."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_cnb._runtime.errors import InputError
from bayes_cnb.io.columns import encode_labels, get_column, normalize_label
from bayes_cnb.io.frames import is_batched, map_batches, to_frame
from bayes_cnb.io.table import TableFile
from bayes_cnb.spells.parsing import OutcomeColumns, align_exit_labels, read_durations
from bayes_cnb.spells.schema import DateSchema, DurationSchema
from bayes_cnb.spells.source import SpellSource
from bayes_cnb.spells.spells import SpellBatch
from bayes_cnb.spells.time_units import infer_unit

type Rules = Durations | Dates

type Column = ArrayLike | str | None  # a value for each row, or the name of a column

_NO_COLUMNS = OutcomeColumns()


@dataclass(frozen=True)
class Durations(DurationSchema):
    """Rules that define spells by a column of durations.

    Parameters
    ----------
    duration : str
        The column of observed durations, as numbers or timedeltas.
    event : str, optional
        The column of event indicators: 1/0, true/false or yes/no, or else the codes listed below.
        If omitted, every spell ended.
    entry : str, optional
        The column of delayed-entry times: the time elapsed when observation began.
    unit : str, optional
        The time unit of the durations. Timedeltas are converted to it, by default to days.
    duration_upper : str, optional
        For interval censoring, the column of upper bounds: the event lies in (`duration`,
        `duration_upper`]. A missing value changes nothing.
    event_codes, censor_codes : list, optional
        The codes that mean the event, and those that censor. Any other code is an error.
    exits : list or dict, optional
        Instead of `event_codes`, up to 12 competing exits: their codes, or a name for each list
        of codes. With no `censor_codes`, an empty code means censored, and so does 0 if the
        exits are numbered from 1.
    weight : str, optional
        The column of weights: survey weights, or the number of spells that each row represents.
    sampling_weights : bool, optional
        Whether integer weights are sampling weights or counts. By default they are sampling weights
        with `id` and counts without, and a fit raises if the rows then look like single people.
    id : str, optional
        The column that identifies the person.
    missing : list, optional
        Placeholder values to treat as missing, in any column.
    set_aside : bool or path
        Exclude invalid rows instead of raising an error. If a path, write them and their reasons
        to that file.
    trust_spells : bool
        Skip the plausibility checks.

    Examples
    --------
    >>> import pandas as pd
    >>> from bayes_cnb import Durations
    >>> table = pd.DataFrame({"weeks": [3, 8, 5], "status": ["job", "running", "training"]})
    >>> rules = Durations("weeks", "status", exits=["job", "training"], censor_codes=["running"])
    >>> rules.read(table).spells.event.tolist()
    [True, False, True]
    """

    def read(self, frame: pd.DataFrame) -> SpellBatch:
        """Return the rows of `frame` that define a spell, their spells, and the row account."""
        return SpellSource.from_table(frame, self).batch


@dataclass(frozen=True)
class Dates(DateSchema):
    """Rules that define spells by start dates, end dates and exit codes.

    Parameters
    ----------
    start, end : str
        The columns of dates. The end is empty while the spell runs.
    extract_date : str or date
        Spells that were running on this day are censored there.
    exit : str, optional
        The column of exit codes. If omitted, every end date is an event.
    window_start : str or date, optional
        Spells that began before this day have delayed entry on it.
    unit : {"days", "weeks", "months", "years", "hours", "minutes"}
        Hours and minutes measure the time between timestamps; a date with no time of day is then
        its midnight. The other units count by the calendar, and ignore the time of day.
    date_order : {"dmy", "mdy", "ymd", "excel"}, optional
        The order of the fields, for dates in which it is ambiguous.
    continue_codes : list, optional
        The codes that end an episode, after which the spell continues in the id's next row.
    birth : str, optional
        The column of birth dates or years, which gives the feature `age_at_start`.
    derive : list, optional
        "season" adds the feature `start_month`. "history" adds `past_spells`,
        `days_in_past_spells` and `days_since_last_spell`.
    register_start : str or date, optional
        The day from which the table holds every spell: by default `window_start`, or else the
        earliest start.
    last_seen : str, optional
        For interval censoring, the column of dates on which the spell was last known to be
        running. An event lies after that date and by `end`, and any other spell is censored
        there. A missing value changes nothing.
    half_life : float, optional
        Weight recent calendar time more heavily in a fit: time at risk that lies this many units
        before the extract date has weight 1/2.
    time_zone : str, optional
        The zone, such as "Europe/Stockholm", in which days are counted and timestamps with no zone
        are read; by default that of the start column.
    inherited_date : str, optional
        Set by a fitted model to its own extract date, so that a newer table raises an error and is
        not cut off there. Leave it unset.
    event_codes, censor_codes, exits, weight, sampling_weights, id, missing, set_aside, trust_spells
        As for `Durations`.

    Examples
    --------
    >>> import pandas as pd
    >>> from bayes_cnb import Dates
    >>> table = pd.DataFrame({"start": ["2024-01-01", "2024-10-31"], "end": ["2024-02-01", None]})
    >>> Dates("start", "end", "2024-12-31", unit="months").read(table).spells.duration.tolist()
    [1.0, 2.0]
    """

    def read(self, frame: pd.DataFrame) -> SpellBatch:
        """Return the rows of `frame` that define a spell, their spells, and the row account."""
        return SpellSource.from_table(frame, self).batch


class OutcomeDefaults(NamedTuple):
    """What a fitted model supplies when a call leaves it unspecified."""

    rules: Rules | None = None
    exits: Sequence[str] = ()
    unit: str | None = None


_NO_DEFAULTS = OutcomeDefaults()


@dataclass(frozen=True)
class OutcomeReader:
    """Reads spells by `rules`, or from `values` if `rules` is None."""

    rules: Rules | None
    values: OutcomeColumns = _NO_COLUMNS
    exits: tuple[str, ...] = ()  # the names that `Spells.exit` indexes; empty if that is None
    sampling_weights: bool = False
    unit: str | None = None  # to which timedeltas are converted

    @property
    def columns(self) -> list[str]:
        """The columns of the table that define the spells."""
        if self.rules is not None:
            return self.rules.columns
        return [value for value in self.values if isinstance(value, str)]

    def open_source(self, table: Any) -> SpellSource[Rules]:
        """Open a table of any kind for fitting."""
        if self.rules is not None:
            return SpellSource.from_table(table, self.rules, for_fitting=True)
        frame = to_frame(table).copy(deep=False)
        unit = infer_unit(self.values.resolve_names(frame).duration, self.unit)
        return SpellSource(self.read_frame(frame), None, unit)

    def read_frame(self, frame: pd.DataFrame) -> SpellBatch:
        """Read a table in memory, with exactly one spell for each row that is not left out."""
        if self.rules is not None:
            return self.rules.read(frame)
        columns = self.values.resolve_names(frame)
        duration_name = getattr(columns.duration, "name", None) or "duration"
        schema = Durations(duration_name, "exit", unit=self.unit, exits=self.exits)
        return read_durations(frame, columns, schema)


def resolve_outcome(
    table: Any,
    y: Any = None,
    columns: OutcomeColumns = _NO_COLUMNS,
    defaults: OutcomeDefaults = _NO_DEFAULTS,
    *,
    sampling_weights: bool = False,
) -> OutcomeReader:
    """Return the reader for `y` and `columns`, or for `defaults.rules` if neither is given.

    `y` is a `Durations`, a `Dates`, or scikit-survival's structured array of events and durations.
    If `defaults.exits` is empty, the exit names are the labels that occur in `columns.exit`.
    """
    has_columns = any(value is not None for value in columns)
    if y is None and not has_columns and defaults.rules is not None:
        y = defaults.rules.copy_for_new_table()
    if isinstance(y, Durations | Dates):
        if has_columns:
            raise InputError("give either rules or duration, event and the other outcome keywords.")
        if isinstance(y, Dates) and isinstance(defaults.rules, Dates):
            y = replace(y, register_start=y.register_start or defaults.rules.register_start)
        rules = replace(y, sampling_weights=True) if sampling_weights else y
        return _build_rules_reader(rules, defaults.exits)
    if y is not None:
        if columns.duration is not None or columns.event is not None:
            raise InputError("give either y or duration and event, not both.")
        events, durations = _unpack_structured_array(y)
        columns = columns._replace(duration=durations, event=events)
    if columns.duration is None:
        # scikit-learn's estimator checks require the second half of this message.
        raise InputError(
            "the durations are missing. Pass duration= and event=; without them the model "
            "requires y to be passed, but the target y is None."
        )

    are_names = all(value is None or isinstance(value, str) for value in columns)
    has_equivalent_rules = are_names and (columns.event is None or columns.exit is None)
    if is_batched(table) and not has_equivalent_rules:
        raise InputError(
            "for a file or a Dask DataFrame, give duration, event or exit, and the other "
            "outcome keywords as the names of its columns."
        )
    exits: tuple[str, ...] = ()
    if columns.exit is not None:
        exits = tuple(defaults.exits) or _find_exit_names(table, columns)
    unit = defaults.unit or (defaults.rules.unit if defaults.rules else None)
    if not has_equivalent_rules:
        return OutcomeReader(None, columns, exits, sampling_weights, unit)
    rules = Durations(
        duration=columns.duration,
        event=columns.event or columns.exit,
        duration_upper=columns.duration_upper,
        entry=columns.entry,
        unit=unit,
        weight=columns.sample_weight,
        exits=exits,
        sampling_weights=sampling_weights,
    )
    return _build_rules_reader(rules, exits)


def _build_rules_reader(rules: Rules, model_exits: Sequence[str]) -> OutcomeReader:
    """Return the reader for `rules`, with their exits reordered if they equal `model_exits`."""
    if set(model_exits) == set(rules.exit_codes):
        rules = replace(rules, exits={name: rules.exit_codes[name] for name in model_exits})
    has_half_life = isinstance(rules, Dates) and rules.half_life is not None
    return OutcomeReader(
        rules,
        exits=tuple(rules.exit_codes),
        sampling_weights=rules.sampling_weights or has_half_life,
        unit=rules.unit,
    )


def _find_exit_names(table: Any, columns: OutcomeColumns) -> tuple[str, ...]:
    """Return the distinct exit labels in `table`, in alphabetical order."""
    batch_labels: Iterable[set[str]]
    if is_batched(table):
        name = columns.exit
        if isinstance(table, TableFile):
            table = replace(table, columns=[name], exclude=(), dates=())
        batch_labels = map_batches(
            table, lambda frame: _collect_labels(get_column(frame, name)), "finding exits"
        )
    else:
        frame = to_frame(table)
        exit_labels, _ = align_exit_labels(frame.index, columns.resolve_names(frame))
        batch_labels = [_collect_labels(exit_labels)]
    labels = {normalize_label(label): label for label in sorted(set().union(*batch_labels))}
    if "0" in labels and "" not in labels and columns.event is None:
        raise InputError(
            "exit must be missing where a spell is censored, but it holds 0 and is never missing. "
            "If 0 means censored, pass exit=column.where(column != 0); if not, rename that exit."
        )
    exits = tuple(labels[key] for key in sorted(labels) if key)
    if not exits:
        raise InputError("there are no events: exit is missing in every row. Check the labels.")
    return exits


def _collect_labels(column: pd.Series) -> set[str]:
    """Return the labels that occur in `column`, with "" for a missing value."""
    label_indices, labels = encode_labels(column)
    return set(np.array([*labels, ""], object)[pd.unique(label_indices)])


def _unpack_structured_array(y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the boolean field and the other field of a two-field structured array."""
    array = np.asarray(y)
    names = array.dtype.names or ()
    boolean_names = [name for name in names if array.dtype[name].kind == "b"]
    if len(names) != 2 or len(boolean_names) != 1:
        raise InputError(
            "y must be a structured array of a boolean event and a duration, as "
            "sksurv.util.Surv.from_arrays makes. Or pass duration= and event=."
        )
    [event_name] = boolean_names
    [duration_name] = set(names) - {event_name}
    return array[event_name], array[duration_name]
