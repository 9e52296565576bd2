import random
from pathlib import Path

import pytest
from catalogs import SCRIPT, read_csv, write_catalog, write_csv

from pmtl_lightning import InputError, audit, load, run


def swapped(rows, count):
    return [
        {**row, "category": rows[place + 3]["category"]} if place < count else row for place, row in enumerate(rows)
    ]


def test_labels_that_the_model_has_learnt_by_heart_are_still_found():
    chance = random.Random(0)
    rows = [
        {
            "id": str(n),
            "title": f"kind{n % 8 * 1111} " + " ".join("".join(chance.choices("abcdefghij", k=8)) for _ in range(6)),
            "category": f"D > {n % 8}",
        }
        for n in range(400)
    ]
    result = run(data=(table := write_csv("t.csv", swapped(rows, 20))), recipe="fast")
    assert list(load(result).predict(table).category[:20]) == [row["category"] for row in read_csv(table)[:20]]
    # In another order and with an edit, they are still the rows that it learnt.
    edited = [{**row, "description": "now with a text"} for row in read_csv(table)[::-1]]
    summary = audit(result.folder, write_csv("edited.csv", edited), "out.csv")
    ranked = read_csv("out.csv")
    assert list(ranked[0]) == ["id", "category", "suggested", "score"]
    assert {(row["id"], row["suggested"]) for row in ranked[:20]} == {(row["id"], row["category"]) for row in rows[:20]}
    assert (len(ranked), summary["rows_trained_on"], summary["suspects"]) == (400, 400, 20)


def test_new_rows_are_judged_by_the_model_and_an_inner_label_by_all_below_it(fused, rows):
    table = [
        {"id": row["id"], "title": f"Fresh {row['title']}", "category": row["category"]} for row in swapped(rows, 2)
    ]
    table += [{"id": "inner", "title": "Red Kitchen Rod", "category": "kitchen"}, {"id": "blank", "category": "Garden"}]
    table += [{"id": "unknown", "title": "Red Kitchen Rod", "category": "Attic"}, {"id": "no label", "title": "Rod"}]
    summary = audit(fused, table, "out.csv")
    ranked = read_csv("out.csv")
    assert {row["id"] for row in ranked if float(row["score"] or 0) > 0.5} == {"unknown", "P001", "P002"}
    assert ranked[-1] == {"id": "blank", "category": "Garden", "suggested": "", "score": ""}
    assert [summary[key] for key in ("rows_trained_on", "rows_unjudged", "rows_left_out")] == [0, 1, 1]


def test_a_fine_tuned_models_training_rows_are_judged_by_a_quick_stage_or_not_at_all(options, trained):
    assert audit(trained, options["data"], "out.csv")["rows_without_unseen_scores"] == trained.catalog["split"]["train"]
    run("fe-ngram", **options)
    assert audit(options["out"] / "level2", options["data"], "out.csv")["rows_unjudged"] == 0
    with pytest.raises(InputError, match="replace the table"):
        audit(trained, "out.pairs.csv", "out.csv")


def test_identical_products_and_leaves_that_blur_are_listed_and_shown_as_text(tmp_path, page):
    def dirty(rows):
        chance = random.Random(0)
        for row in rows:
            if row["category"] == "Garden > Red > Rods" and chance.random() < 0.5:
                row["category"] = "Garden > Red > Poles"
        rows += [
            {**rows[0], "id": SCRIPT, "category": rows[5]["category"]},
            {**rows[1], "id": "vaguer", "category": "Kitchen"},
        ]
        rows += [
            {
                **rows[2],
                "id": "retitled",
                "title": "&lt;script&gt;alert(1)&lt;/script&gt;",
                "category": rows[0]["category"],
            }
        ]
        return rows

    table = write_catalog(tmp_path, dirty)
    audit(run(data=table, configs="tiny"), table, "out.csv")
    assert [(row["group"], row["shares"], row["id"]) for row in read_csv("out.identical.csv")] == [
        ("1", "title and photo", "P001"),
        ("1", "title and photo", SCRIPT),
        ("2", "photo", "P003"),
        ("2", "photo", "retitled"),
    ]
    assert [(row["first"], row["second"]) for row in read_csv("out.pairs.csv")] == [
        ("Garden > Red > Poles", "Garden > Red > Rods")
    ]
    page.goto(Path("out.html").absolute().as_uri())
    assert page.locator("script").count() == 0
    assert page.inner_text("#identical").count(SCRIPT) == 2
    for part in ("wrong", "identical", "pairs"):
        assert page.locator(f"#{part} img").first.evaluate("image => image.naturalWidth") == 96
