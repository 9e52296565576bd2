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
        by_id, sides = bool(table.reader.id) and earlier.has_ids, {}
        for row, side in zip(added, table.given_sides(added), strict=True):
            new = row._replace(number=first + row.number, label=tree.respell(row.label))
            if corrected := _corrected_by(row, earlier, by_id):
                for old in corrected:
                    self._correct(old, new)
            elif any(row.contents):
                self.rows[new.number] = new if by_id else new._replace(id=f"added-{new.number + 1}")
                sides[new.number] = side
                self.counts["rows_added"] += 1
            else:
                problem = (
                    f"the run has no row with the id '{row.id}'" if earlier.has_ids else "the run's table had no ids"
                )
                raise InputError(
                    f"{table.reader.table.name}, line {table.products[row.number].line}: {problem}, "
                    "so this row needs a title or a readable photo."
                )
        if table.blockers:
            raise InputError(" ".join(table.blockers))
        self._split(sides, seed)

    def _correct(self, old: Row, new: Row) -> None:
        """What the correction leaves empty stays. A row's number leads to the table that has its photo."""
        row = old._replace(label=new.label, title=new.title or old.title, details=new.details or old.details)
        if new.photo not in (0, old.photo):
            row = row._replace(number=new.number, photo=new.photo)
        before = self.rows.pop(old.number, None)
        self.rows[row.number], self.was[row.number] = row, old.number
        self.counts["rows_dropped"] -= before is None
        self.counts["rows_corrected"] += row != before

    def _split(self, sides: dict[int, str], seed: int) -> None:
        rows = [self.rows[number] for number in sorted(self.rows)]
        kept = {place: (row.side, row.fold) for place, row in enumerate(rows) if row.side}
        given = [sides.get(row.number, "") for row in rows]
        places = splits.split_rows([row.label for row in rows], linked(rows)[0], given, seed, kept)
        self.rows = {
            row.number: row._replace(side=side, fold=fold) for row, side, fold in zip(rows, *places, strict=True)
        }


def _corrected_by(row: Row, earlier: Earlier, by_id: bool) -> list[Row]:
    """The row with its id, or else all that agree with it in what it has. Row numbers would match by chance."""
    if by_id:
        old = earlier.by_id.get(row.id) or earlier.by_id.get(without_apostrophe(row.id))
        return [old] if old else []
    alike = earlier.by_part.get(row.photo or row.parts[0], [])
    return [
        old
        for old in alike
        if all(own == theirs for own, theirs in zip(row.contents, old.contents, strict=True) if own)
    ]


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
