"""`--from`, and the cache that runs share."""

import shutil
import time
from pathlib import Path

import pytest
from catalogs import stored_weights, write_catalog

from pmtl_lightning import InputError, evaluate, plan, run
from pmtl_lightning.pipeline.cache import Cache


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
    monkeypatch.setattr("pmtl_lightning.pipeline.features.decoded_photos", None)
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
