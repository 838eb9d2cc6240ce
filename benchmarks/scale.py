"""The time and peak memory of `fit` and `predict` on 10 million rows with 12 features.

python benchmarks/scale.py
"""

import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

ROW_COUNT, BATCH_ROWS = 10_000_000, 1_000_000


def write_files(directory):
    from workload import simulate_workload

    from bayes_cnb.io.writing import write_table

    X, days, ended = simulate_workload(ROW_COUNT, seed=5)
    table = X.assign(days=days.astype(int), ended=ended.astype(int)).sort_values("measure_0")
    for suffix in ("parquet", "csv"):
        batches = (table[start : start + BATCH_ROWS] for start in range(0, ROW_COUNT, BATCH_ROWS))
        write_table(batches, Path(directory, f"spells.{suffix}"))


def measure_command(command, directory):
    start_time = perf_counter()
    arguments = ["bayes-cnb", *command.split()]
    process = subprocess.Popen(arguments, cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, peak_gib = perf_counter() - start_time, usage.ru_maxrss / 2**20
    print(f"{seconds:5.1f} s  {peak_gib:.2f} GiB  {command}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        # A child's peak memory includes its parent's size, so this process never holds the data.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_files, directory).result()
        for suffix in ("parquet", "csv"):
            fit_command = f"fit spells.{suffix} --duration days --event ended -o model.nc"
            measure_command(fit_command, directory)
            measure_command(f"predict model.nc spells.{suffix} -o scores.{suffix}", directory)
