"""Tables that the product writes: CSV that is safe in a spreadsheet, and verbatim Parquet and JSON Lines."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing
from pmtl_lightning.threads import chunks

OPENINGS = "=+-@\t\r"
FORMULA = re.compile(rf"(?!-\d+(\.\d+)?\Z)[{re.escape(OPENINGS)}]")
PARQUET_GROUP_ROWS = 8192


def write_table(path: Path, columns: Mapping[str, type], rows: Iterable[Sequence[Any]]) -> None:
    """Stream rows into a file, which appears only when it is whole. The suffix picks the format."""
    writer = writer_for(path)
    with replacing(path) as draft:
        writer(draft, columns, rows)


def writer_for(path: Path) -> Callable[..., None]:
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise InputError(f"Cannot write {path}: name a file that ends in {', '.join(WRITERS)}.")
    return WRITERS[path.suffix.lower()]


def _csv(path: Path, columns: Mapping[str, type], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(
            [_as_text(cell) if cell and isinstance(cell, str) and cell[0] in OPENINGS else cell for cell in row]
            for row in rows
        )


def _as_text(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) else cell


def without_apostrophe(cell: str) -> str:
    """A cell as it was before it went into one of these CSV files."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell[1:]) else cell


def _json_lines(path: Path, columns: Mapping[str, type], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            file.write(json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) + "\n")


def _parquet(path: Path, columns: Mapping[str, type], rows: Iterable[Sequence[Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {str: pa.string(), float: pa.float64(), int: pa.int64(), bytes: pa.binary()}
    schema = pa.schema({name: types[kind] for name, kind in columns.items()})
    with pq.ParquetWriter(path, schema) as writer:
        for group in chunks(rows, PARQUET_GROUP_ROWS):
            writer.write_table(pa.table([list(column) for column in zip(*group, strict=True)], schema=schema))


WRITERS = {".csv": _csv, ".parquet": _parquet, ".jsonl": _json_lines}
