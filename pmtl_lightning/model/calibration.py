"""A model's calibration, and the evidence for its precision promise. `docs/confidence.md` gives the method."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache
from math import ceil, log
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.files import read_json, reading_stored, write_json
from pmtl_lightning.model.beliefs import Beliefs, believe, calibrated, narrowed, spans_along, widths
from pmtl_lightning.model.scorer import Top
from pmtl_lightning.networks.masking import inside
from pmtl_lightning.taxonomy import Node, Taxonomy

# From just over a half: a node that is more likely wrong than right is never safe, whatever the other rows allow.
THRESHOLDS = torch.arange(1, 185).mul(0.05).sigmoid()
RISK = 0.05  # that a promise is made which the model cannot keep
CURVE_ROWS, OWN_CURVE_ROWS = 10_000, 200
PRIOR = torch.tensor([0.5, 0.5, 0.05])  # in rows' worth of loss. It holds a curve still where rows are few
UNCHANGED = (0.0, 0.0, 0.0)


def offer(photo: object, title: object, details: object) -> str:
    """Which of these a row has for the model to read. A title alone needs other evidence than one with more."""
    if not (title or details):
        return "image" if photo else ""
    return ("image+text" if photo else "text") + ("" if title and details else "/title" if title else "/details")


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
        return right, torch.arange(right.shape[1]) < self.stops[:, None]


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


def evidence_by_offer(
    top: Top, labels: Labels, offers: Sequence[str], taxonomy: Taxonomy, known: Calibration | None = None
) -> dict[str, Evidence]:
    """For rows of one set of modalities. Those that lack a part of the text speak for those that have it too."""
    whole, found = offers[0].partition("/")[0], dict[str, Evidence]()
    for name in dict.fromkeys([whole, *offers]):
        rows = torch.tensor([name in (whole, own) for own in offers])
        if name != whole and rows.all():
            found[name] = found[whole]
            continue
        curve = known.of(name).curve if known else found[whole].curve if found and rows.sum() < OWN_CURVE_ROWS else None
        found[name] = Evidence.of(
            Top(*(own[rows] for own in top)), Labels(*(own[rows] for own in labels)), taxonomy, curve
        )
    return found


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
        whole = self.offers.get(offered.partition("/")[0]) or Evidence()
        return self.offers.get(offered) or Evidence(whole.curve)

    def believe(
        self, top: Top, offers: Sequence[str], parents: Tensor, taxonomy: Taxonomy, familiar: Tensor | None = None
    ) -> Beliefs:
        places = {offer: place for place, offer in enumerate(set(offers))}
        curves = torch.tensor([self.of(own).curve for own in places]).view(-1, len(UNCHANGED))
        curves = curves[np.fromiter(map(places.get, offers), int)]
        return believe(top, parents, curves, taxonomy, familiar)

    def safe_depths(self, along: Tensor, offers: Sequence[str], known: Sequence[int], precision: float) -> Tensor:
        """How far down its best path each row can be filed. `known` is the depth of its known parent."""
        kinds = list(zip(offers, known, strict=True))
        thresholds = {kind: self.of(kind[0]).threshold(precision, kind[1]) for kind in set(kinds)}
        passed = along >= torch.tensor([thresholds[kind] for kind in kinds])[:, None]
        return passed.cummin(1).values.sum(1).maximum(torch.tensor(known, dtype=torch.long))

    def shortfall(self, precision: float, offered: str, known: int = 0) -> str:
        """Why such rows get no safe category beyond their known parent, if they get none."""
        evidence = self.of(offered)
        if evidence.threshold(precision, known) <= 1:
            return ""
        whole, _, part = offered.partition("/")
        alone = {"text": "no photo", "image": "no text"}.get(whole) if "image+text" in self.offers else None
        bare = {"title": "no description", "details": "no title"}.get(part) if evidence != self.of(whole) else None
        lacks = " and ".join(filter(None, [alone, bare]))
        basis = f"{evidence.rows:,} {self.source} rows{f' with {lacks}' * bool(lacks)}"
        promise = f"a precision of {precision:g}{' below a known parent' * bool(known)}"
        if evidence.rows < (needed := rows_needed(precision)):
            return f"{basis} are too few to promise {promise}, which takes at least {needed:,}"
        return f"{basis} are too few, or hold too many errors, to promise {promise}"
