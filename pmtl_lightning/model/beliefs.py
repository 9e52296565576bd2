"""From a model's best scores to calibrated probabilities of leaves, and of the nodes on the best path."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from pmtl_lightning.model.scorer import Top
from pmtl_lightning.networks.masking import inside
from pmtl_lightning.taxonomy import Node, Taxonomy

NEVER = -1e4  # a log-probability that is finite, so that it has a gradient
USUAL_NOISE = -6.0  # the logit of the share of labels that no model could get right


class Beliefs(NamedTuple):
    """`along` has the probability of the best path's node at each level, and `spans` has those nodes' leaves."""

    leaves: Tensor
    chances: Tensor
    along: Tensor
    spans: Tensor


def spans_along(path: Node, taxonomy: Taxonomy) -> list[tuple[int, int]]:
    """The leaves below the root, and below the path's node at each level. A node that the tree lacks has none."""
    return [taxonomy.spans.get(path[:depth], (0, 0)) for depth in range(taxonomy.depth + 1)]


@lru_cache(maxsize=8)
def paths_of(taxonomy: Taxonomy) -> Tensor:
    return torch.tensor([spans_along(leaf, taxonomy) for leaf in taxonomy.leaves])


def widths(spans: Tensor) -> Tensor:
    return spans[..., 1] - spans[..., 0]


def unlisted(log_probs: Tensor, count: Tensor) -> Tensor:
    """The log-probability of each of `count` leaves that share what the listed ones leave. None beats a listed one."""
    # The floor is far above rounding error, which a temperature would otherwise magnify.
    left = (1 - log_probs.exp().sum(1)).clamp(min=1e-4) / count.clamp(min=1)
    return left.log().minimum(log_probs.where(log_probs > NEVER, 0).amin(1))


def narrowed(top: Top, parents: Tensor, leaves: int) -> Top:
    """Stored scores, as `decoding.below` would have left them. `parents` are spans."""
    kept = inside(top.leaves, parents[:, None])
    others = unlisted(top.log_probs, torch.tensor(leaves - kept.shape[1])) + (widths(parents) - kept.sum(1)).log()
    log_probs, order = top.log_probs.clamp(min=NEVER).where(kept, -torch.inf).sort(dim=1, descending=True, stable=True)
    total = torch.logaddexp(log_probs.logsumexp(1), others)
    return Top(top.leaves.gather(1, order), log_probs - total[:, None], top.scored & kept.any(1))


def calibrated(leaves: Tensor, log_probs: Tensor, parents: Tensor, curves: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities of the listed leaves, and of each other leaf below the row's parent. Their order stays.

    A curve has three numbers: a temperature, how it changes with the best score, and a share that is spread evenly.
    """
    kept, size = inside(leaves, parents[:, None]), widths(parents)
    log_probs, others = log_probs.clamp(min=NEVER), size - kept.sum(1)
    rest = unlisted(log_probs.where(kept, NEVER), others)
    sharpness = (curves[:, 0] + curves[:, 1] * (log_probs[:, 0].exp() - 0.5)).exp()
    logits = torch.cat([log_probs, rest[:, None]], 1) * sharpness[:, None]
    counts = torch.cat([kept.long(), others[:, None]], 1)
    shares = (logits + counts.to(logits.dtype).log()).softmax(1) / counts.clamp(min=1)
    noise = (curves[:, 2:] + USUAL_NOISE).sigmoid()
    chances = ((1 - noise) * shares + noise / size[:, None]) * (counts > 0)
    return chances[:, :-1], chances[:, -1]


def believe(top: Top, parents: Tensor, curves: Tensor, taxonomy: Taxonomy, familiar: Tensor | None = None) -> Beliefs:
    """`top` is normalised below `parents`. What an unfamiliar row loses is the chance that no category fits."""
    chances, other = calibrated(top.leaves, top.log_probs, parents, curves)
    spans = paths_of(taxonomy)[top.leaves[:, 0], 1:]
    listed = inside(top.leaves[:, None], spans[:, :, None])
    along = (listed * chances[:, None]).sum(2) + other[:, None] * (widths(spans) - listed.sum(2))
    if familiar is not None:
        chances, along = chances * familiar[:, None], along * familiar[:, None]
    return Beliefs(top.leaves, chances, along.clamp(max=1), spans)
