"""What a model was fit on, as digests, so that an evaluation can count the rows that are not new to it."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load_file, save_file

from pmtl_lightning.catalog.row import Row
from pmtl_lightning.catalog.splits import placeholders
from pmtl_lightning.config import Modality
from pmtl_lightning.files import reading_stored

SEEN_FILE = "seen.safetensors"


def text_digest(title: str, details: str) -> int:
    return xxhash.xxh3_64_intdigest((title or details).casefold().encode()) if title or details else 0


def digests_of(rows: Sequence[Row], reads: Collection[Modality]) -> set[int]:
    """Without placeholders, which say nothing of a product."""
    labels, digests = [row.label for row in rows], set[int]()
    for modality in reads:
        keys = [row.photo if modality == "image" else text_digest(row.title, row.details) for row in rows]
        digests |= set(keys) - placeholders(keys, labels)
    return digests - {0}


def save_seen(folder: Path, digests: set[int]) -> None:
    save_file({"digests": np.array(sorted(digests), np.uint64)}, folder / SEEN_FILE)


def load_seen(folder: Path) -> set[int]:
    with reading_stored(folder / SEEN_FILE):
        return set(load_file(folder / SEEN_FILE)["digests"].tolist())
