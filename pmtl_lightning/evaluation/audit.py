"""Doubts about a table's labels: rows that look mislabelled, identical products, and leaves that blur."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.row import Row
from pmtl_lightning.catalog.survey import sharing_keys
from pmtl_lightning.model.beliefs import NEVER, unlisted, widths
from pmtl_lightning.model.scorer import Top
from pmtl_lightning.networks.masking import inside
from pmtl_lightning.taxonomy import Node, Taxonomy, node_key

SUSPECT = 0.5
LEAST = -30.0  # the log-probability of a label that the tree lacks
FEWEST_IN_A_PAIR = 5
BLURRED = 0.3  # of each leaf's rows go to the other, on average. A coin would send a half


class Doubt(NamedTuple):
    suggested: Node
    score: float


class Twins(NamedTuple):
    shares: str
    rows: list[int]


class Pair(NamedTuple):
    first: Node
    second: Node
    rows: int
    confusion: float


def doubts(top: Top, members: Sequence[Top], labels: Sequence[Node], taxonomy: Taxonomy) -> list[Doubt | None]:
    """The score weighs the likeliest other leaf against the label: over a half, the other is preferred.

    A fusion's `members` get half the vote, since a fusion learns to forgive the table's usual mistakes.
    """
    spans = torch.tensor([taxonomy.spans.get(label[: taxonomy.depth], (0, 0)) for label in labels])
    outside = ~inside(top.leaves, spans[:, None])
    other = top.leaves.gather(1, outside.int().argmax(1, keepdim=True))

    def log_chance(own: Top, spans: Tensor) -> Tensor:
        within = inside(own.leaves, spans[:, None])
        rest = unlisted(own.log_probs, torch.tensor(len(taxonomy.leaves) - own.leaves.shape[1]))
        parts = [own.log_probs.where(within, NEVER), (rest + (widths(spans) - within.sum(1)).log())[:, None]]
        return torch.cat(parts, 1).logsumexp(1).clamp(min=LEAST)

    def margin(own: Top) -> Tensor:
        found = log_chance(own, torch.cat([other, other + 1], 1)) - log_chance(own, spans)
        return found.where(own.scored, torch.nan)

    margins = margin(top)
    if members:
        margins = torch.stack([margins, torch.stack(list(map(margin, members))).nanmean(0)]).nanmean(0)
    scores = margins.double().sigmoid() * outside.any(1)
    suggested = other[:, 0].where(scores > SUSPECT, top.leaves[:, 0])
    found = zip(suggested.tolist(), scores.tolist(), top.scored.tolist(), strict=True)
    return [Doubt(taxonomy.leaves[leaf], score) if scored else None for leaf, score, scored in found]


def identical_products(rows: Sequence[Row]) -> list[Twins]:
    """Rows that share a title or a photo, under labels of which neither is above the other."""
    labels, shared = [node_key(row.label) for row in rows], defaultdict(list)
    for what, keys in sharing_keys(rows).items():
        common, groups = splits.placeholders(keys, labels), defaultdict[Hashable, list[int]](list)
        for place, key in enumerate(keys):
            if key and key not in common:
                groups[key].append(place)
        for places in groups.values():
            deepest = max((labels[place] for place in places), key=len)
            if any(labels[place] != deepest[: len(labels[place])] for place in places):
                shared[tuple(places)].append(what)
    found = [Twins(" and ".join(what), list(places)) for places, what in shared.items()]
    return sorted(found, key=lambda twins: (" and " not in twins.shares, twins.rows))


def blurred_pairs(labels: Sequence[Node], suggested: Sequence[Node], taxonomy: Taxonomy) -> list[Pair]:
    counts, pairs = Counter(zip(labels, suggested, strict=True)), []
    for first, second in {
        tuple(sorted(pair)) for pair in counts if pair[0] != pair[1] and pair[0] in taxonomy.leaf_index
    }:
        ways = [
            (counts[own, other], counts[own, other] + counts[own, own])
            for own, other in ((first, second), (second, first))
        ]
        if all(rows >= FEWEST_IN_A_PAIR for _, rows in ways):
            confusion = sum(lost / rows for lost, rows in ways) / 2
            if confusion >= BLURRED:
                pairs.append(Pair(first, second, sum(rows for _, rows in ways), confusion))
    return sorted(pairs, key=lambda pair: (-pair.rows * pair.confusion, pair))
