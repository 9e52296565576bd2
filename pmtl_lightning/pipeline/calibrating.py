"""A stage's calibration, from the unseen scores in its folder."""

import random
from collections.abc import Collection, Sequence
from pathlib import Path

from pmtl_lightning.catalog.row import Row
from pmtl_lightning.catalog.splits import TEST
from pmtl_lightning.config import Modality
from pmtl_lightning.model.calibration import Calibration, Evidence, Labels, offer
from pmtl_lightning.model.folder import CALIBRATION_FILE
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen, unseen_alone
from pmtl_lightning.taxonomy import Taxonomy

MOST_ROWS = 100_000


def calibrate(folder: Path, prefix: str, rows: Sequence[Row], taxonomy: Taxonomy, reads: Collection[Modality]) -> None:
    files = [(reads, UNSEEN_FILE), *(([own], unseen_alone(own)) for own in sorted(reads))]
    offers = {}
    for modalities, name in files:
        if (folder / (prefix + name)).exists():
            unseen = Unseen.load(folder / (prefix + name))
            # Copies of one row are one piece of evidence.
            distinct = {
                (row.label, *map(row.content, modalities)): index
                for index in unseen.rows.tolist()
                if (row := rows[index]).side != TEST and all(map(row.has, modalities))
            }
            own = sorted(random.Random(0).sample(list(distinct.values()), min(len(distinct), MOST_ROWS)))
            labels = Labels.of([rows[index].label for index in own], taxonomy)
            offers[offer(modalities)] = Evidence.of(unseen.top(own), labels, taxonomy)
    Calibration(offers).save(folder / (prefix + CALIBRATION_FILE))
