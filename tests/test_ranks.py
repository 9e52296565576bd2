"""Several ranks, in real processes on the CPU: started by --devices, by torchrun, or with srun's variables."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from catalogs import BOTH_BRANCHES, COMMAND, command, free_port, read_csv, write_csv
from safetensors.torch import load_file

from pmtl_lightning import evaluate, plan, predict, run
from pmtl_lightning.pipeline.run_folder import RunFolder
from pmtl_lightning.placement import Placement


@contextmanager
def started(*commands):
    """Each is a list of words and its variables."""
    with ExitStack() as stack:
        processes = []
        for words, variables in commands:
            environment = {**os.environ, "OMP_NUM_THREADS": "1", **{key: str(own) for key, own in variables.items()}}
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen([*map(str, words)], env=environment, **pipes)))
            stack.callback(processes[-1].kill)
        yield processes


def as_srun_tasks(words, nodes=1):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": free_port()}
    step |= {"SLURM_PTY_PORT": 1, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": nodes}
    return started(*((words, {**step, "SLURM_PROCID": task, "SLURM_LOCALID": task // nodes}) for task in range(2)))


def outputs(processes):
    return [(*process.communicate(timeout=200), process.returncode) for process in processes]


def test_both_branches_finish_on_two_torchrun_nodes_and_one_of_them_reports():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={free_port()}")
    words = [*COMMAND[1:], *BOTH_BRANCHES, "--stages.level.batch_size=15"]
    with started(*(([*torchrun, f"--node-rank={node}", *words], {}) for node in range(2))) as nodes:
        (shown, told, status), (other_shown, other_told, other_status) = outputs(nodes)
    assert (status, other_status) == (0, 0), told + other_told
    assert "on 2 x cpu" in told
    assert (shown.count("Next:"), other_shown, "epoch" in other_told) == (1, "", False)
    comparison = json.loads(Path("runs/default/fusion-dev/done.json").read_text())["comparison"]
    assert {line["model"]: line["leaf_accuracy"] > 0.8 for line in comparison} == dict.fromkeys(
        ["level3", "fe-text", "fe-image", "fe-ngram", "fe-head", "highway", "scores"], True
    )
    unseen = load_file("runs/default/level3/unseen.safetensors")["rows"].tolist()
    assert len(unseen) == len(set(unseen)) == 48


def test_with_37_rows_two_ranks_evaluate_and_predict_just_as_one_does(shop):
    model = run(data=shop, configs="tiny").model
    rows = [{**row, "image": str(shop.parent / row["image"])} for row in read_csv(shop)[:37]]
    rows[3]["image"], rows[20]["title"], rows[30]["category"], rows[36]["category"] = "none.png", "", "", "Attic"
    table = write_csv("37.csv", rows)
    assert json.loads(command("evaluate", model, table, "--json", "--devices", 2).stdout) == evaluate(model, table)
    predict(model, table, "one.csv")
    with as_srun_tasks([*COMMAND, "predict", model, table, "-o", "two.csv"]) as tasks:
        assert [(shown.startswith("Wrote 37"), status) for shown, _, status in outputs(tasks)] == [
            (True, 0),
            (False, 0),
        ]
    assert Path("two.csv").read_bytes() == Path("one.csv").read_bytes()


def test_one_task_on_each_node_starts_a_rank_for_each_of_its_devices():
    words = [*COMMAND, "run", "level1", "-c", "tiny", "--devices", 2, "--stages.level.epochs=1"]
    with as_srun_tasks(words, nodes=2) as tasks:
        (_, told, status), (_, _, other_status) = outputs(tasks)
    assert (status, other_status, "on 4 x cpu" in told) == (0, 0, True), told


FAILS_ON_RANK_1 = """
import time
from pmtl_lightning.config import Machine
from pmtl_lightning.training.ranks import joined

with joined(Machine(accelerator="cpu")) as ranks:
    if ranks.rank == 1:
        raise ValueError("the disk is on fire")
    time.sleep(600)
"""


def test_one_ranks_failure_ends_all_with_its_message():
    with as_srun_tasks([sys.executable, "-c", FAILS_ON_RANK_1]) as tasks:
        ended = outputs(tasks)
    assert [(status, "Traceback" in told) for _, told, status in ended] == [(1, False), (1, True)]
    assert all("rank 1 on" in told and "failed: the disk is on fire" in told for _, told, _ in ended)


def test_sigterm_to_a_rank_that_only_waits_ends_all_with_143():
    with (
        RunFolder(Path("runs/default")).lock("level1"),
        as_srun_tasks([*COMMAND, "run", "level1", "-c", "tiny"]) as tasks,
    ):
        assert any("Another job" in line for line in tasks[0].stderr)
        tasks[1].send_signal(signal.SIGTERM)
        assert [task.wait(30) for task in tasks] == [143, 143]


def test_a_ranks_refusal_is_the_commands_one_message():
    refused = command("run", "level1", "-c", "tiny", "--devices", 2, "--stages.level.batch_size=3")
    assert refused.returncode == 2
    assert refused.stderr.count("Raise it to at least 4") == 1
    assert "Traceback" not in refused.stderr


def test_jobs_share_a_run_folder_and_each_stage_is_built_once():
    with started(*(([*COMMAND, "run", stage, "-c", "tiny"], {}) for stage in ("level2", "level1", "fe-image"))) as jobs:
        ended = outputs(jobs)
    told = "".join(told for _, told, _ in ended)
    assert [status for *_, status in ended] == [0, 0, 0], told
    assert [told.count(f"{stage}: done in") for stage in ("prepare", "level1", "level2", "fe-image")] == [1] * 4
    assert {status["state"] for status in plan("level2", configs="tiny")} == {"done"}


def test_a_killed_job_leaves_no_lock():
    hold = "import pathlib, time; from pmtl_lightning.pipeline.run_folder import RunFolder\n"
    hold += "with RunFolder(pathlib.Path('runs/default')).lock('prepare'): print(flush=True); time.sleep(600)"
    with started(([sys.executable, "-c", hold], {})) as (holder,):
        holder.stdout.readline()
        with started(([*COMMAND, "run", "prepare", "-c", "tiny"], {})) as (waiter,):
            assert any("Another job is building" in line for line in waiter.stderr)
            time.sleep(0.6)
            assert not Path("runs/default/prepare.partial").exists()
            holder.kill()
            assert waiter.wait(30) == 0


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0", Placement()),  # a batch script without srun
        ("SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1", Placement()),
        ("SLURM_STEP_NUM_TASKS=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", Placement(5, 8, 1, False)),
        ("RANK=1 WORLD_SIZE=2", Placement(1, 2, 0, True)),
    ],
)
def test_only_a_launcher_makes_a_job(variables, expected, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    assert Placement.current() == expected
