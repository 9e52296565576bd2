"""`index`: make an index hold what a table holds. The old one answers queries until the new one is whole."""

import re
import shutil
import uuid
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pmtl_lightning.catalog.inputs import Rows, read_rows
from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.products import ProductReader, is_fetched
from pmtl_lightning.config import Columns, Data, Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, digest_files, flush_tree, locked, naming_a_full_disk, read_json, write_json
from pmtl_lightning.model.extractor import ExtractorScorer
from pmtl_lightning.model.folder import MODEL_FILE, model_files
from pmtl_lightning.pipeline.gallery import GalleryBuilder
from pmtl_lightning.pipeline.pretrained import local_weights
from pmtl_lightning.pipeline.run_folder import RunFolder
from pmtl_lightning.search.encoders import MODEL, Encoders
from pmtl_lightning.search.folder import INDEX_FILE, INDEX_FORMAT, read_manifest
from pmtl_lightning.search.gallery import Gallery

LOCK_FILE, LEFT_OUT_FILE = ".index.lock", "left_out.csv"
GALLERY = re.compile(r"(items|titles|photos)-[0-9a-f]{16}")
OURS = re.compile(rf"{GALLERY.pattern}|(encoders|pending)-[0-9a-f]{{16}}(\.partial)?")
MOST_REMOVED = 0.5


@dataclass(frozen=True)
class Request:
    """`data` holds the user's mapping of columns, which wins over the index's and the model's."""

    table: Rows
    out: Path
    model: Path | None
    encoder: str | None
    bridge: Rows | None
    data: Data
    force: bool


def build_index(request: Request) -> dict[str, Any]:
    out = request.out
    is_ours = any((out / own).exists() for own in (LOCK_FILE, INDEX_FILE))
    if out.is_file() or (out.exists() and any(out.iterdir()) and not is_ours):
        raise InputError(f"{out} is in the way, and is not an index. Move it, or name another folder.")
    with naming_a_full_disk(out), locked(out / LOCK_FILE, f"Another job is building {out}. Waiting for it."):
        old = read_manifest(out) if (out / INDEX_FILE).exists() else {}
        _remove(out, GALLERY, but=old.get("galleries", {}).values())  # what a failed build left
        return _Build(request, old).run()


def _remove(folder: Path, pattern: re.Pattern[str], but: Collection[str]) -> None:
    for child in folder.iterdir():
        if pattern.fullmatch(child.name) and child.name not in but:
            shutil.rmtree(child, ignore_errors=True)


class _Build:
    def __init__(self, request: Request, old: Mapping[str, Any]) -> None:
        self.request, self.old, self.out = request, old, request.out
        stored = old or (read_json(request.model / MODEL_FILE) if request.model else {})
        mapped = request.data.columns != Columns()
        self.columns = request.data.columns if mapped else Columns(**stored.get("columns", {}))
        self.root = request.data.root or stored.get("root")
        self.reader = read_rows(request.table, self.columns, labels=None, root=self.root)
        self.holds = self._holds()
        self._refuse_lost_columns()
        self.encoders = self._encoders()
        # Named now: the name stands for the exact weights, and embedding may round them.
        self.lent = {
            modality: [RunFolder(request.model.parent).cache / member.network.encoder.cache_name]
            for modality in get_args(Modality)
            if request.model
            and self.encoders.offers(modality)
            and isinstance(member := self.encoders.source(modality), ExtractorScorer)
        }
        self.kept = old["galleries"] if old.get("encoders") == self.encoders.folder.name else {}
        self.galleries: dict[str, str] = {}
        self.has_ids: dict[str, bool] = {}
        self.left_out: list[tuple[str, int, str, str]] = []

    def run(self) -> dict[str, Any]:
        builder = self._surveyed("items", self.holds, self.reader, categorises=True)
        removed = self._count_removed(builder)
        items = self._built("items", builder)
        if self.holds == "image":
            self._bridge(items)
        flush_tree(self.out)
        write_table(self.out / LEFT_OUT_FILE, {"table": str, "line": int, "id": str, "why": str}, self.left_out)
        name, reader = self.encoders.folder.name, self.reader
        manifest: dict[str, Any] = {
            "format": INDEX_FORMAT,
            "holds": self.holds,
            "encoders": name,
            "galleries": self.galleries,
        }
        manifest |= {"has_ids": self.has_ids, "has_categories": bool(reader and reader.category)}
        write_json(self.out / INDEX_FILE, manifest | {"columns": self.columns.model_dump(), "root": self.root})
        _remove(self.out, OURS, but=[name, *self.galleries.values()])
        methods = {"dual": self.encoders.is_dual, "bridge": "titles" in self.galleries}
        return {
            "products": len(items),
            "holds": self.holds,
            "embedded": builder.embedded,
            "removed": removed,
            "predicted_categories": sum(items.column("predicted")),
            "left_out": dict(Counter(why + " (bridge)" * (role != "items") for role, _, _, why in self.left_out)),
            "photos_not_fetched": self.holds == "text" and any(product.photos for product in reader or ()),
            "unmapped": [finding.detail for finding in reader.unmapped] if reader else [],
            "exact": items.vectors.lists is None,
            "titles_to_photos": [method for method, offered in methods.items() if offered],
        }

    def _holds(self) -> Modality:
        reader = self.reader
        if reader and reader.images and any(any(map(is_fetched, product.photos)) for product in reader):
            return "image"
        if reader and any(any(product.texts()) for product in reader):
            return "text"
        return self.old.get("holds") or ("text" if reader and not reader.images else "image")

    def _refuse_lost_columns(self) -> None:
        if self.old and self.reader and not self.request.force:
            had = {"id": self.old["has_ids"]["items"], "category": self.old["has_categories"]}
            for role in (role for role in had if had[role] and not getattr(self.reader, role)):
                raise InputError(
                    f"{self.out} was built from a table with a column for the {role}, and this one has none. Its "
                    f"columns are: {', '.join(self.reader.table.header)}. Name one with "
                    f"--set data.columns.{role}=NAME, or add --force to go without."
                )

    def _encoders(self) -> Encoders:
        """With neither a model nor an encoder named, an index keeps its own."""
        request, old, out = self.request, self.old, self.out
        model, encoder = request.model, request.encoder
        if old and self.holds != old["holds"] and not request.force:
            had, has = ("photos", "none that can be fetched") if self.holds == "text" else ("titles", "photos")
            raise InputError(f"{out} holds {had}, and this table has {has}. Add --force to build it anew.")
        if old and not (model or encoder):
            if self.holds == old["holds"]:
                return Encoders(out / old["encoders"])
            model = own if (own := out / old["encoders"] / MODEL).exists() else None
        weights = model and digest_files(*(model / file for file in model_files(model)))
        pretrained = local_weights(Path(encoder)) if encoder and Path(encoder).is_dir() else encoder
        name = f"encoders-{digest([self.holds, weights, pretrained])[:16]}"
        if old and old["encoders"] != name and not request.force:
            raise InputError(
                f"{out} was built with another model or encoder, and the two kinds of vectors cannot be compared. "
                "Name none to keep its own, or add --force to embed everything again."
            )
        if not (out / name).exists():
            shutil.rmtree(draft := out / f"{name}.partial", ignore_errors=True)
            Encoders.create(draft, self.holds, model, encoder)
            draft.rename(out / name)
        encoders = Encoders(out / name)
        if self.holds == "image":
            encoders.ensure_text_tower()
        return encoders

    def _surveyed(self, role: str, modality: Modality, reader: ProductReader | None, **options: Any) -> GalleryBuilder:
        try:
            before = Gallery(self.out / self.kept[role]) if role in self.kept else None
        except InputError as error:
            if not self.request.force:
                raise InputError(f"{error} Add --force to embed everything again.") from None
            before = None
        self.galleries[role], self.has_ids[role] = f"{role}-{uuid.uuid4().hex[:16]}", bool(reader and reader.id)
        pending = self.out / self.encoders.folder.name.replace("encoders", "pending")
        lent = self.lent.get(modality, [])
        folder = self.out / self.galleries[role]
        builder = GalleryBuilder(folder, self.encoders, modality, reader or (), pending, before, lent, **options)
        builder.survey()
        failed = [(line, why) for line, _, why in builder.left_out if why.startswith("photo") and "URL" not in why]
        rows, limit = len(builder.items) + len(failed), self.request.data.max_failed_photos
        if len(failed) > max(limit * rows, bool(builder.items)):
            raise InputError(
                f"The photos of {len(failed):,} of {rows:,} rows fail, which is over the limit of {limit:.0%} "
                f"(data.max_failed_photos). The first is on line {failed[0][0]} of {reader and reader.table.name}: "
                f"{failed[0][1]}. A photo's path is absolute, or relative to the table."
            )
        return builder

    def _count_removed(self, builder: GalleryBuilder) -> int:
        """A broken export, or a table of only the new products, must not empty a good index."""
        if not self.old or not (before := builder.before):
            return 0
        removed = len(before.row_of.keys() - {item.id for item in builder.items})
        if removed > MOST_REMOVED * len(before) and not self.request.force:
            causes = "".join(
                f" {count:,} rows: {why}." for why, count in Counter(row[2] for row in builder.left_out).items()
            )
            raise InputError(
                f"This would remove {removed:,} of the {len(before):,} products in {self.out}.{causes} "
                "An index holds just what its table holds. Add --force if that is meant."
            )
        return removed

    def _built(self, role: str, builder: GalleryBuilder) -> Gallery:
        if builder.only is None:
            self.left_out += [(role, *row) for row in builder.left_out]
        return builder.build()

    def _bridge(self, items: Gallery) -> None:
        """Its titles, and its photos unless those are the gallery's own."""
        if self.request.bridge is not None:
            self.encoders.ensure("text")
            pairs = read_rows(self.request.bridge, self.columns, labels=False, root=self.root)
            photos = self._built("photos", self._surveyed("photos", "image", pairs))
            if not len(self._built("titles", self._surveyed("titles", "text", pairs, only=photos.row_of))):
                raise InputError("No row of the bridge's table has both a title and a photo that can be read.")
        elif "photos" in self.kept:
            for role in ("photos", "titles"):
                self.galleries[role], self.has_ids[role] = self.kept[role], self.old["has_ids"][role]
        elif not self.encoders.is_dual and self.encoders.offers("text") and any(items.column("title")):
            self._built("titles", self._surveyed("titles", "text", self.reader, only=items.row_of))
