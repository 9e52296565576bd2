"""A model and an index behind the batcher: from messages to products, and from answers to messages."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from pmtl_lightning.catalog.column_names import plain_name
from pmtl_lightning.catalog.products import Product, cell_text, split_either
from pmtl_lightning.config import Ask, Modality, Search
from pmtl_lightning.errors import InputError, unknown_name
from pmtl_lightning.model.answers import NO_PATH, Answer, named
from pmtl_lightning.model.model import Model
from pmtl_lightning.server.batching import Batcher
from pmtl_lightning.server.guard import Metrics
from pmtl_lightning.server.messages import Item, Query, Scope, Words

if TYPE_CHECKING:
    from pmtl_lightning.search.index import Index


class Service:
    def __init__(self, model: Model, index: Index | None, queue: int) -> None:
        self.model, self.index, self.metrics = model, index, Metrics()
        self.batcher = Batcher(queue, model.batch_rows, self.metrics.batches.observe)
        self.metrics.waiting.set_function(lambda: self.batcher.waiting)
        self.text_columns = [plain_name(name) for name in model.columns.text]
        # Compiled code and lazy imports load now, not in the first client's time.
        self.batcher.thread.submit(model.answer_together, [Product(0, "", "warm up")], Ask(min_precision=0.9)).result()
        if index:
            self.batcher.thread.submit(index.warm_up).result()

    def product(self, words: Words, *images: bytes | None) -> Product:
        others = {plain_name(name): text for name, text in words.text.items()} if isinstance(words, Item) else {}
        for name in others.keys() - set(self.text_columns):
            if self.text_columns:
                raise unknown_name("text column", name, self.text_columns)
            raise InputError(f"The model was trained with no further text column, such as '{name}'.")
        details = tuple(map(cell_text, [*map(others.get, self.text_columns), words.description]))
        parent = (
            tuple(takewhile(bool, split_either(words.parent, self.model.columns.separator))) if words.parent else ()
        )
        return Product(0, words.id or "", cell_text(words.title), details, tuple(filter(None, images)), parent=parent)

    async def predict(self, products: Sequence[Product], asked: Ask) -> list[dict[str, Any]]:
        ask = Ask(min_precision=asked.min_precision, top_k=asked.top_k)
        work = partial(self.model.answer_together, ask=ask)
        answers = await self.batcher.submit(ask, work, products) if products else []
        return [self._prediction(answer, ask) for answer in answers]

    def _prediction(self, answer: Answer, ask: Ask) -> dict[str, Any]:
        taxonomy, (path, confidence) = self.model.taxonomy, answer.paths[0] if answer.paths else NO_PATH
        message = {"id": answer.id, **named("category", path, taxonomy), "confidence": confidence, "note": answer.note}
        if confidence is not None:
            self.metrics.confidence.observe(confidence)
        if ask.min_precision:
            message |= named("safe_category", answer.safe, taxonomy)
        if answer.shortfall:
            message["shortfall"] = answer.shortfall
        if ask.top_k > 1:
            message["top"] = [named("category", own, taxonomy) | {"confidence": chance} for own, chance in answer.paths]
        return message

    async def search(self, queries: Sequence[Query], scope: Scope) -> list[dict[str, Any]]:
        if any(sum(given is not None for given in (own.text, own.image, own.id)) != 1 for own in queries):
            raise InputError("A query has exactly one of text, image and id.")
        settings = Search(k=scope.k, under=scope.under)
        return await self.batcher.submit(settings, partial(self._found, settings), queries) if queries else []

    def _found(self, settings: Search, queries: list[Query]) -> list[dict[str, Any]]:
        index = self.index
        assert index
        answers = {place: index.answer_id(own.id, settings) for place, own in enumerate(queries) if own.id is not None}
        products: dict[Modality, dict[int, Product]] = {"text": {}, "image": {}}
        for place, own in enumerate(queries):
            if own.text is not None:
                products["text"][place] = Product(0, own.text, own.text)
            elif own.image is not None:
                products["image"][place] = Product(0, "photo", photos=(own.image,))
        for by, found in products.items():
            if found:
                answers.update(zip(found, index.answer_products(list(found.values()), by, settings), strict=True))
        messages = [index.described(answers[place]) for place in range(len(queries))]
        for hit in (hit for message in messages for hit in message["hits"]):
            hit["title"] = index.gallery.column("title", [index.gallery.row_of[hit["id"]]])[0]
        return messages
