"""An earlier run's rows and tree after an update: mapped, corrected and added to. Each old row keeps its side."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.findings import why_left_out
from pmtl_lightning.catalog.mapping import TreeMapping, read_mapping
from pmtl_lightning.catalog.origins import Origin
from pmtl_lightning.catalog.output import without_apostrophe
from pmtl_lightning.catalog.row import Earlier, Row
from pmtl_lightning.catalog.sources import Sources
from pmtl_lightning.catalog.survey import Survey, Surveyor, linked
from pmtl_lightning.config import Addition, Location
from pmtl_lightning.errors import InputError
from pmtl_lightning.taxonomy import Taxonomy, node_key, show


class Revision:
    """`moved` takes each old leaf to its new path, or to none. `was` has each old row's earlier number."""

    def __init__(
        self,
        earlier: Earlier,
        before: Taxonomy,
        origins: Sequence[Origin],
        seed: int,
        add: Location | None,
        mapping: Location | None,
    ) -> None:
        self.earlier, self.origins, data = earlier, list(origins), origins[0].data
        addition = Addition(table=add, **data.model_dump(include={"columns", "root", "max_failed_photos"}))
        self.table = Surveyor(addition, True, earlier) if add else None
        added = _usable(self.table) if self.table else []
        examples = [before.respell(row.label) for row in added] if add else None
        self.mapping = read_mapping(mapping, before, data.columns.separator, examples) if mapping else TreeMapping("")
        self.moved = {leaf: self.mapping(leaf) for leaf in before.leaves}
        self.tree = Taxonomy(filter(None, self.moved.values()), self.mapping.ids(before.ids))
        mapped = (row._replace(label=self.mapping(row.label)) for row in earlier.rows)
        self.by_number = {row.number: row for row in mapped if row.label}
        self.was = {number: number for number in self.by_number}
        self.counts = Counter(rows_added=0, rows_corrected=0, rows_dropped=len(earlier.rows) - len(self.by_number))
        if self.table:
            self.origins.append(Origin(addition, max(earlier.rows[-1].number, origins[-1].first) + 1))
            self._split(self._add(added, self.table), seed)
            self._check_tree()
        self.rows = list(self.by_number.values())
        known = set(map(node_key, self.moved.values()))
        self.new_leaves = [leaf for leaf in self.tree.leaves if node_key(leaf) not in known]

    def _add(self, added: Sequence[Row], table: Surveyor) -> dict[int, str]:
        """Returns the side that the table gives each new row, if any."""
        by_id, sides = bool(table.reader.id) and self.earlier.has_ids, {}
        for row, side in zip(added, table.given_sides(added), strict=True):
            new = row._replace(number=self.origins[-1].first + row.number, label=self.tree.respell(row.label))
            if corrected := _corrected_by(row, self.earlier, by_id):
                for old in corrected:
                    self._correct(old, new)
            elif any(row.contents):
                self.by_number[new.number] = new if by_id else new._replace(id=f"added-{new.number + 1}")
                sides[new.number] = side
                self.counts["rows_added"] += 1
            else:
                problem = f"the run has no row with the id '{row.id}'" if by_id else "the run or this table had no ids"
                raise InputError(
                    f"{table.reader.table.name}, line {table.products[row.number].line}: {problem}, "
                    "so this row needs a title or a readable photo."
                )
        if table.blockers:
            raise InputError(" ".join(table.blockers))
        return sides

    def _correct(self, old: Row, new: Row) -> None:
        """What the correction leaves empty stays. A row's number leads to the table that has its photo."""
        row = old._replace(label=new.label, title=new.title or old.title, details=new.details or old.details)
        if new.photo not in (0, old.photo):
            row = row._replace(number=new.number, photo=new.photo)
        before = self.by_number.pop(old.number, None)
        self.by_number[row.number], self.was[row.number] = row, old.number
        self.counts["rows_dropped"] -= before is None
        self.counts["rows_corrected"] += row != before

    def _split(self, sides: dict[int, str], seed: int) -> None:
        rows = [self.by_number[number] for number in sorted(self.by_number)]
        kept = {place: (row.side, row.fold) for place, row in enumerate(rows) if row.side}
        given = [sides.get(row.number, "") for row in rows]
        places = splits.split_rows([row.label for row in rows], linked(rows)[0], given, seed, kept)
        rows = [row._replace(side=side, fold=fold) for row, side, fold in zip(rows, *places, strict=True)]
        self.by_number = {row.number: row for row in rows}
        self.tree = Taxonomy((row.label for row in rows if row.side == splits.TRAIN), self.tree.ids)

    def _check_tree(self) -> None:
        if len(self.tree.leaves) < 2:
            raise InputError("The update leaves training rows in fewer than 2 categories.")
        for leaf, end in self.moved.items():
            below = self.tree.leaves[slice(*self.tree.spans.get(end, (0, 0)))]
            if len(below) == 1 and below != [end]:
                raise InputError(
                    f"Every product of '{show(leaf)}' would now be taken for '{show(below[0])}'. "
                    "A split needs examples of each part, or map that leaf to the new path."
                )

    def survey(self) -> Survey:
        """Its findings are those of the added table."""
        findings, sources = (self.table.findings, self.table.sources) if self.table else ([], Sources())
        sources = Sources(converted={**self.earlier.converted, **sources.converted})
        return Survey(len(self.rows), self.rows, self.tree, findings, [], sources, self.earlier.has_ids)

    def changes(self) -> dict[str, Any]:
        sharing = Counter(self.moved.values())
        found: dict[str, Any] = {"moved": {}, "merged": {}, "split": [], "retired": []}
        for leaf, end in self.moved.items():
            rule, there = self.mapping.rule_for(leaf), bool(end) and end in self.tree.spans
            if (rule and rule.splits) or (there and end not in self.tree.leaf_index):
                found["split"].append(show(leaf))
            elif not there:
                found["retired"].append(show(leaf))
            elif end != leaf:
                found["merged" if sharing[end] > 1 else "moved"][show(leaf)] = show(end)
        return {**self.counts, "new_leaves": list(map(show, self.new_leaves)), **found}


def _usable(table: Surveyor) -> list[Row]:
    if not (rows := table.usable_rows()):
        raise InputError(f"{table.reader.table.name} has no row to add.{why_left_out(table.findings)}")
    return rows


def _corrected_by(row: Row, earlier: Earlier, by_id: bool) -> list[Row]:
    """The row with its id, or else all that agree with it in what it has. Row numbers would match by chance."""
    if by_id:
        old = earlier.by_id.get(row.id) or earlier.by_id.get(without_apostrophe(row.id))
        return [old] if old else []

    def agrees(old: Row) -> bool:
        return all(own == theirs for own, theirs in zip(row.contents, old.contents, strict=True) if own)

    return list(filter(agrees, earlier.by_part.get(row.photo or row.parts[0], [])))
