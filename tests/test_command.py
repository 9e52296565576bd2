"""The real command, in real processes."""

import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from catalogs import COMMAND, command, read_csv, write_csv
from safetensors.torch import load_file

from pmtl_lightning import evaluate, plan, run
from pmtl_lightning.pipeline.run_folder import RunFolder


def test_run_ends_with_results_and_a_next_command_that_works():
    finished = command("run", "level2", "-c", "tiny")
    assert finished.returncode == 0, finished.stderr
    assert "epoch 5/5" in finished.stderr
    assert "Warning" not in finished.stderr
    assert "macro-F1" in finished.stdout
    assert "epoch" not in finished.stdout
    assert command(*shlex.split(finished.stdout.splitlines()[-1])[2:]).returncode == 0
    assert len(read_csv("predictions.csv")) == 240


def test_evaluate_prints_a_table_or_json(trained, shop):
    metrics = json.loads(command("evaluate", trained.folder, shop, "--json").stdout)
    assert metrics == evaluate(trained, shop)
    assert metrics["accuracy"][2] > 0.9
    assert "192 rows were seen in training" in command("evaluate", trained.folder, shop).stdout


@pytest.mark.parametrize("arguments", [["--help"], ["plan", "level2", "-c", "tiny", "--set", "seed=1", "--json"]])
def test_help_and_plan_do_not_import_torch(arguments):
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in traced.stderr.splitlines()}
    assert traced.returncode == 0
    assert "typer" in imported
    assert "torch" not in imported


def test_a_level_on_a_catalog_with_no_photos_exits_2_and_names_a_command_that_works():
    table = write_csv("t.csv", [{"title": f"{name} {n}", "category": f"A > {name}"} for name in "BC" for n in range(9)])
    refused = command("run", "level2", "--data", table)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (2, 1)
    assert command(*shlex.split(refused.stderr.split("`")[1])[1:], "-c", "tiny").returncode == 0


def weights(folder):
    return {name: tensor.tolist() for name, tensor in load_file(Path(folder, "level2", "level2.safetensors")).items()}


@pytest.mark.parametrize(
    ("devices", "stop", "status"), [(1, signal.SIGTERM, 143), (1, signal.SIGKILL, -9), (2, signal.SIGTERM, 143)]
)
def test_a_killed_run_resumes_to_the_same_weights(devices, stop, status):
    arguments = ["run", "level2", "-c", "tiny", "--devices", str(devices), "--set", "stages.level2.epochs=12"]
    run("level2", configs="tiny", devices=devices, out="whole", settings={"stages.level2.epochs": 12})
    with subprocess.Popen([*COMMAND, *arguments, "--out", "cut", "--set", "machine.checkpoint_seconds=0"]) as process:
        while process.poll() is None and not Path("cut/level2.partial/training.json").exists():
            time.sleep(0.01)
        process.send_signal(stop)
    assert process.returncode == status
    assert (
        plan("level2", configs="tiny", out="cut", settings={"stages.level2.epochs": 12})[-1]["state"] == "interrupted"
    )
    resumed = command(*arguments, "--out", "cut")
    assert "level2: resuming at step" in resumed.stderr
    assert weights("cut") == weights("whole")
    assert [point["epoch"] for point in json.loads(Path("cut/level2/training.json").read_text())] == list(range(1, 13))


def test_two_ranks_learn_and_score_each_held_out_row_once(shop):
    result = run("level3", data=shop, configs="tiny", devices=2, settings={"stages.level.batch_size": 15})
    held_out = result.metrics["level3"]["held-out"]
    assert (held_out["rows"], held_out["leaf_accuracy"] > 0.9) == (48, True)
    assert len(set(load_file(result.model / "unseen.safetensors")["rows"].tolist())) == 48


def test_quick_members_fine_tuning_and_both_kinds_of_fusion_run_on_two_ranks(shop):
    settings = {"stages.fe-image.fine_tune": True, "stages.fusion-train.methods": ["highway", "scores"]}
    result = run(data=shop, configs="tiny", devices=2, settings=settings)
    assert {line["model"]: line["leaf_accuracy"] > 0.8 for line in result.comparison} == dict.fromkeys(
        ["fe-text", "fe-image", "fe-ngram", "fe-head", "highway", "scores"], True
    )


def test_torchrun_starts_the_ranks_and_one_of_them_reports():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    address = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    finished = subprocess.run(
        [*launcher, *address, *COMMAND[1:], "run", "level2", "-c", "tiny"], capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    assert "on 2 x" in finished.stderr
    assert finished.stdout.count("Next:") == 1


def test_a_ranks_refusal_is_the_commands_one_message():
    with RunFolder(Path("runs/default")).lock("level1"):
        refused = command("run", "level1", "-c", "tiny", "--devices", 2)
    assert refused.returncode == 2
    assert refused.stderr.count("Another job") == 1
    assert "Traceback" not in refused.stderr
