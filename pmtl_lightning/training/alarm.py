"""One rank's failure, or its SIGTERM, ends every rank with the same status and message.

A rank that waits for the others cannot be interrupted, so a thread on each rank listens to the job's store.
"""

import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from pmtl_lightning.catalog.storage import remove_downloads
from pmtl_lightning.errors import InputError, printable
from pmtl_lightning.placement import Placement
from pmtl_lightning.sigterm import SIGTERM_STATUS, exiting_on_sigterm

Report = Callable[[int, str], None]

FAILURE, HEARD = "failure", "heard"
POLL_SECONDS = 0.1
GRACE_SECONDS = 4


def print_failure(status: int, message: str) -> None:
    if message:
        print(f"Error: {printable(message)}", file=sys.stderr, flush=True)


class Alarm:
    def __init__(self, store: dist.Store, place: Placement, report: Report) -> None:
        self.store, self.place, self.report = store, place, report
        self.stopped, self.unwound = threading.Event(), threading.Event()
        self.on_main_thread = threading.current_thread() is threading.main_thread()

    @contextmanager
    def armed(self) -> Iterator[None]:
        """After a failure on any rank, this block is never left: the process ends."""
        signals, wakeup = socket.socketpair()
        wakeup.setblocking(False)
        listener = threading.Thread(target=self._listen, args=[signals], daemon=True)
        with signals, wakeup, exiting_on_sigterm():
            before = signal.set_wakeup_fd(wakeup.fileno()) if self.on_main_thread else None
            listener.start()
            try:
                yield
                self.stopped.set()
            except BaseException as error:
                self._sound_for(error)
            self.unwound.set()
            listener.join()
            if before is not None:
                signal.set_wakeup_fd(before)

    def _sound_for(self, error: BaseException) -> None:
        where = f"rank {self.place.rank} on {socket.gethostname()}"
        if isinstance(error, InputError):
            self._sound(2, str(error))
        elif isinstance(error, SystemExit | KeyboardInterrupt):
            self._sound(SIGTERM_STATUS, "")
        elif self._sound(1, f"{where} failed: {error}") and not isinstance(error, OSError):
            traceback.print_exception(error)

    def _sound(self, status: int, message: str) -> bool:
        """Whether this was the job's first failure. The later ones follow from it."""
        failure = json.dumps([status, message])
        with suppress(RuntimeError):
            return self.store.compare_set(FAILURE, "", failure).decode() == failure
        return False

    def _listen(self, signals: socket.socket) -> None:
        failure = [1, "The job's first rank is gone."]  # it holds the store
        with suppress(RuntimeError):
            while not self.store.check([FAILURE]):
                if self.stopped.is_set():
                    return
                if select.select([signals], [], [], POLL_SECONDS)[0] and signal.SIGTERM in signals.recv(64):
                    failure = [SIGTERM_STATUS, ""]
                    self._sound(SIGTERM_STATUS, "")
            failure = json.loads(self.store.get(FAILURE))
        self._end(*failure)  # type: ignore[arg-type]

    def _end(self, status: int, message: str) -> None:
        try:
            self.report(status, message)
            deadline = time.monotonic() + GRACE_SECONDS
            if self.on_main_thread and not self.unwound.is_set():
                os.kill(os.getpid(), signal.SIGTERM)  # so that it closes its W&B run and removes its drafts
            with suppress(RuntimeError):
                self.store.add(HEARD, 1)
                # The store goes with the first rank, so that one stays until all have heard.
                while (
                    not self.place.rank and self.store.add(HEARD, 0) < self.place.size and time.monotonic() < deadline
                ):
                    time.sleep(POLL_SECONDS)
            time.sleep(3 * POLL_SECONDS)  # a launcher kills the rest once one has ended, and they have yet to report
            self.unwound.wait(max(0, deadline - time.monotonic()))
        finally:
            remove_downloads()
            os._exit(status)
