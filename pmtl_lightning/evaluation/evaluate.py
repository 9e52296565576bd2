"""A model's metrics on a labelled table."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.rows import Rows
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.metrics import Outcome, judge, summarise
from pmtl_lightning.evaluation.seen import load_seen, were_seen
from pmtl_lightning.model.model import Model, Spread
from pmtl_lightning.model.scorer import MALFORMED_NOTE, Batch, Scores


def evaluate(model: Model, rows: Rows, spread: Spread = map) -> dict[str, Any]:
    left_out: Counter[str] = Counter()

    def labelled() -> Iterator[Product]:
        for product in model.read(rows, labels=True):
            if product.label:
                yield product
            else:
                left_out[MALFORMED_NOTE if product.malformed else "no category"] += 1

    def assess(batch: Batch, scores: Scores) -> list[tuple[Outcome, str, bool]]:
        judged = judge(scores, [model.taxonomy.respell(product.label) for product in batch.products], model.taxonomy)
        notes = [model.note(batch, row) for row in range(len(judged))]
        return list(zip(judged, notes, were_seen(batch, seen), strict=True))

    seen, rows_seen, outcomes = load_seen(model.folder), 0, []
    notes: Counter[str] = Counter()
    for outcome, note, was_seen in model.each_batch(labelled(), "Evaluating", assess, spread):
        outcomes.append(outcome)
        notes.update(filter(None, [note]))
        rows_seen += was_seen
    if not outcomes:
        raise InputError("No row has a category, so there is nothing to evaluate. `predict` needs no labels.")
    metrics = summarise(outcomes, model.taxonomy)
    return {
        "rows": len(outcomes),
        "rows_seen_in_training": rows_seen,
        "rows_left_out": dict(left_out),
        "notes": dict(notes),
    } | metrics
