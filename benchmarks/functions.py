"""Time every public function and command at two sizes, and the kernel on one thread and on two.

python benchmarks/functions.py [SUBSTRING ...] [--rows ROWS ...]

Substrings select among the calls. `--rows 100000` runs that size alone.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import timeit
import warnings
from functools import partial

import numpy as np
import pandas as pd
from workload import simulate_workload

from bayes_cnb import CensoredNaiveBayes, Dates, assessment, load, read_table, simulate_register
from bayes_cnb._runtime import threads
from bayes_cnb.cli import main
from bayes_cnb.datasets import EXTRACT_DATE
from bayes_cnb.features.cells import merge_cells
from bayes_cnb.forecast.observed import read_observed

VISIT_DAYS = 30
CALLS = [
    "pd.read_csv('spells.csv')",
    "read_table('spells.csv')",
    "CensoredNaiveBayes().fit(table, duration='days', event='ended')",
    "CensoredNaiveBayes().fit(visits, duration='lower', duration_upper='upper')",
    "CensoredNaiveBayes().fit(register, rules)",
    "model.predict_survival(table, times)",
    "model.predict_proba(table)",
    "model.predict(table)",
    "model.predict_remaining(table, elapsed=30)",
    "model.predict_remaining(table, elapsed=30, interval=0.9)",
    "model.predict_marginal(table, times, by='group_8')",
    "assessment.estimate_contrast(model, table, 'group_0', times)",
    "model.predict_interval(table, times)",
    "model.score(table)",
    "model.save('model.nc')",
    "load('model.nc')",
    "assessment.evaluate(model, table, times=times).scores",
    "assessment.cross_validate(model, table, times=times).scores",
    "assessment.explain(model, table, 180)",
    "model.forecast(table, [180], elapsed=30, ahead=True, interval=0.9, shares=[0.2])",
    "model.caseload(table, times, elapsed=30, by='group_8')",
    "dated_model.caseload(register, times, as_of=today, entrants='forecast')",
    "model.to_sql(times)",
    "model.summary().tables",
    "assessment.drift(model, table)",
    "assessment.compare_curves(model, table)",
    "assessment.prior_sensitivity(model, table)",
    "run_command('fit spells.csv --duration days --event ended -o model.nc')",
    "run_command('predict model.nc spells.csv -o out.csv')",
    "run_command('evaluate model.nc spells.csv')",
    "run_command('explain model.nc spells.csv -o out.csv')",
    "run_command('diagnose model.nc spells.csv')",
    "run_command('drift model.nc spells.csv')",
    "run_command('export model.nc')",
    "run_command('report model.nc spells.csv -o out.html')",
]


def run_command(command):
    """Run `command` in this process, so that its time excludes the interpreter's start-up."""
    with (
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        assert main(command.split()) == 0


def time_call(call, namespace=None):
    """Return the minimum seconds of two runs, or of one run if it exceeds 2 seconds."""
    seconds = timeit.timeit(call, number=1, globals=namespace)
    if seconds > 2:
        return seconds
    return min(seconds, timeit.timeit(call, number=1, globals=namespace))


def censor_to_visits(X, days, ended):
    """Return `X` with the bounds of each duration, if spells are observed every VISIT_DAYS days."""
    lower = (days - 1) // VISIT_DAYS * VISIT_DAYS
    return X.assign(
        lower=np.where(ended, lower, days), upper=np.where(ended, lower + VISIT_DAYS, np.inf)
    )


def time_calls(row_count, calls):
    """Return the seconds of each of `calls`, the fitted model, and its training table."""
    X, days, ended = simulate_workload(row_count, seed=11)
    table = X.assign(days=days.astype(int), ended=ended.astype(int))
    table.to_csv("spells.csv", index=False)
    model = CensoredNaiveBayes().fit(table, duration="days", event="ended")
    model.save("model.nc")
    register = simulate_register(row_count, seed=11)
    rules = Dates(
        "start", "end", EXTRACT_DATE, exit="exit", exits=["job", "training", "moved"], id="person"
    )
    namespace = {
        "pd": pd,
        "assessment": assessment,
        "load": load,
        "read_table": read_table,
        "run_command": run_command,
        "CensoredNaiveBayes": CensoredNaiveBayes,
        "table": table,
        "model": model,
        "visits": censor_to_visits(X, days, ended),
        "register": register,
        "rules": rules,
        "dated_model": CensoredNaiveBayes().fit(register, rules),
        "today": EXTRACT_DATE,
        "times": [90, 180, 365],
    }
    return {call: time_call(call, namespace) for call in calls}, model, table


def time_process(arguments, directory=None):
    return time_call(
        partial(subprocess.run, arguments, cwd=directory, check=True, capture_output=True)
    )


def print_latencies(model, table):
    row = table[:1]
    row_seconds = time_call(lambda: model.predict_survival(row, [90, 180, 365]))
    print(f"one row: {1e3 * row_seconds:.2f} ms")
    print(f"--help: {time_process(['bayes-cnb', '--help']):.3f} s")
    with tempfile.TemporaryDirectory() as directory:
        table[:5_000].to_csv(f"{directory}/small.csv", index=False)
        command = "bayes-cnb fit small.csv --duration days --event ended -o model.nc"
        fit_seconds = time_process(command.split(), directory)
        import_seconds = time_process([sys.executable, "-c", "import pandas, numba"], directory)
    print(f"fit on 5,000 rows: {fit_seconds:.2f} s", end="; ")
    print(f"importing pandas and Numba: {import_seconds:.2f} s")


def print_kernel_times(fitted, table):
    likelihood = fitted.build_likelihood(merge_cells(read_observed(fitted, table).cells))
    for thread_count in (1, 2):
        threads.THREAD_COUNT = thread_count
        seconds = time_call(lambda: likelihood.evaluate_conditional(fitted.tables))
        nanoseconds = 1e9 * seconds / len(likelihood.cells)
        print(f"kernel, value and gradient, {thread_count} threads: {nanoseconds:.1f} ns per row")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("substrings", nargs="*", default=[""])
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    calls = [call for call in CALLS if any(text in call for text in arguments.substrings)]
    timings = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for row_count in arguments.rows:
            timings[f"{row_count:,} rows"], model, table = time_calls(row_count, calls)
    print(pd.DataFrame(timings).round(3).to_string())
    print_latencies(model, table)
    print_kernel_times(model.fitted, table)
