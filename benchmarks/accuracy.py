"""Train on FOLDER/train.csv and measure on FOLDER/test.csv, through the real command.

Usage: python benchmarks/accuracy.py FOLDER [options of `pmtl-stage run`]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "pmtl_lightning"]


def percent(*shares: float) -> str:
    return " / ".join(f"{100 * share:.2f}" for share in shares)


def main(folder: Path, options: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = options[options.index("--out") + 1] if "--out" in options else scratch
        started = time.monotonic()
        train = [*COMMAND, "run", "--data", str(folder / "train.csv"), "--out", out, *options]
        subprocess.run(train, stdout=sys.stderr, check=True)
        trained = time.monotonic()
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
        metrics = json.loads(subprocess.check_output([*COMMAND, "evaluate", out, str(folder / "test.csv"), "--json"]))
    print(f"{folder.name} {' '.join(options)}")
    print(f"  accuracy by level  {percent(*metrics['accuracy'])}")
    print(f"  given the parent   {percent(*metrics['accuracy_given_parent'])}")
    print(f"  macro-F1           {percent(metrics['macro_f1'])}")
    print(f"  run                {trained - started:.0f} s, {peak:.1f} GB at its peak")
    print(f"  evaluate           {time.monotonic() - trained:.0f} s for {metrics['rows']:,} rows")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
