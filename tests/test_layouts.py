"""The papers' data sets, on small files in their true formats."""

import gzip
import random
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from catalogs import photo, surveyed, write_csv

from pmtl_lightning import InputError, check, evaluate, run


def write_idx(folder, prefix, count, pack):
    labels = np.arange(count, dtype=np.uint8) % 10
    images = np.random.default_rng(count).integers(0, 40, (count, 28, 28), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[2 * label : 2 * label + 6] = 255
    folder.mkdir(parents=True, exist_ok=True)
    end = ".gz" * (pack is gzip.compress)
    (folder / f"{prefix}-labels-idx1-ubyte{end}").write_bytes(pack(struct.pack(">II", 2049, count) + labels.tobytes()))
    header = struct.pack(">IIII", 2051, count, 28, 28)
    (folder / f"{prefix}-images-idx3-ubyte{end}").write_bytes(pack(header + images.tobytes()))


@pytest.mark.parametrize(("below", "pack"), [("", gzip.compress), ("FashionMNIST/raw", bytes)])
def test_fashion_mnist_trains_from_its_idx_files_and_leaves_plain_tables(below, pack):
    write_idx(Path("data", below), "train", 100, pack)
    write_idx(Path("data", below), "t10k", 30, pack)
    settings = {"stages.fe-image.encoder.name": "conv4-flat"}
    result = run(recipe="frozen-fewshot", data="data", configs=["fashion-mnist", "tiny"], settings=settings)
    assert (result.catalog["nodes_by_level"], result.catalog["split"]["test"]) == ([2, 6, 10], 30)
    metrics = evaluate(result, result.folder / "prepare" / "test.parquet")
    assert (metrics["rows"], metrics["rows_seen_in_training"], metrics["leaf_accuracy"] > 0.9) == (30, 0, True)


def test_a_folder_without_the_data_set_or_with_a_damaged_file_is_named():
    with pytest.raises(InputError, match="no train-images-idx3-ubyte in"):
        check(".", configs="fashion-mnist")
    for prefix in ("train", "t10k"):
        write_idx(Path(), prefix, 20, bytes)
    Path("t10k-images-idx3-ubyte").write_bytes(bytes(100))
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte cannot be read"):
        check(".", configs="fashion-mnist")


def test_deepfashion_tests_on_its_queries_and_keeps_its_gallery_out_of_training():
    folders, lines = ["MEN/Denim", "MEN/Suiting", "WOMEN/Denim", "WOMEN/Skirts"], []
    for number in range(48):
        part = ["train", "train", "query", "gallery"][number // 4 % 4]
        item = f"id_{number % 4}{number // 16}{part == 'train'}"
        name = f"img/{folders[number % 4]}/{item}/{number}_1_front.jpg"
        Path("Img", name).parent.mkdir(parents=True, exist_ok=True)
        Path("Img", name).write_bytes(photo(number))
        lines.append(f"{name:<70} {item} {part:<10}")
    Path("Eval").mkdir()
    Path("Eval/list_eval_partition.txt").write_text("\r\n".join(["48", "image_name item_id evaluation_status", *lines]))
    result = run("prepare", data=".", configs="deepfashion")
    assert (result.catalog["rows"], result.catalog["split"]["test"], result.catalog["nodes_by_level"]) == (
        36,
        12,
        [2, 3, 4],
    )
    tables = {part: pd.read_parquet(result.model / f"{part}.parquet") for part in ("train", "query", "gallery")}
    assert [len(table) for table in tables.values()] == [24, 12, 12]
    assert set(tables["query"]["group"]) == set(tables["gallery"]["group"])
    assert "MEN > Full-body > Suiting" in set(tables["gallery"]["category"])
    assert all(Path(name).is_file() for name in tables["gallery"]["image"])


@pytest.mark.parametrize("share", [0.1, 0.25, 0.4, 0.9])
def test_a_test_share_is_taken_from_each_leaf_and_leaves_each_a_training_row(share):
    sizes = {f"leaf{number}": random.Random(number).choice([1, 2, 7, 40, 100]) for number in range(30)}
    rows = [{"title": f"{leaf} {row}", "category": leaf} for leaf, size in sizes.items() for row in range(size)]
    found = surveyed(write_csv("t.csv", rows), test_share=share)
    tested = Counter(row.label[0] for row in found.rows if row.side == "test")
    assert all(abs(tested[leaf] - share * size) <= 1 for leaf, size in sizes.items())
    assert len(found.taxonomy.leaves) == 30
