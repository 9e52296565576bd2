"""The papers' ways to rank a gallery, on vectors alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pmtl_lightning.search.vectors import Found, Span, Vectors

Hits = list[tuple[int, float]]  # rows and their scores, best first

# A path's log-probability counts this much beside the cosine. A path under the floor counts as if it were at it.
PATH_WEIGHT = 0.1
PATH_FLOOR = 0.01
TINY = 1e-3  # about what float32 cosines can tell of a distance near zero


def as_hits(found: Found) -> list[Hits]:
    return [list(zip(*pair, strict=True)) for pair in zip(found.rows.tolist(), found.scores.tolist(), strict=True)]


def within(vectors: Vectors, queries: np.ndarray, k: int, offsets: Sequence[Mapping[Span, float]]) -> list[Hits]:
    """Each query's best rows in its own spans. A row scores its cosine plus its spans' highest offset."""
    asking: dict[Span, list[int]] = defaultdict(list)
    for query, own in enumerate(offsets):
        for span in own:
            asking[span].append(query)
    best: list[dict[int, float]] = [{} for _ in offsets]
    for span, members in asking.items():
        for query, hits in zip(members, as_hits(vectors.nearest(queries[members], k, span)), strict=True):
            for row, cosine in hits:
                best[query][row] = max(cosine + offsets[query][span], best[query].get(row, -np.inf))
    return [sorted(own.items(), key=lambda hit: (-hit[1], hit[0]))[:k] for own in best]


def likeliest_paths(chances: Mapping[Span, float], everything: Span, weight: float = PATH_WEIGHT) -> dict[Span, float]:
    """Offsets for `within`. Every row stays in reach, so a wrong guess or a small leaf still gives k hits."""
    likely = {span: chance for span, chance in chances.items() if chance > PATH_FLOOR}
    if not likely:
        return {everything: 0.0}
    return {span: weight * float(np.log(chance)) for span, chance in ({everything: PATH_FLOOR} | likely).items()}


def bridged(cosines: np.ndarray, photos: np.ndarray, *, weighted: bool) -> np.ndarray:
    """CBB-FE's query: the mean of the nearest titles' photos, plain or weighted by the titles' inverse distances."""
    distances = np.sqrt(np.maximum(2 - 2 * cosines, 0))
    mean = np.average(photos, 0, 1 / np.maximum(distances, TINY) if weighted else None)
    return np.asarray(mean / max(float(np.linalg.norm(mean)), TINY), np.float32)
