"""Sparse features times sparse weights, as a dense array. SciPy builds a sparse one first, far more slowly."""

import numpy as np
from numba import float32, njit
from scipy.sparse import csr_array

# A common n-gram has weights for many leaves, and is most of the work. Past this share of them, a dense row is quicker.
DENSE_SHARE = 1 / 8
TILE = 256  # leaves. The dense rows of one tile, in 16 bits, stay in the processor's cache for a whole batch
STEPS = np.iinfo(np.int16).max


class SparseLinear:
    def __init__(self, weights: csr_array) -> None:
        self.width = leaves = weights.shape[1]
        common = np.flatnonzero(np.diff(weights.indptr) > max(32, DENSE_SHARE * leaves))
        self.step = np.float32(max(weights.data.max(initial=1e-9), -weights.data.min(initial=0)) / STEPS)
        self.dense = np.empty((-(-leaves // TILE), len(common), TILE), np.int16)
        for start in range(0, len(common), TILE):  # as floats, all of them could take gigabytes
            rows = np.pad(weights[common[start : start + TILE]].toarray(), [(0, 0), (0, -leaves % TILE)])
            self.dense[:, start : start + TILE] = np.rint(rows / self.step).reshape(len(rows), -1, TILE).swapaxes(0, 1)
        # The rest waits for memory more than it computes, so it is in 16 bits too.
        self.weights, self.leaves = np.empty(weights.nnz, np.int16), weights.indices.astype(np.min_scalar_type(leaves))
        np.rint(weights.data / self.step, out=self.weights, casting="unsafe")
        # One lookup for each feature: its span of weights, or its dense row and -1.
        self.places = np.stack([weights.indptr[:-1], weights.indptr[1:]], 1)
        self.places[common, 0], self.places[common, 1] = np.arange(len(common)), -1

    def __call__(self, features: csr_array) -> np.ndarray:
        result = np.zeros((features.shape[0], self.width), np.float32)
        places = self.places.take(features.indices, axis=0)  # all at once, so that the cache misses overlap
        left = _add_sparse(features.data * self.step, places, features.indptr, self.weights, self.leaves, result)
        _add_dense(*left, self.dense, result)
        return result


@njit(nogil=True, cache=True)
def _add_sparse(
    values: np.ndarray,
    places: np.ndarray,
    ends: np.ndarray,
    weights: np.ndarray,
    leaves: np.ndarray,
    result: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the features that have dense rows, with zeros that fill each row's up to a multiple of four."""
    room, count = len(values) + 3 * len(ends), 0
    factors, dense_rows, dense_ends = (
        np.zeros(room, np.float32),
        np.zeros(room, np.uint32),
        np.zeros(len(ends), np.int64),
    )
    for row in range(len(ends) - 1):
        sums = result[row]
        for entry in range(ends[row], ends[row + 1]):
            if places[entry, 1] < 0:
                factors[count], dense_rows[count] = values[entry], places[entry, 0]
                count += 1
            else:
                value = values[entry]
                for weight in range(np.uint64(places[entry, 0]), np.uint64(places[entry, 1])):
                    sums[leaves[weight]] += value * float32(weights[weight])
        count += -count % 4
        dense_ends[row + 1] = count
    return factors, dense_rows, dense_ends


@njit(nogil=True, cache=True, fastmath={"contract"})
def _add_dense(factors: np.ndarray, rows: np.ndarray, ends: np.ndarray, dense: np.ndarray, result: np.ndarray) -> None:
    sums = np.empty(TILE, np.float32)
    for number in range(len(dense)):
        tile = dense[number]
        for row in range(len(ends) - 1):
            sums[:] = 0
            for at in range(ends[row], ends[row + 1], 4):
                a, b, c, d = rows[at], rows[at + 1], rows[at + 2], rows[at + 3]
                p, q, r, s = factors[at], factors[at + 1], factors[at + 2], factors[at + 3]
                for leaf in range(TILE):
                    half = sums[leaf] + p * float32(tile[a, leaf]) + q * float32(tile[b, leaf])
                    sums[leaf] = half + r * float32(tile[c, leaf]) + s * float32(tile[d, leaf])
            own = result[row, number * TILE : (number + 1) * TILE]
            for leaf in range(len(own)):
                own[leaf] += sums[leaf]
