"""What a model was fit on, as digests, so that an evaluation can count the rows that are not new to it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pmtl_lightning.catalog.survey import Row
from pmtl_lightning.model.scorer import Batch

SEEN_FILE = "seen.npy"


def save_seen(folder: Path, rows: Iterable[Row]) -> None:
    np.save(folder / SEEN_FILE, np.unique(np.array([row.photo for row in rows if row.photo], np.uint64)))


class Seen:
    def __init__(self, folder: Path) -> None:
        self.digests = set(np.load(folder / SEEN_FILE).tolist())

    def count(self, batch: Batch) -> int:
        return sum(photo.digest in self.digests for photo in batch.photos)
