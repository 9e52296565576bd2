"""Every model gives log-probabilities of the tree's leaves, so every answer is a path in the tree."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pmtl_lightning.networks.masking import inside
from pmtl_lightning.taxonomy import Node, Taxonomy


def below(log_probs: Tensor, taxonomy: Taxonomy, parents: Sequence[Node]) -> Tensor:
    """Scores once each row's parent is known: renormalised over that node's leaves."""
    spans = torch.tensor([taxonomy.spans[parent] for parent in parents]).view(-1, 2)
    outside = ~inside(torch.arange(len(taxonomy.leaves)), spans[:, None])
    # The floor keeps an allowed leaf of probability zero ahead of the excluded ones.
    floored = log_probs.clamp(min=torch.finfo(log_probs.dtype).min / 2)
    return floored.masked_fill(outside, -torch.inf).log_softmax(1)
