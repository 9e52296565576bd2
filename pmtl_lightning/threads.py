"""Work on all cores, for code that runs outside the GIL: Pillow, numba, and waiting for storage."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 32


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while some := list(islice(remaining, size)):
        yield some


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    work: Callable[[T], R], items: Iterable[T], chunk: int = 16, *, remote: bool = False, most: int = MOST_THREADS
) -> Iterator[R]:
    """`map`, in order, and only a little ahead of its reader. `remote` work mostly waits, so it gets more threads."""
    workers, chunk = (MOST_THREADS, 2) if remote else (min(cores(), MOST_THREADS, most), chunk)
    pool = ThreadPoolExecutor(workers)
    try:
        pending = []
        for part in chunks(items, chunk):
            pending.append(pool.submit(list, map(work, part)))
            if len(pending) > workers:
                yield from pending.pop(0).result()
        for future in pending:
            yield from future.result()
    finally:
        pool.shutdown(cancel_futures=True)
