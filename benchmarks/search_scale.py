"""Search among clustered synthetic vectors in a real taxonomy, beside exact FAISS with no filter.

Usage: python benchmarks/search_scale.py TAXONOMY_FILE OUT [ROWS]
"""

import resource
import sys
import time
from functools import partial
from pathlib import Path

import faiss
import numpy as np

from pmtl_lightning.catalog.taxonomy_files import read_taxonomy
from pmtl_lightning.search.vectors import VECTORS_FILE, Vectors

WIDTH, QUERIES, SINGLES, K = 512, 1000, 50, 10
# A vector is the sum of a random direction for each node on its leaf's path, and of its own noise, at these lengths.
NODE, NOISE = 0.5, 1.0


def drawn(centres: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    vectors = centres + chance.standard_normal(centres.shape, np.float32) * np.float32(NOISE / WIDTH**0.5)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def timed(search, queries: np.ndarray, spans: list) -> tuple[np.ndarray, float, float]:
    """The hits; the seconds for each query when all are asked together, grouped by filter; and when asked alone."""
    hits, groups = np.full((len(queries), K), -1), {}
    for query, span in enumerate(spans):
        groups.setdefault(span, []).append(query)
    search(queries[:1], K, spans[0])
    started = time.perf_counter()
    for span, members in groups.items():
        rows = search(queries[members], K, span)[1]
        hits[members, : rows.shape[1]] = rows
    together, started = (time.perf_counter() - started) / len(queries), time.perf_counter()
    for query in range(SINGLES):
        search(queries[query : query + 1], K, spans[query])
    return hits, together, (time.perf_counter() - started) / SINGLES


def main(taxonomy_file: Path, out: Path, rows: int) -> None:
    taxonomy, chance = read_taxonomy(taxonomy_file), np.random.default_rng(0)
    centres = np.zeros((len(taxonomy.leaves), WIDTH), np.float32)
    for node in taxonomy.nodes:
        centres[slice(*taxonomy.spans[node])] += chance.standard_normal(WIDTH) * NODE / WIDTH**0.5
    shares = chance.lognormal(0, 1.5, len(centres))  # a long tail
    leaves = np.sort(chance.choice(len(centres), rows, p=shares / shares.sum()))
    out.mkdir(parents=True)
    with (out / VECTORS_FILE).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, WIDTH)})
        for block in np.array_split(leaves, 100):
            file.write(drawn(centres[block], chance).data)
    started = time.perf_counter()
    vectors = Vectors.finish(out)
    print(f"{rows:,} vectors, built in {time.perf_counter() - started:.0f} s")
    vectors.gpu, asked = None, chance.choice(leaves, QUERIES)
    queries = drawn(centres[asked], chance)

    def exact(some: np.ndarray, k: int, span: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        scores, found = faiss.knn(
            some, vectors.all[slice(*span)], min(k, span[1] - span[0]), faiss.METRIC_INNER_PRODUCT
        )
        return scores, found + span[0]

    def span_of(depth: int, leaf: int) -> tuple[int, int]:
        return tuple(np.searchsorted(leaves, taxonomy.spans[taxonomy.leaves[leaf][:depth]]).tolist())

    for name, depth in (("no filter", 0), ("department", 1), ("leaf", taxonomy.depth)):
        spans = list(map(partial(span_of, depth), asked))
        truth, *times = timed(exact, queries, spans)
        if not depth:
            peer = times
            print(f"exact FAISS: {1e3 * peer[0]:.2f} ms a query in a batch, {1e3 * peer[1]:.1f} ms alone")
        hits, *ours = timed(vectors.nearest, queries, spans)
        recall = np.mean([np.isin(true[true >= 0], own).mean() for true, own in zip(truth, hits, strict=True)])
        rates = [f"{1e3 * own:.3f} ms ({theirs / own:.0f}x)" for own, theirs in zip(ours, peer, strict=True)]
        print(f"{name}: recall@{K} {recall:.3f}, {rates[0]} in a batch, {rates[1]} alone")
    print(f"peak memory, building included: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 1_000_000)
