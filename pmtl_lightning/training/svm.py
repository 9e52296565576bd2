"""A linear SVM for each leaf, against only the rows that could be mistaken for it.

Each row is a negative for a fixed number of rival leaves, so the work grows with the rows, not rows times leaves.
The six fits of `folds.py` share one pass over the data, which costs little more than one.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numba import njit
from scipy.sparse import csc_array, csr_array

from pmtl_lightning.config import Ngram
from pmtl_lightning.networks.largest import best_columns
from pmtl_lightning.networks.sparse_linear import SparseLinear
from pmtl_lightning.progress import tracked
from pmtl_lightning.threads import in_threads
from pmtl_lightning.training.folds import FITS

WeightsByFit = Callable[[int], csr_array]

assert FITS == 6, "`_solve` names a sum for each fit, and checks no bounds"

NO_LABEL = (0, np.iinfo(np.int32).max)  # a span that teaches nothing. Leaving such rows out would copy the others
# For all threads together. With few leaves, every row is in every leaf's problem.
MOST_ENTRIES_COPIED = 250_000_000
CENTROID_FEATURES = 300
ROWS_AT_ONCE = 256
# Positives should score 1 and negatives under this. Above 0, a row with little overlap needs no weights against it.
NEGATIVE_TARGET = 0.15
# A leaf with n rows weighs each of them 1 + RARE_BOOST / sqrt(n) times as much as a negative.
RARE_BOOST = 3.0
SMALLEST_WEIGHT = 0.01


def fit_svms(
    features: csr_array, spans: np.ndarray, fits: np.ndarray, leaves: int, settings: Ngram, label: str
) -> WeightsByFit:
    """Weights, as features by leaves, for each fit. `spans` are the labels, and the fit `fits[row]` omits a row.

    A row that stops at an inner node is a positive of no leaf, and a negative only outside that node.
    """
    positives = _positives(spans, leaves)
    rivals = _rivals(features, _centroids(features, positives), min(settings.rivals, leaves), label)
    wrong = (rivals < spans[:, :1]) | (rivals >= spans[:, 1:])
    negatives = _rows_by_leaf(
        np.arange(len(spans), dtype=np.int32).repeat(wrong.sum(1)), rivals[wrong], len(spans), leaves
    )

    def solve(leaf: int) -> tuple[np.ndarray, np.ndarray]:
        own = features[rows := np.concatenate([positives[leaf], negatives[leaf]])]
        columns, weights = _solve(
            own.data,
            own.indices,
            own.indptr,
            own.shape[1],
            len(positives[leaf]),
            fits[rows],
            settings.cost,
            settings.passes,
        )
        return columns, weights.astype(np.float16)  # all six fits of all leaves are held at once

    largest = max(len(own) + len(others) for own, others in zip(positives, negatives, strict=True))
    threads = int(MOST_ENTRIES_COPIED / max(1, largest * features.nnz / len(spans)))
    solved = in_threads(solve, range(leaves), chunk=4, most=max(2, threads))
    columns, weights = zip(*tracked(solved, label, leaves, "leaves"), strict=True)
    return lambda fit: _as_matrix(columns, [part[:, fit] for part in weights], features.shape[1])


def fit_centroids(features: csr_array, spans: np.ndarray, fits: np.ndarray, leaves: int) -> WeightsByFit:
    """As `fit_svms`, but a leaf's weights are the mean of its rows, at unit length."""
    positives = _positives(spans, leaves)
    return lambda fit: _centroids(features, [rows[fits[rows] != fit] for rows in positives])


def _positives(spans: np.ndarray, leaves: int) -> list[np.ndarray]:
    exact = np.flatnonzero(spans[:, 1] - spans[:, 0] == 1)
    return _rows_by_leaf(exact, spans[exact, 0], len(spans), leaves)


def _rows_by_leaf(rows: np.ndarray, of_leaf: np.ndarray, count: int, leaves: int) -> list[np.ndarray]:
    grouped = csc_array((np.ones(len(rows), bool), (rows, of_leaf)), shape=(count, leaves))
    return np.split(grouped.indices, grouped.indptr[1:-1])


def _as_matrix(columns: Sequence[np.ndarray], weights: Sequence[np.ndarray], width: int) -> csr_array:
    ends = np.cumsum([0, *(int(np.count_nonzero(own)) for own in weights)], dtype=np.int32)
    values, features = np.empty(ends[-1], np.float32), np.empty(ends[-1], np.int32)
    for start, end, own, theirs in zip(ends, ends[1:], weights, columns, strict=False):
        values[start:end], features[start:end] = own[kept := own != 0], theirs[kept]
    return csc_array((values, features, ends), shape=(width, len(columns))).tocsr()


def _centroids(features: csr_array, positives: Sequence[np.ndarray]) -> csr_array:
    def centroid(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = features[rows]
        columns, places = np.unique(own.indices, return_inverse=True)
        sums = np.bincount(places, own.data)
        strongest = np.argsort(-sums, kind="stable")[:CENTROID_FEATURES]
        return columns[strongest], (sums[strongest] / np.linalg.norm(sums)).astype(np.float32)

    columns, weights = zip(*in_threads(centroid, positives), strict=True)
    return _as_matrix(columns, weights, features.shape[1])


def _rivals(features: csr_array, centroids: csr_array, count: int, label: str) -> np.ndarray:
    """For each row, the leaves whose centroids are nearest."""
    cosines = SparseLinear(centroids)
    rivals = np.empty((features.shape[0], count), np.int32)

    def fill(start: int) -> None:
        rows = slice(start, start + ROWS_AT_ONCE)
        rivals[rows] = best_columns(torch.from_numpy(cosines(features[rows])), count)

    starts = range(0, features.shape[0], ROWS_AT_ONCE)
    list(tracked(in_threads(fill, starts, chunk=1), f"{label}, rivals", len(starts), "batches"))
    return rivals


@njit(nogil=True, cache=True, fastmath=True)
def _solve(
    values: np.ndarray,
    columns: np.ndarray,
    ends: np.ndarray,
    width: int,
    positives: int,
    fits: np.ndarray,
    cost: float,
    passes: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Dual coordinate descent on the squared hinge loss (Hsieh et al., 2008). The first rows are the positives."""
    rows = len(ends) - 1
    # Numbering only the features that these rows have keeps the weights in the processor's cache.
    numbers, used, count = np.zeros(width, np.int32), np.empty(len(columns), np.int32), 0
    local, lengths = np.empty(len(columns), np.uint32), np.zeros(rows)
    for row in range(rows):
        for entry in range(ends[row], ends[row + 1]):
            if not numbers[columns[entry]]:
                used[count] = columns[entry]
                count += 1
                numbers[columns[entry]] = count
            local[entry] = numbers[columns[entry]] - 1
            lengths[row] += values[entry] ** 2

    weights, duals = np.zeros((count, FITS), np.float32), np.zeros((rows, FITS))
    order, idle, step = np.arange(rows), np.zeros(rows, np.bool_), np.zeros(FITS, np.float32)
    np.random.seed(0)
    for turn in range(passes):
        for place in range(rows):
            row = int(order[place])
            if idle[row] and turn % 3:  # a row that is safely on its side is looked at again only now and then
                continue
            # Six named sums stay in registers. An array of them would not.
            s0 = s1 = s2 = s3 = s4 = s5 = np.float32(0)
            for entry in range(np.uint64(ends[row]), np.uint64(ends[row + 1])):
                value, own = values[entry], local[entry]
                s0, s1, s2 = s0 + value * weights[own, 0], s1 + value * weights[own, 1], s2 + value * weights[own, 2]
                s3, s4, s5 = s3 + value * weights[own, 3], s4 + value * weights[own, 4], s5 + value * weights[own, 5]
            positive, moved = row < positives, False
            damping = 0.5 / cost / (1 + RARE_BOOST / np.sqrt(positives) if positive else 1.0)
            idle[row] = True
            for fit, score in enumerate((s0, s1, s2, s3, s4, s5)):
                gap = (1.0 if positive else NEGATIVE_TARGET) - score - damping * duals[row, fit]
                dual = duals[row, fit] + gap / (lengths[row] + damping)
                dual = 0.0 if fit == fits[row] else max(dual, 0.0) if positive else min(dual, 0.0)
                step[fit], duals[row, fit] = dual - duals[row, fit], dual
                moved |= step[fit] != 0
                idle[row] &= dual == 0
            if moved:
                steps = (step[0], step[1], step[2], step[3], step[4], step[5])
                for entry in range(np.uint64(ends[row]), np.uint64(ends[row + 1])):
                    value, own = values[entry], local[entry]
                    for fit in range(FITS):
                        weights[own, fit] += value * steps[fit]
        for place in range(rows - 1, 0, -1):
            other = np.random.randint(place + 1)
            order[place], order[other] = order[other], order[place]

    kept = 0
    for feature in range(count):
        matters = False
        for fit in range(FITS):
            weights[kept, fit] = weights[feature, fit] if abs(weights[feature, fit]) > SMALLEST_WEIGHT else 0
            matters |= weights[kept, fit] != 0
        used[kept] = used[feature]
        kept += matters
    return used[:kept].copy(), weights[:kept].copy()
