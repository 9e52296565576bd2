"""The processes of one job. All of them walk all stages, and only the first one writes."""

import gc
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from pmtl_lightning.config import Machine
from pmtl_lightning.errors import InputError
from pmtl_lightning.networks.encoder import has_bf16
from pmtl_lightning.placement import Placement, has_gpu
from pmtl_lightning.progress import say
from pmtl_lightning.threads import chunks
from pmtl_lightning.training.alarm import Alarm, Report, print_failure
from pmtl_lightning.training.batches import share_of

# Ranks wait this long for work that only the first one does. A rank that fails ends the wait at once.
PATIENCE = timedelta(days=7)
PORTS = range(15_000, 30_000)  # below those that Linux hands out

_meetings = itertools.count()


@dataclass
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None

    @property
    def first(self) -> bool:
        return self.rank == 0

    def on_first[T](self, work: Callable[[], T]) -> T:
        """Do the work on the first rank while the others wait. All get its result."""
        outcome: list[Any] = [work() if self.first else None]
        if self.size > 1:
            dist.broadcast_object_list(outcome, src=0, group=self.control)
        return outcome[0]

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part. Nothing is padded, so no item is counted twice."""
        return items[share_of(len(items), self.rank, self.size)]

    def gather[T](self, part: list[T]) -> list[T]:
        """All ranks' parts in rank order, which undoes `share`."""
        if self.size == 1:
            return part
        parts: list[Any] = [None] * self.size
        dist.all_gather_object(parts, part, group=self.control)
        return [item for one in parts for item in one]

    @property
    def map(self) -> Callable[..., Iterator[Any]]:
        """`map` over a stream that every rank reads. The ranks take its items in turn, and all get every result."""
        return self._in_turn if self.size > 1 else map

    def _in_turn[T, R](self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        for turn in chunks(items, self.size):
            yield from self.gather([work(item) for item in turn[self.rank : self.rank + 1]])


def _device(machine: Machine, place: Placement) -> torch.device:
    if machine.accelerator == "cpu" or (machine.accelerator == "auto" and not torch.cuda.is_available()):
        if machine.accelerator == "auto" and has_gpu():
            say(f"Using the CPU: this node has a GPU, and torch {torch.__version__} cannot use it. Check the driver.")
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = 0 if place.by_srun and count == 1 else place.local_rank  # --gpus-per-task shows a task only its own
    if index >= count:
        raise InputError(f"The job needs at least {index + 1} GPUs on this node, which has {count}.")
    return torch.device("cuda", index)


def precision(machine: Machine, device: torch.device) -> Literal["32-true", "bf16-mixed"]:
    if machine.precision != "auto":
        return machine.precision
    return "bf16-mixed" if has_bf16(device) else "32-true"


def meeting_point(place: Placement) -> dict[str, str]:
    """torchrun's variables for the first rank's address, for a job that srun started."""
    if not place.by_srun:
        return {}
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    given = os.environ
    port = PORTS[(16 * int(given["SLURM_JOB_ID"]) + int(given["SLURM_STEP_ID"])) % len(PORTS)]
    host = SLURMEnvironment.resolve_root_node_address(given["SLURM_STEP_NODELIST"])
    return {"MASTER_ADDR": given.get("MASTER_ADDR", host), "MASTER_PORT": given.get("MASTER_PORT", str(port))}


@contextmanager
def joined(machine: Machine, meet_at: str = "env://", report: Report = print_failure) -> Iterator[Ranks]:
    """Join the job that the environment describes. Without one, this process is the job."""
    place = Placement.current()
    if place.size == 1:
        yield Ranks(_device(machine, place))
        return
    os.environ.update(meeting_point(place))
    store = next(dist.rendezvous(meet_at, place.rank, place.size))[0]
    # torchrun's store outlives a restart, and a script may call several verbs.
    store = dist.PrefixStore(f"pmtl-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}-{next(_meetings)}", store)
    with Alarm(store.clone(), place, report).armed():
        device = _device(machine, place)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size)
        ranks = Ranks(device, place.rank, place.size, dist.new_group(backend="gloo", timeout=PATIENCE))
        yield ranks
        dist.barrier(ranks.control)
    dist.barrier(ranks.control)  # the store goes with the first rank, so every alarm has to be off before that
    # A gloo thread that frees its last tensors while Python exits aborts the process. The barrier has no tensors, and
    # a group joins its threads once nothing refers to it.
    ranks.control = None
    dist.destroy_process_group()
    gc.collect()
