"""Files of any supported format, as one stream of rows under a header."""

import csv
import json
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pmtl_lightning.catalog.column_names import plain_name, squeezed
from pmtl_lightning.catalog.findings import Finding
from pmtl_lightning.catalog.storage import local_copy, parent
from pmtl_lightning.catalog.text_files import encoding_of, read_lines, reading_file
from pmtl_lightning.config import Location
from pmtl_lightning.errors import InputError

Line = tuple[int, Sequence[Any]]

MAX_FIELD_CHARACTERS = 1_000_000
MAX_WORKBOOK_BYTES = 1 << 30
HEADER_SEARCH_ROWS = 30
DELIMITERS = ",;\t|"
PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"}


@dataclass(frozen=True)
class Table:
    """`rows()` starts a new pass, and yields each row with its line number. Photos are relative to `folder`."""

    name: str
    header: list[str]
    rows: Callable[[], Iterator[Line]]
    folder: Location
    findings: Sequence[Finding] = ()
    delimiter: str | None = None


def open_table(path: Location, expected: Collection[str]) -> Table:
    """Open a table. The `expected` column names tell its header from a title above it."""
    if isinstance(path, str):
        return replace(open_table(local_copy(path), expected), name=path, folder=parent(path))
    path = path.absolute()
    if not path.exists():
        raise InputError(f"The table {path} does not exist.")
    expected = {squeezed(name) for name in expected}
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with reading_file(path):
        if path.is_dir():
            files = sorted(folder / name for folder, names in visible_folders(path) for name in names)
            parts = [file for file in files if file.suffix.lower() == ".parquet"]
            return _parquet(path, parts) if parts else _photo_tree(path, files)
        if suffix in (".parquet", ".pq"):
            return _parquet(path, [path])
        if suffix in (".xlsx", ".xlsm"):
            return _workbook(path, expected)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _json_lines(path)
        return _delimited(path, expected)


def table_of_records(records: Sequence[Mapping[str, Any]], name: str = "the rows") -> Table:
    header = list(dict.fromkeys(chain.from_iterable(records)))

    def rows() -> Iterator[Line]:
        return ((line, [record.get(key) for key in header]) for line, record in enumerate(records, 1))

    return Table(name, [str(key) for key in header], rows, Path.cwd())


def side_by_side(table: Table, extra: Table) -> Table:
    """The table with the columns of another that has the same rows in the same order, such as a file of labels."""
    keyed = plain_name(table.header[0]) == plain_name(extra.header[0])

    def rows() -> Iterator[Line]:
        for own, other in zip_longest(table.rows(), extra.rows()):
            if own is None or other is None or (keyed and own[1][0] != other[1][0]):
                where = f"line {own[0]}" if own else "its end"
                raise InputError(f"{extra.name} does not have the rows of {table.name}: they part at {where}.")
            yield own[0], [*own[1], *[""] * (len(table.header) - len(own[1])), *other[1][keyed:]]

    return replace(table, header=[*table.header, *extra.header[keyed:]], rows=rows)


def _is_blank(cells: Iterable[Any]) -> bool:
    for cell in cells:  # noqa: SIM110 - this runs for every row, and a generator takes four times as long
        if cell.strip() if isinstance(cell, str) else cell is not None:
            return False
    return True


def _likeness(cells: Sequence[Any], expected: Collection[str]) -> tuple[int, int]:
    """How much a row looks like the header: its known names, and then its distinct values."""
    names = {squeezed(cell) for cell in cells if not _is_blank([cell])}
    return sum(name in expected for name in names), len(names)


def _under_header(path: Path, reading: Callable[[], Iterator[Line]], expected: Collection[str]) -> Table | None:
    """The rows below the likeliest header near the top, or None if there is no row at all."""

    def filled() -> Iterator[Line]:
        return (row for row in reading() if not _is_blank(row[1]))

    top: list[Line] = []
    try:
        top.extend(islice(filled(), HEADER_SEARCH_ROWS))
    except InputError:  # quotes make no sense under a wrong delimiter; under the right one, this comes up again
        if not top:
            raise
    if not top:
        return None
    likeness = [_likeness(cells, expected) for _, cells in top]
    place = likeness.index(max(likeness))
    if not likeness[place][0]:
        # With no name to go by, a wide row further down is more likely a broken row than the header.
        place = next((at for at, (_, values) in enumerate(likeness) if values > 1), 0)
    header = [str(cell).strip() for cell in top[place][1]]
    above = [Finding("above_header", line, "") for line, _ in top[:place]]
    return Table(str(path), header, lambda: islice(filled(), place + 1, None), path.parent, above)


def _without_padding(table: Table) -> Table:
    """Drop the empty fields that end most lines, so that a row which spills into them has too many fields."""
    width = max((position + 1 for position, name in enumerate(table.header) if name), default=0)
    sample = [cells for _, cells in islice(table.rows(), HEADER_SEARCH_ROWS)]
    padded = Counter(len(cells) for cells in sample if len(cells) > width and _is_blank(cells[width:]))
    usual, count = padded.most_common(1)[0] if padded else (0, 0)
    longest = max(len(table.header), usual * (count > len(sample) / 2))
    if longest == width or sum(not _is_blank(cells[width:]) for cells in sample) > len(sample) / 2:
        return table

    def rows() -> Iterator[Line]:
        for line, cells in table.rows():
            yield line, cells[:width] if len(cells) <= longest and _is_blank(cells[width:]) else cells

    return replace(table, header=table.header[:width], rows=rows)


def _delimited(path: Path, expected: Collection[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    encoding = encoding_of(path)

    def rows(delimiter: str) -> Iterator[Line]:
        # Without `strict`, one stray quote would swallow the rows after it.
        reader = csv.reader(read_lines(path, encoding), delimiter=delimiter, skipinitialspace=True, strict=True)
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

    tables, errors = [], []
    for delimiter in sorted(DELIMITERS, key=lambda mark: mark != ("\t" if ".tsv" in path.name.lower() else ",")):
        try:
            if table := _under_header(path, partial(rows, delimiter), expected):
                tables.append(replace(table, delimiter=delimiter))
        except InputError as error:
            errors.append(error)
    if not tables:
        raise errors[0] if errors else InputError(f"{path} is empty.")
    return _without_padding(max(tables, key=lambda table: _likeness(table.header, expected)))


def _workbook(path: Path, expected: Collection[str]) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InputError(f"{path} unpacks to over the limit of {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
    try:
        book = CalamineWorkbook.from_path(path)
        cells = {name: _cells(book.get_sheet_by_name(name, load_merged_cells=True)) for name in book.sheet_names}
    except CalamineError as error:
        raise ValueError(error) from error
    sheets = {
        name: table
        for name, own in cells.items()
        if (table := _under_header(path, partial(enumerate, own, 1), expected))
    }
    if not sheets:
        raise InputError(f"{path} is empty.")
    best = max(sheets.values(), key=lambda table: _likeness(table.header, expected))
    names = [plain_name(name) for name in best.header]
    alike = []
    findings: list[Finding] = []
    for title, sheet in sheets.items():
        own = [plain_name(name) for name in sheet.header]
        if set(filter(None, own)) == set(filter(None, names)):
            alike.append((sheet, [own.index(name) if name else 0 for name in names]))
            findings += sheet.findings
        elif _likeness(sheet.header, expected)[0] > 1:
            findings.append(Finding("other_sheet", 1, "", title))

    def rows() -> Iterator[Line]:
        return ((line, [row[position] for position in order]) for sheet, order in alike for line, row in sheet.rows())

    return replace(best, rows=rows, findings=findings)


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
    encoding = encoding_of(path)

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(read_lines(path, encoding), 1):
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

    def rows() -> Iterator[Line]:
        return ((line, [*map(record.get, header)]) for line, record in records())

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
            with reading_file(part), pq.ParquetFile(part, buffer_size=1 << 20, pre_buffer=False) as file:
                for batch in file.iter_batches(batch_size=256):
                    columns = batch.to_pydict()
                    yield from zip(
                        *(columns.get(name) or [constants.get(name)] * len(batch) for name in header), strict=True
                    )

    return Table(str(path), header, lambda: enumerate(cells(), 1), path.parent)


def visible_folders(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names of its files. Links are followed."""
    hidden = (".", "__MACOSX", "_temporary")
    for folder, below, names in os.walk(top, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}  # a link to one of these would never end
        below[:] = [name for name in below if not name.startswith(hidden) and (here / name).resolve() not in above]
        yield here, [name for name in names if not name.startswith(hidden)]


def _photo_tree(folder: Path, files: Sequence[Path]) -> Table:
    photos = [path.relative_to(folder) for path in files if path.suffix.lower() in PHOTO_SUFFIXES]
    others = [Finding("not_a_photo", 0, "", str(path)) for path in files if path.suffix.lower() not in PHOTO_SUFFIXES]
    if not photos:
        raise InputError(f"The folder {folder} holds neither Parquet files nor photos.")

    def rows() -> Iterator[Line]:
        for line, photo in enumerate(photos, 1):
            yield line, (photo.as_posix(), photo, list(photo.parts[:-1]))

    return Table(str(folder), ["id", "image", "category"], rows, folder, others)
