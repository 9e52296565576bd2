"""The process of one rank, as `launch` starts it. The work comes on stdin, and its outcome goes to a file."""

import os
import pickle
import signal
import sys
import threading

from pmtl_lightning.files import replacing


def _end_with_launcher() -> None:
    """The pipe closes however the launcher ends, so no rank outlives it and keeps a stage locked."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which ends the ranks
    machine, work, meet_at, outcome = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    from pmtl_lightning.training.ranks import joined

    def report(status: int, result: object) -> None:
        with replacing(outcome) as draft:
            draft.write_bytes(pickle.dumps((status, result)))

    with joined(machine, meet_at, report) as ranks:
        result = work(ranks)
    if os.environ["LOCAL_RANK"] == "0":
        report(0, result)


if __name__ == "__main__":
    main()
