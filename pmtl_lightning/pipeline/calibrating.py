"""A stage's calibration, from the unseen scores in its folder."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from pmtl_lightning.catalog.row import Row
from pmtl_lightning.catalog.splits import TEST, TRAIN
from pmtl_lightning.config import Modality
from pmtl_lightning.model.beliefs import NEVER, unlisted
from pmtl_lightning.model.calibration import Calibration, Evidence, Labels, evidence_by_offer, offer
from pmtl_lightning.model.folder import CALIBRATION_FILE
from pmtl_lightning.model.scorer import Top
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, unseen_alone
from pmtl_lightning.taxonomy import Taxonomy

MOST_ROWS = 40_000


def calibrate(folder: Path, prefix: str, rows: Sequence[Row], taxonomy: Taxonomy, reads: Collection[Modality]) -> None:
    offers: dict[str, Evidence] = {}
    for modalities, name in [(reads, UNSEEN_FILE), *(([own], unseen_alone(own)) for own in sorted(reads))]:
        if not (folder / (prefix + name)).exists():
            continue
        unseen = Unseen.load(folder / (prefix + name))
        # Copies of one row, and variants of one item, are one piece of evidence.
        distinct = {
            (row.label, row.group or tuple(map(row.content, modalities))): index
            for index in unseen.rows.tolist()
            if (row := rows[index]).side != TEST and all(map(row.has, modalities))
        }
        if own := sorted(random.Random(0).sample(list(distinct.values()), min(len(distinct), MOST_ROWS))):
            own, unmet = _with_unmet_leaves(own, rows, taxonomy)
            labels = Labels.of([rows[index].label for index in own], taxonomy)
            top = _without(unseen.top(own), labels.spans[:, -1, 0].where(torch.tensor(unmet), -1), len(taxonomy.leaves))
            kinds = [offer(*rows[index].offered(modalities)) for index in own]
            offers |= evidence_by_offer(top, labels, kinds, taxonomy)
    Calibration(offers).save(folder / (prefix + CALIBRATION_FILE))


def _with_unmet_leaves(own: list[int], rows: Sequence[Row], taxonomy: Taxonomy) -> tuple[list[int], list[bool]]:
    """Marks rows that stand for new products of a leaf that the catalog has no row of.

    Those are about as common as rows that are alone in their leaf (Good and Turing). No such row is ever held out, so a
    model that has only held-out scores repeats as many rows of the smallest leaves.
    """
    sizes = Counter(row.label[: taxonomy.depth] for row in rows if row.side != TEST)
    size_of = [
        sizes[leaf] if (leaf := rows[index].label[: taxonomy.depth]) in taxonomy.leaf_index else 0 for index in own
    ]
    if any(rows[index].side == TRAIN for index in own):
        return own, [size == 1 for size in size_of]
    count = round(len(own) * sum(sizes[leaf] == 1 for leaf in taxonomy.leaves) / sizes.total())
    repeated = [index for _, index in sorted(pair for pair in zip(size_of, own, strict=True) if pair[0])[:count]]
    return own + repeated, [False] * len(own) + [True] * len(repeated)


def _without(top: Top, leaves: torch.Tensor, count: int) -> Top:
    """The scores that a model would give which lacked each row's leaf. With -1, they stay."""
    gone = top.leaves == leaves[:, None]
    others = count - top.leaves.shape[1]
    rest = unlisted(top.log_probs, torch.tensor(others)) + torch.tensor(float(others)).log()
    log_probs, order = top.log_probs.where(~gone, 2 * NEVER).sort(dim=1, descending=True, stable=True)
    total = torch.logaddexp(log_probs.logsumexp(1), rest) * gone.any(1)
    return Top(top.leaves.gather(1, order), log_probs - total[:, None], top.scored)
