"""The process of one rank, as `launch` starts it. The job comes on stdin, and a refusal goes to the named file."""

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing


def _end_with_launcher() -> None:
    """The pipe closes however the launcher ends, so no rank outlives it and keeps a stage locked."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which ends the ranks
    job, steps = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    from pmtl_lightning.pipeline.run import build_stages
    from pmtl_lightning.training.ranks import joined

    try:
        with joined(job.config.machine) as ranks:
            build_stages(job, steps, ranks)
    except InputError as error:
        with replacing(Path(sys.argv[1])) as draft:
            draft.write_text(str(error), encoding="utf-8")
        sys.exit(2)


if __name__ == "__main__":
    main()
