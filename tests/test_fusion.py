"""Titles and photos together."""

import itertools
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from catalogs import encoded, write_catalog
from PIL import Image
from torch.nn import functional as F

from pmtl_lightning import InputError, evaluate, load, plan, run
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.networks.feature_fusion import LowRank
from pmtl_lightning.networks.score_fusion import CANDIDATES, SCALE, TINY, shortlist_of
from pmtl_lightning.pipeline import features
from pmtl_lightning.pipeline.context import Context
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.plan import Planner
from pmtl_lightning.pipeline.unseen import Unseen
from pmtl_lightning.training.gates import choose_gates

METHODS = ["scores", "highway", "lmf", "concat"]


def two_halves(count, seed, label="{word} > {colour}"):
    """The title says one half of the label, and the photo the other."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        word, colour = chance.choice(["cup", "pan"]), chance.randrange(2)
        shade = [chance.randrange(90) for _ in range(3)]
        shade[colour] += 160
        photo = encoded(Image.new("RGB", (16, 16), tuple(shade)))
        category = label.format(word=word, colour=colour, parity=(word == "cup") ^ colour)
        rows.append({"title": f"{word} {chance.randrange(10**6)}", "image": photo, "category": category})
    return rows


def table(rows, name="t.parquet"):
    pd.DataFrame(rows).to_parquet(name)
    return name


@pytest.mark.parametrize("method", METHODS)
def test_fusion_solves_a_task_at_which_each_modality_alone_fails(method):
    settings = {"stages.fusion-train.methods": method, "stages.fusion-train.epochs": 20}
    settings["stages.fusion-train.inputs"] = ["fe-ngram", "fe-text", "fe-image"]  # `fe-head` sees both by itself
    result, fresh = run(data=table(two_halves(300, 0)), configs="tiny", settings=settings), two_halves(100, 1)
    assert evaluate(result, fresh)["leaf_accuracy"] > 0.95
    for member in ("fe-ngram", "fe-text", "fe-image"):
        assert evaluate(result.folder / member, fresh)["leaf_accuracy"] < 0.7


def test_fusion_dev_chooses_the_fusion_that_can_learn_a_parity_and_reports_each_beside_each_member():
    settings = {"stages.fusion-train": {"methods": ["concat", "lmf"], "seeds": 2, "epochs": 15}}
    result = run(data=table(two_halves(500, 0, "{parity}")), configs="tiny", settings=settings)
    accuracy = {line["model"]: line["leaf_accuracy"] for line in result.comparison}
    assert list(accuracy) == ["fe-text", "fe-image", "concat", "concat-x2", "lmf", "lmf-x2"]
    assert {(line["side"], line["rows"]) for line in result.comparison} == {("fusion-dev", 20)}
    assert next(line["model"] for line in result.comparison if line["chosen"]).startswith("lmf")
    assert evaluate(result, two_halves(100, 1, "{parity}"))["accuracy"][0] > 0.95
    assert evaluate(result.folder / "fusion-train", two_halves(100, 1, "{parity}"))["accuracy"][0] < 0.85


def test_lmf_equals_the_explicit_outer_product():
    torch.manual_seed(0)
    fusion, text, image = LowRank([3, 4], units=5, rank=2), torch.randn(6, 3), torch.randn(6, 4)
    outer = torch.einsum("bt,bi->bti", F.pad(text, (0, 1), value=1), F.pad(image, (0, 1), value=1))
    weights = torch.einsum("rtu,riu->tiu", *fusion.factors) / 2
    torch.testing.assert_close(fusion(torch.cat([text, image], 1)), torch.einsum("bti,tiu->bu", outer, weights))


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("cbb-fe", {"stages.fe-text.fit_on": ["train", "fusion-train"]}, "leaks: fe-text is fit on the fusion-train"),
        ("cbb-fe", {"stages.fe-image.fit_on": ["train", "fusion-dev"]}, "leaks: fe-image is fit on the fusion-dev"),
        ("cbb-fe", {"stages.fusion-train.fit_on": "train"}, "leaks: fe-text is fit on the train"),
        ("default", {"stages.fusion-train.inputs": "level", "stages.level1.fit_on": "fusion-train"}, "leaks"),
        ("default", {"stages.fusion-train.fit_on": "fusion-dev"}, "cannot be fit on fusion-dev"),
        ("default", {"stages.level.fit_on": "test"}, "cannot be 'test'"),
        ("default", {"stages.fusion-train.inputs": "fe-txt"}, "Did you mean 'fe-text'"),
    ],
)
def test_the_planner_refuses_a_leaky_recipe(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        plan(recipe=recipe, configs="tiny", settings=settings)


def test_unseen_scores_cannot_recall_random_labels_which_the_refit_models_can():
    chance = random.Random(0)
    rows = [
        {"title": " ".join("".join(chance.choices("abcdefghij", k=7)) for _ in range(3)), "category": f"c{number % 20}"}
        for number in range(200)
    ]
    result = run(data=table(rows), configs="tiny")
    prepared = Prepared.load(result.folder / "prepare")
    labels = torch.tensor([prepared.taxonomy.leaf_index[row.label] for row in prepared.rows])
    for stage in ("fe-ngram", "fe-text", "fe-head", "fusion-dev"):
        unseen = Unseen.load(result.folder / stage / "unseen.safetensors")
        assert unseen.rows.tolist() == list(range(200))
        assert (unseen.leaves[:, 0] == labels).float().mean() < 0.15  # chance is 0.05
    for stage in ("fe-ngram", "fe-text"):
        assert evaluate(result.folder / stage, rows)["leaf_accuracy"] > 0.8


@pytest.mark.parametrize("recipe", ["default", "cbb-fe"])
def test_the_labels_of_test_rows_change_no_answer(recipe):
    def answers(name, relabel):
        held = [{**row, "split": "test", "category": relabel or row["category"]} for row in two_halves(40, 1)]
        result = run(
            data=table(two_halves(100, 0) + held, f"{name}.parquet"),
            recipe=recipe,
            out=name,
            configs="tiny",
            settings={"stages.fusion-train.seeds": 1},
        )
        assert result.metrics["fusion-dev"]["test"]["rows"] == 40
        return load(result).predict(two_halves(20, 2))

    assert answers("a", None).equals(answers("b", "cup > 0"))


@pytest.mark.parametrize("recipe", ["default", "cbb-fe"])
def test_a_missing_title_or_photo_uses_what_is_there(recipe, tmp_path, rows):
    def with_gaps(rows):
        return [
            {**row, **[{"title": "", "description": ""}, {"image": ""}, {}, {}, {}][n % 5]}
            for n, row in enumerate(rows)
        ]

    settings = {"stages.fusion-train.seeds": 1}
    model = load(run(data=write_catalog(tmp_path, with_gaps), recipe=recipe, configs="tiny", settings=settings))
    for gap, note in [({"image": "gone.png"}, "photo missing"), ({"title": "", "description": ""}, "no title")]:
        answers = model.predict([{**row, **gap} for row in rows])
        assert set(answers.note) == {note}
        assert (answers.category == [row["category"] for row in rows]).mean() > 0.85
    assert list(model.predict([{"title": "", "image": ""}]).iloc[0][["category", "note"]]) == ["", "no title; no photo"]


@pytest.mark.parametrize(
    ("column", "members"),
    [("title", ["fe-ngram", "fe-words", "fe-parents", "fe-centroids", "fe-names", "fe-text"]), ("image", ["fe-image"])],
)
def test_one_modality_and_flat_labels_need_no_config(column, members, tmp_path):
    shop = write_catalog(
        tmp_path, lambda rows: [{column: row[column], "category": row["category"][:6]} for row in rows]
    )
    result = run(data=shop, configs="tiny")
    assert result.built == ["prepare", *members, "fe-head", "fusion-train", "fusion-dev"]
    assert result.metrics["fusion-dev"]["held-out"]["accuracy"] == evaluate(result, shop)["accuracy"] == [1]


@pytest.mark.parametrize("count", [2, 9])
def test_a_handful_of_rows_is_enough_to_finish(count, tmp_path, rows):
    model = load(run(data=write_catalog(tmp_path, lambda rows: rows[:count]), configs="tiny"))
    assert list(model.predict(rows[:2]).category) == [row["category"] for row in rows[:2]]


@pytest.mark.parametrize("recipe", ["default", "cbb-fe"])
def test_inner_labels_and_shallow_leaves_train(recipe, tmp_path):
    def uneven(rows):
        shallow = [{**row, "category": "Garden"} if "Garden" in row["category"] else row for row in rows]
        return [{**row, "category": row["category"].split()[0]} if n % 7 == 0 else row for n, row in enumerate(shallow)]

    result = run(
        data=write_catalog(tmp_path, uneven), recipe=recipe, configs="tiny", settings={"stages.fusion-train.seeds": 1}
    )
    assert evaluate(result, tmp_path / "catalog.csv")["leaf_accuracy"] > 0.9


def test_a_level_chain_can_be_a_member():
    settings = {"stages.fusion-train.inputs": ["fe-ngram", "level"]}
    result = run(data=table(two_halves(300, 0)), configs="tiny", settings=settings)
    assert result.built == ["prepare", "level1", "level2", "fe-ngram", "fusion-train", "fusion-dev"]
    assert evaluate(result, two_halves(100, 1))["leaf_accuracy"] > 0.95


def test_the_fused_model_stands_alone_and_answers_a_row_alike_in_any_batch(fused, rows):
    rows[0]["title"] = "very long " * 50_000
    together = load(fused).predict(rows)
    moved = load(shutil.copytree(fused.model, "elsewhere"))
    alone = pd.concat([moved.predict([row]) for row in rows])
    assert list(alone.category) == list(together.category)
    assert list(alone.confidence) == pytest.approx(list(together.confidence), abs=0.001)


def test_quick_members_are_refit_on_all_rows_and_count_them_as_seen(fused, shop, rows):
    assert evaluate(fused, shop)["rows_seen_in_training"] == 240
    assert evaluate(fused, [{**row, "title": "new", "image": ""} for row in rows])["rows_seen_in_training"] == 0


def test_features_are_computed_once_for_each_encoder_and_content(tmp_path, monkeypatch):
    shop = write_catalog(tmp_path)
    run("fe-text", data=shop, configs="tiny")
    embedded, original = [], features._embedded
    monkeypatch.setattr(features, "_embedded", lambda *args: embedded.append(len(args[-1])) or original(*args))
    run("fe-text", data=shop, configs="tiny", settings={"stages.fe-text.shrinkage": 1}, force=True)
    shop.write_text(shop.read_text().replace(" 1001,", " new,"))
    run("fe-text", data=shop, configs="tiny", force=True)
    run("fe-text", data=shop, configs="tiny", settings={"stages.fe-text.encoder.max_tokens": 8}, force=True)
    assert embedded == [0, 1, 240]


def test_a_changed_member_makes_only_itself_and_the_fusion_stale(fused, shop):
    statuses = plan(data=shop, out=fused.folder, configs="tiny", settings={"stages.fe-ngram.cost": 1})
    assert [status["stage"] for status in statuses if status["state"] != "done"] == [
        "fe-ngram",
        "fusion-train",
        "fusion-dev",
    ]


def test_a_large_catalog_on_a_cpu_gets_a_lighter_encoder_unless_the_user_names_one(shop, monkeypatch):
    def encoder(**settings):
        job = Job.of("fe-image", data=shop, settings={"machine.accelerator": "cpu", **settings})
        return Planner(job, thorough=False).steps[-1].settings.encoder.name

    assert "siglip2" in encoder()
    monkeypatch.setattr("pmtl_lightning.pipeline.job.LARGE_FOR_A_CPU", 239)
    assert "dinov2-small" in encoder()
    assert encoder(**{"stages.fe-image.encoder.name": "mine"}) == "mine"


def test_rakutens_files_are_read_as_they_are():
    rows = two_halves(40, 0, "{colour}0")
    for number, (row, side) in enumerate(zip(rows, itertools.cycle(["image_train", "image_test"]))):
        Path("images", side).mkdir(parents=True, exist_ok=True)
        Path("images", side, f"image_{number}_product_7{number}.jpg").write_bytes(row["image"])
    products = [
        {"designation": row["title"], "description": "", "productid": f"7{n}", "imageid": n}
        for n, row in enumerate(rows)
    ]
    pd.DataFrame(products).to_csv("X_train_update.csv")
    labels = pd.DataFrame({"prdtypecode": [row["category"] for row in rows]})
    labels.to_csv("Y_train_CVw08PX.csv")
    result = run(data="X_train_update.csv", configs=["tiny", "rakuten"])
    assert (result.catalog["findings"], evaluate(result, "X_train_update.csv")["accuracy"]) == ([], [1])
    labels[::-1].to_csv("Y_train_CVw08PX.csv")
    with pytest.raises(InputError, match="they part at line 2"):
        plan(data="X_train_update.csv", configs=["tiny", "rakuten"])
    assert list(load(result).predict("X_train_update.csv").id[:2]) == ["70", "71"]


def test_a_neural_fusion_is_not_judged_on_what_a_refit_member_recalls():
    chance, rows = random.Random(0), two_halves(500, 0)
    for number, row in enumerate(rows):
        row.update(category=f"c{chance.randrange(30)}", image=row["image"] if number < 60 else None)
        row["title"] = " ".join("".join(chance.choices("abcdefghij", k=7)) for _ in range(3))
    result = run(data=table(rows), configs="tiny", settings={"stages.fusion-train.methods": ["scores", "concat"]})
    assert max(line["leaf_accuracy"] for line in result.comparison) < 0.3


def test_leaves_whose_rows_all_share_a_fold_do_not_mislead_the_fusion():
    def listings(first):
        return [
            {"title": f"kind{n % 9}x {n}", "group": str(n % 9), "category": str(n % 9)}
            for n in range(first, first + 243)
        ]

    assert evaluate(run(data=table(listings(0)), configs="tiny"), listings(999))["leaf_accuracy"] > 0.95


def test_a_model_that_learnt_from_titles_notes_a_row_that_has_only_a_description(fused, rows):
    assert load(fused).predict([{**rows[0], "title": ""}]).note[0] == "no title"
    with pytest.raises(InputError, match="no column 'image' or 'title'"):
        load(fused).predict(table([{"name": "a", "description": "b"}]))


def test_the_head_on_both_encoders_lets_the_default_learn_a_parity():
    result = run(
        data=table(two_halves(1500, 0, "{parity}")), configs="tiny", settings={"stages.fe-head.fewest_steps": 200}
    )
    for stage in ("fe-head", "fusion-dev"):
        assert evaluate(result.folder / stage, two_halves(100, 1, "{parity}"))["accuracy"][0] > 0.95


def test_a_fine_tuned_encoder_gives_the_head_no_features():
    result = run(configs="tiny", settings={"stages.fe-text.fine_tune": True})
    assert list(json.loads((result.folder / "fe-head" / "model.json").read_text())["scorer"]["members"]) == ["fe-image"]
    assert result.metrics["fusion-dev"]["held-out"]["leaf_accuracy"] == 1


def test_a_catalog_in_which_no_row_has_both_modalities(tmp_path, rows):
    def apart(rows):
        return [
            {**row, "image": ""} if n % 3 else {**row, "title": "", "description": ""} for n, row in enumerate(rows)
        ]

    assert evaluate(run(data=write_catalog(tmp_path, apart), configs="tiny"), rows)["leaf_accuracy"] > 0.9


def test_a_photo_is_embedded_only_where_the_title_leaves_doubt_and_is_checked_all_the_same(fused, rows, monkeypatch):
    model, embedded = load(fused), []
    encoder = model.members["fe-image"].network.encoder
    embed = encoder.embed
    monkeypatch.setattr(encoder, "embed", lambda pixels: embedded.append(len(pixels)) or embed(pixels))
    rows[3] |= {"title": "Acme 1003"}
    rows[5] |= {"image": b"broken"}
    answers = model.predict(rows)
    assert list(answers.category) == [row["category"] for row in rows]
    assert (sum(embedded), answers.note[5]) == (1, "photo is damaged or not an image")
    alone = [model.predict([row]).confidence[0] for row in rows[:8]]
    assert alone == pytest.approx(list(answers.confidence[:8]), abs=0.001)


def test_a_gate_is_as_high_as_the_budget_needs():
    torch.manual_seed(0)
    whole = torch.ones(4000, 3)
    honest = torch.rand(4000).pow(0.05)
    for chances, gates in [(torch.ones(4000), [0.9]), (honest.where(honest < 0.98, 1), [0.98]), (honest * 0.9, [])]:
        tier = torch.stack([honest, (torch.rand(4000) < chances).float(), chances], 1)
        assert [gate.threshold for gate in choose_gates([[0]], [tier, whole], 0.0002)] == gates
    assert choose_gates([[0]], [whole[:100], whole[:100]], 0.001) == []


def test_a_sample_for_calibration_comes_from_all_of_a_sorted_table():
    context = SimpleNamespace(seed=0, fits=np.arange(10_000) % 5)
    drawn = Context.sample(context, range(10_000), 300)
    assert {row % 5 for row in drawn} == {0}
    assert {row // 1000 for row in drawn} == set(range(10))


@pytest.mark.parametrize("seed", range(3))
def test_a_shortlist_equals_that_of_the_members_whole_scores(seed):
    torch.manual_seed(seed)
    whole, group = torch.randn(3, 5, 40).mul(3).log_softmax(2), torch.arange(40) // 7
    found = shortlist_of([own.topk(40)[::-1] for own in whole], [group], torch.zeros(40))
    best = whole.exp().mean(0).topk(CANDIDATES).indices
    branch = whole.exp() @ F.one_hot(group).float()
    assert torch.equal(found.candidates, best)
    torch.testing.assert_close(found.features[..., 0] * SCALE, whole[0].gather(1, best))
    torch.testing.assert_close(found.features[..., 3] * SCALE, (branch[0].gather(1, group[best]) + TINY).log())
