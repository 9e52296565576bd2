"""The largest few of each row of scores. On thousands of leaves, `torch.topk` takes twice as long."""

import numpy as np
import torch
from numba import njit
from torch import Tensor


def best_columns(scores: Tensor, count: int) -> Tensor:
    """From the best down. Of equal scores, the first wins."""
    return torch.from_numpy(_best_columns(scores.detach().contiguous().numpy(), count))


@njit(nogil=True, cache=True)
def _best_columns(scores: np.ndarray, count: int) -> np.ndarray:
    rows, width = scores.shape
    columns, best = np.empty((rows, count), np.int64), np.empty(count, scores.dtype)
    peaks = np.empty(count, scores.dtype)
    for row in range(rows):
        own, found = scores[row], columns[row]
        # At least `count` scores reach this floor, and few more do.
        peaks[:] = -np.inf
        for start in range(0, width - count + 1, count):
            part = own[start : start + count]
            for place in range(count):
                peaks[place] = part[place] if part[place] > peaks[place] else peaks[place]
        floor, held = peaks.min(), 0
        for column in range(width):
            if own[column] < floor or (held == count and own[column] <= best[count - 1]):
                continue
            place = min(held, count - 1)
            while place and best[place - 1] < own[column]:
                best[place], found[place] = best[place - 1], found[place - 1]
                place -= 1
            best[place], found[place], held = own[column], column, min(held + 1, count)
    return columns
