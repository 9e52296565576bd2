"""A model's stored scores for the rows that it was not fit on."""

from collections.abc import Sequence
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


@dataclass(frozen=True)
class Unseen:
    """`rows` are ascending indexes of prepared rows. Test rows are among them, so a reader picks rows by their side."""

    rows: Tensor
    leaves: Tensor
    log_probs: Tensor

    @classmethod
    def joined(cls, parts: Sequence[tuple[np.ndarray, ...]]) -> Self:
        """From batches of `part_of`."""
        if not parts:
            return cls(torch.zeros(0, dtype=torch.long), torch.zeros(0, 1, dtype=torch.int), torch.zeros(0, 1))
        rows, leaves, log_probs = (torch.from_numpy(np.concatenate(part)) for part in zip(*parts, strict=True))
        order = rows.argsort()
        return cls(rows[order], leaves[order], log_probs[order])

    @staticmethod
    def part_of(rows: Sequence[int], scores: Scores) -> tuple[np.ndarray, ...]:
        top = scores.top()
        return tuple(part[top.scored].numpy() for part in (torch.tensor(rows), top.leaves.int(), top.log_probs))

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
