import json
import shutil
from itertools import count, islice
from pathlib import Path

import pandas as pd
import pytest
from catalogs import read_csv, write_catalog, write_csv
from PIL import Image

from pmtl_lightning import InputError, evaluate, load, predict, run
from pmtl_lightning.catalog.products import Product


@pytest.fixture(scope="module")
def model(trained):
    return load(trained)


def test_prediction_reads_no_label(model, rows):
    unlabelled = model.predict([{"id": row["id"], "image": row["image"]} for row in rows])
    assert (unlabelled.category == [row["category"] for row in rows]).mean() > 0.9
    for label in ("Garden > Red > Rods", ">".join("x" * 99)):  # reading the second would be an error
        assert model.predict([{**row, "category": label, "split": "?"} for row in rows]).equals(unlabelled)


def test_a_row_gets_the_same_answer_alone_and_in_any_order(model, rows):
    together = model.predict(rows)
    for other in (pd.concat([model.predict([row]) for row in rows]), model.predict(rows[::-1])[::-1]):
        assert list(other.category) == list(together.category)
        assert list(other.confidence) == pytest.approx(list(together.confidence), abs=0.001)


def test_a_dataframe_keeps_its_index_and_photos_may_be_paths_bytes_or_images(model, rows):
    path = Path(rows[0]["image"])
    with Image.open(path) as image:
        frame = pd.DataFrame({"id": [7, None, 9, 10], "image": [path, path.read_bytes(), image, None]}, index=[*"wxyz"])
        answers = model.predict(frame)
    assert (list(answers.index), list(answers.id)) == ([*"wxyz"], ["7", "", "9", "10"])
    assert list(answers.category) == [rows[0]["category"]] * 3 + [""]
    assert list(model.predict([]).columns) == ["id", "category", "confidence", "note"]


def test_every_row_is_answered_in_order_with_a_note_for_what_went_wrong(model, rows):
    good = rows[0]["image"]
    lines = [
        f"007,a,{good}",
        "007,b,gone.png",
        f"8,c, d,{good}",
        "9,e,https://x.example/a.png",
        f"10,f,gone.png|{good}",
    ]
    Path("t.csv").write_text("\n".join(["id,title,image", *lines]))
    predict(model, "t.csv", "out.csv")
    answers = read_csv("out.csv")
    assert [(row["id"], bool(row["category"]), bool(row["confidence"]), row["note"]) for row in answers] == [
        ("007", True, True, ""),
        ("007", False, False, "photo missing"),
        ("8", False, False, "row has more fields than the header"),
        ("9", False, False, "photo is a URL, which is not fetched"),
        ("10", True, True, "a later photo was used: photo missing"),
    ]


def test_a_formula_is_text_in_csv_and_verbatim_elsewhere(model, rows):
    ids = ["=1+1", "@x", "-5", "-1+1", "<script>"]
    table = [{"id": name, "image": rows[0]["image"]} for name in ids]
    for out in ("out.csv", "out.parquet", "out.jsonl"):
        predict(model, table, out)
    assert [row["id"] for row in read_csv("out.csv")] == ["'=1+1", "'@x", "-5", "'-1+1", "<script>"]
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [line["id"] for line in lines] == ids
    assert pd.read_parquet("out.parquet").to_dict("records") == lines


def test_prediction_streams(model, rows):
    numbers = count()
    endless = (Product(number, str(number), photos=(rows[0]["image"],)) for number in numbers)
    assert len(list(islice(model.answers(endless), 100))) == 100
    assert next(numbers) < 1000


def test_a_failed_prediction_loses_neither_the_table_nor_an_earlier_output(model, rows):
    Path("out.csv").write_text("earlier")
    table = write_csv("t.csv", rows)
    table.write_text(table.read_text() + '1,"open')
    for source, out, message in [(table, "out.csv", "quote"), (table, table, "replace"), (table, "out.txt", ".jsonl")]:
        with pytest.raises(InputError, match=message):
            predict(model, source, out)
    assert Path("out.csv").read_text() == "earlier"
    assert sorted(path.name for path in Path().iterdir()) == ["out.csv", "t.csv"]


def test_a_table_with_no_photo_column_is_refused_by_a_photo_model(model):
    with pytest.raises(InputError, match=r"no column 'image'.*title, picture"):
        model.predict(write_csv("t.csv", [{"title": "a", "picture": "a.png"}]))


def test_a_stages_folder_stands_alone_and_damage_is_named(model, trained, rows):
    moved = Path(shutil.copytree(trained.model, "elsewhere"))
    assert load(moved).predict(rows).equals(model.predict(rows))
    (moved / "level2.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=r"level2\.safetensors"):
        load(moved)
    (moved / "model.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        load(moved)


def test_the_model_stores_its_column_mapping_and_its_taxonomys_ids(tmp_path, rows):
    Path("tree.txt").write_text("01 - Kitchen\n02 - Garden\n03 - Attic\n")
    table = write_catalog(
        tmp_path, lambda rows: [{"sku": r["id"], "node": "01" if "Kit" in r["category"] else "02"} for r in rows]
    )
    columns = {"id": "sku", "image": "images/{sku}.png", "category": "node"}
    result = run("level1", data=table, configs="tiny", settings={"data.columns": columns, "data.taxonomy": "tree.txt"})
    answers = load(result).predict(table)
    assert list(answers.iloc[0][["id", "category", "category_id"]]) == ["P001", "Kitchen", "01"]
    assert evaluate(result, table)["accuracy"][0] > 0.9
    assert evaluate(result, rows)["accuracy"][0] > 0.9  # the standard columns still work
    assert evaluate(result, [{**rows[0], "category": "03"}])["unseen_categories"] == {"Attic": 1}


def test_evaluate_counts_seen_unscored_and_unlabelled_rows(model, trained, shop, rows):
    assert evaluate(model, shop)["rows_seen_in_training"] == trained.catalog["split"]["train"]
    shouted = {**rows[0], "category": rows[0]["category"].upper()}
    metrics = evaluate(model, [shouted, {**rows[1], "image": "gone.png"}, {**rows[2], "category": ""}])
    assert (metrics["rows"], metrics["accuracy"], metrics["rows_unscored"]) == (2, [0.5] * 3, 1)
    assert metrics["rows_left_out"] == {"no category": 1}


def test_lists_in_a_dataframes_cells_are_read_as_in_its_parquet_file(model, rows):
    pd.DataFrame([{"image": [row["image"]], "category": row["category"].split(" > ")} for row in rows]).to_parquet(
        "t.parquet"
    )
    assert evaluate(model, pd.read_parquet("t.parquet")) == evaluate(model, "t.parquet") == evaluate(model, rows)


def test_an_interrupted_prediction_goes_on_where_it_stopped_unless_the_table_changed(trained, rows, monkeypatch):
    model, table, scored = load(trained), write_csv("t.csv", rows * 20), []
    predict(model, table, "whole.csv")
    answer = model.answer

    def counting(batch, ask):
        scored.append(len(batch.products))
        if sum(scored) > limit:
            raise KeyboardInterrupt
        return answer(batch, ask)

    monkeypatch.setattr(model, "answer", counting)
    for changed in (False, True):
        limit, scored[:] = 600, []
        with pytest.raises(KeyboardInterrupt):
            predict(model, table, "out.csv")
        with Path("out.csv.partial/answers.jsonl").open("a") as journal:
            journal.write('[["cut off in the middle"]]')
        if changed:
            write_csv(table, rows * 20)
        limit, scored[:] = 800, []
        assert predict(model, table, "out.csv") == {"": 800}
        assert sum(scored) == (800 if changed else 800 - 256)
        pd.testing.assert_frame_equal(pd.read_csv("out.csv"), pd.read_csv("whole.csv"), atol=0.001)
        assert not Path("out.csv.partial").exists()


def test_a_fault_in_reading_keeps_the_answers_so_far(model, rows, monkeypatch):
    def failing(*_, **__):
        yield from [Product(0, "a")] * 600
        raise InputError("t.csv cannot be read: Stale file handle")

    table = write_csv("t.csv", rows)
    monkeypatch.setattr(model, "read", failing)
    with pytest.raises(InputError, match="Stale"):
        predict(model, table, "out.csv")
    assert len(Path("out.csv.partial/answers.jsonl").read_text().splitlines()) == 2
