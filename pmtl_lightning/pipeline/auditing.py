"""`audit`: judge each label of a table by a model that has not learnt it, and write the doubts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog.images import CHECK_SIZE, first_readable
from pmtl_lightning.catalog.inputs import Rows, read_rows
from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.row import Row
from pmtl_lightning.errors import InputError
from pmtl_lightning.evaluation.audit import SUSPECT, Doubt, Pair, Twins, blurred_pairs, doubts, identical_products
from pmtl_lightning.evaluation.evaluate import examples_in
from pmtl_lightning.files import read_json
from pmtl_lightning.model.batch import BATCH_ROWS, Batch
from pmtl_lightning.model.manifest import Manifest
from pmtl_lightning.model.model import Model
from pmtl_lightning.model.scorer import Top
from pmtl_lightning.pages import write_page
from pmtl_lightning.pipeline.plan import earlier_rows
from pmtl_lightning.pipeline.run_folder import METRICS_FILE, RunFolder
from pmtl_lightning.pipeline.unseen import UNSEEN_FILE, Unseen
from pmtl_lightning.progress import tracked
from pmtl_lightning.taxonomy import Taxonomy, show
from pmtl_lightning.threads import chunks, in_threads

ROWS_ON_THE_PAGE, GROUPS_ON_THE_PAGE, ROWS_OF_A_GROUP = 200, 40, 4
SCORE_DIGITS = 6


def beside(out: Path) -> dict[str, Path]:
    """The files that go with the ranking."""
    tables = {name: out.with_suffix(f".{name}{out.suffix}") for name in ("identical", "pairs")}
    return tables | {"page": out.with_suffix(".html")}


class _Auditor:
    def __init__(self, run: RunFolder, target: str, rows: Rows) -> None:
        self.run, self.folder, self.manifest = run, run.stage(target), Manifest.load(run.stage(target))
        self.taxonomy, self.earlier = self.manifest.taxonomy, earlier_rows(run)
        self.reader = read_rows(rows, self.manifest.columns, labels=True, root=self.manifest.root)
        self.counts: Counter[str] = Counter()

    def labelled(self) -> Iterator[Product]:
        return (product for product in self.reader or () if product.label)

    def read(self) -> list[Row]:
        known = self.earlier.photos

        def row_of(product: Product) -> Row:
            photo = first_readable(product.photos if known else (), CHECK_SIZE, known).digest
            return Row(0, product.id, *product.texts(), photo, self.taxonomy.respell(product.label))

        rows = list(
            tracked(in_threads(row_of, self.reader or (), remote=bool(self.manifest.root)), "Reading the table")
        )
        self.counts["rows_left_out"] = sum(not row.label for row in rows)
        return [row for row in rows if row.label]

    @cached_property
    def _place_of(self) -> dict[int, int]:
        return {row.number: place for place, row in enumerate(self.earlier.rows)}

    def trained_as(self, row: Row) -> int | None:
        """The prepared row that this one is, though it may have been edited, or the table may lack a column."""
        old = self.earlier.find(row, has_ids=True)
        if not (old and any(own and own == theirs for own, theirs in zip(row.parts, old.parts, strict=True))):
            old = self.earlier.find(row, has_ids=False)  # the id has passed to another product
        return old and self._place_of[old.number]

    def judges(self) -> list[Path]:
        """The target, and then the run's other models of these rows, the best first."""
        prepared = (self.run.finished("prepare") or {})["output"]
        others = [
            file.parent
            for file in sorted(self.run.path.glob(f"*/{UNSEEN_FILE}"))
            if (self.run.finished(file.parent.name) or {}).get("inputs", {}).get("prepare") == prepared
        ]
        others.sort(key=lambda own: -(read_json(own / METRICS_FILE)["held-out"]["leaf_accuracy"] or 0))
        deep = [
            own for own in others if own != self.folder and Manifest.load(own).taxonomy.depth >= self.taxonomy.depth
        ]
        return [self.folder, *deep]

    def judge(self, rows: Sequence[Row]) -> list[Doubt | None]:
        found: list[Doubt | None] = [None] * len(rows)
        trained = {place: own for place, row in enumerate(rows) if (own := self.trained_as(row)) is not None}

        def note(places: Sequence[int], tops: Sequence[Top], taxonomy: Taxonomy) -> None:
            labels = [rows[place].label for place in places]
            for place, doubt in zip(places, doubts(tops[0], tops[1:], labels, taxonomy), strict=True):
                found[place] = doubt

        for folder in (judges := self.judges()):
            if waiting := [place for place in trained if not found[place]]:
                manifest = Manifest.load(folder)
                members = [own for own in judges if own.name in manifest.scorer.get("members", ())]
                unseen = [Unseen.load(own / UNSEEN_FILE) for own in (folder, *members)]
                for some in chunks(waiting, 16 * BATCH_ROWS):
                    note(some, [own.top([trained[place] for place in some]) for own in unseen], manifest.taxonomy)
        self.counts["rows_trained_on"] = len(trained)
        self.counts["rows_without_unseen_scores"] = sum(
            not found[place] and any(map(rows[place].has, self.manifest.reads)) for place in trained
        )
        if len(trained) < len(rows):
            model = Model(self.folder)
            new = (own for own in enumerate(self.labelled()) if own[0] not in trained)
            for pairs in chunks(tracked(new, "Scoring new rows", len(rows) - len(trained)), BATCH_ROWS // 4):
                places, products = zip(*pairs, strict=True)
                batch, names = Batch(products), ["", *self.manifest.scorer.get("members", ())]
                note(places, [model.score(batch, name).top() for name in names], self.taxonomy)
        return found


def audit(run: RunFolder, target: str, table: Rows, out: Path) -> dict[str, Any]:
    auditor = _Auditor(run, target, table)
    if not (rows := auditor.read()):
        raise InputError("No row has a category, so there is nothing to audit.")
    found, files = auditor.judge(rows), beside(out)
    judged = {place: doubt for place, doubt in enumerate(found) if doubt}
    order = sorted(range(len(rows)), key=lambda place: -judged[place].score if place in judged else 1)
    twins, depth = identical_products(rows), auditor.taxonomy.depth
    labels, suggested = (
        [rows[place].label[:depth] for place in judged],
        [own.suggested[:depth] for own in judged.values()],
    )
    pairs = blurred_pairs(labels, suggested, auditor.taxonomy)

    def line(place: int) -> list[Any]:
        doubt = [show(own.suggested), round(own.score, SCORE_DIGITS)] if (own := found[place]) else ["", None]
        return [rows[place].id, show(rows[place].label), *doubt]

    write_table(out, {"id": str, "category": str, "suggested": str, "score": float}, map(line, order))
    write_table(
        files["identical"],
        {"group": int, "shares": str, "id": str, "category": str},
        ([number, own.shares, *line(place)[:2]] for number, own in enumerate(twins, 1) for place in own.rows),
    )
    write_table(
        files["pairs"],
        {"first": str, "second": str, "rows": int, "confusion": float},
        ([show(own.first), show(own.second), own.rows, round(own.confusion, 3)] for own in pairs),
    )
    suspects = [place for place in order if place in judged and judged[place].score > SUSPECT]
    summary = {"rows": len(rows), "rows_unjudged": len(rows) - len(judged), **auditor.counts, "suspects": len(suspects)}
    summary |= {"identical_groups": len(twins), "blurred_pairs": len(pairs)}
    _write_page(files["page"], auditor, rows, {place: judged[place] for place in suspects}, twins, pairs, summary)
    return summary | {"files": {name: str(path) for name, path in files.items()}}


def _write_page(
    path: Path,
    auditor: _Auditor,
    rows: Sequence[Row],
    suspects: dict[int, Doubt],
    twins: Sequence[Twins],
    pairs: Sequence[Pair],
    summary: dict[str, int],
) -> None:
    worst, pairs = list(suspects.items())[:ROWS_ON_THE_PAGE], pairs[:GROUPS_ON_THE_PAGE]
    # One row for each label, since a large group's first rows may all agree.
    groups = [
        (own.shares, list({rows[place].label: place for place in own.rows}.values())[:ROWS_OF_A_GROUP])
        for own in twins[:GROUPS_ON_THE_PAGE]
    ]
    of_leaf: dict[tuple[str, ...], list[int]] = {leaf: [] for pair in pairs for leaf in (pair.first, pair.second)}
    for place, row in enumerate(rows):
        if (own := of_leaf.get(row.label[: auditor.taxonomy.depth])) is not None and len(own) < ROWS_OF_A_GROUP:
            own.append(place)
    shown = {
        place for places in (dict(worst), *(places for _, places in groups), *of_leaf.values()) for place in places
    }
    values = {"worst": worst, "groups": groups, "pairs": pairs, "of_leaf": of_leaf, "summary": summary}
    write_page(path, "audit.html", rows=rows, examples=examples_in(auditor.reader or (), shown), **values)
