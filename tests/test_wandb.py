"""What W&B is told, read back from its offline records."""

import json
import os
import re
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from catalogs import BOTH_BRANCHES, COMMAND, command, read_csv, serving, write_catalog
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
from werkzeug.wrappers import Request, Response

from pmtl_lightning import run

BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    """No key, and W&B's staged files where a test can search them."""
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def records(path):
    """A .wandb file is a LevelDB log of protobuf records."""
    content, place, pending = path.read_bytes(), HEADER, b""
    while place + HEADER <= len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        pending += content[place + HEADER : (place := place + HEADER + length)]
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""
        if -place % BLOCK < HEADER:
            place += -place % BLOCK


def offline_runs(folder):
    runs = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        found = {"history": defaultdict(list), "artifacts": []}
        for record in records(path):
            if record.HasField("run"):
                own = record.run
                config = {item.key: json.loads(item.value_json) for item in own.config.update}
                found |= {"id": own.run_id, "name": own.display_name, "group": own.run_group, "config": config}
            for item in record.history.item:
                found["history"][item.key or item.nested_key[0]].append(json.loads(item.value_json))
            found["artifacts"] += [record.artifact.type] * record.HasField("artifact")
        runs.append(found)
    return runs


def all_that_could_be_sent(folder):
    files = [path for top in (Path(folder, "wandb"), Path("wandb-home")) for path in top.rglob("*") if path.is_file()]
    return b"".join(path.read_bytes() for path in files), {path.suffix for path in files}


@pytest.fixture
def mislabelled(tmp_path):
    """With mistakes to show, and with a finding that names a row."""

    def change(rows):
        for row in rows[::7]:
            row["category"] = rows[1]["category"]
        rows[0]["title"] += " <b>new</b>"
        return rows

    return write_catalog(tmp_path / "shop", change)


def test_each_stage_has_one_run_from_the_first_rank_with_its_metrics_and_no_title(mislabelled):
    finished = command(*BOTH_BRANCHES, "--data", mislabelled, "--devices", 2, "--wandb.mode=offline")
    assert finished.returncode == 0, finished.stderr
    found, stages = offline_runs("runs/default"), [path.parent for path in Path("runs/default").glob("*/done.json")]
    assert sorted(own["name"] for own in found) == sorted(stage.name for stage in stages)
    assert len({own["group"] for own in found}) == 1
    runs = {own["name"]: own for own in found}
    for stage in (stage for stage in stages if stage.name != "prepare"):
        local, history = json.loads((stage / "metrics.json").read_text())["held-out"], runs[stage.name]["history"]
        assert history["held-out/leaf_accuracy"] == [local["leaf_accuracy"]]
        assert "held-out/per_class" in history
    level2, steps = runs["level2"], json.loads(Path("runs/default/level2/training.steps.json").read_text())
    assert level2["history"]["train/loss"] == [point["loss"] for point in steps] != []
    assert min(level2["history"]["train/rows_per_second"]) > 0
    assert level2["config"]["batch_size"] == 16
    assert level2["config"]["parents"]["level1"] == runs["level1"]["id"]
    assert "highway-1/train/loss" in runs["fusion-train"]["history"]
    assert runs["prepare"]["history"]["findings/html"] == [1]
    content, suffixes = all_that_could_be_sent("runs/default")
    assert b"Kitchen > Red > Rods" in content
    assert not [row for row in read_csv(mislabelled) if row["title"].split(" <")[0].encode() in content]
    assert not suffixes & {".png", ".safetensors"}
    assert not [own for own in found if "model" in own["artifacts"]]


def test_titles_photos_and_weights_go_when_asked_for_and_no_key_means_offline(mislabelled):
    arguments = ["run", "level3", "-c", "tiny", "--data", mislabelled, "--stages.level.epochs=1", "--wandb"]
    finished = command(*arguments, "--wandb.upload=[titles,photos,weights]")
    assert (finished.returncode, finished.stderr.count("W&B has no key. Tracking offline")) == (0, 1), finished.stderr
    content, suffixes = all_that_could_be_sent("runs/default")
    assert any(row["title"].encode() in content for row in read_csv(mislabelled))
    assert b"\x89PNG" in content
    assert "model" in next(own for own in offline_runs("runs/default") if own["name"] == "level3")["artifacts"]
    assert ".wandb" in suffixes


def test_a_key_and_a_mode_in_the_environment_turn_nothing_on():
    script = (
        "import sys, pmtl_lightning; pmtl_lightning.run('level1', configs='tiny'); sys.exit('wandb' in sys.modules)"
    )
    environment = {**os.environ, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": "online"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
    assert not list(Path().rglob("wandb"))


def test_a_resumed_stage_goes_on_in_its_run():
    arguments = ["run", "level1", "-c", "tiny", "--wandb.mode=offline", "--machine.checkpoint_seconds=0"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        assert any("epoch 2/5" in line for line in process.stderr)
        process.terminate()
        assert process.wait() == 143
    assert command(*arguments).returncode == 0
    before, after = (own for own in offline_runs("runs/default") if own["name"] == "level1")
    assert before["id"] == after["id"]
    assert sorted({*before["history"]["train/step"], *after["history"]["train/step"]}) == list(range(1, 61))
    assert min(after["history"]["train/step"]) > 12


def test_the_sweep_file_works_as_an_agent_runs_it(shop):
    sweep = yaml.safe_load((Path(__file__).parent.parent / "sweeps/level3.yaml").read_text())
    Path("pmtl.yaml").write_text(
        (Path(__file__).parent.parent / "configs/tiny.yaml").read_text().replace("generated: true", f"table: {shop}")
    )
    run("level2")
    values = {name: {"value": own.get("min") or own["values"][0]} for name, own in sweep["parameters"].items()}
    macros = {"${env}": [], "${program}": COMMAND, "${args}": create_sweep_command_args({"args": values})["args"]}
    words = [part for word in create_sweep_command(sweep["command"]) for part in macros.get(word, [word])]
    agent = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial1", "WANDB_MODE": "offline"}
    environment = {**os.environ, **agent, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    finished = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "level2: taken from runs/default" in finished.stderr
    (trial,) = offline_runs("runs/trials/trial1")
    assert (trial["id"], len(trial["history"][sweep["metric"]["name"]])) == ("trial1", 1)
    settings = json.loads(Path("runs/trials/trial1/level3/stage.json").read_text())["settings"]
    assert (settings["lr"], settings["augment"]["flip"]) == (0.00003, True)


def stand_in(asked, refuses):
    """As much of W&B's server as a run needs. It refuses the operations that contain `refuses`."""

    @Request.application
    def server(request):
        if "graphql" not in request.path:
            return Response("{}", mimetype="application/json")
        body = json.loads(request.data)
        operation, values = re.search(r"(?:query|mutation)\s+(\w+)", body["query"])[1].lower(), body.get("variables")
        asked.append((operation, values := (values or {}).get("input", values or {})))
        if refuses in operation:
            return Response('{"errors": [{"message": "no"}]}', 403 if refuses else 401, mimetype="application/json")
        project = {"id": "p", "name": "shop", "entity": {"id": "e", "name": "me"}}
        answers = {
            "viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
            "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []},
            "serverInfo": {"features": []},
            "model": {**project, "bucket": None},
            "upsertBucket": {"bucket": {"id": values.get("name"), "name": values.get("name"), "project": project}},
        }
        return Response(json.dumps({"data": answers}), mimetype="application/json")

    return server


@pytest.mark.parametrize("refuses", ["artifact", ""])
def test_a_server_that_refuses_artifacts_or_the_key_does_not_stop_the_training(refuses):
    asked = []
    with serving(stand_in(asked, refuses)) as address:
        environment = {**os.environ, "WANDB_BASE_URL": address, "WANDB_API_KEY": "0" * 40}
        finished = command("run", "fe-ngram", "-c", "tiny", "--wandb", env=environment)
    assert finished.returncode == 0, finished.stderr
    if refuses:
        assert "W&B failed, and some records" in finished.stderr
        stored = {json.loads(path.read_text())["id"] for path in Path("runs/default").glob("*/stage.json")}
        assert {values["name"] for operation, values in asked if operation == "runresumestatus"} == stored
    else:
        assert finished.stderr.count("Tracking offline") == 1
        assert sorted(own["name"] for own in offline_runs("runs/default")) == ["fe-ngram", "prepare"]
