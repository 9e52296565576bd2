"""Calibration, the precision promise, known parents and the top k."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from catalogs import random_tree, read_csv, vague_titles, write_catalog, write_csv
from PIL import Image

from pmtl_lightning import InputError, evaluate, load, predict, run
from pmtl_lightning.model.beliefs import believe, narrowed
from pmtl_lightning.model.calibration import THRESHOLDS, Evidence, Labels, tally
from pmtl_lightning.model.decoding import below
from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.taxonomy import Taxonomy, lineage

NEW = vague_titles(3000, seed=1, prefix="n")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vague")
    return load(run(data=write_csv(folder / "t.csv", vague_titles(3000, seed=0)), out=folder / "run", recipe="fast"))


def delivered(answers, rows):
    pairs = [(safe, row["category"]) for safe, row in zip(answers.safe_category, rows, strict=True) if safe]
    return np.mean([label.startswith(safe) for safe, label in pairs])


def top_of(logits):
    return Scores(logits.log_softmax(1), torch.ones(len(logits), dtype=torch.bool)).top()


@pytest.mark.parametrize("seed", range(8))
def test_a_nodes_probability_is_the_sum_of_its_leaves_and_all_add_up_to_one(seed):
    torch.manual_seed(seed)
    tree = random_tree(random.Random(seed))
    logits, curve = 3 * torch.randn(20, len(tree.leaves)), torch.randn(1, 3)
    parents = [random.Random(row).choice([(), *tree.nodes]) for row in range(20)]
    spans = torch.tensor([tree.spans[parent] for parent in parents])
    beliefs = believe(top_of(below(logits.log_softmax(1), tree, parents)), spans, curve, tree)
    stored = believe(narrowed(top_of(logits), spans, len(tree.leaves)), spans, curve, tree)
    assert torch.allclose(beliefs.chances.sum(1), torch.ones(20), atol=1e-4)
    assert torch.allclose(stored.along, beliefs.along, atol=1e-4)
    for leaves, chances, along in zip(beliefs.leaves, beliefs.chances, beliefs.along, strict=True):
        assert (chances[:-1] >= chances[1:]).all()
        for depth, node in enumerate(lineage(tree.leaves[leaves[0]])):
            under = [tree.leaves[leaf][: len(node)] == node for leaf in leaves]
            assert abs(along[depth] - chances[under].sum()) < 1e-4


def test_the_tally_agrees_with_counting_row_by_row():
    torch.manual_seed(0)
    along, right, counted = torch.rand(200, 4).pow(0.1).cumprod(1), torch.rand(200, 4) < 0.8, torch.rand(200, 4) < 0.9
    answered, hits = tally(along, right, counted)
    for place in range(0, len(THRESHOLDS), 9):
        node = torch.arange(1, 5) == (along >= THRESHOLDS[place]).sum(1, keepdim=True)
        assert (answered[place], hits[place]) == ((node & counted).sum(), (node & counted & right).sum())


def simulated(rows, leaves, sharpness):
    """A model whose logits are the true ones times `sharpness`, and labels drawn from the true ones."""
    tree = Taxonomy((f"{leaf // 5:02}", f"{leaf:03}") for leaf in range(leaves))
    logits = torch.randn(rows, leaves) * torch.rand(rows, 1) * 12
    labels = [tree.leaves[leaf] for leaf in logits.softmax(1).multinomial(1)[:, 0]]
    return top_of(logits * sharpness), Labels.of(labels, tree), tree


@pytest.mark.parametrize("sharpness", [0.3, 4])
def test_a_timid_and_a_rash_model_are_both_calibrated(sharpness):
    torch.manual_seed(0)
    curve = Evidence.of(*simulated(2000, 100, sharpness)).curve
    top, labels, tree = simulated(5000, 100, sharpness)
    accuracy = labels.verdicts(top.leaves[:, 0])[0][:, -1].float().mean()
    assert abs(top.log_probs[:, 0].exp().mean() - accuracy) > 0.15
    assert abs(believe(top, labels.spans[:, 0], torch.tensor([curve]), tree).along[:, -1].mean() - accuracy) < 0.02


def test_a_promise_from_few_rows_is_seldom_broken():
    torch.manual_seed(0)
    answered, hits = Evidence.of(*simulated(40_000, 20, 1), curve=[0, 0, 0]).tallies[0]
    thresholds = [Evidence.of(*simulated(400, 20, 1), curve=[0, 0, 0]).threshold(0.95) for _ in range(60)]
    places = [int(torch.searchsorted(THRESHOLDS, own)) for own in thresholds if own <= 1]
    assert len(places) > 50
    assert sum(hits[place] / answered[place] < 0.95 for place in places) <= 6


@pytest.mark.parametrize("precision", [0.9, 0.97])
def test_the_promise_holds_on_new_rows_and_evaluate_says_the_same(model, precision):
    answers, metrics = model.predict(NEW, min_precision=precision), evaluate(model, NEW)
    assert metrics["leaf_accuracy"] < 0.89
    assert metrics["calibration_error"] < 0.03
    assert precision - 0.005 < delivered(answers, NEW) < 1
    assert all(map(str.startswith, answers.category, answers.safe_category, strict=True))
    depths = answers.safe_category.map(lambda path: path.count(">") + bool(path))
    assert (depths == 2).mean() > 0.3
    assert (depths == 1).any()
    (promise,) = (own for own in metrics["promises"] if own["asked"] == precision)
    assert [promise["precision"], promise["with_a_leaf"]] == pytest.approx(
        [delivered(answers, NEW), (depths == 2).mean()]
    )


def test_below_a_known_parent_the_promise_holds_without_counting_the_parent(model):
    rows = [{**row, "Dept": row["category"][:2].lower()} for row in NEW]
    answers = model.predict(rows, parent_column="dept", min_precision=0.97, top_k=6)
    assert (answers.safe_category.str[:2] == [row["category"][:2] for row in rows]).all()
    assert delivered(answers.replace({"safe_category": {f"D{n}": "" for n in range(3)}}), rows) > 0.965
    assert np.mean(answers.category == [row["category"] for row in rows]) == pytest.approx(
        evaluate(model, rows)["accuracy_given_parent"][1]
    )
    assert np.allclose(answers.filter(like="confidence").sum(axis=1), 1, atol=1e-4)
    assert set(answers.category_5) == {""}  # a department has four leaves


def test_a_parent_may_be_empty_unknown_or_a_leaf(model):
    parents = ["", "Attic", "D1 > Attic", "D2 > S3"]
    free, unknown, partly, leaf = model.predict(
        [{**NEW[0], "p": own} for own in parents], parent_column="p", min_precision=0.9
    ).itertuples()
    assert (free.note, free.category) == ("", model.predict(NEW[:1]).category[0])
    assert (unknown.note, unknown.category) == ("parent is not in the model's tree", free.category)
    assert (partly.note, partly.category[:2]) == (unknown.note, "D1")
    assert (bool(free.safe_category), unknown.safe_category, partly.safe_category) == (True, "", "D1")
    assert (leaf.category, leaf.confidence) == ("D2 > S3", 1)
    with pytest.raises(InputError, match=r"no column 'dept'.*id, title, category"):
        model.predict(NEW[:1], parent_column="dept")


def test_the_top_paths_are_distinct_and_in_order(model):
    predict(model, NEW[:20], "out.csv", top_k=3)
    for row, best in zip(read_csv("out.csv"), model.predict(NEW[:20]).category, strict=True):
        assert row["category"] == best not in (row["category_2"], row["category_3"])
        assert float(row["confidence"]) >= float(row["confidence_2"]) >= float(row["confidence_3"])
    for asked, message in [({"top_k": 33}, "32"), ({"min_precision": 97}, "less than 1")]:
        with pytest.raises(InputError, match=message):
            model.predict(NEW[:1], **asked)


def test_too_few_rows_for_a_promise_are_named(trained, rows, capsys):
    assert not load(trained).predict(rows, min_precision=0.99).safe_category.any()
    assert (
        "48 unseen rows are too few to promise a precision of 0.99, which takes at least 299" in capsys.readouterr().err
    )


def test_trusted_labels_replace_the_training_tables_and_seen_rows_prove_nothing(tmp_path, capsys):
    chance, rows = random.Random(0), vague_titles(2000, seed=0)
    noisy = [{**row, "category": chance.choice(rows)["category"]} if chance.random() < 0.2 else row for row in rows]
    result = run(data=write_csv("t.csv", noisy), recipe="fast")
    assert not load(result).predict(NEW, min_precision=0.97).safe_category.any()
    answers = load(result, trusted=[*NEW[:1500], *rows[:100]]).predict(NEW[1500:], min_precision=0.97)
    assert "more were seen in training, and are left out" in capsys.readouterr().err
    assert (answers.safe_category != "").mean() > 0.4
    assert delivered(answers, NEW[1500:]) > 0.965
    assert not load(result, trusted=NEW[:5] * 100).predict(NEW, min_precision=0.9).safe_category.any()
    with pytest.raises(InputError, match="seen in training"):
        load(result, trusted=rows)


def test_a_row_without_its_title_is_held_to_the_evidence_of_photos_alone(tmp_path):
    def blind(rows):
        return [
            {**row, "image": other["image"]}
            for row, other in zip(rows, random.Random(0).sample(rows, 240), strict=True)
        ]

    table = write_catalog(tmp_path, blind)
    fusion, rows = load(run(data=table, configs="tiny")), read_csv(table)[:40]
    assert fusion.predict(rows, min_precision=0.95).safe_category.all()
    assert not fusion.predict([{"image": row["image"]} for row in rows], min_precision=0.95).safe_category.any()


def test_a_product_unlike_any_in_training_gets_a_low_confidence(trained, fused, model, rows):
    noise = [Image.fromarray(np.random.default_rng(seed).integers(0, 255, (32, 32, 3), np.uint8)) for seed in range(5)]
    titles = ["xqzw jjyk", "東京タワーの入場券", "Hydraulic excavator", "?", "Продам трактор"]
    strange = [{"title": title, "image": photo} for title, photo in zip(titles, noise, strict=True)]
    for own, usual in ((load(trained), rows), (load(fused), rows), (model, NEW[:100])):
        answers = own.predict(strange, min_precision=0.8)
        assert answers.confidence.max() < 0.3
        assert not answers.safe_category.any()
        assert answers.note.str.contains("unlike the training rows").sum() >= 4
        assert not own.predict(usual).note.any()


def test_a_new_brand_or_a_recompressed_photo_is_not_strange(trained, fused, rows):
    def as_jpeg(path):
        Image.open(io.BytesIO(Path(path).read_bytes())).save(saved := io.BytesIO(), "JPEG", quality=85)
        return saved.getvalue()

    assert load(trained).predict([{"image": as_jpeg(row["image"])} for row in rows]).confidence.median() > 0.9
    renamed = [{"title": "Zenith " + row["title"].split(" ", 1)[1]} for row in rows]
    assert load(fused).predict(renamed).confidence.median() > 0.9


def test_a_title_without_the_description_that_training_had_gets_no_promise(fused, rows, capsys):
    assert load(fused).predict([{**row, "image": None} for row in rows], min_precision=0.9).safe_category.all()
    assert not load(fused).predict([{"title": row["title"]} for row in rows], min_precision=0.9).safe_category.any()
    assert "0 unseen rows with no photo and no description are too few" in capsys.readouterr().err


def test_variants_of_one_item_are_one_piece_of_evidence():
    rows = [
        {"title": f"kind{item % 2 * 1111} item{item} size {size}", "category": f"K{item % 2}", "group": item}
        for item in range(1, 21)
        for size in range(20)
    ]
    assert load(run(data=write_csv("t.csv", rows), recipe="fast")).calibration.of("text").rows == 20


def test_new_words_and_leaves_that_the_catalog_lacks_do_not_make_a_model_too_sure():
    def long_tail(rows, seed):
        chance = random.Random(seed)
        for number, row in enumerate(rows):
            row["title"] += "".join(" " + "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=8)) for _ in range(6))
            if number % 8 == 0:  # a leaf of its own, which its title names
                name = "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=9))
                row |= {"title": f"{name} {row['title']}", "category": f"{row['category'][:2]} > {name}"}
        return rows

    result = run(data=write_csv("t.csv", long_tail(vague_titles(2000, seed=0), 0)), recipe="fast")
    metrics = evaluate(result, long_tail(vague_titles(3000, seed=1), 1))
    assert metrics["calibration_error"] < 0.04
    assert metrics["promises"][0]["precision"] > 0.89


def test_nothing_is_safe_below_a_parent_that_the_stored_scores_would_lack(model, monkeypatch):
    rows = [row | {"p": "D0"} for row in NEW[:400] if not row["category"].startswith("D0")]

    def deeper():
        return model.predict(rows, parent_column="p", min_precision=0.7).safe_category != "D0"

    before = deeper()
    monkeypatch.setattr("pmtl_lightning.model.scorer.TOP_LEAVES", 2)
    listed = (
        model.predict(rows, top_k=2)[["category", "category_2"]].map(lambda path: path.startswith("D0")).any(axis=1)
    )
    assert before[~listed].any()
    assert not deeper()[~listed].any()
