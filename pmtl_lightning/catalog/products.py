"""A table's rows as products, through a mapping of its columns."""

import io
import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog import storage
from pmtl_lightning.catalog.column_names import lookalike, plain_name
from pmtl_lightning.catalog.findings import Finding
from pmtl_lightning.catalog.tables import MAX_FIELD_CHARACTERS, Table, open_table, side_by_side, visible_folders
from pmtl_lightning.catalog.text import clean
from pmtl_lightning.config import URL, Columns, Location
from pmtl_lightning.errors import InputError
from pmtl_lightning.taxonomy import MAX_DEPTH, Node

Photo = str | bytes

STANDARD = Columns()
TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")
LEVEL_SEPARATOR = re.compile(r"->|>>|>|&gt;")
PHOTO_SEPARATOR = re.compile(r"[,;|\n]")
URL_SEPARATOR = re.compile(rf"{PHOTO_SEPARATOR.pattern}(?=[ \t]{{0,9}}(?:{URL.pattern}|\Z))")  # URLs have commas too


@dataclass(slots=True)
class Product:
    """One row. Its texts are as the table has them; `texts` cleans them."""

    line: int
    id: str
    title: str = ""
    details: tuple[str, ...] = ()
    photos: tuple[Photo, ...] = ()
    label: Node = ()
    group: str = ""
    split: str = ""
    flaws: list[str] = field(default_factory=list)
    parent: Node = ()  # a node that the product is known to be below
    segment: str = ""  # its value in the column that an evaluation is split by

    @property
    def malformed(self) -> bool:
        return "too_many_fields" in self.flaws

    def texts(self) -> tuple[str, str]:
        """The title, and the rest of the text, as models read them."""
        return clean(self.title), clean(" ".join(self.details))


def cell_text(cell: Any) -> str:
    """Only an empty cell is missing. A whole number that a spreadsheet or a DataFrame made a float has no `.0`."""
    if isinstance(cell, str):
        # JSON and file names can hold halves of characters, which no output could store.
        return (
            cell.strip()
            if cell.isascii() or cell.isprintable()
            else cell.encode(errors="backslashreplace").decode().strip()
        )
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, list | tuple):
        return " ".join(map(cell_text, cell))
    return cell.decode(errors="replace").strip() if isinstance(cell, bytes) else str(cell)


@lru_cache(maxsize=1 << 16)
def split_path(text: str, separator: str | None = None) -> Node:
    names = text.split(separator) if separator else LEVEL_SEPARATOR.split(text)
    names = [unicodedata.normalize("NFC", name.strip()) for name in names]
    return tuple(names[1:] if not names[0] else names)


def split_either(text: str, separator: str | None) -> Node:
    """A path as the catalog writes it, or as `predict` does."""
    return split_path(text, separator and (separator if separator in text else " > "))


def split_photos(cell: Any, locate: Callable[[str], str]) -> list[Photo]:
    """The photos in one cell. `locate` turns a name into a path or a URL."""
    if isinstance(cell, str):
        return _named_photos(cell_text(cell), locate)
    if isinstance(cell, bytes | bytearray):
        return [bytes(cell)] if cell else []
    if isinstance(cell, dict):  # as Hugging Face data sets store an image
        return split_photos(cell.get("bytes") or cell.get("path"), locate)
    if isinstance(cell, list | tuple):
        return [photo for item in cell for photo in split_photos(item, locate)]
    if hasattr(cell, "getexif"):  # a Pillow image, from Python
        encoded = io.BytesIO()
        cell.save(encoded, "TIFF" if cell.mode == "CMYK" else "PNG", exif=cell.getexif())
        return [encoded.getvalue()]
    return _named_photos(cell_text(cell), locate)


def _named_photos(text: str, locate: Callable[[str], str]) -> list[Photo]:
    if not PHOTO_SEPARATOR.search(text):
        return [locate(text)] if text else []
    names = [text]
    if URL.match(text):
        names = URL_SEPARATOR.split(text)
    elif not storage.is_file(locate(text)):
        names = PHOTO_SEPARATOR.split(text)
    return [locate(name) for name in map(str.strip, names) if name]


def named_columns(columns: Columns) -> list[str]:
    """Every column name that a table read through this mapping may have."""
    names = [columns.id, columns.title, columns.description, columns.group, columns.split, *columns.text]
    names += columns.category + [name for image in columns.image for name in TEMPLATE_FIELD.findall(image) or [image]]
    return [name for name in names if name] + (named_columns(STANDARD) if columns != STANDARD else [])


def is_fetched(photo: Photo) -> bool:
    return isinstance(photo, bytes | storage.Remote) or not URL.match(photo)


def open_products(path: Location, columns: Columns) -> Table:
    return open_table(path, named_columns(columns))


class ProductReader:
    """Streams a table's products. With `labels` off, the category, group and split columns are never looked at.
    With None, they are read if they are there.

    In training (`strict`), a column that the config names must exist. A model that predicts makes do with what is
    there, and takes the standard column where the table lacks the mapped one. A URL is fetched only under `root`, or
    else beside a table that is in storage itself. With `content` off, ids and labels are enough.
    """

    def __init__(
        self,
        table: Table,
        columns: Columns,
        *,
        labels: bool | None,
        strict: bool = False,
        root: str | None = None,
        content: bool = True,
    ) -> None:
        if (
            labels
            and columns.labels_file
            and not {*map(plain_name, table.header)} & {"category", *map(plain_name, columns.category)}
        ):
            table = side_by_side(table, open_products(storage.joined(table.folder, columns.labels_file), columns))
        self.table, self.separator, self.strict = table, columns.separator, strict
        self.root = root or (table.folder if isinstance(table.folder, str) else None)
        self.folders: list[Path] = []  # that `**/` has looked in
        self.files: dict[str, dict[str, list[str]]] = {}
        self.positions: dict[str, list[int]] = {}
        for position, name in enumerate(table.header):
            self.positions.setdefault(plain_name(name), []).append(position)
        self.id = self._locate("id", columns.id)
        self.title = self._locate("title", columns.title)
        self.details = self._locate("text", *columns.text) + self._locate("description", columns.description)
        self.images = self._image_templates(columns.image)
        mapped = all(plain_name(name) in self.positions for name in columns.category)
        labelled = (mapped or "category" in self.positions) if labels is None else labels
        self.category = self._locate("category", *columns.category) if labelled else []
        self.group = self._locate("group", columns.group) if labels is not False else []
        self.split = self._locate("split", columns.split) if labels else []
        found = {"id": self.id, "title": self.title, "description": self.details, "image": self.images}
        absent = [role for role in found if not found[role] and getattr(columns, role) == getattr(STANDARD, role)]
        alike = {role: other for role in absent if (other := lookalike(role, table.header))}
        self.unmapped = [
            Finding("unmapped_column", 1, "", f"'{name}' may be the {role}") for role, name in alike.items()
        ]
        if content and not (self.title or self.details or self.images):
            raise self.lacks("'title' or 'image'" if columns.image else "'title', and only text is read,")
        if "title" in alike and strict:
            raise self.lacks("'title'")
        if labels and not self.category:
            raise self.lacks(" or ".join(f"'{name}'" for name in columns.category or ["category"]))
        if not columns.category or any(plain_name(name) not in self.positions for name in columns.category):
            self.separator = None  # the standard column stands in, and it has the standard separator
        self.split_answer = partial(split_either, separator=columns.separator)
        self.split_label = partial(split_path, separator=self.separator) if content else self.split_answer
        self.parent: list[int] = []
        self.segment: list[int] = []

    def column(self, name: str | None) -> list[int]:
        """The position of a column that an option names."""
        if name is not None and plain_name(name) not in self.positions:
            raise InputError(f"There is no column '{name}' in {self.table.name}. {self._listing()}")
        return self._locate("", name)

    def _listing(self) -> str:
        return f"Its columns are: {', '.join(name for name in self.table.header if name)}."

    def lacks(self, names: str) -> InputError:
        return InputError(
            f"There is no column {names} in {self.table.name}. {self._listing()} "
            "`pmtl-stage init TABLE` proposes a mapping for other names."
        )

    def _locate(self, role: str, *wanted: str | None) -> list[int]:
        names = [name for name in wanted if name]
        missing = [name for name in names if plain_name(name) not in self.positions]
        partly_there = any(plain_name(name) != role for name in names if name not in missing)
        if missing and role != "text" and role in self.positions and not (self.strict or partly_there):
            names = [role]
        elif missing and missing != [role] and (self.strict or role == "category"):
            raise self.lacks(f"'{missing[0]}'")
        found = [self.positions[plain_name(name)] for name in names if plain_name(name) in self.positions]
        for positions in found:
            if len(positions) > 1:
                name = self.table.header[positions[0]]
                raise InputError(f"{self.table.name} has {len(positions)} columns named '{name}'. Rename all but one.")
        return [positions[0] for positions in found]

    def _image_templates(self, images: Sequence[str]) -> list[tuple[list[str], list[int]]]:
        """For each source of photos, the literal parts of its template and the columns that go between them."""
        templates = []
        for image in images:
            parts = TEMPLATE_FIELD.split(image) if TEMPLATE_FIELD.search(image) else ["", image, ""]
            if all(plain_name(name) in self.positions for name in parts[1::2]):
                templates.append((parts[::2], self._locate("image", *parts[1::2])))
            elif self.strict:
                self._locate("image", *parts[1::2])
        standard = self.positions.get("image", [])[:1]
        has_own = any(literals == ["", ""] or set(standard) & set(used) for literals, used in templates)
        if images and standard and not self.strict and not has_own:
            templates.insert(0, (["", ""], standard))
        return templates

    def __iter__(self) -> Iterator[Product]:
        width = len(self.table.header)
        for number, (line, cells) in enumerate(self.table.rows(), 1):
            if len(cells) > width:
                # Any field but the first may have been shifted.
                row_id = cell_text(cells[0]) if self.id == [0] else "" if self.id else str(number)
                yield Product(line, row_id, flaws=["too_many_fields"])
            elif len(cells) < width:
                yield self._product(number, line, [*cells, *[""] * (width - len(cells))], ["too_few_fields"])
            else:
                yield self._product(number, line, cells, ["stray_quote"] * self._holds_rows(cells))

    def _holds_rows(self, cells: Sequence[Any]) -> bool:
        """Whether two stray quotes made one field of several lines, each with as many delimiters as a row has."""
        delimiter, per_row = self.table.delimiter, len(cells) - 1
        for cell in cells if delimiter and per_row else ():
            if "\n" in cell and cell.count(delimiter) == per_row * cell.count("\n"):
                inner = cell.split("\n")[1:-1]
                if (delimiter == "\t" or len(inner) > 1) and all(line.count(delimiter) == per_row for line in inner):
                    return True
        return False

    def _product(self, number: int, line: int, cells: Sequence[Any], flaws: list[str]) -> Product:
        def text(position: int) -> str:
            if len(value := cell_text(cells[position])) > MAX_FIELD_CHARACTERS:
                limit = f"over the limit of {MAX_FIELD_CHARACTERS:,} characters"
                raise InputError(f"{self.table.name}, line {line}: '{self.table.header[position]}' is {limit}.")
            return value

        product = Product(line, text(self.id[0]) if self.id else str(number), flaws=flaws)
        product.details = tuple(map(text, self.details))
        for literals, positions in self.images:
            if cells[positions[-1]] != "":
                product.photos += tuple(self._photos(literals, positions, cells))
        if self.title:
            product.title = text(self.title[0])
        if self.category:
            product.label = self._path(line, [cells[own] for own in self.category], flaws, self.split_label)
        if self.parent:
            product.parent = self._path(line, [cells[own] for own in self.parent], [], self.split_answer)
        if self.group:
            product.group = text(self.group[0])
        if self.split:
            product.split = text(self.split[0])
        if self.segment:
            product.segment = text(self.segment[0])
        return product

    def _photos(self, literals: list[str], positions: list[int], cells: Sequence[Any]) -> list[Photo]:
        prefix = literals[0]
        for position, literal in zip(positions[:-1], literals[1:], strict=False):
            prefix += cell_text(cells[position]) + literal

        def locate(name: str) -> str:
            path = name if URL.match(name) else prefix + name + literals[-1]
            if URL.match(path):
                return storage.allowed(path, self.root)
            if "**/" in literals[0]:
                return self._anywhere(*path.split("**/", 1))
            path = path.replace("\\", "/")
            if isinstance(self.table.folder, str):  # a table in storage names no file of this machine
                store, _, folder = self.table.folder.partition("://")
                return storage.allowed(f"{store}://{posixpath.normpath(f'{folder}/{path}')}", self.root)
            return os.path.join(self.table.folder, path)  # noqa: PTH118

        return split_photos(cells[positions[-1]], locate)

    def _anywhere(self, above: str, below: str) -> str:
        """The first file under the folder `above` whose path ends in `below`."""
        if isinstance(self.table.folder, str):
            raise InputError("`**/` in a photo's template works on a disk, and not in storage. Name the folders.")
        top = self.table.folder / above
        if above not in self.files:
            self.files[above] = by_name = dict[str, list[str]]()
            self.folders.append(top)
            for folder, names in sorted(visible_folders(top)):
                self.folders.append(folder)
                for name in names:
                    by_name.setdefault(name, []).append(f"{folder}/{name}")
        named = self.files[above].get(posixpath.basename(below), ())
        return next((path for path in named if path.endswith(f"/{below}")), f"{top}/{below}")

    def _path(self, line: int, values: Sequence[Any], flaws: list[str], split: Callable[[str], Node]) -> Node:
        if len(values) == 1 and not isinstance(values[0], list | tuple):
            names = split(cell_text(values[0]))
        else:
            levels = values[0] if len(values) == 1 else values
            names = tuple(unicodedata.normalize("NFC", cell_text(level)) for level in levels)
        if "" in names:
            if any(names[names.index("") :]):
                flaws.append("gap_in_path")
            names = names[: names.index("")]
        if len(names) > MAX_DEPTH:
            raise InputError(f"{self.table.name}, line {line}: {len(names)} levels are over the limit of {MAX_DEPTH}.")
        return names
