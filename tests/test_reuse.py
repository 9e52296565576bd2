"""`--from`, and the cache that runs share."""

import shutil
import time
from pathlib import Path

import pytest
import torch
from catalogs import stored_weights, write_catalog
from torch import nn

from pmtl_lightning import InputError, evaluate, plan, run
from pmtl_lightning.catalog import images
from pmtl_lightning.catalog.prepared import Prepared
from pmtl_lightning.files import read_json
from pmtl_lightning.pipeline import features
from pmtl_lightning.pipeline.cache import Cache
from pmtl_lightning.training.warm import matched


def test_from_takes_the_matching_stages_and_leaves_that_run_as_it_was(options):
    source, before = options["out"], stored_weights(options["out"])
    trial = options | {"out": "trial", "from_run": source, "settings": {"stages.level3.lr": 0.002}}
    assert [status["why"].split(";")[0] for status in plan("level3", **trial)] == [
        *[f"is taken from {source}"] * 3,
        "has not run",
    ]
    result = run("level3", **trial)
    assert result.built == ["level3"]
    assert stored_weights(source) == before
    assert stored_weights("trial") == stored_weights(run("level3", **trial | {"out": "alone", "from_run": None}).folder)
    shutil.rmtree(source)
    assert evaluate("trial", options["data"])["leaf_accuracy"] > 0.9


def sides(result):
    return {row.id: (row.side, row.fold) for row in Prepared.load(result.folder / "prepare").rows}


def test_on_a_changed_table_from_keeps_the_split_decodes_only_new_photos_and_starts_from_the_weights(
    tmp_path, monkeypatch
):
    def last_week(rows):  # its absence shifts every other class in the heads
        return [row for row in rows[20:] if row["category"] != "Garden > Blue > Plates"]

    old = run("level3", data=write_catalog(tmp_path / "old", last_week), out="old/run", configs="tiny")
    table, decoded, decode = write_catalog(tmp_path / "new", lambda rows: rows[::-1]), [], images.decode
    monkeypatch.setattr(
        images, "decode", lambda photo, size: decoded.extend([photo] * (size == 16)) or decode(photo, size)
    )
    options = {"data": table, "out": "new/run", "configs": "tiny"}
    new = run("level3", from_run=old.folder, **options)
    assert sides(old).items() < sides(new).items()
    assert len(set(decoded)) == 240 - len(sides(old))
    assert evaluate(new, table)["leaf_accuracy"] > 0.9
    steps = [read_json(result.model / "training.json")[-1]["step"] for result in (old, new)]
    assert steps[1] < 0.8 * steps[0]
    first_losses = [read_json(result.model / "training.steps.json")[0]["loss"] for result in (old, new)]
    assert first_losses[1] < 0.85 * first_losses[0]
    shutil.rmtree(old.folder)
    table.touch()
    assert {status["state"] for status in plan("level3", **options)} == {"done"}


def test_a_head_keeps_each_nodes_weights_when_the_tree_changes():
    head = nn.Sequential(nn.Linear(3, 3))
    after = matched(head, [("a",), ("b",), ("c",)], [("C",), ("new",), ("z",)], {("a",): ("z",)})
    assert torch.equal(after[0].weight[[0, 2]], head[0].weight[[2, 0]])


def test_from_embeds_only_new_rows_and_may_name_its_own_folder(fused, shop, tmp_path, monkeypatch):
    def this_week(rows):
        return [*rows[:-1], {**rows[-1], "title": "Another title"}, {**rows[0], "id": "twin"}]

    shutil.copytree(fused.folder, "runs/default")
    embedded, original = [], features._embedded
    monkeypatch.setattr(features, "_embedded", lambda *parts: embedded.extend(parts[-1]) or original(*parts))
    table = write_catalog(tmp_path / "new", this_week)
    new = run(data=table, configs="tiny", from_run="runs/default", force=True)
    assert embedded == [239]
    assert sides(new) == sides(fused) | {"twin": sides(fused)["P001"]}
    assert evaluate(new, shop)["leaf_accuracy"] == 1


def test_a_row_that_the_weights_learnt_is_not_held_out_when_it_comes_back_under_a_new_id(trained, shop, tmp_path):
    options = {"configs": "tiny"}
    second = run(
        "level1", data=write_catalog(tmp_path, lambda rows: rows[80:]), out="2", from_run=trained.folder, **options
    )
    table = write_catalog(tmp_path, lambda rows: [{**row, "id": "x" + row["id"], "description": "new"} for row in rows])
    third = run("level1", data=table, out="3", from_run=second.folder, **options)
    assert read_json(third.model / "stage.json")["start"]
    assert evaluate(third, shop)["rows_seen_in_training"] == third.catalog["split"]["train"]


def test_weights_that_learnt_a_row_which_is_now_held_out_are_not_taken(options, trained, tmp_path, capsys):
    table = write_catalog(
        tmp_path, lambda rows: [{**row, "split": "test" * (place < 40)} for place, row in enumerate(rows)]
    )
    result = run("level1", data=table, out="new", configs="tiny", from_run=trained.folder)
    assert "level1 starts afresh" in capsys.readouterr().err
    assert evaluate(result, table)["rows_seen_in_training"] == result.catalog["split"]["train"]


def test_from_takes_nothing_below_a_change(options, tmp_path):
    def taken(**changed):
        statuses = plan("level3", **options | {"out": "trial", "from_run": options["out"]} | changed)
        return [status["stage"] for status in statuses if "taken" in status["why"]]

    assert taken(settings={"stages.level2.epochs": 1}) == ["prepare", "level1"]
    assert taken(settings={"repeat": 1}) == ["prepare"]
    assert taken(data=write_catalog(tmp_path / "fewer", lambda rows: rows[1:])) == []
    with pytest.raises(InputError, match="is not one"):
        taken(from_run="nowhere")


def test_runs_that_share_a_cache_embed_once(shop, monkeypatch):
    options = {"data": shop, "configs": "tiny", "settings": {"machine.cache": "shared"}}
    run("fe-image", out="first", **options)
    monkeypatch.setattr("pmtl_lightning.pipeline.features.write_shard", None)
    assert run("fe-image", out="second", **options).metrics["fe-image"]["held-out"]["rows_unscored"] == 0
    assert not Path("second/cache").exists()


def test_plan_estimates_the_cache_and_a_stage_over_the_cap_is_refused(shop):
    assert plan("level1", data=shop, configs="tiny")[-1]["why"] == "has not run; caches about 0.2 MB"
    with pytest.raises(InputError, match=r"photos need 0.2 MB.*machine.cache_gb"):
        run("level1", data=shop, configs="tiny", settings={"machine.cache_gb": 0.0001})


def test_the_cap_removes_what_was_unused_longest_and_nothing_in_use_or_foreign(tmp_path):
    cache, names = Cache(tmp_path, cap=350), [f"pixels-{number:032}" for number in range(3)]
    (tmp_path / "pixels-of-mine").mkdir()
    for name in [*names, names[0]]:
        with cache.using(name) as entry:
            (entry / "pixels.bin").write_bytes(bytes(100))
        time.sleep(0.02)  # a file system's clock is coarse
    cache.make_room(100, "More")
    assert [(tmp_path / name).exists() for name in names] == [True, False, True]
    with cache.using(names[2]):
        with pytest.raises(InputError, match="over its cap"):
            cache.make_room(300, "More")
        assert (tmp_path / names[0]).exists()
        cache.make_room(250, "More")
    assert [(tmp_path / name).exists() for name in [*names, "pixels-of-mine"]] == [False, False, True, True]
