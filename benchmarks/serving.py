"""32 clients on loopback for a minute, against `predict`'s own rate; then ten times what the queue holds, at once.

Usage: python benchmarks/serving.py MODEL TABLE [ROWS_IN_A_REQUEST]
"""

import asyncio
import base64
import json
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

import aiohttp
from measuring import read

import pmtl_lightning

CLIENTS, SECONDS, QUEUE_REQUESTS = 32, 60, 64
JSON = {"content-type": "application/json"}


def own_rate(path: Path, rows: list[dict[str, str]]) -> float:
    """Once the model is loaded, on as many rows as take about a quarter of the server's time."""
    model, count = pmtl_lightning.load(path), 64
    for _ in range(3):
        started = time.perf_counter()
        model.predict([row for row, _ in zip(cycle(rows), range(count))])
        rate = count / (time.perf_counter() - started)
        count = min(round(rate * SECONDS / 4), 40 * count)
    return rate


def item(row: dict[str, str]) -> dict[str, str]:
    photo = Path(row["image"]).read_bytes() if row["image"] and Path(row["image"]).is_file() else b""
    return {key: row[key] for key in ("id", "title", "description")} | {"image": base64.b64encode(photo).decode()}


async def load(url: str, route: str, bodies: list[bytes]) -> float:
    """Returns the requests a second."""
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        stream, answered, memory = cycle(bodies), [], []

        async def post() -> tuple[int, float]:
            started = time.perf_counter()
            async with session.post(route, data=next(stream), headers=JSON) as response:
                await response.read()
            return response.status, time.perf_counter() - started

        async def client() -> None:
            while time.perf_counter() < started + SECONDS:
                answered.append(await post())

        async def watch() -> None:
            for _ in range(6):
                await asyncio.sleep(SECONDS / 6 - 0.1)
                async with session.get("/metrics") as response:
                    memory.append(
                        float(re.findall(r"(?m)^process_resident_memory_bytes (.*)", await response.text())[0])
                    )

        started = time.perf_counter()
        await asyncio.gather(watch(), *(client() for _ in range(CLIENTS)))
        rate = len(answered) / (time.perf_counter() - started)
        statuses, seconds = zip(*answered, strict=True)
        print(f"Statuses {dict(Counter(statuses))}, median {statistics.median(seconds):.3f} s")
        print("Memory every 10 s, MB:", *(round(own / 1e6) for own in memory))
        flood = await asyncio.gather(*(post() for _ in range(10 * QUEUE_REQUESTS)))
        slowest = max((own for status, own in flood if status == 503), default=0)
        print(f"All at once: statuses {dict(Counter(own for own, _ in flood))}, the slowest 503 in {slowest:.2f} s")
        return rate


def main(model: Path, table: Path, each: int) -> None:
    rows = read(table)[:2048]
    items, alone = list(map(item, rows)), own_rate(model, rows)
    messages = (
        items
        if each == 1
        else [{"items": items[start : start + each]} for start in range(0, len(items) - each + 1, each)]
    )
    words = [
        sys.executable,
        "-m",
        "pmtl_lightning",
        "serve",
        str(model),
        "--port=0",
        f"--queue={QUEUE_REQUESTS * each}",
    ]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr or () if line.startswith("Serving on"))
            bodies = [json.dumps(own).encode() for own in messages]
            rate = each * asyncio.run(load(url, "/predict" if each == 1 else "/predict/batch", bodies))
        finally:
            server.terminate()
    print(f"Served {rate:,.1f} rows/s, which is {rate / alone:.0%} of predict's {alone:,.1f}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 1)
