"""A catalog's photos, decoded once at one size into a memory-mapped file."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pmtl_lightning.catalog.images import first_readable, in_threads
from pmtl_lightning.catalog.products import Product
from pmtl_lightning.catalog.survey import Row, training_products
from pmtl_lightning.config import Data
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import replacing
from pmtl_lightning.progress import tracked


def write_pixels(path: Path, data: Data, rows: Sequence[Row], size: int) -> None:
    """Write one square for each row, blank where the row has no photo."""
    path.parent.mkdir(parents=True, exist_ok=True)
    square = size * size * 3
    needed, free = len(rows) * square, shutil.disk_usage(path.parent).free
    if needed > free:
        raise InputError(
            f"The decoded photos need {needed / 1e9:.1f} GB in {path.parent}, which has {free / 1e9:.1f} GB free. "
            "Put --out on a larger disk, or lower the encoder's size."
        )
    by_number = {row.number: row for row in rows}

    def square_of(pair: tuple[Row, Product]) -> bytes:
        row, product = pair
        decoded = first_readable(product.photos if row.photo else (), size)
        if decoded.digest != row.photo:
            raise InputError(f"The photo on line {product.line} changed or failed during the run. Run it again.")
        return bytes(square) if decoded.pixels is None else decoded.pixels.tobytes()

    products = enumerate(training_products(data))
    pairs = ((by_number[number], product) for number, product in products if number in by_number)
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(tracked(in_threads(square_of, pairs), "Decoding photos", len(rows), "photos"))
        if file.tell() != needed:
            raise InputError("The table lost rows during the run. Run it again.")


def read_pixels(path: Path, size: int) -> np.ndarray:
    return np.memmap(path, np.uint8, "r").reshape(-1, size, size, 3)
