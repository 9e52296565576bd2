"""An earlier run's rows after an update: mapped, corrected and added to, with each old row on its old side."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.findings import KINDS
from pmtl_lightning.catalog.output import without_apostrophe
from pmtl_lightning.catalog.row import Earlier, Row
from pmtl_lightning.catalog.survey import Surveyor, linked
from pmtl_lightning.errors import InputError
from pmtl_lightning.taxonomy import Node, Taxonomy, node_key


@dataclass
class Revision:
    """`rows` are by their numbers. `was` gives the number that each had before, if it is an old one."""

    rows: dict[int, Row] = field(default_factory=dict)
    was: dict[int, int] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def carry(self, earlier: Earlier, mapping: Callable[[Node], Node]) -> None:
        for row in earlier.rows:
            if label := mapping(row.label):
                self.rows[row.number], self.was[row.number] = row._replace(label=label), row.number
            self.counts["rows_dropped"] += not label

    def add(
        self, added: Sequence[Row], table: Surveyor, earlier: Earlier, tree: Taxonomy, first: int, seed: int
    ) -> None:
        """`tree` gives labels their spelling, and `first` is the number of the table's first row."""
        given = dict(zip((row.number for row in added), table.given_sides(added), strict=True))
        sides, groups = {}, {}
        for row in added:
            old, product = self._old(row, table, earlier), table.products[row.number]
            new = row._replace(number=first + row.number, label=tree.respell(row.label))
            if not (old or any(row.contents)):
                raise InputError(
                    f"{table.reader.table.name}, line {product.line}: the run has no row with the id '{row.id}', "
                    "and a new row needs a title or a readable photo."
                )
            if old:
                # What the correction leaves empty stays as it was. The number leads to the table that has the photo.
                texts = {"title": new.title or old.title, "details": new.details or old.details}
                photo = {"number": new.number, "photo": new.photo} if new.photo not in (0, old.photo) else {}
                new = old._replace(label=new.label, **texts, **photo)  # type: ignore[arg-type]
                before, self.was[new.number] = self.rows.pop(old.number, None), old.number
                self.counts["rows_dropped"] -= before is None
                self.counts["rows_corrected"] += new != before
            else:
                new = new if table.reader.id and earlier.has_ids else new._replace(id=f"added-{new.number + 1}")
                sides[new.number], groups[new.number] = given[row.number], product.group
                self.counts["rows_added"] += 1
            self.rows[new.number] = new
        if table.blockers:
            raise InputError(" ".join(table.blockers))
        self._split(sides, groups, seed)

    def _old(self, row: Row, table: Surveyor, earlier: Earlier) -> Row | None:
        """The row that this one corrects. Row numbers that stand in for ids match by chance, beside other content."""
        if table.reader.id and (earlier.has_ids or not any(row.contents)):
            return earlier.by_id.get(row.id) or earlier.by_id.get(without_apostrophe(row.id))
        return earlier.by_content.get(row.contents)

    def _split(self, sides: dict[int, str], groups: dict[int, str], seed: int) -> None:
        rows = [self.rows[number] for number in sorted(self.rows)]
        clusters, _ = linked(rows, [groups.get(row.number, "") for row in rows])
        kept = {place: (row.side, row.fold) for place, row in enumerate(rows) if row.side}
        given = [sides.get(row.number, "") for row in rows]
        places = splits.split_rows([row.label for row in rows], clusters, given, seed, kept)
        self.rows = {
            row.number: row._replace(side=side, fold=fold) for row, side, fold in zip(rows, *places, strict=True)
        }


def additions(table: Surveyor) -> list[Row]:
    rows = table.usable_rows()
    if not rows:
        causes = Counter(KINDS[own.kind] for own in table.findings if KINDS[own.kind].endswith("left out"))
        told = "".join(f" {count:,} {cause}." for cause, count in causes.items())
        raise InputError(f"{table.reader.table.name} has no row to add.{told}")
    return rows


def new_leaves(before: Sequence[Node], tree: Taxonomy) -> list[Node]:
    known = set(map(node_key, before))
    return [leaf for leaf in tree.leaves if node_key(leaf) not in known]
