"""The report: a model's figures, its commonest mistakes and its training, as one page."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pmtl_lightning.evaluation.breakdowns import commonest_mistakes
from pmtl_lightning.evaluation.cases import Case
from pmtl_lightning.evaluation.metrics import Outcome, with_one_spelling
from pmtl_lightning.model.calibration import Calibration
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.pages import write_page
from pmtl_lightning.pages.charts import Axis, Chart
from pmtl_lightning.taxonomy import Node, lineage

EXAMPLES = 4
MOST_CURVES = 6
HELD_OUT_NOTE = ", each scored by a fit that had not seen it. They helped to calibrate the model"


class Example(NamedTuple):
    id: str
    title: str
    photo: bytes


@dataclass
class History:
    """What a run folder knows of a model. `stages` has names, seconds and accuracies; `curves` has epochs by name."""

    stages: list[tuple[str, float, float | None]] = field(default_factory=list)
    curves: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    findings: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Report:
    """`examples` finds rows by the `place` of their cases."""

    title: str
    side: Literal["held-out", "test", "labelled"]
    manifest: Manifest
    calibration: Calibration
    cases: Sequence[Case]
    figures: Mapping[str, Any]
    examples: Callable[[Collection[int]], Mapping[int, Example]]
    history: History

    def write(self, path: Path) -> None:
        outcomes, figures = with_one_spelling([case.outcome for case in self.cases]), self.figures
        write_page(
            path,
            "report.html",
            **vars(self),
            lone=self.manifest.sizes.count(1) / max(1, sum(self.manifest.sizes)) * (self.side == "held-out"),
            measured_on=f"{self.side} rows" + HELD_OUT_NOTE * (self.side == "held-out"),
            shortfall=self._shortfall(),
            coverage=_coverage(figures) if figures["reliability"] else None,
            reliability=_reliability(figures["reliability"]),
            pairs=self._pairs(outcomes),
            tree=_tree(outcomes, self.manifest),
            curves=_curves(self.history),
            dirt=_dirt(figures),
        )

    def _shortfall(self) -> str:
        offers = Counter(case.offer for case in self.cases if case.offer).most_common(1)
        reasons = (
            self.calibration.shortfall(own["asked"], offer) for own in self.figures["promises"] for offer, _ in offers
        )
        return next(filter(None, reasons), "")

    def _pairs(self, outcomes: Sequence[Outcome]) -> list[tuple[Node, Node, int, list[Example]]]:
        mistakes = commonest_mistakes(outcomes)
        places: dict[tuple[Node, Node], list[int]] = {pair: [] for pair, _ in mistakes}
        for case, outcome in zip(self.cases, outcomes, strict=True):
            if (own := places.get(outcome[:2])) is not None and len(own) < EXAMPLES:
                own.append(case.place)
        found = self.examples({place for own in places.values() for place in own})
        return [(*pair, rows, [found[place] for place in places[pair] if place in found]) for pair, rows in mistakes]


def _coverage(figures: Mapping[str, Any]) -> Chart:
    curves = figures["precision_by_coverage"]
    lines = {"leaves only": curves["leaves"], "the deepest safe node": curves["nodes"]}
    marks = [
        (own["answered"], own["precision"], 4.0, f"Asked for {own['asked']:.0%}")
        for own in figures["promises"]
        if own["precision"] is not None
    ]
    precisions = [point[1] for points in (*lines.values(), marks) for point in points]
    x, y = Axis.over("rows answered", [0, 1], shares=True), Axis.over("precision", [*precisions, 1], shares=True)
    return Chart(x, y, {name: points for name, points in lines.items() if points}, marks)


def _reliability(bins: Sequence[Mapping[str, float]]) -> Chart:
    rows = sum(own["rows"] for own in bins)
    marks = [
        (own["confidence"], own["accuracy"], 2 + 12 * (own["rows"] / rows) ** 0.5, f"{own['rows']:,} rows")
        for own in bins
    ]
    x, y = (Axis.over(name, [0, 1], shares=True) for name in ("confidence; a larger dot has more rows", "accuracy"))
    return Chart(x, y, {}, marks, diagonal=True)


def _curves(history: History) -> list[Chart]:
    charts = []
    for key, name in (("loss", "training loss"), ("held_out_accuracy", "held-out accuracy")):
        lines = {
            stage: points
            for stage, epochs in list(history.curves.items())[-MOST_CURVES:]
            if (points := [(own["epoch"], own[key]) for own in epochs if own[key] is not None])
        }
        if lines:
            epochs, values = zip(*(point for points in lines.values() for point in points), strict=True)
            charts.append(Chart(Axis.over("epoch", [0, *epochs]), Axis.over(name, values, shares=key != "loss"), lines))
    return charts


def _tree(outcomes: Sequence[Outcome], manifest: Manifest) -> dict[str, Any]:
    trained, rows, errors = Counter[Node](), Counter[Node](), Counter[Node]()
    taken_for: dict[Node, Counter[Node]] = defaultdict(Counter)
    for leaf, size in zip(manifest.taxonomy.leaves, manifest.sizes, strict=True):
        trained.update(dict.fromkeys([(), *lineage(leaf)], size))
    for (label, predicted), count in Counter(outcome[:2] for outcome in outcomes).items():
        for node in [(), *lineage(label)]:
            rows[node] += count
            # The root is right for every row, so it shows whole paths.
            if predicted[: len(node or label)] != (node or label):
                errors[node] += count
                taken_for[node][predicted[: len(node)]] += count
    children = defaultdict(list)
    for node in sorted(trained.keys() | rows.keys(), key=lambda node: (-errors[node], -rows[node], node)):
        if node:
            children[node[:-1]].append(node)

    def described(node: Node) -> dict[str, Any]:
        return {
            "name": node[-1] if node else "All, down to the leaves",
            "trained": trained[node],
            "rows": rows[node],
            "accuracy": 1 - errors[node] / rows[node] if rows[node] else None,
            "mistaken_for": taken_for[node].most_common(1)[0][0] if errors[node] else (),
            "children": list(map(described, children[node])),
        }

    return described(())


def _dirt(figures: Mapping[str, Any]) -> list[tuple[str, int, str]]:
    unseen = figures["unseen_categories"]
    found = [
        *((f"left out: {why}", count, "") for why, count in figures.get("rows_left_out", {}).items()),
        *((note, count, "") for note, count in figures.get("notes", {}).items()),
        ("could not be scored, and count as wrong", figures["rows_unscored"], ""),
        ("have a category that training never saw, and count as wrong", sum(unseen.values()), next(iter(unseen), "")),
    ]
    return [line for line in found if line[1]]
