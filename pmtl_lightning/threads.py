"""Work on all cores, for code that runs outside the GIL: Pillow, numba, and waiting for storage."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

MOST_THREADS = 32


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    """As lists, since a tuple means something else as an array's index."""
    return map(list, batched(items, size, strict=False))


def cores() -> int:
    return os.process_cpu_count() or 1


def in_threads[T, R](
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
