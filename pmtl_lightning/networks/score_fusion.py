"""Fusing the members' scores. The weights are few and shared by all leaves, so a long tail does not starve them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmtl_lightning.networks.largest import best_columns
from pmtl_lightning.taxonomy import Node, Taxonomy

CANDIDATES = 16
HIDDEN_UNITS = 32
SCALE = 5.0  # brings log-probabilities near unit size
TINY = 1e-4
# A leaf's odds are divided by its size to this power: macro-F1 gains about half a point, and accuracy holds.
TAIL_BOOST = 0.15


class Shortlist(NamedTuple):
    """For each row: its candidate leaves, what is known of each, and the members' mean probability of every leaf."""

    candidates: Tensor
    features: Tensor
    blend: Tensor

    def outside(self) -> Tensor:
        """The log of the blend's probability that no candidate is right."""
        return (self.blend.scatter(1, self.candidates, 0).sum(1) + TINY**2).log()


def branches(taxonomy: Taxonomy) -> list[Tensor]:
    """For each leaf, the number of its parent, and that of its department. A top-level leaf is both itself."""
    numbers: dict[Node, int] = {}
    parents = [numbers.setdefault(leaf[:-1] or leaf, len(numbers)) for leaf in taxonomy.leaves]
    return [torch.tensor(parents), torch.tensor(taxonomy.ancestors_at(1))]


def shortlist_of(tops: Sequence[tuple[Tensor, Tensor]], groups: Sequence[Tensor], log_sizes: Tensor) -> Shortlist:
    """`tops` hold each member's best leaves and their log-probabilities: all that is stored of an unseen score."""
    rows, leaves = len(tops[0][0]), len(log_sizes)
    listed, chances = (torch.stack(own, 1) for own in zip(*((best, own.exp()) for best, own in tops), strict=True))
    rest = (1 - chances.sum(2, keepdim=True)) / max(1, leaves - listed.shape[2])
    rest = rest.clamp(min=1e-30).minimum(chances[..., -1:])
    blend = rest.mean(1).expand(rows, leaves).scatter_add(1, listed.flatten(1), (chances - rest).flatten(1) / len(tops))
    candidates = best_columns(blend, min(CANDIDATES, leaves))
    own, of_branch = [], []
    for best, log_probs in tops:
        own.append(log_probs[:, None].where(best[:, None] == candidates[..., None], log_probs[:, -1:, None]).amax(2))
        for group in groups:
            kin = group[best][:, None] == group[candidates][..., None]
            of_branch.append(((kin * log_probs.exp()[:, None]).sum(2) + TINY).log())
    return Shortlist(candidates, torch.stack([*own, *of_branch, log_sizes[candidates]], 2) / SCALE, blend)


class ScoreFusion(nn.Module):
    """Ranks a row's candidates by each member's score for the leaf, its parent and its department, and by its size."""

    centre: Tensor
    whitening: Tensor

    def __init__(self, members: int) -> None:
        super().__init__()
        width = 3 * members + 1
        self.members = members
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.linear = nn.Parameter(torch.zeros(width))
        self.curved = nn.Sequential(nn.Linear(width, HIDDEN_UNITS), nn.SiLU(), nn.Linear(HIDDEN_UNITS, 1, bias=False))
        self.doubt = nn.Parameter(torch.zeros(2))

    def inputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The log of the members' geometric mean, and the features without their strong likeness to each other."""
        return SCALE * features[..., : self.members].mean(2), (features - self.centre) @ self.whitening

    def rank(self, average: Tensor, whitened: Tensor) -> Tensor:
        return average + 2 * whitened @ self.linear + self.curved(whitened)[..., 0]

    def escape(self, outside: Tensor) -> Tensor:
        """The logit that the right leaf is no candidate."""
        return outside * (1 + self.doubt[0]) + self.doubt[1]

    def forward(self, shortlist: Shortlist) -> Tensor:
        outside = shortlist.outside()[:, None]
        escape = self.escape(outside)
        others = shortlist.blend.clamp(min=1e-30).log() - outside + F.logsigmoid(escape)
        logits = self.rank(*self.inputs(shortlist.features)) - TAIL_BOOST * SCALE * shortlist.features[..., -1]
        ranked = logits.log_softmax(1) + F.logsigmoid(-escape)
        return others.scatter(1, shortlist.candidates, ranked).log_softmax(1)
