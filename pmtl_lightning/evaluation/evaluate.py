"""A model's figures on a labelled table."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pmtl_lightning.catalog.images import thumbnail
from pmtl_lightning.catalog.inputs import Rows
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.seen import load_seen
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.baseline import against, read_baseline
from pmtl_lightning.evaluation.breakdowns import by_segment
from pmtl_lightning.evaluation.cases import Case, figures_of
from pmtl_lightning.evaluation.metrics import judge
from pmtl_lightning.evaluation.report import Example
from pmtl_lightning.model.batch import MALFORMED_NOTE, Batch
from pmtl_lightning.model.model import STRANGE_NOTE, Model, Spread


def examples_in(products: Iterable[Product], places: Collection[int]) -> dict[int, Example]:
    """`places` count the labelled rows. This reads the table again, since photos are too large to keep."""
    labelled = (product for product in products if product.label)
    return {
        place: Example(product.id, next(filter(None, product.texts()), ""), thumbnail(product.photos))
        for place, product in zip(range(max(places, default=-1) + 1), labelled, strict=False)
        if place in places
    }


@dataclass
class Evaluation:
    products: Iterable[Product]
    cases: list[Case] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    def examples(self, places: Collection[int]) -> dict[int, Example]:
        return examples_in(self.products, places)


def evaluate(
    model: Model, rows: Rows, spread: Spread = map, by: str | None = None, baseline: Rows | None = None
) -> Evaluation:
    found = Evaluation(model.read(rows, labels=True, segment=by))
    theirs = None if baseline is None else read_baseline(baseline, model.columns, model.taxonomy)
    left_out: Counter[str] = Counter()

    def labelled() -> Iterator[Product]:
        for product in found.products:
            if product.label:
                yield product
            else:
                left_out[MALFORMED_NOTE if product.malformed else "no category"] += 1

    def assess(batch: Batch) -> list[tuple[Case, list[str], bool]]:
        scores, products = model.score(batch), batch.products
        judged = judge(scores, [model.taxonomy.respell(product.label) for product in products], model.taxonomy)
        beliefs, strange = model.believe(batch, scores, [()] * len(products))
        parts = zip(products, judged, beliefs.along.tolist(), model.offers(batch), strict=True)
        cases = [
            Case(0, product.id, outcome, along, offer, product.segment) for product, outcome, along, offer in parts
        ]
        notes = [[model.note(batch, row), STRANGE_NOTE * strange[row]] for row in range(len(products))]
        return list(zip(cases, notes, batch.were_seen(seen), strict=True))

    seen, rows_seen, cases = load_seen(model.folder), 0, found.cases
    notes: Counter[str] = Counter()
    for case, own_notes, was_seen in model.each_batch(labelled(), "Evaluating", assess, spread):
        cases.append(case._replace(place=len(cases)))
        notes.update(filter(None, own_notes))
        rows_seen += was_seen
    if not cases:
        raise InputError("No row has a category, so there is nothing to evaluate. `predict` needs no labels.")
    counts = {"rows_seen_in_training": rows_seen, "rows_left_out": dict(left_out), "notes": dict(notes)}
    found.figures = {"rows": len(cases), **counts, **figures_of(cases, model.manifest, model.calibration)}
    if by is not None:
        segments = by_segment([case.outcome for case in cases], [case.segment for case in cases], model.taxonomy)
        found.figures["by"] = {"column": by, "segments": segments}
    if theirs is not None:
        found.figures["baseline"] = against(theirs, cases, model.taxonomy.depth)
    return found
