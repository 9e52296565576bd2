"""Quick models are fit six times: once without each fold, for unseen scores, and once on all rows, to keep."""

from collections import Counter
from collections.abc import Callable, Container, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pmtl_lightning.catalog.splits import FOLDS, NO_FOLD

FULL = FOLDS
FITS = FOLDS + 1
SCALES = np.geomspace(2, 64, 21)
SCALE_ROWS = 2000

# Gives the scores of some rows under one fit.
ScoreByFit = Callable[[int, np.ndarray], Tensor]


def unseen_fits(folds: Sequence[int]) -> np.ndarray:
    """For each row, the fit that has not seen it."""
    return np.where(np.array(folds) == NO_FOLD, FULL, folds)


def unseen_scores(score: ScoreByFit, rows: Sequence[int], fits: np.ndarray) -> Tensor:
    """Each row's scores under `fits[row]`."""
    picks = np.array(rows)
    parts = [score(int(fit), picks[fits[picks] == fit]) for fit in np.unique(fits[picks])]
    return parts[0] if len(parts) == 1 else torch.cat(parts)[np.argsort(np.argsort(fits[picks], kind="stable"))]


def known_to_their_fits(targets: dict[int, int], fits: np.ndarray) -> list[int]:
    """The rows whose leaf has rows in another fold. The others' unseen scores say nothing of the final fit."""
    folds = Counter(leaf for leaf, _ in {(leaf, fits[row]) for row, leaf in targets.items()})
    return [row for row, leaf in targets.items() if folds[leaf] > 1]


def best_scale(score: ScoreByFit, targets: dict[int, int], fits: np.ndarray, among: Container[int]) -> float:
    """The factor that turns margins or cosines into the likeliest logits. `targets` gives rows their leaves."""
    rows = [row for row in known_to_their_fits(targets, fits) if row in among]
    rows = rows[:: 1 + len(rows) // SCALE_ROWS]
    if not rows:
        return float(np.median(SCALES))
    raw, leaves = unseen_scores(score, rows, fits), torch.tensor([targets[row] for row in rows])
    return float(min(SCALES, key=lambda scale: float(F.cross_entropy(raw * scale, leaves))))
