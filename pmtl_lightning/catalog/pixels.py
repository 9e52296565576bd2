"""A catalog's photos, decoded once at one size into a memory-mapped file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from pmtl_lightning.catalog.images import first_readable
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.survey import Row, training_products
from pmtl_lightning.config import Data
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing
from pmtl_lightning.progress import tracked
from pmtl_lightning.threads import in_threads


def decoded_photos(data: Data, rows: Sequence[Row], size: int) -> Iterator[np.ndarray]:
    """A square for each row, blank where it has no photo. The rows are in the table's order."""
    by_number, reader = {row.number: row for row in rows}, training_products(data)

    def square_of(pair: tuple[Row, Product]) -> np.ndarray:
        row, product = pair
        decoded = first_readable(product.photos if row.photo else (), size)
        if decoded.digest != row.photo:
            raise InputError(f"The photo on line {product.line} changed or failed during the run. Run it again.")
        return np.zeros((size, size, 3), np.uint8) if decoded.pixels is None else decoded.pixels

    def pairs() -> Iterator[tuple[Row, Product]]:
        for number, product in enumerate(reader):
            if number in by_number:
                yield by_number.pop(number), product
        if by_number:
            raise InputError("The table lost rows during the run. Run it again.")

    return in_threads(square_of, pairs(), remote=bool(reader.root))


def write_pixels(path: Path, data: Data, rows: Sequence[Row], size: int) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        for square in tracked(decoded_photos(data, rows, size), "Decoding photos", len(rows), "photos"):
            file.write(square.data)


def read_pixels(path: Path, size: int) -> np.ndarray:
    return np.memmap(path, np.uint8, "r").reshape(-1, size, size, 3)
