"""Us and the peers, side by side, with the ratios. `docs/performance.md` has the results and the set-up.

Usage: python benchmarks/speed.py DATA OUT PEER_PYTHON [PART ...]

DATA holds fairprice/, myntra/, cdiscount/, large-photos/ and taxonomies/.
The parts are start, fast, training, autogluon, shop, default, scale and ensemble.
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
# Embedding is not a quick stage, and a transformer would take most of the time. These features are about as wide.
CHEAP_ENCODER = ["--set=stages.fe-text.encoder.name=textcnn", "--set=stages.fe-text.encoder.pretrained=false"]
PARTS = ("start", "fast", "training", "autogluon", "shop", "default", "scale", "ensemble")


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
        self.first_times: dict[str, float] = {}

    def peer(self, *words: object) -> dict[str, Any]:
        return json.loads(measured(self.peer_python, HERE / "peer.py", *words).output.splitlines()[-1])

    def start(self) -> None:
        def best_of_three(*words: object) -> str:
            return f"{min(command(*words).seconds for _ in range(3)):.2f} s"

        print(f"--help: {best_of_three('--help')}")
        for name in ("fairprice", "myntra"):
            options = ["--data", self.data / name / "train.csv", "--recipe=fast", "--out", self.out / f"start-{name}"]
            before = best_of_three("plan", *options)
            command("run", *options)
            print(f"plan, {name}: {before} before a run, and {best_of_three('plan', *options)} after it", flush=True)

    def fast(self) -> None:
        for name in ("cdiscount", "myntra"):
            train, test, run = self.data / name / "train.csv", self.data / name / "test.csv", self.out / f"fast-{name}"
            long = write(self.out / "long.csv", list(islice(cycle(read(test)), 200_000)))
            seconds = command("run", "--data", train, "--recipe=fast", "--out", run).seconds
            theirs = self.peer("tfidf-words", train, test, long)
            print(f"fast, {name}: {evaluated(run, test)['leaf_accuracy']:.2%} against {theirs['accuracy']:.2%}")
            ratio("fitting", seconds, theirs["fit_seconds"], "s")
            ratio("predicting", predicting_rate(run, long, self.out), theirs["rows_per_second"], "rows/s")

    def training(self) -> None:
        print(measured(sys.executable, HERE / "training.py", self.out / "training").output, end="", flush=True)

    def _fine_tuning(self, what: str, table: Path, names: list[str], theirs: dict[str, Any]) -> None:
        """Whole commands, so decoding, scoring and saving count too. Each side counts the rows that it learns from."""
        stages = {name: {"encoder": SAME_ENCODERS[name], "fine_tune": True, "epochs": EPOCHS} for name in names}
        (config := self.out / "same.yaml").write_text(json.dumps({"stages": stages}))
        run = self.out / f"tuned-{table.stem}"
        seconds = sum(command("run", name, "--data", table, "-c", config, "--out", run).seconds for name in names)
        rows = json.loads((run / "prepare/catalog.json").read_text())["split"]["train"] * EPOCHS
        ratio(what, rows / seconds, theirs["rows_trained"] / theirs["fit_seconds"], "rows/s")

    def autogluon(self) -> None:
        train, test = self.data / "fairprice/train.csv", self.data / "fairprice/test.csv"
        theirs = self.peer("autogluon", train, test, "text,image", SIZE, EPOCHS)
        self._fine_tuning("fine-tuning", train, list(SAME_ENCODERS), theirs)
        seconds = command("run", "--data", train, "--recipe=fast", "--out", self.out / "soon").seconds
        ours = evaluated(self.out / "soon", test)["leaf_accuracy"]
        print(f"fast, fairprice: {ours:.2%} against {theirs['accuracy']:.2%}")
        ratio("from the table to that accuracy", seconds, theirs["fit_seconds"], "s")

    def shop(self) -> None:
        rows = read(self.data / "large-photos/catalog.csv")
        table = write(self.out / "shop.csv", [row | {"category": row["category"].partition(" > ")[0]} for row in rows])
        theirs = self.peer("autogluon", table, table, "image", SIZE, EPOCHS)
        self._fine_tuning("fine-tuning on shop-size photos", table, ["fe-image"], theirs)

    def default(self) -> None:
        for name in ("fairprice", "myntra"):
            train, test, run = self.data / name / "train.csv", self.data / name / "test.csv", self.out / name
            # Its rate of prediction does not depend on how long it learnt.
            theirs = self.peer("autogluon", write(self.out / "few.csv", read(train)[::20]), test, "text,image", SIZE, 1)
            command("run", "--data", train, "--out", run)
            whole = ["--from", run, "--out", self.out / f"{name}-whole", "--set=stages.fusion-train.shortcuts=0"]
            command("run", "--data", train, *whole)
            ours, without = (evaluated(own, test)["leaf_accuracy"] for own in (run, self.out / f"{name}-whole"))
            print(f"default, {name}: {ours:.2%}, and {without:.2%} without shortcuts")
            ratio("predicting", predicting_rate(run, test, self.out), theirs["rows_per_second"], "rows/s")

    def _titles(self, rows: int, seed: int = 0) -> Path:
        return write_titles(self.out / f"titles-{rows}.csv", self.data / "taxonomies/categories.en.txt", rows, seed)

    def _timed(self, what: str, rows: int, *words: object) -> None:
        seconds, gigabytes, _ = command(*words)
        times = seconds / self.first_times.setdefault(what, seconds)
        print(f"{what}, {rows:,} titles: {seconds:.0f} s ({times:.1f} times), {gigabytes:.2f} GB", flush=True)

    def scale(self) -> None:
        test = self._titles(10_000, seed=1)
        for rows in SCALES:
            table, run = self._titles(rows), self.out / f"scale-{rows}"
            self._timed("check", rows, "check", table)
            self._timed("fast", rows, "run", "--data", table, "--recipe=fast", "--out", run)
            # One model for both sizes, so that only the number of rows differs.
            self._timed("predict", rows, "predict", self.out / f"scale-{SCALES[0]}", table, "-o", self.out / "out.csv")
            ours, theirs = evaluated(run, test)["leaf_accuracy"], self.peer("napkinxc", table, test)
            print(f"fast, {rows:,} titles: {ours:.2%}. napkinXC: {theirs}", flush=True)

    def ensemble(self) -> None:
        test = self._titles(10_000, seed=1)
        for rows in SCALES:
            run = self.out / f"ensemble-{rows}"
            self._timed("default", rows, "run", "--data", self._titles(rows), "--out", run, *CHEAP_ENCODER)
            print(f"default, {rows:,} titles: {evaluated(run, test)['leaf_accuracy']:.2%}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    for part in sys.argv[4:] or PARTS:
        getattr(benchmark, part)()
