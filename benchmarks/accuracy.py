"""Train on FOLDER/train.csv and measure on FOLDER/test.csv, through the real command.

Usage: python benchmarks/accuracy.py FOLDER [options of `pmtl-stage run`]
"""

import sys
import tempfile
from pathlib import Path

from measuring import command, evaluated


def percent(*shares: float) -> str:
    return " / ".join(f"{100 * share:.2f}" for share in shares)


def main(folder: Path, options: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        out = options[options.index("--out") + 1] if "--out" in options else scratch
        run = command("run", "--data", folder / "train.csv", "--out", out, *options)
        metrics = evaluated(Path(out), folder / "test.csv")
    print(f"{folder.name} {' '.join(options)}")
    print(f"  accuracy by level  {percent(*metrics['accuracy'])}")
    print(f"  given the parent   {percent(*metrics['accuracy_given_parent'])}")
    print(f"  macro-F1           {percent(metrics['macro_f1'])}")
    print(f"  calibration error  {metrics['calibration_error']:.3f}")
    for own in metrics["promises"]:
        found = percent(own["precision"] or 0, own["answered"], own["with_a_leaf"])
        print(f"  asked for {own['asked']:<8} {found} delivered / answered / with a leaf")
    print(f"  run                {run.seconds:.0f} s, {run.gigabytes:.1f} GB at its peak")
    print(f"  evaluate           {metrics['seconds']:.0f} s for {metrics['rows']:,} rows")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
