"""What every kind of model takes and gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from pmtl_lightning.config import TOP_LEAVES, Modality
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.networks.largest import best_columns


class Top(NamedTuple):
    """The best few leaves of each row: all that is stored of its scores, and all that a fusion reads of them."""

    leaves: Tensor
    log_probs: Tensor
    scored: Tensor


class Scores(NamedTuple):
    """Normalised log-probabilities of the leaves, on the CPU. They mean nothing in rows that are not `scored`."""

    log_probs: Tensor
    scored: Tensor

    @classmethod
    def of(cls, log_probs: Tensor, scored: Tensor) -> Scores:
        """From the scores of the scored rows alone."""
        if scored.all():
            return cls(log_probs, scored)
        return cls(torch.zeros(len(scored), log_probs.shape[1]).index_put((scored,), log_probs), scored)

    def top(self) -> Top:
        leaves = best_columns(self.log_probs, min(TOP_LEAVES, self.log_probs.shape[1]))
        return Top(leaves, self.log_probs.gather(1, leaves), self.scored)


class Scorer(Protocol):
    reads: frozenset[Modality]

    def __call__(self, batch: Batch) -> Scores: ...


@runtime_checkable
class Reader(Scorer, Protocol):
    """A scorer that reads one modality itself."""

    def familiar(self, batch: Batch) -> Tensor:
        """From 1 for a row like those of training, down to 0 for one unlike any or with nothing to read."""


def familiar(readers: Sequence[Scorer], weights: Sequence[Tensor]) -> Tensor:
    """From each reader's weights. A row is familiar if its title is, or its photo is, to all that read it."""
    by_modality = [
        torch.stack([weight for own, weight in zip(readers, weights, strict=True) if own.reads == reads]).amin(0)
        for reads in {own.reads for own in readers}
    ]
    return torch.stack(by_modality).amax(0)
