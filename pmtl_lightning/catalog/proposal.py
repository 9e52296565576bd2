"""A guess at which column holds what, from the columns' names and a sample of their values."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog.column_names import NAMES, plain_name, squeezed
from pmtl_lightning.catalog.products import cell_text, split_photos
from pmtl_lightning.catalog.tables import PHOTO_SUFFIXES, Table, open_table
from pmtl_lightning.config import URL, Columns, Location

SAMPLE_ROWS = 2000
SAMPLE_PHOTOS = 20
MAX_PHOTO_FOLDERS = 50

NUMBERED_LEVEL = re.compile(r"(?:product)?(?:categor(?:y|ie|ia)|kategorie|cat)?(?:level|lvl|l)?(\d+)(?:name)?")
NUMBERED_IMAGE = re.compile(r"(?:image|img|photo|picture)(?:url|path|file)?(\d+)")
OTHER_SEPARATORS = ("|", "›", "»", "::")  # noqa: RUF001 - not `/`, `,` or `&`, which occur inside names


def propose(path: Location) -> tuple[Columns, Table]:
    table = open_table(path, [name for names in NAMES.values() for name in names.split()])
    return _Proposer(table).columns(), table


class _Proposer:
    def __init__(self, table: Table) -> None:
        self.table = table
        width = len(table.header)
        rows = [
            [*cells, *[""] * (width - len(cells))]
            for _, cells in islice(table.rows(), SAMPLE_ROWS)
            if len(cells) <= width
        ]
        self.cells = {name: [row[position] for row in rows] for position, name in enumerate(table.header)}
        self.filled = {squeezed(name): name for name, cells in self.cells.items() if any(map(_is_filled, cells))}

    def named(self, role: str) -> list[str]:
        return [self.filled[name] for name in NAMES[role].split() if name in self.filled]

    def numbered(self, pattern: re.Pattern[str]) -> list[str]:
        found = [
            (int(match[1]), name)
            for key, name in self.filled.items()
            if (match := pattern.fullmatch(key)) and not key.isdigit()
        ]
        return [name for _, name in sorted(found)]

    def texts(self, name: str) -> list[str]:
        return [cell_text(cell) for cell in self.cells[name]]

    def columns(self) -> Columns:
        category = self.category()
        first = {role: next(iter(self.named(role)), None) for role in ("title", "description", "group", "split")}
        return Columns(
            id=next((name for name in self.named("id") if self.is_key(name)), None),
            text=self.named("text")[:1],
            image=self.images(),
            category=category,
            separator=self.separator(category[0]) if len(category) == 1 else None,
            **first,
        )

    def is_key(self, name: str) -> bool:
        values = [text for text in self.texts(name) if text]
        mostly_filled = len(values) > 0.9 * len(self.cells[name])
        return plain_name(name) == "id" or (mostly_filled and len(set(values)) == len(values))

    def category(self) -> list[str]:
        single = self.named("category")
        paths = [name for name in single if any(">" in text for text in self.texts(name))]
        if paths:
            return paths[:1]
        for levels in (self.numbered(NUMBERED_LEVEL), self.named("levels")):
            if len(levels) > 1:
                return levels
        return single[:1]

    def separator(self, name: str) -> str | None:
        texts = [text for text in self.texts(name) if text]
        if any(">" in text for text in texts):
            return None
        return next((mark for mark in OTHER_SEPARATORS if sum(mark in text for text in texts) > len(texts) / 2), None)

    def images(self) -> list[str]:
        """The columns or the template under which photo files are found. Failing that, the likeliest name."""
        folders = self.photo_folders()
        named = self.named("image")
        for names in [self.numbered(NUMBERED_IMAGE), *([name] for name in named)]:
            for folder in folders:
                if names and self.finds_photos(names[0], folder, ""):
                    return [f"{folder}{{{name}}}" if folder else name for name in names]
        for name in self.named("id"):
            for folder in folders:
                for suffix in sorted(PHOTO_SUFFIXES):
                    if self.finds_photos(name, folder, suffix):
                        return [f"{folder}{{{name}}}{suffix}"]
        return named[:1] or self.numbered(NUMBERED_IMAGE)

    def photo_folders(self) -> list[str]:
        if isinstance(self.table.folder, str):  # storage is not searched
            return []
        with os.scandir(self.table.folder) as entries:
            beside = sorted(entry.name + "/" for entry in entries if entry.is_dir() and not entry.name.startswith("."))
        return ["", *beside[:MAX_PHOTO_FOLDERS]]

    def finds_photos(self, name: str, folder: str, suffix: str) -> bool:
        def locate(file: str) -> str:
            return file if URL.match(file) else str(Path(self.table.folder, folder + file.replace("\\", "/") + suffix))

        sample: Sequence[Any] = [cell for cell in self.cells[name] if _is_filled(cell)][:SAMPLE_PHOTOS]
        photos = [photo for cell in sample for photo in split_photos(cell, locate)]
        found = [isinstance(photo, bytes) or (not URL.match(photo) and os.path.isfile(photo)) for photo in photos]  # noqa: PTH113
        return sum(found) > len(found) / 2


def _is_filled(cell: Any) -> bool:
    return isinstance(cell, bytes | dict) or bool(cell_text(cell))
