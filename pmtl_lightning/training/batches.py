"""Batches as a function of (seed, step), so that a resumed run repeats no row and skips none."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.config import Trained
from pmtl_lightning.networks.augment import DRAWS

Fetch = Callable[[np.ndarray], dict[str, Tensor]]

ORDER, AUGMENTATION, NETWORK = range(3)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(rows)


def network_seed(seed: int, step: int, rank: int) -> int:
    """The seed of dropout and of whatever else a network draws during a step."""
    return int(np.random.SeedSequence([seed, NETWORK, step, rank]).generate_state(1)[0])


def share_of(count: int, rank: int, ranks: int) -> slice:
    return slice(count * rank // ranks, count * (rank + 1) // ranks)


class Part(NamedTuple):
    """One rank's rows at one step. In an episode, the first `supports` of them make the prototypes.

    DDP averages over ranks, whose parts differ in size when they do not divide the batch. `weight` makes up for that.
    """

    rows: np.ndarray
    draws: np.ndarray
    weight: float
    supports: int = 0


@dataclass(frozen=True)
class Schedule:
    """The shuffled epochs form one stream, cut into full global batches. A batch may span two epochs."""

    seed: int
    rows: int
    batch_size: int
    steps: int

    @classmethod
    def of(cls, settings: Trained, seed: int, rows: int) -> Self:
        steps = settings.steps or math.ceil(rows * settings.epochs / settings.batch_size)
        return cls(seed, rows, settings.batch_size, steps)

    def epochs_done(self, steps: int) -> int:
        return steps * self.batch_size // self.rows

    def rows_at(self, step: int) -> np.ndarray:
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size), self.rows)
        return np.concatenate(
            [_order(self.seed, int(epoch), self.rows)[places[epochs == epoch]] for epoch in np.unique(epochs)]
        )

    def draws_at(self, step: int, rows: int) -> np.ndarray:
        return np.random.default_rng([self.seed, AUGMENTATION, step]).random((rows, DRAWS), np.float32)

    def part(self, step: int, rank: int, ranks: int) -> Part:
        own = share_of(self.batch_size, rank, ranks)
        rows = self.rows_at(step)[own]
        return Part(rows, self.draws_at(step, self.batch_size)[own], len(rows) * ranks / self.batch_size)


@dataclass(frozen=True)
class Batches(torch.utils.data.Dataset[dict[str, Tensor]]):
    """One rank's part of each step's batch. `fetch` turns row numbers into tensors."""

    schedule: Schedule
    fetch: Fetch
    rank: int
    ranks: int

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        part = self.schedule.part(step, self.rank, self.ranks)
        extras = {name: torch.as_tensor(getattr(part, name)) for name in ("draws", "weight", "supports")}
        return self.fetch(part.rows) | extras
