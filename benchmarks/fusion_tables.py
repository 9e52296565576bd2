"""CBB-FE's Tables 1 and 2, with encoders that suit a CPU: each extractor alone, each fusion, and ensembles of 4.

Usage: python benchmarks/fusion_tables.py FOLDER OUT
FOLDER holds train.csv and test.csv. The test rows are only reported on.
"""

import sys
from pathlib import Path

import pandas as pd

import pmtl_lightning
from pmtl_lightning.terminal import show_run

SETTINGS = Path(__file__).with_suffix(".yaml")


def main(folder: Path, out: Path) -> None:
    sides = [
        pd.read_csv(folder / f"{side}.csv", dtype=str, keep_default_na=False).assign(split=side)
        for side in ("train", "test")
    ]
    both = pd.concat(sides)
    both["image"] = [name and str(folder.absolute() / name) for name in both.image]
    out.mkdir(parents=True, exist_ok=True)
    both.to_csv(out / "catalog.csv", index=False)
    for target in ("fe-textcnn", "fusion-dev"):
        show_run(pmtl_lightning.run(target, data=out / "catalog.csv", out=out, recipe="cbb-fe", configs=[SETTINGS]))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
