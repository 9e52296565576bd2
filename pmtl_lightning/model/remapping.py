"""A model whose tree has changed since it was trained: leaves renamed, moved, merged or retired."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from pmtl_lightning.model.beliefs import NEVER
from pmtl_lightning.networks.masking import log_sum_by_group
from pmtl_lightning.taxonomy import Taxonomy

RETIRED = -1


@dataclass(frozen=True)
class Remapping:
    """`targets` gives each leaf of the tree that was `trained` on its index in today's tree."""

    trained: Taxonomy
    targets: list[int]

    def __call__(self, log_probs: Tensor) -> Tensor:
        """Merged leaves add up, and what retired ones had goes to the others in proportion."""
        merged = log_sum_by_group(log_probs.clamp(min=NEVER), torch.tensor(self.targets) + 1, max(self.targets) + 2)[
            :, 1:
        ]
        return merged.log_softmax(1) if RETIRED in self.targets else merged

    def then(self, later: Remapping) -> Remapping:
        return Remapping(self.trained, [RETIRED if own == RETIRED else later.targets[own] for own in self.targets])

    def to_json(self) -> dict[str, Any]:
        return {"trained": Taxonomy(self.trained.leaves).to_json(), "targets": self.targets}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(Taxonomy.from_json(stored["trained"]), stored["targets"])
