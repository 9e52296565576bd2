"""`evaluate --by`, `--baseline`, and the report."""

import random
from pathlib import Path

import numpy as np
import pytest
from catalogs import SCRIPT, write_catalog, write_csv

from pmtl_lightning import InputError, evaluate, load, predict, run
from pmtl_lightning.config import Columns
from pmtl_lightning.evaluation.baseline import difference
from pmtl_lightning.evaluation.cases import Case, figures_of
from pmtl_lightning.evaluation.metrics import Outcome
from pmtl_lightning.evaluation.report import History, Report
from pmtl_lightning.model.calibration import Calibration
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.pages.charts import Axis
from pmtl_lightning.taxonomy import Taxonomy


@pytest.fixture(scope="module")
def model(fused):
    return load(fused)


def mislabelled(rows, count):
    return [
        {**row, "category": rows[place + 1]["category"]} if place < count else row for place, row in enumerate(rows)
    ]


def test_each_value_of_a_column_gets_the_figures_of_its_own_rows(model, rows):
    rows = [{**row, "Seller": ["007", "7", None][place % 3]} for place, row in enumerate(mislabelled(rows, 7))]
    segments = evaluate(model, rows, by="seller")["by"]["segments"]
    assert [own["value"] for own in segments] == ["007", "7", ""]
    for place, own in enumerate(segments):
        alone = evaluate(model, rows[place::3])
        assert own == {"value": own["value"]} | {key: alone[key] for key in list(own)[1:]}
    with pytest.raises(InputError, match="no column 'shop'"):
        evaluate(model, rows, by="shop")


def test_a_baseline_is_paired_by_id(model, rows):
    table = mislabelled(rows, 3)  # the model gets these three wrong, and the baseline repeats their labels
    theirs = [{"id": row["id"], "category": row["category"].upper()} for row in table]
    theirs[10]["category"], theirs[11]["category"] = "", "Attic"
    paired = evaluate(model, table, baseline=write_csv("old.csv", theirs[:-4][::-1]))["baseline"]
    assert [paired[key] for key in ("rows", "rows_missing", "fixed", "broken")] == [36, 4, 2, 3]
    assert paired["interval"][0] < paired["difference"] == -1 / 36 < 0 < paired["interval"][1]
    assert sorted(own for line in paired["regressions"] for own in line["ids"]) == ["P001", "P002", "P003"]
    with pytest.raises(InputError, match="none of the table's ids"):
        evaluate(model, table, baseline=[{"id": "x", "category": "Garden"}])
    with pytest.raises(InputError, match="none of this model's categories"):
        evaluate(model, table, baseline=[{"id": "P001", "category": "Garden/Red"}])


def test_a_model_does_not_differ_from_its_own_predictions(model, rows):
    rows = [{**row, "id": f"={place % 30}"} for place, row in enumerate(mislabelled(rows, 5))]
    for out in ("own.csv", "own.parquet"):
        predict(model, rows, out)
        paired = evaluate(model, rows, baseline=out)["baseline"]
        assert [paired[key] for key in ("rows", "fixed", "broken", "regressions")] == [40, 0, 0, []]


def test_the_interval_covers_the_true_difference():
    chance, kinds = random.Random(0), [(True, True), (True, False), (False, True), (False, False)]
    intervals = [difference(chance.choices(kinds, [85, 6, 3, 6], k=300))["interval"] for _ in range(500)]
    assert 0.92 < np.mean([low < 0.03 < high for low, high in intervals]) < 0.98


@pytest.mark.parametrize("seed", range(20))
def test_an_axis_spans_its_values(seed):
    chance = random.Random(seed)
    values = [chance.random() * 10 ** chance.randint(-3, 3) for _ in range(chance.randint(1, 3))]
    axis = Axis.over("", values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= axis.place(value) <= 1 for value in values)


def test_a_runs_report_has_the_rows_of_its_metrics(fused):
    assert f"{fused.metrics[fused.target]['held-out']['rows']} held-out rows" in fused.report.read_text()


def test_run_writes_a_report_of_its_latest_target_and_keeps_one_that_is_current(options):
    assert "level3" in run("level3", **options).report.read_text()
    written = (report := run("level2", **options).report).stat().st_mtime_ns
    assert "level3" not in report.read_text()
    assert run("level2", **options).report.stat().st_mtime_ns == written


def test_the_report_shows_users_text_as_text(tmp_path, page):
    def hostile(rows):
        title = "&lt;script&gt;alert(1)&lt;/script&gt; " + SCRIPT  # the first is a tag once the text is cleaned
        return [
            {**row, "id": SCRIPT + row["id"], "title": title + row["title"], "seller": SCRIPT}
            | {"category": row["category"].replace(" > ", "|").replace("Kitchen", SCRIPT)}
            for row in mislabelled(rows, 60)
        ]

    table = write_catalog(tmp_path, hostile)
    result = run("level2", data=table, configs="tiny", settings={"data.columns.separator": "|"})
    predict(result, table, "own.csv")
    assert evaluate(result, table, baseline="own.csv")["baseline"]["difference"] == 0
    evaluate(result, table, by="seller", baseline=table, report="evaluated.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for report in (result.report, Path("evaluated.html")):
        page.goto(report.absolute().as_uri())
        assert page.locator("script").count() == 0
        assert page.locator("#confused figure span").first.inner_text().startswith(SCRIPT)
        assert page.locator("#confused img").first.evaluate("image => image.naturalWidth") == 96
        assert page.locator("#coverage polyline, #training polyline").count() >= 5
        branch = page.locator("#tree details details", has=page.get_by_text(SCRIPT)).first
        assert not branch.locator("div").first.is_visible()
        branch.locator("summary").click()
        assert branch.locator("div").first.is_visible()
    assert SCRIPT in page.locator("#by").inner_text()
    assert SCRIPT in page.locator("#baseline").inner_text()
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []


def test_a_report_of_ten_thousand_leaves_is_small_and_opens_folded(page):
    chance, tree = random.Random(0), Taxonomy((f"a{n // 500}", f"b{n // 20}", f"c{n}") for n in range(10_000))
    outcomes = [Outcome(leaf, chance.choice([leaf, chance.choice(tree.leaves)]), (True,) * 3) for leaf in tree.leaves]
    cases = [Case(0, "", outcome, [chance.random()] * 3, "text") for outcome in outcomes]
    parts = Manifest(tree, Columns(), {}, True, None, [5] * 10_000), Calibration({})
    Report("Large", "rows", *parts, cases, figures_of(cases, *parts), lambda _: {}, History()).write(Path("r.html"))
    assert Path("r.html").stat().st_size < 2_500_000
    page.goto(Path("r.html").absolute().as_uri())
    shown = "[...document.querySelectorAll('#tree b')].map(name => name.checkVisibility())"
    assert (len(visible := page.evaluate(shown)), sum(visible)) == (10_522, 22)


def test_a_name_with_the_separator_in_it_is_found_in_a_baseline():
    levels = [
        {"title": f"{size} screen {n}", "top": "TV", "shelf": f"Size > {size}in"} for size in (40, 55) for n in range(9)
    ]
    result = run(data=write_csv("t.csv", levels), recipe="fast", settings={"data.columns.category": ["top", "shelf"]})
    predict(result, "t.csv", "own.csv")
    assert evaluate(result, "t.csv", baseline="own.csv")["baseline"]["baseline_accuracy"] == 1
