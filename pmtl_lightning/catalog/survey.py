"""One pass over a whole catalog: its usable rows, its taxonomy, its split and its dirt."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import xxhash

from pmtl_lightning.catalog import splits
from pmtl_lightning.catalog.findings import KINDS, Finding, why_left_out
from pmtl_lightning.catalog.layouts import open_data_set
from pmtl_lightning.catalog.products import Product, ProductReader, is_fetched, open_products
from pmtl_lightning.catalog.row import Earlier, Row
from pmtl_lightning.catalog.sources import Sources
from pmtl_lightning.catalog.storage import local_copy
from pmtl_lightning.catalog.tables import table_of_records
from pmtl_lightning.catalog.taxonomy_files import read_taxonomy
from pmtl_lightning.catalog.text import has_html
from pmtl_lightning.config import Addition, Columns, Data, Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest
from pmtl_lightning.garbage import seldom_collected
from pmtl_lightning.progress import tracked
from pmtl_lightning.taxonomy import Taxonomy, commonest_spellings, node_key, show
from pmtl_lightning.threads import in_threads

SIDES = {"": "", "train": "train", "test": "test", "dev": "dev", "val": "dev", "valid": "dev", "validation": "dev"}
FILE_FAILURES = {"photo_missing", "photo_forbidden", "photo_empty", "photo_unreadable", "photo_too_large"}
EXAMPLES = 5


@dataclass(frozen=True)
class Survey:
    """`blockers` say why the catalog cannot be trained on.

    Against an earlier run, `changed` counts the rows that are new or altered, and `left` has the sides that a row left
    for another than `train`.
    """

    table_rows: int
    rows: list[Row]
    taxonomy: Taxonomy
    findings: list[Finding]
    blockers: list[str]
    sources: Sources
    has_ids: bool
    changed: int = 0
    left: Sequence[str] = ()

    def digest(self) -> str:
        state = xxhash.xxh3_128(digest(self.taxonomy.to_json()).encode())
        for start in range(0, len(self.rows), 4096):
            state.update(digest(self.rows[start : start + 4096]).encode())
        return state.hexdigest()

    def modalities(self) -> list[Modality]:
        taught = [row for row in self.rows if row.side == splits.TRAIN]
        return [modality for modality in get_args(Modality) if any(row.has(modality) for row in taught)]

    def summary(self) -> dict[str, Any]:
        by_kind: dict[str, list[Finding]] = defaultdict(list)
        for finding in self.findings:
            by_kind[finding.kind].append(finding)
        return {
            "rows": self.table_rows,
            "usable_rows": len(self.rows),
            "modalities": self.modalities(),
            "nodes_by_level": self.taxonomy.level_sizes(),
            "leaves": len(self.taxonomy.leaves),
            "split": dict(sorted(Counter(row.side for row in self.rows).items(), key=lambda side: -side[1])),
            "findings": [
                {
                    "kind": kind,
                    "count": len(by_kind[kind]),
                    "meaning": meaning,
                    "examples": [{"line": f.line, "id": f.id, "detail": f.detail} for f in by_kind[kind][:EXAMPLES]],
                }
                for kind, meaning in KINDS.items()
                if kind in by_kind
            ],
            "errors": self.blockers,
        }


def training_products(data: Data) -> ProductReader:
    standard = Columns(image=["image"] if data.columns.image else [])
    if data.table and data.layout:
        return ProductReader(open_data_set(data.layout, Path(data.table)).table(), standard, labels=True)
    if data.table:
        table = open_products(data.table, data.columns)
        whole = not isinstance(data, Addition)
        return ProductReader(table, data.columns, labels=True, strict=whole, root=data.root, content=whole)
    if data.generated:
        from pmtl_lightning.catalog.generated import generated_records

        return ProductReader(table_of_records(generated_records(), "the generated catalog"), standard, labels=True)
    raise InputError("No catalog is named. Add `--data TABLE`, or `-c tiny` to try a generated one.")


@seldom_collected()
def survey(data: Data, seed: int, *, open_photos: bool = True, earlier: Earlier | None = None) -> Survey:
    """With `open_photos` off, any photo but a URL is taken to be readable. `earlier` rows keep their sides."""
    return Surveyor(data, open_photos, earlier).run(seed)


def linked(rows: Sequence[Row]) -> tuple[list[int], list[tuple[int, str]]]:
    """Each row's cluster of duplicates, and the rows whose title or photo is a placeholder."""
    links: list[Sequence[Any]] = [[row.group for row in rows]]
    marked, labels = [], [row.label for row in rows]
    for what, keys in sharing_keys(rows).items():
        common = splits.placeholders(keys, labels)
        links.append([None if key in common else key for key in keys])
        marked += [(place, what) for place, key in enumerate(keys) if key in common]
    return splits.link(len(rows), *links), marked


def sharing_keys(rows: Sequence[Row]) -> dict[str, Sequence[Hashable]]:
    return {"title": [row.parts[0] for row in rows], "photo": [row.photo for row in rows]}


class Surveyor:
    def __init__(self, data: Data, open_photos: bool, earlier: Earlier | None) -> None:
        self.data, self.open_photos, self.earlier = data, open_photos, earlier
        self.sources = Sources.of_table(data)
        self.reader = training_products(data)
        self.known = read_taxonomy(local_copy(data.taxonomy), data.columns.separator) if data.taxonomy else None
        self.findings = [*self.reader.table.findings, *self.reader.unmapped]
        self.blockers: list[str] = []
        self.products: list[Product] = []
        self.photo_files = 0

    def note(self, kind: str, product: Product, detail: str = "") -> None:
        self.findings.append(Finding(kind, product.line, product.id, detail))

    def usable_rows(self) -> list[Row]:
        photos = list(tracked(self._read(), "Reading the catalog"))
        self.sources.watch(map(str, self.reader.folders))
        self._check_ids()
        self._check_failed_photos()
        return self._respelled(self._usable(photos))

    def run(self, seed: int) -> Survey:
        rows, has_ids = self.usable_rows(), bool(self.reader.id)
        before = [self.earlier.find(row, has_ids) for row in rows] if self.earlier else []
        kept = {place: (old.side, old.fold) for place, old in enumerate(before) if old}
        for place, old in enumerate(before if self.earlier and self.earlier.learnt else ()):
            # A row that left the table and came back, or that was edited into one which the weights have learnt.
            fresh = not old or old.contents != rows[place].contents
            if fresh and kept.get(place, [""])[0] != splits.TRAIN and self._was_learnt(rows[place]):
                kept[place] = splits.TRAIN, 1 + place % (splits.FOLDS - 1)
        rows = self._split(rows, seed, kept)
        taught = [row.label for row in rows if row.side == splits.TRAIN]
        taxonomy = Taxonomy(taught, self.known.ids if self.known else None)
        self._check_labels(rows, taxonomy)
        self.findings.sort(key=lambda finding: finding.line)
        pairs = [(old, row) for old, row in zip(before, rows, strict=False) if old]
        changed = len(rows) - sum((old.contents, old.label) == (row.contents, row.label) for old, row in pairs)
        left = sorted({side for place, (side, _) in kept.items() if rows[place].side not in (side, splits.TRAIN)})
        found = (len(self.products), rows, taxonomy, self.findings, self.blockers, self.sources)
        return Survey(*found, has_ids, changed, left)

    def _was_learnt(self, row: Row) -> bool:
        from pmtl_lightning.catalog.seen import digests_of

        return (
            any(own in self.earlier.learnt for own in digests_of([row], get_args(Modality))) if self.earlier else False
        )

    def given_sides(self, rows: Sequence[Row]) -> list[str]:
        products = [self.products[row.number] for row in rows]
        if odd := next((product for product in products if product.split.casefold() not in SIDES), None):
            self.blockers.append(
                f"Line {odd.line}: the split is '{odd.split}', and must be train, dev, test or empty. "
                "If that column means something else, set data.columns.split to null."
            )
        return [SIDES.get(product.split.casefold(), "") for product in products]

    def _read(self) -> Iterator[int]:
        """Fill `products`, and yield the digest of each one's photo. Photos are not kept, since they may be bytes."""
        for product, photo in self._with_photos():
            if len(product.photos) > 1:
                self.note("several_photos", product, f"{len(product.photos)} photos")
            product.photos = ("",) * bool(product.photos)
            self.products.append(product)
            yield photo

    def _with_photos(self) -> Iterator[tuple[Product, int]]:
        if not (self.open_photos and self.reader.images):
            for number, product in enumerate(self.reader, 1):
                yield product, number * any(map(is_fetched, product.photos))
            return
        from pmtl_lightning.catalog.images import CHECK_SIZE, Decoded, first_readable

        known = self.earlier.photos if self.earlier else {}

        def opened(product: Product) -> tuple[Product, Decoded]:
            self.sources.watch(photo for photo in product.photos if isinstance(photo, str) and is_fetched(photo))
            return product, first_readable(product.photos, CHECK_SIZE, known)

        for product, decoded in in_threads(opened, self.reader, remote=bool(self.reader.root)):
            for kind, photo in decoded.failures:
                self.note(kind, product, photo)
                self.photo_files += kind in FILE_FAILURES
                if kind in ("photo_unreadable", "photo_forbidden"):
                    self.sources.unreadable.append(photo)
            if decoded.converted:
                self.note("photo_converted", product, decoded.converted)
                self.sources.converted[str(decoded.digest)] = decoded.converted
            self.photo_files += bool(decoded.digest)
            yield product, decoded.digest

    def _check_ids(self) -> None:
        firsts: dict[str, Product] = {}
        repeated = []
        for product in self.products:
            if product.id and (first := firsts.setdefault(product.id, product)) is not product:
                self.note("repeated_id", product, f"first on line {first.line}")
                repeated.append(product.id)
        if repeated:
            some = ", ".join(list(dict.fromkeys(repeated))[:EXAMPLES])
            self.blockers.append(
                f"{len(repeated):,} rows repeat an id, among them: {some}. Give each row its own id, "
                "or map that column as `group` if it names an item with several rows."
            )

    def _check_failed_photos(self) -> None:
        failed = [finding for finding in self.findings if finding.kind in FILE_FAILURES]
        if len(failed) > self.data.max_failed_photos * self.photo_files:
            first = failed[0]
            self.blockers.append(
                f"{len(failed):,} of {self.photo_files:,} photo files fail, which is over the limit of "
                f"{self.data.max_failed_photos:.0%} (data.max_failed_photos). The first is {first.detail} "
                f"({first.kind.removeprefix('photo_').replace('_', ' ')}, line {first.line}). "
                "A photo's path is absolute, or relative to the table."
            )

    def _usable(self, photos: Sequence[int]) -> list[Row]:
        any_titles = any(product.title for product in self.products)
        any_photos = any(product.photos for product in self.products)
        rows = []
        for number, (product, photo) in enumerate(zip(self.products, photos, strict=True)):
            for flaw in product.flaws:
                self.note(flaw, product)
            if product.malformed:
                continue
            title, details = product.texts()
            if any(map(has_html, (product.title, *product.details))):
                self.note("html", product)
            if any_titles and not title:
                self.note("no_title", product)
            if any_photos and not product.photos:
                self.note("no_photo", product)
            label = self.known.respell(product.label) if self.known else product.label
            if not label:
                self.note("no_category", product)
            elif self.known and label not in self.known.spans:
                self.note("not_in_taxonomy", product, show(label))
            elif not (title or details or photo or isinstance(self.data, Addition)):
                self.note("no_content", product)
            else:
                rows.append(Row(number, product.id, title, details, photo, label, group=product.group))
        return rows

    def _respelled(self, rows: list[Row]) -> list[Row]:
        spelling = commonest_spellings(Counter(row.label for row in rows))
        for index, row in enumerate(rows):
            if (label := spelling[node_key(row.label)]) != row.label:
                self.note("respelled", self.products[row.number], f"{show(row.label)} is now {show(label)}")
                rows[index] = row._replace(label=label)
        return rows

    def _split(self, rows: list[Row], seed: int, kept: dict[int, splits.Place]) -> list[Row]:
        products, labels = [self.products[row.number] for row in rows], [row.label for row in rows]
        clusters, marked = linked(rows)
        for place, what in marked:
            self.note("placeholder", products[place], what)
        given = self.given_sides(rows)
        if self.data.test_share and splits.TEST not in given:
            if given and all(given):
                self.blockers.append(
                    "No row can be set aside for testing (data.test_share), since the split column gives each a side. "
                    "Mark some rows as `test`, or leave their split empty."
                )
            taken = [own or "kept" * (place in kept) for place, own in enumerate(given)]
            drawn = splits.with_test_rows(labels, clusters, taken, self.data.test_share, seed)
            given = [side if side == splits.TEST else own for side, own in zip(drawn, given, strict=True)]
        sides, folds = splits.split_rows(labels, clusters, given, seed, kept)
        cluster_sides: dict[int, set[str]] = defaultdict(set)
        for cluster, side in zip(clusters, sides, strict=True):
            cluster_sides[cluster].add(side)
        for product, cluster, side in zip(products, clusters, sides, strict=True):
            if side != splits.TRAIN and len(cluster_sides[cluster]) > 1:
                self.note("duplicate_across_splits", product, side)
        return [row._replace(side=side, fold=fold) for row, side, fold in zip(rows, sides, folds, strict=True)]

    def _check_labels(self, rows: list[Row], taxonomy: Taxonomy) -> None:
        counts = Counter(row.label for row in rows)
        for row in rows:
            product = self.products[row.number]
            if row.label not in taxonomy.spans:
                self.note("unseen_category", product, show(row.label))
            elif row.label not in taxonomy.leaf_index:
                self.note("inner_category", product, show(row.label))
            elif counts[row.label] == 1 and row.side == splits.TRAIN:
                self.note("single_row_leaf", product, show(row.label))
        if not self.products:
            self.blockers.append(f"There are no rows below the header of {Path(self.reader.table.name).name}.")
        elif len(taxonomy.leaves) < 2:
            self.blockers.append(
                f"Training needs rows in at least 2 categories, and there are training rows in {len(taxonomy.leaves)}."
                + why_left_out(self.findings)
            )
