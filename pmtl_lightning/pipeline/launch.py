"""`--devices N`: start a process for each rank, and end them all when one fails.

Lightning's launcher would run the whole command line again, which from Python is the user's script or notebook.
"""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from pmtl_lightning.errors import InputError
from pmtl_lightning.graph import Step
from pmtl_lightning.pipeline.job import Job

SIGTERM_STATUS = 143
POLL_SECONDS = 0.1


def launch(job: Job, steps: Sequence[Step]) -> None:
    from pmtl_lightning.threads import cores

    count = job.config.machine.devices
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    processes: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory() as scratch:
        refusal = Path(scratch, "refusal")
        try:
            for rank in range(count):
                variables = {**shared, "RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0}
                environment = {"OMP_NUM_THREADS": str(max(1, cores() // count)), **os.environ}
                environment.update((name, str(value)) for name, value in variables.items())
                command = [sys.executable, "-P", "-m", "pmtl_lightning.pipeline.rank", str(refusal)]
                processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, bufsize=0))
            for process in processes:
                assert process.stdin
                process.stdin.write(pickle.dumps((job, steps)))
            while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
                time.sleep(POLL_SECONDS)
        finally:
            for process in processes:  # every write is atomic, so a rank may be ended at any moment
                process.kill()
                process.communicate()
        if refusal.exists():
            raise InputError(refusal.read_text(encoding="utf-8"))
    if -15 in statuses:
        raise SystemExit(SIGTERM_STATUS)
    if any(statuses):
        raise ChildProcessError(f"A rank failed. The ranks' exit statuses were {statuses}.")
