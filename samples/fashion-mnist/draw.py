"""Draw this folder's sample again. Usage: python draw.py FOLDER_OF_THE_FOUR_IDX_FILES"""

import gzip
import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from pmtl_lightning.catalog.output import write_table

PATHS = [
    "Clothing > Top-wear > T-shirt",
    "Clothing > Bottom-wear > Trouser",
    "Clothing > Top-wear > Pullover",
    "Clothing > One-piece > Dress",
    "Clothing > Outer-wear > Coat",
    "Non-clothing > Shoes > Sandal",
    "Clothing > Top-wear > Shirt",
    "Non-clothing > Shoes > Sneaker",
    "Non-clothing > Accessories > Bag",
    "Non-clothing > Shoes > Ankle boot",
]


def png(pixels: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", optimize=True)
    return encoded.getvalue()


def draw(source: Path, side: str, prefix: str, per_class: int) -> None:
    images = np.frombuffer(
        gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(
        gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(len(PATHS))]))
    rows = ((f"{side}-{row}", png(images.reshape(-1, 28, 28)[row]), PATHS[labels[row]]) for row in chosen)
    write_table(Path(__file__).with_name(f"{side}.parquet"), {"id": str, "image": bytes, "category": str}, rows)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), "train", "train", per_class=250)
    draw(Path(sys.argv[1]), "test", "t10k", per_class=50)
