import json
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from catalogs import read_csv
from PIL import Image

from pmtl_lightning import InputError, evaluate, export, load, run
from pmtl_lightning.model.batch import Batch


def test_an_export_stands_alone_and_answers_as_its_run_does(fused, shop, rows):
    summary = export(shutil.copytree(fused.folder, "run"), "export")
    shutil.rmtree("run")
    moved = Path("export").rename("moved")
    asked = {"min_precision": 0.95, "top_k": 3}
    assert load(moved).predict(rows, **asked).equals(load(fused).predict(rows, **asked))
    assert evaluate(moved, rows) == evaluate(fused, rows)
    files = [path for path in moved.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert not [path for path in files if "unseen" in path.name]
    everything = b"".join(path.read_bytes() for path in files)
    private = [str(shop.parent), *(row[key] for row in read_csv(shop) for key in ("title", "image"))]
    assert not [text for text in private if text.encode() in everything]
    assert (summary["format"], export(moved, "again")["id"]) == (1, summary["id"])


def test_an_export_replaces_only_an_export(trained, fused):
    assert export(trained, "out")["id"] != export(fused, "out")["id"]
    assert not list(Path("out").glob("level*"))
    Path("out/notes.txt").write_text("mine")
    for target, message in [("out", "other files"), (trained.folder, "overlap"), (trained.model / "x", "overlap")]:
        with pytest.raises(InputError, match=message):
            export(trained, target)
    with pytest.raises(InputError, match="no neural network"):
        export(fused.folder / "fe-ngram", "linear", onnx=True)
    assert [path.name for path in Path().iterdir()] == ["out"]


def test_an_export_keeps_the_promise_of_its_trusted_labels(fused, rows):
    export(fused, "out", trusted=[{**row, "title": "New " + row["title"], "image": None} for row in rows])
    titles = [{key: row[key] for key in ("title", "description")} for row in rows]
    assert load("out").predict(titles, min_precision=0.9).safe_category.all()
    assert load(fused).predict(titles, min_precision=0.97).safe_category.all()
    assert not load("out").predict(titles, min_precision=0.97).safe_category.any()  # 40 rows cannot show that


def as_described(described, rows):
    """What a reader of graphs.json would write."""
    if described["type"] == "uint8":
        size = (described["size"],) * 2
        return np.stack([Image.open(row["image"]).resize(size, Image.Resampling.BICUBIC) for row in rows])
    texts = [re.findall(described["words"], f"{row['title']} {row['description']}".casefold()) for row in rows]
    tokens = [[zlib.crc32(word.encode()) % described["buckets"] for word in text] for text in texts]
    return np.array([own + [-1] * (max(map(len, tokens)) - len(own)) for own in tokens])


@pytest.mark.parametrize("kind", ["chain", "highway"])
def test_onnx_runtime_gives_the_models_answers(kind, trained, fused, shop, rows):
    settings = {"stages.fusion-train.methods": "highway", "stages.fusion-train.seeds": 2}
    result = trained if kind == "chain" else run(data=shop, configs="tiny", settings=settings, from_run=fused.folder)
    assert export(result, "out", onnx=True)["onnx"] == ["model.onnx"]
    assert b"site-packages" not in Path("out/onnx/model.onnx").read_bytes()
    rows[0] |= {"title": "xq", "image": "noise.png"}
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)).save("noise.png")
    described, model = json.loads(Path("out/onnx/graphs.json").read_text()), load("out")
    inputs = {name: as_described(own, rows) for name, own in described["graphs"]["model.onnx"]["inputs"].items()}
    log_probs, leaves, confidence = onnxruntime.InferenceSession("out/onnx/model.onnx").run(None, inputs)
    answers = model.predict(rows)
    assert np.allclose(log_probs, model.score(Batch(list(model.read(rows, labels=False)))).log_probs, atol=0.001)
    assert [described["leaves"][leaf] for leaf in leaves] == list(answers.category)
    assert np.allclose(confidence, answers.confidence, atol=0.001)
