"""A precision promise that rests on a table of trusted labels, in place of the training table's."""

import copy
from collections import defaultdict
from typing import NamedTuple

import torch

from pmtl_lightning.catalog.inputs import Rows
from pmtl_lightning.catalog.seen import load_seen
from pmtl_lightning.errors import InputError
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.calibration import Calibration, Evidence, Labels, evidence_by_offer
from pmtl_lightning.model.model import Model, Spread
from pmtl_lightning.model.scorer import Top
from pmtl_lightning.progress import say
from pmtl_lightning.taxonomy import Node


class _Row(NamedTuple):
    item: object
    label: Node
    offer: str
    leaves: list[int]
    log_probs: list[float]
    was_seen: bool


def trusting(model: Model, rows: Rows, spread: Spread = map) -> Model:
    """The same model with other thresholds. A row that it was fit on proves nothing, and is left out."""
    seen = load_seen(model.folder)

    def scored(batch: Batch) -> list[_Row]:
        top, labels = model.score(batch).top(), [model.taxonomy.respell(own.label) for own in batch.products]
        contents = zip(*map(batch.keys, sorted(model.scorer.reads)), strict=True)
        items = [product.group or content for product, content in zip(batch.products, contents, strict=True)]
        parts = (items, labels, model.offers(batch), top.leaves.tolist(), top.log_probs.tolist(), batch.were_seen(seen))
        return [
            row
            for row, has_scores in zip(map(_Row, *parts, strict=True), top.scored.tolist(), strict=True)
            if has_scores
        ]

    labelled = (product for product in model.read(rows, labels=True) if product.label)
    distinct: dict[str, dict[object, _Row]] = defaultdict(dict)
    old = 0
    for row in model.each_batch(labelled, "Trusted rows", scored, spread):
        old += row.was_seen
        if not row.was_seen:
            distinct[row.offer.partition("/")[0]][row.item, row.label] = row
    if not distinct:
        why = f"all {old:,} that it can score were seen in training" if old else "none has a category and what it reads"
        raise InputError(f"No trusted row can test this model: {why}. Label some products that are new to it.")
    offers = {offer: Evidence(own.curve) for offer, own in model.calibration.offers.items()}
    for own in distinct.values():
        _, labels, kinds, leaves, log_probs, _ = zip(*own.values(), strict=True)
        top = Top(torch.tensor(leaves), torch.tensor(log_probs), torch.ones(len(labels), dtype=torch.bool))
        offers |= evidence_by_offer(top, Labels.of(labels, model.taxonomy), kinds, model.taxonomy, model.calibration)
    left_out = f" {old:,} more were seen in training, and are left out." * bool(old)
    say(f"The promise rests on {sum(map(len, distinct.values())):,} distinct trusted rows.{left_out}")
    trusted = copy.copy(model)
    trusted.calibration = Calibration(offers, "trusted")
    return trusted
