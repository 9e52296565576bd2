"""Logit masking, from an array of parents. No classes-by-parents matrix is ever built."""

import torch
from torch import Tensor
from torch.nn import functional as F


def inside(leaves: Tensor, spans: Tensor) -> Tensor:
    return (leaves >= spans[..., 0]) & (leaves < spans[..., 1])


def log_sum_by_group(scores: Tensor, groups: Tensor, count: int) -> Tensor:
    """`logsumexp` over the columns of each group, such as a parent's log-probability from those of its children."""
    peak = scores.new_full((scores.shape[0], count), torch.finfo(scores.dtype).min)
    peak = peak.scatter_reduce(1, groups.expand_as(scores), scores.detach(), "amax")
    return (
        peak + torch.zeros_like(peak).scatter_add(1, groups.expand_as(scores), (scores - peak[:, groups]).exp()).log()
    )


def log_softmax_among_siblings(logits: Tensor, parents: Tensor, parent_count: int) -> Tensor:
    logits = logits.float()
    return logits - log_sum_by_group(logits, parents, parent_count)[:, parents]


def span_cross_entropy(logits: Tensor, spans: Tensor, smoothing: float) -> Tensor:
    """The loss of a flat head. A label is a span of leaves, so one that stops at an inner node teaches what it has."""
    log_probs = logits.float().log_softmax(1)
    leaves = torch.arange(logits.shape[1], device=logits.device)
    allowed = log_probs.masked_fill(~inside(leaves, spans[:, None]), -torch.inf).logsumexp(1)
    return -(1 - smoothing) * allowed.mean() - smoothing * log_probs.mean()


def masked_cross_entropy(logits: Tensor, targets: Tensor, parents: Tensor, masking: str, smoothing: float) -> Tensor:
    """Each row's loss among the children of its true parent.

    `exclude` removes the other classes. `multiply` sets their logits to zero as the paper does, which leaves each of
    them some probability. Labels are smoothed among siblings only.
    """
    logits = logits.float()
    if masking == "none":
        return F.cross_entropy(logits, targets, label_smoothing=smoothing, reduction="none")
    outside = parents != parents[targets, None]
    log_probs = logits.masked_fill(outside, -torch.inf if masking == "exclude" else 0).log_softmax(1)
    spread = log_probs.masked_fill(outside, 0).sum(1) / (~outside).sum(1)
    return (1 - smoothing) * F.nll_loss(log_probs, targets, reduction="none") - smoothing * spread
