"""A model's stored scores for the rows that it was not fit on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pmtl_lightning.config import Modality
from pmtl_lightning.model.beliefs import unlisted
from pmtl_lightning.model.scorer import Scores, Top

UNSEEN_FILE = "unseen.safetensors"


def unseen_alone(modality: Modality) -> str:
    """The file of a fusion's scores for rows from which the other modality was withheld."""
    return f"{modality}.{UNSEEN_FILE}"


def stacked(parts: Iterable[Sequence[Tensor]], most: int) -> list[Tensor]:
    """Batches of several tensors, joined, into room for `most` rows that is made at the start.

    Small tensors that were kept one by one would lie among the freed dense scores, and pin as much memory as those.
    """
    whole: list[Tensor] = []
    count = 0
    for part in parts:
        whole = whole or [own.new_empty(most, *own.shape[1:]) for own in part]
        for room, own in zip(whole, part, strict=True):
            room[count : count + len(own)] = own
        count += len(part[0])
    return [own[:count] for own in whole]


@dataclass(frozen=True)
class Unseen:
    """`rows` are ascending indexes of prepared rows. Test rows are among them, so a reader picks rows by their side."""

    rows: Tensor
    leaves: Tensor
    log_probs: Tensor

    @classmethod
    def joined(cls, shares: Sequence[Sequence[np.ndarray]]) -> Self:
        """From each rank's `packed`."""
        if not (shares := [own for own in shares if own]):
            return cls(torch.zeros(0, dtype=torch.long), torch.zeros(0, 1, dtype=torch.int), torch.zeros(0, 1))
        rows, leaves, log_probs = (torch.from_numpy(np.concatenate(part)) for part in zip(*shares, strict=True))
        order = rows.argsort()
        return cls(rows[order], leaves[order], log_probs[order])

    @staticmethod
    def packed(batches: Iterable[tuple[Sequence[int], Scores]], most: int) -> list[np.ndarray]:
        tops = ((torch.tensor(rows), scores.top()) for rows, scores in batches)
        parts = ([own[top.scored] for own in (rows, top.leaves.int(), top.log_probs)] for rows, top in tops)
        return [own.numpy() for own in stacked(parts, most)]

    def save(self, path: Path) -> None:
        save_file(vars(self), path)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_file(path))

    def top(self, rows: Sequence[int] | np.ndarray) -> Top:
        wanted = torch.tensor(rows, dtype=torch.long)
        if not len(self.rows):
            return Top(torch.zeros(len(rows), 1, dtype=torch.long), torch.zeros(len(rows), 1), wanted < 0)
        places = torch.searchsorted(self.rows, wanted).clamp(max=len(self.rows) - 1)
        return Top(self.leaves[places].long(), self.log_probs[places], self.rows[places] == wanted)

    def scores(self, rows: Sequence[int], leaves: int) -> Scores:
        """The leaves beyond the stored few share what those leave."""
        top = self.top(rows)
        rest = unlisted(top.log_probs, torch.tensor(leaves - top.leaves.shape[1])).minimum(top.log_probs[:, -1] - 1e-3)
        return Scores(rest[:, None].expand(-1, leaves).scatter(1, top.leaves, top.log_probs), top.scored)
