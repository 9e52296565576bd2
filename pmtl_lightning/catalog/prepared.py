"""A surveyed catalog as the `prepare` stage stores it, and as every later stage reads it."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from pmtl_lightning.catalog.row import Row
from pmtl_lightning.files import read_json, write_json
from pmtl_lightning.taxonomy import Taxonomy

TAXONOMY_FILE = "taxonomy.json"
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
    def load(cls, folder: Path) -> Self:
        with pq.ParquetFile(folder / "rows.parquet") as file:
            columns = file.read().to_pydict()
        columns["label"] = map(tuple, columns["label"])
        rows = [Row(*values) for values in zip(*columns.values(), strict=True)]
        return cls(rows, Taxonomy.from_json(read_json(folder / TAXONOMY_FILE)))

    def on(self, sides: Collection[str]) -> list[int]:
        """The indexes of the rows on these sides of the split."""
        return [index for index, row in enumerate(self.rows) if row.side in sides]
