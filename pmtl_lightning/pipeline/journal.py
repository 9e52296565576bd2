"""The answers of a long `predict` so far, kept beside its output so that the same command can go on."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pmtl_lightning.errors import InputError
from pmtl_lightning.files import locked
from pmtl_lightning.progress import say
from pmtl_lightning.threads import chunks

ROWS_IN_A_LINE = 256


class Journal:
    """Its first line says what was asked. Each further one holds some rows, and counts only if it is whole."""

    def __init__(self, file: BinaryIO, request: str) -> None:
        self.file, self.start, self.done = file, len(request) + 1, 0
        file.seek(0)
        whole = self.start * (file.readline() == f"{request}\n".encode())
        for line in file if whole else ():
            try:
                self.done += len(json.loads(line[:-1]))  # a line that lacks its end loses its last bracket
            except ValueError:
                break
            whole += len(line)
        file.truncate(whole)
        if not whole:
            file.write(f"{request}\n".encode())
        if self.done:
            say(f"Going on after the {self.done:,} rows that were answered before.")

    def extend(self, rows: Iterable[list[Any]]) -> None:
        for some in chunks(rows, ROWS_IN_A_LINE):
            self.file.write(json.dumps(some).encode() + b"\n")
            self.file.flush()
            self.done += len(some)

    def __iter__(self) -> Iterator[list[Any]]:
        self.file.seek(self.start)
        return (row for line in self.file for row in json.loads(line))


@contextmanager
def journal_for(out: Path, request: str) -> Iterator[Journal]:
    """It is removed once the block ends, or refuses its input at once. A later refusal may be a disk's fault."""
    folder = out.with_name(f"{out.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    if {path.name for path in folder.iterdir()} - {"lock", "answers.jsonl"}:
        raise InputError(f"{folder} is in the way. Move it, or name another output file.")
    journal = None
    try:
        with locked(folder / "lock", f"Another job is writing {out}. Waiting for it."):
            folder.mkdir(exist_ok=True)
            with (folder / "answers.jsonl").open("a+b") as file:
                yield (journal := Journal(file, request))
    except InputError:
        if not (journal and journal.done):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
