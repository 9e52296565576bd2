"""Skipping what is done, and telling what is stale."""

import json
import os
import shutil
from pathlib import Path

import pytest
from catalogs import photo, read_csv, write_catalog, write_csv

from pmtl_lightning import InputError, load, plan, run
from pmtl_lightning.pipeline import training
from pmtl_lightning.pipeline.job import Job
from pmtl_lightning.pipeline.run_folder import RunFolder


def states(stage="level3", **options):
    return [status["state"] for status in plan(stage, **options)]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("level*/*")}


def failing(*_):
    raise RuntimeError("training was started")


def test_plan_writes_nothing(shop):
    assert states(data=shop) == ["pending"] * 4
    assert not list(Path().iterdir())


def test_a_second_run_trains_nothing(options, monkeypatch):
    monkeypatch.setattr(training, "fit", failing)
    before = stamps(options["out"])
    assert run("level3", **options).built == run("level3", **options, force=True).built == []
    assert stamps(options["out"]) == before


def test_a_deeper_target_reuses_the_levels_above():
    assert run("level2", configs="tiny").built == ["prepare", "level1", "level2"]
    assert load("runs/default").taxonomy.depth == 2
    assert run("level3", configs="tiny").built == ["level3"]
    assert load("runs/default").taxonomy.depth == 3


@pytest.mark.parametrize(
    ("settings", "done"),
    [
        ({"stages.level3.lr": 0.001}, 3),
        ({"stages.level2.augment.flip": True}, 2),
        ({"stages.level.epochs": 2}, 1),
        ({"seed": 1}, 0),
        ({"machine.devices": 2, "machine.checkpoint_seconds": 1, "stages.level2.lr": "3e-3"}, 4),
    ],
)
def test_a_changed_setting_makes_just_that_stage_and_its_descendants_stale(options, settings, done):
    assert states(**options, settings=settings) == ["done"] * done + ["stale"] * (4 - done)


def test_a_stale_stage_shows_the_change_and_its_old_model_stays_until_the_new_one_is_whole(options, monkeypatch):
    options["settings"] = {"stages.level2.epochs": 2}
    before = stamps(options["out"])
    with pytest.raises(InputError, match=r"(?s)level2: epochs: 5 -> 2.*--force"):
        run("level2", **options)
    with monkeypatch.context() as patch:
        patch.setattr(training, "fit", failing)
        with pytest.raises(RuntimeError):
            run("level2", **options, force=True)
    assert before.items() <= stamps(options["out"]).items()
    assert states(**options) == ["done", "done", "interrupted", "stale"]
    assert run("level2", **options, force=True).built == ["level2"]
    assert plan("level3", **options)[-1] == {"stage": "level3", "state": "stale", "why": "level2 changed"}


def test_the_fingerprint_follows_the_datas_content_and_not_its_place(options, shop):
    options["data"] = moved = Path(shutil.copytree(shop.parent, "moved"), shop.name)
    write_csv(moved, read_csv(moved), delimiter=";")
    assert run("level3", **options).built == []
    changed = moved.parent / "images" / "P001.png"
    times = changed.stat()
    changed.write_bytes(photo(1))
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert states(**options) == ["stale"] * 4


def test_an_untouched_catalog_is_not_read_again(options, monkeypatch):
    monkeypatch.setattr("pmtl_lightning.pipeline.plan.survey", failing)
    assert states(**options) == ["done"] * 4


def test_a_failed_photo_is_listed_and_noticed_when_it_is_mended(tmp_path):
    table = write_catalog(tmp_path, lambda rows: [{**rows[0], "id": "=1+1", "image": "late.png"}, *rows[1:]])
    findings = read_csv(run("prepare", data=table).model / "findings.csv")
    assert [(row["line"], row["id"], row["kind"]) for row in findings] == [("2", "'=1+1", "photo_missing")]
    Path("late.png").write_bytes(photo(1))
    assert states("prepare", data=table) == ["stale"]


def test_new_pretrained_weights_in_the_hub_cache_make_a_stage_stale(options, monkeypatch):
    marker = options["out"] / "level3" / "done.json"
    marker.write_text(json.dumps({**json.loads(marker.read_text()), "pretrained": {"timm/net": "old"}}))
    assert states(**options)[-1] == "done"  # a login node may not have the weights
    snapshot = Path("hub/models--timm--net/snapshots/main").absolute()
    snapshot.mkdir(parents=True)
    Path("new").touch()
    (snapshot / "model.safetensors").symlink_to(Path("new").absolute())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    assert plan("level3", **options)[-1]["why"] == "timm/net has new weights"


def test_the_choice_of_sizes_is_made_once(shop, monkeypatch):
    monkeypatch.setattr("pmtl_lightning.pipeline.job.has_gpu", lambda: True)
    run("prepare", data=shop)
    monkeypatch.setattr("pmtl_lightning.pipeline.job.has_gpu", lambda: False)
    assert RunFolder(run("prepare", data=shop).folder).choices()["profile"] == "gpu"


def test_an_unfinished_target_is_refused_with_the_finished_stages(monkeypatch):
    run("level1", configs="tiny")
    monkeypatch.setattr(training, "fit", failing)
    with pytest.raises(RuntimeError):
        run("level2", configs="tiny")
    with pytest.raises(InputError, match=r"not finished its target, level2.*runs/default/level1"):
        load("runs/default")


def test_a_folder_of_the_users_is_never_replaced():
    Path("prepare").mkdir()
    Path("prepare/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        run("level1", configs="tiny", out=".", force=True)
    assert Path("prepare/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        ("levle2", {}, "Did you mean 'level2'"),
        ("level4", {}, "is 3 deep"),
        (None, {"recipe": "pmlt"}, "Did you mean 'pmtl'"),
        (None, {"configs": "tinny"}, "Did you mean 'tiny'"),
        (None, {"configs": []}, "--data TABLE"),
        (None, {"settings": {"sed": 1}}, "Did you mean 'seed'"),
        (None, {"settings": {"level2.epochs": 1}}, "Did you mean 'stages.level2'"),
        (None, {"settings": {"stages.levl2.epochs": 1}}, "Did you mean 'level2'"),
        (None, {"settings": {"stages.level2.epocs": 1}}, "Did you mean 'epochs'"),
        (None, {"settings": {"every.level.encoder.sise": 1}}, "Did you mean 'size'"),
        (None, {"settings": {"data.columns.titel": "x"}}, "Did you mean 'title'"),
        (None, {"settings": {"stages.level.epochs": 0}}, "epochs cannot be 0"),
        (None, {"settings": {"stages.level": 3}}, "stages.level cannot be 3"),
        (None, {"devices": 0}, "devices cannot be 0"),
    ],
)
def test_a_misspelling_is_refused_before_any_work(stage, options, message):
    with pytest.raises(InputError, match=message):
        run(stage, **{"configs": "tiny", **options})
    assert not Path("runs").exists()


def test_paths_in_a_config_file_are_relative_to_it_and_later_layers_win(tmp_path):
    write_catalog(tmp_path / "shop")
    Path("shop/mine.yaml").write_text("data: {table: catalog.csv}\nstages: {level1: {lr: 3e-5, epochs: 9}}\n")
    result = run("level1", configs=["tiny", "shop/mine.yaml"], settings={"stages.level.epochs": 1})
    stored = json.loads((result.model / "stage.json").read_text())
    assert (stored["settings"]["lr"], stored["settings"]["epochs"]) == (3e-5, 1)
    assert "torch" in stored["versions"]


def test_a_broken_row_that_is_added_later_is_reported_and_makes_nothing_stale(tmp_path):
    table = write_catalog(tmp_path)
    run("prepare", data=table)
    table.write_text(table.read_text() + "x,a,b,c,d,e\n")
    result = run("prepare", data=table)
    assert (result.built, result.catalog["findings"][0]["kind"]) == ([], "too_many_fields")


def test_a_recipe_may_name_its_profile_and_a_section_may_be_empty():
    Path("mine.yaml").write_text("extends: default\nprofile: cpu-large\n")
    Path("pmtl.yaml").write_text("every:\n#  level: {epochs: 1}\n")
    assert "dinov2" in Job.of(recipe="mine.yaml").recipe.steps(2)["fe-image"].settings.encoder.name
