"""Solving a `PrototypeHead` on frozen features: one pass over the rows gives all six fits."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pmtl_lightning.networks.extractor import PrototypeHead
from pmtl_lightning.training.folds import FITS, FULL

ROWS_AT_ONCE = 4096


def fit_prototypes(
    read: Callable[[Sequence[int]], Tensor],
    targets: Mapping[int, int],
    fits: np.ndarray,
    blank: PrototypeHead,
    names: Tensor | None,
    shrinkage: float,
) -> list[PrototypeHead]:
    """`targets` gives rows their leaves. `names` are the features of the leaves' own names, one more row for each."""
    leaves, width = blank.prototypes.shape
    rows = list(targets)

    def batches() -> Iterator[tuple[list[int], Tensor]]:
        return ((some := rows[start : start + ROWS_AT_ONCE], read(some)) for start in range(0, len(rows), ROWS_AT_ONCE))

    heads = [PrototypeHead(width, leaves) for _ in range(FITS)]
    centre = sum((F.normalize(features).sum(0) for _, features in batches()), torch.zeros(width)) / max(1, len(rows))
    for head in heads:
        head.centre.copy_(centre)

    # Sums by fold. What every fit sees, the names, goes where no fold is.
    sums, sizes = torch.zeros(FITS, leaves, width).double(), torch.zeros(FITS, leaves).double()
    squares = torch.zeros(FITS, width, width).double()

    def add(fold: int, features: Tensor, labels: Tensor) -> None:
        centred = heads[0].centred(features)
        sums[fold].index_add_(0, labels, centred.double())
        sizes[fold] += labels.bincount(minlength=leaves)
        squares[fold] += centred.T @ centred

    for some, features in batches():
        labels = torch.tensor([targets[row] for row in some])
        for fold in np.unique(fits[some]):
            add(fold, features[fits[some] == fold], labels[fits[some] == fold])
    if names is not None:
        add(FULL, names, torch.arange(leaves))

    for fit, head in enumerate(heads):
        total, size, square = (part.sum(0) - part[fit] * (fit != FULL) for part in (sums, sizes, squares))
        means = total / size.clamp(min=1)[:, None]
        spread, axes = torch.linalg.eigh(square - total.T @ means)
        spread = spread.clamp(min=0) + shrinkage * spread.mean().clamp(min=1e-4)
        head.whitening.copy_(axes * (spread / spread.mean()).rsqrt())
        head.prototypes.copy_(F.normalize(means.float() @ head.whitening))
    return heads
