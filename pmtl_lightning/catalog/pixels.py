"""A catalog's photos, decoded once at one size into a memory-mapped file."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np

from pmtl_lightning.catalog.images import first_readable
from pmtl_lightning.catalog.origins import Origin
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.row import Row
from pmtl_lightning.catalog.survey import training_products
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing
from pmtl_lightning.progress import tracked
from pmtl_lightning.threads import in_threads

PIXELS_FILE, KEYS_FILE = "pixels.bin", "keys-{}.npy"


def decoded_photos(origins: Sequence[Origin], rows: Sequence[Row], size: int) -> Iterator[np.ndarray]:
    """A square for each row, blank where it has no photo. The rows are in the order of their numbers."""
    firsts = [origin.first for origin in origins]
    for place, own in groupby(rows, lambda row: bisect_right(firsts, row.number) - 1):
        yield from _decoded(origins[place], list(own), size)


def _decoded(origin: Origin, rows: Sequence[Row], size: int) -> Iterator[np.ndarray]:
    by_number, reader = {row.number: row for row in rows}, training_products(origin.data)
    advice = "since this run read it. Put it back, or `run` again."

    def square_of(pair: tuple[Row, Product]) -> np.ndarray:
        row, product = pair
        decoded = first_readable(product.photos if row.photo else (), size)
        if decoded.digest != row.photo:
            raise InputError(f"The photo on line {product.line} of {reader.table.name} has changed or failed {advice}")
        return np.zeros((size, size, 3), np.uint8) if decoded.pixels is None else decoded.pixels

    def pairs() -> Iterator[tuple[Row, Product]]:
        for number, product in enumerate(reader, origin.first):
            if number in by_number:
                yield by_number.pop(number), product
            if not by_number:
                return
        raise InputError(f"{reader.table.name} has lost rows {advice}")

    return in_threads(square_of, pairs(), remote=bool(reader.root))


def _decoded_before(entries: Iterable[Path], keys: np.ndarray, size: int) -> tuple[np.ndarray, dict[int, int]]:
    """Of the files in these folders, the one that has most of the photos, and where it has each."""
    best: tuple[np.ndarray, dict[int, int]] = np.zeros(0, np.uint8), {}
    for entry in entries:
        with suppress(FileNotFoundError):  # it has another size, or is not whole, or has just been removed
            stored = np.load(entry / KEYS_FILE.format(size))
            if len(places := np.flatnonzero(np.isin(stored, keys))) > len(best[1]):
                best = read_pixels(entry, size), dict(zip(stored[places].tolist(), places.tolist(), strict=True))
    return best


def squares_of(
    origins: Sequence[Origin], rows: Sequence[Row], size: int, entries: Iterable[Path]
) -> Iterator[np.ndarray]:
    """`decoded_photos`, but those that a cache entry has are taken from there. It is opened at once."""
    old, place_of = _decoded_before(entries, photo_keys(rows), size)
    fresh = decoded_photos(origins, [row for row in rows if row.photo not in place_of], size)
    return (old[place_of[row.photo]] if row.photo in place_of else next(fresh) for row in rows)


def write_pixels(entry: Path, rows: Sequence[Row], size: int, squares: Iterable[np.ndarray]) -> None:
    with replacing(entry / KEYS_FILE.format(size)) as draft, draft.open("wb") as file:
        np.save(file, photo_keys(rows))
    with replacing(entry / PIXELS_FILE) as draft, draft.open("wb") as file:
        for square in tracked(squares, "Decoding photos", len(rows), "photos"):
            file.write(square.data)


def photo_keys(rows: Sequence[Row]) -> np.ndarray:
    return np.array([row.photo for row in rows], np.uint64)


def read_pixels(entry: Path, size: int) -> np.ndarray:
    return np.memmap(entry / PIXELS_FILE, np.uint8, "r").reshape(-1, size, size, 3)
