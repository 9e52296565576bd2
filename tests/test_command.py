"""The real command, in real processes."""

import json
import shlex
import subprocess
import sys

import pytest
from catalogs import COMMAND, command, read_csv, write_csv

from pmtl_lightning import evaluate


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
