"""SIGTERM ends the process with status 143, which tells a scheduler to run the job again."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SIGTERM_STATUS = 128 + signal.SIGTERM
SECONDS_TO_UNWIND = 15


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A library can swallow the exit, or turn it into another error, as an import or a finalizer does.
    deadline = threading.Timer(SECONDS_TO_UNWIND, os._exit, [SIGTERM_STATUS])
    deadline.daemon = True
    signalled = False  # a second signal can come before the deadline's thread shows that it has started

    def handle(*_: object) -> None:
        nonlocal signalled
        if not signalled:  # a second signal must not cut the cleaning up short
            signalled = True
            deadline.start()
            raise SystemExit(SIGTERM_STATUS)

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        if signalled:
            raise SystemExit(SIGTERM_STATUS)
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
