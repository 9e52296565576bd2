"""An index, opened for queries."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pmtl_lightning.catalog.images import CHECK_SIZE, as_jpeg
from pmtl_lightning.catalog.inputs import Rows, read_rows
from pmtl_lightning.catalog.products import Product, split_path, split_photos
from pmtl_lightning.config import Columns, Modality, Search
from pmtl_lightning.errors import InputError, unknown_name
from pmtl_lightning.model.batch import Batch
from pmtl_lightning.model.decoding import below
from pmtl_lightning.progress import Progress
from pmtl_lightning.recipes import validate
from pmtl_lightning.search.encoders import Encoders
from pmtl_lightning.search.folder import read_manifest
from pmtl_lightning.search.gallery import Gallery
from pmtl_lightning.search.ranking import PATH_FLOOR, Hits, as_hits, bridged, likeliest_paths, within
from pmtl_lightning.search.vectors import Span
from pmtl_lightning.taxonomy import Node, node_key, show
from pmtl_lightning.threads import chunks

QUERIES_AT_ONCE = 128
SCORE_DIGITS = 6
TITLE_EFFORT = 8  # a title's vector lies apart from all the photos', so the nearest lists say less of it


class Answer(NamedTuple):
    """`own_row` is the query's row in the gallery, if it was passed over. `note` says why there are no hits."""

    query: Product
    hits: Hits
    own_row: int | None = None
    note: str = ""


@dataclass
class Answers:
    """A stream of answers. `has_ids` says whether the queries' ids are their table's own, and not row numbers."""

    stream: Iterable[Answer]
    by: Modality
    settings: Search
    has_ids: bool = False


class Index:
    """`ids` and `vectors` are in one order. The vectors are float32, of unit length, and memory-mapped."""

    def __init__(self, path: str | PathLike[str], device: str | None = None) -> None:
        self.folder = Path(path)
        self.manifest = read_manifest(self.folder)
        self.holds: Modality = self.manifest["holds"]
        self.encoders = Encoders(self.folder / self.manifest["encoders"], device)
        self.galleries = {name: Gallery(self.folder / own) for name, own in self.manifest["galleries"].items()}
        self.gallery = self.galleries["items"]
        for gallery in self.galleries.values():
            gallery.vectors.gpu = None if self.encoders.device.type == "cpu" else self.encoders.device.index or 0

    @property
    def vectors(self) -> np.ndarray:
        return self.gallery.vectors.all

    @property
    def ids(self) -> list[str]:
        return self.gallery.column("id")

    def search(self, **query: Any) -> list[dict[str, Any]]:
        """Takes the arguments of `answer`. Gives a `query` and its `hits` for each query."""
        return list(map(self.described, self.answer(**query).stream))

    def described(self, answer: Answer) -> dict[str, Any]:
        rows = [row for row, _ in answer.hits]
        found = zip(self.gallery.column("id", rows), answer.hits, self.gallery.column("category", rows), strict=True)
        hits = [
            {"id": own, "score": round(score, SCORE_DIGITS), "category": show(path)} for own, (_, score), path in found
        ]
        return {"query": answer.query.id, "hits": hits} | ({"note": answer.note} if answer.note else {})

    def answer(
        self,
        *,
        text: str | None = None,
        image: Any = None,
        id: str | None = None,
        queries: Rows | None = None,
        by: Modality | None = None,
        columns: Columns | None = None,
        strict: bool = False,
        **options: Any,
    ) -> Answers:
        """One of a title, a photo (a path, bytes or a Pillow image), an id of the gallery, or a table of queries.

        `columns` maps that table. With `strict`, where there are no ids to go by, a row of the same content is the
        query's own.
        """
        settings = validate(Search, options)
        if sum(given is not None for given in (text, image, id, queries)) != 1:
            raise InputError("Name one query: --text, --image, --id or --queries.")
        if by not in ((None,) if queries is None else ("text", "image")):
            raise InputError("--queries goes with `--by text` or `--by image`.")
        by = by or (self.holds if id is not None else "image" if text is None else "text")
        self._check(by, settings)
        if id is not None:
            if (answer := self.answer_id(str(id), settings)).note:
                raise InputError(f"{answer.note[0].upper()}{answer.note[1:]}.")
            return Answers([answer], by, settings)
        if queries is not None:
            columns = columns or Columns(**self.manifest["columns"])
            reader = read_rows(queries, columns, labels=None, root=self.manifest["root"])
            if reader and not (reader.images if by == "image" else reader.title or reader.details):
                raise reader.lacks("'image'" if by == "image" else "'title'")
            own = _OwnRows(self, bool(reader and reader.id), strict)
            return Answers(self._stream(reader or (), by, settings, own), by, settings, own.share_ids("items"))
        name = text if text is not None else str(image) if isinstance(image, str | PathLike) else "photo"
        photos = [name] if isinstance(image, str | PathLike) else split_photos(image, str)
        (answer,) = self.answer_products([Product(0, name, text or "", photos=tuple(photos))], by, settings)
        if answer.note:
            raise InputError(f"Cannot search by '{name}': {answer.note}.")
        return Answers([answer], by, settings)

    def answer_products(self, products: list[Product], by: Modality, settings: Search) -> list[Answer]:
        """Each holds only what it is searched by, and none is taken for a row of the gallery."""
        self._check(by, settings)
        return self._batch(Batch(products), by, settings, None)

    def warm_up(self) -> None:
        """Load the networks now, and not in the first query's time."""
        settings, photo = Search(), as_jpeg(np.zeros((CHECK_SIZE, CHECK_SIZE, 3), np.uint8))
        if self.holds == "image":
            self.answer_products([Product(0, "", photos=(photo,))], "image", settings)
        if self.holds == "text" or self.encoders.is_dual or "titles" in self.galleries:
            self.answer_products([Product(0, "", "warm up")], "text", settings)

    def _check(self, by: Modality, settings: Search) -> None:
        self._span(settings)
        if by == "image" and self.holds == "text":
            raise InputError("This index holds titles, since its table had no photos. Search it by text or by id.")
        if by != self.holds and self._bridges(settings) and "titles" not in self.galleries:
            raise InputError(
                "This index has no bridge from titles to photos. Run `index` again with --bridge TABLE"
                + ("." if self.encoders.is_dual else ", or build one without --model and --encoder, for SigLIP 2.")
            )
        if by != self.holds and not self._bridges(settings) and not self.encoders.is_dual:
            raise InputError("This index has no dual encoder. Build it without --model and --encoder.")
        if settings.paths not in (None, "none") and not (by == self.holds and self._predicts(by)):
            raise InputError(
                f"`--paths {settings.paths}` needs an index whose --model reads what the index holds, "
                "and a query of that kind."
            )

    def _bridges(self, settings: Search) -> bool:
        return settings.method == "bridge" or (settings.method is None and not self.encoders.is_dual)

    def _predicts(self, by: Modality) -> bool:
        return self.encoders.model is not None and by in self.encoders.model.scorer.reads

    def _under(self, settings: Search) -> Node:
        return node_key(split_path(settings.under)) if settings.under else ()

    def _span(self, settings: Search) -> Span:
        if (under := self._under(settings)) not in self.gallery.spans:
            raise unknown_name("category", str(settings.under), self.gallery.names(), listed=False)
        return self.gallery.spans[under]

    def _stream(
        self, products: Iterable[Product], by: Modality, settings: Search, own_rows: _OwnRows
    ) -> Iterator[Answer]:
        with Progress("Searching", unit="queries") as progress:
            for some in chunks(products, QUERIES_AT_ONCE):
                # The model must see only what the query is: a photo without its title, or a title without its photo.
                bare = [
                    Product(own.line, own.id, photos=own.photos)
                    if by == "image"
                    else Product(own.line, own.id, own.title, own.details)
                    for own in some
                ]
                answers = self._batch(Batch(bare), by, settings, own_rows)
                yield from (answer._replace(query=own) for answer, own in zip(answers, some, strict=True))
                progress.advance(len(some))

    def answer_id(self, wanted: str, settings: Search) -> Answer:
        if (row := self.gallery.row_of.get(wanted)) is None:
            return Answer(Product(0, wanted), [], note=f"the index has no product with the id '{wanted}'")
        title, category = (self.gallery.column(name, [row])[0] for name in ("title", "category"))
        guided = category and settings.paths != "none" and self.encoders.has_model
        (hits,) = self._ranked(self.vectors[[row]], [{tuple(category): 1.0}] if guided else None, settings)
        query = Product(0, wanted, title, photos=(self.gallery.thumbnail(row),), label=tuple(category))
        return Answer(query, [hit for hit in hits if hit[0] != row][: settings.k], row)

    def _batch(self, batch: Batch, by: Modality, settings: Search, own: _OwnRows | None) -> list[Answer]:
        own_rows: list[int | None] = [None] * len(batch.products)
        if by == self.holds:
            vectors, present = self.encoders.embed(batch, by)
            guided = settings.paths != "none" and self._predicts(by)
            found = self._ranked(vectors, self._paths(batch, settings) if guided else None, settings)
            own_rows = own.find("items", batch, by) if own else own_rows
        else:
            if self._bridges(settings):
                vectors, present = self._bridged(batch, settings, own.find("titles", batch, by) if own else own_rows)
            else:
                titles = [title or details for title, details in batch.texts]
                vectors, present = self.encoders.embed_as_photos(titles), np.array([bool(title) for title in titles])
            found = as_hits(self.gallery.vectors.nearest(vectors, settings.k, self._span(settings), TITLE_EFFORT))
        return [
            Answer(product, [hit for hit in found[row] if hit[0] != own_rows[row]][: settings.k], own_rows[row])
            if present[row]
            else Answer(product, [], note=batch.note(row, [by], titles=False))
            for row, product in enumerate(batch.products)
        ]

    def _paths(self, batch: Batch, settings: Search) -> list[dict[Node, float]]:
        """Each query's likely paths, the best first."""
        model = self.encoders.model
        assert model
        log_probs, under = model.score(batch).log_probs, model.taxonomy.respell(self._under(settings))
        if under in model.taxonomy.spans:
            log_probs = below(log_probs, model.taxonomy, [under] * len(log_probs))
        chances, leaves = log_probs.exp().topk(min(log_probs.shape[1], round(1 / PATH_FLOOR)))
        return [
            {
                model.taxonomy.leaves[leaf]: chance
                for place, (leaf, chance) in enumerate(zip(*own, strict=True))
                if chance > PATH_FLOOR or not place
            }
            for own in zip(leaves.tolist(), chances.tolist(), strict=True)
        ]

    def _ranked(self, vectors: np.ndarray, paths: list[dict[Node, float]] | None, settings: Search) -> list[Hits]:
        """One hit more than was asked for, since one may be the query's own row."""
        start, end = everything = self._span(settings)
        if paths is None:
            return as_hits(self.gallery.vectors.nearest(vectors, settings.k + 1, everything))

        def spans(chances: Iterable[tuple[Node, float]]) -> dict[Span, float]:
            found = ((self.gallery.spans.get(node_key(path), (0, 0)), chance) for path, chance in chances)
            clipped = (((max(low, start), min(high, end)), chance) for (low, high), chance in found)
            return {span: chance for span, chance in clipped if span[0] < span[1]}

        if settings.paths == "best":
            offsets = [dict.fromkeys(spans(islice(own.items(), 1)), 0.0) for own in paths]
        else:
            offsets = [likeliest_paths(spans(own.items()), everything) for own in paths]
        return within(self.gallery.vectors, vectors, settings.k + 1, offsets)

    def _bridged(self, batch: Batch, settings: Search, own_rows: list[int | None]) -> tuple[np.ndarray, np.ndarray]:
        """A query's own title would lead straight to its own photo, so it is no neighbour."""
        titles, photos = self.galleries["titles"], self.galleries.get("photos", self.gallery)
        vectors, present = self.encoders.embed(batch, "text")
        means = np.zeros((len(vectors), self.vectors.shape[1]), np.float32)
        cosines, rows = titles.vectors.nearest(vectors, settings.neighbours + 1)
        for query, own_row in enumerate(own_rows):
            kept = np.flatnonzero(rows[query] != own_row)[: settings.neighbours]
            if len(kept):
                theirs = photos.vectors.all[[photos.row_of[own] for own in titles.column("id", rows[query, kept])]]
                means[query] = bridged(cosines[query, kept], theirs, weighted=settings.weighted)
        return means, present


@dataclass(frozen=True)
class _OwnRows:
    """Finds the queries of a table among an index's rows."""

    index: Index
    has_ids: bool
    strict: bool

    def share_ids(self, role: str) -> bool:
        return self.has_ids and self.index.manifest["has_ids"][role]

    def find(self, role: str, batch: Batch, by: Modality) -> list[int | None]:
        gallery = self.index.galleries[role]
        rows = [gallery.row_of.get(product.id) for product in batch.products]
        if self.share_ids(role):
            return rows
        # Row numbers that stand in for ids match by chance, so the content has to match too.
        return [
            row
            if row is not None and gallery.column("key", [row]) == [key]
            else (gallery.row_of_key.get(key) if self.strict else None)
            for row, key in zip(rows, batch.keys(by), strict=True)
        ]
