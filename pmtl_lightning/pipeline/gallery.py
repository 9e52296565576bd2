"""One gallery of an index, from a table. Only what no earlier gallery, cut-off build or run's cache has is embedded."""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash
from torch.nn import functional as F

from pmtl_lightning.catalog.images import THUMBNAIL_SIZE, PhotoError, as_jpeg, first_readable, photo_key, read_photo
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.text import text_key
from pmtl_lightning.config import Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.model.batch import MALFORMED_NOTE, Batch
from pmtl_lightning.pipeline.shards import Features, write_shard
from pmtl_lightning.progress import Progress, tracked
from pmtl_lightning.search.encoders import Encoders
from pmtl_lightning.search.gallery import THUMBNAILS_FILE, Gallery, Item
from pmtl_lightning.taxonomy import Node
from pmtl_lightning.threads import chunks, in_threads

ROWS_AT_ONCE = 128
SECONDS_BETWEEN_SHARDS = 30
LONGEST_TITLE = 300


@dataclass
class GalleryBuilder:
    """`pending` keeps the work of a build that is cut off. `lent` are this encoder's features in runs' caches."""

    folder: Path
    encoders: Encoders
    modality: Modality
    products: Iterable[Product]
    pending: Path
    before: Gallery | None
    lent: Sequence[Path] = ()
    categorises: bool = False
    only: Collection[str] | None = None
    embedded: int = 0
    items: list[Item] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # the items' places in the table
    left_out: list[tuple[int, str, str]] = field(default_factory=list)  # line, id, why

    def build(self) -> Gallery:
        """After `survey`."""
        numbers, items = self.numbers, self.items
        width, keys = self.encoders.width(self.modality), np.array([item.key for item in items], np.uint64)
        row_of = self.before.row_of_key if self.before else {}
        old_rows = np.array([row_of.get(item.key, -1) for item in items], int)
        shards = [self.pending / self.modality, *self.lent]
        lacking = (old_rows < 0) & ~Features(shards, keys, width).present(range(len(keys))).numpy()
        categories = self._known_categories(items)
        unembedded = {item.key: number for number, item, lacks in zip(numbers, items, lacking, strict=True) if lacks}
        unsorted = {
            item.content: number
            for number, item in zip(numbers, items, strict=True)
            if item.predicted and item.content not in categories
        }
        by_number = dict(zip(numbers, items, strict=True))
        self._embed({number: by_number[number] for number in (*unembedded.values(), *unsorted.values())})
        categories, features = self._known_categories(items), Features(shards, keys, width)
        items = [item._replace(category=categories[item.content]) if item.predicted else item for item in items]

        def read(places: list[int]) -> np.ndarray:
            vectors, rows = F.normalize(features.read(places)).numpy(), old_rows[places]
            if self.before:
                vectors[rows >= 0] = self.before.vectors.all[rows[rows >= 0]]
            return vectors

        return Gallery.write(self.folder, items, width, read, self.before)

    def survey(self) -> None:
        """Find the rows that can be indexed, and store their thumbnails."""
        model, lines = self.encoders.model, dict[str, int]()
        looked = in_threads(self._look_at, self.products, remote=bool(getattr(self.products, "root", None)))
        self.folder.mkdir()
        with (self.folder / THUMBNAILS_FILE).open("wb") as file:
            for number, (product, key, thumbnail, why) in enumerate(tracked(looked, "Reading the table")):
                if product.id and (first := lines.get(product.id)):
                    raise InputError(
                        f"Lines {first} and {product.line} have the id '{product.id}'. Give each row its own."
                    )
                lines[product.id] = product.line
                if not (key and product.id):
                    self.left_out.append((product.line, product.id, "no id" if key else why))
                elif self.only is None or product.id in self.only:
                    texts, stored = product.texts(), (file.tell(), file.write(thumbnail))
                    content = xxhash.xxh3_64_intdigest(repr((key, texts)).encode())
                    label = model.taxonomy.respell(product.label) if model else product.label
                    predicted, title = bool(self.categorises and model and not label), texts[0][:LONGEST_TITLE]
                    self.items.append(Item(product.id, title, product.group, label, predicted, key, content, stored))
                    self.numbers.append(number)

    def _look_at(self, product: Product) -> tuple[Product, int, bytes, str]:
        """With its key, its thumbnail, and why it has no key. A photo that the index has is not decoded again."""
        if product.malformed:
            return product, 0, b"", MALFORMED_NOTE
        if self.modality == "text":
            return product, text_key(*product.texts()), b"", "no title"
        photos = product.photos
        if self.before and photos:
            with suppress(PhotoError):
                photos = (encoded := read_photo(photos[0]), *photos[1:])
                if (row := self.before.row_of_key.get(key := photo_key(encoded))) is not None:
                    return product, key, self.before.thumbnail(row), ""
        decoded = first_readable(photos, THUMBNAIL_SIZE)
        return product, decoded.digest, b"" if decoded.pixels is None else as_jpeg(decoded.pixels), decoded.note

    def _known_categories(self, items: Sequence[Item]) -> dict[int, Node]:
        """The model's answers so far, by the content that it read."""
        model, known = self.encoders.model, {}
        if self.before:
            old = zip(*map(self.before.column, ("content", "category", "predicted")), strict=True)
            known = {content: tuple(category) for content, category, predicted in old if predicted}
        contents = [item.content for item in items if item.predicted]
        if model and contents:
            stored, rows = Features([self.pending / "leaves"], np.array(contents, np.uint64), 1), range(len(contents))
            paths = [*model.taxonomy.leaves, ()]  # an unscored row is stored as -1
            found = zip(contents, stored.read(rows)[:, 0].int().tolist(), stored.present(rows).tolist(), strict=True)
            known |= {content: paths[leaf] for content, leaf, present in found if present}
        return known

    def _embed(self, wanted: dict[int, Item]) -> None:
        held: dict[str, list[tuple[int, np.ndarray]]] = {self.modality: [], "leaves": []}
        items, saved = (wanted[number] for number in sorted(wanted)), time.monotonic()
        products = (product for number, product in enumerate(self.products if wanted else ()) if number in wanted)
        with Progress("Embedding", len(wanted)) as progress:
            for batch in map(Batch, chunks(products, ROWS_AT_ONCE)):
                own, vectors = list(islice(items, len(batch.products))), self.encoders.embed(batch, self.modality)[0]
                if batch.keys(self.modality) != [item.key for item in own]:
                    raise InputError("The table or a photo changed while it was indexed. Run the command again.")
                held[self.modality] += [(item.key, vector) for item, vector in zip(own, vectors, strict=True)]
                if self.encoders.model and any(item.predicted for item in own):
                    scores = self.encoders.model.score(batch)
                    leaves = scores.log_probs.argmax(1).where(scores.scored, -1)[:, None].numpy()
                    held["leaves"] += [(item.content, leaf) for item, leaf in zip(own, leaves, strict=True)]
                self.embedded += len(own)
                progress.advance(len(own))
                if self.embedded == len(wanted) or time.monotonic() - saved >= SECONDS_BETWEEN_SHARDS:
                    for name, pairs in ((name, pairs) for name, pairs in held.items() if pairs):
                        keys, values = zip(*pairs, strict=True)
                        write_shard(self.pending / name, np.array(keys, np.uint64), np.stack(values))
                        pairs.clear()
                    saved = time.monotonic()
        if self.embedded < len(wanted):
            raise InputError("The table lost rows while it was indexed. Run the command again.")
