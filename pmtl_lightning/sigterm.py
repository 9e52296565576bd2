"""SIGTERM ends the process with status 143, which tells a scheduler to run the job again."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

SIGTERM_STATUS = 128 + signal.SIGTERM
SECONDS_TO_UNWIND = 15
POLL_SECONDS = 0.05


class _Exit:
    """Raises the exit in the main thread, and again if a finalizer drops it."""

    def __init__(self) -> None:
        self.signalled = self.unwinding = False
        self.usual_hook = sys.unraisablehook

    def on_signal(self, *_: object) -> None:
        if self.unwinding:  # a second signal must not cut the cleaning up short
            return
        self.unwinding = True
        if not self.signalled:
            self.signalled = True
            threading.Thread(target=self._insist, daemon=True).start()
        raise SystemExit(SIGTERM_STATUS)

    def on_unraisable(self, dropped: sys.UnraisableHookArgs) -> None:
        if self.signalled and dropped.exc_type is SystemExit:
            self.unwinding = False
        else:
            self.usual_hook(dropped)

    def _insist(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_UNWIND
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            if not self.unwinding:
                os.kill(os.getpid(), signal.SIGTERM)
        os._exit(SIGTERM_STATUS)  # a library swallowed the exit, or the cleaning up hangs


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ending = _Exit()
    sys.unraisablehook = ending.on_unraisable
    before = signal.signal(signal.SIGTERM, ending.on_signal)
    try:
        yield
    finally:
        if ending.signalled:  # also where a library turned the exit into another error, as an import does
            ending.unwinding = True
            raise SystemExit(SIGTERM_STATUS)
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
        sys.unraisablehook = ending.usual_hook
