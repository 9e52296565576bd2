"""Python's collector of cycles, kept out of the way of work that makes many rows and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def seldom_collected() -> Iterator[None]:
    """By default it walks all of torch's objects, and all the rows so far, again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if usual[0] != OBJECTS_BETWEEN_COLLECTIONS:  # or another thread's block has the true value
            gc.set_threshold(*usual)
