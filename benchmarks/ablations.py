"""The PMTL paper's Table VII, on the first rows of Fashion-MNIST and with Conv-4 as the backbone.

Usage: python benchmarks/ablations.py FOLDER_OF_THE_FOUR_IDX_FILES OUT
"""

import subprocess
import sys
from itertools import islice
from pathlib import Path

from pmtl_lightning.catalog.layouts import open_data_set
from pmtl_lightning.catalog.output import write_table

ROWS = {"train": 6000, "test": 2000}
PROTOCOLS = ["tp1", "tp2", "tp3", "tp4", "pmtl"]


def main(folder: Path, out: Path) -> None:
    data_set, table = open_data_set("fashion-mnist", folder), out / "sample.parquet"
    rows = ((*cells, part) for part, count in ROWS.items() for cells in islice(data_set.parts[part](), count))
    write_table(table, {**data_set.columns, "split": str}, rows)
    recipes = [*(name + masking for name in PROTOCOLS for masking in ("+unmasked", "")), "flat"]
    for name, shots, epochs in (("full-shot", "", 5), ("few-shot", "+few-shot", 10)):
        command = [sys.executable, "-m", "pmtl_lightning", "compare", *(recipe + shots for recipe in recipes)]
        command += ["--data", str(table), "--out", str(out / name), "-c", str(Path(__file__).with_suffix(".yaml"))]
        subprocess.run([*command, f"--every.level.epochs={epochs}", f"--every.image.epochs={epochs}"], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
