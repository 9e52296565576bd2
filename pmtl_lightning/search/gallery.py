"""Products with a vector each, sorted by category. A gallery's folder is written once and never changed."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pmtl_lightning.files import read_json, reading_stored, write_json
from pmtl_lightning.search.vectors import ROWS_AT_ONCE, VECTORS_FILE, Span, Vectors
from pmtl_lightning.taxonomy import Node, commonest_spellings, lineage, node_key, show

ITEMS_FILE, CATEGORIES_FILE, THUMBNAILS_FILE = "items.parquet", "categories.json", "thumbnails.bin"


class Item(NamedTuple):
    """`key` is a digest of what was embedded, and `content` of all that a model reads. `thumbnail` is a byte range."""

    id: str
    title: str
    group: str
    category: Node
    predicted: bool
    key: int
    content: int
    thumbnail: tuple[int, int]


SCHEMA = pa.schema(
    zip(
        Item._fields,
        [*[pa.string()] * 3, pa.list_(pa.string()), pa.bool_(), pa.uint64(), pa.uint64(), pa.list_(pa.int64())],
        strict=True,
    )
)


class Gallery:
    def __init__(self, folder: Path) -> None:
        """Every file is opened now, so that a later update of the index does not disturb this reader."""
        with reading_stored(folder):
            self.vectors, self.table = Vectors(folder), pq.ParquetFile(folder / ITEMS_FILE).read().combine_chunks()
            self.thumbnails = pa.memory_map(str(folder / THUMBNAILS_FILE))
            self.sizes: dict[Node, int] = {tuple(node): size for node, size in read_json(folder / CATEGORIES_FILE)}

    @classmethod
    def write(
        cls, folder: Path, items: Sequence[Item], width: int, read: Callable[[list[int]], Any], before: Self | None
    ) -> Self:
        """`read` gives the vectors of some of the items, by their places. The thumbnails are in the folder already."""
        spelling = commonest_spellings(Counter(item.category for item in items)) | {(): ()}
        order = sorted(range(len(items)), key=lambda place: node_key(items[place].category))
        items = [items[place]._replace(category=spelling[node_key(items[place].category)]) for place in order]
        columns = [[item[field] for item in items] for field in range(len(Item._fields))]
        pq.write_table(pa.table(columns, schema=SCHEMA), folder / ITEMS_FILE)
        write_json(folder / CATEGORIES_FILE, list(Counter(item.category for item in items).items()))
        with (folder / VECTORS_FILE).open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(items), width)}
            np.lib.format.write_array_header_1_0(file, header)
            for start in range(0, len(order), ROWS_AT_ONCE):
                file.write(np.ascontiguousarray(read(order[start : start + ROWS_AT_ONCE]), "<f4").data)
        Vectors.finish(folder, before.vectors if before else None)
        return cls(folder)

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def __bool__(self) -> bool:
        return True

    def column(self, name: str, rows: Sequence[int] | np.ndarray | None = None) -> list[Any]:
        own = self.table[name]
        return list((own if rows is None else own.take(np.asarray(rows, np.int64))).to_pylist())

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {own: row for row, own in enumerate(self.column("id"))}

    @cached_property
    def row_of_key(self) -> dict[int, int]:
        return {key: row for row, key in enumerate(self.column("key"))}

    @cached_property
    def spans(self) -> dict[Node, Span]:
        """The rows at or below each node, by the node's key."""
        spans: dict[Node, Span] = {(): (0, len(self))}
        start = 0
        for category, size in self.sizes.items():
            for node in lineage(node_key(category)):
                spans[node] = (spans.get(node, (start,))[0], start + size)
            start += size
        return spans

    def names(self) -> list[str]:
        return list({show(node): None for category in self.sizes for node in lineage(category)})

    def thumbnail(self, row: int) -> bytes:
        start, size = self.table["thumbnail"][row].as_py()
        return bytes(self.thumbnails.read_at(size, start))
