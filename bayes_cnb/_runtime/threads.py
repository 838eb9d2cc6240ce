"""Run functions in a thread pool, and show progress.

The compiled kernels release the GIL. Numba's threading layer is never started, because it is not
safe under `fork` or concurrent callers.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import batched, pairwise
from threading import Lock

import numba
import numpy as np
from threadpoolctl import ThreadpoolController

CHUNK_ROWS = 65_536
_CHUNK_NANOSECONDS = 200_000  # the overhead of one chunk
THREAD_COUNT: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_is_nested = ContextVar("is_nested", default=False)
_blas_lock = Lock()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], rows_per_item: int = CHUNK_ROWS
) -> list[R]:
    """Return `function` of each item, in order.

    The calls are serial if `rows_per_item` is below `CHUNK_ROWS`, or if the map is nested.
    """
    worker_count = min(THREAD_COUNT, len(items)) - 1
    if worker_count < 1 or rows_per_item < CHUNK_ROWS or _is_nested.get():
        return [function(item) for item in items]
    pending_indices = iter(range(len(items)))
    results: dict[int, R] = {}

    def process_pending() -> None:
        token = _is_nested.set(True)
        try:
            for index in pending_indices:
                results[index] = function(items[index])
        finally:
            deque(pending_indices, maxlen=0)  # after an exception, no thread starts another item
            _is_nested.reset(token)

    # The calling thread processes items too, which hides the workers' start-up latency.
    executor = _get_executor(os.getpid())
    futures = [executor.submit(process_pending) for _ in range(worker_count)]
    try:
        process_pending()
    finally:
        started_futures = [future for future in futures if not future.cancel()]
        wait(started_futures)
    for future in started_futures:
        future.result()
    return [results[index] for index in range(len(items))]


def map_with_progress[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    description: str,
    rows_per_item: int = CHUNK_ROWS,
) -> list[R]:
    """Return the result of `map_in_threads`, and show a progress bar."""
    batches = list(batched(items, 2 * THREAD_COUNT, strict=False))
    results = []
    for batch in track_progress(batches, description):
        results += map_in_threads(function, batch, rows_per_item)
    return results


def track_progress[T](steps: Iterable[T], description: str) -> Iterable[T]:
    """Yield `steps`, with a progress bar after one second if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):  # even a disabled bar starts a process
        return steps
    from tqdm import tqdm

    return tqdm(steps, desc=description, delay=1, leave=False)


def split_rows(row_count: int, max_rows: int = CHUNK_ROWS) -> list[slice]:
    """Return slices of nearly equal length, each of at most `max_rows` rows.

    They do not depend on `THREAD_COUNT`, so sums over them are the same on any machine.
    """
    chunk_count = max(1, -(-row_count // max(max_rows, 1)))
    bounds = [row_count * index // chunk_count for index in range(chunk_count + 1)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def split_work(row_count: int, nanoseconds_per_row: float) -> list[slice]:
    """Return 1, 2, 4 or 8 slices: as many as repay starting a thread and merging its result."""
    chunk_count = np.clip(np.sqrt(row_count * nanoseconds_per_row / _CHUNK_NANOSECONDS), 1, 8)
    return split_rows(row_count, -(-row_count // 2 ** int(np.log2(chunk_count))))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, because its idle threads busy-wait and slow the kernels."""
    # The limit is process-wide, so only the first of several concurrent fits sets and restores it.
    if not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_threadpool_controller().limit(limits=1, user_api="blas"):
            yield
    finally:
        _blas_lock.release()


@cache
def _get_executor(process_id: int) -> ThreadPoolExecutor:
    """Return the executor for `process_id`. A forked process does not inherit threads."""
    return ThreadPoolExecutor(THREAD_COUNT - 1, "bayes-cnb")


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()
