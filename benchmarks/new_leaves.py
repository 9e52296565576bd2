"""Train without 20 leaves, add them with 5 examples each, and compare with a full retraining on the same rows.

Usage: python benchmarks/new_leaves.py FOLDER OUT SEED [options of run]

The test rows are in each table, marked `test`, so that their features are computed once.
"""

import random
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

from measuring import command, read, write

from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.pipeline.reporting import cases_of
from pmtl_lightning.pipeline.run_folder import run_of
from pmtl_lightning.taxonomy import show

LEAVES, FEWEST_ROWS, EXAMPLES = 20, 10, 5


def main(folder: Path, out: Path, seed: int, options: list[str]) -> None:
    train, test = ([row | {"split": name} for row in read(folder / f"{name}.csv")] for name in ("train", "test"))
    chance, sizes = random.Random(seed), Counter(row["category"] for row in train)
    late = chance.sample(sorted(leaf for leaf, size in sizes.items() if size >= FEWEST_ROWS), LEAVES)
    kept = [row for row in train if row["category"] not in late]
    added = [row for leaf in late for row in chance.sample([row for row in train if row["category"] == leaf], EXAMPLES)]
    command("run", "--data", write(out / "old.csv", kept + test), "--out", out / "old", *options)
    seconds = command("update", out / "old", "--add", write(out / "added.csv", added), "-o", out / "updated").seconds
    print(f"The update took {seconds:.0f} s.")
    cache = f"--set=machine.cache={out / 'updated/cache'}"
    command("run", "--data", write(out / "all.csv", kept + added + test), "--out", out / "retrained", cache, *options)
    for name in ("old", "updated", "retrained"):
        run, target = run_of(out / name, "benchmark")
        prepared = Prepared.load(run.stage("prepare"))
        outcomes = [case.outcome for case in cases_of(run.stage(target), prepared.rows, prepared.on(["test"]))]
        for kind in ("new", "old"):
            own = [outcome.right for outcome in outcomes if (show(outcome.label) in late) == (kind == "new")]
            print(f"{name}: {fmean(own):.2%} on the {len(own):,} test rows of {kind} leaves")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
