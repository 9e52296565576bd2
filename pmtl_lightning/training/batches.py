"""Batches as a function of (seed, step), so that a resumed run repeats no row and skips none."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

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

    def draws_at(self, step: int) -> np.ndarray:
        return np.random.default_rng([self.seed, AUGMENTATION, step]).random((self.batch_size, DRAWS), np.float32)


@dataclass(frozen=True)
class Batches(torch.utils.data.Dataset[dict[str, Tensor]]):
    """One rank's part of each step's batch. `fetch` turns row numbers into tensors."""

    schedule: Schedule
    fetch: Fetch
    own: slice

    def __getitem__(self, step: int) -> dict[str, Tensor]:
        draws = torch.from_numpy(self.schedule.draws_at(step)[self.own])
        return {**self.fetch(self.schedule.rows_at(step)[self.own]), "draws": draws}
