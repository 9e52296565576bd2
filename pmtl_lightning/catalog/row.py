"""A usable row of a catalog, and the rows of an earlier run."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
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
    group: str = ""

    @property
    def contents(self) -> tuple[str, str, int]:
        return self.title, self.details, self.photo

    @property
    def parts(self) -> tuple[str, int]:
        """What makes two rows duplicates."""
        return (self.title or self.details).casefold(), self.photo

    def offered(self, modalities: Container[Modality]) -> tuple[bool, bool, bool]:
        """Whether it has a photo, a title and details, as far as a model reads them."""
        photos, texts = "image" in modalities, "text" in modalities
        return photos and bool(self.photo), texts and bool(self.title), texts and bool(self.details)

    def content(self, modality: Modality) -> int | tuple[str, str]:
        return self.photo if modality == "image" else (self.title, self.details)

    def has(self, modality: Modality) -> bool:
        return bool(self.photo if modality == "image" else self.title or self.details)


@dataclass(frozen=True)
class Earlier:
    """`has_ids` says whether its ids were the table's own, and not row numbers.

    `learnt` has digests of what its fine-tuned stages, and those that they started from, were trained on.
    """

    rows: Sequence[Row]
    has_ids: bool
    converted: Mapping[str, str]
    learnt: Container[int] = ()

    @cached_property
    def photos(self) -> dict[int, str]:
        return {row.photo: self.converted.get(str(row.photo), "") for row in self.rows if row.photo}

    @cached_property
    def by_id(self) -> dict[str, Row]:
        return {row.id: row for row in self.rows if row.id}

    @cached_property
    def by_content(self) -> dict[tuple[str, str, int], Row]:
        return {row.contents: row for row in self.rows}

    @cached_property
    def by_part(self) -> dict[object, list[Row]]:
        """By title, and by photo."""
        found = defaultdict(list)
        for row in self.rows:
            for part in filter(None, row.parts):
                found[part].append(row)
        return dict(found)

    def find(self, row: Row, has_ids: bool) -> Row | None:
        """The same product: by its content, by its id, or by a title or a photo that no other had."""
        named = self.by_id.get(row.id)
        if named and named.contents == row.contents:
            return named
        sole = (own[0] for own in map(self.by_part.get, row.parts) if own and len(own) == 1)
        return self.by_content.get(row.contents) or (named if has_ids and self.has_ids else None) or next(sole, None)
