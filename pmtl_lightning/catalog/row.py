"""A usable row of a catalog, and the rows of an earlier run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pmtl_lightning.catalog import splits
from pmtl_lightning.config import Modality
from pmtl_lightning.taxonomy import Node


class Row(NamedTuple):
    """A usable row. `number` counts all of the table's rows from 0, and `photo` is a digest, or 0 for none."""

    number: int
    id: str
    title: str
    details: str
    photo: int
    label: Node
    side: str = ""
    fold: int = splits.NO_FOLD

    @property
    def contents(self) -> tuple[str, str, int]:
        return self.title, self.details, self.photo

    def content(self, modality: Modality) -> int | tuple[str, str]:
        return self.photo if modality == "image" else (self.title, self.details)

    def has(self, modality: Modality) -> bool:
        return bool(self.photo if modality == "image" else self.title or self.details)


@dataclass(frozen=True)
class Earlier:
    """`has_ids` says whether its ids were the table's own, and not row numbers."""

    rows: Sequence[Row]
    has_ids: bool
    converted: Mapping[str, str]

    @cached_property
    def photos(self) -> dict[int, str]:
        return {row.photo: self.converted.get(str(row.photo), "") for row in self.rows if row.photo}

    @cached_property
    def by_id(self) -> dict[str, Row]:
        return {row.id: row for row in self.rows if row.id}

    @cached_property
    def by_content(self) -> dict[tuple[str, str, int], Row]:
        return {row.contents: row for row in self.rows}

    def find(self, row: Row, has_ids: bool) -> Row | None:
        """The same content comes first: a product under a new id is still one that the model has met."""
        named = self.by_id.get(row.id)
        if named and named.contents == row.contents:
            return named
        return self.by_content.get(row.contents) or (named if has_ids and self.has_ids else None)
