"""An index's folder. Importing this does not import torch."""

from pathlib import Path
from typing import Any

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import read_versioned

INDEX_FILE = "index.json"
INDEX_FORMAT = 1


def read_manifest(folder: Path) -> dict[str, Any]:
    """It names the subfolders that are current. They never change, so replacing it switches all at once."""
    if not (folder / INDEX_FILE).is_file():
        raise InputError(f"There is no finished index at {folder}. `pmtl-stage index TABLE -o {folder}` builds one.")
    return read_versioned(folder / INDEX_FILE, INDEX_FORMAT)
