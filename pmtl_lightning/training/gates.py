"""Choosing a cascade's thresholds, from unseen scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pmtl_lightning.model.cascade import Gate

FEWEST_ROWS = 200
FEWEST_STOPPED = 0.2  # a gate has a cost of its own
THRESHOLDS = (0.9, 0.93, 0.95, 0.96, 0.97, 0.98, 0.99, 0.995, 0.998)
PRECISIONS = torch.tensor([[0.95], [0.97], [0.99]])
# The share of rows that can be filed unseen may fall so many times as far as accuracy.
COVERAGE_FOR_ACCURACY = 20


def verdicts(log_probs: Tensor, whole: Tensor, targets: Tensor) -> Tensor:
    """For each row: the best leaf's confidence, whether it is right, and its probability under the `whole` fusion."""
    confidence, best = log_probs.max(1)
    return torch.stack([confidence.exp(), best == targets, whole.gather(1, best[:, None])[:, 0].exp()], 1)


def _worth(own: Tensor) -> Tensor:
    """Accuracy and coverage: by the labels, and as the whole fusion expects them, which varies less between samples."""
    rights = own[own[:, 0].argsort(descending=True), 1:].double().T
    counts = torch.arange(1, len(own) + 1)
    kept = rights.cumsum(1)[:, None] / counts >= PRECISIONS
    coverage = (kept * counts).amax(2).double().mean(1) / len(own)
    return torch.cat([rights.mean(1), coverage / COVERAGE_FOR_ACCURACY])


def choose_gates(tiers: Sequence[Sequence[int]], found: Sequence[Tensor], budget: float) -> list[Gate]:
    """`found` has the `verdicts` of each tier, from the cheapest up, and then the whole fusion's.

    The last gate saves most, so it has the first pick of the `budget`.
    """
    *early, answers = found
    least, gates = _worth(answers), list[Gate]()
    for members, own in reversed(list(zip(tiers, early, strict=True))) if len(answers) >= FEWEST_ROWS else ():
        for threshold in (bar for bar in THRESHOLDS if (own[:, 0] >= bar).float().mean() >= FEWEST_STOPPED):
            tried = own.where(own[:, :1] >= threshold, answers)
            if (least - _worth(tried)).max() <= budget * (1 if members is tiers[0] else 0.8):
                gates, answers = [Gate(members, threshold), *gates], tried
                break
    return gates
