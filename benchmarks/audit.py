"""Swap 5% of a catalog's training labels, and count the swaps in the top 5% of the audit, and of cleanlab's.

Usage: python benchmarks/audit.py FOLDER OUT SEED [options of run]    # needs cleanlab
"""

import random
import sys
from pathlib import Path

import numpy as np
from cleanlab.rank import get_label_quality_scores
from measuring import command, read, write
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC

SHARE = 0.05


def swapped(rows: list[dict[str, str]], siblings: bool, seed: int) -> tuple[list[dict[str, str]], set[str]]:
    chance, leaves = random.Random(seed), sorted({row["category"] for row in rows})

    def parent(leaf: str) -> str:
        return leaf.rpartition(">")[0] * siblings

    others = {leaf: [own for own in leaves if own != leaf and parent(own) == parent(leaf)] for leaf in leaves}
    chosen = set(chance.sample([row["id"] for row in rows if others[row["category"]]], round(SHARE * len(rows))))
    return [
        row | {"category": chance.choice(others[row["category"]])} if row["id"] in chosen else row for row in rows
    ], chosen


def cleanlab_rankings(rows: list[dict[str, str]]) -> dict[str, list[str]]:
    """Over five folds of the best TF-IDF peer, whose margins get their likeliest temperature."""
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    features = make_union(words, characters).fit_transform([f"{row['title']} {row['description']}" for row in rows])
    leaves, labels = np.unique([row["category"] for row in rows], return_inverse=True)
    margins = np.full((len(rows), len(leaves)), -2.0)
    for taught, held in KFold(5, shuffle=True, random_state=0).split(features):
        svm = LinearSVC().fit(features[taught], labels[taught])
        margins[np.ix_(held, svm.classes_)] = svm.decision_function(features[held])
    chances = min((softmax(scale * margins, axis=1) for scale in range(1, 16)), key=lambda own: log_loss(labels, own))
    return {
        f"cleanlab, {method}": [
            rows[place]["id"] for place in get_label_quality_scores(labels, chances, method=method).argsort()
        ]
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy")
    }


def main(folder: Path, out: Path, seed: int, options: list[str]) -> None:
    for name in ("random", "siblings"):
        rows, swaps = swapped(read(folder / "train.csv"), name == "siblings", seed)
        table, run, ranking = write(out / f"{name}.csv", rows), out / name, out / f"{name}-audit.csv"
        command("run", "--data", table, "--out", run, "--set", f"machine.cache={out / 'cache'}", *options)
        seconds = command("audit", run, table, "-o", ranking).seconds
        print(f"{len(swaps)} swaps, {name}. The audit took {seconds:.1f} s.")
        for ranker, ids in {"pmtl-stage": [row["id"] for row in read(ranking)], **cleanlab_rankings(rows)}.items():
            found = [len(swaps.intersection(ids[: times * len(swaps)])) / len(swaps) for times in (1, 2)]
            print(f"  {ranker}: {found[0]:.1%} in the top 5%, {found[1]:.1%} in the top 10%", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
