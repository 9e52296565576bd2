"""Title to photo within FOLDER/test.csv, and photo to photo from it into FOLDER/train.csv.

Usage: python benchmarks/search_quality.py FOLDER RUN OUT, where RUN is the default recipe's run on train.csv
"""

import sys
import time
from pathlib import Path

from pmtl_lightning import index, open_index, search


def built(table: Path, out: Path, **options):
    started = time.monotonic()
    summary = index(table, out, **options)
    print(
        f"{out.name}: {summary['embedded']:,} of {summary['products']:,} embedded, {time.monotonic() - started:.0f} s"
    )
    return open_index(out)


def report(name: str, opened, relevance: str, **query) -> None:
    lines = [line for line in search(opened, score=True, **query)["scores"] if line["relevance"] == relevance]
    figures = " / ".join(f"{100 * line['top_k_accuracy']:.2f}" for line in lines)
    print(f"  {name}: top-1 / 5 / 10 {figures}, NDCG@10 {100 * lines[-1]['ndcg']:.2f}", flush=True)


def main(folder: Path, run: Path, out: Path) -> None:
    train, test = folder / "train.csv", folder / "test.csv"
    report("dual encoder", built(test, out / "default"), "id", queries=test, by="text")
    bridged = built(test, out / "bridged", model=run, bridge=train)
    for neighbours in (3, 10):
        for mean in ("plain", "weighted"):
            options = {"method": "bridge", "neighbours": neighbours, "weighted": mean == "weighted"}
            report(f"bridge, {neighbours}, {mean}", bridged, "id", queries=test, by="text", **options)
    gallery = built(train, out / "gallery", model=run)
    for paths in ("none", "best", "likeliest"):
        report(f"paths {paths}", gallery, "leaf", queries=test, by="image", paths=paths, sheet=out / f"{paths}.html")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
