"""Us and the peers, side by side, with the ratios. `docs/performance.md` has the results and the set-up.

Usage: python benchmarks/speed.py DATA OUT PEER_PYTHON [PART ...]

DATA holds fairprice/, cdiscount/, large-photos/ and taxonomies/.
The parts are start, fast, training, autogluon, shop and scale.
"""

import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from measuring import command, evaluated, measured, read, write
from titles import write_titles

HERE = Path(__file__).parent
SIZE, EPOCHS = 128, 6
SAME_ENCODERS = {
    "fe-text": {"name": "sentence-transformers/all-MiniLM-L6-v2"},
    "fe-image": {"name": "resnet18.tv_in1k", "size": SIZE},
}
SCALES = (100_000, 1_000_000)


def ratio(what: str, ours: float, theirs: float, unit: str) -> None:
    times = ours / theirs if unit == "rows/s" else theirs / ours
    print(f"{what}: {ours:,.1f} {unit} against {theirs:,.1f}, {times:.2f} times as fast", flush=True)


def predicting_rate(model: Path, table: Path, out: Path) -> float:
    """From the table's file to the answers' file, with the model loaded, as the peers are timed."""
    with ProcessPoolExecutor(1) as pool:  # a child's peak memory starts at its parent's, so this one loads no model
        return pool.submit(_predicting_rate, model, table, out).result()


def _predicting_rate(model: Path, table: Path, out: Path) -> float:
    import pmtl_lightning

    loaded = pmtl_lightning.load(model)
    loaded.predict([{"title": "warm up"}])
    started = time.perf_counter()
    return sum(pmtl_lightning.predict(loaded, table, out / "answers.csv").values()) / (time.perf_counter() - started)


class Benchmark:
    def __init__(self, data: Path, out: Path, peer_python: str) -> None:
        self.data, self.out, self.peer_python = data, out, peer_python

    def peer(self, *words: object) -> dict[str, Any]:
        return json.loads(measured(self.peer_python, HERE / "peer.py", *words).output.splitlines()[-1])

    def start(self) -> None:
        options = ["--data", self.data / "fairprice/train.csv", "--recipe=fast", "--out", self.out / "start"]
        timed = {"--help": ["--help"], "plan, before a run": ["plan", *options]}
        for name, words in timed.items():
            print(f"{name}: {min(command(*words).seconds for _ in range(3)):.2f} s")
        command("run", *options)
        print(f"plan, after it: {min(command('plan', *options).seconds for _ in range(3)):.2f} s", flush=True)

    def fast(self) -> None:
        train, test, run = self.data / "cdiscount/train.csv", self.data / "cdiscount/test.csv", self.out / "fast"
        long = write(self.out / "long.csv", list(islice(cycle(read(test)), 200_000)))
        seconds, theirs = (
            command("run", "--data", train, "--recipe=fast", "--out", run).seconds,
            self.peer("tfidf-words", train, test, long),
        )
        print(f"fast, Cdiscount: {evaluated(run, test)['leaf_accuracy']:.2%} against {theirs['accuracy']:.2%}")
        ratio("fast, fitting", seconds, theirs["fit_seconds"], "s")
        ratio("fast, predicting", predicting_rate(run, long, self.out), theirs["rows_per_second"], "rows/s")

    def training(self) -> None:
        print(measured(sys.executable, HERE / "training.py", self.out / "training").output, end="", flush=True)

    def _fine_tuning(self, table: Path, stages: list[str], epochs: int) -> float:
        """Whole commands, so reading, decoding, scoring and saving all count."""
        config = {
            "stages": {name: {"encoder": SAME_ENCODERS[name], "fine_tune": True, "epochs": epochs} for name in stages}
        }
        (file := self.out / "same.yaml").write_text(json.dumps(config))
        return sum(
            command("run", name, "--data", table, "-c", file, "--out", self.out / f"tuned-{table.stem}").seconds
            for name in stages
        )

    def autogluon(self) -> None:
        train, test = self.data / "fairprice/train.csv", self.data / "fairprice/test.csv"
        theirs, rows = self.peer("autogluon", train, test, "text,image", SIZE, EPOCHS), len(read(train))
        print(f"AutoGluon: {theirs}", flush=True)
        seconds = self._fine_tuning(train, list(SAME_ENCODERS), EPOCHS)
        ratio("fine-tuning", rows * EPOCHS / seconds, rows * EPOCHS / theirs["fit_seconds"], "rows/s")
        seconds = command("run", "--data", train, "--recipe=fast", "--out", self.out / "soon").seconds
        ours = evaluated(self.out / "soon", test)["leaf_accuracy"]
        print(f"fast, FairPrice: {ours:.2%} against {theirs['accuracy']:.2%}")
        ratio("from the table to that accuracy", seconds, theirs["fit_seconds"], "s")
        command("run", "--data", train, "--out", self.out / "default")
        ratio(
            "default, predicting",
            predicting_rate(self.out / "default", test, self.out),
            theirs["rows_per_second"],
            "rows/s",
        )

    def shop(self) -> None:
        rows = [
            row | {"category": row["category"].partition(" > ")[0]}
            for row in read(self.data / "large-photos/catalog.csv")
        ]
        table = write(self.out / "shop.csv", rows)
        theirs, seconds = (
            self.peer("autogluon", table, table, "image", SIZE, EPOCHS),
            self._fine_tuning(table, ["fe-image"], EPOCHS),
        )
        ratio(
            "fine-tuning on shop-size photos",
            len(rows) * EPOCHS / seconds,
            len(rows) * EPOCHS / theirs["fit_seconds"],
            "rows/s",
        )

    def scale(self) -> None:
        tree = self.data / "taxonomies/categories.en.txt"
        test, before = write_titles(self.out / "titles-test.csv", tree, 10_000, seed=1), {}
        for rows in SCALES:
            table, run = write_titles(self.out / f"titles-{rows}.csv", tree, rows, seed=0), self.out / f"scale-{rows}"
            steps = {
                "check": ["check", table],
                "fast": ["run", "--data", table, "--recipe=fast", "--out", run],
                # One model for both sizes, so that only the number of rows differs.
                "predict": ["predict", self.out / f"scale-{SCALES[0]}", table, "-o", self.out / "answers.csv"],
            }
            for name, words in steps.items():
                seconds, gigabytes, _ = command(*words)
                times = seconds / before.setdefault(name, seconds)
                print(f"{name}, {rows:,} titles: {seconds:.0f} s ({times:.1f} times), {gigabytes:.2f} GB", flush=True)
            print(f"fast, {rows:,} titles: {evaluated(run, test)['leaf_accuracy']:.2%}", flush=True)
        for rows in SCALES:
            print(
                f"napkinxc, {rows:,} titles: {self.peer('napkinxc', self.out / f'titles-{rows}.csv', test)}", flush=True
            )


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    for part in sys.argv[4:] or ["start", "fast", "training", "autogluon", "shop", "scale"]:
        getattr(benchmark, part)()
