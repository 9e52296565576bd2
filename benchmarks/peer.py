"""Fit a peer, and time its predictions. It runs in the peers' own environment, and prints one line of JSON.

Usage: python benchmarks/peer.py tfidf-words|napkinxc TRAIN TEST [TABLE_TO_TIME]
       python benchmarks/peer.py autogluon TRAIN TEST text,image SIZE EPOCHS
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

TFIDF = {"sublinear_tf": True, "strip_accents": "unicode"}


def table(path: str) -> pd.DataFrame:
    rows = pd.read_csv(path, dtype=str, keep_default_na=False)
    texts = (rows["title"] + " " + rows["description"].str.slice(0, 300)).str.strip()
    return rows.assign(text=texts, image=[str(Path(path).resolve().parent / name) for name in rows["image"]])


class Words:
    def __init__(self, rows: pd.DataFrame, scratch: str) -> None:
        self.svm = make_pipeline(TfidfVectorizer(**TFIDF), LinearSVC()).fit(rows["text"], rows["category"])

    def __call__(self, rows: pd.DataFrame) -> list[str]:
        # In parts, since its scores are dense.
        return [
            own
            for start in range(0, len(rows), 10_000)
            for own in self.svm.predict(rows["text"][start : start + 10_000])
        ]


class LabelTree:
    def __init__(self, rows: pd.DataFrame, scratch: str) -> None:
        from napkinxc.models import PLT

        views = [{"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (3, 5), "min_df": 2}]
        self.ngrams = make_union(*(TfidfVectorizer(**own, **TFIDF, dtype=np.float32) for own in views))
        numbers, self.names = pd.factorize(rows["category"])
        self.tree = PLT(scratch, liblinear_c=16, weights_threshold=0.03, threads=os.cpu_count(), seed=0)
        self.tree.fit(self.ngrams.fit_transform(rows["text"]).tocsr(), numbers[:, None].tolist())

    def __call__(self, rows: pd.DataFrame) -> list[str]:
        return [self.names[best] for (best,) in self.tree.predict(self.ngrams.transform(rows["text"]).tocsr(), top_k=1)]


class AutoGluon:
    """ResNet-18 and MiniLM-L6, with a batch and a rate that suit a CPU, where its own defaults barely learn."""

    def __init__(self, rows: pd.DataFrame, scratch: str, columns: str, size: str, epochs: str) -> None:
        from autogluon.multimodal import MultiModalPredictor

        self.columns = columns.split(",")
        towers = {
            "text": (
                "hf_text",
                {"checkpoint_name": "sentence-transformers/all-MiniLM-L6-v2", "text_trivial_aug_maxscale": 0},
            ),
            "image": ("timm_image", {"checkpoint_name": "resnet18.tv_in1k", "image_size": int(size)}),
        }
        used = dict(towers[column] for column in self.columns)
        settings = {f"model.{name}.{key}": value for name, own in used.items() for key, value in own.items()}
        settings["model.names"] = [*used, "fusion_mlp"] if len(used) > 1 else list(used)
        settings |= {f"env.{key}": 32 for key in ("batch_size", "per_gpu_batch_size")}
        settings |= {f"env.{key}": 0 for key in ("num_workers", "num_workers_inference")}
        settings |= {"optim.lr": 4e-4, "optim.max_epochs": int(epochs), "optim.val_check_interval": 1.0}
        self.model = MultiModalPredictor("category", "multiclass", path=f"{scratch}/model", enable_progress_bar=False)
        kinds = {column: "image_path" if column == "image" else "text" for column in self.columns}
        held_out = min(max(500 / len(rows), 0.1), 0.2)  # its own default, under 5,000 rows
        self.rows_trained = (1 - held_out) * len(rows) * int(epochs)
        self.model.fit(
            rows[[*self.columns, "category"]], hyperparameters=settings, column_types=kinds, holdout_frac=held_out
        )

    def __call__(self, rows: pd.DataFrame) -> list[str]:
        return list(self.model.predict(rows[self.columns]))


def main(name: str, train: str, test: str, *more: str) -> None:
    peer = {"tfidf-words": Words, "napkinxc": LabelTree, "autogluon": AutoGluon}[name]
    options, timed = (more, test) if peer is AutoGluon else ((), [*more, test][0])
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        rows, started = table(train), time.perf_counter()
        model = peer(rows, scratch, *options)
        found = {"fit_seconds": time.perf_counter() - started, "rows_trained": getattr(model, "rows_trained", None)}
        started = time.perf_counter()
        guesses = model(rows := table(timed))
        found["rows_per_second"] = len(rows) / (time.perf_counter() - started)
        if timed != test:
            guesses = model(rows := table(test))
    print(json.dumps(found | {"accuracy": float((rows["category"] == guesses).mean())}))


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
