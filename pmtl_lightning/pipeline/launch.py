"""Work on all of a job's ranks. For `--devices N`, this starts a process for each, and ends them all when one fails.

Lightning's launcher would run the whole command line again, which from Python is the user's script or notebook.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pmtl_lightning.config import Machine
from pmtl_lightning.errors import InputError
from pmtl_lightning.placement import Placement
from pmtl_lightning.sigterm import SIGTERM_STATUS
from pmtl_lightning.threads import cores

if TYPE_CHECKING:
    from pmtl_lightning.training.ranks import Ranks


POLL_SECONDS = 0.05
SECONDS_TO_END = 6


def on_ranks[T](machine: Machine, work: Callable[[Ranks], T]) -> T:
    """`work` has to be picklable. Returns what it gave on this node's first rank."""
    place = Placement.current()
    if machine.devices > 1 and place.alone_on_node:
        return _launch(machine, place, work)
    from pmtl_lightning.training.ranks import joined

    with joined(machine) as ranks:
        return work(ranks)


def _launch[T](machine: Machine, node: Placement, work: Callable[[Ranks], T]) -> T:
    count, environment = machine.devices, dict(os.environ)
    environment.setdefault("OMP_NUM_THREADS", str(max(1, cores() // count)))
    environment.update(WORLD_SIZE=str(node.size * count), LOCAL_WORLD_SIZE=str(count))
    if node.size > 1:
        from pmtl_lightning.training.ranks import meeting_point

        environment.update(meeting_point(node))
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="pmtl-stage-") as scratch:
        outcome = Path(scratch, "outcome")
        # On one node the ranks meet in a file, which needs no free port.
        order = pickle.dumps((machine, work, "env://" if node.size > 1 else f"file://{scratch}/store", outcome))
        try:
            for local in range(count):
                own = {**environment, "RANK": str(node.rank * count + local), "LOCAL_RANK": str(local)}
                command = [sys.executable, "-P", "-m", "pmtl_lightning.pipeline.rank"]
                processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=own))
            for process in processes:
                assert process.stdin
                with suppress(BrokenPipeError):
                    process.stdin.write(order)
                    process.stdin.flush()
            while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
                time.sleep(POLL_SECONDS)
        finally:
            _end(processes)
        status, result = pickle.loads(outcome.read_bytes()) if outcome.exists() else (1, "A rank failed to start.")
    if not any(statuses):
        return cast(T, result)
    for local, ended in enumerate(statuses):
        if ended and ended < 0 and ended != -signal.SIGTERM:
            memory = " The system does that when memory runs out." * (ended == -signal.SIGKILL)
            raise ChildProcessError(f"Rank {node.rank * count + local} was ended by signal {-ended}.{memory}")
    if status == SIGTERM_STATUS or -signal.SIGTERM in statuses:
        raise SystemExit(SIGTERM_STATUS)
    raise (InputError if status == 2 else ChildProcessError)(result if status else "A rank failed as it ended.")


def _end(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + SECONDS_TO_END
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()  # every write is atomic, so a rank may be ended at any moment
        process.communicate()
