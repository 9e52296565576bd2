"""Killed jobs, damaged checkpoints and full disks lose nothing."""

import json
import os
import random
import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from catalogs import BOTH_BRANCHES, COMMAND, command, stored_weights

from pmtl_lightning import InputError, plan, run
from pmtl_lightning.training.checkpoints import Checkpoints

EVENT = re.compile(r"(.*: (epoch \d+/|done in))")


@pytest.mark.parametrize("devices", [1, 2])
def test_killed_at_random_moments_the_pipeline_ends_with_the_same_weights(devices, request):
    arguments = [*BOTH_BRANCHES, "--devices", str(devices), "--machine.checkpoint_seconds=0.05"]
    whole = command(*arguments, "--out", "whole")
    assert whole.returncode == 0, whole.stderr
    events = [match[1] for match in map(EVENT.match, whole.stderr.splitlines()) if match]
    kills = request.config.getoption("kills")
    chance, resumed = random.Random(f"{devices} {kills}"), False
    for turn, moment in enumerate(sorted(chance.sample(range(len(events) - 12), kills))):
        stop, status = [(signal.SIGKILL, -9), (signal.SIGTERM, 143)][turn % 2]
        with subprocess.Popen([*COMMAND, *arguments, "--out", "cut"], stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr:
                resumed |= "resuming at step" in line
                if (match := EVENT.match(line)) and events.index(match[1]) >= moment:
                    break
            time.sleep(chance.random() / 10)
            process.send_signal(stop)
            assert "Traceback" not in process.stderr.read()  # this ends only once no rank is left
        assert process.returncode == status
    last = command(*arguments, "--out", "cut")
    assert last.returncode == 0, last.stderr
    assert resumed or "resuming at step" in last.stderr
    assert len(stored_weights("whole")) > 20
    assert stored_weights("cut") == stored_weights("whole")
    assert [point["epoch"] for point in json.loads(Path("cut/level2/training.json").read_text())] == [1, 2, 3, 4, 5]


OPTIONS = {"configs": "tiny", "settings": {"machine.checkpoint_seconds": 0, "stages.level.epochs": 1}}
NEWER, OLDER = (Path("runs/default/level1.partial", name) for name in ("training.ckpt", "training.previous.ckpt"))


def cut_off_after(steps, monkeypatch, **options):
    save = Checkpoints.save

    def save_and_stop(self, state):
        save(self, state)
        if state["steps_done"] == steps:
            raise SystemExit(143)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_stop)
        with pytest.raises(SystemExit):
            run("level1", **OPTIONS | options)


def flip_bits(path):
    content = bytearray(path.read_bytes())
    for place in range(len(content) // 2, len(content) // 2 + 2000, 200):  # one alone could land in padding
        content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_bits, lambda path: os.truncate(path, 1000), lambda path: os.truncate(path, 0)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(damage, monkeypatch, capsys):
    cut_off_after(5, monkeypatch)
    damage(NEWER)
    run("level1", **OPTIONS)
    told = capsys.readouterr().err
    assert "training.ckpt is damaged" in told
    assert "resuming at step 4 " in told
    assert stored_weights("runs/default") == stored_weights(run("level1", out="whole", **OPTIONS).folder)


def test_with_both_checkpoints_damaged_nothing_is_thrown_away_unasked(monkeypatch):
    cut_off_after(5, monkeypatch)
    flip_bits(NEWER)
    flip_bits(OLDER)
    with pytest.raises(InputError, match="are damaged"):
        run("level1", **OPTIONS)
    assert NEWER.exists()


def test_a_write_that_does_not_fit_is_named_and_leaves_the_last_checkpoint(monkeypatch, capsys):
    cut_off_after(5, monkeypatch)
    good, limits = NEWER.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large.*run the same command again"):
            run("level1", **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert NEWER.read_bytes() == good
    assert not list(NEWER.parent.glob(".*.tmp"))
    assert plan("level1", **OPTIONS)[-1]["state"] == "interrupted"
    assert run("level1", **OPTIONS).built == ["level1"]


# Each rank writes down the rows that it is really fed.
SPY = """
import os
from pmtl_lightning.training.batches import Batches

def spied(self, step, get=Batches.__getitem__):
    def fetch(rows):
        with open(f"fed-{os.environ.get('RANK', 'alone')}", "a") as file:
            print(*rows, file=file)
        return self.fetch(rows)
    return get(Batches(self.schedule, fetch, self.rank, self.ranks), step)

Batches.__getitem__ = spied
"""


def test_resumed_on_another_number_of_devices_an_epoch_still_holds_each_row_once(monkeypatch):
    from pmtl_lightning.training.batches import Batches

    monkeypatch.setattr(Batches, "__getitem__", Batches.__getitem__)  # so that it is put back
    exec(SPY, {})
    cut_off_after(5, monkeypatch)
    Path("sitecustomize.py").write_text(SPY)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    run("level1", devices=2, **OPTIONS)
    before = Path("fed-alone").read_text().splitlines()[:5]  # Lightning reads a batch ahead
    fed = " ".join([*before, Path("fed-0").read_text(), Path("fed-1").read_text()])
    assert sorted(map(int, fed.split())) == list(range(192))
