import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from catalogs import read_csv, stored_weights, vague_titles, write_catalog, write_csv
from safetensors.torch import load_file

from pmtl_lightning import InputError, evaluate, export, index, load, open_index, run, update
from pmtl_lightning.catalog.mapping import read_mapping
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.catalog.products import split_path
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.taxonomy import Taxonomy, show

NEW = vague_titles(300, seed=1, prefix="n")
TREE = Taxonomy(map(split_path, ["A > x", "A > y", "B > B > B", "B > z", "C"]), {"7": ("A", "x"), "8": ("A", "y")})


@pytest.fixture(scope="module")
def vague(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vague")
    return run(data=write_csv(folder / "t.csv", vague_titles(1500, seed=0)), out=folder / "run", recipe="fast")


def mapping(*lines):
    Path("map.csv").write_text("\n".join(["old,new", *lines]))
    return Path("map.csv")


def chances(model, rows):
    model = load(model)
    log_probs = model.score(Batch(list(model.read(rows, labels=False)))).log_probs
    return pd.DataFrame(log_probs.exp().numpy(), columns=list(map(show, model.taxonomy.leaves)))


@pytest.mark.parametrize(
    ("lines", "leaves"),
    [
        (["a,Z"], "Z > x, Z > y, B > B > B, B > z, C"),
        (["A > x,b > x", "C,c"], "B > x, A > y, B > B > B, B > z, c"),
        (["A,Z", "B > z,A > z", "A > y,A > y"], "Z > x, A > y, B > B > B, Z > z, C"),
        (["A > x,New", "new,Newer"], "Newer, A > y, B > B > B, B > z, C"),
        (["B > B,B"], "A > x, A > y, B > B, B > z, C"),
        (["C,C > all", "A > x,a > x", "A > y,A > w"], "a > x, a > w, B > B > B, B > z, C > all"),
        (["A,C"], "C, C, B > B > B, B > z, C"),
        (["7,8", "B,"], "A > y, A > y, , , C"),
    ],
)
def test_a_mapping_renames_moves_merges_and_retires(lines, leaves):
    read = read_mapping(mapping(*lines), TREE, None, None)
    assert ", ".join(show(read(leaf)) for leaf in TREE.leaves) == leaves


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["C,D", "A > x,A > y", "A > y,A > x"], "line 4: lines 3, 4 form a cycle"),
        (["A,N", "N,M", "M,A"], "line 4: lines 2, 3, 4 form a cycle"),
        (["C,D", "A,A > x > A"], "line 3: .*cycle"),
        (["A,B > A", "B,A > B"], "line 3: .*cycle"),
        (["C,D", "", "A > xx,A > w"], "line 4: Unknown path 'A > xx'. Did you mean 'A > x'"),
        (["C,C > one", "C,C > two"], "line 3: .*split needs examples"),
        (["A > x,A"], "line 2: the products of 'A > x' would stop at 'A'"),
        (["A > x,C > x"], "line 2: the products of 'C' would stop"),
        (["A > x"], "line 2: there are 1 fields"),
        (["A > x,Pots, pans"], "line 2: there are 3 fields"),
        ([",D"], "line 2: .*needs examples"),
        (["A,", "C,A > c"], "line 3: 'A > c' is retired on line 2"),
        (["A,", "B,"], "fewer than 2"),
        ([], "no rows"),
    ],
)
def test_a_faulty_mapping_is_refused_with_its_line(lines, message):
    with pytest.raises(InputError, match=message):
        read_mapping(mapping(*lines), TREE, None, None)


def test_ids_follow_a_move_and_a_merge_shows_the_id_that_stayed():
    for line, shown in [("A > x,C2", {("C2",): "7", ("A", "y"): "8"}), ("A > y,A > x", {("A", "x"): "7"})]:
        assert Taxonomy([], read_mapping(mapping(line), TREE, None, None).ids(TREE.ids)).id_of == shown


@pytest.mark.parametrize("kind", ["vague", "fused", "trained"])
def test_a_rename_changes_only_names(kind, request, rows):
    old, names = request.getfixturevalue(kind), {"vague": ("D0", "Z")}.get(kind, ("Garden", "Yard"))
    rows = NEW if kind == "vague" else [*rows, *({"title": row["title"]} for row in rows)]
    weights, asked = stored_weights(old.folder), {"min_precision": 0.9, "top_k": 2}
    summary = update(old.folder, "new", mapping=mapping(",".join(names)))
    before, after = (load(model).predict(rows, **asked) for model in (old, "new"))
    assert not before.equals(after)
    pd.testing.assert_frame_equal(before.replace(f"^{names[0]}", names[1], regex=True), after, atol=1e-5)
    assert summary["before"] == summary["after"]
    assert (len(summary["moved"]), summary["paired"]["difference"]) == (4, 0)
    assert stored_weights(old.folder) == weights


def test_a_merge_adds_up_probabilities_a_retirement_renormalises_and_both_are_calibrated_again(vague):
    update(vague, "merged", mapping=mapping("D0 > S1,D2 > S0", "D0 > S2,D2 > S0"))
    before, merged = chances(vague, NEW), chances("merged", NEW)
    before["D2 > S0"] += before.pop("D0 > S1") + before.pop("D0 > S2")
    pd.testing.assert_frame_equal(merged, before, atol=1e-5)
    assert load("merged").calibration != load(vague).calibration
    summary = update("merged", "retired", mapping=mapping("D1,"))
    left = before.drop(columns=summary["retired"])
    pd.testing.assert_frame_equal(chances("retired", NEW), left.div(left.sum(axis=1), axis=0), atol=1e-5)
    assert summary["rows_dropped"] == sum(
        row["category"] < "D2" and row["category"] > "D1" for row in vague_titles(1500, 0)
    )


def test_a_refused_update_writes_nothing(vague, trained):
    export(vague, "export")
    Path("mine").write_text("notes")
    for source, out, lines, message in [
        (vague, "new", ["D9,D8"], "line 2"),
        (vague, "mine", ["D0,Z"], "exists already"),
        ("export", "new", ["D0,Z"], "needs a run folder"),
        (trained.folder / "level1", "new", ["Garden > Red,Kitchen > Rust"], "level1 stops at level 1"),
    ]:
        with pytest.raises(InputError, match=message):
            update(source, out, mapping=mapping(*lines))
    assert sorted(path.name for path in Path().iterdir()) == ["export", "map.csv", "mine"]


@pytest.mark.parametrize("target", ["fusion-dev", "level3", "highway"])
def test_five_examples_add_a_leaf_and_a_branch_and_no_encoder_learns(target, shop, tmp_path):
    def is_new(row):
        return row["category"].startswith("Garden > Blue")

    table = write_catalog(tmp_path / "old", lambda rows: [row for row in rows if not is_new(row)])
    settings = (
        {"stages.fe-image.fine_tune": True, "stages.fusion-train.methods": "highway"} if target == "highway" else {}
    )
    old = run("fusion-dev" if settings else target, data=table, configs="tiny", settings=settings)
    rows = [{**row, "image": str(shop.parent / row["image"])} for row in read_csv(shop) if is_new(row)]
    weights = stored_weights(old.folder)
    table.write_text("overwritten since")
    summary = update(old.folder, "new", add=write_csv("add.csv", rows[:10]))
    assert (summary["new_leaves"], summary["rows_added"]) == (["Garden > Blue > Plates", "Garden > Blue > Rods"], 10)
    assert stored_weights(old.folder) == weights
    assert summary["paired"]["difference"] > -0.03
    for file in old.folder.glob("*/*.safetensors"):
        if (copy := Path("new", file.relative_to(old.folder))).exists():
            theirs = load_file(copy)
            assert all(torch.equal(own, theirs[name]) for name, own in load_file(file).items() if "encoder" in name)
    # Neither the old run nor its photos are needed from here on.
    shutil.rmtree(old.folder)
    shutil.rmtree(tmp_path / "old")
    update("new", "renamed", mapping=mapping("Garden > Blue,Pond"))
    rows = [{**row, "category": row["category"].replace("Garden > Blue", "Pond")} for row in rows]
    update("renamed", "newer", add=write_csv("more.csv", rows[10:12]))
    export("newer", "export")
    assert evaluate("export", rows[12:])["leaf_accuracy"] > 0.8
    assert load("export").predict(rows[12:]).confidence.median() > 0.5


def test_a_correction_needs_only_an_id_and_keeps_its_rows_side(vague):
    before = Prepared.load(vague.folder / "prepare").rows
    fixes = [{"id": row.id, "category": "d1 > s0"} for row in before if row.label == ("D0", "S0")]
    summary = update(vague, "new", add=write_csv("fixes.csv", fixes))
    after = Prepared.load(Path("new/prepare")).rows
    assert [row._replace(label=()) for row in after] == [row._replace(label=()) for row in before]
    assert (summary["rows_corrected"], summary["rows_added"]) == (len(fixes), 0)
    assert "D0 > S0" not in set(load("new").predict(NEW).category)
    with pytest.raises(InputError, match="line 2: the run has no row with the id 'gone'"):
        update(vague, "other", add=write_csv("fixes.csv", [{"id": "gone", "category": "D0 > S0"}]))


def test_row_numbers_that_stand_in_for_ids_correct_nothing():
    rows = [{"title": row["title"], "category": row["category"]} for row in vague_titles(100, seed=0)]
    summary = update(run(data=write_csv("t.csv", rows[:90]), recipe="fast"), "new", add=write_csv("a.csv", rows[89:]))
    assert (summary["rows_added"], summary["rows_corrected"]) == (10, 0)
    with pytest.raises(InputError, match="had no ids"):
        update("new", "newer", add=write_csv("a.csv", [{"id": "1", "category": "D0 > S0"}]))


def test_an_added_row_follows_its_group_and_the_new_run_may_go_into_an_empty_folder():
    rows = [{**row, "group": row["id"], "split": "test" * (n < 20)} for n, row in enumerate(vague_titles(100, seed=0))]
    variants = [{**row, "id": "v" + row["id"], "title": row["title"] + " large", "split": ""} for row in rows[:8]]
    Path("new").mkdir()
    update(run(data=write_csv("t.csv", rows), recipe="fast"), "new", add=write_csv("a.csv", variants))
    assert [row.side for row in Prepared.load(Path("new/prepare")).rows[-8:]] == ["test"] * 8


def test_a_split_takes_its_parts_from_examples(vague):
    parts = [
        {"id": f"{part}{n}", "title": f"{part} thing {n}", "category": f"D0 > S0 > {part}"}
        for part in ("left", "right")
        for n in range(5)
    ]
    split = mapping("D0 > S0,D0 > S0 > left", "D0 > S0,D0 > S0 > right")
    with pytest.raises(InputError, match=r"line 3: .*needs examples"):
        update(vague, "new", mapping=split, add=write_csv("add.csv", parts[:5]))
    with pytest.raises(InputError, match="Every product of 'D0 > S0' would now be taken for"):
        update(vague, "new", add=write_csv("add.csv", parts[:5]))
    assert update(vague, "new", mapping=split, add=write_csv("add.csv", parts))["split"] == ["D0 > S0"]
    assert load("new").predict([{"title": "right thing"}]).category[0] == "D0 > S0 > right"


def test_rows_that_stop_at_a_branch_do_not_become_a_leaf_when_it_is_emptied():
    rows = [
        {**row, "category": row["category"][: 2 if n % 5 else None]} for n, row in enumerate(vague_titles(300, seed=0))
    ]
    old = run(data=write_csv("t.csv", rows), recipe="fast")
    update(old, "new", mapping=mapping(*(f"D2 > S{shelf},D0 > T{shelf}" for shelf in range(4))))
    assert len(chances("new", NEW).columns) == 12


def test_an_index_files_products_as_the_updated_model_does(trained, rows):
    update(trained, "new", mapping=mapping(f"{show(load(trained).taxonomy.leaves[0])},Zz > Last"))
    bare = [{"id": row["id"], "image": row["image"]} for row in rows]
    index(bare, "index", model="new")
    gallery = open_index("index").gallery
    filed = dict(zip(gallery.column("id"), map(show, gallery.column("category")), strict=True))
    assert filed == load("new").predict(bare).set_index("id").category.to_dict()


def test_an_update_keeps_the_caches_cap_and_passes_over_a_killed_ones_draft():
    table = write_csv("t.csv", vague_titles(200, seed=0))
    old = run(data=table, recipe="fast", settings={"machine.cache_gb": 2000})
    Path("new/.0123456789ab.tmp").mkdir(parents=True)
    update(old, "new", mapping=mapping("D0,Z"))
    assert json.loads(Path("new/run.json").read_text())["cache_gb"] == 2000
