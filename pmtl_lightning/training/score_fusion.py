"""Solving the weights of a `ScoreFusion`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmtl_lightning.networks.score_fusion import TINY, ScoreFusion

ITERATIONS = 100
HISTORY = 20
SAMPLE_ROWS = 10_000
SHRINKAGE = 0.02
# In rows' worth of loss. With few rows, it holds the fusion near the members' plain average.
PENALTY = 3.0


def fit_score_fusion(
    members: int, features: Tensor, hits: Tensor, known: Tensor, outside: Tensor, seed: int
) -> ScoreFusion:
    """`hits` marks each row's right candidate, if it has one. Only the `known` candidates compete."""
    torch.manual_seed(seed)
    fusion = ScoreFusion(members)
    found = hits.any(1)
    features, unknown, targets = features[found], ~known[found], hits[found].int().argmax(1)
    if len(features):
        _whiten(fusion, features.flatten(0, 1))
    # Most rows are ones on which the members agree and are right. A sample of those, weighed up, stands for them all.
    doubt = 1 - fusion.inputs(features)[0].softmax(1).gather(1, targets[:, None])[:, 0]
    chances = (doubt / max(float(doubt.sum()), TINY) * SAMPLE_ROWS).clamp(
        min=SAMPLE_ROWS / 4 / max(1, len(doubt)), max=1
    )
    kept = torch.rand(len(chances)) < chances
    inputs, unknown, targets, weights = fusion.inputs(features[kept]), unknown[kept], targets[kept], 1 / chances[kept]
    optimizer = torch.optim.LBFGS(
        fusion.parameters(), max_iter=ITERATIONS, history_size=HISTORY, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = weights @ F.cross_entropy(
            fusion.rank(*inputs).masked_fill(unknown, -torch.inf), targets, reduction="none"
        )
        total = total + F.binary_cross_entropy_with_logits(fusion.escape(outside), (~found).float(), reduction="sum")
        total = (total + PENALTY * sum(weight.square().sum() for weight in fusion.parameters())) / max(1, len(hits))
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return fusion.requires_grad_(False)


def _whiten(fusion: ScoreFusion, features: Tensor) -> None:
    """The members mostly agree, and L-BFGS would take thousands of steps to learn from where they differ."""
    fusion.centre.copy_(features.mean(0))
    spread, axes = torch.linalg.eigh((features - fusion.centre).T.double().cov(correction=0))
    fusion.whitening.copy_(axes * (spread.clamp(min=0) + SHRINKAGE * spread.mean().clamp(min=1e-2)).rsqrt() / 2)
