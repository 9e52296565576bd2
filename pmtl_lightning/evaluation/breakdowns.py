"""Where the errors are: by the size of a class, by a column of the table, and by pair of categories."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pmtl_lightning.evaluation.metrics import Outcome, summarise
from pmtl_lightning.taxonomy import Node, Taxonomy, show

SIZE_STEPS = (0, 1, 3, 10, 30, 100, 300, 1000)
MOST_PAIRS = 12
MOST_SEGMENTS = 200
OF_A_SEGMENT = ("rows", "accuracy", "leaf_accuracy", "macro_f1", "hierarchical_f1")


def by_class_size(outcomes: Sequence[Outcome], taxonomy: Taxonomy, sizes: Sequence[int]) -> list[dict[str, Any]]:
    size_of = dict(zip(taxonomy.leaves, sizes, strict=True))
    groups: dict[int, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.label in size_of or outcome.label not in taxonomy.spans:
            groups[bisect_right(SIZE_STEPS, size_of.get(outcome.label, 0)) - 1].append(outcome)

    def name(step: int) -> str:
        low = SIZE_STEPS[step]
        if step + 1 == len(SIZE_STEPS):
            return f"{low:,} or more"
        return f"{low} to {SIZE_STEPS[step + 1] - 1}" if low else "0"

    return [
        {
            "training_rows": name(step),
            "leaves": len({outcome.label for outcome in own}),
            "rows": len(own),
            "accuracy": fmean(outcome.right for outcome in own),
        }
        for step, own in sorted(groups.items())
    ]


def commonest_mistakes(outcomes: Sequence[Outcome]) -> list[tuple[tuple[Node, Node], int]]:
    return Counter(outcome[:2] for outcome in outcomes if outcome.predicted and not outcome.right).most_common(
        MOST_PAIRS
    )


def confused_pairs(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    rows = Counter(outcome.label for outcome in outcomes)
    return [
        {"category": show(label), "predicted": show(predicted), "rows": count, "share": count / rows[label]}
        for (label, predicted), count in commonest_mistakes(outcomes)
    ]


def by_segment(outcomes: Sequence[Outcome], segments: Sequence[str], taxonomy: Taxonomy) -> list[dict[str, Any]]:
    """The largest first. Past `MOST_SEGMENTS`, the rest are one line, whose value is None."""
    named = dict(Counter(segments).most_common(MOST_SEGMENTS))
    groups: dict[str | None, list[Outcome]] = {value: [] for value in named}
    for outcome, value in zip(outcomes, segments, strict=True):
        groups.setdefault(value if value in named else None, []).append(outcome)
    summaries = ((value, summarise(own, taxonomy)) for value, own in groups.items())
    return [{"value": value, **{key: own[key] for key in OF_A_SEGMENT}} for value, own in summaries]
