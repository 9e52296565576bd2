"""Products on their way through a model."""

from collections.abc import Collection, Container, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog.images import Decoded, first_readable, read_photo
from pmtl_lightning.catalog.products import Photo, Product
from pmtl_lightning.catalog.seen import text_digest
from pmtl_lightning.catalog.storage import Remote
from pmtl_lightning.catalog.text import text_key
from pmtl_lightning.config import Modality
from pmtl_lightning.threads import in_threads

BATCH_ROWS = 256
MALFORMED_NOTE = "row has more fields than the header"
MOST_BYTES_KEPT = 2 << 20  # of one photo


class Batch:
    """Some products. Their texts are cleaned, and their photos decoded, when a model first asks for them."""

    def __init__(self, products: Sequence[Product]) -> None:
        self.products = products
        self.photos: list[Decoded] = []
        self.downloads: dict[Photo, bytes] = {}  # members decode at sizes of their own
        self.features: dict[object, tuple[Any, Tensor]] = {}  # by member, for models that share one
        self.doubtful: tuple[Batch, Tensor] | None = None  # the rows that went through a whole cascade, if not all

    def subset(self, rows: Tensor) -> Batch:
        """With the texts and the encoders' features that are at hand."""
        places = rows.tolist()
        part = Batch([self.products[row] for row in places])
        part.texts, part.downloads = [self.texts[row] for row in places], self.downloads
        part.features = {
            member: (own[rows], present[rows])
            for member, (own, present) in self.features.items()
            if isinstance(own, Tensor)
        }
        return part

    @cached_property
    def texts(self) -> list[tuple[str, str]]:
        return [product.texts() for product in self.products]

    def with_text(self) -> tuple[list[tuple[str, str]], Tensor]:
        """The titles and details of the rows that have any, and which rows those are."""
        return [pair for pair in self.texts if any(pair)], torch.tensor([any(pair) for pair in self.texts])

    def pixels(self, size: int) -> tuple[Tensor, Tensor]:
        """The photos that could be read, and which rows they belong to."""
        named = [product.photos for product in self.products]
        remote = any(isinstance(photo, Remote) for photos in named for photo in photos)
        self.photos = list(
            in_threads(lambda photos: first_readable(photos, size, read=self._read), named, chunk=4, remote=remote)
        )
        squares = [photo.pixels for photo in self.photos if photo.pixels is not None]
        stacked = np.stack(squares) if squares else np.zeros((0, size, size, 3), np.uint8)
        return torch.from_numpy(stacked), torch.tensor([photo.pixels is not None for photo in self.photos])

    def _read(self, photo: Photo) -> bytes:
        if not isinstance(photo, Remote):
            return read_photo(photo)
        if len(encoded := self.downloads.get(photo) or read_photo(photo)) <= MOST_BYTES_KEPT:
            self.downloads[photo] = encoded
        return encoded

    def keys(self, modality: Modality) -> list[int]:
        """A digest of each row's text, or of its photo once that is decoded. It is 0 for none."""
        return (
            [photo.digest for photo in self.photos] if modality == "image" else [text_key(*own) for own in self.texts]
        )

    def were_seen(self, seen: Container[int]) -> list[bool]:
        photos = [photo.digest for photo in self.photos] or [0] * len(self.products)
        return [photo in seen or text_digest(*texts) in seen for photo, texts in zip(photos, self.texts, strict=True)]

    def note(self, row: int, reads: Collection[Modality], titles: bool) -> str:
        """Why the row was degraded or not scored. `titles` says whether the model learnt from titles."""
        if not (self.products[row].flaws or self.photos) and self.texts[row][0]:
            return ""
        if self.products[row].malformed:
            return MALFORMED_NOTE
        no_title = "text" in reads and not (self.texts[row][0] if titles else any(self.texts[row]))
        quote = "a quoted field seems to hold further rows" * ("stray_quote" in self.products[row].flaws)
        return "; ".join(filter(None, [quote, "no title" * no_title, self.photos[row].note if self.photos else ""]))
