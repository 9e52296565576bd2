"""Indexes and queries, through the verbs."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from catalogs import command, photo, read_csv, write_csv
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, SiglipConfig, SiglipModel

import pmtl_lightning
from pmtl_lightning import InputError, index, load, open_index, search
from pmtl_lightning.pipeline import gallery
from pmtl_lightning.search import encoders, vectors
from pmtl_lightning.search.encoders import Encoders


@pytest.fixture(scope="module")
def rows(shop):
    return [{**row, "image": str(shop.parent / row["image"])} for row in read_csv(shop)]


@pytest.fixture(scope="module")
def chain_index(trained, shop, tmp_path_factory):
    index(shop, folder := tmp_path_factory.mktemp("indexes") / "chain", model=trained)
    return open_index(folder)


def ids(answer):
    return [hit["id"] for hit in answer["hits"]]


def test_hits_equal_brute_force_with_no_filter_in_a_subtree_and_on_the_predicted_path(chain_index, trained, rows):
    stored, category = np.array(chain_index.vectors, float), {row["id"]: row["category"] for row in rows}
    predicted = load(trained).predict(rows[:9])["category"]
    for options, allowed in [
        ({"paths": "none"}, [""] * 9),
        ({"paths": "none", "under": "garden>RED"}, ["Garden > Red"] * 9),
        ({"paths": "best"}, predicted),
    ]:
        answers = chain_index.search(queries=rows[:9], by="image", k=7, **options)
        for row, answer, prefix in zip(rows, answers, allowed, strict=False):
            distances = np.linalg.norm(stored - stored[chain_index.ids.index(row["id"])], axis=1)
            scores = {own: 1 - distance**2 / 2 for own, distance in zip(chain_index.ids, distances, strict=True)}
            best = sorted(
                score for own, score in scores.items() if own != row["id"] and category[own].startswith(prefix)
            )
            assert (answer["query"], row["id"] in ids(answer)) == (row["id"], False)
            assert [hit["score"] for hit in answer["hits"]] == pytest.approx(best[::-1][:7], abs=1e-5)
            assert [hit["score"] for hit in answer["hits"]] == pytest.approx(
                [scores[own] for own in ids(answer)], abs=1e-5
            )


def test_a_small_leaf_or_a_wrong_label_still_gives_k_hits_but_not_under_the_papers_filter(trained, rows):
    first = [row for row in rows if row["category"] == rows[0]["category"]]
    gallery = [*first[:2], {**first[2], "category": "Attic"}, *(row for row in rows if row not in first)]
    index(gallery, "index", model=trained)
    assert sorted(ids(search("index", image=first[2]["image"], paths="best")[0])) == [row["id"] for row in first[:2]]
    found = ids(search("index", image=first[2]["image"])[0])
    assert (len(found), set(found[:3])) == (10, {row["id"] for row in first[:3]})


def test_a_photo_finds_itself_at_distance_zero_and_an_id_never_does(chain_index, rows):
    for image in (rows[5]["image"], Path(rows[5]["image"]).read_bytes(), Image.open(rows[5]["image"])):
        best = chain_index.search(image=image, paths="none")[0]["hits"][0]
        assert (best["id"], best["score"]) == (rows[5]["id"], pytest.approx(1, abs=1e-5))
    (answer,) = chain_index.search(id=rows[5]["id"], k=1000)
    assert sorted(ids(answer)) == sorted(row["id"] for row in rows if row is not rows[5])
    assert {hit["category"] for hit in answer["hits"][:10]} == {rows[5]["category"]}


def test_an_empty_gallery_has_no_hits(trained, rows):
    Path("empty.csv").write_text("id,image,category\n")
    assert index("empty.csv", "index", model=trained)["products"] == 0
    assert search("index", image=rows[0]["image"])[0]["hits"] == []


def test_a_moved_index_needs_neither_its_model_nor_its_photos(options, tmp_path, rows):
    shutil.copytree(options["data"].parent, "shop")
    index("shop/catalog.csv", "index", model=options["out"])
    before = search("index", image=rows[0]["image"])
    for gone in ("shop", options["out"]):
        shutil.rmtree(gone)
    assert search(shutil.move("index", "moved"), image=rows[0]["image"], sheet="sheet.html") == before
    assert Path("sheet.html").read_text().count("<img") == 11


def test_an_update_embeds_only_what_is_new_and_equals_a_fresh_index(trained, rows):
    index(rows[:100], "index", model=trained)
    Path("new.png").write_bytes(photo(7))
    changed = [{**rows[10], "image": "new.png"}, {**rows[11], "category": "Attic"}, *rows[12:105]]
    summary = index(changed, "index")
    assert [summary[key] for key in ("products", "embedded", "removed")] == [95, 6, 10]
    index(changed, "fresh", model=trained)
    updated, fresh = open_index("index"), open_index("fresh")
    assert updated.ids == fresh.ids
    np.testing.assert_allclose(updated.vectors, fresh.vectors, atol=1e-5)
    assert ids(updated.search(id=rows[12]["id"], under="Attic")[0]) == [rows[11]["id"]]
    assert len(list(Path("index").glob("*-*"))) == 2


def test_an_interrupted_build_goes_on_and_the_old_index_answers_meanwhile(trained, rows, monkeypatch):
    index(rows[:20], "index", model=trained)
    embed, calls = Encoders.embed, iter([True, False])
    with monkeypatch.context() as patch:
        patch.setattr(gallery, "SECONDS_BETWEEN_SHARDS", 0)
        patch.setattr(Encoders, "embed", lambda *arguments: embed(*arguments) if next(calls) else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            index(rows, "index")
    assert len(open_index("index").ids) == 20
    assert index(rows, "index")["embedded"] == 240 - 20 - gallery.ROWS_AT_ONCE


def test_the_wrong_encoder_a_wrong_folder_of_photos_and_repeated_ids_leave_the_index_as_it_was(trained, fused, rows):
    index(rows[:20], "index", model=fused)
    for table, options, message in [
        (rows, {"model": trained.folder / "level2"}, "another model or encoder"),
        ([{**row, "image": "none.png"} for row in rows], {}, "240 of 240 rows fail"),
        ([{"id": "1", "title": "a", "category": "A"}], {}, "holds photos"),
        (rows[:3] * 2, {}, "Lines 1 and 4 have the id 'P001'"),
        (rows[15:], {}, "remove 15 of the 20"),
        ([{**row, "id": ""} for row in rows], {}, "240 rows: no id"),
        ([{"sku": row["id"], "image": row["image"]} for row in rows], {}, "data.columns.id=NAME"),
        (rows, {"bridge": [{**row, "image": "none.png"} for row in rows]}, "240 of 240 rows fail"),
    ]:
        with pytest.raises(InputError, match=message):
            index(table, "index", **options)
    assert len(open_index("index").ids) == 20
    assert index(rows[:20], "index", model=trained.folder / "level2", force=True)["embedded"] == 20
    with pytest.raises(InputError, match="is not an index"):
        index(rows, trained.folder, model=trained)


def test_rows_with_no_category_get_the_models_and_rows_with_no_photo_are_listed(trained, rows):
    bare = [{"id": row["id"], "image": row["image"]} for row in rows[:40]] + [{"id": "none", "image": ""}]
    summary = index(bare, "index", model=trained)
    assert (summary["predicted_categories"], summary["left_out"]) == (40, {"no photo": 1})
    assert [row["id"] for row in read_csv("index/left_out.csv")] == ["none"]
    assert index(bare, "index")["embedded"] == 0
    found = {hit["id"]: hit["category"] for hit in search("index", image=rows[99]["image"], k=40)[0]["hits"]}
    assert [found[row["id"]] for row in rows[:40]] == load(trained).predict(bare[:40])["category"].tolist()


def test_the_bridge_leads_from_titles_to_photos_of_a_gallery_with_no_titles(fused, rows):
    gallery = [{**row, "title": "", "description": ""} for row in rows[:40]]
    summary = index(gallery, "index", model=fused, bridge=rows[40:])
    assert (summary["titles_to_photos"], summary["embedded"]) == (["bridge"], 0)  # the run's cache had the photos
    for weighted in (True, False):
        scores = search("index", queries=rows[:40], by="text", k=1, weighted=weighted, score=True)["scores"]
        assert {line["relevance"]: line["top_k_accuracy"] > 0.7 for line in scores} == {"id": False, "leaf": True}


def test_a_gallerys_own_titles_are_its_bridge_but_never_for_their_own_row(fused, rows):
    index(rows, "index", model=fused)
    assert ids(search("index", text=f"{rows[3]['title']} {rows[3]['description']}", neighbours=1)[0])[0] == "P004"
    assert "P004" not in ids(search("index", queries=rows[3:4], by="text", neighbours=1, k=1)[0])


def test_a_catalog_with_no_photos_is_searched_by_its_titles(fused, rows):
    titles = [{key: row[key] for key in ("id", "title", "category")} for row in rows]
    assert index(titles, "index", model=fused)["holds"] == "text"
    (line,) = search("index", queries=titles[:30], by="text", k=1, score=True)["scores"]
    assert (line["relevance"], line["ndcg"] > 0.9) == ("leaf", True)
    with pytest.raises(InputError, match="holds titles"):
        search("index", image=rows[0]["image"])


def test_the_dual_encoder_scores_as_siglip_does_and_needs_no_model_or_titles(rows, monkeypatch):
    monkeypatch.setattr("pmtl_lightning.model.extractor.has_bf16", lambda device: False)
    monkeypatch.setattr(encoders, "has_bf16", lambda device: False)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "red": 2, "plate": 3}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained("siglip")
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    towers = {"text_config": small | {"vocab_size": 4, "max_position_embeddings": 8}}
    torch.manual_seed(0)
    siglip = (
        SiglipModel(SiglipConfig(**towers, vision_config=small | {"image_size": 32, "patch_size": 8}))
        .bfloat16()
        .float()
    )
    siglip.save_pretrained("siglip")
    Path("siglip/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    index([{"image": row["image"]} for row in rows[:8]], "index", encoder="siglip")
    shutil.rmtree("siglip")
    pixels = torch.tensor(np.stack([Image.open(row["image"]) for row in rows[:8]])).permute(0, 3, 1, 2) / 127.5 - 1
    expected = siglip.eval()(input_ids=torch.tensor([[2, 3, 0, 0, 0, 0, 0, 0]]), pixel_values=pixels)
    found = {int(hit["id"]): hit["score"] for hit in search("index", text="Red PLATE")[0]["hits"]}
    assert [found[row] for row in range(1, 9)] == pytest.approx(
        (expected.image_embeds @ expected.text_embeds[0]).tolist(), abs=1e-4
    )


def test_row_numbers_are_not_taken_for_ids_that_match(trained, rows):
    index([{"image": row["image"]} for row in rows[:8]], "index", model=trained)
    other, same = search("index", queries=[{"image": rows[8]["image"]}, {"image": rows[1]["image"]}], by="image")
    assert (ids(other)[0], "2" in ids(same)) == ("1", False)


def test_scoring_without_ids_does_not_count_a_querys_own_photo(trained, rows):
    index([{**row, "group": row["id"]} for row in rows[:8]], "index", model=trained)
    queries = [{"image": row["image"], "group": row["id"]} for row in rows[3:8]]
    (line,) = search("index", queries=queries, by="image", k=1, score=True)["scores"]
    assert (line["with_nothing_relevant"], line["top_k_accuracy"]) == (5, 0)


def test_a_large_index_answers_through_an_update_and_force_mends_a_damaged_one(trained, rows, monkeypatch):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", 100)
    monkeypatch.setattr(vectors, "SHORTEST_SCAN", 1)
    assert not index(rows, "index", model=trained)["exact"]
    opened = open_index("index")
    index(rows[1:], "index")
    assert ids(opened.search(image=rows[0]["image"], paths="none", k=1)[0]) == ["P001"]
    os.truncate(next(Path("index").glob("*/lists.faiss")), 100)
    with pytest.raises(InputError, match=r"damaged.*--force"):
        index(rows, "index")
    assert index(rows, "index", force=True)["embedded"] == 240


@pytest.mark.gpu
def test_an_index_built_on_a_gpu_gives_the_cpus_hits(trained, rows, monkeypatch):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", 100)
    index(rows, "index", model=trained)
    on_gpu, on_cpu = (open_index("index", device).search(queries=rows, by="image") for device in ("cuda", "cpu"))
    scores = [[[hit["score"] for hit in answer["hits"]] for answer in own] for own in (on_gpu, on_cpu)]
    np.testing.assert_allclose(*scores, atol=0.002)


def test_scores_by_item_count_the_other_photos_of_it_and_a_query_with_no_photo_misses(trained, rows):
    gallery = [{**row, "id": row["id"] + copy, "group": row["id"]} for row in rows[:8] for copy in "ab"]
    index(gallery, "index", model=trained)
    metrics = search("index", queries=[*gallery[:3], {**gallery[3], "image": ""}], by="image", k=1, score=True)
    assert metrics["unanswered"] == 1
    assert [(line["relevance"], line["recall"], line["ndcg"]) for line in metrics["scores"]] == [
        ("item", 0.75, 0.75),
        ("leaf", 0.75, 0.75),
    ]


def test_the_commands_print_a_line_for_each_query_and_a_sheet_in_which_text_stays_text(trained, rows):
    nasty = "&lt;script&gt;alert(1)&lt;/script&gt;\"'"
    table = write_csv(
        "t.csv", [{**row, "id": f"<i>{row['id']}", "title": nasty, "category": 'a" onclick="<b'} for row in rows[:5]]
    )
    assert "holds the photos of 5 products" in command("index", table, "-o", "index", "--model", trained.folder).stdout
    finished = command("search", "index", "--queries", table, "--by", "image", "-k", 2, "--json", "--sheet", "s.html")
    lines = [json.loads(line) for line in finished.stdout.splitlines()]
    assert [(line["query"], list(line["hits"][1])) for line in lines] == [
        (f"<i>P00{n}", ["id", "score", "category"]) for n in range(1, 6)
    ]
    page = BeautifulSoup(Path("s.html").read_text(), "html.parser")
    assert (len(page("figure")), page(["script", "i", "b"]), page(onclick=True)) == (15, [], [])
    assert callable(pmtl_lightning.search)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({}, "Name one query"),
        ({"id": "nobody"}, "no product with the id"),
        ({"id": "P001", "k": 0}, "k cannot be 0"),
        ({"id": "P001", "under": "Garden > Redd"}, "Did you mean 'Garden > Red'"),
        ({"image": "none.png"}, "photo missing"),
        ({"image": "a.png", "by": "photo"}, "goes with"),
        ({"text": "plate"}, "no bridge"),
        ({"queries": [{"title": "a"}], "by": "image"}, "no column 'image'"),
    ],
)
def test_a_query_that_cannot_be_answered_says_why(chain_index, query, message):
    with pytest.raises(InputError, match=message):
        chain_index.search(**query)
