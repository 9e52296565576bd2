"""Whether confidences mean what they say, and what a precision promise delivers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pmtl_lightning.evaluation.metrics import Outcome
from pmtl_lightning.model.beliefs import paths_of, widths
from pmtl_lightning.model.calibration import Calibration, Labels, tally
from pmtl_lightning.taxonomy import Taxonomy

BINS = 15
PRECISIONS = (0.9, 0.95, 0.97, 0.99)
CURVE_POINTS = 50


def confidence_metrics(
    outcomes: Sequence[Outcome],
    along: Sequence[Sequence[float]],
    offers: Sequence[str],
    calibration: Calibration,
    taxonomy: Taxonomy,
) -> dict[str, Any]:
    best = torch.tensor([taxonomy.leaf_index.get(outcome.predicted, -1) for outcome in outcomes], dtype=torch.long)
    scored, labels = best >= 0, Labels.of([outcome.label for outcome in outcomes], taxonomy)
    chances = torch.tensor(along).view(-1, taxonomy.depth) * scored[:, None]
    right, judged = labels.verdicts(best)
    to_a_leaf = scored & (labels.stops == taxonomy.depth)
    reliability = _reliability(chances[to_a_leaf, -1], right[to_a_leaf, -1])
    gaps = sum(own["rows"] * abs(own["confidence"] - own["accuracy"]) for own in reliability)
    sizes = widths(paths_of(taxonomy)[best, 1:])

    def promise(precision: float) -> dict[str, Any]:
        depths = calibration.safe_depths(chances, offers, [0] * len(offers), precision)
        node = torch.arange(1, taxonomy.depth + 1) == depths[:, None]
        counted = node & judged & (sizes < len(taxonomy.leaves))
        return {
            "asked": precision,
            "precision": float(right[counted].double().mean()) if counted.any() else None,
            "answered": int(node.sum()) / max(1, len(outcomes)),
            "with_a_leaf": int(node[:, -1].sum()) / max(1, len(outcomes)),
        }

    answered, hits = tally(chances, right, judged & (sizes < len(taxonomy.leaves)))
    nodes = {rows / len(outcomes): own / rows for rows, own in zip(answered[::4], hits[::4], strict=True) if rows}
    return {
        "calibration_error": gaps / int(to_a_leaf.sum()) if reliability else None,
        "reliability": reliability,
        "promises": [promise(precision) for precision in PRECISIONS],
        "precision_by_coverage": {
            "leaves": _surest_first(chances[to_a_leaf, -1], right[to_a_leaf, -1], int((to_a_leaf | ~scored).sum())),
            "nodes": [list(point) for point in sorted(nodes.items())],
        },
    }


def _reliability(confidence: Tensor, right: Tensor) -> list[dict[str, float]]:
    bins = (confidence * BINS).long().clamp(max=BINS - 1)
    return [
        {
            "rows": int(own.sum()),
            "confidence": float(confidence[own].double().mean()),
            "accuracy": float(right[own].double().mean()),
        }
        for own in (bins == number for number in bins.unique())
    ]


def _surest_first(confidence: Tensor, right: Tensor, rows: int) -> list[list[float]]:
    hits = right[confidence.argsort(descending=True, stable=True)].cumsum(0)
    counts = sorted({len(hits) * step // CURVE_POINTS for step in range(1, CURVE_POINTS + 1)} - {0})
    return [[count / rows, int(hits[count - 1]) / count] for count in counts]
