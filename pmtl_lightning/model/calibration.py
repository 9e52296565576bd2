"""A model's calibration, and the evidence for its precision promise. `docs/confidence.md` gives the method."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from math import ceil, log
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.config import Modality
from pmtl_lightning.files import read_json, write_json
from pmtl_lightning.model.beliefs import Beliefs, believe, calibrated, inside, narrowed, spans_along, widths
from pmtl_lightning.model.scorer import Top
from pmtl_lightning.model.weights import reading_stored
from pmtl_lightning.taxonomy import Node, Taxonomy

# From just over a half: a node that is more likely wrong than right is never safe, whatever the other rows allow.
THRESHOLDS = torch.arange(1, 185).mul(0.05).sigmoid()
RISK = 0.05  # that a promise is made which the model cannot keep
CURVE_ROWS = 10_000
PRIOR = torch.tensor([0.5, 0.5, 0.05])  # in rows' worth of loss. It holds a curve still where rows are few
UNCHANGED = (0.0, 0.0, 0.0)


def offer(modalities: Collection[Modality]) -> str:
    """What a row has for the model to read. A title alone needs other evidence than a title with its photo."""
    return "+".join(sorted(modalities))


class Labels(NamedTuple):
    """Each label's `spans_along`, and the level at which it stops, if that is an inner node."""

    spans: Tensor
    stops: Tensor

    @classmethod
    def of(cls, labels: Sequence[Node], taxonomy: Taxonomy) -> Self:
        numbers: dict[Node, int] = {}
        rows = torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels], dtype=torch.long)
        cut = [label[: taxonomy.depth] for label in numbers]
        inner = taxonomy.spans.keys() - taxonomy.leaf_index.keys()
        spans = torch.tensor([spans_along(label, taxonomy) for label in cut], dtype=torch.long)
        stops = torch.tensor([len(label) if label in inner else taxonomy.depth for label in cut], dtype=torch.long)
        return cls(spans.view(-1, taxonomy.depth + 1, 2)[rows], stops[rows])

    def verdicts(self, best: Tensor) -> tuple[Tensor, Tensor]:
        """At each level, whether the path to the leaf `best` is right, and whether the label can tell."""
        right = inside(best[:, None], self.spans[:, 1:])
        return right, ~right | (torch.arange(right.shape[1]) < self.stops[:, None])


def tally(along: Tensor, right: Tensor, counted: Tensor) -> tuple[list[int], list[int]]:
    """At each of the `THRESHOLDS`, how many rows are answered by their deepest node above it, and how many rightly."""
    ends = torch.searchsorted(THRESHOLDS, along.contiguous(), right=True).cummin(1).values
    starts = torch.cat([ends[:, 1:], torch.zeros_like(ends[:, :1])], 1)

    def count(nodes: Tensor) -> list[int]:
        size = len(THRESHOLDS) + 1
        return (starts[nodes].bincount(minlength=size) - ends[nodes].bincount(minlength=size)).cumsum(0)[:-1].tolist()

    return count(counted), count(counted & right)


@lru_cache(maxsize=256)
def _lowest_safe(answered: tuple[int, ...], right: tuple[int, ...], precision: float) -> float:
    from scipy.special import betaincinv

    hits, rows = np.array(right), np.array(answered)
    safe = (hits > 0) & (betaincinv(hits.clip(min=1), rows - hits + 1, RISK) >= precision)  # Clopper and Pearson
    return float(THRESHOLDS[safe.argmax()]) if safe.any() else float("inf")


def rows_needed(precision: float) -> int:
    """To show a precision, if all of them are right."""
    return ceil(log(RISK) / log(precision))


@dataclass(frozen=True)
class Evidence:
    """For the rows of one `offer`. `tallies` has a `tally` for each depth of known parent, from none down."""

    curve: Sequence[float] = UNCHANGED
    rows: int = 0
    tallies: Sequence[Sequence[Sequence[int]]] = ()

    @classmethod
    def of(cls, top: Top, labels: Labels, taxonomy: Taxonomy, curve: Sequence[float] | None = None) -> Self:
        curve, tallies = curve or _fit_curve(top, labels, taxonomy), []
        for known in range(taxonomy.depth):
            parents = labels.spans[:, known]
            below = narrowed(top, parents, len(taxonomy.leaves)) if known else top
            rows = below.scored & (labels.stops > known)
            own, parents = Top(*(part[rows] for part in below)), parents[rows]
            beliefs = believe(own, parents, torch.tensor([curve]), taxonomy)
            right, judged = Labels(*(part[rows] for part in labels)).verdicts(own.leaves[:, 0])
            # A node that holds all the parent's leaves is right for free, and would pay for wrong answers.
            tallies.append(tally(beliefs.along, right, judged & (widths(beliefs.spans) < widths(parents)[:, None])))
        return cls(curve, int(top.scored.sum()), tallies)

    def threshold(self, precision: float, known: int = 0) -> float:
        """Infinite where the rows do not show that precision."""
        if known >= len(self.tallies):
            return float("inf")
        answered, right = self.tallies[known]
        return _lowest_safe(tuple(answered), tuple(right), precision)


def _fit_curve(top: Top, labels: Labels, taxonomy: Taxonomy) -> list[float]:
    """The curve under which the best leaf's probability best predicts whether it is right."""
    from scipy.optimize import minimize

    rows = (top.scored & (labels.stops == taxonomy.depth)).nonzero()[:, 0]
    rows = rows[:: 1 + len(rows) // CURVE_ROWS]
    leaves, log_probs, root = top.leaves[rows], top.log_probs[rows].double(), labels.spans[rows, 0]
    right = inside(leaves[:, 0], labels.spans[rows, -1])
    # Platt's targets: forty right answers in a row do not prove that the next is certain.
    targets = right.double() * (right.sum() + 1) / (right.sum() + 2)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        curve = torch.tensor(values, requires_grad=True)
        with torch.enable_grad():
            best = calibrated(leaves, log_probs, root, curve[None])[0][:, 0].clamp(1e-12, 1 - 1e-12)
            total = (PRIOR * curve.square()).sum() - (targets * best.log() + (1 - targets) * (-best).log1p()).sum()
            return total.item(), torch.autograd.grad(total, curve)[0].numpy()

    return [round(value, 4) for value in minimize(loss, np.zeros(3), jac=True, bounds=[(-4, 4), (-4, 4), (-6, 6)]).x]


@dataclass(frozen=True)
class Calibration:
    """`source` says which rows the evidence is from."""

    offers: Mapping[str, Evidence]
    source: str = "unseen"

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        with reading_stored(path):
            stored = read_json(path)
            return cls({name: Evidence(**own) for name, own in stored["offers"].items()}, stored["source"])

    def of(self, offered: str) -> Evidence:
        return self.offers.get(offered) or Evidence()

    def believe(
        self, top: Top, offers: Sequence[str], parents: Tensor, taxonomy: Taxonomy, familiar: Tensor | None = None
    ) -> Beliefs:
        curves = torch.tensor([self.of(own).curve for own in offers]).view(-1, len(UNCHANGED))
        return believe(top, parents, curves, taxonomy, familiar)

    def safe_depths(self, along: Tensor, offers: Sequence[str], known: Sequence[int], precision: float) -> Tensor:
        """How far down its best path each row can be filed. `known` is the depth of its known parent."""
        kinds = list(zip(offers, known, strict=True))
        thresholds = {kind: self.of(kind[0]).threshold(precision, kind[1]) for kind in set(kinds)}
        passed = along >= torch.tensor([thresholds[kind] for kind in kinds])[:, None]
        return passed.cummin(1).values.sum(1).maximum(torch.tensor(known, dtype=torch.long))

    def shortfall(self, precision: float, offered: str, known: int = 0) -> str:
        """Why such rows get no safe category, if they get none."""
        evidence = self.of(offered)
        if evidence.threshold(precision, known) <= 1:
            return ""
        who = {"text": " with a title alone", "image": " with a photo alone"}.get(offered, "") * (len(self.offers) > 1)
        basis = f"{evidence.rows:,} {self.source} rows{who}{' below a known parent' * bool(known)}"
        if evidence.rows < (needed := rows_needed(precision)):
            return f"{basis} are too few to promise a precision of {precision:g}, which takes at least {needed:,}"
        return f"{basis} are too few, or hold too many errors, to promise a precision of {precision:g}"
