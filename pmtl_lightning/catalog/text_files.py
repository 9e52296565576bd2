"""Files as lines of text."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from pmtl_lightning.errors import InputError

MAX_LINE_CHARACTERS = 8_000_000


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines of a text file in UTF-8, UTF-16 with a BOM, or Windows-1252, gzipped or not."""
    with reading_file(path), _open_text(path, encoding or encoding_of(path)) as file:
        lines = _bounded_lines(file, path)
        yield next(lines, "").removeprefix("\ufeff")
        yield from lines


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{path} is not text in one encoding ({error}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _open_text(path: Path, encoding: str) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise InputError(f"{path}, line {number}: over the limit of {MAX_LINE_CHARACTERS:,} characters a line.")
        yield line


def encoding_of(path: Path) -> str:
    # Only a line that is not ASCII tells the encodings apart, and the first one may come late.
    with _open_text(path, "latin-1") as file:
        sample = next((line for line in _bounded_lines(file, path) if not line.isascii()), "").encode("latin-1")
    if not sample:
        return "utf-8"
    from bs4 import UnicodeDammit

    whole_units = sample + b"\n" * (len(sample) % 2)  # UTF-16 needs an even count of bytes
    return UnicodeDammit(whole_units, user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"
