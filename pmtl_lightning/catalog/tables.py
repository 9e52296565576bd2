"""Files of any supported format, as one stream of rows under a header."""

import csv
import gzip
import json
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from pmtl_lightning.errors import InputError

Row = tuple[int, Sequence[Any]]

MAX_FIELD_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 8_000_000
MAX_WORKBOOK_BYTES = 1 << 30
HEADER_SEARCH_ROWS = 30
DELIMITERS = ",;\t|"
PHOTO_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"}


@dataclass(frozen=True)
class Table:
    """`rows()` starts a new pass, and yields each row with its line number. Photos are relative to `folder`."""

    name: str
    header: list[str]
    rows: Callable[[], Iterator[Row]]
    folder: Path
    lines_above_header: Sequence[int] = ()


def plain_name(name: object) -> str:
    """A column's name without the differences that do not count."""
    return " ".join(str(name).replace("_", " ").casefold().split())


def open_table(path: Path, expected: Collection[str]) -> Table:
    """Open a table. The `expected` column names tell its header from a title above it."""
    path = path.expanduser().absolute()
    if not path.exists():
        raise InputError(f"The table {path} does not exist.")
    expected = {plain_name(name) for name in expected}
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with _reading(path):
        if path.is_dir():
            parts = _visible_files(path, {".parquet"})
            return _parquet(path, parts) if parts else _photo_tree(path)
        if suffix in (".parquet", ".pq"):
            return _parquet(path, [path])
        if suffix in (".xlsx", ".xlsm"):
            return _workbook(path, expected)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _json_lines(path)
        return _delimited(path, expected)


def table_of_records(records: Sequence[Mapping[str, Any]], name: str = "the rows") -> Table:
    header = list(dict.fromkeys(chain.from_iterable(records)))

    def rows() -> Iterator[Row]:
        return ((line, [record.get(key) for key in header]) for line, record in enumerate(records, 1))

    return Table(name, [str(key) for key in header], rows, Path.cwd())


def side_by_side(table: Table, extra: Table) -> Table:
    """The table with the columns of another that has the same rows in the same order, such as a file of labels."""
    keyed = plain_name(table.header[0]) == plain_name(extra.header[0])

    def rows() -> Iterator[Row]:
        for own, other in zip_longest(table.rows(), extra.rows()):
            if own is None or other is None or (keyed and own[1][0] != other[1][0]):
                where = f"line {own[0]}" if own else "its end"
                raise InputError(f"{extra.name} does not have the rows of {table.name}: they part at {where}.")
            yield own[0], [*own[1], *[""] * (len(table.header) - len(own[1])), *other[1][keyed:]]

    return replace(table, header=[*table.header, *extra.header[keyed:]], rows=rows)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file in UTF-8, UTF-16 with a BOM, or Windows-1252, gzipped or not."""
    with _reading(path), _open_text(path, _encoding(path)) as file:
        lines = _bounded_lines(file, path)
        yield next(lines, "").removeprefix("\ufeff")
        yield from lines


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path} is not text in one encoding ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _open_text(path: Path, encoding: str) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{path}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters a line.")
        yield line


def _encoding(path: Path) -> str:
    # Only a line that is not ASCII tells the encodings apart, and the first one may come late.
    with _open_text(path, "latin-1") as file:
        sample = next((line for line in _bounded_lines(file, path) if not line.isascii()), "").encode("latin-1")
    if not sample:
        return "utf-8"
    from bs4 import UnicodeDammit

    whole_units = sample + b"\n" * (len(sample) % 2)  # UTF-16 needs an even count of bytes
    return UnicodeDammit(whole_units, user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"


def _is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _under_header(path: Path, readings: Sequence[Callable[[], Iterator[Row]]], expected: Collection[str]) -> Table:
    """Of several ways to read a file (delimiters, sheets), take the one with the likeliest header near its top."""

    def filled(reading: Callable[[], Iterator[Row]]) -> Iterator[Row]:
        return (row for row in reading() if not _is_blank(row[1]))

    def likeness(cells: Sequence[Any]) -> tuple[int, int]:
        names = {plain_name(cell) for cell in cells if not _is_blank([cell])}
        return sum(name in expected for name in names), len(names)

    tops: list[list[Row]] = []
    errors = []
    for reading in readings:
        tops.append([])
        try:
            tops[-1].extend(islice(filled(reading), HEADER_SEARCH_ROWS))
        except InputError as error:  # quotes make no sense under the wrong delimiter
            errors.append(error)
    candidates = [(way, place) for way, top in enumerate(tops) for place in range(len(top))]
    if not candidates:
        raise errors[0] if errors else InputError(f"{path} is empty.")
    way, place = max(candidates, key=lambda at: likeness(tops[at[0]][at[1]][1]))
    if not likeness(tops[way][place][1])[0]:
        # With no name to go by, a wide row further down is more likely a broken row than the header.
        place = next((at for at, row in enumerate(tops[way]) if likeness(row[1])[1] > 1), 0)
    header = [str(cell).strip() for cell in tops[way][place][1]]
    below = [cells for _, cells in tops[way][place + 1 :]]
    if below and all(len(cells) == len(header) + 1 and _is_blank(cells[-1:]) for cells in below):
        header.append("")  # every row ends in a delimiter, but the header does not
    above = [line for line, _ in tops[way][:place]]
    return Table(str(path), header, lambda: islice(filled(readings[way]), place + 1, None), path.parent, above)


def _delimited(path: Path, expected: Collection[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))

    def rows(delimiter: str) -> Iterator[Row]:
        # Without `strict`, one stray quote would swallow the rows after it.
        reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line}: {error}. A field that starts with a quote must end with one, "
                f'write its own quotes as "", and stay within {MAX_FIELD_CHARACTERS:,} characters.'
            ) from None

    return _under_header(path, [partial(rows, delimiter) for delimiter in DELIMITERS], expected)


def _workbook(path: Path, expected: Collection[str]) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"{path} unpacks to over the limit of {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
    try:
        book = CalamineWorkbook.from_path(path)
        sheets = [_cells(book.get_sheet_by_name(name, load_merged_cells=True)) for name in book.sheet_names]
    except CalamineError as error:
        raise ValueError(error) from error
    return _under_header(path, [partial(enumerate, sheet, 1) for sheet in sheets], expected)


def _cells(sheet: Any) -> list[list[Any]]:
    """A cell that is merged down several rows, as a category often is, belongs to each of them."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _json_lines(path: Path) -> Table:
    # Numbers stay as they were typed, so that the label 1.10 is not 1.1.
    decode = json.JSONDecoder(parse_float=str, parse_int=str).decode

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(read_lines(path), 1):
            if not text.strip():
                continue
            try:
                record = decode(text)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise InputError(f"{path}, line {line}: JSON Lines needs one whole object a line ({cause}).") from None
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {line}: JSON Lines needs one object a line, not an array or a value.")
            yield line, record

    header = list(dict.fromkeys(key for _, record in records() for key in record))
    if not header:
        raise InputError(f"{path} is empty.")

    def rows() -> Iterator[Row]:
        return ((line, [*map(record.get, header)]) for line, record in records() if not _is_blank(record.values()))

    return Table(str(path), header, rows, path.parent)


def _parquet(path: Path, parts: list[Path]) -> Table:
    import pyarrow.parquet as pq

    # Folders named `column=value` hold a column. Its values are taken as text, since 007 may be a label.
    partitions = [
        dict(name.split("=", 1) for name in part.relative_to(path).parts[:-1] if "=" in name) for part in parts
    ]
    stored = [name for part in parts for name in pq.read_schema(part).names]
    header = list(dict.fromkeys([*stored, *chain.from_iterable(partitions)]))

    def cells() -> Iterator[Sequence[Any]]:
        for part, partition in zip(parts, partitions, strict=True):
            constants = {key: unquote(text) for key, text in partition.items() if text != "__HIVE_DEFAULT_PARTITION__"}
            with _reading(part), pq.ParquetFile(part, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(batch_size=256):
                    columns = batch.to_pydict()
                    yield from zip(
                        *(columns.get(name) or [constants.get(name)] * len(batch) for name in header), strict=True
                    )

    def rows() -> Iterator[Row]:
        return (row for row in enumerate(cells(), 1) if not _is_blank(row[1]))

    return Table(str(path), header, rows, path.parent)


def _visible_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    def hidden(path: Path) -> bool:
        return any(part.startswith((".", "__MACOSX", "_temporary")) for part in path.relative_to(folder).parts)

    return sorted(
        path for path in folder.rglob("*") if path.suffix.lower() in suffixes and path.is_file() and not hidden(path)
    )


def _photo_tree(folder: Path) -> Table:
    photos = [path.relative_to(folder) for path in _visible_files(folder, PHOTO_SUFFIXES)]
    if not photos:
        raise InputError(f"The folder {folder} holds neither Parquet files nor photos.")

    def rows() -> Iterator[Row]:
        for line, photo in enumerate(photos, 1):
            yield line, (photo.as_posix(), photo, list(photo.parts[:-1]))

    return Table(str(folder), ["id", "image", "category"], rows, folder)
