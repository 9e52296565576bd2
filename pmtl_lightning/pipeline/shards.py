"""Vectors on disk, found by a digest of what they were made from."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from pmtl_lightning.files import replacing

MOST_OPEN = 128  # each map holds a file descriptor, and a process often has only 1,024


class Features:
    """Memory-mapped shards of (key, features). A shard is written whole and never changed, so writers need no lock."""

    def __init__(self, folders: Sequence[Path], keys: np.ndarray, width: int) -> None:
        """`keys` has a digest of each row's content, or 0 where it has none."""
        self.width = width
        self.files = [path for folder in folders for path in sorted(folder.glob("*.npy"))]
        self.shard = lru_cache(MOST_OPEN)(lambda number, files=self.files: np.load(files[number], mmap_mode="r"))
        self.places = np.full((len(keys), 2), -1)
        if self.files:
            parts = [np.array(self.shard(number)["key"]) for number in range(len(self.files))]
            stored, starts = np.concatenate(parts), np.cumsum([0, *map(len, parts)])
            order = np.argsort(stored, kind="stable")
            places = order[np.searchsorted(stored[order], keys).clip(max=len(order) - 1)]
            shards, found = np.searchsorted(starts, places, "right") - 1, stored[places] == keys
            self.places[found] = np.stack([shards, places - starts[shards]], 1)[found]

    def present(self, rows: Sequence[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(self.places[np.asarray(rows, int), 0] >= 0)

    def read(self, rows: Sequence[int] | np.ndarray) -> Tensor:
        """Zeros where a row has no features."""
        shards, places = self.places[np.asarray(rows, int)].T
        features = np.zeros((len(rows), self.width), np.float32)
        for shard in np.unique(shards[shards >= 0]):
            features[shards == shard] = self.shard(shard)["features"][places[shards == shard]]
        return torch.from_numpy(features)


def summed(parts: Sequence[Features], rows: Sequence[int] | np.ndarray) -> Tensor:
    return torch.stack([part.read(rows) for part in parts]).sum(0)


def write_shard(folder: Path, keys: np.ndarray, features: np.ndarray) -> None:
    records = np.empty(len(keys), [("key", np.uint64), ("features", np.float32, features.shape[1:])])
    records["key"], records["features"] = keys, features
    with replacing(folder / f"{xxhash.xxh3_64_hexdigest(keys.tobytes())}.npy") as draft, draft.open("wb") as file:
        np.save(file, records)
