"""What every kind of model takes and gives."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog.images import Decoded, first_readable, in_threads
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.config import Modality


class Scores(NamedTuple):
    """Normalised log-probabilities of the leaves, on the CPU. They mean nothing in rows that are not `scored`."""

    log_probs: Tensor
    scored: Tensor


class Batch:
    """Some products. Their photos are decoded when a model first asks for them."""

    def __init__(self, products: Sequence[Product]) -> None:
        self.products = products
        self.photos: list[Decoded] = []

    def pixels(self, size: int) -> tuple[Tensor, Tensor]:
        """The photos that could be read, and which rows they belong to."""
        self.photos = list(in_threads(lambda product: first_readable(product.photos, size), self.products, chunk=4))
        squares = [photo.pixels for photo in self.photos if photo.pixels is not None]
        stacked = np.stack(squares) if squares else np.zeros((0, size, size, 3), np.uint8)
        return torch.from_numpy(stacked), torch.tensor([photo.pixels is not None for photo in self.photos])

    def note(self, row: int) -> str:
        """Why the row was degraded or not scored."""
        if self.products[row].malformed:
            return "row has more fields than the header"
        return self.photos[row].note if self.photos else ""


class Scorer(Protocol):
    reads: frozenset[Modality]

    def __call__(self, batch: Batch) -> Scores: ...
