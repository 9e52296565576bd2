"""Public data sets, read as they are distributed."""

import gzip
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pmtl_lightning.catalog.output import write_table
from pmtl_lightning.catalog.tables import Line, Table
from pmtl_lightning.catalog.text_files import read_lines, reading_file
from pmtl_lightning.errors import InputError

Part = Callable[[], Iterator[tuple[Any, ...]]]

SPLIT_OF_PART = {"train": "train", "test": "test", "query": "test"}  # a gallery is for search alone

# The PMTL paper names the two upper levels. Which class goes under which is this project's choice.
FASHION_MNIST = [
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
DEEPFASHION_LIST = "list_eval_partition.txt"
DEEPFASHION_GROUPS = {
    "Upper": "Blouses_Shirts Cardigans Graphic_Tees Shirts_Polos Sweaters Sweatshirts_Hoodies Tees_Tanks",
    "Lower": "Denim Leggings Pants Shorts Skirts",
    "Full-body": "Dresses Rompers_Jumpsuits Suiting",
    "Outer": "Jackets_Coats Jackets_Vests",
}


@dataclass(frozen=True)
class DataSet:
    """`parts` are the set's own divisions, each a stream of rows under `columns`. `files` hold their labels."""

    columns: Mapping[str, type]
    parts: Mapping[str, Part]
    files: list[Path]

    def table(self) -> Table:
        """The parts to train and to test on, as one table with a `split` column."""

        def rows() -> Iterator[Line]:
            named = ((SPLIT_OF_PART[name], part) for name, part in self.parts.items() if name in SPLIT_OF_PART)
            return enumerate(((*cells, split) for split, part in named for cells in part()), 1)

        return Table(str(self.files[0]), [*self.columns, "split"], rows, self.files[0].parent)

    def write_tables(self, folder: Path) -> None:
        for name, part in self.parts.items():
            write_table(folder / f"{name}.parquet", self.columns, part())


def open_data_set(layout: str, path: Path) -> DataSet:
    return {"fashion-mnist": _fashion_mnist, "deepfashion": _deepfashion}[layout](path.absolute())


def _find(folder: Path, name: str, *places: str) -> Path:
    for place in places:
        if (folder / place).exists():
            return folder / place
    raise InputError(f"There is no {name} in {folder}. Name the data set's folder with --data.")


def _fashion_mnist(folder: Path) -> DataSet:
    def find(name: str) -> Path:
        return _find(folder, name, *(place + name + end for place in ("", "FashionMNIST/raw/") for end in (".gz", "")))

    def content(path: Path) -> bytes:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    def rows(part: str, images_file: Path, labels_file: Path) -> Iterator[tuple[Any, ...]]:
        import numpy as np
        from PIL import Image

        with reading_file(labels_file):
            labels = content(labels_file)[8:]
            if max(labels) >= len(FASHION_MNIST):
                raise ValueError("it has more than ten classes")
        with reading_file(images_file):
            images = np.frombuffer(content(images_file), np.uint8, offset=16).reshape(len(labels), 28, 28)
        for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(pixels).save(encoded := io.BytesIO(), "PNG")
            yield f"{part}-{number}", encoded.getvalue(), FASHION_MNIST[label]

    files = {
        part: (find(f"{prefix}-images-idx3-ubyte"), find(f"{prefix}-labels-idx1-ubyte"))
        for part, prefix in (("train", "train"), ("test", "t10k"))
    }
    parts = {part: partial(rows, part, *pair) for part, pair in files.items()}
    return DataSet({"id": str, "image": bytes, "category": str}, parts, [*files["train"], *files["test"]])


def _deepfashion(path: Path) -> DataSet:
    """In-Shop Clothes Retrieval. Its download has the list in `Eval/`, and `img.zip` in `Img/`."""
    listing = path if path.is_file() else _find(path, DEEPFASHION_LIST, f"Eval/{DEEPFASHION_LIST}", DEEPFASHION_LIST)
    places = [listing.parent, listing.parent.parent / "Img", listing.parent.parent]
    top = next((place for place in places if (place / "img" / "WOMEN").is_dir()), listing.parent)
    group_of = {folder: group for group, folders in DEEPFASHION_GROUPS.items() for folder in folders.split()}
    parts: dict[str, list[tuple[str, ...]]] = {"train": [], "query": [], "gallery": []}
    for number, line in enumerate(read_lines(listing), 1):
        if number > 2 and line.strip():  # the first two lines are a count and a header
            try:
                photo, item, part = line.split()
                _, gender, folder, _, _ = photo.split("/")
                parts[part].append((photo, str(top / photo), f"{gender} > {group_of[folder]} > {folder}", item))
            except ValueError, KeyError:
                raise InputError(f"{listing}, line {number}: not a line of In-Shop's {DEEPFASHION_LIST}.") from None
    columns = dict.fromkeys(["id", "image", "category", "group"], str)
    return DataSet(columns, {name: rows.__iter__ for name, rows in parts.items()}, [listing])
