"""This process's place in its job, from the variables of torchrun or of srun."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    alone_on_node: bool = True
    by_srun: bool = False

    @classmethod
    def current(cls) -> Self:
        given = os.environ
        if "WORLD_SIZE" in given and "RANK" in given:
            # A Kubeflow pod has no local variables, and is alone.
            alone = given.get("LOCAL_WORLD_SIZE", "" if "LOCAL_RANK" in given else "1") == "1"
            return cls(int(given["RANK"]), int(given["WORLD_SIZE"]), int(given.get("LOCAL_RANK", 0)), alone)
        # A batch script has SLURM_NTASKS too, but only srun sets the step's count.
        # What is typed in the shell of `srun --pty` is no task. The tasks of an srun typed there have no terminal.
        typed = "SLURM_PTY_PORT" in given and any(map(os.isatty, range(3)))
        if "SLURM_STEP_NUM_TASKS" in given and not typed:
            size, local_rank = int(given["SLURM_STEP_NUM_TASKS"]), int(given["SLURM_LOCALID"])
            alone = size == int(given["SLURM_STEP_NUM_NODES"])
            return cls(int(given["SLURM_PROCID"]), size, local_rank, alone, by_srun=True)
        return cls()


def is_first_rank() -> bool:
    return Placement.current().rank == 0


def has_gpu() -> bool:
    """Asks the driver's files, since planning does not import torch."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))
