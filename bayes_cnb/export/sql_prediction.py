"""The CTEs from codes to class probabilities, and by the weight table to the predictions."""

import math
from collections.abc import Sequence
from datetime import timedelta
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb.export.scoring_table import build_point_sums
from bayes_cnb.export.sql_builder import (
    QueryBuilder,
    format_float,
    format_search,
    format_sum,
    format_switch,
)
from bayes_cnb.export.sql_encoding import INVALID_CODE
from bayes_cnb.features.design import Design
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import validate_elapsed
from bayes_cnb.likelihood.baseline import WeightTable
from bayes_cnb.likelihood.grid import TimeGrid
from bayes_cnb.likelihood.prediction import ROUNDING_FACTOR, PredictionQuery, locate_query
from bayes_cnb.spells.parsing import parse_times

# The rounding errors of a row's logits add up to about this, and those of a probability to less.
_LOGIT_TOLERANCE = 2e-10
_MIN_SINGULAR_VALUE = 1e-10
_POINT_SCALE = 2.0**20  # makes the points integers, which are shorter, and scales them exactly
_MIN_LOGIT = -1e9
_WEIGHT_DIGITS = 12
# Underflow and overflow are errors in PostgreSQL, and Oracle's smallest number is 1e-130.
_MAX_LOGIT_GAP = 280
_MIN_FRACTION = 1e-50
_MAX_HAZARD = 50
_MAX_ELAPSED = 1e30


class Factorization(NamedTuple):
    """logits = offsets[offset_indices] + factors / singular_values @ components.

    Both `factors` and `components` include the singular values, so that small ones need few digits.
    """

    offset_indices: np.ndarray  # by level
    offsets: np.ndarray  # offsets by classes
    factors: np.ndarray  # levels by components
    singular_values: np.ndarray
    components: np.ndarray  # components by classes


def add_predictions(
    builder: QueryBuilder,
    fitted: Fitted,
    horizons: np.ndarray,
    elapsed: str | float | timedelta | None,
    ahead: bool,
) -> None:
    """Add `cnb_results`, with a column for each state (survival, then each exit) and horizon."""
    _add_class_probabilities(builder, fitted)
    if isinstance(elapsed, str):
        knot_indices = _add_row_queries(builder, fitted, horizons, ahead)
    else:
        knot_indices = _add_fixed_queries(builder, fitted, horizons, elapsed, ahead)
    weights, exits = fitted.baseline.weights, range(fitted.grid.exit_count)
    _add_masses(builder, weights, knot_indices)
    start_mass = format_sum(["m.open_mass", *(f"m.start_mass_{e}" for e in exits)])
    end_mass = format_sum(["m.open_mass", *(f"m.end_mass_{e}" for e in exits)])
    rates = [f"m.ratio_{e} * {format_float(weights.rates[0, e])}" for e in exits]
    # Survival has three factors: up to the tail start, in the tail, and after the follow-up.
    class_survival = f"{end_mass} / {start_mass}"
    tail_hazards = [f"m.ratio_{e} * m.hazard_{e}" for e in exits]
    tail_survival = _format_negative_exp(format_sum(tail_hazards))
    excess_survival = _format_negative_exp(f"m.excess_time * {format_sum(rates)}")
    states, join = {"survival": f"{class_survival} * {tail_survival} * {excess_survival}"}, ""
    if fitted.grid.exits:
        _add_tail_incidence(builder, weights, knot_indices[0], knot_indices[-1])
        join = "LEFT JOIN cnb_tail_incidence AS x ON x.row_id = m.row_id AND x.horizon = m.horizon"
        for e in exits:
            states[f"exit_{e}"] = f"""(m.start_mass_{e} - m.end_mass_{e}) / {start_mass}
                + {class_survival} * (COALESCE(x.exit_{e}, 0)
                + {tail_survival} * (1 - {excess_survival}) * {rates[e]} / {format_sum(rates)})"""
    columns = ", ".join(f"{probability} AS {state}" for state, probability in states.items())
    clipped = [f"CASE WHEN {s} < 0 THEN 0e0 WHEN {s} > 1 THEN 1e0 ELSE {s} END" for s in states]
    pivots = [
        f"MAX(CASE horizon WHEN {horizon} THEN {probability} END) AS r{index}"
        for index, (probability, horizon) in enumerate(product(clipped, range(len(horizons))))
    ]
    builder.add_ctes(f"""
        -- Survival and each exit's incidence: equations (survival), (incidence) and (tail).
        cnb_predictions AS (SELECT m.row_id, m.horizon, {columns} FROM cnb_masses AS m {join}),
        -- A column for each state and horizon, without rounding errors beyond 0 and 1.
        cnb_results AS (SELECT row_id, {", ".join(pivots)} FROM cnb_predictions GROUP BY row_id)""")


def _add_class_probabilities(builder: QueryBuilder, fitted: Fitted) -> None:
    """Add `cnb_probabilities`, with p_k proportional to p(k | x): equation (bayes)."""
    _add_level_logits(builder, fitted)
    codes, classes = _add_derived_codes(builder, fitted.design), range(fitted.grid.class_count)
    max_logit = builder.format_greatest(*(f"c{k}" for k in classes))
    masses = [f"{_format_negative_exp(f'peak - c{k}', _MAX_LOGIT_GAP)} AS p{k}" for k in classes]
    builder.add_ctes(f"""
        -- The class logits of each row whose values are valid. An unseen level adds nothing.
        cnb_logits AS (SELECT c.row_id, {", ".join(f"SUM(l.c{k}) AS c{k}" for k in classes)}
            FROM {codes} AS c LEFT JOIN cnb_levels AS l ON l.code = c.code
            GROUP BY c.row_id HAVING MIN(c.code) > {INVALID_CODE}),
        -- Their maximum.
        cnb_max_logits AS (SELECT s.*, {max_logit} AS peak FROM cnb_logits AS s),
        -- The class probabilities, up to a common factor.
        cnb_probabilities AS (SELECT row_id, {", ".join(masses)} FROM cnb_max_logits)""")


def factorize_tables(tables: Sequence[np.ndarray]) -> Factorization:
    """Return the `tables` of logits, stacked, in low-rank form if that has fewer entries.

    A table's offset is its most frequent row. Otherwise each distinct row is an offset.
    """
    modal_rows = []
    for table in tables:
        rounded = table.round(9)
        _, first_rows, counts = np.unique(rounded, axis=0, return_index=True, return_counts=True)
        modal_rows.append(table[first_rows[counts.argmax()]])
    logits, offsets = np.vstack(tables), np.array(modal_rows)
    offset_indices = np.repeat(np.arange(len(tables)), list(map(len, tables)))
    left, values, right = np.linalg.svd(logits - offsets[offset_indices], full_matrices=False)
    rank = int(np.count_nonzero(values > _MIN_SINGULAR_VALUE))
    if rank * sum(logits.shape) + offsets.size >= logits.size:
        offsets, offset_indices = np.unique(logits, axis=0, return_inverse=True)
        rank = 0
    values = values[:rank]
    factors, components = left[:, :rank] * values, values[:, None] * right[:rank]
    return Factorization(offset_indices, offsets, factors, values, components)


def _add_level_logits(builder: QueryBuilder, fitted: Fitted) -> None:
    """Add `cnb_levels`: the stacked tables, which the database computes from their factors."""
    design, classes = fitted.design, range(fitted.grid.class_count)
    logits = np.maximum(fitted.tables - fitted.tables.max(axis=1, keepdims=True), _MIN_LOGIT)
    tables = np.split(logits, design.bounds[:-1])
    # The columns share their components, as do the interactions. Each risk score has its own.
    first_interaction = 1 + len(design.features)
    first_score = first_interaction + len(design.interactions)
    blocks = [tables[:first_interaction], tables[first_interaction:first_score]]
    blocks += [[table] for table in tables[first_score:]]

    unit = 10.0 ** np.floor(np.log10(_LOGIT_TOLERANCE * np.sqrt(12 / len(tables))))
    first_code, scales, vectors, selects = 0, list[float](), [], []
    for index, block in enumerate(map(factorize_tables, filter(None, blocks))):
        name, rank = f"cnb_factors_{index}", len(block.singular_values)
        first_component, first_offset = len(scales), len(scales) + rank
        scales += [*unit**2 / block.singular_values, *[unit] * len(block.offsets)]
        vectors += [block.components, block.offsets]
        factors = {f"f{j}": column for j, column in enumerate(np.rint(block.factors.T / unit))}
        codes = first_code + np.arange(len(block.factors))
        columns = {"code": codes, "offset_index": first_offset + block.offset_indices} | factors
        comment = "Each level's offset in cnb_vectors, and its factors on the components there."
        builder.add_table(name, comment, columns)
        first_code += len(block.factors)
        selects.append(f"SELECT code, offset_index AS vector_index, 1 AS factor FROM {name}")
        if rank:
            factor = format_switch("v.vector_index", list(factors), first_component)
            selects.append(
                f"""SELECT f.code, v.vector_index, {factor} FROM {name} AS f JOIN cnb_vectors AS v
                ON v.vector_index BETWEEN {first_component} AND {first_offset - 1}"""
            )
    builder.add_table(
        "cnb_vectors",
        "Vectors of class logits, each to be multiplied by its scale.",
        {"vector_index": range(len(scales)), "scale": scales}
        | {f"c{k}": column for k, column in enumerate(np.rint(np.vstack(vectors).T / unit))},
    )
    sums = ", ".join(f"SUM(factor * scale * c{k}) AS c{k}" for k in classes)
    builder.add_ctes(f"""
        -- The terms of each level.
        cnb_terms AS ({" UNION ALL ".join(selects)}),
        -- The class logits of each level: log p(level | class), up to a constant.
        cnb_levels AS (SELECT t.code, {sums} FROM cnb_terms AS t
            JOIN cnb_vectors AS v ON v.vector_index = t.vector_index GROUP BY t.code)""")


def _add_derived_codes(builder: QueryBuilder, design: Design) -> str:
    """Add the codes of the interactions, then of the risk scores; return the last CTE's name."""
    source, point_sums = "cnb_column_codes", build_point_sums(design)
    builder.add_ctes(f"""
        -- The levels of the class prior and of the features.
        {source} AS (SELECT row_id, code FROM cnb_codes
            WHERE AS_FILTER(input_index <= {len(design.features)}))""")
    interaction_count = len(design.interactions)
    stages = [
        ("cnb_interaction", point_sums[:interaction_count], 1, _format_interaction_code),
        ("cnb_risk_score", point_sums[interaction_count:], _POINT_SCALE, _format_risk_score_code),
    ]
    for name, stage_sums, scale, format_code in stages:
        if not stage_sums:
            continue
        points = scale * np.array([point_sum.points for point_sum in stage_sums])
        codes = np.union1d(0, np.flatnonzero(points.any(axis=0)))
        columns = {f"points_{i}": values[codes] for i, values in enumerate(points)}
        builder.add_table(f"{name}_points", "The points of each level.", {"code": codes} | columns)
        sums = ", ".join(f"SUM(p.{column}) AS {column}" for column in columns)
        selects = [f"SELECT row_id, code FROM {source}"] + [
            f"SELECT row_id, {format_code(column, scale * cuts, rows)} FROM {name}_sums"
            for column, (_, cuts, rows) in zip(columns, stage_sums, strict=True)
        ]
        builder.add_ctes(f"""
            -- The points of each row.
            {name}_sums AS (SELECT c.row_id, {sums} FROM {source} AS c
                JOIN {name}_points AS p ON p.code = c.code GROUP BY c.row_id),
            -- The levels so far, and those that the points select.
            {name}_codes AS ({" UNION ALL ".join(selects)})""")
        source = f"{name}_codes"
    return source


def _format_interaction_code(points: str, cuts: np.ndarray, rows: slice) -> str:
    """Return the code of an interaction's level; NULL, which adds 0, if a parent is unseen."""
    min_points = int(np.ceil(cuts[0]))
    code = f"CAST({points} AS INT) - {min_points} + {rows.start}"
    return f"CASE WHEN {points} >= {min_points} THEN {code} END"


def _format_risk_score_code(points: str, cuts: np.ndarray, rows: slice) -> str:
    conditions = [f"<= {format_float(cut)}" for cut in cuts[1:-1]]
    return format_search(points, conditions, range(rows.start, rows.stop))


def _add_fixed_queries(
    builder: QueryBuilder,
    fitted: Fitted,
    horizons: np.ndarray,
    elapsed: float | timedelta | None,
    ahead: bool,
) -> np.ndarray:
    """Add `cnb_queries` for one `elapsed` shared by all rows; return its sorted knot indices."""
    query = PredictionQuery(horizons)
    if elapsed is not None:
        times = parse_times([elapsed], pd.RangeIndex(1), "elapsed", fitted.unit)
        query = PredictionQuery(horizons + times if ahead else horizons, times)
    validate_elapsed(fitted, query.elapsed)
    [knot_indices], [excess_times] = locate_query(fitted.grid, query)
    columns = {"horizon": np.arange(len(horizons)), "end_index": knot_indices[1:]}
    columns["excess_time"] = excess_times[1:] - excess_times[0]
    builder.add_table("cnb_horizons", "The horizons.", columns)
    builder.add_ctes(f"""
        -- The knots at which each prediction starts and ends, and its time past the follow-up.
        cnb_queries AS (SELECT t.row_id, h.*, {knot_indices[0]} AS start_index
            FROM cnb_columns AS t CROSS JOIN cnb_horizons AS h)""")
    return np.unique(knot_indices)


def _add_row_queries(
    builder: QueryBuilder, fitted: Fitted, horizons: np.ndarray, ahead: bool
) -> np.ndarray:
    """Add `cnb_queries`, as `locate_query` does for each row; return the possible knot indices."""
    _add_elapsed(builder, input_index=len(fitted.design.features) + 1)
    columns = {"horizon": np.arange(len(horizons)), "duration": horizons}
    builder.add_table("cnb_horizons", "The horizons.", columns)
    knot_indices, buckets_per_unit = _add_knots(builder, fitted.grid)
    follow_up, greatest = format_float(fitted.grid.follow_up), builder.format_greatest
    end_time = "e.elapsed + h.duration" if ahead else greatest("e.elapsed", "h.duration")

    def format_knot_join(alias: str, time: str) -> str:
        # SQLite can misparse a knot's last digit; rounded times are much further apart than that.
        time = f"{time} * {format_float(ROUNDING_FACTOR)}"
        time = f"CASE WHEN {time} < {follow_up} THEN {time} ELSE {follow_up} END"
        return f"""LEFT JOIN cnb_knots AS {alias}
            ON {alias}.bucket = FLOOR({time} * {format_float(buckets_per_unit)})
            AND {alias}.from_time <= {time} AND {time} < {alias}.to_time"""

    builder.add_ctes(f"""
        -- The start and end of each prediction.
        cnb_times AS (SELECT e.row_id, h.horizon, e.elapsed, {end_time} AS end_time
            FROM cnb_elapsed AS e CROSS JOIN cnb_horizons AS h
            WHERE e.elapsed >= {format_float(fitted.baseline.min_elapsed)}),
        -- The knots at which each prediction starts and ends, and its time past the follow-up.
        cnb_queries AS (SELECT t.row_id, t.horizon,
            a.knot_index AS start_index, b.knot_index AS end_index,
            {greatest("t.end_time", follow_up)} - {greatest("t.elapsed", follow_up)} AS excess_time
            FROM cnb_times AS t
            {format_knot_join("a", "t.elapsed")} {format_knot_join("b", "t.end_time")})""")
    return knot_indices


def _add_elapsed(builder: QueryBuilder, input_index: int) -> None:
    """Add `cnb_elapsed`, rounded as in `round_times`, so that 0.3 − 0.2 reaches a knot at 0.1."""
    is_valid = f"input_index = {input_index} AND code = 0 AND numeric_value > -1e-12"
    log10 = f"LN(elapsed) / {format_float(math.log(10))}"
    exponent = f"CASE WHEN elapsed >= 1e-12 THEN FLOOR({log10}) ELSE 8 END"
    fine_scale = f"POWER(1e1, {builder.format_greatest(f'8 - {exponent}', '0')})"
    coarse_scale = f"POWER(1e1, {builder.format_greatest(f'4 - {exponent}', '0')})"
    decimal = "FLOOR(elapsed * coarse_scale + 0.5) / coarse_scale"
    fraction = "FLOOR(elapsed * 84 + 0.5) / 84"  # sevenths and twelfths
    builder.add_ctes(f"""
        -- Each valid elapsed time.
        cnb_parsed AS (SELECT row_id, CASE WHEN numeric_value > {_MAX_ELAPSED} THEN {_MAX_ELAPSED}
            WHEN numeric_value < 1e-12 THEN 0e0 ELSE numeric_value END AS elapsed
            FROM cnb_codes WHERE AS_FILTER({is_valid})),
        -- Its first nine significant digits. The coarse scale keeps five.
        cnb_scaled AS (SELECT row_id, elapsed * {fine_scale} AS digits,
            {fine_scale} AS fine_scale, {coarse_scale} AS coarse_scale FROM cnb_parsed),
        -- Those digits, rounded half to even.
        cnb_rounded AS (SELECT row_id, coarse_scale, CASE WHEN digits - FLOOR(digits) = 0.5
            THEN 2 * FLOOR((digits + 0.5) / 2) ELSE FLOOR(digits + 0.5) END / fine_scale AS elapsed
            FROM cnb_scaled),
        -- A time very near a short decimal, a seventh or a twelfth becomes that.
        cnb_elapsed AS (SELECT row_id, CASE
            WHEN ABS({decimal} - elapsed) <= 3e-7 * elapsed THEN {decimal}
            WHEN ABS({fraction} - elapsed) <= 3e-7 * elapsed AND elapsed < 1000 THEN {fraction}
            ELSE elapsed END AS elapsed FROM cnb_rounded)""")


def _add_knots(builder: QueryBuilder, grid: TimeGrid) -> tuple[np.ndarray, float]:
    """Add `cnb_knots`, each knot index's time range; return the indices and buckets per unit time.

    A range is repeated in each bucket that it overlaps, because only equality joins are fast.
    """
    starts = np.append(0, grid.knots[: grid.count_knots(grid.follow_up)])
    ends = np.append(starts[1:], grid.follow_up + 1)
    buckets_per_unit = 2.0 ** np.floor(np.log2(len(starts) / (grid.follow_up or 1)))
    first_buckets = np.floor(starts * buckets_per_unit)
    last_bucket = np.floor(grid.follow_up * buckets_per_unit)
    stop_buckets = np.append(np.ceil(starts[1:] * buckets_per_unit), last_bucket + 1)
    buckets = list(map(np.arange, first_buckets, stop_buckets, strict=True))
    knots = {"knot_index": np.arange(len(starts)), "from_time": starts, "to_time": ends}
    table = pd.DataFrame({"bucket": buckets} | knots).explode("bucket").astype({"bucket": float})
    comment = "The range of times of each knot, in each bucket that it overlaps."
    builder.add_table("cnb_knots", comment, table.dropna())
    return knots["knot_index"], buckets_per_unit


def _add_masses(builder: QueryBuilder, weights: WeightTable, knot_indices: np.ndarray) -> None:
    """Add `cnb_weights`, and `cnb_masses`: each query's class masses, tail hazards and ratios."""
    grid, tail, exits = weights.grid, weights.tail, range(weights.grid.exit_count)
    intervals, fractions, tail_hazards = weights.get_rows(knot_indices)
    fractions = np.where(fractions < _MIN_FRACTION, 0.0, fractions)
    builder.add_table(
        "cnb_weights",
        "At each knot: its interval, each exit's surviving fraction of it, and the tail hazards.",
        {"knot_index": knot_indices, "interval_index": intervals}
        | {f"fraction_{e}": _round_weights(fractions[:, e]) for e in exits}
        | {f"tail_{e}": _round_weights(tail_hazards[:, e]) for e in exits},
    )
    probabilities = [f"p{k}" for k in range(grid.class_count)]

    def format_surviving_mass(alias: str, exit: int) -> str:
        """Return the weighted sum of the closed classes of `exit`, at the knot `alias`."""
        terms = [
            f"""{probability} * CASE SIGN({interval} - {alias}.interval_index)
            WHEN 1 THEN 1 WHEN 0 THEN {alias}.fraction_{exit} ELSE 0 END"""
            for interval, probability in enumerate(probabilities[exit : -1 : grid.exit_count])
        ]
        return format_sum(terms)

    exit_masses = probabilities[tail.reference_classes]
    reference_mass = format_sum(exit_masses)
    later_mass = format_sum(probabilities[tail.later_classes])
    reference_hazard = f"(LN({reference_mass} + {later_mass}) - LN({later_mass}))"
    columns = [
        f"""{format_surviving_mass("a", e)} AS start_mass_{e},
        {format_surviving_mass("b", e)} AS end_mass_{e},
        a.tail_{e} AS start_hazard_{e}, b.tail_{e} - a.tail_{e} AS hazard_{e},
        {reference_hazard} * ({exit_masses[e]} / {reference_mass})
            + {format_float(tail.ratio_floors[e])} AS ratio_{e}"""
        for e in exits
    ]
    builder.add_ctes(f"""
        -- The class mass that survives to the start and to the end, and the tail's hazard ratios.
        cnb_masses AS (SELECT q.*, {probabilities[-1]} AS open_mass, {", ".join(columns)}
            FROM cnb_queries AS q JOIN cnb_probabilities AS c ON c.row_id = q.row_id
            LEFT JOIN cnb_weights AS a ON a.knot_index = q.start_index
            LEFT JOIN cnb_weights AS b ON b.knot_index = q.end_index)""")


def _add_tail_incidence(builder: QueryBuilder, weights: WeightTable, start: int, stop: int) -> None:
    """Add `cnb_tail_incidence`: each exit's incidence in the tail, where exits compete by step."""
    exits, steps = range(weights.grid.exit_count), weights.get_tail_steps(start, stop)
    # A sentinel step at index −1 matches no query, and keeps the table non-empty.
    builder.add_table(
        "cnb_steps",
        "The steps of the tail hazard.",
        {"knot_index": np.append(-1, steps.indices)}
        | {f"tail_{e}": [0.0, *_round_weights(steps.cumulative_hazards[:, e])] for e in exits}
        | {f"hazard_{e}": [0.0, *_round_weights(steps.increments[:, e])] for e in exits},
    )
    hazards = [f"m.ratio_{e} * s.hazard_{e}" for e in exits]
    total_hazard = format_sum(hazards)
    hazard_before = format_sum([f"m.ratio_{e} * (s.tail_{e} - m.start_hazard_{e})" for e in exits])
    survival_before, step_survival = map(_format_negative_exp, [hazard_before, total_hazard])
    exit_probability = f"{survival_before} * (1 - {step_survival})"
    sums = [f"SUM({exit_probability} / {total_hazard} * {hazards[e]}) AS exit_{e}" for e in exits]
    builder.add_ctes(f"""
        -- Each exit's incidence in the tail.
        cnb_tail_incidence AS (SELECT m.row_id, m.horizon, {", ".join(sums)} FROM cnb_masses AS m
            JOIN cnb_steps AS s ON s.knot_index >= m.start_index AND s.knot_index < m.end_index
            WHERE m.end_index > {weights.grid.tail_start} GROUP BY m.row_id, m.horizon)""")


def _format_negative_exp(value: str, max_value: int = _MAX_HAZARD) -> str:
    """Return exp(−min(value, max_value)), which cannot underflow."""
    return f"EXP(CASE WHEN {value} > {max_value} THEN {-max_value} ELSE -({value}) END)"


def _round_weights(values: np.ndarray) -> list[float]:
    return [float(f"{value:.{_WEIGHT_DIGITS}g}") for value in values]
