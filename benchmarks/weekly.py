"""With 2% new rows: the time and the test accuracy of `run --from`, against a fresh run.

Usage: python benchmarks/weekly.py FOLDER OUT [options of run]
"""

import random
import sys
from pathlib import Path

from measuring import command, evaluated, read, write

NEW_SHARE = 0.02


def main(folder: Path, out: Path, options: list[str]) -> None:
    rows = read(folder / "train.csv")
    new = set(random.Random(0).sample(range(len(rows)), round(NEW_SHARE * len(rows))))
    before = write(out / "before.csv", [row for place, row in enumerate(rows) if place not in new])
    command("run", "--data", before, "--out", out / "before", *options)
    now = ["run", "--data", write(out / "now.csv", rows), *options]
    seconds = {"from": command(*now, "--out", out / "from", "--from", out / "before").seconds}
    seconds["fresh"] = command(*now, "--out", out / "fresh").seconds
    for name, own in seconds.items():
        accuracy = evaluated(out / name, folder / "test.csv")["leaf_accuracy"]
        print(
            f"{name}: {own:.0f} s ({own / seconds['fresh']:.0%} of the fresh run), {accuracy:.2%} of leaves", flush=True
        )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
