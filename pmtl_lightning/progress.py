"""Progress on stderr: a live bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self

from pmtl_lightning.placement import is_first_rank

SECONDS_BETWEEN_LOG_LINES = 20
SECONDS_BETWEEN_REDRAWS = 0.2
BAR_WIDTH = 20


def say(message: str) -> None:
    if is_first_rank():
        print("\r\x1b[K" * sys.stderr.isatty() + message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class Progress:
    """Counts work done. Work that ends before the first report prints nothing."""

    def __init__(self, label: str, total: int | None = None, unit: str = "rows", done: int = 0) -> None:
        self.label, self.total, self.unit = label, total, unit
        self.done = self.done_at_start = done
        self.started = self.reported = time.monotonic()
        self.live = sys.stderr.isatty() and is_first_rank()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def advance(self, count: int = 1) -> None:
        self.done += count
        now = time.monotonic()
        if now - self.reported < (SECONDS_BETWEEN_REDRAWS if self.live else SECONDS_BETWEEN_LOG_LINES):
            return
        self.reported = now
        rate = (self.done - self.done_at_start) / (now - self.started)
        line = f"{self.label}: {self.done:,} {self.unit}"
        if self.total and rate:
            filled = BAR_WIDTH * self.done // self.total
            bar = f"[{'#' * filled:<{BAR_WIDTH}}] " * self.live
            left = duration((self.total - self.done) / rate)
            line = f"{self.label}: {bar}{self.done:,}/{self.total:,} {self.unit}, {left} left"
        if self.live:
            print("\r\x1b[K" + line, end="", file=sys.stderr, flush=True)
        else:
            say(line)


def tracked[T](items: Iterable[T], label: str, total: int | None = None, unit: str = "rows") -> Iterator[T]:
    with Progress(label, total, unit) as progress:
        for item in items:
            yield item
            progress.advance()
