"""Choosing a cascade's thresholds, from unseen scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pmtl_lightning.model.cascade import Gate

FEWEST_ROWS = 200
THRESHOLDS = (0.9, 0.93, 0.95, 0.96, 0.97, 0.98, 0.99, 0.995, 0.998)
PRECISIONS = torch.tensor([[0.95], [0.97], [0.99]])
COVERAGE_FOR_ACCURACY = 10  # the share of rows that can be filed unseen may fall so many times as far as accuracy


def verdicts(log_probs: Tensor, whole: Tensor, targets: Tensor) -> Tensor:
    """For each row: the best leaf's confidence, whether it is right, and its probability under the `whole` fusion."""
    confidence, best = log_probs.max(1)
    return torch.stack([confidence.exp(), best == targets, whole.gather(1, best[:, None])[:, 0].exp()], 1)


def _worth(own: Tensor) -> Tensor:
    """Accuracy, and what the whole fusion expects of accuracy and of coverage, which varies less between samples."""
    chances = own[own[:, 0].argsort(descending=True), 2].double()
    coverage = (chances.cumsum(0) / torch.arange(1, len(own) + 1) >= PRECISIONS).double().mean()
    return torch.stack([own[:, 1].double().mean(), chances.mean(), coverage / COVERAGE_FOR_ACCURACY])


def choose_gates(tiers: Sequence[Sequence[int]], found: Sequence[Tensor], budget: float) -> list[Gate]:
    """`found` has the `verdicts` of each tier, from the cheapest up, and then the whole fusion's.

    The last gate saves most, so it has the first pick of the `budget`.
    """
    *early, answers = found
    least, gates = _worth(answers), list[Gate]()
    for members, own in reversed(list(zip(tiers, early, strict=True))) if len(answers) >= FEWEST_ROWS else ():
        for threshold in THRESHOLDS:
            tried = own.where(own[:, :1] >= threshold, answers)
            if (least - _worth(tried)).max() <= budget * (1 if members is tiers[0] else 0.8):
                gates, answers = [Gate(members, threshold), *gates], tried
                break
    return gates
