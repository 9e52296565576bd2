"""One gallery of an index, from a table. Only what no earlier gallery, cut-off build or run's cache has is embedded."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash
from torch.nn import functional as F

from pmtl_lightning.catalog.images import THUMBNAIL_SIZE, as_jpeg
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.config import Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.scorer import Batch
from pmtl_lightning.pipeline.shards import Features, write_shard
from pmtl_lightning.progress import Progress, tracked
from pmtl_lightning.search.encoders import Encoders
from pmtl_lightning.search.gallery import THUMBNAILS_FILE, Gallery, Item
from pmtl_lightning.taxonomy import Node

ROWS_AT_ONCE = 128
SECONDS_BETWEEN_SHARDS = 30
LONGEST_TITLE = 300


def _batches(products: Iterable[Product]) -> Iterator[Batch]:
    remaining = iter(products)
    while some := list(islice(remaining, ROWS_AT_ONCE)):
        yield Batch(some)


@dataclass
class GalleryBuilder:
    """`pending` keeps the work of a build that is cut off. `caches` are those of runs."""

    encoders: Encoders
    modality: Modality
    products: Iterable[Product]
    pending: Path
    before: Gallery | None
    caches: Sequence[Path] = ()
    categorises: bool = False
    only: Collection[str] | None = None
    embedded: int = 0
    left_out: list[tuple[int, str, str]] = field(default_factory=list)  # line, id, why

    def build(self, folder: Path) -> Gallery:
        folder.mkdir()
        numbers, items = self._survey(folder / THUMBNAILS_FILE)
        width, keys = self.encoders.width(self.modality), np.array([item.key for item in items], np.uint64)
        old = self.before.column("key") if self.before else []
        old_rows = np.array([*map({key: row for row, key in enumerate(old)}.get, keys.tolist(), [-1] * len(keys))], int)
        shards = [self.pending / self.modality, *self._lent()]
        lacking = (old_rows < 0) & ~Features(shards, keys, width).present(range(len(keys))).numpy()
        categories = self._known_categories(items)
        todo = {item.key: number for number, item, lacks in zip(numbers, items, lacking, strict=True) if lacks}
        unsorted = {
            item.content: number
            for number, item in zip(numbers, items, strict=True)
            if item.predicted and item.content not in categories
        }
        by_number = dict(zip(numbers, items, strict=True))
        self._embed({number: by_number[number] for number in (*todo.values(), *unsorted.values())})
        categories, features = self._known_categories(items), Features(shards, keys, width)
        items = [item._replace(category=categories[item.content]) if item.predicted else item for item in items]

        def read(places: list[int]) -> np.ndarray:
            vectors, rows = F.normalize(features.read(places)).numpy(), old_rows[places]
            if self.before:
                vectors[rows >= 0] = self.before.vectors.all[rows[rows >= 0]]
            return vectors

        return Gallery.write(folder, items, width, read, self.before)

    def _lent(self) -> list[Path]:
        source = self.encoders.source(self.modality)
        if not (isinstance(source, ExtractorScorer) and self.caches):
            return []
        return [cache / source.network.encoder.cache_name for cache in self.caches]

    def _survey(self, thumbnails: Path) -> tuple[list[int], list[Item]]:
        """The rows that can be indexed, with their places in the table."""
        model = self.encoders.model
        numbers, items, number = [], [], -1
        with thumbnails.open("wb") as file:
            for batch in _batches(tracked(self.products, "Reading the table")):
                if self.modality == "image":
                    batch.pixels(THUMBNAIL_SIZE)
                for row, (product, key) in enumerate(zip(batch.products, batch.keys(self.modality), strict=True)):
                    number += 1
                    if not (key and product.id):
                        why = "no id" if key else batch.note(row, [self.modality], titles=False)
                        self.left_out.append((product.line, product.id, why))
                    elif self.only is None or product.id in self.only:
                        pixels, start = batch.photos[row].pixels if batch.photos else None, file.tell()
                        thumbnail = (start, file.write(b"" if pixels is None else as_jpeg(pixels)))
                        content = xxhash.xxh3_64_intdigest(repr((key, batch.texts[row])).encode())
                        label = model.taxonomy.respell(product.label) if model else product.label
                        predicted = bool(self.categorises and model and not label)
                        title = batch.texts[row][0][:LONGEST_TITLE]
                        items.append(Item(product.id, title, product.group, label, predicted, key, content, thumbnail))
                        numbers.append(number)
        if repeated := [own for own, count in Counter(item.id for item in items).items() if count > 1]:
            raise InputError(
                f"{len(repeated):,} ids are on several rows, among them: {', '.join(repeated[:5])}. "
                "Give each row its own id."
            )
        return numbers, items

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

    def _embed(self, todo: dict[int, Item]) -> None:
        held: dict[str, list[tuple[int, np.ndarray]]] = {self.modality: [], "leaves": []}
        items, saved = (todo[number] for number in sorted(todo)), time.monotonic()
        products = (product for number, product in enumerate(self.products if todo else ()) if number in todo)
        with Progress("Embedding", len(todo)) as progress:
            for batch in _batches(products):
                own, vectors = list(islice(items, len(batch.products))), self.encoders.embed(batch, self.modality)[0]
                if batch.keys(self.modality) != [item.key for item in own]:
                    raise InputError("The table or a photo changed while it was indexed. Run the command again.")
                held[self.modality] += [(item.key, vector) for item, vector in zip(own, vectors, strict=True)]
                if self.encoders.model and any(item.predicted for item in own):
                    scores = self.encoders.model.scorer(batch)
                    leaves = scores.log_probs.argmax(1).where(scores.scored, -1)[:, None].numpy()
                    held["leaves"] += [(item.content, leaf) for item, leaf in zip(own, leaves, strict=True)]
                self.embedded += len(own)
                progress.advance(len(own))
                if self.embedded == len(todo) or time.monotonic() - saved >= SECONDS_BETWEEN_SHARDS:
                    for name, pairs in ((name, pairs) for name, pairs in held.items() if pairs):
                        keys, values = zip(*pairs, strict=True)
                        write_shard(self.pending / name, np.array(keys, np.uint64), np.stack(values))
                        pairs.clear()
                    saved = time.monotonic()
        if self.embedded < len(todo):
            raise InputError("The table lost rows while it was indexed. Run the command again.")
