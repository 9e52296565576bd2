"""What the benchmarks share: a catalog's rows, and the command."""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple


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


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    output: str


def measured(*words: object) -> Measured:
    """A process's time, its peak memory and what it printed."""
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"This failed: {' '.join(map(str, words))}")
    return Measured(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, output)  # Linux counts in KiB


def command(*words: object) -> Measured:
    return measured(sys.executable, "-m", "pmtl_lightning", *words)


def evaluated(model: Path, table: Path) -> dict[str, Any]:
    found = command("evaluate", model, table, "--json", "--report=none")
    return json.loads(found.output) | {"seconds": found.seconds}
