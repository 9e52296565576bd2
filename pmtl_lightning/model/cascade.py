"""The costly members of a fusion see only the rows on which the cheap ones are in doubt."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pmtl_lightning.model.scorer import Scores


class Gate(NamedTuple):
    """A row stops here if the fusion of these members gives its best leaf at least this probability."""

    members: Sequence[int]
    threshold: float


# Gives the fused scores of some rows from some members, or from all. A row that may not stop is not `scored`.
ScoreWith = Callable[[Sequence[int] | None, Tensor], Scores]


def cascaded(count: int, gates: Sequence[Gate], score: ScoreWith) -> Scores:
    """Each call of `score` gets some of the rows that the last one got."""
    return _from(torch.arange(count), gates, score)


def _from(rows: Tensor, gates: Sequence[Gate], score: ScoreWith) -> Scores:
    if not gates:
        return score(None, rows)
    log_probs, scored = score(gates[0].members, rows)
    doubtful = ~scored | (log_probs.amax(1).exp() < gates[0].threshold)
    if doubtful.any():
        log_probs[doubtful], scored[doubtful] = _from(rows[doubtful], gates[1:], score)
    return Scores(log_probs, scored)
