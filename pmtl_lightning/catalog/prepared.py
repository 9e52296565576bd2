"""A surveyed catalog as the `prepare` stage stores it, and as every later stage reads it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from pmtl_lightning.catalog.row import Row
from pmtl_lightning.files import read_json, write_json
from pmtl_lightning.garbage import seldom_collected
from pmtl_lightning.taxonomy import Taxonomy

TAXONOMY_FILE = "taxonomy.json"
ROWS_AT_ONCE = 16_384
SCHEMA = pa.schema(
    {
        "number": pa.int64(),
        "id": pa.string(),
        "title": pa.string(),
        "details": pa.string(),
        "photo": pa.uint64(),
        "label": pa.list_(pa.string()),
        "side": pa.string(),
        "fold": pa.int8(),
        "group": pa.string(),
    }
)


@dataclass(frozen=True)
class Prepared:
    rows: list[Row]
    taxonomy: Taxonomy

    def save(self, folder: Path) -> None:
        columns = [list(column) for column in zip(*self.rows, strict=True)]
        pq.write_table(pa.table(columns, schema=SCHEMA), folder / "rows.parquet")
        write_json(folder / TAXONOMY_FILE, self.taxonomy.to_json())

    @classmethod
    @seldom_collected()
    def load(cls, folder: Path) -> Self:
        rows: list[Row] = []
        shared: dict[object, Any] = {}  # one object for each label and side, not one for each row
        with pq.ParquetFile(folder / "rows.parquet") as file:
            for columns in map(pa.RecordBatch.to_pydict, file.iter_batches(ROWS_AT_ONCE)):
                columns["label"] = [shared.setdefault(own, own) for own in map(tuple, columns["label"])]
                columns["side"] = [shared.setdefault(own, own) for own in columns["side"]]
                rows += map(Row, *columns.values(), strict=True)
        return cls(rows, Taxonomy.from_json(read_json(folder / TAXONOMY_FILE)))

    def on(self, sides: Collection[str]) -> list[int]:
        """The indexes of the rows on these sides of the split."""
        return [index for index, row in enumerate(self.rows) if row.side in sides]
