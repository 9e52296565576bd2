"""Vectors on disk, found by a digest of what they were made from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from pmtl_lightning.files import replacing


class Features:
    """Memory-mapped shards of (key, features). A shard is written whole and never changed, so writers need no lock."""

    def __init__(self, folders: Sequence[Path], keys: np.ndarray, width: int) -> None:
        """`keys` has a digest of each row's content, or 0 where it has none."""
        self.width = width
        self.shards = [np.load(path, mmap_mode="r") for folder in folders for path in sorted(folder.glob("*.npy"))]
        self.places = np.full((len(keys), 2), -1)
        for shard, records in enumerate(self.shards):
            order = np.argsort(stored := np.array(records["key"]))
            places = order[np.searchsorted(stored, keys, sorter=order).clip(max=len(order) - 1)]
            found = stored[places] == keys
            self.places[found, 0], self.places[found, 1] = shard, places[found]

    def present(self, rows: Sequence[int] | np.ndarray) -> Tensor:
        return torch.from_numpy(self.places[np.asarray(rows, int), 0] >= 0)

    def read(self, rows: Sequence[int] | np.ndarray) -> Tensor:
        """Zeros where a row has no features."""
        shards, places = self.places[np.asarray(rows, int)].T
        features = np.zeros((len(rows), self.width), np.float32)
        for shard in np.unique(shards[shards >= 0]):
            features[shards == shard] = self.shards[shard]["features"][places[shards == shard]]
        return torch.from_numpy(features)


def write_shard(folder: Path, keys: np.ndarray, features: np.ndarray) -> None:
    records = np.empty(len(keys), [("key", np.uint64), ("features", np.float32, features.shape[1:])])
    records["key"], records["features"] = keys, features
    with replacing(folder / f"{xxhash.xxh3_64_hexdigest(keys.tobytes())}.npy") as draft, draft.open("wb") as file:
        np.save(file, records)
