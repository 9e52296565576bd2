"""A precision promise that rests on a table of trusted labels, in place of the training table's."""

import copy
from collections import defaultdict

import torch

from pmtl_lightning.catalog.rows import Rows
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.seen import load_seen, were_seen
from pmtl_lightning.model.calibration import Calibration, Evidence, Labels
from pmtl_lightning.model.model import Model, Spread
from pmtl_lightning.model.scorer import Batch, Top
from pmtl_lightning.progress import say
from pmtl_lightning.taxonomy import Node


def trusting(model: Model, rows: Rows, spread: Spread = map) -> Model:
    """The same model with other thresholds. A row that it was fit on proves nothing, and is left out."""
    seen = load_seen(model.folder)

    def scored(batch: Batch) -> list[tuple[str, tuple[int, ...], Node, list[int], list[float], bool]]:
        top, labels = model.score(batch).top(), [model.taxonomy.respell(own.label) for own in batch.products]
        contents = zip(*map(batch.keys, sorted(model.scorer.reads)), strict=True)
        parts = (model.offers(batch), contents, labels, top.leaves.tolist(), top.log_probs.tolist())
        found = zip(*parts, were_seen(batch, seen), strict=True)
        return [row for row, has_scores in zip(found, top.scored.tolist(), strict=True) if has_scores]

    labelled = (product for product in model.read(rows, labels=True) if product.label)
    distinct: dict[str, dict[object, tuple[Node, list[int], list[float]]]] = defaultdict(dict)
    old = 0
    for offer, content, label, leaves, log_probs, was_seen in model.each_batch(
        labelled, "Trusted rows", scored, spread
    ):
        old += was_seen
        if not was_seen:
            distinct[offer][content, label] = label, leaves, log_probs
    if not distinct:
        why = f"all {old:,} that it can score were seen in training" if old else "none has a category and what it reads"
        raise InputError(f"No trusted row can test this model: {why}. Label some products that are new to it.")
    offers = {offer: Evidence(own.curve) for offer, own in model.calibration.offers.items()}
    for offer, own in distinct.items():
        labels, best, scores = zip(*own.values(), strict=True)
        top = Top(torch.tensor(best), torch.tensor(scores), torch.ones(len(labels), dtype=torch.bool))
        curve = model.calibration.of(offer).curve
        offers[offer] = Evidence.of(top, Labels.of(labels, model.taxonomy), model.taxonomy, curve)
    left_out = f" {old:,} more were seen in training, and are left out." * bool(old)
    say(f"The promise rests on {sum(map(len, distinct.values())):,} distinct trusted rows.{left_out}")
    trusted = copy.copy(model)
    trusted.calibration = Calibration(offers, "trusted")
    return trusted
