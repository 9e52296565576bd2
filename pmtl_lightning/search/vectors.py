"""The nearest unit vectors within a slice of rows: exact for small slices, and by FAISS's inverted lists for large.

Rows are sorted by category, so a subtree is a slice. FAISS's GPU indexes ignore filters, and a slice needs none.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from pmtl_lightning.progress import say, tracked

Span = tuple[int, int]

VECTORS_FILE, LISTS_FILE, LAYOUT_FILE = "vectors.npy", "lists.faiss", "lists.npz"
EXACT_UP_TO = 50_000
ROWS_AT_ONCE = 32_768
SAMPLES_PER_LIST = 32
# Each of the two limits of a scan reaches this share of the ten nearest neighbours of a sample of the rows.
RECALL, SAMPLE_QUERIES, SHORTEST_SCAN = 0.985, 400, 500
GPU_MOST_HITS, GPU_FEWEST_QUERIES = 2048, 16  # FAISS's limit; fewer queries would not repay copying the slice
GPU_BYTES = 1 << 29
SAME = 0.9999  # a cosine


class Found(NamedTuple):
    """For each query, cosines from the highest down, and their rows. Nothing is padded."""

    scores: np.ndarray
    rows: np.ndarray


@cache
def _gpu() -> Any:
    import faiss

    return faiss.StandardGpuResources() if faiss.get_num_gpus() else None


def exact(queries: np.ndarray, vectors: np.ndarray, k: int, gpu: int | None = 0) -> Found:
    """`gpu` is the number of the GPU to use if there is one, or None for the CPU."""
    import faiss

    if gpu is not None and len(queries) >= GPU_FEWEST_QUERIES and k <= GPU_MOST_HITS and _gpu():
        options: dict[str, Any] = {"metric": faiss.METRIC_INNER_PRODUCT, "device": gpu, "vectorsMemoryLimit": GPU_BYTES}
        return Found(*faiss.knn_gpu(_gpu(), queries, np.asarray(vectors), k, **options))
    return Found(*faiss.knn(queries, vectors, k, metric=faiss.METRIC_INNER_PRODUCT))


class Vectors:
    """`all` is memory-mapped. `gpu` is as in `exact`."""

    def __init__(self, folder: Path) -> None:
        self.all = np.load(folder / VECTORS_FILE, mmap_mode="r")
        self.gpu: int | None = 0
        self.lists: _Lists | None = _Lists(folder) if (folder / LISTS_FILE).exists() else None

    @classmethod
    def finish(cls, folder: Path, before: Vectors | None = None) -> Self:
        """Make searchable the `VECTORS_FILE` in a folder. `before` is an earlier version of the same gallery."""
        vectors = np.load(folder / VECTORS_FILE, mmap_mode="r")
        if len(vectors) > EXACT_UP_TO:
            centroids = before.lists.centroids if before and before.lists else None
            # Against the size that they were fit at, since a gallery may grow a little at a time.
            suit = centroids is not None and 0.5 < (_list_count(len(vectors)) / len(centroids)) ** 2 < 2
            _write_lists(folder, vectors, centroids if suit else None)
        return cls(folder)

    def nearest(self, queries: np.ndarray, k: int, span: Span | None = None, effort: int = 1) -> Found:
        """`effort` lengthens the scan, for queries that are unlike the rows."""
        start, end = span or (0, len(self.all))
        k, queries = min(k, end - start), np.ascontiguousarray(queries, np.float32)
        if not k or not len(queries):
            return Found(np.zeros((len(queries), k), np.float32), np.zeros((len(queries), k), np.int64))
        effort *= 1 if end - start == len(self.all) else 2  # a query from outside a subtree is unlike its rows
        scan = max(self.lists.scan * effort, 8 * k) if self.lists else 0
        if not self.lists or end - start <= 2 * scan:
            scores, rows = exact(queries, self.all[start:end], k, self.gpu)
            return Found(scores, rows + start)
        import faiss

        # The lists hold a byte for each dimension. Their best few are scored again on the vectors themselves.
        rows = self.lists.candidates(queries, 2 * k + 4, (start, end), scan)
        scores, pointer = np.empty(rows.shape, np.float32), faiss.swig_ptr
        faiss.fvec_inner_products_by_idx(  # type: ignore[attr-defined]
            pointer(scores), pointer(queries), pointer(self.all), pointer(rows), queries.shape[1], *rows.shape
        )
        best = np.argsort(-scores, 1, kind="stable")[:, :k]
        return Found(np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1))


class _Lists:
    def __init__(self, folder: Path) -> None:
        import faiss

        self.index: Any = faiss.read_index(str(folder / LISTS_FILE))
        with np.load(folder / LAYOUT_FILE) as layout:
            self.centroids, self.list_of_row, self.scan = (
                layout["centroids"],
                layout["list_of_row"],
                int(layout["scan"]),
            )
            self.margin, self.usual = float(layout["margin"]), float(layout["usual"])
        self.latest: tuple[Span, np.ndarray, np.ndarray, np.ndarray] | None = None

    def _within(self, span: Span) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lists that hold rows of the span, their centroids, and how many each holds."""
        if not (latest := self.latest) or latest[0] != span:
            sizes = np.bincount(self.list_of_row[slice(*span)])
            held = np.flatnonzero(sizes)
            latest = self.latest = (span, held, self.centroids[held], sizes[held])
        return latest[1:]

    def candidates(self, queries: np.ndarray, count: int, span: Span, scan: int) -> np.ndarray:
        """From the nearest lists that hold rows of the span, until `scan` of those rows are seen.

        It stops sooner at a list that is `margin` further off than the nearest, as it soon is around a small leaf.
        That does not hold for a query which is further from every list than is `usual` for a row.
        """
        import faiss

        held, centroids, sizes = self._within(span)
        probes = min(len(held), math.ceil(2 * scan / sizes.mean()))
        while True:
            cosines, order = exact(queries, centroids, probes, gpu=None)
            seen = sizes[order].cumsum(1)
            if seen[:, -1].min() >= scan:
                break
            probes = min(len(held), 2 * probes)
        before, near = seen - sizes[order], (cosines >= cosines[:, :1] - self.margin) | (cosines[:, :1] < self.usual)
        lists = np.where(
            (before < min(scan, max(SHORTEST_SCAN, 4 * count))) | (near & (before < scan)), held[order], -1
        )
        selector = faiss.IDSelectorRange(*span, True)  # rows rise within each list, so FAISS can bisect
        options = faiss.SearchParametersIVF()
        options.sel, options.nprobe = selector, probes
        scores, rows = np.empty((len(queries), count), np.float32), np.empty((len(queries), count), np.int64)
        arrays = map(faiss.swig_ptr, (lists, cosines, scores, rows))
        self.index.search_preassigned_c(len(queries), faiss.swig_ptr(queries), count, *arrays, False, options)
        return rows


def _list_count(rows: int) -> int:
    return round(4 * math.sqrt(rows))


def _write_lists(folder: Path, vectors: np.ndarray, centroids: np.ndarray | None) -> None:
    import faiss
    from faiss.contrib.ivf_tools import add_preassigned

    rows, width = vectors.shape
    count = _list_count(rows)
    sample = vectors[np.sort(np.random.default_rng(0).permutation(rows)[: SAMPLES_PER_LIST * count])]
    if centroids is None:
        say(f"Clustering {rows:,} vectors into {count:,} lists")
        clusters = faiss.Kmeans(width, count, niter=8, spherical=True, min_points_per_centroid=1, gpu=bool(_gpu()))
        clusters.train(sample)
        centroids = np.asarray(clusters.centroids)
    coarse = faiss.IndexFlatIP(width)
    coarse.add(centroids)
    bytes_each, metric = faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT
    index = faiss.IndexIVFScalarQuantizer(coarse, width, len(centroids), bytes_each, metric, False)
    index.train(sample)
    del sample
    list_of_row = np.empty(rows, np.int32)
    for start in tracked(starts := range(0, rows, ROWS_AT_ONCE), "Filling the lists", len(starts), "blocks"):
        block = np.asarray(vectors[start : start + ROWS_AT_ONCE])
        list_of_row[start : start + len(block)] = nearest = exact(block, centroids, 1).rows[:, 0]
        add_preassigned(index, block, nearest)
    faiss.write_index(index, str(folder / LISTS_FILE))
    scan, margin, usual = _limits(vectors, centroids, list_of_row)
    np.savez(folder / LAYOUT_FILE, centroids=centroids, list_of_row=list_of_row, scan=scan, margin=margin, usual=usual)


def _limits(vectors: np.ndarray, centroids: np.ndarray, list_of_row: np.ndarray) -> tuple[int, float, float]:
    queries = vectors[np.random.default_rng(1).choice(len(vectors), SAMPLE_QUERIES)]
    cosines, neighbours = exact(queries, vectors, 200)
    # Copies, such as a product's sizes, share a list. The row's own say nothing, and a neighbour's count once.
    distinct = (cosines < SAME) & (np.diff(cosines, prepend=1) < -1e-6)
    telling = distinct & (distinct.cumsum(1) <= 10)
    if not telling.any():
        return len(vectors) // 10, 2.0, 0.0
    nearness = queries @ centroids.T
    gaps = nearness.max(1, keepdims=True) - np.take_along_axis(nearness, list_of_row[neighbours], 1)
    order = np.argsort(-nearness, 1)
    sizes = np.bincount(list_of_row, minlength=len(centroids))[order]
    seen_before = np.take_along_axis(sizes.cumsum(1) - sizes, order.argsort(1), 1)
    needed = np.take_along_axis(seen_before, list_of_row[neighbours], 1)[telling]
    scan, margin = (float(np.quantile(own, RECALL)) for own in (needed, gaps[telling]))
    return max(SHORTEST_SCAN, int(scan) + 1), margin, float(np.quantile(nearness.max(1), 1 - RECALL))
