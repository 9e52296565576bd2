"""How well a table of queries found what was relevant to them. `docs/search.md` defines each figure."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from pmtl_lightning.catalog.products import Product
from pmtl_lightning.errors import InputError
from pmtl_lightning.search.index import Answers, Index
from pmtl_lightning.taxonomy import node_key

CUTS = (1, 5, 10)


def figures(relevant: list[bool], in_gallery: int, k: int) -> tuple[float, float, float]:
    """Recall, top-k accuracy and NDCG of one query. With nothing relevant in the gallery, all are 0."""
    found, gains = np.array(relevant[:k], bool), 1 / np.log2(np.arange(k) + 2)
    if not found.any():
        return 0, 0, 0
    return found.sum() / in_gallery, 1, gains[: len(found)][found].sum() / gains[:in_gallery].sum()


def score(index: Index, answers: Answers) -> dict[str, Any]:
    gallery, k = index.gallery, answers.settings.k
    model = index.encoders.model if any(gallery.sizes) else None
    labels = zip(gallery.column("category"), gallery.column("predicted"), strict=True)
    # For each kind of relevance, what a query has, and what each row has. A predicted category is no label.
    kinds: dict[str, tuple[Callable[[Product], Hashable], list[Any]]] = {
        "item": (lambda query: query.group, gallery.column("group")),
        "leaf": (
            lambda query: node_key(model.taxonomy.respell(query.label) if model else query.label),
            [() if predicted else node_key(tuple(category)) for category, predicted in labels],
        ),
    }
    if answers.has_ids and answers.by != index.holds:
        kinds = {"id": (lambda query: query.id, gallery.column("id")), **kinds}
    sizes = {name: Counter(of_rows) for name, (_, of_rows) in kinds.items() if any(of_rows)}
    cuts = sorted({k, *(cut for cut in CUTS if cut < k)})
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(cuts), 3)))
    counts: Counter[str] = Counter()
    hopeless: Counter[str] = Counter()
    for answer in answers.stream:
        counts.update(["all", *["unanswered"] * bool(answer.note)])
        for name in sizes:
            of_query, of_rows = kinds[name]
            if wanted := of_query(answer.query):
                size = sizes[name][wanted] - (answer.own_row is not None and of_rows[answer.own_row] == wanted)
                sums[name] += [figures([of_rows[row] == wanted for row, _ in answer.hits], size, cut) for cut in cuts]
                counts[name] += 1
                hopeless[name] += not size
    if not sums:
        raise InputError(
            "There is nothing to score by: the queries and the gallery share no id, group or category column."
        )
    lines = [
        {"relevance": name, "queries": counts[name], "with_nothing_relevant": hopeless[name], "k": cut}
        | dict(zip(("recall", "top_k_accuracy", "ndcg"), (own / counts[name]).tolist(), strict=True))
        for name in sums
        for cut, own in zip(cuts, sums[name], strict=True)
    ]
    return {"queries": counts["all"], "unanswered": counts["unanswered"], "scores": lines}
