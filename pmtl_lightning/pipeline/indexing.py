"""`index`: make an index hold what a table holds. The old one answers queries until the new one is whole."""

import re
import shutil
import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.products import ProductReader, is_fetched
from pmtl_lightning.catalog.rows import Rows, read_rows
from pmtl_lightning.config import Columns, Data, Modality
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import digest, digest_files, locked, naming_a_full_disk, read_json, write_json
from pmtl_lightning.model.folder import MODEL_FILE
from pmtl_lightning.pipeline.embedding import GalleryBuilder
from pmtl_lightning.search.encoders import Encoders
from pmtl_lightning.search.folder import INDEX_FILE, INDEX_FORMAT, read_manifest
from pmtl_lightning.search.gallery import Gallery

LOCK_FILE, LEFT_OUT_FILE = ".index.lock", "left_out.csv"
OURS = re.compile(r"(encoders|pending|items|titles|photos)-[0-9a-f]{16}(\.partial)?")


@dataclass(frozen=True)
class Request:
    """`data` holds the user's mapping of columns, which wins over the model's and the index's."""

    table: Rows
    out: Path
    model: Path | None
    encoder: str | None
    bridge: "Rows | None"
    data: Data
    force: bool


def build_index(request: Request) -> dict[str, Any]:
    out = request.out
    if out.is_file() or (
        out.exists() and any(out.iterdir()) and not any((out / own).exists() for own in (LOCK_FILE, INDEX_FILE))
    ):
        raise InputError(f"{out} is in the way, and is not an index. Move it, or name another folder.")
    with naming_a_full_disk(out), locked(out / LOCK_FILE, f"Another job is building {out}. Waiting for it."):
        return _build(request, read_manifest(out) if (out / INDEX_FILE).exists() else {})


def _build(request: Request, old: Mapping[str, Any]) -> dict[str, Any]:
    out, stored = request.out, read_json(request.model / MODEL_FILE) if request.model else old
    columns = request.data.columns if request.data.columns != Columns() else Columns(**stored.get("columns", {}))
    root = request.data.root or stored.get("root")
    reader = read_rows(request.table, columns, labels=None, root=root)
    holds = _holds(reader, old)
    name = _encoders_name(request, old, holds)
    if not (out / name).exists():
        shutil.rmtree(draft := out / f"{name}.partial", ignore_errors=True)
        Encoders.create(draft, holds, request.model, request.encoder)
        draft.rename(out / name)
    encoders = Encoders(out / name)
    kept = old["galleries"] if old.get("encoders") == name else {}
    galleries: dict[str, str] = {}
    builders: dict[str, GalleryBuilder] = {}

    def build(role: str, modality: Modality, products: ProductReader | None, **options: Any) -> Gallery:
        before = Gallery(out / kept[role]) if role in kept else None
        pending, caches = (
            out / name.replace("encoders", "pending"),
            [request.model.parent / "cache"] if request.model else [],
        )
        builders[role] = GalleryBuilder(encoders, modality, products or (), pending, before, caches, **options)
        galleries[role] = f"{role}-{uuid.uuid4().hex[:16]}"
        return builders[role].build(out / galleries[role])

    items = build("items", holds, reader, categorises=True)
    left_out = builders["items"].left_out
    _refuse_failed_photos(len(items), left_out, request.data.max_failed_photos)
    if holds == "image" and request.bridge is not None:
        encoders.ensure("text")
        pairs = read_rows(request.bridge, columns, labels=False, root=root)
        if not len(build("titles", "text", pairs, only=build("photos", "image", pairs).row_of)):
            raise InputError("No row of the bridge's table has both a title and a photo that can be read.")
    elif "photos" in kept:
        galleries |= {role: kept[role] for role in ("photos", "titles")}
    elif holds == "image" and not encoders.is_dual and encoders.offers("text") and any(items.column("title")):
        build("titles", "text", reader, only=items.row_of)

    write_table(out / LEFT_OUT_FILE, {"line": int, "id": str, "why": str}, left_out)
    manifest = {"format": INDEX_FORMAT, "holds": holds, "encoders": name, "galleries": galleries}
    reading = {"has_ids": bool(reader and reader.id), "columns": columns.model_dump(), "root": root}
    write_json(out / INDEX_FILE, manifest | reading)
    for folder in out.iterdir():
        if OURS.fullmatch(folder.name) and folder.name not in (name, *galleries.values()):
            shutil.rmtree(folder, ignore_errors=True)
    before = builders["items"].before
    return {
        "products": len(items),
        "holds": holds,
        "embedded": builders["items"].embedded,
        "removed": len(before.row_of.keys() - items.row_of.keys()) if before else 0,
        "predicted_categories": sum(items.column("predicted")),
        "left_out": dict(Counter(why for *_, why in left_out)),
        "exact": items.vectors.lists is None,
        "titles_to_photos": None
        if holds == "text"
        else "dual"
        if encoders.is_dual
        else "bridge"
        if "titles" in galleries
        else None,
    }


def _holds(reader: ProductReader | None, old: Mapping[str, Any]) -> Modality:
    if reader and reader.images and any(any(map(is_fetched, product.photos)) for product in reader):
        return "image"
    if reader and any(any(product.texts()) for product in reader):
        return "text"
    return old.get("holds") or ("text" if reader and not reader.images else "image")


def _encoders_name(request: Request, old: Mapping[str, Any], holds: Modality) -> str:
    """With neither a model nor an encoder named, an index keeps its own."""
    weights = None
    if request.model:
        weights = digest_files(request.model / MODEL_FILE, *sorted(request.model.rglob("*.safetensors")))
    name = f"encoders-{digest([holds, weights, request.encoder])[:16]}"
    if not old or request.force or old["encoders"] == name:
        return name
    if holds != old["holds"]:
        had, has = ("photos", "only titles") if holds == "text" else ("titles", "photos")
        raise InputError(f"{request.out} holds {had}, and this table has {has}. Add --force to build it anew.")
    if request.model or request.encoder:
        raise InputError(
            f"{request.out} was built with another model or encoder, and the two kinds of vectors cannot be compared. "
            "Name none to keep its own, or add --force to embed everything again."
        )
    return str(old["encoders"])


def _refuse_failed_photos(indexed: int, left_out: list[tuple[int, str, str]], limit: float) -> None:
    """So that a wrong folder cannot empty a good index."""
    failed = [(line, why) for line, _, why in left_out if why.startswith("photo") and "URL" not in why]
    if len(failed) > max(1, limit * (indexed + len(failed))) or (failed and not indexed):
        raise InputError(
            f"The photos of {len(failed):,} of {indexed + len(failed):,} rows fail, which is over the limit of "
            f"{limit:.0%} (data.max_failed_photos). The first is on line {failed[0][0]}: {failed[0][1]}. "
            "A photo's path is absolute, or relative to the table."
        )
