"""What the benchmarks share: a catalog's rows, and the command."""

import csv
import subprocess
import sys
import time
from pathlib import Path


def read(table: Path) -> list[dict[str, str]]:
    """With absolute paths of photos, so that the rows can be written elsewhere."""
    with table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row | {"image": str(table.parent.resolve() / row["image"])} if row.get("image") else row for row in rows]


def write(table: Path, rows: list[dict[str, str]]) -> Path:
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return table


def command(*words: object) -> float:
    """Run `pmtl-stage`, and return its seconds."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "pmtl_lightning", *map(str, words)], check=True, stdout=sys.stderr)
    return time.perf_counter() - started
