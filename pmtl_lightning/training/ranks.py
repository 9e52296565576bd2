"""The processes of one job. All of them walk all stages, and only the first one writes."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pmtl_lightning.config import Machine
from pmtl_lightning.errors import InputError

T = TypeVar("T")
R = TypeVar("R")

# Ranks wait this long for work that only the first one does. A rank that dies ends the wait at once.
PATIENCE = timedelta(days=7)


@dataclass
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    per_node: int = 1
    control: Any = None

    @property
    def first(self) -> bool:
        return self.rank == 0

    def on_first(self, work: Callable[[], T]) -> T:
        """Do the work on the first rank while the others wait. All get its result, or its `InputError`."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.first:
            try:
                outcome = [work()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.control)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part. Nothing is padded, so no item is counted twice."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather(self, part: list[T]) -> list[T]:
        """All ranks' parts in rank order, which undoes `share`."""
        if self.size == 1:
            return part
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, part, group=self.control)
        return [item for one in parts for item in one]


@contextmanager
def joined(machine: Machine) -> Iterator[Ranks]:
    """Join the job that the environment describes, in torchrun's variables. Without them, this process is the job."""
    size, per_node = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    on_gpu = machine.accelerator == "cuda" or (machine.accelerator == "auto" and torch.cuda.is_available())
    if on_gpu and torch.cuda.device_count() < per_node:
        raise InputError(f"The job needs {per_node} GPUs on this node, which has {torch.cuda.device_count()}.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    if size == 1:
        yield Ranks(device)
        return
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    ranks = Ranks(device, dist.get_rank(), size, per_node, dist.new_group(backend="gloo", timeout=PATIENCE))
    yield ranks
    # A gloo thread that frees its last tensors while Python exits aborts the process. The barrier has no tensors, and
    # a group joins its threads once nothing refers to it.
    dist.barrier(ranks.control)
    ranks.control = None
    dist.destroy_process_group()
    gc.collect()
