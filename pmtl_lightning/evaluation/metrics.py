"""Metrics of predicted paths. `docs/evaluation.md` defines each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_stat_scores

from pmtl_lightning.model.scorer import Scores
from pmtl_lightning.taxonomy import Node, Taxonomy, node_key, show

CLASS_BLOCK = 512


class Outcome(NamedTuple):
    """`predicted` is empty for an unscored row. `given_parent` holds a hit or a miss for each labelled level."""

    label: Node
    predicted: Node
    given_parent: tuple[bool, ...] = ()

    def right_at(self, depth: int) -> bool:
        return self.predicted[:depth] == self.label[:depth]

    @property
    def right(self) -> bool:
        """As far down as the label goes."""
        return self.right_at(len(self.label))


def judge(scores: Scores, labels: Sequence[Node], taxonomy: Taxonomy) -> list[Outcome]:
    """Labels are spelt as the taxonomy spells them. They are cut at its depth here."""
    labels = [label[: taxonomy.depth] for label in labels]
    outcomes = []
    for label, own, scored in zip(labels, scores.log_probs.numpy(), scores.scored.tolist(), strict=True):
        bests = []  # below the root, and below each of the label's ancestors
        for parent in (label[:depth] for depth in range(len(label) * scored)):
            start, end = taxonomy.spans.get(parent) or taxonomy.spans[()]
            bests.append(taxonomy.leaves[start + own[start:end].argmax()])
        right = (scored and bests[depth][: depth + 1] == label[: depth + 1] for depth in range(len(label)))
        outcomes.append(Outcome(label, bests[0] if scored else (), tuple(right)))
    return outcomes


class _Counts(NamedTuple):
    """For each class that is true or predicted somewhere: its hits, how often it was predicted, and its rows."""

    classes: list[Node]
    hits: Tensor
    predicted: Tensor
    rows: Tensor

    def accuracy(self) -> float | None:
        return float(self.hits.sum() / self.rows.sum()) if self.classes else None

    def f1(self) -> Tensor:
        return 2 * self.hits / (self.predicted + self.rows)


def _count(pairs: Sequence[tuple[Node, Node]]) -> _Counts:
    """Count (true, predicted) pairs. An empty prediction is wrong, and is no class."""
    classes = sorted({node for pair in pairs for node in pair if node})
    index = {node: position for position, node in enumerate(classes)}
    codes = torch.tensor([[index.get(node, -1) for node in pair] for pair in pairs]).view(-1, 2)
    blocks = [torch.zeros(0, 5, dtype=torch.long)]
    # torchmetrics builds a classes-by-classes matrix, so it gets the classes a block at a time, with the rest as one.
    for start in range(0, len(classes), CLASS_BLOCK):
        local = (codes - start).masked_fill((codes < start) | (codes >= start + CLASS_BLOCK), CLASS_BLOCK)
        blocks.append(multiclass_stat_scores(local[:, 1], local[:, 0], CLASS_BLOCK + 1, average=None)[:CLASS_BLOCK])
    hits, false_alarms, _, _, rows = torch.cat(blocks)[: len(classes)].double().unbind(1)
    return _Counts(classes, hits, hits + false_alarms, rows)


def summarise(outcomes: Sequence[Outcome], taxonomy: Taxonomy) -> dict[str, Any]:
    outcomes = with_one_spelling(outcomes)
    accuracy, given_parent, rows_by_level, per_class = [], [], [], []
    for depth in range(1, taxonomy.depth + 1):
        deep = [outcome for outcome in outcomes if len(outcome.label) >= depth]
        counts = _count([(outcome.label[:depth], outcome.predicted[:depth]) for outcome in deep])
        rows_by_level.append(len(deep))
        accuracy.append(counts.accuracy())
        given_parent.append(sum(outcome.given_parent[depth - 1] for outcome in deep) / len(deep) if deep else None)
        for node, hits, rows, f1 in zip(
            counts.classes, counts.hits.tolist(), counts.rows.tolist(), counts.f1().tolist(), strict=True
        ):
            if rows:
                per_class.append(
                    {"level": depth, "category": show(node), "rows": int(rows), "accuracy": hits / rows, "f1": f1}
                )

    inner = taxonomy.spans.keys() - taxonomy.leaf_index.keys()
    leaves = _count([(outcome.label, outcome.predicted) for outcome in outcomes if outcome.label not in inner])
    # A label that stops at an inner node says nothing of the levels below, so the prediction is not judged there.
    paths = [(label, predicted[: len(label)] if label in inner else predicted) for label, predicted, _ in outcomes]
    shared = sum(label[:depth] == path[:depth] for label, path in paths for depth in range(1, len(label) + 1))
    unseen = Counter(show(outcome.label) for outcome in outcomes if outcome.label not in taxonomy.spans)
    labelled = {outcome.label for outcome in outcomes}
    return {
        "rows": len(outcomes),
        "rows_by_level": rows_by_level,
        "accuracy": accuracy,
        "accuracy_given_parent": given_parent,
        "leaf_accuracy": leaves.accuracy(),
        "macro_f1": float(leaves.f1().mean()) if leaves.classes else None,
        "hierarchical_f1": 2 * shared / sum(len(label) + len(path) for label, path in paths) if paths else None,
        "rows_unscored": sum(not outcome.predicted for outcome in outcomes),
        "unseen_categories": dict(unseen.most_common()),
        "leaves_not_evaluated": [show(leaf) for leaf in taxonomy.leaves if leaf not in labelled],
        "per_class": per_class,
    }


def with_one_spelling(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Labels that the model never saw may still be spelt in several ways."""
    first: dict[Node, Node] = {}
    return [outcome._replace(label=first.setdefault(node_key(outcome.label), outcome.label)) for outcome in outcomes]
