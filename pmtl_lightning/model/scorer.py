"""What every kind of model takes and gives."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from pmtl_lightning.catalog.images import Decoded, first_readable
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.seen import text_digest
from pmtl_lightning.catalog.storage import Remote
from pmtl_lightning.catalog.text import text_key
from pmtl_lightning.config import TOP_LEAVES, Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.model.folder import MEMBERS
from pmtl_lightning.taxonomy import Taxonomy
from pmtl_lightning.threads import in_threads

KINDS = ("chain", "ngram", "extractor", "head", "fusion")
MALFORMED_NOTE = "row has more fields than the header"


class Top(NamedTuple):
    """The best few leaves of each row: all that is stored of its scores, and all that a fusion reads of them."""

    leaves: Tensor
    log_probs: Tensor
    scored: Tensor


class Scores(NamedTuple):
    """Normalised log-probabilities of the leaves, on the CPU. They mean nothing in rows that are not `scored`."""

    log_probs: Tensor
    scored: Tensor

    @classmethod
    def of(cls, log_probs: Tensor, scored: Tensor) -> "Scores":
        """From the scores of the scored rows alone."""
        if scored.all():
            return cls(log_probs, scored)
        return cls(torch.zeros(len(scored), log_probs.shape[1]).index_put((scored,), log_probs), scored)

    def top(self) -> Top:
        best = self.log_probs.topk(min(TOP_LEAVES, self.log_probs.shape[1]))
        return Top(best.indices, best.values, self.scored)


class Batch:
    """Some products. Their texts are cleaned, and their photos decoded, when a model first asks for them."""

    def __init__(self, products: Sequence[Product]) -> None:
        self.products = products
        self.photos: list[Decoded] = []
        self.features: dict[object, tuple[Any, Tensor]] = {}  # by member, for models that share one
        self.doubtful: tuple[Batch, Tensor] | None = None  # the rows that went through a whole cascade, if not all

    def subset(self, rows: Tensor) -> "Batch":
        """With the texts and the encoders' features that are at hand."""
        places = rows.tolist()
        part = Batch([self.products[row] for row in places])
        part.texts = [self.texts[row] for row in places]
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
        self.photos = list(in_threads(lambda photos: first_readable(photos, size), named, chunk=4, remote=remote))
        squares = [photo.pixels for photo in self.photos if photo.pixels is not None]
        stacked = np.stack(squares) if squares else np.zeros((0, size, size, 3), np.uint8)
        return torch.from_numpy(stacked), torch.tensor([photo.pixels is not None for photo in self.photos])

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
        if self.products[row].malformed:
            return MALFORMED_NOTE
        no_title = "text" in reads and not (self.texts[row][0] if titles else any(self.texts[row]))
        quote = "a quoted field seems to hold further rows" * ("stray_quote" in self.products[row].flaws)
        return "; ".join(filter(None, [quote, "no title" * no_title, self.photos[row].note if self.photos else ""]))


class Scorer(Protocol):
    reads: frozenset[Modality]

    def __call__(self, batch: Batch) -> Scores: ...


@runtime_checkable
class Reader(Scorer, Protocol):
    """A scorer that reads one modality itself."""

    def familiar(self, batch: Batch) -> Tensor:
        """From 1 for a row like those of training, down to 0 for one unlike any or with nothing to read."""


def familiar(readers: Sequence[Scorer], weights: Sequence[Tensor]) -> Tensor:
    """From each reader's weights. A row is familiar if its title is, or its photo is, to all that read it."""
    by_modality = [
        torch.stack([weight for own, weight in zip(readers, weights, strict=True) if own.reads == reads]).amin(0)
        for reads in {own.reads for own in readers}
    ]
    return torch.stack(by_modality).amax(0)


@dataclass
class Loader:
    """Loads the model in `folder`. Its members, and theirs, are side by side under `members/`, and load once each."""

    folder: Path
    taxonomy: Taxonomy
    device: torch.device
    exact: bool = False  # in float32, whatever the model asks for
    loaded: dict[str, Scorer] = field(default_factory=dict)

    def load(self, description: dict[str, Any], member: str = "") -> Scorer:
        """Each kind of model has a module of its name, which is imported only when it is needed."""
        kind = description["kind"]
        if kind not in KINDS:
            raise InputError(f"{self.folder} holds a model of the kind '{kind}'. Upgrade pmtl-stage.")
        if member not in self.loaded:
            folder = self.folder / MEMBERS / member if member else self.folder
            self.loaded[member] = import_module(f"pmtl_lightning.model.{kind}").load(folder, description, self)
        return self.loaded[member]

    def members(self, description: dict[str, Any]) -> list[Scorer]:
        return [self.load(own, name) for name, own in description["members"].items()]
